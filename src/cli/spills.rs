//! `warpsmith spills`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::{
    Report,
    options::{CompilerOptions, SettingsOption, platform},
    progress,
};
use crate::{
    Error, Result, Target,
    check::Outcome,
    compiler::Resources,
    error::require,
    kernel,
    model::manifest::{List, Options},
    parallel,
    template::{Bound, Home, Template},
};

const PROMISED: [Target; 4] = [Target::Sm90a, Target::Sm100a, Target::Gfx942, Target::Gfx950];

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Templates; or manifests, which end in .toml.
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The architectures to compile for [default: sm_90a,sm_100a,gfx942,gfx950].
    #[arg(long, value_delimiter = ',')]
    target: Vec<Target>,
    #[command(flatten)]
    settings: SettingsOption,
    #[command(flatten)]
    compilers: CompilerOptions,
}

type Job = (Target, Bound<'static>);

enum Verdict {
    Built(Resources),
    /// An autotuner would pass over this configuration, for that reason.
    TooLarge(Error),
    Failed(Error),
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let jobs = jobs(arguments)?;
    let (builder, bar) = (arguments.compilers.builder(), progress(jobs.len()));
    let verdicts = parallel::map(&jobs, arguments.compilers.jobs(), |(target, bound)| {
        let is_tuned = bound.template.header.autotune.is_some();
        let verdict = match kernel::check_block(bound, *target) {
            Err(why) if is_tuned => Verdict::TooLarge(why),
            // An op gives its own templates their threads.
            Err(why) if !matches!(bound.template.home, Home::BuiltIn) => Verdict::Failed(why),
            _ => builder
                .build(bound, platform(*target))
                .map_or_else(Verdict::Failed, |it| Verdict::Built(it.entry.description.resources)),
        };
        bar.step();
        verdict
    });
    bar.finish();
    Ok(report(&jobs, &verdicts))
}

fn jobs(arguments: &Arguments) -> Result<Vec<Job>> {
    let targets = if arguments.target.is_empty() { &PROMISED[..] } else { &arguments.target };
    let (manifests, templates): (Vec<_>, Vec<_>) =
        arguments.files.iter().partition(|path| path.extension().is_some_and(|it| it == "toml"));
    require!(
        !templates.is_empty() || arguments.settings.values.is_empty(),
        "--set",
        "applies to templates, and a manifest has its own parameters"
    );
    let (mut list, options) =
        (List::default(), Options { targets: targets.into(), ..Options::default() });
    manifests.into_iter().try_for_each(|path| list.add_manifest(path, &options))?;
    let mut jobs = list.into_jobs();
    for path in templates {
        jobs.extend(variants_of(path, &arguments.settings, targets)?);
    }
    require!(!jobs.is_empty(), "--target", "matches no kernel of these files");
    Ok(jobs)
}

/// Each configuration that the settings leave open, on each of `targets` that the template is for.
fn variants_of(path: &Path, settings: &SettingsOption, targets: &[Target]) -> Result<Vec<Job>> {
    // The command builds what it has listed, and ends.
    let template: &'static Template = Box::leak(Box::new(Template::open(path)?));
    let bound = template.bind(&settings.values)?;
    let named = || settings.values.iter().map(|it| it.0.as_str());
    let autotune = template.header.autotune.as_ref().filter(|it| it.is_left_open_by(named()));
    let bounds = autotune.map_or_else(|| vec![bound.clone()], |it| it.candidates(&bound));
    let suited = targets.iter().filter(|target| template.check_target(**target).is_ok());
    Ok(suited.flat_map(|&target| bounds.iter().map(move |it| (target, it.clone()))).collect())
}

fn report(jobs: &[Job], verdicts: &[Verdict]) -> Report {
    let (mut lines, mut variants) = (Vec::new(), Vec::new());
    let [mut spilling, mut failed] = [0, 0];
    for ((target, bound), verdict) in jobs.iter().zip(verdicts) {
        let (text, mut record) = match verdict {
            Verdict::Built(used @ Resources { registers, spill_bytes, .. }) => {
                spilling += usize::from(*spill_bytes > 0);
                let mark = if *spill_bytes > 0 { "SPILLS" } else { "spills" };
                (format!("{registers} registers, {mark} {spill_bytes} bytes"), json!(used))
            }
            Verdict::TooLarge(why) => {
                (format!("skipped: {why}"), json!({ "skipped": why.to_string() }))
            }
            Verdict::Failed(why) => {
                failed += 1;
                (format!("FAILED: {why}"), json!({ "error": why.to_string() }))
            }
        };
        let (name, parameters) = (bound.template.name(), bound.describe());
        lines.push(format!("{name} for {target} with {parameters}: {text}"));
        record["kernel"] = name.into();
        record["target"] = target.name().into();
        record["parameters"] = json!(bound.values);
        variants.push(record);
    }
    lines.push(format!("{} variants: {spilling} spill, {failed} failed", jobs.len()));
    let json = json!({ "spilling": spilling, "failed": failed, "variants": variants });
    Report::new(lines, json).succeeded_if(spilling + failed == 0)
}
