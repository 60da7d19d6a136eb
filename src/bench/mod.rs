//! Benchmarks of Warpsmith alone. Each checks its result before it is timed; benches/ has the
//! scripts that time peers beside it.

pub(crate) mod collective;
pub(crate) mod gemm;
pub(crate) mod jit;
pub(crate) mod mlp;
pub(crate) mod moe;
#[cfg(feature = "plot")]
pub(crate) mod plot;
pub(crate) mod roofline;

use std::time::Duration;

use crate::{Graph, Result, Stream};

/// The median time of one call of each graph, in microseconds. The graphs hold `calls` calls each
/// and are replayed in turn, since a card slows down as it heats up.
fn time_graphs(stream: &Stream, graphs: &[Graph<'_>], calls: usize) -> Result<Vec<f64>> {
    const ROUNDS: usize = 7;
    let mut times = vec![Vec::new(); graphs.len()];
    for _ in 0..ROUNDS {
        for (graph, times) in graphs.iter().zip(&mut times) {
            // The first replay keeps the device busy while the second is being submitted.
            graph.replay(stream)?;
            times.push(stream.time(|| graph.replay(stream))?);
        }
    }
    Ok(times.into_iter().map(|times| median(times).as_secs_f64() * 1e6 / calls as f64).collect())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
