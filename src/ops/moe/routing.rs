//! Where a layer's choice of experts comes from.

use super::{
    Router,
    scale_rows::{self, RowStep},
    slots_of,
};
use crate::{
    DType, Gemm, Operand, Result, TensorView,
    error::require,
    ops::{
        Work,
        gemm::Links,
        recent::Key,
        rules::{Checked, check_slots},
    },
};

/// Where a call's experts come from.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Routing<'a> {
    source: Source<'a>,
    is_weighted: bool,
    pub(super) scale: f32,
    pub(super) expert_map: Option<TensorView<'a>>,
    pub(super) masked: Option<TensorView<'a>>,
    pub(super) received: Option<TensorView<'a>>,
    gate_input: Option<TensorView<'a>>,
    gate_norm: Option<(TensorView<'a>, f32)>,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate, and holds only one")]
enum Source<'a> {
    Gate { weight: TensorView<'a>, bias: Option<TensorView<'a>>, router: Router<'a> },
    Given { ids: TensorView<'a>, weights: TensorView<'a>, invalid_ids: Option<TensorView<'a>> },
}

impl<'a> Routing<'a> {
    /// From the fp32 logits `x × weightᵀ + bias`. `weight` is `[experts, hidden]`, of the type of
    /// `x` or fp32, and `bias` is `[experts]`.
    pub fn gate(
        weight: impl Into<TensorView<'a>>,
        bias: Option<TensorView<'a>>,
        router: Router<'a>,
    ) -> Self {
        Self::from(Source::Gate { weight: weight.into(), bias, router })
    }

    /// From the caller's `ids` and `weights`, both `[tokens, top_k]`. [`sort`](super::sort()) says
    /// what becomes of ids that name no expert, and how `invalid_ids` counts them.
    pub fn given(
        ids: impl Into<TensorView<'a>>,
        weights: impl Into<TensorView<'a>>,
        invalid_ids: Option<TensorView<'a>>,
    ) -> Self {
        Self::from(Source::Given { ids: ids.into(), weights: weights.into(), invalid_ids })
    }

    /// A gate reads these rows in place of the tokens, whose shape and type they have.
    pub fn gate_input(self, rows: impl Into<TensorView<'a>>) -> Self {
        Self { gate_input: Some(rows.into()), ..self }
    }

    /// A gate's input first goes through RMSNorm, as in Gemma 4. `weight` is `[hidden]`.
    pub fn gate_norm(self, weight: impl Into<TensorView<'a>>, epsilon: f32) -> Self {
        Self { gate_norm: Some((weight.into(), epsilon)), ..self }
    }

    /// Gives a gate's router its [token ids](Router::token_ids).
    pub fn token_ids(mut self, ids: impl Into<TensorView<'a>>) -> Self {
        if let Source::Gate { router, .. } = &mut self.source {
            *router = router.token_ids(ids);
        }
        self
    }

    /// For loading the kernels of any call: without what belongs to one call's tokens.
    pub(super) fn for_any_tokens(mut self) -> Self {
        if let Source::Gate { router, .. } = &mut self.source {
            *router = router.without_table();
        }
        Self { gate_input: None, ..self }
    }

    /// The chosen experts' results are added as they are, without their weights.
    pub fn unweighted(self) -> Self {
        Self { is_weighted: false, ..self }
    }

    /// Multiplies the sum of the routed experts, but not the shared ones. Not over an exchange.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// int32 `[any]`: the expert that serves each id, or -1 for none. It is read on the device, so
    /// a graph follows its contents. A gate then covers its ids.
    pub fn expert_map(self, map: impl Into<TensorView<'a>>) -> Self {
        Self { expert_map: Some(map.into()), ..self }
    }

    /// For calls over an exchange: see [`Dispatch::masked`](crate::ep::Dispatch::masked).
    /// Such a call is never fused, so all ranks must give this or none.
    pub fn masked(self, ranks: impl Into<TensorView<'a>>) -> Self {
        Self { masked: Some(ranks.into()), ..self }
    }

    /// For calls over an exchange: int32 `[local experts]`, which gains the number of slots, on all
    /// ranks, that name each.
    pub fn received(self, slots: impl Into<TensorView<'a>>) -> Self {
        Self { received: Some(slots.into()), ..self }
    }

    fn from(source: Source<'a>) -> Self {
        Self {
            source,
            is_weighted: true,
            scale: 1.0,
            expert_map: None,
            masked: None,
            received: None,
            gate_input: None,
            gate_norm: None,
        }
    }

    pub(super) fn describe(&self, key: &mut Key) {
        let Self {
            source,
            is_weighted,
            scale,
            expert_map,
            masked,
            received,
            gate_input,
            gate_norm,
        } = self;
        key.value((self.has_gate(), is_weighted, scale.to_bits()));
        key.value(gate_norm.map(|(_, epsilon)| epsilon.to_bits()));
        key.tensor(gate_norm.as_ref().map(|(weight, _)| weight));
        let own = match source {
            Source::Gate { weight, bias, router } => {
                router.describe(key);
                [Some(weight), bias.as_ref(), None]
            }
            Source::Given { ids, weights, invalid_ids } => {
                [Some(ids), Some(weights), invalid_ids.as_ref()]
            }
        };
        let more = [expert_map, masked, received, gate_input].map(Option::as_ref);
        own.into_iter().chain(more).for_each(|tensor| key.tensor(tensor));
    }

    pub(super) fn has_gate(&self) -> bool {
        matches!(self.source, Source::Gate { .. })
    }

    /// How many ids there are for a layer of so many `experts`.
    pub(super) fn ids(&self, experts: usize) -> usize {
        self.expert_map.map_or(experts, |map| map.extents()[2])
    }

    /// The ids that get logits in the workspace, for a layer with `own` of so many `experts`.
    pub(super) fn logits(&self, own: usize, experts: usize) -> usize {
        if self.has_gate() { self.ids(experts) } else { own }
    }

    /// Gives the top-k, and adds the caller's tensors to `used`. A gate must cover `experts`.
    pub(super) fn check<'b>(
        &self,
        work: &Work,
        x: Operand<'_>,
        experts: usize,
        used: &mut Vec<Checked<'b>>,
    ) -> Result<usize>
    where
        'a: 'b,
    {
        let [_, tokens, hidden] = x.values.extents();
        require!(self.scale.is_finite(), "scale", "must be finite, not {}", self.scale);
        if let Some(map) = self.expert_map {
            used.push(work.check("expert_map", map)?.of_type(&[DType::Int32])?.of_rank(&["ids"])?);
            require!(!map.is_empty(), "expert_map", "must not be empty");
        }
        match self.source {
            Source::Gate { weight, router, .. } => {
                require!(
                    !x.values.dtype().is_fp8(),
                    "x",
                    "must be bf16 or fp16 for the gate; FP8 tokens need given routing"
                );
                work.check("gate weight", weight)?
                    .of_type(&[x.values.dtype(), DType::Fp32])?
                    .of_shape(&["experts", "hidden"], &[experts, hidden])?;
                if let Some(rows) = self.gate_input {
                    let rows = work.check("gate_input", rows)?.of_type(&[x.values.dtype()])?;
                    used.push(rows.of_shape(&["tokens", "hidden"], &[tokens, hidden])?);
                }
                check_slots("router", tokens, router.top_k).map(|()| router.top_k)
            }
            Source::Given { ids, weights, .. } => {
                require!(
                    self.gate_input.is_none() && self.gate_norm.is_none(),
                    "gate_input and gate_norm",
                    "apply only to routing by a gate"
                );
                let ids = work.check("ids", ids)?;
                let (_, top_k) = slots_of(ids)?;
                used.extend([
                    ids.of_shape(&["tokens", "top_k"], &[tokens, top_k])?,
                    work.check("weights", weights)?,
                ]);
                Ok(top_k)
            }
        }
    }

    /// The ids, the weights if they count, and the counter of invalid ids.
    pub(super) fn plan(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        Chosen { normalized, logits, partials, ids, weights }: Chosen<'a>,
    ) -> Result<(TensorView<'a>, Option<TensorView<'a>>, Option<TensorView<'a>>)> {
        let (ids, weights, invalid_ids) = match self.source {
            Source::Given { ids, weights, invalid_ids } => (ids, weights, invalid_ids),
            Source::Gate { .. } if ids.is_empty() => (ids, weights, None),
            Source::Gate { weight, bias, router } => {
                let (name, mut rows) =
                    self.gate_input.map_or(("x", x.values), |it| ("gate_input", it));
                if let Some((weight, epsilon)) = self.gate_norm {
                    scale_rows::plan(
                        work,
                        RowStep::Norm("gate_norm", weight, epsilon),
                        (name, rows),
                        normalized,
                    )?;
                    rows = normalized;
                }
                let links = Links { partials: Some(partials), ..Links::default() };
                let gemm = Gemm::new(rows, weight, logits).linked(links);
                (bias.map_or(gemm, |bias| gemm.bias(bias)))
                    .named([name, "gate weight", "", "workspace"])
                    .plan(work)?;
                router.plan(work, logits, ids, weights)?;
                (ids, weights, None)
            }
        };
        Ok((ids, self.is_weighted.then_some(weights), invalid_ids))
    }
}

/// Room for a gate's input and results.
#[derive(Clone, Copy)]
pub(super) struct Chosen<'a> {
    pub normalized: TensorView<'a>,
    pub logits: TensorView<'a>,
    pub partials: TensorView<'a>,
    pub ids: TensorView<'a>,
    pub weights: TensorView<'a>,
}
