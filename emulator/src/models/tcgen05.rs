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
const NO_MODEL: &str = "gives tcgen05 descriptors that have no model";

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
        "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale" => Thread(start_scaled),
        "tcgen05.cp.cta_group::1.32x128b.warpx4" => Thread(start_copy),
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
    open: Vec<Operation>,
    /// They complete in order.
    commits: VecDeque<(Vec<Operation>, SharedPlace)>,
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

enum Operation {
    Product(Product),
    /// 32 rows of 16 bytes, from an offset in shared memory.
    Copy {
        first_column: usize,
        source: usize,
    },
}

struct Product {
    first_column: usize,
    columns: usize,
    descriptors: [u64; 2],
    formats: [Format; 2],
    /// Each operand's first column of scales, and the byte in them.
    scales: Option<[(usize, usize); 2]>,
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

fn field(instruction: u32, bit: u32, width: u32) -> usize {
    (instruction >> bit & ((1 << width) - 1)) as usize
}

/// "Instruction Descriptor". `formats` are the kind's, by code.
fn start(machine: &mut Machine<'_>, frame: Frame, formats: &[Format]) -> Result<Flow> {
    let code = field(frame.u32(3), 7, 3);
    let format = *formats.get(code).ok_or(NO_MODEL)?;
    start_product(machine, frame, 1 << 4 | code << 7 | code << 10, [format; 2], None)
}

/// The same for "Block Scaling", of e4m3 by e2m1 with e8m0 scales.
fn start_scaled(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let [a_byte, b_byte] = [29, 4].map(|bit| field(frame.u32(3), bit, 2));
    let scales = [(frame.u32(4) as usize, a_byte), (frame.u32(5) as usize, b_byte)];
    let bits = b_byte << 4 | 5 << 10 | 1 << 23 | a_byte << 29;
    start_product(machine, frame, bits, [Format::E4m3fn, Format::PaddedE2m1], Some(scales))
}

/// "Shared Memory Descriptor". `bits` are the instruction's, but for its shape.
fn start_product(
    machine: &mut Machine<'_>,
    frame: Frame,
    bits: usize,
    formats: [Format; 2],
    scales: Option<[(usize, usize); 2]>,
) -> Result<Flow> {
    let (columns, descriptors) = (field(frame.u32(3), 17, 6) * 8, [frame.u64(1), frame.u64(2)]);
    let is_known = frame.u32(3) as usize == bits | (columns / 8) << 17 | (LANES / 16) << 24
        && descriptors.iter().all(|descriptor| descriptor >> 46 == 1 | 2 << (61 - 46))
        && columns.is_multiple_of(16)
        && (16..=256).contains(&columns)
        && frame.u32(0) >> 16 == 0;
    if !is_known {
        return Err(NO_MODEL.into());
    }

    let accumulates = frame.u32(if scales.is_some() { 6 } else { 4 }) != 0;
    let (first_column, state) = (frame.u32(0) as usize, state(machine, frame.thread));
    state.check_columns(first_column, columns)?;
    if !accumulates {
        // Whoever has yet to read the old sums gets NaN.
        let pitch = state.pitch();
        state
            .cells
            .chunks_mut(pitch)
            .for_each(|lane| lane[first_column..][..columns].fill(f32::NAN));
    }
    let product = Product { first_column, columns, descriptors, formats, scales, accumulates };
    state.open.push(Operation::Product(product));
    Ok(Flow::Continue)
}

/// "tcgen05.cp", from rows that follow each other with no swizzle.
fn start_copy(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (first_column, descriptor) = (frame.u32(0) as usize, frame.u64(1));
    if descriptor >> 14 != (128 / 16) << (32 - 14) | 1 << (46 - 14) {
        return Err(NO_MODEL.into());
    }
    let source = (descriptor & 0x3fff) as usize * 16;
    state(machine, frame.thread).open.push(Operation::Copy { first_column, source });
    Ok(Flow::Continue)
}

fn commit(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (thread, done) = (frame.thread, machine.locate(frame.thread, frame.u32(0))?);
    let state = state(machine, thread);
    state.commits.push_back((mem::take(&mut state.open), done));
    machine.in_flight.push((thread, Box::new(move |machine| complete_oldest(machine, thread))));
    Ok(Flow::Continue)
}

fn complete_oldest(machine: &mut Machine<'_>, thread: usize) -> Result<()> {
    let Some((operations, done)) = state(machine, thread).commits.pop_front() else {
        return Ok(());
    };
    for operation in operations {
        match operation {
            Operation::Product(product) => multiply(machine, done.block, &product)?,
            Operation::Copy { first_column, source } => {
                let place = SharedPlace { offset: source, ..done };
                let rows = machine.shared(place, 32 * 16)?.as_chunks::<4>().0.to_vec();
                let state = state(machine, thread);
                state.check_columns(first_column, 4)?;
                let pitch = state.pitch();
                for (i, word) in rows.iter().cycle().take(4 * LANES).enumerate() {
                    state.cells[i / 4 * pitch + first_column + i % 4] = f32::from_le_bytes(*word);
                }
            }
        }
    }
    barrier::update(machine, done, 1, 0)
}

/// "Data Path Layout Organization": with 128 rows, row m lies in lane m. By "Scale Factor A ID" and
/// "B ID", the scales of an operand's row r are in lane r % 32 and column r / 32.
fn multiply(machine: &mut Machine<'_>, block: usize, product: &Product) -> Result<()> {
    let Product { first_column, columns, descriptors, formats, scales, accumulates } = *product;
    let mut operand = |index: usize, rows: usize| -> Result<Vec<f32>> {
        let mut values =
            matrix::shared_operand(machine, block, descriptors[index], formats[index], 0, rows)?;
        let Some((column, byte)) = scales.map(|both| both[index]) else { return Ok(values) };
        let state = &machine.blocks[block].tensor_memory;
        state.check_columns(column, rows.div_ceil(32))?;
        for row in 0..rows {
            let cell = state.cells[row % 32 * state.pitch() + column + row / 32];
            let scale = matrix::block_scale(cell.to_le_bytes()[byte]);
            values[row..].iter_mut().step_by(rows).for_each(|value| *value *= scale);
        }
        Ok(values)
    };
    let (a, b) = (operand(0, LANES)?, operand(1, columns)?);
    let state = &mut machine.blocks[block].tensor_memory;
    state.check_columns(first_column, columns)?;
    let pitch = state.pitch();
    let sums = &mut state.cells[first_column..];
    if !accumulates {
        sums.chunks_mut(pitch).for_each(|lane| lane[..columns].fill(0.0));
    }
    matrix::multiply(sums, pitch, &a, &b, DEPTH_BYTES / formats[0].size());
    Ok(())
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
