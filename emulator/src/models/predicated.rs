//! NVIDIA's loads and stores of global memory under a predicate (PTX ISA, "ld", "st" and
//! "Predicated Execution").

use super::{Model, keep};
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::{ALIGNMENT_SHIFT, POISON, WRITES},
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    // A cache operator is only a hint.
    if opcode == "ld.global.cs.v4.b32" {
        return Some(Model::Thread(read::<16>));
    }
    if opcode == "discard.global.L2" {
        return Some(Model::Thread(discard));
    }
    let (is_load, form) = match opcode.strip_prefix("@p ld.global.") {
        Some(form) => (true, form),
        None => (false, opcode.strip_prefix("@p st.global.")?),
    };
    macro_rules! of {
        ($bytes:literal) => {
            Model::Thread(if is_load { load::<$bytes> } else { store::<$bytes> })
        };
    }
    Some(match form {
        "u8" => of!(1),
        "u16" => of!(2),
        "b32" => of!(4),
        "v2.b32" => of!(8),
        "v4.b32" => of!(16),
        _ => return None,
    })
}

/// The operands are the words, the address and the predicate.
fn load<const BYTES: usize>(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    if frame.u32(BYTES.div_ceil(4) + 1) == 0 {
        keep(&[frame])
    } else {
        read::<BYTES>(machine, frame)
    }
}

fn read<const BYTES: usize>(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (count, bytes) = (BYTES.div_ceil(4), BYTES as u64);
    let from =
        machine.translate(frame.thread, frame.u64(count), bytes, bytes << ALIGNMENT_SHIFT)?;
    let mut words = [0u32; 4];
    // SAFETY: `translate` has found that many readable bytes, and the words have room for them.
    unsafe { words.as_mut_ptr().cast::<u8>().copy_from(from as *const u8, BYTES) };
    (0..count).for_each(|index| frame.set(index, words[index]));
    Ok(Flow::Continue)
}

/// The operands are the address, the words and the predicate.
fn store<const BYTES: usize>(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (words, bytes) = ([1, 2, 3, 4].map(|operand| frame.u32(operand)), BYTES as u64);
    if frame.u32(BYTES.div_ceil(4) + 1) != 0 {
        let to = machine.translate(
            frame.thread,
            frame.u64(0),
            bytes,
            WRITES | bytes << ALIGNMENT_SHIFT,
        )?;
        // SAFETY: `translate` has found that many writable bytes, and the words have no fewer.
        unsafe { (to as *mut u8).copy_from(words.as_ptr().cast(), BYTES) };
    }
    Ok(Flow::Continue)
}

/// PTX ISA, "discard": the line holds anything from then on.
fn discard(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    const LINE: u64 = 128;
    let at =
        machine.translate(frame.thread, frame.u64(0), LINE, WRITES | LINE << ALIGNMENT_SHIFT)?;
    // SAFETY: `translate` has found that many writable bytes.
    unsafe { (at as *mut u8).write_bytes(POISON, LINE as usize) };
    Ok(Flow::Continue)
}
