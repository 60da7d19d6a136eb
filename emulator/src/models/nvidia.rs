//! NVIDIA's scalar and warp-level instructions.

use half::{bf16, f16};

use super::{
    MEETING, Model, NO_EFFECT, flushed, give, give_all, give_block,
    matrix::{self, Format},
};
use crate::{
    Result, fp8,
    machine::{Flow, Machine},
    memory::{ALIGNMENT_SHIFT, RANK_SHIFT, SHARED_BASE, WRITES},
    site::Frame,
};

pub fn find(opcode: &str) -> Option<Model> {
    use Model::{Thread, Warp};
    Some(match opcode {
        // "Special Registers"
        "mov.u32 %tid.x" => Thread(|machine, f| give(f, machine.threads[f.thread].index as u32)),
        "mov.u32 %ctaid.x" => Thread(|machine, f| give_block(machine, f, 0)),
        "mov.u32 %ctaid.y" => Thread(|machine, f| give_block(machine, f, 1)),
        "mov.u32 %ctaid.z" => Thread(|machine, f| give_block(machine, f, 2)),
        "mov.u32 %ntid.x" => Thread(|machine, f| give(f, machine.launch.threads)),
        "mov.u32 %nctaid.x" => Thread(|machine, f| give(f, machine.launch.extents[0])),
        "mov.u32 %nctaid.y" => Thread(|machine, f| give(f, machine.launch.extents[1])),
        "mov.u32 %nctaid.z" => Thread(|machine, f| give(f, machine.launch.extents[2])),

        // "Floating-Point Instructions" and "Integer Arithmetic Instructions"
        "max.f32" => Thread(|_, f| give(f, f.f32(1).max(f.f32(2)).to_bits())),
        "min.f32" => Thread(|_, f| give(f, f.f32(1).min(f.f32(2)).to_bits())),
        "rsqrt.approx.f32" => Thread(|_, f| give(f, f.f32(1).sqrt().recip().to_bits())),
        "abs.f32" => Thread(|_, f| give(f, f.f32(1).abs().to_bits())),
        "ex2.approx.ftz.f32" => Thread(|_, f| give(f, flushed(f.f32(1).exp2()))),
        "lg2.approx.f32" => Thread(|_, f| give(f, f.f32(1).log2().to_bits())),
        "sqrt.rn.f32" => Thread(|_, f| give(f, f.f32(1).sqrt().to_bits())),
        "rcp.approx.ftz.f32" => Thread(|_, f| give(f, flushed(f.f32(1).recip()))),
        "fma.rn.f32" => Thread(|_, f| give(f, f.f32(1).mul_add(f.f32(2), f.f32(3)).to_bits())),
        "fma.rn.bf16x2" => Thread(|_, f| {
            fma_pairs(f, |it| bf16::from_bits(it).to_f64(), |it| bf16::from_f64(it).to_bits())
        }),
        "fma.rn.f16x2" => Thread(|_, f| {
            fma_pairs(f, |it| f16::from_bits(it).to_f64(), |it| f16::from_f64(it).to_bits())
        }),
        // "Logic and Shift Instructions": each bit of the table is the result for one choice of inputs.
        "lop3.b32" => Thread(|_, f| {
            let term = |row: u32| {
                let input = |operand: usize| match row >> (3 - operand) & 1 {
                    0 => !f.u32(operand),
                    _ => f.u32(operand),
                };
                input(1) & input(2) & input(3)
            };
            give(
                f,
                (0..8).filter(|row| f.u32(4) >> row & 1 == 1).fold(0, |all, row| all | term(row)),
            )
        }),
        "popc.b32" => Thread(|_, f| give(f, f.u32(1).count_ones())),

        // "Data Movement and Conversion Instructions: mov" and "prmt"
        "mov.b32" => Thread(|_, f| match f.site.operands.len() {
            3 => give(f, f.u32(1) & 0xffff | f.u32(2) << 16),
            _ => give(f, f.u32(1)),
        }),
        "mov.b64" => Thread(|_, f| {
            f.set_u64(0, f.u64(1));
            Ok(Flow::Continue)
        }),
        "prmt.b32" => Thread(permute),

        // "Data Movement and Conversion Instructions: cvt". The first source is the upper half.
        "cvt.f32.f16" => Thread(|_, f| give(f, f16::from_bits(f.u32(1) as u16).to_f32().to_bits())),
        "cvt.rmi.f32.f32" => Thread(|_, f| give(f, f.f32(1).floor().to_bits())),
        "cvt.rpi.f32.f32" => Thread(|_, f| give(f, f.f32(1).ceil().to_bits())),
        "cvt.rni.f32.f32" => Thread(|_, f| give(f, f.f32(1).round_ties_even().to_bits())),
        "cvt.rn.bf16x2.f32" => Thread(|_, f| {
            pack(f, 16, |x| if x.is_nan() { 0x7fff } else { bf16::from_f32(x).to_bits() })
        }),
        "cvt.rn.f16x2.f32" => Thread(|_, f| {
            pack(f, 16, |x| if x.is_nan() { 0x7fff } else { f16::from_f32(x).to_bits() })
        }),
        "cvt.rn.satfinite.e4m3x2.f32" => {
            Thread(|_, f| pack(f, 8, |x| fp8::encode_fn(x.into()).into()))
        }

        // "shfl.sync", "vote.sync", "redux.sync" and "elect.sync", for whole warps.
        "shfl.sync.idx.b32" => {
            Warp(|_, lanes| give_all(lanes, |_, f| lanes[f.u32(2) as usize % 32].u32(1)))
        }
        "shfl.sync.bfly.b32" => Warp(|_, lanes| {
            give_all(lanes, |lane, f| lanes[(lane ^ f.u32(2) as usize) % 32].u32(1))
        }),
        "vote.sync.ballot.b32" => Warp(|_, lanes| {
            let ballot = lanes.iter().rev().fold(0, |bits, f| bits << 1 | u32::from(f.u32(1) != 0));
            give_all(lanes, |_, _| ballot)
        }),
        "redux.sync.max.u32" => Warp(|_, lanes| {
            let largest = lanes.iter().fold(0, |largest, f| f.u32(1).max(largest));
            give_all(lanes, |_, _| largest)
        }),
        "elect.sync" => Warp(|_, lanes| {
            lanes.iter().enumerate().for_each(|(lane, f)| f.set(1, u32::from(lane == 0)));
            Ok(Flow::Continue)
        }),

        // "red", "ld" and "mapa"
        "red.relaxed.gpu.add.s32" | "red.release.gpu.add.s32" => {
            Thread(|machine, f| add(machine, f, f.u64(0), 1).map(|_| Flow::Continue))
        }
        "atom.relaxed.gpu.add.s32" => Thread(|machine, f| give(f, add(machine, f, f.u64(1), 2)?)),
        "ld.acquire.gpu.s32" => Thread(|machine, f| {
            let bytes = machine.global(f.thread, f.u64(1), 4)?;
            f.set(0, bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)));
            Ok(Flow::Poll)
        }),
        "red.relaxed.cta.shared.add.s32" => Thread(|machine, f| {
            add(machine, f, SHARED_BASE + u64::from(f.u32(0)), 1).map(|_| Flow::Continue)
        }),
        "atom.acq_rel.cta.shared.add.u32" => {
            Thread(|machine, f| give(f, add(machine, f, SHARED_BASE + u64::from(f.u32(1)), 2)?))
        }
        "mapa.shared::cluster.u32" => Thread(|_, f| {
            give(f, f.u32(1) & ((1 << RANK_SHIFT) - 1) | (f.u32(2) + 1) << RANK_SHIFT)
        }),

        "ldmatrix.sync.aligned.m8n8.x4.shared.b16" => Warp(load_matrices),
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16" => Warp(load_transposed_matrices),
        "stmatrix.sync.aligned.m8n8.x4.shared.b16" => Warp(store_matrices),
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16" => Warp(store_transposed_matrices),
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" => {
            Warp(|_, lanes| mma(lanes, [Format::Bf16; 2], false))
        }
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" => {
            Warp(|_, lanes| mma(lanes, [Format::Fp16; 2], false))
        }
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" => {
            Warp(|_, lanes| mma(lanes, [Format::E4m3fn; 2], false))
        }

        "bar.warp.sync" | "setmaxnreg.dec.sync.aligned.u32" | "setmaxnreg.inc.sync.aligned.u32" => {
            MEETING
        }
        "griddepcontrol.wait"
        | "griddepcontrol.launch_dependents"
        | "prefetch.L1"
        | "prefetch.L2"
        | "prefetch.tensormap"
        | "cp.async.bulk.prefetch.tensor.3d.L2.global"
        | "fence.proxy.async.shared::cta"
        | "fence.proxy.async.global"
        | "fence.mbarrier_init.release.cluster" => NO_EFFECT,
        _ => return None,
    })
}

