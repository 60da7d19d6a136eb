//! A layer's weights on a device.

use std::path::Path;

use indexmap::IndexMap;
use serde_json::json;

use super::{Model, cut::Part, load::Held};
use crate::{
    Activation, DType, Error, Operand, Result, Stream, Tensor, TensorView,
    moe::{Layer, Mlp, Routing},
    mxfp4,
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
    held: Held,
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
        let held =
            self.fill(stream, checkpoint.as_ref(), [layer, rank], false, move |_, parts| {
                for Part { name, dtype, shape, .. } in parts {
                    kept.insert(name.clone(), Tensor::unfilled(stream, *dtype, shape)?);
                }
                Ok(IndexMap::values(kept).map(Tensor::view).collect())
            })?;
        Ok(Weights { model: self.clone(), rank, held, tensors })
    }

    /// For the Python package, whose tensors PyTorch allocates. Before anything is copied, `place`
    /// is given each tensor's name, type and shape, and JSON with the rest of what makes the layer.
    #[doc(hidden)]
    pub fn load_into<'v>(
        &self,
        stream: &Stream,
        checkpoint: &Path,
        layer_and_rank: [usize; 2],
        is_in_use: bool,
        place: impl FnOnce(&[(&str, DType, &[usize])], String) -> Result<Vec<TensorView<'v>>>,
    ) -> Result<()> {
        let described = |held: Held, parts: &[Part<'_>]| {
            let tensors = parts.iter().map(|it| (it.name.as_str(), it.dtype, &it.shape[..]));
            place(&Vec::from_iter(tensors), held.to_json()?)
        };
        self.fill(stream, checkpoint, layer_and_rank, is_in_use, described).map(drop)
    }
}

impl Held {
    fn to_json(self) -> Result<String> {
        let Self { sizes, first_expert, intermediate } = self;
        let (curve, [alpha, limit]) = sizes.activation.check()?;
        let activation = match sizes.activation {
            Activation::ClampedSilu { .. } => json!({ "alpha": alpha, "limit": limit }),
            _ => json!(curve.name()),
        };
        let router = json!({
            "scoring": sizes.scoring.name(), "top_k": sizes.top_k, "groups": sizes.groups.0,
            "top_groups": sizes.groups.1, "renormalize": sizes.renormalize, "scale": sizes.scale,
        });
        let layer = json!({
            "hidden": sizes.hidden, "intermediate": intermediate, "activation": activation,
            "part_of": [first_expert, sizes.experts], "router": router,
        });
        Ok(layer.to_string())
    }
}

impl Weights {
    /// Overwrites them in place, so that a captured graph replays with the new ones. The checkpoint
    /// is checked and read into host memory first, by the config that they were loaded by. One that
    /// is faulty, or is written to meanwhile, changes nothing.
    pub fn reload(
        &self,
        stream: &Stream,
        checkpoint: impl AsRef<Path>,
        layer: usize,
    ) -> Result<()> {
        let views = |_, _: &[Part<'_>]| Ok(self.tensors.values().map(Tensor::view).collect());
        self.model.fill(stream, checkpoint.as_ref(), [layer, self.rank], true, views).map(drop)
    }

    /// The experts.
    pub fn layer(&self) -> Result<Layer<'_>> {
        let shared = self.find("shared.down").map(|_| self.mlp("shared")).transpose()?;
        let layer = Layer::new(self.mlp("experts")?, shared)?;
        layer.part_of(self.held.first_expert, self.held.sizes.experts)
    }

    /// The model's own gate and router.
    pub fn routing(&self) -> Result<Routing<'_>> {
        let router = self.held.sizes.router(self.find("router.bias"));
        Ok(Routing::gate(self.get("gate")?, self.find("gate.bias"), router))
    }

    fn find(&self, name: &str) -> Option<TensorView<'_>> {
        self.tensors.get(name).map(Tensor::view)
    }

    fn get(&self, name: &str) -> Result<TensorView<'_>> {
        self.find(name).ok_or_else(|| Error::argument(name, "was not loaded"))
    }

    fn mlp(&self, name: &str) -> Result<Mlp<'_>> {
        let Held { sizes, intermediate, .. } = self.held;
        let operand = |projection: &str, n, k| -> Result<Operand<'_>> {
            let values = self.get(&format!("{name}.{projection}"))?;
            match self.find(&format!("{name}.{projection}.scales")) {
                Some(scales) => Ok(Operand::scaled(values, scales)),
                None if values.dtype() == DType::Uint8 => mxfp4::weights(values, n, k),
                None => Ok(values.into()),
            }
        };
        let [gate, up] = ["gate", "up"].map(|it| operand(it, intermediate, sizes.hidden));
        let mlp = Mlp::new(gate?, up?, operand("down", sizes.hidden, intermediate)?);
        let mlp = mlp.activation(sizes.activation);
        Ok(match ["gate", "up", "down"].map(|it| self.find(&format!("{name}.{it}.bias"))) {
            [Some(gate), Some(up), Some(down)] => mlp.biases(gate, up, down),
            _ => mlp,
        })
    }
}
