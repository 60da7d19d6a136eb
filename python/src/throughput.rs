//! The high-throughput exchange.

use pyo3::prelude::*;
use warpsmith::ep::throughput::{self, Combine, Dispatch, Handle, Options};

use crate::{
    Object,
    detached::Detached,
    group::Group,
    launch, record,
    tensor::{operand, optional_view, stream, view},
};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    experts: usize,
    dtype: String,
    sms: Option<usize>,
    scratch_bytes: usize,
}

/// The places, the table, the index, and whether rows are expanded.
type HandleFields<'py> = (Object<'py>, Object<'py>, Object<'py>, bool);

fn handle<'py>((places, table, index, is_expanded): &HandleFields<'py>) -> PyResult<Handle<'py>> {
    let handle =
        Handle::new(view("layout", places)?, view("layout", table)?, view("layout", index)?);
    Ok(if *is_expanded { handle.expanded() } else { handle })
}

#[pyclass(frozen, module = "warpsmith._native")]
pub struct ThroughputExchange(Detached<throughput::Exchange>);

#[pymethods]
impl ThroughputExchange {
    #[new]
    fn new(group: &Group, like: Object<'_>, settings: Settings) -> PyResult<Self> {
        let (stream, Settings { experts, dtype, sms, scratch_bytes }) =
            (stream("device", &like, None)?, settings);
        let make = || {
            let options = Options::new(experts).dtype(dtype.parse()?).scratch_bytes(scratch_bytes);
            throughput::Exchange::new(
                &group.0,
                &stream,
                &sms.into_iter().fold(options, Options::sms),
            )
        };
        launch(like.py(), make).map(|it| Self(it.into()))
    }

    fn bytes_and_table_len(&self) -> (usize, usize) {
        (self.0.bytes(), self.0.table_len())
    }

    fn lay_out<'py>(
        &self,
        ids: Object<'py>,
        alignment: usize,
        places: Object<'py>,
        table: Object<'py>,
    ) -> PyResult<()> {
        let (stream, given) = (stream("ids", &ids, None)?, view("ids", &ids)?);
        let (places, table) = (view("layout", &places)?, view("layout", &table)?);
        launch(ids.py(), || self.0.lay_out(&stream, given, alignment, places, table))
    }

    /// `weights` are those that are sent, and those that are written.
    fn dispatch<'py>(
        &self,
        x: Object<'py>,
        fields: HandleFields<'py>,
        out: Object<'py>,
        ids: Option<Object<'py>>,
        weights: Option<[Object<'py>; 2]>,
    ) -> PyResult<()> {
        let (py, stream) = (x.py(), stream("x", &x, None)?);
        let mut call = Dispatch::new(operand("x", &x)?, handle(&fields)?, operand("out", &out)?);
        if let Some(ids) = &ids {
            call = call.ids(view("ids", ids)?);
        }
        if let Some([sent, written]) = &weights {
            call = call.weights(view("weights", sent)?, view("weights", written)?);
        }
        launch(py, || self.0.dispatch(&stream, &call))?;
        let (sent, written) = weights.as_ref().map(|[sent, written]| (sent, written)).unzip();
        record(py, [&out].into_iter().chain(written), || [&x].into_iter().chain(sent))
    }

    fn combine<'py>(
        &self,
        rows: Object<'py>,
        fields: HandleFields<'py>,
        out: Object<'py>,
        biases: Vec<Object<'py>>,
        weights: Option<[Object<'py>; 2]>,
    ) -> PyResult<()> {
        let (py, stream) = (rows.py(), stream("rows", &rows, None)?);
        let mut call = Combine::new(view("rows", &rows)?, handle(&fields)?, view("out", &out)?);
        if let Some(first) = biases.first() {
            call = call.bias(view("bias", first)?, optional_view("bias", biases.get(1))?);
        }
        if let Some([sent, written]) = &weights {
            call = call.weights(view("weights", sent)?, view("weights", written)?);
        }
        launch(py, || self.0.combine(&stream, &call))?;
        let (sent, written) = weights.as_ref().map(|[sent, written]| (sent, written)).unzip();
        record(py, [&out].into_iter().chain(written), || {
            [&rows].into_iter().chain(sent).chain(&biases)
        })
    }
}
