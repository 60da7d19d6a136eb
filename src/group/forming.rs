//! How ranks find each other and become a group.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{
    Deadlines, Group, Member, Topology,
    agreement::{parse, require_equal, share, to_json},
    mesh::{Address, Mesh},
    peer_access::{self, Gap},
    rail::Rail,
    status::Status,
    topology,
};
use crate::{
    Device, Error, Result,
    device::{
        nccl::Nccl,
        sharing::{Link, Ticket},
    },
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ONLY_PROCESSES: &str = "only a group that is formed by an all-gather, as from \
                              torch.distributed, can join such GPUs through NCCL";

/// What the caller's all-gather carries first.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    version: String,
    node: String,
    pub address: Address,
}

/// What a rank says of its device.
#[derive(Serialize, Deserialize)]
struct Introduction {
    version: String,
    target: String,
    link: Link,
    /// Both are empty on one node, and only the first node's ranks make ids.
    nccl_version: String,
    rail_id: Vec<u8>,
    /// The first rank of each machine tells the others of its gaps.
    gaps: Vec<Gap>,
}

impl Introduction {
    fn of(device: &Device) -> Result<Self> {
        let (facts, mut link) = (device.facts(), device.backend().link()?);
        // AMD names a GPU by its slot, which other machines have too.
        link.gpu = link.gpu.map(|gpu| format!("{} {gpu}", topology::machine()));
        Ok(Self {
            version: VERSION.into(),
            target: format!("{} with {} SMs", facts.platform.target, facts.sms),
            link,
            nccl_version: String::new(),
            rail_id: Vec::new(),
            gaps: Vec::new(),
        })
    }

    /// Those of the ranks that `mesh` reaches, and the gaps between their GPUs.
    fn of_node(mesh: &mut Mesh, device: &Device, rank: usize) -> Result<(Vec<Self>, Vec<Gap>)> {
        let all =
            share("joining", Self::of(device).map(|it| (it, None)), |own| mesh.exchange(own))?;
        let all = Vec::from_iter(all.into_iter().map(|it| it.0));
        let links = Vec::from_iter(all.iter().map(|it| it.link.clone()));
        Ok((all, peer_access::of_node(mesh, (rank, device), &links)?))
    }

    fn links(all: &[Self]) -> Result<Vec<Link>> {
        require_equal("version", all.iter().map(|it| &it.version))?;
        require_equal("GPU", all.iter().map(|it| &it.target))?;
        require_equal("page size", all.iter().map(|it| it.link.page_bytes))?;
        require_equal("version of NCCL", all.iter().map(|it| &it.nccl_version))?;
        Ok(all.iter().map(|it| it.link.clone()).collect())
    }
}

impl Group {
    /// Forms a group of the processes that call this. `all_gather` is called once, or twice if
    /// there are several nodes, and must give every rank's bytes in the order of the ranks. The
    /// bytes hold a secret. GPUs without peer access to each other count as different nodes.
    pub fn new(
        device: &Device,
        deadlines: Deadlines,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        Self::on_node(topology::node_name(), device, deadlines, all_gather)
    }

