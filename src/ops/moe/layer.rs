//! The stages as one call.

use super::{
    Routing,
    block::{Block, Latent, Room},
    combine,
    mlp::{Gathered, Mlp, Names, Path, Sorted, check_tokens},
    permute,
    routing::Chosen,
    scatter,
    sort::{InLayer, Sort},
    sort_quantize,
    workspace::Arena,
};
use crate::{
    DType, Operand, Result, Stream, TensorView,
    error::require,
    ops::{
        Work,
        gemm::{partials::sums_in_layer, shape::Role},
        recent::Key,
        rules::{Checked, MAX_EXPERTS, check_experts, check_slots},
    },
    view::DeviceId,
};

pub(super) const EXPERT_NAMES: Names = ["experts.gate", "experts.up", "experts.down"];
pub(super) const SHARED_NAMES: Names = ["shared.gate", "shared.up", "shared.down"];

/// Routed experts, and optionally shared ones. It borrows the weights and holds no other state, so
/// it can serve several streams at once, and weights can be overwritten between calls or replays.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub(super) experts: Mlp<'a>,
    pub(super) shared: Option<Mlp<'a>>,
    /// The id of its first expert, and how many the model has.
    share: (usize, usize),
    pub(super) block: Block<'a>,
}

/// For the Python package: a layer that has not been checked yet.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct LayerParts<'a> {
    pub experts: Mlp<'a>,
    pub shared: Option<Mlp<'a>>,
    pub part_of: Option<(usize, usize)>,
    pub latent: Option<Latent<'a>>,
    pub shared_gate: Option<TensorView<'a>>,
    pub weights_input: bool,
}

impl<'a> LayerParts<'a> {
    pub fn checked(self) -> Result<Layer<'a>> {
        let mut layer = Layer::checked(self.experts, self.shared, self.latent)?;
        layer.block.weights_input = self.weights_input;
        layer = self.shared_gate.map_or(Ok(layer), |gate| layer.shared_gate(gate))?;
        self.part_of.map_or(Ok(layer), |(first, all)| layer.part_of(first, all))
    }

    /// A call that is remembered need not check the weights again.
    pub fn run(
        self,
        stream: &Stream,
        [x, out]: [Operand<'_>; 2],
        routing: &Routing<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        let Self { experts, shared, part_of, latent, shared_gate, weights_input } = self;
        let share = part_of.unwrap_or((0, experts.first().values.extents()[0]));
        let unchecked =
            Layer { experts, shared, share, block: Block { shared_gate, latent, weights_input } };
        Work::run_remembered(
            stream,
            |key| unchecked.describe(key, [&x, &out], routing, &workspace),
            |work| self.checked()?.plan(work, x, routing, out, workspace),
        )
    }
}

/// The tensors between the stages.
struct Intermediates<'a> {
    chosen: Chosen<'a>,
    rows: TensorView<'a>,
    ends: TensorView<'a>,
    tile_counters: TensorView<'a>,
    histograms: TensorView<'a>,
    gathered: Gathered<'a>,
    /// Quantised where they lie, for a first GEMM that gathers.
    tokens: Operand<'a>,
    /// The way through the experts, and their results.
    routed: (Path<'a>, TensorView<'a>),
    shared: Option<(Path<'a>, TensorView<'a>)>,
    block: Room<'a>,
}

impl<'a> Layer<'a> {
    /// A layer of 1 to 1024 `experts`. Hidden and intermediate sizes are multiples of 8. Several
    /// shared experts are given as one of their summed intermediate size; its format may differ.
    pub fn new(experts: Mlp<'a>, shared: Option<Mlp<'a>>) -> Result<Self> {
        Self::checked(experts, shared, None)
    }

    /// The same with routed experts that work in a `latent` space. Their hidden size is its width.
    pub fn with_latent(
        experts: Mlp<'a>,
        shared: Option<Mlp<'a>>,
        latent: Latent<'a>,
    ) -> Result<Self> {
        Self::checked(experts, shared, Some(latent))
    }

