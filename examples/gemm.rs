//! A block-scaled FP8 product: quantise the activations, multiply, and compare with the host.

use warpsmith::{DType, Device, Gemm, Operand, Result, Stream, Tensor, quantize};

const M: usize = 48;
const N: usize = 256;
const K: usize = 512;

fn main() -> Result<()> {
    let stream = Stream::new(
        &Device::cuda(0).or_else(|_| Device::hip(0)).or_else(|_| Device::emulator("sm_90a"))?,
    )?;
    let fp8 = stream.device().fp8();
    let wave = |count: usize, rate: f64| -> Vec<f64> {
        (0..count).map(|i| (i as f64 * rate).sin()).collect()
    };

    // Weights as a checkpoint holds them: FP8 values, and a scale for each 128x128 block.
    let b = Tensor::from_values(&stream, fp8, &[N, K], &wave(N * K, 0.37))?;
    let b_scales = Tensor::from_values(&stream, DType::Fp32, &[N / 128, K / 128], &[0.5; 8])?;

    // Activations get a scale for each 1x128 block. Column-major scales are the fastest.
    let x = Tensor::from_values(&stream, DType::Bf16, &[M, K], &wave(M * K, 0.37))?;
    let a = Tensor::zeros(&stream, fp8, &[M, K])?;
    let a_scales = Tensor::zeros(&stream, DType::Fp32, &[K / 128, M])?;
    let a = Operand::scaled(&a, a_scales.view().transposed());
    quantize(&stream, &x, a)?;

    let out = Tensor::zeros(&stream, DType::Bf16, &[M, N])?;
    Gemm::new(a, Operand::scaled(&b, &b_scales), &out).run(&stream)?;

    let (x, b) = (x.to_values(&stream)?, b.to_values(&stream)?);
    let expected: f64 = x[..K].iter().zip(&b).map(|(x, b)| x * b * 0.5).sum();
    println!(
        "out[0, 0] is {}; without quantising x it is {expected:.1}",
        out.to_values(&stream)?[0]
    );
    Ok(())
}
