//! Groups of the processes that torchrun or mpirun started, found from their variables alone.

use std::env;

use super::{
    Deadlines, Group, Topology,
    mesh::{Address, Mesh},
};
use crate::{Device, Error, Result, error::require};

/// The variables of a rank, the number of ranks, and how many of them are on this machine:
/// torchrun's, Open MPI's and MPICH's.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
];

/// What tells one job from another on the same machine.
const JOB: [&str; 4] =
    ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"];

/// This process's place in a launcher's job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launched {
    pub rank: usize,
    pub ranks: usize,
}

impl Launched {
    pub fn find() -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| {
                let refuse =
                    || Error::argument(name, format!("must be a whole number, not {text:?}"));
                text.trim().parse::<usize>().map_err(|_| refuse())
            };
            env::var(name).ok().map(parse).transpose()
        };
        for [rank_name, size_name, local_name] in LAUNCHERS {
            // Schedulers set the first two for jobs of one process as well, but not the third.
            let Some(local) = number(local_name)? else { continue };
            let Some((rank, ranks)) = number(rank_name)?.zip(number(size_name)?) else { continue };
            require!(
                local == ranks,
                size_name,
                "is {ranks}, but only {local} are on this machine; the command runs on one node"
            );
            Topology::new(ranks, 1)?;
            require!(rank < ranks, rank_name, "must be under {ranks}, not {rank}");
            return Ok(Some(Self { rank, ranks }));
        }
        Ok(None)
    }

    pub fn join(self, device: &Device, deadlines: Deadlines) -> Result<Group> {
        deadlines.validate()?;
        let job = JOB.map(env::var_os);
        let parent = job.iter().all(Option::is_none).then(rustix::process::getppid);
        let user = rustix::process::geteuid().as_raw();
        let address =
            |rank| Address::derived_from(format!("{user} {job:?} {parent:?} {rank}").as_bytes());
        let addresses: Vec<Address> = (0..self.ranks).map(address).collect();
        let listener = addresses[self.rank].listen()?;
        let mesh = Mesh::connect(&listener, self.rank, &addresses, false, deadlines.set_up)?;
        Group::over(mesh, device, self.rank, deadlines)
    }
}
