//! From a bound template to machine code: the disk cache first, then the compiler.

use std::{
    sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use crate::{
    Result,
    cache::{Description, Disk, Entry, Id},
    compiler::{self, Compiler, Platform},
    template::{Bound, Source},
};

/// What this process has compiled and found in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels compiled.
    pub compiled: u64,
    /// Kernels read from the disk cache.
    pub cached: u64,
    /// Cache entries that were passed over because they were damaged.
    pub damaged: u64,
    /// Time in the compiler, summed over threads.
    pub compile_time: Duration,
}

/// What this process has compiled and found in the cache so far, on all devices.
pub fn stats() -> Stats {
    Builder::shared().stats()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Disk,
    Compiler { stored: bool },
}

#[derive(Debug)]
pub(crate) struct Built {
    pub entry: Entry,
    pub source: Source,
    pub origin: Origin,
}

pub(crate) struct Builder {
    disk: Disk,
    compilers: OnceLock<Vec<Compiler>>,
    stats: Mutex<Stats>,
}

impl Builder {
    pub fn new(disk: Disk) -> Self {
        Self { disk, compilers: OnceLock::new(), stats: Mutex::default() }
    }

    #[cfg(test)]
    pub fn with_compilers(disk: Disk, compilers: Vec<Compiler>) -> Self {
        Self { compilers: compilers.into(), ..Self::new(disk) }
    }

    /// The process's own, set up from the environment at first use.
    pub fn shared() -> &'static Arc<Self> {
        static SHARED: LazyLock<Arc<Builder>> = LazyLock::new(|| {
            Arc::new(Builder::new(Disk::new(Disk::default_root().map(|(root, _)| root))))
        });
        &SHARED
    }

    pub fn stats(&self) -> Stats {
        let stats = *self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        Stats { damaged: self.disk.damaged(), ..stats }
    }

    fn count(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut self.stats.lock().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn compilers(&self) -> &[Compiler] {
        self.compilers.get_or_init(Compiler::discover)
    }

    /// The first compiler that serves the platform.
    pub fn compiler(&self, platform: Platform) -> Result<&Compiler> {
        let all = self.compilers();
        all.iter()
            .find(|compiler| compiler.serves(platform))
            .ok_or_else(|| platform.lacks_compiler(all))
    }

    /// The cached kernel, or a new one.
    pub fn build(&self, bound: &Bound<'_>, platform: Platform) -> Result<Built> {
        let (source, id) = identify(bound, platform)?;
        let cached = match self.compiler(platform) {
            Ok(compiler) => self.disk.get(&id, &compiler.fingerprint),
            // With no compiler to prefer, any compiler's entry will do.
            Err(_) => self.disk.all(&id).find(|entry| platform.loads(entry.description.min_driver)),
        };
        let Some(entry) = cached else { return self.compile(bound, source, id, platform) };
        self.count(|stats| stats.cached += 1);
        tracing::debug!("read {} from the cache: {}", bound.template.name(), bound.describe());
        Ok(Built { entry, source, origin: Origin::Disk })
    }

    /// A new kernel, which replaces what the cache holds.
    pub fn rebuild(&self, bound: &Bound<'_>, platform: Platform) -> Result<Built> {
        let (source, id) = identify(bound, platform)?;
        self.compile(bound, source, id, platform)
    }

    fn compile(
        &self,
        bound: &Bound<'_>,
        source: Source,
        id: Id,
        platform: Platform,
    ) -> Result<Built> {
        let compiler = self.compiler(platform)?;
        let started = Instant::now();
        let compiled = compiler.compile(bound, &source, platform)?;
        let took = started.elapsed();
        self.count(|stats| {
            stats.compiled += 1;
            stats.compile_time += took;
        });
        tracing::info!("compiled {} in {took:.2?}: {}", bound.template.name(), bound.describe());

        let description = Description {
            id,
            kernel: bound.template.name().into(),
            parameters: bound.values.clone(),
            target: platform.target.to_string(),
            compiler: compiler.name()?,
            compiler_fingerprint: compiler.fingerprint.clone(),
            min_driver: compiler.min_driver(),
            dynamic_shared_bytes: bound.shared_bytes(),
            resources: compiled.resources,
            warnings: compiled.warnings,
        };
        let entry = Entry { description, binary: compiled.binary };
        let stored = self.disk.put(&entry);
        Ok(Built { entry, source, origin: Origin::Compiler { stored } })
    }
}

pub(crate) fn identify(bound: &Bound<'_>, platform: Platform) -> Result<(Source, Id)> {
    let source = bound.render(platform.target)?;
    let id =
        Id::of(&source, bound.template.name(), bound.shared_bytes(), &compiler::OPTIONS, platform);
    Ok((source, id))
}
