//! A TOML file that lists models, GEMMs and single variants. docs/prewarm.md gives the format.

use std::{
    collections::{HashMap, hash_map},
    path::{Path, PathBuf},
};

use serde_json::Value as Json;

use super::{
    MAX_RANKS, MAX_TOKENS, Model,
    gemm_table::{self, GemmTable},
};
use crate::{
    Error, Result, Target,
    cache::Entry,
    collective::{algorithm::SUMMED_TYPES, variants},
    config::Config,
    device::sharing,
    error::one_of,
    group::{Topology, topology},
    jit::{Occasion, Variant},
    ops::MAX_EXPERTS,
    ops::Work,
    template::{Bound, Home, Template, Value, builtin},
};

const FORMAT: usize = 1;
/// Over an hour of compiling on one core.
pub(crate) const MAX_VARIANTS: usize = 20_000;
/// Counting each time that one is named again, as the ranks of a recorded job may.
const MAX_MENTIONS: usize = 20 * MAX_VARIANTS;
const DEFAULT_MAX_TOKENS: usize = 8192;

/// What a command line says. It wins over what a manifest does.
#[derive(Debug, Default)]
pub(crate) struct Options {
    pub targets: Vec<Target>,
    pub max_tokens: Option<usize>,
    pub ep: Vec<usize>,
    pub tp: Vec<usize>,
    pub node_size: Option<usize>,
    pub is_batch_invariant: bool,
    pub redundant_experts: Option<usize>,
    pub fp8_activations: Option<bool>,
    pub fp4_activations: bool,
}

/// Variants to build, each once, in the order in which they were named.
#[derive(Default)]
pub(crate) struct List {
    variants: indexmap::IndexMap<(Target, usize, String), Bound<'static>>,
    /// The address of each template that has been met, with the index of its text or path.
    templates: HashMap<usize, usize>,
    homes: indexmap::IndexSet<String>,
    files: HashMap<PathBuf, &'static Template>,
    mentions: usize,
    /// The autotuner's, to be stored with them.
    pub choices: Vec<Entry>,
}

impl List {
    pub fn into_jobs(self) -> Vec<(Target, Bound<'static>)> {
        self.variants.into_iter().map(|((target, ..), bound)| (target, bound)).collect()
    }

    fn add(&mut self, from: &Config, target: Target, bound: Bound<'static>) -> Result<()> {
        let address = std::ptr::from_ref(bound.template).addr();
        let template = *self.templates.entry(address).or_insert_with(|| {
            let home = match &bound.template.epilogue().unwrap_or(bound.template).home {
                Home::Text(text) => text.clone(),
                _ => bound.template.path(),
            };
            let home = format!("{} {home}", bound.template.name());
            self.homes.insert_full(home).0
        });
        self.variants.insert((target, template, bound.describe()), bound);
        self.mentions += 1;
        if self.mentions > MAX_MENTIONS {
            return Err(from.refuse_whole(format!(
                "passes the limit of {MAX_MENTIONS} variants, counting repeats"
            )));
        }
        if self.variants.len() > MAX_VARIANTS { Err(too_many(from)) } else { Ok(()) }
    }

    fn add_all(&mut self, from: &Config, target: Target, variants: &[Variant]) -> Result<()> {
        variants.iter().try_for_each(|variant| self.add(from, target, variant.bind()?))
    }

    pub fn add_model(&mut self, model: &Model, options: &Options) -> Result<()> {
        let [ep, tp] = [&options.ep, &options.tp].map(|ranks| first_of([ranks, &[1]]));
        if ep.len() * tp.len() > 256 {
            return Err(model.config.refuse_whole("may be built for 256 pairs of ep and tp"));
        }
        // No kernel depends on which experts are copied.
        let mut model =
            model.clone().redundant(&vec![0; options.redundant_experts.unwrap_or(0)])?;
        if let Some(is_on) = options.fp8_activations {
            model = model.fp8_activations(is_on)?;
        }
        let model = model.fp4_activations(options.fp4_activations)?;
        for (&ep, &tp) in ep.iter().flat_map(|ep| tp.iter().map(move |tp| (ep, tp))) {
            let shard = model.sharded(ep, tp)?.batch_invariant(options.is_batch_invariant);
            let shard = Model { node_size: options.node_size, ..shard };
            for target in options.targets() {
                self.add_all(
                    &model.config,
                    target,
                    &shard.variants(target, options.max_tokens())?,
                )?;
            }
        }
        Ok(())
    }

