//! Conformance cases of the packed formats: each code must decode exactly, with any scale.

use fastrand::Rng;

use super::{
    Case, Machine, Outcome,
    coded::Coding,
    ensure,
    host::Host,
    placed::{Placed, Placement},
};
use crate::{
    DType::{self, E4m3fn, E8m0, Fp16, Fp32, Uint8},
    Gemm, Operand, Stream, mxfp4,
    ops::{
        Format,
        format::{self, nvfp4},
        gemm::main_loop::WGMMA,
    },
};

const N: usize = 256;
/// It ends inside an atom, and inside a group of 128.
const K: usize = 224;

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let mut cases = Vec::new();
    let formats = format::all().filter(|it| !it.decodes_to_fp8() || machine.main_loop == WGMMA);
    for &format in formats.filter(|&&it| it != mxfp4::FORMAT) {
        for &dtype in format.packing().map_or(&[][..], |it| it.decoded) {
            let name = format!("format {} for {dtype}: every code", format.name);
            let case = Case::new(name, move |stream, rng| every_code(stream, rng, format, dtype));
            // Each is two kernels of its own, so in the cover the targets take turns.
            let in_cover = (cases.len() + machine.target as usize).is_multiple_of(4);
            cases.push(Case { in_cover: in_cover || format == mxfp4::FOR_FP8, ..case });
        }
    }
    if machine.main_loop == WGMMA {
        cases.push(Case::new("format mxfp4_fp8: rounded rows".into(), rounded_rows));
    }
    cases
}

/// The weights as a GEMM with the identity gives them back, as `[K, N]`, and the rounded rows.
fn decoded(stream: &Stream, codes: &Host, coding: &Coding) -> Outcome<(Host, usize)> {
    let dtype = coding.packed.activations();
    let identity = Host::new(dtype, &[K, K], (0..K * K).map(|i| f64::from(i / K == i % K)));
    let identity = Placed::new(stream, &identity, Placement::Padded)?;
    let one = Placed::new(stream, &Host::new(Fp32, &[1], [1.0]), Placement::Dense)?;
    let a = Operand { scales: dtype.is_fp8().then(|| one.view()), ..identity.view().into() };
    let weights = coding.pack(stream, codes, Placement::Unaligned)?;
    let product = Placed::poisoned(stream, Fp32, &[K, N], Placement::Padded)?;
    Gemm::new(a, weights.operand()?, product.view()).run(stream)?;
    Ok((product.read(stream)?, weights.rounded_rows))
}

/// Rows have each code, and each 8-bit scale that leaves the weights finite. Row 255 has a NaN.
fn every_code(stream: &mut Stream, rng: &mut Rng, format: Format, dtype: DType) -> Outcome {
    let (mut codes, mut coding) = Coding::random(rng, dtype, &[N, K], format, 1.0);
    let (shape, blocks) = (coding.scales.shape.clone(), coding.scales.shape[1]);
    let by_row = |dtype, scale: &mut dyn FnMut(usize, usize) -> f64| {
        Host::new(dtype, &shape, (0..N * blocks).map(|i| scale(i / blocks, i % blocks)))
    };
    if codes.dtype == E4m3fn {
        let code =
            |i: usize| if i == N * K - 1 { 0x7f } else { (i % 255 % 127 + i % 2 * 128) as u8 };
        codes = Host::new(E4m3fn, &[N, K], (0..N * K).map(|i| E4m3fn.decode(&[code(i)])));
    }
    if format == nvfp4::FORMAT {
        coding.scales = by_row(E4m3fn, &mut |row, block| {
            E4m3fn.decode(&[if block % 2 == 0 { row as u8 } else { rng.u8(..127) }])
        });
        coding.global_scales = Some(Host::new(Fp32, &[1, 1], [0.25]));
    } else if format.scale == Uint8 {
        let middle = |row: usize| if dtype == Fp16 { row % 8 + 121 } else { row % 190 + 30 };
        coding.scales = by_row(E8m0, &mut |row, _| match row {
            254 => f64::NAN,
            _ => E8m0.decode(&[(middle(row) - rng.usize(..12)) as u8]),
        });
    }

    let (product, rounded_rows) = decoded(stream, &codes, &coding)?;
    ensure!(rounded_rows == 0, "{rounded_rows} rows were rounded");
    for row in 0..N {
        let mut weights = codes.row(0, row);
        coding.decode(0, row, &mut weights);
        let has_nan = weights.iter().any(|it| it.is_nan());
        for (column, expected) in weights.into_iter().enumerate() {
            let got = product.at(0, column, row);
            ensure!(
                if has_nan { got.is_nan() } else { got == expected },
                "weight [{row}, {column}] is {got:e}, not {expected:e}"
            );
        }
    }
    Ok(())
}

/// A block too far below its row's largest is rounded to the nearest weights, and counted.
fn rounded_rows(stream: &mut Stream, rng: &mut Rng) -> Outcome {
    let (codes, mut coding) = Coding::random(rng, E4m3fn, &[N, K], mxfp4::FOR_FP8, 1.0);
    let (shape, blocks) = (coding.scales.shape.clone(), coding.scales.shape[1]);
    let binades = |i: usize| if i % blocks == 3 { i / blocks % 32 } else { 0 };
    coding.scales =
        Host::new(E8m0, &shape, (0..N * blocks).map(|i| 0.5f64.powi(binades(i) as i32)));
    let (product, counted) = decoded(stream, &codes, &coding)?;
    let mut changed = 0;
    for row in 0..N {
        let mut weights = codes.row(0, row);
        coding.decode(0, row, &mut weights);
        let errors = weights.iter().enumerate().map(|(at, it)| (product.at(0, at, row) - it).abs());
        let error = errors.fold(0.0, f64::max);
        // Half the step between the codes that a block so far down can need.
        ensure!(
            error <= if row % 32 > 11 { 0.5f64.powi(13) } else { 0.0 },
            "row {row} is off by {error:e}"
        );
        changed += usize::from(error > 0.0);
    }
    ensure!(counted == changed && changed > 0, "{counted} rounded rows were counted, of {changed}");
    Ok(())
}
