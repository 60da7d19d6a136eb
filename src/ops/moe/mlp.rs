//! The two GEMMs of an expert, or of a dense MLP.

use super::{scatter, workspace::Arena};
use crate::{
    Activation, DType, Gemm, Groups, Operand, Result, Stream, Target, TensorView,
    error::require,
    ops::{
        MAX_EXTENT, SCALE_BLOCK, Work,
        gemm::{
            Links, epilogue::Epilogue, fp4::quantized_bytes, main_loop, partials::partial_sums,
            shape::Role,
        },
        operand::Scaling,
        recent::Key,
        rules::{Checked, HALVES},
    },
    view::DeviceId,
};

/// The weights of `down(activation(gate(x), up(x)))`, as checkpoints store them.
///
/// `gate` and `up` are `[.., intermediate, hidden]` and `down` is `[.., hidden, intermediate]`, with
/// a leading dimension for routed experts and none for shared or dense ones. They are all bf16, fp16,
/// FP8 or [MXFP4](crate::mxfp4). A checkpoint's fused matrix is given as two views, in either order
/// or interleaved.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mlp<'a> {
    gate: Option<Operand<'a>>,
    up: Operand<'a>,
    down: Operand<'a>,
    /// Of gate, up and down.
    biases: [Option<TensorView<'a>>; 3],
    activation: Activation,
    /// Of the input and of the hidden activations.
    static_scales: Option<[TensorView<'a>; 2]>,
}

/// What an enclosing op calls the three projections.
pub(super) type Names = [&'static str; 3];
pub(super) const NAMES: Names = ["gate", "up", "down"];

/// The tensors on the way through an MLP.
#[derive(Clone, Copy)]
pub(super) struct Path<'a> {
    pub input: Operand<'a>,
    pub hidden: Operand<'a>,
    /// For dense GEMMs.
    pub partials: Option<TensorView<'a>>,
    /// For weights that take FP4: each GEMM's rows in turn.
    pub quantized: Option<TensorView<'a>>,
}

/// What the routed experts' GEMMs are told of their rows.
#[derive(Clone, Copy)]
pub(super) struct Sorted<'a> {
    pub ends: TensorView<'a>,
    /// Of an expert, on average.
    pub rows: f32,
    /// int32 `[2]`: the counters of tile_counters.cuh.
    pub tile_counters: TensorView<'a>,
    /// If the first GEMM gathers its rows.
    pub gathered: Option<Gathered<'a>>,
}

/// See [`Links`].
#[derive(Clone, Copy)]
pub(super) struct Gathered<'a> {
    pub sources: TensorView<'a>,
    pub group_ids: TensorView<'a>,
}

impl<'a> Mlp<'a> {
    /// The three projections, with SwiGLU. They are checked when they are used.
    pub fn new(
        gate: impl Into<Operand<'a>>,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Self {
        Self { gate: Some(gate.into()), ..Self::ungated(up, down, Activation::Silu) }
    }

    /// `down(activation(up(x)))`, for an activation that needs no gate.
    pub fn ungated(
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
        activation: Activation,
    ) -> Self {
        let (up, down) = (up.into(), down.into());
        Self { gate: None, up, down, biases: [None; 3], activation, static_scales: None }
    }

    /// Adds a bias, in fp32 or 16 bits, to each output channel of each projection.
    pub fn biases(
        self,
        gate: impl Into<TensorView<'a>>,
        up: impl Into<TensorView<'a>>,
        down: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { biases: [gate.into(), up.into(), down.into()].map(Some), ..self }
    }

    /// The same for an [ungated](Self::ungated) MLP.
    pub fn ungated_biases(
        self,
        up: impl Into<TensorView<'a>>,
        down: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { biases: [None, Some(up.into()), Some(down.into())], ..self }
    }

    /// Another activation than SwiGLU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// For FP8 weights: the tokens and the hidden activations are divided by one given fp32 scale
    /// each, and saturate, instead of getting a scale for each 1x128 block. Tokens that are FP8
    /// already bring their own single scale.
    pub fn static_scales(
        self,
        input: impl Into<TensorView<'a>>,
        hidden: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { static_scales: Some([input.into(), hidden.into()]), ..self }
    }

