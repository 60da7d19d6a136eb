//! From a bound template to machine code: bundles, the disk cache, the remote, then the compiler.

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock, Mutex, OnceLock},
    time::Instant,
};

use super::{
    Occasion, OnMiss, Settings, Stats,
    budget::{BUDGET, Budget},
    miss,
    record::Recorder,
};
use crate::{
    Error, Result, Target,
    cache::{Description, Disk, Entry, Id, Layer, Maker, Remote, Turn, Wanted},
    compiler::{self, Compiler, worker::Pool},
    interrupt,
    platform::{Output, Platform},
    sync::locked,
    template::{Bound, Source},
};

/// A miss is compared with this many entries of the cache and of each bundle.
const MAX_COMPARED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Layer,
    Disk,
    Remote,
    Compiler,
}

#[derive(Debug)]
pub(crate) struct Built {
    pub entry: Entry,
    pub source: Source,
    pub origin: Origin,
}

pub(crate) struct Builder {
    disk: Disk,
    layers: Vec<Layer>,
    remote: Option<Remote>,
    on_miss: OnMiss,
    recorder: Recorder,
    compilers: OnceLock<Vec<Compiler>>,
    /// Without them, compilers run in this process.
    workers: Option<Pool>,
    stats: Mutex<Stats>,
    budget: Mutex<Budget>,
    /// What misses are compared with. It is read at the first that needs explaining.
    catalogue: Mutex<Option<Vec<Description>>>,
}

impl Builder {
    pub fn new(settings: impl Into<Settings>) -> Self {
        let Settings { disk, layers, remote, on_miss, record } = settings.into();
        let open = |path: &PathBuf| {
            Layer::open(path).inspect_err(|why| tracing::warn!("ignoring the bundle {why}")).ok()
        };
        Self {
            disk,
            layers: layers.iter().filter_map(open).collect(),
            remote,
            on_miss,
            recorder: Recorder::new(record),
            compilers: OnceLock::new(),
            workers: None,
            stats: Mutex::default(),
            budget: Mutex::default(),
            catalogue: Mutex::default(),
        }
    }

    /// A variable that makes no sense costs a warning, not the job.
    pub fn from_environment() -> Self {
        let (settings, problems) = Settings::from_environment();
        for problem in problems {
            tracing::warn!("ignoring {problem}");
        }
        Self::new(settings)
    }

    pub fn with_workers(self, workers: Pool) -> Self {
        Self { workers: Some(workers), ..self }
    }

    #[cfg(test)]
    pub fn with_compilers(settings: impl Into<Settings>, compilers: Vec<Compiler>) -> Self {
        Self { compilers: compilers.into(), ..Self::new(settings) }
    }

