//! The conformance cases: one list for every device, against references on the CPU.

pub(crate) mod gemm;
pub(crate) mod host;
pub(crate) mod layer;
pub(crate) mod placed;
pub(crate) mod reference;
mod route;
mod stages;
#[cfg(test)]
mod tests;

use fastrand::Rng;

use crate::{Device, Error, Stream, parallel};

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
    body: Box<Body>,
}

impl Case {
    fn new(name: String, body: impl Fn(&mut Stream, &mut Rng) -> Outcome + Sync + 'static) -> Self {
        Self { name, alone: false, body: Box::new(body) }
    }

    fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// The data depends on the seed and the name alone, so a failure repeats under any filter.
    fn run(&self, device: &Device, seed: u64) -> Outcome {
        let digest = blake3::hash(self.name.as_bytes());
        let mut rng =
            Rng::with_seed(seed ^ bytemuck::pod_read_unaligned::<u64>(&digest.as_bytes()[..8]));
        (self.body)(&mut Stream::new(device)?, &mut rng)
    }
}

pub(crate) fn cases() -> Vec<Case> {
    [gemm::cases(), route::cases(), stages::cases(), layer::cases()].into_iter().flatten().collect()
}

/// Runs the cases, most of them `jobs` at a time, and tells `report` of each as it ends.
pub(crate) fn run(
    device: &Device,
    cases: &[Case],
    seed: u64,
    jobs: usize,
    report: impl Fn(&Case, Outcome) + Sync,
) {
    let (alone, together): (Vec<&Case>, Vec<&Case>) = cases.iter().partition(|case| case.alone);
    for (cases, jobs) in [(together, jobs), (alone, 1)] {
        parallel::map(&cases, jobs, |case| report(case, case.run(device, seed)));
    }
}
