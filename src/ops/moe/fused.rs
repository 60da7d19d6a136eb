//! Dispatch, the two GEMMs and combine as one launch. Each is planned as it would be alone, and
//! the four launches are then joined.

use std::borrow::Cow;

use super::{Mlp, Routing, workspace::Arena};
use crate::{
    DType, Error, Result, TensorView,
    device::{Argument, Grid},
    ep::plan::Planner,
    error::require,
    jit::Variant,
    ops::{
        Work,
        gemm::main_loop::{self, WARP},
    },
    runtime::{Launch, Step},
    template::builtin,
};

/// Of `Waves` in fused.cuh: two stages of four, with a cache line each.
const PROGRESS_WORDS: usize = 2 * 4 * 32;

/// What the kernel keeps in the workspace beside the stages' tensors.
#[derive(Clone, Copy)]
pub(super) struct FusedState<'a> {
    pub origins: TensorView<'a>,
    progress: TensorView<'a>,
}

impl FusedState<'_> {
    pub fn allocate(arena: &mut Arena, rows: usize) -> Result<Self> {
        let origins = arena.dense(DType::Int32, &[rows])?;
        Ok(Self { origins, progress: arena.dense(DType::Int32, &[PROGRESS_WORDS])? })
    }
}

/// Whether a call is fused. Every rank decides the same, as nothing here is its own.
pub(super) fn is_chosen(
    planner: &Planner,
    experts: &Mlp<'_>,
    routing: &Routing<'_>,
) -> Result<bool> {
    let options = planner.options;
    let obstacle = if !experts.is_block_scaled() {
        Some("takes only FP8 weights without static scales")
    } else if routing.masked.is_some() {
        // A rank that was left out could still send rows, into the results of a later call.
        Some("cannot mask ranks")
    } else {
        None
    };
    match (options.fused, obstacle) {
        (Some(true), Some(why)) => {
            Err(Error::argument("exchange", format!("is for the fused layer, which {why}")))
        }
        (Some(is_fused), _) => Ok(is_fused),
        (None, _) => {
            // One rank has no transfer to hide, and its stages are as fast.
            let is_faster = planner.ranks() > 1;
            let has_room = options.area_rows(planner.ranks()) >= options.origin_rows();
            Ok(obstacle.is_none() && is_faster && has_room)
        }
    }
}

/// Stands for the second GEMM's result, whose rows go to other places. No memory lies there.
pub(super) fn nowhere<'a>(planner: &Planner, like: TensorView<'_>) -> Result<TensorView<'a>> {
    let shape = [planner.contiguous_rows(), planner.options.hidden];
    TensorView::new(like.device, 1 << 62, planner.options.dtype, &shape, None)
}

/// Plans both GEMMs for one block. So if one falls back to the warp-level loop, the other does too.
pub(super) fn plan_alike(work: &mut Work, plan: impl Fn(&mut Work) -> Result<()>) -> Result<()> {
    let before = work.steps.len();
    plan(work)?;
    let block = |it: &Launch| (it.variant.template.name(), it.grid.threads);
    if matches!(&work.steps[before..], [Step::Launch(first), Step::Launch(second)] if block(first) != block(second))
    {
        work.steps.truncate(before);
        let forced = work.forced.replace(WARP.name());
        let planned = plan(work);
        work.forced = forced;
        return planned;
    }
    Ok(())
}

/// Replaces the last four launches of `work`.
pub(super) fn join(work: &mut Work, planner: &Planner, fused_state: FusedState<'_>) -> Result<()> {
    let steps = work.steps.split_off(work.steps.len().saturating_sub(4));
    let parts = Vec::from_iter(steps.into_iter().filter_map(|step| match step {
        Step::Launch(launch) => Some(launch),
        _ => None,
    }));
    require!(parts.len() == 4, "experts", "must make two GEMMs");
    let (first, second) = (&parts[1], &parts[2]);

    let room = planner.options.storage_bytes(planner.ranks());
    let is_warp_level = std::ptr::eq(first.variant.template, &*builtin::GEMM_WARP);
    let main_loop = if is_warp_level { WARP } else { main_loop::choose(work) };
    let (template, settings) = main_loop.fused(work.target, [first, second], room);
    let variant = Variant::of_parts(template, settings, parts.iter().map(|part| &*part.variant));

    // Each part's arguments are in its declared order, and the whole declares them part by part.
    let mut arguments = vec![fused_state.progress.into()];
    arguments.extend(parts.iter().flat_map(|part| &part.arguments));
    let grid = Grid::new(planner.fused_blocks(), first.grid.threads);
    let mut launch = Launch { variant: Cow::Owned(variant), grid, arguments };
    launch.set("second_out", None.into());
    if template.header.arguments.contains_key("second_out_map") {
        launch.set("second_out_map", Argument::TensorMap(None));
    }
    work.steps.push(Step::Launch(launch));
    Ok(())
}
