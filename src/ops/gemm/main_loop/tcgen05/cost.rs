//! The tcgen05 loop's cost, from the B200's data sheet. Nothing here has been fitted to a card.

use super::{
    LANES,
    stage::{Stage, held_rows},
};
use crate::ops::{
    format::STAGE_ROW_BYTES,
    gemm::{
        cost::{Constants, FITTED, KBlock, Spread},
        main_loop::tma,
        shape::Shape,
        tiling::Tiling,
    },
};

/// Memory is taken to reach 85% of 8 TB/s. A tile is finished under the next one's MMAs, but for
/// the last.
pub(super) const BLACKWELL: Constants = Constants {
    read: 0.000_147,
    write: 0.000_147,
    cycle: 1.0 / 1.9,
    tile: FITTED.tile / 4.0,
    store: FITTED.store / 4.0,
    activation: FITTED.activation / 4.0,
    tail: FITTED.tail * 4.0,
    exchange_restart: 0.0,
    early_launch: FITTED.launch,
    early_round: 0.0,
    early_refill: 0.0,
    early_cluster: 0.0,
    ..FITTED
};

pub(super) fn k_block(c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> KBlock {
    let (stage, held) = (Stage::of(shape, tiling), held_rows(shape, tiling));
    // The tensor cores take two cycles for each column, and shared memory gives a row in a cycle.
    let (instructions, rows_read) = match tiling.swapped {
        true => (shape.matrices(), LANES + tiling.rows),
        false => (1, LANES + held),
    };
    let multiply = (instructions * rows_read.max(2 * tma::n_side(shape, tiling))) as f32;
    // Each of the four schedulers reads and adds a column in about three cycles.
    let drain =
        if stage.promotes { 3.0 * (tiling.accumulators(shape) / LANES) as f32 / 2.0 } else { 0.0 };
    let weights = tiling.weight_bytes(shape) * held / (tiling.columns * shape.matrices());
    let bytes = (tiling.rows * STAGE_ROW_BYTES + weights) as f32;
    KBlock {
        multiply: c.cycle * multiply,
        chain: c.cycle * if stage.has_two_buffers { drain } else { drain + multiply },
        feed: (c.feed * bytes).max(spread.own_read(c, shape, weights)),
        latency: c.load_latency / stage.count as f32,
        contention: c.l2_weights * bytes,
        serial: 0.0,
        stages: stage.count,
    }
}
