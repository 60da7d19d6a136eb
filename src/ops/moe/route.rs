//! Chooses each token's experts from the gate's logits.

use crate::{
    DType, Result, Stream, TensorView,
    error::require,
    jit::Variant,
    ops::{
        Work, bias,
        recent::Key,
        rules::{FLOATS, check_experts, check_slots},
    },
    runtime::arguments,
    template::builtin,
};

const MAX_GROUPS: usize = 32;

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// Softmax over all experts, then top-k, as in Qwen and Mixtral.
    Softmax,
    /// Top-k, then softmax over the chosen, as in gpt-oss.
    TopKSoftmax,
    /// A sigmoid of each logit, as in DeepSeek-V3.
    Sigmoid,
}

impl Scoring {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::TopKSoftmax => "top_k_softmax",
            Self::Sigmoid => "sigmoid",
        }
    }
}

/// The rule that picks experts. Its arithmetic is fp32.
///
/// A token's ids are always distinct and valid, best first. A tie goes to the lower id, and NaN
/// ranks below everything.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Router<'a> {
    scoring: Scoring,
    pub(super) top_k: usize,
    bias: Option<TensorView<'a>>,
    groups: usize,
    top_groups: usize,
    renormalize: bool,
    scale: f32,
}

impl<'a> Router<'a> {
    /// Picks the `top_k` best scores, 1 to 32 of them, and uses them as the weights.
    pub fn new(scoring: Scoring, top_k: usize) -> Self {
        Self {
            scoring,
            top_k,
            bias: None,
            groups: 1,
            top_groups: 1,
            renormalize: false,
            scale: 1.0,
        }
    }

    /// Adds `[experts]`, in fp32 or 16 bits, to the scores, for choosing only. The weights stay unbiased.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Cuts the experts into `groups` (at most 32) and picks only from the `kept` best. A group
    /// counts as the sum of its best two biased scores, or without a bias as its best score.
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self { groups, top_groups: kept, ..self }
    }

    /// Whether a token's weights are divided by their sum.
    pub fn renormalize(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// Multiplies the weights, last of all.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub(super) fn describe(&self, key: &mut Key) {
        let Self { scoring, top_k, bias, groups, top_groups, renormalize, scale } = self;
        key.value((*scoring as u8, top_k, groups, top_groups, renormalize, scale.to_bits()));
        key.tensor(bias.as_ref());
    }

    pub(crate) fn plan(
        &self,
        work: &mut Work,
        logits: TensorView<'_>,
        ids: TensorView<'_>,
        weights: TensorView<'_>,
    ) -> Result<()> {
        const WARPS: usize = 4;
        let Self { top_k, groups, top_groups, .. } = *self;
        let logits =
            work.check("logits", logits)?.of_type(&FLOATS)?.of_rank(&["tokens", "experts"])?;
        let [_, tokens, experts] = logits.extents();
        check_experts("logits", experts)?;
        check_slots("router", tokens, top_k)?;
        require!(
            (1..=MAX_GROUPS).contains(&groups) && experts.is_multiple_of(groups),
            "router",
            "must have 1 to {MAX_GROUPS} groups that divide the {experts} experts, not {groups}"
        );
        require!(
            (1..=groups).contains(&top_groups),
            "router",
            "must keep 1 to {groups} groups, not {top_groups}"
        );
        let open = experts / groups * top_groups;
        require!(
            top_k <= open,
            "router",
            "has top_k {top_k}, but only {open} experts to choose from"
        );
        require!(self.scale.is_finite(), "router", "must have a finite scale, not {}", self.scale);
        require!(
            self.bias.is_none() || self.scoring != Scoring::TopKSoftmax,
            "bias",
            "does not apply to top-k then softmax, which chooses by logit alone"
        );

        let bias = self.bias.map(|bias| {
            work.check("bias", bias)?.of_type(&FLOATS)?.of_shape(&["experts"], &[experts])
        });
        let inputs = [Some(logits), bias.transpose()?].into_iter().flatten();
        let output = |name, view, dtype| {
            let checked = work.check(name, view)?.of_type(&[dtype])?;
            checked
                .of_shape(&["tokens", "top_k"], &[tokens, top_k])?
                .writable()?
                .apart_from(inputs.clone())
        };
        output("weights", weights, DType::Fp32)?.apart_from([output("ids", ids, DType::Int32)?])?;

        let settings = vec![
            ("EXPERTS", experts.into()),
            ("TOP_K", top_k.into()),
            ("DTYPE", logits.dtype().into()),
            ("SCORING", self.scoring.name().into()),
            ("BIASED", self.bias.is_some().into()),
            ("GROUPS", groups.into()),
            ("TOP_GROUPS", top_groups.into()),
        ];
        let arguments = arguments![
            logits: logits.view,
            bias: bias::view(self.bias),
            bias_type: bias::kind(self.bias),
            ids,
            weights,
            tokens,
            renormalize: self.renormalize,
            scale: self.scale,
        ];
        work.launch_over(
            Variant::new(&builtin::ROUTE, settings),
            tokens.div_ceil(WARPS),
            WARPS * work.target.warp_size(),
            arguments,
        );
        Ok(())
    }
}

/// From `logits` `[tokens, experts]`, writes int32 `ids` and fp32 `weights`, both `[tokens, top_k]`.
/// There may be up to 1024 experts.
pub fn route<'a>(
    stream: &Stream,
    router: &Router<'_>,
    logits: impl Into<TensorView<'a>>,
    ids: impl Into<TensorView<'a>>,
    weights: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (logits, ids, weights) = (logits.into(), ids.into(), weights.into());
    Work::run(stream, |work| router.plan(work, logits, ids, weights))
}
