//! Runs the ranks of a group as threads.

use std::{panic, thread, time::Duration};

use super::{Failure, Outcome};
use crate::{Deadlines, Device, Error, Group, Stream, view::DeviceId};

pub(crate) fn is_emulated(device: &Device) -> bool {
    matches!(device.facts().id, DeviceId::Emulator(_))
}

/// Emulated ranks may have few cores between them.
pub(crate) fn deadlines(device: &Device) -> Deadlines {
    Deadlines::default().call(Duration::from_secs(if is_emulated(device) { 120 } else { 10 }))
}

pub(crate) fn on_ranks<T: Send>(
    device: &Device,
    ranks: usize,
    deadlines: Deadlines,
    body: impl Fn(&Group, &Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    on_devices(&vec![device.clone(); ranks], deadlines, |group, stream| body(group, stream))
}

/// Each rank's result. Of several failures it gives one that is not the echo of another.
pub(crate) fn on_devices<T: Send>(
    devices: &[Device],
    deadlines: Deadlines,
    body: impl Fn(&Group, &mut Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    let groups = Group::of_threads(devices, deadlines)?;
    let mut streams = devices.iter().map(Stream::new).collect::<Result<Vec<_>, _>>()?;
    let mut outcomes: Vec<Outcome<T>> = thread::scope(|scope| {
        let body = &body;
        let start = |(group, stream): (Group, _)| {
            thread::Builder::new()
                .stack_size(crate::parallel::STACK_BYTES)
                .spawn_scoped(scope, move || body(&group, stream))
        };
        let threads: Vec<_> = groups.into_iter().zip(&mut streams).map(start).collect();
        let end = |thread: std::io::Result<thread::ScopedJoinHandle<'_, Outcome<T>>>| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
            Err(error) => {
                Err(Error::Unavailable(format!("a rank's thread did not start: {error}")).into())
            }
        };
        threads.into_iter().map(end).collect()
    });
    outcomes.sort_by_key(|outcome| matches!(outcome, Err(Failure::Error(Error::Rank { .. }))));
    outcomes.into_iter().collect()
}
