//! Turns an op's plan into launches, into loaded kernels, or into a list of variants.

use std::sync::Mutex;

use indexmap::IndexSet;

use super::work::{Trial, Work};
use crate::{
    Device, Result, Stream, Target, fork, interrupt,
    jit::Variant,
    runtime::{Step, Verdict},
    view::DeviceId,
};

impl Work {
    /// Plans with `plan` and launches the result.
    pub fn run(stream: &Stream, plan: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        if stream.is_preloading() {
            return Self::preload(stream, plan);
        }
        Self::run_once(stream, |work| Self::planned(stream, &plan).map(|planned| *work = planned))
    }

    /// What `run` would launch.
    pub(super) fn planned(stream: &Stream, plan: impl Fn(&mut Self) -> Result<()>) -> Result<Self> {
        Self::settled(stream, || Self::on(stream), plan)
    }

    /// As `run`, for a plan that needs no trial, and so is made only once.
    pub fn run_once(stream: &Stream, plan: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (mut work, no_fork) = (Self::on(stream), fork::hold_off());
        plan(&mut work)?;
        drop(no_fork);
        // SAFETY: plans take their memory from views, which were borrowed for this call and checked
        // to be on this device and of the shapes that the kernels assume. Kernels clamp every index
        // that they read from device memory.
        unsafe { stream.submit(&work.steps) }
    }

    /// Loads every kernel that `plan` can choose, for its token count or any lower one.
    pub fn preload(stream: &Stream, plan: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        let device = stream.device();
        let work = Self::settled(stream, || Self::listing(device.target(), Vec::new()), &plan)?;
        let variants = IndexSet::<_>::from_iter(work.variants());
        device.kernels().get(device.backend(), variants.iter()).map(drop)
    }

    /// Every variant that `plan` can choose on `target`, for its token count or any lower one,
    /// whichever trials a device passes.
    pub fn list(target: Target, plan: impl Fn(&mut Self) -> Result<()>) -> Result<Vec<Variant>> {
        let _no_fork = fork::hold_off();
        let planned = |verdicts| {
            let mut work = Self::listing(target, verdicts);
            plan(&mut work).map(|()| work)
        };
        let (mut all, mut failed) = (IndexSet::new(), Vec::new());
        let mut work = planned(Vec::new())?;
        // A fallback may have trials of its own. Without one the call is refused, and needs no kernels.
        while !work.assumed.is_empty() {
            let trials = work.assumed.clone();
            all.extend(work.variants());
            for trial in &trials {
                all.extend(trial.variants());
                let verdicts = [&failed[..], &[(trial.name(), false)]].concat();
                all.extend(planned(verdicts).into_iter().flat_map(Self::variants));
            }
            failed.extend(trials.iter().map(|it| (it.name(), false)));
            work = planned(failed.clone()).unwrap_or_else(|_| Self::listing(target, Vec::new()));
        }
        all.extend(work.variants());
        Ok(all.into_iter().collect())
    }

    fn on(stream: &Stream) -> Self {
        let facts = stream.device().facts();
        Self::new(facts.id, facts.platform.target, stream.sms())
    }

    fn listing(target: Target, verdicts: Vec<Verdict>) -> Self {
        let mut work = Self::new(DeviceId::Imaginary, target, 1);
        (work.verdicts, work.takes_any_device) = (verdicts, true);
        work
    }

    /// The plan, once the stream's device has a verdict on each trial that it asks about.
    fn settled(
        stream: &Stream,
        empty: impl Fn() -> Self,
        plan: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let (device, _no_fork) = (stream.device(), fork::hold_off());
        loop {
            let mut work = empty();
            (work.verdicts, work.forced) = (device.verdicts(), stream.forced());
            work.is_batch_invariant = stream.is_batch_invariant();
            plan(&mut work)?;
            match work.assumed.first() {
                // An imaginary device computes nothing, and is taken to pass.
                Some(trial) if device.facts().id != DeviceId::Imaginary => {
                    run_trial(device, *trial)?
                }
                _ => return Ok(work),
            }
        }
    }

    fn variants(self) -> Vec<Variant> {
        self.steps.iter().filter_map(Step::variant).cloned().chain(self.others).collect()
    }
}

#[cold]
fn run_trial(device: &Device, trial: &'static dyn Trial) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _lock = interrupt::lock(&ONE_AT_A_TIME)?;
    if device.verdicts().iter().all(|(name, _)| *name != trial.name()) {
        let mut has_passed = Ok(false);
        device.backend().beside_capture(&mut || has_passed = trial.run(device));
        device.add_verdict((trial.name(), has_passed?));
    }
    Ok(())
}
