//! Dispatch and combine between nodes. templates/ep/nodes/parcel.cuh says how tokens travel.
//!
//! | call | on the caller's stream | beside it, if the call is split | then |
//! |---|---|---|---|
//! | dispatch | stage, pack | cross | unpack |
//! | combine | gather's first half, pack | cross, gather's second half, cross | sum |

use std::borrow::Cow;

use super::{
    Options,
    options::{GRANULE, MAX_BLOCKS, SIGNAL_BYTES},
    plan::{Planner, RECEIVE, SEND, Watch},
};
use crate::{
    DType, Result, TensorView,
    device::{Argument, Grid, RawSymmetric, RawView},
    group::Topology,
    jit::Variant,
    ops::{
        Work,
        crossing::{self, Post, Sent},
        signal::MAX_THREADS,
    },
    template::{Template, builtin},
};

/// The launches that start either call, and wait for nobody.
pub(super) const SENDING_STEPS: usize = 2;
/// As in pack.cu and sum.cu.
const THREADS: usize = 256;

/// The sizes that follow from an exchange's options.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parcels {
    pub options: Options,
    pub topology: Topology,
}

impl Parcels {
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

    /// The signals, and the runs that mates tell each other.
    pub fn scratch_bytes(self) -> usize {
        let ranks = self.topology.ranks();
        (SIGNAL_BYTES + 8 * ranks * self.options.local_experts(ranks)).next_multiple_of(GRANULE)
    }

    /// Where the lengths, the seats, the staged messages and the boxes start, and where they end.
    pub fn starts(self) -> [usize; 5] {
        let (Options { experts, max_tokens, .. }, nodes) = (self.options, self.topology.nodes);
        let staged = max_tokens * self.options.message_bytes(false);
        let mut end = 0;
        [0, 4 * experts, 4 * nodes * max_tokens, staged, Post::bytes(nodes, self.room())].map(
            |bytes| {
                end += bytes.next_multiple_of(128);
                end
            },
        )
    }

    pub fn memory_bytes(self) -> usize {
        self.starts()[4].next_multiple_of(GRANULE)
    }

    fn variant(self, template: &'static Template) -> Variant {
        let mut settings = self.options.settings(self.topology.ranks());
        settings.push(("NODE_SIZE", self.topology.node_size.into()));
        Variant::new(template, settings)
    }

    pub fn variants(self) -> Vec<Variant> {
        use builtin::{EP_GATHER, EP_PACK, EP_STAGE, EP_SUM, EP_UNPACK};
        let own = [&*EP_STAGE, &*EP_PACK, &*EP_UNPACK, &*EP_GATHER, &*EP_SUM];
        own.map(|it| self.variant(it)).into_iter().chain([crossing::variant()]).collect()
    }
}

/// What a planner has more if there are several nodes.
#[derive(Clone, Debug)]
pub(super) struct Across {
    pub post: Post,
    /// As [`Parcels::starts`] divides it.
    pub memory: RawSymmetric,
}

/// What a call says of its slots.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a> {
    pub places: TensorView<'a>,
    pub weights: Option<TensorView<'a>>,
}

/// One call's plan.
pub(super) struct Call<'a> {
    planner: &'a Planner,
    post: Post,
    parcels: Parcels,
    /// The lengths, the seats and the staged messages.
    own: [Argument; 3],
    /// For the ranks of this node.
    waited: Argument,
}

impl<'a> Call<'a> {
    /// There is none on one node.
    pub fn new(planner: &'a Planner, watch: Watch<'_>) -> Result<Option<Self>> {
        let Some(Across { post, memory }) = &planner.across else { return Ok(None) };
        let parcels = Parcels { options: planner.options, topology: post.topology };
        let (starts, max_tokens) = (parcels.starts(), planner.options.max_tokens as u64);
        let own = [0, 1, 2].map(|part| {
            Argument::View(RawView {
                address: memory.copies[post.seat.rank] + starts[part] as u64,
                strides: [0, max_tokens, 1],
                span: (starts[part + 1] - starts[part]) as u64,
            })
        });
        let mates = post.topology.mates(post.node * post.seat.ranks);
        let mut post = post.clone();
        post.agreed = watch.agreed();
        let waited = watch.waited.map(|all| all.slice(0, mates)).transpose()?.into();
        Ok(Some(Self { planner, post, parcels, own, waited }))
    }

    fn launch(
        &self,
        work: &mut Work,
        template: &'static Template,
        grid: Grid,
        arguments: &[&[Argument]],
    ) {
        work.launch(Cow::Owned(self.parcels.variant(template)), grid, arguments.concat());
    }

