//! The part of a table that one group can use.

use super::{
    Algorithm,
    plan::{Choice, Geometry, Planner},
    table::Entry,
};
use crate::{Error, Result, error::require};

pub(crate) const ALL_REDUCE: &str = "allreduce";
pub(crate) const ALL_GATHER: &str = "allgather";
pub(crate) const GATHER_ALGORITHM: &str = "default_allgather_fullmesh2";

/// Choices by size. An entry that cannot be used leaves its sizes to the usual choice.
#[derive(Clone, Debug)]
pub(super) struct BySize<T>(Vec<(Entry, Option<T>)>);

impl<T: Copy> BySize<T> {
    fn new(planner: &Planner, entries: &[Entry], read: impl Fn(&Entry) -> Result<T>) -> Self {
        let mut warned = Vec::new();
        let usable = |entry: &Entry| {
            // The most items, since those take the most threads.
            let choice =
                read(entry).and_then(|it| planner.grid(entry.geometry, 1 << 30).map(|_| it));
            if let Err(why) = &choice
                && planner.context.rank == 0
                && !warned.contains(&why.to_string())
            {
                tracing::warn!("the table's entry for {} bytes is not used; {why}", entry.bytes);
                warned.push(why.to_string());
            }
            (entry.clone(), choice.ok())
        };
        Self(entries.iter().map(usable).collect())
    }

    /// The largest entry that is not above `bytes`, or else the first.
    pub fn get(&self, bytes: usize, is_symmetric: bool) -> Option<T> {
        let suitable = || self.0.iter().filter(|(entry, _)| is_symmetric || !entry.is_symmetric);
        suitable().rfind(|(entry, _)| entry.bytes <= bytes).or_else(|| suitable().next())?.1
    }
}

pub(super) fn reductions(
    planner: &Planner,
    entries: &[Entry],
    has_multicast: bool,
) -> BySize<Choice> {
    BySize::new(planner, entries, |entry| {
        let algorithm: Algorithm = entry.algorithm.parse()?;
        if algorithm.needs_multicast() && !has_multicast {
            return Err(lacks_multicast(algorithm));
        }
        Ok(Choice { algorithm, geometry: entry.geometry })
    })
}

pub(super) fn gathers(planner: &Planner, entries: &[Entry]) -> BySize<Geometry> {
    BySize::new(planner, entries, |Entry { algorithm, geometry, .. }| {
        require!(
            [GATHER_ALGORITHM, "fullmesh2"].contains(&algorithm.as_str()),
            "algorithm",
            "must be {GATHER_ALGORITHM}, not {algorithm:?}"
        );
        Ok(*geometry)
    })
}

pub(super) fn lacks_multicast(algorithm: Algorithm) -> Error {
    let rule = format!("{algorithm} needs a GPU for each rank, and a switch with multicast");
    Error::argument("algorithm", rule)
}
