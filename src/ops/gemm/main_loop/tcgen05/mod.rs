//! Blackwell's main loop, which multiplies into tensor memory: templates/gemm/sm_100a/.

mod cost;
mod stage;

use self::stage::Stage;
use super::{Block, Fused, MainLoop, tma};
use crate::{
    Result, Target,
    jit::Variant,
    ops::{
        SCALE_BLOCK,
        gemm::{
            cost::{Constants, KBlock, Spread},
            problem::Problem,
            shape::{Grouping, Shape},
            tiling::{Pair, Tiling},
        },
    },
    runtime::Launch,
};

/// The lanes of tensor memory.
const LANES: usize = 128;

#[derive(Debug)]
pub(super) struct Tcgen05;

/// It leaves in passes of 32 KiB at most, unless a gate leaves no registers for that.
fn plain(shape: &Shape, columns: usize, pair: Pair) -> Tiling {
    let store_passes =
        if shape.epilogue.is_gated { 1 } else { (columns * shape.out.size() / 256).max(1) };
    Tiling { pair, store_passes, ..Tiling::plain(LANES, columns) }
}

fn swapped(rows: usize, split: usize) -> Tiling {
    Tiling { swapped: true, split, ..Tiling::plain(rows, LANES) }
}

#[allow(private_interfaces)]
impl MainLoop for Tcgen05 {
    fn name(&self) -> &'static str {
        "tcgen05"
    }

    fn is_for(&self, target: Target) -> bool {
        target.has_tcgen05()
    }

    fn has_scaled_mma(&self, _: Target) -> bool {
        true
    }

    /// It takes no operand from registers, which is where packed weights are decoded.
    fn runs(&self, shape: &Shape) -> bool {
        !shape.format.is_packed() || shape.needs_scaled_mma()
    }

    fn kind_of(&self, _: &Shape, tiling: &Tiling) -> Option<Tiling> {
        Some(match tiling.swapped {
            true => swapped(16, tiling.split.min(2)),
            false => Tiling { pair: tiling.pair, store_passes: 2, ..Tiling::plain(LANES, 256) },
        })
    }

    fn tilings(&self, shape: &Shape) -> Vec<Tiling> {
        // A part of a kernel has no cluster, and a pair must agree on its rows' ids.
        let may_pair = !shape.is_part() && shape.grouping != Grouping::RowIds;
        let may_split = !shape.is_part() && !shape.is_batch_invariant;
        let alone = [32, 64, 128, 256].map(|columns| plain(shape, columns, Pair::None));
        let paired = [64, 128, 256].map(|columns| plain(shape, columns, Pair::ShareB));
        let low = [(16, 1), (32, 1), (64, 1), (16, 2), (16, 4), (16, 8), (32, 2), (32, 4)];
        let low = low.map(|(rows, split)| swapped(rows, split));
        let fits = |tiling: &Tiling| {
            let n_side = tma::n_side(shape, tiling);
            n_side <= 256
                && (tiling.pair == Pair::None || may_pair && n_side >= 128)
                && (tiling.split == 1 || may_split && 2 * tiling.split <= shape.k_blocks())
                && (!shape.needs_scaled_mma() || tiling.columns >= 64)
                && Stage::of(shape, tiling).count >= 3
                && (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
        };
        low.into_iter().chain(alone).chain(paired).filter(fits).collect()
    }

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant {
        tma::variant(shape, tiling, tma::n_side(shape, tiling))
    }

    fn constants(&self, _: &Shape) -> &'static Constants {
        &cost::BLACKWELL
    }

    fn k_block(&self, c: &Constants, shape: &Shape, tiling: &Tiling, spread: &Spread) -> KBlock {
        cost::k_block(c, shape, tiling, spread)
    }

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block> {
        let shape = &problem.shape;
        // Of a gated pair, one block has the gate and the other up.
        let box_rows = tiling.columns.min(stage::held_rows(shape, tiling));
        let streams_weights = tiling.swapped && shape.grouping != Grouping::Dense;
        Ok(tma::block(problem, tiling, 1, box_rows, streams_weights))
    }

    fn fused(&self, target: Target, _: [&Launch; 2], dispatch_bytes: usize) -> Fused {
        tma::fused(target, dispatch_bytes)
    }
}
