//! The tilings of templates/gemm/gemm_warp.cu, the warp-level kernel that every target has.

use super::{shape::Shape, tiling::Tiling};
use crate::{
    jit::Variant,
    ops::{SCALE_BLOCK, Scaling},
    template::builtin,
};

/// What follows from a tiling on its target.
pub(super) struct Block {
    warps_m: usize,
    warps_n: usize,
    pub threads: usize,
    pub per_sm: usize,
    shared_bytes: usize,
}

impl Block {
    /// `None` if the tile does not fit the registers or the shared memory.
    pub fn of(shape: &Shape, tiling: &Tiling) -> Option<Self> {
        let target = shape.target;
        let cells = tiling.rows * tiling.columns * shape.matrices();
        // FP8 holds a stage's partial sums beside the running ones.
        let held = cells * if shape.dtype.is_fp8() { 2 } else { 1 };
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

pub(super) fn all(shape: &Shape) -> Vec<Tiling> {
    let tiles = [
        (16, 64),
        (16, 128),
        (32, 64),
        (32, 128),
        (64, 64),
        (64, 128),
        (128, 64),
        (128, 128),
        (128, 192),
        (128, 256),
    ];
    let suits = |tiling: &Tiling| {
        Block::of(shape, tiling).is_some()
            // A scale for each column takes registers too.
            && (shape.b_scaling != Scaling::RowBlock || tiling.rows <= 32)
            && (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
    };
    tiles.into_iter().map(|(rows, columns)| Tiling::plain(rows, columns)).filter(suits).collect()
}

pub(super) fn variant(shape: &Shape, tiling: &Tiling) -> Variant {
    // A tiling that is not offered gets the template's defaults, and its assertions.
    let own = Block::of(shape, tiling).map(|block| {
        [
            ("WARPS_M", block.warps_m.into()),
            ("WARPS_N", block.warps_n.into()),
            ("BLOCKS_PER_SM", block.per_sm.into()),
            ("SHARED_BYTES", block.shared_bytes.into()),
        ]
    });
    tiling.variant_of(&builtin::GEMM_WARP, shape, own.into_iter().flatten())
}
