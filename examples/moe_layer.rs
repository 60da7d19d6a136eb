//! DeepSeek-V3's MoE layer with random FP8 weights and 32 of its 256 experts, eagerly and as a graph.

use std::time::Instant;

use warpsmith::{
    DType, Device, Operand, Result, Stream, Tensor,
    moe::{Layer, Mlp, Router, Routing, Scoring},
};

const TOKENS: usize = 128;
const HIDDEN: usize = 7168;
const INTERMEDIATE: usize = 2048;
const EXPERTS: usize = 32;
const TOP_K: usize = 8;

/// One projection, as a checkpoint stores it.
struct Projection {
    values: Tensor,
    scales: Tensor,
}

impl Projection {
    fn random(stream: &Stream, lead: &[usize], rows: usize, columns: usize) -> Result<Self> {
        let shape = [lead, &[rows, columns]].concat();
        let mut bytes = vec![0; shape.iter().product()];
        fastrand::fill(&mut bytes);
        // Without the exponent's top bit, and odd, these are small numbers in both FP8 formats.
        bytes.iter_mut().for_each(|byte| *byte = *byte & 0xbf | 1);
        let values = Tensor::zeros(stream, stream.device().fp8(), &shape)?;
        values.write_bytes(stream, &bytes)?;

        let blocks = [lead, &[rows / 128, columns / 128]].concat();
        let scales = vec![0.02; blocks.iter().product()];
        Ok(Self { values, scales: Tensor::from_values(stream, DType::Fp32, &blocks, &scales)? })
    }

    fn of_mlp(stream: &Stream, lead: &[usize]) -> Result<[Self; 3]> {
        let wide = || Self::random(stream, lead, INTERMEDIATE, HIDDEN);
        Ok([wide()?, wide()?, Self::random(stream, lead, HIDDEN, INTERMEDIATE)?])
    }
}

fn mlp(projections: &[Projection; 3]) -> Mlp<'_> {
    let [gate, up, down] =
        projections.each_ref().map(|part| Operand::scaled(&part.values, &part.scales));
    Mlp::new(gate, up, down)
}

fn uniform(stream: &Stream, dtype: DType, shape: &[usize], limit: f32) -> Result<Tensor> {
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|_| limit * (2.0 * fastrand::f32() - 1.0)).collect();
    Tensor::from_values(stream, dtype, shape, &values)
}

fn main() -> Result<()> {
    let stream = Stream::new(&Device::cuda(0).or_else(|_| Device::hip(0))?)?;
    let (experts, shared) =
        (Projection::of_mlp(&stream, &[EXPERTS])?, Projection::of_mlp(&stream, &[])?);
    let gate = uniform(&stream, DType::Bf16, &[EXPERTS, HIDDEN], 0.03)?;
    let bias = uniform(&stream, DType::Fp32, &[EXPERTS], 0.05)?;
    let x = uniform(&stream, DType::Bf16, &[TOKENS, HIDDEN], 1.0)?;
    let out = Tensor::zeros(&stream, DType::Bf16, &[TOKENS, HIDDEN])?;

    let layer = Layer::new(mlp(&experts), Some(mlp(&shared)))?;
    let router =
        Router::new(Scoring::Sigmoid, TOP_K).bias(&bias).groups(8, 4).renormalize(true).scale(2.5);
    let routing = Routing::gate(&gate, None, router);
    let workspace = Tensor::zeros(&stream, DType::Uint8, &[layer.workspace_bytes(TOKENS, TOP_K)?])?;
    let forward = || layer.run(&stream, &x, &routing, &out, &workspace);

    let started = Instant::now();
    forward()?;
    stream.synchronize()?;
    let stats = warpsmith::stats();
    println!(
        "first call: {:.1?}, {} kernels compiled, {} cached",
        started.elapsed(),
        stats.compiled,
        stats.cached
    );

    let graph = stream.capture(forward)?;
    let started = Instant::now();
    (0..100).try_for_each(|_| graph.replay(&stream))?;
    stream.synchronize()?;
    println!("{TOKENS} tokens on {}: {:.0?} a replay", stream.device(), started.elapsed() / 100);
    Ok(())
}
