//! Asynchronous copies (PTX ISA, "Data Movement and Conversion Instructions": "cp.async",
//! "cp.async.bulk.tensor" and "st.async").
//!
//! A copy poisons its destination when it starts and fills it late. So reading too early and
//! starting too early both show.

use std::{collections::VecDeque, mem};

use super::{Model, barrier};
use crate::{
    Result,
    abi::TensorMap,
    machine::{Flow, Machine},
    memory::{ALIGNMENT_SHIFT, POISON, SharedPlace, swizzled},
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    const LOAD_BOX: &str =
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes";
    Some(Model::Thread(match opcode {
        "cp.async.ca.shared.global" => |machine, f| start_piece(machine, f, f.u32(2)),
        "cp.async.cg.shared.global.L2::256B" => |machine, f| start_piece(machine, f, f.u32(3)),
        "cp.async.commit_group" => |machine, f| {
            let state = &mut machine.threads[f.thread].copies;
            state.groups.push_back(mem::take(&mut state.open));
            Ok(Flow::Continue)
        },
        "cp.async.wait_group" => await_groups,
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64" => arrive_after_pieces,
        // A cache policy changes no value, and is a copy's last operand.
        "createpolicy.fractional.L2::evict_first.b64" => |_, f| {
            f.set_u64(0, 0);
            Ok(Flow::Continue)
        },
        _ if matches!(opcode.strip_prefix(LOAD_BOX), Some("" | ".L2::cache_hint")) => {
            |machine, f| load_box(machine, f, None)
        }
        _ if matches!(
            opcode.strip_prefix(LOAD_BOX),
            Some(".multicast::cluster" | ".multicast::cluster.L2::cache_hint")
        ) =>
        {
            |machine, f| load_box(machine, f, Some(f.u32(6)))
        }
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group" => store_box,
        "cp.async.bulk.commit_group" => |machine, f| {
            let state = &mut machine.threads[f.thread].copies;
            state.committed_stores = state.stores.len();
            Ok(Flow::Continue)
        },
        "cp.async.bulk.wait_group.read" | "cp.async.bulk.wait_group" => await_stores,
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32" => send,
        _ => return None,
    }))
}

#[derive(Default)]
pub struct ThreadState {
    open: Vec<Piece>,
    groups: VecDeque<Vec<Piece>>,
    stores: Vec<TensorBox>,
    committed_stores: usize,
}

impl ThreadState {
    pub fn check_drained(&self) -> Result<()> {
        if self.stores.is_empty() {
            Ok(())
        } else {
            Err("exits while a tensor store still needs its shared memory".into())
        }
    }
}

pub(super) struct Piece {
    to: SharedPlace,
    size: usize,
    bytes: [u8; 16],
}

impl Piece {
    pub fn start(
        machine: &mut Machine<'_>,
        to: SharedPlace,
        size: usize,
        bytes: [u8; 16],
    ) -> Result<Self> {
        if !matches!(size, 4 | 8 | 16) || !to.offset.is_multiple_of(size) {
            return Err(format!(
                "copies {size} bytes to the misaligned shared address {}",
                to.offset
            ));
        }
        machine.shared(to, size)?.fill(POISON);
        Ok(Self { to, size, bytes })
    }

    pub fn land(&self, machine: &mut Machine<'_>) -> Result<()> {
        machine.shared(self.to, self.size).map(|to| to.copy_from_slice(&self.bytes[..self.size]))
    }
}

/// Reads `count` bytes, and fills the rest of the piece with zeros.
fn start_piece(machine: &mut Machine<'_>, frame: Frame, count: u32) -> Result<Flow> {
    let (from, size, count) = (frame.u64(1), frame.u32(2) as usize, count as usize);
    if count > size || (count > 0 && !from.is_multiple_of(size as u64)) {
        return Err(format!(
            "copies {count} of {size} bytes from the misaligned address {from:#x}"
        ));
    }
    let mut bytes = [0; 16];
    bytes[..count].copy_from_slice(machine.global(frame.thread, from, count)?);
    let piece = Piece::start(machine, machine.locate(frame.thread, frame.u32(0))?, size, bytes)?;
    machine.threads[frame.thread].copies.open.push(piece);
    Ok(Flow::Continue)
}

