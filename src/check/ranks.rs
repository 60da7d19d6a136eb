//! Runs the ranks of a group as threads.

use std::{
    collections::BTreeSet,
    panic,
    sync::{Barrier, Mutex},
    thread,
    time::Duration,
};

use fastrand::Rng;

use super::{Failure, Outcome};
use crate::{
    Deadlines, Device, Error, Group, Result, Stream,
    device::{cuda, hip},
    group::Topology,
    sync::locked,
    view::DeviceId,
};

pub(crate) fn is_emulated(device: &Device) -> bool {
    matches!(device.facts().id, DeviceId::Emulator(_))
}

/// Emulated ranks may have few cores between them.
pub(crate) fn deadlines(device: &Device) -> Deadlines {
    Deadlines::default().call(Duration::from_secs(if is_emulated(device) { 120 } else { 10 }))
}

/// Under compute-sanitizer, a wait for one stream is a wait for every kernel on the GPU.
pub(crate) fn is_sanitized() -> bool {
    std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some()
}

/// Makes calls and waits for them. A rank may run ahead of the others, except under the sanitizer:
/// there its next kernel would wait for a rank that is waiting for that kernel.
pub(crate) fn complete(
    group: &Group,
    stream: &Stream,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let in_step = |done| if is_sanitized() { group.together("keeping step", done) } else { done };
    in_step(Ok(()))?;
    in_step(launch())?;
    in_step(stream.synchronize().and(group.check()))
}

/// `device`, and then the other GPUs that can be in a group with it and with each other.
fn gpus_with(device: &Device) -> Vec<Device> {
    static KNOWN: Mutex<Vec<(DeviceId, Vec<Device>)>> = Mutex::new(Vec::new());
    let (own, mut known) = (device.facts().id, locked(&KNOWN));
    let (count, id_of): (_, fn(u32) -> DeviceId) = match own {
        DeviceId::Cuda(_) => (cuda::driver::device_count(), DeviceId::Cuda),
        DeviceId::Hip(_) => (hip::device_count(), DeviceId::Hip),
        _ => return vec![device.clone()],
    };
    let mut gpus = vec![device.clone()];
    if let Some((_, others)) = known.iter().find(|(id, _)| *id == own) {
        return [&gpus[..], others].concat();
    }
    for other in (0..count.unwrap_or(0)).map(id_of).filter(|id| *id != own).flat_map(Device::open) {
        gpus.push(other);
        if !Group::can_join(&gpus) {
            gpus.pop();
        }
    }
    known.push((own, gpus[1..].to_vec()));
    gpus
}

/// A device for each rank. They share GPUs only when there are too few.
pub(crate) fn spread(device: &Device, ranks: usize) -> Vec<Device> {
    gpus_with(device).into_iter().cycle().take(ranks).collect()
}

/// A case's weights, which every GPU of its ranks needs a copy of.
pub(crate) struct OnEachGpu<T>(Vec<(DeviceId, T)>);

impl<T> OnEachGpu<T> {
    /// `make` gets the same random numbers for each.
    pub fn new(
        stream: &Stream,
        rng: &mut Rng,
        make: impl Fn(&Stream, &mut Rng) -> Result<T>,
    ) -> Result<Self> {
        let (start, mut copies) = (rng.clone(), Vec::new());
        copies.push((stream.device().facts().id, make(stream, rng)?));
        for gpu in &gpus_with(stream.device())[1..] {
            let stream = Stream::new(gpu)?;
            copies.push((gpu.facts().id, make(&stream, &mut start.clone())?));
            stream.synchronize()?;
        }
        Ok(Self(copies))
    }

    pub fn on(&self, stream: &Stream) -> &T {
        let own = self.0.iter().find(|(id, _)| *id == stream.device().facts().id);
        &own.unwrap_or(&self.0[0]).1
    }
}

/// The pairs of GPUs that this process's ranks have been on together.
static CROSSED: Mutex<BTreeSet<[String; 2]>> = Mutex::new(BTreeSet::new());

pub(crate) fn crossed_links() -> Vec<[String; 2]> {
    locked(&CROSSED).iter().cloned().collect()
}

pub(crate) fn on_ranks<T: Send>(
    device: &Device,
    ranks: usize,
    deadlines: Deadlines,
    body: impl Fn(&Group, &Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    on_devices(&spread(device, ranks), deadlines, |group, stream| body(group, stream))
}

/// The same on pretended nodes, of which only the emulator can have several.
pub(crate) fn on_nodes<T: Send>(
    device: &Device,
    topology: Topology,
    deadlines: Deadlines,
    body: impl Fn(&Group, &Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    let ranks = topology.ranks();
    if topology.is_one_node() {
        return on_ranks(device, ranks, deadlines, body);
    }
    let (barrier, said) = (Barrier::new(ranks), Mutex::new(vec![Vec::new(); ranks]));
    let all_gather = |rank: usize, own: &[u8]| {
        let said = || locked(&said);
        barrier.wait();
        said()[rank] = own.into();
        barrier.wait();
        Ok(said().clone())
    };
    let join = |rank: usize| {
        let node = (rank / topology.node_size).to_string();
        move || Group::on_node(node, device, deadlines, |own| all_gather(rank, own))
    };
    let streams = (0..ranks).map(|_| Stream::new(device)).collect::<Result<_>>()?;
    on_threads((0..ranks).map(join), streams, |group, stream| body(group, stream))
}

/// Each rank's result. Of several failures it gives one that is not the echo of another.
pub(crate) fn on_devices<T: Send>(
    devices: &[Device],
    deadlines: Deadlines,
    body: impl Fn(&Group, &mut Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    let groups = Group::of_threads(devices, deadlines)?;
    let names = || devices.iter().map(|it| it.facts().id.to_string());
    let pairs = names().flat_map(|own| names().map(move |peer| [own.clone(), peer]));
    locked(&CROSSED).extend(pairs.filter(|[own, peer]| own < peer));
    let streams = devices.iter().map(Stream::new).collect::<Result<_>>()?;
    on_threads(groups.into_iter().map(|group| || Ok(group)), streams, body)
}

fn on_threads<T: Send, Join: FnOnce() -> Result<Group> + Send>(
    joins: impl Iterator<Item = Join>,
    mut streams: Vec<Stream>,
    body: impl Fn(&Group, &mut Stream) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    let mut outcomes: Vec<Outcome<T>> = thread::scope(|scope| {
        let body = &body;
        let start = |(join, stream): (Join, _)| {
            thread::Builder::new()
                .stack_size(crate::parallel::STACK_BYTES)
                .spawn_scoped(scope, move || body(&join()?, stream))
        };
        let threads: Vec<_> = joins.zip(&mut streams).map(start).collect();
        let end = |thread: std::io::Result<thread::ScopedJoinHandle<'_, Outcome<T>>>| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
            Err(error) => {
                Err(Error::Unavailable(format!("a rank's thread did not start: {error}")).into())
            }
        };
        threads.into_iter().map(end).collect()
    });
    outcomes.sort_by_key(|outcome| matches!(outcome, Err(Failure::Error(Error::Rank { .. }))));
    outcomes.into_iter().collect()
}

pub(super) fn describe(Topology { nodes, node_size }: Topology) -> String {
    format!("nodes {nodes} x {node_size}")
}
