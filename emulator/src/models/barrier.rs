//! Barriers of a block, of a cluster, and in shared memory (PTX ISA, "Parallel Synchronization and
//! Communication Instructions": "bar", "barrier.cluster" and "mbarrier").

use foldhash::HashMap;

use super::Model;
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::SharedPlace,
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    use Model::{Thread, Warp};
    Some(match opcode {
        "bar.sync" => {
            Warp(|machine, lanes| meet(machine, lanes[0], lanes[0].u32(0), lanes[0].u32(1), true))
        }
        "bar.arrive" => {
            Warp(|machine, lanes| meet(machine, lanes[0], lanes[0].u32(0), lanes[0].u32(1), false))
        }
        "barrier.cluster.arrive.relaxed" => Thread(arrive_at_cluster),
        "barrier.cluster.wait.acquire" => Thread(wait_for_cluster),
        "mbarrier.init.shared::cta.b64" => Thread(init),
        "mbarrier.inval.shared::cta.b64" => Thread(invalidate),
        "mbarrier.arrive.shared::cta.b64" | "mbarrier.arrive.shared::cluster.b64" => {
            Thread(|machine, f| signal(machine, f, 1, 1, 0))
        }
        "mbarrier.arrive.expect_tx.shared::cta.b64" => {
            Thread(|machine, f| signal(machine, f, 1, 1, f.u32(2)))
        }
        "mbarrier.expect_tx.shared::cta.b64" => {
            Thread(|machine, f| signal(machine, f, 0, 0, f.u32(1)))
        }
        "mbarrier.try_wait.parity.shared::cta.b64" => {
            Thread(|machine, f| test(machine, f, Flow::Sleep))
        }
        "mbarrier.test_wait.parity.shared::cta.b64" => {
            Thread(|machine, f| test(machine, f, Flow::Poll))
        }
        _ => return None,
    })
}

#[derive(Default)]
pub struct BlockState {
    named: [Named; 16],
    /// By offset.
    in_memory: HashMap<usize, InMemory>,
}

/// Counts warps.
#[derive(Default)]
struct Named {
    arrived: usize,
    /// Zero for all that have not exited.
    expected: usize,
    sleepers: Vec<usize>,
}

/// A warp reaches the block's barrier `id`, which is for `threads` threads, or zero for all.
pub fn meet(
    machine: &mut Machine<'_>,
    frame: Frame,
    id: u32,
    threads: u32,
    waits: bool,
) -> Result<Flow> {
    let (thread, expected) =
        (&machine.threads[frame.thread], threads as usize / machine.warp_size());
    let (block, warp) = (thread.block, thread.warp);
    let barrier = machine.blocks[block]
        .barriers
        .named
        .get_mut(id as usize)
        .ok_or("names a barrier past the 16 of a block")?;
    if barrier.arrived > 0 && barrier.expected != expected {
        return Err(format!(
            "gives barrier {id} another thread count than the warps at it: a divergent barrier"
        ));
    }
    (barrier.arrived, barrier.expected) = (barrier.arrived + 1, expected);
    barrier.sleepers.extend(waits.then_some(warp));
    release_if_complete(machine, block, id as usize);
    Ok(if waits { Flow::Sleep } else { Flow::Continue })
}

pub fn release_if_complete(machine: &mut Machine<'_>, block: usize, id: usize) {
    let state = &mut machine.blocks[block];
    let barrier = &mut state.barriers.named[id];
    if barrier.arrived >= if barrier.expected == 0 { state.live_warps } else { barrier.expected } {
        let mut sleepers = std::mem::take(barrier).sleepers;
        machine.note_block_barrier(block);
        machine.rng.shuffle(&mut sleepers);
        sleepers.into_iter().for_each(|warp| machine.wake_warp(warp));
    }
}

/// Counts threads that have not exited.
#[derive(Default)]
pub struct ClusterState {
    live: usize,
    arrived: usize,
    phase: u64,
    sleepers: Vec<usize>,
}

impl ClusterState {
    pub fn new(live: usize) -> Self {
        Self { live, ..Self::default() }
    }

    fn release_if_complete(&mut self, ready: &mut Vec<usize>) {
        if self.arrived > 0 && self.arrived >= self.live {
            (self.arrived, self.phase) = (0, self.phase + 1);
            ready.append(&mut self.sleepers);
        }
    }
}

