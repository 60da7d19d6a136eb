//! What is fixed about a GEMM, and so decides its kernels.

use std::fmt;

use super::{
    epilogue::Epilogue,
    main_loop::{Loop, TCGEN05, WARP, WGMMA},
};
use crate::{
    DType, Target,
    ops::{Format, Scaling},
};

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

/// What a GEMM is of its kernel, and of its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Whole,
    /// A kernel of a layer, which gives it a counter for a dynamic tile schedule.
    Stage,
    /// The same within the fused layer's kernel, whose two GEMMs must have the same block.
    Part,
}

/// All that is fixed about a GEMM. The number of rows is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub target: Target,
    pub main_loop: Loop,
    pub n: usize,
    pub k: usize,
    pub groups: usize,
    pub grouping: Grouping,
    pub dtype: DType,
    pub out: DType,
    pub a_scaling: Scaling,
    /// The type of the scales of `a`, as the templates name it.
    pub a_scale: DType,
    /// Of `b` and `up`.
    pub format: Format,
    pub out_scaling: Scaling,
    /// Without its constants.
    pub epilogue: Epilogue,
    pub biased: bool,
    /// Whether a user's epilogue loads an element for each result.
    pub loads_in_epilogue: bool,
    /// Whether there is one at all. The registers that it needs are unknown.
    pub has_user_epilogue: bool,
    /// Whether it reads each row of `a` from where an index says.
    pub is_gathered: bool,
    /// Whether every tiling must add in the same order.
    pub is_batch_invariant: bool,
    /// Whether it may split K through memory.
    pub has_partials: bool,
    pub role: Role,
}

impl Shape {
    /// A dense GEMM with a 16-bit result, block-scaled if it is FP8.
    pub fn plain(target: Target, main_loop: Loop, dtype: DType, n: usize, k: usize) -> Self {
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
            a_scale: DType::Fp32,
            format: if dtype.is_fp8() { Format::BLOCK } else { Format::UNSCALED },
            out_scaling: Scaling::None,
            epilogue: Epilogue::default(),
            biased: false,
            loads_in_epilogue: false,
            has_user_epilogue: false,
            is_gathered: false,
            is_batch_invariant: false,
            has_partials: false,
            role: Role::Whole,
        }
    }

    /// With the warp-level loop, if its own cannot run it.
    pub fn settled(self) -> Self {
        Self { main_loop: if self.main_loop.runs(&self) { self.main_loop } else { WARP }, ..self }
    }

    pub fn is_part(&self) -> bool {
        self.role == Role::Part
    }

    /// Dense, with 16-bit operands and result, and with neither a gate nor a user's epilogue.
    pub fn is_plain_dense(&self) -> bool {
        let has_epilogue = self.epilogue.is_gated || self.has_user_epilogue;
        let is_16_bit = !self.dtype.is_fp8() && !self.format.is_packed() && self.out.size() == 2;
        self.grouping == Grouping::Dense && is_16_bit && !has_epilogue
    }

    /// FP8 or FP4 times packed weights, whose scales the matrix instruction applies.
    pub fn needs_scaled_mma(&self) -> bool {
        self.format.takes_fp4()
            || (self.format.is_packed() && self.dtype.is_fp8() && !self.format.decodes_to_fp8())
    }

    pub fn has_instruction(&self) -> bool {
        match self.format.decodes_to_fp8() {
            true => self.main_loop == WGMMA,
            false if self.format.is_for_tcgen05() => self.main_loop == TCGEN05,
            false => !self.needs_scaled_mma() || self.main_loop.has_scaled_mma(self.target),
        }
    }

    /// Whether a scale beside either operand changes along K.
    pub fn has_block_scales(&self) -> bool {
        self.a_scaling == Scaling::Block || self.format.rows_of_k_scale().is_some()
    }

    /// Whether the result gets a scale for each block, which a tile must then be as wide as.
    pub fn writes_scales(&self) -> bool {
        self.out_scaling == Scaling::Block
    }

    /// Bytes of weights for each byte of activations over the same K.
    pub fn weight_ratio(&self) -> f32 {
        self.format.stage_row_bytes(self.dtype) as f32
            / (self.format.block_k(self.dtype) * self.dtype.size()) as f32
    }

    /// The pipeline stages that a tile takes along K.
    pub fn k_blocks(&self) -> usize {
        self.k.div_ceil(self.format.block_k(self.dtype))
    }

    /// Matrices of weights that one output needs.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.epilogue.is_gated)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { n, k, dtype, out, .. } = self;
        write!(f, "{dtype}")?;
        if self.format != Format::UNSCALED {
            write!(f, "({},{})", self.a_scaling.name(), self.format.name)?;
        }
        if let [a, b] = [self.a_scale, self.format.scale_argument()]
            && [a, b] != [DType::Fp32; 2]
        {
            write!(f, " by {a} and {b}")?;
        }
        f.write_str(if self.biased { " biased" } else { "" })?;
        let ungated = if self.epilogue.is_gated { "" } else { "ungated " };
        self.epilogue.function.map(|name| write!(f, " {ungated}{name}")).transpose()?;
        let scaled = if self.out_scaling == Scaling::Tensor { "(tensor)" } else { "" };
        write!(f, "->{out}{scaled} {}", self.grouping.name())?;
        if self.grouping != Grouping::Dense {
            write!(f, "({})", self.groups)?;
        }
        f.write_str(if self.is_gathered { " gathered" } else { "" })?;
        write!(f, " N={n} K={k}")
    }
}
