//! Ranks that are late, absent or out of step.

use std::{
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::small_options;
use crate::{
    DType, Deadlines, Device, Error, Group, Result, Stream, Tensor,
    check::{
        Case, Outcome, ensure,
        ranks::{self, on_ranks},
    },
    collective::{
        Algorithm, Collectives,
        plan::{Choice, Geometry},
    },
};

const DTYPE: DType = DType::Bf16;
const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::AllpairPacket, Algorithm::Packet, Algorithm::RsagZeroCopy, Algorithm::Fullmesh];

pub(super) fn cases() -> [Case; 3] {
    [
        Case::new("collective graphs with delays".into(), |stream, rng| {
            replays(stream.device(), rng.u64(..))
        }),
        Case::new("collective with a stalled rank".into(), |stream, _| stalled(stream.device())),
        Case::new("collective out of step".into(), |stream, _| out_of_step(stream.device())),
    ]
}

fn choice(index: usize) -> Option<Choice> {
    let geometry = Geometry { blocks: Some(1 + index % 3), threads: Some(64) };
    Some(Choice { algorithm: ALGORITHMS[index % ALGORITHMS.len()], geometry })
}

/// Graphs of one call and of three, with new data each time and eager calls between. The epochs
/// wrap on the way.
fn replays(device: &Device, seed: u64) -> Outcome {
    const COUNT: usize = 333;
    let on_gpu = (8, if ranks::is_sanitized() { 200 } else { 10_000 });
    let (ranks, rounds) = if ranks::is_emulated(device) { (3, 24) } else { on_gpu };
    // Such sums are exact, and so is multiplying them by the number of ranks twice.
    let term = |round: usize, rank: usize, index: usize| ((round + index * (rank + 1)) % 7) as f64;
    let options = small_options(device, &[DTYPE])?.0;
    on_ranks(device, ranks, ranks::deadlines(device), |group, stream| {
        let collectives = &Collectives::new(group, stream, &options)?;
        let tensors =
            [Tensor::zeros(stream, DTYPE, &[COUNT])?, group.zeros(stream, DTYPE, &[COUNT])?];
        let sum = |index: usize, x: &Tensor| {
            collectives.all_reduce_by(stream, choice(index), x.view(), x.view())
        };
        let record = |index: usize| {
            let (x, calls) = (&tensors[index / 8], if index % 8 < 4 { 1 } else { 3 });
            let graph =
                stream.capture(move || (index..index + calls).try_for_each(|it| sum(it, x)))?;
            Ok((graph, x, calls))
        };
        let graphs =
            group.together("recording", (0..16).map(record).collect::<Result<Vec<_>>>())?;

        let (mut shared, mut own) =
            (Rng::with_seed(seed), Rng::with_seed(seed ^ (1 + group.rank() as u64)));
        for round in 0..rounds {
            let (graph, x, calls) = &graphs[shared.usize(..graphs.len())];
            let mut bytes = vec![0; COUNT * DTYPE.size()];
            for (index, element) in bytes.chunks_exact_mut(DTYPE.size()).enumerate() {
                DTYPE.encode(term(round, group.rank(), index), element);
            }
            x.write_bytes(stream, &bytes)?;
            ranks::complete(group, stream, || {
                if shared.u8(..4) == 0 {
                    collectives.barrier(stream)?;
                }
                if own.u8(..8) == 0 {
                    thread::sleep(Duration::from_micros(own.u64(..200)));
                }
                graph.replay(stream)
            })?;
            let factor = ranks.pow(*calls as u32 - 1) as f64;
            for (index, got) in x.to_values(stream)?.into_iter().enumerate() {
                let expected =
                    factor * (0..ranks).map(|rank| term(round, rank, index)).sum::<f64>();
                ensure!(got == expected, "replay {round} gave {got} at {index}, not {expected}");
            }
        }
        Ok(())
    })
    .map(drop)
}

/// What the group says once the stream has run dry.
fn verdict(group: &Group, stream: &Stream, launched: Result<()>) -> Result<()> {
    launched.and(stream.synchronize()).and(group.check())
}

/// The others name it in time, it learns of that itself, and the device serves a new group.
fn stalled(device: &Device) -> Outcome {
    const ABSENT: usize = 1;
    const DEADLINE: Duration = Duration::from_millis(300);
    let options = small_options(device, &[DTYPE])?.0;
    for kind in 0..ALGORITHMS.len() + 3 {
        on_ranks(device, 3, Deadlines::default().call(DEADLINE), |group, stream| {
            let collectives = Collectives::new(group, stream, &options)?;
            let whole = Tensor::zeros(stream, DTYPE, &[3, 100])?;
            let (whole, part) = (whole.view(), whole.view().select(group.rank())?);
            let call = || match kind.checked_sub(ALGORITHMS.len()) {
                None => collectives.all_reduce_by(stream, choice(kind), whole, whole),
                Some(0) => collectives.all_gather(stream, part, whole),
                Some(1) => collectives.reduce_scatter(stream, whole, part),
                Some(_) => collectives.barrier(stream),
            };
            // Calls that are already queued must not each wait out the deadline.
            let graph = group
                .together("recording", stream.capture(|| (0..100).try_for_each(|_| call())))?;
            let wait_for_others = || group.share("waiting", Ok(()));
            if group.rank() == ABSENT {
                wait_for_others()?;
            }
            let started = Instant::now();
            let (told, took) = (verdict(group, stream, graph.replay(stream)), started.elapsed());
            if group.rank() != ABSENT {
                wait_for_others()?;
            }
            // An emulated rank may be slow to start, and then rightly get the blame.
            let may_be_slow = ranks::is_emulated(device);
            let is_named = matches!(told, Err(Error::Rank { rank, .. }) if rank == ABSENT || may_be_slow && rank == 0);
            ensure!(is_named, "call {kind} on rank {} ended with {told:?}", group.rank());
            ensure!(took < 100 * DEADLINE, "giving up took {took:?}");
            ensure!(call().is_err(), "a failed group took another call");
            Ok(())
        })?;
    }
    Ok(())
}

/// Ranks that make different calls get an error, not each other's data.
fn out_of_step(device: &Device) -> Outcome {
    let options = small_options(device, &[DTYPE])?.0;
    for kind in 0..ALGORITHMS.len() {
        on_ranks(device, 3, ranks::deadlines(device), |group, stream| {
            let collectives = Collectives::new(group, stream, &options)?;
            let count = if group.rank() == 2 { 72 } else { 64 };
            let x = group.together("allocating", Tensor::zeros(stream, DTYPE, &[count]))?;
            let launched = collectives.all_reduce_by(stream, choice(kind), x.view(), x.view());
            let told = verdict(group, stream, launched);
            group.share("waiting", Ok(()))?;
            let says_why = |error: &Error| error.to_string().contains("another call");
            ensure!(told.as_ref().is_err_and(says_why), "call {kind} ended with {told:?}");
            Ok(())
        })?;
    }
    Ok(())
}
