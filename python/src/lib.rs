//! `warpsmith._native`. The typed wrappers in python/warpsmith are the public interface.

mod gemm;
mod moe;
mod tensor;

use pyo3::{
    create_exception,
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};

type Object<'py> = Bound<'py, PyAny>;

create_exception!(
    warpsmith,
    Error,
    PyRuntimeError,
    "A compiler, driver or device is missing, or has failed."
);

fn to_python(error: warpsmith::Error) -> PyErr {
    match error {
        warpsmith::Error::Argument { .. } => PyValueError::new_err(error.to_string()),
        _ => Error::new_err(error.to_string()),
    }
}

/// Other Python threads run meanwhile, as a first use compiles and a full queue blocks.
fn launch(py: Python<'_>, op: impl FnOnce() -> warpsmith::Result<()> + Send) -> PyResult<()> {
    py.detach(op).map_err(to_python)
}

#[pyfunction]
fn stats() -> (u64, u64, u64, f64) {
    let stats = warpsmith::stats();
    (stats.compiled, stats.cached, stats.damaged, stats.compile_time.as_secs_f64())
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        Error,
        gemm::{gemm, pack, quantize, to_fnuz},
        moe::{combine, layer, route, scatter, sort, workspace_bytes},
        stats,
        tensor::{emulate, takes_fnuz},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        warpsmith::log::to_stderr();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
