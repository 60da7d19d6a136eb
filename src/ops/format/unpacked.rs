//! The formats that GEMMs read as checkpoints store them: 16-bit, and FP8 with its kinds of scale.

use super::{Element, Format, Layout, STAGE_ROW_BYTES, WHOLE};
use crate::{DType, TensorView, device::TensorMap, ops::SCALE_BLOCK};

/// As in problem.cuh.
pub(crate) const INTERLEAVE: usize = 8;

impl Format {
    pub const UNSCALED: Self = Self { element: Element::Half, ..fp8("none", [WHOLE; 2]) };
    pub const TENSOR: Self = fp8("tensor", [WHOLE; 2]);
    pub const ROW: Self = fp8("row", [1, WHOLE]);
    pub const BLOCK: Self = fp8("block", [SCALE_BLOCK; 2]);
    pub const ROW_BLOCK: Self = fp8("row_block", [1, SCALE_BLOCK]);
}

const fn fp8(name: &'static str, block: [usize; 2]) -> Format {
    Format { name, element: Element::Fp8, scale: DType::Fp32, block, layout: Layout::Rows }
}

/// One of two interleaved matrices, with each run of rows of any expert as a batch.
pub(super) fn interleaved_map(values: &TensorView<'_>, tile_rows: usize) -> TensorMap {
    let ([groups, n, k], plain) =
        (values.extents(), TensorMap::new(values, INTERLEAVE, STAGE_ROW_BYTES));
    TensorMap {
        extents: [k, INTERLEAVE, groups * n / INTERLEAVE].map(|extent| extent as u64),
        pitches: [plain.pitches[0], 2 * INTERLEAVE as u64 * plain.pitches[0]],
        box_batches: tile_rows / INTERLEAVE,
        ..plain
    }
}
