//! What comes before a first GEMM that gathers: the sort, with the quantising of the tokens beside
//! it. For few tokens the same launch routes them too.

use std::borrow::Cow;

use super::{
    mlp::Gathered,
    scatter::{self, Scatter},
    sort::Sort,
};
use crate::{
    DType, Operand, Result,
    device::{Argument, Grid},
    jit::Variant,
    ops::Work,
    runtime::{Launch, Step, arguments},
    template::builtin,
};

/// As in route_sort.cu.
const MAX_ROUTED_TOKENS: usize = 16;
/// As in the launch bounds of sort_quantize.cu.
const BLOCKS_PER_SM: usize = 4;

/// `x` is copied to `quantized`, if that is given. With `follows_route`, the last launch of `work`
/// is that of the router which makes the ids.
pub(super) fn plan(
    work: &mut Work,
    sort: Sort<'_>,
    (x, quantized): (Operand<'_>, Option<Operand<'_>>),
    Gathered { sources, group_ids }: Gathered<'_>,
    follows_route: bool,
) -> Result<()> {
    let [_, tokens, top_k] = sort.ids.extents();
    let copy = match quantized {
        Some(quantized) => scatter::check(work, x, None, quantized)?,
        None => Scatter::nothing(x.values),
    };
    let settings = copy.settings.into_iter().filter(|(name, _)| *name != "TOP_K");
    let settings = settings.chain([("EXPERTS", sort.experts.into()), ("TOP_K", top_k.into())]);
    let variant = Variant::new(&builtin::SORT_QUANTIZE, settings.collect());

    let ids_are_wide = sort.ids.dtype() == DType::Int64;
    let ids = Argument::units_of(sort.ids, 4);
    let own = arguments![rows: sort.rows, ids, ids_are_wide, sources, group_ids];
    // The gate stays apart. One cluster reads it too slowly, which costs more than the launch saves.
    let joins = follows_route && tokens <= MAX_ROUTED_TOKENS;
    let route = match work.steps.last() {
        Some(Step::Launch(route)) if follows_route && (joins || work.is_listing()) => {
            Some(route.clone())
        }
        _ => None,
    };
    let joined = route.as_ref().map(|route| {
        Variant::of_parts(&builtin::ROUTE_SORT, Vec::new(), [&*route.variant, &variant])
    });
    if work.is_listing() {
        work.could_choose(joined.iter());
    }

    let mut launches = sort.launches(work, if joins { 1 } else { work.sms });
    if let Some((grid, _)) = launches.last_mut() {
        let copying = copy.items.div_ceil(grid.threads / scatter::THREADS);
        *grid = Grid::new(grid.blocks + copying.min(2 * BLOCKS_PER_SM * work.sms), grid.threads);
    }
    for (grid, shares) in launches {
        let copying = copy.arguments.into_iter().filter(|(name, _)| *name != "rows");
        let named = copying.chain(own).chain(sort.arguments).chain(shares);
        let mut launch = Launch::new(Cow::Owned(variant.clone()), grid, named);
        if let Some((route, joined)) = route.as_ref().zip(joined.clone()).filter(|_| joins) {
            work.steps.pop();
            let arguments = [&route.arguments[..], &launch.arguments].concat();
            launch = Launch { variant: Cow::Owned(joined), grid, arguments };
        }
        work.steps.push(Step::Launch(launch));
    }
    Ok(())
}
