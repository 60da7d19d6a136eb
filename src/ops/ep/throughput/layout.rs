//! Where the rows of a high-throughput dispatch lie.

use super::plan::Planner;
use crate::{
    DType, Result, TensorView,
    device::{Argument, Grid},
    ep::plan::check_apart,
    error::require,
    ops::{
        Work,
        all_to_all::Sent,
        rules::{Checked, IDS, check_slots},
        signal::MAX_THREADS,
    },
    runtime::arguments,
    template::builtin,
};

const MAX_TOKENS: usize = 1 << 20;
/// Kernels count slots and rows in 32 bits.
const MAX_SLOTS: usize = 1 << 30;
const MAX_ALIGNMENT: usize = 1 << 16;

/// A layout, and what its dispatch leaves for a combine. All ranks give that of one layout.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Handle<'a> {
    places: TensorView<'a>,
    table: TensorView<'a>,
    index: TensorView<'a>,
    is_expanded: bool,
}

impl<'a> Handle<'a> {
    /// For a row for each token, in order of sender and then of token. `places` and `table` are
    /// those of [`lay_out`](super::Exchange::lay_out).
    ///
    /// A dispatch writes `index`, which is int32 `[ranks + nodes, bound, 1]`: by sender and token,
    /// the row or -1. A rank with more tokens than the bound fails the group. Between nodes all
    /// ranks give the same bound, and send that many tokens.
    pub fn new(
        places: impl Into<TensorView<'a>>,
        table: impl Into<TensorView<'a>>,
        index: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { places: places.into(), table: table.into(), index: index.into(), is_expanded: false }
    }

    /// For a row for each slot, in order of expert, then of sender, then of token. The last
    /// dimension of `index` is then `top_k`.
    pub fn expanded(self) -> Self {
        Self { is_expanded: true, ..self }
    }

    /// For a call whose tensors of rows have so much `capacity`.
    pub(super) fn check(
        &self,
        work: &Work,
        planner: &Planner,
        capacity: usize,
    ) -> Result<Sizes<'a>> {
        let int32 = |name, view| work.check(name, view)?.of_type(&[DType::Int32]);
        let places = int32("places", self.places)?.of_rank(&["tokens", "3 x top_k"])?;
        let ([_, tokens, words], [_, bound, _]) = (places.extents(), self.index.extents());
        let top_k = words / 3;
        check_slots("top_k", tokens, top_k)?;
        let [places, table] =
            planner.check_layout(work, [self.places, self.table], tokens, top_k)?;
        let senders = planner.topology.ranks() + planner.topology.nodes;
        let shape = [senders, bound, if self.is_expanded { top_k } else { 1 }];
        let index =
            int32("index", self.index)?.of_shape(&["ranks + nodes", "bound", "rows"], &shape)?;
        require!(
            bound <= MAX_SLOTS / top_k,
            "index",
            "may be for 2^30 slots, not {bound} x {top_k}"
        );
        require!(
            capacity <= MAX_SLOTS / top_k,
            "rows",
            "may have 2^30 slots, not {capacity} x {top_k}"
        );
        let is_expanded = self.is_expanded;
        Ok(Sizes { places, table, index, tokens, top_k, bound, capacity, is_expanded })
    }
}

/// A checked handle.
#[derive(Clone, Copy)]
pub(super) struct Sizes<'a> {
    pub places: Checked<'a>,
    pub table: Checked<'a>,
    pub index: Checked<'a>,
    pub tokens: usize,
    pub top_k: usize,
    pub bound: usize,
    pub capacity: usize,
    pub is_expanded: bool,
}

impl Sizes<'_> {
    /// fp32 with a weight for each slot of each token.
    pub fn token_weights<'a>(
        &self,
        work: &Work,
        name: &'static str,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        let shape = [self.tokens, self.top_k];
        work.check(name, view)?.of_type(&[DType::Fp32])?.of_shape(&["tokens", "top_k"], &shape)
    }

    /// The same of each row. An expanded row has one, which kernels take as a column.
    pub fn row_weights<'a>(
        &self,
        work: &Work,
        name: &'static str,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        let weights = work.check(name, view)?.of_type(&[DType::Fp32])?;
        if !self.is_expanded {
            return weights.of_shape(&["rows", "top_k"], &[self.capacity, self.top_k]);
        }
        let view = weights.of_shape(&["rows"], &[self.capacity])?.with_trailing_ones(1);
        Ok(Checked { view, ..weights })
    }
}

impl Planner {
    fn check_layout<'a>(
        &self,
        work: &Work,
        [places, table]: [TensorView<'a>; 2],
        tokens: usize,
        top_k: usize,
    ) -> Result<[Checked<'a>; 2]> {
        let int32 =
            |name, view| work.check(name, view)?.of_type(&[DType::Int32])?.with_contiguous_rows();
        Ok([
            int32("places", places)?.of_shape(&["tokens", "3 x top_k"], &[tokens, 3 * top_k])?,
            int32("table", table)?.of_shape(&["table_len"], &[self.table_len()])?,
        ])
    }

    pub fn lay_out(
        &self,
        work: &mut Work,
        ids: TensorView<'_>,
        alignment: usize,
        written: [TensorView<'_>; 2],
    ) -> Result<()> {
        let ids = work.check("ids", ids)?.of_type(&IDS)?.of_rank(&["tokens", "top_k"])?;
        let ([_, tokens, top_k], ranks) = (ids.extents(), self.topology.ranks());
        check_slots("ids", tokens, top_k)?;
        let most = MAX_TOKENS.min(MAX_SLOTS / ranks / top_k);
        require!(tokens <= most, "ids", "may have {most} tokens, not {tokens}");
        require!(
            (1..=MAX_ALIGNMENT).contains(&alignment),
            "alignment",
            "must be 1 to {MAX_ALIGNMENT}, not {alignment}"
        );
        let [places, table] = self.check_layout(work, written, tokens, top_k)?;
        check_apart(&[places, table], &[ids])?;

        let ([own, all], local_experts) = (self.counts(), self.local_experts);
        let (grid, terms) = (Grid::new(1, MAX_THREADS), [u64::MAX, top_k as u64]);
        let counting = arguments![
            ids: Argument::units_of(ids.view, 4),
            ids_are_wide: ids.dtype() == DType::Int64,
            tokens,
            top_k,
            ranks,
            local_experts,
            places: places.view,
            counts: own,
        ];
        self.launch(work, &builtin::THROUGHPUT_COUNT, grid, &[&counting]);
        if let Some(transport) = &self.transport {
            let bytes = 4 * (1 + ranks + ranks * local_experts);
            transport.all_to_all(work, &terms, bytes, Sent::FirstToAll);
        }
        let sharing = arguments![
            node: self.node(),
            nodes: self.topology.nodes,
            local_experts,
            alignment,
            counts: all,
            notices: self.notices(),
            words: table.view,
        ];
        self.launch(work, &builtin::THROUGHPUT_SHARE, grid, &[&self.signals(&terms), &sharing]);
        Ok(())
    }
}
