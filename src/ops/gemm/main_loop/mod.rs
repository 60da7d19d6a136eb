//! The ways in which a GEMM can multiply. Each has a folder here, and one in templates/gemm/.

mod cdna;
mod tcgen05;
mod tma;
mod warp;
mod wgmma;

use std::{
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::LazyLock,
};

use super::{
    cost::{Constants, FITTED, KBlock, Spread},
    problem::Problem,
    shape::Shape,
    tiling::Tiling,
};
use crate::{
    DType, Result, Target,
    jit::Variant,
    ops::Work,
    runtime::{Launch, Named},
    template::{Template, Value},
};

pub(crate) type Loop = &'static dyn MainLoop;

pub(crate) const WGMMA: Loop = &wgmma::Wgmma;
pub(crate) const TCGEN05: Loop = &tcgen05::Tcgen05;
pub(crate) const CDNA: Loop = &cdna::Cdna;
/// The fallback of the others.
pub(crate) const WARP: Loop = &warp::Warp;
/// From the fastest to the slowest.
const ALL: [Loop; 4] = [WGMMA, TCGEN05, CDNA, WARP];

/// What a launch takes from its main loop.
pub(super) struct Block {
    pub threads: usize,
    pub per_sm: usize,
    /// Those beyond gemm/arguments.toml.
    pub arguments: Vec<Named>,
}

/// The fused layer's template, and the settings that its parts do not bring.
pub(crate) type Fused = (&'static Template, Vec<(&'static str, Value)>);

#[allow(private_interfaces, reason = "only the GEMM launches one")]
pub(crate) trait MainLoop: Debug + Sync {
    fn name(&self) -> &'static str;

    fn is_for(&self, target: Target) -> bool;

    /// Whether it has an instruction that applies the scales of packed weights itself.
    fn has_scaled_mma(&self, _target: Target) -> bool {
        false
    }

    /// A shape that it cannot run goes to the warp-level loop.
    fn runs(&self, _shape: &Shape) -> bool {
        true
    }

    /// The same for an operand whose rows lie so far apart.
    fn takes_pitch(&self, _shape: &Shape, _bytes: usize) -> bool {
        true
    }

    /// Up to how many rows of a group a layer's first GEMM should read its tokens where they lie,
    /// if it can. `channels` are the gate's and up's together. See [`Links`](super::Links).
    fn most_gathered_rows(&self, _dtype: DType, _is_packed: bool, _channels: usize) -> Option<f32> {
        None
    }

    /// Whether it can split K if it is given [room](super::Links::partials).
    fn splits_through_memory(&self) -> bool {
        false
    }

    /// For what has not met hardware: the tiling that stands for this one in a [trial](super::trial).
    fn kind_of(&self, _shape: &Shape, _tiling: &Tiling) -> Option<Tiling> {
        None
    }

    /// There is always one. The template's static assertions are the authority on what is
    /// possible, and tests compile what is offered here.
    fn tilings(&self, shape: &Shape) -> Vec<Tiling>;

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant;

    fn constants(&self, _shape: &Shape) -> &'static Constants {
        &FITTED
    }

    fn k_block(
        &self,
        constants: &Constants,
        shape: &Shape,
        tiling: &Tiling,
        spread: &Spread,
    ) -> KBlock;

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block>;

    /// For the layer's two `gemms`, beside a dispatch that needs so much shared memory.
    fn fused(&self, target: Target, gemms: [&Launch; 2], dispatch_bytes: usize) -> Fused;
}

impl PartialEq for dyn MainLoop {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for dyn MainLoop {}

impl Hash for dyn MainLoop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

pub(crate) fn fastest(target: Target) -> Loop {
    ALL.into_iter().find(|it| it.is_for(target)).unwrap_or(WARP)
}

/// The fastest, unless `WARPSMITH_MAIN_LOOP` is `warp`.
pub(crate) fn preferred(target: Target) -> Loop {
    static WANTS_WARP: LazyLock<bool> = LazyLock::new(|| {
        let name = std::env::var("WARPSMITH_MAIN_LOOP").unwrap_or_default();
        if !name.is_empty() && name != WARP.name() {
            tracing::warn!("WARPSMITH_MAIN_LOOP can only be \"warp\"; ignoring {name:?}");
        }
        name == WARP.name()
    });
    if *WANTS_WARP { WARP } else { fastest(target) }
}

/// The one that a stream has been forced to use.
pub(crate) fn named(forced: Option<&str>) -> Option<Loop> {
    ALL.into_iter().find(|it| Some(it.name()) == forced)
}

pub(crate) fn choose(work: &Work) -> Loop {
    named(work.forced).unwrap_or_else(|| preferred(work.target))
}
