//! Times compiling the benchmark's GEMM variants, and finding them again on disk. It needs no GPU.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::{gemm::Size, median};
use crate::{
    DType, Error, Result,
    cache::{Disk, Entry, Id, Maker},
    check::{Machine, Outcome, ensure},
    jit::{Builder, Built, Origin, Variant},
    ops::gemm::plan,
    platform::Platform,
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
    pub warm_slowest_ms: f64,
}

/// The cache is given `filler` small entries besides, to show that its size does not matter.
pub(crate) fn run(platform: Platform, filler: usize) -> Outcome<Timing> {
    let folder = tempfile::tempdir().map_err(|error| Error::file(std::env::temp_dir(), error))?;
    let builder = Builder::new(Disk::new(Some(folder.path().into())));
    let compiler = builder.compiler(platform)?.name()?;
    let planned = |size: Size| {
        plan::choose(&size.shape, size.m as f32, platform.target.nominal_sms()).variant
    };
    let variants: indexmap::IndexSet<_> = Size::usual(Machine::new(platform.target), DType::E4m3fn)
        .into_iter()
        .map(planned)
        .collect();

    let build_all = || -> Result<(Vec<Duration>, Vec<Built>)> {
        let timed = |variant: &&Variant| {
            let started = Instant::now();
            let built = builder.build(&variant.bind()?, platform)?;
            Ok((started.elapsed(), built))
        };
        variants.iter().map(timed).collect()
    };
    let (cold, compiled) = build_all()?;
    let mut other = Entry { binary: Vec::new(), ..compiled[0].entry.clone() };
    for number in 0..filler {
        other.description.id = Id::from_bytes(blake3::hash(&number.to_le_bytes()).into());
        builder.disk().write(&other, Maker::Here).map_err(|why| Error::file(folder.path(), why))?;
    }
    let (warm, found) = build_all()?;
    ensure!(
        compiled
            .iter()
            .zip(found)
            .all(|(made, it)| it.origin == Origin::Disk && it.entry == made.entry),
        "a compiled kernel was not found in the cache"
    );
    let slowest = |times: &[Duration]| times.iter().max().map_or(0.0, |it| it.as_secs_f64() * 1e3);
    Ok(Timing {
        compiler,
        variants: variants.len(),
        cold_slowest_ms: slowest(&cold),
        warm_slowest_ms: slowest(&warm),
        cold_median_ms: median(cold).as_secs_f64() * 1e3,
        warm_median_ms: median(warm).as_secs_f64() * 1e3,
    })
}
