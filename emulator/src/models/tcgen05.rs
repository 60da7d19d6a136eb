//! Blackwell's tensor cores and tensor memory (PTX ISA, "TensorCore 5th Generation Family
//! Instructions"), for one block and 128 rows.

use std::{collections::VecDeque, mem};

use super::{
    MEETING, Model, NO_EFFECT, TOKEN, barrier,
    matrix::{self, DEPTH_BYTES, Format},
    token_number,
};
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::SharedPlace,
    site::Frame,
};

const LANES: usize = 128;
const COLUMNS: usize = 512;

pub fn find(opcode: &str) -> Option<Model> {
    use Model::{Thread, Warp};
    Some(match opcode {
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32" => Warp(allocate),
        "tcgen05.dealloc.cta_group::1.sync.aligned.b32" => Warp(release),
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned" => MEETING,
        "tcgen05.fence::before_thread_sync" | "tcgen05.fence::after_thread_sync" => NO_EFFECT,
        "tcgen05.mma.cta_group::1.kind::f16" => {
            Thread(|machine, f| start(machine, f, &[Format::Fp16, Format::Bf16]))
        }
        "tcgen05.mma.cta_group::1.kind::f8f6f4" => {
            Thread(|machine, f| start(machine, f, &[Format::E4m3fn]))
        }
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64" => Thread(commit),
        "tcgen05.ld.sync.aligned.32x32b.x16.b32" => Warp(load),
        "tcgen05.wait::ld.sync.aligned" => Warp(await_loads),
        _ => return None,
    })
}

#[derive(Default)]
pub struct BlockState {
    /// [LANES, allocated columns]; empty if there are none.
    cells: Vec<f32>,
    open: Vec<Product>,
    /// They complete in order.
    commits: VecDeque<(Vec<Product>, SharedPlace)>,
}

impl BlockState {
    pub fn check_released(&self) -> Result<()> {
        if self.cells.is_empty() {
            Ok(())
        } else {
            Err("ends its block without releasing tensor memory".into())
        }
    }

    fn pitch(&self) -> usize {
        self.cells.len() / LANES
    }

    fn check_columns(&self, first: usize, count: usize) -> Result<()> {
        let allocated = self.pitch();
        if first + count <= allocated {
            Ok(())
        } else {
            Err(format!(
                "uses columns {first}..{} out of bounds of its {allocated} of tensor memory",
                first + count
            ))
        }
    }
}

struct Product {
    first_column: usize,
    columns: usize,
    descriptors: [u64; 2],
    format: Format,
    accumulates: bool,
}

fn state<'m>(machine: &'m mut Machine<'_>, thread: usize) -> &'m mut BlockState {
    &mut machine.blocks[machine.threads[thread].block].tensor_memory
}

/// "Tensor Memory Allocation". A block gets one allocation here, at column 0.
fn allocate(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let (frame, count) = (lanes[0], lanes[0].u32(1) as usize);
    let cells = &mut state(machine, frame.thread).cells;
    if !count.is_power_of_two() || !(32..=COLUMNS).contains(&count) || !cells.is_empty() {
        return Err(format!(
            "allocates {count} columns of tensor memory, which is not one power of two from 32 to 512"
        ));
    }
    *cells = vec![f32::NAN; LANES * count];
    machine.shared(machine.locate(frame.thread, frame.u32(0))?, 4)?.fill(0);
    Ok(Flow::Continue)
}

fn release(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let state = state(machine, lanes[0].thread);
    if (lanes[0].u32(0), lanes[0].u32(1) as usize) != (0, state.pitch()) {
        return Err("releases other tensor memory than it allocated".into());
    }
    state.cells = Vec::new();
    Ok(Flow::Continue)
}