    /// The process's own, set up at first use.
    pub fn shared() -> &'static Arc<Self> {
        static SHARED: LazyLock<Arc<Builder>> =
            LazyLock::new(|| Arc::new(Builder::from_environment()));
        &SHARED
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref()
    }

    pub fn workers(&self) -> Option<&Pool> {
        self.workers.as_ref()
    }

    pub fn stats(&self) -> Stats {
        let damaged = self.disk.damaged() + self.layers.iter().map(Layer::damaged).sum::<u64>();
        Stats { damaged, evicted: self.disk.evicted(), ..*locked(&self.stats) }
    }

    pub fn compilers(&self) -> &[Compiler] {
        self.compilers.get_or_init(Compiler::discover)
    }

    /// The first compiler that serves the platform. One that is too old for it comes last.
    pub fn compiler(&self, platform: Platform) -> Result<&Compiler> {
        let all = self.compilers();
        all.iter()
            .filter(|compiler| compiler.serves(platform))
            .min_by_key(|compiler| !compiler.may_know(platform.target))
            .ok_or_else(|| compiler::none_serves(platform, all))
    }

    /// The kernel, from the nearest place that has it.
    pub fn build(&self, bound: &Bound<'_>, platform: Platform) -> Result<Built> {
        self.build_except(bound, platform, &[])
    }

    /// The same, passing over the stored binaries that a driver has `refused`.
    pub fn build_except(
        &self,
        bound: &Bound<'_>,
        platform: Platform,
        refused: &[Vec<u8>],
    ) -> Result<Built> {
        let (template, target) = (bound.template.name(), platform.target);
        let _span = tracing::debug_span!("build", template, %target).entered();
        interrupt::check()?;
        let (source, id) = identify(bound, platform)?;
        self.recorder.note(bound, target, None);
        let wanted = Wanted { id: &id, bound, platform, refused };
        let (entry, origin) = match self.look_up(&wanted).or_else(|| self.fetch(&wanted)) {
            Some(found) => found,
            None => self.make(&wanted, &source)?,
        };
        Ok(Built { entry, source, origin })
    }

    /// The kernel, if this machine has it. A bundle's needs no search for a compiler.
    pub fn look_up(&self, wanted: &Wanted<'_>) -> Option<(Entry, Origin)> {
        let shipped = self.layers.iter().find_map(|layer| layer.get(wanted));
        let found = shipped.map(|entry| (entry, Origin::Layer));
        let found = found.or_else(|| Some((self.on_disk(wanted)?, Origin::Disk)))?;
        locked(&self.stats).cached += 1;
        tracing::debug!(
            "read {} from the cache: {}",
            found.0.description.kernel,
            wanted.bound.describe()
        );
        Some(found)
    }

    /// The entry of the cache that a job on this machine would use.
    pub fn on_disk(&self, wanted: &Wanted<'_>) -> Option<Entry> {
        let compiler = self.compiler(wanted.platform).ok();
        self.disk.get(wanted, compiler.map(|it| &*it.fingerprint))
    }

    /// All that this machine has under an id, from any compiler.
    pub fn entries(&self, id: &Id) -> impl Iterator<Item = Entry> {
        self.layers.iter().flat_map(|layer| layer.all(id)).chain(self.disk.all(id))
    }

    /// Which of the `candidates` won when they were last tuned for this occasion.
    pub fn recall<'a, 'b>(
        &self,
        candidates: &'a [Bound<'b>],
        target: Target,
        occasion: &Occasion,
    ) -> Result<Option<&'a Bound<'b>>> {
        let Some(first) = candidates.first() else { return Ok(None) };
        let chosen = self.entries(&occasion.id(first, target)?).find_map(|entry| {
            candidates.iter().find(|candidate| candidate.values == entry.description.parameters)
        });
        Ok(chosen.inspect(|chosen| self.recorder.note(chosen, target, Some(occasion))))
    }

    pub fn remember(&self, chosen: &Bound<'_>, target: Target, occasion: &Occasion) -> Result<()> {
        self.recorder.note(chosen, target, Some(occasion));
        self.disk.put(&occasion.entry(chosen, target)?, Maker::Elsewhere);
        Ok(())
    }

    fn fetch(&self, wanted: &Wanted<'_>) -> Option<(Entry, Origin)> {
        let remote = self.remote.as_ref()?;
        let can_compile = self.on_miss != OnMiss::Error && self.compiler(wanted.platform).is_ok();
        let entry = remote.fetch(wanted, can_compile)?;
        locked(&self.stats).fetched += 1;
        tracing::info!("fetched {}: {}", entry.description.kernel, wanted.bound.describe());
        self.keep(&entry, Maker::Elsewhere);
        Some((entry, Origin::Remote))
    }

    /// Compiles a kernel that was found nowhere, or waits for the process that does.
    fn make(&self, wanted: &Wanted<'_>, source: &Source) -> Result<(Entry, Origin)> {
        interrupt::check()?;
        locked(&self.stats).misses += 1;
        match self.on_miss {
            OnMiss::Compile => {}
            OnMiss::Warn => tracing::warn!("{}", self.explain(wanted)),
            OnMiss::Error => {
                let why = self.explain(wanted);
                return Err(Error::Miss(format!("{why}; WARPSMITH_ON_MISS forbids compiling it")));
            }
        }
        let compiler = self.compiler(wanted.platform).map_err(|lack| match self.layers[..] {
            [] => lack,
            _ => Error::Unavailable(format!("{}; {lack}", self.explain(wanted))),
        })?;
        let turn = tracing::debug_span!("wait")
            .in_scope(|| self.disk.await_turn(wanted.id, || self.look_up(wanted)))?;
        if let Turn::Done(found) = turn {
            return Ok(found);
        }
        let entry = self.compile(compiler, wanted, source)?;
        self.keep(&entry, Maker::Here);
        drop(turn);

        if let Some(remote) = &self.remote
            && wanted.platform.output == Output::MachineCode
        {
            remote.share(&entry);
        }
        if let Some(name) = locked(&self.budget).spend(wanted.bound, wanted.platform.target) {
            tracing::warn!(
                "{} has been compiled for over {BUDGET} values of {name}; if that changes from call to call, make it an argument",
                entry.description.kernel
            );
        }
        Ok((entry, Origin::Compiler))
    }

    fn keep(&self, entry: &Entry, maker: Maker) {
        self.disk.put(entry, maker);
        if let Some(catalogue) = &mut *locked(&self.catalogue) {
            catalogue.push(entry.description.clone());
        }
    }

    fn explain(&self, wanted: &Wanted<'_>) -> String {
        let mut catalogue = locked(&self.catalogue);
        let cached = catalogue.get_or_insert_with(|| {
            let shipped = self.layers.iter().flat_map(|layer| layer.descriptions(MAX_COMPARED));
            let own = self.disk.list().take(MAX_COMPARED).filter_map(|listed| listed.describe());
            shipped.chain(own).collect()
        });
        let Wanted { bound, platform, .. } = wanted;
        format!(
            "{} for {} with {} is not cached: {}",
            bound.template.name(),
            platform.target,
            bound.describe(),
            miss::explain(wanted, cached)
        )
    }

    fn compile(&self, compiler: &Compiler, wanted: &Wanted<'_>, source: &Source) -> Result<Entry> {
        let Wanted { id, bound, platform, .. } = *wanted;
        let (kernel, started) = (bound.template.name(), Instant::now());
        let compiled = tracing::debug_span!("compile").in_scope(|| match &self.workers {
            Some(workers) => workers.compile(compiler, kernel, source, platform),
            None => compiler.compile(kernel, source, platform),
        });
        let compiled = compiled.map_err(|refusal| refusal.of(bound, platform))?;
        let mut dynamic_shared_bytes = bound.shared_bytes();
        if bound.template.header.is_plain() {
            dynamic_shared_bytes = compiler::dynamic_shared_bytes(&compiled.binary);
            let needed =
                dynamic_shared_bytes as usize + compiled.resources.static_shared_bytes as usize;
            let limit = platform.target.shared_bytes();
            if needed > limit {
                let why =
                    format!("it needs {needed} bytes of shared memory, and the target has {limit}");
                return Err(compiler::Refusal::Source(why).of(bound, platform));
            }
        }
        let took = started.elapsed();
        {
            let mut stats = locked(&self.stats);
            stats.compiled += 1;
            stats.compile_time += took;
        }
        tracing::info!("compiled {kernel} in {took:.2?}: {}", bound.describe());

        let description = Description {
            id: id.clone(),
            kernel: kernel.into(),
            parameters: bound.values.clone(),
            target: platform.target.to_string(),
            compiler: compiled.compiler,
            compiler_fingerprint: compiler.fingerprint.clone(),
            min_driver: compiler.min_driver(),
            dynamic_shared_bytes,
            resources: compiled.resources,
            warnings: compiled.warnings,
        };
        Ok(Entry { description, binary: compiled.binary })
    }
}

pub(crate) fn identify(bound: &Bound<'_>, platform: Platform) -> Result<(Source, Id)> {
    let mut source = bound.render(platform.target)?;
    if platform.output == Output::Bitcode {
        source.text += &bound.ending_for_emulator();
    }
    let id =
        Id::of(&source, bound.template.name(), bound.shared_bytes(), &compiler::OPTIONS, platform);
    Ok((source, id))
}
