//! Lists the kernels of a group's collectives, for loading and for prewarming.

use super::{Accumulation, Algorithm, algorithm::plain_variant, nodes, norm};
use crate::{DType, group::Topology, jit::Variant, ops::rules::HALVES, template::builtin};

/// Every kernel that the collectives of so many ranks can launch.
pub(crate) fn variants(
    topology: Topology,
    dtypes: &[DType],
    accumulation: Accumulation,
    with_multicast: bool,
) -> Vec<Variant> {
    let ranks = topology.node_size;
    if !topology.is_one_node() {
        return nodes::variants(ranks, dtypes, accumulation);
    }
    let sums = dtypes.iter().flat_map(|&dtype| {
        Algorithm::ALL
            .into_iter()
            .filter(move |it| it.can_sum(dtype, accumulation))
            .filter(move |it| with_multicast || !it.needs_multicast())
            .map(move |it| it.variant(ranks, dtype, accumulation))
    });
    [&*builtin::BARRIER, &*builtin::ALL_GATHER]
        .map(|template| plain_variant(template, ranks))
        .into_iter()
        .chain(sums)
        .collect()
}

/// What the norm adds to those, on one node.
pub(crate) fn norm_variants(
    ranks: usize,
    dtypes: &[DType],
    accumulation: Accumulation,
) -> Vec<Variant> {
    let both = |&dtype| [true, false].map(|it| norm::variant(ranks, dtype, accumulation, it));
    dtypes.iter().filter(|it| HALVES.contains(it)).flat_map(both).collect()
}
