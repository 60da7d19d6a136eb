//! Expert parallelism: [`Dispatch`] brings tokens to the ranks of their experts, and [`Combine`]
//! brings the results back. [`Layer::run_over`](crate::moe::Layer::run_over) does both around a
//! whole layer.
//!
//! With `L` experts on each rank, expert `e` lives on rank `e / L`.

mod combine;
mod dispatch;
mod layout;
mod nodes;
mod options;
pub(crate) mod plan;
#[cfg(test)]
mod tests;
pub mod throughput;

use std::{
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub(crate) use self::dispatch::plan_refusal;
pub use self::{combine::Combine, dispatch::Dispatch, options::Options, plan::Handle};
use self::{
    layout::NodeLayout,
    nodes::SENDING_STEPS,
    plan::{Across, Planner, RECEIVE, SEND},
};
use super::{Work, all_to_all::NodeTransport, signal::RankContext};
use crate::{
    Error, Group, Result, Stream, TensorView,
    device::Argument,
    error::require,
    group::Region,
    runtime::{Launch, Step},
};

/// One rank's buffers and kernels for dispatch and combine. Clones share them.
///
/// All ranks make the same calls in the same order, though each with its own number of tokens,
/// which may be zero. One rank's calls must not overlap on the device.
#[derive(Clone)]
pub struct Exchange(Arc<Parts>);

struct Parts {
    group: Group,
    planner: Planner,
    regions: Vec<Arc<Region>>,
    /// Where NCCL works between the halves of a call.
    side: Option<Stream>,
    /// A call has been sent and not yet received.
    is_pending: AtomicBool,
}

impl Exchange {
    /// Loads the kernels, so that no rank compiles while another waits. If the options differ or
    /// one rank fails, all get an error. It uses `stream` and waits for it.
    pub fn new(group: &Group, stream: &Stream, options: &Options) -> Result<Self> {
        let (step, topology, device) = ("making an exchange", group.topology(), group.device());
        let settled = group.check().and(group.check_stream(stream)).and(options.settle(topology));
        let settled = group.together(step, settled)?;
        let given = |number: Option<usize>| number.map_or("none".into(), |it| it.to_string());
        let terms = [
            ("experts", options.experts.to_string()),
            ("top_k", options.top_k.to_string()),
            ("hidden", options.hidden.to_string()),
            ("max_tokens", options.max_tokens.to_string()),
            ("dtype", options.dtype.to_string()),
            ("tp", options.tp.to_string()),
            ("capacity", given(options.capacity)),
            ("node_capacity", given(options.node_capacity)),
            ("sms", given(options.sms)),
            ("fused", options.fused.map_or("none".into(), |it| it.to_string())),
        ];
        group.agree(step, &terms)?;
        let (options, layout) = (settled, NodeLayout { options: settled, topology });
        let loaded =
            device.kernels().get(device.backend(), Planner::variants(options, topology).iter());
        let side = if topology.is_one_node() { Ok(None) } else { Stream::beside_others(device) };
        let side = group.together("loading kernels", loaded.and(side))?;

        let allocate = |bytes| group.allocate(stream, bytes, true, false);
        let regions = options.region_bytes(topology).into_iter().map(allocate);
        let regions = regions.collect::<Result<Vec<_>>>()?;
        let mut context = RankContext::new(group, options.sms, regions[0].raw, 0);
        context.sms = options.claimed_sms.unwrap_or(context.sms);
        let across = regions.get(2).map(|region| {
            let (memory, [.., boxes, _]) = (region.raw, layout.starts());
            NodeTransport::new(group, context, memory.after(boxes), layout.room())
                .map(|transport| Across { transport, memory })
        });
        let (area, device) = (regions[1].raw, device.facts().id);
        let (across, bound) = (across.transpose()?, Arc::new(options.max_tokens.into()));
        let planner = Planner { context, options, area, device, across, bound };
        let (group, is_pending) = (group.clone(), AtomicBool::new(false));
        Ok(Self(Arc::new(Parts { group, planner, regions, side, is_pending })))
    }

    /// The device memory that this rank's exchange holds.
    pub fn bytes(&self) -> usize {
        self.0.regions.iter().map(|region| region.raw.span as usize).sum()
    }

    /// The rows of the contiguous form: the capacity if one was given, and else enough for any
    /// routing.
    pub fn capacity(&self) -> usize {
        self.0.planner.contiguous_rows()
    }

    /// Where the experts can write their results so that a combine need not copy them:
    /// `[local experts, ranks × max_tokens, hidden]`, or if `is_contiguous` `[capacity, hidden]`.
    /// Both are the same memory, which a combine of any other tensor overwrites.
    pub fn area(&self, is_contiguous: bool) -> Result<TensorView<'_>> {
        let has_room = is_contiguous || self.0.planner.options.capacity.is_none();
        require!(has_room, "area", "is only contiguous, as the exchange has a capacity");
        self.0.planner.area(!is_contiguous)
    }

    /// Promises that no rank brings more than `tokens` to later calls, which then send only that
    /// much between nodes. It starts at `max_tokens`. All ranks must set the same, and a graph keeps
    /// the bound that it was captured with.
    pub fn set_bound(&self, tokens: usize) -> Result<()> {
        let most = self.planner().options.max_tokens;
        require!(tokens <= most, "tokens", "may be at most max_tokens, {most}, not {tokens}");
        self.planner().bound.store(tokens, Ordering::Relaxed);
        Ok(())
    }

    /// Puts a dispatch on `stream`. With too many tokens it fails the group, on all ranks.
    pub fn dispatch(&self, stream: &Stream, dispatch: &Dispatch<'_>) -> Result<()> {
        self.admit_tokens(stream, dispatch.tokens(), dispatch.is_fp8())?;
        self.run(stream, |work| dispatch.plan(work, self.planner()))
    }

    /// Puts a combine on `stream`.
    pub fn combine(&self, stream: &Stream, combine: &Combine<'_>) -> Result<()> {
        self.admit(stream)?;
        self.run(stream, |work| combine.plan(work, self.planner()))
    }

    /// The half of a dispatch that waits for nobody. Other work can run before the receipt is
    /// received, but no other call of this exchange. Between nodes, the transfer runs beside it.
    pub fn send_dispatch<'a>(
        &self,
        stream: &Stream,
        dispatch: &Dispatch<'a>,
    ) -> Result<Receipt<'a>> {
        self.admit_tokens(stream, dispatch.tokens(), dispatch.is_fp8())?;
        self.send(stream, |work| dispatch.plan(work, self.planner()))
    }

    /// The same half of a combine.
    pub fn send_combine<'a>(&self, stream: &Stream, combine: &Combine<'a>) -> Result<Receipt<'a>> {
        self.admit(stream)?;
        self.send(stream, |work| combine.plan(work, self.planner()))
    }

    fn run(&self, stream: &Stream, plan: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
        self.group().unless_interrupted(Work::run_once(stream, plan))
    }

    fn send<'a>(
        &self,
        stream: &Stream,
        plan: impl FnOnce(&mut Work) -> Result<()>,
    ) -> Result<Receipt<'a>> {
        let mut rest = Vec::new();
        self.run(stream, |work| {
            plan(work)?;
            if self.planner().across.is_some() {
                rest = work.steps.split_off(SENDING_STEPS);
            } else if let Some(Step::Launch(launch)) = work.steps.last_mut() {
                launch.set("halves", Argument::Int32(RECEIVE));
                rest.push(Step::Launch(Launch::clone(launch)));
                launch.set("halves", Argument::Int32(SEND));
            }
            Ok(())
        })?;
        if let Some(side) = &self.0.side {
            let transfer = Vec::from_iter(rest.drain(..rest.len() - 1));
            side.follow(stream)?;
            // SAFETY: the steps were checked with the first, and the receipt borrows their tensors.
            unsafe { side.submit(&transfer)? };
        }
        self.0.is_pending.store(true, Ordering::Relaxed);
        Ok(Receipt { exchange: self.clone(), rest, tensors: PhantomData })
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.0.planner
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    /// Whether a call can be made now.
    fn admit(&self, stream: &Stream) -> Result<()> {
        self.group().check()?;
        self.group().check_stream(stream)?;
        let is_free = !self.0.is_pending.load(Ordering::Relaxed);
        require!(is_free, "exchange", "must first receive the call that it has sent");
        Ok(())
    }

    /// The same for one that dispatches so many tokens, which may travel as FP8.
    pub(crate) fn admit_tokens(&self, stream: &Stream, tokens: usize, is_fp8: bool) -> Result<()> {
        let (group, most) = (self.group(), self.planner().bound());
        self.admit(stream)?;
        if tokens <= most {
            return Ok(());
        }
        Work::run_once(stream, |work| plan_refusal(work, self.planner(), is_fp8))?;
        let limit =
            if most < self.planner().options.max_tokens { "the bound" } else { "max_tokens" };
        Err(Error::rank(group.rank(), format!("brought {tokens} tokens, but {limit} is {most}")))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exchange({:?}, {:?})", self.0.group, self.0.planner.options)
    }
}

/// The second half of a call. Until it is received, the call's results are not there.
#[derive(Debug)]
#[must_use = "the exchange takes no other call until this is received"]
pub struct Receipt<'a> {
    exchange: Exchange,
    rest: Vec<Step>,
    tensors: PhantomData<&'a ()>,
}

impl Receipt<'_> {
    /// Puts it on `stream`, which must be the first half's or come after that.
    pub fn receive(self, stream: &Stream) -> Result<()> {
        self.exchange.group().check_stream(stream)?;
        self.exchange.0.is_pending.store(false, Ordering::Relaxed);
        self.exchange.0.side.iter().try_for_each(|side| stream.follow(side))?;
        // SAFETY: the launch was checked with its first half, and its tensors are still borrowed.
        self.exchange.group().unless_interrupted(unsafe { stream.submit(&self.rest) })
    }
}
