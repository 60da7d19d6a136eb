//! A fetch between nodes. A rank asks every node for all its rows, the rank with the same place
//! there reads those that its node has, and the first picks each row from the right answer.

use std::sync::Arc;

use super::VECTORS_OF_BLOCK;
use crate::{
    Group, Result, Stream,
    group::Region,
    jit::Variant,
    ops::{
        Work,
        all_to_all::{self, NodeTransport, Sent},
        signal::{RankContext, signal_bytes},
    },
    runtime::{Named, arguments},
    template::builtin,
};

/// Of all a rank's boxes. A fetch that they cannot hold goes in parts.
pub(super) const BOX_BYTES: usize = 64 << 20;

/// As in relay.cu.
#[derive(Clone, Copy)]
enum Step {
    Ask,
    Serve,
    Pick,
}

pub(crate) fn variants(row_bytes: usize) -> [Variant; 2] {
    let settings = vec![("ROW_BYTES", row_bytes.into())];
    [Variant::new(&builtin::ENGRAM_RELAY, settings), all_to_all::variant()]
}

pub(super) struct Relay {
    transport: NodeTransport,
    row_bytes: usize,
    _memory: Arc<Region>,
}

impl Relay {
    /// All ranks call this. Each box has room for a row at least.
    pub fn new(group: &Group, stream: &Stream, row_bytes: usize, bytes: usize) -> Result<Self> {
        let (nodes, signals) = (group.nodes(), signal_bytes(1).next_multiple_of(128));
        let room =
            NodeTransport::room_in(bytes - signals, nodes, 0).max(row_bytes.next_multiple_of(32));
        let memory =
            group.allocate(stream, signals + NodeTransport::bytes(nodes, room), true, false)?;
        let context = RankContext::new(group, None, memory.raw, 0);
        let transport = NodeTransport::new(group, context, memory.raw.after(signals), room)?;
        Ok(Self { transport, row_bytes, _memory: memory })
    }

    /// `fetch` is what the kernel of one node would be given for the call's `entries`.
    pub fn plan(&self, work: &mut Work, entries: usize, vector_bytes: usize, fetch: &[Named]) {
        let (transport, nodes) = (&self.transport, self.transport.topology.nodes);
        let (most, terms) =
            (transport.room() / self.row_bytes, [self.row_bytes as u64, entries as u64]);
        if entries == 0 {
            // It still takes part, or this rank's next fetch would answer the others' present one.
            transport.all_to_all(work, &terms, 0, Sent::FirstToAll);
        }
        for first in (0..entries).step_by(most) {
            let count = most.min(entries - first);
            let launch = |work: &mut Work, step: Step, vectors: usize| {
                let [inbox, outbox] =
                    [transport.inboxes(), transport.outboxes()].map(|it| transport.own(it));
                let (step, node) = (step as usize, transport.node);
                let own = arguments![count, step, first, node, nodes, inbox, outbox];
                let arguments =
                    fetch.iter().copied().filter(|(name, _)| *name != "count").chain(own);
                let ([variant, _], blocks) =
                    (variants(self.row_bytes), vectors.div_ceil(VECTORS_OF_BLOCK));
                work.launch_over(variant, blocks, super::THREADS, arguments);
            };
            let bytes = count * self.row_bytes;
            launch(work, Step::Ask, count);
            transport.all_to_all(work, &terms, (4 * count).next_multiple_of(16), Sent::FirstToAll);
            launch(work, Step::Serve, nodes * bytes / vector_bytes);
            transport.all_to_all(work, &terms, bytes.next_multiple_of(16), Sent::OneEach);
            launch(work, Step::Pick, bytes / vector_bytes);
        }
    }
}
