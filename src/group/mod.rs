//! Ranks that work together: how they meet, agree, share memory and learn of failures.

mod agreement;
mod forming;
#[cfg(feature = "cli")]
pub(crate) mod launcher;
mod memory;
mod mesh;
mod peer_access;
mod rail;
#[cfg(test)]
mod several_gpus;
mod signal_pad;
mod status;
#[cfg(test)]
mod tests;
pub(crate) mod topology;
mod watchdog;

use std::{
    fmt,
    ops::Range,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use self::{
    memory::Registry,
    mesh::Mesh,
    rail::Rail,
    status::{FAILURE, INTERRUPTED, Status},
};
pub(crate) use self::{
    memory::{Located, Region},
    rail::Lease,
    topology::Topology,
    watchdog::WATCHDOG_LAG,
};
use crate::{
    Device, Result,
    device::{RawView, sharing::Link},
    error::require,
    interrupt,
};

/// How long a rank waits for the others.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    call: Duration,
    set_up: Duration,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { call: Duration::from_secs(30), set_up: Duration::from_secs(600) }
    }
}

impl Deadlines {
    /// For each wait of a kernel: from a millisecond to a day, and 30 s by default.
    #[must_use]
    pub fn call(self, call: Duration) -> Self {
        Self { call, ..self }
    }

    /// For each wait of the host, during which others may be compiling: 600 s by default.
    #[must_use]
    pub fn set_up(self, set_up: Duration) -> Self {
        Self { set_up, ..self }
    }

    fn validate(self) -> Result<()> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
        [self.call, self.set_up].into_iter().try_for_each(|deadline| {
            require!(
                allowed.contains(&deadline),
                "deadline",
                "must be from a millisecond to a day, not {deadline:?}"
            );
            Ok(())
        })
    }
}

/// One rank's part in a group of 1 to 256, with up to 16 on each node. Ranks may share a GPU.
///
/// Whatever is made from a group, all its ranks make together and in the same order.
#[derive(Clone)]
pub struct Group(Arc<Member>);

struct Member {
    device: Device,
    rank: usize,
    topology: Topology,
    /// By rank.
    links: Vec<Link>,
    deadlines: Deadlines,
    /// To the ranks of this node.
    mesh: Mutex<Mesh>,
    /// To the other nodes, if there are any.
    rail: Option<Rail>,
    status: Arc<Status>,
    regions: Mutex<Registry>,
    signal_pad: OnceLock<Arc<Region>>,
    /// Whether an op has asked that new symmetric tensors have multicast addresses.
    binds_tensors: AtomicBool,
}

impl Group {
    /// This rank's number, from zero.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.links.len()
    }

    /// The number of nodes. Each has the same number of consecutive ranks.
    pub fn nodes(&self) -> usize {
        self.0.topology.nodes
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Gives the error that made a kernel give up, if one has. It does not wait for the device, so
    /// call it after waiting for results and before trusting them. Every op starts with it.
    pub fn check(&self) -> Result<()> {
        let rail = self.0.rail.as_ref();
        match self.0.status.failure(self.node_peers().start, rail.and_then(Rail::lost)) {
            Some(failure) => Err(failure),
            None => rail.map_or(Ok(()), Rail::check),
        }
    }

    pub(crate) fn topology(&self) -> Topology {
        self.0.topology
    }

    /// The ranks of this node.
    pub(crate) fn node_peers(&self) -> Range<usize> {
        self.0.topology.node_peers(self.rank())
    }

    /// This rank's number among them, by which symmetric memory knows it.
    pub(crate) fn local_rank(&self) -> usize {
        self.rank() - self.node_peers().start
    }

    /// For a new op, if there are other nodes.
    pub(crate) fn lease_rail(&self) -> Result<Option<Lease>> {
        self.0.rail.as_ref().map(Rail::lease).transpose()
    }

    /// Passes on the result of a call. One that was cut short leaves this rank out of step for good.
    pub(crate) fn unless_interrupted<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() && interrupt::is_pending() {
            let rank = self.local_rank() as u8;
            self.0.status.set(FAILURE, u32::from_le_bytes([rank, rank, INTERRUPTED, 0]).into());
        }
        result
    }

    /// Only for a failed trial, whose op then resets its signals on every rank.
    pub(crate) fn forget_failure(&self) {
        self.0.status.set(FAILURE, 0);
    }

    /// The failure, and the word after it.
    pub(crate) fn status_view(&self) -> RawView {
        RawView { span: 16, ..self.0.status.view(FAILURE) }
    }

    pub(crate) fn deadline(&self) -> Duration {
        self.0.deadlines.call
    }

    /// The most ranks that any one GPU has.
    pub(crate) fn sharers(&self) -> usize {
        let gpus = || self.0.links.iter().filter_map(|link| link.gpu.as_ref());
        gpus().map(|gpu| gpus().filter(|other| *other == gpu).count()).max().unwrap_or(1)
    }

    /// The multiprocessors that each rank can count on.
    pub(crate) fn sms(&self) -> usize {
        (self.device().facts().sms / self.sharers()).max(1)
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.0.links[0].page_bytes
    }

    pub(crate) fn has_multicast(&self) -> bool {
        let suits = self.size() > 1 && self.nodes() == 1 && self.sharers() == 1;
        suits && self.0.links.iter().all(|it| it.has_multicast)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {} on {})", self.rank(), self.size(), self.device())
    }
}
