//! Every collective, by every algorithm, on tensors of every kind, size and alignment.

use fastrand::Rng;

use super::{Sums, small_options};
use crate::{
    DType, Device, Group, Stream, Tensor, TensorView,
    check::{
        Failure, Outcome, ensure,
        host::normal,
        ranks::{self, on_nodes},
    },
    collective::{
        Accumulation, Algorithm, Collectives,
        plan::{Choice, Geometry},
    },
    group::Topology,
    parallel,
};

/// A prime, after which random values repeat.
pub(super) const DISTINCT: usize = 10_007;
const POISON: u8 = 0xa5;
/// Poisoned bytes around each tensor.
const GUARD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Op {
    AllReduce(Algorithm),
    AllGather,
    ReduceScatter,
}

/// Where a call's tensors lie.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    /// Of the input and of the result.
    pub symmetric: [bool; 2],
    pub in_place: bool,
    /// Elements past a multiple of 16 bytes.
    pub misalignment: usize,
}

const fn placed(symmetric: [bool; 2], in_place: bool, misalignment: usize) -> Placement {
    Placement { symmetric, in_place, misalignment }
}

pub(super) const PLACEMENTS: [Placement; 7] = [
    placed([false, false], true, 0),
    placed([true, true], true, 0),
    placed([false, false], false, 1),
    placed([true, true], false, 0),
    placed([false, true], false, 0),
    placed([true, false], false, 0),
    placed([true, true], true, 1),
];

pub(super) struct Call {
    pub op: Op,
    pub placement: Placement,
    pub geometry: Geometry,
    /// By rank.
    pub inputs: Vec<Vec<u8>>,
    /// Elements after which they repeat.
    pub period: usize,
}

/// Mostly values whose sums round, and some of any bits at all.
pub(super) fn random_bytes(rng: &mut Rng, dtype: DType, count: usize, is_tame: bool) -> Vec<u8> {
    let mut bytes = vec![0; count.min(DISTINCT) * dtype.size()];
    rng.fill(&mut bytes);
    for element in bytes.chunks_exact_mut(dtype.size()) {
        if !matches!(dtype, DType::Int32 | DType::Uint8) && (is_tame || rng.u8(..8) > 0) {
            dtype.encode(normal(rng) / 4.0, element);
        }
    }
    bytes.repeat(count.div_ceil(DISTINCT))[..count * dtype.size()].into()
}

pub(super) fn every_call(
    stream: &Stream,
    rng: &mut Rng,
    topology: Topology,
    dtype: DType,
    accumulation: Accumulation,
) -> Outcome {
    let (device, ranks) = (stream.device(), topology.ranks());
    let (scratch_bytes, is_emulated) = (small_options(device, &[])?.1, ranks::is_emulated(device));
    let mut calls = Vec::new();
    let ops =
        Algorithm::ALL.map(Op::AllReduce).into_iter().chain([Op::AllGather, Op::ReduceScatter]);
    // Several nodes have no algorithms to choose from.
    let skipped = if topology.is_one_node() { 0 } else { Algorithm::ALL.len() };
    let their_own = (skipped > 0).then_some(Op::AllReduce(Algorithm::Fullmesh));
    for op in their_own.into_iter().chain(ops.skip(skipped)) {
        // Just enough for several launches, or several rounds.
        let beyond_scratch = match op {
            Op::AllReduce(Algorithm::AllpairPacket | Algorithm::NvlsPacket) => {
                scratch_bytes / 8 / ranks
            }
            Op::AllReduce(Algorithm::Packet) => scratch_bytes / 16,
            Op::ReduceScatter => scratch_bytes / 2 / ranks,
            Op::AllGather if !topology.is_one_node() => scratch_bytes / ranks,
            _ => scratch_bytes * 3 / 4,
        };
        let first = rng.usize(..PLACEMENTS.len());
        for turn in 0..PLACEMENTS.len() * if is_emulated { 1 } else { 4 } {
            let placement = PLACEMENTS[(first + turn) % PLACEMENTS.len()];
            let count = match turn % 4 {
                0 if turn == 0 || !is_emulated && turn < 16 => {
                    beyond_scratch / dtype.size() + rng.usize(..100)
                }
                1 => rng.usize(1..20),
                2 => 16 * rng.usize(1..100),
                _ => rng.usize(..3000),
            };
            let geometry = match turn % 2 {
                0 if !is_emulated => Geometry::default(),
                _ => Geometry { blocks: Some(rng.usize(1..=3)), threads: Some(64) },
            };
            // Infinities of both signs would make the switch's order matter.
            let is_tame = op == Op::AllReduce(Algorithm::NvlsZeroCopy);
            let count = if op == Op::ReduceScatter { count * ranks } else { count };
            let inputs = (0..ranks).map(|_| random_bytes(rng, dtype, count, is_tame)).collect();
            calls.push(Call { op, placement, geometry, inputs, period: DISTINCT });
        }
    }
    run(device, topology, dtype, accumulation, &calls)
}

