//! Turns a checked GEMM and its tiling into a launch.

use std::borrow::Cow;

use super::{
    menu::Entry,
    plan,
    problem::Problem,
    shape::{Grouping, Shape},
    tiling::Tiling,
    trial,
};
use crate::{
    Result,
    device::{Argument, Grid, Rows},
    error::require,
    jit::Variant,
    ops::{
        MAX_EXTENT, ROW_ALIGNMENT, Scaling, Work, bias,
        operand::{Matrix, Scales},
    },
    runtime::{Launch, Step, arguments},
};

/// Gives false, and plans nothing, if the device has failed the trial of what it needs.
pub(super) fn plan(work: &mut Work, problem: &Problem<'_>, forced: Option<Tiling>) -> Result<bool> {
    let Problem { shape, m, rows_per_group, a, b, up, out, groups, biases, epilogue, .. } = problem;
    if out.values.is_empty() || shape.groups == 0 {
        return Ok(true);
    }
    if shape.k == 0 {
        zero(work, out);
        return Ok(true);
    }
    let (tiling, variant) = match forced {
        Some(tiling) => (tiling, Cow::Owned(tiling.variant(shape))),
        None => {
            let choice = plan::choose(shape, *rows_per_group, work.sms);
            let room = problem.links.partials.map_or(0, |it| it.shape()[0]);
            (choice.tiling.within(shape, *m, room), Cow::Borrowed(choice.variant))
        }
    };
    if !passes_trials(work, shape, &tiling, *rows_per_group) {
        return Ok(false);
    }
    let user = problem.user_epilogue.as_ref();
    let finished = |variant: Cow<'static, Variant>| match user {
        Some(epilogue) => epilogue.variant(&variant).map(Cow::Owned),
        None => Ok(variant),
    };
    if work.is_listing() && !shape.is_part() {
        for choice in plan::candidates(shape, *rows_per_group) {
            work.could_choose([&*finished(Cow::Borrowed(&choice.variant))?].into_iter());
        }
    }
    let variant = finished(variant)?;

    // Group sizes are on the device, so the grid is sized for the most tiles that they could make.
    let (cluster_rows, cluster_columns) = tiling.cluster_tile();
    let row_tiles = match shape.grouping {
        Grouping::Dense | Grouping::RowIds => m.div_ceil(cluster_rows),
        Grouping::Ends => (m / cluster_rows + shape.groups).min(*m),
        Grouping::Masked => m.div_ceil(cluster_rows) * shape.groups,
    };
    let tiles = row_tiles.saturating_mul(shape.n.div_ceil(cluster_columns));
    require!(tiles <= MAX_EXTENT, out.values.name, "is too large: it makes over 2^30 tiles");
    let [alpha, limit] = epilogue.constants();
    let mut a_scales = Argument::from(a.scales);
    if let Argument::View(view) = &mut a_scales
        && shape.is_gathered
        && shape.a_scaling == Scaling::Block
    {
        view.span = view.span.next_multiple_of(ROW_ALIGNMENT as u64);
    }
    let common = arguments![
        out: out.values.view,
        a_scales,
        b_scales: b.scales,
        up_scales: up.map_or(Scales::NONE, |up| up.scales),
        out_scales: out.scales,
        b_bias: bias::view(biases[0]),
        up_bias: bias::view(biases[1]),
        bias_type: bias::kind(biases[0]),
        alpha,
        limit,
        groups: groups.map(|groups| groups.view),
        group_count: shape.groups,
        m: *m,
        out_is_aligned: problem.out_is_aligned(),
    ];
    let block = shape.main_loop.block(problem, &tiling)?;
    let cluster = tiling.cluster();
    let resident = tiling.resident_clusters(work.sms, block.per_sm);
    let grid = |tiles: usize| Grid {
        cluster,
        ..Grid::new(tiles.clamp(1, resident) * cluster, block.threads)
    };
    let own = user.map(|epilogue| epilogue.arguments(&variant)).into_iter().flatten();
    let arguments = block.arguments.into_iter().chain(common).chain(own);
    let launch = Launch::new(variant, grid(tiles * tiling.parts), arguments);
    let finish = (tiling.parts > 1).then(|| {
        let mut finish = Launch { grid: grid(tiles), ..launch.clone() };
        finish.set("adds_parts", true.into());
        finish
    });
    work.steps.extend([launch].into_iter().chain(finish).map(Step::Launch));
    Ok(true)
}

/// A listing stands for all smaller calls too. A batch-invariant GEMM must have the same main loop
/// for any rows.
fn passes_trials(work: &mut Work, shape: &Shape, tiling: &Tiling, rows: f32) -> bool {
    if shape.main_loop.kind_of(shape, tiling).is_none() {
        return true;
    }
    let mut all = vec![*tiling];
    if shape.is_batch_invariant {
        all = Tiling::all(shape);
    } else if work.is_listing() {
        for Entry { tiling, .. } in plan::candidates(shape, rows) {
            all.push(*tiling);
            all.extend(tiling.may_have_parts(shape).then_some(Tiling { parts: 2, ..*tiling }));
        }
    }
    all.iter().all(|it| trial::passes(work, shape, it))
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
