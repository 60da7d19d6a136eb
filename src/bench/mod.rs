//! Benchmarks of Warpsmith alone. Each checks its result before it is timed; benches/ has the
//! scripts that time peers beside it.

pub(crate) mod gemm;
pub(crate) mod jit;
pub(crate) mod moe;

use std::time::Duration;

use crate::{Result, Stream};

/// The median time of one call in microseconds, from replays of a graph of `calls` calls.
fn time_in_graph(stream: &Stream, calls: usize, call: impl Fn(usize) -> Result<()>) -> Result<f64> {
    const REPLAYS: usize = 7;
    let graph = stream.capture(|| (0..calls).try_for_each(&call))?;
    let replay = |_| {
        // The first keeps the device busy while the second is being submitted.
        graph.replay(stream)?;
        stream.time(|| graph.replay(stream))
    };
    let times = (0..REPLAYS).map(replay).collect::<Result<Vec<_>>>()?;
    Ok(median(times).as_secs_f64() * 1e6 / calls as f64)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
