//! Reads a framework's tensors without linking to the framework.
//!
//! PyTorch 2.10 and later offer DLPack's C exchange table, which gives a tensor's layout and the
//! current stream without a Python call. Older ones, and other producers, go through `warpsmith._dlpack`.

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
    sync::OnceLock,
};

use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyType};
use warpsmith::DType;

use crate::{
    calls::intern,
    devices::{CPU, CUDA, ROCM},
};

/// `DLTensor` of dlpack.h.
#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLPackExchangeAPI` of dlpack.h, major version 1.
#[repr(C)]
struct Exchange {
    major: u32,
    minor: u32,
    /// A link to older tables, and three functions.
    unused: [usize; 4],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int>,
    current_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

/// The table of a tensor's type. Those of the first few types are remembered.
fn exchange(tensor: &Bound<'_, PyAny>) -> Option<&'static Exchange> {
    // Each type is kept alive, so that no other can come to have its address.
    static KNOWN: [OnceLock<(Py<PyType>, &Exchange)>; 8] = [const { OnceLock::new() }; 8];
    let mut known = KNOWN.iter().map_while(OnceLock::get);
    if let Some((_, table)) = known.find(|(kind, _)| kind.as_ptr() == tensor.get_type_ptr().cast())
    {
        return Some(table);
    }
    let table = exchange_of(&tensor.get_type())?;
    if let Some(free) = KNOWN.iter().find(|slot| slot.get().is_none()) {
        free.get_or_init(|| (tensor.get_type().unbind(), table));
    }
    Some(table)
}

fn exchange_of(kind: &Bound<'_, PyType>) -> Option<&'static Exchange> {
    let capsule = kind.getattr(intern!(kind.py(), "__dlpack_c_exchange_api__")).ok()?;
    let name = c"dlpack_exchange_api".as_ptr();
    // SAFETY: a capsule of this name holds a table that lives as long as the process and starts
    // with its version, which is read before the rest is trusted.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
            return None;
        }
        let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name);
        (*table.cast::<u32>() == 1).then(|| &*table.cast::<Exchange>())
    }
}

pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(exchange(object).is_some() || object.hasattr(intern!(object.py(), "__dlpack__"))?)
}

/// A tensor, before its device and rank have been accepted.
pub struct Layout<'a> {
    pub kind: i32,
    pub ordinal: u32,
    pub address: u64,
    pub dtype: DType,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
}

impl DlTensor {
    /// `None` if its type or its device is of no use here. `dense` has room for strides.
    ///
    /// # Safety
    /// A producer has filled it in, and keeps its shape and strides alive.
    unsafe fn layout<'a>(&'a self, dense: &'a mut Vec<i64>) -> Option<Layout<'a>> {
        let list = |values: *const i64| match values.is_null() {
            true => &[][..],
            // SAFETY: each list has `rank` entries.
            false => unsafe { slice::from_raw_parts(values, self.rank as usize) },
        };
        let (shape, mut strides) = (list(self.shape), list(self.strides));
        // Older producers leave out the strides of a contiguous tensor.
        if strides.is_empty() {
            dense.extend((1..=shape.len()).map(|next| shape[next..].iter().product::<i64>()));
            strides = dense;
        }
        Some(Layout {
            kind: Some(self.device_type).filter(|kind| matches!(*kind, CPU | CUDA | ROCM))?,
            ordinal: self.device_id as u32,
            address: self.data as u64 + self.byte_offset,
            dtype: dtype(self)?,
            shape,
            strides,
        })
    }
}

/// Gives `then` the layout of a tensor of a supported type and device, or explains why it is not one.
pub fn with_layout<T>(
    name: &str,
    tensor: &Bound<'_, PyAny>,
    then: impl FnOnce(Layout<'_>) -> PyResult<T>,
) -> PyResult<T> {
    if let Some(describe) = exchange(tensor).and_then(|table| table.describe) {
        // SAFETY: zeros are a valid DLTensor. The table belongs to this tensor's type, and on
        // success the shape and strides have `rank` entries and live until Python code runs again.
        unsafe {
            let mut raw: DlTensor = std::mem::zeroed();
            if describe(tensor.as_ptr(), &mut raw) != 0 {
                // The slow way below gives a message that names the argument.
                ffi::PyErr_Clear();
            } else if let Some(layout) = raw.layout(&mut Vec::new()) {
                return then(layout);
            }
        }
    }
    let capsule =
        helpers(tensor.py())?.call_method1(intern!(tensor.py(), "export"), (name, tensor))?;
    if !capsule.is_none() {
        let mut dense = Vec::new();
        // SAFETY: a capsule of this name holds a DLTensor that lives as long as the capsule does.
        // The memory is not a copy, so it lives as long as the tensor.
        let layout = unsafe {
            let raw = ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor".as_ptr());
            raw.cast::<DlTensor>()
                .as_ref()
                .ok_or_else(|| PyErr::fetch(tensor.py()))?
                .layout(&mut dense)
        };
        return then(layout.ok_or_else(|| {
            let dtype = tensor.getattr("dtype").map_or("this".into(), |dtype| dtype.to_string());
            PyValueError::new_err(format!(
                "{name}: has a dtype ({dtype}) or device that is not supported"
            ))
        })?);
    }
    let described = helpers(tensor.py())?.call_method1("describe", (name, tensor))?;
    let (kind, ordinal, address, dtype, shape, strides): (
        i32,
        u32,
        u64,
        String,
        Vec<i64>,
        Vec<i64>,
    ) = described.extract()?;
    let dtype =
        dtype.parse().map_err(|error| PyValueError::new_err(format!("{name}: its {error}")))?;
    then(Layout { kind, ordinal, address, dtype, shape: &shape, strides: &strides })
}

fn dtype(raw: &DlTensor) -> Option<DType> {
    match (raw.type_code, raw.type_bits, raw.type_lanes) {
        (0, 8, 1) => Some(DType::Int8),
        (0, 16, 1) => Some(DType::Int16),
        (0, 32, 1) => Some(DType::Int32),
        (0, 64, 1) => Some(DType::Int64),
        (1, 8, 1) => Some(DType::Uint8),
        (1, 32, 1) => Some(DType::Uint32),
        (2, 16, 1) => Some(DType::Fp16),
        (2, 32, 1) => Some(DType::Fp32),
        (4, 16, 1) => Some(DType::Bf16),
        (6, 8, 1) => Some(DType::Bool),
        (10, 8, 1) => Some(DType::E4m3fn),
        (11, 8, 1) => Some(DType::E4m3fnuz),
        (12, 8, 1) => Some(DType::E5m2),
        (14, 8, 1) => Some(DType::E8m0),
        _ => None,
    }
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "warpsmith._dlpack"))
}

/// The handle of the stream that `tensor`'s framework is using on a GPU.
pub fn current_stream(tensor: &Bound<'_, PyAny>, kind: i32, ordinal: u32) -> PyResult<usize> {
    let mut handle = ptr::null_mut();
    match exchange(tensor).and_then(|table| table.current_stream) {
        // SAFETY: the function writes one pointer, and sets a Python error if it fails.
        Some(current) => match unsafe { current(kind, ordinal as i32, &mut handle) } {
            0 => Ok(handle as usize),
            _ => Err(PyErr::fetch(tensor.py())),
        },
        None => helpers(tensor.py())?.call_method1("current_stream", (ordinal,))?.extract(),
    }
}
