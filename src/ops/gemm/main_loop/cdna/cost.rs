//! The CDNA loop's cost, from the chips' data sheets. Nothing here has been fitted to a card.

use super::geometry::Geometry;
use crate::{
    Target,
    ops::{
        format::STAGE_ROW_BYTES,
        gemm::{
            cost::{Constants, FITTED, KBlock, Spread},
            shape::Shape,
            tiling::Tiling,
        },
    },
};

/// Memory is taken to reach 80% of the MI300X's 5.3 TB/s. No kernel starts under the one before.
const CDNA3: Constants = Constants {
    launch: 3000.0,
    early_launch: 3000.0,
    early_round: 0.0,
    early_refill: 0.0,
    // Nothing hides a tile's first loads or its stores.
    tile: 1500.0,
    tail: 0.0,
    read: 0.000_236,
    write: 0.000_236,
    second_block: 1.0,
    cycle: 1.0 / 2.1,
    load_latency: 700.0,
    ..FITTED
};

/// The MI355X has 8 TB/s.
const CDNA4: Constants = Constants { read: 0.000_156, write: 0.000_156, cycle: 1.0 / 2.4, ..CDNA3 };

pub(super) fn constants(target: Target) -> &'static Constants {
    if target == Target::Gfx950 { &CDNA4 } else { &CDNA3 }
}

pub(super) fn k_block(
    c: &Constants,
    shape: &Shape,
    tiling: &Tiling,
    block: &Geometry,
    spread: &Spread,
) -> KBlock {
    const SIMDS: f32 = 4.0;
    const VECTOR_CYCLES: f32 = 4.0;
    const BARRIER_CYCLES: f32 = 120.0;
    const L1_BYTES: f32 = 64.0;
    let is_cdna4 = shape.target == Target::Gfx950;
    // For an atom of 16x16 over one k-block, in 16 bits and FP8 alike; and the LDS's bytes a cycle.
    let (mfma_cycles, lds_bytes) = if is_cdna4 { (32.0, 256.0) } else { (64.0, 128.0) };
    let [atoms, waves_m, waves_n] =
        [tiling.accumulators(shape) / 256, block.waves_m, block.waves_n].map(|it| it as f32);

    let pair_instructions = match shape.format.packing().filter(|_| !shape.needs_scaled_mma()) {
        None => 0.0,
        Some(packing) if is_cdna4 && packing.suits_scaled_mma => 1.5,
        Some(_) => 12.0,
    };
    let pairs = (tiling.columns * shape.matrices() / 2) as f32 * waves_m;
    let vector = VECTOR_CYCLES
        * (pair_instructions * pairs + f32::from(shape.has_block_scales()) * 4.0 * atoms);

    let (tokens, weights) =
        ((tiling.rows * STAGE_ROW_BYTES) as f32, tiling.weight_bytes(shape) as f32);
    let reads = (tokens * waves_n + weights * waves_m) / lds_bytes;
    let busy = (mfma_cycles * atoms).max(vector) / SIMDS;
    // On CDNA3 the block writes each stage between its barriers.
    let landing = if is_cdna4 { 0.0 } else { (tokens + weights) / lds_bytes };
    KBlock {
        multiply: c.cycle * busy.max(reads),
        chain: c.cycle * (mfma_cycles * atoms + vector) / (waves_m * waves_n),
        feed: spread
            .own_read(c, shape, tiling.weight_bytes(shape))
            .max(c.cycle * (tokens + weights) / L1_BYTES),
        latency: c.load_latency / block.ahead as f32,
        contention: 0.0,
        serial: c.cycle * (BARRIER_CYCLES + landing),
        stages: block.ahead,
    }
}
