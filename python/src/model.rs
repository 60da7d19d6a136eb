//! What follows from a model's config: its kernels and its weights.

use std::path::PathBuf;

use pyo3::prelude::*;
use warpsmith::{DType, Model};

use crate::{
    Object, Raised, interruptibly, launch,
    tensor::{lasting_view, stream},
};

/// On the device of the tensor `like`. `ranks` is ep and tp.
#[pyfunction]
pub fn preload(
    config: PathBuf,
    ranks: (usize, usize),
    max_tokens: usize,
    batch_invariant: bool,
    like: Object<'_>,
) -> PyResult<usize> {
    let device = stream("device", &like, None)?.device().clone();
    let model = || Model::open(config)?.sharded(ranks.0, ranks.1);
    let load = || model()?.batch_invariant(batch_invariant).preload(&device, max_tokens);
    launch(like.py(), load)
}

/// `place(parts, assembly)` gives a tensor for each (name, dtype, shape), and keeps them alive.
/// A reload brings the assembly of the `loaded` layer.
#[pyfunction]
pub fn load<'py>(
    folder: PathBuf,
    ranks: (usize, usize, bool),
    layer_and_rank: [usize; 2],
    loaded: Option<&str>,
    like: &Object<'py>,
    place: &Object<'py>,
) -> PyResult<()> {
    let stream = stream("device", like, None)?;
    let (ep, tp, own_tokens) = ranks;
    let (mut raised, place) = (Raised::default(), place.as_unbound());
    let place = |parts: &[(&str, DType, &[usize])], assembly: String| {
        raised.during(|py| {
            let named = parts.iter().map(|&(name, dtype, shape)| (name, dtype.to_string(), shape));
            let tensors = place.bind(py).call1((Vec::from_iter(named), assembly))?.try_iter()?;
            parts.iter().zip(tensors).map(|((name, ..), it)| lasting_view(name, &it?)).collect()
        })
    };
    let model = || Model::open(&folder)?.sharded(ep, tp).map(|it| it.own_tokens(own_tokens));
    let done = interruptibly(like.py(), || {
        model()?.load_into(&stream, &folder, layer_and_rank, loaded, place)
    })?;
    done.map_err(|error| raised.or(error))
}
