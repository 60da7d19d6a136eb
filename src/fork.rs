//! What a forked child must not inherit: a plan or a build that is under way, whose locks no thread
//! of the child would ever release, and the sockets whose closing tells other ranks of its parent's
//! death. A plan has locks too, as the first one parses its templates.

use std::{
    ops::Deref,
    os::fd::{AsRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// The plans and builds that are under way, or `FORKING`. It is no lock, so that a child can reset it.
static BUILDS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = usize::MAX;
const PAUSE: Duration = Duration::from_millis(1);

/// While one lives, [`prepare`] waits. Take it before any such lock, and never wait for another
/// rank with it.
#[derive(Debug)]
pub struct HeldOff(());

/// Waits while a fork is under way.
pub fn hold_off() -> HeldOff {
    while BUILDS.fetch_update(SeqCst, SeqCst, |builds| builds.checked_add(1)).is_err() {
        thread::sleep(PAUSE);
    }
    HeldOff(())
}

impl Drop for HeldOff {
    fn drop(&mut self) {
        BUILDS.fetch_sub(1, SeqCst);
    }
}

/// Waits until nothing is being planned or built, and keeps it so until [`resume`].
pub fn prepare() {
    // A signal handler that forks inside a call would wait for itself.
    if crate::interrupt::is_possible() {
        return;
    }
    while BUILDS.compare_exchange(0, FORKING, SeqCst, SeqCst).is_err() {
        thread::sleep(PAUSE);
    }
}

/// After a fork, in the parent and in the child.
pub fn resume() {
    let _ = BUILDS.compare_exchange(FORKING, 0, SeqCst, SeqCst);
}

/// A bit for each descriptor. After a fork a child may take no lock and allocate nothing.
static UNINHERITED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

/// A socket that is dead in a forked child.
#[derive(Debug)]
pub(crate) struct Uninherited<T: AsRawFd>(T);

fn bit_of(descriptor: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((UNINHERITED.get(descriptor as usize / 64)?, 1 << (descriptor % 64)))
}

impl<T: AsRawFd> From<T> for Uninherited<T> {
    fn from(socket: T) -> Self {
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler lives as long as the process, and is safe in a forked child.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
        bit_of(socket.as_raw_fd()).map(|(word, bit)| word.fetch_or(bit, SeqCst));
        Self(socket)
    }
}

impl<T: AsRawFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        bit_of(self.0.as_raw_fd()).map(|(word, bit)| word.fetch_and(!bit, SeqCst));
    }
}

/// Closing them would free their numbers, which their owners still hold and may close again.
extern "C" fn replace_all() {
    // SAFETY: these calls are async-signal-safe, and each descriptor is open, as its bit is set.
    unsafe {
        let dead = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for (index, word) in (0..).zip(&UNINHERITED) {
            let mut bits = word.load(SeqCst);
            while bits != 0 {
                libc::dup3(dead, 64 * index + bits.trailing_zeros() as RawFd, libc::O_CLOEXEC);
                bits &= bits - 1;
            }
        }
        libc::close(dead);
    }
}
