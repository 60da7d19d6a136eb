//! Benchmarks of Warpsmith alone. Each checks its result before it is timed; benches/ has the
//! scripts that time peers beside it.

pub(crate) mod collective;
pub(crate) mod engram;
pub(crate) mod ep;
pub(crate) mod gemm;
pub(crate) mod jit;
pub(crate) mod mlp;
pub(crate) mod moe;
pub(crate) mod norm;
#[cfg(feature = "plot")]
pub(crate) mod plot;
pub(crate) mod roofline;
mod spread;
pub(crate) mod throughput;
pub(crate) mod tilings;

use std::time::Duration;

use crate::{Graph, Group, Result, Stream};

/// The median time of one call of each graph, in microseconds. The graphs hold `calls` calls each
/// and are replayed in turn, since a card slows down as it heats up.
fn time_graphs(stream: &Stream, graphs: &[Graph<'_>], calls: usize) -> Result<Vec<f64>> {
    time_graphs_in(7, stream, graphs, calls)
}

fn time_graphs_in(
    rounds: usize,
    stream: &Stream,
    graphs: &[Graph<'_>],
    calls: usize,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); graphs.len()];
    for _ in 0..rounds {
        for (graph, times) in graphs.iter().zip(&mut times) {
            // The first replay keeps the device busy while the second is being submitted.
            graph.replay(stream)?;
            times.push(stream.time(|| graph.replay(stream))?);
        }
    }
    Ok(times.into_iter().map(|times| median(times).as_secs_f64() * 1e6 / calls as f64).collect())
}

const CALLS_OVER_RANKS: usize = 20;

/// The same for a call that all ranks make: the slowest rank's time. A call of milliseconds, as
/// when processes take turns on a GPU, gets a graph to itself.
fn time_over_ranks(group: &Group, stream: &Stream, call: &dyn Fn() -> Result<()>) -> Result<f64> {
    let slowest = |own: Result<f64>| {
        let all = group.share("timing", own.and_then(|time| group.check().map(|()| time)))?;
        Ok::<_, crate::Error>(all.into_iter().fold(0.0, f64::max))
    };
    group.together("timing", Ok(()))?;
    let first = slowest(stream.time(call).map(|time| time.as_secs_f64() * 1e6))?;
    let calls = if first > 2000.0 { 1 } else { CALLS_OVER_RANKS };
    let graph =
        group.together("recording", stream.capture(|| (0..calls).try_for_each(|_| call())))?;
    slowest(time_graphs(stream, std::slice::from_ref(&graph), calls).map(|times| times[0]))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
