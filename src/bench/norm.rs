//! One rank's part in timing the all-reduce with a norm, beside an all-reduce and a norm kernel.

use fastrand::Rng;
use serde::Serialize;

use super::time_over_ranks;
use crate::{
    DType::{Bf16, Fp32},
    Group, Operand, Stream, Tensor,
    check::{
        Outcome, ensure,
        host::Host,
        placed::{Placed, Placement},
        ranks::is_emulated,
    },
    collective::{Collectives, Options, RmsNorm},
    kernel::{Argument, Kernel},
    ops::SCALE_BLOCK,
};

const EPSILON: f32 = 1e-6;
/// The add, the norm and the cast to FP8 in one kernel, as the engines have it.
const SECOND_PART: &str = include_str!("../../examples/kernels/norm_quant.cu");

/// In microseconds, until the slowest rank is done.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Timing {
    pub tokens: usize,
    pub fused: f64,
    /// With the best block size for the second kernel.
    pub parts: f64,
}

/// With `is_symmetric`, the input and the parts' sum are symmetric tensors.
pub(crate) fn run(
    group: &Group,
    stream: &Stream,
    hidden: usize,
    counts: &[usize],
    is_symmetric: bool,
) -> Outcome<Vec<Timing>> {
    let collectives = Collectives::new(group, stream, &Options::new(&[Bf16]).with_norm())?;
    let (kernel, rng) = (Kernel::from_source(SECOND_PART)?, &mut Rng::with_seed(0));
    let weight = Placed::new(stream, &Host::normal(rng, Bf16, &[hidden], 1.0), Placement::Dense)?;
    let mut time = |tokens: usize| {
        let shape = [tokens, hidden];
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
        let summed =
            || if is_symmetric { group.zeros(stream, Bf16, &shape) } else { zeros(Bf16, &shape) };
        let (x, sum, terms) = (summed()?, summed()?, Host::normal(rng, Bf16, &shape, 1.0));
        x.write_bytes(stream, &terms.encode(terms.iter()))?;
        let (residual, added) = (zeros(Bf16, &shape)?, zeros(Bf16, &shape)?);
        let codes = zeros(stream.device().fp8(), &shape)?;
        let scales = zeros(Fp32, &[tokens, hidden / SCALE_BLOCK])?;

        let second_part = |warps: usize| {
            let tensors = [
                sum.view(),
                residual.view(),
                weight.view(),
                added.view(),
                codes.view(),
                scales.view(),
            ];
            let arguments =
                [&tensors.map(Argument::from)[..], &[Argument::Float(EPSILON.into())]].concat();
            // SAFETY: tiles mask what lies outside a tensor.
            unsafe {
                kernel.launch(
                    stream,
                    |_| Ok([tokens, 1, 1]),
                    &arguments,
                    &[("WARPS", warps.into())],
                )
            }
        };
        let parts = |warps| collectives.all_reduce(stream, &x, &sum).and(second_part(warps));
        let norm = RmsNorm::new(&residual, weight.view(), EPSILON);
        let fused =
            || collectives.all_reduce_norm(stream, &x, &norm, Operand::scaled(&codes, &scales));

        let sizes = [4, 8, 16];
        group.together(
            "loading",
            sizes.into_iter().try_for_each(second_part).and(stream.synchronize()),
        )?;
        let result_of = |launched: crate::Result<()>| {
            group.together("checking", launched.and(stream.synchronize()).and(group.check()))?;
            scales.to_values(stream)
        };
        let (of_parts, of_fused) = (result_of(parts(8))?, result_of(fused())?);
        let agrees =
            of_parts.iter().zip(of_fused).all(|(one, other)| (one / other - 1.0).abs() < 1e-3);
        ensure!(
            agrees && added.to_bytes(stream)? == residual.to_bytes(stream)?,
            "the two ways differ"
        );

        // Ranks start their graphs at different times, which many calls in a row outweigh.
        let repeats = if is_emulated(stream.device()) { 1 } else { 8 };
        let time = |call: &dyn Fn() -> crate::Result<()>| {
            let all = time_over_ranks(group, stream, &|| (0..repeats).try_for_each(|_| call()));
            all.map(|all| all / f64::from(repeats))
        };
        let mut best = Timing { tokens, fused: f64::INFINITY, parts: f64::INFINITY };
        for warps in sizes {
            best.parts = best.parts.min(time(&|| parts(warps))?);
            best.fused = best.fused.min(time(&fused)?);
        }
        Ok(best)
    };
    counts.iter().map(|&tokens| time(tokens)).collect()
}
