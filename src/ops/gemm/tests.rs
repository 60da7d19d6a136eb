use proptest::prelude::*;

use super::{
    Activation, Gemm, Groups, cost,
    epilogue::Epilogue,
    menu, plan,
    shape::{Grouping, Shape},
    tiling::{Pair, Tiling},
};
use crate::{
    DType::{self, Bf16, E4m3fn, Fp16, Fp32, Int32, Int64},
    Operand, Result, Target,
    device::Argument,
    ops::gemm::main_loop::{self, WARP, WGMMA},
    ops::{Format, Scaling, Work, format},
    runtime::Step,
    testing::{assert_refused, imaginary, launches_of, strided},
    view::DeviceId,
};

fn plan_on(gemm: Gemm<'_>, sms: usize) -> Result<Vec<Step>> {
    let mut work = Work::new(DeviceId::Imaginary, Target::Sm90a, sms);
    gemm.plan(&mut work).map(|()| work.steps)
}

#[test]
fn bad_arguments_are_refused_with_their_name_and_the_rule() {
    let (a, b, out) =
        (imaginary(Bf16, &[5, 64]), imaginary(Bf16, &[24, 64]), imaginary(Bf16, &[5, 24]));
    let fp8 = |shape: &[usize], scales: &[usize]| {
        Operand::scaled(imaginary(E4m3fn, shape), imaginary(Fp32, scales))
    };
    let (a8, b8) = (fp8(&[5, 256], &[5, 2]), fp8(&[24, 256], &[1, 2]));
    let experts = imaginary(Bf16, &[3, 24, 64]);
    let packed =
        |shape: &[usize]| crate::mxfp4::weights(imaginary(DType::Uint8, shape), 24, 64).unwrap();
    let mut elsewhere = a;
    elsewhere.device = DeviceId::Cuda(1);
    for (gemm, start, part) in [
        (Gemm::new(elsewhere, b, out), "a: ", "not on cuda:1"),
        (Gemm::new(imaginary(Bf16, &[5, 72]), b, out), "a: ", "[M, K] = [5, 64], not [5, 72]"),
        (Gemm::new(imaginary(Fp16, &[5, 64]), b, out), "a: ", "must be bf16, not fp16"),
        (Gemm::new(a, imaginary(Int32, &[24, 64]), out), "b: ", "bf16, fp16 or e4m3fn"),
        (Gemm::new(a, imaginary(Fp32, &[24, 64]), out), "out: ", "must be fp32"),
        (Gemm::new(a, imaginary(Bf16, &[24, 60]), out), "b: ", "multiple of 8"),
        (Gemm::new(a, experts, out), "b: ", "shape [N, K]"),
        (Gemm::new(a, imaginary(Bf16, &[64, 24]).transposed(), out), "b: ", "stride 1"),
        (
            Gemm::new(strided(Bf16, &[5, 64], Some(&[68, 1]), 0), b, out),
            "a: ",
            "multiples of 16 bytes",
        ),
        (
            Gemm::new(strided(Bf16, &[5, 64], Some(&[0, 1]), 0), b, out),
            "a: ",
            "multiples of 16 bytes",
        ),
        (Gemm::new(strided(Bf16, &[5, 64], None, 8), b, out), "a: ", "multiples of 16 bytes"),
        (Gemm::new(a, b, strided(Bf16, &[5, 24], None, 1)), "out: ", "2-byte elements"),
        (Gemm::new(a, b, strided(Bf16, &[5, 24], Some(&[16, 1]), 0)), "out: ", "overlap itself"),
        (Gemm::new(a, b, a.slice(1, 0..24).unwrap()), "out: ", "must not overlap a"),
        (Gemm::new(a, b, imaginary(Int32, &[5, 24])), "out: ", "not int32"),
        (Gemm::new(a, b, imaginary(Bf16, &[24, 5])), "out: ", "[M, N] = [5, 24]"),
        (Gemm::new(a, b, fp8(&[5, 24], &[5])), "scales of out: ", "[5, 1], not [5]"),
        (Gemm::new(a8.values, b8, out), "a: ", "needs scales"),
        (Gemm::new(Operand::scaled(a, imaginary(Fp32, &[])), b, out), "a: ", "takes no scales"),
        (
            Gemm::new(a8, fp8(&[24, 256], &[12, 2]), out),
            "scales of b: ",
            "[1, 2] (per 128x128 block)",
        ),
        (
            Gemm::new(Operand::scaled(a8.values, imaginary(Int64, &[5, 2])), b8, out),
            "scales of a: ",
            "fp32",
        ),
        (
            Gemm::new(a8, b8, out).gated(fp8(&[24, 256], &[24]), Activation::Silu),
            "up: ",
            "same way as b",
        ),
        (
            Gemm::new(a, experts, out).grouped(Groups::Ends(imaginary(Int64, &[3]))),
            "ends: ",
            "int32",
        ),
        (
            Gemm::new(a, experts, out).grouped(Groups::RowIds(imaginary(Int32, &[3]))),
            "row_ids: ",
            "[M] = [5]",
        ),
        (
            Gemm::new(a, experts, out).grouped(Groups::Counts(imaginary(Int32, &[3]))),
            "a: ",
            "[groups, M, K]",
        ),
        (Gemm::new(a, b, out).bias(imaginary(Fp32, &[5])), "bias of b: ", "[24], not [5]"),
        (Gemm::new(a, b, out).bias(imaginary(Int32, &[24])), "bias of b: ", "fp32"),
        (
            Gemm::new(a, b, out).gated(b, Activation::Silu).bias(imaginary(Fp32, &[24])),
            "up_bias: ",
            "must be given",
        ),
        (
            Gemm::new(a, b, out).gated(b, Activation::ClampedSilu { alpha: 1.0, limit: f32::NAN }),
            "activation: ",
            "positive limit",
        ),
        (Gemm::new(a, packed(&[1, 544]), out), "b: ", "[1, 1088], not [1, 544]"),
        (Gemm::new(imaginary(Fp16, &[5, 64]), packed(&[1, 1088]), out), "a: ", "must be bf16"),
        (Gemm::new(packed(&[1, 1088]), b, imaginary(Bf16, &[24, 24])), "a: ", "only weights"),
        (Gemm::new(a, b, out).gated(packed(&[1, 1088]), Activation::Silu), "up: ", "same way as b"),
        (Gemm::new(imaginary(Bf16, &[1 << 31, 64]), b, out), "a: ", "2^30"),
    ] {
        assert_refused(plan_on(gemm, 132), start, part);
    }
}

