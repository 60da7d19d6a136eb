//! The stages as one call.

use super::{
    Router, check_experts, check_slots, combine,
    mlp::{Mlp, Names, Path, check_tokens},
    scatter, slots_of, sort,
    workspace::Cutter,
};
use crate::{
    DType, Gemm, Operand, Result, Stream, TensorView, error::require, ops::Work, view::DeviceId,
};

const EXPERT_NAMES: Names = ["experts.gate", "experts.up", "experts.down"];
const SHARED_NAMES: Names = ["shared.gate", "shared.up", "shared.down"];

/// Where a call's experts come from.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Routing<'a> {
    source: Source<'a>,
    is_weighted: bool,
}

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Gate { weight: TensorView<'a>, bias: Option<TensorView<'a>>, router: Router<'a> },
    Given { ids: TensorView<'a>, weights: TensorView<'a>, invalid_ids: Option<TensorView<'a>> },
}

impl<'a> Routing<'a> {
    /// From the fp32 logits `x × weightᵀ + bias`. `weight` is `[experts, hidden]`, of the type of
    /// `x`, and `bias` is fp32 `[experts]`.
    pub fn gate(
        weight: impl Into<TensorView<'a>>,
        bias: Option<TensorView<'a>>,
        router: Router<'a>,
    ) -> Self {
        Self { source: Source::Gate { weight: weight.into(), bias, router }, is_weighted: true }
    }

    /// From the caller's `ids` and `weights`, both `[tokens, top_k]`. [`sort`](super::sort()) says
    /// what becomes of ids that name no expert, and how `invalid_ids` counts them.
    pub fn given(
        ids: impl Into<TensorView<'a>>,
        weights: impl Into<TensorView<'a>>,
        invalid_ids: Option<TensorView<'a>>,
    ) -> Self {
        let source = Source::Given { ids: ids.into(), weights: weights.into(), invalid_ids };
        Self { source, is_weighted: true }
    }

    /// The chosen experts' results are added as they are, without their weights.
    pub fn unweighted(self) -> Self {
        Self { is_weighted: false, ..self }
    }
}

/// Routed experts, and optionally shared ones. It borrows the weights and holds no other state, so
/// it can serve several streams at once, and weights can be overwritten between calls or replays.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    experts: Mlp<'a>,
    shared: Option<Mlp<'a>>,
    /// The id of its first expert, and how many the model has.
    share: (usize, usize),
}

/// The tensors between the stages.
struct Intermediates<'a> {
    ids: TensorView<'a>,
    weights: TensorView<'a>,
    rows: TensorView<'a>,
    ends: TensorView<'a>,
    logits: TensorView<'a>,
    /// The way through the experts, and their results.
    routed: (Path<'a>, TensorView<'a>),
    shared: Option<(Path<'a>, TensorView<'a>)>,
}

impl<'a> Layer<'a> {
    /// A layer of 1 to 1024 `experts`. Hidden and intermediate sizes are multiples of 8. Several
    /// shared experts are given as one of their summed intermediate size; its format may differ.
    pub fn new(experts: Mlp<'a>, shared: Option<Mlp<'a>>) -> Result<Self> {
        let work = Mlp::work_for(&[experts, shared.unwrap_or(experts)]);
        let gate = work.check(EXPERT_NAMES[0], experts.gate.values)?;
        let [count, _, hidden] = gate.of_rank(&["experts", "intermediate", "hidden"])?.extents();
        check_experts(EXPERT_NAMES[0], count)?;
        experts.check(&work, EXPERT_NAMES, &[count], hidden)?;
        shared.map(|shared| shared.check(&work, SHARED_NAMES, &[], hidden)).transpose()?;
        Ok(Self { experts, shared, share: (0, count) })
    }

    /// Makes its experts those from id `first` on, of a model's `all`. Routing then covers all, and
    /// the others add nothing, so that the ranks' results add up to the whole layer's.
    pub fn part_of(self, first: usize, all: usize) -> Result<Self> {
        let count = self.experts.gate.values.extents()[0];
        check_experts("part_of", all)?;
        require!(
            first.saturating_add(count) <= all,
            "part_of",
            "must hold {count} experts from {first} on, which {all} do not"
        );
        Ok(Self { share: (first, all), ..self })
    }

    /// Bytes of workspace for up to `tokens` tokens of `top_k` slots, whatever their routing.
    pub fn workspace_bytes(&self, tokens: usize, top_k: usize) -> Result<usize> {
        check_slots("routing", tokens, top_k)?;
        let mut cutter = Cutter::new(DeviceId::Imaginary, 0);
        self.cut(&mut cutter, tokens, top_k, DType::Bf16)?;
        Ok(cutter.bytes())
    }

