//! What the plans of dispatch and combine share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};
use std::{borrow::Cow, time::Duration};

use super::{
    Options,
    layout::{MAX_BLOCKS, NodeLayout, Part, SIGNAL_BYTES},
};
use crate::{
    DType, Result, Target, TensorView,
    device::{Argument, Grid, RawSymmetric, RawView},
    error::require,
    group::Topology,
    jit::Variant,
    ops::{
        Work,
        all_to_all::NodeTransport,
        rules::Checked,
        signal::{MAX_THREADS, RankContext},
    },
    runtime::{Named, arguments},
    view::DeviceId,
};

/// Bits of the kernels' argument `halves`.
pub(super) const SEND: i32 = 1;
pub(super) const RECEIVE: i32 = 2;

/// What a dispatch leaves for its combine, in the caller's tensors. It serves any number of
/// combines, also after other dispatches.
#[derive(Clone, Copy, Debug)]
pub struct Handle<'a> {
    places: TensorView<'a>,
    runs: TensorView<'a>,
    pub(super) stamp: Option<TensorView<'a>>,
}

impl<'a> Handle<'a> {
    /// `places` is int32 `[tokens, top_k]`, and its values are not for reading. `runs` is int64
    /// `[local experts, ranks]`: the first row that each rank sent, times 2^32, plus their number.
    pub fn new(places: impl Into<TensorView<'a>>, runs: impl Into<TensorView<'a>>) -> Self {
        Self { places: places.into(), runs: runs.into(), stamp: None }
    }

    /// One int32, in which a dispatch leaves its number. Ranks that combine with the handles of
    /// different dispatches then fail the group. All ranks give one, or none does.
    #[must_use]
    pub fn stamp(self, word: impl Into<TensorView<'a>>) -> Self {
        Self { stamp: Some(word.into()), ..self }
    }
}

/// How a call treats the other ranks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watch<'a> {
    pub masked: Option<TensorView<'a>>,
    pub waited: Option<TensorView<'a>>,
    /// One element of 32 bits, which must be the same on all ranks.
    pub agreed: Option<TensorView<'a>>,
}

impl Watch<'_> {
    pub(super) fn agreed(&self) -> Argument {
        self.agreed.into()
    }
}

/// What a planner has more if there are several nodes.
#[derive(Clone, Debug)]
pub(super) struct Across {
    pub transport: NodeTransport,
    /// As [`NodeLayout::starts`] divides it.
    pub memory: RawSymmetric,
}

#[derive(Clone, Debug)]
pub(crate) struct Planner {
    pub(super) context: RankContext,
    pub options: Options,
    pub(super) area: RawSymmetric,
    pub(super) device: DeviceId,
    pub(super) across: Option<Across>,
    /// The most tokens that any rank brings to the next calls.
    pub(super) bound: Arc<AtomicUsize>,
}

impl Planner {
    /// For listing kernels.
    pub fn imaginary(target: Target, topology: Topology, options: Options) -> Result<Self> {
        let options = options.settle(topology)?;
        let memory =
            RawSymmetric { copies: [1 << 61; _], span: 1 << 40, ..RawSymmetric::default() };
        let context = RankContext {
            rank: 0,
            ranks: topology.node_size,
            target,
            sms: 2,
            shares_gpu: false,
            deadline: Duration::ZERO,
            status: RawView::default(),
            scratch: memory,
            flagged_bytes: 0,
        };
        let across = (!topology.is_one_node()).then(|| {
            let room = NodeLayout { options, topology }.room();
            Across { transport: NodeTransport::imaginary(topology, context, memory, room), memory }
        });
        let (device, bound) = (DeviceId::Imaginary, Arc::new(options.max_tokens.into()));
        Ok(Self { context, options, area: memory, device, across, bound })
    }

    pub(super) fn bound(&self) -> usize {
        self.bound.load(Ordering::Relaxed)
    }

    /// What an exchange loads when it is made.
    pub fn variants(options: Options, topology: Topology) -> Vec<Variant> {
        match topology.is_one_node() {
            true if options.is_only_fused() => Vec::new(),
            true => options.variants(topology.ranks()).into(),
            false => NodeLayout { options, topology }.variants(),
        }
    }

    pub fn ranks(&self) -> usize {
        self.across.as_ref().map_or(self.context.ranks, |it| it.transport.topology.ranks())
    }

    pub fn local_experts(&self) -> usize {
        self.options.local_experts(self.ranks())
    }

    pub fn contiguous_rows(&self) -> usize {
        self.options.contiguous_rows(self.ranks())
    }

    /// Other kernels must leave the other ranks of this GPU their room too.
    pub fn limit_sms(&self, work: &mut Work) {
        if self.context.shares_gpu {
            work.sms = work.sms.min(self.context.sms);
        }
    }

