//! Hopper's warpgroup products (PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate
//! Instructions"). Each warp computes its own 16 rows, and reads shared memory only at the wait.

use std::{collections::VecDeque, mem};

use super::{
    Model, TOKEN, keep,
    matrix::{self, DEPTH_BYTES, Format},
    token_number,
};
use crate::{
    Result,
    machine::{Flow, Machine},
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    Some(match opcode {
        "wgmma.fence.sync.aligned" => Model::Warp(|_, lanes| keep(lanes)),
        "wgmma.commit_group.sync.aligned" => Model::Warp(|machine, lanes| {
            let state = state(machine, lanes);
            state.batches.push_back(mem::take(&mut state.open));
            Ok(Flow::Continue)
        }),
        "wgmma.wait_group.sync.aligned" => Model::Warp(wait),
        _ => parse(opcode).map(|_| Model::Warp(start))?,
    })
}

/// The columns and the format of a product with fp32 sums.
fn parse(opcode: &str) -> Option<(usize, Format)> {
    let (columns, rest) =
        opcode.strip_prefix("wgmma.mma_async.sync.aligned.m64n")?.split_once('k')?;
    let (depth, types) = rest.split_once(".f32.")?;
    let format =
        types.split_once('.').filter(|(a, b)| a == b).and_then(|(name, _)| Format::named(name))?;
    let columns = columns
        .parse()
        .ok()
        .filter(|columns: &usize| columns.is_multiple_of(8) && (8..=256).contains(columns))?;
    (depth.parse() == Ok(DEPTH_BYTES / format.size())).then_some((columns, format))
}

#[derive(Default)]
pub struct WarpState {
    /// Sums that are on their way, as [16, columns]. Registers hold tokens that name them.
    sums: Vec<Option<Vec<f32>>>,
    open: Vec<Product>,
    batches: VecDeque<Vec<Product>>,
}

struct Product {
    sums: usize,
    a: Tall,
    b: u64,
    format: Format,
    accumulates: bool,
    /// For `a` and `b`: whether K runs down the rows of its memory.
    is_transposed: [bool; 2],
}

enum Tall {
    Descriptor(u64),
    /// The warp's rows, as [depth, 16].
    Registers(Vec<f32>),
}

/// "Register Fragments and Shared Memory Matrix Layouts", for the four operands from `first` on.
fn tall_from_registers(lanes: &[Frame], first: usize, format: Format) -> Vec<f32> {
    let (per_word, depth) = (4 / format.size(), DEPTH_BYTES / format.size());
    let mut values = vec![0.0; depth * 16];
    for (lane, frame) in lanes.iter().enumerate() {
        for i in 0..4 {
            let (row, k) = (lane / 4 + i % 2 * 8, lane % 4 * per_word + i / 2 * depth / 2);
            let word = frame.u32(first + i).to_le_bytes();
            format.decode(&word, |j, value| values[(k + j) * 16 + row] = value);
        }
    }
    values
}

fn state<'m>(machine: &'m mut Machine<'_>, lanes: &[Frame]) -> &'m mut WarpState {
    &mut machine.warps[machine.threads[lanes[0].thread].warp].products
}

/// "Register Fragments and Shared Memory Matrix Layouts": where a lane's register lies in its
/// warp's sums.
fn place(lane: usize, register: usize, columns: usize) -> usize {
    (lane / 4 + register / 2 % 2 * 8) * columns + register / 4 * 8 + lane % 4 * 2 + register % 2
}

