//! How an op's messages pass between nodes: the host's side of nodes/cross.cu.

use std::borrow::Cow;

use super::{
    Work,
    signal::{RankContext, signature},
};
use crate::{
    Group, Result,
    device::{Argument, Grid, RawSymmetric, RawView, nccl::AllToAll},
    group::{Lease, Topology, WATCHDOG_LAG},
    jit::Variant,
    runtime::{Step, arguments},
    template::builtin,
};

/// Starts each message. It keeps the rest on whole cache lines.
pub(super) const HEADER_BYTES: usize = 128;
/// As in signal.cuh.
const TOO_MANY_TOKENS: usize = 3;

pub(crate) fn variant() -> Variant {
    Variant::new(&builtin::NODES_CROSS, Vec::new())
}

/// Which of the outboxes the nodes get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sent {
    FirstToAll,
    OneEach,
}

/// A rank's outbox and inbox for each node, its own included.
///
/// NCCL's addresses and sizes are frozen into a graph. So there is only one of each box, which the
/// kernels must be done with when they end, and a message has its full size whatever is in it.
#[derive(Clone, Debug)]
pub(super) struct NodeTransport {
    pub context: RankContext,
    pub topology: Topology,
    pub node: usize,
    /// A word of device memory on which the ranks must agree too, for one call.
    pub agreed: Argument,
    /// There is none for listing kernels.
    lease: Option<Lease>,
    /// Both start at the first header.
    boxes: [RawSymmetric; 2],
}

impl NodeTransport {
    /// The memory for boxes with so much `room`, which is a multiple of 32.
    pub fn bytes(nodes: usize, room: usize) -> usize {
        2 * nodes * (HEADER_BYTES + room)
    }

    /// The most room that fits in so many `bytes`, if `others` of that size must fit too.
    pub fn room_in(bytes: usize, nodes: usize, others: usize) -> usize {
        bytes.saturating_sub(Self::bytes(nodes, 0)) / (2 * nodes + others) / 32 * 32
    }

    /// All ranks call this. `memory` is zeros, and has the [`bytes`](Self::bytes) for `room`.
    pub fn new(
        group: &Group,
        context: RankContext,
        memory: RawSymmetric,
        room: usize,
    ) -> Result<Self> {
        Ok(Self {
            node: group.rank() / context.ranks,
            lease: group.together("making boxes", group.lease_rail())?,
            ..Self::imaginary(group.topology(), context, memory, room)
        })
    }

    pub fn imaginary(
        topology: Topology,
        context: RankContext,
        memory: RawSymmetric,
        room: usize,
    ) -> Self {
        let (pitch, span) = (HEADER_BYTES + room, Self::bytes(topology.nodes, room) / 2);
        let boxes = [0, span].map(|at| RawSymmetric {
            pitch: pitch as u64,
            span: span as u64,
            ..memory.after(at)
        });
        Self { context, topology, node: 0, agreed: None.into(), lease: None, boxes }
    }

    /// The most that a message can hold.
    pub fn room(&self) -> usize {
        self.boxes[0].pitch as usize - HEADER_BYTES
    }

    /// Those of this node's ranks, past the headers.
    pub fn outboxes(&self) -> RawSymmetric {
        self.boxes[0].after(HEADER_BYTES)
    }

    pub fn inboxes(&self) -> RawSymmetric {
        self.boxes[1].after(HEADER_BYTES)
    }

    /// This rank's copy, with a row of bytes for each node.
    pub fn own(&self, all: RawSymmetric) -> Argument {
        let address = all.copies[self.context.rank];
        Argument::View(RawView { address, strides: [0, all.pitch, 1], span: all.span })
    }

    /// For a kernel that follows an all-to-all. Its peers on the node may still be in theirs, and the watchdog
    /// knows better than it does who is at fault.
    pub fn patient_context(&self) -> RankContext {
        RankContext { deadline: self.context.deadline + WATCHDOG_LAG, ..self.context }
    }

    /// Sends `bytes` to each node. The group fails unless all ranks give the same `terms`.
    pub fn all_to_all(&self, work: &mut Work, terms: &[u64], bytes: usize, sent: Sent) {
        self.exchange(work, terms, bytes, sent, 0);
    }

    /// Tells every node that this rank has too many tokens, in the message that they expect.
    pub fn refuse(&self, work: &mut Work, bytes: usize) {
        self.exchange(work, &[], bytes, Sent::OneEach, TOO_MANY_TOKENS);
    }

    fn exchange(&self, work: &mut Work, terms: &[u64], bytes: usize, sent: Sent, cause: usize) {
        assert!(bytes <= self.room());
        let [mut outboxes, inboxes] = self.boxes;
        outboxes.pitch *= u64::from(sent == Sent::OneEach);
        let RankContext { scratch, status, rank, ranks, target, .. } = self.context;
        let launch = |work: &mut Work, is_after: bool, boxes| {
            let arguments = arguments![
                scratch,
                status,
                rank,
                signature: signature(terms.iter().copied().chain([bytes as u64])),
                agreed: self.agreed,
                node_size: ranks,
                node: self.node,
                nodes: self.topology.nodes,
                mark: self.lease.as_ref().map(|it| it.mark).unwrap_or_default(),
                refusal: cause,
                is_after,
                boxes: self.own(boxes),
            ];
            // What NCCL has put on the stream need not end in a kernel.
            let grid = Grid { may_overlap: !is_after, ..Grid::new(1, target.warp_size()) };
            work.launch(Cow::Owned(variant()), grid, arguments);
        };
        let all_to_all = AllToAll {
            bytes: HEADER_BYTES + bytes,
            from: outboxes.copies[rank],
            to: inboxes.copies[rank],
            pitches: [outboxes.pitch as usize, inboxes.pitch as usize],
        };
        launch(work, false, outboxes);
        work.steps.extend(
            self.lease.iter().map(|it| Step::AllToAll(it.communicator.clone(), all_to_all)),
        );
        launch(work, true, inboxes);
    }
}
