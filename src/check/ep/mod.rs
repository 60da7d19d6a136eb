//! Cases for dispatch and combine, with ranks as threads.

pub(crate) mod contention;
mod fused;
mod layer;
mod reference;
mod round;
mod throughput;

use std::time::Duration;

use fastrand::Rng;

use self::{
    reference::{Choice, Traffic, Wire},
    round::Manner,
};
use super::{
    Case, Failure, Machine, Outcome, ensure,
    ranks::describe,
    ranks::{self, on_nodes},
};
use crate::{
    DType, Deadlines, Device, Error, Group, Result, Stream, Target, Tensor,
    ep::{Dispatch, Exchange, Handle, Options},
    group::Topology,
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
pub(super) fn small() -> Options {
    Options::new(6, 3, 272, 7)
}

fn rounds_on(topology: Topology, options: Options, rounds: usize) -> Case {
    let Options { experts, top_k, hidden, max_tokens, dtype, tp, .. } = options;
    let ranks = match topology {
        Topology { nodes: 1, node_size } => format!("ep {node_size} ranks"),
        _ => format!("{} ep", describe(topology)),
    };
    let name = format!(
        "{ranks} tp={tp} {dtype} experts={experts} top_k={top_k} hidden={hidden} tokens={max_tokens}"
    );
    Case::new(name, move |stream, rng| {
        random_rounds(stream.device(), rng, topology, options, rounds)
    })
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let rounds = |ranks, options, rounds| rounds_on(Topology::one_node(ranks), options, rounds);
    let mut cases = vec![
        rounds(3, small(), 12),
        Case::new("ep with a rank that is masked".into(), |stream, rng| {
            masking(stream.device(), rng)
        }),
        Case::new("ep with too many tokens or rows".into(), |stream, _| {
            too_many(stream.device(), Topology::one_node(3))
        }),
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
        others.push(Case::new(name, move |stream, rng| layer::run(stream, rng, 1, tp, dtype)));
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
    cases.extend(throughput::cases(machine));
    cases.into_iter().map(Case::alone_on_gpu).collect()
}

pub(super) fn cases_on_nodes(machine: Machine) -> Vec<Case> {
    let on = |nodes, node_size| Topology { nodes, node_size };
    let layer = |nodes: usize, tp, dtype| {
        let name = format!("{} layer of {dtype} with tp={tp}", describe(on(nodes, 4 / nodes)));
        Case::new(name, move |stream, rng| layer::run(stream, rng, nodes, tp, dtype))
    };
    let mut cases = vec![
        rounds_on(on(3, 2), small(), 12),
        Case::new("nodes with too many tokens or rows".into(), move |stream, _| {
            too_many(stream.device(), on(3, 2))
        }),
        Case::new("nodes that break the bound".into(), move |stream, _| {
            broken_bound(stream.device(), on(3, 2))
        }),
    ];
    // In the cover, each target has two of these.
    let others = [
        rounds_on(on(2, 4), Options::new(32, 8, 1040, 5), 6),
        rounds_on(on(2, 3), Options::new(3, 2, 16, 600).tp(2).dtype(DType::Fp16), 3),
        rounds_on(on(2, 1), Options::new(70, 32, 4240, 3).capacity(200), 6),
        rounds_on(on(4, 2), Options::new(6, 2, 64, 9).tp(4), 6),
        layer(2, 1, machine.target.fp8()),
        layer(2, 2, DType::Bf16),
        layer(4, 1, DType::Bf16),
        layer(2, 4, machine.target.fp8()),
    ];
    let is_turn = |index: usize| index % 4 == machine.target as usize % 4;
    cases.extend(
        others.into_iter().enumerate().map(|(index, it)| Case { in_cover: is_turn(index), ..it }),
    );
    cases.extend(throughput::cases_on_nodes(machine));
    let large =
        [(on(32, 8), Some(Target::Sm90a)), (on(4, 16), Some(Target::Gfx942)), (on(256, 1), None)];
    cases.extend(large.map(|(topology, target)| {
        let case = rounds_on(topology, Options::new(256, 8, 32, 2).sms(1), 1).alone();
        Case { in_cover: Some(machine.target) == target, ..case }
    }));
    cases
}

fn run_rounds(device: &Device, deadlines: Deadlines, rounds: &[(Traffic, Manner)]) -> Outcome {
    let (options, ranks) = (rounds[0].0.options, rounds[0].0.batches.len());
    on_nodes(device, Topology::new(ranks, rounds[0].0.nodes)?, deadlines, |group, stream| {
        let exchange = Exchange::new(group, stream, &options)?;
        ensure!(
            exchange.bytes() == options.bytes(ranks, group.nodes())?,
            "it takes other memory than it says"
        );
        rounds.iter().enumerate().try_for_each(|(index, (traffic, manner))| {
            let most = traffic.batches.iter().map(|it| it.tokens.len()).max().unwrap_or(0);
            exchange.set_bound(if index % 3 == 0 { options.max_tokens } else { most })?;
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
    topology: Topology,
    options: Options,
    count: usize,
) -> Outcome {
    let (most, ranks) = (options.max_tokens, topology.ranks());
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
        let mut traffic = Traffic::random(rng, options, &counts, choice, manner.is_wide);
        traffic.nodes = topology.nodes;
        (traffic, Manner { masks: manner.masks && topology.is_one_node(), ..manner })
    };
    let mut rounds = Vec::from_iter((0..count).map(round));
    run_rounds(device, ranks::deadlines(device), &rounds)?;
    if topology.is_one_node() || count < 3 {
        return Ok(());
    }
    // Again, with node buffers that are only just large enough.
    let tight = &mut rounds[2..3];
    tight[0].0.options = options.node_capacity(tight[0].0.most_for_a_node().max(1));
    run_rounds(device, ranks::deadlines(device), tight)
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

/// The last node sets another bound, or one of its ranks passes the bound.
fn broken_bound(device: &Device, topology: Topology) -> Outcome {
    for (last_bound, last_tokens, part) in [(3, 2, "another call"), (2, 3, "the bound")] {
        let deadlines = Deadlines::default().call(Duration::from_secs(4));
        on_nodes(device, topology, deadlines, |group, stream: &Stream| {
            let (exchange, ranks) =
                (Exchange::new(group, stream, &small().capacity(20))?, group.size());
            let is_on_last = group.rank() >= ranks - topology.node_size;
            exchange.set_bound(if is_on_last { last_bound } else { 2 })?;
            let tokens = if group.rank() == ranks - 1 { last_tokens } else { 1 };
            let told = dispatch_zeros(group, stream, &exchange, tokens)?;
            let says_why = |error: &Error| matches!(error, Error::Rank { message, .. } if message.contains(part));
            ensure!(told.as_ref().is_err_and(says_why), "rank {} was told {told:?}", group.rank());
            Ok(())
        })?;
    }
    Ok(())
}

/// What this rank is told of a dispatch whose ids are all zero.
fn dispatch_zeros(
    group: &Group,
    stream: &Stream,
    exchange: &Exchange,
    tokens: usize,
) -> Result<Result<()>> {
    let (ranks, zeros) =
        (group.size(), |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape));
    let (x, out) = (zeros(DType::Bf16, &[tokens, 272])?, zeros(DType::Bf16, &[20, 272])?);
    let (ids, places) = (zeros(DType::Int32, &[tokens, 3])?, zeros(DType::Int32, &[tokens, 3])?);
    let (ends, runs) =
        (zeros(DType::Int32, &[6 / ranks])?, zeros(DType::Int64, &[6 / ranks, ranks])?);
    group.together("preparing", Ok(()))?;
    let dispatch = Dispatch::new(&x, &ids, &out, &ends, Handle::new(&places, &runs));
    let told = exchange.dispatch(stream, &dispatch).and(stream.synchronize()).and(group.check());
    // No rank frees its tensors while another's kernel waits. Messages of unequal sizes have cut
    // the nodes off, and this then fails at once.
    let _ = group.together("finishing", Ok(()));
    Ok(told)
}

/// One token, or one row, more than there is room for. All ranks name the same one.
fn too_many(device: &Device, topology: Topology) -> Outcome {
    // All ids are zero, so rank 0 gets a row for each token.
    let options = small().capacity(20);
    let mut trials = vec![
        (options, [7, 7, 6], None),
        (options, [7, 7, 7], Some((0, "more rows"))),
        (options, [0, 8, 1], Some((1, "max_tokens"))),
    ];
    if !topology.is_one_node() {
        trials.push((options.node_capacity(4), [4, 0, 5], Some((2, "node_capacity"))));
    }
    for (options, counts, blame) in trials {
        on_nodes(device, topology, ranks::deadlines(device), |group, stream: &Stream| {
            let exchange = Exchange::new(group, stream, &options)?;
            let tokens = counts.get(group.rank()).copied().unwrap_or(0);
            let told = dispatch_zeros(group, stream, &exchange, tokens)?;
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
