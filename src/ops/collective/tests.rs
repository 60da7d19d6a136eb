use std::{fs, thread, time::Duration};

use proptest::prelude::*;

use super::{
    Accumulation, Algorithm, Collectives, Options,
    algorithm::SUMMED_TYPES,
    nodes,
    plan::{Buffer, Geometry, MIN_SCRATCH_BYTES, Planner},
    table::{Hardware, Table},
    variants,
};
use crate::{
    DType, Deadlines, Device, Error, Group, Result, Stream, Target, Tensor,
    device::{Argument, RawSymmetric, RawView, Rows},
    group::{Located, Topology},
    jit::Builder,
    ops::{
        Work,
        all_to_all::NodeTransport,
        signal::{RankContext, SIGNAL_BYTES, testing::assert_system_scope},
    },
    runtime::Step,
    testing::{assert_refused, recorder, seeded},
    view::DeviceId,
};

fn small() -> Options {
    Options::new(&[DType::Bf16]).scratch_bytes(MIN_SCRATCH_BYTES)
}

fn on_threads<T: Send>(
    target: &str,
    ranks: usize,
    deadlines: Deadlines,
    body: impl Fn(&Group, &Stream) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let groups = Group::of_threads(&vec![Device::emulator(target).unwrap(); ranks], deadlines);
    let body = &body;
    thread::scope(|scope| {
        let start = |group: Group| scope.spawn(move || body(&group, &Stream::new(group.device())?));
        let threads: Vec<_> = groups.unwrap().into_iter().map(start).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn on_three(body: impl Fn(&Group, &Stream) -> Result<()> + Sync) {
    on_threads("gfx942", 3, Deadlines::default(), body).into_iter().for_each(Result::unwrap);
}

fn symmetric(base: u64, ranks: usize, span: usize) -> RawSymmetric {
    let copies =
        std::array::from_fn(|rank| if rank < ranks { base + ((rank as u64) << 40) } else { 0 });
    RawSymmetric { copies, everywhere: base + (1 << 45), pitch: 0, span: span as u64 }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn launches_cover_the_message_inside_the_scratch_with_listed_kernels(
        ranks in 1..=16usize, sms in 1..200usize, pages in 0..40_000usize, op in 0..8usize,
        count in 0..5000usize, shift in 0..20u32, dtype in 0..8usize, is_symmetric: [bool; 2],
    ) {
        let (dtype, scratch_bytes) = (SUMMED_TYPES[dtype], MIN_SCRATCH_BYTES + (pages >> (shift % 12) << 12));
        let bytes = ((count << shift) * dtype.size()).min(scratch_bytes * 100);
        let context = RankContext {
            rank: 0, ranks, sms, target: Target::Sm90a, shares_gpu: false, deadline: Duration::from_secs(1),
            status: RawView::default(), scratch: symmetric(1 << 50, ranks, scratch_bytes),
            flagged_bytes: Planner::packet_bytes(scratch_bytes),
        };
        let (planner, accumulation) = (Planner { context, accumulation: Accumulation::Fp32 }, Accumulation::Fp32);
        let buffers = [0, 1].map(|side| {
            let (address, bytes) = ((2 + side as u64) << 50, if op == 7 - side { bytes * ranks } else { bytes });
            let raw = symmetric(address, ranks, bytes.next_multiple_of(4096));
            Buffer { address, bytes, symmetric: is_symmetric[side].then_some(Located { name: [1, 0], raw }) }
        });
        let work = &mut Work::new(DeviceId::Imaginary, Target::Sm90a, sms);
        match Algorithm::ALL.get(op) {
            Some(algorithm) if !algorithm.can_sum(dtype, accumulation) => return Ok(()),
            Some(&algorithm) => planner.all_reduce(work, algorithm.into(), dtype, buffers),
            None if op == 6 => planner.all_gather(work, Geometry::default(), 0, buffers),
            None => planner.reduce_scatter(work, dtype, buffers),
        }.unwrap();

        let (listed, mut covered) = (variants(Topology::one_node(ranks), &[dtype], accumulation, true), 0);
        let staging = scratch_bytes - SIGNAL_BYTES - context.flagged_bytes - planner.inbox().span as usize;
        for step in &work.steps {
            let Step::Launch(launch) = step else { unreachable!() };
            let number = |name: &str| match launch.get(name) { Argument::Int32(it) => it as usize, _ => unreachable!() };
            prop_assert!(listed.contains(&launch.variant));
            prop_assert!(launch.grid.blocks <= context.resident_blocks(launch.grid.threads));
            prop_assert!(number("bytes") > 0 && covered % 16 == 0);
            covered += number("bytes");
            let packets = number("bytes").div_ceil(8);
            match launch.variant.template.name() {
                "allpair" => prop_assert!(2 * 16 * ranks * packets.next_multiple_of(32) <= context.flagged_bytes),
                "packet" => prop_assert!(2 * 16 * 2 * packets.next_multiple_of(32 * ranks) <= context.flagged_bytes),
                "fullmesh" => prop_assert!((1..=staging).contains(&(launch.grid.blocks * 2 * ranks * number("chunk") * 16))),
                _ => {}
            }
            for argument in &launch.arguments {
                if let Argument::Symmetric(RawSymmetric { copies: [at, ..], span, .. }) = *argument && at >> 50 == 1 {
                    prop_assert!(at + span <= (1 << 50) + scratch_bytes as u64);
                }
            }
        }
        prop_assert_eq!(covered, bytes);
    }

    #[test]
    fn launches_on_any_nodes_cover_the_message_inside_the_scratch_with_listed_kernels(
        nodes in 2..=256usize, node_size in 1..=16usize, sms in 1..200usize, pages in 0..40_000usize,
        op in 0..3usize, count in 0..5000usize, shift in 0..20u32, dtype in 0..8usize,
    ) {
        let topology = Topology { nodes: nodes.min(256 / node_size), node_size };
        let (dtype, scratch_bytes) = (SUMMED_TYPES[dtype], MIN_SCRATCH_BYTES + (pages >> (shift % 12) << 12));
        let (ranks, bytes) = (topology.ranks(), ((count << shift) * dtype.size()).min(scratch_bytes / 4));
        let context = RankContext {
            rank: 0, ranks: node_size, sms, target: Target::Sm90a, shares_gpu: false, deadline: Duration::from_secs(1),
            status: RawView::default(), scratch: symmetric(1 << 50, node_size, scratch_bytes), flagged_bytes: 0,
        };
        let (memory, room) = nodes::Planner::boxes(topology, context.scratch);
        let transport = NodeTransport::imaginary(topology, context, memory, room);
        let planner = nodes::Planner { within: Planner { context, accumulation: Accumulation::Fp32 }, transport };
        let buffers = [0, 1].map(|side| {
            Buffer { address: (2 + side as u64) << 50, bytes: if op == 2 - side { bytes * ranks } else { bytes }, symmetric: None }
        });
        let work = &mut Work::new(DeviceId::Imaginary, Target::Sm90a, sms);
        // An all-to-all asserts that its message fits.
        match op {
            0 => planner.all_reduce(work, dtype, buffers),
            1 => planner.all_gather(work, 0, buffers),
            _ => planner.reduce_scatter(work, dtype, buffers),
        }.unwrap();

        let (listed, mut covered) = (variants(topology, &[dtype], Accumulation::Fp32, false), 0);
        for step in &work.steps {
            let Step::Launch(launch) = step else { continue };
            let number = |name: &str| match launch.get(name) { Argument::Int32(it) => it as usize, _ => unreachable!() };
            prop_assert!(listed.contains(&launch.variant));
            let name = launch.variant.template.name();
            if name == if op == 1 { "nodes_spread" } else { "nodes_reduce" } {
                let [slice, total, parts] = ["bytes", "total", "parts"].map(number);
                prop_assert!(launch.grid.blocks <= context.resident_blocks(launch.grid.threads));
                prop_assert!(covered % 16 == 0 && total <= parts * node_size * slice);
                covered += if op == 0 { total } else { slice };
                let Argument::Symmetric(RawSymmetric { copies: [at, ..], span, .. }) = launch.get(if op == 1 { "held" } else { "staging" }) else { unreachable!() };
                prop_assert!(op == 1 || (parts * node_size * slice.next_multiple_of(16)) as u64 <= span);
                prop_assert!(at + span <= (1 << 50) + scratch_bytes as u64);
            }
        }
        prop_assert_eq!(covered, bytes);
    }
}

#[test]
fn every_signal_has_system_scope() {
    let listed = |nodes| {
        variants(Topology { nodes, node_size: 8 }, &[DType::Fp16], Accumulation::Fp32, false)
    };
    for target in [Target::Sm90a, Target::Sm100a, Target::Gfx942, Target::Gfx950] {
        for variant in [1, 2].into_iter().flat_map(listed) {
            let (meetings, packets) = match variant.template.name() {
                "allpair" | "packet" => (0, 7),
                "barrier" => (1, 0),
                "fullmesh" | "nodes_reduce" | "nodes_spread" => (2, 0),
                // Neither waits for a rank of its node.
                "nodes_cross" | "nodes_sum" => continue,
                _ => (3, 0),
            };
            assert_system_scope(&variant, target, meetings, packets);
        }
    }
}

#[test]
fn options_that_differ_or_fail_on_one_rank_are_refused_on_all() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("table.json");
    fs::write(&table, r#"{"profiles": [{"collectives": {"allreduce": [{"message_size": 1, "algorithm": "packet"}]}}]}"#).unwrap();
    on_three(|group, stream| {
        for (odd, part) in [
            (small().table(&table), "its tuning"),
            (small().sms(1), "its sms: 1, not all"),
            (small().accumulation(Accumulation::Native), "its accumulation"),
            (Options::new(&[DType::Fp16]), "its dtypes: [fp16], not [bf16]"),
            (small().table(folder.path().join("absent.json")), "absent.json"),
            (small().scratch_bytes(100), "must be from 131072"),
            (small().algorithm(Algorithm::NvlsPacket), "switch with multicast"),
            (Options::new(&[DType::Int64]), "not int64"),
        ] {
            let refused =
                Collectives::new(group, stream, &if group.rank() == 1 { odd } else { small() });
            assert_refused(refused, "", part);
        }
        Ok(())
    });
}

#[test]
fn a_rank_may_take_longer_to_load_than_a_kernel_would_wait() {
    let deadline = Duration::from_secs(2);
    let sums = on_threads("gfx942", 3, Deadlines::default().call(deadline), |group, stream| {
        let x = Tensor::from_values(stream, DType::Bf16, &[1], &[1 << group.rank()])?;
        thread::sleep(deadline * group.rank() as u32 * 2 / 3);
        Collectives::new(group, stream, &small())?.all_reduce(stream, &x, &x)?;
        group.check().and(x.to_values(stream))
    });
    assert!(sums.into_iter().all(|sum| sum.unwrap() == [7.0]));
}

#[test]
fn bad_tensors_are_refused_before_any_launch() {
    on_three(|group, stream| {
        let collectives = Collectives::new(group, stream, &small())?;
        let (whole, other) = (
            Tensor::zeros(stream, DType::Bf16, &[3, 8])?,
            Tensor::zeros(stream, DType::Fp32, &[8])?,
        );
        let (row, next) = (|it| whole.view().select(it), (group.rank() + 1) % 3);
        assert_refused(collectives.all_reduce(stream, &other, &other), "input", "made to sum bf16");
        assert_refused(collectives.all_reduce(stream, row(0)?, &other), "out", "must be bf16");
        assert_refused(collectives.all_reduce(stream, row(0)?, &whole), "out", "have 8 elements");
        assert_refused(
            collectives.all_reduce(stream, whole.view().transposed(), &whole),
            "input",
            "contiguous",
        );
        assert_refused(
            collectives.all_reduce(stream, row(0)?, whole.strided(1, &[8], &[1])?),
            "out",
            "overlap",
        );
        assert_refused(collectives.all_gather(stream, row(next)?, &whole), "out", "overlap");
        assert_refused(collectives.reduce_scatter(stream, &whole, row(next)?), "input", "overlap");
        collectives.barrier(stream).and(group.check())
    });
}

#[test]
fn nvls_that_fails_its_trial_is_not_used() {
    // This device computes nothing.
    let (device, _) = recorder(Builder::shared().clone(), Target::Sm90a);
    let rank = |group: Group| {
        let options = small().algorithm(Algorithm::NvlsPacket);
        let collectives = Collectives::new(&group, &Stream::new(&device)?, &options)?;
        Ok::<_, Error>(collectives.choice(DType::Bf16, 64, true).algorithm)
    };
    let groups = Group::of_threads(&[device.clone(), device.clone()], Deadlines::default());
    thread::scope(|scope| {
        for group in groups.unwrap() {
            scope.spawn(|| assert_eq!(rank(group).unwrap(), Algorithm::AllpairPacket));
        }
    });
}

#[test]
fn a_flag_is_renewed_long_before_its_epoch_comes_again() {
    let outcomes = on_threads("gfx942", 1, Deadlines::default(), |group, stream| {
        let collectives = Collectives::new(group, stream, &small())?;
        let RankContext { scratch, flagged_bytes, .. } = collectives.planner.context;
        let words = flagged_bytes / 8;
        (0..words + 256).try_for_each(|_| collectives.barrier(stream))?;
        let mut flags = vec![0u64; words];
        let rows = Rows::one(scratch.copies[0] + SIGNAL_BYTES as u64, flagged_bytes);
        // SAFETY: the rows lie in the scratch, and `flags` has their size.
        unsafe {
            group.device().backend().download(
                stream.handle(),
                rows,
                bytemuck::cast_slice_mut(&mut flags),
            )?
        };
        // They started 2^31 calls old.
        assert!(
            flags.iter().all(|flag| (-1..=words as i32 + 256).contains(&((flag >> 32) as i32)))
        );
        Ok(())
    });
    outcomes.into_iter().for_each(Result::unwrap);
}

const TABLE: &str = r#"{
  "version": 1,
  "profiles": [
    {
      "sku": "H100",
      "scale": 8,
      "collectives": {
        "allgather": [],
        "allreduce": [
          {"message_size": 64, "algorithm": "default_allreduce_packet", "nblocks": 7, "nthreads": 256, "time_us": 3.0}
        ]
      }
    },
    {
      "scale": 3,
      "collectives": {
        "allreduce": [
          {"message_size": 100, "algorithm": "default_allreduce_fullmesh", "nblocks": 2},
          {"message_size": 200, "algorithm": "default_allreduce_rsag_zero_copy", "symmetric_memory": true},
          {"message_size": 300, "algorithm": "default_allreduce_ring"},
          {"message_size": 400, "algorithm": "default_allreduce_nvls_packet"},
          {"message_size": 500, "algorithm": "default_allreduce_packet", "nblocks": 56, "nthreads": 1024},
          {"message_size": 600, "algorithm": "default_allreduce_packet"}
        ]
      }
    },
    {
      "collectives": {
        "allgather": [
          {"message_size": 1, "algorithm": "default_allgather_fullmesh2", "nthreads": 192}
        ]
      }
    }
  ]
}
"#;

fn read(text: &str) -> Result<Table> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Table::open(file.path())
}

#[test]
fn a_table_is_written_as_it_was_read_and_the_most_specific_profile_counts() {
    let table = read(TABLE).unwrap();
    assert_eq!(table.to_text(), TABLE);
    let sizes =
        |name, ranks, collective| table.entries(&Hardware::new(name, ranks), collective).len();
    assert_eq!(sizes("NVIDIA H100 80GB HBM3", 8, "allreduce"), 1);
    assert_eq!(sizes("NVIDIA H100 80GB HBM3", 8, "allgather"), 1);
    assert_eq!([8, 3].map(|ranks| sizes("NVIDIA H200", ranks, "allreduce")), [0, 6]);
    let skus = [" NVIDIA  h200!", "AMD Instinct MI300X VF", "--"]
        .map(|it| Hardware::new(it, 1).sku.unwrap());
    assert_eq!(skus, ["NVIDIA_H200", "MI300X", "UNKNOWN"]);
}

#[test]
fn a_malformed_table_is_refused_by_key() {
    for (old, new, part) in [
        (r#""profiles""#, r#""others""#, "profiles is missing"),
        (r#""version": 1"#, r#""version": 2"#, "version is 2"),
        (r#""scale": 3"#, r#""scale": 0"#, "profiles[2].scale must be"),
        (r#""message_size": 200"#, r#""size": 200"#, "allreduce[2].message_size is missing"),
        (r#""nblocks": 2"#, r#""nblocks": "two""#, "allreduce[1].nblocks must be"),
        (r#""allgather": []"#, r#""allgather": 3"#, "collectives.allgather must be a list"),
    ] {
        let refused = read(&TABLE.replace(old, new));
        assert!(
            matches!(&refused, Err(Error::File { message, .. }) if message.contains(part)),
            "{refused:?}"
        );
    }
}

#[test]
fn a_table_chooses_by_size_and_what_cannot_be_used_falls_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, TABLE).unwrap();
    on_three(|group, stream| {
        let collectives = Collectives::new(group, stream, &small().table(file.path()))?;
        // Only one rank looks: a choice takes no other rank.
        if group.rank() == 0 {
            let names = |is_symmetric| {
                [2, 199, 200, 300, 400, 500, 1 << 30].map(|bytes| {
                    collectives.choice(DType::Bf16, bytes, is_symmetric).algorithm.name()
                })
            };
            let usual = "allpair_packet";
            assert_eq!(
                names(true),
                ["fullmesh", "fullmesh", "rsag_zero_copy", usual, usual, usual, "packet"]
            );
            assert_eq!(names(false)[2], "fullmesh");
            assert_eq!(collectives.gather_geometry(5, false).threads, Some(192));
        }
        Ok(())
    });
}

#[test]
fn a_table_of_many_profiles_is_read_whole() {
    let entry = r#"{"AllReduce": [{"Message-Size": 1, "algorithm": "packet"}]}"#;
    let profile = |ranks| format!(r#"{{"scale": {ranks}, "collectives": {entry}}}"#);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        format!(r#"{{"profiles": [{}]}}"#, Vec::from_iter((1..=40_000).map(profile)).join(",")),
    )
    .unwrap();
    let table = Table::open(file.path()).unwrap();
    assert_eq!(table.entries(&Hardware::new("H100", 40_000), "allreduce").len(), 1);
}
