//! AMD's main loop, by MFMA and buffer loads: templates/gemm/cdna/. It has the warp-level loop's
//! template and arguments.

mod cost;
mod geometry;

use self::geometry::Geometry;
use super::{Block, Fused, MainLoop, WARP, warp};
use crate::{
    Error, Result, Target,
    jit::Variant,
    ops::{
        ROW_ALIGNMENT, SCALE_BLOCK,
        gemm::{
            cost::{Constants, KBlock, Spread},
            problem::Problem,
            shape::Shape,
            tiling::Tiling,
        },
    },
    runtime::Launch,
};

const TILES: [(usize, &[usize]); 5] = [
    (16, &[16, 32, 64, 128]),
    (32, &[32, 64, 128]),
    (64, &[64, 128, 256]),
    (128, &[64, 128, 192, 256]),
    (256, &[64, 128, 256]),
];
/// A tile's rows then lie within the 2 GiB that a load's offset reaches.
const MAX_PITCH: usize = 1 << 21;

#[derive(Debug)]
pub(super) struct Cdna;

fn geometry(shape: &Shape, tiling: &Tiling) -> Result<Geometry> {
    Geometry::of(shape, tiling).ok_or_else(|| Error::argument("tiling", "is not offered"))
}

#[allow(private_interfaces)]
impl MainLoop for Cdna {
    fn name(&self) -> &'static str {
        "cdna"
    }

    fn is_for(&self, target: Target) -> bool {
        target.is_amd()
    }

    fn has_scaled_mma(&self, target: Target) -> bool {
        WARP.has_scaled_mma(target)
    }

    /// A load cannot stop within its 16 bytes.
    fn runs(&self, shape: &Shape) -> bool {
        let row_bytes = shape.k * shape.dtype.size();
        row_bytes.is_multiple_of(ROW_ALIGNMENT)
            && row_bytes <= MAX_PITCH
            && shape.format.rows_of_k_scale() != Some(1)
    }

    /// Rows past a tile's last must lie past its bounds too, so rows cannot overlap.
    fn takes_pitch(&self, shape: &Shape, bytes: usize) -> bool {
        (shape.k * shape.dtype.size()..=MAX_PITCH).contains(&bytes)
    }

    fn splits_through_memory(&self) -> bool {
        true
    }

    fn kind_of(&self, shape: &Shape, tiling: &Tiling) -> Option<Tiling> {
        let is_large = Geometry::of(shape, tiling).is_some_and(|it| it.threads() > 256);
        Some(match is_large {
            true => Tiling::plain(128, 256),
            false => Tiling { parts: tiling.parts.min(2), ..Tiling::plain(16, 64) },
        })
    }

    fn tilings(&self, shape: &Shape) -> Vec<Tiling> {
        let suits = |tiling: &Tiling| {
            (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
                && (!shape.needs_scaled_mma() || tiling.columns.is_multiple_of(64))
                && tiling.columns * shape.out.size() >= 32
                // A wider tile loads more than one of the same size that is square.
                && (shape.format.is_packed() || tiling.columns * shape.matrices() <= 384)
        };
        // Two blocks hide each other's barriers, which is worth it while each stays deep.
        let fitted = |tiling: Tiling| {
            let (alone, compact) =
                (Geometry::of(shape, &tiling)?, Tiling { is_compact: true, ..tiling });
            let is_deep = Geometry::of(shape, &compact).is_some_and(|it| it.ahead == alone.ahead);
            Some(if is_deep { compact } else { tiling })
        };
        let of = |(rows, widths): (_, &'static [usize])| {
            widths.iter().map(move |&it| Tiling::plain(rows, it))
        };
        let mut all =
            Vec::from_iter(TILES.into_iter().flat_map(of).filter(suits).filter_map(fitted));
        // Of the lowest tiles, those that are too wide to fill half the chip give way to any other.
        let is_too_wide = |it: &Tiling| {
            it.rows == 16
                && !it.counts_of_parts(shape, 16).any(|parts| it.fills_half(shape, 16, parts))
        };
        if shape.has_partials && all.first().is_some_and(|it| !is_too_wide(it)) {
            all.retain(|it| !is_too_wide(it));
        }
        all
    }

    fn variant(&self, shape: &Shape, tiling: &Tiling) -> Variant {
        let own = Geometry::of(shape, tiling).map(|geometry| {
            [
                ("AHEAD", geometry.ahead.into()),
                ("WARPS_M", geometry.waves_m.into()),
                ("WARPS_N", geometry.waves_n.into()),
                ("SHARED_BYTES", geometry.shared_bytes.into()),
            ]
        });
        warp::variant(shape, tiling, own.into_iter().flatten().chain([("LOOP", "cdna".into())]))
    }

    fn constants(&self, shape: &Shape) -> &'static Constants {
        cost::constants(shape.target)
    }

    fn k_block(
        &self,
        constants: &Constants,
        shape: &Shape,
        tiling: &Tiling,
        spread: &Spread,
    ) -> KBlock {
        let block = Geometry::of(shape, tiling).expect("only what is offered is weighed");
        cost::k_block(constants, shape, tiling, &block, spread)
    }

    fn block(&self, problem: &Problem<'_>, tiling: &Tiling) -> Result<Block> {
        let threads = geometry(&problem.shape, tiling)?.threads();
        Ok(Block { threads, per_sm: tiling.per_sm(), arguments: warp::arguments(problem, tiling)? })
    }

    fn fused(&self, target: Target, gemms: [&Launch; 2], dispatch_bytes: usize) -> Fused {
        WARP.fused(target, gemms, dispatch_bytes)
    }
}
