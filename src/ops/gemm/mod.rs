//! GEMMs, dense and grouped.

pub(crate) mod cost;
pub(crate) mod epilogue;
mod fp32;
pub(crate) mod fp4;
pub(crate) mod main_loop;
mod menu;
pub(crate) mod partials;
pub(crate) mod plan;
mod problem;
mod run;
pub(crate) mod shape;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;
pub(crate) mod trial;

pub use self::epilogue::Activation;
use self::{
    main_loop::WARP,
    shape::{Grouping, Role, Shape},
    tiling::Tiling,
};
use super::{Operand, Work, recent::Key};
use crate::{
    DType, Result, Stream, TensorView,
    error::require,
    kernel::{self, Argument, Value, epilogue::Applied},
};

/// Which matrix of `b` each row of `a` is multiplied by. The tensors are int32 and are read on the
/// device, so a graph replays with new values. No value in them can lead outside a tensor.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Groups<'a> {
    /// `a` is `[M, K]`, and `[groups]` holds where each group's rows end. Groups follow each other
    /// from row 0 without padding.
    Ends(TensorView<'a>),
    /// `a` is `[M, K]`, and `[M]` holds each row's group, or -1 for padding. It is fastest when
    /// groups start at multiples of 128 rows.
    RowIds(TensorView<'a>),
    /// `a` is `[groups, M, K]`, and `[groups]` holds how many rows of each are in use.
    Counts(TensorView<'a>),
}

/// `out = a × bᵀ`, with `a` as `[M, K]`, `b` as `[N, K]` and `out` as `[M, N]`.
///
/// `a` and `b` are both bf16, fp16 or FP8, or `b` is [MXFP4](crate::mxfp4). Accumulators are
/// kept in fp32. K is a multiple of 8, and rows are contiguous and start at multiples of 16 bytes.
/// `out` is bf16, fp16, fp32, or FP8 with [scales](Operand). Rows of `out` that belong to no group
/// are not touched. A dense GEMM of 16-bit `a` may also have fp32 `b` and `out`; it does not use
/// the tensor cores.
///
/// ```no_run
/// use warpsmith::{DType, Device, Gemm, Stream, Tensor};
///
/// let stream = Stream::new(&Device::cuda(0)?)?;
/// let a = Tensor::zeros(&stream, DType::Bf16, &[64, 512])?;
/// let b = Tensor::zeros(&stream, DType::Bf16, &[1024, 512])?;
/// let out = Tensor::zeros(&stream, DType::Bf16, &[64, 1024])?;
/// Gemm::new(&a, &b, &out).run(&stream)?;
/// # Ok::<(), warpsmith::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Gemm<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    up: Option<Operand<'a>>,
    activation: Option<Activation>,
    epilogue: Option<Applied<'a>>,
    /// Of `b` and of `up`.
    biases: [Option<TensorView<'a>>; 2],
    out: Operand<'a>,
    groups: Option<Groups<'a>>,
    expected_rows: Option<f32>,
    /// What an enclosing op calls `a`, `b`, `up` and `out`.
    names: [&'static str; 4],
    /// Overrides the planner, to check and time each tiling.
    tiling: Option<Tiling>,
    role: Role,
    links: Links<'a>,
}

/// What ties a GEMM to the other kernels of its layer. The tensors are contiguous, and int32 unless
/// they are room.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Links<'a> {
    /// One element, which is zero.
    pub tile_counter: Option<TensorView<'a>>,
    /// The row of `a` that each row of the GEMM reads, for a main loop that `gathers`. Block scales
    /// of `a` are then row-major fp32, and every row is padded to 16 bytes.
    pub sources: Option<TensorView<'a>>,
    /// The group of each end, if only some groups have one. Also for such a main loop alone.
    pub group_ids: Option<TensorView<'a>>,
    /// Whether it follows a GEMM that gathers, which admits it only once the groups are written.
    pub groups_are_ready: bool,
    /// Room for some or all of a dense GEMM's fp32 [`partial_sums`](partials::partial_sums).
    pub partials: Option<TensorView<'a>>,
    /// Room for [`quantized_bytes`](fp4::quantized_bytes) of `a`, if the weights take FP4.
    pub quantized: Option<TensorView<'a>>,
}

impl<'a> Gemm<'a> {
    /// A dense GEMM.
    pub fn new(
        a: impl Into<Operand<'a>>,
        b: impl Into<Operand<'a>>,
        out: impl Into<Operand<'a>>,
    ) -> Self {
        Self {
            a: a.into(),
            b: b.into(),
            up: None,
            activation: None,
            epilogue: None,
            biases: [None; 2],
            out: out.into(),
            groups: None,
            expected_rows: None,
            names: ["a", "b", "up", "out"],
            tiling: None,
            role: Role::Whole,
            links: Links::default(),
        }
    }

    /// Makes it a grouped GEMM, with `b` as `[groups, N, K]`.
    pub fn grouped(self, groups: Groups<'a>) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// How many rows a group usually has. It only guides the choice of tiles; without it, `a` is
    /// taken to be full.
    pub fn expected_rows(self, rows: usize) -> Self {
        Self { expected_rows: Some(rows.max(1) as f32), ..self }
    }

    /// Makes it `out = activation(a × bᵀ, a × upᵀ)`. `up` has the shape and format of `b`, and both
    /// may be views of one tensor.
    pub fn gated(self, up: impl Into<Operand<'a>>, activation: Activation) -> Self {
        Self { up: Some(up.into()), activation: Some(activation), ..self }
    }

    /// Makes it `out = activation(a × bᵀ)`, for an activation that needs no gate.
    pub fn ungated(self, activation: Activation) -> Self {
        Self { up: None, activation: Some(activation), ..self }
    }

    /// Adds `[N]`, or `[groups, N]`, to each row of `a × bᵀ`. It is fp32, bf16 or fp16.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { biases: [Some(bias.into()), self.biases[1]], ..self }
    }

    /// The same for `a × upᵀ`. A gated GEMM has both biases, of one type and stride, or neither.
    pub fn up_bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { biases: [self.biases[0], Some(bias.into())], ..self }
    }

    /// Ends the GEMM with your own function, after any bias and activation. One whose header says
    /// `gated` takes the activation's place. `arguments` and `settings` are as for a kernel.
    ///
    /// # Safety
    /// The epilogue must read only the memory of `arguments`, and write none. One that reaches its
    /// tensors only through `load` does so.
    pub unsafe fn epilogue(
        self,
        epilogue: &'a kernel::Epilogue,
        arguments: &'a [Argument<'a>],
        settings: &'a [(&'a str, Value)],
    ) -> Self {
        self.with_epilogue(Applied { epilogue, arguments: Some(arguments), settings })
    }

    pub(crate) fn with_epilogue(self, epilogue: Applied<'a>) -> Self {
        Self { epilogue: Some(epilogue), ..self }
    }

    /// Puts the GEMM on `stream`, compiling its kernel if this is the first use.
    pub fn run(&self, stream: &Stream) -> Result<()> {
        Work::run_remembered(stream, |key| self.describe(key), |work| self.plan(work))
    }

    fn describe(&self, key: &mut Key) {
        // Only messages use the names.
        let Self {
            a,
            b,
            up,
            activation,
            epilogue,
            biases,
            out,
            groups,
            expected_rows,
            names: _,
            tiling,
            role,
            links,
        } = self;
        let Links { tile_counter, sources, group_ids, groups_are_ready, partials, quantized } =
            links;
        let (grouping, groups) = match groups {
            None => (Grouping::Dense, None),
            Some(Groups::Ends(ends)) => (Grouping::Ends, Some(ends)),
            Some(Groups::RowIds(ids)) => (Grouping::RowIds, Some(ids)),
            Some(Groups::Counts(counts)) => (Grouping::Masked, Some(counts)),
        };
        key.value((
            "gemm",
            grouping,
            expected_rows.map(f32::to_bits),
            tiling,
            role,
            groups_are_ready,
        ));
        key.value((activation.map(Activation::identity), epilogue.is_some()));
        epilogue.iter().for_each(|it| it.describe(key));
        [Some(a), Some(b), up.as_ref(), Some(out)].into_iter().for_each(|it| key.operand(it));
        let tensors =
            [&biases[0], &biases[1], tile_counter, sources, group_ids, partials, quantized]
                .map(Option::as_ref);
        tensors.into_iter().chain([groups]).for_each(|it| key.tensor(it));
    }

    pub(crate) fn named(self, names: [&'static str; 4]) -> Self {
        Self { names, ..self }
    }

    pub(crate) fn tiled(self, tiling: Option<Tiling>) -> Self {
        Self { tiling, ..self }
    }

    pub(crate) fn linked(self, links: Links<'a>) -> Self {
        Self { links, ..self }
    }

    /// Makes it one of a layer's GEMMs, whose groups get `rows` on average.
    pub(crate) fn in_layer(self, role: Role, rows: f32, links: Links<'a>) -> Self {
        Self { role, expected_rows: Some(rows), links, ..self }
    }

    pub(crate) fn plan(&self, work: &mut Work) -> Result<()> {
        if self.b.values.dtype() == DType::Fp32 {
            require!(self.epilogue.is_none(), "epilogue", "does not apply to fp32 weights");
            return fp32::plan(self, work);
        }
        let mut problem = self.check(work, main_loop::choose(work))?;
        if problem.shape.format.takes_fp4() {
            fp4::plan(work, &mut problem)?;
        }
        if self.tiling.is_none()
            && self.epilogue.is_none()
            && fp32::plan_for_few_rows(work, &problem)
        {
            return Ok(());
        }
        if run::plan(work, &problem, self.tiling)? {
            return Ok(());
        }
        let has_fallback = Shape { main_loop: WARP, ..problem.shape }.has_instruction();
        require!(
            has_fallback && run::plan(work, &self.check(work, WARP)?, self.tiling)?,
            "weights",
            "are {} for {} activations, which gave wrong results in a trial on this device; use bf16 ones",
            problem.shape.format.packing().map_or("", |it| it.title),
            if problem.shape.format.takes_fp4() { "FP4" } else { "FP8" }
        );
        Ok(())
    }
}
