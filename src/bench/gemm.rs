//! Times products.

use fastrand::Rng;
use serde::Serialize;

use super::time_graphs;
use crate::{
    DType, Result, Stream,
    check::{
        Machine, Outcome, ensure,
        gemm::{Inputs, Layout, call},
        placed::{Placed, PlacedOperand, Placement},
    },
    jit::Variant,
    ops::{
        SCALE_BLOCK,
        gemm::{
            plan,
            problem::{Grouping, Scaling, Shape},
            tiling::Tiling,
        },
    },
};

/// Weights rotate through this much memory, several times what the L2 cache holds.
const ROTATED_BYTES: usize = 256 << 20;
const MAX_CALLS: usize = 64;

/// A shape, with the rows of each group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub shape: Shape,
    pub m: usize,
}

impl Size {
    /// Block-scaled if it is FP8.
    pub fn new(
        machine: Machine,
        dtype: DType,
        grouping: Grouping,
        [groups, m, n, k]: [usize; 4],
    ) -> Self {
        let (Machine { target, main_loop }, dtype) = (machine, machine.native(dtype));
        let scaling = if dtype.is_fp8() { Scaling::Block } else { Scaling::None };
        let out = if dtype.is_fp8() { DType::Bf16 } else { dtype };
        Self {
            shape: Shape {
                target,
                main_loop,
                n,
                k,
                groups,
                grouping,
                dtype,
                out,
                a_scaling: scaling,
                b_scaling: scaling,
                gated: false,
            },
            m,
        }
    }

    /// DeepSeek-V3's dense projections, and the products of 32 or 8 of its experts.
    pub fn usual(machine: Machine, dtype: DType) -> Vec<Self> {
        let mut sizes = Vec::new();
        for (n, k) in [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)] {
            sizes.extend(
                [64, 128, 4096].map(|m| Self::new(machine, dtype, Grouping::Dense, [1, m, n, k])),
            );
        }
        for (grouping, groups, m) in
            [(Grouping::Masked, 32, 16), (Grouping::Masked, 32, 128), (Grouping::RowIds, 8, 4096)]
        {
            sizes.extend(
                [(4096, 7168), (7168, 2048)]
                    .map(|(n, k)| Self::new(machine, dtype, grouping, [groups, m, n, k])),
            );
        }
        sizes
    }

    /// Groups given by their ends get the uneven sizes that routing makes.
    fn layout(&self, rng: &mut Rng) -> Layout {
        let Self { shape: Shape { grouping, groups, .. }, m } = *self;
        let mut counts = vec![if grouping == Grouping::Ends { 0 } else { m }; groups];
        for _ in counts.iter().sum()..groups * m {
            counts[rng.usize(..groups)] += 1;
        }
        Layout::new(grouping, &counts, if grouping == Grouping::Masked { m } else { 0 })
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Timing {
    pub shape: String,
    pub m: usize,
    pub tiling: String,
    /// Whether the planner chooses this tiling.
    pub planned: bool,
    pub microseconds: f64,
    pub teraflops: f64,
    /// Of operands and result, each moved once.
    pub terabytes_per_second: f64,
}

/// Times the planner's tiling, and then the `alternatives` that its model ranks best.
pub(crate) fn run(stream: &Stream, size: Size, alternatives: usize) -> Outcome<Vec<Timing>> {
    let Size { shape, m } = size;
    let rng = &mut Rng::with_seed(0);
    let planned = plan::choose(&shape, m as f32, stream.sms()).tiling;
    let others = plan::ranked(&shape, m as f32, stream.sms())
        .into_iter()
        .filter(|&tiling| tiling != planned);
    let tilings: Vec<_> = [planned].into_iter().chain(others.take(alternatives)).collect();
    let variants: Vec<Variant> = tilings.iter().map(|tiling| tiling.variant(&shape)).collect();
    stream.device().kernels().get(stream.device().backend(), variants.iter())?;

    let layout = size.layout(rng);
    let inputs = Inputs::random(rng, &shape, &layout);
    let is_aligned = (shape.k * shape.dtype.size()).is_multiple_of(16);
    let placement = if is_aligned { Placement::Dense } else { Placement::Padded };
    let a = PlacedOperand::new(stream, &inputs.a, placement, true)?;
    let weight_bytes = shape.groups * shape.matrices() * shape.n * shape.k * shape.dtype.size();
    let copies = ROTATED_BYTES.div_ceil(weight_bytes).min(MAX_CALLS);
    let copy = |_| {
        inputs
            .weights
            .iter()
            .map(|matrix| PlacedOperand::new(stream, matrix, placement, false))
            .collect()
    };
    let weights = (0..copies).map(copy).collect::<Result<Vec<Vec<_>>>>()?;
    let out = PlacedOperand::poisoned(
        stream,
        shape.out,
        &[&layout.lead[..], &[shape.n]].concat(),
        Placement::Dense,
    )?;
    let groups = Placed::new(stream, &layout.described, Placement::Dense)?;

    let live: Vec<usize> =
        (0..layout.owners.len()).filter(|&index| layout.owners[index].is_some()).collect();
    let samples: Vec<_> = (0..32)
        .map(|_| {
            let (index, column) = (live[rng.usize(..live.len())], rng.usize(..shape.n));
            let (batch, row) = layout.place(index);
            let channel = inputs.channel(layout.owners[index].unwrap_or(0), column);
            (batch, row, column, inputs.expected(&inputs.a.row(batch, row), &channel))
        })
        .collect();

    let rows = (shape.groups * m) as f64;
    let flop = 2.0 * rows * (shape.matrices() * shape.n * shape.k) as f64;
    let bytes = weight_bytes as f64
        + rows * (shape.k * shape.dtype.size() + shape.n * shape.out.size()) as f64;
    let gemm = |tiling, copy: usize| {
        call(shape.grouping, &a, &weights[copy % copies], &out, groups.view())
            .tiled(Some(tiling))
            .run(stream)
    };
    let calls = copies.max(2);
    let mut graphs = Vec::new();
    for &tiling in &tilings {
        out.values.poison_again(stream)?;
        gemm(tiling, 0)?;
        let scales = out.read_scales(stream)?;
        for &(batch, row, column, expected) in &samples {
            let scale =
                scales.as_ref().map_or(1.0, |scales| scales.at(batch, row, column / SCALE_BLOCK));
            let got = out.values.read_row(stream, batch, row)?[column] * scale;
            ensure!(
                expected.admits(got, shape.out, scale),
                "{shape} {tiling}: [{batch}, {row}, {column}] is {got}, not {}",
                expected.value
            );
        }
        graphs.push(stream.capture(move || (0..calls).try_for_each(|copy| gemm(tiling, copy)))?);
    }
    let timing = |(tiling, microseconds): (&Tiling, f64)| Timing {
        shape: shape.to_string(),
        m,
        tiling: tiling.to_string(),
        planned: *tiling == planned,
        microseconds,
        teraflops: flop / microseconds / 1e6,
        terabytes_per_second: bytes / microseconds / 1e6,
    };
    Ok(tilings.iter().zip(time_graphs(stream, &graphs, calls)?).map(timing).collect())
}
