//! NVIDIA's accesses at system scope, its clock, and multicast addresses. Other ranks run on other
//! host threads, so these are the host's own atomic accesses.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use half::{bf16, f16};

use super::{Model, NO_EFFECT};
use crate::{
    Result,
    machine::{Flow, Machine},
    memory::{ALIGNMENT_SHIFT, WRITES},
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    use Model::Thread;
    Some(match opcode {
        // "Special Registers"
        "mov.u64 %globaltimer" => Thread(|machine, f| tell_time(machine, f, 1)),

        // "ld", "st" and "atom". "Memory Consistency Model": a vector is as many scalar accesses.
        "ld.relaxed.sys.global.b64" | "ld.acquire.sys.global.b64" => Thread(load::<1>),
        "ld.relaxed.sys.global.v2.b64" => Thread(load::<2>),
        "st.relaxed.sys.global.b64" | "st.release.sys.global.b64" => Thread(store::<1>),
        "st.relaxed.sys.global.v2.b64" => Thread(store::<2>),
        "atom.relaxed.sys.global.cas.b64" => Thread(|machine, f| {
            let [word] = words(machine, f, f.u64(1), WRITES)?;
            let (Ok(old) | Err(old)) =
                word.compare_exchange(f.u64(2), f.u64(3), Ordering::SeqCst, Ordering::SeqCst);
            f.set_u64(0, old);
            Ok(Flow::Continue)
        }),

        // "multimem.ld_reduce, multimem.st, multimem.red"
        "fence.proxy.alias" => NO_EFFECT,
        "multimem.st.relaxed.sys.global.b64" => {
            Thread(|machine, f| store_everywhere(machine, f, [f.u64(1)]))
        }
        "multimem.st.relaxed.sys.global.v4.f32" => Thread(|machine, f| {
            let pair = |low| u64::from(f.u32(low + 1)) << 32 | u64::from(f.u32(low));
            store_everywhere(machine, f, [pair(1), pair(3)])
        }),
        _ => match opcode.strip_prefix("multimem.ld_reduce.relaxed.sys.global.add.")? {
            "u32" => Thread(|machine, f| {
                load_sum(machine, f, 1, |terms| terms.iter().fold(0, |sum, &x| x.wrapping_add(sum)))
            }),
            "v4.f32" => Thread(|machine, f| {
                load_sum(machine, f, 4, |terms| sum(terms, f32::from_bits).to_bits())
            }),
            "acc::f32.v4.f16x2" => Thread(|machine, f| {
                let widen = |bits| f16::from_bits(bits).to_f32();
                load_sum(machine, f, 4, |terms| {
                    sum_pairs(terms, widen, |x| f16::from_f32(x).to_bits())
                })
            }),
            "acc::f32.v4.bf16x2" => Thread(|machine, f| {
                let widen = |bits| bf16::from_bits(bits).to_f32();
                load_sum(machine, f, 4, |terms| {
                    sum_pairs(terms, widen, |x| bf16::from_f32(x).to_bits())
                })
            }),
            _ => return None,
        },
    })
}

/// A clock that ticks every `nanoseconds`.
pub fn tell_time(machine: &mut Machine<'_>, frame: Frame, nanoseconds: u64) -> Result<Flow> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    machine.watches_clock = true;
    frame.set_u64(0, START.elapsed().as_nanos() as u64 / nanoseconds + 1);
    Ok(Flow::Continue)
}

fn words<'a, const COUNT: usize>(
    machine: &mut Machine<'a>,
    frame: Frame,
    address: u64,
    flags: u64,
) -> Result<&'a [AtomicU64; COUNT]> {
    let bytes = 8 * COUNT as u64;
    let start =
        machine.translate(frame.thread, address, bytes, flags | bytes << ALIGNMENT_SHIFT)?;
    // SAFETY: `translate` has found that many aligned bytes, which outlive the launch.
    Ok(unsafe { &*(start as *const [AtomicU64; COUNT]) })
}

fn load<const COUNT: usize>(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    for (index, word) in words::<COUNT>(machine, frame, frame.u64(COUNT), 0)?.iter().enumerate() {
        frame.set_u64(index, word.load(Ordering::Acquire));
    }
    Ok(Flow::Poll)
}

fn store<const COUNT: usize>(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let words = words::<COUNT>(machine, frame, frame.u64(0), WRITES)?;
    for (index, word) in words.iter().enumerate() {
        word.store(frame.u64(1 + index), Ordering::Release);
    }
    Ok(Flow::Continue)
}

/// Where each rank has the `bytes` at a multicast address.
fn copies(machine: &Machine<'_>, address: u64, bytes: u64) -> Result<Vec<u64>> {
    let team = machine.teams.iter().find(|team| team.addresses.holds(address, bytes));
    let team = team.ok_or_else(|| format!("uses {address:#x}, which is no multicast address"))?;
    let offset = address - team.addresses.address;
    Ok(team.copies.iter().take_while(|&&copy| copy != 0).map(|copy| copy + offset).collect())
}

fn store_everywhere<const COUNT: usize>(
    machine: &mut Machine<'_>,
    frame: Frame,
    values: [u64; COUNT],
) -> Result<Flow> {
    for copy in copies(machine, frame.u64(0), 8 * COUNT as u64)? {
        for (word, value) in words::<COUNT>(machine, frame, copy, WRITES)?.iter().zip(values) {
            word.store(value, Ordering::Release);
        }
    }
    Ok(Flow::Continue)
}

/// `add` is given one 32-bit word from each rank.
fn load_sum(
    machine: &mut Machine<'_>,
    frame: Frame,
    count: usize,
    add: impl Fn(&[u32]) -> u32,
) -> Result<Flow> {
    let copies = copies(machine, frame.u64(count), 4 * count as u64)?;
    for index in 0..count {
        let mut terms = Vec::new();
        for copy in &copies {
            let bytes = machine.global(frame.thread, copy + 4 * index as u64, 4)?;
            terms.extend(bytes.first_chunk().map(|&word| u32::from_le_bytes(word)));
        }
        frame.set(index, add(&terms));
    }
    Ok(Flow::Continue)
}

/// The switch's order is not specified. This one differs from the kernels', so nothing relies on it.
fn sum(terms: &[u32], widen: impl Fn(u32) -> f32) -> f32 {
    terms.iter().rev().map(|&term| widen(term)).sum()
}

fn sum_pairs(terms: &[u32], widen: impl Fn(u16) -> f32, narrow: fn(f32) -> u16) -> u32 {
    let half =
        |shift: u32| u32::from(narrow(sum(terms, |term| widen((term >> shift) as u16)))) << shift;
    half(0) | half(16)
}
