//! One rank's part in checking and timing the high-throughput exchange.

use serde::Serialize;

use super::{ep::batch, median, time_over_ranks};
use crate::{
    DType::{Bf16, Fp32, Int32, Int64, Uint8},
    Group, Operand, Result, Stream, Tensor,
    check::{
        Outcome, ensure,
        placed::{Placed, Placement},
    },
    ep::{
        self,
        throughput::{Combine, Dispatch, Exchange, Handle, Options},
    },
    ops::SCALE_BLOCK,
    runtime::Step,
};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Timing {
    pub call: &'static str,
    /// Until the slowest rank is done.
    pub microseconds: f64,
    /// Of the rows that all ranks get or send back, each counted once.
    pub bytes: usize,
}

/// Of a plain copy on this rank's GPU, in bytes for each microsecond. The other ranks rest.
pub(crate) fn copy_rate(group: &Group, stream: &Stream, bytes: usize) -> Result<f64> {
    let measure = || {
        let both = Tensor::zeros(stream, Uint8, &[2 * bytes])?;
        let from = both.view().address;
        let copy = [Step::Copy { from, to: from + bytes as u64, bytes }];
        // SAFETY: the two halves lie in the tensor.
        let times = (0..7).map(|_| stream.time(|| unsafe { stream.submit(&copy) }));
        Ok(bytes as f64 / median(times.collect::<Result<_>>()?).as_secs_f64() / 1e6)
    };
    group.together("resting", stream.synchronize())?;
    Ok(group.share("copying", if group.rank() == 0 { measure() } else { Ok(0.0) })?[0])
}

pub(crate) fn run(group: &Group, stream: &Stream, sizes: ep::Options) -> Outcome<Vec<Timing>> {
    let ep::Options { experts, top_k, hidden, max_tokens: tokens, sms, .. } = sizes;
    let options = sms.into_iter().fold(Options::new(experts), Options::sms);
    let exchange = Exchange::new(group, stream, &options)?;
    let (ranks, (own_x, own_ids, weights)) = (group.size(), batch(sizes, group.rank()));
    let place = |host| Placed::new(stream, host, Placement::Dense);
    let (x, ids, weights) = (place(&own_x)?, place(&own_ids)?, place(&weights)?);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (places, table) =
        (zeros(Int32, &[tokens, 3 * top_k])?, zeros(Int32, &[exchange.table_len()])?);
    let lay_out = || exchange.lay_out(stream, ids.view(), 1, &places, &table);
    group.together("preparing", Ok(()))?;
    group.together("laying out", lay_out().and(stream.synchronize()).and(group.check()))?;
    let rows = table.to_values(stream)?[1 + ranks] as usize;

    let (fp8, words) = (stream.device().fp8(), hidden.div_ceil(SCALE_BLOCK));
    let [sent, got] = [tokens, rows].map(|count| -> Result<_> {
        Ok((zeros(fp8, &[count, hidden])?, zeros(Fp32, &[count, words])?))
    });
    let (sent, got, index) = (sent?, got?, zeros(Int32, &[ranks + group.nodes(), tokens, 1])?);
    let (got_ids, got_weights) = (zeros(Int64, &[rows, top_k])?, zeros(Fp32, &[rows, top_k])?);
    let wide = zeros(Bf16, &[rows, hidden])?;
    let out = Placed::poisoned(stream, Bf16, &[tokens, hidden], Placement::Dense)?;
    let handle = Handle::new(&places, &table, &index);
    let dispatches = [
        Dispatch::new(Operand::scaled(&sent.0, &sent.1), handle, Operand::scaled(&got.0, &got.1)),
        Dispatch::new(x.view(), handle, &wide),
    ]
    .map(|it| it.ids(&got_ids).weights(weights.view(), &got_weights));
    let combine = Combine::new(&wide, handle, out.view());

    // With experts that change nothing, a token comes back once from each of its ranks.
    group.together("preparing", Ok(()))?;
    let launched =
        exchange.dispatch(stream, &dispatches[1]).and(exchange.combine(stream, &combine));
    group.together("checking", launched.and(stream.synchronize()).and(group.check()))?;
    for token in (0..tokens).step_by(tokens.div_ceil(64)) {
        let named = own_ids.row(0, token);
        let is_named =
            |rank: &usize| named.iter().any(|&id| id as usize * ranks / experts == *rank);
        let factor = (0..ranks).filter(is_named).count() as f64;
        let mut pairs = out.read_row(stream, 0, token)?.into_iter().zip(own_x.row(0, token));
        let is_right =
            pairs.all(|(got, sent)| (got - factor * sent).abs() <= factor * sent.abs() / 100.0);
        ensure!(is_right, "token {token} came back wrong");
    }

    let all_rows: usize = group.share("counting", Ok(rows))?.into_iter().sum();
    let timing = |call, row_bytes: usize, launch: &dyn Fn() -> Result<()>| {
        let bytes = all_rows * row_bytes;
        time_over_ranks(group, stream, launch).map(|microseconds| Timing {
            call,
            microseconds,
            bytes,
        })
    };
    Ok(vec![
        timing("layout", 0, &lay_out)?,
        timing("dispatch, FP8", hidden + 4 * words, &|| exchange.dispatch(stream, &dispatches[0]))?,
        timing("dispatch, bf16", 2 * hidden, &|| exchange.dispatch(stream, &dispatches[1]))?,
        timing("combine", 2 * hidden, &|| exchange.combine(stream, &combine))?,
    ])
}
