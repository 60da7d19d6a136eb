//! Estimates a tiling's time. Only the order of the estimates matters.
//!
//! The constants are in nanoseconds. They are fitted to the output of
//! `warpsmith bench gemm --alternatives N` on an H100 and an H200, over dense and grouped shapes of 1 to 4096
//! rows a group, with WGMMA. The other main loops borrow them, with a rougher time for a stage.

use super::{
    shape::{Grouping, Role, Shape},
    tiling::{Pair, STAGE_ROW_BYTES, Tiling, steps},
};
use crate::target::MainLoop;

/// A cycle of the tensor cores, at the clock that a loaded card holds.
const CYCLE: f32 = 0.63;
/// For each 64 rows of the tall operand that a matrix instruction reads again.
const TALL_READ: f32 = 0.3;
/// A stage of MXFP4, with two warpgroups and with one; then for each 64 rows of weights, whose
/// decoding the tensor cores wait for, and for each token that they are multiplied by.
const DECODE_STAGE: f32 = 90.0;
const DECODE_STAGE_ALONE: f32 = 130.0;
const DECODE_SLAB: f32 = 63.0;
const DECODE_TOKEN: f32 = 0.83;
/// From a stage's last matrix instruction to its result.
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
/// A stage of the other main loops, for each of its bytes and for each sum of the tile.
const OTHER_FEED: f32 = 0.0044;
const WARP_CELL: f32 = 0.028;
const TCGEN05_CELL: f32 = 0.01;
/// Finishing a tile; then for each sum of a thread, by how it is stored.
const TILE: f32 = 400.0;
const STORE: f32 = 4.8;
const STORE_SWAPPED: f32 = 12.0;
const SECOND_PASS: f32 = 2.9;
/// Adding up a split tile; then for each of its sums, and for each further block.
const EXCHANGE: f32 = 1600.0;
const EXCHANGE_SUM: f32 = 0.26;
const EXCHANGE_BLOCK: f32 = 280.0;
/// A byte of device memory.
const MEMORY: f32 = 0.00033;
/// Memory is slower by these shares when SMs are idle, and when several tiles read the same weights.
const STARVED: f32 = 0.23;
const READ_AGAIN: f32 = 0.18;
/// With fixed turns over uneven groups, blocks that share operands drift apart. This share of all
/// that they load then comes from memory again.
const DRIFT: f32 = 0.1;
/// Their pairs are this much slower than their loads suggest.
const ROUTED_PAIR: f32 = 1.03;
/// Groups end with a ragged round of tiles, which loses this share of a round's time in memory.
const LAST_ROUND: f32 = 0.03;
/// The share of the work that shows even behind slow memory. It keeps padding from looking free.
const UNHIDDEN: f32 = 0.048;
/// A launch, a launch of clusters, and each sum of a thread's last tile, which nothing hides.
const LAUNCH: f32 = 1100.0;
const CLUSTER: f32 = 220.0;
const TAIL: f32 = 6.4;

/// How the rows of a product fall into tiles.
struct Spread {
    /// Groups that have rows.
    groups: f32,
    /// Units that the rows of a group make.
    row_units: f32,
    /// Rounds in which the clusters take a unit each.
    waves: f32,
    /// The share of the SMs at work in an average round.
    fill: f32,
}

