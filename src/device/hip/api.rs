//! The part of the HIP runtime that is used, opened at run time.
//!
//! hip-sys needs ROCm to build and has no hipRTC, and cubecl-hip-sys fixes the ROCm version at
//! build time. A test checks every signature and constant here against ROCm's headers instead.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void},
    path::Path,
    sync::OnceLock,
};

use libloading::Library;

use crate::{Error, Result, locate};

/// Types that are only ever passed through, named as the header names them.
macro_rules! opaque {
    ($($name:ident($inside:ty) = $c_name:literal;)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub $inside);

        #[cfg(test)]
        impl super::tests::CType for $name {
            fn name() -> String {
                $c_name.into()
            }
        }
    )*

        #[cfg(test)]
        pub const SIZES: &[(&str, usize)] = &[$(($c_name, size_of::<$name>())),*];
    };
}

opaque! {
    Status(c_int) = "hipError_t";
    Attribute(c_int) = "hipDeviceAttribute_t";
    CopyKind(c_int) = "hipMemcpyKind";
    CaptureMode(c_int) = "hipStreamCaptureMode";
    CaptureStatus(c_int) = "hipStreamCaptureStatus";
    Stream(usize) = "hipStream_t";
    Event(usize) = "hipEvent_t";
    Module(usize) = "hipModule_t";
    Kernel(usize) = "hipFunction_t";
    Recording(usize) = "hipGraph_t";
    Graph(usize) = "hipGraphExec_t";
}

macro_rules! constants {
    ($($name:ident: $type:ident = $value:literal as $c_name:ident;)*) => {
        $(pub const $name: $type = $type($value);)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($c_name), $value)),*];
    };
}

/// An unsigned int of bits.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Flags(pub c_uint);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

constants! {
    SUCCESS: Status = 0 as hipSuccess;
    PEER_ALREADY_ENABLED: Status = 704 as hipErrorPeerAccessAlreadyEnabled;
    MAJOR: Attribute = 23 as hipDeviceAttributeComputeCapabilityMajor;
    MINOR: Attribute = 61 as hipDeviceAttributeComputeCapabilityMinor;
    MULTIPROCESSORS: Attribute = 63 as hipDeviceAttributeMultiprocessorCount;
    TO_DEVICE: CopyKind = 1 as hipMemcpyHostToDevice;
    TO_HOST: CopyKind = 2 as hipMemcpyDeviceToHost;
    WITHIN_DEVICE: CopyKind = 3 as hipMemcpyDeviceToDevice;
    THREAD_LOCAL: CaptureMode = 1 as hipStreamCaptureModeThreadLocal;
    RELAXED: CaptureMode = 2 as hipStreamCaptureModeRelaxed;
    NOT_CAPTURING: CaptureStatus = 0 as hipStreamCaptureStatusNone;
    NON_BLOCKING: Flags = 1 as hipStreamNonBlocking;
    LAZY_PEER_ACCESS: Flags = 1 as hipIpcMemLazyEnablePeerAccess;
    CACHED: Flags = 0 as hipDeviceMallocDefault;
    UNCACHED: Flags = 3 as hipDeviceMallocUncached;
    PORTABLE: Flags = 1 as hipHostMallocPortable;
    MAPPED: Flags = 2 as hipHostMallocMapped;
    REGISTER_MAPPED: Flags = 2 as hipHostRegisterMapped;
    COHERENT: Flags = 0x4000_0000 as hipHostMallocCoherent;
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// # Safety
            /// `library` is a HIP runtime that is never unloaded.
            unsafe fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the header's, as the tests show.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }

        /// Each function with its type in C.
        #[cfg(test)]
        pub fn signatures() -> Vec<(&'static str, String)> {
            use super::tests::CType;
            vec![$((stringify!($name), format!("{} (*)({})", <$result>::name(), <[String]>::join(&[$(<$argument>::name()),*], ", ")))),*]
        }
    };
}

