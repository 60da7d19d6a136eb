//! Cases for the collectives, with ranks as threads on the one device.

mod calls;
mod norm;
mod reference;
mod troubles;

use self::calls::{Call, Op, PLACEMENTS};
pub(crate) use self::reference::Sums;
use super::{Case, Machine, Outcome, ranks::describe};
use crate::{
    DType, Device, Result, Stream, Target,
    collective::{
        Accumulation, Algorithm, Options,
        algorithm::SUMMED_TYPES,
        plan::{Geometry, MIN_SCRATCH_BYTES},
    },
    group::Topology,
};

/// With the least scratch that the device allows, and that size.
pub(super) fn small_options(device: &Device, dtypes: &[DType]) -> Result<(Options, usize)> {
    let bytes = MIN_SCRATCH_BYTES.next_multiple_of(device.backend().link()?.page_bytes);
    Ok((Options::new(dtypes).scratch_bytes(bytes), bytes))
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    use Accumulation::{Fp16, Fp32, Native};
    // In the cover, each target has a few of these, and the four main targets have them all.
    let mut sums = vec![
        (3, DType::Bf16, Fp32),
        (8, DType::Fp16, Fp32),
        (4, DType::E4m3fnuz, Fp16),
        (4, DType::E4m3fn, Native),
        (2, DType::Uint8, Fp32),
        (3, DType::E4m3b15, Fp32),
        (8, DType::Fp32, Fp32),
        (2, DType::Int32, Fp32),
    ];
    let covered = sums.len();
    sums.extend(
        [2, 3, 4, 8].into_iter().flat_map(|ranks| SUMMED_TYPES.map(|it| (ranks, it, Fp32))),
    );
    sums.extend([(1, DType::Bf16, Fp32), (11, DType::Fp16, Fp32), (16, DType::Bf16, Fp32)]);
    sums.extend([DType::Bf16, DType::Fp16].map(|dtype| (3, dtype, Native)));
    for dtype in [DType::E4m3fn, DType::E4m3fnuz, DType::E4m3b15] {
        sums.extend([(4, dtype, Fp16), (4, dtype, Native)]);
    }

    let case = |(index, &(ranks, dtype, accumulation)): (usize, &(usize, DType, Accumulation))| {
        let name =
            format!("collective {dtype} summed in {} on {ranks} ranks", accumulation.of(dtype));
        let body = move |stream: &mut Stream, rng: &mut _| {
            calls::every_call(stream, rng, Topology::one_node(ranks), dtype, accumulation)
        };
        let in_cover = index < covered && index % 4 == machine.target as usize % 4;
        (!sums[..index].contains(&sums[index])).then(|| Case { in_cover, ..Case::new(name, body) })
    };
    let patterns =
        Case::new("collective every bf16 pattern".into(), |stream, _| every_pattern(stream));
    let all = sums.iter().enumerate().filter_map(case).chain([patterns]).chain(troubles::cases());
    all.chain(norm::cases()).map(Case::alone_on_gpu).collect()
}

pub(super) fn cases_on_nodes(machine: Machine) -> Vec<Case> {
    use Accumulation::{Fp16, Fp32, Native};
    let sums = [
        (3, 2, DType::Bf16, Fp32),
        (2, 4, DType::Fp16, Native),
        (5, 1, DType::E4m3fn, Fp32),
        (3, 3, DType::E4m3fnuz, Fp16),
        (2, 2, DType::Uint8, Fp32),
        (2, 2, DType::E4m3b15, Native),
        (4, 2, DType::Fp32, Fp32),
        (2, 1, DType::Int32, Fp32),
    ];
    let case =
        |(index, (nodes, node_size, dtype, accumulation)): (usize, (_, _, DType, Accumulation))| {
            let (topology, sum) = (Topology { nodes, node_size }, accumulation.of(dtype));
            let name = format!("{} collective {dtype} summed in {sum}", describe(topology));
            let case = Case::new(name, move |stream, rng| {
                calls::every_call(stream, rng, topology, dtype, accumulation)
            });
            Case { in_cover: index % 4 == machine.target as usize % 4, ..case }
        };
    let most = Topology { nodes: 32, node_size: 8 };
    let largest = Case::new(format!("{} collectives", describe(most)), move |stream, rng| {
        let mut call = |(op, count)| Call {
            op,
            placement: PLACEMENTS[0],
            geometry: Geometry::default(),
            inputs: (0..256).map(|_| calls::random_bytes(rng, DType::Bf16, count, true)).collect(),
            period: calls::DISTINCT,
        };
        let sum = Op::AllReduce(Algorithm::Fullmesh);
        let calls = [(sum, 2001), (Op::AllGather, 9), (Op::ReduceScatter, 3 * 256)].map(&mut call);
        calls::run(stream.device(), most, DType::Bf16, Fp32, &calls)
    });
    let largest = Case { in_cover: machine.target == Target::Sm100a, ..largest.alone() };
    sums.into_iter().enumerate().map(case).chain([largest]).collect()
}

/// No value may pass for "not here yet", and all-gather must not touch a bit.
fn every_pattern(stream: &Stream) -> Outcome {
    let patterns =
        |rank: u16| (0..=u16::MAX).flat_map(move |bits| (bits ^ (rank * 0x8001)).to_le_bytes());
    let summing =
        [Algorithm::AllpairPacket, Algorithm::Packet, Algorithm::Fullmesh].map(Op::AllReduce);
    let call = |op| Call {
        op,
        placement: PLACEMENTS[0],
        geometry: Geometry { blocks: Some(2), threads: Some(64) },
        inputs: [0, 0, 1].map(|rank| patterns(rank).collect()).into(),
        period: 1 << 16,
    };
    let calls: Vec<Call> = summing.into_iter().chain([Op::AllGather]).map(call).collect();
    calls::run(stream.device(), Topology::one_node(3), DType::Bf16, Accumulation::Fp32, &calls)
}