/// "Half Precision Floating-Point Instructions: fma". Subnormal numbers are kept.
fn fma_pairs(
    frame: Frame,
    widen: impl Fn(u16) -> f64,
    narrow: impl Fn(f64) -> u16,
) -> Result<Flow> {
    let half = |shift: u32| {
        let [a, b, c] = [1, 2, 3].map(|operand| widen((frame.u32(operand) >> shift) as u16));
        u32::from(narrow(a * b + c)) << shift
    };
    give(frame, half(0) | half(16))
}

/// Each four bits of the last operand choose one of the eight bytes of the others.
fn permute(_: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let bytes = (u64::from(frame.u32(2)) << 32 | u64::from(frame.u32(1))).to_le_bytes();
    if frame.u32(3) & 0x8888 != 0 {
        return Err("spreads a sign with prmt, which has no model".into());
    }
    give(
        frame,
        u32::from_le_bytes([0, 4, 8, 12].map(|at| bytes[(frame.u32(3) >> at & 7) as usize])),
    )
}

fn pack(frame: Frame, bits: u32, narrow: fn(f32) -> u16) -> Result<Flow> {
    give(frame, u32::from(narrow(frame.f32(1))) << bits | u32::from(narrow(frame.f32(2))))
}

/// Adds the operand `term`, and gives the count before.
fn add(machine: &mut Machine<'_>, frame: Frame, address: u64, term: usize) -> Result<u32> {
    let counter = machine.translate(frame.thread, address, 4, WRITES | 4 << ALIGNMENT_SHIFT)?;
    // SAFETY: `translate` has found four aligned, writable bytes.
    let counter = unsafe { std::sync::atomic::AtomicU32::from_ptr(counter as *mut u32) };
    Ok(counter.fetch_add(frame.u32(term), std::sync::atomic::Ordering::Relaxed))
}

