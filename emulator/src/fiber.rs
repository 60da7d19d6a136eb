//! Runs a launch: each GPU thread is a fiber, and a seeded schedule picks who goes next.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    time::{Duration, Instant},
};

use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::{
    Fault, Result,
    abi::{Launch, Region},
    lower::Kernel,
    machine::{Flow, Machine, Memory},
    memory::POLLS,
    provenance,
    site::{Frame, Site},
    stacks::{Slab, Stacks},
};

/// Threads that only poll may be waiting for a launch on another host thread, for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// And for so many rounds, as a busy host can let that time pass without running them.
const PATIENT_ROUNDS: u32 = 100;
/// Between asking the host whether to go on.
const ASKING_PERIOD: Duration = Duration::from_millis(40);

type Pause = Result<Flow>;

/// Kernel frames cannot be unwound, and own nothing, so an unfinished fiber is just forgotten.
struct Fiber(Coroutine<(), Pause, (), Slab>);

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: a suspended fiber holds no value with a destructor: `pause` has handed its over.
        unsafe { self.0.force_reset() }
    }
}

/// What the running fiber's calls from kernel code act on.
#[derive(Clone, Copy)]
struct Running {
    machine: *mut Machine<'static>,
    thread: usize,
    yielder: *const Yielder<(), Pause>,
}

thread_local! {
    static RUNNING: Cell<Running> = const { Cell::new(Running { machine: ptr::null_mut(), thread: 0, yielder: ptr::null() }) };
}

/// Hands control to the scheduler, which never comes back after a fault.
fn pause(running: Running, why: Pause) {
    // SAFETY: the yielder lives at the bottom of this very fiber.
    unsafe { (*running.yielder).suspend(why) };
    RUNNING.set(running);
}

/// Called by kernel code for each load and store. Gives the host address.
pub extern "C" fn access(address: u64, bytes: u64, flags: u64) -> u64 {
    let running = RUNNING.get();
    // SAFETY: the scheduler holds no reference to the machine while a fiber runs.
    let usual =
        || unsafe { (*running.machine).translate_usual(running.thread, address, bytes, flags) };
    (flags & POLLS == 0)
        .then(usual)
        .flatten()
        .unwrap_or_else(|| access_slowly(running, address, bytes, flags))
}

#[inline(never)]
fn access_slowly(running: Running, address: u64, bytes: u64, flags: u64) -> u64 {
    if flags & POLLS != 0 {
        pause(running, Ok(Flow::Poll));
    }
    // SAFETY: as for `access`.
    unsafe { (*running.machine).translate(running.thread, address, bytes, flags) }.unwrap_or_else(
        |fault| {
            pause(running, Err(fault));
            0
        },
    )
}

/// Called by kernel code for each GPU instruction.
///
/// # Safety
/// `site` was leaked by `lower`, and `words` is the calling function's array for operands.
pub unsafe extern "C" fn execute(site: *const Site, words: *mut u32) -> u64 {
    let running = RUNNING.get();
    // SAFETY: as for `access`, and the caller vouches for the rest.
    let step = || unsafe { (*running.machine).execute(Frame::new(&*site, running.thread, words)) };
    match catch_unwind(AssertUnwindSafe(step))
        .unwrap_or_else(|_| Err("met a bug in an instruction's model".into()))
    {
        Ok(Flow::Continue) => {}
        other => pause(running, other),
    }
    0
}

/// # Safety
/// The arguments and regions are live memory, and the arguments have the kernel's types.
pub unsafe fn run(
    kernel: &Kernel,
    launch: &Launch,
    arguments: &[Region],
    memory: Memory<'_>,
) -> Result<()> {
    let (threads, cluster) = (launch.threads as usize, launch.cluster as usize);
    let is_whole = threads.is_multiple_of(kernel.architecture.warp_size())
        && cluster > 0
        && launch.blocks.is_multiple_of(launch.cluster);
    if !is_whole || threads == 0 || arguments.len() != kernel.parameters.len() {
        return Err(
            "the launch does not have whole warps, whole clusters and the kernel's arguments"
                .into(),
        );
    }
    if threads > kernel.max_threads {
        return Err(format!(
            "blocks of {threads} threads exceed its bound of {}",
            kernel.max_threads
        ));
    }
    let (needed, limit) =
        (kernel.static_shared_bytes + launch.shared_bytes as usize, launch.shared_limit);
    if kernel.is_traced && needed > limit as usize {
        return Err(format!(
            "it needs {needed} bytes of shared memory, and the target has {limit}"
        ));
    }
    let mut arguments = arguments.to_vec();
    // SAFETY: the caller vouches for the arguments.
    let _copies =
        kernel.is_traced.then(|| unsafe { provenance::tag_arguments(&mut arguments, memory.2) });
    let slots = (launch.resident_blocks.min(launch.blocks) as usize).next_multiple_of(cluster);
    let mut stacks = Stacks::new(slots * threads)?;
    let mut machine = Machine::new(kernel, launch, &arguments, memory, slots, stacks.regions())?;
    let addresses: Vec<u64> = arguments.iter().map(|argument| argument.address).collect();
    let mut scheduler = Scheduler {
        machine: &raw mut machine,
        fibers: Vec::new(),
        arguments: addresses.as_ptr(),
        next_block: 0,
    };
    scheduler.fibers.resize_with(slots * threads, || None);
    (0..slots / cluster).for_each(|slot| scheduler.start_next_cluster(slot));
    scheduler.run()
}

