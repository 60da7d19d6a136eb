//! AMD devices, through the HIP runtime.

mod api;
mod sharing;
#[cfg(test)]
pub(super) mod tests;

use std::{
    ffi::{CStr, CString, c_void},
    ptr,
    time::Duration,
};

use self::api::{Api, call};
use super::{Argument, Backend, Facts, Function, Grid, Handle, LibraryCall, Rows};
use crate::{
    Error, Result,
    error::require,
    platform::{Output, Platform},
    view::DeviceId,
};

#[derive(Clone)]
pub(crate) struct Hip {
    api: &'static Api,
    facts: Facts,
    ordinal: i32,
}

pub(crate) fn device_count() -> Result<u32> {
    count_with(Api::installed()?)
}

pub(crate) fn describe(ordinal: u32) -> Result<Facts> {
    Hip::open(ordinal).map(|hip| hip.facts)
}

fn count_with(api: &Api) -> Result<u32> {
    let mut count = 0;
    // SAFETY: `count` outlives the call.
    unsafe { call!(api, hipGetDeviceCount(&mut count)) }
        .map_err(|error| Error::Unavailable(format!("the HIP runtime offers no GPU: {error}")))?;
    Ok(count as u32)
}

impl Hip {
    pub fn open(ordinal: u32) -> Result<Self> {
        Self::open_with(Api::installed()?, ordinal)
    }

