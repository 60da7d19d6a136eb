//! The layer over several ranks, each with its own tokens.

use super::{
    Layer, Routing,
    block::Room,
    fused::{self, FusedState},
    layer::{EXPERT_NAMES, SHARED_NAMES},
    mlp::{Path, Sorted},
    routing::Chosen,
    workspace::Arena,
};
use crate::{
    DType, Operand, Result, Stream, TensorView,
    ep::{Combine, Dispatch, Exchange, Handle, plan::Planner, plan_refusal},
    error::require,
    ops::{
        Work,
        gemm::{partials::sums_in_layer, plan::buckets_for, shape::Role},
        rules::MAX_EXPERTS,
    },
    view::DeviceId,
};

/// The tensors between the stages. The routed experts' results go into an exchange's area.
struct Intermediates<'a> {
    chosen: Chosen<'a>,
    handle: Handle<'a>,
    ends: TensorView<'a>,
    tile_counters: TensorView<'a>,
    routed: Path<'a>,
    fused_state: FusedState<'a>,
    shared: Option<(Path<'a>, TensorView<'a>)>,
    block: Room<'a>,
}

impl<'a> Layer<'a> {
    /// Puts the whole layer on `stream` for this rank's own tokens, which may be none. They are
    /// dispatched, multiplied by this rank's experts, and combined. For block-scaled FP8 experts
    /// on one node, all that is one kernel, unless the exchange was made [otherwise](crate::ep::Options::fused).
    ///
    /// The routed experts are this rank's share under `exchange`. With TP, only one shard may have
    /// a bias on `down` that is not zero. Shared experts are whole on every rank. The tensors are as
    /// for [`run`](Self::run), with a workspace of [`workspace_bytes_over`](Self::workspace_bytes_over).
    /// With a latent space, the exchange's hidden size is its width.
    pub fn run_over<'b>(
        &self,
        stream: &Stream,
        exchange: &Exchange,
        x: impl Into<Operand<'b>>,
        routing: &Routing<'_>,
        out: impl Into<Operand<'b>>,
        workspace: impl Into<TensorView<'b>>,
    ) -> Result<()> {
        let (x, out, workspace) = (x.into(), out.into(), workspace.into());
        exchange.admit_tokens(stream, x.values.extents()[1], self.experts.dtype().is_fp8())?;
        exchange.group().unless_interrupted(Work::run(stream, |work| {
            self.plan_over(work, exchange.planner(), x, routing, out, workspace)
        }))
    }

    /// Bytes of workspace for any call over `exchange`.
    pub fn workspace_bytes_over(&self, exchange: &Exchange) -> Result<usize> {
        let (mut arena, planner) = (Arena::new(DeviceId::Imaginary, 0), exchange.planner());
        self.allocate_over(&mut arena, planner, planner.options.max_tokens, (true, MAX_EXPERTS))
            .map(|_| arena.bytes())
    }

    /// Loads every kernel that calls over `exchange` can need, and waits until all ranks have.
    /// Without it, a rank that compiles in a call can make the others miss their deadline.
    /// `gate` is the layer's own routing, if it has one.
    pub fn prepare(
        &self,
        stream: &Stream,
        exchange: &Exchange,
        gate: Option<&Routing<'_>>,
    ) -> Result<()> {
        let group = exchange.group();
        let load = || {
            group.check_stream(stream)?;
            Work::preload(stream, |work| self.plan_every_call(work, exchange.planner(), gate))
        };
        group.together("preparing a layer", load())
    }

    /// For listing: the largest call with each type of token, and the refusal of a larger one.
    pub(crate) fn plan_every_call(
        &self,
        work: &mut Work,
        planner: &Planner,
        gate: Option<&Routing<'_>>,
    ) -> Result<()> {
        let options = planner.options;
        let (tokens, hidden) = (options.max_tokens, self.block.hidden(options.hidden));
        let mut memory = Arena::new(DeviceId::Imaginary, 1 << 60);
        let x = memory.matrix(options.dtype, tokens, hidden)?;
        let ids = memory.dense(DType::Int32, &[tokens, options.top_k])?;
        let given = Routing::given(ids, memory.dense(DType::Fp32, &[tokens, options.top_k])?, None);
        let quantized = self.experts.allocate(&mut memory, 0, tokens)?;
        let workspace = memory.dense(DType::Uint8, &[1 << 50])?;
        let takes_fp8 =
            self.mlps().iter().all(|mlp| mlp.dtype().is_fp8()) && !self.block.needs_wide_tokens();
        let routing = gate.map_or(given, |gate| gate.for_any_tokens());
        // A call that masks ranks is staged, whatever the others are.
        let mut staged = planner.clone();
        staged.options.fused = options.fused.or(Some(false));
        for planner in [planner, &staged] {
            self.plan_over(work, planner, x.into(), &routing, x.into(), workspace)?;
            if takes_fp8 {
                self.plan_over(work, planner, quantized, &given, x.into(), workspace)?;
            }
        }
        // An exchange for the fused layer has not loaded this kernel itself.
        plan_refusal(work, planner, false)
    }

    pub(crate) fn plan_over(
        &self,
        work: &mut Work,
        planner: &Planner,
        x: Operand<'_>,
        routing: &Routing<'_>,
        out: Operand<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        require!(routing.scale == 1.0, "scale", "applies only to a call without an exchange");
        planner.limit_sms(work);
        let (options, tokens) = (planner.options, x.values.extents()[1]);
        let experts = routing.ids(options.experts);
        let (top_k, used) = self.check_tensors(work, x, routing, out, experts)?;
        require!(
            top_k == options.top_k,
            "routing",
            "must have the exchange's top_k of {}, not {top_k}",
            options.top_k
        );
        let mut arena = Arena::of(work, workspace, used)?;
        let between =
            self.allocate_over(&mut arena, planner, tokens, (routing.has_gate(), experts))?;
        arena.check_room(format_args!("this exchange"))?;

        let (ids, weights, invalid_ids) = routing.plan(work, x, between.chosen)?;
        let (input, weights) = self.block.plan_input(work, x, weights, between.block)?;
        let mut path: Path<'_> = between.routed;
        path.input = self.experts.sorted_like(input, path.input);
        let mut dispatch = Dispatch::new(input, ids, path.input, between.ends, between.handle);
        (dispatch.expert_map, dispatch.invalid_ids) = (routing.expert_map, invalid_ids);
        (dispatch.watch.masked, dispatch.slot_counts) = (routing.masked, routing.received);
        (dispatch.weights, dispatch.tile_counters) = (weights, Some(between.tile_counters));
        let rows = (tokens.max(1) * planner.ranks() * top_k) as f32 / options.experts as f32;
        let plan_gemms = |work: &mut Work, results, rows, role| {
            let sorted = Sorted {
                ends: between.ends,
                rows,
                tile_counters: between.tile_counters,
                gathered: None,
            };
            self.experts.plan_routed(work, EXPERT_NAMES, path, results, sorted, role)
        };
        let shared = self.shared.zip(between.shared).filter(|_| tokens > 0);
        let plan_shared = |work: &mut Work| {
            shared.map_or(Ok(()), |(mlp, (path, output))| {
                mlp.plan_dense(work, SHARED_NAMES, x, path, output.into())?;
                self.block.plan_shared_gate(work, x, output)
            })
        };
        let shared_out = shared.map(|(_, (_, output))| output);
        let (sum, addend) = self.block.routed_output(out, shared_out, between.block);
        let plan_combine = |work: &mut Work, results, is_sent| {
            let mut combine = Combine::new(results, weights, between.handle, sum);
            combine.shared = addend;
            (combine.watch.masked, combine.is_sent) = (routing.masked, is_sent);
            combine.is_requested = true;
            combine.plan(work, planner)
        };

        if !fused::is_chosen(planner, &self.experts, routing)? {
            dispatch.plan(work, planner)?;
            plan_gemms(work, planner.area(false)?, rows, Role::Stage)?;
            // Here it fills the time until the slowest rank's results are ready.
            plan_shared(work)?;
            plan_combine(work, planner.area(false)?, false)?;
            return self.block.plan_output(work, out, shared_out, between.block);
        }
        plan_shared(work)?;
        dispatch.origins = Some(between.fused_state.origins);
        let fewer = buckets_for(rows).filter(|_| work.is_listing());
        for rows in Vec::from_iter(fewer.chain([rows])) {
            dispatch.plan(work, planner)?;
            let results = fused::nowhere(planner, workspace)?;
            fused::plan_alike(work, |work| plan_gemms(work, results, rows, Role::Part))?;
            plan_combine(work, planner.whole_area()?, true)?;
            fused::join(work, planner, between.fused_state)?;
        }
        self.block.plan_output(work, out, shared_out, between.block)
    }

    /// A gate's logits cover `experts`.
    fn allocate_over(
        &self,
        arena: &mut Arena,
        planner: &Planner,
        tokens: usize,
        (has_gate, experts): (bool, usize),
    ) -> Result<Intermediates<'a>> {
        let (options, rows) = (planner.options, planner.contiguous_rows());
        let [count, intermediate, hidden] = self.experts.first().values.extents();
        let wanted = [planner.local_experts(), options.hidden];
        require!(
            [count, hidden] == wanted,
            self.experts.first_name(EXPERT_NAMES),
            "must have the exchange's local experts and hidden size, {wanted:?}, not {:?}",
            [count, hidden]
        );
        let slots = [tokens, options.top_k];
        let (ids, weights) =
            (arena.dense(DType::Int32, &slots)?, arena.dense(DType::Fp32, &slots)?);
        let places = arena.dense(DType::Int32, &slots)?;
        let handle = Handle::new(places, arena.dense(DType::Int64, &[count, planner.ranks()])?);
        let ends = arena.dense(DType::Int32, &[count])?;
        let tile_counters = arena.dense(DType::Int32, &[2])?;

        let fused_state = FusedState::allocate(arena, rows)?;
        let block = self.block.allocate(arena, options.dtype, [tokens, hidden])?;
        let hidden = self.block.hidden(hidden);
        let shared_out = arena.matrix(options.dtype, self.shared.map_or(0, |_| tokens), hidden)?;

        // The stages run one after another, so each tensor below is dead when the next is written.
        let [gate_sums, shared_sums] =
            sums_in_layer(slots, [options.hidden, intermediate], self.experts.dtype());
        let (normalized, logits, partials) = arena.scoped(|arena| {
            Ok((
                arena.matrix(options.dtype, tokens, hidden)?,
                arena.matrix(DType::Fp32, tokens, experts)?,
                arena.dense(DType::Fp32, &[if has_gate { gate_sums } else { 0 }])?,
            ))
        })?;
        let shared = self
            .shared
            .map(|mlp| arena.scoped(|arena| mlp.allocate_dense(arena, tokens, shared_sums)));
        let shared = shared.transpose()?.map(|path| (path, shared_out));
        let routed = Path {
            input: self.experts.allocate(arena, 0, rows)?,
            hidden: self.experts.allocate(arena, 1, rows)?,
            partials: None,
            quantized: self.experts.allocate_fp4(arena, rows)?,
        };
        Ok(Intermediates {
            chosen: Chosen { normalized, logits, partials, ids, weights },
            handle,
            ends,
            tile_counters,
            routed,
            fused_state,
            shared,
            block,
        })
    }
}
