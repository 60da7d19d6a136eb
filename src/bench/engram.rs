//! One rank's part in checking and timing a fetch from a sharded table.

use fastrand::Rng;
use serde::Serialize;

use super::time_over_ranks;
use crate::{
    DType, Group, Stream, Tensor,
    check::{Outcome, ensure},
    engram::{Fetch, Memory, Table},
    ops::SCALE_BLOCK,
    padded_pitch,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub dtype: DType,
    /// Of each rank.
    pub rows: usize,
    pub hidden: usize,
    pub tokens: usize,
    pub entries: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Timing {
    pub memory: String,
    /// Until the slowest rank is done.
    pub microseconds: f64,
    /// These are of all ranks together.
    pub rows: usize,
    pub row_bytes: usize,
    pub crossing_bytes: usize,
}

pub(crate) fn run(group: &Group, stream: &Stream, size: Size, memory: Memory) -> Outcome<Timing> {
    let Size { dtype, rows, hidden, tokens, entries } = size;
    let (rank, all_rows, bytes) = (group.rank(), rows * group.size(), hidden * dtype.size());
    let table = Table::new(group, stream, dtype, [rows, hidden], memory)?;
    let row = |index: usize| {
        (0..bytes / 4).map(move |word| (index as u32).wrapping_mul(0x9e37_79b1) ^ word as u32)
    };
    let step = (64usize << 20).div_ceil(bytes).min(rows);
    let staged = Tensor::unfilled(stream, dtype, &[step, hidden])?;
    for first in (0..rows).step_by(step) {
        let words = Vec::from_iter((rank * rows + first..).take(step).flat_map(row));
        staged.write_bytes(stream, bytemuck::cast_slice(&words))?;
        table.write(stream, first, staged.view().slice(0, 0..step.min(rows - first))?)?;
    }

    // Calls take turns with several sets of indices, so that the rows are not all in the cache.
    let sets = ((128usize << 20) / (tokens * entries * bytes)).clamp(1, super::CALLS_OVER_RANKS);
    let mut rng = Rng::with_seed(rank as u64);
    let chosen = Vec::from_iter((0..sets * tokens * entries).map(|_| rng.u32(..all_rows as u32)));
    let indices = Tensor::from_values(stream, DType::Int32, &[sets, tokens, entries], &chosen)?;
    let out = Tensor::zeros(stream, dtype, &[tokens, entries * hidden])?;
    let words = if dtype.is_fp8() { hidden.div_ceil(SCALE_BLOCK) } else { 0 };
    let scales = Tensor::zeros(stream, DType::Fp32, &[all_rows, words])?;
    let by_column =
        Tensor::zeros(stream, DType::Fp32, &[entries * words, padded_pitch(DType::Fp32, tokens)])?;
    let turn = std::cell::Cell::new(0);
    let fetch = || {
        let fetch = Fetch::new(indices.view().select(turn.replace(turn.get() + 1) % sets)?, &out);
        let out_scales = by_column.view().slice(1, 0..tokens)?.transposed();
        table.fetch(stream, &if words > 0 { fetch.scales(&scales, out_scales) } else { fetch })
    };

    fetch()?;
    let first_set = &chosen[..tokens * entries];
    let expected = Vec::from_iter(first_set.iter().flat_map(|&index| row(index as usize)));
    ensure!(
        out.to_bytes(stream)? == bytemuck::cast_slice::<_, u8>(&expected),
        "the fetched rows differ"
    );
    let away = first_set.iter().filter(|&&index| index as usize / rows != rank).count();
    let crossing_bytes = group.share("counting", Ok(away * bytes))?.into_iter().sum();
    let (rows, memory) = (tokens * entries * group.size(), format!("{memory:?}").to_lowercase());
    Ok(Timing {
        memory,
        microseconds: time_over_ranks(group, stream, &fetch)?,
        rows,
        row_bytes: rows * bytes,
        crossing_bytes,
    })
}
