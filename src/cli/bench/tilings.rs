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
    ops::gemm::cost::{Constants, FITTED, PLAIN_DENSE},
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
    /// Draw only plain dense GEMMs in bf16, which have constants of their own.
    #[arg(long)]
    dense: bool,
    /// Time nothing, and fit the cost model to what runs on Hopper have printed with --json.
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["seed", "shapes", "alternatives", "dense"])]
    fit: Vec<PathBuf>,
}

/// What `--json` prints.
#[derive(Deserialize, Serialize)]
struct Run {
    device: String,
    sms: usize,
    seed: u32,
    shapes: usize,
    #[serde(default)]
    dense: bool,
    timings: Vec<Timing>,
}

fn families(machine: Machine, seed: u32, shapes: usize, dense: bool) -> Vec<Family> {
    let rng = &mut Rng::with_seed(seed.into());
    (0..shapes).map(|index| draw::family(machine, rng, if dense { 0 } else { index })).collect()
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

fn judge(samples: &[fit::Sample], others: Option<&Constants>) -> [String; 2] {
    let [errors, losses] = fit::errors_and_losses(samples, others).map(|shares| {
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
    let families = families(
        Machine::new(Target::Sm90a),
        run.seed,
        run.shapes.min(MAX_SHAPES as usize),
        run.dense,
    );
    let samples = fit::samples(&families, &run.timings, run.sms.clamp(1, 1024));
    require!(!samples.is_empty(), "--fit", "{}: has no timing of Hopper's tilings", path.display());
    Ok(samples)
}

/// Each set of constants that the files have timings for.
fn refit(paths: &[PathBuf]) -> Outcome<Report> {
    let samples = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
    let (dense, others): (Vec<_>, Vec<_>) =
        samples.into_iter().flatten().partition(fit::Sample::is_plain_dense);
    let sets = [("FITTED", &FITTED, others), ("PLAIN_DENSE", &PLAIN_DENSE, dense)];
    let (mut lines, mut constants) = (Vec::new(), Vec::new());
    for (name, start, samples) in sets.into_iter().filter(|set| !set.2.is_empty()) {
        let fitted = fit::fit(&samples, start);
        let [[before, _], [after, _]] = [start, &fitted].map(|it| judge(&samples, Some(it)));
        lines.extend([format!("{name} before, {before}"), format!("{name} after, {after}")]);
        constants.push(format!("{name} = {fitted:#?}"));
    }
    let constants = constants.join("\n");
    lines.push(constants.clone());
    Ok(Report::new(lines, json!({ "constants": constants })))
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    if !arguments.fit.is_empty() {
        return refit(&arguments.fit);
    }
    let (stream, seed) =
        (arguments.device.stream()?, arguments.seed.unwrap_or_else(|| fastrand::u32(..)));
    let Arguments { shapes, dense, .. } = *arguments;
    let families = families(Machine::of(&stream), seed, shapes, dense);
    let mut timings = Vec::new();
    for family in progress(families.len()).bar.wrap_iter(families.iter()) {
        timings.extend(time(&stream, family, arguments.alternatives)?);
    }
    let (device, sms) = (stream.device().to_string(), stream.sms());
    let lines = [format!("on {device}, with the seed {seed}")].into_iter();
    let lines = lines.chain(judge(&fit::samples(&families, &timings, sms), None));
    Ok(Report::new(lines, json!(Run { device, sms, seed, shapes, dense, timings })))
}
