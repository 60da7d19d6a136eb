//! The `[autotune]` table of a header: the configurations that compete, and what a choice is for.

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;

use super::{ArgumentType, Bound, Form, Value, value::Parameter};
use crate::error::one_of;

const MAX_CONFIGURATIONS: usize = 256;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Autotune {
    /// Arguments whose values, or shapes, each get a choice of their own.
    #[serde(default)]
    pub key: Vec<String>,
    /// Once validated, all set the same parameters.
    pub configurations: Vec<IndexMap<String, Value>>,
}

impl Autotune {
    /// Completes each configuration from the defaults, and then makes the first the default.
    pub(super) fn validate(
        &mut self,
        parameters: &mut IndexMap<String, Parameter>,
        arguments: &IndexMap<String, ArgumentType>,
    ) -> Result<(), String> {
        if !(1..=MAX_CONFIGURATIONS).contains(&self.configurations.len()) {
            return Err(format!("needs 1 to {MAX_CONFIGURATIONS} configurations"));
        }
        let can_be_key = |name: &String| {
            use ArgumentType::{Elements, Int32, Int64};
            matches!(arguments.get(name), Some(Int32 | Int64 | Elements { .. }))
        };
        if let Some(name) = self.key.iter().find(|name| !can_be_key(name)) {
            let known = one_of(arguments.keys().filter(|name| can_be_key(name)));
            return Err(format!("a key is an integer or tensor argument ({known}), not {name:?}"));
        }
        let tuned: IndexSet<String> =
            self.configurations.iter().flat_map(IndexMap::keys).cloned().collect();
        for (name, argument) in arguments {
            match argument {
                ArgumentType::Elements { form: Form::Peers, .. } => {
                    return Err(format!("trials would reach other ranks through {name}"));
                }
                ArgumentType::Elements { element, .. } if tuned.contains(element) => {
                    return Err(format!("{element} is the type of {name}, and cannot be tuned"));
                }
                _ => {}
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
