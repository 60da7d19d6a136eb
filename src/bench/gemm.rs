//! Times GEMMs.

use fastrand::Rng;
use serde::Serialize;

use super::time_graphs;
use crate::{
    DType, Stream,
    check::{
        Machine, Outcome, ensure,
        gemm_inputs::{Inputs, Layout, Operands},
        placed::Placement,
    },
    jit::Variant,
    ops::{
        SCALE_BLOCK, Scaling,
        gemm::{
            plan,
            shape::{Grouping, Shape},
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
        let plain = Shape::plain(machine.target, machine.main_loop, machine.native(dtype), n, k);
        Self { shape: Shape { groups, grouping, ..plain }, m }
    }

    /// DeepSeek-V3's dense projections, and the GEMMs of 32 or 8 of its experts.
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
    let mut is_first = true;
    // Only the scales of `a` are column-major.
    let column_major = || std::mem::take(&mut is_first) && shape.a_scaling == Scaling::Block;
    let mut operands = Operands::new(
        stream,
        &shape,
        &inputs,
        &layout,
        [placement, Placement::Dense],
        column_major,
    )?;
    let weights = shape.groups * shape.matrices() * shape.n * shape.k * shape.dtype.size();
    let weight_bytes = weights as f64 * f64::from(shape.weight_ratio());
    let copies = ROTATED_BYTES.div_ceil(weight_bytes as usize).min(MAX_CALLS);
    (1..copies).try_for_each(|_| operands.copy_weights(stream, &inputs, placement))?;
    let (operands, out) = (&operands, &operands.out);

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
    let bytes =
        weight_bytes + rows * (shape.k * shape.dtype.size() + shape.n * shape.out.size()) as f64;
    let gemm = |tiling, copy| operands.gemm(copy).tiled(Some(tiling)).run(stream);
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
            let expected = expected.saturated(shape.out, scale);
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
