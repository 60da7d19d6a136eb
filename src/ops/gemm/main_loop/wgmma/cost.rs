//! The time of a k-block on Hopper. The constants are in nanoseconds, fitted with those of gemm/cost.rs.

use super::tilings::mma_n;
use crate::ops::{
    format::STAGE_ROW_BYTES,
    gemm::{
        main_loop::tma,
        shape::{Grouping, Shape},
        tiling::{Pair, Tiling},
    },
};

/// A cycle of the tensor cores, at the clock that a loaded card holds.
const CYCLE: f32 = 0.63;
/// For each row of the M-side operand that a matrix instruction reads again.
const M_SIDE_READ: f32 = 0.3;
/// From a k-block's last matrix instruction to its result.
const LATENCY: f32 = 25.0;
/// Adding one FP8 partial sum: when another warpgroup fills the gap, and when none does.
const PROMOTE: f32 = 0.14;
const PROMOTE_ALONE: f32 = 0.5;
/// Reading and applying a block scale of one run of columns, or of one row of a swapped tile.
const RUN_SCALE: f32 = 3.1;
const ROW_SCALE: f32 = 0.7;
/// Issuing the copies of a stage, however small: without scales, and with them.
const ISSUE: f32 = 110.0;
const ISSUE_FP8: f32 = 120.0;
/// A byte of a stage entering an SM, and one more for each row that lies outside `a`.
const FEED: f32 = 0.0089;
const MISSING_ROW: f32 = 1.1;
/// Contention for the L2 cache when all SMs are busy, for each byte of `a` or `b` that one loads.
const L2_A: f32 = 0.00097;
const L2_B: f32 = 0.004;

/// The slowest of the tensor cores, one warpgroup's chain and the loads.
pub(super) fn k_block(shape: &Shape, tiling: &Tiling, rows_per_group: f32, fill: f32) -> f32 {
    let accumulators = tiling.accumulators_per_thread(shape) as f32;
    let (width, groups) = (mma_n(shape, tiling) as f32, tiling.consumer_groups());
    let parts = 2.0 * accumulators / width;
    if let Some(decode) = shape.format.packing().map(|packing| &packing.cost) {
        return decode.k_block[groups - 1]
            + groups as f32 * parts * (decode.mma_tile + decode.token * width);
    }
    // A narrow instruction waits for shared memory, not for the arithmetic.
    let multiply = 4.0 * parts * (width / 2.0).max((64.0 + width) / 4.0) * CYCLE;
    let (shared, alone) = if shape.dtype.is_fp8() {
        let scales = match tiling.swapped {
            true => ROW_SCALE * tiling.rows as f32,
            false => RUN_SCALE * tma::scale_runs(tiling) as f32,
        };
        (PROMOTE * accumulators + scales, PROMOTE_ALONE * accumulators + scales + LATENCY * parts)
    } else {
        (0.0, LATENCY)
    };
    let tensor_cores = groups as f32 * (multiply + shared + M_SIDE_READ * 64.0 * parts);

    let missing = match shape.grouping {
        Grouping::Dense => (tiling.rows as f32 - rows_per_group).max(0.0),
        _ => 0.0,
    };
    let feed = FEED * tiling.stage_bytes(shape) as f32 + MISSING_ROW * missing;
    let loaded = |rows: usize, shared_in| {
        (rows * STAGE_ROW_BYTES) as f32 * if tiling.pair == shared_in { 0.5 } else { 1.0 }
    };
    let contention = L2_A * loaded(tiling.rows, Pair::ShareA)
        + L2_B * loaded(tiling.columns * shape.matrices(), Pair::ShareB);
    let issue = if shape.dtype.is_fp8() { ISSUE_FP8 } else { ISSUE };
    tensor_cores.max(multiply + alone).max(feed).max(issue) + contention * fill
}
