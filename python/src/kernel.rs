//! Users' kernels.

use std::path::PathBuf;

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple},
};
use warpsmith::{
    DType,
    kernel::{self, Argument, Parameters, Value},
};

use crate::{
    Object, Raised,
    dlpack::is_tensor,
    group::Group,
    interruptibly, record,
    tensor::{any_rank, stream, view},
    to_python,
};

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Kernel(kernel::Kernel);

/// A symmetric tensor, for a kernel that reaches the other ranks' copies.
#[pyclass(frozen, module = "warpsmith._native")]
pub struct Peers {
    group: Py<Group>,
    tensor: Py<PyAny>,
}

#[pymethods]
impl Peers {
    #[new]
    fn new(group: Py<Group>, tensor: Py<PyAny>) -> Self {
        Self { group, tensor }
    }
}

#[pymethods]
impl Kernel {
    #[staticmethod]
    fn open(path: PathBuf) -> PyResult<Self> {
        kernel::Kernel::open(path).map(Self).map_err(to_python)
    }

    #[staticmethod]
    fn from_source(source: &str) -> PyResult<Self> {
        kernel::Kernel::from_source(source).map(Self).map_err(to_python)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn outline(&self) -> String {
        self.0.outline()
    }

    #[pyo3(signature = (grid, /, *positional, **named))]
    fn launch<'py>(
        &self,
        grid: &Object<'py>,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<()> {
        let named = keywords(named)?;
        let Given { objects: given, settings } =
            Given::sorted(|| self.0.arguments(), positional, &named)?;
        let pairs = || self.0.arguments().zip(&given);
        // Collecting would grow it step by step.
        let mut arguments = Vec::with_capacity(given.len());
        for (name, it) in pairs() {
            arguments.push(argument(name, it)?);
        }
        let stream = pairs().zip(&arguments).find_map(|((name, it), argument)| match argument {
            Argument::Tensor(_) | Argument::Stack { .. } => Some(stream(name, it, None)),
            _ => Some(stream(name, it.cast::<Peers>().ok()?.get().tensor.bind(it.py()), None)),
        });
        let stream = stream.ok_or_else(|| {
            PyTypeError::new_err("a kernel needs a tensor, to say which device it runs on")
        })??;

        let fixed = if grid.is_callable() { None } else { Some(extents(grid)?) };
        let (function, mut raised) = (grid.as_unbound(), Raised::default());
        let grid_of = |parameters: &Parameters| match fixed {
            Some(extents) => Ok(extents),
            None => {
                raised.during(|py| extents(&function.bind(py).call1((dict(py, parameters)?,))?))
            }
        };
        // SAFETY: the tensors live through the call. What the kernel does is its author's to vouch
        // for, as with any native code that a Python program loads.
        let launch = || unsafe { self.0.launch(&stream, grid_of, &arguments, &settings) };
        interruptibly(grid.py(), launch)?.map_err(|error| raised.or(error))?;
        let written = given.iter().zip(self.0.writes()).filter(|(_, writes)| *writes);
        record(grid.py(), written.map(|(it, _)| without_peers(it)), || {
            given.iter().map(without_peers)
        })
    }
}

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Epilogue(pub kernel::Epilogue);

#[pymethods]
impl Epilogue {
    #[staticmethod]
    fn open(path: PathBuf) -> PyResult<Self> {
        kernel::Epilogue::open(path).map(Self).map_err(to_python)
    }

    #[staticmethod]
    fn from_source(source: &str) -> PyResult<Self> {
        kernel::Epilogue::from_source(source).map(Self).map_err(to_python)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// What a parameter calls the dtype that a framework calls `name`.
#[pyfunction]
pub fn dtype_name(name: &str) -> PyResult<String> {
    name.parse::<DType>().map(|dtype| dtype.to_string()).map_err(to_python)
}

pub type Keywords<'py> = Vec<(Bound<'py, PyString>, Object<'py>)>;

fn keywords<'py>(named: Option<&Bound<'py, PyDict>>) -> PyResult<Keywords<'py>> {
    named.into_iter().flatten().map(|(key, it)| Ok((key.cast_into()?, it))).collect()
}

