//! `warpsmith bench`.

mod collective;
mod engram;
mod ep;
mod gemm;
mod jit;
mod mlp;
mod moe;
mod norm;
mod throughput;
mod tilings;

use serde_json::json;

use super::Report;
use crate::{DType, Stream, check::Outcome};

const MAX_SIZE: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub(super) enum Benchmark {
    /// Cold compiles and warm cache reads of GEMM variants. Needs no GPU.
    Jit(jit::Arguments),
    /// Dense and grouped GEMMs; DeepSeek-V3's shapes unless --m, --n and --k are given.
    Gemm(gemm::Arguments),
    /// How well the planner chooses tilings for random GEMMs.
    Tilings(tilings::Arguments),
    /// The MoE layer, on tokens that are already routed and quantised.
    Moe(moe::Arguments),
    /// A whole MLP layer over a sweep of batches, with a roofline.
    Mlp(mlp::Arguments),
    /// Dispatch and combine, with the bytes that cross between ranks.
    Ep(ep::Arguments),
    /// The high-throughput dispatch and combine, beside a plain copy.
    Throughput(throughput::Arguments),
    /// Fetches from a table that is sharded over the ranks.
    Engram(engram::Arguments),
    /// All-reduce or all-gather over a sweep of sizes, with a tuner.
    Collective(collective::Arguments),
    /// The all-reduce with a residual add, RMSNorm and FP8 cast, beside its parts.
    Norm(norm::Arguments),
}

fn operand_type(text: &str) -> Result<DType, &'static str> {
    let dtype = text
        .parse()
        .ok()
        .filter(|dtype| matches!(dtype, DType::Bf16 | DType::Fp16 | DType::E4m3fn));
    dtype.ok_or("it must be bf16, fp16 or fp8")
}

fn depth(text: &str) -> Result<usize, String> {
    let depth = text
        .parse::<usize>()
        .ok()
        .filter(|&depth| depth.is_multiple_of(8) && (8..=MAX_SIZE as usize).contains(&depth));
    depth.ok_or(format!("it must be a multiple of 8 from 8 to {MAX_SIZE}"))
}

pub(super) fn run(benchmark: &Benchmark) -> Outcome<Report> {
    match benchmark {
        Benchmark::Jit(arguments) => jit::run(arguments),
        Benchmark::Gemm(arguments) => gemm::run(arguments),
        Benchmark::Tilings(arguments) => tilings::run(arguments),
        Benchmark::Moe(arguments) => moe::run(arguments),
        Benchmark::Mlp(arguments) => mlp::run(arguments),
        Benchmark::Ep(arguments) => ep::run(arguments),
        Benchmark::Throughput(arguments) => throughput::run(arguments),
        Benchmark::Norm(arguments) => norm::run(arguments),
        Benchmark::Engram(arguments) => engram::run(arguments),
        Benchmark::Collective(arguments) => collective::run(arguments),
    }
}

fn table(
    stream: &Stream,
    heading: String,
    rows: impl Iterator<Item = String>,
    timings: serde_json::Value,
) -> Report {
    let device = stream.device().to_string();
    Report::new(
        [format!("on {device}"), heading].into_iter().chain(rows),
        json!({ "device": device, "timings": timings }),
    )
}
