//! The conformance cases: one list for every device, against references on the CPU.

#[cfg(test)]
mod cdna_order;
#[cfg(test)]
mod chips;
mod coded;
pub(crate) mod collective;
#[cfg(test)]
mod compile_tests;
mod engram;
mod ep;
#[cfg(test)]
mod faults;
mod formats;
mod gemm;
pub(crate) mod gemm_inputs;
pub(crate) mod host;
mod invariance;
mod layer;
#[cfg(test)]
mod machine_code;
pub(crate) mod mlp;
mod mxfp4;
pub(crate) mod nodes;
pub(crate) mod placed;
pub(crate) mod ranks;
pub(crate) mod reference;
mod route;
mod stages;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, time::Instant};

use fastrand::Rng;

use crate::{
    DType, Device, Error, Stream, Target,
    ops::gemm::main_loop::{self, Loop},
    parallel,
};

/// What the cases are run on. It decides their FP8 format and which tilings there are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub target: Target,
    pub main_loop: Loop,
}

impl Machine {
    /// Whether it multiplies FP8 by MXFP4.
    pub fn has_scaled_mma(self) -> bool {
        self.main_loop.has_scaled_mma(self.target)
    }

    /// Whether a layer's first GEMM can read its tokens where they lie.
    pub fn gathers(self) -> bool {
        self.main_loop.most_gathered_rows(DType::Bf16, false, 0).is_some()
    }

    pub fn new(target: Target) -> Self {
        Self { target, main_loop: main_loop::fastest(target) }
    }

    pub fn of(stream: &Stream) -> Self {
        let usual = Self::new(stream.device().target());
        Self { main_loop: main_loop::named(stream.forced()).unwrap_or(usual.main_loop), ..usual }
    }

    /// Cases name FP8 as e4m3fn, and mean the target's own.
    pub fn native(&self, dtype: DType) -> DType {
        if dtype.is_fp8() { self.target.fp8() } else { dtype }
    }
}

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Wrong(String),
    #[error(transparent)]
    Error(#[from] Error),
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

/// Fails the case unless the condition holds. A comparison with NaN does not hold.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::check::Failure::Wrong(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

type Body = dyn Fn(&mut Stream, &mut Rng) -> Outcome + Sync;

pub(crate) struct Case {
    pub name: String,
    /// It needs gigabytes of memory, or the device to itself.
    alone: bool,
    /// It captures a graph, or has ranks that wait, which another case's allocations would upset.
    alone_on_gpu: bool,
    /// Whether it is in the shorter list, which has each pair of features but not each tiling.
    pub in_cover: bool,
    /// Why it cannot run here.
    pub obstacle: Option<&'static str>,
    body: Box<Body>,
}

impl Case {
    fn new(name: String, body: impl Fn(&mut Stream, &mut Rng) -> Outcome + Sync + 'static) -> Self {
        let body = Box::new(body);
        Self { name, alone: false, alone_on_gpu: false, in_cover: true, obstacle: None, body }
    }

    fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    fn alone_on_gpu(self) -> Self {
        Self { alone_on_gpu: true, ..self }
    }

    /// The data depends on the seed and the name alone, so a failure repeats under any filter.
    fn run(&self, device: &Device, main_loop: Loop, seed: u64) -> Outcome {
        let digest = blake3::hash(self.name.as_bytes());
        let mut rng =
            Rng::with_seed(seed ^ bytemuck::pod_read_unaligned::<u64>(&digest.as_bytes()[..8]));
        let mut stream = Stream::new(device)?;
        stream.force(main_loop.name());
        let started = Instant::now();
        let outcome = (self.body)(&mut stream, &mut rng);
        tracing::info!("finished in {:.2?}: {}", started.elapsed(), self.name);
        outcome
    }
}

pub(crate) fn cases(machine: Machine) -> Vec<Case> {
    [
        gemm::cases(machine),
        invariance::cases(machine),
        mxfp4::cases(),
        formats::cases(machine),
        route::cases(),
        stages::cases(machine),
        layer::cases(machine),
        collective::cases(machine),
        ep::cases(machine),
        engram::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Those, and the cases that only an emulator can run, or only a GPU.
pub(crate) fn cases_on(machine: Machine, is_emulated: bool) -> Vec<Case> {
    let own = match is_emulated {
        true => [nodes::cases(machine), ep::contention::emulated_cases()],
        false => [Vec::new(), ep::contention::gpu_cases()],
    };
    cases(machine).into_iter().chain(own.into_iter().flatten()).collect()
}

/// Every ninth of each op's cases in the cover. A case's first word names its op.
pub(crate) fn sample(mut cases: Vec<Case>) -> Vec<Case> {
    let mut seen = HashMap::<String, usize>::new();
    cases.retain(|case| case.in_cover);
    cases.retain(|case| {
        let op = case.name.split([' ', ':']).next().unwrap_or_default();
        seen.entry(op.into()).and_modify(|index| *index += 1).or_insert(0).is_multiple_of(9)
    });
    cases
}

/// Runs the cases, most of them `jobs` at a time, and tells `report` of each as it ends.
pub(crate) fn run(
    device: &Device,
    main_loop: Loop,
    cases: &[Case],
    seed: u64,
    jobs: usize,
    report: impl Fn(&Case, Outcome) + Sync,
) {
    let is_alone = |case: &&Case| case.alone || case.alone_on_gpu && !ranks::is_emulated(device);
    let (alone, together): (Vec<&Case>, Vec<&Case>) = cases.iter().partition(is_alone);
    for (cases, jobs) in [(together, jobs), (alone, 1)] {
        parallel::map(&cases, jobs, |case| report(case, case.run(device, main_loop, seed)));
    }
}
