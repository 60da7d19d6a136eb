//! `warpsmith bench ep` and `bench engram`.

use serde_json::json;

use super::{
    Report,
    options::{RanksOption, describe, from_one_to},
};
use crate::{
    DType, Deadlines,
    bench::{engram, ep},
    check::Outcome,
    engram::Memory,
    ep::Options,
    error::require,
};

#[derive(clap::Args)]
pub(super) struct EpArguments {
    #[command(flatten)]
    ranks: RanksOption,
    /// Of each rank.
    #[arg(long, default_value_t = 128, value_parser = from_one_to(1 << 16))]
    tokens: usize,
    /// Channels of a token.
    #[arg(long, default_value_t = 7168, value_parser = from_one_to(1 << 16))]
    hidden: usize,
    /// Of all ranks.
    #[arg(long, default_value_t = 288, value_parser = from_one_to(1024))]
    experts: usize,
    /// Experts for each token.
    #[arg(long, default_value_t = 8, value_parser = from_one_to(32))]
    top_k: usize,
    /// What dispatch delivers.
    #[arg(long, default_value = "fp8", value_parser = ["fp8", "bf16"])]
    dtype: String,
    /// Time the contiguous form, with room for so many rows on a rank.
    #[arg(long, value_name = "ROWS")]
    capacity: Option<usize>,
}

pub(super) fn run_ep(arguments: &EpArguments) -> Outcome<Report> {
    let EpArguments { tokens, hidden, experts, top_k, capacity, .. } = *arguments;
    let options = || {
        require!(top_k <= experts, "--top-k", "must be at most the {experts} experts");
        Ok(Options { capacity, ..Options::new(experts, top_k, hidden, tokens) })
    };
    let options = options()?;
    arguments.ranks.run(Deadlines::default(), |group, stream| {
        let (timings, bytes) = ep::run(group, stream, options, arguments.dtype == "fp8")?;
        let row = |it: &ep::Timing| {
            let share = it.crossing_bytes as f64 / it.crossing_bytes_by_slot.max(1) as f64;
            let (speed, crossing) = (it.row_bytes as f64 / it.microseconds / 1e3, it.crossing_bytes as f64 / 1e6);
            format!("{:<18} {:>8.1} {speed:>10.0} {crossing:>12.2} {share:>18.2}", it.call, it.microseconds)
        };
        let lines = [
            format!("on {}", describe(group)),
            format!("{:.1} MB of buffers on each rank; the rest is of all ranks together", bytes as f64 / 1e6),
            format!("{:<18} {:>8} {:>10} {:>12} {:>18}", "call", "us", "rows GB/s", "crossing MB", "of a copy per slot"),
        ];
        let json = json!({
            "device": group.device().to_string(), "ranks": group.size(), "shares_gpu": group.sharers() > 1,
            "buffer_bytes": bytes, "timings": timings,
        });
        Ok(Report::new(lines.into_iter().chain(timings.iter().map(row)), json))
    })
}

#[derive(clap::Args)]
pub(super) struct EngramArguments {
    #[command(flatten)]
    ranks: RanksOption,
    /// Rows of the table on each rank.
    #[arg(long, value_name = "N", default_value_t = 524_288, value_parser = from_one_to(1 << 30))]
    num_entries: usize,
    /// Elements of a row.
    #[arg(long, default_value_t = 128, value_parser = from_one_to(1 << 16))]
    hidden: usize,
    /// Tokens that each rank fetches for.
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = from_one_to(1 << 20))]
    num_tokens: usize,
    /// Rows for each token.
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = from_one_to(1024))]
    num_entries_per_token: usize,
    /// FP8 rows with scales, in place of bf16.
    #[arg(long)]
    use_fp8: bool,
    /// Where the table lies.
    #[arg(long, value_delimiter = ',', default_value = "host,gpu", value_parser = ["host", "gpu"])]
    memory: Vec<String>,
}

pub(super) fn run_engram(arguments: &EngramArguments) -> Outcome<Report> {
    let size = engram::Size {
        dtype: if arguments.use_fp8 { DType::E4m3fn } else { DType::Bf16 },
        rows: arguments.num_entries,
        hidden: arguments.hidden,
        tokens: arguments.num_tokens,
        entries: arguments.num_entries_per_token,
    };
    let fits = || {
        require!(
            size.tokens * size.entries * size.hidden <= 1 << 31,
            "--num-tokens",
            "makes a fetch of over 2^31 elements"
        );
        Ok(())
    };
    fits()?;
    arguments.ranks.run(Deadlines::default(), |group, stream| {
        let time = |name: &String| engram::run(group, stream, size, if name == "host" { Memory::Host } else { Memory::Gpu });
        let timings = arguments.memory.iter().map(time).collect::<Outcome<Vec<_>>>()?;
        let row = |it: &engram::Timing| {
            let [speed, rate] = [it.row_bytes as f64 / 1e3, it.rows as f64].map(|count| count / it.microseconds);
            let crossing = it.crossing_bytes as f64 / 1e6;
            format!("{:<6} {:>8.1} {speed:>8.1} {rate:>9.1} {crossing:>12.2}", it.memory, it.microseconds)
        };
        let lines = [
            format!("on {}", describe(group)),
            format!("{:<6} {:>8} {:>8} {:>9} {:>12}", "memory", "us", "GB/s", "Mrows/s", "crossing MB"),
        ];
        let json = json!({
            "device": group.device().to_string(), "ranks": group.size(), "shares_gpu": group.sharers() > 1,
            "timings": timings,
        });
        Ok(Report::new(lines.into_iter().chain(timings.iter().map(row)), json))
    })
}
