//! Packed weights of any format, by its name.

use pyo3::{prelude::*, pybacked::PyBackedStr};
use warpsmith::{
    mxfp4,
    packed::{Packed, Source},
};

use crate::{
    Object, launch, record,
    tensor::{optional_view, stream, view},
    to_python,
};

/// A format's name, and that of the activations' type.
pub fn named((format, activations): &(PyBackedStr, PyBackedStr)) -> PyResult<Packed> {
    activations.parse().and_then(|it| Packed::named(format, it)).map_err(to_python)
}

#[pyfunction]
pub fn packed_shape(
    format: (PyBackedStr, PyBackedStr),
    n: usize,
    k: usize,
) -> PyResult<[usize; 2]> {
    Ok(named(&format)?.shape(n, k))
}

/// `written` is the row scales and the count of rounded rows.
#[pyfunction]
pub fn pack_codes<'py>(
    format: (PyBackedStr, PyBackedStr),
    codes: &Object<'py>,
    scales: &Object<'py>,
    zero_points: Option<&Object<'py>>,
    written: Option<[Object<'py>; 2]>,
    out: &Object<'py>,
) -> PyResult<()> {
    let (py, stream, format) = (codes.py(), stream("codes", codes, None)?, named(&format)?);
    let mut source = Source::new(view("codes", codes)?, view("scales", scales)?);
    source =
        optional_view("zero_points", zero_points)?.into_iter().fold(source, Source::zero_points);
    if let Some([row_scales, rounded_rows]) = &written {
        source =
            source.writing(view("row scales", row_scales)?, view("rounded rows", rounded_rows)?);
    }
    let packed = view("out", out)?;
    launch(py, || format.pack(&stream, &source, packed))?;
    record(py, [out].into_iter().chain(written.iter().flatten()), || [])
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
