//! The tilings that fit Hopper's registers and shared memory.

use crate::ops::{
    SCALE_BLOCK, Scaling,
    gemm::{
        main_loop::tma,
        shape::{Grouping, Shape},
        tiling::{Pair, Tiling},
    },
};

pub(super) fn all(shape: &Shape) -> Vec<Tiling> {
    let swapped = |rows, columns| Tiling { swapped: true, ..Tiling::plain(rows, columns) };
    let mut all = Vec::new();
    for rows in [8, 16, 32, 48, 64, 96, 128] {
        for columns in [64, 128, 256] {
            all.extend([1, 2, 3, 4, 6, 8].map(|split| Tiling { split, ..swapped(rows, columns) }));
        }
    }
    // Packed weights have only this form. For routed rows, its finer steps can save a tile in each group.
    if shape.format.is_packed() || shape.grouping == Grouping::Ends {
        for rows in [80, 112, 144, 160, 176] {
            all.extend([128, 256].map(|columns| swapped(rows, columns)));
        }
    }
    // Twice as many tiles without a split, which batch-invariant calls cannot have.
    if shape.format.is_packed() && shape.epilogue.is_gated && shape.is_batch_invariant {
        all.extend([16, 32, 64, 128].map(|rows| swapped(rows, 32)));
    }
    let widths: [(usize, &[usize]); 2] = [
        (64, &[16, 32, 48, 64, 96, 112, 128, 192, 256]),
        (128, &[32, 64, 96, 112, 128, 160, 176, 192, 224, 256]),
    ];
    for (rows, widths) in widths {
        for &columns in widths {
            for pair in [Pair::None, Pair::ShareA, Pair::ShareB] {
                let plain = Tiling::plain(rows, columns);
                all.extend([1, 2].map(|store_passes| Tiling { pair, store_passes, ..plain }));
            }
        }
    }
    all.retain(|tiling| suits(shape, tiling));
    all
}

fn suits(shape: &Shape, tiling: &Tiling) -> bool {
    let Tiling { rows, columns, swapped, pair, split, store_passes } = *tiling;
    let pass_bytes = columns / store_passes * shape.out.size();
    let exchange_bytes = split * rows / tma::finishers(tiling) * columns * shape.matrices() * 4;
    let row_maxima_bytes = if swapped { 32 * rows + 8 } else { 24 };
    let stages = tma::stages(shape, tiling, row_maxima_bytes);
    let one_pass = tma::stages(shape, &Tiling { store_passes: 1, ..*tiling }, row_maxima_bytes);
    tma::n_side(shape, tiling) <= 256
        && registers(shape, tiling) <= 200
        && stages >= 3
        // Pairs gain nothing there, and might not all run at once on a GPU that ranks share.
        && (!shape.is_part() || (tiling.consumer_groups() == 2 && tiling.cluster() == 1))
        && (swapped || !shape.format.is_packed() && shape.format.rows_of_k_scale() != Some(1))
        && (split == 1 || !shape.is_batch_invariant)
        && (!shape.writes_scales() || columns == SCALE_BLOCK)
        // Callers start groups at multiples of 128 rows, and a tile across two costs twice.
        && (shape.grouping != Grouping::RowIds || 128usize.is_multiple_of(rows))
        // A group's last rows would leave half of such a pair idle.
        && (pair != Pair::ShareB || shape.grouping == Grouping::Dense)
        && (pair != Pair::ShareA || shape.n > columns)
        && (split == 1 || (shape.k_blocks() >= 2 * split && exchange_bytes <= stages * tiling.stage_bytes(shape)))
        && columns.is_multiple_of(16 * store_passes)
        && pass_bytes.is_multiple_of(32)
        // A second pass is worth it only where it buys a stage that is missed.
        && (store_passes == 1 || (one_pass < 5 && stages > one_pass))
}

/// FP8 needs room for one instruction's result beside the accumulators, so a wide tile takes two.
pub(super) fn mma_n(shape: &Shape, tiling: &Tiling) -> usize {
    let n_side = tma::n_side(shape, tiling);
    if shape.dtype.is_fp8() && n_side > 192 { n_side / 2 } else { n_side }
}

/// A consumer thread's registers for accumulators, partial accumulators and scales.
fn registers(shape: &Shape, tiling: &Tiling) -> usize {
    let (accumulators, format) = (tiling.accumulators_per_thread(shape), &shape.format);
    let partial = if shape.dtype.is_fp8() { mma_n(shape, tiling) / 2 } else { 0 };
    let row_scales =
        if tiling.swapped && shape.a_scaling == Scaling::Block { tiling.rows / 4 } else { 0 };
    let block_scales = match format.rows_of_k_scale() {
        Some(1) => 4 * accumulators / tiling.rows,
        Some(_) => tma::scale_runs(tiling) * shape.matrices(),
        None => 0,
    };
    // Unrounded results stay in their registers while the channels' scales arrive.
    let channel_scales = if format.has_channel_scales() && shape.out.size() == 4 { 16 } else { 0 };
    let decoded = format.packing().map_or(0, |it| it.cost.registers * accumulators / tiling.rows);
    accumulators + decoded + partial + row_scales + block_scales + channel_scales
}
