//! The `[autotune]` table of a header: the configurations that compete, and what a choice is for.

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;

use super::{ArgumentType, Bound, Extent, Value, value::Parameter};
use crate::error::one_of;

const MAX_CONFIGURATIONS: usize = 256;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Autotune {
    /// Arguments and extents whose values, or shapes, each get a choice of their own.
    #[serde(default)]
    pub key: Vec<String>,
    /// More of those, which count only by the next power of two.
    #[serde(default)]
    pub buckets: Vec<String>,
    /// Once validated, all set the same parameters.
    pub configurations: Vec<IndexMap<String, Value>>,
}

impl Autotune {
    /// Completes each configuration from the defaults, and then makes the first the default.
    pub(super) fn validate(
        &mut self,
        parameters: &mut IndexMap<String, Parameter>,
        arguments: &IndexMap<String, ArgumentType>,
        extents: &IndexSet<String>,
    ) -> Result<(), String> {
        if !(1..=MAX_CONFIGURATIONS).contains(&self.configurations.len()) {
            return Err(format!("needs 1 to {MAX_CONFIGURATIONS} configurations"));
        }
        let numeric = arguments.iter().filter(|(_, argument)| **argument != ArgumentType::Fp32);
        let known = Vec::from_iter(numeric.map(|(name, _)| name).chain(extents));
        if let Some(name) = self.key.iter().chain(&self.buckets).find(|it| !known.contains(it)) {
            let known = one_of(known);
            return Err(format!(
                "a key is an extent, or an integer or tensor argument ({known}), not {name:?}"
            ));
        }
        let tuned: IndexSet<String> =
            self.configurations.iter().flat_map(IndexMap::keys).cloned().collect();
        for (name, argument) in arguments {
            if argument.is_peers() {
                return Err(format!("trials would reach other ranks through {name}"));
            }
            if let Some(element) = argument.element().filter(|it| tuned.contains(*it)) {
                return Err(format!("{element} is the type of {name}, and cannot be tuned"));
            }
            let mut extents = argument.array().into_iter().flat_map(|array| &array.extents);
            if let Some(it) =
                extents.find(|it| matches!(it, Extent::Named(it) if tuned.contains(it)))
            {
                return Err(format!("{it} is an extent of {name}, and cannot be tuned"));
            }
        }

        for (number, configuration) in (1..).zip(&mut self.configurations) {
            let complete = |name: &String| {
                let parameter = parameters.get(name).ok_or_else(|| {
                    format!(
                        "there is no parameter {name:?}; it takes {}",
                        one_of(parameters.keys())
                    )
                })?;
                let value = configuration.get(name).or(parameter.default.as_ref());
                let value = value.ok_or("is not set, and has no default".into());
                match value.and_then(|value| parameter.admit(value)) {
                    Ok(value) => Ok((name.clone(), value)),
                    Err(rule) => Err(format!("in configuration {number}, {name} {rule}")),
                }
            };
            *configuration = tuned.iter().map(complete).collect::<Result<_, String>>()?;
        }
        for (name, value) in &self.configurations[0] {
            parameters[name].default = Some(value.clone());
        }
        Ok(())
    }

    /// Settings that name a tuned parameter have made the choice themselves.
    pub fn is_left_open_by<'a>(&self, mut named: impl Iterator<Item = &'a str>) -> bool {
        !named.any(|name| self.configurations[0].contains_key(name))
    }

    /// `bound` in each of the configurations.
    pub fn candidates<'a>(&self, bound: &Bound<'a>) -> Vec<Bound<'a>> {
        let configured = |configuration: &IndexMap<String, Value>| {
            let mut candidate = bound.clone();
            candidate.values.extend(configuration.clone());
            candidate
        };
        self.configurations.iter().map(configured).collect()
    }
}
