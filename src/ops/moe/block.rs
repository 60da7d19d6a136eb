//! What some models put around their experts. A local layer and one over ranks both go through it.

use super::{
    scale_rows::{self, RowStep},
    scatter,
    workspace::Arena,
};
use crate::{
    DType, Gemm, Operand, Result, TensorView,
    error::require,
    ops::{Work, recent::Key},
};

/// Projections to a narrower space in which the routed experts work, and back, as in Nemotron and
/// Kimi K3. The gate and the shared experts see the tokens themselves.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Latent<'a> {
    down: Operand<'a>,
    up: Operand<'a>,
    norm: Option<(TensorView<'a>, f32)>,
}

impl<'a> Latent<'a> {
    /// `down` is `[latent, hidden]` and `up` is `[hidden, latent]`, in any format of weights.
    pub fn new(down: impl Into<Operand<'a>>, up: impl Into<Operand<'a>>) -> Self {
        Self { down: down.into(), up: up.into(), norm: None }
    }

    /// RMSNorm of the routed experts' sum, before `up`. `weight` is `[latent]`, in fp32 or 16 bits.
    /// It needs the whole sum, so the results of layers that are parts no longer add up.
    pub fn norm(self, weight: impl Into<TensorView<'a>>, epsilon: f32) -> Self {
        Self { norm: Some((weight.into(), epsilon)), ..self }
    }

    /// That of the tokens, for experts of `width`.
    pub(super) fn check(&self, work: &Work, width: usize) -> Result<usize> {
        let hidden = self.down.values.extents()[2];
        for (name, matrix, dimensions, shape) in [
            ("latent.down", self.down, ["latent", "hidden"], [width, hidden]),
            ("latent.up", self.up, ["hidden", "latent"], [hidden, width]),
        ] {
            let values = work.check(name, matrix.values)?.of_rank(&dimensions)?;
            matrix
                .weights(work, values.of_shape(&dimensions, &shape)?.with_columns_in_eights()?)?;
        }
        Ok(hidden)
    }
}

/// The optional steps of a layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Block<'a> {
    pub shared_gate: Option<TensorView<'a>>,
    pub latent: Option<Latent<'a>>,
    pub weights_input: bool,
}

/// What those steps keep in the workspace.
#[derive(Clone, Copy)]
pub(super) struct Room<'a> {
    /// What the routed experts take, and what they give.
    input: TensorView<'a>,
    sum: TensorView<'a>,
    /// For the rows that an FP8 projection takes.
    quantized: [Option<Operand<'a>>; 2],
}

impl<'a> Block<'a> {
    pub fn describe(&self, key: &mut Key) {
        let Self { shared_gate, latent, weights_input } = self;
        key.value((weights_input, latent.is_some()));
        key.tensor(shared_gate.as_ref());
        if let Some(Latent { down, up, norm }) = latent {
            [down, up].into_iter().for_each(|it| key.operand(Some(it)));
            key.tensor(norm.as_ref().map(|(weight, _)| weight));
            key.value(norm.map(|(_, epsilon)| epsilon.to_bits()));
        }
    }

    /// Whether the routed experts take other rows than the tokens.
    pub fn changes_input(&self) -> bool {
        self.latent.is_some() || self.weights_input
    }

    /// Whether a step reads the tokens, which FP8 would not do for.
    pub fn needs_wide_tokens(&self) -> bool {
        self.changes_input() || self.shared_gate.is_some()
    }

    /// That of the tokens, for routed experts of `width`.
    pub fn hidden(&self, width: usize) -> usize {
        self.latent.map_or(width, |latent| latent.down.values.extents()[2])
    }

    pub fn allocate(
        &self,
        arena: &mut Arena,
        dtype: DType,
        [tokens, width]: [usize; 2],
    ) -> Result<Room<'a>> {
        let mut rows =
            |is_needed: bool| arena.matrix(dtype, if is_needed { tokens } else { 0 }, width);
        let (input, sum) = (rows(self.changes_input())?, rows(self.latent.is_some())?);
        let mut quantized = [None; 2];
        let projections = self.latent.into_iter().flat_map(|it| [it.down.values, it.up.values]);
        for (room, weights) in quantized.iter_mut().zip(projections) {
            let allocate = || arena.operand(weights.dtype(), tokens, weights.extents()[2]);
            *room = weights.dtype().is_fp8().then(allocate).transpose()?;
        }
        Ok(Room { input, sum, quantized })
    }

    /// Scales the shared experts' `output` in place.
    pub fn plan_shared_gate(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        output: TensorView<'_>,
    ) -> Result<()> {
        self.shared_gate.map_or(Ok(()), |gate| {
            let step = RowStep::Gate("shared_gate", gate, x.values);
            scale_rows::plan(work, step, ("workspace", output), output)
        })
    }

    /// The routed experts' input, and the `weights` that are left for their results.
    pub fn plan_input<'b>(
        &self,
        work: &mut Work,
        mut x: Operand<'b>,
        weights: Option<TensorView<'b>>,
        room: Room<'b>,
    ) -> Result<(Operand<'b>, Option<TensorView<'b>>)> {
        if let Some(Latent { down, .. }) = self.latent {
            project(work, ("latent.down", down), x.values, room.quantized[0], room.input)?;
            x = room.input.into();
        }
        let Some(weights) = weights.filter(|_| self.weights_input) else { return Ok((x, weights)) };
        let [_, tokens, top_k] = weights.extents();
        require!(top_k == 1, "weight_on_input", "needs a top_k of 1, not {top_k}");
        work.check("weights", weights)?
            .of_shape(&["tokens", "top_k"], &[x.values.extents()[1], 1])?;
        if tokens > 0 {
            let step = RowStep::Weight(weights.transposed().select(0)?);
            scale_rows::plan(work, step, ("x", x.values), room.input)?;
        }
        Ok((room.input.into(), None))
    }

    /// Where the routed experts' sum goes, and what is added to it there.
    pub fn routed_output<'b>(
        &self,
        out: Operand<'b>,
        shared: Option<TensorView<'b>>,
        room: Room<'b>,
    ) -> (Operand<'b>, Option<TensorView<'b>>) {
        if self.latent.is_some() { (room.sum.into(), None) } else { (out, shared) }
    }

    /// From that sum to the layer's result.
    pub fn plan_output(
        &self,
        work: &mut Work,
        out: Operand<'_>,
        shared: Option<TensorView<'_>>,
        Room { sum, quantized, .. }: Room<'_>,
    ) -> Result<()> {
        let Some(Latent { up, norm, .. }) = self.latent else { return Ok(()) };
        let out = work.check("out", out.values)?.of_type(&[sum.dtype()])?.view;
        if let Some((weight, epsilon)) = norm {
            let step = RowStep::Norm("latent.norm", weight, epsilon);
            scale_rows::plan(work, step, ("workspace", sum), sum)?;
        }
        project(work, ("latent.up", up), sum, quantized[1], out)?;
        shared.map_or(Ok(()), |it| scale_rows::plan(work, RowStep::Add(it), ("out", out), out))
    }
}

fn project(
    work: &mut Work,
    (name, weights): (&'static str, Operand<'_>),
    rows: TensorView<'_>,
    quantized: Option<Operand<'_>>,
    out: TensorView<'_>,
) -> Result<()> {
    quantized.map(|to| scatter::plan_quantize(work, rows, to)).transpose()?;
    Gemm::new(quantized.unwrap_or(rows.into()), weights, out)
        .named(["x", name, "", "out"])
        .plan(work)
}
