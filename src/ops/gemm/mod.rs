//! GEMMs, dense and grouped.

mod cost;
pub(crate) mod epilogue;
mod fp32;
pub(crate) mod main_loop;
pub(crate) mod plan;
mod problem;
mod recent;
mod run;
pub(crate) mod shape;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;
pub(crate) mod trial;

pub use self::epilogue::Activation;
use self::{shape::Role, tiling::Tiling};
use super::{Operand, Work};
use crate::{DType, Result, Stream, TensorView};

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
    /// One int32 that is zero, for a layer's GEMM.
    tile_counter: Option<TensorView<'a>>,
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
            biases: [None; 2],
            out: out.into(),
            groups: None,
            expected_rows: None,
            names: ["a", "b", "up", "out"],
            tiling: None,
            role: Role::Whole,
            tile_counter: None,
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

    /// Puts the GEMM on `stream`, compiling its kernel if this is the first use.
    pub fn run(&self, stream: &Stream) -> Result<()> {
        if stream.is_preloading() {
            return Work::preload(stream, |work| self.plan(work));
        }
        // SAFETY: as in `Work::run_once`. Remembered steps were planned with the very views that are
        // borrowed for this call.
        unsafe { stream.submit(&recent::steps(self, stream)?) }
    }

    pub(crate) fn named(self, names: [&'static str; 4]) -> Self {
        Self { names, ..self }
    }

    pub(crate) fn tiled(self, tiling: Option<Tiling>) -> Self {
        Self { tiling, ..self }
    }

    /// Makes it one of a layer's GEMMs, whose groups get `rows` on average.
    pub(crate) fn in_layer(self, role: Role, rows: f32, tile_counter: TensorView<'a>) -> Self {
        Self { role, expected_rows: Some(rows), tile_counter: Some(tile_counter), ..self }
    }

    pub(crate) fn plan(&self, work: &mut Work) -> Result<()> {
        if self.b.values.dtype() == DType::Fp32 {
            return fp32::plan(self, work);
        }
        let main_loop = main_loop::choose(work);
        run::plan(work, &self.check(work, main_loop)?, self.tiling)
    }
}
