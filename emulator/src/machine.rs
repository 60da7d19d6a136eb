//! The state of one launch: its resident blocks, warps and threads, and who waits for what.

use fastrand::Rng;
use memmap2::MmapMut;

use crate::{
    Result,
    abi::{Launch, Region, Team, Tensor},
    lower::Kernel,
    memory::POISON,
    models::{self, Model, amd, barrier, buffer, copy, tcgen05, wgmma},
    races,
    site::{Frame, Site},
};

/// What a thread does after an instruction. It fills a word, as a `Result` is read in words, and a
/// read that is wider than the write before it stalls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Flow {
    Continue,
    /// Until another thread wakes it.
    Sleep,
    /// Until the others have had their turn.
    Poll,
}

/// Asynchronous work. It lands when the schedule says, which is mostly as late as it can.
pub type Landing = Box<dyn FnOnce(&mut Machine<'_>) -> Result<()>>;

/// What a launch may touch.
pub type Memory<'a> = (&'a [Region], &'a [Team], &'a [Tensor]);

pub struct Thread {
    pub block: usize,
    pub warp: usize,
    /// Within its block.
    pub index: usize,
    pub stack: Region,
    pub is_live: bool,
    /// Its latest instruction, for the report of a deadlock.
    pub site: Option<&'static Site>,
    /// Of that or of its latest access. See `Kernel::at_line`.
    pub line: usize,
    pub copies: copy::ThreadState,
    pub buffer_loads: buffer::ThreadState,
    pub is_in_pipeline: bool,
    pub cluster_phase: u64,
    pub tensor_loads: Vec<u32>,
}

#[derive(Default)]
pub struct Warp {
    live_lanes: usize,
    /// Lanes that wait for the rest at an instruction of the whole warp.
    gathered: Vec<Frame>,
    pub products: wgmma::WarpState,
    /// The `clock` when its lanes last met.
    pub met_at: u32,
}

pub struct Block {
    pub index: u32,
    /// Page-aligned, as the swizzles need.
    pub shared: MmapMut,
    pub shared_bytes: usize,
    pub live_warps: usize,
    pub barriers: barrier::BlockState,
    pub tensor_memory: tcgen05::BlockState,
    pub races: races::BlockState,
}

/// Blocks, warps and threads are numbered by their slot, which a later block takes over.
pub struct Machine<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub regions: &'a [Region],
    pub teams: &'a [Team],
    pub tensors: &'a [Tensor],
    /// The arguments, the kernel's constants, and the tables from which AMD kernels read the grid.
    pub constants: Vec<Region>,
    /// Those of `regions` and `constants` that were found last, and so are tried first.
    pub latest_region: Region,
    pub latest_constant: Region,
    pub grid_tables: Box<amd::GridTables>,
    pub blocks: Vec<Block>,
    pub clusters: Vec<barrier::ClusterState>,
    pub warps: Vec<Warp>,
    pub threads: Vec<Thread>,
    pub ready: Vec<usize>,
    pub polling: Vec<usize>,
    /// With the thread that started each.
    pub in_flight: Vec<(usize, Landing)>,
    /// Counts writes, to tell waiting from deadlock.
    pub progress: u64,
    /// A kernel that does is taken to end its waits by itself.
    pub watches_clock: bool,
    /// Counts barriers.
    pub clock: u32,
    pub overwrites: Vec<races::Overwrite>,
    pub rng: Rng,
}

impl<'a> Machine<'a> {
    /// `stack` gives each thread slot's stack.
    pub fn new(
        kernel: &'a Kernel,
        launch: &'a Launch,
        arguments: &[Region],
        (regions, teams, tensors): Memory<'a>,
        slots: usize,
        stack: impl Fn(usize) -> Region,
    ) -> Result<Self> {
        let (threads, warp_size) = (launch.threads as usize, kernel.architecture.warp_size());
        let shared_bytes = kernel.static_shared_bytes + launch.shared_bytes as usize;
        let block = |_| {
            let shared =
                MmapMut::map_anon(shared_bytes.max(1)).map_err(|error| error.to_string())?;
            Ok(Block {
                index: 0,
                shared,
                shared_bytes,
                live_warps: 0,
                barriers: Default::default(),
                tensor_memory: Default::default(),
                races: Default::default(),
            })
        };
        let thread = |slot: usize| Thread {
            block: slot / threads,
            warp: slot / warp_size,
            index: slot % threads,
            stack: stack(slot),
            is_live: false,
            site: None,
            line: 0,
            copies: Default::default(),
            buffer_loads: Default::default(),
            is_in_pipeline: false,
            cluster_phase: 0,
            tensor_loads: Vec::new(),
        };
        let grid_tables = Box::new(amd::GridTables::new(launch));
        Ok(Self {
            kernel,
            launch,
            regions,
            teams,
            tensors,
            constants: [arguments, &kernel.constants, &[grid_tables.region()]].concat(),
            latest_region: Region { address: 0, bytes: 0 },
            latest_constant: grid_tables.region(),
            grid_tables,
            blocks: (0..slots).map(block).collect::<Result<_>>()?,
            clusters: (0..slots / launch.cluster as usize).map(|_| Default::default()).collect(),
            warps: (0..slots * threads / warp_size).map(|_| Warp::default()).collect(),
            threads: (0..slots * threads).map(thread).collect(),
            ready: Vec::new(),
            polling: Vec::new(),
            in_flight: Vec::new(),
            progress: 0,
            watches_clock: false,
            clock: 0,
            overwrites: Vec::new(),
            rng: Rng::with_seed(launch.seed),
        })
    }

