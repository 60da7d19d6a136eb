//! Cases for dispatch and combine, with ranks as threads on the one device.

mod fused;
mod layer;
mod reference;
mod round;

use std::time::Duration;

use fastrand::Rng;

use self::{
    reference::{Choice, Traffic, Wire},
    round::Manner,
};
use super::{
    Case, Failure, Machine, Outcome, ensure,
    ranks::{self, on_ranks},
};
use crate::{
    DType, Deadlines, Device, Error, Stream, Tensor,
    ep::{Dispatch, Exchange, Handle, Options},
};

const WIRES: [Wire; 6] = [
    Wire::Cast,
    Wire::Plain,
    Wire::RoundedScales,
    Wire::PackedExponents,
    Wire::GivenScale,
    Wire::AlreadyFp8,
];

/// The faults' cases share its kernels.
fn small() -> Options {
    Options::new(6, 3, 272, 7)
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let rounds = |ranks: usize, options: Options, rounds: usize| {
        let Options { experts, top_k, hidden, max_tokens, dtype, tp, .. } = options;
        let name = format!(
            "ep {ranks} ranks tp={tp} {dtype} experts={experts} top_k={top_k} hidden={hidden} tokens={max_tokens}"
        );
        Case::new(name, move |stream, rng| {
            random_rounds(stream.device(), rng, ranks, options, rounds)
        })
    };
    let mut cases = vec![
        rounds(3, small(), 12),
        Case::new("ep with a rank that is masked".into(), |stream, rng| {
            masking(stream.device(), rng)
        }),
        Case::new("ep with too many tokens or rows".into(), |stream, _| too_many(stream.device())),
    ];
    let mut others = vec![
        rounds(8, Options::new(32, 8, 1040, 5), 6),
        rounds(4, Options::new(4, 2, 16, 70).tp(2).dtype(DType::Fp16), 6),
        rounds(2, Options::new(70, 32, 4240, 3).capacity(200), 6),
        rounds(1, Options::new(3, 1, 128, 300), 6),
        rounds(16, Options::new(16, 4, 64, 2).tp(4), 6),
        rounds(8, Options::new(24, 8, 7168, 24), 6),
    ];
    // Every pair of the sizes for which DeepEP's lists needed patches.
    for (row, top_k) in [1, 6, 8, 10, 16].into_iter().enumerate() {
        for (column, hidden) in [2880, 3584, 7168, 8192].into_iter().enumerate() {
            let experts = [8, 160, 384, 896][(row + column) % 4];
            others.push(rounds(2, Options::new(experts, top_k, hidden, 3).capacity(96), 2));
        }
    }
    for (tp, dtype) in
        [1, 2, 4].into_iter().flat_map(|tp| [(tp, DType::Bf16), (tp, machine.target.fp8())])
    {
        let name = format!("ep layer of {dtype} over tp={tp} ep={}", 4 / tp);
        others.push(Case::new(name, move |stream, rng| layer::run(stream, rng, tp, dtype)));
    }
    // In the cover, each target has one more size and one layer.
    let (turn, first_layer) = (machine.target as usize % 4, others.len() - 6);
    let covered = [turn, first_layer + [3, 0, 1, 4][turn]];
    cases.extend(
        others
            .into_iter()
            .enumerate()
            .map(|(index, case)| Case { in_cover: covered.contains(&index), ..case }),
    );
    cases.extend(fused::cases(machine));
    cases.into_iter().map(Case::alone_on_gpu).collect()
}

fn run_rounds(device: &Device, deadlines: Deadlines, rounds: &[(Traffic, Manner)]) -> Outcome {
    let (options, ranks) = (rounds[0].0.options, rounds[0].0.batches.len());
    on_ranks(device, ranks, deadlines, |group, stream| {
        let exchange = Exchange::new(group, stream, &options)?;
        ensure!(exchange.bytes() == options.bytes(ranks)?, "it takes other memory than it says");
        rounds.iter().try_for_each(|(traffic, manner)| {
            round::run(stream, &exchange, traffic, *manner).map_err(|failure| match failure {
                Failure::Wrong(what) => {
                    Failure::Wrong(format!("{manner:?}: on rank {}, {what}", group.rank()))
                }
                other => other,
            })
        })
    })
    .map(drop)
}

