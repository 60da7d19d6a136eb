//! Copies tokens to their rows, quantising them on the way.

use super::slots_of;
use crate::{
    DType, Operand, Result, Stream, TensorView,
    error::require,
    jit::Variant,
    ops::{
        Work,
        operand::Scaling,
        rules::{Checked, FLOATS},
    },
    runtime::{Named, arguments},
    template::{Value, builtin},
};

/// As in scatter.cuh.
pub(super) const THREADS: usize = 128;

/// Copies each token of `x` `[tokens, hidden]` to the rows of `out` `[any, hidden]` that int32
/// `rows` `[tokens, top_k]` names. A row outside `out`, such as -1, is skipped.
///
/// `out` has the type of `x`, or is FP8, and then 16-bit or fp32 tokens are quantised as by
/// [`quantize`](crate::quantize).
pub fn scatter<'a>(
    stream: &Stream,
    x: impl Into<Operand<'a>>,
    rows: impl Into<TensorView<'a>>,
    out: impl Into<Operand<'a>>,
) -> Result<()> {
    let (x, rows, out) = (x.into(), rows.into(), out.into());
    Work::run(stream, |work| plan(work, x, Some(rows), out))
}

/// Quantises `x` `[rows, K]` (bf16, fp16 or fp32) to FP8 with a scale for each 1x128 block:
/// `max(largest magnitude, 1e-10)` over the format's largest value. If `out` has a single scale,
/// that is read instead. K is a multiple of 8, and the rows of both tensors start at multiples of
/// 16 bytes.
pub fn quantize<'a>(stream: &Stream, x: impl Into<TensorView<'a>>, out: Operand<'a>) -> Result<()> {
    let x = x.into();
    Work::run(stream, |work| plan_quantize(work, x, out))
}

pub(super) fn plan_quantize(work: &mut Work, x: TensorView<'_>, out: Operand<'_>) -> Result<()> {
    work.check("x", x)?.of_type(&FLOATS)?;
    work.check("out", out.values)?.of_type(&[work.target.fp8()])?;
    plan(work, x.into(), None, out)
}

pub(super) fn plan(
    work: &mut Work,
    x: Operand<'_>,
    rows: Option<TensorView<'_>>,
    out: Operand<'_>,
) -> Result<()> {
    check(work, x, rows, out)?.launch(work);
    Ok(())
}

/// A scatter whose tensors have been checked. permute.cu takes the same settings and arguments.
pub(super) struct Scatter {
    pub settings: Vec<(&'static str, Value)>,
    pub arguments: [Named; 8],
    /// The chunks of all tokens.
    pub items: usize,
}

impl Scatter {
    /// For a kernel that can copy tokens like `x`, and is to copy none.
    pub fn nothing(x: TensorView<'_>) -> Self {
        let settings = vec![
            ("HIDDEN", x.extents()[2].into()),
            ("DTYPE", x.dtype().into()),
            ("OUT", x.dtype().into()),
        ];
        let arguments = arguments![x: None, x_scales: None, rows: None, out: None, out_scales: None, tokens: 0, out_rows: 0, scale_is_given: false];
        Self { settings, arguments, items: 0 }
    }

    pub fn variant(&self) -> Variant {
        Variant::new(&builtin::SCATTER, self.settings.clone())
    }

    pub fn launch(self, work: &mut Work) {
        work.launch_over(self.variant(), self.items, THREADS, self.arguments);
    }
}

pub(super) fn check(
    work: &Work,
    x: Operand<'_>,
    rows: Option<TensorView<'_>>,
    out: Operand<'_>,
) -> Result<Scatter> {
    let values = work
        .check("x", x.values)?
        .of_type(&work.result_types())?
        .of_rank(&["tokens", "hidden"])?
        .with_columns_in_eights()?
        .with_aligned_rows()?;
    let [_, tokens, hidden] = values.extents();
    let x_scales = x.input_scales(work, "x")?;
    let rows = rows.map(|rows| work.check("rows", rows)?.of_type(&[DType::Int32])).transpose()?;
    let top_k = rows.map(slots_of).transpose()?.map_or(0, |(_, top_k)| top_k);
    rows.map(|rows| rows.of_shape(&["tokens", "top_k"], &[tokens, top_k])).transpose()?;

    let inputs = [Some(values), x_scales.given, rows].into_iter().flatten();
    let out_rows = if rows.is_some() { out.values.extents()[1] } else { tokens };
    let sorted = work
        .check("out", out.values)?
        .of_type(&work.operand_types())?
        .of_shape(&["rows", "hidden"], &[out_rows, hidden])?
        .with_aligned_rows()?
        .writable()?
        .apart_from(inputs.clone())?;
    let (from, to) = (values.dtype(), sorted.dtype());
    require!(
        to == from || to.is_fp8(),
        "out",
        "must be FP8 or have the type of x, {from}, not {to}"
    );
    let out_scales = out.output_scales(work, "out")?;
    let scale_is_given = out_scales.scaling == Scaling::Tensor;
    if let Some(scales) = out_scales.given {
        scales.apart_from(inputs.filter(|_| !scale_is_given).chain([sorted]))?;
        let is_own = |own: Checked<'_>| own.extents() == [1; 3] && own.address == scales.address;
        require!(
            !scale_is_given || x_scales.given.is_none_or(is_own),
            scales.name,
            "must be the one scale of x, or have an entry for each block, as FP8 tokens are only copied"
        );
    }

    let width = if to.is_fp8() && hidden.is_multiple_of(16) { 16 } else { 8 };
    let settings = vec![
        ("HIDDEN", hidden.into()),
        ("TOP_K", top_k.into()),
        ("DTYPE", from.into()),
        ("OUT", to.into()),
        ("SCALE", x_scales.dtype().into()),
    ];
    let arguments = arguments![
        x: values.view,
        x_scales,
        rows: rows.map(|rows| rows.view),
        out: sorted.view,
        out_scales,
        tokens,
        out_rows,
        scale_is_given,
    ];
    Ok(Scatter { settings, arguments, items: tokens * hidden.div_ceil(THREADS * width) })
}
