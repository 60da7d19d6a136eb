use std::{
    env,
    ffi::{c_char, c_void},
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    thread,
};

use super::{
    Hip,
    api::{self, Api},
};
use crate::{Result, device::sharing::Sharing};

/// A type's name in C.
pub trait CType {
    fn name() -> String;
}

macro_rules! c_types {
    ($($type:ty = $name:literal),*) => {$(
        impl CType for $type {
            fn name() -> String {
                $name.into()
            }
        }
    )*};
}

c_types!(
    c_void = "void",
    c_char = "char",
    i32 = "int",
    u32 = "unsigned",
    u64 = "unsigned long long",
    usize = "size_t",
    f32 = "float"
);
c_types!(api::Flags = "unsigned", api::IpcHandle = "hipIpcMemHandle_t");

impl<T: CType> CType for *mut T {
    fn name() -> String {
        format!("{}*", T::name())
    }
}

impl<T: CType> CType for *const T {
    fn name() -> String {
        format!("const {}*", T::name())
    }
}

/// Compiles C++ against ROCm's headers, which `make setup` installs.
fn compile(source: &Path, options: &[&str], output: &Path) {
    let headers = Path::new(env!("CARGO_MANIFEST_DIR")).join(".toolchain/rocm/include");
    let mut command = Command::new(env!("WARPSMITH_TEST_CXX"));
    command
        .args(["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-isystem"])
        .arg(headers)
        .args(options)
        .arg(source)
        .arg("-o")
        .arg(output);
    let done = command.output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
}

pub fn stand_in(ordinal: u32) -> Result<Hip> {
    static API: LazyLock<Api> = LazyLock::new(|| {
        let folder = tempfile::tempdir().unwrap();
        let source = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/data/hip_stand_in.cpp");
        compile(&source, &["-shared", "-fPIC", "-Wl,-Bsymbolic"], &folder.path().join("libhip.so"));
        Api::open(&folder.path().join("libhip.so")).unwrap()
    });
    Hip::open_with(&API, ordinal)
}

#[test]
fn signatures_constants_and_sizes_are_those_of_rocms_headers() {
    let mut source = String::from("#include <hip/hip_runtime_api.h>\n");
    for (name, signature) in api::signatures() {
        source +=
            &format!("using {name}_type = {signature};\n{name}_type {name}_pointer = {name};\n");
    }
    for (name, value) in api::CONSTANTS {
        source += &format!("static_assert({name} == {value});\n");
    }
    for (name, size) in
        api::SIZES.iter().chain(&[("hipIpcMemHandle_t", size_of::<api::IpcHandle>())])
    {
        source += &format!("static_assert(sizeof({name}) == {size});\n");
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("api.cpp"), source).unwrap();
    compile(&folder.path().join("api.cpp"), &["-c"], &folder.path().join("api.o"));
}

/// It runs again in a child, as other tests load a C++ library that is too old for this runtime.
#[test]
fn the_real_runtime_has_every_function() {
    if env::var_os("RUNS_ALONE").is_some() {
        Api::installed().unwrap();
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).env("RUNS_ALONE", "1");
    let report = String::from_utf8_lossy(&child.output().unwrap().stdout).into_owned();
    assert!(report.contains(" 1 passed"), "{report}");
}

#[test]
fn ranks_share_memory_within_a_process_and_between_processes() {
    let (first, second) = (stand_in(0).unwrap(), stand_in(1).unwrap());
    assert_ne!(first.link().unwrap().gpu, second.link().unwrap().gpu);
    // The stand-in fills uncached memory with ones.
    for is_coherent in [false, true] {
        let (own, mut ticket) = first.create_shared(64, is_coherent).unwrap();
        // SAFETY: the stand-in's memory is the host's.
        assert_eq!(unsafe { *(own.address as *const u8) }, u8::from(is_coherent));
        assert_eq!(second.map_shared(&ticket, 64).unwrap().address, own.address);

        // As from another process. The stand-in refuses a handle that is open already.
        ticket.bytes[64] ^= 1;
        let opened = second.map_shared(&ticket, 64).unwrap();
        assert_eq!(opened.address, own.address);
        let refusal = second.map_shared(&ticket, 64).err().unwrap().to_string();
        assert!(refusal.contains("same process id"), "{refusal}");
        // SAFETY: the call has no preconditions.
        assert!(unsafe { (second.api.hipGetLastError)() } == api::SUCCESS, "an error was left set");
        drop(opened);
        second.map_shared(&ticket, 64).unwrap();
    }
    assert_ne!(first.host_words().unwrap().address, 0);
}