fn await_groups(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let groups = &mut machine.threads[frame.thread].copies.groups;
    let due: Vec<_> = groups.drain(..groups.len().saturating_sub(frame.u32(0) as usize)).collect();
    due.iter().flatten().try_for_each(|piece| piece.land(machine)).map(|()| Flow::Continue)
}

/// Lands `pieces` later, and then counts on the barrier that is the frame's `operand`.
fn land_later(
    machine: &mut Machine<'_>,
    frame: Frame,
    pieces: Vec<Piece>,
    operand: usize,
    arrivals: u32,
    bytes: i64,
) -> Result<Flow> {
    let done = machine.locate(frame.thread, frame.u32(operand))?;
    let land = move |machine: &mut Machine<'_>| {
        pieces.iter().try_for_each(|piece| piece.land(machine))?;
        barrier::update(machine, done, arrivals, -bytes)
    };
    machine.in_flight.push((frame.thread, Box::new(land)));
    Ok(Flow::Continue)
}

fn arrive_after_pieces(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let pieces = mem::take(&mut machine.threads[frame.thread].copies.open);
    land_later(machine, frame, pieces, 0, 1, 0)
}

fn send(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let bytes = std::array::from_fn(|i| frame.u32(1 + i / 4).to_le_bytes()[i % 4]);
    let piece = Piece::start(machine, machine.locate(frame.thread, frame.u32(0))?, 16, bytes)?;
    land_later(machine, frame, vec![piece], 5, 0, 16)
}

/// A box of a tensor, and its place in shared memory.
#[derive(Clone, Copy)]
struct TensorBox {
    map: TensorMap,
    /// Column, row and batch.
    corner: [i64; 3],
    shared: SharedPlace,
}

impl TensorBox {
    /// The map is the frame's operand `map`, and the coordinates follow it.
    fn of(machine: &mut Machine<'_>, frame: Frame, map: usize, shared: usize) -> Result<Self> {
        let address = machine.translate(
            frame.thread,
            frame.u64(map),
            size_of::<TensorMap>() as u64,
            64 << ALIGNMENT_SHIFT,
        )?;
        if !machine
            .constants
            .iter()
            .any(|argument| argument.address == address && argument.bytes > 32)
        {
            return Err("gives a tensor map that is not one of its arguments".into());
        }
        // SAFETY: the library passes arguments of this size only as tensor maps.
        let (corner, map) = ([1, 2, 3].map(|i| i64::from(frame.u32(map + i) as i32)), unsafe {
            *(address as *const TensorMap)
        });
        let shared = machine.locate(frame.thread, frame.u32(shared))?;
        // The rules of cuTensorMapEncodeTiled, and of the instruction.
        let is_aligned = [
            map.address,
            map.pitches[0],
            map.pitches[1],
            map.box_row_bytes,
            corner[0] as u64 * map.element_bytes,
        ]
        .iter()
        .all(|bytes| bytes.is_multiple_of(16));
        let fits = [map.box_rows, map.box_batches].iter().all(|extent| (1..=256).contains(extent))
            && map.box_row_bytes <= 256 * map.element_bytes;
        let suits_padding =
            [map.address, map.pitches[0], map.pitches[1]].iter().all(|it| it.is_multiple_of(32))
                && map.extents[0].is_multiple_of(64)
                && (map.box_row_bytes, corner[0], map.is_swizzled) == (64, 0, false);
        if !is_aligned
            || !fits
            || (map.pads_codes && !suits_padding)
            || !shared.offset.is_multiple_of(128)
        {
            return Err(
                "gives a tensor copy an unset map, too large a box, or a misaligned address".into(),
            );
        }
        Ok(Self { map, corner, shared })
    }