/// Makes the calls in one group, one after another.
pub(super) fn run(
    device: &Device,
    topology: Topology,
    dtype: DType,
    accumulation: Accumulation,
    calls: &[Call],
) -> Outcome {
    let options = small_options(device, &[dtype])?.0.accumulation(accumulation).trying_multicast();
    let sums_of = |call: &Call| {
        let periods = call.inputs.iter().map(|it| &it[..it.len().min(call.period * dtype.size())]);
        let sums = || Sums::on_nodes(dtype, accumulation, &Vec::from_iter(periods), topology.nodes);
        (call.op != Op::AllGather).then(sums)
    };
    let sums = parallel::map(calls, crate::resources::cores(), sums_of);
    let room =
        calls.iter().map(|call| call.extents(dtype).1.next_multiple_of(16)).max().unwrap_or(0);
    let digests = on_nodes(device, topology, ranks::deadlines(device), |group, stream| {
        let collectives = Collectives::new(group, stream, &options)?;
        let shape = [room / dtype.size()];
        let ordinary = Tensor::zeros(stream, dtype, &shape)?;
        let arenas = [ordinary, group.zeros(stream, dtype, &shape)?];
        let rank = Rank { group, stream, collectives: &collectives, arenas: &arenas };
        let mut digest = blake3::Hasher::new();
        for (call, sums) in calls.iter().zip(&sums) {
            if let Op::AllReduce(algorithm) = call.op
                && (!algorithm.can_sum(dtype, accumulation)
                    || algorithm.needs_multicast() && !group.has_multicast())
            {
                continue;
            }
            let result = rank.make(call, dtype, sums.as_ref()).map_err(|failure| {
                let Failure::Wrong(what) = failure else { return failure };
                let (Call { op, placement, geometry, inputs, .. }, rank) = (call, group.rank());
                let count = inputs[0].len() / dtype.size();
                Failure::Wrong(format!(
                    "{op:?} of {count}, {placement:?}, {geometry:?}: on rank {rank}, {what}"
                ))
            })?;
            if call.op != Op::ReduceScatter {
                digest.update(&result);
            }
        }
        Ok(digest.finalize())
    })?;
    ensure!(digests.iter().all(|it| *it == digests[0]), "the ranks' results differ in their bits");
    Ok(())
}

impl Call {
    /// Bytes of the result, and of the arenas that the call needs.
    fn extents(&self, dtype: DType) -> (usize, usize) {
        let (bytes, ranks) = (self.inputs[0].len(), self.inputs.len());
        let result = match self.op {
            Op::AllReduce(_) => bytes,
            Op::AllGather => bytes * ranks,
            Op::ReduceScatter => bytes / ranks,
        };
        (result, bytes + result + 4 * GUARD + self.placement.misalignment * dtype.size())
    }
}

struct Rank<'a> {
    group: &'a Group,
    stream: &'a Stream,
    collectives: &'a Collectives,
    /// An ordinary tensor and a symmetric one.
    arenas: &'a [Tensor; 2],
}

impl Rank<'_> {
    /// Gives the result, once it is found right and all other bytes unchanged.
    fn make(&self, call: &Call, dtype: DType, sums: Option<&Sums>) -> Outcome<Vec<u8>> {
        let (rank, size) = (self.group.rank(), dtype.size());
        let (input, (result_bytes, room)) = (&call.inputs[rank], call.extents(dtype));
        let first = GUARD + call.placement.misalignment * size;
        let [input_at, result_at] = match call.op {
            _ if !call.placement.in_place => {
                [first, first + input.len().next_multiple_of(16) + GUARD]
            }
            Op::AllReduce(_) => [first, first],
            Op::AllGather => [first + rank * input.len(), first],
            Op::ReduceScatter => [first, first + rank * result_bytes],
        };
        let [from, to] = call.placement.symmetric.map(usize::from);
        let mut before = [vec![POISON; room], vec![POISON; room]];
        before[from][input_at..][..input.len()].copy_from_slice(input);
        let rows = |arena: &Tensor| crate::device::Rows::one(arena.view().address, room);
        for (arena, bytes) in self.arenas.iter().zip(&before) {
            arena.write_rows(self.stream, rows(arena), bytes)?;
        }

        let view = |arena: usize, at: usize, bytes: usize| -> crate::Result<TensorView<'_>> {
            self.arenas[arena].strided(at / size, &[bytes / size], &[1])
        };
        let (source, out) =
            (view(from, input_at, input.len())?, view(to, result_at, result_bytes)?);
        let (collectives, stream, geometry) = (self.collectives, self.stream, call.geometry);
        ranks::complete(self.group, stream, || match call.op {
            Op::AllReduce(algorithm) => {
                collectives.all_reduce_by(stream, Some(Choice { algorithm, geometry }), source, out)
            }
            Op::AllGather => collectives.all_gather_by(stream, Some(geometry), source, out),
            Op::ReduceScatter => collectives.reduce_scatter(stream, source, out),
        })?;

        let [ordinary, symmetric] = self.arenas.each_ref().map(|it| it.read_rows(stream, rows(it)));
        let after = [ordinary?, symmetric?];
        let result = after[to][result_at..][..result_bytes].to_vec();
        if let Some(sums) = sums {
            let (algorithm, skipped) = match call.op {
                Op::AllReduce(algorithm) => (algorithm, 0),
                _ => (Algorithm::Fullmesh, rank * result_bytes / size),
            };
            for (index, got) in (skipped..).zip(result.chunks_exact(size)) {
                ensure!(
                    sums.admits(index % call.period, got, algorithm),
                    "element {index} is {:e}, not {:e}",
                    dtype.decode(got),
                    dtype.decode(&sums.bytes[index % call.period * size..][..size])
                );
            }
        } else {
            ensure!(result == call.inputs.concat(), "the gathered bytes differ");
        }
        before[to][result_at..][..result_bytes].copy_from_slice(&result);
        ensure!(before == after, "bytes outside the result have changed");
        Ok(result)
    }
}
