use proptest::prelude::*;

use super::{
    Combine, Dispatch, Handle, Options,
    layout::NodeLayout,
    layout::{MAX_BLOCKS, SIGNAL_BYTES},
    plan::Planner,
    throughput,
};
use crate::{
    DType, Target,
    group::Topology,
    ops::{Work, signal::testing::assert_system_scope},
    runtime::Step,
    testing::{assert_refused, imaginary, seeded},
    view::DeviceId,
};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_sizes_are_refused_or_get_parts_that_do_not_overlap(
        ranks in 0..18usize, tp in 0..5usize, local in 0..200usize, top_k in 0..34usize,
        sixteens in 0..70_000usize, tokens in any::<usize>(), shift in 30..64u32,
    ) {
        let options = Options::new(local * ranks, top_k, 16 * sixteens, tokens >> shift).tp(tp);
        let Ok(bytes) = options.bytes(ranks, 1) else { return Ok(()) };
        let mut end = SIGNAL_BYTES;
        for part in options.parts(ranks) {
            prop_assert!(part.start >= end && part.start % 16 == 0 && part.bytes % 16 == 0);
            end = part.start + part.copies * part.bytes;
        }
        prop_assert!(end + 2 * options.contiguous_rows(ranks) * options.hidden <= bytes);
    }

    #[test]
    fn calls_on_any_nodes_fit_their_boxes_and_launch_only_what_was_loaded(
        nodes in 2..=256usize, node_size in 1..=16usize, shards in 1..=4usize, local in 1..5usize,
        top_k in 1..=32usize, sixteens in 1..600usize, most in 1..3000usize, tokens in 0..3000usize,
        node_capacity in proptest::option::of(1..3000usize), is_fp8: bool, sms in 1..300usize,
    ) {
        let (topology, hidden) = (Topology { nodes: nodes.min(256 / node_size), node_size }, 16 * sixteens);
        let (ranks, tokens) = (topology.ranks(), tokens.min(most));
        let tp = if ranks.is_multiple_of(shards) { shards } else { 1 };
        let options = Options { node_capacity, ..Options::new(local * ranks / tp, top_k, hidden, most).tp(tp) };
        let mut planner = Planner::imaginary(Target::Sm90a, topology, options.capacity(500)).unwrap();
        planner.context.sms = sms;
        planner.across.as_mut().unwrap().transport.context.sms = sms;

        let [ids, places] = [(); 2].map(|()| imaginary(DType::Int32, &[tokens, top_k]));
        let (x, handle) = (imaginary(DType::Bf16, &[tokens, hidden]), Handle::new(places, imaginary(DType::Int64, &[local, ranks])));
        let rows = imaginary(DType::Bf16, &[500, hidden]);
        let narrow = crate::Operand::scaled(imaginary(DType::E4m3fn, &[500, hidden]), imaginary(DType::Fp32, &[500, hidden.div_ceil(128)]));
        let work = &mut Work::new(DeviceId::Imaginary, Target::Sm90a, sms);
        let out = if is_fp8 { narrow } else { rows.into() };
        // An all-to-all asserts that its message fits.
        Dispatch::new(x, ids, out, imaginary(DType::Int32, &[local]), handle).plan(work, &planner).unwrap();
        Combine::new(rows, None, handle, x).plan(work, &planner).unwrap();

        let (loaded, mut names) = (NodeLayout { options, topology }.variants(), Vec::new());
        for step in &work.steps {
            let Step::Launch(launch) = step else { unreachable!() };
            let name = launch.variant.template.name();
            let waits = ["ep_unpack", "ep_gather"].contains(&name);
            prop_assert!(loaded.contains(&launch.variant));
            let most = if waits { sms } else { MAX_BLOCKS };
            prop_assert!((1..=most).contains(&launch.grid.blocks));
            names.push(name.split_once('_').unwrap().1);
        }
        let expected = "stage pack cross cross unpack gather pack cross cross gather cross cross sum";
        prop_assert_eq!(names.join(" "), expected);
    }
}

/// docs/nodes.md gives these.
#[test]
fn deepseek_v3_on_many_nodes_takes_the_stated_memory_and_messages() {
    let options = Options::new(256, 8, 7168, 128);
    let megabytes = [2, 8, 32].map(|nodes| options.bytes(8 * nodes, nodes).unwrap() / 1_000_000);
    assert_eq!(megabytes, [482, 503, 593]);
    assert_eq!(options.node_capacity(64).bytes(256, 32).unwrap() / 1_000_000, 534);
    let layout = NodeLayout { options, topology: Topology { nodes: 8, node_size: 8 } };
    let bytes = [options.message_bytes(true), 0].map(|message| layout.bytes(message));
    assert_eq!(bytes, [960_128, 9856]);
}