    fn bytes(&self) -> usize {
        (self.map.box_batches * self.map.box_rows * self.map.box_row_bytes) as usize
    }

    /// What it takes of shared memory.
    fn room(&self) -> usize {
        self.bytes() << usize::from(self.map.pads_codes)
    }

    /// For each 16 bytes of that: its shared offset, its global address, and how many of its
    /// bytes lie inside the tensor.
    fn pieces(&self) -> impl Iterator<Item = (usize, u64, usize)> {
        let (Self { map, corner: [column, row, batch], shared }, width) =
            (*self, self.map.box_row_bytes as usize);
        let piece = if map.pads_codes { 8 } else { 16 };
        (0..self.bytes()).step_by(piece).map(move |at| {
            let (batch, row, byte) = (
                batch + (at / width / map.box_rows as usize) as i64,
                row + (at / width % map.box_rows as usize) as i64,
                column * map.element_bytes as i64 + (at % width) as i64,
            );
            let is_inside =
                (row as u64) < map.extents[1] && (batch as u64) < map.extents[2] && byte >= 0;
            let inside = if is_inside {
                (map.extents[0] * map.element_bytes).saturating_sub(byte as u64).min(piece as u64)
            } else {
                0
            };
            let address =
                (batch * map.pitches[1] as i64 + row * map.pitches[0] as i64 + byte) as u64;
            let offset = if map.is_swizzled {
                swizzled(shared.offset + at, width)
            } else {
                shared.offset + at * 16 / piece
            };
            (offset, map.address.wrapping_add(address), inside as usize)
        })
    }
}

fn load_box(machine: &mut Machine<'_>, frame: Frame, multicast: Option<u32>) -> Result<Flow> {
    let (tensor_box, done) =
        (TensorBox::of(machine, frame, 1, 0)?, machine.locate(frame.thread, frame.u32(5))?);
    let own = tensor_box.shared.block;
    let blocks = match multicast {
        None => vec![own],
        Some(mask) => (0..16)
            .filter(|rank| mask >> rank & 1 == 1)
            .map(|rank| machine.block_of_rank(own, rank))
            .collect::<Result<_>>()?,
    };
    for block in blocks {
        machine.shared(SharedPlace { block, ..tensor_box.shared }, tensor_box.room())?.fill(POISON);
        let land = move |machine: &mut Machine<'_>| {
            for (offset, address, inside) in tensor_box.pieces() {
                let to = machine.shared(SharedPlace { block, offset }, 16)?;
                // What pads codes is left undefined, and the barrier does not count it.
                to[..if tensor_box.map.pads_codes { 8 } else { 16 }].fill(0);
                // SAFETY: the bytes lie inside the tensor that the map describes, which the
                // library made from a live view.
                unsafe { to.as_mut_ptr().copy_from(address as *const u8, inside) };
            }
            barrier::update(machine, SharedPlace { block, ..done }, 0, -(tensor_box.bytes() as i64))
        };
        machine.in_flight.push((frame.thread, Box::new(land)));
    }
    Ok(Flow::Continue)
}

fn store_box(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let tensor_box = TensorBox::of(machine, frame, 0, 4)?;
    machine.threads[frame.thread].copies.stores.push(tensor_box);
    Ok(Flow::Continue)
}

/// Shared memory is read only now, so overwriting it without this wait shows.
fn await_stores(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    if frame.u32(0) != 0 {
        return Err("leaves groups of tensor stores pending, which has no model".into());
    }
    let state = &mut machine.threads[frame.thread].copies;
    let due: Vec<TensorBox> =
        state.stores.drain(..mem::take(&mut state.committed_stores)).collect();
    for tensor_box in due {
        for (offset, address, inside) in tensor_box.pieces().filter(|&(.., inside)| inside > 0) {
            let mut bytes = [0; 16];
            bytes.copy_from_slice(machine.shared(SharedPlace { offset, ..tensor_box.shared }, 16)?);
            machine.write_global(frame.thread, address, &bytes[..inside])?;
        }
    }
    Ok(Flow::Continue)
}