    fn checked(
        experts: Mlp<'a>,
        shared: Option<Mlp<'a>>,
        latent: Option<Latent<'a>>,
    ) -> Result<Self> {
        let work = Mlp::work_for(&[experts, shared.unwrap_or(experts)]);
        let name = experts.first_name(EXPERT_NAMES);
        let gate = work.check(name, experts.first().values)?;
        let [count, _, width] = gate.of_rank(&["experts", "intermediate", "hidden"])?.extents();
        check_experts(name, count)?;
        experts.check(&work, EXPERT_NAMES, &[count], width)?;
        let hidden = latent.map_or(Ok(width), |latent| latent.check(&work, width))?;
        shared.map(|shared| shared.check(&work, SHARED_NAMES, &[], hidden)).transpose()?;
        Ok(Self { experts, shared, share: (0, count), block: Block { latent, ..Block::default() } })
    }

    /// Multiplies the shared experts' result by `sigmoid(x · gate)`, as Qwen does. `gate` is
    /// `[hidden]`, in fp32 or 16 bits.
    pub fn shared_gate(mut self, gate: impl Into<TensorView<'a>>) -> Result<Self> {
        require!(self.shared.is_some(), "shared_gate", "applies only with shared experts");
        self.block.shared_gate = Some(gate.into());
        Ok(self)
    }

    /// The routing weight multiplies an expert's input instead of its result, as in Llama 4. The
    /// top-k must then be 1.
    #[must_use]
    pub fn weight_on_input(mut self) -> Self {
        self.block.weights_input = true;
        self
    }

    /// Makes its experts those from id `first` on, of a model's `all`. Routing then covers all, and
    /// the others add nothing, so that the ranks' results add up to the whole layer's.
    pub fn part_of(self, first: usize, all: usize) -> Result<Self> {
        let count = self.experts.first().values.extents()[0];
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
        let mut arena = Arena::new(DeviceId::Imaginary, 0);
        // A map can give a gate more ids than the layer has experts.
        self.allocate(&mut arena, [tokens, top_k, MAX_EXPERTS], DType::Bf16)?;
        Ok(arena.bytes())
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
        let (x, out, workspace) = (x.into(), out.into(), workspace.into());
        let describe = |key: &mut Key| self.describe(key, [&x, &out], routing, &workspace);
        Work::run_remembered(stream, describe, |work| self.plan(work, x, routing, out, workspace))
    }

