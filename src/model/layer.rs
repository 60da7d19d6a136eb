//! One MoE layer of a model, and the calls that a server can make of it.

use super::imaginary::Imaginary;
use crate::{
    DType, Gemm, Result,
    moe::{Layer, Mlp, Router, Routing, Scoring},
    ops::{SCALE_BLOCK, Work, gemm::problem::Scaling, pack},
};

/// The routed experts, or all the shared ones together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Experts {
    pub intermediate: usize,
    /// Weights with scales are FP8, in each target's own format; others have the tokens' type.
    pub scaling: Scaling,
}

impl Experts {
    /// What `rank` of `tp` holds.
    fn shard(self, rank: usize, tp: usize) -> Result<Self, String> {
        let Self { intermediate, scaling } = self;
        let (width, unit) = (intermediate / tp, if scaling == Scaling::Block { 1 } else { 8 });
        if !intermediate.is_multiple_of(tp * unit) && tp > 1 {
            let shares = if unit == 1 { "equal shares" } else { "multiples of 8" };
            return Err(format!(
                "has an intermediate size of {intermediate}, which tp {tp} does not divide into {shares}"
            ));
        }
        let block = if scaling == Scaling::Block { SCALE_BLOCK } else { 1 };
        let end = ((rank + 1) * width).next_multiple_of(block).min(intermediate);
        Ok(Self { intermediate: end - rank * width / block * block, scaling })
    }
}

/// What decides a layer's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    pub hidden: usize,
    /// Of the tokens and the gate.
    pub dtype: DType,
    pub experts: usize,
    pub routed: Experts,
    pub shared: Option<Experts>,
    pub top_k: usize,
    pub scoring: Scoring,
    pub biased: bool,
    /// How many there are, and how many are kept.
    pub groups: (usize, usize),
}

/// Where a call's routing comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    #[cfg_attr(not(test), allow(dead_code, reason = "listing plans the routing on its own"))]
    Gated,
    Given {
        ids: DType,
        weights: DType,
        is_quantized: bool,
    },
}

impl Sizes {
    /// The different layers that the ranks hold, or what does not divide.
    pub fn shards(&self, ep: usize, tp: usize) -> Result<Vec<Self>, String> {
        if !self.experts.is_multiple_of(ep) {
            return Err(format!("has {} experts, which do not divide by ep {ep}", self.experts));
        }
        let mut shards = Vec::new();
        for rank in 0..tp {
            let routed = self.routed.shard(rank, tp)?;
            let shared = self.shared.map(|shared| shared.shard(rank, tp)).transpose()?;
            let shard = Self { experts: self.experts / ep, routed, shared, ..*self };
            if !shards.contains(&shard) {
                shards.push(shard);
            }
        }
        Ok(shards)
    }

    fn router(&self, memory: &Imaginary) -> Result<Router<'static>> {
        let router = Router::new(self.scoring, self.top_k).groups(self.groups.0, self.groups.1);
        let bias = memory.tensor(DType::Fp32, &[self.experts])?;
        Ok(if self.biased { router.bias(bias) } else { router })
    }

    /// The gate and the choice among all experts, also from a caller's own 16-bit logits.
    pub fn plan_routing(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let memory = Imaginary::default();
        let logits = |dtype| memory.tensor(dtype, &[tokens, self.experts]);
        let slots = |dtype| memory.tensor(dtype, &[tokens, self.top_k]);
        let [x, gate] =
            [tokens, self.experts].map(|rows| memory.tensor(self.dtype, &[rows, self.hidden]));
        Gemm::new(x?, gate?, logits(DType::Fp32)?).plan(work)?;
        let router = self.router(&memory)?;
        [DType::Fp32, self.dtype].into_iter().try_for_each(|dtype| {
            router.plan(work, logits(dtype)?, slots(DType::Int32)?, slots(DType::Fp32)?)
        })
    }

    /// All that follows the routing, and the preparing of a checkpoint's weights.
    pub fn plan_every_form(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let is_fp8 = self.routed.scaling != Scaling::None;
        let given = |ids, weights, is_quantized| Call::Given { ids, weights, is_quantized };
        self.plan(work, tokens, given(DType::Int32, DType::Fp32, false))?;
        Self { shared: None, ..*self }.plan(
            work,
            tokens,
            given(DType::Int64, self.dtype, is_fp8),
        )?;

        let memory = Imaginary::default();
        let sample = |dtype| memory.weights(dtype, &[8, 8], Scaling::Tensor);
        let stored = if is_fp8 { DType::E4m3fn } else { self.dtype };
        if is_fp8 && work.target.fp8() == DType::E4m3fnuz {
            pack::plan_to_fnuz(work, sample(stored)?, sample(DType::E4m3fnuz)?)
        } else {
            pack::plan(work, sample(stored)?.values, sample(stored)?.values)
        }
    }

    /// One call of the layer.
    pub fn plan(&self, work: &mut Work, tokens: usize, call: Call) -> Result<()> {
        let Self { hidden, experts, top_k, dtype, .. } = *self;
        let (memory, fp8) = (Imaginary::default(), work.target.fp8());
        let mlp = |lead: &[usize], Experts { intermediate, scaling }| -> Result<Mlp<'_>> {
            let dtype = if scaling == Scaling::None { dtype } else { fp8 };
            let matrix =
                |sides: [usize; 2]| memory.weights(dtype, &[lead, &sides].concat(), scaling);
            let [gate, up] = [(); 2].map(|()| matrix([intermediate, hidden]));
            Ok(Mlp::new(gate?, up?, matrix([hidden, intermediate])?))
        };
        let shared = self.shared.map(|shared| mlp(&[], shared)).transpose()?;
        let layer = Layer::new(mlp(&[experts], self.routed)?, shared)?;

        let slots = |dtype| memory.tensor(dtype, &[tokens, top_k]);
        let (routing, is_quantized) = match call {
            Call::Gated => {
                let gate = memory.tensor(dtype, &[experts, hidden])?;
                (Routing::gate(gate, self.router(&memory)?), false)
            }
            Call::Given { ids, weights, is_quantized } => {
                (Routing::given(slots(ids)?, slots(weights)?, None), is_quantized)
            }
        };
        let x = memory.rows(
            if is_quantized { fp8 } else { dtype },
            &[tokens, hidden],
            Scaling::Block,
        )?;
        let out = memory.tensor(dtype, &[tokens, hidden])?;
        let workspace = memory.tensor(DType::Uint8, &[layer.workspace_bytes(tokens, top_k)?])?;
        layer.plan(work, x, &routing, out, workspace)
    }
}
