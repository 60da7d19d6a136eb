//! Dispatch and combine.

use std::sync::{Mutex, PoisonError};

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::{
    Operand, Stream, TensorView,
    ep::{self, Combine, Dispatch, Handle},
};

use crate::{
    Object,
    detached::Detached,
    group::Group,
    launch, record,
    tensor::{lasting_view, stream},
    to_python,
};

/// The fields of an exchange's options.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Sizes {
    experts: usize,
    top_k: usize,
    hidden: usize,
    max_tokens: usize,
    dtype: String,
    tp: usize,
    capacity: Option<usize>,
    node_capacity: Option<usize>,
    sms: Option<usize>,
    fused: Option<bool>,
}

impl Sizes {
    fn options(&self) -> warpsmith::Result<ep::Options> {
        let options = ep::Options::new(self.experts, self.top_k, self.hidden, self.max_tokens);
        let options = options.dtype(self.dtype.parse()?).tp(self.tp);
        let options = self.capacity.into_iter().fold(options, ep::Options::capacity);
        let options = self.node_capacity.into_iter().fold(options, ep::Options::node_capacity);
        let options = self.fused.into_iter().fold(options, ep::Options::fused);
        Ok(self.sms.into_iter().fold(options, ep::Options::sms))
    }
}

#[pyfunction]
pub fn exchange_bytes(sizes: Sizes, ranks: usize, nodes: usize) -> PyResult<usize> {
    sizes.options().and_then(|options| options.bytes(ranks, nodes)).map_err(to_python)
}

type Rest = Box<dyn FnOnce(&Stream) -> warpsmith::Result<()> + Send>;

/// The second half of a call. Its wrapper keeps the call's tensors alive.
#[pyclass(frozen, module = "warpsmith._native")]
pub struct Half(Mutex<Option<Rest>>);

impl Half {
    pub fn new(rest: impl FnOnce(&Stream) -> warpsmith::Result<()> + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(rest))))
    }
}

#[pymethods]
impl Half {
    fn finish(&self, like: Object<'_>) -> PyResult<()> {
        let stream = stream("device", &like, None)?;
        let rest = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let rest = rest.ok_or_else(|| PyValueError::new_err("hook: has been called already"))?;
        launch(like.py(), || rest(&stream))
    }
}

type Method<T> = fn(T, TensorView<'static>) -> T;

/// Gives `call` each of the optional tensors that is present, through its method.
fn with_optional<'py, T, const N: usize>(
    call: T,
    methods: [(&str, Method<T>); N],
    tensors: &[Option<Object<'py>>; N],
) -> PyResult<T> {
    methods.into_iter().zip(tensors).try_fold(call, |call, ((name, method), tensor)| {
        Ok(match tensor {
            Some(tensor) => method(call, lasting_view(name, tensor)?),
            None => call,
        })
    })
}

/// Values, and scales or None.
type Pair<'py> = (Object<'py>, Option<Object<'py>>);

fn operand(name: &str, (values, scales): &Pair<'_>) -> PyResult<Operand<'static>> {
    let values = lasting_view(name, values)?;
    let Some(scales) = scales else { return Ok(values.into()) };
    Ok(Operand::scaled(values, lasting_view("scales", scales)?))
}

/// The places, the runs and the stamp.
type HandleFields<'py> = (Object<'py>, Object<'py>, Option<Object<'py>>);

fn handle((places, runs, stamp): &HandleFields<'_>) -> PyResult<Handle<'static>> {
    let handle = Handle::new(lasting_view("handle", places)?, lasting_view("handle", runs)?);
    with_optional(handle, [("handle", Handle::stamp)], std::array::from_ref(stamp))
}

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Exchange(pub Detached<ep::Exchange>);

#[pymethods]
impl Exchange {
    #[new]
    fn new(group: &Group, like: Object<'_>, sizes: Sizes) -> PyResult<Self> {
        let stream = stream("device", &like, None)?;
        launch(like.py(), || ep::Exchange::new(&group.0, &stream, &sizes.options()?))
            .map(|it| Self(it.into()))
    }

    fn set_bound(&self, tokens: usize) -> PyResult<()> {
        self.0.set_bound(tokens).map_err(to_python)
    }

    fn bytes_and_capacity(&self) -> (usize, usize) {
        (self.0.bytes(), self.0.capacity())
    }

    fn area(&self, is_contiguous: bool) -> PyResult<(u64, Vec<usize>)> {
        let area = self.0.area(is_contiguous).map_err(to_python)?;
        Ok((area.address(), area.shape().into()))
    }

    /// `flags` say whether scales are rounded, and whether the call is split.
    fn dispatch<'py>(
        &self,
        given: (Pair<'py>, Object<'py>),
        results: (Pair<'py>, Object<'py>, HandleFields<'py>),
        optional: [Option<Object<'py>>; 6],
        flags: [bool; 2],
    ) -> PyResult<Option<Half>> {
        let ((x, ids), (out, counts, fields), [rounds_scales, is_split]) = (given, results, flags);
        let (py, stream) = (ids.py(), stream("x", &x.0, None)?);
        let call = Dispatch::new(
            operand("x", &x)?,
            lasting_view("ids", &ids)?,
            operand("out", &out)?,
            lasting_view("counts", &counts)?,
            handle(&fields)?,
        );
        let methods: [(_, Method<Dispatch<'static>>); 6] = [
            ("expert_map", Dispatch::expert_map),
            ("invalid_ids", Dispatch::invalid_ids),
            ("sources", Dispatch::sources),
            ("received", Dispatch::received),
            ("waited", Dispatch::waited),
            ("masked", Dispatch::masked),
        ];
        let call = with_optional(
            if rounds_scales { call.round_scales() } else { call },
            methods,
            &optional,
        )?;
        let sent = launch(py, || match is_split {
            true => self.0.send_dispatch(&stream, &call).map(Some),
            false => self.0.dispatch(&stream, &call).map(|()| None),
        })?;
        // All the optional tensors but the expert map are written.
        let written =
            [&out.0, &counts].into_iter().chain(&out.1).chain(optional[1..].iter().flatten());
        record(py, written, || [&x.0].into_iter().chain(&x.1))?;
        Ok(sent.map(|receipt| Half::new(|stream| receipt.receive(stream))))
    }

    fn combine<'py>(
        &self,
        given: (Object<'py>, Option<Object<'py>>, HandleFields<'py>),
        out: Pair<'py>,
        optional: [Option<Object<'py>>; 3],
        is_split: bool,
    ) -> PyResult<Option<Half>> {
        let (rows, weights, fields) = given;
        let (py, stream) = (rows.py(), stream("rows", &rows, None)?);
        let factors = weights.as_ref().map(|it| lasting_view("weights", it)).transpose()?;
        let call = Combine::new(
            lasting_view("rows", &rows)?,
            factors,
            handle(&fields)?,
            operand("out", &out)?,
        );
        let methods: [(_, Method<Combine<'static>>); 3] =
            [("shared", Combine::shared), ("waited", Combine::waited), ("masked", Combine::masked)];
        let call = with_optional(call, methods, &optional)?;
        let sent = launch(py, || match is_split {
            true => self.0.send_combine(&stream, &call).map(Some),
            false => self.0.combine(&stream, &call).map(|()| None),
        })?;
        let [shared, watched @ ..] = &optional;
        let written = [&out.0].into_iter().chain(watched.iter().flatten());
        record(py, written, || [&rows].into_iter().chain(&weights).chain(shared))?;
        Ok(sent.map(|receipt| Half::new(|stream| receipt.receive(stream))))
    }
}
