//! Whether the GPUs of a node can map each other's memory.
//!
//! It is tried, not asked: a process that sees only its own GPU cannot ask the driver about another.

use serde::{Deserialize, Serialize};

use super::{Topology, agreement::share, mesh::Mesh};
use crate::{
    Device, Error, Result,
    device::sharing::{Link, Ticket},
};

/// A rank that cannot map the memory of another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Gap {
    rank: usize,
    peer: usize,
    why: String,
}

impl Gap {
    /// `advice` says what is to be done without peer access.
    pub fn refusal(&self, advice: &str) -> Error {
        let Self { rank, peer, why } = self;
        Error::rank(*rank, format!("has no peer access to rank {peer}'s GPU ({why}); {advice}"))
    }
}

fn gaps<'a>(
    (rank, device): (usize, &Device),
    own: &Link,
    peers: impl Iterator<Item = (usize, &'a Link, &'a Ticket)>,
) -> Vec<Gap> {
    let gap = |(peer, link, ticket): (usize, &Link, &Ticket)| {
        let error = device.backend().map_shared(ticket, link.page_bytes).err()?;
        Some(Gap { rank, peer, why: error.to_string() })
    };
    peers.filter(|(_, link, _)| link.gpu != own.gpu).filter_map(gap).collect()
}

fn is_one_gpu(links: &[Link]) -> bool {
    links.iter().all(|link| link.gpu == links[0].gpu)
}

/// The gaps of a node, which all its ranks look for together. `links` are theirs.
pub(super) fn of_node(
    mesh: &mut Mesh,
    (rank, device): (usize, &Device),
    links: &[Link],
) -> Result<Vec<Gap>> {
    if is_one_gpu(links) {
        return Ok(Vec::new());
    }
    let (first, own) = (rank - rank % links.len(), &links[rank % links.len()]);
    // The page lasts until every rank has had its turn.
    let mut _page = None;
    let made = device.backend().create_shared(own.page_bytes, true).map(|(page, ticket)| {
        _page = Some(page);
        (ticket.bytes, ticket.descriptor)
    });
    let all = share("offering a page", made, |own| mesh.exchange(own))?;
    let tickets =
        Vec::from_iter(all.into_iter().map(|(bytes, descriptor)| Ticket { bytes, descriptor }));
    let peers = (first..).zip(links).zip(&tickets).map(|((peer, link), it)| (peer, link, it));
    let found = Ok((gaps((rank, device), own, peers), None));
    let all = share("testing peer access", found, |own| mesh.exchange(own))?;
    Ok(all.into_iter().flat_map(|it| it.0).collect())
}

/// The first gap among the devices of one process.
pub(super) fn among(devices: &[Device]) -> Result<Option<Gap>> {
    let links = devices.iter().map(|it| it.backend().link()).collect::<Result<Vec<_>>>()?;
    if is_one_gpu(&links) {
        return Ok(None);
    }
    for (peer, (owner, link)) in devices.iter().zip(&links).enumerate() {
        let (_page, ticket) = owner.backend().create_shared(link.page_bytes, true)?;
        let gap = |(it, own)| gaps(it, own, [(peer, link, &ticket)].into_iter()).pop();
        if let Some(gap) = devices.iter().enumerate().zip(&links).find_map(gap) {
            return Ok(Some(gap));
        }
    }
    Ok(None)
}

/// Parts each node into the largest equal nodes that have no gap within them.
pub(super) fn part(topology: Topology, gaps: &[Gap]) -> Topology {
    let suits = |size: &usize| {
        topology.node_size.is_multiple_of(*size)
            && gaps.iter().all(|gap| gap.rank / size != gap.peer / size)
    };
    let node_size = (1..=topology.node_size).rev().find(suits).unwrap_or(1);
    Topology { nodes: topology.ranks() / node_size, node_size }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn machines_part_into_their_islands(
            (machines, islands, size) in (1..4usize, 1..5usize, 1..5usize),
        ) {
            let named = Topology { nodes: machines, node_size: islands * size };
            let pairs = (0..named.ranks())
                .flat_map(|rank| named.node_peers(rank).map(move |peer| (rank, peer)));
            let gaps = pairs.filter(|(rank, peer)| rank / size != peer / size);
            let gaps = Vec::from_iter(gaps.map(|(rank, peer)| Gap { rank, peer, why: "".into() }));
            prop_assert_eq!(part(named, &gaps), Topology { nodes: machines * islands, node_size: size });
        }
    }
}