    pub(crate) fn on_node(
        node: String,
        device: &Device,
        deadlines: Deadlines,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        deadlines.validate()?;
        let address = Address::random()?;
        let listener = address.listen()?;
        let own = to_json(&Hello { version: VERSION.into(), node, address });
        let gathered = all_gather(&own)?;
        let rank = gathered.iter().position(|bytes| *bytes == own);
        let rank = rank.ok_or_else(|| Error::argument("all_gather", "lost this rank's bytes"))?;
        let hellos = gathered.iter().enumerate().map(|(rank, bytes)| parse::<Hello>(rank, bytes));
        let hellos = hellos.collect::<Result<Vec<_>>>()?;
        require_equal("version", hellos.iter().map(|hello| &hello.version))?;
        let named = Topology::of_names(&Vec::from_iter(hellos.iter().map(|it| &*it.node)))?;
        let connect = |topology: Topology| {
            let node_peers = hellos[topology.node_peers(rank)].iter().map(|it| it.address.clone());
            Mesh::connect(&listener, rank, &Vec::from_iter(node_peers), true, deadlines.set_up)
        };
        let met = connect(named).and_then(|mut mesh| {
            Introduction::of_node(&mut mesh, device, rank).map(|(all, gaps)| (mesh, all, gaps))
        });
        let met = match met {
            Ok((mesh, all, gaps)) if named.is_one_node() && gaps.is_empty() => {
                return Self::of_one_node(mesh, device, rank, &all, deadlines);
            }
            Err(error) if named.is_one_node() => return Err(error),
            other => other,
        };

        // Until there are rails, a rank can tell other nodes of a failure only through the caller.
        let mut parts = None;
        let introduce = || {
            let (mesh, _, mut gaps) = met?;
            let nccl = Nccl::open_for(device.facts().id).map_err(|lack| match gaps.first() {
                Some(gap) => gap.refusal(&format!("so they count as different nodes, and {lack}")),
                None => lack,
            })?;
            let rail_id = if rank < named.node_size { nccl.new_id()? } else { Vec::new() };
            let nccl_version = nccl.version.clone();
            gaps.retain(|_| rank.is_multiple_of(named.node_size));
            parts = Some((mesh, nccl, Arc::new(Status::new(device)?)));
            Ok((Introduction { nccl_version, rail_id, gaps, ..Introduction::of(device)? }, None))
        };
        let ticket = |bytes| Ticket { bytes, descriptor: None };
        let all = share("joining", introduce(), |own| {
            Ok(all_gather(&own.bytes)?.into_iter().map(ticket).collect())
        })?;
        let all = Vec::from_iter(all.into_iter().map(|it| it.0));
        let Some((mesh, nccl, status)) = parts.filter(|_| all.len() == hellos.len()) else {
            return Err(Error::argument("all_gather", "gave another number of ranks than before"));
        };
        let gaps = Vec::from_iter(all.iter().flat_map(|it| it.gaps.clone()));
        let topology = peer_access::part(named, &gaps);
        if let Some(gap) = gaps.first().filter(|_| rank == 0) {
            let outcome = format!("the group has {} nodes, joined by NCCL", topology.nodes);
            tracing::warn!("{}", gap.refusal(&outcome));
        }
        let mesh = if topology == named { mesh } else { connect(topology)? };
        let (links, id) = (Introduction::links(&all)?, &all[rank % topology.node_size].rail_id);
        let rail =
            Rail::join((nccl, id.clone()), device, status.clone(), (topology, rank), deadlines)?;
        let group = Self(Arc::new(Member {
            device: device.clone(),
            rank,
            topology,
            links,
            deadlines,
            mesh: Mutex::new(mesh),
            rail: Some(rail),
            status,
            regions: Mutex::default(),
            signal_pad: Default::default(),
            binds_tensors: false.into(),
        }));
        group.together("connecting the nodes", Ok(())).map(|()| group)
    }

    /// A rank for each of up to 16 `devices`, which may repeat. Give each a thread and a stream.
    pub fn of_threads(devices: &[Device], deadlines: Deadlines) -> Result<Vec<Self>> {
        deadlines.validate()?;
        Topology::new(devices.len(), 1)?;
        let all = devices.iter().map(Introduction::of).collect::<Result<Vec<_>>>()?;
        if let Some(gap) = peer_access::among(devices)? {
            return Err(gap.refusal(ONLY_PROCESSES));
        }
        let meshes = Mesh::of_pairs(devices.len(), deadlines.set_up)?;
        let member = |(rank, mesh)| Self::of_one_node(mesh, &devices[rank], rank, &all, deadlines);
        meshes.into_iter().enumerate().map(member).collect()
    }

    /// Whether the threads of a group can be on all of these.
    #[cfg(feature = "cli")]
    pub(crate) fn can_join(devices: &[Device]) -> bool {
        let all = devices.iter().map(Introduction::of).collect::<Result<Vec<_>>>();
        all.and_then(|all| Introduction::links(&all)).is_ok()
            && matches!(peer_access::among(devices), Ok(None))
    }

    /// `mesh` reaches all ranks.
    #[cfg(feature = "cli")]
    pub(super) fn over(
        mut mesh: Mesh,
        device: &Device,
        rank: usize,
        deadlines: Deadlines,
    ) -> Result<Self> {
        let (all, gaps) = Introduction::of_node(&mut mesh, device, rank)?;
        if let Some(gap) = gaps.first() {
            return Err(gap.refusal(ONLY_PROCESSES));
        }
        Self::of_one_node(mesh, device, rank, &all, deadlines)
    }

    fn of_one_node(
        mesh: Mesh,
        device: &Device,
        rank: usize,
        all: &[Introduction],
        deadlines: Deadlines,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Member {
            device: device.clone(),
            rank,
            topology: Topology::new(all.len(), 1)?,
            links: Introduction::links(all)?,
            deadlines,
            mesh: Mutex::new(mesh),
            rail: None,
            status: Arc::new(Status::new(device)?),
            regions: Mutex::default(),
            signal_pad: Default::default(),
            binds_tensors: false.into(),
        })))
    }
}