fn manner(rng: &mut Rng, options: Options, wire: Wire) -> Manner {
    let is_contiguous = rng.bool() || options.capacity.is_some();
    Manner {
        wire,
        is_contiguous,
        is_split: rng.bool(),
        is_zero_copy: rng.bool(),
        is_wide: rng.bool(),
        masks: rng.bool(),
    }
}

fn random_rounds(
    device: &Device,
    rng: &mut Rng,
    ranks: usize,
    options: Options,
    count: usize,
) -> Outcome {
    let most = options.max_tokens;
    let round = |round: usize| {
        let count = |rank| match round {
            0 | 3 => most,
            7 => usize::from(rank == 0),
            10 => 0,
            _ => rng.usize(..=most),
        };
        let counts = Vec::from_iter((0..ranks).map(count));
        let choice = [Choice::Wild, Choice::Mapped, Choice::Wild, Choice::OneExpert][round % 4];
        let manner = manner(rng, options, WIRES[round % WIRES.len()]);
        (Traffic::random(rng, options, &counts, choice, manner.is_wide), manner)
    };
    run_rounds(device, ranks::deadlines(device), &Vec::from_iter((0..count).map(round)))
}

/// The others wait out the deadline once, and carry on without it.
fn masking(device: &Device, rng: &mut Rng) -> Outcome {
    let rounds = [None, Some(1)].map(|absent| {
        let manner = Manner { masks: true, ..manner(rng, small(), Wire::Cast) };
        let mut traffic = Traffic::random(rng, small(), &[7, 5, 6], Choice::Wild, manner.is_wide);
        traffic.absent = absent;
        (traffic, manner)
    });
    let deadline = Duration::from_secs(if ranks::is_emulated(device) { 4 } else { 1 });
    run_rounds(device, Deadlines::default().call(deadline), &rounds)
}

/// One token, or one row, more than there is room for. All ranks name the same one.
fn too_many(device: &Device) -> Outcome {
    // All ids are zero, so rank 0 gets a row for each token.
    for (counts, blame) in [
        ([7, 7, 6], None),
        ([7, 7, 7], Some((0, "more rows"))),
        ([0, 8, 1], Some((1, "max_tokens"))),
    ] {
        on_ranks(device, 3, ranks::deadlines(device), |group, stream: &Stream| {
            let exchange = Exchange::new(group, stream, &small().capacity(20))?;
            let (tokens, zeros) = (counts[group.rank()], |dtype, shape: &[usize]| {
                Tensor::zeros(stream, dtype, shape)
            });
            let (x, out) = (zeros(DType::Bf16, &[tokens, 272])?, zeros(DType::Bf16, &[20, 272])?);
            let [ids, places] = [(); 2].map(|()| zeros(DType::Int32, &[tokens, 3]));
            let (ids, places) = (ids?, places?);
            let (ends, runs) = (zeros(DType::Int32, &[2])?, zeros(DType::Int64, &[2, 3])?);
            group.together("preparing", Ok(()))?;
            let launched = exchange.dispatch(
                stream,
                &Dispatch::new(&x, &ids, &out, &ends, Handle::new(&places, &runs)),
            );
            let told = launched.and(stream.synchronize()).and(group.check());
            group.together("finishing", Ok(()))?;
            let is_right = match (&told, blame) {
                (Err(Error::Rank { rank, message }), Some((culprit, part))) => {
                    *rank == culprit && message.contains(part)
                }
                (told, blame) => told.is_ok() && blame.is_none(),
            };
            ensure!(is_right, "with {counts:?} tokens, rank {} was told {told:?}", group.rank());
            Ok(())
        })?;
    }
    Ok(())
}