    pub fn add_manifest(&mut self, path: &Path, given: &Options) -> Result<()> {
        let top = Config::open_toml(path)?;
        match top.optional_count(&["format"])? {
            Some(FORMAT) => {}
            Some(other) => {
                return Err(
                    top.refuse("format", format!("is {other}; this release reads {FORMAT}"))
                );
            }
            None => return Err(top.refuse_whole(format!("needs the line `format = {FORMAT}`"))),
        }
        top.only(&[
            "format",
            "target",
            "max_tokens",
            "batch_invariant",
            "node_size",
            "model",
            "gemm",
            "kernel",
            "collectives",
        ])?;
        let folder = path.parent().unwrap_or(Path::new("."));
        let (models, gemms) = (top.sections("model")?, top.sections("gemm")?);
        let (collectives, kernels) = (top.sections("collectives")?, top.sections("kernel")?);
        if [&models, &gemms, &collectives, &kernels].iter().all(|tables| tables.is_empty()) {
            return Err(top.refuse_whole(
                "lists nothing: it has no [[model]], [[gemm]], [[collectives]] or [[kernel]]",
            ));
        }

        let defaults = Options::read(&top)?;
        for table in &models {
            table.only(&[
                "config",
                "ep",
                "tp",
                "node_size",
                "target",
                "max_tokens",
                "family",
                "redundant_experts",
                "fp8_activations",
                "fp4_activations",
            ])?;
            let family = table.word(&["family"])?;
            let model = match table.get("config") {
                Some(Json::String(file)) => {
                    Model::open_with(&folder.join(file), family.as_deref())?
                }
                _ => Model::read(table.required_section("config")?, None, family.as_deref())?,
            };
            self.add_model(&model, &given.over(table, &defaults)?)?;
        }
        for table in &gemms {
            let (gemm, options) = (GemmTable::read(table, folder)?, given.over(table, &defaults)?);
            for target in options.targets() {
                let plan = |work: &mut Work| {
                    work.is_batch_invariant = options.is_batch_invariant;
                    gemm.plan(work, options.max_tokens())
                };
                let variants = Work::list(target, plan)
                    .map_err(|error| table.refuse_whole(format!("cannot run: {error}")))?;
                self.add_all(table, target, &variants)?;
            }
        }
        for table in &collectives {
            self.add_collectives(table, &given.over(table, &defaults)?)?;
        }
        for table in &kernels {
            table.only(&[
                "template",
                "file",
                "source",
                "parameters",
                "target",
                "chosen_for",
                "epilogue",
                "epilogue_source",
            ])?;
            // Its parameters may suit only the targets that it names, so no others replace them.
            let mut targets = targets(table)?;
            if targets.is_empty() {
                targets = given.over(table, &defaults)?.targets();
            } else if !given.targets.is_empty() {
                targets.retain(|target| given.targets.contains(target));
            }
            self.add_kernel(table, folder, &targets)?;
        }
        Ok(())
    }