    /// For a kernel that waits for nobody, and could use so many blocks.
    fn free_grid(&self, blocks: usize, threads: usize) -> Grid {
        Grid::new(
            blocks.clamp(1, MAX_BLOCKS.min(self.post.seat.sms * (MAX_THREADS / threads))),
            threads,
        )
    }

    /// `tokens` are the arguments of stage.cu from `x` to `drawn`, and `results` those of
    /// unpack.cu from `out` on.
    pub fn dispatch(
        &self,
        work: &mut Work,
        terms: &[u64],
        (slots, dtype): (Slots<'_>, DType),
        [tokens, results]: [&[Argument]; 2],
    ) {
        let (post, Options { hidden, max_tokens, .. }) = (&self.post, self.planner.options);
        let ([lengths, _, staged], count) = (self.own, slots.places.extents()[1]);
        let grid = self.free_grid(count, self.planner.grid().threads);
        self.launch(work, &builtin::EP_STAGE, grid, &[&[count.into()], tokens, &[lengths, staged]]);

        let message_bytes = self.planner.options.message_bytes(dtype.is_fp8());
        self.send_parcels(work, terms, slots, message_bytes);
        let own = [
            self.waited,
            post.agreed,
            post.node.into(),
            max_tokens.into(),
            Argument::Symmetric(post.inboxes()),
            self.parcels.capacity().into(),
            (hidden * dtype.size() / 16).into(),
        ];
        let seat = post.patient_seat().arguments(terms.iter().copied());
        self.launch(work, &builtin::EP_UNPACK, self.planner.grid(), &[&seat, &own, results]);
    }

    fn send_parcels(&self, work: &mut Work, terms: &[u64], slots: Slots<'_>, message_bytes: usize) {
        /// Of the messages, for each block.
        const BYTES: usize = 16 << 10;
        let (post, [lengths, seats, staged]) = (&self.post, self.own);
        let (count, nodes) = (slots.places.extents()[1], post.topology.nodes);
        let wanted = (count.min(self.parcels.capacity()) * message_bytes).div_ceil(BYTES).max(1);
        let grid = self.free_grid(nodes * wanted, THREADS);
        let [wide, narrow] = [DType::Fp32, self.planner.options.dtype]
            .map(|dtype| slots.weights.filter(|it| it.dtype() == dtype));
        let own = [
            count.into(),
            slots.places.into(),
            wide.into(),
            narrow.into(),
            if message_bytes > 0 { lengths } else { None.into() },
            staged,
            message_bytes.into(),
            post.own(post.outboxes()),
            self.parcels.capacity().into(),
            seats,
            (grid.blocks / nodes).max(1).into(),
        ];
        self.launch(work, &builtin::EP_PACK, grid, &[&post.seat.arguments([]), &own]);
        post.cross(work, terms, self.parcels.bytes(message_bytes), Sent::OneEach);
    }

    /// Without `request`, the last dispatch's parcels have the slots and their weights, which saves
    /// a trip between the nodes. `rows` are the arguments of gather.cu from `mail_runs` to `runs`,
    /// and `results` those of sum.cu from `shared` on.
    pub fn combine(
        &self,
        work: &mut Work,
        request: Option<Slots<'_>>,
        count: usize,
        [rows, results]: [&[Argument]; 2],
    ) {
        let (post, capacity) = (&self.post, self.parcels.capacity());
        let (inbox, terms) = (post.own(post.inboxes()), [u64::MAX, request.is_some().into()]);
        let gather = |work: &mut Work, halves| {
            let (seat, grid) = (post.patient_seat().arguments(terms), self.planner.grid());
            let before = [Argument::Int32(halves), self.waited, post.agreed, post.node.into()];
            let after = [inbox, capacity.into(), post.own(post.outboxes())];
            self.launch(work, &builtin::EP_GATHER, grid, &[&seat, &before, rows, &after]);
        };
        if let Some(slots) = request {
            gather(work, SEND);
            self.send_parcels(work, &terms, slots, 0);
        }
        gather(work, if request.is_some() { RECEIVE } else { SEND | RECEIVE });
        let row_bytes = self.planner.options.message_bytes(false);
        post.cross(work, &terms, capacity * row_bytes, Sent::OneEach);
        let grid = self.free_grid((count * row_bytes / 16).div_ceil(THREADS), THREADS);
        let own = [count.into(), self.own[1], inbox, capacity.into()];
        self.launch(work, &builtin::EP_SUM, grid, &[&own, results]);
    }

    /// In place of a dispatch of too many tokens.
    pub fn refuse(&self, work: &mut Work, is_fp8: bool) {
        self.post.refuse(work, self.parcels.bytes(self.planner.options.message_bytes(is_fp8)));
    }
}
