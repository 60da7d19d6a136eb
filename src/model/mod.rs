//! From a model's config to the kernels that its MoE layers need.

mod config;
mod read;
#[cfg(test)]
mod tests;

use std::cell::Cell;

use crate::{
    DType, Operand, Result, Target, TensorView,
    jit::Variant,
    moe::{Layer, Mlp, Router, Routing, Scoring},
    ops::{SCALE_BLOCK, Work},
    padded_pitch,
    view::DeviceId,
};

/// What decides the kernels of a model's MoE layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MoeModel {
    pub hidden: usize,
    pub intermediate: usize,
    /// Of all shared experts together; zero without any.
    pub shared_intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
    pub scoring: Scoring,
    pub biased: bool,
    /// How many there are, and how many are kept.
    pub groups: (usize, usize),
    /// Of the activations and the gate.
    pub dtype: DType,
    /// FP8 weights are block-scaled, and are run in each target's own format.
    pub weights: DType,
}

impl MoeModel {
    /// Every variant that a call of up to `max_tokens` can choose, on a device of any size, whether
    /// the layer routes for itself or is given int32 or int64 ids.
    pub fn variants(&self, target: Target, max_tokens: usize) -> Result<Vec<Variant>> {
        Work::list(target, |work| {
            [None, Some(DType::Int64)]
                .into_iter()
                .try_for_each(|ids| self.plan(work, max_tokens, ids))
        })
    }

    /// Plans one call on tensors that exist only as addresses. With `ids` the routing is given.
    fn plan(&self, work: &mut Work, tokens: usize, ids: Option<DType>) -> Result<()> {
        let Self { hidden, experts, top_k, .. } = *self;
        let weights = if self.weights.is_fp8() { work.target.fp8() } else { self.weights };
        let next_address = Cell::new(256);
        let tensor = |dtype, shape: &[usize]| {
            let (pitch, rows) =
                (padded_pitch(dtype, shape[shape.len() - 1]), shape[shape.len().saturating_sub(2)]);
            let strides = [rows.saturating_mul(pitch), pitch, 1];
            let view = TensorView::new(
                DeviceId::Imaginary,
                next_address.get(),
                dtype,
                shape,
                Some(&strides[3 - shape.len()..]),
            )?;
            next_address.set((view.address + view.span() as u64).next_multiple_of(256));
            Ok::<_, crate::Error>(view)
        };
        let matrix = |lead: &[usize], sides: [usize; 2]| -> Result<Operand<'_>> {
            let blocks = sides.map(|side| side.div_ceil(SCALE_BLOCK));
            let scales =
                self.weights.is_fp8().then(|| tensor(DType::Fp32, &[lead, &blocks].concat()));
            Ok(Operand {
                values: tensor(weights, &[lead, &sides].concat())?,
                scales: scales.transpose()?,
            })
        };
        let mlp = |lead: &[usize], inner| -> Result<Mlp<'_>> {
            Ok(Mlp::new(
                matrix(lead, [inner, hidden])?,
                matrix(lead, [inner, hidden])?,
                matrix(lead, [hidden, inner])?,
            ))
        };
        let shared = (self.shared_intermediate > 0).then(|| mlp(&[], self.shared_intermediate));
        let layer = Layer::new(mlp(&[experts], self.intermediate)?, shared.transpose()?)?;

        let router = Router::new(self.scoring, top_k).groups(self.groups.0, self.groups.1);
        let router =
            if self.biased { router.bias(tensor(DType::Fp32, &[experts])?) } else { router };
        let routing = match ids {
            None => Routing::gate(tensor(self.dtype, &[experts, hidden])?, router),
            Some(dtype) => Routing::given(
                tensor(dtype, &[tokens, top_k])?,
                tensor(DType::Fp32, &[tokens, top_k])?,
                None,
            ),
        };
        let x = tensor(self.dtype, &[tokens, hidden])?;
        let workspace = tensor(DType::Uint8, &[layer.workspace_bytes(tokens, top_k)?])?;
        layer.plan(work, x.into(), &routing, x, workspace)
    }
}
