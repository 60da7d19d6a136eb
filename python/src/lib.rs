//! `warpsmith._native`. The typed wrappers in python/warpsmith are the public interface.

mod autograd;
mod calls;
mod count;
mod detached;
mod devices;
mod dlpack;
mod engram;
mod ep;
mod gemm;
mod group;
mod kernel;
mod model;
mod moe;
mod mxfp4;
mod packed;
mod tensor;
mod throughput;

use std::ffi::OsString;

use pyo3::{
    create_exception,
    exceptions::{PyAssertionError, PyRuntimeError, PyValueError},
    prelude::*,
};

use self::{
    autograd::record,
    calls::{interruptibly, launch},
    count::Count,
};

type Object<'py> = Bound<'py, PyAny>;

create_exception!(
    warpsmith,
    Error,
    PyRuntimeError,
    "A compiler, driver, device or kernel is missing, or has failed."
);

create_exception!(
    warpsmith,
    RankError,
    Error,
    "The rank in the attribute `rank` has died, stalled, failed or disagreed."
);

fn to_python(error: warpsmith::Error) -> PyErr {
    match error {
        warpsmith::Error::Argument { .. }
        | warpsmith::Error::File { .. }
        | warpsmith::Error::Template { .. } => PyValueError::new_err(error.to_string()),
        warpsmith::Error::Assertion(_) => PyAssertionError::new_err(error.to_string()),
        warpsmith::Error::Rank { rank, .. } => Python::attach(|py| {
            let raised = RankError::new_err(error.to_string());
            raised.value(py).setattr("rank", rank).err().unwrap_or(raised)
        }),
        _ => Error::new_err(error.to_string()),
    }
}

/// Carries a callback's exception past the library, whose errors cannot hold one.
#[derive(Default)]
struct Raised(Option<PyErr>);

impl Raised {
    fn during<T>(&mut self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> warpsmith::Result<T> {
        Python::attach(call).map_err(|exception| {
            let message = exception.to_string();
            self.0 = Some(exception);
            warpsmith::Error::Unavailable(message)
        })
    }

    fn or(self, error: warpsmith::Error) -> PyErr {
        self.0.unwrap_or_else(|| to_python(error))
    }
}

#[pyfunction]
fn stats() -> (u64, u64, u64, u64, u64, u64, f64) {
    let warpsmith::Stats {
        compiled, cached, fetched, misses, damaged, evicted, compile_time, ..
    } = warpsmith::stats();
    (compiled, cached, fetched, misses, damaged, evicted, compile_time.as_secs_f64())
}

#[pyfunction]
fn command(py: Python<'_>, host: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| warpsmith::cli::main_within(host, arguments))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        Error, RankError,
        calls::{after_fork, before_fork},
        command,
        devices::{emulate, imagine, preload_on},
        engram::Table,
        ep::{Exchange, Half, exchange_bytes},
        gemm::{gemm, pack, quantize, to_fnuz},
        group::{Collectives, Group, Memory},
        kernel::{Epilogue, Kernel, Peers, dtype_name},
        model::{load, preload},
        moe::{
            combine, layer, masked_mlp, mlp, mlp_workspace_bytes, prepare, route, scatter, sort,
            workspace_bytes, workspace_bytes_for,
        },
        mxfp4::{mxfp4_dequantize, mxfp4_quantize},
        packed::{mxfp4_unpack, pack_codes, packed_shape},
        stats,
        tensor::{takes_fnuz, target_of},
        throughput::ThroughputExchange,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        warpsmith::log::to_stderr();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
