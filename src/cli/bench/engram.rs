//! `warpsmith bench engram`.

use serde_json::json;

use crate::{
    DType, Deadlines,
    bench::engram,
    check::Outcome,
    cli::{
        Report,
        options::{RanksOption, describe, from_one_to},
    },
    engram::Memory,
    error::require,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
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

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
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
            let all_to_all = it.crossing_bytes as f64 / 1e6;
            format!("{:<6} {:>8.1} {speed:>8.1} {rate:>9.1} {all_to_all:>12.2}", it.memory, it.microseconds)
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
