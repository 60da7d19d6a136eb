//! The waves, the depth and the LDS of a block of the CDNA loop.

use crate::{
    Target,
    ops::{
        format::STAGE_ROW_BYTES,
        gemm::{shape::Shape, tiling::Tiling},
    },
};

/// What a wave loads with one instruction.
const CHUNK_BYTES: usize = 1024;
const WAVE_SIZE: usize = 64;

/// What follows from a tiling on its target.
pub(super) struct Geometry {
    pub waves_m: usize,
    pub waves_n: usize,
    /// K-blocks in flight.
    pub ahead: usize,
    pub shared_bytes: usize,
}

impl Geometry {
    /// `None` if the tile does not fit the registers or the LDS.
    pub fn of(shape: &Shape, tiling: &Tiling) -> Option<Self> {
        let (atoms_m, atoms_n) = (tiling.rows / 16, tiling.columns / 16);
        let is_large = tiling.accumulators(shape) >= 16384 && tiling.rows >= 64;
        let waves = if is_large || shape.is_part() { 8 } else { atoms_n.min(4) };
        // Waves above each other would each decode the same weights.
        let is_decoded = shape.format.is_packed() && !shape.needs_scaled_mma();
        let is_tall = tiling.rows > tiling.columns * shape.matrices();
        let waves_n = match (is_large && !is_decoded, is_tall) {
            (true, true) => 2,
            (true, false) => 4,
            (false, _) => waves.min(atoms_n),
        };
        let waves_m = waves / waves_n;
        let accumulators = tiling.accumulators(shape) / (waves * WAVE_SIZE);

        // As in loader.cuh, where each slice of packed weights is a piece of its own.
        let pieces = shape.matrices() * shape.format.stage_slices(shape.dtype);
        let piece_bytes = tiling.weight_bytes(shape) / pieces;
        let rounds = |bytes: usize| bytes.div_ceil(waves * CHUNK_BYTES);
        let loads = rounds(tiling.rows * STAGE_ROW_BYTES) + pieces * rounds(piece_bytes);

        // Block scales, or the rest of a fused layer, take registers too.
        let is_crowded = shape.has_block_scales() || shape.is_part();
        let is_tight = is_crowded && shape.target == Target::Gfx942;
        // So do a scale and a bias for each column, and what a user's epilogue loads.
        let has_scales = shape.dtype.is_fp8() || shape.format.has_channel_scales();
        let has_wide_epilogue = (has_scales && shape.biased) || shape.loads_in_epilogue;
        let most_accumulators =
            if is_tight || has_wide_epilogue || shape.is_part() { 96 } else { 128 };
        let stage = tiling.stage_bytes(shape);
        let room = shape.target.shared_bytes() / tiling.per_sm();
        // The counter of a wave's loads stops at 63, and scales count too.
        let wanted = if is_large { 2 - usize::from(is_tight) } else { (48 / loads).min(8) };
        let (most, stages) = match shape.target {
            Target::Gfx950 => ((room / stage).checked_sub(1)?, None),
            _ => {
                let spare = (if is_crowded { 112 } else { 144usize }).saturating_sub(accumulators);
                ((spare / (4 * loads)).max(1), Some((room / stage).min(2)))
            }
        };
        // The loop takes whole rounds of so many k-blocks, and a large tile feels each.
        let suits = |ahead: &usize| !is_large || shape.k_blocks().is_multiple_of(*ahead);
        let ahead = (1..=wanted.min(most).min(shape.k_blocks())).rfind(suits)?;
        let stages = stages.unwrap_or(ahead + 1);

        let results = tiling.rows * tiling.columns * shape.out.size();
        let fits = accumulators <= most_accumulators
            && stages > 0
            && piece_bytes >= CHUNK_BYTES
            && atoms_m.is_multiple_of(waves_m)
            && atoms_n.is_multiple_of(waves_n)
            && (waves <= 4 || !tiling.is_compact);
        let shared_bytes = results.clamp(stages * stage, room).max(4096);
        fits.then_some(Self { waves_m, waves_n, ahead, shared_bytes })
    }

    pub fn threads(&self) -> usize {
        self.waves_m * self.waves_n * WAVE_SIZE
    }
}
