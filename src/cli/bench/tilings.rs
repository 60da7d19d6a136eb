//! `warpsmith bench tilings`.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Error, Stream, Target,
    bench::tilings::{
        Fixture, Timing,
        draw::{self, Family},
        fit, tilings_of,
    },
    check::{Machine, Outcome},
    cli::{
        Report,
        options::{DeviceOption, from_one_to},
        progress,
    },
    error::require,
    ops::gemm::cost::{Constants, FITTED},
};

const MAX_SHAPES: u64 = 1000;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    device: DeviceOption,
    /// Draws the shapes and their batches [default: a new one]
    #[arg(long)]
    seed: Option<u32>,
    /// How many shapes of weights to draw. Eighteen have every kind of GEMM.
    #[arg(long, default_value_t = 18, value_parser = from_one_to(MAX_SHAPES))]
    shapes: usize,
    /// How many tilings to time beside the planner's.
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = from_one_to(1000))]
    alternatives: usize,
    /// Time nothing, and fit the cost model to what runs on Hopper have printed with --json.
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["seed", "shapes", "alternatives"])]
    fit: Vec<PathBuf>,
}

/// What `--json` prints.
#[derive(Deserialize, Serialize)]
struct Run {
    device: String,
    sms: usize,
    seed: u32,
    shapes: usize,
    timings: Vec<Timing>,
}

fn families(machine: Machine, seed: u32, shapes: usize) -> Vec<Family> {
    let rng = &mut Rng::with_seed(seed.into());
    (0..shapes).map(|index| draw::family(machine, rng, index)).collect()
}

fn time(stream: &Stream, family: &Family, alternatives: usize) -> Outcome<Vec<Timing>> {
    let (shape, rng) = (&family.shape, &mut Rng::with_seed(family.shape.n as u64));
    let tilings = Vec::from_iter(family.tokens.iter().map(|&tokens| {
        tilings_of(shape, family.rows_per_group(tokens), stream.sms(), alternatives, rng)
    }));
    let variants =
        indexmap::IndexSet::<_>::from_iter(tilings.iter().flatten().map(|it| it.variant(shape)));
    stream.device().kernels().get(stream.device().backend(), variants.iter())?;
    let (fixture, mut timings) = (Fixture::new(stream, rng, family)?, Vec::new());
    for (&tokens, tilings) in family.tokens.iter().zip(&tilings) {
        timings.extend(fixture.time(stream, rng, tokens, tilings)?);
    }
    Ok(timings)
}

fn judge(samples: &[fit::Sample], constants: &Constants) -> [String; 2] {
    let [errors, losses] = fit::errors_and_losses(samples, constants).map(|shares| {
        let at = |share: f32| {
            100.0 * shares.get((share * (shares.len() as f32 - 1.0)) as usize).unwrap_or(&0.0)
        };
        format!(
            "median {:.1}%, nine in ten within {:.1}%, most {:.1}%, of {}",
            at(0.5),
            at(0.9),
            at(1.0),
            shares.len()
        )
    });
    [
        format!("the cost model's error: {errors}"),
        format!("the planner's loss to the fastest tiling: {losses}"),
    ]
}

fn read(path: &Path) -> crate::Result<Vec<fit::Sample>> {
    let refuse = |why: String| Error::argument("--fit", format!("{}: {why}", path.display()));
    let bytes = std::fs::read(path).map_err(|error| refuse(error.to_string()))?;
    let run: Run = serde_json::from_slice(&bytes).map_err(|error| refuse(error.to_string()))?;
    let families =
        families(Machine::new(Target::Sm90a), run.seed, run.shapes.min(MAX_SHAPES as usize));
    let samples = fit::samples(&families, &run.timings, run.sms.clamp(1, 1024));
    require!(!samples.is_empty(), "--fit", "{}: has no timing of Hopper's tilings", path.display());
    Ok(samples)
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    if !arguments.fit.is_empty() {
        let samples = arguments.fit.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
        let samples = Vec::from_iter(samples.into_iter().flatten());
        let fitted = fit::fit(&samples, &FITTED);
        let [[before, _], [after, _]] = [&FITTED, &fitted].map(|it| judge(&samples, it));
        let constants = format!("{fitted:#?}");
        let lines = [format!("before, {before}"), format!("after, {after}"), constants.clone()];
        return Ok(Report::new(lines, json!({ "constants": constants })));
    }
    let (stream, seed) =
        (arguments.device.stream()?, arguments.seed.unwrap_or_else(|| fastrand::u32(..)));
    let families = families(Machine::of(&stream), seed, arguments.shapes);
    let mut timings = Vec::new();
    for family in progress(families.len()).bar.wrap_iter(families.iter()) {
        timings.extend(time(&stream, family, arguments.alternatives)?);
    }
    let (device, sms) = (stream.device().to_string(), stream.sms());
    let lines = [format!("on {device}, with the seed {seed}")].into_iter();
    let lines = lines.chain(judge(&fit::samples(&families, &timings, sms), &FITTED));
    Ok(Report::new(lines, json!(Run { device, sms, seed, shapes: arguments.shapes, timings })))
}