#[test]
fn each_target_takes_only_its_own_fp8() {
    let plan_for = |target, dtype| {
        let operand = |rows| Operand::scaled(imaginary(dtype, &[rows, 128]), imaginary(Fp32, &[]));
        Gemm::new(operand(5), operand(24), imaginary(Bf16, &[5, 24])).plan(&mut Work::new(
            DeviceId::Imaginary,
            target,
            4,
        ))
    };
    assert!(
        plan_for(Target::Gfx942, DType::E4m3fnuz).is_ok()
            && plan_for(Target::Gfx950, E4m3fn).is_ok()
    );
    assert_refused(plan_for(Target::Gfx942, E4m3fn), "b: ", "not e4m3fn; `to_fnuz` converts it");
    assert_refused(plan_for(Target::Sm90a, DType::E4m3fnuz), "b: ", "not e4m3fnuz");
}

#[test]
fn an_empty_result_launches_nothing_and_an_empty_sum_is_zero() {
    let gemm = |m, n, k| {
        Gemm::new(imaginary(Bf16, &[m, k]), imaginary(Bf16, &[n, k]), imaginary(Bf16, &[m, n]))
    };
    assert!(plan_on(gemm(0, 8, 8), 132).unwrap().is_empty());
    assert!(plan_on(gemm(8, 0, 8), 132).unwrap().is_empty());
    assert!(matches!(plan_on(gemm(8, 8, 0), 132).unwrap()[..], [Step::Zero(_)]));
}

