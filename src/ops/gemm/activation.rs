//! How a gated product joins its two sums.

use crate::{Result, error::require};

/// A function of the gate's sum `g` and the other's, `u`, each after its bias.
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
}

/// What of an activation is compiled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Curve {
    Silu,
    ClampedSilu,
    LimitedSilu,
    Gelu,
    GeluTanh,
}

impl Curve {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::ClampedSilu => "clamped_silu",
            Self::LimitedSilu => "limited_silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
        }
    }

    /// With gpt-oss's constants, where it takes any.
    pub fn usual(self) -> Activation {
        match self {
            Self::Silu => Activation::Silu,
            Self::ClampedSilu => Activation::ClampedSilu { alpha: 1.702, limit: 7.0 },
            Self::LimitedSilu => Activation::LimitedSilu { limit: 7.0 },
            Self::Gelu => Activation::Gelu,
            Self::GeluTanh => Activation::GeluTanh,
        }
    }
}

impl Activation {
    /// The curve, and its `alpha` and `limit`.
    pub(crate) fn check(self) -> Result<(Curve, [f32; 2])> {
        Ok(match self {
            Self::Silu => (Curve::Silu, [0.0; 2]),
            Self::Gelu => (Curve::Gelu, [0.0; 2]),
            Self::GeluTanh => (Curve::GeluTanh, [0.0; 2]),
            Self::LimitedSilu { limit } => {
                require!(limit >= 0.0, "activation", "must have a limit from 0 up, not {limit}");
                (Curve::LimitedSilu, [0.0, limit])
            }
            Self::ClampedSilu { alpha, limit } => {
                require!(
                    alpha.is_finite() && limit > 0.0,
                    "activation",
                    "must have a finite alpha and a positive limit, not {alpha} and {limit}"
                );
                (Curve::ClampedSilu, [alpha, limit])
            }
        })
    }
}
