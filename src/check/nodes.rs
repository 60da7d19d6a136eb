//! Cases for ranks on several nodes. Only the emulator has them, as NCCL refuses two threads of a
//! process on one GPU.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use super::{Case, Machine, Outcome, collective, engram, ensure, ep, ranks::on_nodes};
use crate::{
    DType, Deadlines, Device, Error, Tensor,
    collective::Collectives,
    ep::{Combine, Dispatch, Exchange, Handle},
    group::Topology,
};

pub(crate) fn cases(machine: Machine) -> Vec<Case> {
    let timed = [
        Case::new("nodes without a node".into(), |stream, _| without(stream.device(), &[2, 3])),
        Case::new("nodes that rest".into(), |stream, _| resting(stream.device())),
        Case::new("nodes out of step".into(), |stream, _| out_of_step(stream.device())),
        Case::new("nodes without a rank".into(), |stream, _| without(stream.device(), &[3])),
    ];
    // Other cases could make a sound rank miss their short deadline. Each target covers two.
    let is_turn = |index: usize| index % 2 == machine.target as usize % 2;
    let timed = timed.into_iter().enumerate();
    let mut cases =
        Vec::from_iter(timed.map(|(index, it)| Case { in_cover: is_turn(index), ..it.alone() }));
    cases.extend(collective::cases_on_nodes(machine));
    cases.extend(ep::cases_on_nodes(machine));
    cases.extend(engram::cases_on_nodes());
    cases
}

const THREE_PAIRS: Topology = Topology { nodes: 3, node_size: 2 };
const DEADLINE: Duration = Duration::from_secs(1);

/// Every other rank names one of the `absent` in time, in eager calls and in the replay of a graph.
fn without(device: &Device, absent: &[usize]) -> Outcome {
    let sums = collective::small_options(device, &[DType::Bf16])?.0;
    for (is_exchange, is_replayed) in [(false, true), (true, false)] {
        // A failed group can no longer tell its ranks to wait for each other.
        let ended = Barrier::new(THREE_PAIRS.ranks());
        let deadlines = Deadlines::default().call(DEADLINE);
        let told = on_nodes(device, THREE_PAIRS, deadlines, |group, stream| {
            let collectives = Collectives::new(group, stream, &sums)?;
            let exchange = Exchange::new(group, stream, &ep::small())?;
            let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
            let (x, rows) = (zeros(DType::Bf16, &[2, 272])?, zeros(DType::Bf16, &[1, 42, 272])?);
            let (ids, places) = (zeros(DType::Int32, &[2, 3])?, zeros(DType::Int32, &[2, 3])?);
            let (counts, runs) = (zeros(DType::Int32, &[1])?, zeros(DType::Int64, &[1, 6])?);
            let handle = Handle::new(&places, &runs);
            let call = || match is_exchange {
                false => collectives.all_reduce(stream, &x, &x),
                true => exchange
                    .dispatch(stream, &Dispatch::new(&x, &ids, &rows, &counts, handle))
                    .and_then(|()| {
                        exchange.combine(stream, &Combine::new(&rows, None, handle, &x))
                    }),
            };
            // Calls that are already queued must not each wait out the deadline.
            let calls = || (0..30).try_for_each(|_| call());
            let graph = group.together("recording", stream.capture(calls))?;

            let started = Instant::now();
            let launched = match absent.contains(&group.rank()) {
                true => None,
                false if is_replayed => Some(graph.replay(stream)),
                false => Some(calls()),
            };
            let told = launched.map(|it| (it.and(group.check()), started.elapsed(), call()));
            ended.wait();
            Ok(told)
        })?;
        for (rank, (told, took, again)) in
            told.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)))
        {
            let is_named = matches!(told, Err(Error::Rank { rank, .. }) if absent.contains(rank));
            ensure!(is_named, "rank {rank} ended with {told:?}");
            ensure!(*took < 10 * DEADLINE, "giving up took {took:?}");
            ensure!(again.is_err(), "a failed group took another call");
        }
    }
    Ok(())
}

/// The deadline is for a wait, and not for the time between calls.
fn resting(device: &Device) -> Outcome {
    let options = collective::small_options(device, &[DType::Bf16])?.0;
    on_nodes(device, THREE_PAIRS, Deadlines::default().call(DEADLINE), |group, stream| {
        let collectives = Collectives::new(group, stream, &options)?;
        let x = Tensor::from_values(stream, DType::Bf16, &[1], &[1.0])?;
        for pause in [2 * DEADLINE, Duration::ZERO] {
            collectives.all_reduce(stream, &x, &x)?;
            thread::sleep(pause);
        }
        group.check()?;
        ensure!(x.to_values(stream)? == [36.0], "the second sum is wrong");
        Ok(())
    })
    .map(drop)
}

/// A node that makes another call gets an error, whether or not its messages have the right size.
fn out_of_step(device: &Device) -> Outcome {
    let options = collective::small_options(device, &[DType::Bf16, DType::Fp16])?.0;
    for (dtype, count, part) in
        [(DType::Fp16, 64, "made another call"), (DType::Bf16, 640, "another call")]
    {
        on_nodes(device, THREE_PAIRS, Deadlines::default().call(4 * DEADLINE), |group, stream| {
            let collectives = Collectives::new(group, stream, &options)?;
            let (dtype, count) = if group.rank() < 4 { (DType::Bf16, 64) } else { (dtype, count) };
            let x = Tensor::zeros(stream, dtype, &[count])?;
            let told = collectives.all_reduce(stream, &x, &x).and(group.check());
            let says_why = |error: &Error| error.to_string().contains(part);
            ensure!(
                told.as_ref().is_err_and(says_why),
                "rank {} ended with {told:?}",
                group.rank()
            );
            Ok(())
        })?;
    }
    Ok(())
}
