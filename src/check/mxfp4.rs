//! Conformance cases of the MXFP4 format itself, against the OCP's definition.

use fastrand::Rng;

use super::{
    Case, Outcome,
    coded::FP4_VALUES,
    ensure,
    host::{Host, normal},
    placed::{Placed, Placement},
};
use crate::{
    DType::{self, Bf16, Fp16, Fp32, Uint8},
    Gemm, Stream,
    mxfp4::{self, ScaleRule},
};

/// Of the OCP's definition.
const BLOCK: usize = 32;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("mxfp4: every code with every scale".into(), every_value)];
    for (dtype, rule) in
        [(Fp32, ScaleRule::RoundUp), (Bf16, ScaleRule::Ocp), (Fp16, ScaleRule::RoundUp)]
    {
        let name = format!("mxfp4: quantise {dtype} by {rule:?}");
        cases.push(Case::new(name, move |stream, rng| quantizing(stream, rng, dtype, rule)));
    }
    cases
}

fn value_of(code: usize, scale: f64) -> f64 {
    if scale == 255.0 { f64::NAN } else { FP4_VALUES[code] * (scale - 127.0).exp2() }
}

fn code_at(codes: &Host, batch: usize, row: usize, column: usize) -> usize {
    codes.at(batch, row, column / 2) as usize >> (column % 2 * 4) & 15
}

/// Each row has one code, so that the infinities of the largest scales meet no zero. The rows go
/// through `dequantize`, through `unpack`, and through a GEMM with the identity.
fn every_value(stream: &mut Stream, _: &mut Rng) -> Outcome {
    const N: usize = 16 * 256;
    const K: usize = 2 * BLOCK;
    // The place of the code moves from row to row, so that every place of a word is tried.
    let place = |row: usize| (row + row / 16 * 7) % K;
    let byte = |i: usize| {
        let (row, column) = (i / (K / 2), i % (K / 2));
        if column == place(row) / 2 { ((row % 16) << (place(row) % 2 * 4)) as f64 } else { 0.0 }
    };
    let scale = |i: usize| if i % 2 == place(i / 2) / BLOCK { (i / 2 / 16) as f64 } else { 127.0 };
    let codes = Placed::new(
        stream,
        &Host::new(Uint8, &[N, K / 2], (0..N * K / 2).map(byte)),
        Placement::Unaligned,
    )?;
    let scales = Placed::new(
        stream,
        &Host::new(Uint8, &[N, 2], (0..N * 2).map(scale)),
        Placement::Unaligned,
    )?;
    let identity = Host::new(Bf16, &[K, K], (0..K * K).map(|i| f64::from(i / K == i % K)));
    let identity = Placed::new(stream, &identity, Placement::Padded)?;

    let values = Placed::poisoned(stream, Fp32, &[N, K], Placement::Unaligned)?;
    mxfp4::dequantize(stream, codes.view(), scales.view(), values.view())?;
    let packed = Placed::poisoned(stream, Uint8, &mxfp4::packed_shape(N, K), Placement::Dense)?;
    mxfp4::pack(stream, codes.view(), scales.view(), packed.view())?;
    let [codes_again, scales_again] = [K / 2, K / BLOCK]
        .map(|columns| Placed::poisoned(stream, Uint8, &[N, columns], Placement::Unaligned));
    let (codes_again, scales_again) = (codes_again?, scales_again?);
    mxfp4::unpack(stream, packed.view(), codes_again.view(), scales_again.view())?;
    let (codes_again, scales_again) = (codes_again.read(stream)?, scales_again.read(stream)?);
    for (row, column) in (0..N * K / 2).map(|i| (i / (K / 2), i % (K / 2))) {
        let block = 2 * column / BLOCK;
        let scale = scale(2 * row + block);
        let expected = [if scale == 255.0 { 0.0 } else { byte(row * K / 2 + column) }, scale];
        let got = [codes_again.at(0, row, column), scales_again.at(0, row, block)];
        ensure!(got == expected, "byte [{row}, {column}] unpacks as {got:?}, not {expected:?}");
    }
    let product = Placed::poisoned(stream, Fp32, &[K, N], Placement::Padded)?;
    Gemm::new(identity.view(), mxfp4::weights(packed.view(), N, K)?, product.view()).run(stream)?;

    let (values, product) = (values.read(stream)?, product.read(stream)?);
    for row in 0..N {
        let (code, scale) = (row % 16, row / 16);
        let expected = f64::from(value_of(code, scale as f64) as f32);
        let both = [values.at(0, row, place(row)), product.at(0, place(row), row)];
        ensure!(
            both.iter().all(|got| *got == expected || (got.is_nan() && expected.is_nan())),
            "code {code} with scale {scale} is {both:?}, not {expected:e}"
        );
    }
    Ok(())
}

