//! Steps of set-up, in which every rank hears what the others say, or that one has failed.

use std::{fmt, os::fd::OwnedFd};

use serde::{Serialize, de::DeserializeOwned};

use super::Group;
use crate::{Error, Result, device::sharing::Ticket, sync::locked};

/// A value, and a descriptor that reaches only the sender's node.
type Said<T> = (T, Option<OwnedFd>);

impl Group {
    /// Every rank's value, once all have come to the `step`. If one has failed, so do all.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let all = self.share_with_descriptor(step, own.map(|value| (value, None)))?;
        Ok(all.into_iter().map(|(value, _)| value).collect())
    }

    pub(super) fn share_with_descriptor<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<Said<T>>,
    ) -> Result<Vec<Said<T>>> {
        share(step, own, |own| {
            let mut mesh = locked(&self.0.mesh);
            let of_node = mesh.exchange(own);
            let Some(rail) = &self.0.rail else { return of_node };

            // A node that has lost a rank tells the others, so that they do not wait.
            type Report = Result<Vec<String>, (usize, String)>;
            let text = |ticket: &Ticket| String::from_utf8_lossy(&ticket.bytes).into_owned();
            let report: Report = match &of_node {
                Ok(tickets) => Ok(tickets.iter().map(text).collect()),
                Err(Error::Rank { rank, message }) => Err((*rank, message.clone())),
                Err(other) => Err((self.rank(), other.to_string())),
            };
            let reports = rail.all_gather(&to_json(&report));
            let (of_node, mut all) = (of_node?, Vec::new());
            for report in reports? {
                let texts = parse::<Report>(all.len(), &report)?;
                let texts = texts.map_err(|(rank, message)| Error::Rank { rank, message })?;
                all.extend(
                    texts.into_iter().map(|it| Ticket { bytes: it.into(), descriptor: None }),
                );
            }
            all.iter_mut()
                .skip(self.node_peers().start)
                .zip(of_node)
                .for_each(|(it, own)| *it = own);
            Ok(all)
        })
    }

    /// Gives `own` back once the `step` has succeeded on every rank.
    pub(crate) fn together<T>(&self, step: &str, own: Result<T>) -> Result<T> {
        self.share(step, own.as_ref().map(|_| ()).map_err(Error::clone))?;
        own
    }

    /// Refuses all ranks unless they give the same value under each name.
    #[doc(hidden)]
    pub fn agree(&self, step: &str, terms: &[(&str, String)]) -> Result<()> {
        let all = self.share(step, Ok(terms.iter().map(|it| it.1.clone()).collect::<Vec<_>>()))?;
        terms.iter().enumerate().try_for_each(|(index, (name, _))| {
            require_equal(
                name,
                all.iter().map(|values| values.get(index).map_or("", String::as_str)),
            )
        })
    }
}

/// One step, over an `exchange` that gives every rank's ticket.
pub(super) fn share<T: Serialize + DeserializeOwned>(
    step: &str,
    own: Result<Said<T>>,
    exchange: impl FnOnce(Ticket) -> Result<Vec<Ticket>>,
) -> Result<Vec<Said<T>>> {
    let (said, descriptor, failure) = match own {
        Ok((value, descriptor)) => (Ok(value), descriptor, None),
        Err(error) => (Err(format!("{:.2000}", error.to_string())), None, Some(error)),
    };
    let all = exchange(Ticket { bytes: to_json(&(step, said)), descriptor });
    let all = failure.map_or(all, Err)?;
    let said = |(rank, it): (usize, &Ticket)| parse(rank, &it.bytes);
    let said: Vec<(String, Result<serde_json::Value, String>)> =
        all.iter().enumerate().map(said).collect::<Result<_>>()?;
    require_equal("step of set-up", said.iter().map(|(step, _)| step))?;
    let value = |(rank, ((_, said), ticket)): (usize, (_, Ticket))| match said {
        Ok(value) => Ok((parse(rank, &to_json(&value))?, ticket.descriptor)),
        Err(why) => Err(Error::rank(rank, format!("failed at {step}: {why}"))),
    };
    said.into_iter().zip(all).enumerate().map(value).collect()
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

pub(super) fn parse<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|_| Error::rank(rank, "cannot be understood; it may run another version"))
}

/// Every rank gets the same error, which blames the first that differs from rank 0.
pub(super) fn require_equal<T: PartialEq + fmt::Display>(
    name: &str,
    mut values: impl Iterator<Item = T>,
) -> Result<()> {
    let Some(first) = values.next() else { return Ok(()) };
    match (1..).zip(values).find(|(_, value)| *value != first) {
        Some((rank, value)) => Err(Error::rank(
            rank,
            format!("differs from rank 0 in its {name}: {value}, not {first}"),
        )),
        None => Ok(()),
    }
}
