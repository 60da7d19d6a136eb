//! Estimates a tiling's time. Only the order of the estimates matters.
//!
//! The constants are in nanoseconds. They are fitted to the output of
//! `warpsmith bench gemm --alternatives N` on an H100 and an H200, over dense and grouped shapes of 1 to 4096
//! rows a group, with WGMMA. The other main loops borrow them, and each gives its own time for a k-block.

use super::{
    shape::{Grouping, Role, Shape},
    tiling::{Pair, Tiling},
};

/// Finishing a tile; then for each sum of a thread, by how it is stored.
const TILE: f32 = 400.0;
const STORE: f32 = 4.8;
const STORE_SWAPPED: f32 = 12.0;
const SECOND_PASS: f32 = 2.9;
/// Adding up a split tile; then for each of its accumulators, and for each further block.
const EXCHANGE: f32 = 1600.0;
const EXCHANGE_SUM: f32 = 0.26;
const EXCHANGE_BLOCK: f32 = 280.0;
/// A byte of device memory.
const MEMORY: f32 = 0.00033;
/// Memory is slower by these shares when SMs are idle, and when several tiles read the same weights.
const STARVED: f32 = 0.23;
const READ_AGAIN: f32 = 0.18;
/// With a static schedule over uneven groups, blocks that share operands drift apart. This share of all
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

/// How the rows of a GEMM fall into tiles.
struct Spread {
    /// Groups that have rows.
    groups: f32,
    /// Cluster tiles that the rows of a group make.
    row_tiles: f32,
    /// Rounds in which the clusters take a tile each.
    waves: f32,
    /// The share of the SMs at work in an average round.
    fill: f32,
}

impl Spread {
    fn of(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> Self {
        let (cluster_rows, cluster_columns) = tiling.cluster_tile();
        let rows = rows_per_group.max(1.0);
        // Routing gives groups about Poisson sizes; four points have that mean and variance.
        let deviation = if shape.grouping == Grouping::Ends { rows.sqrt() } else { 0.0 };
        let sizes = [-1.36, -0.4, 0.4, 1.36].map(|apart| (rows + apart * deviation).max(1.0));
        let row_tiles =
            sizes.map(|size| (size / cluster_rows as f32).ceil()).iter().sum::<f32>() / 4.0;

        // A cluster lies within one of the chip's uneven groups of SMs, so large ones strand some.
        let usable = match tiling.cluster() {
            1 | 2 => sms,
            3 | 4 => sms * 10 / 11,
            _ => sms * 4 / 5,
        };
        let groups = shape.groups as f32 * rows_per_group.min(1.0);
        let tiles = groups * row_tiles * shape.n.div_ceil(cluster_columns) as f32;
        let waves = (tiles / (usable / tiling.cluster()).max(1) as f32).ceil().max(1.0);
        let fill = (tiles * tiling.cluster() as f32 / waves / sms as f32).min(1.0);
        Self { groups, row_tiles, waves, fill }
    }
}

pub(crate) fn nanoseconds(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> f32 {
    let spread = Spread::of(shape, tiling, rows_per_group, sms);
    let accumulators = tiling.accumulators_per_thread(shape) as f32;
    let store = if tiling.swapped { STORE_SWAPPED } else { STORE }
        + SECOND_PASS * (tiling.store_passes - 1) as f32;
    let exchange = EXCHANGE
        + EXCHANGE_SUM * tiling.accumulators(shape) as f32
        + EXCHANGE_BLOCK * (tiling.split - 1) as f32;
    let tile = shape.k_blocks().div_ceil(tiling.split) as f32
        * shape.main_loop.k_block_nanoseconds(shape, tiling, rows_per_group, spread.fill)
        + TILE
        + accumulators * store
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
        + READ_AGAIN * (spread.row_tiles - 1.0).min(1.0);
    let memory = spread.groups * (weights + activations) * MEMORY * slowdown;

    // The 8-norm: the larger of the two, and a little more where they are close. It uses only
    // exactly rounded operations, so every machine picks the same candidates.
    let ratio = compute.min(memory) / compute.max(memory);
    let fourth = (ratio * ratio) * (ratio * ratio);
    let both = compute.max(memory) * (1.0 + fourth * fourth).sqrt().sqrt().sqrt();
    let round = (sms * shape.k_blocks().div_ceil(tiling.split) * tiling.stage_bytes(shape)) as f32;
    let loaded = spread.waves * spread.fill * round;
    let ends_raggedly = shape.grouping != Grouping::Dense && spread.waves > 1.0;
    let last_round = if ends_raggedly { tiling.split as f32 * round } else { 0.0 };
    let sharing = if drifts { (spread.row_tiles - 1.0).min(1.0) } else { 0.0 };
    both + UNHIDDEN * compute
        + (DRIFT * sharing * loaded + LAST_ROUND * last_round) * MEMORY
        + LAUNCH
        + TAIL * accumulators
        + if tiling.cluster() > 1 { CLUSTER } else { 0.0 }
}

/// A k-block of a main loop that has not been timed, from a guess at its time for each accumulator.
pub(super) fn rough_k_block(shape: &Shape, tiling: &Tiling, per_accumulator: f32) -> f32 {
    const PER_BYTE: f32 = 0.0044;
    per_accumulator * tiling.accumulators(shape) as f32
        + PER_BYTE * tiling.stage_bytes(shape) as f32
}
