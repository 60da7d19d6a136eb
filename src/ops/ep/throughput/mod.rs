//! The high-throughput exchange, for prefill: each token goes once to each rank that has one of its
//! experts, and that rank sends one row back.
//!
//! [`Exchange::lay_out`] tells every rank how many rows it will get. A [`Dispatch`] then brings them,
//! and a [`Combine`] adds up the results. One layout serves any number of both. Rows pass through a
//! small staging area in rounds, so its memory does not depend on the tokens.

mod combine;
mod dispatch;
mod layout;
mod plan;

use std::{fmt, sync::Arc};

use self::plan::Planner;
pub(crate) use self::plan::variants;
pub use self::{combine::Combine, dispatch::Dispatch, layout::Handle};
use crate::{
    DType, Group, Result, Stream, TensorView,
    error::require,
    group::Region,
    ops::{
        Work,
        all_to_all::NodeTransport,
        rules::{HALVES, check_experts},
        signal::RankContext,
    },
};

/// The settings of an [`Exchange`]. They must be the same on every rank.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    experts: usize,
    dtype: DType,
    sms: Option<usize>,
    scratch_bytes: usize,
}

impl Options {
    /// For the `experts` of all ranks, whose results are bf16.
    pub fn new(experts: usize) -> Self {
        Self { experts, dtype: DType::Bf16, sms: None, scratch_bytes: 128 << 20 }
    }

    /// fp16 results in place of bf16.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The most multiprocessors to use. Ranks that share a GPU never take more than their share.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The most device memory to take on each rank: 128 MiB by default. One node needs at most 16.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// Checks them, and gives the bytes to take.
    fn settle(&self, group: &Group) -> Result<usize> {
        let (Self { experts, dtype, scratch_bytes, .. }, ranks) = (*self, group.size());
        check_experts("experts", experts)?;
        require!(
            experts.is_multiple_of(ranks),
            "experts",
            "must divide among {ranks} ranks, not be {experts}"
        );
        require!(HALVES.contains(&dtype), "dtype", "must be bf16 or fp16, not {dtype}");
        require!(self.sms != Some(0), "sms", "must be at least 1");
        let (page, topology) = (group.page_bytes(), group.topology());
        let least = Planner::least_bytes(topology).next_multiple_of(page);
        require!(
            (least..=1 << 32).contains(&scratch_bytes),
            "scratch_bytes",
            "must be from {least} to 2^32 here, not {scratch_bytes}"
        );
        Ok(Planner::useful_bytes(topology, scratch_bytes) / page * page)
    }
}

/// One rank's staging area and kernels, which serve any hidden size and top-k.
///
/// All ranks make the same calls in the same order, though each with its own number of tokens,
/// which may be zero. One rank's calls must not overlap on the device.
pub struct Exchange {
    group: Group,
    scratch: Arc<Region>,
    planner: Planner,
}

impl Exchange {
    /// Loads the kernels, so that no rank compiles while another waits. If the options differ or
    /// one rank fails, all get an error. It uses `stream` and waits for it.
    pub fn new(group: &Group, stream: &Stream, options: &Options) -> Result<Self> {
        let (step, topology) = ("making a high-throughput exchange", group.topology());
        let bytes = group.check().and(group.check_stream(stream)).and(options.settle(group));
        let bytes = group.together(step, bytes)?;
        let terms = [
            ("experts", options.experts.to_string()),
            ("dtype", options.dtype.to_string()),
            ("sms", options.sms.map_or("all".into(), |sms| sms.to_string())),
            ("scratch_bytes", bytes.to_string()),
        ];
        group.agree(step, &terms)?;
        let (device, variants) = (group.device(), variants(topology, options.dtype));
        let loaded = device.kernels().get(device.backend(), variants.iter());
        group.together("loading kernels", loaded)?;

        let scratch = group.allocate(stream, bytes, true, false)?;
        let context = RankContext::new(group, options.sms, scratch.raw, 0);
        let transport = Planner::boxes(topology, scratch.raw)
            .map(|(memory, room)| NodeTransport::new(group, context, memory, room));
        let planner = Planner {
            context,
            topology,
            local_experts: options.experts / group.size(),
            dtype: options.dtype,
            is_confined: options.sms.is_some(),
            transport: transport.transpose()?,
        };
        Ok(Self { group: group.clone(), scratch, planner })
    }

    /// The device memory that this rank's exchange holds.
    pub fn bytes(&self) -> usize {
        self.scratch.raw.span as usize
    }

    /// The length of the table that [`lay_out`](Self::lay_out) writes.
    pub fn table_len(&self) -> usize {
        self.planner.table_len()
    }

    /// Counts what each rank will get of `ids`: int32, int64 or uint32 `[tokens, top_k]`, where an
    /// id that names no expert, such as -1, is an unused slot.
    ///
    /// `places` is int32 `[tokens, 3 × top_k]`, and its values are not for reading. `table` is int32
    /// [`[table_len]`](Self::table_len). With `R` ranks and `L` experts on each, it starts with:
    ///
    /// | index | value |
    /// |---|---|
    /// | 1 | the most tokens of any rank |
    /// | `R` from 2 on | where each sender's rows end, if each token has one |
    /// | the next `L` | the slots that name each of this rank's experts |
    /// | the next `L` | where each expert's rows end, if each slot has one |
    ///
    /// In the last form each expert's rows start at a multiple of `alignment`.
    pub fn lay_out<'a>(
        &self,
        stream: &Stream,
        ids: impl Into<TensorView<'a>>,
        alignment: usize,
        places: impl Into<TensorView<'a>>,
        table: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        let (ids, written) = (ids.into(), [places.into(), table.into()]);
        self.run(stream, |work| self.planner.lay_out(work, ids, alignment, written))
    }

    /// Puts a dispatch on `stream`.
    pub fn dispatch(&self, stream: &Stream, dispatch: &Dispatch<'_>) -> Result<()> {
        self.run(stream, |work| dispatch.plan(work, &self.planner))
    }

    /// Puts a combine on `stream`.
    pub fn combine(&self, stream: &Stream, combine: &Combine<'_>) -> Result<()> {
        self.run(stream, |work| combine.plan(work, &self.planner))
    }

    fn run(&self, stream: &Stream, plan: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
        self.group.check()?;
        self.group.check_stream(stream)?;
        self.group.unless_interrupted(Work::run_once(stream, plan))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "throughput::Exchange({:?})", self.group)
    }
}
