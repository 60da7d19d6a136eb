//! The memory that follows from an exchange's options, on one node and between several.

use super::Options;
use crate::{
    Result,
    group::Topology,
    jit::Variant,
    ops::{
        SCALE_BLOCK,
        all_to_all::{self, NodeTransport},
        signal::signal_bytes,
    },
    template::{Template, builtin},
};

/// A whole number of pages on every device.
pub(super) const GRANULE: usize = 2 << 20;
/// As in exchange.cuh.
pub(super) const MAX_BLOCKS: usize = 320;
pub(super) const SIGNAL_BYTES: usize = signal_bytes(MAX_BLOCKS);

/// A part of the scratch: where it starts, and the bytes of each of its copies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub start: usize,
    pub bytes: usize,
    pub copies: usize,
}

impl Options {
    /// The device memory that each will take, of so many `ranks` on so many `nodes`.
    pub fn bytes(&self, ranks: usize, nodes: usize) -> Result<usize> {
        let topology = Topology::new(ranks, nodes)?;
        Ok(self.settle(topology)?.region_bytes(topology).iter().sum())
    }

    /// The scratch, the area, and on several nodes the node buffers' memory.
    pub(super) fn region_bytes(&self, topology: Topology) -> Vec<usize> {
        let (ranks, layout) = (topology.ranks(), NodeLayout { options: *self, topology });
        match topology.is_one_node() {
            true => vec![self.scratch_bytes(ranks), self.area_bytes(ranks)],
            false => vec![layout.scratch_bytes(), self.area_bytes(ranks), layout.memory_bytes()],
        }
    }

    /// With so few rows for each token, messages would be much of the memory. One rank can leave them
    /// in its area, as fused.cuh then reads them all before it writes a result.
    pub(super) fn keeps_messages_in_area(&self, ranks: usize) -> bool {
        self.is_only_fused() && ranks == 1 && self.top_k <= 2
    }

    fn area_bytes(&self, ranks: usize) -> usize {
        (self.area_rows(ranks) * self.hidden * self.dtype.size()).next_multiple_of(GRANULE)
    }

    /// Of a token on its way, as exchange.cuh has it.
    pub(super) fn message_bytes(&self, is_fp8: bool) -> usize {
        let plain = self.hidden * self.dtype.size();
        let fp8 = (self.hidden + 4 * self.hidden.div_ceil(SCALE_BLOCK)).next_multiple_of(128);
        if is_fp8 { fp8.min(plain) } else { plain }
    }

    /// Combine's runs, and dispatch's lengths, places and messages, as staging.cuh has them.
    pub(super) fn parts(&self, ranks: usize) -> [Part; 4] {
        // The fused layer sends only FP8, and its second barrier frees the messages.
        let message = self.message_bytes(self.is_only_fused());
        let copies = if self.is_only_fused() { 1 } else { 2 };
        let sizes = [
            (8 * ranks * self.local_experts(ranks), 1),
            (4 * ranks * (self.experts + 1), 2),
            (4 * ranks * self.max_tokens * self.top_k, 2),
            (
                if self.keeps_messages_in_area(ranks) { 0 } else { self.max_tokens * message },
                copies,
            ),
        ];
        let mut end = SIGNAL_BYTES;
        sizes.map(|(bytes, copies)| {
            let part = Part { start: end, bytes: bytes.next_multiple_of(128), copies };
            end += part.bytes * copies;
            part
        })
    }

    fn scratch_bytes(&self, ranks: usize) -> usize {
        let [.., last] = self.parts(ranks);
        (last.start + last.bytes * last.copies).next_multiple_of(GRANULE)
    }

    /// Shared memory that is enough for the `Room` of dispatch.cuh.
    pub(crate) fn storage_bytes(&self, ranks: usize) -> usize {
        (4 * (ranks + 1) * (self.local_experts(ranks) + 2)).next_multiple_of(16)
    }
}

/// The sizes that follow from an exchange's options.
#[derive(Clone, Copy, Debug)]
pub(super) struct NodeLayout {
    pub options: Options,
    pub topology: Topology,
}

impl NodeLayout {
    /// The tokens of one.
    pub fn capacity(self) -> usize {
        self.options.max_tokens.min(self.options.node_capacity.unwrap_or(usize::MAX))
    }

    /// With messages of so many bytes, which for a request is zero.
    pub fn bytes(self, message_bytes: usize) -> usize {
        let Options { experts, top_k, .. } = self.options;
        let head = 4 * (1 + experts + self.capacity() * (1 + 2 * top_k));
        head.next_multiple_of(128) + self.capacity() * message_bytes
    }

    pub fn room(self) -> usize {
        self.bytes(self.options.message_bytes(false)).next_multiple_of(128)
    }

    /// The signals, and the runs that peers on the node tell each other.
    pub fn scratch_bytes(self) -> usize {
        let ranks = self.topology.ranks();
        (SIGNAL_BYTES + 8 * ranks * self.options.local_experts(ranks)).next_multiple_of(GRANULE)
    }

    /// Where the lengths, the entries, the staged messages and the boxes start, and where they end.
    pub fn starts(self) -> [usize; 5] {
        let (Options { experts, max_tokens, .. }, nodes) = (self.options, self.topology.nodes);
        let staged = max_tokens * self.options.message_bytes(false);
        let mut end = 0;
        [0, 4 * experts, 4 * nodes * max_tokens, staged, NodeTransport::bytes(nodes, self.room())]
            .map(|bytes| {
                end += bytes.next_multiple_of(128);
                end
            })
    }

    pub fn memory_bytes(self) -> usize {
        self.starts()[4].next_multiple_of(GRANULE)
    }

    pub fn variant(self, template: &'static Template) -> Variant {
        let mut settings = self.options.settings(self.topology.ranks());
        settings.push(("NODE_SIZE", self.topology.node_size.into()));
        Variant::new(template, settings)
    }

    pub fn variants(self) -> Vec<Variant> {
        use builtin::{EP_GATHER, EP_PACK, EP_STAGE, EP_SUM, EP_UNPACK};
        let own = [&*EP_STAGE, &*EP_PACK, &*EP_UNPACK, &*EP_GATHER, &*EP_SUM];
        own.map(|it| self.variant(it)).into_iter().chain([all_to_all::variant()]).collect()
    }
}