impl Spread {
    fn of(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> Self {
        let (unit_rows, unit_columns) = tiling.unit();
        let rows = rows_per_group.max(1.0);
        // Routing gives groups about Poisson sizes; four points have that mean and variance.
        let deviation = if shape.grouping == Grouping::Ends { rows.sqrt() } else { 0.0 };
        let sizes = [-1.36, -0.4, 0.4, 1.36].map(|apart| (rows + apart * deviation).max(1.0));
        let row_units =
            sizes.map(|size| (size / unit_rows as f32).ceil()).iter().sum::<f32>() / 4.0;

        // A cluster lies within one of the chip's uneven groups of SMs, so large ones strand some.
        let usable = match tiling.cluster() {
            1 | 2 => sms,
            3 | 4 => sms * 10 / 11,
            _ => sms * 4 / 5,
        };
        let groups = shape.groups as f32 * rows_per_group.min(1.0);
        let units = groups * row_units * shape.n.div_ceil(unit_columns) as f32;
        let waves = (units / (usable / tiling.cluster()).max(1) as f32).ceil().max(1.0);
        let fill = (units * tiling.cluster() as f32 / waves / sms as f32).min(1.0);
        Self { groups, row_units, waves, fill }
    }
}

pub(crate) fn nanoseconds(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> f32 {
    let spread = Spread::of(shape, tiling, rows_per_group, sms);
    let sums = tiling.sums(shape) as f32;
    let store = if tiling.swapped { STORE_SWAPPED } else { STORE }
        + SECOND_PASS * (tiling.store_passes - 1) as f32;
    let exchange = EXCHANGE
        + EXCHANGE_SUM * (tiling.rows * tiling.columns * shape.matrices()) as f32
        + EXCHANGE_BLOCK * (tiling.split - 1) as f32;
    let tile = steps(shape).div_ceil(tiling.split) as f32
        * stage(shape, tiling, rows_per_group, &spread)
        + TILE
        + sums * store
        + if tiling.split > 1 { exchange } else { 0.0 };
    let drifts =
        shape.grouping == Grouping::Ends && (shape.role == Role::Whole || tiling.split > 1);
    let is_routed_pair = drifts && tiling.pair != Pair::None;
    let compute = spread.waves * tile * if is_routed_pair { ROUTED_PAIR } else { 1.0 };

    let row_bytes = (shape.k * shape.dtype.size()) as f32;
    let weights = (shape.n * shape.matrices()) as f32 * row_bytes * shape.weight_ratio();
    let activations = rows_per_group.max(1.0) * (row_bytes + (shape.n * shape.out.size()) as f32);
    let slowdown = 1.0
        + STARVED * (1.0 - spread.fill * spread.waves).max(0.0)
        + READ_AGAIN * (spread.row_units - 1.0).min(1.0);
    let memory = spread.groups * (weights + activations) * MEMORY * slowdown;

    // The 8-norm: the larger of the two, and a little more where they are close. It uses only
    // exactly rounded operations, so every machine draws up the same menu.
    let ratio = compute.min(memory) / compute.max(memory);
    let fourth = (ratio * ratio) * (ratio * ratio);
    let both = compute.max(memory) * (1.0 + fourth * fourth).sqrt().sqrt().sqrt();
    let round = (sms * steps(shape).div_ceil(tiling.split) * tiling.stage_bytes(shape)) as f32;
    let loaded = spread.waves * spread.fill * round;
    let ends_raggedly = shape.grouping != Grouping::Dense && spread.waves > 1.0;
    let last_round = if ends_raggedly { tiling.split as f32 * round } else { 0.0 };
    let sharing = if drifts { (spread.row_units - 1.0).min(1.0) } else { 0.0 };
    both + UNHIDDEN * compute
        + (DRIFT * sharing * loaded + LAST_ROUND * last_round) * MEMORY
        + LAUNCH
        + TAIL * sums
        + if tiling.cluster() > 1 { CLUSTER } else { 0.0 }
}

/// One stage of one block: the slowest of the tensor cores, one warpgroup's chain and the loads.
fn stage(shape: &Shape, tiling: &Tiling, rows_per_group: f32, spread: &Spread) -> f32 {
    if shape.main_loop != MainLoop::Wgmma {
        let cells = (tiling.rows * tiling.columns * shape.matrices()) as f32;
        let cell = if shape.main_loop == MainLoop::Warp { WARP_CELL } else { TCGEN05_CELL };
        return cell * cells + OTHER_FEED * tiling.stage_bytes(shape) as f32;
    }
    let (sums, width) = (tiling.sums(shape) as f32, tiling.mma_width(shape) as f32);
    let parts = 2.0 * sums / width;
    if shape.is_mxfp4() {
        let fixed = if tiling.math_groups() == 1 { DECODE_STAGE_ALONE } else { DECODE_STAGE };
        return fixed + tiling.math_groups() as f32 * parts * (DECODE_SLAB + DECODE_TOKEN * width);
    }
    // A narrow instruction waits for shared memory, not for the arithmetic.
    let multiply = 4.0 * parts * (width / 2.0).max((64.0 + width) / 4.0) * CYCLE;
    let (shared, alone) = if shape.dtype.is_fp8() {
        let scales = if tiling.swapped {
            ROW_SCALE * tiling.rows as f32
        } else {
            RUN_SCALE * tiling.runs() as f32
        };
        (PROMOTE * sums + scales, PROMOTE_ALONE * sums + scales + LATENCY * parts)
    } else {
        (0.0, LATENCY)
    };
    let tensor_cores = tiling.math_groups() as f32 * (multiply + shared + TALL_READ * 64.0 * parts);

    let missing = if shape.grouping == Grouping::Dense {
        (tiling.rows as f32 - rows_per_group).max(0.0)
    } else {
        0.0
    };
    let feed = FEED * tiling.stage_bytes(shape) as f32 + MISSING_ROW * missing;
    let loaded = |rows: usize, shared_in| {
        (rows * STAGE_ROW_BYTES) as f32 * if tiling.pair == shared_in { 0.5 } else { 1.0 }
    };
    let contention = L2_A * loaded(tiling.rows, Pair::ShareA)
        + L2_B * loaded(tiling.columns * shape.matrices(), Pair::ShareB);
    tensor_cores.max(multiply + alone).max(feed).max(if shape.dtype.is_fp8() {
        ISSUE_FP8
    } else {
        ISSUE
    }) + contention * spread.fill
}
