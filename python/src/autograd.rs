//! Tells PyTorch's autograd what a call has written, and from what. `_autograd.py` has the rest.

use std::sync::OnceLock;

use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    Object,
    calls::{intern, without_forks},
};

/// The names of `_autograd.py`.
#[derive(FromPyObject)]
struct Torch {
    #[pyo3(attribute("Tensor"))]
    tensor_type: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    raise_versions: Py<PyAny>,
    forbid_backward: Py<PyAny>,
}

impl Torch {
    /// There is none until the program has imported PyTorch.
    fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static FOUND: OnceLock<Torch> = OnceLock::new();
        if FOUND.get().is_none() {
            let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
            if modules
                .cast::<PyDict>()?
                .get_item(intern!(py, "torch"))?
                .is_some_and(|it| !it.is_none())
            {
                let _ =
                    FOUND.set(without_forks(py, || py.import("warpsmith._autograd")?.extract())?);
            }
        }
        Ok(FOUND.get())
    }

    /// Adds `object` if it is one of PyTorch's tensors, or those in it if it is a tuple.
    fn gather<'py>(&self, object: &Object<'py>, into: &mut Vec<Object<'py>>) -> PyResult<()> {
        let tensor_type = self.tensor_type.bind(object.py());
        if object.is_exact_instance(tensor_type) {
            into.push(object.clone());
        } else if let Ok(tuple) = object.cast::<PyTuple>() {
            tuple.iter().try_for_each(|item| self.gather(&item, into))?;
        } else if object.get_type().is_subclass(tensor_type)? {
            into.push(object.clone());
        }
        Ok(())
    }
}

/// Call it after a launch. `read` is asked for only where gradients are on.
pub fn record<'a, 'b, 'py: 'a + 'b, Read: IntoIterator<Item = &'b Object<'py>>>(
    py: Python<'py>,
    written: impl IntoIterator<Item = &'a Object<'py>>,
    read: impl FnOnce() -> Read,
) -> PyResult<()> {
    let Some(torch) = Torch::get(py)? else { return Ok(()) };
    let mut tensors = Vec::with_capacity(16);
    written.into_iter().try_for_each(|it| torch.gather(it, &mut tensors))?;
    let outputs = PyTuple::new(py, &tensors)?;
    torch.raise_versions.call1(py, (&outputs,))?;
    if !torch.is_grad_enabled.call0(py)?.is_truthy(py)? {
        return Ok(());
    }
    read().into_iter().try_for_each(|it| torch.gather(it, &mut tensors))?;
    for tensor in &tensors {
        if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
            return torch.forbid_backward.call1(py, (outputs, &tensors)).map(drop);
        }
    }
    Ok(())
}
