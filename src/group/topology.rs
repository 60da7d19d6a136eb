//! Which ranks share a node.

use std::fs;

use crate::{Error, Result, device::sharing, error::require, locate};

/// Failures name ranks in a byte.
pub(crate) const MAX_RANKS: usize = 256;

/// Nodes of equal size, each with consecutive ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Topology {
    pub nodes: usize,
    pub node_size: usize,
}

impl Topology {
    pub fn new(ranks: usize, nodes: usize) -> Result<Self> {
        require!(
            (1..=MAX_RANKS).contains(&ranks),
            "ranks",
            "must be 1 to {MAX_RANKS}, not {ranks}"
        );
        require!(
            nodes > 0 && ranks.is_multiple_of(nodes),
            "nodes",
            "must divide the {ranks} ranks, not be {nodes}"
        );
        let (node_size, most) = (ranks / nodes, sharing::MAX_RANKS);
        require!(node_size <= most, "ranks", "must be 1 to {most} on a node, not {node_size}");
        Ok(Self { nodes, node_size })
    }

    pub const fn one_node(ranks: usize) -> Self {
        Self { nodes: 1, node_size: ranks }
    }

    /// For listing kernels: nodes of `node_size`, or if that is not given of eight, as most are.
    /// Ranks that do not fill such nodes are taken to be on one. Some have no group at all.
    pub fn expected(ranks: usize, node_size: Option<usize>) -> Option<Self> {
        let size = node_size.unwrap_or(8);
        Self::new(ranks, if ranks.is_multiple_of(size) { ranks / size } else { 1 }).ok()
    }

    /// From each rank's node. Every rank comes to the same result.
    pub(super) fn of_names(names: &[&str]) -> Result<Self> {
        let nodes = Vec::from_iter(names.chunk_by(|a, b| a == b));
        let mut first = 0;
        for node in &nodes {
            if let Some(peer) = names[..first].iter().position(|name| *name == node[0]) {
                let what =
                    format!("is on rank {peer}'s node, but a node's ranks must be consecutive");
                return Err(Error::rank(first, what));
            }
            first += node.len();
        }
        if let Some(odd) = nodes.iter().position(|node| node.len() != nodes[0].len()) {
            let (size, usual) = (nodes[odd].len(), nodes[0].len());
            let what = format!(
                "starts a node of {size}, but the first has {usual} ranks; nodes must be equal, and \
                 a node's ranks must share a network namespace"
            );
            return Err(Error::rank(odd * usual, what));
        }
        Self::new(names.len(), nodes.len())
    }

    pub fn ranks(self) -> usize {
        self.nodes * self.node_size
    }

    pub fn is_one_node(self) -> bool {
        self.nodes == 1
    }

    /// The ranks of `rank`'s node.
    pub fn node_peers(self, rank: usize) -> std::ops::Range<usize> {
        let first = rank - rank % self.node_size;
        first..first + self.node_size
    }
}

pub(super) fn machine() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// The same for processes that can reach each other's sockets, unless `WARPSMITH_NODE` parts them.
pub(super) fn node_name() -> String {
    let (sockets, given) =
        (fs::read_link("/proc/self/ns/net").ok(), locate::variable("WARPSMITH_NODE"));
    format!("{} {sockets:?} {given:?}", machine())
}