    /// Puts the layer on `stream`, for `x` and `out` of `[tokens, hidden]`.
    ///
    /// `x` is bf16 or fp16; with FP8 weights and given routing it may be FP8 already. `out` has the
    /// 16-bit type and may be `x` itself, or is FP8 with one scale that it is divided by.
    /// `workspace` is at least [`workspace_bytes`](Self::workspace_bytes) of uint8, with any contents.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        x: impl Into<Operand<'b>>,
        routing: &Routing<'_>,
        out: impl Into<Operand<'b>>,
        workspace: impl Into<TensorView<'b>>,
    ) -> Result<()> {
        Work::run(stream, |work| self.plan(work, x.into(), routing, out.into(), workspace.into()))
    }

    pub(crate) fn plan(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: Operand<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        let (slots, between) = self.check_call(work, x, routing, out, workspace)?;
        if slots == 0 {
            return Ok(());
        }
        let (ids, weights, invalid_ids) = match routing.source {
            Source::Given { ids, weights, invalid_ids } => (ids, weights, invalid_ids),
            Source::Gate { weight, bias, router } => {
                let product = Gemm::new(x, weight, between.logits);
                (bias.map_or(product, |bias| product.bias(bias)))
                    .named(["x", "gate weight", "", "workspace"])
                    .plan(work)?;
                router.plan(work, between.logits, between.ids, between.weights)?;
                (between.ids, between.weights, None)
            }
        };
        sort::plan(work, ids, between.rows, between.ends, invalid_ids, Some(self.share))?;

        if let Some((mlp, (path, output))) = self.shared.zip(between.shared) {
            mlp.plan_dense(work, SHARED_NAMES, x, path, output.into())?;
        }
        let (mut path, output): (Path<'_>, _) = between.routed;
        path.input = self.experts.sorted_like(x, path.input);
        scatter::plan(work, x, Some(between.rows), path.input)?;
        let groups = (between.ends, slots.div_ceil(self.share.1));
        self.experts.plan_routed(work, EXPERT_NAMES, path, output, groups)?;
        let (weights, shared) = (routing.is_weighted.then_some(weights), between.shared);
        combine::plan(work, output, between.rows, weights, shared.map(|(_, output)| output), out)
    }

    /// What the stages do not check themselves, or would refuse under a name of their own. Gives
    /// the number of slots.
    fn check_call(
        &self,
        work: &Work,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: Operand<'_>,
        workspace: TensorView<'_>,
    ) -> Result<(usize, Intermediates<'a>)> {
        let mlps = [self.experts, self.shared.unwrap_or(self.experts)];
        for (name, mlp) in [EXPERT_NAMES[0], SHARED_NAMES[0]].into_iter().zip(mlps) {
            work.check(name, mlp.gate.values)?.of_type(&work.operand_types())?;
        }
        let ([_, tokens, _], [.., hidden]) =
            (x.values.extents(), self.experts.gate.values.extents());
        let mut used = check_tokens(work, &mlps, x, out, hidden)?;
        let top_k = match routing.source {
            Source::Gate { weight, router, .. } => {
                require!(
                    !x.values.dtype().is_fp8(),
                    "x",
                    "must be bf16 or fp16 for the gate; FP8 tokens need given routing"
                );
                work.check("gate weight", weight)?
                    .of_type(&[x.values.dtype()])?
                    .of_shape(&["experts", "hidden"], &[self.share.1, hidden])?;
                check_slots("router", tokens, router.top_k)?;
                router.top_k
            }
            Source::Given { ids, weights, .. } => {
                let ids = work.check("ids", ids)?;
                let (_, top_k) = slots_of(ids)?;
                used.extend([
                    ids.of_shape(&["tokens", "top_k"], &[tokens, top_k])?,
                    work.check("weights", weights)?,
                ]);
                top_k
            }
        };

        let mut cutter = Cutter::of(work, workspace, used)?;
        let results = [out, x].map(|it| it.values.dtype()).into_iter().find(|it| !it.is_fp8());
        let between = self.cut(&mut cutter, tokens, top_k, results.unwrap_or(DType::Bf16))?;
        cutter.check_room(format_args!("{tokens} tokens of top_k {top_k}"))?;
        Ok((tokens * top_k, between))
    }

    /// `results` is the 16-bit type of the experts' results.
    fn cut(
        &self,
        cutter: &mut Cutter,
        tokens: usize,
        top_k: usize,
        results: DType,
    ) -> Result<Intermediates<'a>> {
        let [experts, _, hidden] = self.experts.gate.values.extents();
        let slots = tokens * top_k;
        let ids = cutter.dense(DType::Int32, &[tokens, top_k])?;
        let weights = cutter.dense(DType::Fp32, &[tokens, top_k])?;
        let rows = cutter.dense(DType::Int32, &[tokens, top_k])?;
        let ends = cutter.dense(DType::Int32, &[if tokens == 0 { 0 } else { experts }])?;
        let shared_out = cutter.matrix(results, self.shared.map_or(0, |_| tokens), hidden)?;

        // The stages run one after another, so each tensor below is dead when the next is written.
        let logits = cutter.briefly(|cutter| cutter.matrix(DType::Fp32, tokens, self.share.1))?;
        let shared = self.shared.map(|mlp| cutter.briefly(|cutter| mlp.cut_dense(cutter, tokens)));
        let shared = shared.transpose()?.map(|path| (path, shared_out));
        let activations = self.experts.cut(cutter, 1, slots)?;
        let input = cutter.briefly(|cutter| self.experts.cut(cutter, 0, slots))?;
        let routed = (Path { input, hidden: activations }, cutter.matrix(results, slots, hidden)?);
        Ok(Intermediates { ids, weights, rows, ends, logits, routed, shared })
    }
}
