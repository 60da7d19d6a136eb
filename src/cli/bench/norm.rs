//! `warpsmith bench norm`.

use serde_json::json;

use crate::{
    Deadlines,
    bench::norm::{self, Timing},
    check::Outcome,
    cli::{
        Report,
        options::{RanksOption, describe, from_one_to},
    },
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    ranks: RanksOption,
    /// The counts to time, with commas between them.
    #[arg(long, value_delimiter = ',', value_parser = from_one_to(1 << 14))]
    #[arg(default_value = "1,2,3,4,8,13,16,32,37,64,100,128,256")]
    tokens: Vec<usize>,
    /// Channels of a token: a multiple of 128.
    #[arg(long, default_value_t = 7168, value_parser = from_one_to(1 << 14))]
    hidden: usize,
    /// Sum symmetric tensors.
    #[arg(long)]
    symmetric_memory: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let Arguments { tokens, hidden, symmetric_memory, .. } = arguments;
    arguments.ranks.run(Deadlines::default(), |group, stream| {
        let timings = norm::run(group, stream, *hidden, tokens, *symmetric_memory)?;
        let row = |&Timing { tokens, fused, parts }: &Timing| {
            format!("{tokens:>8} {fused:>10.1} {parts:>10.1} {:>8.2}", parts / fused)
        };
        let lines = [
            format!("on {}", describe(group)),
            format!("{:>8} {:>10} {:>10} {:>8}", "tokens", "fused us", "parts us", "ratio"),
        ];
        let json = json!({
            "device": group.device().to_string(), "ranks": group.size(), "shares_gpu": group.sharers() > 1,
            "timings": timings,
        });
        Ok(Report::new(lines.into_iter().chain(timings.iter().map(row)), json))
    })
}
