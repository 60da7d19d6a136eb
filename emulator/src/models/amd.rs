//! LLVM's intrinsics for CDNA3 and CDNA4. A frame's operand 0 is the result.

use super::{
    Architecture, MEETING, Model, NO_EFFECT, barrier, flushed, give, give_all, give_block,
    matrix::{self, Format},
};
use crate::{
    Result,
    abi::{Launch, Region},
    fp8,
    machine::Flow,
    site::Frame,
};

pub fn find(intrinsic: &str, architecture: Architecture) -> Option<Model> {
    use Model::{Thread, Warp};
    let is_cdna4 = architecture == Architecture::Cdna4;
    Some(match intrinsic.strip_prefix("llvm.amdgcn.")? {
        "workitem.id.x" => Thread(|machine, f| give(f, machine.threads[f.thread].index as u32)),
        "workgroup.id.x" => Thread(|machine, f| give_block(machine, f, 0)),
        "workgroup.id.y" => Thread(|machine, f| give_block(machine, f, 1)),
        "workgroup.id.z" => Thread(|machine, f| give_block(machine, f, 2)),
        "dispatch.ptr" => Thread(|machine, f| point(f, &machine.grid_tables.dispatch)),
        "implicitarg.ptr" => Thread(|machine, f| point(f, &machine.grid_tables.hidden_arguments)),

        // "Scalar Memory Operations": S_MEMREALTIME counts at 100 MHz.
        "s.memrealtime" => Thread(|machine, f| super::system::tell_time(machine, f, 10)),

        // CDNA ISA, "Program Flow Control": S_BARRIER counts the waves that have not ended.
        "s.barrier" => Warp(|machine, lanes| barrier::meet(machine, lanes[0], 0, 0, true)),
        "sched.barrier" => NO_EFFECT,
        // A wave moves in lockstep; here its lanes catch up with each other.
        "wave.barrier" => MEETING,

        // "Data Share Operations": DS_BPERMUTE_B32 takes a lane as a byte address.
        "ds.bpermute" => {
            Warp(|_, lanes| give_all(lanes, |_, f| lanes[f.u32(1) as usize / 4 % 64].u32(2)))
        }
        // The optimiser makes V_READLANE_B32 of it when all lanes name the same one.
        "readlane" | "readlane.i16" | "readlane.i32" => {
            Warp(|_, lanes| give_all(lanes, |_, f| lanes[f.u32(2) as usize % 64].u32(1)))
        }
        // And two of them, where it has moved a truncation past it.
        "readlane.i64" => Warp(|_, lanes| {
            lanes.iter().for_each(|f| f.set_u64(0, lanes[f.u32(2) as usize % 64].u64(1)));
            Ok(Flow::Continue)
        }),
        "readfirstlane" | "readfirstlane.i32" => {
            Warp(|_, lanes| give_all(lanes, |_, _| lanes[0].u32(1)))
        }
        "ballot.i64" => Warp(|_, lanes| {
            let ballot = lanes.iter().rev().fold(0, |bits, f| bits << 1 | u64::from(f.u32(1) != 0));
            lanes.iter().for_each(|f| f.set_u64(0, ballot));
            Ok(Flow::Continue)
        }),

        // "Vector ALU Operations": V_EXP_F32, V_RSQ_F32, V_RCP_F32, V_MED3_F32 and V_CVT_PK_FP8_F32.
        "exp2.f32" => Thread(|_, f| give(f, flushed(f.f32(1).exp2()))),
        "rsq.f32" => {
            Thread(|_, f| give(f, f32::from_bits(flushed(f.f32(1))).sqrt().recip().to_bits()))
        }
        "rcp.f32" => Thread(|_, f| give(f, flushed(f.f32(1).recip()))),
        "fmed3.f32" => Thread(|_, f| give(f, median([1, 2, 3].map(|i| f.f32(i))).to_bits())),
        // What rounds past the largest value becomes NaN.
        "cvt.pk.fp8.f32" if is_cdna4 => {
            Thread(|_, f| pack(f, |x| fp8::encode_fn(if x.abs() > 464.0 { f64::NAN } else { x })))
        }
        "cvt.pk.fp8.f32" => Thread(|_, f| {
            pack(f, |x| fp8::encode_fnuz(if x.abs() >= 248.0 { f64::NAN } else { x }))
        }),

        // V_CVT_SCALEF32_PK_BF16_FP4 takes only the scale's exponent, as an e8m0.
        "cvt.scalef32.pk.bf16.fp4" if is_cdna4 => Thread(|_, f| {
            let (scale, mut pair) = (matrix::block_scale((f.u32(2) >> 23) as u8), 0);
            matrix::decode_fp4(&[(f.u32(1) >> (8 * f.u32(3))) as u8], |i, value| {
                pair |= u32::from(half::bf16::from_f32(value * scale).to_bits()) << (16 * i)
            });
            give(f, pair)
        }),

        "mfma.f32.16x16x16bf16.1k" => Warp(|_, lanes| mfma(lanes, Format::Bf16, 8)),
        "mfma.f32.16x16x16f16" => Warp(|_, lanes| mfma(lanes, Format::Fp16, 8)),
        "mfma.f32.16x16x32.fp8.fp8" if !is_cdna4 => {
            Warp(|_, lanes| mfma(lanes, Format::E4m3fnuz, 8))
        }
        "mfma.f32.16x16x32.bf16" if is_cdna4 => Warp(|_, lanes| mfma(lanes, Format::Bf16, 16)),
        "mfma.f32.16x16x32.f16" if is_cdna4 => Warp(|_, lanes| mfma(lanes, Format::Fp16, 16)),
        // The optimiser shortens an operand of four-bit codes.
        "mfma.scale.f32.16x16x128.f8f6f4.v8i32.v8i32"
        | "mfma.scale.f32.16x16x128.f8f6f4.v4i32.v8i32"
            if is_cdna4 =>
        {
            Warp(|_, lanes| scaled_mfma(lanes))
        }
        other => return super::buffer::find(other, is_cdna4),
    })
}

