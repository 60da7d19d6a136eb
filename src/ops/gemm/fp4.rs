//! Rounds a GEMM's rows to NVFP4, for weights that take such.

use super::{problem::Problem, shape::Grouping};
use crate::{
    DType, Error, Result, TensorView,
    jit::Variant,
    ops::{
        Work,
        operand::{Matrix, Scales},
        rules::Checked,
    },
    runtime::arguments,
    template::builtin,
};

/// As in quantize_nvfp4.cu, which pads rows to whole k-blocks.
const THREADS: usize = 256;
const BLOCK_K: usize = 256;

/// A row's bytes of codes, of block scales, and of its own scale.
fn row_bytes(k: usize) -> [usize; 3] {
    let padded = k.next_multiple_of(BLOCK_K);
    [padded / 2, padded / 16, size_of::<f32>()]
}

/// The size of [`Links::quantized`](super::Links::quantized).
pub(crate) fn quantized_bytes(rows: usize, k: usize) -> usize {
    rows.saturating_mul(row_bytes(k).iter().sum())
}

pub(super) fn variant(dtype: DType, k: usize) -> Variant {
    Variant::new(&builtin::QUANTIZE_NVFP4, vec![("K", k.into()), ("DTYPE", dtype.into())])
}

/// Plans the rounding, and has the problem read its results.
pub(super) fn plan(work: &mut Work, problem: &mut Problem<'_>) -> Result<()> {
    let Problem { shape, a, b, groups, links, .. } = *problem;
    let rule = "is packed for FP4 activations, which only an MLP or a layer has room for";
    let room = links.quantized.ok_or_else(|| Error::argument(b.values.name, rule))?;
    let [batches, rows, _] = a.values.extents();
    let address = room.slice(0, 0..quantized_bytes(batches * rows, shape.k))?.address;
    let [codes, blocks, own] = row_bytes(shape.k);
    let piece = |before: usize, dtype: DType, bytes: usize| {
        let start = address + (batches * rows * before) as u64;
        TensorView::new(room.device, start, dtype, &[batches, rows, bytes / dtype.size()], None)
    };
    let block_scales = piece(codes, DType::Uint8, blocks)?;
    let row_scales = piece(codes + blocks, DType::Fp32, own)?;
    // A layer's rows have room for the most that could come, of which few are in use.
    let counts = match (shape.grouping, groups) {
        (Grouping::Masked, Some(counts)) => Some(counts.view),
        (Grouping::Ends, Some(ends)) if !ends.is_empty() => {
            Some(ends.slice(0, shape.groups - 1..shape.groups)?)
        }
        _ => None,
    };
    let arguments = arguments![
        x: a.values.view,
        codes: piece(0, DType::Uint8, codes)?,
        block_scales,
        row_scales,
        counts,
        batches,
        rows,
    ];
    work.launch_over(variant(shape.dtype, shape.k), batches * rows, THREADS, arguments);

    let values = Checked { view: piece(0, shape.dtype, codes)?, ..a.values };
    problem.a = Matrix { values, scales: Scales::by_row(row_scales) };
    problem.code_scales = Some(block_scales);
    Ok(())
}
