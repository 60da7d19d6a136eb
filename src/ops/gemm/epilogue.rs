//! What a GEMM applies to its accumulators. Each function has a header, `templates/activations/NAME.cuh`.

use std::{hash::Hash, mem::discriminant};

use crate::{
    Error, Result,
    error::{one_of, require},
};

/// A function of the gate projection `g` and the up projection `u`, each after its bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `g × sigmoid(g) × u`, which is SwiGLU.
    #[default]
    Silu,
    /// `g × sigmoid(alpha × g) × (u + 1)`, once `g` is held under `limit` and `u` within it. This
    /// is gpt-oss's, with 1.702 and 7.
    ClampedSilu {
        /// The sigmoid's slope.
        alpha: f32,
        /// Positive; infinity clamps nothing.
        limit: f32,
    },
    /// SwiGLU, once `g` is held under `limit` and `u` within it, as in DeepGEMM.
    LimitedSilu {
        /// Not negative.
        limit: f32,
    },
    /// `gelu(g) × u`.
    Gelu,
    /// The same with GELU's approximation by tanh.
    GeluTanh,
    /// `max(g, 0)² × u`. It may also be used ungated, as `max(x, 0)²`.
    Relu2,
    /// `silu(g) × u`, with the first held under `limit` and the second within it, as in Step.
    CappedSilu {
        /// Not negative.
        limit: f32,
    },
    /// `beta × tanh(g / beta) × sigmoid(g) × linear_beta × tanh(u / linear_beta)`, as in Kimi K3.
    Situ {
        /// Positive; infinity limits nothing.
        beta: f32,
        /// Likewise.
        linear_beta: f32,
    },
}

/// What of an activation is compiled in.
#[derive(Debug)]
pub(crate) struct Function {
    /// As the parameter `ACTIVATION`, manifests and the Python package name it.
    pub name: &'static str,
    /// What a config's `hidden_act` calls it.
    pub hidden_acts: &'static [&'static str],
    /// With a published model's constants, where it takes any.
    pub usual: Activation,
    pub needs_gate: bool,
}

const fn gated(
    name: &'static str,
    hidden_acts: &'static [&'static str],
    usual: Activation,
) -> Function {
    Function { name, hidden_acts, usual, needs_gate: true }
}

pub(crate) const FUNCTIONS: &[Function] = &[
    gated("silu", &["silu", "swish"], Activation::Silu),
    gated("clamped_silu", &[], Activation::ClampedSilu { alpha: 1.702, limit: 7.0 }),
    gated("limited_silu", &[], Activation::LimitedSilu { limit: 7.0 }),
    gated("capped_silu", &[], Activation::CappedSilu { limit: 7.0 }),
    gated("situ", &["situ"], Activation::Situ { beta: 4.0, linear_beta: 25.0 }),
    gated("gelu", &["gelu"], Activation::Gelu),
    gated("gelu_tanh", &["gelu_pytorch_tanh"], Activation::GeluTanh),
    Function { needs_gate: false, ..gated("relu2", &["relu2"], Activation::Relu2) },
];

impl Activation {
    /// For the Python package. The `constants` are in the order of the fields.
    #[doc(hidden)]
    pub fn named(name: &str, constants: &[f32]) -> Result<Self> {
        let Some(function) = FUNCTIONS.iter().find(|function| function.name == name) else {
            let known = one_of(FUNCTIONS.iter().map(|function| function.name));
            return Err(Error::argument("activation", format!("must be {known}, not {name:?}")));
        };
        let mut activation = function.usual;
        let count = activation.fields().iter().flatten().count();
        require!(
            count == constants.len(),
            "activation",
            "{name} takes {count} constants, not {}",
            constants.len()
        );
        let fields = activation.fields().into_iter().flatten();
        fields.zip(constants).for_each(|(field, value)| *field = *value);
        Ok(activation)
    }