    /// Of the experts' rows: with a part for each, or contiguous.
    pub(super) fn rows_shape(&self, has_gaps: bool) -> (&'static [&'static str], Vec<usize>) {
        let Options { hidden, max_tokens, .. } = self.options;
        if has_gaps && self.options.capacity.is_none() {
            let shape = vec![self.local_experts(), self.ranks() * max_tokens, hidden];
            (&["local experts", "ranks x max_tokens", "hidden"], shape)
        } else {
            (&["capacity", "hidden"], vec![self.contiguous_rows(), hidden])
        }
    }

    /// The shape that `rows` must have. With gaps they may be made for a lower token limit.
    pub(super) fn rows_shape_like(
        &self,
        rows: &TensorView<'_>,
    ) -> (&'static [&'static str], Vec<usize>) {
        let (names, mut shape) = self.rows_shape(rows.shape().len() == 3);
        if let [_, most, _] = &mut shape[..]
            && let given @ 1.. = rows.extents()[1]
            && given.is_multiple_of(self.ranks())
        {
            *most = given.min(*most);
        }
        (names, shape)
    }

    pub(super) fn require_stages(&self) -> Result<()> {
        let has_stages = !self.options.is_only_fused();
        require!(has_stages, "exchange", "is for the fused layer, and offers nothing else");
        Ok(())
    }

    /// This rank's area, as the experts' rows.
    pub fn area<'a>(&self, has_gaps: bool) -> Result<TensorView<'a>> {
        self.require_stages()?;
        self.area_as(&self.rows_shape(has_gaps).1)
    }

    /// All of it, whatever it is for.
    pub fn whole_area<'a>(&self) -> Result<TensorView<'a>> {
        self.area_as(&[self.options.area_rows(self.ranks()), self.options.hidden])
    }

    fn area_as<'a>(&self, shape: &[usize]) -> Result<TensorView<'a>> {
        TensorView::new(
            self.device,
            self.area.copies[self.context.rank],
            self.options.dtype,
            shape,
            None,
        )
    }

    /// The fused layer's blocks each fill a multiprocessor.
    pub fn fused_blocks(&self) -> usize {
        self.context.sms.min(MAX_BLOCKS)
    }

    /// Where a combine is told the runs. They come first in the scratch.
    pub(super) fn runs(&self) -> Argument {
        let span = 8 * (self.ranks() * self.local_experts()) as u64;
        Argument::Symmetric(RawSymmetric { span, ..self.context.scratch.after(SIGNAL_BYTES) })
    }

    pub(super) fn staging(&self) -> [Argument; 4] {
        let mut staging = self.options.parts(self.ranks()).map(|Part { start, bytes, copies }| {
            let (pitch, span) = ((bytes * (copies - 1)) as u64, (bytes * copies) as u64);
            Argument::Symmetric(RawSymmetric { pitch, span, ..self.context.scratch.after(start) })
        });
        if self.options.keeps_messages_in_area(self.ranks()) {
            staging[3] = Argument::Symmetric(RawSymmetric { pitch: 0, ..self.area });
        }
        staging
    }

    /// It follows from the sizes of the exchange, as a rank also works for the others' tokens.
    pub(super) fn grid(&self) -> Grid {
        let Options { max_tokens, top_k, hidden, .. } = self.options;
        let vectors = max_tokens * top_k * hidden / 8;
        let threads = if vectors >= MAX_THREADS * self.context.sms { MAX_THREADS } else { 256 };
        let blocks = vectors.div_ceil(threads).min(self.context.resident_blocks(MAX_THREADS));
        Grid::new(blocks, threads)
    }

    /// `kernel` is 0 for dispatch and 1 for combine.
    pub(super) fn launch(
        &self,
        work: &mut Work,
        kernel: usize,
        terms: &[u64],
        watch: Watch<'_>,
        own: impl IntoIterator<Item = Named>,
    ) {
        let common = self.context.arguments([kernel as u64].iter().chain(terms).copied());
        let watch = arguments![
            halves: Argument::Int32(SEND | RECEIVE),
            masked: watch.masked,
            waited: watch.waited,
            agreed: watch.agreed,
        ];
        let arguments = common.into_iter().chain(watch).chain(own);
        let variant = self.options.variants(self.ranks())[kernel].clone();
        work.launch(Cow::Owned(variant), self.grid(), arguments);
    }

    /// Its places and its runs.
    pub(super) fn check_handle<'a>(
        &self,
        work: &Work,
        handle: Handle<'a>,
        tokens: usize,
    ) -> Result<[Checked<'a>; 2]> {
        let places = work.check("places of the handle", handle.places)?.of_type(&[DType::Int32])?;
        let runs = work.check("runs of the handle", handle.runs)?.of_type(&[DType::Int64])?;
        Ok([
            places.of_shape(&["tokens", "top_k"], &[tokens, self.options.top_k])?,
            runs.of_shape(&["local experts", "ranks"], &[self.local_experts(), self.ranks()])?,
        ])
    }

    pub(super) fn check_stamp<'a>(work: &Work, handle: Handle<'a>) -> Result<Option<Checked<'a>>> {
        let check = |word| {
            work.check("stamp of the handle", word)?.of_type(&[DType::Int32])?.of_one_element()
        };
        handle.stamp.map(check).transpose()
    }

    pub(super) fn check_watch<'a>(
        &self,
        work: &Work,
        watch: Watch<'a>,
    ) -> Result<Vec<Checked<'a>>> {
        require!(
            watch.masked.is_none() || self.across.is_none(),
            "masked",
            "needs ranks on one node, as NCCL cannot go on without a rank"
        );
        [("masked", watch.masked, DType::Int32), ("waited", watch.waited, DType::Int64)]
            .into_iter()
            .filter_map(|(name, view, dtype)| Some((name, view?, dtype)))
            .map(|(name, view, dtype)| {
                work.check(name, view)?.of_type(&[dtype])?.of_shape(&["ranks"], &[self.ranks()])
            })
            .collect()
    }
}

/// No two `outputs` may overlap, nor any of them an input.
pub(super) fn check_apart(outputs: &[Checked<'_>], inputs: &[Checked<'_>]) -> Result<()> {
    outputs.iter().enumerate().try_for_each(|(index, output)| {
        output.writable()?.apart_from(outputs[..index].iter().chain(inputs).copied()).map(drop)
    })
}
