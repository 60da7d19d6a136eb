//! Lets one process compile a kernel while the others wait for it.
//!
//! These are the kernel's locks on open files, so a holder that dies releases its own, whatever
//! container it was in. They only save work: each caller goes ahead without one if it must.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use super::{Disk, Id};
use crate::{Result, interrupt};

/// Many times what a compile takes. A holder that needs longer is probably stopped.
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(15);

pub(crate) struct Lock {
    file: File,
    path: PathBuf,
}

pub(super) enum Attempt {
    Held(Lock),
    Busy,
    /// The folder cannot be written, or its file system has no locks.
    Impossible,
}

impl Lock {
    pub(super) fn attempt(folder: &Path, name: &str) -> Attempt {
        let path = folder.join(name).with_extension("lock");
        let open = || File::options().write(true).create(true).truncate(false).open(&path);
        match open().or_else(|_| fs::create_dir_all(folder).and_then(|()| open())) {
            Ok(file) => Self::take(file, path),
            Err(_) => Attempt::Impossible,
        }
    }

    /// Locks the open `file`, which is removed with the lock.
    pub(super) fn take(file: File, path: PathBuf) -> Attempt {
        match file.try_lock() {
            Ok(()) if is_named(&file, &path) => Attempt::Held(Self { file, path }),
            // The last holder has removed this file, and another may have its name by now.
            Ok(()) | Err(TryLockError::WouldBlock) => Attempt::Busy,
            Err(TryLockError::Error(_)) => Attempt::Impossible,
        }
    }
}

fn is_named(file: &File, path: &Path) -> bool {
    let [open, named] = [file.metadata(), fs::metadata(path)].map(|facts| Some(facts.ok()?.ino()));
    open.is_some() && open == named
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing would not be enough, if the program has forked meanwhile.
        let _ = self.file.unlock();
    }
}

pub(crate) enum Turn<T> {
    /// Another process has made it.
    Done(T),
    /// The caller must make it, and store it before dropping this.
    Mine(#[allow(dead_code, reason = "it is held for its drop")] Option<Lock>),
}

impl Disk {
    /// Waits until `look` finds the kernel or it is the caller's turn to compile it.
    pub fn await_turn<T>(&self, id: &Id, look: impl Fn() -> Option<T>) -> Result<Turn<T>> {
        let Some(folder) = self.work_folder() else { return Ok(Turn::Mine(None)) };
        let started = Instant::now();
        loop {
            interrupt::check()?;
            let attempt = Lock::attempt(&folder, id.as_str());
            match (look(), attempt) {
                (Some(found), _) => return Ok(Turn::Done(found)),
                (None, Attempt::Held(lock)) => return Ok(Turn::Mine(Some(lock))),
                (None, Attempt::Impossible) => return Ok(Turn::Mine(None)),
                (None, Attempt::Busy) if started.elapsed() < MAX_WAIT => thread::sleep(POLL),
                (None, Attempt::Busy) => {
                    tracing::warn!(
                        "another process has held the lock on {id:.12} for {MAX_WAIT:?}; compiling without it"
                    );
                    return Ok(Turn::Mine(None));
                }
            }
        }
    }
}
