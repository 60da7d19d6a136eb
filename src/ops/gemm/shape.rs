//! What is fixed about a product, and so decides its kernels.

use std::fmt;

use super::activation::Curve;
use crate::{DType, Target, ops::Scaling, target::MainLoop};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grouping {
    Dense,
    Ends,
    RowIds,
    Masked,
}

impl Grouping {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dense => "dense",
            Self::Ends => "ends",
            Self::RowIds => "row_ids",
            Self::Masked => "masked",
        }
    }
}

/// What a product is of its kernel, and of its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Whole,
    /// A kernel of a layer, which gives it a counter to draw its tiles from.
    Stage,
    /// The same within the fused layer's kernel, whose two products must have the same block.
    Part,
}

/// All that is fixed about a product. The number of rows is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub target: Target,
    pub main_loop: MainLoop,
    pub n: usize,
    pub k: usize,
    pub groups: usize,
    pub grouping: Grouping,
    pub dtype: DType,
    pub out: DType,
    pub a_scaling: Scaling,
    pub b_scaling: Scaling,
    pub out_scaling: Scaling,
    /// Of the scales of `a` and of `b`, as the templates name them.
    pub scale_types: [DType; 2],
    /// Whether `b` and `up` take turns in one matrix.
    pub is_interleaved: bool,
    /// The activation, if the product is gated.
    pub gate: Option<Curve>,
    pub biased: bool,
    /// Whether every tiling must add in the same order.
    pub is_batch_invariant: bool,
    pub role: Role,
}

impl Shape {
    /// A dense product with a 16-bit result, block-scaled if it is FP8.
    pub fn plain(target: Target, main_loop: MainLoop, dtype: DType, n: usize, k: usize) -> Self {
        let scaling = if dtype.is_fp8() { Scaling::Block } else { Scaling::None };
        Self {
            target,
            main_loop,
            n,
            k,
            groups: 1,
            grouping: Grouping::Dense,
            dtype,
            out: if dtype.is_fp8() { DType::Bf16 } else { dtype },
            a_scaling: scaling,
            b_scaling: scaling,
            out_scaling: Scaling::None,
            scale_types: [DType::Fp32; 2],
            is_interleaved: false,
            gate: None,
            biased: false,
            is_batch_invariant: false,
            role: Role::Whole,
        }
    }

    /// With the main loop that can run it. tcgen05 takes no operand from registers, where MXFP4
    /// is decoded for bf16.
    pub fn settled(self) -> Self {
        let falls_back =
            self.is_mxfp4() && !self.is_scaled() && self.main_loop == MainLoop::Tcgen05;
        Self { main_loop: if falls_back { MainLoop::Warp } else { self.main_loop }, ..self }
    }

    pub fn is_part(&self) -> bool {
        self.role == Role::Part
    }

    pub fn is_mxfp4(&self) -> bool {
        self.b_scaling == Scaling::Mxfp4
    }

    /// FP8 times MXFP4, whose scales the matrix instruction applies.
    pub fn is_scaled(&self) -> bool {
        self.is_mxfp4() && self.dtype.is_fp8()
    }

    pub fn has_instruction(&self) -> bool {
        !self.is_scaled() || self.target.has_scaled_products(self.main_loop)
    }

    /// Whether the result gets a scale for each block, which a tile must then be as wide as.
    pub fn writes_scales(&self) -> bool {
        self.out_scaling == Scaling::Block
    }

    /// Bytes of weights for each byte of activations at the same depth.
    pub fn weight_ratio(&self) -> f32 {
        if self.is_mxfp4() { 17.0 / 32.0 / self.dtype.size() as f32 } else { 1.0 }
    }

    /// Matrices of weights that one output needs.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.gate.is_some())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { n, k, dtype, out, .. } = self;
        write!(f, "{dtype}")?;
        if self.b_scaling != Scaling::None {
            write!(f, "({},{})", self.a_scaling.name(), self.b_scaling.name())?;
        }
        if let [a, b] = self.scale_types
            && [a, b] != [DType::Fp32; 2]
        {
            write!(f, " by {a} and {b}")?;
        }
        f.write_str(if self.biased { " biased" } else { "" })?;
        self.gate.map(|curve| write!(f, " {}", curve.name())).transpose()?;
        let scaled = if self.out_scaling == Scaling::Tensor { "(tensor)" } else { "" };
        write!(f, "->{out}{scaled} {}", self.grouping.name())?;
        if self.grouping != Grouping::Dense {
            write!(f, "({})", self.groups)?;
        }
        write!(f, " N={n} K={k}")
    }
}
