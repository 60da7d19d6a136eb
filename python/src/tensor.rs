//! Python's tensors as the library's views, operands and streams.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedStr,
    types::PyTuple,
};
use warpsmith::{DType, Device, Operand, Stream, TensorView, kernel::Argument, packed::Packed};

use crate::{
    Count, Object,
    calls::intern,
    devices,
    dlpack::{Layout, current_stream, with_layout},
    to_python,
};

const MAX_RANK: usize = 3;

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

/// For a tensor that something else keeps alive.
pub fn lasting_view(name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<TensorView<'static>> {
    with_layout(name, tensor, |layout| layout.view(name))
}

pub fn view<'py>(name: &str, tensor: &Bound<'py, PyAny>) -> PyResult<TensorView<'py>> {
    lasting_view(name, tensor)
}

/// For users' kernels, which take a dimension more than a view has.
pub fn any_rank<'py>(name: &str, tensor: &Bound<'py, PyAny>) -> PyResult<Argument<'py>> {
    with_layout(name, tensor, |layout| match (layout.shape, layout.strides) {
        ([count, shape @ ..], [stride, strides @ ..]) if shape.len() == MAX_RANK => {
            let first = Layout { shape, strides, ..layout }.view(name)?;
            Ok(Argument::Stack { first, count: *count as usize, stride: *stride as usize })
        }
        (shape, _) if shape.len() > MAX_RANK => Err(PyValueError::new_err(format!(
            "{name}: may have {} dimensions, not {}",
            MAX_RANK + 1,
            shape.len()
        ))),
        _ => layout.view(name).map(Argument::Tensor),
    })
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
    // Only a named tuple can say what its format is.
    if operand.is_instance_of::<PyTuple>()
        && !operand.is_exact_instance_of::<PyTuple>()
        && let Some(format) = operand.getattr_opt(intern!(operand.py(), "format"))?
    {
        return formatted(name, operand, &format.extract::<PyBackedStr>()?);
    }
    let (values, scales) = split(name, operand)?;
    with_scales(name, view(name, &values)?, scales)
}

/// One of the named tuples of `_weights.py`.
fn formatted<'py>(name: &str, weights: &Bound<'py, PyAny>, format: &str) -> PyResult<Operand<'py>> {
    if format == "interleaved" {
        let (both, is_up, _): (Object<'py>, bool, Object<'py>) = weights.extract()?;
        return Ok(operand(name, &both)?.interleaved().map_err(to_python)?[usize::from(is_up)]);
    }
    let (data, n, k, takes_fp8, dtype, scales): (
        Object<'py>,
        Count,
        Count,
        bool,
        _,
        Option<Object<'py>>,
    ) = if format == "mxfp4" {
        let (data, n, k, takes_fp8) = weights.extract()?;
        (data, n, k, takes_fp8, Ok(DType::Bf16), None)
    } else {
        let (data, n, k, _, dtype, scales): (_, _, _, Object<'py>, PyBackedStr, _) =
            weights.extract()?;
        (data, n, k, false, dtype.parse(), scales)
    };
    let (data, sides) = (view(name, &data)?, [n.named(name)?, k.named(name)?]);
    let scales = optional_view(name, scales.as_ref())?;
    let activations = if takes_fp8 { Ok(DType::E4m3fn) } else { dtype };
    activations
        .and_then(|it| Packed::named(format, it)?.weights(data, sides, scales))
        .map_err(to_python)
}

#[inline(always)]
fn with_scales<'py>(
    name: &str,
    values: TensorView<'py>,
    scales: Option<Bound<'py, PyAny>>,
) -> PyResult<Operand<'py>> {
    let Some(scales) = scales else { return Ok(values.into()) };
    // The name is only spelt out on failure, to keep formatting off the hot path.
    let scales = view(name, &scales).or_else(|_| view(&format!("scales of {name}"), &scales))?;
    Ok(Operand::scaled(values, scales))
}

/// The framework's current stream on the device of `operand`.
pub fn stream(name: &str, operand: &Bound<'_, PyAny>, sms: Option<Count>) -> PyResult<Stream> {
    let (tensor, _) = split(name, operand)?;
    let place = with_layout(name, &tensor, |layout| Ok((layout.kind, layout.ordinal)))?;
    stream_at(name, &tensor, place, sms)
}

fn stream_at(
    name: &str,
    tensor: &Bound<'_, PyAny>,
    (kind, ordinal): (i32, u32),
    sms: Option<Count>,
) -> PyResult<Stream> {
    let device = devices::at(name, kind, ordinal)?;
    let handle =
        if devices::has_streams(kind) { current_stream(tensor, kind, ordinal)? } else { 0 };
    // SAFETY: it is this device's current stream, which the framework keeps through the call.
    let mut stream = unsafe { Stream::from_raw(device, handle) };
    stream.set_preloading(devices::is_preloading());
    Count::optional(sms, "sms")?.map(|sms| stream.limit_sms(sms)).transpose().map_err(to_python)?;
    Ok(stream)
}

/// The most SMs to use, and whether results must not depend on the batch.
pub type Options = (Option<Count>, bool);

pub fn stream_with(name: &str, operand: &Bound<'_, PyAny>, options: Options) -> PyResult<Stream> {
    let mut stream = stream(name, operand, options.0)?;
    stream.set_batch_invariant(options.1);
    Ok(stream)
}

/// A call's first operand and its stream, from one reading of the tensor.
pub fn leading_operand<'py>(
    name: &str,
    operand: &Bound<'py, PyAny>,
    options: Options,
) -> PyResult<(Operand<'py>, Stream)> {
    let (values, scales) = split(name, operand)?;
    let (view, place) =
        with_layout(name, &values, |it| Ok((it.view(name)?, (it.kind, it.ordinal))))?;
    let mut stream = stream_at(name, &values, place, options.0)?;
    stream.set_batch_invariant(options.1);
    Ok((with_scales(name, view, scales)?, stream))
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