/// "Instruction Descriptor" and "Shared Memory Descriptor". `formats` are the kind's, by code.
fn start(machine: &mut Machine<'_>, frame: Frame, formats: &[Format]) -> Result<Flow> {
    let (instruction, descriptors) = (frame.u32(3) as usize, [frame.u64(1), frame.u64(2)]);
    let field = |bit: usize, width: usize| instruction >> bit & ((1 << width) - 1);
    let (code, columns) = (field(7, 3), field(17, 6) * 8);
    let is_plain =
        instruction == 1 << 4 | code << 7 | code << 10 | (columns / 8) << 17 | (LANES / 16) << 24;
    let is_swizzled = descriptors.iter().all(|descriptor| descriptor >> 46 == 1 | 2 << (61 - 46));
    let is_known = is_plain
        && is_swizzled
        && columns.is_multiple_of(16)
        && (16..=256).contains(&columns)
        && frame.u32(0) >> 16 == 0;
    let format = *formats
        .get(code)
        .filter(|_| is_known)
        .ok_or("gives tcgen05.mma descriptors that have no model")?;

    let (first_column, accumulates, state) =
        (frame.u32(0) as usize, frame.u32(4) != 0, state(machine, frame.thread));
    state.check_columns(first_column, columns)?;
    if !accumulates {
        // Whoever has yet to read the old sums gets NaN.
        let pitch = state.pitch();
        state
            .cells
            .chunks_mut(pitch)
            .for_each(|lane| lane[first_column..][..columns].fill(f32::NAN));
    }
    state.open.push(Product { first_column, columns, descriptors, format, accumulates });
    Ok(Flow::Continue)
}

fn commit(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (thread, done) = (frame.thread, machine.locate(frame.thread, frame.u32(0))?);
    let state = state(machine, thread);
    state.commits.push_back((mem::take(&mut state.open), done));
    machine.in_flight.push((thread, Box::new(move |machine| complete_oldest(machine, thread))));
    Ok(Flow::Continue)
}

/// "Data Path Layout Organization": with 128 rows, row m lies in lane m.
fn complete_oldest(machine: &mut Machine<'_>, thread: usize) -> Result<()> {
    let Some((products, done)) = state(machine, thread).commits.pop_front() else { return Ok(()) };
    for Product { first_column, columns, descriptors: [a, b], format, accumulates } in products {
        let a = matrix::shared_operand(machine, done.block, a, format, 0, LANES)?;
        let b = matrix::shared_operand(machine, done.block, b, format, 0, columns)?;
        let state = state(machine, thread);
        state.check_columns(first_column, columns)?;
        let pitch = state.pitch();
        let sums = &mut state.cells[first_column..];
        if !accumulates {
            sums.chunks_mut(pitch).for_each(|lane| lane[..columns].fill(0.0));
        }
        matrix::multiply(sums, pitch, &a, &b, DEPTH_BYTES / format.size());
    }
    barrier::update(machine, done, 1, 0)
}

/// "Matrix Fragments for Shape 32x32b" and "Access Restrictions".
fn load(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    const COUNT: usize = 16;
    let (thread, address) = (lanes[0].thread, lanes[0].u32(COUNT) as usize);
    let (first_lane, column) = (address >> 16, address & 0xffff);
    if first_lane != machine.threads[thread].index % LANES
        || lanes.iter().any(|frame| frame.u32(COUNT) as usize != address)
    {
        return Err("reads lanes of tensor memory that are not its warp's".into());
    }
    let memory = &machine.blocks[machine.threads[thread].block].tensor_memory;
    memory.check_columns(column, COUNT)?;
    for (frame, cells) in lanes.iter().zip(memory.cells.chunks(memory.pitch()).skip(first_lane)) {
        let loads = &mut machine.threads[frame.thread].tensor_loads;
        for (register, cell) in cells[column..][..COUNT].iter().enumerate() {
            frame.set(register, TOKEN | loads.len() as u32);
            loads.push(cell.to_bits());
        }
    }
    Ok(Flow::Continue)
}

fn await_loads(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    for frame in lanes {
        let loads = &mut machine.threads[frame.thread].tensor_loads;
        for &result in &frame.site.results {
            let held = frame.read(result, 0);
            frame.write(
                result,
                0,
                token_number(held).and_then(|number| loads.get(number).copied()).unwrap_or(held),
            );
        }
        loads.clear();
    }
    Ok(Flow::Continue)
}
