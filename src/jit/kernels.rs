//! The kernels loaded on one device.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dashmap::DashMap;

use super::{Builder, Built, Origin, Platform, Variant};
use crate::{
    Result,
    device::{Backend, Function},
    parallel,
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
}

impl Kernels {
    pub fn new(builder: Arc<Builder>) -> Self {
        Self { builder, slots: DashMap::default() }
    }

    /// The loaded kernel of each variant. Those that are missing are built side by side.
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

    #[cold]
    fn load_missing<'a>(
        &self,
        backend: &dyn Backend,
        variants: impl Iterator<Item = &'a Variant>,
    ) -> Result<Vec<Function>> {
        let facts = backend.facts();
        let platform = facts.platform;
        let wanted: Vec<(&Variant, Arc<Slot>)> = variants
            .map(|variant| (variant, self.slots.entry(variant.clone()).or_default().clone()))
            .collect();

        let missing: Vec<_> =
            wanted.iter().filter(|(_, slot)| slot.function.get().is_none()).collect();
        let builds = parallel::map(&missing, parallel::compilers(), |(variant, slot)| {
            let mut built = slot.built.lock().unwrap_or_else(PoisonError::into_inner);
            if built.is_none() && slot.function.get().is_none() {
                *built = Some(self.builder.build(&variant.bind()?, platform)?);
            }
            Ok(())
        });
        builds.into_iter().collect::<Result<()>>()?;

        // On the caller's thread, which is the one that may be capturing a graph.
        wanted.iter().map(|(variant, slot)| self.load(backend, variant, slot, platform)).collect()
    }

    fn load(
        &self,
        backend: &dyn Backend,
        variant: &Variant,
        slot: &Slot,
        platform: Platform,
    ) -> Result<Function> {
        let mut held = slot.built.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = slot.function.get() {
            return Ok(*function);
        }
        let _span = tracing::debug_span!("load", template = variant.template.name()).entered();
        let (mut next, mut refused) = (held.take(), Vec::new());
        loop {
            let Built { entry, origin, .. } = match next.take() {
                Some(built) => built,
                None => self.builder.build_except(&variant.bind()?, platform, &refused)?,
            };
            let made = &entry.description;
            // SAFETY: the bytes come straight from the compiler, or have passed their checksum.
            match unsafe { backend.load(&entry.binary, &made.kernel, made.dynamic_shared_bytes) } {
                Ok(function) => return Ok(*slot.function.get_or_init(|| function)),
                Err(refusal) if origin == Origin::Compiler => return Err(refusal),
                Err(refusal) => {
                    tracing::warn!("the stored code of {} did not load: {refusal}", made.kernel);
                    refused.push(entry.binary);
                }
            }
        }
    }
}