/// A call's arguments in the header's order, and its parameters.
pub struct Given<'a, 'py> {
    pub objects: Vec<Object<'py>>,
    pub settings: Vec<(&'a str, Value)>,
}

impl<'a, 'py> Given<'a, 'py> {
    pub fn sorted<'n, Names: ExactSizeIterator<Item = &'n str>>(
        names: impl Fn() -> Names,
        positional: &Bound<'py, PyTuple>,
        named: &'a Keywords<'py>,
    ) -> PyResult<Self> {
        if named.is_empty() && positional.len() == names().len() {
            return Ok(Self { objects: positional.iter().collect(), settings: Vec::new() });
        }
        let mut given: Vec<_> = positional.iter().map(Some).collect();
        given.resize(given.len().max(names().len()), None);
        let mut settings = Vec::new();
        for (name, value) in named {
            let name = name.to_str()?;
            match names().position(|known| known == name) {
                None => settings.push((name, setting(name, value)?)),
                Some(index) if given[index].is_none() => given[index] = Some(value.clone()),
                Some(_) => return Err(PyTypeError::new_err(format!("{name}: is given twice"))),
            }
        }
        let count = given.iter().flatten().count();
        if count != names().len() || count != given.len() {
            let names = Vec::from_iter(names()).join(", ");
            return Err(PyTypeError::new_err(format!(
                "the kernel's arguments are {names}; it was given {count}"
            )));
        }
        Ok(Self { objects: given.into_iter().flatten().collect(), settings })
    }
}

fn without_peers<'a, 'py>(given: &'a Object<'py>) -> &'a Object<'py> {
    given.cast::<Peers>().map_or(given, |peers| peers.get().tensor.bind(given.py()))
}

fn refuse(name: &str, wanted: &str, given: &Object<'_>) -> PyErr {
    let kind = given.get_type().name().map_or("that".into(), |name| name.to_string());
    PyTypeError::new_err(format!("{name}: must be {wanted}, not {kind}"))
}

pub fn argument<'a>(name: &str, given: &'a Object<'_>) -> PyResult<Argument<'a>> {
    if given.is_none() {
        return Ok(Argument::Absent);
    }
    if given.is_instance_of::<PyInt>() {
        let too_large = |_| PyValueError::new_err(format!("{name}: must fit in 64 bits"));
        return given.extract().map(Argument::Int).map_err(too_large);
    }
    if !given.is_instance_of::<PyFloat>() && is_tensor(given)? {
        return any_rank(name, given);
    }
    if let Ok(peers) = given.cast::<Peers>() {
        let Peers { group, tensor } = peers.get();
        return Ok(Argument::Peers(&group.get().0, view(name, tensor.bind(given.py()))?));
    }
    let whole = || given.extract().map(Argument::Int);
    let number = if given.is_instance_of::<PyFloat>() { None } else { whole().ok() };
    number
        .or_else(|| given.extract().map(Argument::Float).ok())
        .ok_or_else(|| refuse(name, "a tensor or a number", given))
}

fn setting(name: &str, given: &Object<'_>) -> PyResult<Value> {
    if let Ok(flag) = given.cast::<PyBool>() {
        return Ok(flag.is_true().into());
    }
    if let Ok(word) = given.cast::<PyString>() {
        return Ok(Value::Word(word.to_str()?.to_owned().into()));
    }
    let dtype = || given.str().ok()?.to_str().ok()?.parse::<DType>().ok().map(Value::from);
    let value = given.extract().map(Value::Int).ok().or_else(dtype);
    value.ok_or_else(|| {
        refuse(name, "an argument, or a parameter's whole number, bool, word or dtype", given)
    })
}

fn dict<'py>(py: Python<'py>, parameters: &Parameters) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, value) in parameters.iter() {
        match value {
            Value::Int(number) => dict.set_item(name, number),
            Value::Bool(flag) => dict.set_item(name, flag),
            word => dict.set_item(name, word.to_string()),
        }?;
    }
    Ok(dict)
}

fn extents(grid: &Object<'_>) -> PyResult<[usize; 3]> {
    let listed = match grid.is_instance_of::<PyInt>() {
        true => grid.extract().map(|blocks| vec![blocks]),
        false => {
            grid.extract::<Vec<usize>>().or_else(|_| grid.extract().map(|blocks| vec![blocks]))
        }
    };
    match listed.as_deref() {
        Ok(listed @ ([_] | [_, _] | [_, _, _])) => {
            Ok([0, 1, 2].map(|axis| listed.get(axis).copied().unwrap_or(1)))
        }
        _ => Err(PyValueError::new_err(format!(
            "grid: must be one to three whole numbers from 0 up, not {grid:?}"
        ))),
    }
}
