//! Checks a product's arguments and reduces them to what planning needs.

use std::fmt;

use super::{Gemm, Groups, activation::Curve};
use crate::{
    DType, Result, Target, TensorView,
    error::require,
    ops::{Operand, SCALE_BLOCK, Work, operand::Scales, rules::Checked},
    target::MainLoop,
};

pub(crate) use crate::ops::operand::Scaling;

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

/// What a product is of its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Whole,
    /// Of the fused layer, whose two products must have the same block.
    Part {
        may_pair: bool,
    },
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
        self.role != Role::Whole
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

#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix<'a> {
    pub values: Checked<'a>,
    pub scales: Scales<'a>,
}

impl<'a> Matrix<'a> {
    fn tensors(&self) -> [Option<&Checked<'a>>; 2] {
        [Some(&self.values), self.scales.given.as_ref()]
    }
}

#[derive(Debug)]
pub(super) struct Problem<'a> {
    pub shape: Shape,
    /// Rows of `a`, or of each of its matrices.
    pub m: usize,
    /// Expected, and a fraction where some groups will be empty.
    pub rows_per_group: f32,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub up: Option<Matrix<'a>>,
    pub out: Matrix<'a>,
    pub groups: Option<Checked<'a>>,
    pub biases: [Option<TensorView<'a>>; 2],
    /// The activation's `alpha` and `limit`.
    pub constants: [f32; 2],
}

impl<'a> Gemm<'a> {
    pub(super) fn check(&self, work: &Work) -> Result<Problem<'a>> {
        let [a_name, b_name, up_name, out_name] = self.names;
        let (grouping, group_info) = match self.groups {
            None => (Grouping::Dense, None),
            Some(Groups::Ends(ends)) => (Grouping::Ends, Some(("ends", ends))),
            Some(Groups::RowIds(ids)) => (Grouping::RowIds, Some(("row_ids", ids))),
            Some(Groups::Counts(counts)) => (Grouping::Masked, Some(("counts", counts))),
        };
        // Where the shapes of a and out, and of b, start among three dimensions.
        let a_from = usize::from(grouping != Grouping::Masked);
        let b_from = usize::from(grouping == Grouping::Dense);
        let (a_names, b_names) = (&["groups", "M", "K"][a_from..], &["groups", "N", "K"][b_from..]);

        let b = work
            .check(b_name, self.b.values)?
            .of_type(&work.operand_types())?
            .of_rank(b_names)?
            .with_columns_in_eights()?;
        let ([groups, n, k], dtype) = (b.extents(), b.dtype());
        require!(
            self.biases[1].is_some() == (self.up.is_some() && self.biases[0].is_some()),
            "up_bias",
            "must be given if, and only if, `up` and `bias` are"
        );
        let bias_of = |name: &'static str, bias: Option<TensorView<'a>>| {
            bias.map(|bias| work.check_bias(Checked { name: name.into(), ..b }, bias)).transpose()
        };
        let biases = [bias_of(b_name, self.biases[0])?, bias_of(up_name, self.biases[1])?];
        let (curve, constants) = self.activation.check()?;
        let m = self.a.values.extents()[1];
        let input = |name,
                     operand: &Operand<'a>,
                     names,
                     shape: &[usize],
                     block_rows|
         -> Result<Matrix<'a>> {
            let values = work.check(name, operand.values)?.of_type(&[b.dtype()])?.of_rank(names)?;
            let (values, scales) =
                operand.stored(work, values.of_shape(names, shape)?, block_rows)?;
            Ok(Matrix { values, scales })
        };
        let weights = |name, operand| input(name, operand, b_names, b.shape(), SCALE_BLOCK);
        let a = input(a_name, &self.a, a_names, &[groups, m, k][a_from..], 1)?;
        let b = weights(b_name, &self.b)?;
        let up = self.up.as_ref().map(|up| weights(up_name, up)).transpose()?;
        require!(
            up.is_none_or(|up| up.scales.scaling == b.scales.scaling),
            up_name,
            "must be scaled in the same way as {b_name}"
        );

        let group_info = group_info.map(|(name, view)| {
            let (dimension, length) =
                if grouping == Grouping::RowIds { ("M", m) } else { ("groups", groups) };
            work.check(name, view)?.of_type(&[DType::Int32])?.of_shape(&[dimension], &[length])
        });
        let group_info = group_info.transpose()?;

        let inputs = [
            a.tensors(),
            b.tensors(),
            up.as_ref().map_or([None; 2], Matrix::tensors),
            biases.each_ref().map(Option::as_ref),
            [group_info.as_ref(), None],
        ];
        let inputs = inputs.as_flattened().iter().flatten().copied();
        let values = work
            .check(out_name, self.out.values)?
            .of_type(&work.result_types())?
            .of_shape(&["groups", "M", "N"][a_from..], &[groups, m, n][a_from..])?
            .with_contiguous_rows()?
            .writable()?
            .apart_from(inputs.clone())?;
        let out = Matrix { values, scales: self.out.output_scales(work, out_name)? };
        if let Some(scales) = out.scales.given {
            let is_written = out.scales.scaling == Scaling::Block;
            scales.apart_from(inputs.filter(|_| is_written).chain([&values]))?;
        }
        let is_plain = out.scales.given.is_none() && biases[0].is_none();
        require!(k > 0 || is_plain, a_name, "must have K above 0 for a bias or an FP8 result");

        let capacity =
            if grouping == Grouping::Masked { m as f32 } else { m as f32 / groups.max(1) as f32 };
        let hint = self.expected_rows.filter(|_| grouping != Grouping::Dense);
        let shape = Shape {
            target: work.target,
            main_loop: work.main_loop,
            n,
            k,
            groups,
            grouping,
            dtype,
            out: values.dtype(),
            // One scale for all of `a` is a scale for each row, with stride 0.
            a_scaling: if a.scales.scaling == Scaling::Tensor {
                Scaling::Row
            } else {
                a.scales.scaling
            },
            b_scaling: b.scales.scaling,
            out_scaling: out.scales.scaling,
            gate: up.map(|_| curve),
            biased: biases[0].is_some(),
            is_batch_invariant: work.is_batch_invariant,
            role: self.role,
        };
        require!(
            shape.has_instruction(),
            b_name,
            "is MXFP4 for FP8 activations, which needs gfx950, or sm_100a with its tcgen05 loop; use bf16 ones"
        );
        let rows_per_group = hint.map_or(capacity, |rows| capacity.min(rows.max(1) as f32));
        let (shape, biases, groups) = (shape.settled(), self.biases, group_info);
        Ok(Problem { shape, m, rows_per_group, a, b, up, out, groups, biases, constants })
    }
}
