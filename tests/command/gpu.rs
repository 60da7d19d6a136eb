//! Serving from a bundle on a real GPU.

use std::{env, fs, process::Command, thread, time::Instant};

use warpsmith::{
    DType, Deadlines, Device, Error, Group, Model, Operand, Result, Stream, Tensor, TensorView,
    ep::{Exchange, Options},
    moe::{Layer, Mlp, Routing},
};

use crate::support::Machine;

const CONFIG: &str = "examples/deepseek-v3.json";
const MAX_TOKENS: usize = 8192;
const HIDDEN: usize = 7168;
const INTERMEDIATE: usize = 2048;
/// One rank's, of eight.
const EXPERTS: usize = 32;
const TOP_K: usize = 8;

/// `WARPSMITH_BUNDLES` may name a bundle from another machine; otherwise one is made here.
#[test]
#[ignore = "needs a Hopper GPU"]
fn a_bundle_serves_ten_thousand_token_counts_and_no_compiler_is_loaded() {
    if env::var_os("WARPSMITH_ON_MISS").is_some() {
        return serve().unwrap();
    }
    let machine = Machine::new();
    let bundle = env::var_os("WARPSMITH_BUNDLES").unwrap_or_else(|| {
        machine.json(&format!("prewarm --model @/{CONFIG} --ep 8 --bundle model.bundle"));
        machine.path("model.bundle").into()
    });
    // A process reads its variables once, so the serving is done by a new one.
    let status = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "a_bundle_serves_ten_thousand"])
        .env("WARPSMITH_BUNDLES", bundle)
        .env("WARPSMITH_ON_MISS", "error")
        .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        .env("WARPSMITH_CACHE_DIR", machine.path("empty"))
        .status();
    assert!(status.unwrap().success());
}

