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

/// Block scales of `a` that a stage has room for.
fn scale_rows(shape: &Shape, tiling: &Tiling) -> usize {
    match (shape.a_scaling, shape.grouping) {
        (Scaling::Block, Grouping::Ends | Grouping::RowIds) if !shape.is_gathered => {
            tiling.rows + 4
        }
        (Scaling::Block, _) => tiling.rows,
        _ => 4,
    }
}

/// The driver keeps 1 KiB of an SM's shared memory for each block.
fn shared_bytes(shape: &Shape, tiling: &Tiling) -> usize {
    let all = shape.target.shared_bytes();
    if tiling.is_compact { (all - 1024) / 2 } else { all }
}

/// At most as many as pipeline.cuh fits beside the main loop's `own_bytes` of shared memory.
pub(super) fn stages(shape: &Shape, tiling: &Tiling, own_bytes: usize) -> usize {
    let Tiling { rows, columns, store_passes, .. } = *tiling;
    let staging = rows / tiling.finishers() * columns / store_passes * shape.out.size();
    shared_bytes(shape, tiling).saturating_sub(staging + own_bytes + 32)
        / (tiling.stage_bytes(shape) + bytes_beside_stage(shape, tiling))
}

/// Its metadata and its barriers.
pub(super) fn bytes_beside_stage(shape: &Shape, tiling: &Tiling) -> usize {
    let runs =
        if shape.format.rows_of_k_scale() == Some(1) { tiling.columns } else { scale_runs(tiling) };
    (4 * scale_rows(shape, tiling) + 16 + 4 * runs * shape.matrices()).next_multiple_of(128) + 16
}

pub(super) fn variant(shape: &Shape, tiling: &Tiling, mma_n: usize) -> Variant {
    let own = [
        ("MMA_N", mma_n.into()),
        ("SWAPPED", tiling.swapped.into()),
        ("ROW_STEPS", (tiling.rows / tiling.row_step).into()),
        ("GATHERED", shape.is_gathered.into()),
        ("PAIR", tiling.pair.name().into()),
        ("SPLIT_K", tiling.split.into()),
        ("STORE_PASSES", tiling.store_passes.into()),
    ];
    // The fused layer sets its parts' shared memory.
    let compact =
        [("BLOCKS_PER_SM", 2.into()), ("SHARED_BYTES", shared_bytes(shape, tiling).into())];
    let own = own.into_iter().chain(compact.into_iter().filter(|_| tiling.is_compact));
    tiling.variant_of(&builtin::GEMM, shape, own)
}

/// A tile's rows are stored by so many `teams` of threads. Each block of a pair loads half of the
/// operand that they share.
pub(super) fn block<'a>(
    problem: &Problem<'a>,
    tiling: &Tiling,
    teams: usize,
    weight_box_rows: usize,
    streams_weights: bool,
) -> Block {
    let Problem { shape, a, b, up, out, links, .. } = problem;
    // TMA is slow over rows outside the tensor. A pair's second half starts on a swizzle pattern.
    let box_rows = tiling.height.min(problem.m.next_multiple_of(if tiling.pair == Pair::ShareA {
        16
    } else {
        1
    }));
    let a_map = (!shape.is_gathered).then(|| {
        TensorMap::new(
            &a.values,
            box_rows / if tiling.pair == Pair::ShareA { 2 } else { 1 },
            STAGE_ROW_BYTES,
        )
    });
    let weights = |matrix: &Matrix<'_>| {
        shape.format.tensor_map(&matrix.values, weight_box_rows, shape.target)
    };
    // As in store.cuh.
    let (pass_rows, pass_columns) = match tiling.swapped {
        true => (16, tiling.columns),
        false => (tiling.rows / teams, tiling.columns / tiling.store_passes),
    };
    let has_boxes = !tiling.swapped || tiling.rows / tiling.finishers() > 32;
    let out_map = (problem.out_is_aligned() && has_boxes).then(|| {
        TensorMap::new(
            &out.values,
            pass_rows,
            power_of_two_factor(pass_columns * shape.out.size(), 128),
        )
    });
    let scales_map = scales_map(problem, tiling);
    let atoms = |matrix: &Matrix<'a>| shape.needs_scaled_mma().then_some(matrix.values.view);
    let arguments = arguments![
        a: Argument::TensorMap(a_map),
        b: Argument::TensorMap(Some(weights(b))),
        up: Argument::TensorMap(up.as_ref().map(weights)),
        a_scales_map: Argument::TensorMap(scales_map),
        out_map: Argument::TensorMap(out_map),
        b_atoms: atoms(b),
        up_atoms: up.as_ref().and_then(atoms),
        a_code_scales: problem.code_scales,
        tile_counter: links.tile_counter,
        tokens: shape.is_gathered.then_some(a.values.view),
        token_count: a.values.extents()[1],
        sources: links.sources,
        group_ids: links.group_ids,
        listed_groups: links.group_ids.map_or(0, |ids| ids.extents()[2]),
        groups_are_ready: links.groups_are_ready,
        tile_rows: tiling.height,
        box_rows,
        streams_weights,
        a_scales_are_mapped: scales_map.is_some(),
    ];
    // The producers have a warpgroup of their own.
    Block {
        threads: (tiling.consumer_groups() + 1) * 128,
        per_sm: tiling.per_sm(),
        arguments: arguments.into(),
    }
}

/// For block scales of `a` that are fp32, column-major and aligned.
fn scales_map(Problem { shape, a, .. }: &Problem<'_>, tiling: &Tiling) -> Option<TensorMap> {
    let scales =
        a.scales.given.filter(|_| shape.a_scaling == Scaling::Block && !shape.is_gathered)?;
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
