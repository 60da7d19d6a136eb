//! How the tensors that a rank has loaded make a layer. Rust and Python both build theirs from this.

use serde_json::{Value, json};

use super::layer::Sizes;
use crate::{
    Activation, Operand, Result, TensorView,
    moe::{Latent, Layer, LayerParts, Mlp, Router, Routing},
    ops::packed::Packed,
};

// The names of the tensors that are part of no matrix.
pub(super) const GATE: &str = "gate";
pub(super) const GATE_BIAS: &str = "gate_bias";
pub(super) const GATE_NORM: &str = "gate_norm";
pub(super) const ROUTER_BIAS: &str = "router_bias";
pub(super) const EXPERT_SCALES: &str = "expert_scales";
pub(super) const TABLE: &str = "table";
pub(super) const EXPERT_MAP: &str = "expert_map";
pub(super) const SHARED_GATE: &str = "shared_gate";
pub(super) const LATENT_NORM: &str = "latent_norm";
pub(super) const SINGLES: [&str; 9] = [
    GATE,
    GATE_BIAS,
    GATE_NORM,
    ROUTER_BIAS,
    EXPERT_SCALES,
    TABLE,
    EXPERT_MAP,
    SHARED_GATE,
    LATENT_NORM,
];

/// Each string names a loaded tensor.
#[derive(Clone, Debug)]
pub(super) struct Assembly {
    /// Of the whole layer.
    pub sizes: Sizes,
    /// Its first slot, and how many all ranks have.
    pub part_of: (usize, usize),
    /// Those of [`SINGLES`] that it has.
    pub singles: Vec<&'static str>,
    pub experts: Projections,
    pub shared: Option<Projections>,
    /// Down and up, or none.
    pub latent: Vec<Matrix>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Projections {
    /// Gate if there is one, up and down.
    pub matrices: Vec<Matrix>,
    /// Three, or none.
    pub biases: Vec<String>,
    /// Two, or none.
    pub static_scales: Vec<String>,
    pub activation: Activation,
}

#[derive(Clone, Debug)]
pub(super) enum Matrix {
    Plain { values: String },
    Scaled { values: String, scales: String },
    Packed { data: String, format: Packed, sides: [usize; 2], scales: Option<String> },
}

type Find<'f, 'a> = &'f dyn Fn(&str) -> TensorView<'a>;

impl Matrix {
    fn operand<'a>(&self, find: Find<'_, 'a>) -> Result<Operand<'a>> {
        match self {
            Self::Plain { values } => Ok(find(values).into()),
            Self::Scaled { values, scales } => Ok(Operand::scaled(find(values), find(scales))),
            Self::Packed { data, format, sides, scales } => {
                format.weights(find(data), *sides, scales.as_deref().map(find))
            }
        }
    }

    fn to_json(&self) -> Value {
        match self {
            Self::Plain { values } => json!({ "kind": "plain", "values": values }),
            Self::Scaled { values, scales } => {
                json!({ "kind": "scaled", "values": values, "scales": scales })
            }
            Self::Packed { data, format, sides: [n, k], scales } => {
                json!({
                    "kind": "packed", "format": format.format().name, "data": data, "n": n, "k": k,
                    "activations": format.activations().name(), "scales": scales,
                })
            }
        }
    }
}

impl Projections {
    fn mlp<'a>(&self, find: Find<'_, 'a>) -> Result<Mlp<'a>> {
        let operands =
            self.matrices.iter().map(|it| it.operand(find)).collect::<Result<Vec<_>>>()?;
        let mut mlp = match operands[..] {
            [gate, up, down] => Mlp::new(gate, up, down).activation(self.activation),
            _ => Mlp::ungated(operands[0], operands[1], self.activation),
        };
        if let [gate, up, down] = &self.biases[..] {
            mlp = mlp.biases(find(gate), find(up), find(down));
        }
        if let [input, hidden] = &self.static_scales[..] {
            mlp = mlp.static_scales(find(input), find(hidden));
        }
        Ok(mlp)
    }

