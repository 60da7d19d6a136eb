//! One rank's part in checking and timing dispatch and combine.

use std::collections::HashSet;

use fastrand::Rng;
use serde::Serialize;

use super::time_over_ranks;
use crate::{
    DType, Group, Operand, Result, Stream, Tensor,
    check::{Outcome, ensure, host::Host},
    device::Rows,
    ep::{Combine, Dispatch, Exchange, Handle, Options},
    ops::SCALE_BLOCK,
    padded_pitch,
};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Timing {
    pub call: &'static str,
    /// Until the slowest rank is done.
    pub microseconds: f64,
    /// Of all ranks together: the rows that they write or read.
    pub row_bytes: usize,
    pub crossing_bytes: usize,
    /// What would cross with a copy for each slot, as in DeepEP.
    pub crossing_bytes_by_slot: usize,
}

/// What a rank brings. Each token has distinct experts, all equally likely.
pub(super) fn batch(options: Options, rank: usize) -> (Host, Host, Host) {
    let Options { experts, top_k, hidden, max_tokens, dtype, .. } = options;
    let (mut rng, mut all) = (Rng::with_seed(rank as u64), Vec::from_iter(0..experts));
    let ids = Vec::from_iter((0..max_tokens).flat_map(|_| {
        rng.shuffle(&mut all);
        Vec::from_iter(all[..top_k].iter().map(|&id| id as f64))
    }));
    let slots = [max_tokens, top_k];
    let weights = Host::generate(DType::Fp32, &slots, || rng.f64());
    let x = Host::generate(dtype, &[max_tokens, hidden], || 2.0 * rng.f64() - 1.0);
    (x, Host::new(DType::Int64, &slots, ids), weights)
}

/// Gives the timings, and the bytes of the exchange.
pub(crate) fn run(
    group: &Group,
    stream: &Stream,
    options: Options,
    casts: bool,
) -> Outcome<(Vec<Timing>, usize)> {
    let Options { top_k, hidden, max_tokens: tokens, dtype, .. } = options;
    let exchange = Exchange::new(group, stream, &options)?;
    let (rank, ranks, experts) = (group.rank(), group.size(), options.local_experts(group.size()));
    let batches = Vec::from_iter((0..ranks).map(|rank| batch(options, rank)));
    let place = |host: &Host| {
        Tensor::from_values(stream, host.dtype, &host.shape, &Vec::from_iter(host.iter()))
    };
    let (x, ids, weights) =
        (place(&batches[rank].0)?, place(&batches[rank].1)?, place(&batches[rank].2)?);

    let area = exchange.area(options.capacity.is_some())?;
    let ([parts, part_rows, _], shape) = (area.extents(), area.shape());
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (rows, narrow) = (zeros(dtype, shape)?, zeros(stream.device().fp8(), shape)?);
    let (words, pitch) = (hidden.div_ceil(SCALE_BLOCK), padded_pitch(DType::Fp32, part_rows));
    let scales = zeros(DType::Fp32, &[parts, words, pitch][3 - shape.len()..])?;
    let (counts, out) = (zeros(DType::Int32, &[experts])?, zeros(dtype, &[tokens, hidden])?);
    let (places, runs) =
        (zeros(DType::Int32, &[tokens, top_k])?, zeros(DType::Int64, &[experts, ranks])?);
    let (handle, sources) =
        (Handle::new(&places, &runs), zeros(DType::Int32, &shape[..shape.len() - 1])?);
    let quantized =
        Operand::scaled(&narrow, scales.view().slice(shape.len() - 1, 0..part_rows)?.transposed());
    let dispatches = [Operand::from(&rows), quantized]
        .map(|it| Dispatch::new(&x, &ids, it, &counts, handle).sources(&sources));
    let combines =
        [rows.view(), area].map(|it| Combine::new(it, Some(weights.view()), handle, &out));

    // With experts that change nothing, a token comes back times the sum of its weights.
    group.together("preparing", Ok(()))?;
    dispatches.iter().try_for_each(|dispatch| exchange.dispatch(stream, dispatch))?;
    combines.iter().try_for_each(|combine| exchange.combine(stream, combine))?;
    group.together("checking", stream.synchronize().and(group.check()))?;
    for (token, got) in out.to_values(stream)?.chunks(hidden).enumerate() {
        let factor: f64 = batches[rank].2.row(0, token).iter().sum();
        for (got, value) in got.iter().zip(batches[rank].0.row(0, token)) {
            ensure!(
                (got - factor * value).abs() <= (factor * value).abs() / 200.0 + 1e-7,
                "token {token} came back wrong"
            );
        }
    }
    let (all_runs, all_scales) = (runs.to_values(stream)?, scales.to_values(stream)?);
    let (all_sources, fp8) = (sources.to_values(stream)?, stream.device().fp8());
    for (index, run) in
        all_runs.iter().map(|&run| run as usize).enumerate().filter(|(_, run)| *run as u32 > 0)
    {
        let (part, row) = (index / ranks % parts, run >> 32);
        let at =
            Rows::one(narrow.view().address + ((part * part_rows + row) * hidden) as u64, hidden);
        let sent =
            batches[index % ranks].0.row(0, all_sources[part * part_rows + row] as usize % tokens);
        for (column, (code, sent)) in
            narrow.read_rows(stream, at)?.into_iter().zip(sent).enumerate()
        {
            let got = fp8.decode(&[code])
                * all_scales[(part * words + column / SCALE_BLOCK) * pitch + row];
            ensure!(
                (got - sent).abs() <= sent.abs() / 15.0 + 1e-4,
                "an FP8 row holds {got} for {sent}"
            );
        }
    }

    let (mut slots_away, mut tokens_away) = (0, 0);
    for (sender, (_, ids, _)) in batches.iter().enumerate() {
        for token in 0..tokens {
            let holders = ids
                .row(0, token)
                .into_iter()
                .map(|id| id as usize / experts)
                .filter(|&it| it != sender);
            slots_away += holders.clone().count();
            tokens_away += holders.collect::<HashSet<_>>().len();
        }
    }
    let sent_bytes = if casts { hidden + 4 * words } else { 2 * hidden };
    // Besides the rows: every slot's place and the lengths of runs, or where the runs lie.
    let [placing, locating] = [4 * (tokens * top_k + options.experts + 1), 8 * experts]
        .map(|it| it * ranks * (ranks - 1));
    let timing = |call, bytes: usize, crossing_bytes, launch: &dyn Fn() -> Result<()>| {
        let (row_bytes, crossing_bytes_by_slot) =
            (ranks * tokens * top_k * bytes, slots_away * bytes);
        time_over_ranks(group, stream, launch).map(|microseconds| Timing {
            call,
            microseconds,
            row_bytes,
            crossing_bytes,
            crossing_bytes_by_slot,
        })
    };
    let returned = slots_away * 2 * hidden + locating;
    let dispatch = &dispatches[usize::from(casts)];
    let timings = vec![
        timing("dispatch", sent_bytes, tokens_away * sent_bytes + placing, &|| {
            exchange.dispatch(stream, dispatch)
        })?,
        timing("combine", 2 * hidden, returned, &|| exchange.combine(stream, &combines[0]))?,
        timing("zero-copy combine", 2 * hidden, returned, &|| {
            exchange.combine(stream, &combines[1])
        })?,
    ];
    Ok((timings, exchange.bytes()))
}
