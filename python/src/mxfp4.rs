//! MXFP4 weights.

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::mxfp4::{self, ScaleRule};

use crate::{
    Object, launch, record,
    tensor::{stream, view},
};

#[pyfunction]
pub fn mxfp4_quantize<'py>(
    x: &Object<'py>,
    rule: &str,
    codes: &Object<'py>,
    scales: &Object<'py>,
) -> PyResult<()> {
    let rule = match rule {
        "round_up" => ScaleRule::RoundUp,
        "ocp" => ScaleRule::Ocp,
        _ => {
            return Err(PyValueError::new_err(format!(
                "rule: must be round_up or ocp, not {rule:?}"
            )));
        }
    };
    let (py, stream) = (x.py(), stream("x", x, None)?);
    let views = (view("x", x)?, view("codes", codes)?, view("scales", scales)?);
    launch(py, || mxfp4::quantize(&stream, views.0, rule, views.1, views.2))
}

#[pyfunction]
pub fn mxfp4_dequantize<'py>(
    codes: &Object<'py>,
    scales: &Object<'py>,
    out: &Object<'py>,
) -> PyResult<()> {
    let (py, stream) = (codes.py(), stream("codes", codes, None)?);
    let views = (view("codes", codes)?, view("scales", scales)?, view("out", out)?);
    launch(py, || mxfp4::dequantize(&stream, views.0, views.1, views.2))
}

#[pyfunction]
pub fn mxfp4_pack<'py>(
    codes: &Object<'py>,
    scales: &Object<'py>,
    out: &Object<'py>,
) -> PyResult<()> {
    let (py, stream) = (codes.py(), stream("codes", codes, None)?);
    let views = (view("codes", codes)?, view("scales", scales)?, view("out", out)?);
    launch(py, || mxfp4::pack(&stream, views.0, views.1, views.2))?;
    record(py, [out], || [])
}

#[pyfunction]
pub fn mxfp4_unpack<'py>(
    packed: &Object<'py>,
    codes: &Object<'py>,
    scales: &Object<'py>,
) -> PyResult<()> {
    let (py, stream) = (packed.py(), stream("packed", packed, None)?);
    let views = (view("packed", packed)?, view("codes", codes)?, view("scales", scales)?);
    launch(py, || mxfp4::unpack(&stream, views.0, views.1, views.2))?;
    record(py, [codes, scales], || [])
}

#[pyfunction]
pub fn mxfp4_packed_shape(n: usize, k: usize) -> [usize; 2] {
    mxfp4::packed_shape(n, k)
}