    fn add_collectives(&mut self, table: &Config, options: &Options) -> Result<()> {
        table.only(&["ranks", "node_size", "dtype", "accumulation", "nvls", "target"])?;
        let summed =
            |name: &Json| name.as_str()?.parse().ok().filter(|it| SUMMED_TYPES.contains(it));
        let dtypes = table.list(&["dtype"], &one_of(SUMMED_TYPES), summed)?;
        let dtypes = first_of([&dtypes, &SUMMED_TYPES[..3]]);
        let accumulation = table
            .optional(&["accumulation"], "fp32, fp16 or native", |it| it.as_str()?.parse().ok())?;
        let (sizes, nvls) =
            (table.counts(&["ranks"], 1..=topology::MAX_RANKS)?, table.flag("nvls")?);
        if sizes.is_empty() {
            return Err(table.refuse("ranks", "is missing"));
        }
        let dtypes: Vec<_> = SUMMED_TYPES.into_iter().filter(|it| dtypes.contains(it)).collect();
        for ranks in (1..=topology::MAX_RANKS).filter(|ranks| sizes.contains(ranks)) {
            let topology = Topology::expected(ranks, options.node_size).ok_or_else(|| {
                table.refuse(
                    "ranks",
                    format!("has {ranks}, which need a node_size that divides them"),
                )
            })?;
            for target in options.targets() {
                let with_multicast = nvls == Some(true) && target.has_multicast() && ranks > 1;
                let accumulation = accumulation.unwrap_or_default();
                self.add_all(
                    table,
                    target,
                    &variants(topology, &dtypes, accumulation, with_multicast),
                )?;
            }
        }
        Ok(())
    }

    fn add_kernel(&mut self, table: &Config, folder: &Path, targets: &[Target]) -> Result<()> {
        let file = table.optional(&["file"], "a path", Json::as_str)?;
        let source = table.optional(&["source"], "a template's text", Json::as_str)?;
        let refuse = |error: Error| table.refuse_whole(format!("does not suit {error}"));
        let template = match (table.word(&["template"])?, file, source) {
            (Some(name), None, None) => builtin::named(&name).ok_or_else(|| {
                table.refuse("template", format!("must be {}, not {name:?}", builtin::names()))
            })?,
            (None, Some(""), None) => return Err(table.refuse("file", "is empty")),
            // The command builds what it has listed, and ends.
            (None, Some(file), None) => match self.files.entry(folder.join(file)) {
                hash_map::Entry::Occupied(opened) => *opened.get(),
                hash_map::Entry::Vacant(place) => {
                    let template = Template::open(place.key())?;
                    *place.insert(Box::leak(Box::new(template)))
                }
            },
            (None, None, Some(text)) => {
                Box::leak(Box::new(Template::of_text(text).map_err(refuse)?))
            }
            _ => return Err(table.refuse_whole("needs either a template, a file or a source")),
        };
        let template = match gemm_table::epilogue(table, folder)? {
            None => template,
            Some(epilogue) => epilogue.on(template).ok_or_else(|| {
                table.refuse("template", "must be gemm or gemm_warp to have an epilogue")
            })?,
        };
        let occasion = table.section("chosen_for")?.as_ref().map(occasion).transpose()?;

        // A parameter with a list of values multiplies the variants.
        let (parameters, mut lists, mut count) = (table.section("parameters")?, Vec::new(), 1);
        if let Some(parameters) = &parameters {
            for name in parameters.keys() {
                let read = |value: &Json| serde_json::from_value::<Value>(value.clone()).ok();
                let values =
                    parameters.list(&[name], "a whole number, true, false or a word", read)?;
                count *= values.len();
                match count {
                    0 => return Err(parameters.refuse(name, "has no value")),
                    1..=MAX_VARIANTS => lists.push((name, values)),
                    _ => return Err(too_many(table)),
                }
            }
        }
        for index in 0..count {
            let settings = combination(&lists, index);
            let bound = template.bind(&settings).map_err(refuse)?;
            let autotune = template.header.autotune.as_ref();
            let candidates = autotune.map(|it| it.candidates(&bound)).unwrap_or_default();
            let is_open =
                autotune.is_some_and(|it| it.is_left_open_by(settings.iter().map(|it| it.0)));
            if occasion.is_some()
                && (is_open || count > 1 || candidates.iter().all(|it| it.values != bound.values))
            {
                let rule =
                    "needs parameters that are one configuration of the template's [autotune]";
                return Err(table.refuse("chosen_for", rule));
            }
            for &target in targets {
                template.check_target(target).map_err(refuse)?;
                for bound in if is_open { &candidates[..] } else { std::slice::from_ref(&bound) } {
                    self.add(table, target, bound.clone())?;
                }
                self.choices
                    .extend(occasion.as_ref().map(|it| it.entry(&bound, target)).transpose()?);
            }
        }
        Ok(())
    }
}

