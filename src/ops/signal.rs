//! The host's side of signal.cuh: what every kernel of several ranks is told first.

use std::time::Duration;

use crate::{
    Group, Target,
    device::{Argument, RawSymmetric, RawView},
    runtime::{Named, arguments},
};

/// The start of an op's scratch, which the signals of so many blocks take.
pub(super) const fn signal_bytes(max_blocks: usize) -> usize {
    160 * max_blocks
}
pub(super) const SIGNAL_BYTES: usize = signal_bytes(MAX_BLOCKS);
/// Makes flags that are as far as can be from the first epochs.
pub(super) const UNFLAGGED: u8 = 0x80;
pub(super) const MAX_BLOCKS: usize = 128;
pub(super) const MAX_THREADS: usize = 1024;

/// A rank's place in an op, among the ranks of its node. All but `rank` and the addresses are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct RankContext {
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

impl RankContext {
    pub fn new(
        group: &Group,
        sms: Option<usize>,
        scratch: RawSymmetric,
        flagged_bytes: usize,
    ) -> Self {
        Self {
            rank: group.local_rank(),
            ranks: group.topology().node_size,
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
    pub fn arguments(&self, terms: impl IntoIterator<Item = u64>) -> [Named; 6] {
        arguments![
            scratch: self.scratch,
            status: self.status,
            rank: self.rank,
            signature: signature(terms),
            deadline_ms: self.deadline.as_millis() as usize,
            flagged_words: self.flagged_bytes / 8,
        ]
    }
}

/// Stands for all that the ranks must agree on.
pub(super) fn signature(terms: impl IntoIterator<Item = u64>) -> Argument {
    Argument::Int32(digest(terms) as i32)
}

pub(super) fn digest(terms: impl IntoIterator<Item = u64>) -> u64 {
    let mix =
        |hash: u64, term: u64| (hash ^ term).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    // A term that equals the hash so far clears it, so no small number may start it.
    terms.into_iter().fold(0x243f_6a88_85a3_08d3, mix)
}

#[cfg(test)]
pub(super) mod testing {
    use crate::{
        Target,
        compiler::disassemble,
        jit::{Builder, Variant},
        platform::Platform,
        testing::HOPPER,
    };

    /// One GPU cannot show a scope that is too narrow, so the machine code must. `meetings` are the
    /// source's releases, and `packets` the flagged ones that a thread sends or awaits at once.
    #[track_caller]
    pub fn assert_system_scope(variant: &Variant, target: Target, meetings: usize, packets: usize) {
        let built =
            Builder::shared().build(&variant.bind().unwrap(), Platform { target, ..HOPPER });
        let code = disassemble(&built.unwrap().entry.binary, target).unwrap();
        let count = |parts: &[&str]| {
            code.lines().filter(|line| parts.iter().all(|it| line.contains(it))).count()
        };
        // Atomics of 32 bits only count on one GPU.
        let (loads, stores, releases, acquires, narrow);
        if target.is_amd() {
            [loads, stores] = ["_load_", "_store_"].map(|it| count(&[it, "sc0 sc1"]));
            [releases, acquires] = ["buffer_wbl2", "buffer_inv"].map(|it| count(&[it, "sc0 sc1"]));
            // On an atomic, sc1 alone is system scope.
            let scoped = |line: &&str| !line.contains("_atomic_") && line.contains(" sc");
            narrow = code.lines().filter(scoped).filter(|line| !line.contains("sc0 sc1")).count()
                + count(&["_atomic_", "_x2"])
                - count(&["_atomic_", "_x2", " sc1"]);
        } else {
            [loads, stores] = [" LD", " ST"].map(|it| count(&[it, ".STRONG.SYS"]));
            [releases, acquires] = ["MEMBAR.ALL.SYS", "CCTL.IVALL"].map(|it| count(&[it]));
            let strong = count(&[".STRONG"]) - count(&[".ADD", ".STRONG"]);
            // Each block of a meeting is counted after a fence for its own GPU.
            let counted = count(&["MEMBAR.ALL.GPU"]).min(count(&["ATOM", ".ADD.64.STRONG.GPU"]));
            narrow = strong - count(&[".STRONG.SYS"]) + count(&["MEMBAR"]) - releases - counted;
        }
        let found = [loads, stores, releases, acquires, narrow];
        let found = format!("{} on {target}: {found:?}", variant.template.name());
        assert!(narrow == 0 && releases >= meetings && acquires >= meetings, "{found}");
        // Each wait also reads the failure, and can write it twice.
        let least = packets + 3 * meetings.max(1);
        assert!(loads >= least && stores >= least, "{found}");
    }
}
