//! Groups, their symmetric memory, and their collectives.

use std::{path::PathBuf, time::Duration};

use pyo3::{exceptions::PyValueError, prelude::*, types::PyBytes};
use warpsmith::{
    DType, Deadlines, Stream, Tensor, TensorView,
    collective::{self, RmsNorm},
};

use crate::{
    Object, Raised,
    detached::Detached,
    interruptibly, launch, record,
    tensor::{flat_view, operand, stream, view},
    to_python,
};

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Group(pub Detached<warpsmith::Group>);

/// This rank's copy of some symmetric bytes.
#[pyclass(frozen, module = "warpsmith._native")]
pub struct Memory(Detached<Tensor>);

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> u64 {
        self.0.view().address()
    }
}

/// `seconds` are for a call and for set-up.
fn deadlines(seconds: [f64; 2]) -> PyResult<Deadlines> {
    let [call, set_up] = seconds.map(|seconds| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            PyValueError::new_err(format!("deadline: must be a number of seconds, not {seconds}"))
        })
    });
    Ok(Deadlines::default().call(call?).set_up(set_up?))
}

#[pymethods]
impl Group {
    /// On the device of the tensor `like`.
    #[new]
    fn new(like: Object<'_>, seconds: [f64; 2], all_gather: Py<PyAny>) -> PyResult<Self> {
        let (device, deadlines) =
            (stream("device", &like, None)?.device().clone(), deadlines(seconds)?);
        let mut raised = Raised::default();
        let all_gather = |own: &[u8]| {
            raised.during(|py| all_gather.call1(py, (PyBytes::new(py, own),))?.extract(py))
        };
        let group =
            interruptibly(like.py(), || warpsmith::Group::new(&device, deadlines, all_gather))?;
        group.map(|it| Self(it.into())).map_err(|error| raised.or(error))
    }

    #[staticmethod]
    fn of_threads(likes: Vec<Object<'_>>, seconds: [f64; 2]) -> PyResult<Vec<Self>> {
        let device = |like| Ok(stream("devices", like, None)?.device().clone());
        let devices = likes.iter().map(device).collect::<PyResult<Vec<_>>>()?;
        let groups = warpsmith::Group::of_threads(&devices, deadlines(seconds)?);
        Ok(groups.map_err(to_python)?.into_iter().map(|it| Self(it.into())).collect())
    }

    fn rank_size_and_nodes(&self) -> (usize, usize, usize) {
        (self.0.rank(), self.0.size(), self.0.nodes())
    }

    fn max_blocks(&self) -> usize {
        self.0.max_blocks()
    }

    fn check(&self) -> PyResult<()> {
        self.0.check().map_err(to_python)
    }

    /// The ranks must agree on the tensor that the bytes are for.
    fn zeros(
        &self,
        like: Object<'_>,
        bytes: usize,
        dtype: String,
        shape: String,
    ) -> PyResult<Memory> {
        let stream = stream("device", &like, None)?;
        launch(like.py(), || {
            self.0.agree("making a tensor", &[("dtype", dtype), ("shape", shape)])?;
            self.0.zeros(&stream, DType::Uint8, &[bytes]).map(|it| Memory(it.into()))
        })
    }
}

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Collectives(Detached<collective::Collectives>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    dtypes: Vec<String>,
    accumulation: String,
    scratch_bytes: usize,
    table: Option<PathBuf>,
    algorithm: Option<String>,
    sms: Option<usize>,
    norm: bool,
}

impl Settings {
    fn options(self) -> warpsmith::Result<collective::Options> {
        let dtypes = self.dtypes.iter().map(|name| name.parse()).collect::<Result<Vec<_>, _>>()?;
        let mut options = collective::Options::new(&dtypes)
            .accumulation(self.accumulation.parse()?)
            .scratch_bytes(self.scratch_bytes);
        if self.norm {
            options = options.with_norm();
        }
        if let Some(table) = self.table {
            options = options.table(table);
        }
        if let Some(algorithm) = self.algorithm {
            options = options.algorithm(algorithm.parse()?);
        }
        Ok(self.sms.into_iter().fold(options, collective::Options::sms))
    }
}

/// `dtype` says what the bytes of uint8 tensors stand for.
fn call<'py>(
    [input, out]: [&Object<'py>; 2],
    dtype: Option<&str>,
    op: impl FnOnce(&Stream, TensorView<'py>, TensorView<'py>) -> warpsmith::Result<()> + Send,
) -> PyResult<()> {
    let dtype = dtype.map(str::parse).transpose().map_err(to_python)?;
    let (from, to) = (flat_view("input", input, dtype)?, flat_view("out", out, dtype)?);
    let stream = stream("input", input, None)?;
    launch(input.py(), || op(&stream, from, to))?;
    record(input.py(), [out], || [input])
}

#[pymethods]
impl Collectives {
    #[new]
    fn new(group: &Group, like: Object<'_>, settings: Settings) -> PyResult<Self> {
        let stream = stream("device", &like, None)?;
        let make = || collective::Collectives::new(&group.0, &stream, &settings.options()?);
        launch(like.py(), make).map(|it| Self(it.into()))
    }

    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    fn all_reduce<'py>(
        &self,
        input: Object<'py>,
        out: Object<'py>,
        dtype: Option<&str>,
    ) -> PyResult<()> {
        call([&input, &out], dtype, |stream, input, out| self.0.all_reduce(stream, input, out))
    }

    /// `norm` is the weight, the epsilon and the weight's offset.
    fn all_reduce_norm<'py>(
        &self,
        input: Object<'py>,
        residual: Object<'py>,
        norm: (Object<'py>, f32, f32),
        out: Object<'py>,
    ) -> PyResult<()> {
        let ((weight, epsilon, offset), stream) = (norm, stream("input", &input, None)?);
        let norm = RmsNorm::new(view("residual", &residual)?, view("weight", &weight)?, epsilon);
        let (from, to) = (view("input", &input)?, operand("out", &out)?);
        launch(input.py(), || {
            self.0.all_reduce_norm(&stream, from, &norm.weight_offset(offset), to)
        })?;
        record(input.py(), [&out, &residual], || [&input, &weight])
    }

    fn reduce_scatter<'py>(
        &self,
        input: Object<'py>,
        out: Object<'py>,
        dtype: Option<&str>,
    ) -> PyResult<()> {
        call([&input, &out], dtype, |stream, input, out| self.0.reduce_scatter(stream, input, out))
    }

    /// `bytes` are the input and the result in a type that the library knows, and `dtype` names their own.
    fn all_gather<'py>(
        &self,
        input: Object<'py>,
        out: Object<'py>,
        bytes: [Object<'py>; 2],
        dtype: &str,
    ) -> PyResult<()> {
        let (from, to) = (flat_view("input", &bytes[0], None)?, flat_view("out", &bytes[1], None)?);
        let stream = stream("input", &bytes[0], None)?;
        launch(input.py(), || self.0.all_gather_as(&stream, dtype, from, to))?;
        record(input.py(), [&out], || [&input])
    }

    fn barrier(&self, like: Object<'_>) -> PyResult<()> {
        let stream = stream("device", &like, None)?;
        launch(like.py(), || self.0.barrier(&stream))
    }
}
