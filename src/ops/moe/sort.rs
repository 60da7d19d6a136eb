//! Orders the (token, slot) pairs by expert.

use std::borrow::Cow;

use super::slots_of;
use crate::{
    DType, Result, Stream, TensorView,
    device::Grid,
    jit::Variant,
    ops::{
        Work,
        rules::{IDS, check_experts},
    },
    runtime::{Named, arguments},
    template::builtin,
};

/// As in sort.cuh.
const WARPS: usize = 8;
/// With more slots, having every block count them all costs more than a launch that counts first.
const MAX_RECOUNTED_SLOTS: usize = 4096;
/// The blocks of such a sort, each of which reads the counts of all.
const MAX_HISTOGRAMS: usize = 64;

/// Gives each slot of `ids` (int32, int64 or uint32 `[tokens, top_k]`) a row, in a stable order by expert
/// and without gaps. Writes int32 `rows` `[tokens, top_k]` and `ends` `[experts]`, where each
/// expert's rows end.
///
/// An id that names no expert gets row -1. Unless it is -1 itself, it also adds one to
/// `invalid_ids`, a single int32. An id repeated within a token gets a row each time.
pub fn sort<'a>(
    stream: &Stream,
    ids: impl Into<TensorView<'a>>,
    rows: impl Into<TensorView<'a>>,
    ends: impl Into<TensorView<'a>>,
    invalid_ids: Option<TensorView<'a>>,
) -> Result<()> {
    let (ids, rows, ends) = (ids.into(), rows.into(), ends.into());
    Work::run(stream, |work| {
        Sort::new(work, ids, rows, ends, invalid_ids, None)?.launch(work);
        Ok(())
    })
}

/// What a layer adds to a sort.
#[derive(Clone, Copy)]
pub(super) struct InLayer<'a> {
    /// The experts are those from this id on, of this total.
    pub share: (usize, usize),
    /// Checked: the expert that serves each id.
    pub expert_map: Option<TensorView<'a>>,
    /// Counters to clear.
    pub tile_counters: TensorView<'a>,
    /// int32 room for [`Sort::histograms`] counts of each expert.
    pub histograms: TensorView<'a>,
}

/// A sort whose tensors have been checked.
#[derive(Clone, Copy)]
pub(super) struct Sort<'a> {
    pub ids: TensorView<'a>,
    pub rows: TensorView<'a>,
    histograms: Option<TensorView<'a>>,
    pub experts: usize,
    pub slots: usize,
    /// Those of sort_arguments.toml, which permute.cu takes too.
    pub arguments: [Named; 7],
}

impl<'a> Sort<'a> {
    pub fn new(
        work: &Work,
        ids: TensorView<'a>,
        rows: TensorView<'a>,
        ends: TensorView<'a>,
        invalid_ids: Option<TensorView<'a>>,
        layer: Option<InLayer<'a>>,
    ) -> Result<Self> {
        let ids = work.check("ids", ids)?.of_type(&IDS)?;
        let (tokens, top_k) = slots_of(ids)?;
        let output = |name, view| {
            work.check(name, view)?.of_type(&[DType::Int32])?.writable()?.apart_from([ids])
        };
        let rows = output("rows", rows)?.of_shape(&["tokens", "top_k"], &[tokens, top_k])?;
        let ends = output("ends", ends)?.of_rank(&["experts"])?.apart_from([rows])?;
        let experts = ends.extents()[2];
        check_experts("ends", experts)?;
        if let Some(counter) = invalid_ids {
            output("invalid_ids", counter)?.of_one_element()?.apart_from([rows, ends])?;
        }
        let expert_map = layer.and_then(|it| it.expert_map);
        let (first, all) = layer.map_or((0, experts), |it| it.share);
        let arguments = arguments![
            ends: ends.view,
            invalid_ids,
            tile_counters: layer.map(|it| it.tile_counters),
            expert_map,
            known_ids: expert_map.map_or(0, |map| map.extents()[2]),
            first_expert: first,
            all_experts: all,
        ];
        let histograms = layer.map(|it| it.histograms).filter(|it| !it.is_empty());
        let slots = tokens * top_k;
        Ok(Self { ids: ids.view, rows: rows.view, histograms, experts, slots, arguments })
    }

    pub fn histograms(slots: usize) -> usize {
        if slots > MAX_RECOUNTED_SLOTS { MAX_HISTOGRAMS } else { 0 }
    }

    /// The grid of each launch, and its share of sort_block_arguments.toml. The last places the
    /// slots, in at most `most_blocks`.
    pub fn launches(&self, work: &Work, most_blocks: usize) -> Vec<(Grid, [Named; 4])> {
        let Self { histograms, slots, .. } = *self;
        let blocks = histograms.map_or(most_blocks, |_| most_blocks.min(MAX_HISTOGRAMS));
        let lanes = work.target.warp_size();
        let warp_slots = slots.div_ceil(blocks * WARPS).next_power_of_two().max(lanes);
        // Even without slots one block runs, to write the ends.
        let grid = Grid::new(slots.div_ceil(warp_slots * WARPS).max(1), WARPS * lanes);
        let log2_warp_slots = warp_slots.ilog2() as usize;
        let launch =
            |only_counts: bool| (grid, arguments![slots, log2_warp_slots, histograms, only_counts]);
        histograms.map(|_| launch(true)).into_iter().chain([launch(false)]).collect()
    }

    pub fn variant(&self) -> Variant {
        let Self { ids, experts, .. } = *self;
        // Read as int32, a uint32 id keeps its meaning.
        let dtype = if ids.dtype() == DType::Int64 { DType::Int64 } else { DType::Int32 };
        let settings = vec![
            ("EXPERTS", experts.into()),
            ("TOP_K", ids.extents()[2].into()),
            ("DTYPE", dtype.into()),
        ];
        Variant::new(&builtin::SORT, settings)
    }

    pub fn launch(self, work: &mut Work) {
        let (Self { ids, rows, arguments, .. }, variant) = (self, self.variant());
        for (grid, shares) in self.launches(work, work.sms) {
            let arguments = arguments![ids, rows].into_iter().chain(arguments).chain(shares);
            work.launch(Cow::Owned(variant.clone()), grid, arguments);
        }
    }
}
