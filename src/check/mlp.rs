//! An MLP's random weights, on the host and on the device.

use std::{collections::BTreeMap, ops::Range};

use fastrand::Rng;

use super::{
    gemm_inputs::partials,
    host::{Host, HostOperand},
    placed::{Placed, PlacedOperand, Placement},
    reference::{Expected, through_fp8},
};
use crate::{
    Activation, DType, Error, Gemm, Groups, Operand, Result, Stream, TensorView,
    moe::Mlp,
    ops::{Format, SCALE_BLOCK, gemm::Links},
};

/// Of FP8 tensors with one scale. Values of about 1 then stay far from both ends of the recipe.
pub(crate) const STATIC_SCALE: f64 = 0.11;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    /// What the GEMMs multiply.
    pub dtype: DType,
    pub format: Format,
    pub activation: Activation,
    /// If not, the gate's weights are not used.
    pub is_gated: bool,
    pub biased: bool,
    /// Whether FP8 activations have [`STATIC_SCALE`].
    pub is_static: bool,
}

impl Recipe {
    pub const fn plain(dtype: DType, format: Format) -> Self {
        Self {
            dtype,
            format,
            activation: Activation::Silu,
            is_gated: true,
            biased: false,
            is_static: false,
        }
    }

    pub const fn ungated(self) -> Self {
        Self { activation: Activation::Relu2, is_gated: false, ..self }
    }

    fn mlp<'a>(&self, [gate, up, down]: [Operand<'a>; 3]) -> Mlp<'a> {
        match self.is_gated {
            true => Mlp::new(gate, up, down).activation(self.activation),
            false => Mlp::ungated(up, down, self.activation),
        }
    }

    /// Room for activations of this type.
    pub fn poisoned(&self, stream: &Stream, shape: &[usize]) -> Result<PlacedOperand> {
        let rows = PlacedOperand::poisoned(stream, self.dtype, shape, Placement::Padded)?;
        if self.is_static { rows.with_scale(stream, STATIC_SCALE) } else { Ok(rows) }
    }
}

/// Gate, up and down.
pub(crate) struct Weights {
    pub recipe: Recipe,
    host: [HostOperand; 3],
    placed: Vec<PlacedOperand>,
    biases: Vec<(Host, Placed)>,
    static_scale: Placed,
}

impl Weights {
    /// `shape` is that of the gate projection.
    pub fn random(
        stream: &Stream,
        rng: &mut Rng,
        recipe: Recipe,
        shape: &[usize],
        placement: Placement,
    ) -> Result<Self> {
        let mut down = shape.to_vec();
        down.swap(shape.len() - 2, shape.len() - 1);
        let shapes = [shape, shape, &down];
        let host = shapes.map(|shape| {
            let deviation = (shape[shape.len() - 1] as f64).sqrt().recip();
            HostOperand::random(rng, recipe.dtype, shape, recipe.format, deviation)
        });
        let placed = host.iter().map(|matrix| PlacedOperand::new(stream, matrix, placement, false));
        let biases = shapes.into_iter().filter(|_| recipe.biased).map(|shape| {
            let bias = Host::normal(rng, DType::Fp32, &shape[..shape.len() - 1], 0.5);
            Placed::new(stream, &bias, placement).map(|placed| (bias, placed))
        });
        let scale = Host::new(DType::Fp32, &[1], [STATIC_SCALE]);
        Ok(Self {
            recipe,
            placed: placed.collect::<Result<_>>()?,
            biases: biases.collect::<Result<_>>()?,
            static_scale: Placed::new(stream, &scale, Placement::Dense)?,
            host,
        })
    }

