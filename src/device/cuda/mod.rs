//! NVIDIA devices, through cudarc's bindings to the driver.

pub(crate) mod driver;
mod launch;
mod sharing;

use std::{
    ffi::{CStr, CString},
    ptr,
    time::Duration,
};

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUdevice_attribute as Attribute, CUevent_flags, CUfunction_attribute,
    CUmemorytype, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use self::driver::call;
use super::{Argument, Backend, Facts, Function, Grid, Handle, LibraryCall, Rows};
use crate::{
    Error, Result, Target,
    platform::{Output, Platform},
    view::DeviceId,
};

/// One GPU's primary context, the one that the CUDA runtime and PyTorch use too.
pub(crate) struct Cuda {
    facts: Facts,
    context: Context,
}

#[derive(Clone, Copy)]
struct Context {
    handle: Handle,
    device: i32,
}

impl Context {
    /// Runs `work` with this device current, and leaves the thread's device as it was.
    fn current<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut before = ptr::null_mut();
        // SAFETY: the context is retained for good, and each push is matched by a pop.
        unsafe {
            call!(cuCtxGetCurrent(&mut before))?;
            if before as usize == self.handle.0 {
                return work();
            }
            call!(cuCtxPushCurrent_v2(self.handle.0 as _))?;
            let result = work();
            call!(cuCtxPopCurrent_v2(&mut before))?;
            result
        }
    }
}

/// Describes a GPU without making a context on it.
pub(crate) fn describe(ordinal: u32) -> Result<Facts> {
    let count = driver::device_count()?;
    let id = DeviceId::Cuda(ordinal);
    if ordinal >= count {
        return Err(Error::Unavailable(format!("there is no {id}: the driver sees {count} GPUs")));
    }
    let (mut device, mut name) = (0, [0u8; 256]);
    // SAFETY: the driver is started, and the name's buffer is one longer than the driver is told.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: `device` is valid and `value` outlives the call.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }
            .map(|()| value as usize)
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let target = super::target_of(id, &name, &format!("sm_{major}{minor}"))?;
    let sms = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let platform =
        Platform { target, output: Output::MachineCode, driver: Some(driver::version()?) };
    Ok(Facts { id, name, platform, sms })
}

/// Whether the driver says that one GPU can map the other's memory. This makes no context.
#[cfg(feature = "cli")]
pub(crate) fn has_peer_access(ordinals: [u32; 2]) -> Result<bool> {
    driver::device_count()?;
    let ([mut own, mut peer], mut can) = ([0; 2], 0);
    // SAFETY: the driver is started, and what it writes outlives the calls.
    unsafe {
        call!(cuDeviceGet(&mut own, ordinals[0] as i32))?;
        call!(cuDeviceGet(&mut peer, ordinals[1] as i32))?;
        call!(cuDeviceCanAccessPeer(&mut can, own, peer))?;
    }
    Ok(can != 0)
}

impl Cuda {
    /// The context is never released: loaded kernels must outlive every graph.
    pub fn open(ordinal: u32) -> Result<Self> {
        let facts = describe(ordinal)?;
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: `describe` has started the driver and checked the ordinal.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self { facts, context: Context { handle: Handle(context as usize), device } })
    }

    /// Copies between `rows` and the same rows without gaps at `host`, and waits.
    ///
    /// # Safety
    /// Both sides hold that many bytes, and `host` is writable unless `to_device`.
    unsafe fn copy(
        &self,
        stream: Handle,
        rows: Rows,
        host: *mut u8,
        to_device: bool,
    ) -> Result<()> {
        let host_side = (CUmemorytype::CU_MEMORYTYPE_HOST, rows.width);
        let device_side = (CUmemorytype::CU_MEMORYTYPE_DEVICE, rows.pitch);
        let (from, to) =
            if to_device { (host_side, device_side) } else { (device_side, host_side) };
        // The driver reads only the addresses that match each side's kind of memory.
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: from.0,
            srcHost: host.cast(),
            srcDevice: rows.address,
            srcArray: ptr::null_mut(),
            srcPitch: from.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: to.0,
            dstHost: host.cast(),
            dstDevice: rows.address,
            dstArray: ptr::null_mut(),
            dstPitch: to.1,
            WidthInBytes: rows.width,
            Height: rows.count,
        };
        let stream = stream.0 as _;
        // SAFETY: the caller vouches for both sides, and the copy ends before this returns. Under
        // capture it would be recorded instead and touch `host` later, so that is refused.
        self.context.current(|| unsafe {
            crate::error::require!(
                !self.is_capturing(Handle(stream as usize))?,
                "stream",
                "cannot copy to or from the host while it captures a graph"
            );
            match (rows.count, to_device) {
                // A pitch is limited to 31 bits, so one long row goes as a plain copy.
                (1, true) => {
                    call!(cuMemcpyHtoDAsync_v2(rows.address, host.cast(), rows.width, stream))
                }
                (1, false) => {
                    call!(cuMemcpyDtoHAsync_v2(host.cast(), rows.address, rows.width, stream))
                }
                _ => call!(cuMemcpy2DAsync_v2(&copy, stream)),
            }?;
            call!(cuStreamSynchronize(stream))
        })
    }
}

impl Backend for Cuda {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        self.context.current(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: by the trait's contract. A failure means that the context is lost already.
        let _ = self.context.current(|| unsafe { call!(cuMemFree_v2(address)) });
    }

