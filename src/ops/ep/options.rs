//! The sizes of an exchange.

use crate::{
    DType, Result,
    device::sharing::MAX_RANKS,
    error::require,
    group::Topology,
    jit::Variant,
    ops::rules::{HALVES, check_experts, check_slots},
    template::{Value, builtin},
};

/// The sizes of an [`Exchange`](super::Exchange). They must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) hidden: usize,
    pub(crate) max_tokens: usize,
    pub(crate) dtype: DType,
    pub(crate) tp: usize,
    pub(crate) capacity: Option<usize>,
    pub(crate) node_capacity: Option<usize>,
    pub(crate) sms: Option<usize>,
    pub(crate) fused: Option<bool>,
    /// For checks: the multiprocessors that it counts on, whatever the device has.
    pub(crate) claimed_sms: Option<usize>,
}

impl Options {
    /// For the `experts` of all ranks, and up to `max_tokens` bf16 tokens from each rank in a call.
    /// `hidden` is a multiple of 16.
    pub fn new(experts: usize, top_k: usize, hidden: usize, max_tokens: usize) -> Self {
        let dtype = DType::Bf16;
        Self {
            experts,
            top_k,
            hidden,
            max_tokens,
            dtype,
            tp: 1,
            capacity: None,
            node_capacity: None,
            sms: None,
            fused: None,
            claimed_sms: None,
        }
    }

    /// fp16 in place of bf16.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Each `tp` consecutive ranks hold shards of the same experts. A token then goes to all of
    /// them, and their results are added.
    pub fn tp(self, tp: usize) -> Self {
        Self { tp, ..self }
    }

    /// Makes room for only so many rows on a rank, in place of `ranks × max_tokens` for each
    /// expert. Only the contiguous form can then be used, and more rows fail the group.
    pub fn capacity(self, rows: usize) -> Self {
        Self { capacity: Some(rows), ..self }
    }

    /// Makes room for only so many of a rank's tokens to go to any one node, in place of
    /// `max_tokens`. Messages between nodes always have their full size, so this makes them
    /// shorter. More tokens fail the group. On one node it has no effect.
    pub fn node_capacity(self, tokens: usize) -> Self {
        Self { node_capacity: Some(tokens), ..self }
    }

    /// The most multiprocessors to use. Ranks that share a GPU never take more than their share.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// Makes a [layer](crate::moe::Layer::run_over) run as one kernel, or as four, where it would
    /// choose by itself. An exchange for the one kernel alone takes much less memory, but offers
    /// nothing else. On several nodes the layer always runs in stages.
    pub fn fused(self, is_fused: bool) -> Self {
        Self { fused: Some(is_fused), ..self }
    }

    /// Checks them, and gives what they come to for such ranks.
    pub(super) fn settle(mut self, topology: Topology) -> Result<Self> {
        self.validate(topology)?;
        if !topology.is_one_node() {
            // The stages need no more of the area than the contiguous form.
            if self.is_only_fused() {
                self.capacity = Some(self.contiguous_rows(topology.ranks()));
            }
            self.fused = Some(false);
        }
        Ok(self)
    }

    fn validate(&self, topology: Topology) -> Result<()> {
        let Self { experts, top_k, hidden, max_tokens, dtype, tp, .. } = *self;
        let ranks = topology.ranks();
        require!(
            (1..=MAX_RANKS).contains(&tp) && ranks.is_multiple_of(tp),
            "tp",
            "must divide the {ranks} ranks and be at most {MAX_RANKS}, not {tp}"
        );
        check_experts("experts", experts)?;
        require!(
            experts.is_multiple_of(ranks / tp) && experts * tp <= 8192,
            "experts",
            "must divide among {} ranks and, times tp, be at most 8192, not {experts}",
            ranks / tp
        );
        check_slots("top_k", 0, top_k)?;
        require!(
            hidden.is_multiple_of(16) && (16..=1 << 20).contains(&hidden),
            "hidden",
            "must be a multiple of 16 up to 2^20, not {hidden}"
        );
        require!(
            (1..=(1 << 20).min((1 << 32) / hidden)).contains(&max_tokens),
            "max_tokens",
            "must be 1 to 2^20, and make at most 2^32 elements, not {max_tokens}"
        );
        require!(
            ranks * max_tokens <= (1 << 24).min((1 << 36) / hidden),
            "max_tokens",
            "must make at most 2^24 tokens and 2^36 elements on all {ranks} ranks, not be {max_tokens}"
        );
        require!(self.node_capacity != Some(0), "node_capacity", "must be at least 1");
        require!(HALVES.contains(&dtype), "dtype", "must be bf16 or fp16, not {dtype}");
        require!(self.sms != Some(0), "sms", "must be at least 1");
        for rows in [self.area_rows(ranks), self.contiguous_rows(ranks)] {
            require!(
                (1..=(1 << 26).min((1 << 36) / hidden)).contains(&rows),
                "capacity",
                "must be 1 to 2^26 rows, of at most 2^36 elements together, not {rows}"
            );
        }
        Ok(())
    }

    pub(super) fn is_only_fused(&self) -> bool {
        self.fused == Some(true)
    }

    pub(crate) fn local_experts(&self, ranks: usize) -> usize {
        self.experts / (ranks / self.tp)
    }

    /// The rows of the contiguous form. Unless they are given, no routing can pass them.
    pub(crate) fn contiguous_rows(&self, ranks: usize) -> usize {
        self.capacity.unwrap_or(ranks * self.max_tokens * self.top_k.min(self.local_experts(ranks)))
    }

    /// What the fused layer needs of the area: a row for each slot and shard.
    pub(crate) fn origin_rows(&self) -> usize {
        self.max_tokens * self.top_k * self.tp
    }

    pub(crate) fn area_rows(&self, ranks: usize) -> usize {
        if self.is_only_fused() {
            return self.origin_rows();
        }
        self.capacity.unwrap_or(self.local_experts(ranks) * ranks * self.max_tokens)
    }

    /// Of dispatch and of combine, on one node.
    pub(crate) fn variants(&self, ranks: usize) -> [Variant; 2] {
        [&*builtin::EP_DISPATCH, &*builtin::EP_COMBINE]
            .map(|it| Variant::new(it, self.settings(ranks)))
    }

    pub(super) fn settings(&self, ranks: usize) -> Vec<(&'static str, Value)> {
        vec![
            ("RANKS", ranks.into()),
            ("TP", self.tp.into()),
            ("EXPERTS", self.experts.into()),
            ("TOP_K", self.top_k.into()),
            ("HIDDEN", self.hidden.into()),
            ("DTYPE", self.dtype.into()),
        ]
    }
}