#[test]
fn a_call_bounded_at_one_token_sends_a_small_part() {
    let (options, topology) =
        (Options::new(256, 8, 7168, 8192), Topology { nodes: 2, node_size: 8 });
    let planner = Planner::imaginary(Target::Sm90a, topology, options).unwrap();
    let bytes = [8192, 1].map(|bound| {
        planner.bound.store(bound, std::sync::atomic::Ordering::Relaxed);
        super::nodes::Call::new(&planner, Default::default()).unwrap().unwrap().dispatch_bytes(true)
    });
    assert_eq!(bytes, [61_375_616, 8576]);
}

#[test]
fn what_nodes_cannot_serve_is_refused_by_name() {
    let options = Options::new(256, 8, 64, 4);
    assert_refused(options.bytes(512, 64), "ranks", "1 to 256");
    assert_refused(options.bytes(64, 2), "ranks", "16 on a node");
    assert_refused(options.bytes(64, 7), "nodes", "must divide");
    assert_refused(options.tp(32).bytes(64, 8), "tp", "at most 16");
    assert_refused(options.node_capacity(0).bytes(64, 8), "node_capacity", "at least 1");
    assert_refused(Options::new(256, 8, 64, 1 << 19).bytes(64, 8), "max_tokens", "2^24");

    let planner = Planner::imaginary(Target::Sm90a, Topology { nodes: 2, node_size: 8 }, options);
    let handle = Handle::new(imaginary(DType::Int32, &[4, 8]), imaginary(DType::Int64, &[16, 16]));
    let [rows, out] = [512, 4].map(|rows| imaginary(DType::Bf16, &[rows, 64]));
    let combine = Combine::new(rows, None, handle, out).masked(imaginary(DType::Int32, &[16]));
    let work = &mut Work::new(DeviceId::Imaginary, Target::Sm90a, 1);
    assert_refused(combine.plan(work, &planner.unwrap()), "masked", "one node");
}

#[test]
fn one_rank_with_few_slots_holds_little_but_its_results() {
    let results = 7680 * 7168 * 2;
    let bytes = Options::new(8, 1, 7168, 7680).fused(true).bytes(1, 1).unwrap();
    assert!((results..results + (4 << 20)).contains(&bytes), "{bytes}");
}

#[test]
fn the_buffers_of_deep_eps_test_take_a_quarter_of_its_memory() {
    let options = Options::new(288, 8, 7168, 128);
    assert_eq!(options.bytes(8, 1).unwrap(), 532_676_608);
    assert_eq!(options.capacity(2048).bytes(8, 1).unwrap(), 32 << 20);
}

#[test]
fn sizes_that_cannot_be_served_are_refused_by_name() {
    let options = Options::new(8, 2, 64, 4);
    for (options, ranks, name) in [
        (options, 3, "experts"),
        (options.tp(3), 4, "tp"),
        (options.dtype(DType::Fp32), 2, "dtype"),
        (options.capacity(usize::MAX), 2, "capacity"),
        (Options { top_k: 33, ..options }, 2, "top_k"),
        (Options { hidden: 72, ..options }, 2, "hidden"),
        (Options { max_tokens: usize::MAX, ..options }, 2, "max_tokens"),
    ] {
        assert_refused(options.bytes(ranks, 1), name, "must");
    }
}

#[test]
fn every_signal_has_system_scope() {
    let (options, topology) = (Options::new(32, 4, 256, 4), Topology { nodes: 4, node_size: 8 });
    let ([dispatch, combine], between_nodes) =
        (options.variants(8), NodeLayout { options, topology }.variants());
    for target in [Target::Sm90a, Target::Sm100a, Target::Gfx942, Target::Gfx950] {
        // One block of a meeting releases for the rank, and one may also tell the others who is late.
        assert_system_scope(&dispatch, target, 2, 0);
        assert_system_scope(&combine, target, 3, 0);
        for variant in &between_nodes[2..4] {
            assert_system_scope(variant, target, 2, 0);
        }
        for (variant, meetings) in
            throughput::variants(topology, DType::Bf16)[1..4].iter().zip([1, 2, 2])
        {
            assert_system_scope(variant, target, meetings, 0);
        }
    }
}
