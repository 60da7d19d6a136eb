//! `warpsmith bench throughput`.

use serde_json::json;

use crate::{
    Deadlines,
    bench::throughput::{self, Timing},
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
    #[arg(long, default_value_t = 4096, value_parser = from_one_to(1 << 16))]
    tokens: usize,
    /// Channels of a token.
    #[arg(long, default_value_t = 7168, value_parser = from_one_to(1 << 16))]
    hidden: usize,
    /// Of all ranks.
    #[arg(long, default_value_t = 256, value_parser = from_one_to(1024))]
    experts: usize,
    /// Experts for each token.
    #[arg(long, default_value_t = 8, value_parser = from_one_to(32))]
    top_k: usize,
    /// The most multiprocessors for a rank to use.
    #[arg(long, value_parser = from_one_to(1024))]
    sms: Option<usize>,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let Arguments { tokens, hidden, experts, top_k, sms, .. } = *arguments;
    let sizes = || {
        require!(top_k <= experts, "--top-k", "must be at most the {experts} experts");
        Ok(Options { sms, ..Options::new(experts, top_k, hidden, tokens) })
    };
    let sizes = sizes()?;
    arguments.ranks.run(Deadlines::default(), |group, stream| {
        let timings = throughput::run(group, stream, sizes)?;
        let largest = timings.iter().map(|it| it.bytes).fold(1, usize::max);
        let copy_rate = throughput::copy_rate(group, stream, largest.min(1 << 30))?;
        let row = |&Timing { call, microseconds, bytes }: &Timing| {
            let rate = bytes as f64 / microseconds;
            let (megabytes, share) = (bytes as f64 / 1e6, rate / copy_rate);
            format!("{call:<16} {microseconds:>8.1} {megabytes:>8.1} {:>8.0} {share:>10.2}", rate / 1e3)
        };
        let lines = [
            format!("on {}", describe(group)),
            format!("one GPU copies {:.0} GB/s; the rest is of all ranks together", copy_rate / 1e3),
            format!("{:<16} {:>8} {:>8} {:>8} {:>10}", "call", "us", "MB", "GB/s", "of a copy"),
        ];
        let json = json!({
            "device": group.device().to_string(), "ranks": group.size(), "shares_gpu": group.sharers() > 1,
            "copy_bytes_per_microsecond": copy_rate, "timings": timings,
        });
        Ok(Report::new(lines.into_iter().chain(timings.iter().map(row)), json))
    })
}
