//! `warpsmith prewarm`.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Instant,
};

use serde_json::json;

use super::{
    Report, note,
    options::{CompilerOptions, from_one_to, platform},
    progress,
};
use crate::{
    Error, Model, Result, Target,
    cache::{Id, Maker, Wanted, bundle::Writer},
    check::{Failure, Outcome},
    device::sharing,
    jit::{Builder, Built, Origin, identify},
    model::{
        MAX_RANKS, MAX_TOKENS,
        manifest::{List, Options},
    },
    parallel,
    sync::locked,
    template::Bound,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Manifests that list models, GEMMs or single variants.
    #[arg(value_name = "MANIFEST.toml", required_unless_present = "model")]
    manifests: Vec<PathBuf>,
    /// A Hugging Face config.json, or the folder that holds it. May be repeated.
    #[arg(long, value_name = "CONFIG")]
    model: Vec<PathBuf>,
    /// Read each --model as this family, such as deepseek_v3, whatever its model_type.
    #[arg(long, value_name = "MODEL_TYPE", requires = "model")]
    family: Option<String>,
    /// The architectures to compile for [default: sm_90a].
    #[arg(long, value_delimiter = ',')]
    target: Vec<Target>,
    /// Ranks that share out the experts; a list builds for each [default: 1].
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = from_one_to(MAX_RANKS as u64))]
    ep: Vec<usize>,
    /// Ranks that share out each expert's channels; a list builds for each [default: 1].
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = from_one_to(MAX_RANKS as u64))]
    tp: Vec<usize>,
    /// Ranks on each node, for groups that have more [default: 8].
    #[arg(long, value_name = "N", value_parser = from_one_to(sharing::MAX_RANKS as u64))]
    node_size: Option<usize>,
    /// The most tokens that one rank brings to a call [default: 8192].
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_TOKENS as u64))]
    max_tokens: Option<usize>,
    /// Copies of experts that the ranks hold beside the model's own [default: 0].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1024))]
    redundant_experts: Option<u16>,
    /// Whether quantised weights take FP8 activations [default: only FP8 weights do].
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    fp8_activations: Option<bool>,
    /// NVFP4 weights take NVFP4 activations.
    #[arg(long)]
    fp4_activations: bool,
    /// Build for batch-invariant calls.
    #[arg(long)]
    batch_invariant: bool,
    #[command(flatten)]
    compilers: CompilerOptions,
    /// Also write the kernels into this one file, for WARPSMITH_BUNDLES.
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Also write each variant's source and binary into this folder.
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Keep these kernels when the cache is full.
    #[arg(long)]
    pin: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let started = Instant::now();
    let mut list = list(arguments)?;
    let (choices, jobs) = (std::mem::take(&mut list.choices), list.into_jobs());
    if jobs.is_empty() {
        return Err(Error::argument("--target", "matches no kernel of the manifest").into());
    }
    let bundle = arguments.bundle.as_deref().map(Writer::new).transpose()?.map(Mutex::new);
    if let Some(folder) = &arguments.dump {
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    }

    let (builder, bar) = (arguments.compilers.builder(), progress(jobs.len()));
    let outcomes = parallel::map(&jobs, arguments.compilers.jobs(), |(target, bound)| {
        let outcome = build(&builder, bound, *target, arguments, bundle.as_ref());
        bar.step();
        outcome
    });
    bar.finish();
    // Of two choices for one occasion, the later stands.
    let choices: HashMap<_, _> = choices.iter().map(|it| (&it.description.id, it)).collect();
    for (id, choice) in choices {
        if arguments.pin {
            pin(&builder, id)?;
        }
        let is_stored = builder.disk().put(choice, Maker::Elsewhere);
        match &bundle {
            Some(bundle) => locked(bundle).add(choice)?,
            None if is_stored => {}
            None => {
                return Err(Failure::Wrong(
                    "the cache cannot be written, so the autotuner's choices are lost".into(),
                ));
            }
        }
    }

    // A running job can do without the cache, but filling it may be all that this command is for.
    let is_lost = |id: &Id, origin, (target, bound): &(Target, Bound<'_>)| {
        let wanted = Wanted { id, bound, platform: platform(*target), refused: &[] };
        bundle.is_none() && origin != Origin::Layer && builder.on_disk(&wanted).is_none()
    };
    let kept = |(outcome, job)| match outcome {
        Ok((id, origin)) if is_lost(&id, origin, job) => Err(match builder.stats().evicted {
            0 => "the cache cannot be written".to_owned(),
            _ => "the kernels do not fit in WARPSMITH_CACHE_MAX_BYTES".to_owned(),
        }),
        Ok((_, origin)) => Ok(origin),
        Err(failure) => Err(Failure::to_string(&failure)),
    };
    let outcomes: Vec<Result<Origin, String>> = outcomes.into_iter().zip(&jobs).map(kept).collect();
    let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    // A missing compiler fails every variant in the same words.
    for message in failures.clone().collect::<indexmap::IndexSet<_>>() {
        note(format!("error: {message}"));
    }

    let (all, failed) = (jobs.len(), failures.count());
    let compiled = outcomes.iter().filter(|outcome| **outcome == Ok(Origin::Compiler)).count();
    let cached = all - compiled - failed;
    let mut lines = vec![format!(
        "{all} variants: {compiled} compiled, {cached} cached, {failed} failed, in {:.2} s",
        started.elapsed().as_secs_f64()
    )];
    if let Some((writer, path)) = bundle.zip(arguments.bundle.as_ref()) {
        let writer = writer.into_inner().unwrap_or_else(PoisonError::into_inner);
        lines.push(match failed {
            0 => format!("wrote {}, {} bytes", path.display(), writer.finish()?.1),
            _ => format!("{} was not written, as it would lack kernels", path.display()),
        });
    }
    let json = json!({ "variants": all, "compiled": compiled, "cached": cached, "failed": failed });
    Ok(Report::new(lines, json).succeeded_if(failed == 0))
}

