//! Finding the CUDA driver, and calling it without panics.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::{self, CUresult};

use crate::{Error, Result};

/// The first with tensor maps and graphs of overlapping kernels.
const OLDEST_DRIVER: u32 = 12030;

/// Calls a driver function and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::device::cuda::driver;
        // cudarc panics on a missing symbol, as a stub or a damaged installation may have.
        static PRESENCE: std::sync::OnceLock<$crate::Result<()>> = std::sync::OnceLock::new();
        match PRESENCE.get_or_init(|| driver::find(stringify!($function))) {
            Ok(()) => driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*)),
            Err(lack) => Err(lack.clone()),
        }
    }};
}
pub(super) use call;

/// Only once the library is known to be present.
pub(super) fn find(function: &str) -> Result<()> {
    // SAFETY: the library's initialisers have no preconditions, and the symbol is not used.
    let found = unsafe { sys::culib().get::<*const ()>(function.as_bytes()) };
    found.map(drop).map_err(|_| {
        Error::Unavailable(format!("the NVIDIA driver's libcuda.so lacks {function}; install a whole driver for CUDA 12.3 or later"))
    })
}

pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    if find("cuGetErrorString").and(find("cuGetErrorName")).is_err() {
        return Err(Error::Device { call, message: format!("{status:?}") });
    }
    let text = |get: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver is loaded, as it has just failed. It gives a static string or null.
        unsafe {
            get(status, &mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    };
    let message = format!("{} ({})", text(sys::cuGetErrorString), text(sys::cuGetErrorName));
    Err(Error::Device { call, message })
}

/// The driver's CUDA version as 1000 major + 10 minor. This neither starts the driver nor makes a
/// context, so the process can still fork.
pub(crate) fn version() -> Result<u32> {
    static VERSION: OnceLock<Result<u32>> = OnceLock::new();
    let read = || {
        let mut version = 0;
        // SAFETY: the driver's initialisers have no preconditions, and `version` outlives the call.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::Unavailable(
                    "no NVIDIA driver was found (libcuda.so.1); install one for CUDA 12.3 or later"
                        .into(),
                ));
            }
            call!(cuDriverGetVersion(&mut version))?;
        }
        match version as u32 {
            version @ OLDEST_DRIVER.. => Ok(version),
            old => Err(Error::Unavailable(format!(
                "the NVIDIA driver is for CUDA {}; install one for 12.3 or later",
                version_name(old)
            ))),
        }
    };
    VERSION.get_or_init(read).clone()
}

pub(crate) fn version_name(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Starts the driver and counts its devices.
pub(crate) fn device_count() -> Result<u32> {
    version()?;
    let mut count = 0;
    // SAFETY: the driver is present and `count` outlives the call.
    let started = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
    started
        .map_err(|error| Error::Unavailable(format!("the NVIDIA driver offers no GPU: {error}")))?;
    Ok(count as u32)
}
