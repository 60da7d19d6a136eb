//! What the kernels should compute, in f64, with how far off a correct kernel can be. It shares no
//! code with them.

use std::f64::consts::PI;

use super::{
    Outcome, ensure,
    host::{Host, HostOperand},
};
use crate::{Activation, DType, ops::SCALE_BLOCK};

/// An exact value, and the error that fp32 arithmetic may have gathered on the way to it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub value: f64,
    pub slack: f64,
}

impl Expected {
    pub fn exactly(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }

    /// Errors grow with the terms' magnitudes, not with their sum. FP8 tensor cores keep about 13
    /// bits while they add up the 128 terms of a block; other sums keep about 23.
    pub fn dot(a: &[f64], b: &[f64], dtype: DType) -> Self {
        // Four sums side by side keep the processor busy.
        let (mut values, mut magnitudes) = ([0.0; 4], [0.0; 4]);
        let ((a_fours, a_rest), (b_fours, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
        let mut add = |a: &[f64], b: &[f64]| {
            for (i, (a, b)) in a.iter().zip(b).enumerate() {
                values[i] += a * b;
                magnitudes[i] += f64::abs(a * b);
            }
        };
        a_fours.iter().zip(b_fours).for_each(|(a, b)| add(a, b));
        add(a_rest, b_rest);
        let [value, magnitude]: [f64; 2] = [values, magnitudes].map(|sums| sums.iter().sum());
        Self { value, slack: magnitude * 2f64.powi(if dtype.is_fp8() { -10 } else { -19 }) }
    }

    /// With a bias.
    pub fn plus(self, bias: f64) -> Self {
        Self { value: self.value + bias, slack: self.slack + bias.abs() * 2f64.powi(-23) }
    }

    pub fn gated(gate: Self, mut up: Self, activation: Activation) -> Self {
        let (g, sigmoid) = (gate.value, |x: f64| 1.0 / (1.0 + (-x).exp()));
        // Each curve with its steepest slope. The kernels take GELU's normal distribution from a
        // series, whose error is a share of 1 and not of the result.
        let (opening, steepest, series_error) = match activation {
            Activation::Silu => (g * sigmoid(g), 1.1, 0.0),
            Activation::ClampedSilu { alpha, limit } => {
                let (g, limit) = (g.min(limit.into()), f64::from(limit));
                up.value = up.value.clamp(-limit, limit) + 1.0;
                (g * sigmoid(f64::from(alpha) * g), 1.1, 0.0)
            }
            Activation::LimitedSilu { limit } => {
                let (g, limit) = (g.min(limit.into()), f64::from(limit));
                up.value = up.value.clamp(-limit, limit);
                (g * sigmoid(g), 1.1, 0.0)
            }
            Activation::CappedSilu { limit } => {
                up.value = up.value.clamp(-f64::from(limit), limit.into());
                ((g * sigmoid(g)).min(limit.into()), 1.1, 0.0)
            }
            Activation::Situ { beta, linear_beta } => {
                let limited = |x: f64, limit: f32| f64::from(limit) * (x / f64::from(limit)).tanh();
                up.value = limited(up.value, linear_beta);
                (limited(g, beta) * sigmoid(g), 1.1, 0.0)
            }
            Activation::Gelu => (g * (1.0 + libm::erf(g / 2f64.sqrt())) / 2.0, 1.13, 2e-7),
            Activation::GeluTanh => {
                let inner = (2.0 / PI).sqrt() * (g + 0.044715 * g.powi(3));
                (g * (1.0 + inner.tanh()) / 2.0, 1.13, 0.0)
            }
            Activation::Relu2 => (g.max(0.0).powi(2), 2.0 * (g + gate.slack).max(0.0), 0.0),
        };
        let slack = steepest * gate.slack + 1e-5 * opening.abs() + series_error * g.abs();
        Self {
            value: opening * up.value,
            slack: slack * (up.value.abs() + up.slack) + opening.abs() * up.slack,
        }
    }

    pub fn ungated(self, activation: Activation) -> Self {
        Self::gated(self, Self::exactly(1.0), activation)
    }

    /// Within what FP8 can hold in units of `scale`. That matters only where the scale is given.
    pub fn saturated(self, dtype: DType, scale: f64) -> Self {
        let limit = if dtype.is_fp8() { scale * largest_of(dtype) } else { f64::INFINITY };
        Self {
            value: if self.value.abs() > limit { limit.copysign(self.value) } else { self.value },
            ..self
        }
    }

    /// Whether `got` is this value rounded to `dtype`, which counts in units of `scale`.
    pub fn admits(&self, got: f64, dtype: DType, scale: f64) -> bool {
        // Half a step: relative for normal numbers, absolute for subnormal ones.
        let (relative, absolute) = match dtype {
            DType::E4m3fn => (-4, -10),
            DType::E4m3fnuz => (-4, -11),
            DType::Bf16 => (-8, -126),
            DType::Fp16 => (-11, -25),
            _ => (-24, -126),
        };
        let rounding = ((self.value.abs() + self.slack) * 2f64.powi(relative))
            .max(scale * 2f64.powi(absolute));
        (got - self.value).abs() <= self.slack + rounding * 1.001
    }
}

pub(super) fn largest_of(fp8: DType) -> f64 {
    if fp8 == DType::E4m3fnuz { 240.0 } else { 448.0 }
}

/// Compares one row of a result, and for FP8 its scales, element by element.
pub(crate) fn compare_row(
    result: &HostOperand,
    batch: usize,
    row: usize,
    expected: &[Expected],
) -> Outcome {
    let got = result.row(batch, row);
    for (block, (got, expected)) in
        got.chunks(SCALE_BLOCK).zip(expected.chunks(SCALE_BLOCK)).enumerate()
    {
        let written = result.block_scales().map(|scales| scales.at(batch, row, block));
        let scale = written.or(result.scales.as_ref().map(|given| given.at(0, 0, 0)));
        if let Some(scale) = written {
            let scale_at = |sign: f64| {
                expected.iter().map(|e| e.value.abs() + sign * e.slack).fold(1e-10, f64::max)
                    / largest_of(result.values.dtype)
            };
            let allowed = scale_at(-1.0) * (1.0 - 1e-6)..=scale_at(1.0) * (1.0 + 1e-6);
            ensure!(
                allowed.contains(&scale),
                "scale [{batch}, {row}, {block}] is {scale:e}, not in {allowed:?}"
            );
        }
        for (offset, (&got, expected)) in got.iter().zip(expected).enumerate() {
            let expected = expected.saturated(result.values.dtype, scale.unwrap_or(1.0));
            ensure!(
                expected.admits(got, result.values.dtype, scale.unwrap_or(1.0)),
                "element [{batch}, {row}, {}] is {got}, not {} within {:e} and rounding",
                block * SCALE_BLOCK + offset,
                expected.value,
                expected.slack
            );
        }
    }
    Ok(())
}

/// A row that no kernel should have written still holds its poison.
pub(crate) fn expect_untouched(result: &HostOperand, batch: usize, row: usize) -> Outcome {
    let scales = result.block_scales().into_iter().flat_map(|scales| scales.row(batch, row));
    let untouched = result.values.row(batch, row).into_iter().chain(scales).all(f64::is_nan);
    ensure!(untouched, "row [{batch}, {row}] is not in use, but was written");
    Ok(())
}

/// A row as FP8 gives it back: by the `given` scale, or by one for each block.
pub(crate) fn through_fp8(row: &[f64], fp8: DType, given: Option<f64>) -> Vec<f64> {
    let of_block = |block: &[f64]| {
        let largest = block.iter().fold(1e-10, |largest, value| f64::max(largest, value.abs()));
        let scale = given.unwrap_or(largest / largest_of(fp8));
        let codes = Host::new(fp8, &[block.len()], block.iter().map(|value| value / scale));
        Vec::from_iter(codes.iter().map(|code| code * scale))
    };
    row.chunks(SCALE_BLOCK).flat_map(of_block).collect()
}

/// Compares a token's result with the sum of its experts' weighted `terms`.
///
/// The terms have FP8's roundings in them, so what is left is the 16-bit ones, about 0.4% of the
/// row's size, and FP8 values near a tie that went the other way, at most about 3%. Such noise
/// points nowhere, whereas a wrong scale or a missing expert shows along the sum or along a term.
pub(crate) fn compare_layer_row(
    token: usize,
    got: &[f64],
    terms: &[Vec<f64>],
    has_fp8: bool,
) -> Outcome {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let rms = |values: &[f64]| (dot(values, values) / got.len() as f64).sqrt();
    let expected = Vec::from_iter((0..got.len()).map(|at| terms.iter().map(|it| it[at]).sum()));
    let (noise, share) = if has_fp8 { (0.03, 0.05) } else { (0.004, 0.005) };
    let usual = rms(&expected) * noise;
    let errors = Vec::from_iter(got.iter().zip(&expected).map(|(got, expected)| got - expected));
    for (column, error) in errors.iter().enumerate() {
        let (got, expected, most) = (got[column], expected[column], 10.0 * usual);
        ensure!(
            error.abs() <= most,
            "element [{token}, {column}] is {got}, not {expected} within {most:e}"
        );
    }
    let (error, most) = (rms(&errors), 3.0 * usual);
    ensure!(error <= most, "token {token} is off by {error:e} on average, over {most:e}");
    for (index, term) in terms.iter().chain([&expected]).enumerate() {
        let (along, squared) = (dot(&errors, term), dot(term, term));
        ensure!(
            along.abs() <= share * squared + 6.0 * usual * squared.sqrt(),
            "token {token} has {:.3} times {}",
            1.0 + along / squared,
            if index < terms.len() { format!("its term {index}") } else { "its result".into() }
        );
    }
    Ok(())
}
