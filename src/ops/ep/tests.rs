use proptest::prelude::*;

use super::{Options, options::SIGNAL_BYTES};
use crate::{
    DType, Target,
    ops::signal::testing::assert_system_scope,
    testing::{assert_refused, seeded},
};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_sizes_are_refused_or_get_parts_that_do_not_overlap(
        ranks in 0..18usize, tp in 0..5usize, local in 0..200usize, top_k in 0..34usize,
        sixteens in 0..70_000usize, tokens in any::<usize>(), shift in 30..64u32,
    ) {
        let options = Options::new(local * ranks, top_k, 16 * sixteens, tokens >> shift).tp(tp);
        let Ok(bytes) = options.bytes(ranks) else { return Ok(()) };
        let mut end = SIGNAL_BYTES;
        for part in options.parts(ranks) {
            prop_assert!(part.start >= end && part.start % 16 == 0 && part.bytes % 16 == 0);
            end = part.start + part.copies * part.bytes;
        }
        prop_assert!(end + 2 * options.contiguous_rows(ranks) * options.hidden <= bytes);
    }
}

#[test]
fn one_rank_with_few_slots_holds_little_but_its_results() {
    let results = 7680 * 7168 * 2;
    let bytes = Options::new(8, 1, 7168, 7680).fused(true).bytes(1).unwrap();
    assert!((results..results + (4 << 20)).contains(&bytes), "{bytes}");
}

#[test]
fn the_buffers_of_deep_eps_test_take_a_quarter_of_its_memory() {
    let options = Options::new(288, 8, 7168, 128);
    assert_eq!(options.bytes(8).unwrap(), 532_676_608);
    assert_eq!(options.capacity(2048).bytes(8).unwrap(), 32 << 20);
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
        assert_refused(options.bytes(ranks), name, "must");
    }
}

#[test]
fn every_signal_has_system_scope() {
    let [dispatch, combine] = Options::new(32, 4, 256, 4).variants(8);
    for target in [Target::Sm90a, Target::Sm100a, Target::Gfx942, Target::Gfx950] {
        // A barrier of grids has two releases, as one block may also tell the others.
        assert_system_scope(&dispatch, target, 2, 0);
        assert_system_scope(&combine, target, 4, 0);
    }
}
