//! Turns a checked product and its tiling into a launch.

use std::borrow::Cow;

use super::{
    plan,
    problem::{Matrix, Problem},
    shape::Grouping,
    tiling::{Pair, STAGE_ROW_BYTES, Tiling},
    warp,
};
use crate::{
    DType, Error, Result, TensorView,
    device::{Argument, Grid, RawView, Rows, TensorMap},
    error::require,
    ops::{
        MAX_EXTENT, ROW_ALIGNMENT, Scaling, Work, bias,
        mxfp4::{UNIT_BYTES, UNIT_ROWS},
        operand::{INTERLEAVE, Scales},
        rules::Checked,
    },
    runtime::Step,
    target::MainLoop,
};

pub(super) fn plan(work: &mut Work, problem: &Problem<'_>, forced: Option<Tiling>) -> Result<()> {
    let Problem { shape, m, rows_per_group, a, b, up, out, groups, biases, constants, drawn } =
        problem;
    if out.values.is_empty() || shape.groups == 0 {
        return Ok(());
    }
    if shape.k == 0 {
        zero(work, out);
        return Ok(());
    }
    let (tiling, variant) = match forced {
        Some(tiling) => (tiling, Cow::Owned(tiling.variant(shape))),
        None => {
            let choice = plan::choose(shape, *rows_per_group, work.sms);
            (choice.tiling, Cow::Borrowed(&choice.variant))
        }
    };
    work.has_scaled_product |= shape.is_scaled();
    if work.is_listing() && !shape.is_part() {
        work.could_choose(plan::menu(shape, *rows_per_group).iter().map(|choice| &choice.variant));
    }

    // Group sizes are on the device, so the grid is sized for the most tiles that they could make.
    let (unit_rows, unit_columns) = tiling.unit();
    let row_units = match shape.grouping {
        Grouping::Dense | Grouping::RowIds => m.div_ceil(unit_rows),
        Grouping::Ends => (m / unit_rows + shape.groups).min(*m),
        Grouping::Masked => m.div_ceil(unit_rows) * shape.groups,
    };
    let units = row_units.saturating_mul(shape.n.div_ceil(unit_columns));
    require!(units <= MAX_EXTENT, out.values.name, "is too large: it makes over 2^30 tiles");
    let out_is_aligned =
        out.values.rows_are_aligned() && (shape.n * shape.out.size()).is_multiple_of(ROW_ALIGNMENT);
    let mut arguments = Vec::with_capacity(23);
    let (threads, blocks, of_copies) = if shape.main_loop == MainLoop::Warp {
        let weights = |matrix: &Matrix<'_>| {
            let mut view = RawView::from(matrix.values.view);
            if shape.is_interleaved {
                // The last run lies further on than the strides say.
                view.span += (shape.n - INTERLEAVE) as u64 * view.strides[1];
            }
            Argument::View(view)
        };
        arguments.extend([
            a.values.view.into(),
            weights(b),
            up.as_ref().map_or(None.into(), weights),
        ]);
        let block = warp::Block::of(shape, &tiling)
            .ok_or_else(|| Error::argument("tiling", "is not offered"))?;
        (block.threads, work.sms * block.per_sm, None)
    } else {
        let streams = tiling.streams_weights(shape, *rows_per_group);
        let maps = tensor_maps(problem, &tiling, out_is_aligned);
        arguments.extend(maps.map(Argument::TensorMap));
        (tiling.threads(), work.sms, Some((streams, maps[3].is_some())))
    };
    arguments.extend([
        out.values.view.into(),
        a.scales.into(),
        b.scales.into(),
        up.map_or(Scales::NONE, |up| up.scales).into(),
        out.scales.into(),
        bias::view(biases[0]),
        bias::view(biases[1]),
        bias::kind(biases[0]),
        Argument::Fp32(constants[0]),
        Argument::Fp32(constants[1]),
        groups.map(|groups| groups.view).into(),
        shape.groups.into(),
        Argument::from(*m),
    ]);
    if let Some((streams, scales_are_mapped)) = of_copies {
        arguments.extend([Argument::from(*drawn), streams.into(), scales_are_mapped.into()]);
    }
    arguments.push(out_is_aligned.into());

    let cluster = tiling.cluster();
    let clusters = units.min(blocks / cluster).max(1);
    work.launch(variant, Grid { cluster, ..Grid::new(clusters * cluster, threads) }, arguments);
    Ok(())
}

