//! Runs the library on Python's behalf: other threads go on, and Ctrl-C and forks are heeded.

use std::cell::RefCell;

use pyo3::prelude::*;

use crate::to_python;

thread_local! {
    /// What a signal handler has raised during this thread's call.
    static INTERRUPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn is_interrupted() -> bool {
    if INTERRUPTION.with_borrow(Option::is_none) {
        INTERRUPTION.set(Python::try_attach(|py| py.check_signals().err()).flatten());
    }
    INTERRUPTION.with_borrow(Option::is_some)
}

/// Other Python threads run meanwhile, as a first use compiles and a full queue blocks.
pub fn interruptibly<T: Send>(py: Python<'_>, op: impl FnOnce() -> T + Send) -> PyResult<T> {
    let result = py.detach(|| warpsmith::interrupt::asking(is_interrupted, op));
    INTERRUPTION.take().map_or(Ok(result), Err)
}

pub fn launch<T: Send>(
    py: Python<'_>,
    op: impl FnOnce() -> warpsmith::Result<T> + Send,
) -> PyResult<T> {
    interruptibly(py, op)?.map_err(to_python)
}

/// For what a first call sets up. A child would wait for ever for a thread that was halfway through.
pub fn without_forks<T>(py: Python<'_>, set_up: impl FnOnce() -> T) -> T {
    let _no_fork = py.detach(warpsmith::fork::hold_off);
    set_up()
}

/// As PyO3's, but that lets other threads run while it makes the string, and one of them may fork.
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        static MADE: std::sync::OnceLock<Py<pyo3::types::PyString>> = std::sync::OnceLock::new();
        MADE.get_or_init(|| pyo3::types::PyString::intern($py, $text).unbind()).bind($py)
    }};
}
pub(crate) use intern;

#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    py.detach(warpsmith::fork::prepare);
}

#[pyfunction]
pub fn after_fork() {
    warpsmith::fork::resume();
}
