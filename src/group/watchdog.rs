//! NCCL's kernels wait for ever, so a thread of the host keeps their deadline.
//!
//! It learns of waits from marks that the device writes, and so covers the replays of graphs, of
//! which the host is not told.

use std::{
    sync::{
        Arc, Mutex, PoisonError, Weak,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    Deadlines,
    status::{ABORTED, CALLS, FAILURE, SET_UP, Status},
};
use crate::{Device, Error, Result, device::nccl::Communicator};

/// Beyond the deadline, during which a rank that another node is waiting for can still say whom it
/// has waited for itself.
const MAX_GRACE: Duration = Duration::from_millis(500);
/// By so long after the deadline, a wait has been ended and its kernels have said why.
pub(crate) const WATCHDOG_LAG: Duration = Duration::from_millis(1500);

/// Closes the communicator when it is dropped.
pub(super) struct Watchdog {
    stop: Sender<()>,
    /// Hangs up once the communicator is closed.
    ended: Mutex<Receiver<()>>,
}

impl Watchdog {
    pub fn start(
        communicator: Arc<Communicator>,
        device: Device,
        status: Weak<Status>,
        deadlines: Deadlines,
    ) -> Result<Self> {
        let ((stop, stopped), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            if let Some(why) = watch(&communicator, &status, deadlines, &stopped) {
                communicator.give_up(why);
                status.upgrade().inspect(|status| status.set(ABORTED, 1));
            }
            // On a thread with no device, NCCL would make a context on GPU 0.
            if device.backend().as_current(&mut || communicator.close()).is_err() {
                communicator.close();
            }
            drop::<Sender<()>>(alive);
        };
        thread::Builder::new().name("warpsmith-watch".into()).spawn(run).map_err(|error| {
            Error::Unavailable(format!("the watchdog's thread did not start: {error}"))
        })?;
        Ok(Self { stop, ended: ended.into() })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // A graph that outlives its group holds the thread, which is then left behind.
        const PATIENCE: Duration = Duration::from_secs(3);
        let _ = self.stop.send(());
        let _ = self.ended.get_mut().unwrap_or_else(PoisonError::into_inner).recv_timeout(PATIENCE);
    }
}

/// Says why a wait must be ended, or nothing once it is stopped.
fn watch(
    communicator: &Communicator,
    status: &Weak<Status>,
    deadlines: Deadlines,
    stopped: &Receiver<()>,
) -> Option<String> {
    let grace = (deadlines.call / 2).min(MAX_GRACE);
    let mut marks = [(0, Instant::now()); CALLS.end];
    while stopped.recv_timeout(grace / 8) == Err(RecvTimeoutError::Timeout) {
        let (status, now) = (status.upgrade()?, Instant::now());
        if status.get(ABORTED) != 0 {
            return Some("the call was interrupted".into());
        }
        for index in CALLS.chain([SET_UP]) {
            let mark = status.get(index);
            if mark != marks[index].0 {
                marks[index] = (mark, now);
            }
            let waited = now - marks[index].1;
            // Even a lost cause gets a while, so that the sound nodes' messages show who is missing.
            if mark == 0 || waited < grace {
                continue;
            }
            // SAFETY: only this thread closes it, after this function.
            if let Some(trouble) = unsafe { communicator.trouble() } {
                return Some(trouble);
            }
            if index != SET_UP && status.get(FAILURE) != 0 {
                return Some("the group had failed".into());
            }
            let deadline = if index == SET_UP { deadlines.set_up } else { deadlines.call };
            if waited >= deadline + grace {
                return Some(format!("the deadline of {deadline:?} has passed"));
            }
        }
    }
    None
}
