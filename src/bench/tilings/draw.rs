//! Draws GEMMs like those of models and servers.

use fastrand::Rng;

use crate::{
    DType::{Bf16, E4m3fn, Fp32},
    check::Machine,
    mxfp4,
    ops::{
        Scaling,
        gemm::{
            epilogue::Epilogue,
            shape::{Grouping, Role, Shape},
        },
    },
};

pub(super) const MAX_TOKENS: usize = 8192;
const SIZES_OF_A_SHAPE: usize = 20;
/// All the experts of a shape take about so many weights, whatever their size.
const ROUTED_WEIGHTS: usize = 1 << 29;

/// One shape of weights, and the batches that it meets.
pub(crate) struct Family {
    pub shape: Shape,
    /// 1 for a dense GEMM.
    pub top_k: usize,
    pub tokens: Vec<usize>,
}

impl Family {
    pub fn rows_per_group(&self, tokens: usize) -> f32 {
        (tokens * self.top_k) as f32 / self.shape.groups as f32
    }
}

fn log_uniform(rng: &mut Rng, low: usize, high: usize) -> usize {
    (low as f64 * (high as f64 / low as f64).powf(rng.f64())).round() as usize
}

/// The kinds of GEMM take turns by `index`, so that a few shapes have them all. The first is plain
/// and dense.
pub(crate) fn family(machine: Machine, rng: &mut Rng, index: usize) -> Family {
    let (format, place) = (index % 3, index / 3 % 6);
    let (is_routed, is_gated) = (matches!(place, 1 | 2), matches!(place, 1 | 4));
    // Dense weights are seldom packed, so those turns mostly go to the other formats.
    let format = if format == 2 && matches!(place, 3 | 5) { place / 4 } else { format };
    let dtype = machine.native(if format == 1 { E4m3fn } else { Bf16 });
    let mut side =
        |low: usize, high: usize, unit| log_uniform(rng, low, high).next_multiple_of(unit);
    let (n, k) = match (is_routed, is_gated) {
        (true, true) => (side(384, 3072, 128), side(1536, 7168, 512)),
        (true, false) => (side(1536, 7168, 128), side(384, 3072, 128)),
        _ => (side(768, 16384, 128), side(768, 12288, 128)),
    };
    let mut shape = Shape::plain(machine.target, machine.main_loop, dtype, n, k);
    if format == 2 {
        shape.format = mxfp4::FORMAT;
    }
    if is_gated {
        (shape.epilogue, shape.out) = (Epilogue::of("silu", true), dtype);
        shape.out_scaling = if dtype.is_fp8() { Scaling::Block } else { Scaling::None };
    }
    if is_routed {
        shape.groups = (ROUTED_WEIGHTS / (n * k)).clamp(16, 256);
        (shape.grouping, shape.role) = (Grouping::Ends, Role::Stage);
        shape.is_gathered = is_gated && machine.gathers() && rng.u32(..4) > 0;
    } else if index % 18 == 11 {
        // A router's gate.
        (shape.n, shape.out) = (32 << rng.u32(1..4), Fp32);
    }
    // One from each equal part of the logarithms. Dense GEMMs of few rows are all alike.
    let lowest = if is_routed { 1.0 } else { 6.0f64 };
    let at = |part: f64| lowest * (MAX_TOKENS as f64 / lowest).powf(part / SIZES_OF_A_SHAPE as f64);
    let mut tokens =
        Vec::from_iter((0..SIZES_OF_A_SHAPE).map(|i| at(i as f64 + rng.f64()) as usize));
    tokens.dedup();
    Family { shape: shape.settled(), top_k: if is_routed { 4 << rng.u32(..2) } else { 1 }, tokens }
}
