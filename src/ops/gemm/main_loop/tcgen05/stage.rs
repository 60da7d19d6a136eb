//! The stages and buffers of the tcgen05 loop, as in its stage.cuh and fragment.cuh.

use crate::{
    DType,
    ops::{
        Scaling,
        format::STAGE_ROW_BYTES,
        gemm::{
            main_loop::tma,
            shape::Shape,
            tiling::{Pair, Tiling},
        },
    },
};

/// Of the weights, the gate's and up's together.
pub(super) fn held_rows(shape: &Shape, tiling: &Tiling) -> usize {
    tiling.columns * shape.matrices() / if tiling.pair == Pair::None { 1 } else { 2 }
}

pub(super) struct Stage {
    /// Whether scales force each k-block's sums out of tensor memory.
    pub promotes: bool,
    pub has_two_buffers: bool,
    /// How many shared memory holds, at least.
    pub count: usize,
}

impl Stage {
    pub fn of(shape: &Shape, tiling: &Tiling) -> Self {
        let is_e8m0 = |scale| matches!(scale, DType::Uint8 | DType::Int32);
        let promotes = (shape.a_scaling == Scaling::Block && !is_e8m0(shape.a_scale))
            || (shape.format.rows_of_k_scale().is_some() && !is_e8m0(shape.format.scale));
        let weight_rows = tiling.columns * shape.matrices();
        let sets = match shape.format.is_packed() || (shape.has_block_scales() && !promotes) {
            true if shape.format.takes_fp4() => 4,
            is_block_scaled => usize::from(is_block_scaled),
        };
        let panels = sets * (1 + weight_rows.div_ceil(128));
        let scales = 512 * panels + 4 * sets * (weight_rows + tiling.rows);
        let bytes = (tiling.rows + held_rows(shape, tiling)) * STAGE_ROW_BYTES + scales;

        let sums = tiling.accumulators(shape);
        let staging = tiling.rows * tiling.columns / tiling.store_passes * shape.out.size();
        // The rest is for the row maxima and the barriers.
        let fixed = staging + (tiling.split - 1) * 4 * sums + 1536;
        let each = bytes.next_multiple_of(1024) + tma::bytes_beside_stage(shape, tiling);
        Self {
            promotes,
            has_two_buffers: 2 * sums / 128 + 4 * panels <= 512,
            count: (shape.target.shared_bytes().saturating_sub(fixed) / each).min(16),
        }
    }
}
