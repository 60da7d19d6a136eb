use proptest::prelude::*;

use super::{Layer, Mlp, Router, Routing, Scoring};
use crate::{
    DType::{self, Bf16, E4m3fn, Fp16, Fp32, Int32, Int64, Uint8},
    Operand, Result, Target, TensorView,
    ep::{self, plan::Planner},
    group::Topology,
    ops::Work,
    padded_pitch,
    runtime::Step,
    testing::{assert_refused, imaginary, launches_of, strided},
    view::DeviceId,
};

fn matrix(dtype: DType, lead: &[usize], rows: usize, columns: usize) -> Operand<'static> {
    let pitch = padded_pitch(dtype, columns);
    let values = strided(
        dtype,
        &[lead, &[rows, columns]].concat(),
        Some(&[rows * pitch, pitch, 1][1 - lead.len()..]),
        0,
    );
    let scales = imaginary(Fp32, &[lead, &[rows.div_ceil(128), columns.div_ceil(128)]].concat());
    Operand { scales: dtype.is_fp8().then_some(scales), ..values.into() }
}

fn mlp(dtype: DType, lead: &[usize], hidden: usize, inner: usize) -> Mlp<'static> {
    Mlp::new(
        matrix(dtype, lead, inner, hidden),
        matrix(dtype, lead, inner, hidden),
        matrix(dtype, lead, hidden, inner),
    )
}

/// The kernels that a call would launch.
fn plan(
    layer: &Layer<'_>,
    x: TensorView<'_>,
    routing: &Routing<'_>,
    workspace: TensorView<'_>,
) -> Result<Vec<String>> {
    let mut work = Work::new(DeviceId::Imaginary, Target::Sm90a, 132);
    layer.plan(&mut work, x.into(), routing, imaginary(Bf16, x.shape()).into(), workspace)?;
    Ok(work
        .steps
        .iter()
        .filter_map(Step::variant)
        .map(|variant| variant.template.name().into())
        .collect())
}

fn given(tokens: usize, top_k: usize) -> Routing<'static> {
    Routing::given(imaginary(Int64, &[tokens, top_k]), imaginary(Fp32, &[tokens, top_k]), None)
}

#[test]
fn bad_weights_are_refused_when_the_layer_is_made() {
    let good = |rows, columns| matrix(E4m3fn, &[4], rows, columns);
    let unpadded = Operand { values: imaginary(E4m3fn, &[4, 256, 72]), ..good(256, 72) };
    for (experts, shared, start, part) in [
        (mlp(Bf16, &[], 256, 72), None, "experts.gate: ", "[experts, intermediate, hidden]"),
        (mlp(Bf16, &[1025], 256, 72), None, "experts.gate: ", "1 to 1024 experts"),
        (mlp(Bf16, &[4], 256, 68), None, "experts.down: ", "multiple of 8"),
        (mlp(Bf16, &[4], 256, 0), None, "experts.gate: ", "empty"),
        (
            Mlp::new(good(72, 256), good(80, 256), good(256, 72)),
            None,
            "experts.up: ",
            "[4, 72, 256]",
        ),
        (Mlp::new(good(72, 256), good(72, 256), unpadded), None, "experts.down: ", "`pack`"),
        (
            Mlp::new(good(72, 256), good(72, 256).values, good(256, 72)),
            None,
            "experts.up: ",
            "needs scales",
        ),
        (mlp(Bf16, &[4], 256, 72), Some(mlp(Bf16, &[], 128, 72)), "shared.gate: ", "[72, 256]"),
    ] {
        assert_refused(Layer::new(experts, shared), start, part);
    }
}

