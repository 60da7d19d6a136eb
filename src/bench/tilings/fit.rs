//! Judges the cost model by timings, and fits its constants to them.

use super::{Timing, draw::Family};
use crate::ops::gemm::{
    cost::{Constants, Estimate},
    shape::Shape,
    tiling::Tiling,
};

/// The timings of one GEMM. The first is of the planner's tiling.
pub(crate) struct Sample {
    shape: Shape,
    rows: f32,
    sms: usize,
    /// In nanoseconds.
    times: Vec<(Tiling, f32)>,
}

/// Timings of other families, or of tilings that are no longer offered, are left out.
pub(crate) fn samples(families: &[Family], timings: &[Timing], sms: usize) -> Vec<Sample> {
    let same_gemm =
        |a: &Timing, b: &Timing| (&a.shape, a.rows_per_group) == (&b.shape, b.rows_per_group);
    let sample = |timings: &[Timing]| {
        let shape = families.iter().find(|it| it.shape.to_string() == timings[0].shape)?.shape;
        let rows = timings[0].rows_per_group;
        let offered = Tiling::all(&shape).into_iter().flat_map(|it| it.launches(&shape, rows));
        let offered = Vec::from_iter(offered.map(|it| (it.to_string(), it)));
        let times = Vec::from_iter(timings.iter().filter_map(|timing| {
            let (_, tiling) = offered.iter().find(|it| it.0 == timing.tiling)?;
            Some((*tiling, 1e3 * timing.microseconds as f32))
        }));
        (!times.is_empty()).then_some(Sample { shape, rows, sms, times })
    };
    timings.chunk_by(same_gemm).filter_map(sample).collect()
}

impl Sample {
    pub fn is_plain_dense(&self) -> bool {
        self.shape.is_plain_dense()
    }

    /// Those that the planner uses for it.
    fn constants(&self) -> &'static Constants {
        self.shape.main_loop.constants(&self.shape)
    }

    fn fastest(&self) -> f32 {
        self.times.iter().map(|it| it.1).fold(f32::INFINITY, f32::min)
    }

    /// The logarithm of each estimate over its time.
    fn errors(&self, constants: &Constants) -> impl Iterator<Item = f32> {
        self.times.iter().map(|(tiling, time)| {
            let clusters = tiling.resident_clusters(self.sms, tiling.per_sm()) as f32;
            (Estimate::new(constants, &self.shape, tiling, self.rows).nanoseconds(clusters) / time)
                .ln()
        })
    }

    /// The order matters most, and only among the tilings that are fast or are thought to be. A card's
    /// clock moves all times alike.
    fn misfit(&self, constants: &Constants) -> f64 {
        const COMMON_SHARE: f32 = 0.75;
        const NOISE: f32 = 0.03;
        let (errors, fastest) = (Vec::from_iter(self.errors(constants)), self.fastest());
        let timed = || errors.iter().zip(self.times.iter().map(|it| it.1));
        let least = timed().map(|(error, time)| time * error.exp()).fold(f32::INFINITY, f32::min);
        let weights =
            timed().map(|(error, time)| (fastest.max(least / error.exp()) / time).powi(5));
        let weights = Vec::from_iter(weights);
        let weighted = || errors.iter().zip(weights.iter().copied());
        let mean = weighted().map(|(error, weight)| error * weight).sum::<f32>()
            / weighted().map(|it| it.1).sum::<f32>();
        weighted()
            .map(|(error, weight)| f64::from(weight * (error - COMMON_SHARE * mean).hypot(NOISE)))
            .sum()
    }
}

/// Sorted: how far each estimate is off, and how much slower each of the planner's choices is than
/// the fastest that was timed beside it. Both are shares. Estimates are by the planner's own
/// constants, unless `others` are given.
pub(crate) fn errors_and_losses(samples: &[Sample], others: Option<&Constants>) -> [Vec<f32>; 2] {
    let errors = samples.iter().flat_map(|it| it.errors(others.unwrap_or(it.constants())));
    let errors = errors.map(|it| it.abs().exp_m1());
    let losses = samples.iter().map(|it| it.times[0].1 / it.fastest() - 1.0);
    [Vec::from_iter(errors), Vec::from_iter(losses)].map(|mut shares| {
        shares.sort_by(f32::total_cmp);
        shares
    })
}

/// A compass search, as the model has jumps.
pub(crate) fn fit(samples: &[Sample], start: &Constants) -> Constants {
    const ROUNDS: usize = 8;
    let misfit = |constants: &Constants| samples.iter().map(|it| it.misfit(constants)).sum::<f64>();
    let (mut best, mut least) = (*start, misfit(start));
    for step in [1.2f32, 1.08, 1.03].into_iter().flat_map(|step| [step; ROUNDS]) {
        for index in 0..size_of::<Constants>() / size_of::<f32>() {
            for factor in [step, 1.0 / step] {
                let mut next = best;
                bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut next))[index] *=
                    factor;
                // A gain that is lost in the noise would let constants drift.
                let value = misfit(&next);
                if value < least * 0.9999 {
                    (best, least) = (next, value);
                    break;
                }
            }
        }
    }
    best
}

#[test]
fn the_fit_finds_the_constant_that_made_the_times() {
    use crate::{
        Target,
        check::Machine,
        ops::gemm::{cost::FITTED, plan},
    };
    let (rng, truth) =
        (&mut fastrand::Rng::with_seed(1), Constants { read: 1.5 * FITTED.read, ..FITTED });
    let shape = super::draw::family(Machine::new(Target::Sm90a), rng, 0).shape;
    let samples = [8.0, 100.0, 3000.0].map(|rows| {
        let time = |it: Tiling| {
            let clusters = it.resident_clusters(132, it.per_sm()) as f32;
            (it, Estimate::new(&truth, &shape, &it, rows).nanoseconds(clusters))
        };
        let times = plan::ranked(&shape, rows, 132).into_iter().take(20).map(time).collect();
        Sample { shape, rows, sms: 132, times }
    });
    let worst =
        |constants| errors_and_losses(&samples, Some(constants))[0].last().copied().unwrap();
    let fitted = fit(&samples, &FITTED);
    assert!(worst(&FITTED) > 0.15 && worst(&fitted) < 0.06, "{}", worst(&fitted));
}
