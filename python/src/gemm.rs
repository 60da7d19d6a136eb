//! GEMMs, and preparing their operands.

use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyString, PyTuple},
};
use warpsmith::{Activation, Gemm, Groups};

use crate::{
    Count, Object,
    calls::intern,
    kernel::{Epilogue, Given, Keywords, argument},
    launch, record,
    tensor::{Options, leading_operand, operand, stream, view},
    to_python,
};

/// A name, or a tuple of constants that has one.
pub fn activation(given: &Object<'_>) -> PyResult<Activation> {
    // Most calls bring this very object, as a default.
    let named = if given.is(intern!(given.py(), "silu")) {
        Ok(Activation::Silu)
    } else if let Ok(name) = given.cast::<PyString>() {
        Activation::named(&name.to_cow()?, &[])
    } else if let Some(name) = given.getattr_opt(intern!(given.py(), "name"))? {
        Activation::named(&name.extract::<PyBackedStr>()?, &given.extract::<Vec<f32>>()?)
    } else {
        let rule = "must be a name such as \"silu\", or constants such as a ClampedSilu";
        return Err(PyValueError::new_err(format!("activation: {rule}, not {given:?}")));
    };
    named.map_err(to_python)
}

type Maybe<'py> = Option<Object<'py>>;

/// A user's epilogue, with its positional and named arguments.
type Applied<'py> = (Bound<'py, Epilogue>, Bound<'py, PyTuple>, Keywords<'py>);

/// `epilogue` is `up`, the activation, the two biases and the user's own. `groups` is the tensor of `ends`,
/// `row_ids` and `counts`, in that order.
#[pyfunction]
pub fn gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    out: &Object<'py>,
    epilogue: (Maybe<'py>, Object<'py>, Maybe<'py>, Maybe<'py>, Option<Applied<'py>>),
    groups: (Maybe<'py>, Maybe<'py>, Maybe<'py>),
    expected_rows: Option<Count>,
    options: Options,
) -> PyResult<()> {
    let (py, (rows, stream)) = (a.py(), leading_operand("a", a, options)?);
    let mut gemm = Gemm::new(rows, operand("b", b)?, operand("out", out)?);
    let (up, function, bias, up_bias, own) = &epilogue;
    let (given, arguments);
    if let Some((epilogue, positional, named)) = own {
        let epilogue = &epilogue.get().0;
        given = Some(Given::sorted(|| epilogue.arguments(), positional, named)?);
        let objects = given.iter().flat_map(|it| &it.objects);
        arguments = (epilogue.arguments().zip(objects))
            .map(|(name, it)| argument(name, it))
            .collect::<PyResult<Vec<_>>>()?;
        let settings = given.as_ref().map_or(&[][..], |it| &it.settings);
        // SAFETY: the tensors live through the call. What the epilogue does is its author's to
        // vouch for, as with a kernel.
        gemm = unsafe { gemm.epilogue(epilogue, &arguments, settings) };
    } else {
        given = None;
    }
    match (up, activation(function)?) {
        (Some(up), activation) => gemm = gemm.gated(operand("up", up)?, activation),
        // That is the default, and so means none.
        (None, Activation::Silu) => {}
        (None, activation) => gemm = gemm.ungated(activation),
    }
    if let Some(bias) = bias {
        gemm = gemm.bias(view("bias", bias)?);
    }
    if let Some(bias) = up_bias {
        gemm = gemm.up_bias(view("up_bias", bias)?);
    }
    if let Some(rows) = expected_rows {
        gemm = gemm.expected_rows(rows.named("expected_rows")?);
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
    launch(py, || gemm.run(&stream))?;
    let others = [up, bias, up_bias].into_iter().flatten();
    record(py, [out], || {
        [a, b].into_iter().chain(others).chain(given.iter().flat_map(|it| &it.objects))
    })
}

#[pyfunction]
pub fn quantize<'py>(x: &Object<'py>, out: &Object<'py>, sms: Option<Count>) -> PyResult<()> {
    let (py, stream) = (x.py(), stream("x", x, sms)?);
    let (from, to) = (view("x", x)?, operand("out", out)?);
    launch(py, || warpsmith::quantize(&stream, from, to))?;
    record(py, [out], || [x])
}

#[pyfunction]
pub fn pack<'py>(source: &Object<'py>, packed: &Object<'py>) -> PyResult<()> {
    let (py, stream) = (source.py(), stream("source", source, None)?);
    let (from, to) = (view("source", source)?, view("out", packed)?);
    launch(py, || warpsmith::pack(&stream, from, to))?;
    record(py, [packed], || [source])
}

#[pyfunction]
pub fn to_fnuz<'py>(source: &Object<'py>, converted: &Object<'py>) -> PyResult<()> {
    let (py, stream) = (source.py(), stream("source", source, None)?);
    let (from, to) = (operand("source", source)?, operand("out", converted)?);
    launch(py, || warpsmith::to_fnuz(&stream, from, to))?;
    record(py, [converted], || [source])
}
