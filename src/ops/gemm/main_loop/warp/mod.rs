//! The warp-level main loop, by mma.sync or MFMA, which every target has: templates/gemm/warp/.

mod geometry;

use self::geometry::Geometry;
use super::{Block, Fused, MainLoop};
use crate::{
    Error, Result, Target,
    device::RawView,
    jit::Variant,
    ops::{
        SCALE_BLOCK,
        format::INTERLEAVE,
        gemm::{
            cost::{Constants, KBlock, Spread},
            problem::Problem,
            shape::Shape,
            tiling::Tiling,
        },
        operand::Matrix,
    },
    runtime::{Launch, Named, arguments},
    template::{Value, builtin},
};

const TILES: [(usize, &[usize]); 4] =
    [(16, &[64, 128]), (32, &[64, 128]), (64, &[64, 128]), (128, &[64, 128, 192, 256])];

#[derive(Debug)]
pub(super) struct Warp;

#[allow(private_interfaces)]
impl MainLoop for Warp {
    fn name(&self) -> &'static str {
        "warp"
    }

    fn is_for(&self, _: Target) -> bool {
        true
    }

    fn has_scaled_mma(&self, target: Target) -> bool {
        matches!(target, Target::Gfx950 | Target::Sm120 | Target::Sm121)
    }

    fn splits_through_memory(&self) -> bool {
        true
    }

    fn kind_of(&self, shape: &Shape, _: &Tiling) -> Option<Tiling> {
        // sm_120 multiplies all FP8 by that instruction.
        let is_scaled =
            shape.dtype.is_fp8() && !shape.target.is_amd() && self.has_scaled_mma(shape.target);
        (shape.needs_scaled_mma() || is_scaled).then_some(Tiling::plain(32, 64))
    }

    fn tilings(&self, shape: &Shape) -> Vec<Tiling> {
        // Hopper's and Blackwell's fused layers spill with higher tiles of FP8.
        let has_tma = [super::WGMMA, super::TCGEN05].iter().any(|it| it.is_for(shape.target));
        let is_low = shape.is_part() && shape.dtype.is_fp8() && has_tma;
        let suits = |tiling: &Tiling| {
            Geometry::of(shape, tiling).is_some()
                && (!is_low || tiling.rows <= 64)
                // A scale for each column takes registers too.
                && (shape.format.rows_of_k_scale() != Some(1) || tiling.rows <= 32)
                && (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
        };
        let of = |(rows, widths): (_, &'static [usize])| {
            widths.iter().map(move |&it| Tiling::plain(rows, it))
        };
        TILES.into_iter().flat_map(of).filter(suits).collect()
    }

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant {
        // A tiling that is not offered gets the template's defaults, and its assertions.
        let own = Geometry::of(shape, tiling).map(|geometry| {
            [
                ("WARPS_M", geometry.warps_m.into()),
                ("WARPS_N", geometry.warps_n.into()),
                ("BLOCKS_PER_SM", geometry.per_sm.into()),
                ("SHARED_BYTES", geometry.shared_bytes.into()),
            ]
        });
        variant(shape, tiling, own.into_iter().flatten())
    }

    fn k_block(&self, _: &Constants, shape: &Shape, tiling: &Tiling, _: &Spread) -> KBlock {
        KBlock::rough(shape, tiling, 0.028)
    }

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block> {
        let Geometry { threads, per_sm, .. } = Geometry::of(&problem.shape, tiling)
            .ok_or_else(|| Error::argument("tiling", "is not offered"))?;
        Ok(Block { threads, per_sm, arguments: arguments(problem, tiling)? })
    }

    /// The parts use the same shared memory, one after another.
    fn fused(&self, _: Target, gemms: [&Launch; 2], dispatch_bytes: usize) -> Fused {
        let bytes = |gemm: &Launch| match gemm.variant.setting("SHARED_BYTES") {
            Some(&Value::Int(bytes)) => bytes as usize,
            _ => 0,
        };
        let most = gemms.map(bytes).into_iter().fold(dispatch_bytes, usize::max);
        (&builtin::FUSED_WARP, vec![("SHARED_BYTES", most.into())])
    }
}

pub(super) fn variant(
    shape: &Shape,
    tiling: &Tiling,
    own: impl Iterator<Item = (&'static str, Value)>,
) -> Variant {
    let split = tiling.may_have_parts(shape).then(|| ("MAY_SPLIT", true.into()));
    tiling.variant_of(&builtin::GEMM_WARP, shape, own.chain(split))
}

pub(super) fn arguments(problem: &Problem<'_>, tiling: &Tiling) -> Result<Vec<Named>> {
    let Problem { shape, m, a, b, up, links, .. } = problem;
    let weights = |matrix: &Matrix<'_>| {
        let mut view = RawView::from(matrix.values.view);
        if shape.format.is_interleaved() {
            // The last run lies further on than the strides say.
            view.span += (shape.n - INTERLEAVE) as u64 * view.strides[1];
        }
        view
    };
    let room = links.partials.filter(|_| tiling.parts > 1);
    let own = arguments![
        a: a.values.view,
        b: weights(b),
        up: up.as_ref().map(weights).unwrap_or_default(),
        partials: room.map(|room| tiling.partials(shape, *m, room)).transpose()?,
        parts: tiling.parts,
        adds_parts: false,
    ];
    Ok(own.into())
}