#[test]
fn bad_calls_are_refused_by_the_callers_names() {
    let layer = Layer::new(mlp(E4m3fn, &[12], 256, 128), None).unwrap();
    let (x, room) = (imaginary(Bf16, &[5, 256]), imaginary(Uint8, &[1 << 20]));
    let gate = |router| Routing::gate(imaginary(Bf16, &[12, 256]), None, router);
    let sigmoid = |top_k| Router::new(Scoring::Sigmoid, top_k);
    for (x, routing, workspace, start, part) in [
        (imaginary(Bf16, &[5, 128]), given(5, 2), room, "x: ", "[5, 256]"),
        (imaginary(Fp16, &[5, 256]), given(5, 2), room, "out: ", "fp16"),
        (x, given(4, 2), room, "ids: ", "[5, 2]"),
        (x, given(5, 33), room, "ids: ", "1 to 32"),
        (
            x,
            Routing::given(imaginary(Fp32, &[5, 2]), imaginary(Fp32, &[5, 2]), None),
            room,
            "ids: ",
            "int32, int64 or uint32",
        ),
        (
            x,
            Routing::given(imaginary(Int32, &[5, 2]), imaginary(Fp32, &[5, 3]), None),
            room,
            "weights: ",
            "[5, 2]",
        ),
        (x, given(5, 2), imaginary(Uint8, &[100]), "workspace: ", "bytes for 5 tokens"),
        (x, given(5, 2), strided(Uint8, &[1 << 20], None, 4), "workspace: ", "multiple of 16"),
        (
            x,
            Routing::gate(imaginary(Fp16, &[12, 256]), None, sigmoid(2)),
            room,
            "gate weight: ",
            "bf16",
        ),
        (x, gate(sigmoid(13)), room, "router: ", "only 12 experts"),
        (x, gate(sigmoid(2).groups(5, 1)), room, "router: ", "divide the 12 experts"),
        (x, gate(sigmoid(4).groups(4, 1)), room, "router: ", "only 3 experts"),
        (x, gate(sigmoid(2).scale(f32::NAN)), room, "router: ", "finite"),
        (x, gate(sigmoid(2).bias(imaginary(Int32, &[12]))), room, "bias: ", "fp32"),
    ] {
        assert_refused(plan(&layer, x, &routing, workspace), start, part);
    }
}

#[test]
fn a_call_is_its_stages_in_order_and_zero_tokens_launch_nothing() {
    let layer = Layer::new(mlp(E4m3fn, &[8], 256, 128), Some(mlp(Bf16, &[], 256, 64))).unwrap();
    let routing = Routing::gate(imaginary(Bf16, &[8, 256]), None, Router::new(Scoring::Softmax, 2));
    let kernels = |tokens| {
        let workspace = imaginary(Uint8, &[layer.workspace_bytes(tokens, 2).unwrap()]);
        plan(&layer, imaginary(Bf16, &[tokens, 256]), &routing, workspace).unwrap()
    };
    assert_eq!(kernels(3), ["gemm", "gemm", "gemm_fp32", "route_sort", "gemm", "gemm", "combine"]);
    assert_eq!(kernels(17)[2..6], ["gemm", "route", "sort_quantize", "gemm"]);
    assert_eq!(kernels(2049)[3..7], ["route", "sort_quantize", "sort_quantize", "gemm"]);
    assert!(kernels(0).is_empty());
}

#[test]
fn a_prepared_fused_layer_refuses_too_many_tokens_without_loading_a_kernel() {
    let layer = Layer::new(mlp(E4m3fn, &[4], 256, 128), None).unwrap();
    let options = ep::Options::new(8, 2, 256, 16).fused(true);
    let planner = Planner::imaginary(Target::Sm90a, Topology::one_node(2), options).unwrap();
    let loaded = Work::list(Target::Sm90a, |work| layer.plan_every_call(work, &planner, None));
    let refusal = Work::list(Target::Sm90a, |work| ep::plan_refusal(work, &planner, true));
    assert!(matches!(&refusal.unwrap()[..], [kernel] if loaded.unwrap().contains(kernel)));
}

#[test]
fn only_wide_experts_with_many_rows_get_a_sorted_copy_of_the_tokens() {
    let first_kernels = |inner, tokens| {
        let layer = Layer::new(mlp(E4m3fn, &[8], 256, inner), None).unwrap();
        let workspace = imaginary(Uint8, &[layer.workspace_bytes(tokens, 2).unwrap()]);
        let [x, out] = [(); 2].map(|()| imaginary(Bf16, &[tokens, 256]).into());
        // An imaginary device would list both ways.
        let mut work = Work::new(DeviceId::Cuda(0), Target::Sm90a, 132);
        work.takes_any_device = true;
        layer.plan(&mut work, x, &given(tokens, 2), out, workspace).unwrap();
        [0, 1].map(|it| work.steps[it].variant().unwrap().template.name().to_owned())
    };
    assert_eq!(first_kernels(2048, 1000), ["sort", "scatter"]);
    assert_eq!(first_kernels(2048, 100), ["sort_quantize", "gemm"]);
    assert_eq!(first_kernels(512, 1000), ["sort_quantize", "gemm"]);
}

