//! Exchanges that do not have the GPU to themselves.

use std::{
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    fused::{self, Rank, Spec},
    reference::{Choice, Traffic, Wire},
    round,
};
use crate::{
    DType, Deadlines, Device, Gemm, Result, Stream, Tensor,
    check::{
        Case, Outcome, ensure,
        ranks::{self, on_ranks},
    },
    ep::{Dispatch, Exchange, Handle, Options},
    kernel::Kernel,
};

const DEADLINE: Duration = Duration::from_secs(2);

/// They need kernels that run side by side, so the emulator has `emulated_cases` in their place.
pub(crate) fn gpu_cases() -> Vec<Case> {
    let held = |(ranks, blocks)| {
        let name = format!("contention: {ranks} ranks beside a kernel of {blocks} blocks");
        // Large enough for every kernel to want all multiprocessors.
        let spec = Spec::plain(ranks, Options::new(8, 4, 1024, 300), 256);
        let case = Case::new(name, move |stream, rng| {
            fused::run(stream, rng, spec, |rank| beside_a_holder(rank, blocks))
        });
        let why = "compute-sanitizer would wait for the other kernel, which waits for the case";
        Case { obstacle: ranks::is_sanitized().then_some(why), ..case }
    };
    let crossed = Case::new("contention: streams that start in opposite orders".into(), |it, _| {
        opposite_orders(it.device())
    });
    let cases = [(1, 1), (1, 8), (1, 64), (2, 6)].map(held).into_iter().chain([crossed]);
    cases.map(Case::alone_on_gpu).collect()
}

/// The grids are larger than what the emulator runs at once, by a little or by much.
pub(crate) fn emulated_cases() -> Vec<Case> {
    let overbooked = |sms| {
        let options = Options { claimed_sms: Some(sms), ..Options::new(8, 3, 272, 40) };
        Case::new(format!("contention: grids of {sms} blocks"), move |stream, rng| {
            fused::run(stream, rng, Spec::plain(2, options, 256), fused::check_values)
        })
    };
    let unequal = Case::new("contention: ranks with grids of different sizes".into(), |it, rng| {
        unequal_grids(it.device(), rng)
    });
    vec![unequal, overbooked(10), Case { in_cover: false, ..overbooked(16) }]
}

/// A rank hears one signal from each other, and so nothing of its blocks.
fn unequal_grids(device: &Device, rng: &mut Rng) -> Outcome {
    let options = Options::new(6, 3, 272, 20);
    let manner = super::manner(rng, options, Wire::Cast);
    let traffic = Traffic::random(rng, options, &[20, 5, 11], Choice::Wild, manner.is_wide);
    on_ranks(device, 3, ranks::deadlines(device), |group, stream| {
        let options = Options { claimed_sms: Some(1 + group.rank()), ..options };
        round::run(stream, &Exchange::new(group, stream, &options)?, &traffic, manner)
    })
    .map(drop)
}

/// Stands for a posted receive of NCCL.
const HOLDER: &str = r#"/* warpsmith
format = 2
kernel = "holder"
warps = 8

[arguments]
started = "Tensor<int32>[1]"
released = "Tensor<int32>[1]"
*/
WS_KERNEL {
  atomic_add(started(0), 1);
  while (atomic_add(released(0), 0) == 0) {
  }
}
"#;

/// The layer, fused and in stages, while another stream's kernel waits for it to end.
fn beside_a_holder(rank: &Rank<'_>, blocks: usize) -> Outcome {
    let staged = rank.staged()?;
    let (stream, other) = (rank.stream, Stream::new(rank.stream.device())?);
    let flag = || Tensor::zeros(stream, DType::Int32, &[1]);
    let (started, released, holder) = (flag()?, flag()?, Kernel::from_source(HOLDER)?);
    let hold = || {
        let arguments = [&started, &released].map(|it| it.view().into());
        // SAFETY: the kernel touches only the one element of each tensor.
        unsafe { holder.launch(&other, |_| Ok([blocks, 1, 1]), &arguments, &[])? };
        let since = Instant::now();
        while started.to_values(stream)? != [blocks as f64] && since.elapsed() < DEADLINE {}
        Ok(())
    };
    rank.group.together("preparing", stream.synchronize())?;
    let held = rank.group.together("holding", if rank.group.rank() == 0 { hold() } else { Ok(()) });
    let outcome = held.map_err(Into::into).and_then(|()| fused::compare(rank, &staged));
    released.write_bytes(stream, &1i32.to_le_bytes())?;
    rank.group.together("releasing", other.synchronize())?;
    outcome
}

/// Two exchanges that share out the GPU, each followed by a GEMM that could fill it.
fn opposite_orders(device: &Device) -> Outcome {
    const TOKENS: usize = 512;
    const HIDDEN: usize = 2048;
    let options = Options::new(2, 2, HIDDEN, TOKENS).sms(device.facts().sms / 4);
    on_ranks(device, 2, Deadlines::default().call(DEADLINE), |group, stream| {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
        let ids = Vec::from_iter((0..2 * TOKENS).map(|slot| (slot % 2) as f64));
        let ids = Tensor::from_values(stream, DType::Int32, &[TOKENS, 2], &ids)?;
        let x = zeros(DType::Bf16, &[TOKENS, HIDDEN])?;
        let weights = zeros(DType::Bf16, &[8192, HIDDEN])?;
        let lane = || -> Result<_> {
            let tensors = [
                zeros(DType::Bf16, &[2 * TOKENS, HIDDEN])?,
                zeros(DType::Bf16, &[2 * TOKENS, 8192])?,
                zeros(DType::Int32, &[1])?,
                zeros(DType::Int32, &[TOKENS, 2])?,
                zeros(DType::Int64, &[1, 2])?,
            ];
            Gemm::new(&tensors[0], &weights, &tensors[1]).run(stream)?;
            Ok((Exchange::new(group, stream, &options)?, Stream::new(stream.device())?, tensors))
        };
        let lanes = [lane()?, lane()?];
        group.together("preparing", stream.synchronize())?;
        for first in [group.rank(), 1 - group.rank()] {
            let (exchange, stream, [rows, out, ends, places, runs]) = &lanes[first];
            let dispatch = Dispatch::new(&x, &ids, rows, ends, Handle::new(places, runs));
            let launched = exchange.dispatch(stream, &dispatch);
            group
                .together("launching", launched.and(Gemm::new(rows, &weights, out).run(stream)))?;
            // The GEMM's blocks start now, if they may.
            thread::sleep(Duration::from_millis(50));
        }
        let done = lanes.iter().try_for_each(|(_, stream, _)| stream.synchronize());
        group.together("finishing", done.and(group.check()))?;
        for (_, _, [_, _, ends, ..]) in &lanes {
            let ends = ends.to_values(stream)?;
            ensure!(ends == [2.0 * TOKENS as f64], "the rows end at {ends:?}");
        }
        Ok(())
    })
    .map(drop)
}
