//! A matrix with its scales, and what the scales' shape means.

use super::{
    MAX_EXTENT, SCALE_BLOCK, Work, mxfp4,
    rules::{Checked, Name},
};
use crate::{DType, Error, Result, Tensor, TensorView, device::Argument, error::require};

/// Values, and for FP8 the scales that they are multiplied by.
///
/// The shape of the scales says what each one covers. For values `[.., rows, K]`:
///
/// | scales | one scale for |
/// |---|---|
/// | one element, `[..]` or `[.., 1, 1]` | the tensor, or each matrix of it |
/// | `[.., rows]` or `[.., rows, 1]` | each row: a token, or an output channel |
/// | `[.., rows, ceil(K/128)]` | each 1x128 block |
/// | `[.., ceil(rows/128), ceil(K/128)]` | each 128x128 block of weights |
///
/// They are fp32, bf16, fp16 or e8m0, which may come as uint8. Block scales may also be int32 with
/// four e8m0 each, as DeepGEMM packs them; their last dimension is then `ceil(K/512)`.
///
/// A result's scales are fp32. Its block scales are written. A result may instead have one scale, of the shape `[]` or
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
    /// Each [`INTERLEAVE`] rows are followed by as many of another matrix, which the strides of
    /// `values` leave out.
    pub(crate) is_interleaved: bool,
}

/// As in problem.cuh.
pub(crate) const INTERLEAVE: usize = 8;

impl<'a> Operand<'a> {
    /// FP8 values with their scales. For other types, convert a view or a tensor with `into`.
    pub fn scaled(values: impl Into<TensorView<'a>>, scales: impl Into<TensorView<'a>>) -> Self {
        Self { scales: Some(scales.into()), ..values.into().into() }
    }

    /// For the Python package: the gate's and up's matrices of block-scaled weights whose rows
    /// change between the two every eight, as DeepGEMM's fused layer stores them. The scales have
    /// the gate's rows first. The intermediate size is a multiple of 128.
    #[doc(hidden)]
    pub fn interleaved(self) -> Result<[Self; 2]> {
        let (values, [_, rows, _]) = (self.values, self.values.extents());
        let scales = self.scales.filter(|it| it.shape().len() == 3 && values.is_contiguous());
        let Some(scales) = scales.filter(|_| values.shape().len() == 3) else {
            return Err(Error::argument("gate_up", "must be contiguous experts with block scales"));
        };
        require!(
            rows > 0
                && rows == scales.extents()[1] * SCALE_BLOCK
                && rows.is_multiple_of(2 * SCALE_BLOCK),
            "gate_up",
            "must have a multiple of 256 rows and a scale for each 128, not {rows} and {}",
            scales.extents()[1]
        );
        let blocks = scales.extents()[1] / 2;
        let half = |index: usize| -> Result<Self> {
            let values = values.slice(1, index * INTERLEAVE..index * INTERLEAVE + rows / 2)?;
            let scales = scales.slice(1, index * blocks..(index + 1) * blocks)?;
            Ok(Self { is_interleaved: true, ..Self::scaled(values, scales) })
        };
        Ok([half(0)?, half(1)?])
    }
}

impl<'a> From<TensorView<'a>> for Operand<'a> {
    fn from(values: TensorView<'a>) -> Self {
        Self { values, scales: None, packed: None, is_interleaved: false }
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
    /// 1x128 of activations, or 128x128 of weights.
    Block,
    /// 1x128 of weights.
    RowBlock,
    Mxfp4,
}

impl Scaling {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tensor => "tensor",
            Self::Row => "row",
            Self::Block => "block",
            Self::RowBlock => "row_block",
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

    /// Their type as a kernel's parameter names it.
    pub fn dtype(&self) -> DType {
        match self.given.map(|given| given.dtype()) {
            Some(DType::E8m0) => DType::Uint8,
            other => other.unwrap_or(DType::Fp32),
        }
    }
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
        use DType::{Bf16, E8m0, Fp16, Fp32, Int32, Uint8};
        let Some(given) = self.present_scales(work, name)? else { return Ok(Scales::NONE) };
        let given = given.of_type(&[Fp32, Bf16, Fp16, E8m0, Uint8, Int32])?;
        let (values, is_packed) = (self.values.shape(), given.dtype() == Int32);
        let (lead, [_, rows, columns]) =
            (&values[..values.len().saturating_sub(2)], self.values.extents());
        let depth = if is_packed { 4 * SCALE_BLOCK } else { SCALE_BLOCK };
        let blocks = [rows.div_ceil(block_rows), columns.div_ceil(depth)];
        let view = given.view;
        // A dimension of one broadcasts, so only vectors need turning to line up.
        let (scaling, indexed) = match view.shape().strip_prefix(lead) {
            Some(rest) if is_packed && rest == blocks => (Scaling::Block, view),
            Some(rest) if is_packed && rest == [rows, blocks[1]] => (Scaling::RowBlock, view),
            _ if is_packed => {
                let rule = format!(
                    "are int32 with four exponents each, and must have the shape {:?}, not {:?}",
                    [lead, &[rows, blocks[1]]].concat(),
                    view.shape()
                );
                return Err(Error::argument(given.name, rule));
            }
            _ if view.extents() == [1; 3] => (Scaling::Tensor, view),
            Some([]) => (Scaling::Tensor, view.with_trailing_ones(2)),
            Some([1, 1]) => (Scaling::Tensor, view),
            Some(rest) if rest == [rows] => (Scaling::Row, view.with_trailing_ones(1)),
            Some(rest) if rest == [rows, 1] => (Scaling::Row, view),
            Some(rest) if rest == blocks => (Scaling::Block, view),
            Some(rest) if rest == [rows, blocks[1]] => (Scaling::RowBlock, view),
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
        if matches!(given.of_type(&[DType::Fp32])?.shape(), [] | [1]) {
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
        self.scales.map(|scales| work.check(Name::ScalesOf(name), scales)).transpose()
    }
}