fn arrive_at_cluster(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let index = machine.cluster_of(frame.thread);
    let (cluster, awaited) =
        (&mut machine.clusters[index], &mut machine.threads[frame.thread].cluster_phase);
    if *awaited > cluster.phase {
        return Err("arrives twice at the cluster's barrier".into());
    }
    *awaited = cluster.phase + 1;
    cluster.arrived += 1;
    cluster.release_if_complete(&mut machine.ready);
    Ok(Flow::Continue)
}

fn wait_for_cluster(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let index = machine.cluster_of(frame.thread);
    let cluster = &mut machine.clusters[index];
    if cluster.phase >= machine.threads[frame.thread].cluster_phase {
        return Ok(Flow::Continue);
    }
    cluster.sleepers.push(frame.thread);
    Ok(Flow::Sleep)
}

/// Says whether the thread was the last.
pub fn leave_cluster(machine: &mut Machine<'_>, thread: usize) -> bool {
    let index = machine.cluster_of(thread);
    let cluster = &mut machine.clusters[index];
    cluster.live -= 1;
    cluster.arrived -= usize::from(machine.threads[thread].cluster_phase > cluster.phase);
    cluster.release_if_complete(&mut machine.ready);
    cluster.live == 0
}

struct InMemory {
    expected: u32,
    pending: u32,
    /// Expected less completed; it may dip below zero while arrivals are pending.
    bytes: i64,
    parity: u32,
    sleepers: Vec<usize>,
}

fn in_memory<'m>(machine: &'m mut Machine<'_>, place: SharedPlace) -> Result<&'m mut InMemory> {
    machine.shared(place, 8)?;
    let found = machine.blocks[place.block].barriers.in_memory.get_mut(&place.offset);
    found.ok_or_else(|| format!("uses the mbarrier at {}, which is not initialised", place.offset))
}

fn init(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (place, expected) = (machine.locate(frame.thread, frame.u32(0))?, frame.u32(1));
    machine.shared(place, 8)?;
    let barrier =
        InMemory { expected, pending: expected, bytes: 0, parity: 0, sleepers: Vec::new() };
    machine.blocks[place.block].barriers.in_memory.insert(place.offset, barrier);
    Ok(Flow::Continue)
}

fn invalidate(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let place = machine.locate(frame.thread, frame.u32(0))?;
    if !in_memory(machine, place)?.sleepers.is_empty() {
        return Err("invalidates an mbarrier that a thread is waiting at".into());
    }
    machine.blocks[place.block].barriers.in_memory.remove(&place.offset);
    Ok(Flow::Continue)
}

fn signal(
    machine: &mut Machine<'_>,
    frame: Frame,
    operand: usize,
    arrivals: u32,
    bytes: u32,
) -> Result<Flow> {
    let place = machine.locate(frame.thread, frame.u32(operand))?;
    update(machine, place, arrivals, bytes.into()).map(|()| Flow::Continue)
}

/// Counts arrivals, and bytes that are now expected, or if negative have landed.
pub fn update(
    machine: &mut Machine<'_>,
    place: SharedPlace,
    arrivals: u32,
    bytes: i64,
) -> Result<()> {
    machine.progress += 1;
    let barrier = in_memory(machine, place)?;
    barrier.bytes += bytes;
    barrier.pending = barrier
        .pending
        .checked_sub(arrivals)
        .ok_or("arrives at an mbarrier that has all its arrivals")?;
    if barrier.pending == 0 && barrier.bytes == 0 {
        (barrier.pending, barrier.parity) = (barrier.expected, barrier.parity ^ 1);
        let sleepers = std::mem::take(&mut barrier.sleepers);
        machine.ready.extend(sleepers);
        machine.note_block_barrier(place.block);
    }
    Ok(())
}

/// A thread that has to wait is told "not yet" and asks again, so it can miss a phase as on a GPU.
fn test(machine: &mut Machine<'_>, frame: Frame, if_not: Flow) -> Result<Flow> {
    let place = machine.locate(frame.thread, frame.u32(1))?;
    let barrier = in_memory(machine, place)?;
    let has_passed = barrier.parity != frame.u32(2);
    frame.set(0, has_passed.into());
    barrier.sleepers.extend((!has_passed && if_not == Flow::Sleep).then_some(frame.thread));
    Ok(if has_passed { Flow::Continue } else { if_not })
}