#[test]
fn a_remembered_layer_is_planned_as_a_new_one() {
    let (experts, one) = (mlp(E4m3fn, &[8], 256, 128), imaginary(Fp32, &[1]));
    let [wide, tall] = [128, 256].map(|channels| imaginary(Fp32, &[8, channels]));
    let new = |experts, shared| Layer::new(experts, shared).unwrap();
    // Each differs from another in one thing.
    let layers = [
        new(experts, None),
        new(mlp(E4m3fn, &[8], 256, 128), None),
        new(experts.activation(crate::Activation::Gelu), None),
        new(experts.biases(wide, wide, tall), None),
        new(experts.static_scales(one, one), None),
        new(experts, Some(mlp(Bf16, &[], 256, 64))),
        new(experts, None).part_of(0, 16).unwrap(),
        new(experts, None).part_of(8, 16).unwrap(),
    ];
    let (weight, bias) = (imaginary(Bf16, &[8, 256]), imaginary(Fp32, &[8]));
    let (router, ids) = (Router::new(Scoring::Softmax, 2), given(5, 2));
    let routers = [
        router,
        Router::new(Scoring::Sigmoid, 2),
        Router::new(Scoring::Softmax, 3),
        router.bias(bias),
        router.groups(2, 1),
        router.groups(2, 2),
        router.renormalize(true),
        router.scale(2.0),
    ];
    let mut routings = Vec::from_iter(routers.map(|it| Routing::gate(weight, None, it)));
    routings.extend([
        Routing::gate(weight, Some(bias), router),
        ids,
        given(5, 2),
        ids.unweighted(),
    ]);
    routings.extend([ids.scale(2.0), ids.expert_map(imaginary(Int32, &[8])), ids.masked(one)]);
    let tokens = [(); 3].map(|()| Operand::from(imaginary(Bf16, &[5, 256])));
    let rooms = [1 << 20, 1 << 20, 100].map(|bytes| imaginary(Uint8, &[bytes]));

    let rng = &mut fastrand::Rng::with_seed(0);
    let stream = crate::Stream::new(&crate::Device::imaginary("sm_90a").unwrap()).unwrap();
    let mut chosen = [0; 5];
    for _ in 0..4000 {
        chosen[rng.usize(..5)] = rng.usize(..);
        let (layer, routing) =
            (layers[chosen[0] % layers.len()], routings[chosen[1] % routings.len()]);
        let (x, out, room) = (tokens[chosen[2] % 3], tokens[chosen[3] % 3], rooms[chosen[4] % 3]);
        let plan = |work: &mut Work| layer.plan(work, x, &routing, out, room);
        let remembered =
            Work::remembered(&stream, |key| layer.describe(key, [&x, &out], &routing, &room), plan);
        let new = Work::planned(&stream, plan).map(|work| work.steps.into());
        assert_eq!(launches_of(new), launches_of(remembered));
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn the_workspace_serves_fewer_tokens_and_stays_near_the_intermediates(
        (tokens, top_k, experts) in (1..9000usize, 1..17usize, 16..257usize),
        (hidden, inner) in (128..1024usize, 16..512usize).prop_map(|(a, b)| (8 * a, 8 * b)),
        (is_fp8, has_shared, fewer) in (any::<bool>(), any::<bool>(), 0.0..=1.0f64),
    ) {
        let dtype = if is_fp8 { E4m3fn } else { Bf16 };
        let layer = Layer::new(mlp(dtype, &[experts], hidden, inner), has_shared.then(|| mlp(dtype, &[], hidden, inner))).unwrap();
        let bytes = layer.workspace_bytes(tokens, top_k).unwrap();
        let rows = tokens * (top_k + usize::from(has_shared));
        let intermediates = rows * ((hidden + inner) * dtype.size() + 2 * hidden) + 4 * experts;
        prop_assert!(bytes as f64 <= 1.25 * intermediates as f64);

        let fewer = (tokens as f64 * fewer) as usize;
        let planned = plan(&layer, imaginary(Bf16, &[fewer, hidden]), &given(fewer, top_k), imaginary(Uint8, &[bytes]));
        prop_assert!(planned.is_ok(), "{planned:?}");
    }
}
