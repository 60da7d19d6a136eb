//! The cores and the memory that this process may use.

use std::{fs, num::NonZero, thread};

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Compilers that can run at once: one for each core, unless the machine or its container is short
/// of memory.
pub(crate) fn compilers() -> usize {
    /// Several times what a built-in kernel takes.
    const BYTES_EACH: usize = 512 << 20;
    (available_bytes() / BYTES_EACH).clamp(1, cores())
}

/// Of host memory, as far as the machine and its container say.
pub(crate) fn available_bytes() -> usize {
    let number_in = |path, label| {
        let text = fs::read_to_string(path).ok()?;
        text.split_once(label)?.1.split_whitespace().next()?.parse::<usize>().ok()
    };
    let limits = [
        number_in("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10),
        number_in("/sys/fs/cgroup/memory.max", ""),
        number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
    ];
    limits.into_iter().flatten().min().unwrap_or(usize::MAX)
}