#[test]
fn the_shape_of_scales_decides_what_they_cover() {
    let scaling = |scales: &[usize]| {
        let b = Operand::scaled(imaginary(E4m3fn, &[4, 300, 256]), imaginary(Fp32, scales));
        let work = Work::new(DeviceId::Imaginary, Target::Sm90a, 1);
        let (found, format) = b.weights(&work, work.check("b", b.values).unwrap()).unwrap();
        let Argument::View(indexed) = found.scales.into() else { panic!("scales are a view") };
        (format.name, indexed.strides)
    };
    assert_eq!(scaling(&[]), ("tensor", [0, 0, 0]));
    assert_eq!(scaling(&[4]), ("tensor", [1, 0, 0]));
    assert_eq!(scaling(&[4, 1, 1]), ("tensor", [1, 0, 0]));
    assert_eq!(scaling(&[4, 300]), ("row", [300, 1, 0]));
    assert_eq!(scaling(&[4, 300, 1]), ("row", [300, 1, 0]));
    assert_eq!(scaling(&[4, 3, 2]), ("block", [6, 2, 1]));
}

#[test]
fn a_remembered_gemm_is_planned_as_a_new_one() {
    let fp8 = |shape: &[usize], scales: &[usize]| {
        Operand::scaled(imaginary(E4m3fn, shape), imaginary(Fp32, scales))
    };
    let (a, b, up) =
        (fp8(&[64, 2048], &[64, 16]), fp8(&[256, 2048], &[2, 16]), fp8(&[256, 2048], &[2, 16]));
    let (out, bias) = (imaginary(Bf16, &[64, 256]), imaginary(Fp32, &[256]));
    let (experts, groups) = (fp8(&[64, 256, 2048], &[64]), imaginary(Int32, &[64]));
    let (plain, grouped) =
        (Gemm::new(a, b, out), |groups| Gemm::new(a, experts, out).grouped(groups));
    let limited = |limit| plain.gated(up, Activation::LimitedSilu { limit });
    // Each differs from another in one thing.
    let gemms = [
        plain,
        Gemm::new(a, up, out),
        Gemm::new(a, Operand { scales: up.scales, ..b }, out),
        Gemm::new(a, b, imaginary(Bf16, &[256, 64]).transposed()),
        Gemm::new(a, b, out.slice(0, 0..32).unwrap()),
        plain.bias(bias),
        plain.up_bias(bias),
        plain.gated(up, Activation::Silu),
        plain.gated(up, Activation::Gelu),
        plain.gated(up, Activation::Relu2),
        plain.ungated(Activation::Relu2),
        limited(1.0),
        limited(2.0),
        limited(-1.0),
        grouped(Groups::Ends(groups)),
        grouped(Groups::RowIds(groups)),
        grouped(Groups::Counts(groups)),
        Gemm::new(a, fp8(&[1, 256, 2048], &[1]), out).grouped(Groups::RowIds(groups)),
    ];
    let rng = &mut fastrand::Rng::with_seed(0);
    let device = crate::Device::imaginary("sm_90a").unwrap();
    // More than are remembered.
    for _ in 0..6000 {
        let gemm = gemms[rng.usize(..gemms.len())].expected_rows(1 << rng.u32(..8));
        let mut stream = crate::Stream::new(&device).unwrap();
        stream.limit_sms(8 << rng.u32(..5)).unwrap();
        stream.set_batch_invariant(rng.bool());
        stream.force([WGMMA, WARP][rng.usize(..2)].name());
        let new = Work::planned(&stream, |work| gemm.plan(work)).map(|work| work.steps.into());
        let remembered =
            Work::remembered(&stream, |key| gemm.describe(key), |work| gemm.plan(work));
        assert_eq!(launches_of(new), launches_of(remembered));
    }
}