/// The last list changes fastest.
fn combination<'a>(lists: &[(&'a str, Vec<Value>)], mut index: usize) -> Vec<(&'a str, Value)> {
    let pick = |(name, values): &(&'a str, Vec<Value>)| {
        let value = values[index % values.len()].clone();
        index /= values.len();
        (*name, value)
    };
    let mut settings = Vec::from_iter(lists.iter().rev().map(pick));
    settings.reverse();
    settings
}

fn occasion(table: &Config) -> Result<Occasion> {
    table.only(&["gpu", "key"])?;
    let gpu = table.optional(&["gpu"], "a GPU's name", Json::as_str)?;
    Ok(Occasion {
        gpu: gpu.ok_or_else(|| table.refuse("gpu", "is missing"))?.into(),
        key: table.list(&["key"], "a whole number", Json::as_i64)?,
    })
}

fn too_many(from: &Config) -> Error {
    from.refuse_whole(format!("passes the limit of {MAX_VARIANTS} variants"))
}

fn first_of<T: Clone, const N: usize>(lists: [&[T]; N]) -> Vec<T> {
    lists.into_iter().find(|list| !list.is_empty()).unwrap_or_default().to_vec()
}

fn targets(table: &Config) -> Result<Vec<Target>> {
    let named =
        table.list(&["target"], &one_of(Target::ALL), |name| name.as_str()?.trim().parse().ok())?;
    Ok(indexmap::IndexSet::<Target>::from_iter(named).into_iter().collect())
}

impl Options {
    fn read(table: &Config) -> Result<Self> {
        Ok(Self {
            targets: targets(table)?,
            max_tokens: table.count_in(&["max_tokens"], 1..=MAX_TOKENS)?,
            ep: table.counts(&["ep"], 1..=MAX_RANKS)?,
            tp: table.counts(&["tp"], 1..=MAX_RANKS)?,
            node_size: table.count_in(&["node_size"], 1..=sharing::MAX_RANKS)?,
            is_batch_invariant: table.flag("batch_invariant")? == Some(true),
            redundant_experts: table.count_in(&["redundant_experts"], 0..=MAX_EXPERTS)?,
            fp8_activations: table.flag("fp8_activations")?,
            fp4_activations: table.flag("fp4_activations")? == Some(true),
        })
    }

    /// These, with what they leave open taken from `table`, or else from the `top` of its file.
    fn over(&self, table: &Config, top: &Self) -> Result<Self> {
        let own = Self::read(table)?;
        Ok(Self {
            targets: first_of([&self.targets, &own.targets, &top.targets]),
            max_tokens: self.max_tokens.or(own.max_tokens).or(top.max_tokens),
            ep: first_of([&self.ep, &own.ep]),
            tp: first_of([&self.tp, &own.tp]),
            node_size: self.node_size.or(own.node_size).or(top.node_size),
            is_batch_invariant: self.is_batch_invariant || top.is_batch_invariant,
            redundant_experts: self.redundant_experts.or(own.redundant_experts),
            fp8_activations: self.fp8_activations.or(own.fp8_activations),
            fp4_activations: self.fp4_activations || own.fp4_activations,
        })
    }

    fn targets(&self) -> Vec<Target> {
        let once: indexmap::IndexSet<_> = self.targets.iter().copied().collect();
        first_of([&Vec::from_iter(once), &[Target::Sm90a]])
    }

    fn max_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS)
    }
}
