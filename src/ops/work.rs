//! What an op has decided to launch.

use std::borrow::Cow;

use super::{
    MAX_EXTENT, gemm,
    rules::{Checked, Name},
};
use crate::{
    DType, Result, Stream, Target, TensorView,
    device::{Argument, Grid},
    error::require,
    jit::Variant,
    runtime::{Launch, Step},
    target::MainLoop,
    view::DeviceId,
};

/// Ops plan into this, so a call of several kernels is checked whole before any is launched, and
/// prewarming lists its variants by running the very code that launches them.
#[derive(Debug)]
pub(crate) struct Work {
    device: DeviceId,
    pub target: Target,
    pub main_loop: MainLoop,
    pub sms: usize,
    pub is_batch_invariant: bool,
    /// Whether a step multiplies FP8 by MXFP4, which has a trial of its own.
    pub has_scaled_product: bool,
    pub steps: Vec<Step>,
    /// Variants that fewer tokens or another SM count could have chosen. Kept only when listing.
    others: Vec<Variant>,
    /// Real weights may then be planned with imaginary tokens.
    is_listing: bool,
}

impl Work {
    /// Plans with `plan` and launches the result.
    pub fn run(stream: &Stream, plan: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        if stream.is_preloading() {
            return Self::preload(stream, plan);
        }
        Self::run_without_products(stream, |work| {
            work.main_loop = Self::main_loop_of(stream);
            work.is_batch_invariant = stream.is_batch_invariant();
            plan(work)?;
            if work.has_scaled_product && stream.main_loop().is_none() {
                gemm::trial::require_scaled(stream.device())?;
            }
            Ok(())
        })
    }

    /// Loads every kernel that `plan` can choose, for its token count or any lower one.
    pub fn preload(stream: &Stream, plan: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        let device = stream.device();
        let variants = Self::list(device.target(), Self::main_loop_of(stream), |work| {
            work.is_batch_invariant = stream.is_batch_invariant();
            plan(work)
        })?;
        device.kernels().get(device.backend(), variants.iter()).map(drop)
    }

    fn main_loop_of(stream: &Stream) -> MainLoop {
        stream.main_loop().unwrap_or_else(|| gemm::trial::main_loop(stream.device()))
    }

    /// As `run`, without the trials of a first product, during which other ranks would be waiting.
    pub fn run_without_products(
        stream: &Stream,
        plan: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let facts = stream.device().facts();
        let mut work = Self::new(facts.id, facts.platform.target, stream.sms());
        plan(&mut work)?;
        // SAFETY: plans take their memory from views, which were borrowed for this call and checked
        // to be on this device and of the shapes that the kernels assume. Kernels clamp every index
        // that they read from device memory.
        unsafe { stream.submit(&work.steps) }
    }

    /// Every variant that `plan` can choose on `target`, for its token count or any lower one.
    pub fn list(
        target: Target,
        main_loop: MainLoop,
        plan: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Vec<Variant>> {
        let mut work =
            Self { main_loop, is_listing: true, ..Self::new(DeviceId::Imaginary, target, 1) };
        plan(&mut work)?;
        if work.main_loop == MainLoop::Tcgen05 {
            work.others.extend(gemm::trial::variants());
        }
        if work.has_scaled_product {
            work.others.extend(gemm::trial::scaled_variants(target));
        } else if work.main_loop == MainLoop::Tcgen05 {
            work.main_loop = MainLoop::Warp;
            plan(&mut work)?;
        }
        let chosen = work.steps.iter().filter_map(Step::variant).cloned();
        Ok(chosen.chain(work.others).collect::<indexmap::IndexSet<_>>().into_iter().collect())
    }

    pub fn new(device: DeviceId, target: Target, sms: usize) -> Self {
        Self {
            device,
            target,
            main_loop: target.main_loop(),
            sms,
            is_batch_invariant: false,
            has_scaled_product: false,
            steps: Vec::new(),
            others: Vec::new(),
            is_listing: false,
        }
    }

    pub(super) fn device(&self) -> DeviceId {
        self.device
    }

    /// What the tensor cores multiply.
    pub(super) fn operand_types(&self) -> [DType; 3] {
        [DType::Bf16, DType::Fp16, self.target.fp8()]
    }

    /// What a product can write.
    pub(super) fn result_types(&self) -> [DType; 4] {
        [DType::Bf16, DType::Fp16, DType::Fp32, self.target.fp8()]
    }

    /// Starts checking an argument, with what holds for all of them.
    #[inline(always)]
    pub(super) fn check<'a>(
        &self,
        name: impl Into<Name>,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        let name = name.into();
        self.check_place(name, &view)?;
        // No kernel indexes a workspace.
        let fits = (view.dtype(), view.shape().len()) == (DType::Uint8, 1)
            || view.extents().iter().all(|&extent| extent <= MAX_EXTENT);
        require!(fits, name, "may be at most 2^30 along a dimension, not {:?}", view.shape());
        Ok(Checked { name, view })
    }

    /// The same for a contiguous tensor of any size, whose shape does not matter.
    pub(super) fn check_flat<'a>(
        &self,
        name: &'static str,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        require!(
            view.is_contiguous(),
            name,
            "must be contiguous, not of shape {:?} with strides {:?}",
            view.shape(),
            view.strides()
        );
        self.check_place(name.into(), &view).map(|()| Checked { name: name.into(), view })
    }

    fn check_place(&self, name: Name, view: &TensorView<'_>) -> Result<()> {
        require!(
            view.device == self.device || self.is_listing,
            name,
            "must be on {}, as the stream is, not on {}",
            self.device,
            view.device
        );
        let size = view.dtype().size() as u64;
        require!(
            view.is_empty() || (view.address != 0 && view.address.is_multiple_of(size)),
            name,
            "must have an address that is a multiple of its {size}-byte elements, not {:#x}",
            view.address
        );
        Ok(())
    }

    pub(super) fn launch(
        &mut self,
        variant: Cow<'static, Variant>,
        grid: Grid,
        arguments: Vec<Argument>,
    ) {
        self.steps.push(Step::Launch(Launch { variant, grid, arguments }));
    }

    /// Launches a kernel that strides over `items` with whatever blocks it is given.
    pub(super) fn launch_over(
        &mut self,
        variant: Variant,
        items: usize,
        threads: usize,
        arguments: Vec<Argument>,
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
