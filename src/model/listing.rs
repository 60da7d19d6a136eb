//! The calls that a server can make of a model's layer, planned on imaginary tensors.

use super::{
    imaginary::Imaginary,
    layer::{Experts, Sizes},
    quantization::Scheme,
};
use crate::{
    DType, Error, Gemm, Operand, Result, Target, TensorView,
    ep::{Options, plan::Planner},
    group::Topology,
    moe::{Latent, LayerParts, Mlp, Routing},
    ops::{Format, MAX_EXPERTS, MAX_TOP_K, Scaling, Work, pack, packed::Packed},
};

/// More rows of an expert choose no other kernels.
const MAX_MASKED_ROWS: usize = 1 << 14;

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
            if self.has_gate_bias { gemm.bias(bias) } else { gemm }.plan(work)?;
        }
        let router = self.router(Some(bias));
        [DType::Fp32, self.dtype].into_iter().try_for_each(|dtype| {
            router.plan(work, logits(dtype)?, slots(DType::Int32)?, slots(DType::Fp32)?)
        })
    }

    /// All that follows the routing, and the preparing of a checkpoint's weights.
    pub fn plan_every_form(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let given = |ids, weights, is_quantized| Call::Given { ids, weights, is_quantized };
        self.plan(work, tokens, given(DType::Int32, DType::Fp32, false))?;
        let takes_fp8 = self.routed.scheme.takes_fp8;
        self.routed_alone().plan(work, tokens, given(DType::Int64, self.dtype, takes_fp8))?;
        if self.routed_alone() != (Self { shared: None, has_shared_gate: false, ..*self }) {
            self.routed_alone().plan(work, tokens, given(DType::Int32, DType::Fp32, false))?;
        }
        if self.may_have_static_scales() {
            self.plan(work, tokens, Call::WithStaticScales)?;
        }
        let others = [self.shared.map(|it| it.scheme), self.latent.map(|it| it.scheme)];
        let packed = others
            .into_iter()
            .flatten()
            .filter(|it| *it != Scheme::of(it.stored) || it.stored.is_packed());
        packed.chain([self.routed.scheme]).try_for_each(|scheme| self.plan_preparing(work, scheme))
    }

    /// As an engine runs them, which takes all other steps itself.
    fn routed_alone(&self) -> Self {
        let hidden = self.width();
        Self {
            hidden,
            shared: None,
            has_shared_gate: false,
            latent: None,
            weights_input: false,
            ..*self
        }
    }

    fn may_have_static_scales(&self) -> bool {
        self.routed.scheme == Scheme::of(Format::TENSOR)
    }

    fn plan_preparing(&self, work: &mut Work, scheme: Scheme) -> Result<()> {
        let (memory, (format, dtype)) = (Imaginary::default(), self.operands(scheme, work.target)?);
        if let Some(packed) = Packed::of(format, dtype)? {
            return memory.plan_packing(work, packed);
        }
        let sample = |dtype| memory.weights(dtype, &[8, 8], Format::TENSOR);
        if dtype == DType::E4m3fnuz {
            pack::plan_to_fnuz(work, sample(DType::E4m3fn)?, sample(dtype)?)
        } else {
            pack::plan(work, sample(dtype)?.values, sample(dtype)?.values)
        }
    }

    /// The format that a GEMM reads, and the type of its activations.
    pub fn operands(&self, scheme: Scheme, target: Target) -> Result<(Format, DType)> {
        let format = scheme.on(target).map_err(|why| Error::argument("the model", why))?;
        Ok((format, if scheme.takes_fp8 { target.fp8() } else { self.dtype }))
    }

    /// SGLang runs a shared expert of the routed ones' size as one more that every token chooses.
    pub fn plan_with_shared_as_routed(&self, work: &mut Work, tokens: usize) -> Result<()> {
        let joined =
            Self { experts: self.experts + 1, top_k: self.top_k + 1, ..self.routed_alone() };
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
        let memory = Imaginary::default();
        // Such a dispatch reserves room for every token with every expert, so engines keep it small.
        let shape = [self.experts, tokens.min(MAX_MASKED_ROWS), self.width()];
        let (counts, out) =
            (memory.tensor(DType::Int32, &shape[..1])?, memory.tensor(self.dtype, &shape)?);
        for is_static in [false, self.may_have_static_scales()] {
            let mlp = self.parts(&memory, work.target, is_static)?.experts;
            let workspace = memory.tensor(DType::Uint8, &[mlp.workspace_bytes(shape[1])?])?;
            let x = TensorView::new(out.device, 1 << 60, self.dtype, &shape, None)?;
            mlp.plan_masked(work, x.into(), (counts, None), out, workspace)?;
        }
        Ok(())
    }

    /// The calls over an exchange of so many `slots`, where each rank has the shared experts whole.
    pub fn plan_exchange(
        &self,
        work: &mut Work,
        (topology, tp): (Topology, usize),
        slots: usize,
        tokens: usize,
    ) -> Result<()> {
        // More tokens or rows choose no other kernels.
        let (ep, tokens) =
            (topology.ranks() / tp, tokens.min((1 << 21) / topology.ranks().max(16)));
        let options = Options::new(slots, self.top_k, self.width(), tokens);
        let options = options.dtype(self.dtype).tp(tp);
        let options = options.capacity(options.contiguous_rows(ep * tp).min(1 << 22));
        // Sizes that no exchange takes need none of its kernels.
        let Ok(planner) = Planner::imaginary(work.target, topology, options) else { return Ok(()) };
        for shard in self.shards(&[slots / ep], tp).unwrap_or_default() {
            for is_static in [false, self.may_have_static_scales()] {
                let whole = Self { shared: self.shared, ..shard };
                let layer =
                    whole.parts(&Imaginary::default(), work.target, is_static)?.checked()?;
                layer.plan_every_call(work, &planner, None)?;
            }
        }
        Ok(())
    }

    fn parts(
        &self,
        memory: &Imaginary,
        target: Target,
        is_static: bool,
    ) -> Result<LayerParts<'static>> {
        let matrix = |scheme, shape: &[usize]| -> Result<Operand<'static>> {
            let (format, dtype) = self.operands(scheme, target)?;
            memory.weights(dtype, shape, format)
        };
        let vector = |shape: &[usize]| memory.tensor(DType::Fp32, shape);
        let mlp = |part: Experts, lead: &[usize], hidden: usize| -> Result<_> {
            let inner = part.intermediate;
            let [gate, up, down] = [[inner, hidden], [inner, hidden], [hidden, inner]]
                .map(|sides| matrix(part.scheme, &[lead, &sides].concat()));
            let mut mlp = match part.is_gated {
                true => Mlp::new(gate?, up?, down?).activation(part.activation),
                false => Mlp::ungated(up?, down?, part.activation),
            };
            if self.has_biases {
                let bias = |channels| vector(&[lead, &[channels]].concat());
                mlp = mlp.biases(bias(inner)?, bias(inner)?, bias(hidden)?);
            }
            if is_static && part.scheme == Scheme::of(Format::TENSOR) {
                mlp = mlp.static_scales(vector(&[1])?, vector(&[1])?);
            }
            Ok(mlp)
        };
        let (hidden, width) = (self.hidden, self.width());
        let latent = self.latent.map(|it| -> Result<_> {
            let latent = Latent::new(
                matrix(it.scheme, &[width, hidden])?,
                matrix(it.scheme, &[hidden, width])?,
            );
            let weight = vector(&[width])?;
            Ok(it.norm.map_or(latent, |epsilon| latent.norm(weight, epsilon)))
        });
        let shared_gate = self.shared.filter(|_| self.has_shared_gate).map(|_| vector(&[hidden]));
        Ok(LayerParts {
            experts: mlp(self.routed, &[self.experts], width)?,
            shared: self.shared.map(|shared| mlp(shared, &[], hidden)).transpose()?,
            part_of: None,
            latent: latent.transpose()?,
            shared_gate: shared_gate.transpose()?,
            weights_input: self.weights_input,
        })
    }

    /// One call of the layer.
    pub fn plan(&self, work: &mut Work, tokens: usize, call: Call) -> Result<()> {
        let (Self { hidden, top_k, dtype, .. }, memory) = (*self, Imaginary::default());
        let mut parts = self.parts(&memory, work.target, matches!(call, Call::WithStaticScales))?;
        let slots = |dtype| memory.tensor(dtype, &[tokens, top_k]);
        let (routing, is_quantized) = match call {
            Call::Gated(experts) => {
                parts.part_of = Some((0, experts.max(self.experts)));
                let gate = memory.tensor(dtype, &[experts, hidden])?;
                let bias = Some(memory.tensor(DType::Fp32, &[experts])?);
                let mut routing =
                    Routing::gate(gate, bias.filter(|_| self.has_gate_bias), self.router(bias));
                if let Some(epsilon) = self.gate_norm {
                    routing = routing.gate_norm(memory.tensor(DType::Fp32, &[hidden])?, epsilon);
                }
                // Redundant copies can outnumber the experts. No kernel depends on having a map.
                (routing.expert_map(memory.tensor(DType::Int32, &[experts])?), false)
            }
            Call::WithStaticScales => {
                (Routing::given(slots(DType::Int32)?, slots(DType::Fp32)?, None), false)
            }
            Call::Given { ids, weights, is_quantized } => {
                (Routing::given(slots(ids)?, slots(weights)?, None), is_quantized)
            }
        };
        let rows = if is_quantized { work.target.fp8() } else { dtype };
        let x = memory.rows(rows, &[tokens, hidden], Scaling::Block)?;
        let (layer, out) = (parts.checked()?, memory.tensor(dtype, &[tokens, hidden])?);
        let workspace = memory.tensor(DType::Uint8, &[layer.workspace_bytes(tokens, top_k)?])?;
        layer.plan(work, x, &routing, out.into(), workspace)
    }
}
