//! Estimates a tiling's time. It uses only exactly rounded operations, so every machine picks the
//! same tilings.

mod constants;
mod spread;

pub(crate) use self::{
    constants::{Constants, FITTED, PLAIN_DENSE},
    spread::Spread,
};
use super::{
    shape::{Grouping, Shape},
    tiling::Tiling,
};

/// The time of one k-block, in the parts that a main loop knows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KBlock {
    /// The arithmetic of all the block's warps, which a falling clock slows.
    pub multiply: f32,
    /// That of one warpgroup, with its gaps.
    pub chain: f32,
    /// The bytes that enter the SM.
    pub feed: f32,
    /// What the loads take however few bytes they have.
    pub latency: f32,
    /// The loads, when all SMs compete for the L2 cache.
    pub contention: f32,
    /// What nothing overlaps.
    pub serial: f32,
    /// How many of them shared memory holds.
    pub stages: usize,
}

impl KBlock {
    /// For a main loop that has not been timed, from a guess at its time for each accumulator.
    pub(super) fn rough(shape: &Shape, tiling: &Tiling, per_accumulator: f32) -> Self {
        const PER_BYTE: f32 = 0.0044;
        Self {
            multiply: per_accumulator * tiling.accumulators(shape) as f32,
            serial: PER_BYTE * tiling.stage_bytes(shape) as f32,
            ..Self::default()
        }
    }
}

/// The 4-norm: the longest of things that overlap, and a little more where they are close.
#[inline(always)]
pub(super) fn overlapped<const N: usize>(times: [f32; N]) -> f32 {
    // In milliseconds, even the largest GEMM's fourth power is finite.
    let squares = times.map(|time| (time * 1e-6) * (time * 1e-6));
    squares.into_iter().fold(0.0, |sum, square| sum + square * square).sqrt().sqrt() * 1e6
}

pub(super) fn only_if(holds: bool, time: f32) -> f32 {
    if holds { time } else { 0.0 }
}

/// Unlike `f32::max` and `f32::min`, these are one vector instruction.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
pub(super) fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// All of a tiling's cost that the number of SMs does not change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    per_sm: f32,
    /// The share by which the SM's other block slows this one.
    crowding: f32,
    k_block: KBlock,
    k_blocks: f32,
    /// The share by which the clock falls when all SMs work.
    slowing: f32,
    /// A tile of a full wave, up to the next one's first k-block.
    full_tile: f32,
    tiles: f32,
    /// The width of the spread of their number.
    raggedness: f32,
    memory: f32,
    /// The launch, and the last tile's finish.
    fixed: f32,
    // The rest are from the constants of these names, where they apply.
    wave_overlap: f32,
    padding: f32,
    drain: f32,
    split_drain: f32,
    early_round: f32,
}

impl Estimate {
    pub fn new(constants: &Constants, shape: &Shape, tiling: &Tiling, rows_per_group: f32) -> Self {
        let (c, spread) = (constants, Spread::of(shape, tiling, rows_per_group));
        let Spread { groups, rows, row_tiles, column_tiles, .. } = spread;
        let is_routed = shape.grouping == Grouping::Ends;

        let row_bytes = (shape.k * shape.dtype.size()) as f32;
        let products = (shape.n * shape.matrices()) as f32 * row_bytes;
        let weights_again = match is_routed {
            true => c.routed_weights_again * (row_tiles - 1.0).min(1.0),
            false => c.weights_again * (1.0 - 1.0 / row_tiles),
        };
        let rows_again = c.rows_again * (1.0 - 1.0 / column_tiles);
        let rows_read = match shape.grouping {
            // Several experts read each token.
            _ if shape.is_gathered => 0.25 * rows,
            // The tiles also load the rows past a group's count, which no cache holds.
            Grouping::Masked => (1.0 + rows_again) * row_tiles * spread.loaded,
            _ => (c.rows_read + rows_again) * rows,
        };
        let read = products * shape.weight_ratio() * (1.0 + weights_again) + row_bytes * rows_read;
        let written = rows * (shape.n * shape.out.size()) as f32;

        let k_block = shape.main_loop.k_block(c, shape, tiling, &spread);
        let k_blocks = shape.k_blocks().div_ceil(tiling.split * tiling.parts);
        let launch = match (shape.is_gathered, is_routed) {
            (true, _) => c.gathered_launch,
            (false, true) => {
                c.early_launch
                    + only_if(k_blocks > k_block.stages, c.early_refill)
                    + only_if(tiling.cluster() > 1 && !tiling.is_compact, c.early_cluster)
            }
            (false, false) => c.launch,
        };
        let finish = finish(c, shape, tiling, &spread);
        // The last tile's stores are awaited in any case.
        let stored = spread.multiplied * (tiling.columns * shape.out.size()) as f32;
        let between_passes = c.store_drain * stored * (1.0 - 1.0 / tiling.store_passes as f32);
        let varies = if is_routed { (2.0 * rows_per_group).min(1.0) } else { 0.0 };
        let k_blocks = k_blocks as f32;
        let padded_rows = if is_routed { tiling.rows * tiling.per_sm() } else { 0 };
        let mut estimate = Self {
            per_sm: tiling.per_sm() as f32,
            crowding: only_if(tiling.is_compact, c.second_block),
            k_block,
            k_blocks,
            slowing: c.busy + c.heat * spread.warmth(c, shape),
            full_tile: finish + between_passes + only_if(tiling.split > 1, c.exchange_restart),
            tiles: groups * row_tiles * column_tiles * tiling.parts as f32,
            raggedness: c.ragged * varies * groups.sqrt() * column_tiles,
            memory: groups * (c.read * read + c.write * written),
            wave_overlap: c.wave_overlap,
            padding: c.padding * k_blocks * padded_rows as f32,
            drain: c.drain * varies,
            split_drain: only_if(tiling.split > 1, c.split_drain),
            early_round: only_if(is_routed && !shape.is_gathered, c.early_round),
            fixed: launch
                + c.tail * finish
                + only_if(tiling.cluster() > 1, c.cluster_launch)
                + only_if(
                    tiling.parts > 1,
                    c.launch + c.load_latency * tiling.trips_to_add_parts(shape) as f32,
                ),
        };
        estimate.full_tile += estimate.main_loop(1.0, 1.0);
        estimate
    }