    unsafe fn upload(&self, stream: Handle, rows: Rows, bytes: &[u8]) -> Result<()> {
        // SAFETY: by the trait's contract; the host side is only read.
        unsafe { self.copy(stream, rows, bytes.as_ptr().cast_mut(), true) }
    }

    unsafe fn download(&self, stream: Handle, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { self.copy(stream, rows, bytes.as_mut_ptr(), false) }
    }

    unsafe fn fill(&self, stream: Handle, rows: Rows, byte: u8) -> Result<()> {
        let Rows { address, width, pitch, count } = rows;
        // SAFETY: by the trait's contract.
        self.context.current(|| unsafe {
            match count {
                1 => call!(cuMemsetD8Async(address, byte, width, stream.0 as _)),
                _ => call!(cuMemsetD2D8Async(address, pitch, byte, width, count, stream.0 as _)),
            }
        })
    }

    unsafe fn duplicate(&self, stream: Handle, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.context
            .current(|| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream.0 as _)) })
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `stream` outlives the call.
        self.context.current(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(Handle(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: by the trait's contract. Work already on the stream still runs.
        let _ = self.context.current(|| unsafe { call!(cuStreamDestroy_v2(stream.0 as _)) });
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.context.current(|| unsafe { call!(cuStreamSynchronize(stream.0 as _)) })
    }

    unsafe fn follow(&self, stream: Handle, earlier: Handle) -> Result<()> {
        let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: by the trait's contract. A wait outlasts the destruction of its event.
        self.context.current(|| unsafe {
            call!(cuEventCreate(&mut event, flags))?;
            let waited = call!(cuEventRecord(event, earlier.0 as _))
                .and_then(|()| call!(cuStreamWaitEvent(stream.0 as _, event, 0)));
            waited.and(call!(cuEventDestroy_v2(event)))
        })
    }

    unsafe fn time(
        &self,
        stream: Handle,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let [mut start, mut end] = [ptr::null_mut(); 2];
        let mut milliseconds = 0.0;
        // SAFETY: the stream is valid by the trait's contract; the events are made and destroyed
        // here, and destroying a null one only returns an error.
        self.context.current(|| unsafe {
            let mut measure = || {
                call!(cuEventCreate(&mut start, 0))?;
                call!(cuEventCreate(&mut end, 0))?;
                call!(cuEventRecord(start, stream.0 as _))?;
                work()?;
                call!(cuEventRecord(end, stream.0 as _))?;
                call!(cuEventSynchronize(end))?;
                call!(cuEventElapsedTime(&mut milliseconds, start, end))
            };
            let result = measure();
            let _ = (call!(cuEventDestroy_v2(start)), call!(cuEventDestroy_v2(end)));
            result
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }

    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function> {
        let name =
            CString::new(kernel).map_err(|_| Error::argument("kernel", "holds a NUL character"))?;
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let mut loaded = Ok(());
        self.beside_capture(&mut || {
            // SAFETY: the image is whole by the trait's contract, and the name ends in NUL.
            loaded = self.context.current(|| unsafe {
                call!(cuModuleLoadData(&mut module, binary.as_ptr().cast()))?;
                call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))
                    .and_then(|()| call!(cuFuncSetAttribute(function, limit, shared_bytes as i32)))
                    .inspect_err(|_| drop(call!(cuModuleUnload(module))))
            });
        });
        loaded?;
        Ok(Function { handle: Handle(function as usize), shared_bytes })
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        function: Function,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        // SAFETY: by the trait's contract, and the context is current.
        self.context.current(|| unsafe {
            launch::launch(
                stream,
                function,
                grid,
                arguments,
                self.facts.platform.target != Target::Sm89,
            )
        })
    }

    unsafe fn call_library(&self, stream: Handle, call: LibraryCall) -> Result<()> {
        self.context.current(|| call(stream))
    }

    fn as_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.context.current(|| {
            work();
            Ok(())
        })
    }

    fn beside_capture(&self, work: &mut dyn FnMut()) {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // If this fails, `work` reports what the capture forbids.
        let mut exchange = || {
            // SAFETY: `mode` outlives the call.
            self.context.current(|| unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) })
        };
        let relaxed = exchange();
        work();
        let _ = relaxed.and_then(|()| exchange());
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: by the trait's contract, and `status` outlives the call.
        let ask = || unsafe { call!(cuStreamIsCapturing(stream.0 as _, &mut status)) };
        self.context.current(ask)?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: by the trait's contract.
        self.context.current(|| unsafe { call!(cuStreamBeginCapture_v2(stream.0 as _, mode)) })
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (mut recorded, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: by the trait's contract. The executable graph does not need the recorded one.
        self.context.current(|| unsafe {
            call!(cuStreamEndCapture(stream.0 as _, &mut recorded))?;
            let made = call!(cuGraphInstantiateWithFlags(&mut graph, recorded, 0));
            call!(cuGraphDestroy(recorded)).and(made)
        })?;
        Ok(Handle(graph as usize))
    }

    unsafe fn replay(&self, graph: Handle, stream: Handle) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.context.current(|| unsafe { call!(cuGraphLaunch(graph.0 as _, stream.0 as _)) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: by the trait's contract. A replay in flight still finishes.
        let _ = self.context.current(|| unsafe { call!(cuGraphExecDestroy(graph.0 as _)) });
    }
}