fn start(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let first = lanes[0];
    let (columns, format) = parse(&first.site.name).ok_or("runs an unknown product")?;
    let registers = columns / 2;
    // Four registers in place of a descriptor make more operands than any other form has.
    let (a, at) = match first.site.operands.len() - registers {
        8.. => (Tall::Registers(tall_from_registers(lanes, registers, format)), registers + 4),
        _ => (Tall::Descriptor(first.u64(registers)), registers + 1),
    };
    let (b, accumulates) = (first.u64(at), first.u32(at + 1) != 0);
    let options: Vec<u32> =
        (at + 2..first.site.operands.len()).map(|operand| first.u32(operand)).collect();
    let is_transposed = match (&a, &options[..], format.size()) {
        (_, [1, 1], 1) => Some([false; 2]),
        (Tall::Registers(_), &[1, 1, b], 2) => Some([false, b == 1]),
        (Tall::Descriptor(_), &[1, 1, a, b], 2) => Some([a == 1, b == 1]),
        _ => None,
    };
    let is_swizzled = b >> 62 == 1 && !matches!(a, Tall::Descriptor(a) if a >> 62 != 1);
    let is_transposed = is_transposed
        .filter(|_| is_swizzled)
        .ok_or("negates, or uses another swizzle than 128 bytes, which has no model")?;

    let state = state(machine, lanes);
    let is_pending = |sums: &usize| {
        state
            .sums
            .get(*sums)
            .is_some_and(|sums| sums.as_ref().is_some_and(|sums| sums.len() == 16 * columns))
    };
    // Registers that are only written may hold anything, even what looks like a token.
    let sums = token_number(first.u32(0))
        .filter(|_| accumulates)
        .map(|number| number >> 8)
        .filter(is_pending)
        .unwrap_or_else(|| {
            let mut values = vec![0.0; 16 * columns];
            for (lane, frame) in lanes.iter().enumerate() {
                (0..registers).for_each(|register| {
                    values[place(lane, register, columns)] = frame.f32(register)
                });
            }
            let free = state.sums.iter().position(Option::is_none).unwrap_or(state.sums.len());
            state.sums.resize_with(state.sums.len().max(free + 1), || None);
            state.sums[free] = Some(values);
            free
        });
    state.open.push(Product { sums, a, b, format, accumulates, is_transposed });
    for frame in lanes {
        (0..registers)
            .for_each(|register| frame.set(register, TOKEN | (sums << 8 | register) as u32));
    }
    Ok(Flow::Continue)
}

fn wait(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let (thread, batches) = (lanes[0].thread, &mut state(machine, lanes).batches);
    let due: Vec<_> =
        batches.drain(..batches.len().saturating_sub(lanes[0].u32(0) as usize)).collect();
    let (block, first_row) =
        (machine.threads[thread].block, machine.threads[thread].index / 32 % 4 * 16);
    for Product { sums, a, b, format, accumulates, is_transposed } in due.into_iter().flatten() {
        let [read_a, read_b] = is_transposed
            .map(|it| if it { matrix::transposed_operand } else { matrix::shared_operand });
        let mut values = state(machine, lanes).sums[sums].take().unwrap_or_default();
        let columns = values.len() / 16;
        let a = match a {
            Tall::Descriptor(a) => read_a(machine, block, a, format, first_row, 16)?,
            Tall::Registers(values) => values,
        };
        let b = read_b(machine, block, b, format, 0, columns)?;
        if !accumulates {
            values.fill(0.0);
        }
        matrix::multiply(&mut values, columns, &a, &b, DEPTH_BYTES / format.size());
        state(machine, lanes).sums[sums] = Some(values);
    }

    // The registers that the statement names get their values, if no product on them is pending.
    let (state, results) = (state(machine, lanes), &lanes[0].site.results);
    let named = results
        .first()
        .and_then(|&result| token_number(lanes[0].read(result, 0)))
        .map(|number| number >> 8);
    let is_done = |sums: &usize| {
        state.batches.iter().flatten().chain(&state.open).all(|product| product.sums != *sums)
    };
    let values = named.filter(is_done).and_then(|sums| state.sums.get_mut(sums)?.take());
    for (lane, frame) in lanes.iter().enumerate() {
        for &result in results {
            let held = frame.read(result, 0);
            let value = values.as_ref().zip(token_number(held)).and_then(|(values, number)| {
                values.get(place(lane, number & 0xff, values.len() / 16))
            });
            frame.write(result, 0, value.map_or(held, |value| value.to_bits()));
        }
    }
    Ok(Flow::Continue)
}
