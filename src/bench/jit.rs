//! Times compiling the benchmark's GEMM variants, and finding them again on disk. It needs no GPU.

use std::time::Instant;

use serde::Serialize;

use super::{gemm::Size, median};
use crate::{
    DType, Error,
    cache::Disk,
    check::{Machine, Outcome, ensure},
    jit::{Builder, Origin, Platform},
    ops::gemm::plan,
};

#[derive(Debug, Serialize)]
pub(crate) struct Timing {
    pub compiler: String,
    pub variants: usize,
    /// Rendering, compiling and storing one variant, on one thread.
    pub cold_median_ms: f64,
    pub cold_slowest_ms: f64,
    /// Rendering, hashing, reading and verifying one, short of the driver's load.
    pub warm_median_ms: f64,
}

pub(crate) fn run(platform: Platform) -> Outcome<Timing> {
    let folder = tempfile::tempdir().map_err(|error| Error::file(std::env::temp_dir(), error))?;
    let builder = Builder::new(Disk::new(Some(folder.path().into())));
    let compiler = builder.compiler(platform)?.name()?;
    let planned = |size: Size| {
        &plan::choose(&size.shape, size.m as f32, platform.target.nominal_sms()).variant
    };
    let variants: indexmap::IndexSet<_> = Size::usual(Machine::new(platform.target), DType::E4m3fn)
        .into_iter()
        .map(planned)
        .collect();

    let (mut cold, mut warm) = (Vec::new(), Vec::new());
    for variant in &variants {
        let [first, second] = [&mut cold, &mut warm].map(|times| {
            let started = Instant::now();
            let built = variant.bind().and_then(|bound| builder.build(&bound, platform));
            times.push(started.elapsed());
            built
        });
        let (first, second) = (first?, second?);
        ensure!(
            second.origin == Origin::Disk && second.entry == first.entry,
            "a compiled kernel was not found in the cache"
        );
    }
    Ok(Timing {
        compiler,
        variants: variants.len(),
        cold_slowest_ms: cold.iter().max().map_or(0.0, |time| time.as_secs_f64() * 1e3),
        cold_median_ms: median(cold).as_secs_f64() * 1e3,
        warm_median_ms: median(warm).as_secs_f64() * 1e3,
    })
}
