//! Copies one rank's share of a layer from a checkpoint to a device.

use std::{collections::HashSet, path::Path};

use super::{
    Model,
    assembly::Assembly,
    checkpoint::Checkpoint,
    cut::Part,
    family::ExpertLayout,
    layer::{Experts, Sizes},
    reader::Reader,
};
use crate::{Error, Result, Stream, TensorView, error::require, ops::Format};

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
        let names = self.description.tensors;
        let checkpoint = Checkpoint::open(path, named, layer, names)?;
        let sizes = self.stored_sizes(&checkpoint)?;
        let count = sizes.experts / self.ep;
        let first_expert = rank / self.tp * count;
        let reader = Reader {
            names,
            checkpoint: &checkpoint,
            sizes,
            fp8: stream.device().fp8(),
            experts: first_expert..first_expert + count,
            tp: (rank % self.tp, self.tp),
            has_own_tokens: self.has_own_tokens,
            parts: Vec::new(),
            used: HashSet::new(),
        };
        let (assembly, parts) = reader.read()?;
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
        let mut placed = parts.iter().zip(views);
        if loaded.is_some() {
            let staged = parts.iter().map(|part| part.read().collect::<Result<Vec<_>>>());
            let staged = staged.collect::<Result<Vec<_>>>()?;
            checkpoint.check_unchanged()?;
            for ((part, view), pieces) in placed.zip(staged) {
                part.write(stream, view, pieces.into_iter().map(Ok))?;
            }
        } else {
            placed.try_for_each(|(part, view)| part.write(stream, view, part.read()))?;
            checkpoint.check_unchanged()?;
        }
        Ok(assembly)
    }

    /// The config's layer, with each kind of expert in the format that the checkpoint has here.
    fn stored_sizes(&self, checkpoint: &Checkpoint) -> Result<Sizes> {
        let layers = &self.description.layers;
        let named = |start: &str, end: &str| {
            checkpoint.names().find(|name| name.starts_with(start) && name.ends_with(end))
        };
        let refuse_any = |start, end, problem| match named(start, end) {
            Some(name) => Err(checkpoint.refuse(name, problem)),
            None => Ok(()),
        };
        let (mut sizes, experts) = (layers[0], self.description.tensors.experts);
        let ExpertLayout::Separate { shared: shared_stem, .. } = self.description.tensors.layout
        else {
            refuse_any(
                experts,
                "_proj",
                "is not in MXFP4, the one format of gpt-oss that is supported",
            )?;
            let problem = "must have the quant_method mxfp4 for gpt-oss to be loaded";
            return Some(sizes)
                .filter(|it| it.routed.format.is_packed())
                .ok_or_else(|| self.config.refuse_whole(problem));
        };
        refuse_any(
            experts,
            "_proj",
            "stacks all experts, which is not supported; they must be stored one by one",
        )?;
        refuse_any(
            "shared_expert.",
            "",
            "is of a shared expert with a gate of its own, which is not supported",
        )?;
        refuse_any(
            "",
            ".weight_scale",
            "is a kind of scale that is not supported; FP8 weights need a weight_scale_inv for each 128x128 block",
        )?;
        if let Some(packing) =
            sizes.routed.format.packing().filter(|_| named(experts, ".weight").is_none())
        {
            let problem =
                format!("has {} weights, which can be loaded only for gpt-oss", packing.title);
            return Err(self.config.refuse_whole(problem));
        }

        let has_blocks = layers.iter().any(|layer| layer.routed.format == Format::BLOCK);
        let stored = |part: Experts, stem| match named(stem, ".weight_scale_inv") {
            None => Ok(Experts { format: Format::UNSCALED, ..part }),
            Some(_) if has_blocks => Ok(Experts { format: Format::BLOCK, ..part }),
            Some(name) => Err(checkpoint.refuse(
                name,
                "needs a config with FP8 in 128x128 blocks, the one kind that can be loaded",
            )),
        };
        sizes.routed = stored(sizes.routed, experts)?;
        // A family's default alone does not call for tensors.
        let has_shared = self.description.states_shared || named(shared_stem, "").is_some();
        let shared = sizes.shared.filter(|_| has_shared);
        sizes.shared = shared.map(|shared| stored(shared, shared_stem)).transpose()?;
        Ok(sizes)
    }
}
