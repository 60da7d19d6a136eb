//! Counters.

use std::time::Duration;

use super::Builder;

/// How this process came by its kernels. Calls of a kernel that is loaded already are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels compiled.
    pub compiled: u64,
    /// Kernels read from a bundle or the disk cache.
    pub cached: u64,
    /// Kernels that came from the remote.
    pub fetched: u64,
    /// Kernels that were found nowhere: compiled here or by another process, or refused.
    pub misses: u64,
    /// Entries that were passed over because they were damaged.
    pub damaged: u64,
    /// Entries removed to keep the cache within its size.
    pub evicted: u64,
    /// Time in the compiler, summed over threads.
    pub compile_time: Duration,
}

/// How this process has come by its kernels so far, on all devices.
pub fn stats() -> Stats {
    Builder::shared().stats()
}
