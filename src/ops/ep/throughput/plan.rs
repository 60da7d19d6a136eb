//! The memory of a high-throughput exchange, and how a call is cut into launches and rounds.

use std::{borrow::Cow, ops::Range};

use super::layout::Sizes;
use crate::{
    DType, Result, TensorView,
    device::{Argument, Grid, RawSymmetric, RawView},
    error::require,
    group::Topology,
    jit::Variant,
    ops::{
        Work,
        all_to_all::{self, NodeTransport},
        signal::{MAX_BLOCKS, MAX_THREADS, RankContext, SIGNAL_BYTES},
    },
    runtime::{Named, arguments},
    template::{Template, builtin},
};

pub(super) const VECTOR: usize = 16;
/// Holds what count.cu writes, and one turn of share.cu's notices, for 256 ranks and 1024 experts.
const COUNTS_BYTES: usize = 8 << 10;
/// The signals, two turns of notices and the counts come before the staging area.
const STAGING_AT: usize = SIGNAL_BYTES + 3 * COUNTS_BYTES;
/// What a GPU's cache can keep, with the rows passing through it too.
const MOST_STAGING: usize = 16 << 20;
/// These fill the links between GPUs.
const ENOUGH_SMS: usize = 64;
/// As in rounds.cuh.
const MAX_SLOTS: usize = 1024;
/// A round's tokens of one rank. Each has a lane in combine.cu.
const MAX_STEP: usize = 16;

/// Every kernel that an exchange can launch.
pub(crate) fn variants(topology: Topology, dtype: DType) -> Vec<Variant> {
    use builtin::*;
    let within = [&*THROUGHPUT_COUNT, &THROUGHPUT_SHARE, &THROUGHPUT_DISPATCH, &THROUGHPUT_COMBINE];
    let mut all = Vec::from(within.map(|it| variant(it, topology, dtype)));
    if !topology.is_one_node() {
        all.extend([&*THROUGHPUT_PACK, &THROUGHPUT_SUM].map(|it| variant(it, topology, dtype)));
        all.push(all_to_all::variant());
    }
    all
}

fn variant(template: &'static Template, topology: Topology, dtype: DType) -> Variant {
    let mut settings = vec![("NODE_SIZE", topology.node_size.into())];
    settings
        .extend(template.header.parameters.contains_key("DTYPE").then(|| ("DTYPE", dtype.into())));
    Variant::new(template, settings)
}

#[derive(Debug)]
pub(super) struct Planner {
    pub context: RankContext,
    pub topology: Topology,
    pub local_experts: usize,
    pub dtype: DType,
    /// The caller has limited the multiprocessors, to leave the rest to other kernels.
    pub is_confined: bool,
    pub transport: Option<NodeTransport>,
}

/// What one launch of dispatch.cu or combine.cu moves.
pub(super) struct Pass {
    /// Of each rank.
    pub tokens: Range<usize>,
    pub vectors: usize,
    pub message_bytes: usize,
    /// Of a box, for each token of a round.
    pub box_bytes: usize,
    /// What has been fastest.
    pub blocks_per_sm: usize,
}

/// The boxes between nodes, as a message for each node and token.
#[derive(Clone, Copy)]
pub(super) struct NodeMessages {
    boxes: RawView,
    message_bytes: usize,
}

impl NodeMessages {
    pub fn new(transport: &NodeTransport, all: RawSymmetric, message_bytes: usize) -> Self {
        let address = all.copies[transport.context.rank];
        Self {
            boxes: RawView { address, strides: [all.pitch, 0, 1], span: all.span },
            message_bytes,
        }
    }

    /// The part of each message from `offset` bytes on, in elements of `size` bytes.
    pub fn field(self, offset: usize, size: usize) -> Argument {
        let RawView { address, strides: [pitch, ..], span } = self.boxes;
        let strides = [pitch / size as u64, (self.message_bytes / size) as u64, 1];
        Argument::View(RawView {
            address: address + offset as u64,
            strides,
            span: span - offset as u64,
        })
    }
}

impl Planner {
    pub fn least_bytes(topology: Topology) -> usize {
        let boxes = NodeTransport::bytes(topology.nodes, COUNTS_BYTES);
        2 * (STAGING_AT + COUNTS_BYTES).max(boxes)
    }

    pub fn useful_bytes(topology: Topology, given: usize) -> usize {
        if topology.is_one_node() { given.min(MOST_STAGING) } else { given }
    }

    /// Between nodes, the boxes have at least half of the scratch.
    fn staging_end(topology: Topology, scratch: RawSymmetric) -> usize {
        let bytes = scratch.span as usize;
        if topology.is_one_node() { bytes } else { (bytes / 2).min(MOST_STAGING) }
    }

    /// Their memory and their room, if there are several nodes.
    pub fn boxes(topology: Topology, scratch: RawSymmetric) -> Option<(RawSymmetric, usize)> {
        let memory = scratch.after(Self::staging_end(topology, scratch));
        let room = || NodeTransport::room_in(memory.span as usize, topology.nodes, 0);
        (!topology.is_one_node()).then(|| (memory, room()))
    }