struct Scheduler<'a> {
    /// A pointer, because fibers change the machine while they are being resumed from here.
    machine: *mut Machine<'a>,
    fibers: Vec<Option<Fiber>>,
    arguments: *const u64,
    next_block: u32,
}

impl<'a> Scheduler<'a> {
    fn machine(&mut self) -> &mut Machine<'a> {
        // SAFETY: `run` keeps the machine alive, and no fiber runs while this borrow lasts.
        unsafe { &mut *self.machine }
    }

    fn start_next_cluster(&mut self, slot: usize) {
        let (first, launch, entry) =
            (self.next_block, self.machine().launch, self.machine().kernel.entry);
        if first >= launch.blocks {
            return;
        }
        self.next_block += launch.cluster;
        let (machine, arguments) = (self.machine.cast(), self.arguments);
        for thread in self.machine().start_cluster(slot, first) {
            let stack = Slab(self.machine().threads[thread].stack);
            self.fibers[thread] = Some(Fiber(Coroutine::with_stack(
                stack,
                move |yielder: &Yielder<(), Pause>, ()| {
                    RUNNING.set(Running { machine, thread, yielder });
                    // SAFETY: `run` was promised the arguments, and the code checks every other access.
                    unsafe { entry(arguments) }
                },
            )));
        }
    }

    fn run(&mut self) -> Result<()> {
        let (mut last_progress, mut idle_rounds) = ((0, Instant::now()), 0u32);
        let (mut turns, mut last_asked) = (0u32, Instant::now());
        loop {
            let machine = self.machine();
            turns = turns.wrapping_add(1);
            if (turns % 256 == 0 || machine.ready.is_empty())
                && last_asked.elapsed() > ASKING_PERIOD
            {
                if (machine.launch.is_interrupted)() {
                    return Err("was interrupted".into());
                }
                last_asked = Instant::now();
            }
            // Now and then a copy is early, so that code cannot rely on its being late either.
            if !machine.in_flight.is_empty()
                && (machine.ready.is_empty() || machine.rng.u16(..4096) == 0)
            {
                let (thread, land) =
                    machine.in_flight.swap_remove(machine.rng.usize(..machine.in_flight.len()));
                land(machine)
                    .map_err(|fault| format!("a copy of {} {fault}", machine.describe(thread)))?;
            } else if let Some(thread) = pick(machine) {
                self.resume(thread)
                    .map_err(|fault| format!("{} {fault}", self.machine().describe(thread)))?;
            } else if machine.polling.is_empty()
                || (machine.progress == last_progress.0
                    && idle_rounds > PATIENT_ROUNDS
                    && last_progress.1.elapsed() > PATIENCE
                    && !machine.watches_clock)
            {
                return deadlock(machine).map_or(Ok(()), Err);
            } else {
                if machine.progress == last_progress.0 {
                    idle_rounds = idle_rounds.saturating_add(1);
                    std::thread::yield_now();
                } else {
                    (last_progress, idle_rounds) = ((machine.progress, Instant::now()), 0);
                }
                std::mem::swap(&mut machine.ready, &mut machine.polling);
            }
        }
    }

    fn resume(&mut self, thread: usize) -> Result<()> {
        let Some(fiber) = &mut self.fibers[thread] else {
            return Err("was woken after it had ended".into());
        };
        match fiber.0.resume(()) {
            CoroutineResult::Yield(why) => {
                if why? == Flow::Poll {
                    self.machine().polling.push(thread);
                }
            }
            CoroutineResult::Return(()) => {
                self.fibers[thread] = None;
                if self.machine().exit(thread)? {
                    let slot = self.machine().cluster_of(thread);
                    self.start_next_cluster(slot);
                }
            }
        }
        Ok(())
    }
}

/// Mostly one of the threads woken last. That lets a warp run far ahead of the rest, which shows a
/// missing barrier, and it is kind to the host's caches.
fn pick(machine: &mut Machine<'_>) -> Option<usize> {
    let (count, draw) = (machine.ready.len(), machine.rng.usize(..));
    let window = if draw % 1024 == 0 { count } else { count.min(8) };
    (count > 0).then(|| machine.ready.swap_remove(count - 1 - (draw >> 10) % window))
}

/// Names a thread for each instruction at which some are stuck; `None` if all have ended.
fn deadlock(machine: &Machine<'_>) -> Option<Fault> {
    let mut stuck: Vec<(usize, Option<*const Site>)> = Vec::new();
    for (slot, thread) in machine.threads.iter().enumerate().filter(|(_, thread)| thread.is_live) {
        let site = thread.site.filter(|_| !machine.polling.contains(&slot)).map(ptr::from_ref);
        if stuck.iter().all(|&(_, known)| known != site) {
            stuck.push((slot, site));
        }
    }
    let describe = |&(slot, site): &(usize, Option<_>)| match site.and(machine.threads[slot].site) {
        Some(site) => format!("{} waits at `{}`", machine.describe(slot), site.name),
        None => format!("{} polls memory that nobody writes", machine.describe(slot)),
    };
    let first_few: Vec<String> = stuck.iter().take(4).map(describe).collect();
    (!stuck.is_empty()).then(|| format!("deadlock: {}", first_few.join("; ")))
}
