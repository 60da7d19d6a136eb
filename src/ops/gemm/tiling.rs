//! How a product is cut up among blocks.

use std::fmt;

use super::{activation::Curve, shape::Shape, warp};
use crate::{
    jit::Variant,
    ops::{
        Scaling,
        mxfp4::{UNIT_BYTES, UNIT_ROWS},
    },
    target::MainLoop,
    template::{Template, Value},
};

/// The depth of a stage.
pub(super) const STAGE_ROW_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pair {
    None,
    /// Neighbours along N.
    ShareA,
    /// Neighbours along M.
    ShareB,
}

impl Pair {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::ShareA => "share_a",
            Self::ShareB => "share_b",
        }
    }
}

/// See the parameters of templates/gemm/gemm.cu. Only WGMMA has other forms than the plain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    pub swapped: bool,
    pub pair: Pair,
    pub split: usize,
    pub store_passes: usize,
}

impl Tiling {
    pub const fn plain(rows: usize, columns: usize) -> Self {
        Self { rows, columns, swapped: false, pair: Pair::None, split: 1, store_passes: 1 }
    }

    /// Every tiling that is offered for `shape`. There is always one.
    pub fn all(shape: &Shape) -> Vec<Self> {
        let mut all = match shape.main_loop {
            MainLoop::Wgmma => Self::all_for_wgmma(shape),
            MainLoop::Tcgen05 => Self::all_for_tcgen05(shape),
            MainLoop::Warp => warp::all(shape),
        };
        all.retain(|it| !shape.is_interleaved || shape.n.is_multiple_of(it.columns));
        all
    }

    /// Rows and columns that one cluster computes.
    pub fn unit(&self) -> (usize, usize) {
        match self.pair {
            Pair::None => (self.rows, self.columns),
            Pair::ShareA => (self.rows, 2 * self.columns),
            Pair::ShareB => (2 * self.rows, self.columns),
        }
    }

    pub fn cluster(&self) -> usize {
        if self.pair == Pair::None { self.split } else { 2 }
    }

    pub(super) fn stage_bytes(&self, shape: &Shape) -> usize {
        let packed = 2 / shape.dtype.size() * UNIT_BYTES / UNIT_ROWS;
        let per_column = if shape.is_mxfp4() { packed } else { STAGE_ROW_BYTES };
        (self.rows * STAGE_ROW_BYTES + self.columns * shape.matrices() * per_column)
            .next_multiple_of(1024)
    }

    pub fn variant(&self, shape: &Shape) -> Variant {
        if shape.main_loop == MainLoop::Warp {
            warp::variant(shape, self)
        } else {
            self.tma_variant(shape)
        }
    }

    /// The parameters that every GEMM template has, and the template's `own`.
    pub(super) fn variant_of(
        &self,
        template: &'static Template,
        shape: &Shape,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> Variant {
        let common = [
            ("N", shape.n.into()),
            ("K", shape.k.into()),
            ("DTYPE", shape.dtype.into()),
            ("OUT", shape.out.into()),
            ("A_SCALES", shape.a_scaling.name().into()),
            ("B_SCALES", shape.b_scaling.name().into()),
            ("A_SCALE", shape.scale_types[0].into()),
            ("B_SCALE", shape.scale_types[1].into()),
            ("INTERLEAVED", shape.is_interleaved.into()),
            ("GROUPING", shape.grouping.name().into()),
            (
                "OUT_SCALES",
                if shape.out_scaling == Scaling::Tensor { "tensor" } else { "block" }.into(),
            ),
            ("GATED", shape.gate.is_some().into()),
            ("ACTIVATION", shape.gate.unwrap_or(Curve::Silu).name().into()),
            ("BIASED", shape.biased.into()),
            ("TILE_M", self.rows.into()),
            ("TILE_N", self.columns.into()),
        ];
        Variant::new(template, common.into_iter().chain(own).collect())
    }
}

/// Stages that a tile's whole depth takes.
pub(super) fn steps(shape: &Shape) -> usize {
    (shape.k * shape.dtype.size()).div_ceil(STAGE_ROW_BYTES)
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("{}x{}", self.rows, self.columns);
        text.extend(self.swapped.then_some(" swapped"));
        text.extend((self.pair != Pair::None).then(|| format!(" {}", self.pair.name())));
        text.extend((self.split > 1).then(|| format!(" split={}", self.split)));
        text.extend((self.store_passes > 1).then(|| format!(" passes={}", self.store_passes)));
        f.pad(&text)
    }
}
