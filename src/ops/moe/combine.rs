//! Sums each token's rows.

use super::slots_of;
use crate::{
    DType, Result, Stream, TensorView,
    jit::Variant,
    ops::{
        Work,
        rules::{FLOATS, HALVES},
    },
    template::builtin,
};

/// Writes `out[t] = Σ weights[t, j] × sorted[rows[t, j]] + shared[t]`, summed in fp32 in slot order.
///
/// `sorted` is `[any, hidden]`; `shared` and `out` are `[tokens, hidden]`, and may be the same
/// tensor; all are bf16 or all fp16. A slot whose row lies outside `sorted` adds nothing, whatever
/// its weight.
pub fn combine<'a>(
    stream: &Stream,
    sorted: impl Into<TensorView<'a>>,
    rows: impl Into<TensorView<'a>>,
    weights: impl Into<TensorView<'a>>,
    shared: Option<TensorView<'a>>,
    out: impl Into<TensorView<'a>>,
) -> Result<()> {
    Work::run(stream, |work| {
        plan(work, sorted.into(), rows.into(), weights.into(), shared, out.into())
    })
}

pub(super) fn plan(
    work: &mut Work,
    sorted: TensorView<'_>,
    rows: TensorView<'_>,
    weights: TensorView<'_>,
    shared: Option<TensorView<'_>>,
    out: TensorView<'_>,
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
    let weights = work
        .check("weights", weights)?
        .of_type(&FLOATS)?
        .of_shape(&["tokens", "top_k"], &[tokens, top_k])?;
    let by_token = |name, view| {
        work.check(name, view)?
            .of_type(&[sorted.dtype()])?
            .of_shape(&["tokens", "hidden"], &[tokens, hidden])?
            .with_aligned_rows()
    };
    let out = by_token("out", out)?.writable()?.apart_from([sorted, rows, weights])?;
    if let Some(shared) = shared.map(|shared| by_token("shared", shared)).transpose()?
        && (shared.address, shared.steps()) != (out.address, out.steps())
    {
        out.apart_from([shared])?;
    }

    let settings = vec![
        ("HIDDEN", hidden.into()),
        ("TOP_K", top_k.into()),
        ("DTYPE", sorted.dtype().into()),
        ("WEIGHT", weights.dtype().into()),
    ];
    let arguments = vec![
        sorted.view.into(),
        rows.view.into(),
        weights.view.into(),
        shared.into(),
        out.view.into(),
        tokens.into(),
        sorted_rows.into(),
    ];
    let items = tokens * hidden.div_ceil(THREADS * WIDTH);
    work.launch_over(Variant::new(&builtin::COMBINE, settings), items, THREADS, arguments);
    Ok(())
}