/// The 16 bytes of the row whose address is a lane's operand `address`.
fn matrix_row<'m>(
    machine: &'m mut Machine<'_>,
    lane: &Frame,
    address: usize,
) -> Result<&'m mut [[u8; 4]]> {
    let place = machine.locate(lane.thread, lane.u32(address))?;
    if !place.offset.is_multiple_of(16) {
        return Err("gives a matrix row that is not 16-byte aligned".into());
    }
    Ok(machine.shared(place, 16)?.as_chunks_mut().0)
}

/// "ldmatrix": lane 8i + r gives row r of matrix i, and lanes 4r to 4r + 3 get a word of it each.
fn load_matrices(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    for (index, lane) in lanes.iter().enumerate() {
        for (word, owner) in matrix_row(machine, lane, 4)?.iter().zip(&lanes[index % 8 * 4..]) {
            owner.set(index / 8, u32::from_le_bytes(*word));
        }
    }
    Ok(Flow::Continue)
}

/// With ".trans", the lanes 4c to 4c + 3 get column c instead.
fn load_transposed_matrices(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    let mut pairs = [[0u32; 4]; 32];
    for (index, lane) in lanes.iter().enumerate() {
        let (elements, row) = (matrix_row(machine, lane, 4)?.as_flattened(), index % 8);
        for (column, element) in elements.as_chunks().0.iter().enumerate() {
            pairs[4 * column + row / 2][index / 8] |=
                u32::from(u16::from_le_bytes(*element)) << (row % 2 * 16);
        }
    }
    lanes.iter().zip(pairs).for_each(|(lane, own)| (0..4).for_each(|i| lane.set(i, own[i])));
    Ok(Flow::Continue)
}

