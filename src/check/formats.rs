//! Conformance cases of the packed formats: each code must decode exactly, with any scale.

use fastrand::Rng;

use super::{
    Case, Machine, Outcome,
    coded::{Coding, FP4_VALUES, PlacedCodes},
    ensure,
    host::{Host, normal},
    placed::{Placed, Placement},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E8m0, Fp16, Fp32, Uint8},
    Gemm, Operand, Stream, mxfp4,
    ops::{
        Format,
        format::{self, nvfp4},
        gemm::{
            Links,
            fp4::quantized_bytes,
            main_loop::{TCGEN05, WGMMA},
        },
    },
};

/// The largest code times the largest block scale.
const LARGEST_NVFP4: f64 = 6.0 * 448.0;
const N: usize = 256;
/// It ends inside an atom, and inside a group of 128.
const K: usize = 224;

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let mut cases = Vec::new();
    let is_offered = |it: &&Format| match it.is_for_tcgen05() {
        true => machine.main_loop == TCGEN05,
        false => !it.decodes_to_fp8() || machine.main_loop == WGMMA,
    };
    for &format in format::all().filter(is_offered).filter(|&&it| it != mxfp4::FORMAT) {
        for &dtype in format.packing().map_or(&[][..], |it| it.activations()) {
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
    if machine.main_loop == TCGEN05 {
        cases.push(Case::new("format nvfp4_fp4: rounded activations".into(), rounded_activations));
    }
    cases
}

/// As fp32 `[rows, N]`.
fn multiply(stream: &Stream, a: Operand<'_>, weights: &PlacedCodes) -> Outcome<Host> {
    let ([_, rows, k], [n, _]) = (a.values.extents(), weights.sides);
    let product = Placed::poisoned(stream, Fp32, &[rows, n], Placement::Padded)?;
    let room = Placed::poisoned(stream, Uint8, &[quantized_bytes(rows, k)], Placement::Dense)?;
    let links = Links { quantized: Some(room.view()), ..Links::default() };
    Gemm::new(a, weights.operand()?, product.view()).linked(links).run(stream)?;
    product.read(stream)
}

/// Weights of the identity give them back. Each must be the nearest that its block's scale allows.
fn rounded_activations(stream: &mut Stream, rng: &mut Rng) -> Outcome {
    const ROWS: usize = 40;
    let (_, mut coding) = Coding::random(rng, Bf16, &[K, K], nvfp4::FOR_FP4, 1.0);
    coding.scales = Host::generate(E4m3fn, &coding.scales.shape, || 1.0);
    coding.global_scales = Some(Host::new(Fp32, &[1, 1], [1.0]));
    let identity =
        Host::new(Uint8, &[K, K], (0..K * K).map(|i| if i / K == i % K { 2.0 } else { 0.0 }));
    // Rows differ by many binades and blocks by some. Row 0 is zeros, and row 1 has an infinity.
    let element = |i: usize| match (i / K, i % K) {
        (0, _) => 0.0,
        (1, 77) => f64::INFINITY,
        (row, column) => normal(rng) * 2f64.powi(3 * row as i32 - 60 - (column / 16) as i32),
    };
    let x = Host::new(Bf16, &[ROWS, K], Vec::from_iter((0..ROWS * K).map(element)));
    let (a, weights) = (
        Placed::new(stream, &x, Placement::Padded)?,
        coding.pack(stream, &identity, Placement::Dense)?,
    );
    let product = multiply(stream, a.view().into(), &weights)?;
    ensure!(product.row(0, 1).iter().all(|it| it.is_nan()), "an infinity has become a number");

    let largest = |values: &[f64]| values.iter().fold(0.0, |most, it| it.abs().max(most));
    for row in (0..ROWS).filter(|&row| row != 1) {
        let (values, got) = (x.row(0, row), product.row(0, row));
        let row_scale = largest(&values).max(1e-30) / LARGEST_NVFP4;
        for (values, got) in values.chunks(16).zip(got.chunks(16)) {
            // A scale that is all but halfway between two may become either.
            let is_nearest = |nudge: f64| {
                let byte = &mut [0];
                E4m3fn.encode(nudge * largest(values) / 6.0 / row_scale, byte);
                let scale = E4m3fn.decode(byte) * row_scale;
                values.iter().zip(got).all(|(value, got)| {
                    let from = |it: f64| {
                        FP4_VALUES
                            .iter()
                            .map(|code| (code * scale - it).abs())
                            .fold(f64::MAX, f64::min)
                    };
                    from(*got) <= 1e-5 * scale && (got - value).abs() <= from(*value) + 1e-5 * scale
                })
            };
            ensure!(
                [1.0 - 1e-6, 1.0 + 1e-6].into_iter().any(is_nearest),
                "in row {row}, {values:?} became {got:?}"
            );
        }
    }
    Ok(())
}

/// The weights as a GEMM with the identity gives them back, as `[K, N]`, and the rounded rows.
fn decoded(stream: &Stream, codes: &Host, coding: &Coding) -> Outcome<(Host, usize)> {
    let dtype = coding.packed.activations();
    // Such a row of activations gets a scale of exactly 1.
    let unit = if coding.packed.format().takes_fp4() { LARGEST_NVFP4 } else { 1.0 };
    let identity = Host::new(dtype, &[K, K], (0..K * K).map(|i| unit * f64::from(i / K == i % K)));
    let identity = Placed::new(stream, &identity, Placement::Padded)?;
    let one = Placed::new(stream, &Host::new(Fp32, &[1], [1.0]), Placement::Dense)?;
    let a = Operand { scales: dtype.is_fp8().then(|| one.view()), ..identity.view().into() };
    let weights = coding.pack(stream, codes, Placement::Unaligned)?;
    let product = multiply(stream, a, &weights)?;
    Ok((Host::new(Fp32, &[K, N], product.iter().map(|it| it / unit)), weights.rounded_rows))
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
    if format.scale == E4m3fn {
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