    /// Bytes of workspace for [`run`](Self::run) with up to `tokens` tokens; or, of routed experts,
    /// for [`run_masked`](Self::run_masked) with as many rows for each.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        let ([experts, _, hidden], rank) =
            (self.first().values.extents(), self.first().values.shape().len());
        self.check(&Self::work_for(&[*self]), NAMES, &[experts][..usize::from(rank == 3)], hidden)?;
        let tokens = tokens.saturating_mul(experts);
        require!(tokens <= MAX_EXTENT, "tokens", "may be 2^30, not {tokens}");
        let mut arena = Arena::new(DeviceId::Imaginary, 0);
        let sums = if rank == 3 { 0 } else { partial_sums(tokens) };
        self.allocate_dense(&mut arena, tokens, sums).map(|_| arena.bytes())
    }

    /// Puts a dense MLP on `stream`, for `x` and `out` of `[tokens, hidden]`. They are as for
    /// [`Layer::run`](super::Layer::run).
    pub fn run<'b>(
        &self,
        stream: &Stream,
        x: impl Into<Operand<'b>>,
        out: impl Into<Operand<'b>>,
        workspace: impl Into<TensorView<'b>>,
    ) -> Result<()> {
        let (x, out, workspace) = (x.into(), out.into(), workspace.into());
        Work::run(stream, |work| {
            let ([_, tokens, _], [.., hidden]) =
                (x.values.extents(), self.first().values.extents());
            self.check(work, NAMES, &[], hidden)?;
            let used = check_tokens(work, &[*self], x, out, hidden)?;
            let mut arena = Arena::of(work, workspace, used)?;
            let path = self.allocate_dense(&mut arena, tokens, partial_sums(tokens))?;
            arena.check_room(format_args!("{tokens} tokens"))?;
            self.plan_dense(work, NAMES, x, path, out)
        })
    }

    pub(super) fn describe(&self, key: &mut Key) {
        let Self { gate, up, down, biases, activation, static_scales } = self;
        key.value(activation.identity());
        [gate.as_ref(), Some(up), Some(down)].into_iter().for_each(|it| key.operand(it));
        biases.iter().for_each(|bias| key.tensor(bias.as_ref()));
        (0..2).for_each(|index| key.tensor(static_scales.as_ref().map(|it| &it[index])));
    }

    /// The gate, or without one, up. It gives the sizes that the others must have.
    pub(super) fn first(&self) -> Operand<'a> {
        self.gate.unwrap_or(self.up)
    }

    pub(super) fn first_name(&self, [gate, up, _]: Names) -> &'static str {
        if self.gate.is_some() { gate } else { up }
    }

    /// The type that its GEMMs multiply.
    pub(super) fn dtype(&self) -> DType {
        self.first().values.dtype()
    }

    /// Whether the weights are FP8, and what they multiply gets a scale for each block.
    pub(super) fn is_block_scaled(&self) -> bool {
        let is_packed = [self.up, self.down].iter().any(|it| it.packed.is_some());
        self.dtype().is_fp8() && !is_packed && self.static_scales.is_none()
    }

    /// For checking weights without a stream. Whether the device has their FP8 format is checked
    /// by each call, which knows its target.
    pub(super) fn work_for(all: &[Self]) -> Work {
        let is_fnuz = all.iter().any(|mlp| mlp.dtype() == DType::E4m3fnuz);
        Work::new(
            all[0].first().values.device,
            if is_fnuz { Target::Gfx942 } else { Target::Sm90a },
            1,
        )
    }

    pub(super) fn check(
        &self,
        work: &Work,
        names: Names,
        lead: &[usize],
        hidden: usize,
    ) -> Result<()> {
        let (from, intermediate) = (1 - lead.len(), self.first().values.extents()[1]);
        let experts = lead.first().copied().unwrap_or(1);
        let wide = (["experts", "intermediate", "hidden"], [experts, intermediate, hidden]);
        let tall = (["experts", "hidden", "intermediate"], [experts, hidden, intermediate]);
        let projections = [(self.gate, wide), (Some(self.up), wide), (Some(self.down), tall)];
        for (index, (operand, (dimensions, shape))) in projections.into_iter().enumerate() {
            let Some(operand) = operand else { continue };
            let (name, dimensions, shape) = (names[index], &dimensions[from..], &shape[from..]);
            let values = work.check(name, operand.values)?.of_type(&work.operand_types())?;
            values.of_type(&[self.dtype()])?.of_rank(dimensions)?.of_shape(dimensions, shape)?;
            require!(!values.is_empty(), name, "must not be empty, as the shape {shape:?} is");
            operand.weights(work, values.with_columns_in_eights()?)?;
            self.biases[index].map(|bias| work.check_bias(values, bias)).transpose()?;
        }
        let [gate_bias, up_bias, _] = self.biases.map(|bias| bias.is_some());
        require!(
            gate_bias == (up_bias && self.gate.is_some()),
            "biases",
            "must have one for the gate if, and only if, there is a gate"
        );
        Epilogue::new(self.activation, self.gate.is_some())?;
        for scale in self.static_scales.into_iter().flatten() {
            require!(self.dtype().is_fp8(), "static scales", "apply only to FP8 weights");
            let scale = work.check("static scales", scale)?.of_type(&[DType::Fp32])?;
            require!(
                matches!(scale.shape(), [] | [1]),
                scale.name,
                "must have one element each, not the shape {:?}",
                scale.shape()
            );
        }
        Ok(())
    }

    /// `rows` of the input (0) or of the hidden activations (1).
    pub(super) fn allocate(
        &self,
        arena: &mut Arena,
        which: usize,
        rows: usize,
    ) -> Result<Operand<'a>> {
        let columns = self.first().values.extents()[2 - which];
        match self.static_scales {
            Some(scales) => {
                Ok(Operand::scaled(arena.matrix(self.dtype(), rows, columns)?, scales[which]))
            }
            None => arena.operand(self.dtype(), rows, columns),
        }
    }

    /// Up to how many rows of an expert the first GEMM reads the tokens where they lie, if it can.
    pub(super) fn most_gathered_rows(&self, work: &mut Work, x: TensorView<'_>) -> Option<f32> {
        u32::try_from(x.steps()[1].saturating_mul(x.dtype().size())).ok()?;
        let channels = self.up.values.extents()[1] * (1 + usize::from(self.gate.is_some()));
        main_loop::choose(work).most_gathered_rows(self.dtype(), self.up.packed.is_some(), channels)
    }

    /// For a first GEMM that gathers: `tokens` rows, whose block scales are row-major.
    pub(super) fn allocate_tokens(&self, arena: &mut Arena, tokens: usize) -> Result<Operand<'a>> {
        if !self.dtype().is_fp8() || self.static_scales.is_some() {
            return self.allocate(arena, 0, if self.dtype().is_fp8() { tokens } else { 0 });
        }
        let hidden = self.first().values.extents()[2];
        let values = arena.matrix(self.dtype(), tokens, hidden)?;
        // The GEMM reads four scales at once, so the last row has its padding too.
        let blocks = hidden.div_ceil(SCALE_BLOCK);
        let scales = arena.matrix(DType::Fp32, tokens, blocks.next_multiple_of(4))?;
        Ok(Operand::scaled(values, scales.slice(1, 0..blocks)?))
    }

    pub(super) fn allocate_fp4(
        &self,
        arena: &mut Arena,
        rows: usize,
    ) -> Result<Option<TensorView<'a>>> {
        let takes_fp4 = |it: &Operand<'_>| it.packed.is_some_and(|it| it.0.format().takes_fp4());
        let [_, intermediate, hidden] = self.first().values.extents();
        let bytes = quantized_bytes(rows, hidden.max(intermediate));
        [self.up, self.down]
            .iter()
            .any(takes_fp4)
            .then(|| arena.dense(DType::Uint8, &[bytes]))
            .transpose()
    }

    /// The tokens need room only to be quantised. A split of K gets so many fp32 `sums`.
    pub(super) fn allocate_dense(
        &self,
        arena: &mut Arena,
        tokens: usize,
        sums: usize,
    ) -> Result<Path<'a>> {
        let input = self.allocate(arena, 0, if self.dtype().is_fp8() { tokens } else { 0 })?;
        let hidden = self.allocate(arena, 1, tokens)?;
        Ok(Path {
            input,
            hidden,
            partials: Some(arena.dense(DType::Fp32, &[sums])?),
            quantized: self.allocate_fp4(arena, tokens)?,
        })
    }

    /// Where the rows of `x` are copied to. With static scales FP8 ones keep their own.
    pub(super) fn sorted_like<'b>(&self, x: Operand<'b>, input: Operand<'b>) -> Operand<'b> {
        let keeps_scale = self.static_scales.is_some() && x.scales.is_some();
        Operand { scales: if keeps_scale { x.scales } else { input.scales }, ..input }
    }

    pub(super) fn plan_dense(
        &self,
        work: &mut Work,
        names: Names,
        x: Operand<'_>,
        path: Path<'_>,
        out: Operand<'_>,
    ) -> Result<()> {
        if x.values.dtype() == self.dtype() {
            return self.plan(work, names, Path { input: x, ..path }, out, |gemm, _| gemm);
        }
        scatter::plan_quantize(work, x.values, path.input)?;
        self.plan(work, names, path, out, |gemm, _| gemm)
    }

    /// The two GEMMs of routed experts.
    pub(super) fn plan_routed(
        &self,
        work: &mut Work,
        names: Names,
        path: Path<'_>,
        out: TensorView<'_>,
        Sorted { ends, rows, tile_counters, gathered }: Sorted<'_>,
        role: Role,
    ) -> Result<()> {
        let tile_counters = [tile_counters.slice(0, 0..1)?, tile_counters.slice(0, 1..2)?];
        self.plan(work, names, path, out.into(), |it, index| {
            let links = Links {
                tile_counter: Some(tile_counters[index]),
                sources: gathered.filter(|_| index == 0).map(|it| it.sources),
                group_ids: gathered.map(|it| it.group_ids),
                groups_are_ready: gathered.is_some() && index == 1,
                partials: None,
                quantized: path.quantized,
            };
            it.grouped(Groups::Ends(ends)).in_layer(role, rows, links)
        })
    }

    pub(super) fn plan<'b>(
        &self,
        work: &mut Work,
        names: Names,
        Path { input, hidden, partials, quantized }: Path<'b>,
        out: Operand<'b>,
        finish: impl Fn(Gemm<'b>, usize) -> Gemm<'b>,
    ) -> Result<()>
    where
        'a: 'b,
    {
        let ([_, up, down], [gate_bias, up_bias, down_bias]) = (names, self.biases);
        let first = Gemm::new(input, self.first(), hidden).named([
            "x",
            self.first_name(names),
            up,
            "workspace",
        ]);
        let mut first = match self.gate {
            Some(_) => first.gated(self.up, self.activation),
            None => first.ungated(self.activation),
        };
        let mut second = Gemm::new(hidden, self.down, out).named(["workspace", down, "", "out"]);
        if let Some((up_bias, down_bias)) = up_bias.zip(down_bias) {
            first = gate_bias.map_or(first.bias(up_bias), |bias| first.bias(bias).up_bias(up_bias));
            second = second.bias(down_bias);
        }
        let links = Links { partials, quantized, ..Links::default() };
        finish(first.linked(links), 0).plan(work)?;
        finish(second.linked(links), 1).plan(work)
    }
}

