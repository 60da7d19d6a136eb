//! Which device a tensor's place stands for: a GPU, the emulator, or an imaginary one.

use std::{
    cell::Cell,
    sync::{OnceLock, PoisonError, RwLock},
};

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::Device;

use crate::{Object, dlpack::with_layout, to_python};

// DLPack's kinds of device.
pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const ROCM: i32 = 10;

/// What CPU tensors run on, if anything.
static EMULATOR: RwLock<Option<&'static Device>> = RwLock::new(None);

thread_local! {
    /// What all of this thread's tensors are taken to be on, if anything.
    static IMAGINED: Cell<Option<&'static Device>> = const { Cell::new(None) };
    /// The same for a real device, on which ops then only load their kernels.
    static PRELOADED: Cell<Option<&'static Device>> = const { Cell::new(None) };
}

/// Other threads may still be using the last such device, so each is kept.
fn kept(device: Device) -> Option<&'static Device> {
    static OPEN: [OnceLock<Device>; 32] = [const { OnceLock::new() }; 32];
    let mut slots = OPEN.iter().map(|slot| slot.get_or_init(|| device.clone()));
    slots.find(|open| open.to_string() == device.to_string())
}

#[pyfunction]
pub fn emulate(target: Option<&str>) -> PyResult<()> {
    let device = target.map(Device::emulator).transpose().map_err(to_python)?;
    *EMULATOR.write().unwrap_or_else(PoisonError::into_inner) = device.and_then(kept);
    Ok(())
}

/// Gives the target that was imagined before.
#[pyfunction]
pub fn imagine(target: Option<&str>) -> PyResult<Option<&'static str>> {
    let device = target.map(Device::imaginary).transpose().map_err(to_python)?;
    Ok(IMAGINED.replace(device.and_then(kept)).map(Device::target_name))
}

/// Until it is called with `None`, this thread's ops only load kernels, on the device of `like`.
#[pyfunction]
pub fn preload_on(like: Option<Object<'_>>) -> PyResult<()> {
    let device_of = |like| with_layout("device", &like, |it| at("device", it.kind, it.ordinal));
    PRELOADED.set(like.map(device_of).transpose()?);
    Ok(())
}

pub fn is_preloading() -> bool {
    PRELOADED.get().is_some()
}

/// Whether work on such a place goes on one of the framework's streams.
pub fn has_streams(kind: i32) -> bool {
    kind != CPU && IMAGINED.get().is_none() && !is_preloading()
}

/// GPUs are remembered here, to keep the library's lock off the hot path.
pub fn at(name: &str, kind: i32, ordinal: u32) -> PyResult<&'static Device> {
    static OPEN: [[OnceLock<Device>; 256]; 2] = [const { [const { OnceLock::new() }; 256] }; 2];
    let refuse =
        |place: &str| PyValueError::new_err(format!("{name}: must be on a GPU, not on {place}"));
    match (IMAGINED.get().or(PRELOADED.get()), kind) {
        (Some(device), _) => return Ok(device),
        (_, CPU) => {
            return EMULATOR
                .read()
                .unwrap_or_else(PoisonError::into_inner)
                .ok_or_else(|| refuse("cpu"));
        }
        (_, CUDA | ROCM) => {}
        _ => return Err(refuse("meta")),
    }
    let slot = OPEN[usize::from(kind == ROCM)]
        .get(ordinal as usize)
        .ok_or_else(|| refuse("that device"))?;
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    let device = if kind == ROCM { Device::hip(ordinal) } else { Device::cuda(ordinal) };
    device.map(|device| slot.get_or_init(|| device)).map_err(to_python)
}