/// Blocks of all sizes, the last one partial, with ties, zeros, a NaN and an infinity among them.
fn quantizing(stream: &mut Stream, rng: &mut Rng, dtype: DType, rule: ScaleRule) -> Outcome {
    const SHAPE: [usize; 3] = [2, 40, 360];
    let exponents = if dtype == Fp16 { -20..12 } else { -132..124 };
    let mut values = Vec::new();
    for row in 0..SHAPE[0] * SHAPE[1] {
        let size = f64::from(rng.i32(exponents.clone())).exp2();
        values.extend((0..SHAPE[2]).map(|column| match (row, column) {
            (0, _) => 0.0,
            (1, 40) => f64::NAN,
            (2, 359) => f64::NEG_INFINITY,
            _ if row % 2 == 0 => f64::from(rng.i8(-24..=24)) / 4.0 * size,
            _ => normal(rng) * size,
        }));
    }
    let x = Host::new(dtype, &SHAPE, values);
    let placed = Placed::new(stream, &x.transposed(), Placement::Unaligned)?;
    let [codes, scales] = [SHAPE[2] / 2, SHAPE[2].div_ceil(BLOCK)].map(|columns| {
        Placed::poisoned(stream, Uint8, &[SHAPE[0], SHAPE[1], columns], Placement::Unaligned)
    });
    let (codes, scales) = (codes?, scales?);
    mxfp4::quantize(stream, placed.view().transposed(), rule, codes.view(), scales.view())?;
    let (codes, scales) = (codes.read(stream)?, scales.read(stream)?);

    for (batch, row) in (0..SHAPE[0] * SHAPE[1]).map(|i| (i / SHAPE[1], i % SHAPE[1])) {
        for (block, values) in x.row(batch, row).chunks(BLOCK).enumerate() {
            let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let exponent = match rule {
                ScaleRule::Ocp => (largest / 4.0).log2().floor(),
                ScaleRule::RoundUp => (largest / 6.0).log2().ceil(),
            };
            let is_finite = values.iter().all(|value| value.is_finite());
            let expected = if is_finite { (exponent + 127.0).max(0.0) } else { 255.0 };
            let scale = scales.at(batch, row, block);
            ensure!(
                scale == expected,
                "scale [{batch}, {row}, {block}] is {scale}, not {expected}"
            );

            for (column, value) in (block * BLOCK..).zip(values).filter(|_| is_finite) {
                let distance = |code: &usize| (value_of(*code, scale) - value.abs()).abs();
                // Of equals the first is taken, and the even codes come first.
                let nearest = [0, 2, 4, 6, 1, 3, 5, 7]
                    .iter()
                    .min_by(|a, b| distance(a).total_cmp(&distance(b)));
                let expected = nearest.map(|code| code + 8 * usize::from(value.is_sign_negative()));
                let code = code_at(&codes, batch, row, column);
                ensure!(
                    Some(code) == expected,
                    "{value:e} at scale {scale} became {code}, not {expected:?}"
                );
            }
        }
    }
    Ok(())
}