/// Checks a call's `x` and `out` against all its MLPs. Gives the tensors that they are made of.
pub(super) fn check_tokens<'a>(
    work: &Work,
    all: &[Mlp<'_>],
    x: Operand<'a>,
    out: Operand<'a>,
    hidden: usize,
) -> Result<Vec<Checked<'a>>> {
    let (dimensions, tokens) = (["tokens", "hidden"], x.values.extents()[1]);
    let check = |name, values| {
        let values = work.check(name, values)?.of_type(&work.operand_types())?;
        values.of_rank(&dimensions)?.of_shape(&dimensions, &[tokens, hidden])
    };
    let (values, result) = (check("x", x.values)?, check("out", out.values)?);
    let (scales, out_scale) = (x.input_scales(work, "x")?, out.output_scales(work, "out")?);
    for mlp in all {
        require!(
            mlp.dtype().is_fp8() || values.dtype() == mlp.dtype(),
            "x",
            "must be {}, as the weights take, not {}",
            mlp.dtype(),
            values.dtype()
        );
        require!(
            mlp.static_scales.is_none() || x.scales.is_none_or(|it| matches!(it.shape(), [] | [1])),
            "scales of x",
            "must be one element, as the weights have static scales"
        );
    }
    if result.dtype().is_fp8() {
        require!(out_scale.scaling == Scaling::Tensor, "scales of out", "must be one element");
    } else if HALVES.contains(&values.dtype()) {
        result.of_type(&[values.dtype()])?;
    }
    Ok([Some(values), Some(result), scales.given, out_scale.given].into_iter().flatten().collect())
}
