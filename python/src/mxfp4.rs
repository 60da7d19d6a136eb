//! To MXFP4 and back.

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::mxfp4::{self, ScaleRule};

use crate::{
    Object, launch,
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