    fn bias(&self, projection: usize) -> Option<TensorView<'_>> {
        self.biases.get(projection).map(|(_, placed)| placed.view())
    }

    pub fn mlp(&self) -> Mlp<'_> {
        let mut mlp = self.recipe.mlp([0, 1, 2].map(|index| self.placed[index].operand()));
        if let [Some(gate), Some(up), Some(down)] = [0, 1, 2].map(|index| self.bias(index)) {
            mlp = if self.recipe.is_gated {
                mlp.biases(gate, up, down)
            } else {
                mlp.ungated_biases(up, down)
            };
        }
        let scale = self.static_scale.view();
        if self.recipe.is_static { mlp.static_scales(scale, scale) } else { mlp }
    }

    /// Some `channels` of some `experts`, without biases. Block scales must not be cut.
    pub fn shard<'a>(&'a self, experts: Range<usize>, channels: Range<usize>) -> Result<Mlp<'a>> {
        let [gate, up, down] = [(0, 1), (1, 1), (2, 2)].map(|(index, axis)| {
            let whole = self.placed[index].operand();
            let cut = |view: TensorView<'a>, unit: usize| {
                view.slice(0, experts.clone())?
                    .slice(axis, channels.start / unit..channels.end.div_ceil(unit))
            };
            let scales = whole.scales.map(|scales| cut(scales, SCALE_BLOCK)).transpose()?;
            Ok::<_, Error>(Operand { scales, ..cut(whole.values, 1)?.into() })
        });
        Ok(self.recipe.mlp([gate?, up?, down?]))
    }

    /// The two GEMMs as separate calls, with so many fp32 `sums` for a split of K.
    pub fn run(
        &self,
        stream: &Stream,
        x: &PlacedOperand,
        ends: Option<TensorView<'_>>,
        dtype: DType,
        sums: usize,
    ) -> Result<PlacedOperand> {
        let [_, rows, hidden] = x.values.view().extents();
        let between = self.recipe.poisoned(stream, &[rows, self.host[0].values.extents()[1]])?;
        let out = PlacedOperand::poisoned(stream, dtype, &[rows, hidden], Placement::Padded)?;
        let Recipe { activation, is_gated, .. } = self.recipe;
        let by =
            |index: usize| Gemm::new(x.operand(), self.placed[index].operand(), between.operand());
        let mut first = if is_gated {
            by(0).gated(self.placed[1].operand(), activation)
        } else {
            by(1).ungated(activation)
        };
        let mut second = Gemm::new(between.operand(), self.placed[2].operand(), out.operand());
        if let [Some(gate), Some(up), Some(down)] = [0, 1, 2].map(|index| self.bias(index)) {
            first = if is_gated { first.bias(gate).up_bias(up) } else { first.bias(up) };
            second = second.bias(down);
        }
        let partials = partials(stream, sums)?;
        let links = Links { partials: Some(partials.view()), ..Links::default() };
        for gemm in [first, second].map(|it| it.linked(links)) {
            ends.map_or(gemm, |ends| gemm.grouped(Groups::Ends(ends))).run(stream)?;
        }
        stream.synchronize()?;
        Ok(out)
    }

    /// One expert's output for one token, times `weight`. Only what becomes FP8 on the way is rounded.
    pub fn reference(&self, x: &[f64], expert: usize, weight: f64) -> Vec<f64> {
        let Recipe { dtype, is_static, .. } = self.recipe;
        let project = |index: usize, input: &[f64]| -> Vec<Expected> {
            let rounded = dtype
                .is_fp8()
                .then(|| through_fp8(input, dtype, is_static.then_some(STATIC_SCALE)));
            let input = rounded.as_deref().unwrap_or(input);
            let (weights, bias) = (&self.host[index], self.biases.get(index));
            let channel = |channel| {
                let sum = Expected::dot(input, &weights.row(expert, channel), DType::Fp32);
                sum.plus(bias.map_or(0.0, |(bias, _)| bias.at(0, expert, channel)))
            };
            (0..weights.values.extents()[1]).map(channel).collect()
        };
        let join = |(gate, up): (_, Expected)| match self.recipe.is_gated {
            true => Expected::gated(gate, up, self.recipe.activation).value,
            false => up.ungated(self.recipe.activation).value,
        };
        let hidden: Vec<f64> = project(0, x).into_iter().zip(project(1, x)).map(join).collect();
        project(2, &hidden).iter().map(|output| weight * output.value).collect()
    }

    /// The terms of a token's result: that of each expert that it names, and the `shared` one.
    ///
    /// Slots of one expert make one term, as they share their rounding errors too.
    pub fn terms(
        &self,
        shared: Option<&Self>,
        x: &[f64],
        ids: &[f64],
        weights: &[f64],
    ) -> Vec<Vec<f64>> {
        let experts = 0.0..self.host[0].values.extents()[0] as f64;
        let mut summed = BTreeMap::new();
        for (&id, weight) in ids.iter().zip(weights).filter(|(id, _)| experts.contains(*id)) {
            *summed.entry(id as usize).or_insert(0.0) += weight;
        }
        let routed = summed.into_iter().map(|(id, weight)| self.reference(x, id, weight));
        routed.chain(shared.map(|shared| shared.reference(x, 0, 1.0))).collect()
    }
}
