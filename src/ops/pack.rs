//! Copies matrices into the layout that the GEMM reads.

use super::{Work, rules::OPERANDS};
use crate::{Result, Stream, TensorView, jit::Variant, template::builtin};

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
    Work::run(stream, |work| plan(work, source.into(), packed.into()))
}

fn plan(work: &mut Work, source: TensorView<'_>, packed: TensorView<'_>) -> Result<()> {
    const WARPS: usize = 8;
    let source = work.check("source", source)?.of_type(&OPERANDS)?;
    let packed = work
        .check("packed", packed)?
        .of_type(&[source.dtype()])?
        .of_shape(&["as source"], source.shape())?
        .with_aligned_rows()?
        .writable()?
        .apart_from([source])?;
    if !source.is_empty() {
        let [matrices, rows, columns] = source.extents();
        let variant = Variant::new(&builtin::PACK, vec![("DTYPE", source.dtype().into())]);
        let arguments = vec![
            source.view.into(),
            packed.view.into(),
            matrices.into(),
            rows.into(),
            columns.into(),
        ];
        work.launch_over(variant, (matrices * rows).div_ceil(WARPS), WARPS * 32, arguments);
    }
    Ok(())
}