    pub(super) fn describe(
        &self,
        key: &mut Key,
        [x, out]: [&Operand<'_>; 2],
        routing: &Routing<'_>,
        workspace: &TensorView<'_>,
    ) {
        let Self { experts, shared, share, block } = self;
        key.value(("layer", share, shared.is_some()));
        block.describe(key);
        [experts].into_iter().chain(shared).for_each(|mlp| mlp.describe(key));
        routing.describe(key);
        key.operand(Some(x));
        key.operand(Some(out));
        key.tensor(Some(workspace));
    }

    pub(crate) fn plan(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: Operand<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        for (name, given) in [("masked", routing.masked), ("received", routing.received)] {
            require!(given.is_none(), name, "applies only to a call over an exchange");
        }
        let known_ids = routing.ids(self.share.1);
        let (top_k, used) = self.check_tensors(work, x, routing, out, known_ids)?;
        let (tokens, mut arena) = (x.values.extents()[1], Arena::of(work, workspace, used)?);
        let results = [out, x].map(|it| it.values.dtype()).into_iter().find(|it| !it.is_fp8());
        let between = self.allocate(
            &mut arena,
            [tokens, top_k, routing.logits(self.experts.first().values.extents()[0], self.share.1)],
            results.unwrap_or(DType::Bf16),
        )?;
        arena.check_room(format_args!("{tokens} tokens of top_k {top_k}"))?;
        let slots = tokens * top_k;
        if slots == 0 {
            return Ok(());
        }
        if let Some((mlp, (path, output))) = self.shared.zip(between.shared) {
            mlp.plan_dense(work, SHARED_NAMES, x, path, output.into())?;
            self.block.plan_shared_gate(work, x, output)?;
        }
        let (ids, weights, invalid_ids) = routing.plan(work, x, between.chosen)?;
        let (x, weights) = self.block.plan_input(work, x, weights, between.block)?;
        let follows_route = routing.has_gate() && !self.block.changes_input();
        let Intermediates { rows, ends, tile_counters, histograms, .. } = between;
        let (share, expert_map) = (self.share, routing.expert_map);
        let layer = InLayer { share, expert_map, tile_counters, histograms };
        let sort = Sort::new(work, ids, rows, ends, invalid_ids, Some(layer))?;

        let (path, output): (Path<'_>, _) = between.routed;
        let expected_rows = slots as f32 / known_ids.max(self.share.1) as f32;
        let plan_gemms = |work: &mut Work, input, ends, rows, gathered| {
            let (path, sorted) =
                (Path { input, ..path }, Sorted { ends, rows, tile_counters, gathered });
            self.experts.plan_routed(work, EXPERT_NAMES, path, output, sorted, Role::Stage)
        };
        let most_gathered = self.experts.most_gathered_rows(work, x.values);
        let gathers = most_gathered.is_some_and(|most| expected_rows <= most);
        // A list also has what fewer tokens need, and the stages that can be called alone.
        if let Some(most) = most_gathered.filter(|_| gathers || work.is_listing()) {
            let quantized = self.experts.sorted_like(x, between.tokens);
            let quantized = self.experts.dtype().is_fp8().then_some(quantized);
            sort_quantize::plan(work, sort, (x, quantized), between.gathered, follows_route)?;
            let listed = ends.slice(0, 0..slots.min(sort.experts))?;
            plan_gemms(
                work,
                quantized.unwrap_or(x),
                listed,
                expected_rows.min(most),
                Some(between.gathered),
            )?;
        }
        if !gathers || work.is_listing() {
            let input = self.experts.sorted_like(x, path.input);
            let scatter = scatter::check(work, x, Some(rows), input)?;
            match most_gathered {
                Some(_) if gathers => work.could_choose([sort.variant(), scatter.variant()].iter()),
                Some(_) => {
                    sort.launch(work);
                    scatter.launch(work);
                }
                None => permute::launch(work, sort, scatter),
            }
            if !gathers {
                plan_gemms(work, input, ends, expected_rows, None)?;
            }
        }
        let shared = between.shared.map(|(_, output)| output);
        let (sum, addend) = self.block.routed_output(out, shared, between.block);
        // A launch of its own: in the second GEMM's spare warps it costs that more than it saves.
        combine::plan(work, output, rows, (weights, routing.scale), addend, sum, gathers)?;
        self.block.plan_output(work, out, shared, between.block)
    }

    /// The routed experts, and the shared ones or else the routed again.
    pub(super) fn mlps(&self) -> [Mlp<'a>; 2] {
        [self.experts, self.shared.unwrap_or(self.experts)]
    }

    /// What the stages do not check themselves, or would refuse under a name of their own. Gives
    /// the top-k, and the tensors that the workspace must not overlap.
    pub(super) fn check_tensors<'b>(
        &self,
        work: &Work,
        x: Operand<'b>,
        routing: &Routing<'b>,
        out: Operand<'b>,
        experts: usize,
    ) -> Result<(usize, Vec<Checked<'b>>)> {
        for (names, mlp) in [EXPERT_NAMES, SHARED_NAMES].into_iter().zip(self.mlps()) {
            work.check(mlp.first_name(names), mlp.first().values)?
                .of_type(&work.operand_types())?;
        }
        let hidden = self.block.hidden(self.experts.first().values.extents()[2]);
        require!(
            !x.values.dtype().is_fp8() || !self.block.needs_wide_tokens(),
            "x",
            "must be bf16 or fp16 for a layer with a shared gate, a latent space or the weight on the input"
        );
        let mut used = check_tokens(work, &self.mlps(), x, out, hidden)?;
        Ok((routing.check(work, x, experts, &mut used)?, used))
    }

    /// A gate gives so many `logits` for each token. `results` is the 16-bit type of the experts' results.
    fn allocate(
        &self,
        arena: &mut Arena,
        [tokens, top_k, logits]: [usize; 3],
        results: DType,
    ) -> Result<Intermediates<'a>> {
        let [experts, intermediate, width] = self.experts.first().values.extents();
        let (slots, hidden) = (tokens * top_k, self.block.hidden(width));
        let ids = arena.dense(DType::Int32, &[tokens, top_k])?;
        let weights = arena.dense(DType::Fp32, &[tokens, top_k])?;
        let rows = arena.dense(DType::Int32, &[tokens, top_k])?;
        let ends = arena.dense(DType::Int32, &[if tokens == 0 { 0 } else { experts }])?;
        let tile_counters = arena.dense(DType::Int32, &[if tokens == 0 { 0 } else { 2 }])?;
        let histograms = arena.dense(DType::Int32, &[Sort::histograms(slots) * experts])?;
        let sources = arena.dense(DType::Int32, &[slots])?;
        let group_ids = arena.dense(DType::Int32, &[slots.min(experts)])?;
        let shared_out = arena.matrix(results, self.shared.map_or(0, |_| tokens), hidden)?;
        let block = self.block.allocate(arena, results, [tokens, width])?;

        // The stages run one after another, so each tensor below is dead when the next is written.
        let [gate_sums, shared_sums] =
            sums_in_layer([tokens, top_k], [width, intermediate], self.experts.dtype());
        let shared = self
            .shared
            .map(|mlp| arena.scoped(|arena| mlp.allocate_dense(arena, tokens, shared_sums)));
        let shared = shared.transpose()?.map(|path| (path, shared_out));
        let normalized = arena.scoped(|arena| arena.matrix(results, tokens, hidden))?;
        let activations = self.experts.allocate(arena, 1, slots)?;
        let input = arena.scoped(|arena| self.experts.allocate(arena, 0, slots))?;
        // One kernel can read the logits and write these tokens.
        let (quantized, logits, partials) = arena.scoped(|arena| {
            let quantized = self.experts.allocate_tokens(arena, tokens)?;
            arena.skip_past(normalized);
            Ok((
                quantized,
                arena.matrix(DType::Fp32, tokens, logits)?,
                arena.dense(DType::Fp32, &[gate_sums])?,
            ))
        })?;
        let sorted_results = arena.matrix(results, slots, width)?;
        arena.skip_past(input.values);
        let fp4 = self.experts.allocate_fp4(arena, slots)?;
        let routed =
            (Path { input, hidden: activations, partials: None, quantized: fp4 }, sorted_results);
        Ok(Intermediates {
            chosen: Chosen { normalized, logits, partials, ids, weights },
            rows,
            ends,
            tile_counters,
            histograms,
            gathered: Gathered { sources, group_ids },
            tokens: quantized,
            routed,
            shared,
            block,
        })
    }
}

