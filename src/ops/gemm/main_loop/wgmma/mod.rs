//! Hopper's main loop: templates/gemm/sm_90a/.

mod cost;
mod tilings;

use std::ops::Range;

use super::{Block, Fused, MainLoop, tma};
use crate::{
    DType, Result, Target,
    jit::Variant,
    ops::gemm::{
        cost::{Constants, FITTED, KBlock, PLAIN_DENSE, Spread},
        problem::Problem,
        shape::{Grouping, Shape},
        tiling::{Pair, Tiling},
    },
    runtime::Launch,
};

#[derive(Debug)]
pub(super) struct Wgmma;

#[allow(private_interfaces)]
impl MainLoop for Wgmma {
    fn name(&self) -> &'static str {
        "wgmma"
    }

    fn is_for(&self, target: Target) -> bool {
        target == Target::Sm90a
    }

    /// Gathering takes up to a tenth more time where the tensor cores are the limit. For wide
    /// experts that is more than a sorted copy of the tokens takes.
    fn most_gathered_rows(&self, dtype: DType, is_packed: bool, channels: usize) -> Option<f32> {
        let (widest, memory_bound_rows) = match (is_packed, dtype.is_fp8()) {
            (true, false) => (2560, 20.0),
            (true, true) => (2560, 48.0),
            (false, true) => (3072, 192.0),
            (false, false) => (5120, 192.0),
        };
        Some(if channels <= widest { f32::INFINITY } else { memory_bound_rows })
    }

    fn tilings(&self, shape: &Shape) -> Vec<Tiling> {
        tilings::all(shape)
    }

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant {
        tma::variant(shape, tiling, tilings::mma_n(shape, tiling))
    }

    fn constants(&self, shape: &Shape) -> &'static Constants {
        if shape.is_plain_dense() { &PLAIN_DENSE } else { &FITTED }
    }

    fn k_block(
        &self,
        constants: &Constants,
        shape: &Shape,
        tiling: &Tiling,
        spread: &Spread,
    ) -> KBlock {
        cost::k_block(constants, shape, tiling, spread)
    }

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block> {
        let streams = streams_weights(&problem.shape, tiling, problem.rows_per_group);
        let box_rows = tiling.columns / if tiling.pair == Pair::ShareB { 2 } else { 1 };
        Ok(tma::block(problem, tiling, tiling.consumer_groups(), box_rows, streams))
    }

    fn fused(&self, target: Target, _: [&Launch; 2], dispatch_bytes: usize) -> Fused {
        tma::fused(target, dispatch_bytes)
    }
}

/// Whether the L2 cache should drop the weights first, and so keep rows, results and code. That
/// saves a few microseconds where weights are read about once, but reads them a little slower.
fn streams_weights(shape: &Shape, tiling: &Tiling, rows_per_group: f32) -> bool {
    const BYTES: Range<f32> = 8e6..1e9;
    let matrix = shape.n * shape.matrices() * shape.k * shape.dtype.size();
    let read = matrix as f32 * shape.groups as f32 * rows_per_group.min(1.0);
    // The scheduler's first band of rows, if it also leaves over half of the cache free.
    let row_bytes = rows_per_group * (shape.k * shape.dtype.size()) as f32;
    let rows_stay = rows_per_group <= 2048.0 && row_bytes <= 20e6;
    let has_few_rows = match shape.grouping {
        Grouping::Dense => rows_per_group <= 256.0 || shape.is_plain_dense() && rows_stay,
        Grouping::Masked => rows_per_group <= 16.0,
        _ => tiling.rows <= 16 && rows_per_group <= 16.0,
    };
    has_few_rows && BYTES.contains(&read) && !shape.format.is_packed()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType::E4m3fn, ops::gemm::plan};

    #[test]
    fn weights_are_streamed_only_where_they_are_read_about_once() {
        let dense = |n, k| Shape::plain(Target::Sm90a, &Wgmma, E4m3fn, n, k);
        let experts = Shape { groups: 32, grouping: Grouping::Ends, ..dense(7168, 2048) };
        let streams =
            |shape, rows| streams_weights(&shape, &plan::choose(&shape, rows, 132).tiling, rows);
        assert!(streams(dense(4096, 7168), 64.0) && streams(experts, 4.0));
        assert!(!streams(dense(4096, 7168), 4096.0) && !streams(experts, 128.0));
        let plain = |n, k| Shape::plain(Target::Sm90a, &Wgmma, crate::DType::Bf16, n, k);
        assert!(streams(plain(14336, 5120), 280.0) && !streams(dense(14336, 5120), 280.0));
        assert!(!streams(plain(7168, 16384), 1000.0) && !streams(plain(5120, 1536), 3000.0));
        // A gate is small, and every block reads all of it.
        assert!(!streams(dense(256, 7168), 64.0));
    }
}