    pub fn warp_size(&self) -> usize {
        self.kernel.architecture.warp_size()
    }

    pub fn cluster_of(&self, thread: usize) -> usize {
        self.threads[thread].block / self.launch.cluster as usize
    }

    /// Starts the cluster whose first block is `first_index` in a free slot, and gives its threads.
    pub fn start_cluster(&mut self, slot: usize, first_index: u32) -> std::ops::Range<usize> {
        let (size, threads, warp_size) =
            (self.launch.cluster as usize, self.launch.threads as usize, self.warp_size());
        for (block, index) in self.blocks[slot * size..][..size].iter_mut().zip(first_index..) {
            block.shared.fill(POISON);
            (block.index, block.live_warps, block.barriers) =
                (index, threads / warp_size, Default::default());
        }
        (slot * size..(slot + 1) * size).for_each(|block| self.note_block_barrier(block));
        self.clusters[slot] = barrier::ClusterState::new(size * threads);
        let range = slot * size * threads..(slot + 1) * size * threads;
        for thread in &mut self.threads[range.clone()] {
            (thread.is_live, thread.site, thread.copies, thread.cluster_phase) =
                (true, None, Default::default(), 0);
            self.warps[thread.warp].live_lanes = warp_size;
        }
        self.ready.extend(range.clone());
        range
    }

    #[inline]
    pub fn execute(&mut self, frame: Frame) -> Result<Flow> {
        self.judge_overwrites()?;
        let thread = &mut self.threads[frame.thread];
        (thread.site, thread.line) = (Some(frame.site), frame.site.line);
        let model = match frame.site.model {
            Model::Thread(model) => return model(self, frame),
            Model::Warp(model) => model,
        };
        let (index, warp_size) = (self.threads[frame.thread].warp, self.warp_size());
        let warp = &mut self.warps[index];
        if warp.live_lanes < warp_size {
            return Err(divergence(frame.site, "have exited"));
        }
        if let Some(other) =
            warp.gathered.first().filter(|other| !std::ptr::eq(other.site, frame.site))
        {
            return Err(divergence(frame.site, &format!("are at `{}` elsewhere", other.site.name)));
        }
        warp.gathered.push(frame);
        if warp.gathered.len() < warp_size {
            return Ok(Flow::Sleep);
        }

        let mut lanes = [frame; models::MAX_WARP_SIZE];
        warp.gathered.drain(..).for_each(|lane| lanes[lane.thread % warp_size] = lane);
        let lanes = &lanes[..warp_size];
        self.note_warp_barrier(index);
        if model(self, lanes)? == Flow::Continue {
            self.wake_warp(index);
        }
        // Even the last lane sleeps, so that it is not always the first to go on.
        Ok(Flow::Sleep)
    }

    pub fn wake_warp(&mut self, warp: usize) {
        let size = self.warp_size();
        self.ready.extend(warp * size..(warp + 1) * size);
    }

    /// Says whether the thread was the last of its cluster.
    pub fn exit(&mut self, thread: usize) -> Result<bool> {
        self.judge_overwrites()?;
        let state = &mut self.threads[thread];
        state.is_live = false;
        state.copies.check_drained()?;
        state.buffer_loads.check_drained()?;
        let (block, warp) = (state.block, &mut self.warps[state.warp]);
        if let Some(other) = warp.gathered.first() {
            return Err(format!(
                "exits while others of its warp wait at `{}`: a divergent barrier",
                other.site.name
            ));
        }
        warp.live_lanes -= 1;
        if warp.live_lanes == 0 {
            self.blocks[block].live_warps -= 1;
            barrier::release_if_complete(self, block, 0);
            if self.blocks[block].live_warps == 0 {
                self.blocks[block].tensor_memory.check_released()?;
            }
        }
        Ok(barrier::leave_cluster(self, thread))
    }

    pub fn describe(&self, thread: usize) -> String {
        let thread = &self.threads[thread];
        let (block, line) = (self.blocks[thread.block].index, self.kernel.at_line(thread.line));
        format!("block {block}, thread {}{line}", thread.index)
    }
}

fn divergence(site: &Site, others: &str) -> String {
    format!("is at `{}` while others of its warp {others}: a divergent barrier", site.name)
}
