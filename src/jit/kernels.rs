//! The kernels loaded on one device.

use std::sync::{Arc, Mutex, OnceLock};

use dashmap::DashMap;

use super::{Builder, Built, Origin, Variant};
use crate::{
    Result,
    cache::Id,
    device::{Backend, Function},
    fork, interrupt, parallel,
    template::Bound,
    view::DeviceId,
};

#[derive(Default)]
struct Slot {
    function: OnceLock<Function>,
    /// Held while building and while loading, so that threads wait instead of repeating either.
    /// A failure leaves it empty, and the next caller tries again.
    built: Mutex<Option<Built>>,
}

pub(crate) struct Kernels {
    builder: Arc<Builder>,
    slots: DashMap<Variant, Arc<Slot>, foldhash::fast::RandomState>,
    /// Of users' templates, so that opening one again loads nothing again.
    by_id: DashMap<Id, Function>,
}

impl Kernels {
    pub fn new(builder: Arc<Builder>) -> Self {
        Self { builder, slots: DashMap::default(), by_id: DashMap::default() }
    }

    pub fn builder(&self) -> &Builder {
        &self.builder
    }

    /// The loaded kernel of each variant. Those that are missing are built side by side. An
    /// imaginary device has none.
    pub fn get<'a>(
        &self,
        backend: &dyn Backend,
        variants: impl Iterator<Item = &'a Variant> + Clone,
    ) -> Result<Vec<Function>> {
        let loaded = |variant| self.slots.get(variant)?.function.get().copied();
        match variants.clone().map(loaded).collect() {
            Some(functions) => Ok(functions),
            None => self.load_missing(backend, variants),
        }
    }

    /// Every variant that has been asked for.
    #[cfg(test)]
    pub fn loaded(&self) -> Vec<Variant> {
        self.slots.iter().map(|slot| slot.key().clone()).collect()
    }

    #[cold]
    fn load_missing<'a>(
        &self,
        backend: &dyn Backend,
        variants: impl Iterator<Item = &'a Variant>,
    ) -> Result<Vec<Function>> {
        let facts = backend.facts();
        if facts.id == DeviceId::Imaginary {
            return Ok(Vec::new());
        }
        let (platform, _no_fork) = (facts.platform, fork::hold_off());
        let wanted: Vec<(&Variant, Arc<Slot>)> = variants
            .map(|variant| (variant, self.slots.entry(variant.clone()).or_default().clone()))
            .collect();

        let missing: Vec<_> =
            wanted.iter().filter(|(_, slot)| slot.function.get().is_none()).collect();
        let builds = parallel::map(&missing, crate::resources::compilers(), |(variant, slot)| {
            let mut built = interrupt::lock(&slot.built)?;
            if built.is_none() && slot.function.get().is_none() {
                *built = Some(self.builder.build(&variant.bind()?, platform)?);
            }
            Ok(())
        });
        builds.into_iter().collect::<Result<()>>()?;

        // On the caller's thread, which is the one that may be capturing a graph.
        let load = |(variant, slot): &(&Variant, Arc<Slot>)| {
            let mut held = interrupt::lock(&slot.built)?;
            if let Some(function) = slot.function.get() {
                return Ok(*function);
            }
            let function = self.load(backend, &variant.bind()?, held.take())?;
            Ok(*slot.function.get_or_init(|| function))
        };
        wanted.iter().map(load).collect()
    }

    /// The kernels of a user's template, built side by side. It is slow, so keep them.
    pub fn load_each(&self, backend: &dyn Backend, bounds: &[Bound<'_>]) -> Vec<Result<Function>> {
        let _no_fork = fork::hold_off();
        let build = |bound: &Bound<'_>| self.builder.build(bound, backend.facts().platform);
        let load = |(bound, built): (&Bound<'_>, Result<Built>)| {
            let built = built?;
            let slot = self.by_id.entry(built.entry.description.id.clone());
            Ok(*slot.or_try_insert_with(|| self.load(backend, bound, Some(built)))?)
        };
        bounds
            .iter()
            .zip(parallel::map(bounds, crate::resources::compilers(), build))
            .map(load)
            .collect()
    }

    fn load(
        &self,
        backend: &dyn Backend,
        bound: &Bound<'_>,
        mut next: Option<Built>,
    ) -> Result<Function> {
        let _span = tracing::debug_span!("load", template = bound.template.name()).entered();
        let mut refused = Vec::new();
        loop {
            interrupt::check()?;
            let Built { entry, origin, .. } = match next.take() {
                Some(built) => built,
                None => self.builder.build_except(bound, backend.facts().platform, &refused)?,
            };
            let made = &entry.description;
            // SAFETY: the bytes come straight from the compiler, or have passed their checksum.
            match unsafe { backend.load(&entry.binary, &made.kernel, made.dynamic_shared_bytes) } {
                Err(refusal) if origin != Origin::Compiler => {
                    tracing::warn!("the stored code of {} did not load: {refusal}", made.kernel);
                    refused.push(entry.binary);
                }
                loaded => return loaded,
            }
        }
    }
}
