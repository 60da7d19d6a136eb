//! Chooses each token's experts from the gate's logits.

use crate::{
    DType, Error, Result, Stream, TensorView,
    device::Argument,
    error::require,
    jit::Variant,
    ops::{
        Work, bias,
        recent::Key,
        rules::{Checked, FLOATS, check_experts, check_slots},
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
    /// The square root of each logit's softplus, as in DeepSeek-V4.
    SqrtSoftplus,
}

impl Scoring {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::TopKSoftmax => "top_k_softmax",
            Self::Sigmoid => "sigmoid",
            Self::SqrtSoftplus => "sqrt_softplus",
        }
    }
}

/// The rule that picks experts. Its arithmetic is fp32.
///
/// Without a table, a token's ids are distinct and valid, best first. A tie goes to the lower id, and NaN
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
    expert_scales: Option<TensorView<'a>>,
    table: Option<TensorView<'a>>,
    token_ids: Option<TensorView<'a>>,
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
            expert_scales: None,
            table: None,
            token_ids: None,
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

    /// Multiplies each weight by its expert's own of `[experts]`, in fp32 or 16 bits, as in Gemma 4.
    pub fn expert_scales(self, scales: impl Into<TensorView<'a>>) -> Self {
        Self { expert_scales: Some(scales.into()), ..self }
    }

    /// Hash routing, as in DeepSeek-V4's first layers. int32 `[vocabulary, top_k]` has the experts
    /// of each [token id](Self::token_ids), and the scores give only their weights. Ids that lie
    /// outside the table or the experts are clamped.
    pub fn table(self, table: impl Into<TensorView<'a>>) -> Self {
        Self { table: Some(table.into()), ..self }
    }

    /// int32 or int64 `[tokens]`. Only a router with a [table](Self::table) reads them.
    pub fn token_ids(self, ids: impl Into<TensorView<'a>>) -> Self {
        Self { token_ids: Some(ids.into()), ..self }
    }

    /// For loading its kernels, which no token id changes.
    pub(super) fn without_table(self) -> Self {
        Self { table: None, token_ids: None, ..self }
    }

    pub(super) fn describe(&self, key: &mut Key) {
        let Self {
            scoring,
            top_k,
            bias,
            groups,
            top_groups,
            renormalize,
            scale,
            expert_scales,
            table,
            token_ids,
        } = self;
        key.value((*scoring as u8, top_k, groups, top_groups, renormalize, scale.to_bits()));
        [bias, expert_scales, table, token_ids].into_iter().for_each(|it| key.tensor(it.as_ref()));
    }

    /// The table and the token ids, if there is a table.
    fn check_table(&self, work: &Work, tokens: usize) -> Result<Option<[Checked<'a>; 2]>> {
        let Some(table) = self.table else { return Ok(None) };
        let dimensions = ["vocabulary", "top_k"];
        let table = work.check("table", table)?.of_type(&[DType::Int32])?.of_rank(&dimensions)?;
        table.of_shape(&dimensions, &[table.extents()[1].max(1), self.top_k])?;
        require!(
            self.bias.is_none() && self.groups == 1,
            "table",
            "chooses the experts alone, so it takes no bias and no groups"
        );
        let lack = || Error::argument("token_ids", "must be given, as the router has a table");
        let ids = work.check("token_ids", self.token_ids.ok_or_else(lack)?)?;
        let ids = ids.of_type(&[DType::Int32, DType::Int64])?.of_shape(&["tokens"], &[tokens])?;
        Ok(Some([table, ids]))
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

        let of_experts = |name, view: Option<TensorView<'a>>| {
            let check =
                |view| work.check(name, view)?.of_type(&FLOATS)?.of_shape(&["experts"], &[experts]);
            view.map(check).transpose()
        };
        let hashed = self.check_table(work, tokens)?;
        let inputs = [
            Some(logits),
            of_experts("bias", self.bias)?,
            of_experts("expert_scales", self.expert_scales)?,
        ];
        let inputs = inputs.into_iter().flatten().chain(hashed.into_iter().flatten());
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
            expert_scales: bias::view(self.expert_scales),
            expert_scale_type: bias::kind(self.expert_scales),
            table: self.table,
            table_rows: self.table.map_or(0, |table| table.extents()[1]),
            token_ids: hashed.map_or(None.into(), |[_, ids]| Argument::units_of(ids.view, 4)),
            token_ids_are_wide: hashed.is_some_and(|[_, ids]| ids.dtype() == DType::Int64),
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
