//! What the ranks settle when they make their collectives.

use std::path::PathBuf;

use super::{
    Accumulation, Algorithm,
    algorithm::SUMMED_TYPES,
    plan::MIN_SCRATCH_BYTES,
    table::{Entry, Hardware, Table},
    tuned::{self, ALL_GATHER, ALL_REDUCE},
};
use crate::{
    DType, Group, Result,
    error::{one_of, require},
};

/// The settings of [`Collectives`](super::Collectives). They must be the same on every rank.
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) dtypes: Vec<DType>,
    pub(super) accumulation: Accumulation,
    scratch_bytes: usize,
    table: Option<PathBuf>,
    pub(super) algorithm: Option<Algorithm>,
    pub(super) sms: Option<usize>,
    pub(super) has_norm: bool,
    tries_multicast: bool,
}

/// What follows from the options for one group.
pub(super) struct Settled {
    pub scratch_bytes: usize,
    pub reductions: Vec<Entry>,
    pub gathers: Vec<Entry>,
    /// For the scratch, and for symmetric tensors.
    pub wants_multicast: bool,
    pub wants_multicast_tensors: bool,
}

impl Options {
    /// For sums of `dtypes`, each of which takes four kernels. All-gather takes any type.
    pub fn new(dtypes: &[DType]) -> Self {
        Self {
            dtypes: dtypes.into(),
            accumulation: Accumulation::default(),
            scratch_bytes: 128 << 20,
            table: None,
            algorithm: None,
            sms: None,
            has_norm: false,
            tries_multicast: false,
        }
    }

    /// fp32 by default.
    #[must_use]
    pub fn accumulation(self, accumulation: Accumulation) -> Self {
        Self { accumulation, ..self }
    }

    /// The most device memory to take on each rank: 128 MiB by default. Messages may be larger.
    #[must_use]
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// A tuning table in MSCCL++'s format, such as `warpsmith bench collective` writes.
    #[must_use]
    pub fn table(self, path: impl Into<PathBuf>) -> Self {
        Self { table: Some(path.into()), ..self }
    }

    /// One algorithm for every all-reduce, whatever its size. The ranks must be on one node.
    #[must_use]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// The most multiprocessors to use. Ranks that share a GPU never take more than their share.
    #[must_use]
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// Also offers [`all_reduce_norm`](super::Collectives::all_reduce_norm), which takes two more
    /// kernels for each 16-bit type. The ranks must be on one node.
    #[must_use]
    pub fn with_norm(self) -> Self {
        Self { has_norm: true, ..self }
    }

    /// Offers NVLS where the machine has it, though nothing names it.
    pub(crate) fn trying_multicast(self) -> Self {
        Self { tries_multicast: true, ..self }
    }

    pub(super) fn settle(&self, group: &Group) -> Result<Settled> {
        for &dtype in &self.dtypes {
            let allowed = one_of(SUMMED_TYPES);
            require!(SUMMED_TYPES.contains(&dtype), "dtypes", "must be {allowed}, not {dtype}");
            if let Some(algorithm) = self.algorithm {
                require!(
                    algorithm.can_sum(dtype, self.accumulation),
                    "algorithm",
                    "{algorithm} cannot sum {dtype} in {}",
                    self.accumulation.of(dtype)
                );
            }
        }
        let nodes = group.nodes();
        require!(
            nodes == 1 || self.algorithm.is_none(),
            "algorithm",
            "is for ranks on one node, and these are on {nodes}"
        );
        require!(
            nodes == 1 || !self.has_norm,
            "norm",
            "is for ranks on one node, and these are on {nodes}"
        );
        let forced = self.algorithm.filter(|it| it.needs_multicast());
        if let Some(algorithm) = forced.filter(|_| !group.has_multicast()) {
            return Err(tuned::lacks_multicast(algorithm));
        }
        require!(self.sms != Some(0), "sms", "must be at least 1");
        let (page, given) = (group.page_bytes(), self.scratch_bytes);
        let least = MIN_SCRATCH_BYTES.next_multiple_of(page);
        require!(
            (least..=1 << 34).contains(&given),
            "scratch_bytes",
            "must be from {least} to 2^34 on this device, not {given}"
        );

        let table = self.table.as_deref().map(Table::open).transpose()?;
        // Its entries name the algorithms of one node.
        let table = table.filter(|_| nodes == 1).unwrap_or_default();
        let hardware = Hardware::new(&group.device().facts().name, group.size());
        let [reductions, gathers] =
            [ALL_REDUCE, ALL_GATHER].map(|name| table.entries(&hardware, name).to_vec());
        if let Some(path) = &self.table
            && reductions.is_empty()
            && gathers.is_empty()
            && group.rank() == 0
        {
            let sku = hardware.sku.unwrap_or_default();
            let place = if nodes == 1 { String::new() } else { format!(" on {nodes} nodes") };
            let (path, ranks) = (path.display(), group.size());
            tracing::warn!("{path} has no entries for {ranks} ranks of {sku}{place}");
        }
        let named = reductions.iter().filter_map(|it| it.algorithm.parse().ok()).chain(forced);
        let named: Vec<Algorithm> = named.collect();
        let wants = |is_named: bool| (self.tries_multicast || is_named) && group.has_multicast();
        Ok(Settled {
            scratch_bytes: given / page * page,
            reductions,
            gathers,
            wants_multicast: wants(named.iter().any(|it| it.needs_multicast())),
            wants_multicast_tensors: wants(named.contains(&Algorithm::NvlsZeroCopy)),
        })
    }

    /// What must be the same on every rank.
    pub(super) fn terms(&self, settled: &Settled) -> [(&'static str, String); 7] {
        let dtypes = SUMMED_TYPES.iter().filter(|it| self.dtypes.contains(it));
        let choices = |entries: &[Entry]| -> Vec<Entry> {
            entries.iter().map(|it| Entry { microseconds: None, ..it.clone() }).collect()
        };
        let tuning = format!("{:?}", [&settled.reductions, &settled.gathers].map(|it| choices(it)));
        [
            ("dtypes", format!("[{}]", dtypes.map(|it| it.name()).collect::<Vec<_>>().join(", "))),
            ("accumulation", format!("{:?}", self.accumulation).to_lowercase()),
            ("scratch_bytes", settled.scratch_bytes.to_string()),
            ("algorithm", self.algorithm.map_or("any", Algorithm::name).into()),
            ("sms", self.sms.map_or("all".into(), |sms| sms.to_string())),
            ("norm", self.has_norm.to_string()),
            ("tuning", format!("{:.12}", blake3::hash(tuning.as_bytes()).to_hex())),
        ]
    }
}
