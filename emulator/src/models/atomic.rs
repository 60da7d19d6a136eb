//! NVIDIA's atomics on global memory (PTX ISA, "atom" and "membar/fence"). Other ranks run on other
//! host threads, so these are the host's own.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst, fence};

use super::{Model, flushed};
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::{ALIGNMENT_SHIFT, WRITES},
    site::Frame,
};

/// From the old value and the two operands.
type Change = fn(u64, u64, u64) -> u64;

pub fn find(opcode: &str) -> Option<Model> {
    match opcode {
        "fence.acq_rel.gpu" | "fence.acq_rel.sys" => Some(Model::Thread(|_, _| {
            fence(SeqCst);
            Ok(Flow::Continue)
        })),
        _ => parse(opcode).map(|_| Model::Thread(run)),
    }
}

/// The bytes of the element, and what becomes of it.
fn parse(opcode: &str) -> Option<(u64, Change)> {
    let rest = opcode.strip_prefix("atom.relaxed.")?;
    let operation = rest.strip_prefix("gpu.").or(rest.strip_prefix("sys."))?;
    let change: Change = match operation {
        "add.s32" | "add.u32" | "add.u64" => |old, x, _| old.wrapping_add(x),
        "add.f32" => |old, x, _| {
            let [old, x] =
                [old, x].map(|bits| f32::from_bits(flushed(f32::from_bits(bits as u32))));
            flushed(old + x).into()
        },
        "max.s32" => |old, x, _| (old as i32).max(x as i32) as u64,
        "min.s32" => |old, x, _| (old as i32).min(x as i32) as u64,
        "max.s64" => |old, x, _| (old as i64).max(x as i64) as u64,
        "min.s64" => |old, x, _| (old as i64).min(x as i64) as u64,
        "max.u32" => |old, x, _| old.max(x),
        "min.u32" => |old, x, _| old.min(x),
        "and.b32" | "and.b64" => |old, x, _| old & x,
        "or.b32" | "or.b64" => |old, x, _| old | x,
        "xor.b32" | "xor.b64" => |old, x, _| old ^ x,
        "exch.b32" | "exch.b64" => |_, x, _| x,
        "cas.b16" | "cas.b32" | "cas.b64" => {
            |old, expected, x| if old == expected { x } else { old }
        }
        _ => return None,
    };
    Some((operation[operation.len() - 2..].parse::<u64>().ok()? / 8, change))
}

fn run(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (bytes, change) = parse(&frame.site.name).ok_or("runs an unknown atomic")?;
    let at =
        machine.translate(frame.thread, frame.u64(1), bytes, WRITES | bytes << ALIGNMENT_SHIFT)?;
    let next = |old: u64| change(old, frame.u64(2), frame.u64(3));
    macro_rules! update {
        ($atomic:ty) => {{
            // SAFETY: `translate` has found that many aligned, writable bytes.
            let word = unsafe { <$atomic>::from_ptr(at as _) };
            let (Ok(old) | Err(old)) =
                word.fetch_update(SeqCst, SeqCst, |old| Some(next(old.into()) as _));
            u64::from(old)
        }};
    }
    match bytes {
        2 => frame.set(0, update!(AtomicU16) as u32),
        4 => frame.set(0, update!(AtomicU32) as u32),
        _ => frame.set_u64(0, update!(AtomicU64)),
    }
    // The thread may be waiting for a lock.
    Ok(Flow::Poll)
}
