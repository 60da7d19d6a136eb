//! `warpsmith bench`.

use serde_json::json;

use super::{
    Report, bench_collective, bench_ep, bench_mlp,
    options::{DeviceOption, from_one_to, platform},
    progress,
};
use crate::{
    DType, Result, Stream, Target,
    bench::{gemm, jit, moe},
    check::{Machine, Outcome},
    error::require,
    ops::gemm::{
        activation::Curve,
        problem::{Grouping, Scaling, Shape},
    },
};

pub(super) const MAX_SIZE: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub(super) enum Benchmark {
    /// Cold compiles and warm cache reads of GEMM variants. Needs no GPU.
    Jit {
        /// The architecture to compile for.
        #[arg(long, default_value = "sm_90a")]
        target: Target,
        /// Other entries to put in the cache before it is read.
        #[arg(long, value_name = "N", value_parser = from_one_to(MAX_SIZE))]
        entries: Option<usize>,
    },
    /// Dense and grouped products; DeepSeek-V3's shapes unless --m, --n and --k are given.
    Gemm(GemmArguments),
    /// The MoE layer, on tokens that are already routed and quantised.
    Moe(MoeArguments),
    /// A whole MLP layer over a sweep of batches, with a roofline.
    Mlp(bench_mlp::Arguments),
    /// Dispatch and combine, with the bytes that cross between ranks.
    Ep(bench_ep::EpArguments),
    /// Fetches from a table that is sharded over the ranks.
    Engram(bench_ep::EngramArguments),
    /// All-reduce or all-gather over a sweep of sizes, with a tuner.
    Collective(bench_collective::Arguments),
}

#[derive(clap::Args)]
pub(super) struct GemmArguments {
    #[command(flatten)]
    device: DeviceOption,
    /// bf16, fp16, or fp8 with block scales.
    #[arg(long, default_value = "fp8", value_parser = operand_type)]
    dtype: DType,
    /// Rows, of each group if there are groups.
    #[arg(long, value_delimiter = ',', requires_all = ["n", "k"], value_parser = from_one_to(MAX_SIZE))]
    m: Vec<usize>,
    /// Output channels.
    #[arg(long, requires = "m", value_parser = from_one_to(MAX_SIZE))]
    n: Option<usize>,
    /// Depth.
    #[arg(long, requires = "m", value_parser = depth)]
    k: Option<usize>,
    /// Groups, given by their ends, of uneven sizes that average --m.
    #[arg(long, requires = "m", value_parser = from_one_to(1024))]
    groups: Option<usize>,
    /// A gated product with a result of the operands' type, as in an expert's first half.
    #[arg(long, requires = "m")]
    gated: bool,
    /// MXFP4 weights. With --dtype fp8 they need sm_100a or gfx950.
    #[arg(long, requires = "m")]
    mxfp4: bool,
    /// One scale for each FP8 tensor, in place of block scales.
    #[arg(long, requires = "m")]
    per_tensor: bool,
    /// Add a bias to each output channel.
    #[arg(long, requires = "m")]
    biased: bool,
    /// Also time this many other tilings, to see how well the planner chooses.
    #[arg(long, value_name = "N", default_value_t = 0)]
    alternatives: usize,
}

#[derive(clap::Args)]
pub(super) struct MoeArguments {
    #[command(flatten)]
    device: DeviceOption,
    /// Of the weights: bf16, fp16, or fp8 with block scales.
    #[arg(long, default_value = "fp8", value_parser = operand_type)]
    dtype: DType,
    /// Token counts to time.
    #[arg(long, value_delimiter = ',', default_value = "1,16,128,512,4096", value_parser = from_one_to(MAX_SIZE))]
    tokens: Vec<usize>,
    /// Experts on the GPU.
    #[arg(long, default_value_t = 32, value_parser = from_one_to(1024))]
    experts: usize,
    /// Experts for each token.
    #[arg(long, default_value_t = 8, value_parser = from_one_to(32))]
    top_k: usize,
    /// Channels of a token.
    #[arg(long, default_value_t = 7168, value_parser = depth)]
    hidden: usize,
    /// Channels inside an expert.
    #[arg(long, default_value_t = 2048, value_parser = depth)]
    intermediate: usize,
}

fn operand_type(text: &str) -> Result<DType, &'static str> {
    let dtype = text
        .parse()
        .ok()
        .filter(|dtype| matches!(dtype, DType::Bf16 | DType::Fp16 | DType::E4m3fn));
    dtype.ok_or("it must be bf16, fp16 or fp8")
}

pub(super) fn depth(text: &str) -> Result<usize, String> {
    let depth = text
        .parse::<usize>()
        .ok()
        .filter(|&depth| depth.is_multiple_of(8) && (8..=MAX_SIZE as usize).contains(&depth));
    depth.ok_or(format!("it must be a multiple of 8 from 8 to {MAX_SIZE}"))
}