    /// If so many clusters run at once. It has no branches, so that a menu's loops are vectorised.
    #[inline(always)]
    pub fn nanoseconds(&self, clusters: f32) -> f32 {
        let rounds = self.tiles / clusters;
        let full_waves =
            larger(spread::mean_ceiling(rounds, self.raggedness / clusters), 1.0) - 1.0;
        let last_fill = smaller(larger(rounds - full_waves, 0.01), 1.0);
        // A block that follows the previous kernel's need not get an SM to itself.
        let crowded = if full_waves > 0.0 { smaller(2.0 * last_fill, 1.0) } else { 1.0 };

        let full = full_waves * self.full_tile;
        let last = self.main_loop(smaller(last_fill * self.per_sm, 1.0), crowded);
        let full_memory = self.memory * full_waves / (full_waves + last_fill);
        let together = overlapped([full + last, self.memory]);
        let apart = overlapped([full, full_memory]) + overlapped([last, self.memory - full_memory]);
        let drained = self.drain * smaller(full_waves, 1.0) + self.split_drain * full_waves;
        let unhidden = drained * self.memory / larger(rounds, 1.0)
            + self.padding * rounds
            + self.early_round * smaller(rounds, 2.0);
        apart + self.wave_overlap * (together - apart) + unhidden + self.fixed
    }

    /// No more than it takes with so many clusters or fewer.
    pub fn lower_bound(&self, clusters: f32) -> f32 {
        let rounds = self.tiles / clusters;
        let waves = if self.raggedness > 0.0 { rounds } else { spread::ceiling(rounds) };
        let full_waves = larger(waves - 1.0, 0.0);
        overlapped([full_waves * self.full_tile + self.main_loop(0.0, 0.0), self.memory])
            + self.fixed
    }

    /// One tile's, when the share `busy` of the SMs is at work, and `crowded` of those have two blocks.
    #[inline(always)]
    fn main_loop(&self, busy: f32, crowded: f32) -> f32 {
        let KBlock { multiply, chain, feed, latency, contention, serial, stages: _ } = self.k_block;
        let blocks = 1.0 + self.crowding * crowded;
        let arithmetic = larger(blocks * multiply, chain) * (1.0 + self.slowing * busy);
        let times = [arithmetic, blocks * feed, blocks * contention * busy, latency];
        self.k_blocks * (overlapped(times) + blocks * serial)
    }
}

/// A tile's epilogue and store.
fn finish(c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> f32 {
    let per_thread = (tiling.accumulators(shape) / tiling.finishers()) as f32 / 128.0;
    // A swapped tile's threads load single elements. It is measured, and not fitted with the rest.
    const SCATTERED_LOAD: f32 = 60.0;
    let pass_bytes = tiling.columns / tiling.store_passes * shape.out.size();
    let each = only_if(shape.loads_in_epilogue && tiling.swapped, SCATTERED_LOAD)
        + c.store / shape.matrices() as f32
        + only_if(tiling.swapped, c.swapped_store)
        + only_if(!tiling.swapped && !pass_bytes.is_multiple_of(64), c.narrow_store)
        + only_if(shape.epilogue.is_gated, c.activation)
        + only_if(tiling.swapped && shape.out.is_fp8(), c.swapped_requantize);
    let exchanged = spread.multiplied * (tiling.columns * shape.matrices()) as f32;
    let exchange = c.exchange_sum * exchanged + c.exchange_block * (tiling.split - 1) as f32;
    c.tile + per_thread * each + only_if(tiling.split > 1, exchange)
}

pub(crate) fn nanoseconds(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> f32 {
    Estimate::new(shape.main_loop.constants(shape), shape, tiling, rows_per_group)
        .nanoseconds(tiling.resident_clusters(sms, tiling.per_sm()) as f32)
}
