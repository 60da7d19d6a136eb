//! A matrix with its scales, and what the scales' shape means.

use super::{
    MAX_EXTENT, SCALE_BLOCK, Work,
    format::{self, Format, INTERLEAVE, Layout, packed::Packed},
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
/// with columns that start at multiples of 16 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) values: TensorView<'a>,
    pub(crate) scales: Option<TensorView<'a>>,
    /// Packed weights. `values` then has their shape, and no memory.
    pub(crate) packed: Option<(Packed, TensorView<'a>)>,
    /// Each [`INTERLEAVE`] rows are followed by as many of another matrix, which the strides of
    /// `values` leave out.
    pub(crate) is_interleaved: bool,
}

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

/// What one scale of activations, or of a result, covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    None,
    Tensor,
    Row,
    /// 1x128.
    Block,
}

impl Scaling {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tensor => "tensor",
            Self::Row => "row",
            Self::Block => "block",
        }
    }

    /// That of weights which are stored alike.
    pub fn format(self) -> Format {
        match self {
            Self::None => Format::UNSCALED,
            Self::Tensor => Format::TENSOR,
            Self::Row => Format::ROW,
            Self::Block => Format::ROW_BLOCK,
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

impl<'a> Scales<'a> {
    /// fp32 `[batches, rows, 1]` in memory of the op's own.
    pub fn by_row(scales: TensorView<'a>) -> Self {
        Self { scaling: Scaling::Row, given: None, indexed: Some(scales) }
    }

    pub const NONE: Self = Self { scaling: Scaling::None, given: None, indexed: None };

    /// Their type as a kernel's parameter names it.
    pub fn dtype(&self) -> DType {
        match self.given.map(|given| given.dtype()) {
            Some(DType::E8m0) => DType::Uint8,
            other => other.unwrap_or(DType::Fp32),
        }
    }
}

/// A checked operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix<'a> {
    pub values: Checked<'a>,
    pub scales: Scales<'a>,
}

impl<'a> Matrix<'a> {
    pub fn tensors(&self) -> [Option<&Checked<'a>>; 2] {
        [Some(&self.values), self.scales.given.as_ref()]
    }
}

impl From<Scales<'_>> for Argument {
    fn from(scales: Scales<'_>) -> Self {
        scales.indexed.into()
    }
}

impl<'a> Operand<'a> {
    /// The memory that a GEMM reads of activations, and their scales. `values` has been checked
    /// but for its layout.
    pub(super) fn rows(&self, work: &Work, values: Checked<'a>) -> Result<Matrix<'a>> {
        let scales = self.input_scales(work, values.name.tensor())?;
        Ok(Matrix { values: values.with_aligned_rows()?, scales })
    }

    /// The same of weights, with their format.
    pub(super) fn weights(&self, work: &Work, values: Checked<'a>) -> Result<(Matrix<'a>, Format)> {
        let name = values.name.tensor();
        if let Some((packed, memory)) = self.packed {
            let values = packed.check(work.check(name, memory)?, &values)?;
            let (format, title) = (packed.format(), packed.packing().title);
            let needed = if format.has_channel_scales() { "needs" } else { "takes no" };
            require!(
                self.scales.is_some() == format.has_channel_scales(),
                name,
                "is {title}, which {needed} scales beside its packed ones"
            );
            let given =
                self.scales.map(|it| work.check(Name::ScalesOf(name), it)?.of_type(&[DType::Fp32]));
            let (scales, _) = self.scales_among(given.transpose()?, &[])?;
            return Ok((Matrix { values, scales }, format));
        }
        let (scales, format) =
            self.scales_among(self.present_scales(work, name)?, format::UNPACKED)?;
        let layout = if self.is_interleaved { Layout::Interleaved } else { Layout::Rows };
        let format = Format { scale: scales.dtype(), layout, ..format };
        Ok((Matrix { values: values.with_aligned_rows()?, scales }, format))
    }

    /// Checks the scales of activations.
    pub(super) fn input_scales(&self, work: &Work, name: &'static str) -> Result<Scales<'a>> {
        Ok(self.scales_among(self.present_scales(work, name)?, &[Format::ROW_BLOCK])?.0)
    }

    /// Checks scales that are read: for the tensor, for each row, or for the blocks of one of the `formats`.
    fn scales_among(
        &self,
        given: Option<Checked<'a>>,
        formats: &[Format],
    ) -> Result<(Scales<'a>, Format)> {
        use DType::{Bf16, E8m0, Fp16, Fp32, Int32, Uint8};
        let Some(given) = given else {
            return Ok((Scales::NONE, Format::UNSCALED));
        };
        let given = given.of_type(&[Fp32, Bf16, Fp16, E8m0, Uint8, Int32])?;
        let (values, is_packed) = (self.values.shape(), given.dtype() == Int32);
        let (lead, [_, rows, columns]) =
            (&values[..values.len().saturating_sub(2)], self.values.extents());
        let blocks = |format: &Format| {
            let [rows, columns] = format.blocks([rows, columns]);
            [rows, if is_packed { columns.div_ceil(4) } else { columns }]
        };
        let blocked = || formats.iter().filter(|format| format.rows_of_k_scale().is_some());
        let view = given.view;
        let rest = view.shape().strip_prefix(lead);
        let by_block = blocked().find(|format| rest == Some(&blocks(format)));
        // A dimension of one broadcasts, so only vectors need turning to line up.
        let (scaling, indexed) = match rest {
            _ if is_packed && by_block.is_some() => (Scaling::Block, view),
            _ if is_packed => {
                let rule = format!(
                    "are int32 with four exponents each, and must have the shape {:?}, not {:?}",
                    [lead, &blocks(&Format::ROW_BLOCK)].concat(),
                    view.shape()
                );
                return Err(Error::argument(given.name, rule));
            }
            _ if view.extents() == [1; 3] => (Scaling::Tensor, view),
            Some([]) => (Scaling::Tensor, view.with_trailing_ones(2)),
            Some([1, 1]) => (Scaling::Tensor, view),
            Some(rest) if rest == [rows] => (Scaling::Row, view.with_trailing_ones(1)),
            Some(rest) if rest == [rows, 1] => (Scaling::Row, view),
            _ if by_block.is_some() => (Scaling::Block, view),
            _ => {
                let usual = blocked().next().map(|usual| {
                    let (shape, [rows, columns]) = ([lead, &blocks(usual)].concat(), usual.block);
                    format!("{shape:?} (per {rows}x{columns} block), ")
                });
                let rule = format!(
                    "must have the shape {}{:?} (per row) or {lead:?} (per tensor), not {:?}",
                    usual.unwrap_or_default(),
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
        let format =
            by_block.filter(|_| scaling == Scaling::Block).map_or(scaling.format(), |it| *it);
        Ok((Scales { scaling, given: Some(given), indexed: Some(indexed) }, format))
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
        if let Some((packed, _)) = self.packed {
            let rule = format!("is {}, which only weights can be", packed.packing().title);
            return Err(Error::argument(name, rule));
        }
        require!(self.scales.is_some() || !dtype.is_fp8(), name, "is {dtype} and needs scales");
        require!(self.scales.is_none() || dtype.is_fp8(), name, "is {dtype} and takes no scales");
        self.scales.map(|scales| work.check(Name::ScalesOf(name), scales)).transpose()
    }
}
