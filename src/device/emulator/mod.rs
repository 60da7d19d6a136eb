//! The emulator as a device. Memory is the host's, and work runs on the caller's thread before the
//! call returns. The kernels themselves run in a library of their own, which alone links LLVM.

mod abi;
mod launch;
mod sharing;

use std::{
    collections::HashMap,
    ffi::{CStr, CString},
    path::PathBuf,
    ptr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use libloading::Library;
use memmap2::{MmapMut, MmapOptions};

use self::abi::Region;
use super::{Argument, Backend, Facts, Function, Grid, Handle, LibraryCall, Rows};
use crate::{
    Error, Result, Target,
    error::require,
    locate,
    platform::{Output, Platform},
    sync::locked,
    view::DeviceId,
};

const FILE: &str = "libwarpsmith_emulator.so";
const ADVICE: &str = "`pip install 'warpsmith[emulator]'` brings it, `make build` makes it in a checkout, and WARPSMITH_EMULATOR can name its file";
/// Few, so that even small problems give every block several tiles.
const SMS: usize = 4;

#[derive(Clone)]
enum Task {
    Launch(Function, Grid, Vec<Argument>),
    Fill(Rows, u8),
    Duplicate { from: u64, to: u64, bytes: usize },
    Library(LibraryCall),
}

#[derive(Default)]
struct State {
    allocations: HashMap<u64, MmapMut>,
    /// By stream.
    captures: HashMap<usize, Vec<Task>>,
    graphs: HashMap<usize, Arc<[Task]>>,
}

pub(crate) struct Emulator {
    facts: Facts,
    load: abi::Load,
    run: abi::Run,
    seed: u64,
    next_handle: AtomicUsize,
    state: Mutex<State>,
}

/// The library: where `WARPSMITH_EMULATOR` says, where `make build` leaves it, or in its wheel.
pub(crate) fn locate() -> Result<PathBuf> {
    let beside_program = std::env::current_exe().ok().map(|program| program.with_file_name(FILE));
    let built = locate::checkout().map(|checkout| checkout.join("target/release").join(FILE));
    let found = match locate::variable("WARPSMITH_EMULATOR") {
        Some(named) => named.is_file().then_some(named),
        None => {
            let near = [beside_program, built].into_iter().flatten().find(|path| path.is_file());
            near.or_else(|| locate::library(&[FILE]))
        }
    };
    found.ok_or_else(|| Error::Unavailable(format!("the emulator was not found; {ADVICE}")))
}

impl Emulator {
    pub fn open(target: Target) -> Result<Self> {
        let path = locate()?;
        let unusable = |why: &dyn std::fmt::Display| {
            Error::Unavailable(format!("{} cannot be used ({why}); {ADVICE}", path.display()))
        };
        // SAFETY: the file is the emulator, which is never unloaded. Its version is read before
        // any other symbol is trusted to have the type that abi.rs gives it.
        let (load, run) = unsafe {
            let library =
                &*Box::leak(Box::new(Library::new(&path).map_err(|error| {
                    unusable(std::error::Error::source(&error).unwrap_or(&error))
                })?));
            let version = **library
                .get::<*const u32>("WARPSMITH_EMULATOR_VERSION")
                .map_err(|error| unusable(&error))?;
            if version != abi::VERSION {
                return Err(unusable(&"it is from another release"));
            }
            let load = *library.get("warpsmith_emulator_load").map_err(|error| unusable(&error))?;
            (load, *library.get("warpsmith_emulator_run").map_err(|error| unusable(&error))?)
        };
        let seed = std::env::var("WARPSMITH_EMULATOR_SEED").map_or(Ok(0), |text| text.parse());
        let seed =
            seed.map_err(|_| Error::argument("WARPSMITH_EMULATOR_SEED", "must be a whole number"))?;
        let platform = Platform { target, output: Output::Bitcode, driver: None };
        let facts = Facts {
            id: DeviceId::Emulator(target),
            name: "emulated on the CPU".into(),
            platform,
            sms: SMS,
        };
        Ok(Self {
            facts,
            load,
            run,
            seed,
            next_handle: AtomicUsize::new(1),
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    fn new_handle(&self) -> Handle {
        Handle(self.next_handle.fetch_add(1, Ordering::Relaxed))
    }

    /// Records the task if its stream is being captured, and else runs it.
    ///
    /// # Safety
    /// The task's memory is alive, and its function came from `load`.
    unsafe fn submit(&self, stream: Handle, task: &Task) -> Result<()> {
        if let Some(recorded) = self.state().captures.get_mut(&stream.0) {
            recorded.push(task.clone());
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match task {
                Task::Launch(function, grid, arguments) => {
                    return self.run_kernel(*function, *grid, arguments);
                }
                Task::Library(call) => return call(stream),
                Task::Fill(rows, byte) => {
                    row_starts(*rows).for_each(|row| row.write_bytes(*byte, rows.width))
                }
                Task::Duplicate { from, to, bytes } => {
                    ptr::copy(*from as *const u8, *to as _, *bytes)
                }
            }
        }
        Ok(())
    }

    fn refuse_under_capture(&self, stream: Handle) -> Result<()> {
        require!(
            !self.state().captures.contains_key(&stream.0),
            "stream",
            "cannot copy to or from the host while it captures a graph"
        );
        Ok(())
    }
}

fn row_starts(rows: Rows) -> impl Iterator<Item = *mut u8> {
    (0..rows.count).map(move |row| (rows.address + (row * rows.pitch) as u64) as *mut u8)
}

fn failure(message: &abi::Message) -> Error {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(message)).unwrap_or_default();
    Error::Device { call: "the emulator", message: text.to_string_lossy().into_owned() }
}

impl Backend for Emulator {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // Pages take memory only once they are touched, so gigabytes of padding cost nothing.
        let mut memory = MmapOptions::new()
            .len(bytes.max(1))
            .no_reserve_swap()
            .map_anon()
            .map_err(|error| Error::Device { call: "mmap", message: error.to_string() })?;
        let address = memory.as_mut_ptr() as u64;
        self.state().allocations.insert(address, memory);
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        self.state().allocations.remove(&address);
    }

    unsafe fn upload(&self, stream: Handle, rows: Rows, bytes: &[u8]) -> Result<()> {
        self.refuse_under_capture(stream)?;
        for (row, bytes) in row_starts(rows).zip(bytes.chunks(rows.width)) {
            // SAFETY: by the trait's contract.
            unsafe { row.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }

    unsafe fn download(&self, stream: Handle, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        self.refuse_under_capture(stream)?;
        for (row, bytes) in row_starts(rows).zip(bytes.chunks_mut(rows.width)) {
            // SAFETY: by the trait's contract.
            unsafe { row.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        }
        Ok(())
    }

    unsafe fn fill(&self, stream: Handle, rows: Rows, byte: u8) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { self.submit(stream, &Task::Fill(rows, byte)) }
    }

    unsafe fn duplicate(&self, stream: Handle, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { self.submit(stream, &Task::Duplicate { from, to, bytes }) }
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(self.new_handle())
    }

    unsafe fn destroy_stream(&self, _: Handle) {}

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn follow(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn time(&self, _: Handle, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let started = Instant::now();
        work().map(|()| started.elapsed())
    }

    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function> {
        let [kernel, target] = [kernel, self.facts.platform.target.name()]
            .map(|name| CString::new(name).unwrap_or_default());
        let (bitcode, mut message) =
            (Region { address: binary.as_ptr() as u64, bytes: binary.len() as u64 }, [0; 1024]);
        // SAFETY: the bitcode and the strings outlive the call.
        let handle =
            unsafe { (self.load)(bitcode, kernel.as_ptr(), target.as_ptr(), &mut message) };
        if handle.is_null() {
            Err(failure(&message))
        } else {
            Ok(Function { handle: Handle(handle as usize), shared_bytes })
        }
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        function: Function,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let limit = self.facts.platform.target.shared_bytes();
        require!(
            function.shared_bytes as usize <= limit,
            "kernel",
            "asks for more than the target's {limit} bytes of shared memory"
        );
        // SAFETY: by the trait's contract.
        unsafe { self.submit(stream, &Task::Launch(function, grid, arguments.into())) }
    }

    unsafe fn call_library(&self, stream: Handle, call: LibraryCall) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { self.submit(stream, &Task::Library(call)) }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        Ok(self.state().captures.contains_key(&stream.0))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mut state = self.state();
        require!(!state.captures.contains_key(&stream.0), "stream", "is capturing a graph already");
        state.captures.insert(stream.0, Vec::new());
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (graph, mut state) = (self.new_handle(), self.state());
        let tasks = state.captures.remove(&stream.0).unwrap_or_default();
        state.graphs.insert(graph.0, tasks.into());
        Ok(graph)
    }

    unsafe fn replay(&self, graph: Handle, stream: Handle) -> Result<()> {
        let tasks = self.state().graphs.get(&graph.0).cloned().unwrap_or_default();
        // SAFETY: by the trait's contract, the graph's memory is still alive.
        tasks.iter().try_for_each(|task| unsafe { self.submit(stream, task) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        self.state().graphs.remove(&graph.0);
    }
}
