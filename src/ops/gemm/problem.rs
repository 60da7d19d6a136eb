//! Checks a product's arguments and reduces them to what planning needs.

use std::fmt;

use super::{Gemm, Groups};
use crate::{
    DType, Result, Target,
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
    pub gated: bool,
}

impl Shape {
    /// Matrices of weights that one output needs.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.gated)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { n, k, dtype, out, .. } = self;
        write!(f, "{dtype}")?;
        if dtype.is_fp8() {
            write!(f, "({},{})", self.a_scaling.name(), self.b_scaling.name())?;
        }
        write!(f, "{}->{out} {}", if self.gated { " swiglu" } else { "" }, self.grouping.name())?;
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
    fn tensors(self) -> impl Iterator<Item = Checked<'a>> + Clone {
        [Some(self.values), self.scales.given].into_iter().flatten()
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
        let [groups, n, k] = b.extents();
        let m = self.a.values.extents()[1];
        let input = |name,
                     operand: &Operand<'a>,
                     names,
                     shape: &[usize],
                     block_rows|
         -> Result<Matrix<'a>> {
            let values = work.check(name, operand.values)?.of_type(&[b.dtype()])?.of_rank(names)?;
            let values = values.of_shape(names, shape)?.with_aligned_rows()?;
            Ok(Matrix { values, scales: operand.input_scales(work, name, block_rows)? })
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

        let inputs = a
            .tensors()
            .chain(b.tensors())
            .chain(up.into_iter().flat_map(Matrix::tensors))
            .chain(group_info);
        let values = work
            .check(out_name, self.out.values)?
            .of_type(&work.result_types())?
            .of_shape(&["groups", "M", "N"][a_from..], &[groups, m, n][a_from..])?
            .with_contiguous_rows()?
            .writable()?
            .apart_from(inputs.clone())?;
        let out = Matrix { values, scales: self.out.output_scales(work, out_name)? };
        if let Some(scales) = out.scales.given {
            scales.apart_from(inputs.chain([values]))?;
            require!(k > 0, a_name, "must have K above 0 for an FP8 result");
        }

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
            dtype: b.values.dtype(),
            out: values.dtype(),
            // One scale for all of `a` is a scale for each row, with stride 0.
            a_scaling: if a.scales.scaling == Scaling::Tensor {
                Scaling::Row
            } else {
                a.scales.scaling
            },
            b_scaling: b.scales.scaling,
            gated: up.is_some(),
        };
        let rows_per_group = hint.map_or(capacity, |rows| capacity.min(rows.max(1) as f32));
        Ok(Problem { shape, m, rows_per_group, a, b, up, out, groups: group_info })
    }
}
