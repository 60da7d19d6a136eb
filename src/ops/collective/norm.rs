//! All-reduce, residual add and RMSNorm in one kernel.

use std::borrow::Cow;

use super::{
    Accumulation,
    plan::{PACKET, PAYLOAD, Planner, STRETCH, VECTOR},
};
use crate::{
    DType, Operand, Result, TensorView,
    device::{Argument, Grid},
    error::require,
    jit::Variant,
    ops::{
        Work,
        operand::Scaling,
        rules::{Checked, HALVES, Name},
        signal::MAX_THREADS,
    },
    runtime::arguments,
    template::builtin,
};

/// Columns of a thread, as in norm.cuh.
const PER_THREAD: usize = 16;
const MAX_HIDDEN: usize = PER_THREAD * MAX_THREADS;
/// Packets double the bytes, which past this costs more than the barriers that they save.
const MOST_PACKED_BYTES: usize = 448 << 10;

/// What follows the sum in [`Collectives::all_reduce_norm`](super::Collectives::all_reduce_norm):
/// `residual += sum`, and `out = residual / sqrt(mean(residual²) + epsilon) × weight`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a> {
    residual: TensorView<'a>,
    weight: TensorView<'a>,
    epsilon: f32,
    weight_offset: f32,
}

impl<'a> RmsNorm<'a> {
    /// `residual` is `[tokens, hidden]` and `weight` is `[hidden]`, both of the input's type.
    pub fn new(
        residual: impl Into<TensorView<'a>>,
        weight: impl Into<TensorView<'a>>,
        epsilon: f32,
    ) -> Self {
        Self { residual: residual.into(), weight: weight.into(), epsilon, weight_offset: 0.0 }
    }

    /// Is added to each weight, as Gemma adds 1.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    /// Gives the result's scales, and what each covers.
    fn check(
        &self,
        work: &Work,
        input: Checked<'_>,
        out: Operand<'a>,
    ) -> Result<(Scaling, Option<TensorView<'a>>)> {
        let [_, tokens, hidden] = input.of_rank(&["tokens", "hidden"])?.extents();
        require!(
            hidden.is_multiple_of(8) && (8..=MAX_HIDDEN).contains(&hidden),
            "input",
            "must have a multiple of 8 columns up to {MAX_HIDDEN}, not {hidden}"
        );
        let epsilon = self.epsilon;
        require!(epsilon >= 0.0 && epsilon.is_finite(), "eps", "must be from 0 up, not {epsilon}");
        let (input, own) = (input.of_type(&HALVES)?.with_aligned_rows()?, [input.dtype()]);
        let rows = |name, view, types: &[DType]| {
            let rows = work.check(name, view)?.of_type(types)?;
            rows.of_shape(&["tokens", "hidden"], input.shape())?.with_aligned_rows()?.writable()
        };
        let weight = work.check("weight", self.weight)?.of_type(&own)?;
        let weight = weight.of_shape(&["hidden"], &[hidden])?.with_aligned_rows()?;
        let residual = rows("residual", self.residual, &own)?.apart_from([input, weight])?;
        let values = rows("out", out.values, &[own[0], work.target.fp8()])?;
        if values.apart_from([residual, weight])?.identity() != input.identity() {
            values.apart_from([input])?;
        }

        let scales = out.scales.filter(|it| it.shape().len() == 2 && it.extents()[2] == 1);
        let (scaling, scales) = match scales.filter(|_| values.dtype().is_fp8()) {
            Some(scales) => {
                let scales = work.check(Name::ScalesOf("out"), scales)?.of_type(&[DType::Fp32])?;
                (Scaling::Row, Some(scales.of_shape(&["tokens", "1"], &[tokens, 1])?.writable()?))
            }
            None => out.output_scales(work, "out").map(|it| (it.scaling, it.given))?,
        };
        scales.map(|it| it.apart_from([input, weight, residual, values])).transpose()?;
        Ok((scaling, scales.map(|it| it.view)))
    }
}

pub(super) fn variant(
    ranks: usize,
    dtype: DType,
    accumulation: Accumulation,
    has_packets: bool,
) -> Variant {
    let settings = vec![
        ("RANKS", ranks.into()),
        ("DTYPE", dtype.into()),
        ("ACCUMULATOR", accumulation.of(dtype).into()),
        ("PACKETS", has_packets.into()),
    ];
    Variant::new(&builtin::ALL_REDUCE_NORM, settings)
}

impl Planner {
    /// A call without tokens still meets the other ranks.
    pub fn all_reduce_norm(
        &self,
        work: &mut Work,
        input: Checked<'_>,
        norm: &RmsNorm<'_>,
        out: Operand<'_>,
    ) -> Result<()> {
        let (scaling, scales) = norm.check(work, input, out)?;
        let ([_, tokens, hidden], dtype) = (input.extents(), input.dtype());
        let threads = hidden.div_ceil(PER_THREAD).next_multiple_of(self.context.target.warp_size());
        let has_packets = tokens * hidden * dtype.size() <= MOST_PACKED_BYTES
            && self.most_rows(true, threads) >= tokens;
        let most = self.most_rows(has_packets, threads);
        require!(
            most > 0,
            "input",
            "has rows that are too long for the collectives' scratch_bytes"
        );

        let ranks = self.context.ranks;
        let variant = variant(ranks, dtype, self.accumulation, has_packets);
        let terms = [u64::MAX - 1, dtype as u64, tokens as u64, hidden as u64];
        let size = tokens.div_ceil(tokens.div_ceil(most).max(1)).max(1);
        for first in (0..tokens.max(1)).step_by(size) {
            let count = size.min(tokens - first);
            let rows = |view| TensorView::slice(view, 0, first..first + count);
            let grid = Grid::new(count.clamp(1, self.context.resident_blocks(threads)), threads);
            let slice = self.slice(has_packets, count.div_ceil(grid.blocks) * threads);
            let (staging, bytes) = (self.staging(), grid.blocks * ranks * slice * VECTOR);
            let inbox_is_free = has_packets || bytes as u64 <= self.inbox().span;
            let own = arguments![
                input: rows(input.view)?,
                residual: rows(norm.residual)?,
                weight: norm.weight,
                weight_offset: norm.weight_offset,
                epsilon: norm.epsilon,
                out: Argument::units_of(rows(out.values)?, 1),
                out_scales: match scaling {
                    Scaling::Tensor => scales,
                    _ => scales.map(rows).transpose()?,
                },
                scaling: scaling as usize,
                tokens: count,
                hidden,
                slice,
                inbox: if inbox_is_free { self.inbox() } else { staging.after(bytes) },
                inbox_is_free,
                staging,
            ];
            let arguments = self.context.arguments(terms).into_iter().chain(own);
            work.launch(Cow::Owned(variant.clone()), grid, arguments);
        }
        Ok(())
    }

    /// The units that one rank sums, of those that so many threads hold.
    fn slice(&self, has_packets: bool, threads: usize) -> usize {
        let units = 2 * PER_THREAD * threads / if has_packets { PAYLOAD } else { VECTOR };
        units.div_ceil(self.context.ranks).next_multiple_of(STRETCH)
    }

    /// Of one launch. Every block has the slots of the one with the most rows.
    fn most_rows(&self, has_packets: bool, threads: usize) -> usize {
        let slots = match has_packets {
            true => self.context.flagged_bytes / PACKET / 2,
            false => (self.staging().span as usize / VECTOR).min(1 << 26),
        };
        let rows = slots / (2 * self.context.ranks * self.slice(has_packets, threads));
        (rows / 2).max(rows.min(1))
    }
}
