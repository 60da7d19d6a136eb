//! One MoE layer of a model, and the calls that a server can make of it.

use std::ops::Range;

use super::imaginary::Imaginary;
use crate::{
    Activation, DType, Gemm, Result, TensorView,
    ep::{Options, plan::Planner},
    group::Topology,
    moe::{Layer, Mlp, Router, Routing, Scoring},
    ops::{Format, MAX_EXPERTS, MAX_TOP_K, Scaling, Work, format::Element, pack, packed::Packed},
};

/// More rows of an expert choose no other kernels.
const MAX_MASKED_ROWS: usize = 1 << 14;

/// The routed experts, or all the shared ones together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Experts {
    pub intermediate: usize,
    pub format: Format,
}

/// One rank's channels of an expert.
#[derive(Clone, Debug)]
pub(super) struct Share {
    pub own: Range<usize>,
    /// Those, widened to whole scale blocks. The others are zero on this rank.
    pub held: Range<usize>,
}

impl Experts {
    pub fn is_fp8(self) -> bool {
        self.format.element == Element::Fp8
    }

    /// What `rank` of `tp` holds, or why there is no such thing.
    pub fn share(self, rank: usize, tp: usize) -> Result<Share, String> {
        let Self { intermediate, format } = self;
        let (block, unit) = (format.shard_block(), format.shard_unit());
        if !intermediate.is_multiple_of(tp * unit) && tp > 1 {
            let shares =
                if unit == 1 { "equal shares".into() } else { format!("multiples of {unit}") };
            return Err(format!(
                "has an intermediate size of {intermediate}, which tp {tp} does not divide into {shares}"
            ));
        }
        let own = rank * intermediate / tp..(rank + 1) * intermediate / tp;
        let held = own.start / block * block..own.end.next_multiple_of(block).min(intermediate);
        Ok(Share { own, held })
    }

    fn shard(self, rank: usize, tp: usize) -> Result<Self, String> {
        Ok(Self { intermediate: self.share(rank, tp)?.held.len(), ..self })
    }
}

/// What a config says of a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sizes {
    pub hidden: usize,
    /// Of the tokens.
    pub dtype: DType,
    pub experts: usize,
    pub routed: Experts,
    pub shared: Option<Experts>,
    pub activation: Activation,
    /// On the gate and on every projection.
    pub has_biases: bool,
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the scores have a bias, for choosing.
    pub biased: bool,
    pub renormalize: bool,
    pub scale: f32,
    /// How many there are, and how many are kept.
    pub groups: (usize, usize),
}

/// Where a call's routing comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    /// The layer's own gate, over so many experts, of which it has the first.
    Gated(usize),
    Given {
        ids: DType,
        weights: DType,
        is_quantized: bool,
    },
    WithStaticScales,
}

impl Sizes {
    /// The different layers that the ranks hold, or what does not divide.
    pub fn shards(&self, ep: usize, tp: usize) -> Result<Vec<Self>, String> {
        if !self.experts.is_multiple_of(ep) {
            return Err(format!(
                "has {} experts, which do not divide by ep {ep}; uneven shares are not supported",
                self.experts
            ));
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

    /// `bias` is used only if the layer has one.
    pub fn router<'a>(&self, bias: Option<TensorView<'a>>) -> Router<'a> {
        let router = Router::new(self.scoring, self.top_k).groups(self.groups.0, self.groups.1);
        let router = router.renormalize(self.renormalize).scale(self.scale);
        bias.filter(|_| self.biased).map_or(router, |bias| router.bias(bias))
    }

    /// The gate and the choice among all experts, also from a caller's own 16-bit logits.
    pub fn plan_routing(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let memory = Imaginary::default();
        let logits = |dtype| memory.tensor(dtype, &[tokens, self.experts]);
        let slots = |dtype| memory.tensor(dtype, &[tokens, self.top_k]);
        let x = memory.tensor(self.dtype, &[tokens, self.hidden])?;
        let bias = memory.tensor(DType::Fp32, &[self.experts])?;
        // No config says whether its checkpoint keeps the gate in fp32.
        for dtype in [self.dtype, DType::Fp32] {
            let gate = memory.tensor(dtype, &[self.experts, self.hidden])?;
            let gemm = Gemm::new(x, gate, logits(DType::Fp32)?);
            if self.has_biases { gemm.bias(bias) } else { gemm }.plan(work)?;
        }
        let router = self.router(Some(bias));
        [DType::Fp32, self.dtype].into_iter().try_for_each(|dtype| {
            router.plan(work, logits(dtype)?, slots(DType::Int32)?, slots(DType::Fp32)?)
        })
    }

    /// All that follows the routing, and the preparing of a checkpoint's weights.
    pub fn plan_every_form(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let is_fp8 = self.routed.is_fp8();
        let given = |ids, weights, is_quantized| Call::Given { ids, weights, is_quantized };
        self.plan(work, tokens, given(DType::Int32, DType::Fp32, false))?;
        Self { shared: None, ..*self }.plan(
            work,
            tokens,
            given(DType::Int64, self.dtype, is_fp8),
        )?;

        if self.routed.format == Format::TENSOR {
            self.plan(work, tokens, Call::WithStaticScales)?;
        }

        let memory = Imaginary::default();
        if let Some(packed) = Packed::of(self.routed.format) {
            let ([n, k], format) = ([16, 64], packed.format());
            let tensors = [
                memory.tensor(DType::Uint8, &[n, k / packed.codes_per_byte()])?,
                memory.tensor(format.scale, &format.blocks([n, k]))?,
                memory.tensor(DType::Uint8, &packed.shape(n, k))?,
            ];
            packed.plan_pack(work, tensors)?;
            return packed.packing().unpack.map_or(Ok(()), |_| packed.plan_unpack(work, tensors));
        }
        let sample = |dtype| memory.weights(dtype, &[8, 8], Format::TENSOR);
        let stored = if is_fp8 { DType::E4m3fn } else { self.dtype };
        if is_fp8 && work.target.fp8() == DType::E4m3fnuz {
            pack::plan_to_fnuz(work, sample(stored)?, sample(DType::E4m3fnuz)?)
        } else {
            pack::plan(work, sample(stored)?.values, sample(stored)?.values)
        }
    }

