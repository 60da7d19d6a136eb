//! Collectives in two levels. A node's ranks share out the message, and each takes its slice to the
//! other nodes. NCCL only moves bytes, so every type is summed alike, and in a fixed order.

use std::borrow::Cow;

use super::{
    Accumulation,
    algorithm::plain_variant,
    plan::{self, Buffer, Geometry, MAX_LAUNCH_BYTES, VECTOR, parts},
};
use crate::{
    DType, Result,
    device::{Argument, RawSymmetric},
    group::Topology,
    jit::Variant,
    ops::{
        Work, all_to_all,
        all_to_all::{NodeTransport, Sent},
        signal::{RankContext, SIGNAL_BYTES},
    },
    runtime::{Named, Step, arguments},
    template::{Value, builtin},
};

/// A link between nodes carries about this much in the time that it takes to start a transfer.
const BYTES_WORTH_A_HOP: usize = 1 << 20;

fn spread_variant(node_size: usize) -> Variant {
    Variant::new(&builtin::NODES_SPREAD, vec![("NODE_SIZE", node_size.into())])
}

/// Over a node, and over the nodes.
fn sum_variants(node_size: usize, dtype: DType, accumulation: Accumulation) -> [Variant; 2] {
    let types: [(_, Value); 2] =
        [("DTYPE", dtype.into()), ("ACCUMULATOR", accumulation.of(dtype).into())];
    let of_node = [("NODE_SIZE", node_size.into())].into_iter().chain(types.clone());
    [
        Variant::new(&builtin::NODES_REDUCE, of_node.collect()),
        Variant::new(&builtin::NODES_SUM, types.into()),
    ]
}

/// Every kernel that any number of such nodes can launch.
pub(super) fn variants(
    node_size: usize,
    dtypes: &[DType],
    accumulation: Accumulation,
) -> Vec<Variant> {
    let sums = dtypes.iter().flat_map(|&dtype| sum_variants(node_size, dtype, accumulation));
    let barrier = plain_variant(&builtin::BARRIER, node_size);
    [all_to_all::variant(), barrier, spread_variant(node_size)].into_iter().chain(sums).collect()
}

/// Slices of a caller's tensor, as slices.cuh has them.
#[derive(Clone, Copy)]
struct Slices {
    start: usize,
    pitch: usize,
    bytes: usize,
    /// Of all together if the last are short, or else zero.
    total: usize,
    /// For each rank of the node.
    parts: usize,
}

impl Slices {
    /// A row for each slice of `tensor`.
    fn of(self, tensor: Buffer, node_size: usize) -> Argument {
        tensor.rows(self.start, self.bytes, self.parts * node_size, self.pitch)
    }
}

/// The scratch holds the signals, the boxes, and then a box's room for each rank as staging.
#[derive(Clone, Debug)]
pub(super) struct Planner {
    /// For the grids, and the barrier.
    pub within: plan::Planner,
    pub transport: NodeTransport,
}

impl Planner {
    /// The boxes' memory and their room.
    pub fn boxes(topology: Topology, scratch: RawSymmetric) -> (RawSymmetric, usize) {
        let (memory, ranks) = (scratch.after(SIGNAL_BYTES), topology.ranks());
        let bytes = (memory.span as usize).min(MAX_LAUNCH_BYTES);
        (memory, NodeTransport::room_in(bytes, topology.nodes, ranks))
    }

    fn staging(&self) -> RawSymmetric {
        let boxes = NodeTransport::bytes(self.transport.topology.nodes, self.transport.room());
        self.transport.context.scratch.after(SIGNAL_BYTES + boxes)
    }

    /// A node's sum of FP8 travels as fp16.
    fn widening(dtype: DType) -> usize {
        if dtype.size() == 1 && dtype != DType::Uint8 { 2 } else { 1 }
    }

    pub fn barrier(&self, work: &mut Work, terms: &[u64]) {
        self.within.barrier(work, terms);
        self.transport.all_to_all(work, terms, 0, Sent::FirstToAll);
    }

