//! Packed weights of any format, by its name.

use pyo3::prelude::*;
use warpsmith::packed::Packed;

use crate::{
    Object, launch, record,
    tensor::{stream, view},
    to_python,
};

#[pyfunction]
pub fn packed_shape(format: &str, n: usize, k: usize) -> PyResult<[usize; 2]> {
    Ok(Packed::named(format).map_err(to_python)?.shape(n, k))
}

#[pyfunction]
pub fn pack_codes<'py>(
    format: &str,
    codes: &Object<'py>,
    scales: &Object<'py>,
    out: &Object<'py>,
) -> PyResult<()> {
    let (py, stream) = (codes.py(), stream("codes", codes, None)?);
    let views = [view("codes", codes)?, view("scales", scales)?, view("out", out)?];
    launch(py, || Packed::named(format)?.pack(&stream, views))?;
    record(py, [out], || [])
}

#[pyfunction]
pub fn unpack_codes<'py>(
    format: &str,
    packed: &Object<'py>,
    codes: &Object<'py>,
    scales: &Object<'py>,
) -> PyResult<()> {
    let (py, stream) = (packed.py(), stream("packed", packed, None)?);
    let views = [view("codes", codes)?, view("scales", scales)?, view("packed", packed)?];
    launch(py, || Packed::named(format)?.unpack(&stream, views))?;
    record(py, [codes, scales], || [])
}