pub(super) fn run(benchmark: &Benchmark) -> Outcome<Report> {
    match benchmark {
        Benchmark::Jit { target, entries } => run_jit(*target, entries.unwrap_or(0)),
        Benchmark::Gemm(arguments) => run_gemm(arguments),
        Benchmark::Moe(arguments) => run_moe(arguments),
        Benchmark::Mlp(arguments) => bench_mlp::run(arguments),
        Benchmark::Ep(arguments) => bench_ep::run_ep(arguments),
        Benchmark::Engram(arguments) => bench_ep::run_engram(arguments),
        Benchmark::Collective(arguments) => bench_collective::run(arguments),
    }
}

fn run_jit(target: Target, entries: usize) -> Outcome<Report> {
    let timing = jit::run(platform(target), entries)?;
    let lines = [
        format!(
            "{} block-scaled FP8 GEMM variants for {target}, {}, one thread",
            timing.variants, timing.compiler
        ),
        format!(
            "cold compile: median {:.0} ms, slowest {:.0} ms",
            timing.cold_median_ms, timing.cold_slowest_ms
        ),
        format!(
            "warm disk:    median {:.2} ms, slowest {:.2} ms",
            timing.warm_median_ms, timing.warm_slowest_ms
        ),
    ];
    Ok(Report::new(lines, json!(timing)))
}

impl GemmArguments {
    fn sizes(&self, machine: Machine) -> Result<Vec<gemm::Size>> {
        let (Some(n), Some(k)) = (self.n, self.k) else {
            return Ok(gemm::Size::usual(machine, self.dtype));
        };
        let (grouping, groups) =
            self.groups.map_or((Grouping::Dense, 1), |groups| (Grouping::Ends, groups));
        let size = |&m: &usize| {
            require!(groups * m <= 1 << 24, "--m", "times --groups may be at most 2^24");
            let mut size = gemm::Size::new(machine, self.dtype, grouping, [groups, m, n, k]);
            let shape = &mut size.shape;
            shape.biased = self.biased;
            if self.mxfp4 {
                require!(self.dtype != DType::Fp16, "--mxfp4", "needs --dtype bf16 or fp8");
                *shape = Shape { b_scaling: Scaling::Mxfp4, ..*shape }.settled();
                require!(shape.has_instruction(), "--mxfp4", "needs --dtype bf16 on this device");
            }
            if self.per_tensor {
                require!(self.dtype.is_fp8(), "--per-tensor", "needs --dtype fp8");
                shape.a_scaling = Scaling::Row;
                shape.b_scaling = if self.mxfp4 { Scaling::Mxfp4 } else { Scaling::Tensor };
            }
            if self.gated {
                (shape.gate, shape.out) = (Some(Curve::Silu), shape.dtype);
                let scaling = if self.per_tensor { Scaling::Tensor } else { Scaling::Block };
                shape.out_scaling = if self.dtype.is_fp8() { scaling } else { Scaling::None };
            }
            Ok(size)
        };
        self.m.iter().map(size).collect()
    }
}

fn run_gemm(arguments: &GemmArguments) -> Outcome<Report> {
    let stream = arguments.device.stream()?;
    let sizes = arguments.sizes(Machine::of(&stream))?;
    let mut timings = Vec::new();
    for size in progress(sizes.len()).bar.wrap_iter(sizes.into_iter()) {
        timings.extend(gemm::run(&stream, size, arguments.alternatives)?);
    }
    let heading =
        format!("{:<58} {:>6} {:>9} {:>8} {:>6}  tiling", "shape", "M", "us", "TFLOP/s", "TB/s");
    let rows = timings.iter().map(|timing| {
        let gemm::Timing { shape, m, microseconds, teraflops, terabytes_per_second, tiling, planned } = timing;
        let mark = if *planned { "" } else { " (alternative)" };
        format!("{shape:<58} {m:>6} {microseconds:>9.1} {teraflops:>8.0} {terabytes_per_second:>6.2}  {tiling}{mark}")
    });
    Ok(table(&stream, heading, rows, json!(timings)))
}

fn run_moe(arguments: &MoeArguments) -> Outcome<Report> {
    let MoeArguments { dtype, experts, top_k, hidden, intermediate, .. } = *arguments;
    let size = moe::Size { dtype, experts, top_k, hidden, intermediate };
    size.validate()?;
    let stream = arguments.device.stream()?;
    let timings = moe::run(&stream, size, &arguments.tokens)?;
    let heading = format!(
        "{:>7} {:>9} {:>8} {:>6} {:>13} {:>17}",
        "tokens", "us", "TFLOP/s", "TB/s", "workspace MB", "of intermediates"
    );
    let rows = timings.iter().map(|timing| {
        let moe::Timing { tokens, microseconds, teraflops, terabytes_per_second, .. } = timing;
        let (megabytes, share) = (timing.workspace_bytes as f64 / 1e6, timing.workspace_bytes as f64 / timing.intermediate_bytes as f64);
        format!("{tokens:>7} {microseconds:>9.1} {teraflops:>8.0} {terabytes_per_second:>6.2} {megabytes:>13.2} {share:>16.2}x")
    });
    Ok(table(&stream, heading, rows, json!(timings)))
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