/// Bytes of workspace for any [`Layer`] of these sizes, whatever its weights' format, for callers
/// that must reserve it before they have the weights. `experts` are the layer's own, and
/// `intermediate` is the larger of a routed expert's size and the shared experts' together. A layer
/// with a latent space, the weight on the input or FP4 activations needs more.
pub fn workspace_bytes(
    tokens: usize,
    top_k: usize,
    [experts, hidden, intermediate]: [usize; 3],
    has_shared_experts: bool,
) -> Result<usize> {
    let bytes_in = |dtype| {
        // Only an MLP's first matrix is asked for its sizes.
        let mlp = |gate| Mlp::new(gate, gate, gate);
        let shape = [experts, intermediate, hidden];
        let gate = TensorView::new(DeviceId::Imaginary, 0, dtype, &shape, None)?;
        let shared = has_shared_experts.then(|| gate.select(0)).transpose()?.map(mlp);
        Layer { experts: mlp(gate), shared, share: (0, experts), block: Block::default() }
            .workspace_bytes(tokens, top_k)
    };
    check_experts("experts", experts)?;
    // Narrow FP8 rows can take more than 16-bit ones, with their padding and their scales.
    Ok(bytes_in(DType::Bf16)?.max(bytes_in(DType::E4m3fn)?))
}
