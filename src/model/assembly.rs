//! How the tensors that a rank has loaded make a layer. Rust and Python both build theirs from this.

use serde_json::{Value, json};

use super::layer::Sizes;
use crate::{
    Operand, Result, TensorView,
    moe::{Layer, Mlp, Routing},
    ops::packed::Packed,
};

/// Each string names a loaded tensor.
#[derive(Clone, Debug)]
pub(super) struct Assembly {
    /// Of the whole layer.
    pub sizes: Sizes,
    pub first_expert: usize,
    pub gate: String,
    pub gate_bias: Option<String>,
    pub router_bias: Option<String>,
    pub experts: Projections,
    pub shared: Option<Projections>,
}

/// Gate, up and down.
#[derive(Clone, Debug, Default)]
pub(super) struct Projections {
    pub matrices: Vec<Matrix>,
    /// Three, or none.
    pub biases: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Matrix {
    Plain { values: String },
    Scaled { values: String, scales: String },
    Packed { data: String, format: Packed, n: usize, k: usize },
}

type Find<'f, 'a> = &'f dyn Fn(&str) -> TensorView<'a>;

impl Assembly {
    pub fn layer<'a>(&self, find: Find<'_, 'a>) -> Result<Layer<'a>> {
        let shared = self.shared.as_ref().map(|it| self.mlp(it, find)).transpose()?;
        Layer::new(self.mlp(&self.experts, find)?, shared)?
            .part_of(self.first_expert, self.sizes.experts)
    }

    pub fn routing<'a>(&self, find: Find<'_, 'a>) -> Routing<'a> {
        let router = self.sizes.router(self.router_bias.as_deref().map(find));
        Routing::gate(find(&self.gate), self.gate_bias.as_deref().map(find), router)
    }

    fn mlp<'a>(
        &self,
        Projections { matrices, biases }: &Projections,
        find: Find<'_, 'a>,
    ) -> Result<Mlp<'a>> {
        let operand = |index: usize| match &matrices[index] {
            Matrix::Plain { values } => Ok(find(values).into()),
            Matrix::Scaled { values, scales } => Ok(Operand::scaled(find(values), find(scales))),
            Matrix::Packed { data, format, n, k } => format.weights(find(data), [*n, *k], false),
        };
        let mlp = Mlp::new(operand(0)?, operand(1)?, operand(2)?).activation(self.sizes.activation);
        Ok(match &biases[..] {
            [gate, up, down] => mlp.biases(find(gate), find(up), find(down)),
            _ => mlp,
        })
    }

    /// As `_checkpoint.py` reads it.
    pub fn to_json(&self) -> Value {
        let Self { sizes, first_expert, gate, gate_bias, router_bias, .. } = self;
        let matrix = |matrix: &Matrix| match matrix {
            Matrix::Plain { values } => json!({ "kind": "plain", "values": values }),
            Matrix::Scaled { values, scales } => {
                json!({ "kind": "scaled", "values": values, "scales": scales })
            }
            Matrix::Packed { data, format, n, k } => {
                json!({ "kind": "packed", "format": format.format().name, "data": data, "n": n, "k": k })
            }
        };
        let mlp = |Projections { matrices, biases }: &Projections| json!({ "matrices": Vec::from_iter(matrices.iter().map(matrix)), "biases": biases });
        json!({
            "hidden": sizes.hidden,
            "intermediate": sizes.routed.intermediate,
            "part_of": [first_expert, sizes.experts],
            "activation": sizes.activation.function().name,
            "constants": sizes.activation.constants(),
            "router": {
                "scoring": sizes.scoring.name(), "top_k": sizes.top_k, "groups": sizes.groups.0,
                "top_groups": sizes.groups.1, "renormalize": sizes.renormalize, "scale": sizes.scale,
            },
            "gate": gate,
            "gate_bias": gate_bias,
            "router_bias": router_bias,
            "experts": mlp(&self.experts),
            "shared": self.shared.as_ref().map(mlp),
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
        (Value::Array(new), Value::Array(old)) if name == "matrices" => {
            new.iter().zip(old).find_map(|(new, old)| difference(name, new, old))
        }
        _ => Some(format!("has {name} {}, but the loaded one has {}", shown(new), shown(old))),
    }
}
