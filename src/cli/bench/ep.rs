//! `warpsmith bench ep`.

use serde_json::json;

use crate::{
    Deadlines,
    bench::ep,
    check::Outcome,
    cli::{
        Report,
        options::{RanksOption, describe, from_one_to},
    },
    ep::Options,
    error::require,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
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

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let Arguments { tokens, hidden, experts, top_k, capacity, .. } = *arguments;
    let options = || {
        require!(top_k <= experts, "--top-k", "must be at most the {experts} experts");
        Ok(Options { capacity, ..Options::new(experts, top_k, hidden, tokens) })
    };
    let options = options()?;
    arguments.ranks.run(Deadlines::default(), |group, stream| {
        let (timings, bytes) = ep::run(group, stream, options, arguments.dtype == "fp8")?;
        let row = |it: &ep::Timing| {
            let share = it.crossing_bytes as f64 / it.crossing_bytes_by_slot.max(1) as f64;
            let (speed, all_to_all) = (it.row_bytes as f64 / it.microseconds / 1e3, it.crossing_bytes as f64 / 1e6);
            format!("{:<18} {:>8.1} {speed:>10.0} {all_to_all:>12.2} {share:>18.2}", it.call, it.microseconds)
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
