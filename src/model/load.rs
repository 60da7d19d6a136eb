//! Copies one rank's share of a layer from a checkpoint to a device.

use std::path::Path;

use super::{
    Model,
    assembly::Assembly,
    checkpoint::Checkpoint,
    part::{Content, Part},
    reader::Reader,
};
use crate::{Error, Result, Stream, TensorView, error::require};

impl Model {
    /// Checks the whole layer, asks `place` for each part's memory, and only then copies. Where
    /// that memory holds a `loaded` layer, the whole share is read first, so that a failure leaves it alone.
    pub(super) fn fill<'v>(
        &self,
        stream: &Stream,
        path: &Path,
        [layer, rank]: [usize; 2],
        loaded: Option<&str>,
        place: impl FnOnce(&Assembly, &[Part<'_>]) -> Result<Vec<TensorView<'v>>>,
    ) -> Result<Assembly> {
        let ranks = self.ep * self.tp;
        require!(rank < ranks, "rank", "must be under ep x tp, which is {ranks}, not {rank}");
        if let Some(conflict) = &self.description.conflict {
            return Err(conflict.clone());
        }
        let named =
            self.config.optional(&["transformers_weights"], "a file's name", |it| it.as_str())?;
        let checkpoint = Checkpoint::open(path, named, layer, &self.description.family.tensors)?;
        let (assembly, parts) =
            Reader::read(self, &checkpoint, stream.device().target(), [layer, rank])?;
        if let Some(difference) = loaded.and_then(|loaded| assembly.difference(loaded)) {
            return Err(Error::file(
                path,
                format!("layer {layer} {difference}; load it as a new layer"),
            ));
        }

        let views = place(&assembly, &parts)?;
        require!(views.len() == parts.len(), "weights", "must be those of this layer");
        for (Part { name, dtype, shape, .. }, view) in parts.iter().zip(&views) {
            let is_here = view.device == stream.device().facts().id && view.is_contiguous();
            require!(
                is_here && view.dtype() == *dtype && view.shape() == shape,
                name,
                "must be contiguous {dtype} of the shape {shape:?}, on the stream's device"
            );
        }
        let derived = |index: usize| {
            let is_derived = matches!(parts.get(index + 1)?.content, Content::Derived);
            is_derived.then(|| views[index + 1])
        };
        let mut placed =
            parts.iter().enumerate().map(|(index, part)| (part, views[index], derived(index)));
        if loaded.is_some() {
            let staged = parts.iter().map(|part| part.read().collect::<Result<Vec<_>>>());
            let staged = staged.collect::<Result<Vec<_>>>()?;
            checkpoint.check_unchanged()?;
            for ((part, view, derived), pieces) in placed.zip(staged) {
                part.write(stream, view, derived, pieces.into_iter().map(Ok))?;
            }
        } else {
            placed.try_for_each(|(part, view, derived)| {
                part.write(stream, view, derived, part.read())
            })?;
            checkpoint.check_unchanged()?;
        }
        Ok(assembly)
    }
}
