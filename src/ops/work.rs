//! What an op has decided to launch.

use std::{borrow::Cow, fmt::Debug};

use crate::{
    Device, Result, Target,
    device::Grid,
    jit::Variant,
    runtime::{Launch, Named, Step, Verdict},
    view::DeviceId,
};

/// A test that a device must pass, once, before it runs kernels that have not met hardware.
pub(crate) trait Trial: Debug + Sync {
    fn name(&self) -> &str;

    /// What it launches, for prewarming.
    fn variants(&self) -> Vec<Variant>;

    /// Whether the device passes. An error is no verdict, so the next call tries again.
    fn run(&self, device: &Device) -> Result<bool>;
}

/// Ops plan into this, so a call of several kernels is checked whole before any is launched, and
/// prewarming lists its variants by running the very code that launches them.
#[derive(Debug)]
pub(crate) struct Work {
    device: DeviceId,
    pub target: Target,
    pub sms: usize,
    pub is_batch_invariant: bool,
    /// See [`Stream::force`](crate::Stream::force).
    pub forced: Option<&'static str>,
    pub verdicts: Vec<Verdict>,
    pub steps: Vec<Step>,
    /// The trials without a verdict that the plan takes as passed.
    pub(super) assumed: Vec<&'static dyn Trial>,
    /// Variants that fewer tokens or another SM count could have chosen. Kept only when listing.
    pub(super) others: Vec<Variant>,
    /// So that real weights can be planned with imaginary tokens.
    pub(super) takes_any_device: bool,
}

impl Work {
    pub fn new(device: DeviceId, target: Target, sms: usize) -> Self {
        Self {
            device,
            target,
            sms,
            is_batch_invariant: false,
            forced: None,
            verdicts: Vec::new(),
            steps: Vec::new(),
            assumed: Vec::new(),
            others: Vec::new(),
            takes_any_device: false,
        }
    }

    /// Whether the plan may count on `trial`. If the device then fails it, the op is planned again.
    pub(super) fn passes(&mut self, trial: &'static dyn Trial) -> bool {
        let verdict = self.verdicts.iter().find(|(name, _)| *name == trial.name());
        let is_new = || self.assumed.iter().all(|it| it.name() != trial.name());
        if verdict.is_none() && self.forced.is_none() && is_new() {
            self.assumed.push(trial);
        }
        self.forced.is_some() || verdict.is_none_or(|&(_, has_passed)| has_passed)
    }

    pub(super) fn device(&self) -> DeviceId {
        self.device
    }

    pub(super) fn launch(
        &mut self,
        variant: Cow<'static, Variant>,
        grid: Grid,
        arguments: impl IntoIterator<Item = Named>,
    ) {
        self.steps.push(Step::Launch(Launch::new(variant, grid, arguments)));
    }

    /// Launches a kernel that strides over `items` with whatever blocks it is given.
    pub(super) fn launch_over(
        &mut self,
        variant: Variant,
        items: usize,
        threads: usize,
        arguments: impl IntoIterator<Item = Named>,
    ) {
        const THREADS_PER_SM: usize = 2048;
        let blocks = items.min(self.sms * (THREADS_PER_SM / threads));
        if blocks > 0 {
            self.launch(Cow::Owned(variant), Grid::new(blocks, threads), arguments);
        }
    }

    pub(super) fn is_listing(&self) -> bool {
        self.device == DeviceId::Imaginary
    }

    pub(super) fn could_choose<'a>(&mut self, variants: impl Iterator<Item = &'a Variant>) {
        self.others.extend(variants.cloned());
    }
}
