//! `warpsmith bench jit`.

use serde_json::json;

use super::MAX_SIZE;
use crate::{
    Target,
    bench::jit,
    check::Outcome,
    cli::{
        Report,
        options::{from_one_to, platform},
    },
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The architecture to compile for.
    #[arg(long, default_value = "sm_90a")]
    target: Target,
    /// Other entries to put in the cache before it is read.
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_SIZE))]
    entries: Option<usize>,
}

pub(super) fn run(&Arguments { target, entries }: &Arguments) -> Outcome<Report> {
    let timing = jit::run(platform(target), entries.unwrap_or(0))?;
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
