//! What follows from a model's config: its kernels and its weights.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use warpsmith::{DType, Model};

use crate::{
    Object, Raised, interruptibly, launch,
    tensor::{lasting_view, stream},
};

/// The family to read a model as, its redundant experts, and whether activations are FP8.
type Reading = (Option<String>, Vec<usize>, Option<bool>, bool);

fn open(config: &Path, (family, redundant, fp8, fp4): &Reading) -> warpsmith::Result<Model> {
    let model = match family {
        Some(family) => Model::open_as(config, family)?,
        None => Model::open(config)?,
    };
    let model = model.redundant(redundant)?.fp4_activations(*fp4)?;
    fp8.iter().try_fold(model, |model, &is_on| model.fp8_activations(is_on))
}

/// On the device of the tensor `like`. `ranks` is ep and tp.
#[pyfunction]
pub fn preload(
    config: PathBuf,
    reading: Reading,
    ranks: (usize, usize),
    max_tokens: usize,
    batch_invariant: bool,
    like: Object<'_>,
) -> PyResult<usize> {
    let device = stream("device", &like, None)?.device().clone();
    let model = || open(&config, &reading)?.sharded(ranks.0, ranks.1);
    let load = || model()?.batch_invariant(batch_invariant).preload(&device, max_tokens);
    launch(like.py(), load)
}

/// `place(parts, assembly)` gives a tensor for each (name, dtype, shape), and keeps them alive.
/// A reload brings the assembly of the `loaded` layer.
#[pyfunction]
pub fn load<'py>(
    folder: PathBuf,
    reading: Reading,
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
    let model = || open(&folder, &reading)?.sharded(ep, tp).map(|it| it.own_tokens(own_tokens));
    let done = interruptibly(like.py(), || {
        model()?.load_into(&stream, &folder, layer_and_rank, loaded, place)
    })?;
    done.map_err(|error| raised.or(error))
}