functions! {
    hipGetErrorName(Status) -> *const c_char;
    hipGetErrorString(Status) -> *const c_char;
    hipGetDeviceCount(*mut c_int) -> Status;
    hipGetDevice(*mut c_int) -> Status;
    hipSetDevice(c_int) -> Status;
    hipDeviceGetName(*mut c_char, c_int, c_int) -> Status;
    hipDeviceGetAttribute(*mut c_int, Attribute, c_int) -> Status;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Status;
    hipDeviceEnablePeerAccess(c_int, Flags) -> Status;
    hipDeviceSynchronize() -> Status;
    hipGetLastError() -> Status;
    hipMalloc(*mut *mut c_void, usize) -> Status;
    hipExtMallocWithFlags(*mut *mut c_void, usize, Flags) -> Status;
    hipFree(*mut c_void) -> Status;
    hipHostMalloc(*mut *mut c_void, usize, Flags) -> Status;
    hipHostFree(*mut c_void) -> Status;
    hipHostRegister(*mut c_void, usize, Flags) -> Status;
    hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, Flags) -> Status;
    hipHostUnregister(*mut c_void) -> Status;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, CopyKind, Stream) -> Status;
    hipMemcpy2DAsync(*mut c_void, usize, *const c_void, usize, usize, usize, CopyKind, Stream) -> Status;
    hipMemsetAsync(*mut c_void, c_int, usize, Stream) -> Status;
    hipMemset2DAsync(*mut c_void, usize, c_int, usize, usize, Stream) -> Status;
    hipIpcGetMemHandle(*mut IpcHandle, *mut c_void) -> Status;
    hipIpcOpenMemHandle(*mut *mut c_void, IpcHandle, Flags) -> Status;
    hipIpcCloseMemHandle(*mut c_void) -> Status;
    hipStreamCreateWithFlags(*mut Stream, Flags) -> Status;
    hipStreamDestroy(Stream) -> Status;
    hipStreamSynchronize(Stream) -> Status;
    hipStreamWaitEvent(Stream, Event, Flags) -> Status;
    hipEventCreate(*mut Event) -> Status;
    hipEventRecord(Event, Stream) -> Status;
    hipEventSynchronize(Event) -> Status;
    hipEventElapsedTime(*mut f32, Event, Event) -> Status;
    hipEventDestroy(Event) -> Status;
    hipModuleLoadData(*mut Module, *const c_void) -> Status;
    hipModuleGetFunction(*mut Kernel, Module, *const c_char) -> Status;
    hipModuleUnload(Module) -> Status;
    hipModuleLaunchKernel(Kernel, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Stream, *mut *mut c_void, *mut *mut c_void) -> Status;
    hipThreadExchangeStreamCaptureMode(*mut CaptureMode) -> Status;
    hipStreamIsCapturing(Stream, *mut CaptureStatus) -> Status;
    hipStreamBeginCapture(Stream, CaptureMode) -> Status;
    hipStreamEndCapture(Stream, *mut Recording) -> Status;
    hipGraphInstantiateWithFlags(*mut Graph, Recording, c_ulonglong) -> Status;
    hipGraphDestroy(Recording) -> Status;
    hipGraphLaunch(Graph, Stream) -> Status;
    hipGraphExecDestroy(Graph) -> Status;
}

/// Calls a function of `api` and names it in the error.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}
pub(super) use call;

impl Api {
    /// The runtime that this process has loaded, as PyTorch's is, or else the machine's.
    pub fn installed() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let open = || {
            let path = locate::loaded_hip()
                .or_else(|| locate::library(&["libamdhip64.so.7", "libamdhip64.so.6"]));
            Self::open(&path.ok_or_else(|| {
                Error::Unavailable(
                    "no HIP runtime was found (libamdhip64.so); AMD GPUs need ROCm 6 or later"
                        .into(),
                )
            })?)
        };
        API.get_or_init(open).as_ref().map_err(Error::clone)
    }

    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: the file is a HIP runtime, whose initialisers have no preconditions. It is leaked.
        let opened = unsafe {
            Library::new(path).and_then(|library| Self::of(Box::leak(Box::new(library))))
        };
        opened.map_err(|error| {
            Error::Unavailable(format!(
                "{} does not load ({error}); AMD GPUs need ROCm 6 or later",
                path.display()
            ))
        })
    }

    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // From ROCm 7 on it would otherwise stay, and PyTorch's next launch would raise it again.
        // SAFETY: the call has no preconditions.
        unsafe { (self.hipGetLastError)() };
        // SAFETY: both give a static string for any status.
        let [words, name] = [self.hipGetErrorString, self.hipGetErrorName]
            .map(|get| unsafe { CStr::from_ptr(get(status)) }.to_string_lossy());
        Err(Error::Device { call, message: format!("{words} ({name})") })
    }
}