    pub(crate) fn function(self) -> &'static Function {
        let is_own = |function: &&Function| discriminant(&function.usual) == discriminant(&self);
        FUNCTIONS.iter().find(is_own).expect("each activation has a row")
    }

    /// What [`named`](Self::named) takes.
    pub(crate) fn constants(mut self) -> Vec<f32> {
        self.fields().into_iter().flatten().map(|field| *field).collect()
    }

    /// Equal for the same function and constants.
    pub(crate) fn identity(mut self) -> impl Hash {
        (discriminant(&self), self.fields().map(|field| field.map_or(0, |value| value.to_bits())))
    }

    /// Those that the kernels get as `alpha` and as `limit`.
    fn fields(&mut self) -> [Option<&mut f32>; 2] {
        match self {
            Self::ClampedSilu { alpha, limit } | Self::Situ { beta: alpha, linear_beta: limit } => {
                [Some(alpha), Some(limit)]
            }
            Self::LimitedSilu { limit } | Self::CappedSilu { limit } => [None, Some(limit)],
            _ => [None, None],
        }
    }

    fn check(self) -> Result<()> {
        match self {
            Self::Situ { beta, linear_beta } => {
                require!(
                    beta > 0.0 && linear_beta > 0.0,
                    "activation",
                    "must have a positive beta and linear_beta, not {beta} and {linear_beta}"
                );
            }
            Self::LimitedSilu { limit } | Self::CappedSilu { limit } => {
                require!(limit >= 0.0, "activation", "must have a limit from 0 up, not {limit}");
            }
            Self::ClampedSilu { alpha, limit } => {
                require!(
                    alpha.is_finite() && limit > 0.0,
                    "activation",
                    "must have a finite alpha and a positive limit, not {alpha} and {limit}"
                );
            }
            _ => {}
        }
        Ok(())
    }
}

/// Whether a GEMM is gated, and its activation with the constants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    /// The GEMM then has two matrices, the gate's and up's.
    pub is_gated: bool,
    /// The name of one of the [`FUNCTIONS`].
    pub function: Option<&'static str>,
    /// The bits of `alpha` and `limit`.
    constants: [u32; 2],
}

impl Epilogue {
    pub fn new(mut activation: Activation, is_gated: bool) -> Result<Self> {
        activation.check()?;
        let Function { name, needs_gate, .. } = *activation.function();
        require!(is_gated || !needs_gate, "activation", "{name} applies only with up");
        let constants = activation.fields().map(|field| field.map_or(0, |value| value.to_bits()));
        Ok(Self { is_gated, function: Some(name), constants })
    }

    /// Of a kernel, whatever its constants.
    pub fn of(function: &'static str, is_gated: bool) -> Self {
        Self { is_gated, function: Some(function), constants: [0; 2] }
    }

    /// What makes a variant. The constants are run-time arguments.
    pub fn compiled(self) -> Self {
        Self { constants: [0; 2], ..self }
    }

    pub fn constants(self) -> [f32; 2] {
        self.constants.map(f32::from_bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Target, template::builtin, testing::assert_refused};

    #[test]
    fn each_function_has_a_header_and_crosses_by_its_name_and_constants() {
        for function in FUNCTIONS {
            let constants = Vec::from_iter(function.usual.constants().iter().map(|it| it + 1.0));
            let activation = Activation::named(function.name, &constants).unwrap();
            assert_eq!(
                (activation.function().name, activation.constants()),
                (function.name, constants)
            );

            let settings = [("N", 8.into()), ("K", 8.into()), ("ACTIVATION", function.name.into())];
            let source = builtin::GEMM.bind(&settings).unwrap().render(Target::Sm90a).unwrap();
            assert!(source.headers.contains_key(&format!("activations/{}.cuh", function.name)));
        }
        assert_refused(Activation::named("relu", &[]), "activation: ", "or relu2, not \"relu\"");
        assert_refused(
            Activation::named("clamped_silu", &[1.0]),
            "activation: ",
            "2 constants, not 1",
        );
        assert_refused(Epilogue::new(Activation::Gelu, false), "activation: ", "only with up");
    }
}
