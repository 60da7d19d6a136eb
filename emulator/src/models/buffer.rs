//! Raw buffer loads (CDNA ISA, "Vector Memory Operations": "Buffer Resource", "Range Checking" and
//! "Memory Buffer Load to LDS").
//!
//! A load into LDS poisons its place when it starts, and fills it only when a wait demands that. So
//! reading too early and starting too early both show. Every other access is complete at once.

use std::collections::VecDeque;

use super::{Model, copy::Piece};
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::SharedPlace,
    site::Frame,
};

/// The last word of a resource, with a data format of 32 bits and no swizzle.
const PLAIN_WORDS: u32 = 0x2_0000;

pub fn find(intrinsic: &str, is_cdna4: bool) -> Option<Model> {
    Some(match intrinsic {
        "raw.buffer.load.v4i32" => Model::Warp(load),
        "raw.buffer.load.lds" if is_cdna4 => Model::Warp(load_to_lds),
        "s.waitcnt" => Model::Thread(wait),
        _ => return None,
    })
}

/// Its loads into LDS, the oldest first.
#[derive(Default)]
pub struct ThreadState(VecDeque<Piece>);

impl ThreadState {
    pub fn check_drained(&self) -> Result<()> {
        self.0.is_empty().then_some(()).ok_or("exits with loads into LDS in flight".into())
    }
}

/// The frame's operands from `offset` on are the lane's offset and then those that must be zero.
/// The check goes word by word, and one outside the range gives zero.
fn fetch(machine: &mut Machine<'_>, frame: Frame, first: Frame, offset: usize) -> Result<[u8; 16]> {
    if (0..4).any(|word| frame.part(1, word) != first.part(1, word)) {
        return Err("gives a buffer load a resource on which its wave does not agree".into());
    }
    let (base, range) = (frame.u64(1), u64::from(frame.part(1, 2)));
    let has_options = (1..=3).any(|it| frame.u32(offset + it) != 0);
    if frame.part(1, 3) != PLAIN_WORDS
        || has_options
        || (base >> 48 != 0 && !machine.kernel.is_traced)
    {
        return Err("gives a buffer load a resource or an option that has no model".into());
    }
    let start = u64::from(frame.u32(offset));
    let (inside, mut bytes) = ((range.saturating_sub(start).min(16) / 4 * 4) as usize, [0; 16]);
    if inside > 0 {
        bytes[..inside].copy_from_slice(machine.global(frame.thread, base + start, inside)?);
    }
    Ok(bytes)
}

fn load(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    for &frame in lanes {
        for (word, bytes) in fetch(machine, frame, lanes[0], 2)?.as_chunks().0.iter().enumerate() {
            frame.set_part(0, word, u32::from_le_bytes(*bytes));
        }
    }
    Ok(Flow::Continue)
}

/// M0 holds one address for the wave, and the lanes' bytes follow each other from there.
fn load_to_lds(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let start = machine.locate(lanes[0].thread, lanes[0].u32(2))?;
    for (lane, &frame) in lanes.iter().enumerate() {
        if frame.u32(2) != lanes[0].u32(2) || frame.u32(3) != 16 {
            return Err("loads into LDS other than 16 bytes a lane from one address on".into());
        }
        let bytes = fetch(machine, frame, lanes[0], 4)?;
        let piece = Piece::start(
            machine,
            SharedPlace { offset: start.offset + 16 * lane, ..start },
            16,
            bytes,
        )?;
        machine.threads[frame.thread].buffer_loads.0.push_back(piece);
    }
    Ok(Flow::Continue)
}

/// S_WAITCNT has the vector memory count in bits 0 to 3 and 14 to 15. Other loads count too on the
/// chip, so it waits for no fewer than this does.
fn wait(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let later = (frame.u32(1) & 15 | frame.u32(1) >> 14 << 4) as usize;
    while machine.threads[frame.thread].buffer_loads.0.len() > later {
        machine.threads[frame.thread]
            .buffer_loads
            .0
            .pop_front()
            .map(|it| it.land(machine))
            .transpose()?;
    }
    Ok(Flow::Continue)
}
