//! 16-bit rows times an fp32 matrix, for models whose router keeps its gate in fp32.

use super::Gemm;
use crate::{
    DType, Result,
    error::require,
    jit::Variant,
    ops::{Work, bias, rules::HALVES},
    runtime::arguments,
    template::builtin,
};

/// As in gemm_fp32.cu.
const THREADS: usize = 256;
/// Up to this many rows, tiles are too few to fill the device unless their K is split.
const FEW_ROWS: usize = 64;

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

    let variant = |splits: bool| {
        let settings =
            vec![("K", k.into()), ("DTYPE", a.dtype().into()), ("SPLIT_K", splits.into())];
        Variant::new(&builtin::GEMM_FP32, settings)
    };
    let may_split = !work.is_batch_invariant;
    if work.is_listing() && may_split {
        work.could_choose([variant(true)].iter());
    }
    let splits = may_split && m <= FEW_ROWS;
    let (rows, columns) = if splits { (4, 2) } else { (32, THREADS / work.target.warp_size()) };
    let bias = bias.map(|bias| bias.view);
    let (bias, bias_type) = (bias::view(bias), bias::kind(bias));
    let arguments = arguments![a: a.view, b: b.view, bias, bias_type, out: out.view, m, n];
    work.launch_over(variant(splits), m.div_ceil(rows) * n.div_ceil(columns), THREADS, arguments);
    Ok(())
}
