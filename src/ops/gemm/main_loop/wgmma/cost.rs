//! The time of a k-block on Hopper.

use super::tilings;
use crate::ops::{
    format::{Packing, STAGE_ROW_BYTES},
    gemm::{
        cost::{Constants, KBlock, Spread, only_if, overlapped},
        main_loop::tma,
        shape::{Grouping, Shape},
        tiling::{Pair, Tiling},
    },
};

pub(super) fn k_block(c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> KBlock {
    let [multiply, chain] = multiply(c, shape, tiling, spread);

    let is_fp8 = shape.dtype.is_fp8();
    let rows = spread.loaded * STAGE_ROW_BYTES as f32;
    let weights = tiling.weight_bytes(shape) as f32;
    let issue = match (shape.is_gathered, is_fp8) {
        (true, _) => c.issue_gathered,
        (false, true) => c.issue_fp8,
        (false, false) => c.issue,
    };
    let stages = tilings::stages(shape, tiling).min(16);
    // The consumers hold a stage until the next one's instructions have started, but for FP8.
    let loading = stages as f32 - if is_fp8 { 0.5 } else { 1.5 };
    let latency = c.load_latency
        + only_if(tiling.pair != Pair::None, c.pair_latency)
        + only_if(shape.is_gathered, c.gather_latency);
    let k_blocks = shape.k_blocks().div_ceil(tiling.split) as f32;
    let half_if = |pair| if tiling.pair == pair { 0.5 } else { 1.0 };
    let (own_rows, own_weights) = (rows * half_if(Pair::ShareA), weights * half_if(Pair::ShareB));
    let from_l2 =
        own_rows * (c.l2_rows + c.l2_far_rows / spread.column_tiles) + own_weights * c.l2_weights;
    let blocks = spread.row_tiles * spread.column_tiles * tiling.cluster() as f32;
    let waves = blocks / shape.target.nominal_sms() as f32;
    let apart = (own_rows + own_weights) * c.l2_apart * waves / (waves + c.half_apart);
    KBlock {
        multiply: multiply * slowed_by_loads(c, shape, tiling, spread),
        chain,
        feed: c.feed * (rows + weights),
        latency: overlapped([issue, latency / loading]),
        contention: from_l2 * (1.0 + c.drift * k_blocks / (k_blocks + 64.0)) + apart,
        serial: only_if(shape.is_gathered, c.gathered_row * spread.loaded)
            + only_if(tiling.pair == Pair::ShareA, c.shared_rows),
        stages,
    }
}

/// Loads cost power even where their time is hidden, so a long GEMM clocks higher in large tiles.
fn slowed_by_loads(c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> f32 {
    // Those of a 128x256 tile, for which `heat` holds.
    const USUAL_BYTES: f32 = 1.5;
    const COMPUTE_BOUND_ROWS: f32 = 256.0;
    // FP8 takes two instructions for more, which gains only where they share their block scales.
    let has_gain = !shape.dtype.is_fp8() || shape.format.rows_of_k_scale().is_some();
    let columns = (tiling.columns * shape.matrices()).min(if has_gain { 512 } else { 192 }) as f32;
    let rows = if tiling.is_flexible() { spread.multiplied } else { tiling.height as f32 };
    // Such tiles load the most rows for a product, and a pair reads those from the L2 cache once.
    let shares_rows = !has_gain && shape.grouping != Grouping::Dense && tiling.pair == Pair::ShareA;
    let row_share = if shares_rows { 0.75 } else { 1.0 };
    let bytes = STAGE_ROW_BYTES as f32 * (1.0 / rows + row_share / columns);
    let each = match (shape.grouping, shape.dtype.is_fp8()) {
        (Grouping::Dense, _) => c.heat_feed_dense,
        (_, true) => c.heat_feed_fp8,
        (_, false) => c.heat_feed,
    };
    let busy = (spread.rows / COMPUTE_BOUND_ROWS).min(1.0);
    let slowing = each * spread.warmth(c, shape) * busy * busy * (bytes - USUAL_BYTES);
    1.0 + only_if(!shape.format.is_packed(), slowing)
}

/// The time of all warpgroups on the tensor cores, and that of one's chain of instructions.
fn multiply(c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> [f32; 2] {
    let (widest, groups) = (tilings::mma_n(shape, tiling) as f32, tiling.consumer_groups() as f32);
    let accumulators = tiling.accumulators_per_thread(shape) as f32;
    let parts = 2.0 * accumulators / widest;
    let width = if tiling.swapped { spread.multiplied } else { widest };
    // As in main_loop.cuh.
    let choices = if tiling.is_flexible() && tiling.rows > 64 { 1.0 } else { 0.0 };
    if let Some(Packing { cost, .. }) = shape.format.packing() {
        let tokens = cost.token_time * c.decode_token * width;
        let fixed = (c.decode + choices * c.decode_choice) / tiling.per_sm() as f32;
        // An FP8 sum is awaited and added before the next tile is decoded.
        let awaited = only_if(shape.dtype.is_fp8(), c.latency_fp8 + tokens);
        let alone = c.lone_decode + parts * (cost.time * c.lone_decode_tile + awaited);
        let mma_tile = cost.time * c.decode_tile + tokens;
        return [fixed + groups * parts * mma_tile, alone + choices * c.lone_decode_choice];
    }
    // A narrow instruction waits for shared memory, not for the arithmetic.
    let instructions = 4.0 * parts * (width / 2.0).max((64.0 + width) / 4.0) * c.cycle;
    let (scales, gaps) = match (shape.dtype.is_fp8(), tiling.swapped) {
        (false, swapped) => {
            (only_if(swapped && width > 192.0, c.high_swapped), c.latency + choices * c.choice)
        }
        (true, swapped) => {
            let runs = c.run_scale * tma::scale_runs(tiling) as f32;
            let scales = if swapped { c.row_scale * width } else { runs };
            (scales, c.promote * accumulators + c.latency_fp8 * parts)
        }
    };
    let working = groups * (1.0 - spread.half_tiles * (1.0 - c.half_tile));
    [working * (instructions + c.m_side * 64.0 * parts + scales), instructions + scales + gaps]
}
