//! Copies matrices into the layout that the GEMM reads.

use super::{
    Work,
    rules::{Checked, Name},
};
use crate::{
    DType, Error, Operand, Result, Stream, TensorView, jit::Variant, runtime::arguments,
    template::builtin,
};

/// Copies `source`, of any strides, into `packed`, whose rows are contiguous and start at multiples
/// of 16 bytes; [`padded_pitch`](crate::padded_pitch) gives the least such pitch.
///
/// Most checkpoints need no packing. It is for transposed weights, and FP8 ones whose K is not a
/// multiple of 16. Experts are independent, so one can be replaced under a captured graph by
/// packing into [`select`](TensorView::select) of the whole. Scales stay as they are.
pub fn pack<'a>(
    stream: &Stream,
    source: impl Into<TensorView<'a>>,
    packed: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (source, packed) = (source.into(), packed.into());
    Work::run(stream, |work| plan(work, source, packed))
}

/// Converts FP8 weights from a checkpoint's e4m3fn to the e4m3fnuz of AMD's CDNA3, and packs them.
///
/// Every real value stays exactly as it was: elements keep their bits, which halves them, and the
/// scales are doubled. Negative zero, whose code is NaN in e4m3fnuz, becomes zero.
pub fn to_fnuz<'a>(stream: &Stream, source: Operand<'a>, converted: Operand<'a>) -> Result<()> {
    Work::run(stream, |work| plan_to_fnuz(work, source, converted))
}

pub(crate) fn plan_to_fnuz<'a>(
    work: &mut Work,
    source: Operand<'a>,
    converted: Operand<'a>,
) -> Result<()> {
    let values = work.check("source", source.values)?.of_type(&[DType::E4m3fn])?;
    let packed = work
        .check("converted", converted.values)?
        .of_type(&[DType::E4m3fnuz])?
        .with_aligned_rows()?;
    let scales = |name, operand: Operand<'a>| {
        let scales = operand.scales.ok_or_else(|| Error::argument(name, "needs scales"))?;
        work.check(Name::ScalesOf(name), scales)?.of_type(&[DType::Fp32])
    };
    let (scales, doubled) = (scales("source", source)?, scales("converted", converted)?);
    copy(work, values, packed.apart_from([scales, doubled])?, 1.0)?;
    copy(work, scales, doubled.apart_from([values])?, 2.0)
}

pub(crate) fn plan(work: &mut Work, source: TensorView<'_>, packed: TensorView<'_>) -> Result<()> {
    let source = work.check("source", source)?.of_type(&[
        DType::Bf16,
        DType::Fp16,
        DType::E4m3fn,
        DType::E4m3fnuz,
    ])?;
    copy(
        work,
        source,
        work.check("packed", packed)?.of_type(&[source.dtype()])?.with_aligned_rows()?,
        1.0,
    )
}

/// `factor` applies to fp32 alone.
fn copy(work: &mut Work, source: Checked<'_>, out: Checked<'_>, factor: f32) -> Result<()> {
    const THREADS: usize = 256;
    out.of_shape(&["as its source"], source.shape())?.writable()?.apart_from([source])?;
    if !source.is_empty() {
        let [matrices, rows, columns] = source.extents();
        let variant = Variant::new(
            &builtin::PACK,
            vec![("DTYPE", source.dtype().into()), ("OUT", out.dtype().into())],
        );
        let arguments =
            arguments![source: source.view, packed: out.view, matrices, rows, columns, factor];
        work.launch_over(
            variant,
            (matrices * rows).div_ceil(THREADS / work.target.warp_size()),
            THREADS,
            arguments,
        );
    }
    Ok(())
}