    fn to_json(&self) -> Value {
        // JSON has no infinity.
        let constants = Vec::from_iter(self.activation.constants().iter().map(f32::to_string));
        json!({
            "matrices": Vec::from_iter(self.matrices.iter().map(Matrix::to_json)),
            "biases": self.biases,
            "static_scales": self.static_scales,
            "activation": self.activation.function().name,
            "constants": constants,
        })
    }
}

impl Assembly {
    fn single<'a>(&self, name: &str, find: Find<'_, 'a>) -> Option<TensorView<'a>> {
        self.singles.contains(&name).then(|| find(name))
    }

    pub fn layer<'a>(&self, find: Find<'_, 'a>) -> Result<Layer<'a>> {
        let mut latent = None;
        if let ([down, up], Some(space)) = (&self.latent[..], self.sizes.latent) {
            let plain = Latent::new(down.operand(find)?, up.operand(find)?);
            latent =
                Some(space.norm.map_or(plain, |epsilon| plain.norm(find(LATENT_NORM), epsilon)));
        }
        LayerParts {
            experts: self.experts.mlp(find)?,
            shared: self.shared.as_ref().map(|it| it.mlp(find)).transpose()?,
            part_of: Some(self.part_of),
            latent,
            shared_gate: self.single(SHARED_GATE, find),
            weights_input: self.sizes.weights_input,
        }
        .checked()
    }

    pub fn routing<'a>(&self, find: Find<'_, 'a>) -> Routing<'a> {
        let single = |name| self.single(name, find);
        let router = self.sizes.router(single(ROUTER_BIAS));
        let router = single(EXPERT_SCALES).into_iter().fold(router, Router::expert_scales);
        let router = single(TABLE).into_iter().fold(router, Router::table);
        let routing = Routing::gate(find(GATE), single(GATE_BIAS), router);
        let routing = single(EXPERT_MAP).into_iter().fold(routing, Routing::expert_map);
        self.sizes.gate_norm.map_or(routing, |epsilon| routing.gate_norm(find(GATE_NORM), epsilon))
    }

    /// As `_checkpoint.py` reads it.
    pub fn to_json(&self) -> Value {
        let Self { sizes, part_of, singles, experts, shared, latent } = self;
        json!({
            "hidden": sizes.hidden,
            "intermediate": sizes.routed.intermediate,
            "part_of": part_of,
            "router": {
                "scoring": sizes.scoring.name(), "top_k": sizes.top_k, "groups": sizes.groups.0,
                "top_groups": sizes.groups.1, "renormalize": sizes.renormalize, "scale": sizes.scale,
            },
            "experts": experts.to_json(),
            "shared": shared.as_ref().map(Projections::to_json),
            "latent": Vec::from_iter(latent.iter().map(Matrix::to_json)),
            "latent_epsilon": sizes.latent.and_then(|it| it.norm),
            "gate_epsilon": sizes.gate_norm,
            "weight_on_input": sizes.weights_input,
            "tensors": singles,
        })
    }

    /// What overwriting the tensors of the `loaded` layer, given as JSON, would not carry over.
    pub fn difference(&self, loaded: &str) -> Option<String> {
        // Both pass through text, so that their floats are read alike.
        let [new, old] = [&self.to_json().to_string(), loaded].map(serde_json::from_str::<Value>);
        difference("its parts", &new.unwrap_or_default(), &old.unwrap_or_default())
    }
}

fn difference(name: &str, new: &Value, old: &Value) -> Option<String> {
    let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    match (new, old) {
        _ if new == old => None,
        (Value::Null, _) => Some(format!("lacks {name}, unlike the loaded one")),
        (_, Value::Null) => Some(format!("has {name}, unlike the loaded one")),
        (Value::Object(new), _) => {
            new.iter().find_map(|(key, value)| difference(key, value, &old[key]))
        }
        (Value::Array(new), Value::Array(old))
            if ["matrices", "latent"].contains(&name) && new.len() == old.len() =>
        {
            new.iter().zip(old).find_map(|(new, old)| difference(name, new, old))
        }
        _ => Some(format!("has {name} {}, but the loaded one has {}", shown(new), shown(old))),
    }
}
