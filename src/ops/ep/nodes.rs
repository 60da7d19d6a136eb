//! Dispatch and combine between nodes. templates/ep/nodes/buffer.cuh says how tokens travel.
//!
//! | call | on the caller's stream | beside it, if the call is split | then |
//! |---|---|---|---|
//! | dispatch | stage, pack | cross | unpack |
//! | combine | gather's first half, pack | cross, gather's second half, cross | sum |

use std::borrow::Cow;

use super::{
    Options,
    layout::{MAX_BLOCKS, NodeLayout},
    plan::{Across, Planner, RECEIVE, SEND, Watch},
};
use crate::{
    DType, Result, TensorView,
    device::{Argument, Grid, RawView},
    ops::{
        Work,
        all_to_all::{NodeTransport, Sent},
        signal::MAX_THREADS,
    },
    runtime::{Named, arguments},
    template::{Template, builtin},
};

/// The launches that start either call, and wait for nobody.
pub(super) const SENDING_STEPS: usize = 2;
/// As in pack.cu and sum.cu.
const THREADS: usize = 256;

/// What a call says of its slots.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a> {
    pub places: TensorView<'a>,
    pub weights: Option<TensorView<'a>>,
}

/// One call's plan.
pub(super) struct Call<'a> {
    planner: &'a Planner,
    transport: NodeTransport,
    /// Of the messages, which the bound shortens.
    layout: NodeLayout,
    /// The lengths, the entries and the staged messages.
    own: [Argument; 3],
    /// For the ranks of this node.
    waited: Argument,
}

impl<'a> Call<'a> {
    /// There is none on one node.
    pub fn new(planner: &'a Planner, watch: Watch<'_>) -> Result<Option<Self>> {
        let Some(Across { transport, memory }) = &planner.across else { return Ok(None) };
        let layout = NodeLayout { options: planner.options, topology: transport.topology };
        let (starts, max_tokens) = (layout.starts(), planner.options.max_tokens as u64);
        let own = [0, 1, 2].map(|part| {
            Argument::View(RawView {
                address: memory.copies[transport.context.rank] + starts[part] as u64,
                strides: [0, max_tokens, 1],
                span: (starts[part + 1] - starts[part]) as u64,
            })
        });
        let node_peers = transport.topology.node_peers(transport.node * transport.context.ranks);
        let mut transport = transport.clone();
        transport.agreed = watch.agreed();
        let waited = watch.waited.map(|all| all.slice(0, node_peers)).transpose()?.into();
        let options = planner.options.node_capacity(layout.capacity().min(planner.bound().max(1)));
        let layout = NodeLayout { options, ..layout };
        Ok(Some(Self { planner, transport, layout, own, waited }))
    }

    fn launch(
        &self,
        work: &mut Work,
        template: &'static Template,
        grid: Grid,
        arguments: &[&[Named]],
    ) {
        work.launch(Cow::Owned(self.layout.variant(template)), grid, arguments.concat());
    }

    /// For a kernel that waits for nobody, and could use so many blocks.
    fn free_grid(&self, blocks: usize, threads: usize) -> Grid {
        Grid::new(
            blocks.clamp(1, MAX_BLOCKS.min(self.transport.context.sms * (MAX_THREADS / threads))),
            threads,
        )
    }

