//! A matrix with its scales, and what the scales' shape means.

use super::{
    MAX_EXTENT, SCALE_BLOCK, Work, mxfp4,
    rules::{Checked, Name},
};
use crate::{DType, Error, Result, Tensor, TensorView, device::Argument, error::require};

/// Values, and for FP8 the fp32 scales that they are multiplied by.
///
/// The shape of the scales says what each one covers. For values `[.., rows, K]`:
///
/// | scales | one scale for |
/// |---|---|
/// | one element, `[..]` or `[.., 1, 1]` | the tensor, or each matrix of it |
/// | `[.., rows]` or `[.., rows, 1]` | each row: a token, or an output channel |
/// | `[.., rows, ceil(K/128)]` | each 1x128 block of activations |
/// | `[.., ceil(rows/128), ceil(K/128)]` | each 128x128 block of weights |
///
/// A result's block scales are written. A result may instead have one scale, of the shape `[]` or
/// `[1]`, which is read: the values are divided by it, and saturate.
///
/// Scales may have any strides. Block scales of activations are fastest in column-major order
/// with columns that start at multiples of 16 bytes, by about a tenth in a large product.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) values: TensorView<'a>,
    pub(crate) scales: Option<TensorView<'a>>,
    /// MXFP4 weights. `values` then has their shape, and no memory.
    pub(crate) packed: Option<TensorView<'a>>,
}

impl<'a> Operand<'a> {
    /// FP8 values with their scales. For other types, convert a view or a tensor with `into`.
    pub fn scaled(values: impl Into<TensorView<'a>>, scales: impl Into<TensorView<'a>>) -> Self {
        Self { values: values.into(), scales: Some(scales.into()), packed: None }
    }
}

impl<'a> From<TensorView<'a>> for Operand<'a> {
    fn from(values: TensorView<'a>) -> Self {
        Self { values, scales: None, packed: None }
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(values: &'a Tensor) -> Self {
        values.view().into()
    }
}

/// What one scale covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    None,
    Tensor,
    Row,
    Block,
    Mxfp4,
}

impl Scaling {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tensor => "tensor",
            Self::Row => "row",
            Self::Block => "block",
            Self::Mxfp4 => "mxfp4",
        }
    }
}

/// Checked scales, which a kernel indexes as (batch, row or block of rows, block of columns).
#[derive(Clone, Copy, Debug)]
pub(super) struct Scales<'a> {
    pub scaling: Scaling,
    pub given: Option<Checked<'a>>,
    indexed: Option<TensorView<'a>>,
}

impl Scales<'_> {
    pub const NONE: Self = Self { scaling: Scaling::None, given: None, indexed: None };
}

impl From<Scales<'_>> for Argument {
    fn from(scales: Scales<'_>) -> Self {
        scales.indexed.into()
    }
}

impl<'a> Operand<'a> {
    /// The memory that a product reads, and its scales. `values` has been checked but for its layout.
    pub(super) fn stored(
        &self,
        work: &Work,
        values: Checked<'a>,
        block_rows: usize,
    ) -> Result<(Checked<'a>, Scales<'a>)> {
        let name = values.name.tensor();
        match self.packed {
            Some(packed) if block_rows > 1 => {
                let packed = mxfp4::check_packed(work.check(name, packed)?, &values)?;
                Ok((packed, Scales { scaling: Scaling::Mxfp4, ..Scales::NONE }))
            }
            _ => {
                let scales = self.input_scales(work, name, block_rows)?;
                Ok((values.with_aligned_rows()?, scales))
            }
        }
    }

    /// Checks scales that are read. A block is `block_rows` high.
    pub(super) fn input_scales(
        &self,
        work: &Work,
        name: &'static str,
        block_rows: usize,
    ) -> Result<Scales<'a>> {
        let Some(given) = self.present_scales(work, name)? else { return Ok(Scales::NONE) };
        let values = self.values.shape();
        let (lead, [_, rows, columns]) =
            (&values[..values.len().saturating_sub(2)], self.values.extents());
        let blocks = [rows.div_ceil(block_rows), columns.div_ceil(SCALE_BLOCK)];
        let view = given.view;
        // A dimension of one broadcasts, so only vectors need turning to line up.
        let (scaling, indexed) = match view.shape().strip_prefix(lead) {
            _ if view.extents() == [1; 3] => (Scaling::Tensor, view),
            Some([]) => (Scaling::Tensor, view.with_trailing_ones(2)),
            Some([1, 1]) => (Scaling::Tensor, view),
            Some(rest) if rest == [rows] => (Scaling::Row, view.with_trailing_ones(1)),
            Some(rest) if rest == [rows, 1] => (Scaling::Row, view),
            Some(rest) if rest == blocks => (Scaling::Block, view),
            _ => {
                let rule = format!(
                    "must have the shape {:?} (per {block_rows}x{SCALE_BLOCK} block), {:?} (per row) or {lead:?} (per tensor), not {:?}",
                    [lead, &blocks].concat(),
                    [lead, &[rows]].concat(),
                    view.shape()
                );
                return Err(Error::argument(given.name, rule));
            }
        };
        require!(
            scaling != Scaling::Row || indexed.steps()[1] < MAX_EXTENT,
            given.name,
            "must have a stride under 2^30 between rows, not strides {:?}",
            view.strides()
        );
        Ok(Scales { scaling, given: Some(given), indexed: Some(indexed) })
    }

    /// Checks a result's scales: one to read, or one to write for each 1x128 block.
    pub(super) fn output_scales(&self, work: &Work, name: &'static str) -> Result<Scales<'a>> {
        let Some(given) = self.present_scales(work, name)? else { return Ok(Scales::NONE) };
        if matches!(given.shape(), [] | [1]) {
            let indexed = Some(given.view);
            return Ok(Scales { scaling: Scaling::Tensor, given: Some(given), indexed });
        }
        let [batches, rows, columns] = self.values.extents();
        let skipped = 3 - self.values.shape().len();
        let expected = [batches, rows, columns.div_ceil(SCALE_BLOCK)];
        let given = given
            .of_shape(&["groups", "rows", "ceil(columns/128)"][skipped..], &expected[skipped..])?
            .writable()?;
        Ok(Scales { scaling: Scaling::Block, given: Some(given), indexed: Some(given.view) })
    }

    fn present_scales(&self, work: &Work, name: &'static str) -> Result<Option<Checked<'a>>> {
        let dtype = self.values.dtype();
        require!(self.packed.is_none(), name, "is MXFP4, which only weights can be");
        require!(self.scales.is_some() || !dtype.is_fp8(), name, "is {dtype} and needs scales");
        require!(self.scales.is_none() || dtype.is_fp8(), name, "is {dtype} and takes no scales");
        self.scales
            .map(|scales| work.check(Name::ScalesOf(name), scales)?.of_type(&[DType::Fp32]))
            .transpose()
    }
}
