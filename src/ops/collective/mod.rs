//! All-reduce, all-gather, reduce-scatter and a barrier over a [`Group`].
//!
//! ```no_run
//! use warpsmith::{DType, Group, Stream, collective::{Collectives, Options}};
//!
//! fn on_each_rank(group: &Group) -> warpsmith::Result<()> {
//!     let stream = Stream::new(group.device())?;
//!     let collectives = Collectives::new(group, &stream, &Options::new(&[DType::Bf16]))?;
//!     let x = group.zeros(&stream, DType::Bf16, &[16, 7168])?;
//!     collectives.all_reduce(&stream, &x, &x)?;
//!     stream.synchronize()?;
//!     group.check()
//! }
//! ```

pub(crate) mod algorithm;
mod listing;
mod nodes;
mod norm;
mod options;
pub(crate) mod plan;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod trial;
pub(crate) mod tuned;

use std::{fmt, sync::Arc};

pub(crate) use self::listing::{norm_variants, variants};
pub use self::{
    algorithm::{Accumulation, Algorithm},
    norm::RmsNorm,
    options::Options,
};
use self::{
    plan::{Buffer, Choice, Geometry, Planner},
    tuned::BySize,
};
use super::{
    Work,
    all_to_all::NodeTransport,
    signal::{RankContext, SIGNAL_BYTES, UNFLAGGED, digest},
};
use crate::{
    DType, Group, Operand, Result, Stream, TensorView,
    error::{one_of, require},
    group::Region,
};

/// The calls that can have no elements.
enum Empty {
    AllReduce,
    AllGather,
    ReduceScatter,
}

/// One rank's collectives, with their kernels and scratch.
///
/// All ranks make the same calls in the same order, and one rank's calls must not overlap on the
/// device: for two streams at once, make two of these. Tensors are contiguous, of any shape and
/// alignment. Those of [`Group::zeros`] are faster when large, and must then be the same part of
/// the same tensor on every rank. Every rank gets the same bits.
pub struct Collectives {
    group: Group,
    scratch: Arc<Region>,
    planner: Planner,
    /// If there are several nodes, it plans every call.
    across: Option<nodes::Planner>,
    dtypes: Vec<DType>,
    has_norm: bool,
    has_multicast: bool,
    forced: Option<Algorithm>,
    reductions: BySize<Choice>,
    gathers: BySize<Geometry>,
}

impl Collectives {
    /// Loads every kernel, so that no rank compiles while another waits. If the options differ or
    /// one rank fails, all get an error. It uses `stream` and waits for it.
    pub fn new(group: &Group, stream: &Stream, options: &Options) -> Result<Self> {
        let step = "making collectives";
        let settled = group.check().and(group.check_stream(stream)).and(options.settle(group));
        let settled = group.together(step, settled)?;
        group.agree(step, &options.terms(&settled))?;
        let Options { dtypes, accumulation, .. } = options;
        let topology = group.topology();
        let mut variants = variants(topology, dtypes, *accumulation, settled.wants_multicast);
        if options.has_norm {
            variants.extend(norm_variants(group.size(), dtypes, *accumulation));
        }
        let device = group.device();
        group
            .together("loading kernels", device.kernels().get(device.backend(), variants.iter()))?;

        let scratch =
            group.allocate(stream, settled.scratch_bytes, true, settled.wants_multicast)?;
        let packet_bytes =
            if topology.is_one_node() { Planner::packet_bytes(settled.scratch_bytes) } else { 0 };
        let context = RankContext::new(group, options.sms, scratch.raw, packet_bytes);
        let planner = Planner { context, accumulation: *accumulation };
        let across = (!topology.is_one_node()).then(|| {
            let (memory, room) = nodes::Planner::boxes(topology, scratch.raw);
            NodeTransport::new(group, context, memory, room)
                .map(|transport| nodes::Planner { within: planner, transport })
        });
        let mut this = Self {
            across: across.transpose()?,
            group: group.clone(),
            planner,
            dtypes: dtypes.clone(),
            has_norm: options.has_norm,
            has_multicast: scratch.raw.everywhere != 0,
            scratch,
            forced: options.algorithm,
            reductions: tuned::reductions(&planner, &[], false),
            gathers: tuned::gathers(&planner, &settled.gathers),
        };
        this.reset(stream)?;
        if settled.wants_multicast && !(this.has_multicast && trial::passes(&this, stream)?) {
            if group.rank() == 0 {
                tracing::warn!("NVLS does not work on {device}, so other algorithms are used");
            }
            this.has_multicast = false;
            group.forget_failure();
            this.reset(stream)?;
        }
        if settled.wants_multicast_tensors && this.has_multicast {
            group.bind_later_tensors();
        }
        this.reductions = tuned::reductions(&planner, &settled.reductions, this.has_multicast);
        Ok(this)
    }