    /// `tokens` are those of send_arguments.toml, and `results` those of receive_arguments.toml.
    pub fn dispatch(
        &self,
        work: &mut Work,
        terms: &[u64],
        (slots, dtype): (Slots<'_>, DType),
        [tokens, results]: [&[Named]; 2],
    ) {
        let (transport, Options { hidden, max_tokens, .. }) =
            (&self.transport, self.planner.options);
        let ([lengths, _, staged], count) = (self.own, slots.places.extents()[1]);
        let grid = self.free_grid(count, self.planner.grid().threads);
        self.launch(
            work,
            &builtin::EP_STAGE,
            grid,
            &[&arguments![tokens: count], tokens, &arguments![lengths, messages: staged]],
        );

        let message_bytes = self.planner.options.message_bytes(dtype.is_fp8());
        self.send_buffers(work, terms, slots, message_bytes);
        let own = arguments![
            waited: self.waited,
            agreed: transport.agreed,
            node: transport.node,
            max_tokens,
            inbox: transport.inboxes(),
            node_capacity: self.layout.capacity(),
            vectors: hidden * dtype.size() / 16,
        ];
        let context = transport.patient_context().arguments(terms.iter().copied());
        self.launch(work, &builtin::EP_UNPACK, self.planner.grid(), &[&context, &own, results]);
    }

    fn send_buffers(&self, work: &mut Work, terms: &[u64], slots: Slots<'_>, message_bytes: usize) {
        /// Of the messages, for each block.
        const BYTES: usize = 16 << 10;
        let (transport, [lengths, entries, staged]) = (&self.transport, self.own);
        let (count, nodes) = (slots.places.extents()[1], transport.topology.nodes);
        let wanted = (count.min(self.layout.capacity()) * message_bytes).div_ceil(BYTES).max(1);
        let grid = self.free_grid(nodes * wanted, THREADS);
        let [wide, narrow] = [DType::Fp32, self.planner.options.dtype]
            .map(|dtype| slots.weights.filter(|it| it.dtype() == dtype));
        let own = arguments![
            tokens: count,
            places: slots.places,
            weights: wide,
            narrow_weights: narrow,
            lengths: if message_bytes > 0 { lengths } else { None.into() },
            messages: staged,
            message_bytes,
            outbox: transport.own(transport.outboxes()),
            capacity: self.layout.capacity(),
            entries,
            parts: (grid.blocks / nodes).max(1),
        ];
        self.launch(work, &builtin::EP_PACK, grid, &[&transport.context.arguments([]), &own]);
        transport.all_to_all(work, terms, self.layout.bytes(message_bytes), Sent::OneEach);
    }

    /// Without `request`, the last dispatch's node buffers have the slots and their weights, which saves
    /// a trip between the nodes. `rows` are those of rows_arguments.toml, and `results` say
    /// what sum.cu writes.
    pub fn combine(
        &self,
        work: &mut Work,
        request: Option<Slots<'_>>,
        count: usize,
        [rows, results]: [&[Named]; 2],
    ) {
        let (transport, capacity) = (&self.transport, self.layout.capacity());
        let (inbox, terms) =
            (transport.own(transport.inboxes()), [u64::MAX, request.is_some().into()]);
        let gather = |work: &mut Work, halves| {
            let (context, grid) =
                (transport.patient_context().arguments(terms), self.planner.grid());
            let own = arguments![
                halves: Argument::Int32(halves),
                waited: self.waited,
                agreed: transport.agreed,
                node: transport.node,
                inbox,
                node_capacity: capacity,
                outbox: transport.own(transport.outboxes()),
            ];
            self.launch(work, &builtin::EP_GATHER, grid, &[&context, &own, rows]);
        };
        if let Some(slots) = request {
            gather(work, SEND);
            self.send_buffers(work, &terms, slots, 0);
        }
        gather(work, if request.is_some() { RECEIVE } else { SEND | RECEIVE });
        let row_bytes = self.planner.options.message_bytes(false);
        transport.all_to_all(work, &terms, capacity * row_bytes, Sent::OneEach);
        let grid = self.free_grid((count * row_bytes / 16).div_ceil(THREADS), THREADS);
        let own = arguments![tokens: count, entries: self.own[1], inbox, node_capacity: capacity];
        self.launch(work, &builtin::EP_SUM, grid, &[&own, results]);
    }

    /// Of a dispatch, to each node.
    pub fn dispatch_bytes(&self, is_fp8: bool) -> usize {
        self.layout.bytes(self.planner.options.message_bytes(is_fp8))
    }

    /// In place of a dispatch of too many tokens.
    pub fn refuse(&self, work: &mut Work, is_fp8: bool) {
        self.transport.refuse(work, self.dispatch_bytes(is_fp8));
    }
}