    pub fn all_reduce(
        &self,
        work: &mut Work,
        dtype: DType,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let Topology { nodes, node_size } = self.transport.topology;
        // In one hop a rank sends its whole share to each node. In two it sends a node's part of
        // that, and then the part's sum. The bits are the same.
        let (share, wide) = (input.bytes / node_size, Self::widening(dtype));
        let saved = (nodes - 1) * (share * wide).saturating_sub(share * (wide + 1) / nodes);
        let needs_parts = saved > 0 && share * wide > self.transport.room();
        let each = if saved > BYTES_WORTH_A_HOP || needs_parts { nodes } else { 1 };
        let terms = [0, dtype as u64, input.bytes as u64];
        for (start, total) in parts(input.bytes, self.transport.room() / wide * each * node_size) {
            let bytes = total.div_ceil(each * node_size).next_multiple_of(VECTOR);
            let slices = Slices { start, pitch: bytes, bytes, total, parts: each };
            self.reduce(
                work,
                &terms,
                dtype,
                (input, slices),
                self.transport.own(self.transport.outboxes()),
            )?;
            let held = if each > 1 {
                self.transport.all_to_all(work, &terms, bytes, Sent::FirstToAll);
                self.transport.inboxes()
            } else {
                self.transport.outboxes()
            };
            self.spread(work, &terms, held, (out, slices))?;
        }
        Ok(())
    }

    pub fn reduce_scatter(
        &self,
        work: &mut Work,
        dtype: DType,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let (terms, nodes) = ([1, dtype as u64, out.bytes as u64], self.transport.topology.nodes);
        parts(out.bytes, self.transport.room() / Self::widening(dtype)).try_for_each(
            |(start, bytes)| {
                let slices = Slices { start, pitch: out.bytes, bytes, total: 0, parts: nodes };
                self.reduce(work, &terms, dtype, (input, slices), out.part(start, bytes))
            },
        )
    }

    pub fn all_gather(
        &self,
        work: &mut Work,
        element: u64,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let (terms, transport) = ([2, element, input.bytes as u64], &self.transport);
        parts(input.bytes, transport.room()).try_for_each(|(start, bytes)| {
            let (from, to) =
                (input.address + start as u64, transport.outboxes().copies[transport.context.rank]);
            work.steps.push(Step::Copy { from, to, bytes });
            transport.all_to_all(work, &terms, bytes.next_multiple_of(VECTOR), Sent::FirstToAll);
            let parts = transport.topology.nodes;
            let slices = Slices { start, pitch: input.bytes, bytes, total: 0, parts };
            self.spread(work, &terms, transport.inboxes(), (out, slices))
        })
    }

    /// Writes to `out` the sum of this rank's slice over all ranks.
    fn reduce(
        &self,
        work: &mut Work,
        terms: &[u64],
        dtype: DType,
        (input, slices): (Buffer, Slices),
        out: Argument,
    ) -> Result<()> {
        const THREADS: usize = 256;
        let transport = &self.transport;
        let [of_node, of_all] =
            sum_variants(transport.context.ranks, dtype, self.within.accumulation);
        let own = arguments![
            input: slices.of(input, transport.context.ranks),
            staging: self.staging(),
            outbox: transport.own(transport.outboxes()),
        ];
        self.launch(work, of_node, transport.context, terms, slices, &own)?;
        let vectors = slices.bytes.div_ceil(VECTOR);
        let sent = if slices.parts > 1 { Sent::OneEach } else { Sent::FirstToAll };
        transport.all_to_all(work, terms, vectors * VECTOR * Self::widening(dtype), sent);
        let (inbox, nodes) = (transport.own(transport.inboxes()), transport.topology.nodes);
        let arguments = arguments![inbox, nodes, out, bytes: slices.bytes];
        work.launch_over(of_all, vectors.div_ceil(THREADS), THREADS, arguments);
        Ok(())
    }

    fn spread(
        &self,
        work: &mut Work,
        terms: &[u64],
        held: RawSymmetric,
        (out, slices): (Buffer, Slices),
    ) -> Result<()> {
        let context = self.transport.patient_context();
        let own = arguments![out: slices.of(out, context.ranks), held];
        self.launch(work, spread_variant(context.ranks), context, terms, slices, &own)
    }

    fn launch(
        &self,
        work: &mut Work,
        variant: Variant,
        context: RankContext,
        terms: &[u64],
        Slices { bytes, total, parts, .. }: Slices,
        own: &[Named],
    ) -> Result<()> {
        let grid = self.within.grid(Geometry::default(), parts * bytes.div_ceil(VECTOR))?;
        let (common, sizes) =
            (context.arguments(terms.iter().copied()), arguments![bytes, total, parts]);
        work.launch(Cow::Owned(variant), grid, [&common[..], own, &sizes].concat());
        Ok(())
    }
}
