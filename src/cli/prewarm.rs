//! `warpsmith prewarm`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use serde_json::json;

use super::{
    Report, note,
    options::{JobsOption, from_one_to, platform},
    progress,
};
use crate::{
    Error, Result, Target,
    check::{Failure, Outcome},
    jit::{Builder, Built, Origin, Variant},
    model::MoeModel,
    parallel,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A Hugging Face config.json, or the folder that holds it.
    #[arg(long, value_name = "CONFIG")]
    model: PathBuf,
    /// The architectures to compile for.
    #[arg(long, value_delimiter = ',', default_value = "sm_90a")]
    target: Vec<Target>,
    /// The most tokens that one call will have.
    #[arg(long, value_name = "N", default_value_t = 8192, value_parser = from_one_to(1 << 24))]
    max_tokens: usize,
    #[command(flatten)]
    jobs: JobsOption,
    /// Also write each variant's source and binary into this folder.
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let started = Instant::now();
    let model = MoeModel::read(&arguments.model)?;
    let mut jobs: Vec<(Target, Variant)> = Vec::new();
    for &target in arguments.target.iter().collect::<indexmap::IndexSet<_>>() {
        let variants = model.variants(target, arguments.max_tokens).map_err(|error| {
            Error::file(&arguments.model, format!("describes a layer that cannot run: {error}"))
        })?;
        jobs.extend(variants.into_iter().map(|variant| (target, variant)));
    }
    if let Some(folder) = &arguments.dump {
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    }

    let bar = progress(jobs.len());
    let outcomes = parallel::map(&jobs, arguments.jobs.count(), |(target, variant)| {
        let outcome = build(variant, *target, arguments.dump.as_deref());
        bar.inc(1);
        outcome
    });
    bar.finish_and_clear();

    // A missing compiler fails every variant in the same words.
    let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let messages: indexmap::IndexSet<String> =
        failures.clone().map(|failure| format!("error: {failure}")).collect();
    messages.into_iter().for_each(note);
    let (all, failed) = (jobs.len(), failures.count());
    let cached = outcomes.iter().filter(|outcome| matches!(outcome, Ok(Origin::Disk))).count();
    let compiled = all - cached - failed;
    let line = format!(
        "{all} variants: {compiled} compiled, {cached} cached, {failed} failed, in {:.2} s",
        started.elapsed().as_secs_f64()
    );
    let json = json!({ "variants": all, "compiled": compiled, "cached": cached, "failed": failed });
    Ok(Report::new([line], json).succeeded_if(failed == 0))
}

fn build(variant: &Variant, target: Target, dump_folder: Option<&Path>) -> Outcome<Origin> {
    let built = Builder::shared().build(&variant.bind()?, platform(target))?;
    if let Some(folder) = dump_folder {
        dump(&built, target, folder)?;
    }
    match built.origin {
        // A running job can do without the cache, but filling it is all that this command is for.
        Origin::Compiler { stored: false } => {
            Err(Failure::Wrong("the cache cannot be written".into()))
        }
        origin => Ok(origin),
    }
}

fn dump(built: &Built, target: Target, folder: &Path) -> Result<()> {
    let made = &built.entry.description;
    let stem = format!("{}-{}-{:.12}", made.kernel, made.target, made.id);
    [
        ("cu", built.source.listing().as_bytes()),
        (if target.is_amd() { "hsaco" } else { "cubin" }, &built.entry.binary),
    ]
    .into_iter()
    .try_for_each(|(extension, bytes)| {
        let path = folder.join(&stem).with_extension(extension);
        fs::write(&path, bytes).map_err(|error| Error::file(path, error))
    })
}
