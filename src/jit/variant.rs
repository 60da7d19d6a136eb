//! The name of one specialisation of a built-in template.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    ptr,
    sync::Arc,
};

use crate::{
    Result,
    template::{Bound, Template, Value},
};

/// Cheap to make and to hash: nothing is checked or rendered until its kernel is missing.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub template: &'static Template,
    /// Shared by clones, so that a variant which is kept finds its kernel without comparing them.
    settings: Arc<Vec<(&'static str, Value)>>,
    hash: u64,
}

impl Variant {
    pub fn new(template: &'static Template, settings: Vec<(&'static str, Value)>) -> Self {
        let mut hasher = foldhash::fast::FixedState::default().build_hasher();
        ptr::hash(template, &mut hasher);
        settings.iter().for_each(|(_, value)| value.hash(&mut hasher));
        Self { template, settings: Arc::new(settings), hash: hasher.finish() }
    }

    /// Of a template with `parts`. Its `own` settings are of its other parameters.
    pub fn of_parts<'a>(
        template: &'static Template,
        mut own: Vec<(&'static str, Value)>,
        parts: impl IntoIterator<Item = &'a Self>,
    ) -> Self {
        for (index, part) in parts.into_iter().enumerate() {
            // A name that the part does not have is refused when the variant is bound.
            let rename = |name| template.parameter_of(index, name).unwrap_or(name);
            own.extend(part.settings.iter().map(|(name, value)| (rename(name), value.clone())));
        }
        Self::new(template, own)
    }

    pub fn settings(&self) -> &[(&'static str, Value)] {
        &self.settings
    }

    pub fn setting(&self, name: &str) -> Option<&Value> {
        self.settings.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn bind(&self) -> Result<Bound<'static>> {
        self.template.bind(&self.settings)
    }
}

impl PartialEq for Variant {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.template, other.template) && self.settings == other.settings
    }
}

impl Eq for Variant {}

impl Hash for Variant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
