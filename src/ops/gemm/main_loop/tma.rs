//! What WGMMA and tcgen05 share: the pipeline of templates/gemm/tma/, which TMA fills and empties.

use super::{Block, Fused};
use crate::{
    DType, Target,
    device::{Argument, TensorMap},
    jit::Variant,
    ops::{
        SCALE_BLOCK, Scaling,
        format::STAGE_ROW_BYTES,
        gemm::{
            problem::Problem,
            shape::{Grouping, Shape},
            tiling::{Pair, Tiling},
        },
        operand::Matrix,
        rules::Checked,
    },
    runtime::arguments,
    template::builtin,
};

/// The side of the tile that lies along the matrix instruction's N.
pub(super) fn n_side(shape: &Shape, tiling: &Tiling) -> usize {
    if tiling.swapped { tiling.rows } else { tiling.columns * shape.matrices() }
}

/// Stretches of columns that each fetch their own block scale.
pub(super) fn scale_runs(tiling: &Tiling) -> usize {
    tiling.columns / power_of_two_factor(tiling.columns, SCALE_BLOCK)
}

/// Blocks of a split that each finish some of the rows.
pub(super) fn finishers(tiling: &Tiling) -> usize {
    (1..=tiling.split).rev().find(|count| (tiling.rows / 8).is_multiple_of(*count)).unwrap_or(1)
}

/// Block scales of `a` that a stage has room for.
fn scale_rows(shape: &Shape, tiling: &Tiling) -> usize {
    match (shape.a_scaling, shape.grouping) {
        (Scaling::Block, Grouping::Ends | Grouping::RowIds) => tiling.rows + 4,
        (Scaling::Block, _) => tiling.rows,
        _ => 4,
    }
}

/// At most as many as pipeline.cuh fits beside the main loop's `own_bytes` of shared memory.
pub(super) fn stages(shape: &Shape, tiling: &Tiling, own_bytes: usize) -> usize {
    let Tiling { rows, columns, store_passes, .. } = *tiling;
    let staging = rows / finishers(tiling) * columns / store_passes * shape.out.size();
    let runs = if shape.format.rows_of_k_scale() == Some(1) { columns } else { scale_runs(tiling) };
    let metadata = 4 * scale_rows(shape, tiling) + 16 + 4 * runs * shape.matrices();
    shape.target.shared_bytes().saturating_sub(staging + own_bytes + 32)
        / (tiling.stage_bytes(shape) + metadata.next_multiple_of(128) + 16)
}

pub(super) fn variant(shape: &Shape, tiling: &Tiling, mma_n: usize) -> Variant {
    let own = [
        ("MMA_N", mma_n.into()),
        ("SWAPPED", tiling.swapped.into()),
        ("PAIR", tiling.pair.name().into()),
        ("SPLIT_K", tiling.split.into()),
        ("STORE_PASSES", tiling.store_passes.into()),
    ];
    tiling.variant_of(&builtin::GEMM, shape, own)
}

/// A tile's rows are stored by so many `teams` of threads.
pub(super) fn block(
    problem: &Problem<'_>,
    tiling: &Tiling,
    teams: usize,
    streams_weights: bool,
) -> Block {
    let Problem { shape, a, b, up, out, tile_counter, .. } = problem;
    // Each block of a pair loads half of the tile that they share.
    let share = |rows: usize, shared_in| if tiling.pair == shared_in { rows / 2 } else { rows };
    let a_map = TensorMap::new(&a.values, share(tiling.rows, Pair::ShareA), STAGE_ROW_BYTES);
    let weights = |matrix: &Matrix<'_>| {
        shape.format.tensor_map(&matrix.values, share(tiling.columns, Pair::ShareB))
    };
    let out_map = (problem.out_is_aligned() && !tiling.swapped).then(|| {
        let pass_bytes = tiling.columns / tiling.store_passes * shape.out.size();
        TensorMap::new(&out.values, tiling.rows / teams, power_of_two_factor(pass_bytes, 128))
    });
    let scales_map = scales_map(problem, tiling);
    let arguments = arguments![
        a: Argument::TensorMap(Some(a_map)),
        b: Argument::TensorMap(Some(weights(b))),
        up: Argument::TensorMap(up.as_ref().map(weights)),
        a_scales_map: Argument::TensorMap(scales_map),
        out_map: Argument::TensorMap(out_map),
        tile_counter: *tile_counter,
        streams_weights,
        a_scales_are_mapped: scales_map.is_some(),
    ];
    // The producers have a warpgroup of their own.
    Block { threads: (tiling.consumer_groups() + 1) * 128, per_sm: 1, arguments: arguments.into() }
}

/// For block scales of `a` that are fp32, column-major and aligned.
fn scales_map(Problem { shape, a, .. }: &Problem<'_>, tiling: &Tiling) -> Option<TensorMap> {
    let scales = a.scales.given.filter(|_| shape.a_scaling == Scaling::Block)?;
    let columns = Checked { view: scales.transposed(), ..scales };
    let is_mappable = columns.dtype() == DType::Fp32
        && columns.rows_are_contiguous()
        && columns.rows_are_aligned();
    let row_bytes = 4 * scale_rows(shape, tiling);
    is_mappable.then(|| TensorMap { is_swizzled: false, ..TensorMap::new(&columns, 1, row_bytes) })
}

/// The dispatch keeps its shared memory during the first GEMM.
pub(super) fn fused(target: Target, dispatch_bytes: usize) -> Fused {
    let all = target.shared_bytes();
    let first = all - dispatch_bytes;
    (&builtin::FUSED, vec![("SHARED_BYTES", all.into()), ("first_SHARED_BYTES", first.into())])
}

fn power_of_two_factor(number: usize, limit: usize) -> usize {
    limit.min(1 << number.trailing_zeros())
}
