//! Reads a framework's tensors without linking to the framework.
//!
//! PyTorch 2.10 and later offer DLPack's C exchange table, which gives a tensor's layout and the
//! current stream without a Python call. Older ones, and other producers, go through `warpsmith._torch`.

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
    sync::OnceLock,
};

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    ffi, intern,
    prelude::*,
    types::{PyTuple, PyType},
};
use warpsmith::{DType, Device, Operand, Stream, TensorView, mxfp4};

use crate::{
    devices::{self, CPU, CUDA, ROCM},
    to_python,
};

const MAX_RANK: usize = 3;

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

/// A tensor, before its device and rank have been accepted.
struct Layout<'a> {
    kind: i32,
    ordinal: u32,
    address: u64,
    dtype: DType,
    shape: &'a [i64],
    strides: &'a [i64],
}

impl Layout<'_> {
    fn device(&self, name: &str) -> PyResult<&'static Device> {
        devices::at(name, self.kind, self.ordinal)
    }

    fn view<'py>(&self, name: &str) -> PyResult<TensorView<'py>> {
        let rank = self.shape.len();
        if rank > MAX_RANK || self.strides.len() != rank {
            return Err(PyValueError::new_err(format!(
                "{name}: may have {MAX_RANK} dimensions, not {rank}"
            )));
        }
        let sizes = |values: &[i64]| -> [usize; MAX_RANK] {
            // A negative stride becomes one that no address space can hold, and is refused.
            std::array::from_fn(|axis| values.get(axis).map_or(0, |&value| value as usize))
        };
        let (shape, strides) = (sizes(self.shape), sizes(self.strides));
        // SAFETY: the framework vouches for the memory. The tensor lives through the call, and its
        // allocator reuses memory only in the order of the current stream, where the work goes.
        let view = unsafe {
            self.device(name)?.view(self.address, self.dtype, &shape[..rank], &strides[..rank])
        };
        view.map_err(|error| PyValueError::new_err(format!("{name}: its {error}")))
    }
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
fn with_layout<T>(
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
        (0, 32, 1) => Some(DType::Int32),
        (0, 64, 1) => Some(DType::Int64),
        (1, 8, 1) => Some(DType::Uint8),
        (2, 16, 1) => Some(DType::Fp16),
        (2, 32, 1) => Some(DType::Fp32),
        (4, 16, 1) => Some(DType::Bf16),
        (10, 8, 1) => Some(DType::E4m3fn),
        (11, 8, 1) => Some(DType::E4m3fnuz),
        _ => None,
    }
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "warpsmith._torch"))
}

/// For a tensor that something else keeps alive.
pub fn lasting_view(name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<TensorView<'static>> {
    with_layout(name, tensor, |layout| layout.view(name))
}

pub fn view<'py>(name: &str, tensor: &Bound<'py, PyAny>) -> PyResult<TensorView<'py>> {
    with_layout(name, tensor, |layout| layout.view(name))
}

/// A contiguous tensor of any shape, as a vector. Bytes can be taken as another `dtype` of that size.
pub fn flat_view<'py>(
    name: &str,
    tensor: &Bound<'py, PyAny>,
    dtype: Option<DType>,
) -> PyResult<TensorView<'py>> {
    with_layout(name, tensor, |layout| {
        let Layout { shape, strides, .. } = layout;
        let count: i64 = shape.iter().product();
        let follows = |size: i64, (&extent, &stride): (&i64, &i64)| {
            (extent == 1 || stride == size).then_some(size * extent)
        };
        if count > 0 && shape.iter().zip(strides).rev().try_fold(1, follows).is_none() {
            let rule =
                format!("must be contiguous, not of shape {shape:?} with strides {strides:?}");
            return Err(PyValueError::new_err(format!("{name}: {rule}")));
        }
        let dtype = dtype.unwrap_or(layout.dtype);
        if dtype != layout.dtype && (layout.dtype, dtype.size()) != (DType::Uint8, 1) {
            let rule = format!(
                "must be uint8 to stand for a type of one byte, not {} for {dtype}",
                layout.dtype
            );
            return Err(PyValueError::new_err(format!("{name}: {rule}")));
        }
        Layout { dtype, shape: &[count], strides: &[1], ..layout }.view(name)
    })
}

