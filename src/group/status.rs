//! The words of host memory through which kernels report.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{
    Device, Error, Result,
    device::{
        RawView,
        sharing::{HOST_WORDS, Mapping},
    },
};

/// Why a kernel gave up, or zero. signal.cuh has the format.
pub(super) const FAILURE: usize = 0;
/// Set before NCCL is aborted, which can cut off a message whose header has come. cross.cu reads it.
/// Setting it asks the watchdog for that abort.
pub(super) const ABORTED: usize = FAILURE + 1;
/// This word and those of `CALLS` have a new mark, other than zero, during each wait for other nodes.
pub(super) const SET_UP: usize = 2;
/// One for each op.
pub(super) const CALLS: Range<usize> = 3..HOST_WORDS;

/// The one cause of a failure that the host reports.
pub(super) const INTERRUPTED: u8 = 7;

pub(super) struct Status(Mapping);

impl Status {
    pub fn new(device: &Device) -> Result<Self> {
        let status = Self(device.backend().host_words()?);
        (0..HOST_WORDS).for_each(|index| status.set(index, 0));
        Ok(status)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned host memory that lives as long as `self`, and kernels write
        // it whole.
        unsafe { AtomicU64::from_ptr(self.view(index).address as *mut u64) }
    }

    pub fn get(&self, index: usize) -> u64 {
        self.word(index).load(Ordering::Relaxed)
    }

    pub fn set(&self, index: usize, value: u64) {
        self.word(index).store(value, Ordering::Relaxed);
    }

    pub fn view(&self, index: usize) -> RawView {
        assert!(index < HOST_WORDS);
        RawView { address: self.0.address + 8 * index as u64, strides: [0; 3], span: 8 }
    }

    /// `first` is this node's first rank, and `lost` says why other nodes are out of reach.
    pub fn failure(&self, first: usize, lost: Option<&str>) -> Option<Error> {
        let [culprit, reporter, cause, is_of_group, ..] = self.get(FAILURE).to_le_bytes();
        let first = if is_of_group == 0 { first } else { 0 };
        let [culprit, reporter] = [culprit, reporter].map(|rank| first + usize::from(rank));
        let what = match cause {
            0 => return None,
            1 if culprit == reporter => {
                "could not start its kernel's blocks, as other kernels held the GPU".into()
            }
            1 => format!("kept rank {reporter} waiting past its deadline, and is dead or stalled"),
            2 => format!("made another call than rank {reporter}, or gave it other tensors"),
            3 => "brought more tokens than max_tokens or the bound".into(),
            4 => "was sent more rows than its capacity".into(),
            5 => "has more tokens for one node than node_capacity or the bound".into(),
            8 => "named a rank or a slot that does not exist in a signal or a wait".into(),
            INTERRUPTED => "was interrupted in a call".into(),
            _ if culprit == reporter => return Some(cut_off(culprit, lost)),
            _ => return Some(silent(culprit, reporter, lost)),
        };
        Some(Error::rank(culprit, what))
    }
}

fn reason(why: Option<&str>) -> String {
    why.map(|why| format!(" ({why})")).unwrap_or_default()
}

/// For when no one node is to blame.
pub(super) fn cut_off(rank: usize, why: Option<&str>) -> Error {
    Error::rank(rank, format!("has lost its link to the other nodes{}", reason(why)))
}

/// For a message from another node that has not come.
pub(super) fn silent(culprit: usize, reporter: usize, why: Option<&str>) -> Error {
    let why = reason(why);
    let what = format!(
        "did not answer rank {reporter} from its node: it is dead, stalled or in another call, or \
         waits for a rank that is{why}"
    );
    Error::rank(culprit, what)
}