fn list(arguments: &Arguments) -> Result<List> {
    let options = Options {
        targets: arguments.target.clone(),
        max_tokens: arguments.max_tokens,
        ep: arguments.ep.clone(),
        tp: arguments.tp.clone(),
        node_size: arguments.node_size,
        is_batch_invariant: arguments.batch_invariant,
        redundant_experts: arguments.redundant_experts.map(usize::from),
        fp8_activations: arguments.fp8_activations,
        fp4_activations: arguments.fp4_activations,
    };
    let mut list = List::default();
    for path in &arguments.model {
        list.add_model(&Model::open_with(path, arguments.family.as_deref())?, &options)?;
    }
    for path in &arguments.manifests {
        if path.is_dir() || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
            return Err(Error::file(path, "is not a manifest; give a model with --model"));
        }
        list.add_manifest(path, &options)?;
    }
    Ok(list)
}

fn pin(builder: &Builder, id: &Id) -> Outcome<()> {
    builder
        .disk()
        .pin(id)
        .map_err(|error| Failure::Wrong(format!("pinning failed: {}", error.kind())))
}

fn build(
    builder: &Builder,
    bound: &Bound<'_>,
    target: Target,
    arguments: &Arguments,
    bundle: Option<&Mutex<Writer>>,
) -> Outcome<(Id, Origin)> {
    let platform = platform(target);
    if arguments.pin {
        // First, so that the new entry cannot be evicted meanwhile.
        pin(builder, &identify(bound, platform)?.1)?;
    }
    let built = builder.build(bound, platform)?;
    if let Some(folder) = &arguments.dump {
        dump(&built, target, folder)?;
    }
    if let Some(bundle) = bundle {
        locked(bundle).add(&built.entry)?;
    }
    if let (Some(remote), Origin::Disk | Origin::Layer) = (builder.remote(), built.origin) {
        remote.share(&built.entry);
    }
    Ok((built.entry.description.id, built.origin))
}

fn dump(built: &Built, target: Target, folder: &Path) -> Result<()> {
    let made = &built.entry.description;
    let stem = format!("{}-{target}-{:.12}", made.kernel, made.id);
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