pub fn optional_view<'py>(
    name: &str,
    tensor: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<TensorView<'py>>> {
    tensor.map(|tensor| view(name, tensor)).transpose()
}

/// The values of a tensor or of a (values, scales) pair, and the scales.
fn split<'py>(
    name: &str,
    operand: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Option<Bound<'py, PyAny>>)> {
    match operand.cast::<PyTuple>() {
        Err(_) => Ok((operand.clone(), None)),
        Ok(pair) if pair.len() == 2 => Ok((pair.get_item(0)?, Some(pair.get_item(1)?))),
        Ok(other) => Err(PyTypeError::new_err(format!(
            "{name}: must be a tensor or a (values, scales) pair, not a tuple of {}",
            other.len()
        ))),
    }
}

pub fn operand<'py>(name: &str, operand: &Bound<'py, PyAny>) -> PyResult<Operand<'py>> {
    if let Ok(packed) = operand.cast::<PyTuple>()
        && packed.len() == 4
        && let Ok((data, n, k, takes_fp8)) =
            packed.extract::<(Bound<'py, PyAny>, usize, usize, bool)>()
    {
        let weights = if takes_fp8 { mxfp4::weights_for_fp8 } else { mxfp4::weights };
        return weights(view(name, &data)?, n, k).map_err(to_python);
    }
    let (values, scales) = split(name, operand)?;
    let values = view(name, &values)?;
    let Some(scales) = scales else { return Ok(values.into()) };
    // The name is only spelt out on failure, to keep formatting off the hot path.
    let scales = view(name, &scales).or_else(|_| view(&format!("scales of {name}"), &scales))?;
    Ok(Operand::scaled(values, scales))
}

/// The framework's current stream on the device of `operand`.
pub fn stream(name: &str, operand: &Bound<'_, PyAny>, sms: Option<usize>) -> PyResult<Stream> {
    let (tensor, _) = split(name, operand)?;
    let (kind, ordinal, device) = with_layout(name, &tensor, |layout| {
        Ok((layout.kind, layout.ordinal, layout.device(name)?))
    })?;
    let mut handle = ptr::null_mut();
    let handle = match exchange(&tensor).and_then(|table| table.current_stream) {
        _ if !devices::has_streams(kind) => 0,
        // SAFETY: the function writes one pointer, and sets a Python error if it fails.
        Some(current) => match unsafe { current(kind, ordinal as i32, &mut handle) } {
            0 => handle as usize,
            _ => return Err(PyErr::fetch(tensor.py())),
        },
        None => helpers(tensor.py())?.call_method1("current_stream", (ordinal,))?.extract()?,
    };
    // SAFETY: it is this device's current stream, which the framework keeps through the call.
    let mut stream = unsafe { Stream::from_raw(device, handle) };
    sms.map(|sms| stream.limit_sms(sms)).transpose().map_err(to_python)?;
    Ok(stream)
}

/// The most SMs to use, and whether results must not depend on the batch.
pub type Options = (Option<usize>, bool);

pub fn stream_with(name: &str, operand: &Bound<'_, PyAny>, options: Options) -> PyResult<Stream> {
    let mut stream = stream(name, operand, options.0)?;
    stream.set_batch_invariant(options.1);
    Ok(stream)
}

/// Whether the device of `tensor` multiplies e4m3fnuz.
#[pyfunction]
pub fn takes_fnuz(name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    with_layout(name, tensor, |layout| Ok(layout.device(name)?.fp8() == DType::E4m3fnuz))
}

#[pyfunction]
pub fn target_of(name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    with_layout(name, tensor, |layout| Ok(layout.device(name)?.target_name()))
}
