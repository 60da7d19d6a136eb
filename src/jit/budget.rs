//! Notices a parameter that makes variants without end, such as a batch size.

use std::{collections::HashMap, hash::BuildHasher};

use crate::{Target, template::Bound};

/// Variants of a template that may differ in one parameter alone.
pub(crate) const BUDGET: u32 = 64;

/// Counts, for each parameter, the variants that agree in all the others.
#[derive(Default)]
pub(super) struct Budget(HashMap<u64, u32>);

impl Budget {
    /// Counts a new variant. Gives the parameter that has thereby passed the budget, if one has.
    pub fn spend<'a>(&mut self, bound: &'a Bound<'_>, target: Target) -> Option<&'a str> {
        let mut passed = None;
        for name in bound.values.keys() {
            let others: Vec<_> = bound.values.iter().filter(|(other, _)| *other != name).collect();
            let family = self.0.hasher().hash_one((bound.template.name(), target, others));
            let count = self.0.entry(family).or_default();
            *count += 1;
            if *count == BUDGET + 1 {
                passed = Some(name.as_str());
            }
        }
        passed
    }
}