/// Those of `a`, `b`, `up`, the scales of `a`, and `out`.
fn tensor_maps(
    problem: &Problem<'_>,
    tiling: &Tiling,
    out_is_aligned: bool,
) -> [Option<TensorMap>; 5] {
    let Problem { shape, a, b, up, out, .. } = problem;
    // Each block of a pair loads half of the tile that they share.
    let load_map = |matrix: &Matrix<'_>, rows: usize, shared_in: Pair| {
        let rows = if tiling.pair == shared_in { rows / 2 } else { rows };
        TensorMap::new(&matrix.values, rows, STAGE_ROW_BYTES)
    };
    let out_map = (out_is_aligned && !tiling.swapped).then(|| {
        let (rows, row_bytes) = tiling.store_box(shape);
        TensorMap::new(&out.values, rows, row_bytes)
    });
    let columns = a
        .scales
        .given
        .filter(|scales| shape.a_scaling == Scaling::Block && scales.dtype() == DType::Fp32)
        .map(|scales| Checked { view: scales.transposed(), ..scales });
    let scales_map = columns
        .filter(|columns| columns.rows_are_contiguous() && columns.rows_are_aligned())
        .map(|columns| TensorMap {
            is_swizzled: false,
            ..TensorMap::new(&columns, 1, 4 * tiling.scale_rows(shape))
        });
    let weights = |matrix: &Matrix<'_>| match shape.is_mxfp4() {
        true => units_map(&matrix.values, tiling.columns),
        false if shape.is_interleaved => interleaved_map(&matrix.values, tiling.columns),
        false => load_map(matrix, tiling.columns, Pair::ShareB),
    };
    [
        Some(load_map(a, tiling.rows, Pair::ShareA)),
        Some(weights(b)),
        up.as_ref().map(weights),
        scales_map,
        out_map,
    ]
}

/// Packed MXFP4, with a unit as a row and a slice of any matrix as a batch. A box has at most 256
/// elements across, so they are words.
fn units_map(packed: &TensorView<'_>, tile_columns: usize) -> TensorMap {
    let [groups, slices, bytes] = packed.extents();
    TensorMap {
        address: packed.address,
        element_bytes: 4,
        extents: [UNIT_BYTES / 4, bytes / UNIT_BYTES, groups * slices].map(|extent| extent as u64),
        pitches: [UNIT_BYTES, bytes].map(|pitch| pitch as u64),
        box_row_bytes: UNIT_BYTES,
        box_rows: tile_columns / UNIT_ROWS,
        box_batches: 1,
        is_swizzled: false,
    }
}

/// One of two interleaved matrices, with each run of rows of any expert as a batch.
fn interleaved_map(values: &TensorView<'_>, tile_columns: usize) -> TensorMap {
    let ([groups, n, k], plain) =
        (values.extents(), TensorMap::new(values, INTERLEAVE, STAGE_ROW_BYTES));
    TensorMap {
        extents: [k, INTERLEAVE, groups * n / INTERLEAVE].map(|extent| extent as u64),
        pitches: [plain.pitches[0], 2 * INTERLEAVE as u64 * plain.pitches[0]],
        box_batches: tile_columns / INTERLEAVE,
        ..plain
    }
}

/// An empty sum is zero. This writes every row, whether or not a group uses it.
fn zero(work: &mut Work, out: &Matrix<'_>) {
    let [batches, count, columns] = out.values.extents();
    let size = out.values.dtype().size();
    let [batch_pitch, pitch, _] = out.values.steps().map(|step| step * size);
    work.steps.extend((0..batches).map(|batch| {
        let address = out.values.address + (batch * batch_pitch) as u64;
        Step::Zero(Rows { address, width: columns * size, pitch, count })
    }));
}