    pub fn node(&self) -> usize {
        self.transport.as_ref().map_or(0, |it| it.node)
    }

    pub fn table_len(&self) -> usize {
        let ranks = self.topology.ranks();
        2 + 2 * ranks + (ranks + 2) * self.local_experts
    }

    pub fn notices(&self) -> RawSymmetric {
        let (pitch, span) = (COUNTS_BYTES as u64, 2 * COUNTS_BYTES as u64);
        RawSymmetric { pitch, span, ..self.context.scratch.after(SIGNAL_BYTES) }
    }

    /// Where count.cu writes, and where share.cu reads a row from each node.
    pub fn counts(&self) -> [Argument; 2] {
        let address =
            self.context.scratch.copies[self.context.rank] + (STAGING_AT - COUNTS_BYTES) as u64;
        let own = RawView { address, strides: [0, 0, 1], span: COUNTS_BYTES as u64 };
        let Some(transport) = &self.transport else { return [Argument::View(own); 2] };
        [transport.outboxes(), transport.inboxes()].map(|all| {
            let address = all.copies[self.context.rank];
            Argument::View(RawView { address, strides: [0, all.pitch / 4, 1], span: all.span })
        })
    }

    pub fn launch(
        &self,
        work: &mut Work,
        template: &'static Template,
        grid: Grid,
        own: &[&[Named]],
    ) {
        work.launch(Cow::Owned(variant(template, self.topology, self.dtype)), grid, own.concat());
    }

    /// What a kernel that waits for the ranks of its node is told first.
    pub fn signals(&self, terms: &[u64]) -> [Named; 6] {
        let context = self.transport.as_ref().map_or(self.context, NodeTransport::patient_context);
        context.arguments(terms.iter().copied())
    }

    /// For a kernel that waits for nobody, and gives each block whole tokens.
    pub fn grid_for(&self, tokens: usize) -> Grid {
        Grid::new(tokens.clamp(1, self.context.sms), MAX_THREADS)
    }

    /// The tokens of each transfer between nodes. There is one even for no tokens, so that all
    /// ranks take part in every call.
    pub fn transfers(
        transport: &NodeTransport,
        name: &'static str,
        bound: usize,
        message_bytes: usize,
    ) -> Result<impl Iterator<Item = Range<usize>> + use<>> {
        let most = transport.room() / message_bytes;
        require!(most > 0, name, "has rows that are too long for the exchange's scratch_bytes");
        let size = bound.div_ceil(bound.div_ceil(most).max(1)).max(1);
        Ok((0..bound.max(1)).step_by(size).map(move |start| start..bound.min(start + size)))
    }

    /// The grid, and the arguments of rounds_arguments.toml.
    pub fn rounds(
        &self,
        name: &'static str,
        sizes: &Sizes<'_>,
        pass: &Pass,
    ) -> Result<(Grid, [Named; 15])> {
        let Pass { tokens, vectors, message_bytes, box_bytes, blocks_per_sm } = pass;
        let room = Self::staging_end(self.topology, self.context.scratch) - STAGING_AT;
        let fitting = room / (2 * box_bytes);
        require!(fitting > 0, name, "has rows that are too long for the exchange's scratch_bytes");
        // Small blocks work while their neighbours wait, but spread over all multiprocessors.
        let sms = self.context.sms.min(ENOUGH_SMS);
        let most = fitting.min(MAX_BLOCKS);
        let per_sm = if self.is_confined {
            1
        } else {
            (*blocks_per_sm).min(most.div_ceil(sms).next_power_of_two())
        };
        let (blocks, threads) = (most.min(sms * per_sm), MAX_THREADS / per_sm);
        let most_step = (fitting / blocks)
            .min(MAX_STEP)
            .min(MAX_SLOTS / (self.topology.node_size * sizes.top_k));
        let staging = RawSymmetric {
            pitch: (most_step * box_bytes) as u64,
            span: room as u64,
            ..self.context.scratch.after(STAGING_AT)
        };
        let arguments = arguments![
            node: self.node(),
            nodes: self.topology.nodes,
            local_experts: self.local_experts,
            top_k: sizes.top_k,
            is_expanded: sizes.is_expanded,
            words: sizes.table.view,
            bound: sizes.bound,
            capacity: sizes.capacity,
            start: tokens.start,
            held: if self.transport.is_some() { tokens.len() } else { sizes.tokens },
            span: tokens.len(),
            most_step,
            vectors: *vectors,
            message_bytes: *message_bytes,
            staging,
        ];
        Ok((Grid::new(blocks, threads), arguments))
    }
}

/// The rows that a rank has of a transfer's `tokens`.
pub(super) fn own_rows<'a>(view: TensorView<'a>, tokens: &Range<usize>) -> Result<TensorView<'a>> {
    let rows = view.shape()[0];
    view.slice(0, tokens.start.min(rows)..tokens.end.min(rows))
}
