//! The warps and the shared memory of a block of the warp-level loop.

use crate::ops::gemm::{shape::Shape, tiling::Tiling};

/// What follows from a tiling on its target.
pub(super) struct Geometry {
    pub warps_m: usize,
    pub warps_n: usize,
    pub threads: usize,
    pub per_sm: usize,
    pub shared_bytes: usize,
}

impl Geometry {
    /// `None` if the tile does not fit the registers or the shared memory.
    pub fn of(shape: &Shape, tiling: &Tiling) -> Option<Self> {
        let target = shape.target;
        // FP8 holds a stage's partial accumulators beside the accumulators.
        let held = tiling.accumulators(shape) * if shape.dtype.is_fp8() { 2 } else { 1 };
        let is_large = held > 16384;
        // FP8 also holds scales, which would make the smaller block spill.
        let needs_more = is_large || shape.is_part() || (shape.dtype.is_fp8() && held > 8192);
        let threads = if target.is_amd() || needs_more { 256 } else { 128 };
        // With fewer rows a thread holds fewer scales, both of `a` and of the result.
        let is_crowded =
            is_large && shape.dtype.is_fp8() && shape.writes_scales() && !target.is_amd();
        let warps_m = if tiling.rows < 64 {
            1
        } else if is_crowded {
            4
        } else {
            2
        };
        let warps_n = threads / target.warp_size() / warps_m;

        // A second block hides the first one's barriers. NVIDIA keeps 1 KiB for each.
        let stage = tiling.stage_bytes(shape);
        let (least, wanted, most) = if target.is_amd() { (1, 2, 2) } else { (2, 3, 4) };
        let half = (target.shared_bytes() - 1024) / 2;
        let results = tiling.rows * tiling.columns * shape.out.size();
        let fills_registers =
            if target.is_amd() { is_large || shape.is_part() } else { needs_more };
        let per_sm = if !fills_registers && half >= results.max(wanted * stage) { 2 } else { 1 };
        let room = if per_sm == 2 { half } else { target.shared_bytes() };
        let stages = (room / stage).min(most);

        let fits = held / threads <= 128
            && stages >= least
            && results <= room
            && tiling.columns.is_multiple_of(16 * warps_n);
        fits.then_some(Self {
            warps_m,
            warps_n,
            threads,
            per_sm,
            shared_bytes: results.max(stages * stage),
        })
    }
}
