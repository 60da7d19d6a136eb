//! The sharded table.

use pyo3::prelude::*;
use warpsmith::engram::{self, Fetch, Memory};

use crate::{
    Count, Object,
    detached::Detached,
    ep::Half,
    group::Group,
    launch, record,
    tensor::{lasting_view, stream, view},
};

#[pyclass(frozen, module = "warpsmith._native")]
pub struct Table(Detached<engram::Table>);

#[pymethods]
impl Table {
    #[new]
    fn new(
        group: &Group,
        like: Object<'_>,
        dtype: &str,
        shape: [usize; 2],
        on_host: bool,
    ) -> PyResult<Self> {
        let (stream, memory) =
            (stream("device", &like, None)?, if on_host { Memory::Host } else { Memory::Gpu });
        let make = || engram::Table::new(&group.0, &stream, dtype.parse()?, shape, memory);
        launch(like.py(), make).map(|it| Self(it.into()))
    }

    fn write(&self, first: usize, values: Object<'_>) -> PyResult<()> {
        let (stream, rows) = (stream("values", &values, None)?, view("values", &values)?);
        launch(values.py(), || self.0.write(&stream, first, rows))
    }

    /// `scales` are the table's and the result's.
    fn fetch<'py>(
        &self,
        tensors: [Object<'py>; 2],
        scales: Option<[Object<'py>; 2]>,
        invalid: Option<Object<'py>>,
        manner: (Option<Count>, bool),
    ) -> PyResult<Option<Half>> {
        let ([indices, out], (sms, is_split)) = (tensors, manner);
        let stream = stream("indices", &indices, sms)?;
        let mut fetch = Fetch::new(lasting_view("indices", &indices)?, lasting_view("out", &out)?);
        if let Some([table, out]) = &scales {
            fetch =
                fetch.scales(lasting_view("scales", table)?, lasting_view("scales of out", out)?);
        }
        if let Some(counter) = &invalid {
            fetch = fetch.invalid_indices(lasting_view("invalid_indices", counter)?);
        }
        let issued = launch(out.py(), || match is_split {
            true => self.0.issue(&stream, &fetch).map(Some),
            false => self.0.fetch(&stream, &fetch).map(|()| None),
        })?;
        let [table, out_scales] = [0, 1].map(|side| scales.as_ref().map(|both| &both[side]));
        record(out.py(), [&out].into_iter().chain(out_scales).chain(&invalid), || table)?;
        Ok(issued.map(|pending| Half::new(|stream| pending.wait(stream))))
    }
}