    fn reset(&self, stream: &Stream) -> Result<()> {
        let packets = SIGNAL_BYTES..SIGNAL_BYTES + self.planner.context.flagged_bytes;
        let cleared = self.scratch.fill(stream, 0..SIGNAL_BYTES, 0);
        let step = "clearing the scratch";
        self.group.together(step, cleared.and(self.scratch.fill(stream, packets, UNFLAGGED)))
    }

    /// The device memory that this rank's collectives hold.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.raw.span as usize
    }

    /// Writes the sum of all ranks' `input` to `out`, which may be the same tensor.
    pub fn all_reduce<'a>(
        &self,
        stream: &Stream,
        input: impl Into<TensorView<'a>>,
        out: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        self.all_reduce_by(stream, None, input.into(), out.into())
    }

    /// Adds the sum of all ranks' `input`, `[tokens, hidden]` in 16 bits, to the residual, and
    /// writes that one's norm to `out`. It needs [`Options::with_norm`].
    ///
    /// `out` may be `input`. Or it is FP8, with one fp32 scale that is given, or with scales to
    /// write: `[tokens, 1]`, or one for each 1x128 block.
    pub fn all_reduce_norm<'a>(
        &self,
        stream: &Stream,
        input: impl Into<TensorView<'a>>,
        norm: &RmsNorm<'_>,
        out: impl Into<Operand<'a>>,
    ) -> Result<()> {
        require!(self.has_norm, "collectives", "were made without the norm");
        let (input, out) = (input.into(), out.into());
        self.run(stream, |work| {
            self.summed(input.dtype())?;
            self.planner.all_reduce_norm(work, work.check("input", input)?, norm, out)
        })
    }

    /// Writes all ranks' `input` to `out`, one after another. `input` may be its own part of `out`.
    pub fn all_gather<'a>(
        &self,
        stream: &Stream,
        input: impl Into<TensorView<'a>>,
        out: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        self.all_gather_by(stream, None, input.into(), out.into())
    }

    /// Cuts `input` into a part for each rank, and writes the sum of this rank's to `out`, which
    /// may be that part.
    pub fn reduce_scatter<'a>(
        &self,
        stream: &Stream,
        input: impl Into<TensorView<'a>>,
        out: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        let (input, out) = (input.into(), out.into());
        self.run(stream, |work| {
            let [out_part, whole] = self.buffers(work, ("out", out), ("input", input), true)?;
            let dtype = self.summed(input.dtype())?;
            if input.is_empty() {
                self.meet(work, &[Empty::ReduceScatter as u64, dtype as u64]);
                return Ok(());
            }
            match &self.across {
                Some(across) => across.reduce_scatter(work, dtype, [whole, out_part]),
                None => self.planner.reduce_scatter(work, dtype, [whole, out_part]),
            }
        })
    }

    /// Later work on the stream waits until every rank's stream has come here, and sees what they
    /// wrote before. The host does not wait.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.run(stream, |work| {
            self.meet(work, &[]);
            Ok(())
        })
    }

    /// A barrier that fails the group unless all ranks give the same `terms`. An empty call is one:
    /// if it did nothing, this rank's next call would be paired with the others' present one.
    fn meet(&self, work: &mut Work, terms: &[u64]) {
        match &self.across {
            Some(across) => across.barrier(work, terms),
            None => self.planner.barrier(work, terms),
        }
    }

    pub(crate) fn all_reduce_by(
        &self,
        stream: &Stream,
        choice: Option<Choice>,
        input: TensorView<'_>,
        out: TensorView<'_>,
    ) -> Result<()> {
        self.run(stream, |work| {
            let buffers = self.buffers(work, ("input", input), ("out", out), false)?;
            let dtype = self.summed(input.dtype())?;
            if input.is_empty() {
                self.meet(work, &[Empty::AllReduce as u64, dtype as u64]);
                return Ok(());
            }
            if let Some(across) = &self.across {
                return across.all_reduce(work, dtype, buffers);
            }
            let is_symmetric = buffers.iter().all(|it| it.symmetric.is_some());
            let choice = choice.unwrap_or_else(|| self.choice(dtype, input.span(), is_symmetric));
            let Choice { algorithm, .. } = choice;
            require!(self.offers(algorithm, dtype), "algorithm", "{algorithm} is not on offer");
            self.planner.all_reduce(work, choice, dtype, buffers)
        })
    }

    pub(crate) fn all_gather_by(
        &self,
        stream: &Stream,
        geometry: Option<Geometry>,
        input: TensorView<'_>,
        out: TensorView<'_>,
    ) -> Result<()> {
        self.gather(stream, geometry, input.dtype() as u64, input, out)
    }

    /// For the Python package, which gathers the bytes of any type, and says which by its `name`.
    #[doc(hidden)]
    pub fn all_gather_as(
        &self,
        stream: &Stream,
        name: &str,
        input: TensorView<'_>,
        out: TensorView<'_>,
    ) -> Result<()> {
        self.gather(stream, None, digest(name.bytes().map(u64::from)), input, out)
    }

    /// `element` stands for the type, on which the ranks must agree.
    fn gather(
        &self,
        stream: &Stream,
        geometry: Option<Geometry>,
        element: u64,
        input: TensorView<'_>,
        out: TensorView<'_>,
    ) -> Result<()> {
        self.run(stream, |work| {
            let buffers = self.buffers(work, ("input", input), ("out", out), true)?;
            if input.is_empty() {
                self.meet(work, &[Empty::AllGather as u64, element]);
                return Ok(());
            }
            if let Some(across) = &self.across {
                return across.all_gather(work, element, buffers);
            }
            let tuned = || self.gather_geometry(input.span(), buffers[1].symmetric.is_some());
            self.planner.all_gather(work, geometry.unwrap_or_else(tuned), element, buffers)
        })
    }

    pub(crate) fn offers(&self, algorithm: Algorithm, dtype: DType) -> bool {
        (self.has_multicast || !algorithm.needs_multicast())
            && algorithm.can_sum(dtype, self.planner.accumulation)
    }

    /// Whether such a grid can wait all at once.
    pub(crate) fn admits(&self, geometry: Geometry) -> bool {
        self.planner.grid(geometry, 1 << 30).is_ok()
    }

    pub(crate) fn choice(&self, dtype: DType, bytes: usize, is_symmetric: bool) -> Choice {
        let named =
            self.forced.map(Choice::from).or_else(|| self.reductions.get(bytes, is_symmetric));
        named
            .filter(|choice| self.offers(choice.algorithm, dtype))
            .unwrap_or_else(|| self.planner.usual(bytes, is_symmetric).into())
    }

    pub(crate) fn gather_geometry(&self, bytes: usize, is_symmetric: bool) -> Geometry {
        self.gathers.get(bytes, is_symmetric).unwrap_or_default()
    }

    fn run(&self, stream: &Stream, plan: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
        self.group.check()?;
        self.group.check_stream(stream)?;
        self.group.unless_interrupted(Work::run_once(stream, plan))
    }

    fn summed(&self, dtype: DType) -> Result<DType> {
        require!(
            self.dtypes.contains(&dtype),
            "input",
            "is {dtype}, but the collectives were made to sum {}",
            if self.dtypes.is_empty() { "nothing".into() } else { one_of(&self.dtypes) }
        );
        Ok(dtype)
    }

    /// Checks two tensors of which `whole` has a part for each rank, if it `is_shared_out`, and
    /// else the size of `part`. They may overlap only with `part` in its own place.
    fn buffers(
        &self,
        work: &Work,
        (part_name, part): (&'static str, TensorView<'_>),
        (whole_name, whole): (&'static str, TensorView<'_>),
        is_shared_out: bool,
    ) -> Result<[Buffer; 2]> {
        let (rank, ranks) =
            if is_shared_out { (self.group.rank(), self.group.size()) } else { (0, 1) };
        let part = work.check_flat(part_name, part)?;
        let whole = work.check_flat(whole_name, whole)?.of_type(&[part.dtype()])?;
        let [few, many] = [part, whole].map(|it| it.span() / it.dtype().size());
        require!(
            many == few * ranks,
            whole_name,
            "must have {} elements, as {part_name} has {few}, not {many}",
            few * ranks
        );
        if part.address != whole.address + (rank * part.span()) as u64 {
            whole.apart_from([part])?;
        }
        Ok([part, whole].map(|view| Buffer {
            address: view.address,
            bytes: view.span(),
            symmetric: self.group.locate(&view).filter(|_| view.address.is_multiple_of(16)),
        }))
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collectives({:?})", self.group)
    }
}
