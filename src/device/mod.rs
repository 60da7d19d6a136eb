//! What a kind of device must do: memory, streams, modules, launches and graphs.

pub(crate) mod cuda;
pub(crate) mod emulator;
pub(crate) mod hip;
pub(crate) mod imaginary;
mod launch;
pub(crate) mod nccl;
pub(crate) mod sharing;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

pub(crate) use self::launch::{
    Argument, Grid, RawArray, RawPeers, RawSymmetric, RawTensor, RawView, TensorMap,
};
use crate::{Error, Result, Target, error::one_of, platform::Platform, view::DeviceId};

/// What plans may know about a device.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub id: DeviceId,
    pub name: String,
    pub platform: Platform,
    pub sms: usize,
}

/// A driver's handle. Drivers are thread-safe, so it travels as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub usize);

/// A loaded kernel. It stays loaded for the life of the process, since graphs may name it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    pub handle: Handle,
    pub shared_bytes: u32,
}

/// Rows of bytes in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    pub address: u64,
    pub width: usize,
    pub pitch: usize,
    pub count: usize,
}

impl Rows {
    pub fn one(address: u64, width: usize) -> Self {
        Self { address, width, pitch: width, count: 1 }
    }
}

/// Another library's work on the stream that it is given.
pub(crate) type LibraryCall = Arc<dyn Fn(Handle) -> Result<()> + Send + Sync>;

/// Any thread may call these, whatever device it has current.
///
/// # Safety of the `unsafe` methods
/// Handles come from this backend, or from the same device's runtime, and are still alive.
/// Addresses lie in live allocations that are large enough for what is done to them.
pub(crate) trait Backend: sharing::Sharing + Send + Sync {
    fn facts(&self) -> &Facts;

    fn allocate(&self, bytes: usize) -> Result<u64>;
    /// Waits for work that is still running.
    unsafe fn free(&self, address: u64);
    /// `bytes` holds the rows without gaps. Returns when the copy is done.
    unsafe fn upload(&self, stream: Handle, rows: Rows, bytes: &[u8]) -> Result<()>;
    /// The same, towards the host.
    unsafe fn download(&self, stream: Handle, rows: Rows, bytes: &mut [u8]) -> Result<()>;
    unsafe fn fill(&self, stream: Handle, rows: Rows, byte: u8) -> Result<()>;
    /// Within the device, in the stream's order.
    unsafe fn duplicate(&self, stream: Handle, from: u64, to: u64, bytes: usize) -> Result<()>;

    fn create_stream(&self) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle);
    unsafe fn synchronize(&self, stream: Handle) -> Result<()>;
    /// Later work on `stream` waits for what is on `earlier` now.
    unsafe fn follow(&self, stream: Handle, earlier: Handle) -> Result<()>;
    /// The device's time for what `work` puts on the stream.
    unsafe fn time(&self, stream: Handle, work: &mut dyn FnMut() -> Result<()>)
    -> Result<Duration>;

    /// `binary` is a compiler's whole output. Loading does not disturb a graph capture.
    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function>;
    /// `arguments` match the kernel's parameters, and the kernel stays inside their memory.
    unsafe fn launch(
        &self,
        stream: Handle,
        function: Function,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()>;

    /// Makes the call with this device current. A graph of the stream repeats its work.
    unsafe fn call_library(&self, stream: Handle, call: LibraryCall) -> Result<()>;

    /// Runs `work` with this device as the thread's current one, for a library that goes by that.
    fn as_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    /// Runs `work`, which may allocate and wait for its own streams while another is captured.
    fn beside_capture(&self, work: &mut dyn FnMut()) {
        work();
    }
    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool>;
    unsafe fn begin_capture(&self, stream: Handle) -> Result<()>;
    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle>;
    unsafe fn replay(&self, graph: Handle, stream: Handle) -> Result<()>;
    unsafe fn destroy_graph(&self, graph: Handle);
}

pub(crate) fn open(id: DeviceId) -> Result<Box<dyn Backend>> {
    Ok(match id {
        DeviceId::Cuda(ordinal) => Box::new(cuda::Cuda::open(ordinal)?),
        DeviceId::Hip(ordinal) => Box::new(hip::Hip::open(ordinal)?),
        DeviceId::Emulator(target) => Box::new(emulator::Emulator::open(target)?),
        DeviceId::Imaginary => return Err(Error::argument("device", "does not exist")),
    })
}

fn target_of(id: DeviceId, name: &str, architecture: &str) -> Result<Target> {
    Target::of_device(architecture).ok_or_else(|| {
        Error::Unavailable(format!(
            "{id} ({name}) is {architecture}; the kernels are for {}",
            one_of(Target::ALL)
        ))
    })
}
