//! Blackwell's tensor cores and tensor memory (PTX ISA, "TensorCore 5th Generation Family
//! Instructions"), for one block or a pair, with 128 rows in each.

use std::{collections::VecDeque, mem, ops::Range};

use super::{
    MEETING, Model, NO_EFFECT, TOKEN, barrier,
    matrix::{self, DEPTH_BYTES, Format},
    token_number,
};
use crate::{
    Result, fp8,
    machine::{Block, Flow, Machine},
    memory::SharedPlace,
    site::Frame,
};

const LANES: usize = 128;
const COLUMNS: usize = 512;
const NO_MODEL: &str = "gives tcgen05 descriptors that have no model";

pub fn find(opcode: &str) -> Option<Model> {
    use Model::{Thread, Warp};
    // The models take the group's size from their site.
    Some(match opcode.replace("cta_group::2", "cta_group::1").as_str() {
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
        "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale" => Thread(start_mx),
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16"
        | "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X" => {
            Thread(start_nvfp4)
        }
        "tcgen05.cp.cta_group::1.32x128b.warpx4" => Thread(start_copy),
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64" => {
            Thread(|machine, f| commit(machine, f, None))
        }
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64" => {
            Thread(|machine, f| commit(machine, f, Some(f.u32(1))))
        }
        "tcgen05.ld.sync.aligned.32x32b.x8.b32" => Warp(|machine, lanes| load(machine, lanes, 8)),
        "tcgen05.ld.sync.aligned.32x32b.x16.b32" => Warp(|machine, lanes| load(machine, lanes, 16)),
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
    commits: VecDeque<(Vec<Operation>, Vec<SharedPlace>)>,
    /// The size of the group that has allocated it.
    group: usize,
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

/// With the blocks that take part.
type Operation = (Work, Range<usize>);

enum Work {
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
    /// Each operand's first column of scales, and the byte in them that is an e8m0. Without one, the
    /// four bytes are e4m3 scales of 16 terms each.
    scales: Option<[(usize, Option<usize>); 2]>,
    accumulates: bool,
}

fn state<'m>(machine: &'m mut Machine<'_>, thread: usize) -> &'m mut BlockState {
    &mut machine.blocks[machine.threads[thread].block].tensor_memory
}

/// "CTA Pair": the blocks whose ranks differ in the last bit.
fn group_of(machine: &Machine<'_>, frame: Frame) -> Result<Range<usize>> {
    let size = if frame.site.name.contains("cta_group::2") { 2 } else { 1 };
    let own = machine.threads[frame.thread].block;
    let is_whole = (machine.launch.cluster as usize).is_multiple_of(size);
    is_whole
        .then_some(own - own % size..own - own % size + size)
        .ok_or("has no block to pair with".into())
}

/// "Issue Granularity". Every instruction of a kernel has the same group, and one thread of a pair
/// issues for both. The model takes that of the first block, as CUTLASS does.
fn issuing_group(machine: &Machine<'_>, frame: Frame) -> Result<Range<usize>> {
    let group = group_of(machine, frame)?;
    let is_allocated =
        machine.blocks[group.clone()].iter().all(|it| it.tensor_memory.group == group.len());
    match is_allocated && group.start == machine.threads[frame.thread].block {
        true => Ok(group),
        false => Err(
            "issues tcgen05 work for a group that it does not lead, or that lacks tensor memory"
                .into(),
        ),
    }
}

/// "Tensor Memory Allocation". A block gets one allocation here, at column 0.
fn allocate(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let (frame, count) = (lanes[0], lanes[0].u32(1) as usize);
    let (group, state) = (group_of(machine, frame)?.len(), state(machine, frame.thread));
    if !count.is_power_of_two() || !(32..=COLUMNS).contains(&count) || !state.cells.is_empty() {
        return Err(format!(
            "allocates {count} columns of tensor memory, which is not one power of two from 32 to 512"
        ));
    }
    (state.cells, state.group) = (vec![f32::NAN; LANES * count], group);
    machine.shared(machine.locate(frame.thread, frame.u32(0))?, 4)?.fill(0);
    Ok(Flow::Continue)
}

/// The first of a pair to release takes the memory from both, so a read that is late shows.
fn release(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let (group, state) = (group_of(machine, lanes[0])?, state(machine, lanes[0].thread));
    if (lanes[0].u32(0), lanes[0].u32(1) as usize, group.len()) != (0, state.pitch(), state.group) {
        return Err("releases other tensor memory than it allocated".into());
    }
    (state.cells, state.group) = (Vec::new(), 0);
    machine.blocks[group].iter_mut().for_each(|it| it.tensor_memory.cells.fill(f32::NAN));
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

/// The same for "Block Scaling", of e4m3 or e2m1 with e8m0 scales.
fn start_mx(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let [a_byte, b_byte] = [29, 4].map(|bit| field(frame.u32(3), bit, 2));
    let codes = [7, 10].map(|bit| if field(frame.u32(3), bit, 3) == 5 { 5 } else { 0 });
    let formats = codes.map(|code| if code == 5 { Format::PaddedE2m1 } else { Format::E4m3fn });
    let scales = [(frame.u32(4) as usize, Some(a_byte)), (frame.u32(5) as usize, Some(b_byte))];
    let bits = b_byte << 4 | codes[0] << 7 | codes[1] << 10 | 1 << 23 | a_byte << 29;
    start_product(machine, frame, bits, formats, Some(scales))
}

fn start_nvfp4(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let scales = [4, 5].map(|operand| (frame.u32(operand) as usize, None));
    start_product(machine, frame, 1 << 7 | 1 << 10, [Format::E2m1; 2], Some(scales))
}

/// "Shared Memory Descriptor". `bits` are the instruction's, but for its shape.
fn start_product(
    machine: &mut Machine<'_>,
    frame: Frame,
    bits: usize,
    formats: [Format; 2],
    scales: Option<[(usize, Option<usize>); 2]>,
) -> Result<Flow> {
    let (columns, descriptors) = (field(frame.u32(3), 17, 6) * 8, [frame.u64(1), frame.u64(2)]);
    let group = issuing_group(machine, frame)?;
    let is_known = frame.u32(3) as usize
        == bits | (columns / 8) << 17 | (group.len() * LANES / 16) << 24
        && descriptors.iter().all(|it| [1, 1 | 2 << (61 - 46)].contains(&(it >> 46)))
        && columns.is_multiple_of(16)
        && (16..=256).contains(&columns)
        && frame.u32(0) >> 16 == 0;
    if !is_known {
        return Err(NO_MODEL.into());
    }

    let accumulates = frame.u32(if scales.is_some() { 6 } else { 4 }) != 0;
    let first_column = frame.u32(0) as usize;
    for Block { tensor_memory: state, .. } in &mut machine.blocks[group.clone()] {
        state.check_columns(first_column, columns)?;
        // Whoever has yet to read the old sums gets NaN.
        let pitch = state.pitch();
        let lanes = state.cells.chunks_mut(pitch).filter(|_| !accumulates);
        lanes.for_each(|lane| lane[first_column..][..columns].fill(f32::NAN));
    }
    let product = Product { first_column, columns, descriptors, formats, scales, accumulates };
    state(machine, frame.thread).open.push((Work::Product(product), group));
    Ok(Flow::Continue)
}

/// "tcgen05.cp", from rows that follow each other with no swizzle.
fn start_copy(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (first_column, descriptor) = (frame.u32(0) as usize, frame.u64(1));
    if descriptor >> 14 != (128 / 16) << (32 - 14) | 1 << (46 - 14) {
        return Err(NO_MODEL.into());
    }
    let (source, group) = ((descriptor & 0x3fff) as usize * 16, issuing_group(machine, frame)?);
    state(machine, frame.thread).open.push((Work::Copy { first_column, source }, group));
    Ok(Flow::Continue)
}

fn commit(machine: &mut Machine<'_>, frame: Frame, multicast: Option<u32>) -> Result<Flow> {
    issuing_group(machine, frame)?;
    let (thread, own) = (frame.thread, machine.locate(frame.thread, frame.u32(0))?);
    let in_rank = |rank| Ok(SharedPlace { block: machine.block_of_rank(own.block, rank)?, ..own });
    let done = match multicast {
        None => vec![own],
        Some(mask) => {
            (0..16).filter(|rank| mask >> rank & 1 == 1).map(in_rank).collect::<Result<_>>()?
        }
    };
    let state = state(machine, thread);
    state.commits.push_back((mem::take(&mut state.open), done));
    machine.in_flight.push((thread, Box::new(move |machine| complete_oldest(machine, thread))));
    Ok(Flow::Continue)
}

fn complete_oldest(machine: &mut Machine<'_>, thread: usize) -> Result<()> {
    let Some((operations, done)) = state(machine, thread).commits.pop_front() else {
        return Ok(());
    };
    for (work, group) in operations {
        for block in group.clone() {
            match &work {
                Work::Product(product) => multiply(machine, block, group.clone(), product)?,
                &Work::Copy { first_column, source } => {
                    let place = SharedPlace { block, offset: source };
                    let rows = machine.shared(place, 32 * 16)?.as_chunks::<4>().0.to_vec();
                    let state = &mut machine.blocks[block].tensor_memory;
                    state.check_columns(first_column, 4)?;
                    let pitch = state.pitch();
                    for (i, word) in rows.iter().cycle().take(4 * LANES).enumerate() {
                        state.cells[i / 4 * pitch + first_column + i % 4] =
                            f32::from_le_bytes(*word);
                    }
                }
            }
        }
    }
    done.into_iter().try_for_each(|barrier| barrier::update(machine, barrier, 1, 0))
}

/// One block's part. "Data Path Layout Organization": its row m lies in lane m, and each block of
/// the group has an equal share of b's rows. By "Scale Factor A ID" and "B ID", the scales of an
/// operand's row r are in lane r % 32 and column r / 32.
fn multiply(
    machine: &mut Machine<'_>,
    block: usize,
    group: Range<usize>,
    product: &Product,
) -> Result<()> {
    let Product { first_column, columns, descriptors, formats, scales, accumulates } = *product;
    let (depth, share) = (formats[0].count_in(DEPTH_BYTES), columns / group.len());
    let mut a = matrix::shared_operand(machine, block, descriptors[0], formats[0], 0, LANES)?;
    let mut b = vec![0.0; depth * columns];
    for (rank, owner) in group.enumerate() {
        let part = matrix::shared_operand(machine, owner, descriptors[1], formats[1], 0, share)?;
        let pairs = b.chunks_mut(columns).zip(part.chunks(share));
        pairs.for_each(|(all, own)| all[rank * share..][..share].copy_from_slice(own));
    }
    let state = &mut machine.blocks[block].tensor_memory;
    let pitch = state.pitch();
    for (values, (column, byte)) in [&mut a, &mut b].into_iter().zip(scales.into_iter().flatten()) {
        let rows = values.len() / depth;
        state.check_columns(column, rows.div_ceil(32))?;
        for row in 0..rows {
            let bytes = state.cells[row % 32 * pitch + column + row / 32].to_le_bytes();
            let unsigned =
                |code: u8| if code < 128 { fp8::decode_fn(code) as f32 } else { f32::NAN };
            let factors =
                byte.map_or_else(|| bytes.map(unsigned), |it| [matrix::block_scale(bytes[it]); 4]);
            values[row..]
                .iter_mut()
                .step_by(rows)
                .enumerate()
                .for_each(|(k, it)| *it *= factors[k / 16]);
        }
    }
    state.check_columns(first_column, columns)?;
    let sums = &mut state.cells[first_column..];
    if !accumulates {
        sums.chunks_mut(pitch).for_each(|lane| lane[..columns].fill(0.0));
    }
    matrix::multiply(sums, pitch, &a, &b, depth);
    Ok(())
}

/// "Matrix Fragments for Shape 32x32b" and "Access Restrictions".
fn load(machine: &mut Machine<'_>, lanes: &[Frame], count: usize) -> Result<Flow> {
    let (thread, address) = (lanes[0].thread, lanes[0].u32(count) as usize);
    let (first_lane, column) = (address >> 16, address & 0xffff);
    if first_lane != machine.threads[thread].index % LANES
        || lanes.iter().any(|frame| frame.u32(count) as usize != address)
    {
        return Err("reads lanes of tensor memory that are not its warp's".into());
    }
    let memory = &machine.blocks[machine.threads[thread].block].tensor_memory;
    memory.check_columns(column, count)?;
    for (frame, cells) in lanes.iter().zip(memory.cells.chunks(memory.pitch()).skip(first_lane)) {
        let loads = &mut machine.threads[frame.thread].tensor_loads;
        for (register, cell) in cells[column..][..count].iter().enumerate() {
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
