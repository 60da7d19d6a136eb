//! What the library and the emulator say to each other. Both compile this file.

use std::ffi::{c_char, c_void};

/// Changes whenever anything here does, or the library's other functions.
pub const VERSION: u32 = 7;

/// Room for an error's text and its closing NUL.
pub type Message = [c_char; 1024];

/// Memory that a launch may touch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Region {
    pub address: u64,
    pub bytes: u64,
}

/// A tensor argument, for reports on users' kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tensor {
    /// Which argument it is, and where in that its address lies.
    pub argument: usize,
    pub address_offset: usize,
    pub region: Region,
    /// It has the last so many dimensions. A view has none, as its shape is not known.
    pub rank: usize,
    pub shape: [u64; 4],
    pub strides: [u64; 4],
}

/// Multicast addresses, and where the ranks' copies start. A zero ends the copies.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Team {
    pub addresses: Region,
    pub copies: [u64; 16],
}

/// What a kernel's opaque `TensorMap` holds on the emulator. All zero if the launch has none.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct TensorMap {
    pub address: u64,
    pub element_bytes: u64,
    /// Columns, rows and batches.
    pub extents: [u64; 3],
    /// Bytes between rows and between batches.
    pub pitches: [u64; 2],
    pub box_row_bytes: u64,
    pub box_rows: u64,
    pub box_batches: u64,
    pub is_swizzled: bool,
    pub pads_codes: bool,
}

#[derive(Debug)]
#[repr(C)]
pub struct Launch {
    pub blocks: u32,
    /// The blocks along each axis. The first changes fastest.
    pub extents: [u32; 3],
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
    /// The most that a block may have, with what the kernel declares.
    pub shared_limit: u32,
    /// Blocks that run at one time; later ones start as these end.
    pub resident_blocks: u32,
    /// Shuffles the schedule.
    pub seed: u64,
    /// Where each argument lies, and its size.
    pub arguments: *const Region,
    pub argument_count: usize,
    pub regions: *const Region,
    pub region_count: usize,
    pub teams: *const Team,
    pub team_count: usize,
    pub tensors: *const Tensor,
    pub tensor_count: usize,
    /// Asked now and then, on the launch's thread. True ends the launch with a fault.
    pub is_interrupted: extern "C" fn() -> bool,
}

/// Compiles a kernel's bitcode for the host. Gives null and a message if it cannot. The strings
/// end in NUL, and the result lives as long as the process.
pub type Load = unsafe extern "C" fn(
    bitcode: Region,
    kernel: *const c_char,
    target: *const c_char,
    message: *mut Message,
) -> *const c_void;

/// Runs a loaded kernel to its end. Gives false and a message if it goes wrong.
pub type Run = unsafe extern "C" fn(
    kernel: *const c_void,
    launch: *const Launch,
    message: *mut Message,
) -> bool;
