//! The arithmetic that all matrix instructions share. Sums are plain fp32: how the hardware rounds
//! inside an instruction is not modelled.

use std::{array, sync::LazyLock};

use half::f16;

use crate::{
    Result, fp8,
    machine::Machine,
    memory::{SharedPlace, swizzled},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    Fp16,
    E4m3fn,
    E4m3fnuz,
    /// e2m1 as tcgen05 reads it beside FP8: 16 codes in the first half of each 16 bytes.
    PaddedE2m1,
    /// As it reads it beside the same: two codes in each byte.
    E2m1,
    /// As mma.sync reads it beside FP8: in bits 2 to 5 of a byte.
    E2m1InByte,
}

impl Format {
    /// From PTX's name for it.
    pub fn named(name: &str) -> Option<Self> {
        [("bf16", Self::Bf16), ("f16", Self::Fp16), ("e4m3", Self::E4m3fn)]
            .into_iter()
            .find(|(known, _)| *known == name)
            .map(|(_, format)| format)
    }

    pub fn size(self) -> usize {
        if matches!(self, Self::Bf16 | Self::Fp16) { 2 } else { 1 }
    }

    pub fn count_in(self, bytes: usize) -> usize {
        if self == Self::E2m1 { 2 * bytes } else { bytes / self.size() }
    }

    /// Gives `put` the index and value of each element of `bytes`.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], mut put: impl FnMut(usize, f32)) {
        static FP8: LazyLock<[[f32; 256]; 2]> = LazyLock::new(|| {
            [fp8::decode_fn, fp8::decode_fnuz]
                .map(|decode| std::array::from_fn(|code| decode(code as u8) as f32))
        });
        let halves =
            bytes.as_chunks::<2>().0.iter().map(|pair| u16::from_le_bytes(*pair)).enumerate();
        match self {
            Self::Bf16 => {
                halves.for_each(|(i, bits)| put(i, f32::from_bits(u32::from(bits) << 16)))
            }
            Self::Fp16 => halves.for_each(|(i, bits)| put(i, f16::from_bits(bits).to_f32_const())),
            Self::PaddedE2m1 => decode_fp4(&bytes[..8], put),
            Self::E2m1 => decode_fp4(bytes, put),
            Self::E2m1InByte => bytes.iter().enumerate().for_each(|(i, byte)| {
                put(i, if byte & 0xc3 == 0 { fp4(byte >> 2) } else { f32::NAN });
            }),
            _ => {
                let table = &FP8[usize::from(self == Self::E4m3fnuz)];
                bytes.iter().enumerate().for_each(|(i, &code)| put(i, table[usize::from(code)]));
            }
        }
    }
}

/// Gives `put` the index and value of each e2m1 code, the low half of a byte first.
pub fn decode_fp4(bytes: &[u8], mut put: impl FnMut(usize, f32)) {
    for (i, code) in bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).enumerate() {
        put(i, fp4(code));
    }
}

fn fp4(code: u8) -> f32 {
    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code < 8 { size } else { -size }
}

/// The value of an e8m0 scale.
pub fn block_scale(byte: u8) -> f32 {
    if byte == 255 { f32::NAN } else { 2f64.powi(i32::from(byte) - 127) as f32 }
}

/// d += a × b, for `a` as [depth, rows] and `b` as [depth, columns]. `d` has `pitch` between rows.
pub fn multiply(d: &mut [f32], pitch: usize, a: &[f32], b: &[f32], depth: usize) {
    // Sums of several rows at once do not wait for each other. Every instruction has whole sets.
    const ROWS: usize = 4;
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    for (row, column) in
        (0..rows).step_by(ROWS).flat_map(|row| (0..columns).step_by(8).map(move |it| (row, it)))
    {
        let place = |i: usize| (row + i) * pitch + column;
        let mut sums: [[f32; 8]; ROWS] = array::from_fn(|i| array::from_fn(|j| d[place(i) + j]));
        for (a, b) in a.chunks_exact(rows).zip(b.chunks_exact(columns)) {
            for (sums, a) in sums.iter_mut().zip(&a[row..][..ROWS]) {
                sums.iter_mut().zip(&b[column..][..8]).for_each(|(sum, b)| *sum += a * b);
            }
        }
        sums.iter().enumerate().for_each(|(i, sums)| d[place(i)..][..8].copy_from_slice(sums));
    }
}

/// Bytes of depth in one WGMMA or tcgen05 instruction.
pub const DEPTH_BYTES: usize = 32;

/// `count` rows from `first` on of a K-major operand in shared memory, as [depth, rows] (PTX ISA,
/// "Matrix Descriptor Format" and "Shared Memory Descriptor", which agree on these fields).
pub fn shared_operand(
    machine: &mut Machine<'_>,
    block: usize,
    descriptor: u64,
    format: Format,
    first: usize,
    count: usize,
) -> Result<Vec<f32>> {
    let field = |bit: u32| ((descriptor >> bit & 0x3fff) << 4) as usize;
    let (start, eight_rows) = (field(0), field(32));
    let per_piece = format.count_in(16);
    let mut values = vec![0.0; count * format.count_in(DEPTH_BYTES)];
    for (place, row) in (first..first + count).enumerate() {
        for piece in 0..DEPTH_BYTES / 16 {
            let group = start + row / 8 * eight_rows;
            // Without a swizzle, the leading offset leads from one core matrix to the next along K.
            let offset = match descriptor >> 61 {
                0 => group + row % 8 * 16 + piece * field(16),
                _ => swizzled(group + row % 8 * 128 + 16 * piece, 128),
            };
            let bytes = machine.shared(SharedPlace { block, offset }, 16)?;
            format
                .decode(bytes, |k, value| values[(piece * per_piece + k) * count + place] = value);
        }
    }
    Ok(values)
}

/// The same for an MN-major operand of 16 bits ("Canonical Layouts"): a row of memory has 64 of the
/// operand's rows for one k, and the leading offset leads to the next 64.
pub fn transposed_operand(
    machine: &mut Machine<'_>,
    block: usize,
    descriptor: u64,
    format: Format,
    first: usize,
    count: usize,
) -> Result<Vec<f32>> {
    let field = |bit: u32| ((descriptor >> bit & 0x3fff) << 4) as usize;
    let (start, leading, eight_rows) = (field(0), field(16), field(32));
    let mut values = vec![0.0; count * DEPTH_BYTES / 2];
    for (k, values) in values.chunks_mut(count).enumerate() {
        for (row, values) in (first..).step_by(8).zip(values.chunks_mut(8)) {
            let offset =
                start + row / 64 * leading + row % 64 * 2 + k / 8 * eight_rows + k % 8 * 128;
            let bytes = machine.shared(SharedPlace { block, offset: swizzled(offset, 128) }, 16)?;
            format.decode(bytes, |index, value| values[index] = value);
        }
    }
    Ok(values)
}
