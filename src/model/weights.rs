//! A layer's weights on a device.

use std::path::Path;

use indexmap::IndexMap;

use super::{Model, assembly::Assembly, part::Part};
use crate::{
    DType, Result, Stream, Tensor, TensorView,
    moe::{Layer, Routing},
};

/// One rank's share of one MoE layer. The results of all ranks add up to the whole layer's.
///
/// ```no_run
/// use warpsmith::{DType, Device, Model, Stream, Tensor};
///
/// let stream = Stream::new(&Device::cuda(0)?)?;
/// let weights = Model::open("gpt-oss-120b")?.load(&stream, "gpt-oss-120b", 0, 0)?;
/// let layer = weights.layer()?;
/// let x = Tensor::zeros(&stream, DType::Bf16, &[16, 2880])?;
/// let workspace = Tensor::zeros(&stream, DType::Uint8, &[layer.workspace_bytes(16, 4)?])?;
/// layer.run(&stream, &x, &weights.routing()?, &x, &workspace)?;
/// # Ok::<(), warpsmith::Error>(())
/// ```
#[derive(Debug)]
pub struct Weights {
    model: Model,
    rank: usize,
    /// Whether the checkpoint had a config that describes this model.
    follows_config: bool,
    assembly: Assembly,
    tensors: IndexMap<String, Tensor>,
}

impl Model {
    /// Loads the share of `rank`, which is `ep_index × tp + tp_index`, of the MoE layer with the
    /// index `layer`. `checkpoint` is a safetensors file, or a folder of them with or without an
    /// index. A tensor that is missing, misshapen or cut off is an error that names it.
    pub fn load(
        &self,
        stream: &Stream,
        checkpoint: impl AsRef<Path>,
        layer: usize,
        rank: usize,
    ) -> Result<Weights> {
        let mut tensors = IndexMap::new();
        let kept = &mut tensors;
        let assembly =
            self.fill(stream, checkpoint.as_ref(), [layer, rank], None, move |_, parts| {
                for Part { name, dtype, shape, .. } in parts {
                    kept.insert(name.clone(), Tensor::unfilled(stream, *dtype, shape)?);
                }
                Ok(IndexMap::values(kept).map(Tensor::view).collect())
            })?;
        let own = self.with_config_of(checkpoint.as_ref());
        let follows_config =
            matches!(own, Ok(Some(own)) if own.description.layers == self.description.layers);
        Ok(Weights { model: self.clone(), rank, follows_config, assembly, tensors })
    }

    /// The same ranks, of the model that a checkpoint's own `config.json` describes.
    fn with_config_of(&self, checkpoint: &Path) -> Result<Option<Self>> {
        let config = checkpoint.join("config.json");
        let open = || {
            let Self { config, description, .. } =
                Self::open_with(&config, self.family.as_deref())?;
            Self { config, description, ..self.clone() }
                .redundant(&self.redundant)?
                .sharded(self.ep, self.tp)
        };
        config.is_file().then(open).transpose()
    }

    /// For the Python package, whose tensors PyTorch allocates. Before anything is copied, `place`
    /// is given each tensor's name, type and shape, and JSON that says how they make the layer.
    /// A reload brings that of the `loaded` layer.
    #[doc(hidden)]
    pub fn load_into<'v>(
        &self,
        stream: &Stream,
        checkpoint: &Path,
        layer_and_rank: [usize; 2],
        loaded: Option<&str>,
        place: impl FnOnce(&[(&str, DType, &[usize])], String) -> Result<Vec<TensorView<'v>>>,
    ) -> Result<()> {
        let described = |assembly: &Assembly, parts: &[Part<'_>]| {
            let tensors = parts.iter().map(|it| (it.name.as_str(), it.dtype, &it.shape[..]));
            place(&Vec::from_iter(tensors), assembly.to_json().to_string())
        };
        self.fill(stream, checkpoint, layer_and_rank, loaded, described).map(drop)
    }
}

impl Weights {
    /// Overwrites them in place, so that a captured graph replays with the new ones. The checkpoint
    /// is checked and read into host memory first. One that is faulty, or is written to meanwhile,
    /// changes nothing.
    ///
    /// If the model was that of the first checkpoint's `config.json`, a config in this one must give
    /// the same sizes, router and activation.
    pub fn reload(
        &self,
        stream: &Stream,
        checkpoint: impl AsRef<Path>,
        layer: usize,
    ) -> Result<()> {
        let (checkpoint, loaded) = (checkpoint.as_ref(), self.assembly.to_json().to_string());
        let own = if self.follows_config { self.model.with_config_of(checkpoint)? } else { None };
        let views = |_: &_, _: &[Part<'_>]| Ok(self.tensors.values().map(Tensor::view).collect());
        let model = own.as_ref().unwrap_or(&self.model);
        model.fill(stream, checkpoint, [layer, self.rank], Some(&loaded), views).map(drop)
    }

    /// The experts.
    pub fn layer(&self) -> Result<Layer<'_>> {
        self.assembly.layer(&|name| self.tensors[name].view())
    }

    /// The model's own gate and router. Give it the [token ids](Routing::token_ids) for a model with
    /// hash routing, and Gemma 4's residual as the [gate's input](Routing::gate_input).
    pub fn routing(&self) -> Result<Routing<'_>> {
        Ok(self.assembly.routing(&|name| self.tensors[name].view()))
    }
}
