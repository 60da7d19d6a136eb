//! `warpsmith bench moe`.

use serde_json::json;

use super::{MAX_SIZE, depth, operand_type, table};
use crate::{
    DType,
    bench::moe,
    check::Outcome,
    cli::{
        Report,
        options::{DeviceOption, from_one_to},
    },
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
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

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let Arguments { dtype, experts, top_k, hidden, intermediate, .. } = *arguments;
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