/// The starts of the two tables from which compilers read the grid's size (LLVM's AMDGPU guide,
/// "Kernel Dispatch" and "Code Object V5 Metadata").
#[repr(C, align(16))]
pub struct GridTables {
    /// Threads of a block at byte 4, and of the grid at byte 12.
    dispatch: [u32; 8],
    /// Blocks at byte 0, and threads of a block at byte 12.
    hidden_arguments: [u32; 8],
}

impl GridTables {
    pub fn new(launch: &Launch) -> Self {
        let ([x, y, z], threads) = (launch.extents, launch.threads);
        Self {
            dispatch: [0, 1 << 16 | threads, 1, x.wrapping_mul(threads), y, z, 0, 0],
            hidden_arguments: [x, y, z, 1 << 16 | threads, 1, 0, 0, 0],
        }
    }

    pub fn region(&self) -> Region {
        Region { address: std::ptr::from_ref(self) as u64, bytes: size_of::<Self>() as u64 }
    }
}

fn point(frame: Frame, table: &[u32]) -> Result<Flow> {
    frame.set_u64(0, table.as_ptr() as u64);
    Ok(Flow::Continue)
}

/// With a NaN among them it is the least of the others.
fn median([a, b, c]: [f32; 3]) -> f32 {
    if [a, b, c].iter().any(|x| x.is_nan()) {
        a.min(b).min(c)
    } else {
        a.min(b).max(a.max(b).min(c))
    }
}

/// Operand 4 says which half of operand 3 is replaced.
fn pack(frame: Frame, narrow: fn(f64) -> u8) -> Result<Flow> {
    let pair = u32::from(u16::from_le_bytes([1, 2].map(|i| narrow(frame.f32(i).into()))));
    let shift = 16 * frame.u32(4);
    give(frame, frame.u32(3) & !(0xffff << shift) | pair << shift)
}