fn any_shape() -> impl Strategy<Value = Shape> {
    let grouping = prop::sample::select(vec![
        Grouping::Dense,
        Grouping::Ends,
        Grouping::RowIds,
        Grouping::Masked,
    ]);
    let types =
        (prop::sample::select(vec![Bf16, E4m3fn]), prop::sample::select(vec![Bf16, Fp32, E4m3fn]));
    let sizes = (1..40_000usize, 1..3000usize, 1..1024usize);
    (
        sizes,
        grouping,
        types,
        (any::<[bool; 3]>(), any::<prop::sample::Index>()),
        prop::sample::select(&Target::ALL[..]),
    )
        .prop_map(
            |(
                (n, eights, groups),
                grouping,
                (dtype, out),
                ([gated, packed, is_batch_invariant], which),
                target,
            ): (_, _, (DType, DType), _, Target)| {
                let native = |dtype: DType| if dtype.is_fp8() { target.fp8() } else { dtype };
                let plain =
                    Shape::plain(target, main_loop::fastest(target), native(dtype), n, 8 * eights);
                let suits = |it: &Format| match dtype.is_fp8() {
                    true => it.for_fp8(target) == Some(*it),
                    false if it.is_for_tcgen05() => it.takes_fp4() && target.has_tcgen05(),
                    false => !it.decodes_to_fp8(),
                };
                let formats =
                    Vec::from_iter(format::all().copied().filter(Format::is_packed).filter(suits));
                let shape = Shape {
                    groups: if grouping == Grouping::Dense { 1 } else { groups },
                    grouping,
                    out: native(out),
                    format: if packed && !formats.is_empty() {
                        *which.get(&formats)
                    } else {
                        plain.format
                    },
                    out_scaling: if out.is_fp8() { Scaling::Block } else { Scaling::None },
                    epilogue: if gated { Epilogue::of("silu", true) } else { Epilogue::default() },
                    is_batch_invariant,
                    has_partials: grouping == Grouping::Dense
                        && !is_batch_invariant
                        && n % 2 == 0
                        && plain.main_loop.splits_through_memory(),
                    role: super::shape::Role::Whole,
                    ..plain
                };
                shape.settled()
            },
        )
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn any_call_chooses_among_the_candidates_of_any_larger_one(shape in any_shape(), rows in 0.01..9000f32, more in 0.0..9000f32, sms in 1..200usize) {
        let chosen = plan::choose(&shape, rows, sms);
        let highest = Tiling { height: chosen.tiling.rows, parts: 1, ..chosen.tiling };
        prop_assert!(Tiling::all(&shape).contains(&highest));
        prop_assert!(chosen.tiling.split == 1 || !shape.is_batch_invariant);
        prop_assert!(chosen.variant.bind().is_ok());
        let candidates = plan::candidates(&shape, rows + more);
        prop_assert!(candidates.len() <= 32 && candidates.iter().any(|entry| entry.variant == *chosen.variant));
    }

    #[test]
    fn a_grid_is_whole_clusters_within_the_sm_limit(m in 1..5000usize, n in 1..5000usize, eights in 1..999usize, sms in 1..140usize) {
        let k = 8 * eights;
        let gemm = Gemm::new(imaginary(Bf16, &[m, k]), imaginary(Bf16, &[n, k]), imaginary(Bf16, &[m, n]));
        let steps = plan_on(gemm, sms).unwrap();
        let [Step::Launch(launch)] = &steps[..] else { panic!("a GEMM is one launch") };
        let grid = launch.grid;
        prop_assert!(grid.blocks > 0 && grid.blocks % grid.cluster == 0 && grid.blocks <= sms.max(grid.cluster));
    }
}

/// The planner's cost over the best tiling's.
fn loss(shape: &Shape, rows: f32, sms: usize) -> f32 {
    let [chosen, best] = [plan::choose(shape, rows, sms).tiling, plan::ranked(shape, rows, sms)[0]];
    cost::nanoseconds(shape, &chosen, rows, sms) / cost::nanoseconds(shape, &best, rows, sms)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, ..crate::testing::seeded() })]
    #[test]
    fn no_menu_loses_a_twentieth_at_any_rows_or_sms(shape in any_shape(), seed in any::<u64>()) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        for _ in 0..200 {
            let groups = if shape.grouping == Grouping::Ends { shape.groups as f32 } else { 1.0 };
            let rows = (groups * 65536.0).powf(rng.f32()).round() / groups;
            let sms = rng.usize(menu::sm_counts(&shape));
            let loss = loss(&shape, rows, sms);
            prop_assert!(loss <= 1.05, "{shape} loses {loss} at {rows} rows on {sms} SMs");
        }
    }
}

#[test]
fn a_masked_group_of_few_rows_does_not_get_a_tall_tile() {
    for (dtype, n, k) in [(Bf16, 4096, 7168), (E4m3fn, 4096, 7168), (E4m3fn, 7168, 2048)] {
        let plain = Shape::plain(Target::Sm90a, WGMMA, dtype, n, k);
        let shape = Shape { groups: 32, grouping: Grouping::Masked, ..plain };
        assert_eq!(plan::choose(&shape, 16.0, 132).tiling.rows, 16, "{shape}");
    }
}

