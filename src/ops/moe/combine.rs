//! Sums each token's rows.

use super::slots_of;
use crate::{
    DType, Operand, Result, Stream, TensorView,
    error::require,
    jit::Variant,
    ops::{
        Work,
        operand::Scaling,
        rules::{Checked, FLOATS, HALVES},
    },
    runtime::arguments,
    template::builtin,
};

/// Writes `out[t] = Σ weights[t, j] × sorted[rows[t, j]] + shared[t]`, summed in fp32 in slot order.
///
/// `sorted` is `[any, hidden]`; `shared` and `out` are `[tokens, hidden]`, and may be the same
/// tensor; all are bf16 or all fp16. A slot whose row lies outside `sorted` adds nothing, whatever
/// its weight. Without `weights` each is 1. `out` may also be FP8, with one scale that it is divided by.
pub fn combine<'a>(
    stream: &Stream,
    sorted: impl Into<TensorView<'a>>,
    rows: impl Into<TensorView<'a>>,
    weights: Option<TensorView<'a>>,
    shared: Option<TensorView<'a>>,
    out: impl Into<Operand<'a>>,
) -> Result<()> {
    let (sorted, rows, out) = (sorted.into(), rows.into(), out.into());
    Work::run(stream, |work| plan(work, sorted, rows, (weights, 1.0), shared, out, false))
}

/// `factor` multiplies the weighted sum, before `shared` is added. `rows_are_ready` is as for the
/// [`Links`](crate::ops::gemm::Links) of a GEMM.
pub(super) fn plan(
    work: &mut Work,
    sorted: TensorView<'_>,
    rows: TensorView<'_>,
    (weights, factor): (Option<TensorView<'_>>, f32),
    shared: Option<TensorView<'_>>,
    out: Operand<'_>,
    rows_are_ready: bool,
) -> Result<()> {
    const THREADS: usize = 128;
    const WIDTH: usize = 8;
    let sorted = work
        .check("sorted", sorted)?
        .of_type(&HALVES)?
        .of_rank(&["rows", "hidden"])?
        .with_columns_in_eights()?
        .with_aligned_rows()?;
    let [_, sorted_rows, hidden] = sorted.extents();
    let rows = work.check("rows", rows)?.of_type(&[DType::Int32])?;
    let (tokens, top_k) = slots_of(rows)?;
    let weights = weights.map(|weights| {
        work.check("weights", weights)?
            .of_type(&FLOATS)?
            .of_shape(&["tokens", "top_k"], &[tokens, top_k])
    });
    let weights = weights.transpose()?;
    let by_token = |name, view, types: &[DType]| {
        work.check(name, view)?
            .of_type(types)?
            .of_shape(&["tokens", "hidden"], &[tokens, hidden])?
            .with_aligned_rows()
    };
    let values = by_token("out", out.values, &[sorted.dtype(), work.target.fp8()])?.writable()?;
    let (scale, out) = (out.output_scales(work, "out")?, values);
    require!(scale.scaling != Scaling::Block, "scales of out", "must be one element");
    out.apart_from([sorted, rows].into_iter().chain(weights).chain(scale.given))?;
    let identity = |view: Checked<'_>| (view.address, view.steps(), view.dtype());
    if let Some(shared) = shared.map(|it| by_token("shared", it, &[sorted.dtype()])).transpose()?
        && identity(shared) != identity(out)
    {
        out.apart_from([shared])?;
    }

    let settings = vec![
        ("HIDDEN", hidden.into()),
        ("TOP_K", top_k.into()),
        ("DTYPE", sorted.dtype().into()),
        ("OUT", out.dtype().into()),
        ("WEIGHT", weights.map_or(DType::Fp32, |weights| weights.dtype()).into()),
    ];
    let arguments = arguments![
        sorted: sorted.view,
        rows: rows.view,
        weights: weights.map(|weights| weights.view),
        shared,
        out: out.view,
        out_scale: scale,
        tokens,
        sorted_rows,
        factor,
        rows_are_ready,
    ];
    let items = tokens * hidden.div_ceil(THREADS * WIDTH);
    work.launch_over(Variant::new(&builtin::COMBINE, settings), items, THREADS, arguments);
    Ok(())
}
