//! A router's gate without tensor cores: one that is kept in fp32, or any for a few tokens.

use super::{Gemm, problem::Problem, shape::Grouping};
use crate::{
    DType, Result, TensorView,
    error::require,
    jit::Variant,
    ops::{
        Format, Work, bias,
        rules::{HALVES, MAX_EXPERTS},
    },
    runtime::arguments,
    template::builtin,
};

/// As in gemm_fp32.cu.
const THREADS: usize = 256;
/// Up to this many rows, tiles are too few to fill the device unless their K is split.
const FEW_ROWS: usize = 64;
/// Up to this many, the kernel is done before the tensor cores' pipeline would have filled.
const FEWER_ROWS: usize = 8;

pub(super) fn plan(gemm: &Gemm<'_>, work: &mut Work) -> Result<()> {
    let [a_name, b_name, _, out_name] = gemm.names;
    require!(
        gemm.activation.is_none() && gemm.biases[1].is_none() && gemm.groups.is_none(),
        b_name,
        "may be fp32 only in a dense GEMM without `up` or an activation"
    );
    let b = work.check(b_name, gemm.b.values)?.of_rank(&["N", "K"])?.with_columns_in_eights()?;
    let ([_, n, k], m) = (b.extents(), gemm.a.values.extents()[1]);
    require!(k > 0, b_name, "must have K above 0, as it is fp32");
    let b = gemm.b.weights(work, b)?.0.values;
    let a = work.check(a_name, gemm.a.values)?.of_type(&HALVES)?.of_shape(&["M", "K"], &[m, k])?;
    let a = gemm.a.rows(work, a)?.values;
    let bias = gemm.biases[0].map(|bias| work.check_bias(b, bias)).transpose()?;
    let out = work.check(out_name, gemm.out.values)?.of_type(&[DType::Fp32])?;
    let out = out.of_shape(&["M", "N"], &[m, n])?.writable()?;
    out.apart_from([a, b].into_iter().chain(bias))?;
    gemm.out.output_scales(work, out_name)?;

    let may_split = !work.is_batch_invariant;
    if work.is_listing() && may_split {
        work.could_choose([variant(a.view, b.view, true)].iter());
    }
    launch(
        work,
        [a.view, b.view, out.view],
        bias.map(|bias| bias.view),
        may_split && m <= FEW_ROWS,
    );
    Ok(())
}

/// Whether it has taken a GEMM of 16-bit weights, as that is a gate's for a few tokens.
pub(super) fn plan_for_few_rows(work: &mut Work, problem: &Problem<'_>) -> bool {
    let Problem { shape, m, a, b, out, biases, .. } = problem;
    let is_gate = shape.grouping == Grouping::Dense
        && shape.out == DType::Fp32
        && shape.format == Format::UNSCALED
        && shape.epilogue.function.is_none()
        && shape.k > 0
        && (1..=MAX_EXPERTS).contains(&shape.n);
    if !is_gate || work.is_batch_invariant {
        return false;
    }
    let [a, b, out] = [a, b, out].map(|matrix| matrix.values.view);
    if *m <= FEWER_ROWS {
        launch(work, [a, b, out], biases[0], true);
    } else if work.is_listing() {
        work.could_choose([variant(a, b, true)].iter());
    }
    *m <= FEWER_ROWS
}

fn variant(a: TensorView<'_>, b: TensorView<'_>, splits: bool) -> Variant {
    let settings = vec![
        ("K", a.extents()[2].into()),
        ("DTYPE", a.dtype().into()),
        ("WEIGHT", b.dtype().into()),
        ("SPLIT_K", splits.into()),
    ];
    Variant::new(&builtin::GEMM_FP32, settings)
}

fn launch(
    work: &mut Work,
    [a, b, out]: [TensorView<'_>; 3],
    bias: Option<TensorView<'_>>,
    splits: bool,
) {
    let [_, m, n] = out.extents();
    let (rows, columns) = if splits { (4, 2) } else { (32, THREADS / work.target.warp_size()) };
    let (bias, bias_type) = (bias::view(bias), bias::kind(bias));
    let arguments = arguments![a, b, bias, bias_type, out, m, n];
    let tiles = m.div_ceil(rows) * n.div_ceil(columns);
    work.launch_over(variant(a, b, splits), tiles, THREADS, arguments);
}
