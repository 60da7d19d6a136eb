//! Blackwell's main loop, which multiplies into tensor memory: templates/gemm/sm_100a/.

use super::{Block, Fused, MainLoop, tma};
use crate::{
    Result, Target,
    jit::Variant,
    ops::{
        SCALE_BLOCK,
        gemm::{
            cost::{Constants, KBlock, Spread},
            problem::Problem,
            shape::Shape,
            tiling::Tiling,
        },
    },
    runtime::Launch,
};

#[derive(Debug)]
pub(super) struct Tcgen05;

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

    fn kind_of(&self, _: &Shape, _: &Tiling) -> Option<Tiling> {
        Some(Tiling::plain(128, 128))
    }

    fn tilings(&self, shape: &Shape) -> Vec<Tiling> {
        // The row maxima, and for a scaled instruction the widened weights too.
        let own_bytes = if shape.needs_scaled_mma() { 37 << 10 } else { 1024 + 128 };
        let fits = |tiling: &Tiling| {
            let n_side = tma::n_side(shape, tiling);
            n_side <= 256
                && (!shape.needs_scaled_mma() || n_side >= 128 && tiling.columns >= 64)
                && tma::stages(shape, tiling, own_bytes) >= 3
                && (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
        };
        [32, 64, 128, 256]
            .into_iter()
            .map(|columns| Tiling::plain(128, columns))
            .filter(fits)
            .collect()
    }

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant {
        tma::variant(shape, tiling, tma::n_side(shape, tiling))
    }

    fn k_block(&self, _: &Constants, shape: &Shape, tiling: &Tiling, _: &Spread) -> KBlock {
        KBlock::rough(shape, tiling, 0.01)
    }

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block> {
        Ok(tma::block(problem, tiling, 1, false))
    }

    fn fused(&self, target: Target, _: [&Launch; 2], dispatch_bytes: usize) -> Fused {
        tma::fused(target, dispatch_bytes)
    }
}
