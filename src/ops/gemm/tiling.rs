//! How a GEMM is cut up among blocks.

use std::fmt;

use super::shape::{Grouping, Shape};
use crate::{
    jit::Variant,
    ops::{Scaling, format::STAGE_ROW_BYTES},
    template::{Template, Value},
};

/// Which operand a cluster of two blocks multicasts.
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

/// See the parameters of templates/gemm/gemm.cu. Each main loop has some of these forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    pub swapped: bool,
    pub pair: Pair,
    pub split: usize,
    pub store_passes: usize,
    /// Below `rows` for a flexible tiling, whose tiles are only as high as they need to be.
    pub row_step: usize,
    /// Whether a block takes half an SM. Two decode packed weights faster than one. Other weights
    /// gain nothing: two blocks hide each other's epilogues, but their smaller tiles cost more than that.
    pub is_compact: bool,
    /// The rows of a dense GEMM's flexible tiles. This makes no variant.
    pub height: usize,
    /// Those into which K is split through memory. This makes no variant either.
    pub parts: usize,
}

impl Tiling {
    pub const fn plain(rows: usize, columns: usize) -> Self {
        Self {
            rows,
            columns,
            swapped: false,
            pair: Pair::None,
            split: 1,
            store_passes: 1,
            row_step: rows,
            is_compact: false,
            height: rows,
            parts: 1,
        }
    }

    /// Every tiling that is offered for `shape`. There is always one.
    pub fn all(shape: &Shape) -> Vec<Self> {
        let mut all = shape.main_loop.tilings(shape);
        all.retain(|it| !shape.format.is_interleaved() || shape.n.is_multiple_of(it.columns));
        all
    }

    pub fn is_flexible(&self) -> bool {
        self.row_step < self.rows
    }

    /// The heights at which its variant is worth launching for so many rows: for each number of
    /// tiles, the lowest that makes it. Only a dense GEMM's flexible tiles have several, and others
    /// may have several counts of parts.
    pub fn launches(self, shape: &Shape, rows: f32) -> impl Iterator<Item = Self> + use<> {
        let lowest = if shape.grouping == Grouping::Dense { self.row_step } else { self.rows };
        let blocks = self.cluster_tile().0 / self.height;
        let counts = self.counts_of_parts(shape, (rows as usize).max(1));
        let rows = (rows as usize).max(1).div_ceil(blocks);
        let lowered = move |most: usize| {
            (most >= lowest).then(|| rows.div_ceil(rows.div_ceil(most)).next_multiple_of(lowest))
        };
        std::iter::successors(lowered(self.rows), move |height| lowered(height - lowest))
            .flat_map(move |height| counts.clone().map(move |parts| Self { height, parts, ..self }))
    }

    /// Rows and columns that one cluster computes.
    pub fn cluster_tile(&self) -> (usize, usize) {
        match self.pair {
            Pair::None => (self.height, self.columns),
            Pair::ShareA => (self.height, 2 * self.columns),
            Pair::ShareB => (2 * self.height, self.columns),
        }
    }

    pub fn per_sm(&self) -> usize {
        1 + usize::from(self.is_compact)
    }

    pub fn cluster(&self) -> usize {
        if self.pair == Pair::None { self.split } else { 2 }
    }

    /// Clusters that run at once. A cluster lies within one of the chip's uneven groups of SMs, so
    /// large ones strand some.
    pub fn resident_clusters(&self, sms: usize, per_sm: usize) -> usize {
        let usable = match self.cluster() {
            1 | 2 => sms,
            3 => sms * 39 / 44,
            4 => sms * 10 / 11,
            _ => sms * 4 / 5,
        };
        (usable * per_sm / self.cluster()).max(1)
    }

    /// Blocks of a split that each finish some of the rows.
    pub(super) fn finishers(&self) -> usize {
        (1..=self.split).rev().find(|count| (self.rows / 8).is_multiple_of(*count)).unwrap_or(1)
    }

    /// Of one stage.
    pub(super) fn weight_bytes(&self, shape: &Shape) -> usize {
        self.columns * shape.matrices() * shape.format.stage_row_bytes(shape.dtype)
    }

    pub(super) fn stage_bytes(&self, shape: &Shape) -> usize {
        (self.rows * STAGE_ROW_BYTES + self.weight_bytes(shape)).next_multiple_of(1024)
    }

    /// Those of the whole tile, the gate's and up's together.
    pub(super) fn accumulators(&self, shape: &Shape) -> usize {
        self.rows * self.columns * shape.matrices()
    }

    /// The warpgroups that share a tile's accumulators.
    pub fn consumer_groups(&self) -> usize {
        match if self.swapped { self.columns } else { self.rows } {
            ..=64 => 1,
            192 => 3,
            _ => 2,
        }
    }

    pub(super) fn accumulators_per_thread(&self, shape: &Shape) -> usize {
        self.accumulators(shape) / (self.consumer_groups() * 128)
    }

    pub fn variant(&self, shape: &Shape) -> Variant {
        shape.main_loop.variant(shape, self)
    }

    /// The parameters that every GEMM template has, and the template's `own`.
    pub(super) fn variant_of(
        &self,
        template: &'static Template,
        shape: &Shape,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> Variant {
        let (is_gated, function) = (shape.epilogue.is_gated, shape.epilogue.function);
        let common = [
            ("N", shape.n.into()),
            ("K", shape.k.into()),
            ("DTYPE", shape.dtype.into()),
            ("OUT", shape.out.into()),
            (
                "A_SCALES",
                if shape.format.takes_fp4() { "row" } else { shape.a_scaling.name() }.into(),
            ),
            ("A_SCALE", shape.a_scale.into()),
            ("B_SCALE", shape.format.scale_argument().into()),
            ("INTERLEAVED", shape.format.is_interleaved().into()),
            ("GROUPING", shape.grouping.name().into()),
            (
                "OUT_SCALES",
                if shape.out_scaling == Scaling::Tensor { "tensor" } else { "block" }.into(),
            ),
            ("GATED", is_gated.into()),
            ("UNGATED", (function.is_some() && !is_gated).into()),
            ("ACTIVATION", function.unwrap_or("silu").into()),
            ("BIASED", shape.biased.into()),
            ("TILE_M", self.rows.into()),
            ("TILE_N", self.columns.into()),
        ];
        Variant::new(
            template,
            common.into_iter().chain(shape.format.settings()).chain(own).collect(),
        )
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("{}x{}", self.rows, self.columns);
        text.extend(self.swapped.then_some(" swapped"));
        text.extend(self.is_flexible().then_some(" flexible"));
        text.extend((self.pair != Pair::None).then(|| format!(" {}", self.pair.name())));
        text.extend((self.split > 1).then(|| format!(" split={}", self.split)));
        text.extend((self.store_passes > 1).then(|| format!(" passes={}", self.store_passes)));
        text.extend(self.is_compact.then_some(" compact"));
        text.extend((self.height < self.rows).then(|| format!(" height={}", self.height)));
        text.extend((self.parts > 1).then(|| format!(" parts={}", self.parts)));
        f.pad(&text)
    }
}