/// "Matrix Arithmetic Instructions", for one 16x16 block. Lane l holds `bytes` of row l % 16 of A
/// and of column l % 16 of B, the (l / 16)-th quarter of the depth; and of the result, rows
/// 4 (l / 16) to 4 (l / 16) + 3 of column l % 16.
fn mfma(lanes: &[Frame], format: Format, bytes: usize) -> Result<Flow> {
    if (4..=6).any(|modifier| lanes[0].u32(modifier) != 0) {
        return Err("gives an MFMA a modifier or a format that has no model".into());
    }
    let (per_word, per_lane) = (4 / format.size(), bytes / format.size());
    let depth = 4 * per_lane;
    let mut operands = [vec![0.0; 16 * depth], vec![0.0; 16 * depth]];
    for (lane, frame) in lanes.iter().enumerate() {
        for (index, values) in operands.iter_mut().enumerate() {
            for word in 0..bytes / 4 {
                let k = lane / 16 * per_lane + word * per_word;
                format.decode(&frame.part(1 + index, word).to_le_bytes(), |j, value| {
                    values[(k + j) * 16 + lane % 16] = value
                });
            }
        }
    }
    accumulate(lanes, &operands)
}

/// V_MFMA_SCALE_F32_16X16X128_F8F6F4. Operands 4 and 5 are the formats, 6 and 8 pick a byte of the
/// scales 7 and 9. Lane l has the scale of block l / 16. Of e2m1 it has that block too, and of e4m3
/// the (l / 16)-th quarter of each half of the depth.
fn scaled_mfma(lanes: &[Frame]) -> Result<Flow> {
    let mut operands = [vec![0.0; 16 * 128], vec![0.0; 16 * 128]];
    for (index, values) in operands.iter_mut().enumerate() {
        let (format, byte) = (lanes[0].u32(4 + index), lanes[0].u32(6 + 2 * index));
        if !matches!(format, 0 | 4) {
            return Err("gives an MFMA a format that has no model".into());
        }
        let scale =
            |frame: &Frame| matrix::block_scale((frame.u32(7 + 2 * index) >> (8 * byte)) as u8);
        let scales: Vec<f32> = lanes.iter().map(scale).collect();
        for (lane, frame) in lanes.iter().enumerate() {
            let (row, quarter) = (lane % 16, lane / 16);
            let mut put =
                |k: usize, value| values[k * 16 + row] = value * scales[k / 32 * 16 + row];
            for word in 0..if format == 4 { 4 } else { 8 } {
                let bytes = frame.part(1 + index, word).to_le_bytes();
                if format == 4 {
                    matrix::decode_fp4(&bytes, |j, value| put(32 * quarter + 8 * word + j, value));
                } else {
                    let first = word / 4 * 64 + 16 * quarter + word % 4 * 4;
                    Format::E4m3fn.decode(&bytes, |j, value| put(first + j, value));
                }
            }
        }
    }
    accumulate(lanes, &operands)
}

/// The result is operand 3 plus the product of two matrices of [depth, 16].
fn accumulate(lanes: &[Frame], [a, b]: &[Vec<f32>; 2]) -> Result<Flow> {
    let mut d = [0.0; 16 * 16];
    let sum_at = |lane: usize, i: usize| (lane / 16 * 4 + i) * 16 + lane % 16;
    for (lane, frame) in lanes.iter().enumerate() {
        (0..4).for_each(|i| d[sum_at(lane, i)] = f32::from_bits(frame.part(3, i)));
    }
    matrix::multiply(&mut d, 16, a, b, a.len() / 16);
    for (lane, frame) in lanes.iter().enumerate() {
        (0..4).for_each(|i| frame.set_part(0, i, d[sum_at(lane, i)].to_bits()));
    }
    Ok(Flow::Continue)
}
