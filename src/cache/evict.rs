//! Holds a cache to its size, by removing the entries that were used longest ago.
//!
//! Listing a large cache takes a second, so writers keep a tally instead: a file whose length is
//! the cache's size in KiB. Appending to it needs no lock. Each sweep sets it right again.

use std::{
    fs::{self, File},
    io::{self, Write},
    sync::atomic::Ordering,
    time::Duration,
};

use super::{
    Disk,
    disk::children,
    lock::{Attempt, Lock},
};

const UNIT: u64 = 1024;
/// Where a file system has no locks, age alone says that a file has been abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// What a sweep did and left.
#[derive(Debug, Default, serde::Serialize)]
pub(crate) struct Swept {
    pub evicted: u64,
    pub freed_bytes: u64,
    /// Files of writers that died.
    pub orphans: u64,
    /// Entries that should have gone and could not be removed.
    pub stuck: u64,
    pub entries: u64,
    pub bytes: u64,
}

impl Disk {
    fn tally(&self) -> io::Result<File> {
        let path = self.below("tally").ok_or(io::ErrorKind::NotFound)?;
        File::options().append(true).create(true).open(path)
    }

    /// Counts a new entry, and sweeps if the cache is now too large.
    pub(super) fn account_for(&self, bytes: usize) {
        let (Ok(mut tally), Some(work)) = (self.tally(), self.work_folder()) else { return };
        // A cache without a tally may have been filled in another way.
        let mut is_uncounted = length(&tally) == 0;
        let _ = tally.write_all(&vec![0; bytes.div_ceil(UNIT as usize)]);
        // Writers leave the sweeping to whoever is at it, who therefore looks again afterwards.
        for _ in 0..8 {
            if !is_uncounted && length(&tally) * UNIT <= self.max_bytes {
                break;
            }
            let lock = Lock::attempt(&work, "sweep");
            if matches!(lock, Attempt::Busy) {
                break;
            }
            self.sweep(self.low_mark());
            is_uncounted = false;
        }
    }

    /// Sweeps go this far under the cap, so that they are rare.
    fn low_mark(&self) -> u64 {
        self.max_bytes - self.max_bytes / 10
    }

    /// Removes abandoned files, and then entries until `max_bytes` or only pinned ones are left.
    pub fn sweep(&self, max_bytes: u64) -> Swept {
        let tally = self.tally().ok();
        let before = tally.as_ref().map_or(0, length);
        let mut listed: Vec<_> = self.list().collect();
        listed.sort_by_key(|entry| entry.used);
        let mut swept = Swept {
            orphans: self.remove_orphans(),
            entries: listed.len() as u64,
            bytes: listed.iter().map(|entry| entry.bytes).sum(),
            ..Swept::default()
        };
        for entry in listed.iter().filter(|entry| !entry.is_pinned) {
            if swept.bytes <= max_bytes {
                break;
            }
            if self.remove(entry).is_err() {
                swept.stuck += 1;
                continue;
            }
            (swept.evicted, swept.freed_bytes) =
                (swept.evicted + 1, swept.freed_bytes + entry.bytes);
            (swept.entries, swept.bytes) = (swept.entries - 1, swept.bytes - entry.bytes);
        }
        self.evicted.fetch_add(swept.evicted, Ordering::Relaxed);
        if let Some(tally) = tally {
            // What could not be brought under the cap must not cause a sweep at every write.
            let is_hopeless = swept.bytes > max_bytes.max(self.low_mark());
            let counted = if is_hopeless { self.low_mark() } else { swept.bytes };
            let _ = tally.set_len(counted.div_ceil(UNIT) + length(&tally).saturating_sub(before));
        }
        swept
    }

    fn remove_orphans(&self) -> u64 {
        let mut removed = 0;
        for path in self.work_folder().into_iter().flat_map(children) {
            let is_ours = path.extension().is_some_and(|end| end == "lock" || end == "partial");
            let Some(Ok(file)) = is_ours.then(|| File::options().write(true).open(&path)) else {
                continue;
            };
            let age = file.metadata().and_then(|facts| facts.modified()).map(|time| time.elapsed());
            removed += u64::from(match Lock::take(file, path.clone()) {
                Attempt::Held(_) => true,
                Attempt::Busy => false,
                Attempt::Impossible => {
                    matches!(age, Ok(Ok(age)) if age > ABANDONED_AFTER)
                        && fs::remove_file(path).is_ok()
                }
            });
        }
        removed
    }
}

fn length(file: &File) -> u64 {
    file.metadata().map_or(0, |facts| facts.len())
}
