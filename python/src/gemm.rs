//! Products, and preparing their operands.

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::{Gemm, Groups};

use crate::{
    Object, launch,
    tensor::{operand, stream, view},
};

/// `groups` is the tensor of `ends`, `row_ids` and `counts`, in that order.
#[pyfunction]
pub fn gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    up: Option<&Object<'py>>,
    out: &Object<'py>,
    groups: (Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>),
    expected_rows: Option<usize>,
    sms: Option<usize>,
) -> PyResult<()> {
    let stream = stream("a", a, sms)?;
    let mut gemm = Gemm::new(operand("a", a)?, operand("b", b)?, operand("out", out)?);
    if let Some(up) = up {
        gemm = gemm.swiglu(operand("up", up)?);
    }
    if let Some(rows) = expected_rows {
        gemm = gemm.expected_rows(rows);
    }
    gemm = match &groups {
        (None, None, None) => gemm,
        (Some(ends), None, None) => gemm.grouped(Groups::Ends(view("ends", ends)?)),
        (None, Some(ids), None) => gemm.grouped(Groups::RowIds(view("row_ids", ids)?)),
        (None, None, Some(counts)) => gemm.grouped(Groups::Counts(view("counts", counts)?)),
        _ => {
            return Err(PyValueError::new_err(
                "ends, row_ids and counts: at most one may be given",
            ));
        }
    };
    launch(a.py(), || gemm.run(&stream))
}

#[pyfunction]
pub fn quantize<'py>(x: &Object<'py>, out: &Object<'py>, sms: Option<usize>) -> PyResult<()> {
    let (py, stream) = (x.py(), stream("x", x, sms)?);
    let (x, out) = (view("x", x)?, operand("out", out)?);
    launch(py, || warpsmith::quantize(&stream, x, out))
}

#[pyfunction]
pub fn pack<'py>(source: &Object<'py>, packed: &Object<'py>) -> PyResult<()> {
    let (py, stream) = (source.py(), stream("source", source, None)?);
    let (source, packed) = (view("source", source)?, view("out", packed)?);
    launch(py, || warpsmith::pack(&stream, source, packed))
}

#[pyfunction]
pub fn to_fnuz<'py>(source: &Object<'py>, converted: &Object<'py>) -> PyResult<()> {
    let (py, stream) = (source.py(), stream("source", source, None)?);
    let (source, converted) = (operand("source", source)?, operand("out", converted)?);
    launch(py, || warpsmith::to_fnuz(&stream, source, converted))
}
