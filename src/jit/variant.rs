//! The name of one specialisation of a built-in template.

use std::{
    hash::{Hash, Hasher},
    ptr,
};

use crate::{
    Result,
    template::{Bound, Template, Value},
};

/// Cheap to make and to hash: nothing is checked or rendered until its kernel is missing.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub template: &'static Template,
    settings: Vec<(&'static str, Value)>,
}

impl Variant {
    pub fn new(template: &'static Template, settings: Vec<(&'static str, Value)>) -> Self {
        Self { template, settings }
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
        ptr::hash(self.template, state);
        for (_, value) in &self.settings {
            value.hash(state);
        }
    }
}
