//! An ordered queue of work on a device, and graphs recorded from one.

use std::{
    marker::PhantomData,
    sync::{Arc, Mutex},
};

use super::{Device, Step};
use crate::{Result, device::Handle, error::require, sync::locked, view::DeviceId};

/// Ops put their kernels on a stream and return without waiting for them.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: Handle,
    is_owned: bool,
    sms: usize,
    is_batch_invariant: bool,
    is_preloading: bool,
    /// Overrides the device's.
    forced: Option<&'static str>,
}

impl Stream {
    /// A new stream, not ordered against any other.
    pub fn new(device: &Device) -> Result<Self> {
        let handle = device.backend().create_stream()?;
        Ok(Self {
            device: device.clone(),
            handle,
            is_owned: true,
            sms: device.facts().sms,
            is_batch_invariant: false,
            is_preloading: false,
            forced: None,
        })
    }

    /// For work that overlaps other streams'. The emulator has nothing to overlap.
    pub(crate) fn beside_others(device: &Device) -> Result<Option<Self>> {
        let has_queues = !matches!(device.facts().id, DeviceId::Emulator(_));
        has_queues.then(|| Self::new(device)).transpose()
    }

    /// Uses a `CUstream` that was made elsewhere. Zero is the default stream.
    ///
    /// # Safety
    /// The stream must belong to `device` and outlive the result.
    pub unsafe fn from_raw(device: &Device, stream: usize) -> Self {
        Self {
            device: device.clone(),
            handle: Handle(stream),
            is_owned: false,
            sms: device.facts().sms,
            is_batch_invariant: false,
            is_preloading: false,
            forced: None,
        }
    }

    /// Sizes later launches for at most `sms` multiprocessors, to leave the rest to other work.
    /// A kernel whose blocks work in clusters takes at least one cluster, of up to eight. Ops of
    /// several ranks have a limit of their own, on which the ranks agree.
    pub fn limit_sms(&mut self, sms: usize) -> Result<()> {
        require!(sms > 0, "sms", "must be at least 1");
        self.sms = sms.min(self.device.facts().sms);
        Ok(())
    }

    /// Whether later ops give a token the same bits whatever else is in its batch, and wherever it
    /// lies there. GEMMs of few rows are then not split along K, which costs some speed.
    pub fn set_batch_invariant(&mut self, is_on: bool) {
        self.is_batch_invariant = is_on;
    }

    /// For the Python package: later ops on one device launch nothing. They load every kernel that
    /// the same call could need with as many tokens or fewer.
    #[doc(hidden)]
    pub fn set_preloading(&mut self, is_on: bool) {
        self.is_preloading = is_on;
    }

    pub(crate) fn is_preloading(&self) -> bool {
        self.is_preloading
    }

    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant
    }

    /// The device that the stream runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for everything on the stream.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.backend().synchronize(self.handle) }
    }

    /// Records the ops that `work` puts on this stream, without running them. The graph borrows
    /// what `work` does, so its tensors outlive it.
    pub fn capture<'a>(&self, work: impl FnOnce() -> Result<()> + 'a) -> Result<Graph<'a>> {
        let backend = self.device.backend();
        // SAFETY: the handle lives as long as `self`.
        unsafe { backend.begin_capture(self.handle)? };
        let recorded = work();
        // SAFETY: as above. The capture is ended even if `work` failed, to free the stream.
        let graph = unsafe { backend.end_capture(self.handle) }.map(|handle| Graph {
            device: self.device.clone(),
            handle: Mutex::new(handle),
            tensors: PhantomData,
        });
        recorded.and(graph)
    }

    /// Later work on this stream waits for what is on `earlier` now.
    pub(crate) fn follow(&self, earlier: &Self) -> Result<()> {
        let (ours, theirs) = (earlier.device.facts().id, self.device.facts().id);
        require!(ours == theirs, "stream", "must be on {ours}, not on {theirs}");
        // SAFETY: both handles are alive, and of this device.
        unsafe { self.device.backend().follow(self.handle, earlier.handle) }
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle
    }

    /// Where an op has several implementations, it uses the one of this name, without a trial.
    pub(crate) fn force(&mut self, implementation: &'static str) {
        self.forced = Some(implementation);
    }

    pub(crate) fn forced(&self) -> Option<&'static str> {
        self.forced
    }

    pub(crate) fn sms(&self) -> usize {
        self.sms
    }

    /// The device's time for what `work` puts on the stream.
    pub(crate) fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<std::time::Duration> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.backend().time(self.handle, &mut work) }
    }

    /// Loads every kernel first, so that an op with a kernel missing launches nothing.
    ///
    /// # Safety
    /// Each step stays inside live memory of this device.
    pub(crate) unsafe fn submit(&self, steps: &[Step]) -> Result<()> {
        let backend = self.device.backend();
        let mut functions =
            self.device.kernels().get(backend, steps.iter().filter_map(Step::variant))?.into_iter();
        for step in steps {
            match step {
                Step::Launch(launch) => {
                    require!(
                        launch.matches_declaration(),
                        launch.variant.template.name(),
                        "was given other arguments than it declares"
                    );
                    let Some(function) = functions.next() else { break };
                    // SAFETY: the kernel's signature is made from the declaration that was just
                    // matched, and the caller vouches for the memory.
                    unsafe {
                        backend.launch(self.handle, function, launch.grid, &launch.arguments)?
                    }
                }
                // SAFETY: the caller vouches for the memory.
                Step::Zero(rows) => unsafe { backend.fill(self.handle, *rows, 0)? },
                // SAFETY: as above.
                &Step::Copy { from, to, bytes } => unsafe {
                    backend.duplicate(self.handle, from, to, bytes)?
                },
                // SAFETY: as above, and the backend makes its device current.
                Step::AllToAll(communicator, all_to_all) => unsafe {
                    let (communicator, all_to_all) = (communicator.clone(), *all_to_all);
                    let all_to_all = move |stream| {
                        communicator.all_to_all(stream, all_to_all);
                        Ok(())
                    };
                    backend.call_library(self.handle, Arc::new(all_to_all))?
                },
            }
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: `new` made the handle, and nothing else holds it.
            unsafe { self.device.backend().destroy_stream(self.handle) }
        }
    }
}

/// Recorded work. A replay reads the tensors as they are then, routing and counts included.
#[derive(Debug)]
pub struct Graph<'a> {
    device: Device,
    /// The driver does not guard a graph against two threads.
    handle: Mutex<Handle>,
    tensors: PhantomData<&'a ()>,
}

impl Graph<'_> {
    /// Puts the recorded work on a stream of the same device.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        let (ours, theirs) = (self.device.facts().id, stream.device.facts().id);
        require!(ours == theirs, "stream", "must be on {ours}, as the graph is, not on {theirs}");
        let handle = locked(&self.handle);
        // SAFETY: both handles are alive, and the lifetime keeps the graph's tensors so.
        unsafe { self.device.backend().replay(*handle, stream.handle) }
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        // SAFETY: `capture` made the handle, and nothing else holds it.
        unsafe { self.device.backend().destroy_graph(handle) }
    }
}