#[test]
fn the_warp_level_loop_keeps_its_higher_tile_for_a_masked_group() {
    for (n, k) in [(4096, 7168), (7168, 2048)] {
        let plain = Shape::plain(Target::Sm90a, WARP, Bf16, n, k);
        let shape = Shape { groups: 32, grouping: Grouping::Masked, ..plain };
        assert_eq!(plan::choose(&shape, 16.0, 132).tiling.rows, 32, "{shape}");
    }
}

#[test]
fn long_routed_fp8_without_block_scales_runs_in_pairs() {
    let plain = Shape::plain(Target::Sm90a, WGMMA, E4m3fn, 5760, 2880);
    let routed = Shape { groups: 128, grouping: Grouping::Ends, ..plain };
    for (format, rows) in [(Format::TENSOR, 256.0), (Format::ROW, 1024.0)] {
        let shape = Shape { a_scaling: Scaling::Row, format, ..routed };
        assert_eq!(plan::choose(&shape, rows, 132).tiling.pair, Pair::ShareA, "{shape}");
    }
}

#[test]
fn a_dense_gemm_that_fills_one_wave_of_192_channels_takes_them() {
    for (rows, n, k) in [(1853, 2112, 7168), (2074, 2048, 4096)] {
        let shape = Shape::plain(Target::Sm90a, WGMMA, Bf16, n, k);
        let tiling = plan::choose(&shape, rows as f32, 132).tiling;
        let tiles = usize::div_ceil(rows, tiling.height) * n.div_ceil(tiling.columns);
        assert_eq!((tiling.consumer_groups(), tiles), (3, 132), "{shape} {tiling}");
        // Their registers are too few for these.
        for other in [Shape { out: Fp32, ..shape }, Shape { has_user_epilogue: true, ..shape }] {
            assert!(Tiling::all(&other).iter().all(|it| it.consumer_groups() < 3), "{other}");
        }
    }
}

#[test]
fn a_plain_dense_gemm_has_three_stages_only_if_it_is_shallow() {
    let is_largest = |tiling: &Tiling| (tiling.rows, tiling.columns) == (192, 256);
    let shape = |n, k| Shape::plain(Target::Sm90a, WGMMA, Bf16, n, k);
    assert!(is_largest(&plan::ranked(&shape(2048, 512), 2750.0, 132)[0]));
    for deep in [shape(14336, 5120), shape(5120, 12288)] {
        assert!(!Tiling::all(&deep).iter().any(is_largest), "{deep}");
    }
}

#[test]
fn the_second_gemm_of_16_bit_experts_stores_in_passes_for_a_fourth_stage() {
    for (n, k, rows) in [(2048, 768, 250.0), (4096, 1408, 240.0), (7168, 2048, 190.0)] {
        let dense = Shape::plain(Target::Sm90a, WGMMA, Bf16, n, k);
        let down = Shape { groups: 128, grouping: Grouping::Ends, ..dense };
        let Tiling { rows, columns, store_passes, .. } = plan::choose(&down, rows, 132).tiling;
        assert_eq!((rows, columns, store_passes), (256, 128, 4), "{down}");
    }
}

#[test]
fn a_dense_gemm_of_many_waves_loads_little_for_its_products() {
    for (rows, n, k) in [(7338.0, 24576, 1536), (2184.0, 24576, 1536), (6836.0, 15872, 3840)] {
        let shape = Shape::plain(Target::Sm90a, WGMMA, Bf16, n, k);
        let tiling = plan::choose(&shape, rows, 132).tiling;
        let (rows, columns) = tiling.cluster_tile();
        assert!(rows * columns >= 128 * 256, "{shape} {tiling}");
    }
}

#[test]
fn a_dense_gemm_with_a_short_k_stores_wide_pieces() {
    for (rows, n, k) in [(2184.0, 24576, 1536), (3676.0, 24576, 1536), (4096.0, 24576, 1536)] {
        let shape = Shape::plain(Target::Sm90a, WGMMA, Bf16, n, k);
        let tiling = plan::choose(&shape, rows, 132).tiling;
        assert!((tiling.columns / tiling.store_passes).is_multiple_of(32), "{shape} {tiling}");
    }
}

#[test]
fn wide_dense_weights_get_a_low_tile_for_few_rows() {
    let shape = Shape::plain(Target::Sm90a, WGMMA, Bf16, 24576, 1536);
    assert_eq!(plan::choose(&shape, 64.0, 132).tiling.rows, 64);
}
