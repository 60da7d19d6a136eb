//! Runs a GPU kernel's LLVM bitcode on the CPU, with each GPU thread as a fiber.
//!
//! `lower` turns the bitcode into host code in which every memory access and every GPU instruction
//! calls back into `machine`. `models` says what each instruction does. Warpsmith opens this
//! library at run time, as it does a vendor's; docs/emulator.md says what it can and cannot show.

#[path = "../../src/device/emulator/abi.rs"]
mod abi;
mod fiber;
#[path = "../../src/fp8.rs"]
mod fp8;
mod lower;
mod machine;
mod memory;
mod models;
mod nccl;
mod provenance;
mod races;
mod site;
mod stacks;

use std::{
    ffi::{CStr, c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use self::lower::Kernel;

/// Why a kernel cannot be loaded or run.
type Fault = String;
type Result<T, E = Fault> = std::result::Result<T, E>;

/// Read before anything else is trusted.
#[unsafe(no_mangle)]
pub static WARPSMITH_EMULATOR_VERSION: u32 = abi::VERSION;

const _: (abi::Load, abi::Run) = (warpsmith_emulator_load, warpsmith_emulator_run);

/// Gives `work`'s value, or writes down why there is none.
fn reporting<T>(message: &mut abi::Message, work: impl FnOnce() -> Result<T>) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err("it has a bug, and panicked".into()));
    let write = |fault: &Fault| {
        message.fill(0);
        let room = message.len() - 1;
        message[..room]
            .iter_mut()
            .zip(fault.bytes())
            .for_each(|(slot, byte)| *slot = byte as c_char);
    };
    result.inspect_err(write).ok()
}

/// See `abi::Load`.
///
/// # Safety
/// `bitcode` is readable, the strings end in NUL, and `message` is writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpsmith_emulator_load(
    bitcode: abi::Region,
    kernel: *const c_char,
    target: *const c_char,
    message: *mut abi::Message,
) -> *const c_void {
    // SAFETY: the caller vouches for all four.
    let (bitcode, [kernel, target], message) = unsafe {
        let bitcode = slice::from_raw_parts(bitcode.address as *const u8, bitcode.bytes as usize);
        (
            bitcode,
            [kernel, target].map(|text| CStr::from_ptr(text).to_string_lossy()),
            &mut *message,
        )
    };
    let load = || {
        lower::compile(bitcode, &kernel, &target)
            .map_err(|fault| format!("kernel {kernel}: {fault}"))
    };
    reporting(message, load).map_or(ptr::null(), |kernel| Box::into_raw(Box::new(kernel)).cast())
}

/// See `abi::Run`.
///
/// # Safety
/// `kernel` came from `warpsmith_emulator_load`, all that `launch` names is alive, and `message`
/// is writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpsmith_emulator_run(
    kernel: *const c_void,
    launch: *const abi::Launch,
    message: *mut abi::Message,
) -> bool {
    // SAFETY: the caller vouches for all three, and for the launch's arrays and regions.
    unsafe {
        let (kernel, launch) = (&*kernel.cast::<Kernel>(), &*launch);
        let arguments = slice::from_raw_parts(launch.arguments, launch.argument_count);
        let regions = slice::from_raw_parts(launch.regions, launch.region_count);
        let teams = slice::from_raw_parts(launch.teams, launch.team_count);
        let tensors = slice::from_raw_parts(launch.tensors, launch.tensor_count);
        let run = || {
            fiber::run(kernel, launch, arguments, (regions, teams, tensors))
                .map_err(|fault| format!("kernel {}: {fault}", kernel.name))
        };
        reporting(&mut *message, run).is_some()
    }
}