    /// SGLang runs a shared expert of the routed ones' size as one more that every token chooses.
    pub fn plan_with_shared_as_routed(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let joined =
            Self { experts: self.experts + 1, top_k: self.top_k + 1, shared: None, ..*self };
        if self.shared != Some(self.routed)
            || joined.experts > MAX_EXPERTS
            || joined.top_k > MAX_TOP_K
        {
            return Ok(());
        }
        joined.plan_every_form(work, tokens)
    }

    /// The experts alone, on the rows of an engine's low-latency dispatch.
    pub fn plan_masked(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let (memory, fp8) = (Imaginary::default(), work.target.fp8());
        // Such a dispatch reserves room for every token with every expert, so engines keep it small.
        let shape = [self.experts, tokens.min(MAX_MASKED_ROWS), self.hidden];
        let (counts, out) =
            (memory.tensor(DType::Int32, &shape[..1])?, memory.tensor(self.dtype, &shape)?);
        for is_static in [false, self.routed.format == Format::TENSOR] {
            let mlp = self.mlp(&memory, fp8, is_static, &shape[..1], self.routed)?;
            let workspace = memory.tensor(DType::Uint8, &[mlp.workspace_bytes(shape[1])?])?;
            let x = TensorView::new(out.device, 1 << 60, self.dtype, &shape, None)?;
            mlp.plan_masked(work, x.into(), (counts, None), out, workspace)?;
        }
        Ok(())
    }

    /// The calls over an exchange, where each rank has the shared experts whole.
    pub fn plan_exchange(
        &self,
        work: &mut Work,
        (topology, tp): (Topology, usize),
        tokens: usize,
    ) -> Result<()> {
        // More tokens or rows choose no other kernels.
        let (ep, tokens) =
            (topology.ranks() / tp, tokens.min((1 << 21) / topology.ranks().max(16)));
        let options = Options::new(self.experts, self.top_k, self.hidden, tokens);
        let options = options.dtype(self.dtype).tp(tp);
        let options = options.capacity(options.contiguous_rows(ep * tp).min(1 << 22));
        // Sizes that no exchange takes need none of its kernels.
        let Ok(planner) = Planner::imaginary(work.target, topology, options) else { return Ok(()) };
        for shard in self.shards(ep, tp).unwrap_or_default() {
            for is_static in [false, self.routed.format == Format::TENSOR] {
                let layer = Self { shared: self.shared, ..shard }.layer(
                    &Imaginary::default(),
                    work.target.fp8(),
                    is_static,
                )?;
                layer.plan_every_call(work, &planner, None)?;
            }
        }
        Ok(())
    }

    fn mlp(
        &self,
        memory: &Imaginary,
        fp8: DType,
        is_static: bool,
        lead: &[usize],
        part: Experts,
    ) -> Result<Mlp<'static>> {
        let (hidden, inner) = (self.hidden, part.intermediate);
        let dtype = if part.is_fp8() { fp8 } else { self.dtype };
        let [gate, up, down] = [[inner, hidden], [inner, hidden], [hidden, inner]]
            .map(|sides| memory.weights(dtype, &[lead, &sides].concat(), part.format));
        let mut mlp = Mlp::new(gate?, up?, down?).activation(self.activation);
        if self.has_biases {
            let bias = |channels| memory.tensor(DType::Fp32, &[lead, &[channels]].concat());
            mlp = mlp.biases(bias(inner)?, bias(inner)?, bias(hidden)?);
        }
        if part.is_fp8() && is_static {
            let scale = memory.tensor(DType::Fp32, &[1])?;
            mlp = mlp.static_scales(scale, scale);
        }
        Ok(mlp)
    }

    fn layer(&self, memory: &Imaginary, fp8: DType, is_static: bool) -> Result<Layer<'static>> {
        let mlp = |lead: &[usize], part| self.mlp(memory, fp8, is_static, lead, part);
        let shared = self.shared.map(|shared| mlp(&[], shared)).transpose()?;
        Layer::new(mlp(&[self.experts], self.routed)?, shared)
    }

    /// One call of the layer.
    pub fn plan(&self, work: &mut Work, tokens: usize, call: Call) -> Result<()> {
        let Self { hidden, top_k, dtype, .. } = *self;
        let (memory, fp8) = (Imaginary::default(), work.target.fp8());
        let mut layer = self.layer(&memory, fp8, matches!(call, Call::WithStaticScales))?;
        let slots = |dtype| memory.tensor(dtype, &[tokens, top_k]);
        let (routing, is_quantized) = match call {
            Call::Gated(experts) => {
                layer = layer.part_of(0, experts)?;
                let gate = memory.tensor(dtype, &[experts, hidden])?;
                let bias = Some(memory.tensor(DType::Fp32, &[experts])?);
                (Routing::gate(gate, bias.filter(|_| self.has_biases), self.router(bias)), false)
            }
            Call::WithStaticScales => {
                (Routing::given(slots(DType::Int32)?, slots(DType::Fp32)?, None), false)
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
        layer.plan(work, x, &routing, out.into(), workspace)
    }
}
