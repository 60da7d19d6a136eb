//! Sizes that Python passes, which may be negative or huge.

use pyo3::{
    exceptions::{PyOverflowError, PyValueError},
    prelude::*,
};

/// Only its user knows its name, so it is the user that refuses one which is out of range.
#[derive(Clone, Copy)]
pub struct Count(Result<usize, f64>);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match given.extract() {
            Err(error) if PyErr::is_instance_of::<PyOverflowError>(&error, given.py()) => {
                Ok(Self(Err(given.extract().unwrap_or(f64::INFINITY))))
            }
            count => Ok(Self(Ok(count?))),
        }
    }
}

impl Count {
    pub fn named(self, name: &str) -> PyResult<usize> {
        self.0.map_err(|given| {
            PyValueError::new_err(format!(
                "{name}: must be a whole number from 0 to 2^64 - 1, not {given}"
            ))
        })
    }

    pub fn optional(count: Option<Self>, name: &str) -> PyResult<Option<usize>> {
        count.map(|count| count.named(name)).transpose()
    }
}