    fn open_with(api: &'static Api, ordinal: u32) -> Result<Self> {
        let (id, count) = (DeviceId::Hip(ordinal), count_with(api)?);
        if ordinal >= count {
            return Err(Error::Unavailable(format!(
                "there is no {id}: the runtime sees {count} GPUs"
            )));
        }
        let (ordinal, mut name) = (ordinal as i32, [0u8; 256]);
        // SAFETY: the name's buffer is one longer than the runtime is told.
        unsafe { call!(api, hipDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal))? };
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` outlives the call.
            unsafe { call!(api, hipDeviceGetAttribute(&mut value, attribute, ordinal)) }
                .map(|()| value as usize)
        };
        // The full name is in a structure that changes between releases; these two do not.
        let architecture = match (attribute(api::MAJOR)?, attribute(api::MINOR)?) {
            (9, 4) => "gfx942".into(),
            (9, 5) => "gfx950".into(),
            (major, minor) => format!("gfx{major}{minor}x"),
        };
        let platform = Platform {
            target: super::target_of(id, &name, &architecture)?,
            output: Output::MachineCode,
            driver: None,
        };
        Ok(Self {
            api,
            facts: Facts { id, name, platform, sms: attribute(api::MULTIPROCESSORS)? },
            ordinal,
        })
    }

    /// Runs `work` with this device current, and leaves the thread's device as it was.
    fn current<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let mut before = 0;
        // SAFETY: `before` outlives the call, and both ordinals are valid.
        unsafe {
            call!(self.api, hipGetDevice(&mut before))?;
            if before == self.ordinal {
                return work(self.api);
            }
            call!(self.api, hipSetDevice(self.ordinal))?;
            let result = work(self.api);
            call!(self.api, hipSetDevice(before)).and(result)
        }
    }

    /// Copies between `rows` and the same rows without gaps at `host`, and waits.
    ///
    /// # Safety
    /// Both sides hold that many bytes, and `host` is writable if it is the destination.
    unsafe fn copy(
        &self,
        stream: Handle,
        rows: Rows,
        host: *mut u8,
        kind: api::CopyKind,
    ) -> Result<()> {
        let sides = [(rows.address as *mut c_void, rows.pitch), (host.cast(), rows.width)];
        let [to, from] = if kind == api::TO_DEVICE { sides } else { [sides[1], sides[0]] };
        let stream = api::Stream(stream.0);
        // SAFETY: the caller vouches for both sides, and the copy ends before this returns. Under
        // capture it would be recorded instead and touch `host` later, so that is refused.
        self.current(|api| unsafe {
            require!(
                !self.is_capturing(Handle(stream.0))?,
                "stream",
                "cannot copy to or from the host while it captures a graph"
            );
            match rows.count {
                1 => call!(api, hipMemcpyAsync(to.0, from.0, rows.width, kind, stream)),
                count => call!(
                    api,
                    hipMemcpy2DAsync(to.0, to.1, from.0, from.1, rows.width, count, kind, stream)
                ),
            }?;
            call!(api, hipStreamSynchronize(stream))
        })
    }
}

impl Backend for Hip {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = ptr::null_mut();
        // SAFETY: `address` outlives the call.
        self.current(|api| unsafe { call!(api, hipMalloc(&mut address, bytes.max(1))) })?;
        Ok(address as u64)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: by the trait's contract. A failure means that the device is lost already.
        let _ = self.current(|api| unsafe { call!(api, hipFree(address as _)) });
    }

    unsafe fn upload(&self, stream: Handle, rows: Rows, bytes: &[u8]) -> Result<()> {
        // SAFETY: by the trait's contract; the host side is only read.
        unsafe { self.copy(stream, rows, bytes.as_ptr().cast_mut(), api::TO_DEVICE) }
    }

    unsafe fn download(&self, stream: Handle, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { self.copy(stream, rows, bytes.as_mut_ptr(), api::TO_HOST) }
    }

    unsafe fn fill(&self, stream: Handle, rows: Rows, byte: u8) -> Result<()> {
        let (Rows { address, width, pitch, count }, stream) = (rows, api::Stream(stream.0));
        // SAFETY: by the trait's contract.
        self.current(|api| unsafe {
            match count {
                1 => call!(api, hipMemsetAsync(address as _, byte.into(), width, stream)),
                _ => call!(
                    api,
                    hipMemset2DAsync(address as _, pitch, byte.into(), width, count, stream)
                ),
            }
        })
    }

    unsafe fn duplicate(&self, stream: Handle, from: u64, to: u64, bytes: usize) -> Result<()> {
        let stream = api::Stream(stream.0);
        // SAFETY: by the trait's contract.
        self.current(|api| unsafe {
            call!(api, hipMemcpyAsync(to as _, from as _, bytes, api::WITHIN_DEVICE, stream))
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = api::Stream(0);
        // SAFETY: `stream` outlives the call.
        self.current(|api| unsafe {
            call!(api, hipStreamCreateWithFlags(&mut stream, api::NON_BLOCKING))
        })?;
        Ok(Handle(stream.0))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: by the trait's contract. Work already on the stream still runs.
        let _ = self.current(|api| unsafe { call!(api, hipStreamDestroy(api::Stream(stream.0))) });
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.current(|api| unsafe { call!(api, hipStreamSynchronize(api::Stream(stream.0))) })
    }

    unsafe fn follow(&self, stream: Handle, earlier: Handle) -> Result<()> {
        let mut event = api::Event(0);
        // SAFETY: by the trait's contract. A wait outlasts the destruction of its event.
        self.current(|api| unsafe {
            call!(api, hipEventCreate(&mut event))?;
            let waited = call!(api, hipEventRecord(event, api::Stream(earlier.0))).and_then(|()| {
                call!(api, hipStreamWaitEvent(api::Stream(stream.0), event, api::Flags(0)))
            });
            waited.and(call!(api, hipEventDestroy(event)))
        })
    }

    unsafe fn time(
        &self,
        stream: Handle,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let ([mut start, mut end], stream) = ([api::Event(0); 2], api::Stream(stream.0));
        let mut milliseconds = 0.0;
        // SAFETY: the stream is valid by the trait's contract; the events are made and destroyed
        // here, and destroying a null one only returns an error.
        self.current(|api| unsafe {
            let mut measure = || {
                call!(api, hipEventCreate(&mut start))?;
                call!(api, hipEventCreate(&mut end))?;
                call!(api, hipEventRecord(start, stream))?;
                work()?;
                call!(api, hipEventRecord(end, stream))?;
                call!(api, hipEventSynchronize(end))?;
                call!(api, hipEventElapsedTime(&mut milliseconds, start, end))
            };
            let result = measure();
            let _ = [start, end].map(|event| call!(api, hipEventDestroy(event)));
            result
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }

    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function> {
        let name =
            CString::new(kernel).map_err(|_| Error::argument("kernel", "holds a NUL character"))?;
        // The runtime may read the image until the module is unloaded, which is never.
        let image: &[u8] = binary.to_vec().leak();
        let (mut module, mut function, mut loaded) = (api::Module(0), api::Kernel(0), Ok(()));
        self.beside_capture(&mut || {
            // SAFETY: the image is whole by the trait's contract, and the name ends in NUL.
            loaded = self.current(|api| unsafe {
                call!(api, hipModuleLoadData(&mut module, image.as_ptr().cast()))?;
                call!(api, hipModuleGetFunction(&mut function, module, name.as_ptr()))
                    .inspect_err(|_| drop(call!(api, hipModuleUnload(module))))
            });
        });
        loaded.map(|()| Function { handle: Handle(function.0), shared_bytes })
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        function: Function,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let pointers: Option<Vec<*mut c_void>> = arguments.iter().map(Argument::pointer).collect();
        let mut pointers = pointers.filter(|_| grid.cluster == 1).ok_or_else(|| {
            Error::argument("kernel", "needs tensor maps or clusters, which AMD GPUs lack")
        })?;
        let (kernel, stream) = (api::Kernel(function.handle.0), api::Stream(stream.0));
        let (blocks, threads, shared) =
            (grid.blocks as u32, grid.threads as u32, function.shared_bytes);
        // SAFETY: by the trait's contract. The runtime copies the arguments before it returns.
        self.current(|api| unsafe {
            call!(
                api,
                hipModuleLaunchKernel(
                    kernel,
                    blocks,
                    grid.layers[0] as u32,
                    grid.layers[1] as u32,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    pointers.as_mut_ptr(),
                    ptr::null_mut()
                )
            )
        })
    }

    unsafe fn call_library(&self, stream: Handle, call: LibraryCall) -> Result<()> {
        self.current(|_| call(stream))
    }

    fn as_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.current(|_| {
            work();
            Ok(())
        })
    }

    fn beside_capture(&self, work: &mut dyn FnMut()) {
        let mut mode = api::RELAXED;
        // SAFETY: `mode` outlives the call. If it fails, `work` reports what the capture forbids.
        let mut exchange =
            || unsafe { call!(self.api, hipThreadExchangeStreamCaptureMode(&mut mode)) };
        let relaxed = exchange();
        work();
        let _ = relaxed.and_then(|()| exchange());
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let (stream, mut status) = (api::Stream(stream.0), api::NOT_CAPTURING);
        // SAFETY: by the trait's contract, and `status` outlives the call.
        self.current(|api| unsafe { call!(api, hipStreamIsCapturing(stream, &mut status)) })?;
        Ok(status != api::NOT_CAPTURING)
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.current(|api| unsafe {
            call!(api, hipStreamBeginCapture(api::Stream(stream.0), api::THREAD_LOCAL))
        })
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (mut recording, mut graph) = (api::Recording(0), api::Graph(0));
        // SAFETY: by the trait's contract. The executable graph does not need the recorded one.
        self.current(|api| unsafe {
            call!(api, hipStreamEndCapture(api::Stream(stream.0), &mut recording))?;
            let made = call!(api, hipGraphInstantiateWithFlags(&mut graph, recording, 0));
            call!(api, hipGraphDestroy(recording)).and(made)
        })?;
        Ok(Handle(graph.0))
    }

    unsafe fn replay(&self, graph: Handle, stream: Handle) -> Result<()> {
        // SAFETY: by the trait's contract.
        self.current(|api| unsafe {
            call!(api, hipGraphLaunch(api::Graph(graph.0), api::Stream(stream.0)))
        })
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: by the trait's contract.
        let _ = self.current(|api| unsafe { call!(api, hipGraphExecDestroy(api::Graph(graph.0))) });
    }
}
