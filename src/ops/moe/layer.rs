//! The stages as one call.

use super::{
    Router, check_experts, check_slots, combine, scatter, slots_of, sort, workspace::Cutter,
};
use crate::{
    DType, Gemm, Groups, Operand, Result, Stream, Target, TensorView,
    error::require,
    ops::{
        ROW_ALIGNMENT, SCALE_BLOCK, Work,
        rules::{Checked, HALVES},
    },
    view::DeviceId,
};

/// The weights of `down(silu(gate(x)) ⊙ up(x))`, as checkpoints store them.
///
/// `gate` and `up` are `[.., intermediate, hidden]` and `down` is `[.., hidden, intermediate]`, with
/// a leading dimension for routed experts and none for shared ones. They are all bf16, fp16 or FP8.
/// A checkpoint's fused matrix is given as two views, in either order or interleaved.
#[derive(Clone, Copy, Debug)]
pub struct Mlp<'a> {
    gate: Operand<'a>,
    up: Operand<'a>,
    down: Operand<'a>,
}

impl<'a> Mlp<'a> {
    /// The three projections. They are checked when a layer is made of them.
    pub fn new(
        gate: impl Into<Operand<'a>>,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Self {
        Self { gate: gate.into(), up: up.into(), down: down.into() }
    }

    fn dtype(&self) -> DType {
        self.gate.values.dtype()
    }

    fn intermediate(&self) -> usize {
        self.gate.values.extents()[1]
    }

