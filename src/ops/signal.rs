//! The host's side of signal.cuh: what every kernel of several ranks is told first.

use std::time::Duration;

use crate::{
    Group, Target,
    device::{Argument, RawSymmetric, RawView},
};

/// The start of an op's scratch, which the signals take.
pub(super) const SIGNAL_BYTES: usize = 20 << 10;
/// Makes flags that are as far as can be from the first epochs.
pub(super) const UNFLAGGED: u8 = 0x80;
const MAX_BLOCKS: usize = 128;
pub(super) const MAX_THREADS: usize = 1024;

/// A rank's place in an op. All but `rank` and the addresses are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    pub rank: usize,
    pub ranks: usize,
    pub target: Target,
    pub sms: usize,
    pub shares_gpu: bool,
    pub deadline: Duration,
    pub status: RawView,
    pub scratch: RawSymmetric,
    /// After the signals: 64-bit words whose upper halves are epochs.
    pub flagged_bytes: usize,
}

impl Seat {
    pub fn new(
        group: &Group,
        sms: Option<usize>,
        scratch: RawSymmetric,
        flagged_bytes: usize,
    ) -> Self {
        Self {
            rank: group.rank(),
            ranks: group.size(),
            target: group.device().target(),
            sms: group.sms().min(sms.unwrap_or(usize::MAX)),
            shares_gpu: group.sharers() > 1,
            deadline: group.deadline(),
            status: group.status_view(),
            scratch,
            flagged_bytes,
        }
    }

    /// The blocks that are sure to run at once, as those of a waiting kernel must.
    pub fn resident_blocks(&self, threads: usize) -> usize {
        (self.sms * (MAX_THREADS / threads).min(2)).min(MAX_BLOCKS)
    }

    /// The kernel fails the group unless all ranks give the same `terms`.
    pub fn arguments(&self, terms: impl IntoIterator<Item = u64>) -> Vec<Argument> {
        let mix = |hash: u64, term: u64| {
            (hash ^ term).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
        };
        vec![
            Argument::Symmetric(self.scratch),
            Argument::View(self.status),
            self.rank.into(),
            Argument::Int32(terms.into_iter().fold(1, mix) as i32),
            (self.deadline.as_millis() as usize).into(),
            self.shares_gpu.into(),
            (self.flagged_bytes / 8).into(),
        ]
    }
}
