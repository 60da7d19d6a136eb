//! How ranks find each other and become a group.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{
    Deadlines, Group, Member, Topology,
    agreement::{parse, require_equal, share, to_json},
    mesh::{Address, Mesh},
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
        })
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
    /// bytes hold a secret.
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
        let topology = Topology::of_names(&Vec::from_iter(hellos.iter().map(|it| &*it.node)))?;
        let node_peers =
            hellos[topology.node_peers(rank)].iter().map(|hello| hello.address.clone());
        let mesh =
            Mesh::connect(&listener, rank, &Vec::from_iter(node_peers), true, deadlines.set_up);
        if topology.is_one_node() {
            return Self::over(mesh?, device, rank, deadlines);
        }

        // Until there are rails, a rank can tell other nodes of a failure only through the caller.
        let mut parts = None;
        let introduce = || {
            let (mesh, nccl) = (mesh?, Nccl::open_for(device.facts().id)?);
            let rail_id = if rank < topology.node_size { nccl.new_id()? } else { Vec::new() };
            let nccl_version = nccl.version.clone();
            parts = Some((mesh, nccl, Arc::new(Status::new(device)?)));
            Ok((Introduction { nccl_version, rail_id, ..Introduction::of(device)? }, None))
        };
        let ticket = |bytes| Ticket { bytes, descriptor: None };
        let all = share("joining", introduce(), |own| {
            Ok(all_gather(&own.bytes)?.into_iter().map(ticket).collect())
        })?;
        let all = Vec::from_iter(all.into_iter().map(|it| it.0));
        let Some((mesh, nccl, status)) = parts.filter(|_| all.len() == hellos.len()) else {
            return Err(Error::argument("all_gather", "gave another number of ranks than before"));
        };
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
        }));
        group.together("connecting the nodes", Ok(())).map(|()| group)
    }

    /// A rank for each of up to 16 `devices`, which may repeat. Give each a thread and a stream.
    pub fn of_threads(devices: &[Device], deadlines: Deadlines) -> Result<Vec<Self>> {
        deadlines.validate()?;
        Topology::new(devices.len(), 1)?;
        let all = devices.iter().map(Introduction::of).collect::<Result<Vec<_>>>()?;
        let meshes = Mesh::of_pairs(devices.len(), deadlines.set_up)?;
        let member = |(rank, mesh)| Self::of_one_node(mesh, &devices[rank], rank, &all, deadlines);
        meshes.into_iter().enumerate().map(member).collect()
    }

    /// `mesh` reaches all ranks.
    pub(super) fn over(
        mut mesh: Mesh,
        device: &Device,
        rank: usize,
        deadlines: Deadlines,
    ) -> Result<Self> {
        let own = Introduction::of(device).map(|it| (it, None));
        let all = share("joining", own, |own| mesh.exchange(own))?;
        let all = Vec::from_iter(all.into_iter().map(|it| it.0));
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
        })))
    }
}