fn serve() -> Result<()> {
    let stream = Stream::new(&Device::cuda(0)?)?;
    let started = Instant::now();
    let loaded = Model::open(CONFIG)?.sharded(8, 1)?.preload(stream.device(), MAX_TOKENS)?;
    println!("{loaded} kernels were loaded on {} in {:.1?}", stream.device(), started.elapsed());

    let rng = &mut fastrand::Rng::with_seed(1);
    let mut drawn = |dtype, shape: &[usize], draw: fn(&mut fastrand::Rng) -> f32| {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| draw(rng)).collect();
        Tensor::from_values(&stream, dtype, shape, &values)
    };
    let x = drawn(DType::Bf16, &[MAX_TOKENS + 64, HIDDEN], |rng| rng.f32() - 0.5)?;
    let ids = drawn(DType::Int32, &[MAX_TOKENS + 64, TOP_K], |rng| rng.u8(..32).into())?;
    let weights = drawn(DType::Fp32, &[MAX_TOKENS + 64, TOP_K], |rng| rng.f32())?;
    let sides = [[INTERMEDIATE, HIDDEN], [INTERMEDIATE, HIDDEN], [HIDDEN, INTERMEDIATE]];
    let mut matrices = Vec::new();
    for [rows, columns] in sides {
        // Without the exponent's top bit these are small numbers.
        let mut bytes = vec![0; EXPERTS * rows * columns];
        fastrand::Rng::with_seed(matrices.len() as u64).fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte &= 0xbf);
        let values = Tensor::zeros(&stream, DType::E4m3fn, &[EXPERTS, rows, columns])?;
        values.write_bytes(&stream, &bytes)?;
        let blocks = [EXPERTS, rows / 128, columns / 128];
        matrices.push((values, drawn(DType::Fp32, &blocks, |rng| 0.02 + 0.02 * rng.f32())?));
    }
    let mlp = |shared: bool| -> Result<Mlp<'_>> {
        let [gate, up, down] = [0, 1, 2].map(|index| {
            let (values, scales) = (matrices[index].0.view(), matrices[index].1.view());
            Ok(if shared {
                Operand::scaled(values.select(0)?, scales.select(0)?)
            } else {
                Operand::scaled(values, scales)
            })
        });
        Ok::<_, Error>(Mlp::new(gate?, up?, down?))
    };
    let layer = Layer::new(mlp(false)?, Some(mlp(true)?))?;
    let workspace =
        Tensor::zeros(&stream, DType::Uint8, &[layer.workspace_bytes(MAX_TOKENS, TOP_K)?])?;
    let out = Tensor::zeros(&stream, DType::Bf16, &[MAX_TOKENS + 64, HIDDEN])?;

    // The first row moves, and with it the alignment of every tensor.
    let call = |first: usize, tokens: usize| -> Result<()> {
        let [x, ids, weights, out] =
            [&x, &ids, &weights, &out].map(|it| it.view().slice(0, first..first + tokens));
        layer.run(&stream, x?, &Routing::given(ids?, weights?, None), out?, &workspace)
    };
    call(0, MAX_TOKENS)?;
    call(64, MAX_TOKENS)?;
    let expected = out.to_values(&stream)?;
    for round in 1..=10_000 {
        let (first, most) = (rng.usize(..64), MAX_TOKENS >> rng.u32(..12));
        call(first, rng.usize(1..=most))?;
        // A token's result hardly depends on the kernels that its batch has chosen.
        if round % 1000 == 0 {
            assert_near(&out.to_values(&stream)?, &expected);
        }
    }
    let tokens = [&x, &ids, &weights].map(|it| it.view());
    thread::scope(|scope| {
        let groups = Group::of_threads(&vec![stream.device().clone(); 8], Deadlines::default())?;
        let (layer, expected) = (&layer, &expected);
        let start = |group| scope.spawn(move || serve_as_a_rank(&group, layer, tokens, expected));
        Vec::from_iter(groups.into_iter().map(start))
            .into_iter()
            .try_for_each(|it| it.join().unwrap())
    })?;

    let stats = warpsmith::stats();
    assert_eq!((stats.cached, stats.misses, stats.compiled), (loaded as u64, 0, 0));
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("nvrtc"));
    let other = Layer::new(mlp(false)?, None)?;
    let routing = Routing::given(
        ids.view().slice(1, 0..4)?.slice(0, 0..1)?,
        weights.view().slice(1, 0..4)?.slice(0, 0..1)?,
        None,
    );
    let miss = other.run(
        &stream,
        x.view().slice(0, 0..1)?,
        &routing,
        out.view().slice(0, 0..1)?,
        &workspace,
    );
    assert!(matches!(&miss, Err(Error::Miss(why)) if why.contains("TOP_K (8, not 4)")), "{miss:?}");
    Ok(())
}

/// All the ids name experts of rank 0, so the results are those of one GPU.
fn serve_as_a_rank(
    group: &Group,
    layer: &Layer<'_>,
    all: [TensorView<'_>; 3],
    expected: &[f64],
) -> Result<()> {
    let stream = Stream::new(group.device())?;
    let own = 1000 * group.rank()..1018 * group.rank();
    let [x, ids, weights] = all.map(|it| it.slice(0, own.clone()));
    let (x, routing) = (x?, Routing::given(ids?, weights?, None));
    for is_fused in [true, false] {
        let options = Options::new(8 * EXPERTS, TOP_K, HIDDEN, 128).fused(is_fused);
        let exchange = Exchange::new(group, &stream, &options)?;
        let workspace =
            Tensor::zeros(&stream, DType::Uint8, &[layer.workspace_bytes_over(&exchange)?])?;
        let out = Tensor::zeros(&stream, DType::Bf16, &[own.len(), HIDDEN])?;
        layer.prepare(&stream, &exchange, None)?;
        layer.run_over(&stream, &exchange, x, &routing, &out, &workspace)?;
        stream.synchronize()?;
        assert_near(&out.to_values(&stream)?, &expected[own.start * HIDDEN..]);
    }
    group.check()
}

fn assert_near(got: &[f64], expected: &[f64]) {
    for (got, expected) in got.chunks(HIDDEN).zip(expected.chunks(HIDDEN)) {
        let error: f64 = got.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
        assert!(error < 1e-3 * expected.iter().map(|value| value * value).sum::<f64>());
    }
}
