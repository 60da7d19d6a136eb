//! NVRTC and hipRTC, which have the same interface, opened by path.
//!
//! cudarc's own loader takes whichever library the dynamic linker finds by name. That could differ
//! from the one whose fingerprint goes into the cache, so only its bindings are used.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs,
    path::Path,
    ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use libloading::Library;

use super::found::Kind;
use crate::{platform::Output, template::Source};

/// A result is a number, since hipRTC and later releases have more than cudarc's enum.
type Status = c_int;
const SUCCESS: Status = nvrtcResult::NVRTC_SUCCESS as Status;
type Strings = *const *const c_char;

/// Names the type of a library's function, which must be that of cudarc's bindings to nvrtc.h.
macro_rules! signatures {
    ($($name:ident $arguments:tt as $($binding:ident),+;)*) => {$(
        type $name = unsafe extern "C" fn $arguments -> Status;
        $(const _: unsafe fn $arguments -> nvrtcResult = sys::$binding;)+
    )*};
}

signatures! {
    Version(*mut c_int, *mut c_int) as nvrtcVersion;
    Create(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) as nvrtcCreateProgram;
    Compile(nvrtcProgram, c_int, Strings) as nvrtcCompileProgram;
    Destroy(*mut nvrtcProgram) as nvrtcDestroyProgram;
    GetSize(nvrtcProgram, *mut usize) as nvrtcGetProgramLogSize, nvrtcGetCUBINSize;
    GetBytes(nvrtcProgram, *mut c_char) as nvrtcGetProgramLog, nvrtcGetCUBIN;
}

/// The compile is given up once this returns 1.
type FlowCallback = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

#[derive(Clone, Copy)]
pub(super) struct Rtc {
    pub version: (u32, u32),
    create: Create,
    compile: Compile,
    destroy: Destroy,
    log: (GetSize, GetBytes),
    code: (GetSize, GetBytes),
    /// Only hipRTC has it.
    bitcode: Option<(GetSize, GetBytes)>,
    /// NVRTC has it from 12.8 on. cudarc has no binding for it.
    set_flow_callback:
        Option<unsafe extern "C" fn(nvrtcProgram, FlowCallback, *mut c_void) -> Status>,
}

impl Rtc {
    pub fn open(kind: Kind, path: &Path) -> Result<Self, String> {
        // SAFETY: the file is a vendor's library, whose initialisers have no preconditions. Each
        // symbol is given the type that its header declares, and stays valid as nothing is unloaded.
        unsafe {
            let open =
                |path: &Path| Library::new(path).map(|library| &*Box::leak(Box::new(library)));
            let library = open(path).map_err(|error| with_source(&error))?;
            let (prefix, code) =
                if kind == Kind::Nvrtc { ("nvrtc", "CUBIN") } else { ("hiprtc", "Code") };
            macro_rules! symbol {
                ($name:literal) => {
                    *library
                        .get(format!("{prefix}{}", format!($name)))
                        .map_err(|error| with_source(&error))?
                };
            }
            let get_version: Version = symbol!("Version");
            let (mut major, mut minor) = (0, 0);
            get_version(&mut major, &mut minor);

            // NVRTC asks for its builtins by bare name, which finds them once they are loaded.
            let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
            if fs::exists(&builtins).unwrap_or(false) {
                open(&builtins).map_err(|error| with_source(&error))?;
            }
            Ok(Self {
                version: (major as u32, minor as u32),
                create: symbol!("CreateProgram"),
                compile: symbol!("CompileProgram"),
                destroy: symbol!("DestroyProgram"),
                log: (symbol!("GetProgramLogSize"), symbol!("GetProgramLog")),
                code: (symbol!("Get{code}Size"), symbol!("Get{code}")),
                set_flow_callback: library.get("nvrtcSetFlowCallback").ok().map(|it| *it),
                bitcode: if kind == Kind::Nvrtc {
                    None
                } else {
                    Some((symbol!("GetBitcodeSize"), symbol!("GetBitcode")))
                },
            })
        }
    }

    /// The code and the compiler's log, or the log alone if it failed.
    pub fn compile(
        &self,
        source: &Source,
        options: &[String],
        output: Output,
        is_abandoned: &AtomicBool,
    ) -> Result<(Vec<u8>, String), String> {
        let main = CStrings::new([&source.text, &source.file])?;
        let names = CStrings::new(source.headers.keys())?;
        let headers = CStrings::new(source.headers.values())?;
        let options = CStrings::new(options)?;

        let mut program: nvrtcProgram = ptr::null_mut();
        // SAFETY: every string ends in NUL, they and the flag outlive the calls, the counts are the arrays'
        // lengths, buffers have the size that the library asks for, and the program is destroyed once.
        unsafe {
            let [text, file] = [main.pointers[0], main.pointers[1]];
            let status =
                (self.create)(&mut program, text, file, names.count(), headers.all(), names.all());
            if status != SUCCESS {
                return Err(format!("creating the program failed with status {status}"));
            }
            if let Some(set) = self.set_flow_callback {
                set(program, read_flag, ptr::from_ref(is_abandoned).cast_mut().cast());
            }
            let status = (self.compile)(program, options.count(), options.all());
            let fetch = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0u8; size];
                if size > 0 && get_bytes(program, bytes.as_mut_ptr().cast()) != SUCCESS {
                    bytes.clear();
                }
                bytes
            };
            let log =
                String::from_utf8_lossy(&fetch(self.log)).trim_end_matches(['\0', '\n']).to_owned();
            let code = if status == SUCCESS {
                fetch(self.bitcode.filter(|_| output == Output::Bitcode).unwrap_or(self.code))
            } else {
                Vec::new()
            };
            (self.destroy)(&mut program);
            match (code.is_empty(), log.is_empty()) {
                (false, _) => Ok((code, log)),
                (true, false) => Err(log),
                (true, true) => {
                    Err(format!("the compiler gave no code and no log (status {status})"))
                }
            }
        }
    }
}

/// # Safety
/// `flag` points to an `AtomicBool`.
unsafe extern "C" fn read_flag(flag: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed).into()
}

/// The loader's own words are in the error's source.
fn with_source(error: &dyn std::error::Error) -> String {
    error.source().map_or(error.to_string(), ToString::to_string)
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a String>) -> Result<Self, String> {
        let owned: Result<Vec<CString>, _> =
            strings.into_iter().map(|text| CString::new(text.as_str())).collect();
        let owned = owned.map_err(|_| "the source holds a NUL character")?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn all(&self) -> Strings {
        self.pointers.as_ptr()
    }
}