    fn check(
        &self,
        work: &Work,
        names: [&'static str; 3],
        lead: &[usize],
        hidden: usize,
    ) -> Result<()> {
        let dimensions = |rows, columns| {
            ["experts", rows, columns].into_iter().skip(1 - lead.len()).collect::<Vec<_>>()
        };
        let wide =
            (dimensions("intermediate", "hidden"), [lead, &[self.intermediate(), hidden]].concat());
        let tall =
            (dimensions("hidden", "intermediate"), [lead, &[hidden, self.intermediate()]].concat());
        for ((name, operand), (dimensions, shape)) in
            names.into_iter().zip([self.gate, self.up, self.down]).zip([&wide, &wide, &tall])
        {
            let values = work
                .check(name, operand.values)?
                .of_type(&work.operand_types())?
                .of_type(&[self.dtype()])?;
            values
                .of_rank(dimensions)?
                .of_shape(dimensions, shape)?
                .with_columns_in_eights()?
                .with_aligned_rows()?;
            require!(!values.is_empty(), name, "must not be empty, as the shape {shape:?} is");
            operand.input_scales(work, name, SCALE_BLOCK)?;
        }
        Ok(())
    }

    /// The two products, through `hidden`.
    fn plan(
        &self,
        work: &mut Work,
        names: [&'static str; 3],
        ends: Option<TensorView<'_>>,
        [x, hidden, out]: [Operand<'_>; 3],
    ) -> Result<()> {
        let [gate, up, down] = names;
        let first =
            Gemm::new(x, self.gate, hidden).swiglu(self.up).named(["x", gate, up, "workspace"]);
        let second = Gemm::new(hidden, self.down, out).named(["workspace", down, "", "workspace"]);
        for product in [first, second] {
            ends.map_or(product, |ends| product.grouped(Groups::Ends(ends))).plan(work)?;
        }
        Ok(())
    }
}

const EXPERT_NAMES: [&str; 3] = ["experts.gate", "experts.up", "experts.down"];
const SHARED_NAMES: [&str; 3] = ["shared.gate", "shared.up", "shared.down"];

/// Where a call's experts come from.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Gate { weight: TensorView<'a>, router: Router<'a> },
    Given { ids: TensorView<'a>, weights: TensorView<'a>, invalid_ids: Option<TensorView<'a>> },
}

impl<'a> Routing<'a> {
    /// From the fp32 logits `x × weightᵀ`. `weight` is `[experts, hidden]`, of the type of `x`.
    pub fn gate(weight: impl Into<TensorView<'a>>, router: Router<'a>) -> Self {
        Self(Source::Gate { weight: weight.into(), router })
    }

    /// From the caller's `ids` and `weights`, both `[tokens, top_k]`. [`sort`](super::sort()) says
    /// what becomes of ids that name no expert, and how `invalid_ids` counts them.
    pub fn given(
        ids: impl Into<TensorView<'a>>,
        weights: impl Into<TensorView<'a>>,
        invalid_ids: Option<TensorView<'a>>,
    ) -> Self {
        Self(Source::Given { ids: ids.into(), weights: weights.into(), invalid_ids })
    }
}

/// Routed experts, and optionally shared ones. It borrows the weights and holds no other state, so
/// it can serve several streams at once, and weights can be overwritten between calls or replays.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    experts: Mlp<'a>,
    shared: Option<Mlp<'a>>,
}

/// The tensors between the stages.
struct Intermediates {
    ids: TensorView<'static>,
    weights: TensorView<'static>,
    rows: TensorView<'static>,
    ends: TensorView<'static>,
    logits: TensorView<'static>,
    /// Input, hidden activations and output of the routed experts.
    routed: [Operand<'static>; 3],
    /// The same for the shared experts, with an input only if they are FP8.
    shared: Option<[Operand<'static>; 3]>,
}

impl<'a> Layer<'a> {
    /// A layer of 1 to 1024 `experts`. Hidden and intermediate sizes are multiples of 8. Several
    /// shared experts are given as one of their summed intermediate size; its format may differ.
    pub fn new(experts: Mlp<'a>, shared: Option<Mlp<'a>>) -> Result<Self> {
        // Whether the device has this FP8 format is checked by each call, which knows its target.
        let is_fnuz =
            [Some(experts), shared].into_iter().flatten().any(|mlp| mlp.dtype() == DType::E4m3fnuz);
        let work = Work::new(
            experts.gate.values.device,
            if is_fnuz { Target::Gfx942 } else { Target::Sm90a },
            1,
        );
        let gate = work.check(EXPERT_NAMES[0], experts.gate.values)?;
        let [count, _, hidden] = gate.of_rank(&["experts", "intermediate", "hidden"])?.extents();
        check_experts(EXPERT_NAMES[0], count)?;
        experts.check(&work, EXPERT_NAMES, &[count], hidden)?;
        shared.map(|shared| shared.check(&work, SHARED_NAMES, &[], hidden)).transpose()?;
        Ok(Self { experts, shared })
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
    /// `out` is bf16 or fp16 and may be `x` itself. `x` has the same type; with FP8 weights and
    /// given routing it may be FP8 already. `workspace` is at least
    /// [`workspace_bytes`](Self::workspace_bytes) of uint8, with any contents.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        x: impl Into<Operand<'b>>,
        routing: &Routing<'_>,
        out: impl Into<TensorView<'b>>,
        workspace: impl Into<TensorView<'b>>,
    ) -> Result<()> {
        Work::run(stream, |work| self.plan(work, x.into(), routing, out.into(), workspace.into()))
    }

    pub(crate) fn plan(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: TensorView<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        let (tokens, top_k, between) = self.check_call(work, x, routing, out, workspace)?;
        if tokens * top_k == 0 {
            return Ok(());
        }
        let (ids, weights, invalid_ids) = match routing.0 {
            Source::Given { ids, weights, invalid_ids } => (ids, weights, invalid_ids),
            Source::Gate { weight, router } => {
                Gemm::new(x, weight, between.logits)
                    .named(["x", "gate weight", "", "workspace"])
                    .plan(work)?;
                router.plan(work, between.logits, between.ids, between.weights)?;
                (between.ids, between.weights, None)
            }
        };
        sort::plan(work, ids, between.rows, between.ends, invalid_ids)?;

        let shared = self.shared.zip(between.shared);
        if let Some((mlp, [mut input, hidden, output])) = shared {
            if x.values.dtype() == mlp.dtype() {
                input = x;
            } else {
                scatter::plan_quantize(work, x.values, input)?;
            }
            mlp.plan(work, SHARED_NAMES, None, [input, hidden, output])?;
        }
        let [input, _, output] = between.routed;
        scatter::plan(work, x, Some(between.rows), input)?;
        self.experts.plan(work, EXPERT_NAMES, Some(between.ends), between.routed)?;
        let shared = shared.map(|(_, [.., output])| output.values);
        combine::plan(work, output.values, between.rows, weights, shared, out)
    }

    /// What the stages do not check themselves, or would refuse under a name of their own.
    fn check_call(
        &self,
        work: &Work,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: TensorView<'_>,
        workspace: TensorView<'_>,
    ) -> Result<(usize, usize, Intermediates)> {
        let [experts, _, hidden] = work.check(EXPERT_NAMES[0], self.experts.gate.values)?.extents();
        for (name, mlp) in [(EXPERT_NAMES[0], Some(self.experts)), (SHARED_NAMES[0], self.shared)] {
            mlp.map(|mlp| work.check(name, mlp.gate.values)?.of_type(&work.operand_types()))
                .transpose()?;
        }
        let dimensions = ["tokens", "hidden"];
        let tokens = x.values.extents()[1];
        let values = work
            .check("x", x.values)?
            .of_type(&work.operand_types())?
            .of_rank(&dimensions)?
            .of_shape(&dimensions, &[tokens, hidden])?;
        let out =
            work.check("out", out)?.of_type(&HALVES)?.of_shape(&dimensions, &[tokens, hidden])?;
        for mlp in [Some(self.experts), self.shared]
            .into_iter()
            .flatten()
            .filter(|mlp| !mlp.dtype().is_fp8())
        {
            require!(
                values.dtype() == mlp.dtype(),
                "x",
                "must be {}, as the weights are, not {}",
                mlp.dtype(),
                values.dtype()
            );
        }
        if !values.dtype().is_fp8() {
            out.of_type(&[values.dtype()])?;
        }

        let mut inputs: Vec<Checked<'_>> = vec![values, out];
        inputs.extend(x.input_scales(work, "x", 1)?.given);
        let top_k = match routing.0 {
            Source::Gate { weight, router } => {
                require!(
                    !values.dtype().is_fp8(),
                    "x",
                    "must be bf16 or fp16 for the gate; FP8 tokens need given routing"
                );
                work.check("gate weight", weight)?
                    .of_type(&[values.dtype()])?
                    .of_shape(&["experts", "hidden"], &[experts, hidden])?;
                check_slots("router", tokens, router.top_k)?;
                router.top_k
            }
            Source::Given { ids, weights, .. } => {
                let ids = work.check("ids", ids)?;
                let (_, top_k) = slots_of(ids)?;
                inputs.extend([
                    ids.of_shape(&["tokens", "top_k"], &[tokens, top_k])?,
                    work.check("weights", weights)?,
                ]);
                top_k
            }
        };

        let workspace = work
            .check("workspace", workspace)?
            .of_type(&[DType::Uint8])?
            .of_rank(&["bytes"])?
            .with_contiguous_rows()?
            .apart_from(inputs)?;
        require!(
            workspace.address.is_multiple_of(ROW_ALIGNMENT as u64),
            "workspace",
            "must start at a multiple of {ROW_ALIGNMENT} bytes, not at {:#x}",
            workspace.address
        );
        let mut cutter = Cutter::new(workspace.device, workspace.address);
        let between = self.cut(&mut cutter, tokens, top_k, out.dtype())?;
        require!(
            cutter.bytes() <= workspace.span(),
            "workspace",
            "must have {} bytes for {tokens} tokens of top_k {top_k}, not {}",
            cutter.bytes(),
            workspace.span()
        );
        Ok((tokens, top_k, between))
    }

    fn cut(
        &self,
        cutter: &mut Cutter,
        tokens: usize,
        top_k: usize,
        out: DType,
    ) -> Result<Intermediates> {
        let [experts, intermediate, hidden] = self.experts.gate.values.extents();
        let slots = tokens * top_k;
        let ids = cutter.dense(DType::Int32, &[tokens, top_k])?;
        let weights = cutter.dense(DType::Fp32, &[tokens, top_k])?;
        let rows = cutter.dense(DType::Int32, &[tokens, top_k])?;
        let ends = cutter.dense(DType::Int32, &[if tokens == 0 { 0 } else { experts }])?;
        let shared_out =
            cutter.matrix(out, if self.shared.is_some() { tokens } else { 0 }, hidden)?;

        // The stages run one after another, so each tensor below is dead when the next is written.
        let logits = cutter.briefly(|cutter| cutter.matrix(DType::Fp32, tokens, experts))?;
        let shared = self.shared.map(|mlp| {
            cutter.briefly(|cutter| {
                let input = cutter.operand(
                    mlp.dtype(),
                    if mlp.dtype().is_fp8() { tokens } else { 0 },
                    hidden,
                )?;
                Ok([
                    input,
                    cutter.operand(mlp.dtype(), tokens, mlp.intermediate())?,
                    shared_out.into(),
                ])
            })
        });
        let shared = shared.transpose()?;
        let activations = cutter.operand(self.experts.dtype(), slots, intermediate)?;
        let input = cutter.briefly(|cutter| cutter.operand(self.experts.dtype(), slots, hidden))?;
        let output = cutter.matrix(out, slots, hidden)?;
        Ok(Intermediates {
            ids,
            weights,
            rows,
            ends,
            logits,
            routed: [input, activations, output.into()],
            shared,
        })
    }
}