/// "stmatrix": the reverse of "ldmatrix".
fn store_matrices(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    for (index, lane) in lanes.iter().enumerate() {
        for (word, owner) in matrix_row(machine, lane, 0)?.iter_mut().zip(&lanes[index % 8 * 4..]) {
            *word = owner.u32(1 + index / 8).to_le_bytes();
        }
    }
    Ok(Flow::Continue)
}

/// With ".trans", the lanes 4c to 4c + 3 hold column c instead.
fn store_transposed_matrices(machine: &mut Machine<'_>, lanes: &[Frame]) -> Result<Flow> {
    for (index, lane) in lanes.iter().enumerate() {
        let (elements, row) = (matrix_row(machine, lane, 0)?.as_flattened_mut(), index % 8);
        for (column, element) in elements.as_chunks_mut().0.iter_mut().enumerate() {
            let pair = lanes[4 * column + row / 2].u32(1 + index / 8);
            *element = ((pair >> (row % 2 * 16)) as u16).to_le_bytes();
        }
    }
    Ok(Flow::Continue)
}

/// The forms that only sm_120 has.
pub fn find_block_scaled(opcode: &str) -> Option<Model> {
    const STEM: &str =
        "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.";
    Some(Model::Warp(match opcode.strip_prefix(STEM)? {
        "e4m3.f32.ue8m0" => |_, lanes| mma(lanes, [Format::E4m3fn; 2], true),
        "e2m1.f32.ue8m0" => |_, lanes| mma(lanes, [Format::E4m3fn, Format::E2m1InByte], true),
        _ => return None,
    }))
}

/// "Matrix Fragments for mma.m16n8k16" and "m16n8k32". The operands are d, a, b and c, and then a
/// word of scales with its two selectors for each of a and b.
fn mma(lanes: &[Frame], [format, b_format]: [Format; 2], is_scaled: bool) -> Result<Flow> {
    let (per_word, depth) = (4 / format.size(), 32 / format.size());
    let (mut a, mut b, mut d) = ([0.0; 32 * 16], [0.0; 32 * 8], [0.0; 16 * 8]);
    let sum_at = |lane: usize, i: usize| (lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2;
    for (lane, frame) in lanes.iter().enumerate() {
        let (group, first) = (lane / 4, lane % 4 * per_word);
        for i in 0..4 {
            let (row, k) = (group + i % 2 * 8, first + i / 2 * depth / 2);
            format
                .decode(&frame.u32(4 + i).to_le_bytes(), |j, value| a[(k + j) * 16 + row] = value);
            d[sum_at(lane, i)] = frame.f32(10 + i);
        }
        for i in 0..2 {
            b_format.decode(&frame.u32(8 + i).to_le_bytes(), |j, value| {
                b[(first + i * depth / 2 + j) * 8 + group] = value
            });
        }
    }
    if is_scaled {
        if [15, 16, 18, 19].iter().any(|&selector| lanes[0].u32(selector) != 0) {
            return Err("selects other scales than the first, which has no model".into());
        }
        // "Block Scaling": a quad's first two lanes have those of its rows, and the first that of its column.
        let scale = |lane: usize, operand| matrix::block_scale(lanes[lane].u32(operand) as u8);
        a.iter_mut().enumerate().for_each(|(i, it)| *it *= scale(i % 8 * 4 + i % 16 / 8, 14));
        b.iter_mut().enumerate().for_each(|(i, it)| *it *= scale(i % 8 * 4, 17));
    }
    matrix::multiply(&mut d, 8, &a[..depth * 16], &b[..depth * 8], depth);
    for (lane, frame) in lanes.iter().enumerate() {
        (0..4).for_each(|i| frame.set(i, d[sum_at(lane, i)].to_bits()));
    }
    Ok(Flow::Continue)
}
