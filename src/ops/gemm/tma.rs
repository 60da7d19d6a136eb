//! The tilings of templates/gemm/gemm.cu, the kernel of WGMMA and tcgen05. Its static assertions are
//! the authority on what is possible; tests compile what is offered here.

use std::ops::Range;

use super::{
    shape::{Grouping, Shape},
    tiling::{Pair, Tiling, steps},
};
use crate::{
    jit::Variant,
    ops::{SCALE_BLOCK, Scaling},
    target::MainLoop,
    template::builtin,
};

impl Tiling {
    pub(super) fn all_for_tcgen05(shape: &Shape) -> Vec<Self> {
        let all = [32, 64, 128, 256].map(|columns| Self::plain(128, columns));
        let fits = |tiling: &Self| {
            tiling.wide(shape) <= 256
                && (!shape.is_scaled() || tiling.wide(shape) >= 128 && tiling.columns >= 64)
                && tiling.stages(shape) >= 3
                && (!shape.writes_scales() || tiling.columns == SCALE_BLOCK)
        };
        all.into_iter().filter(fits).collect()
    }

    pub(super) fn all_for_wgmma(shape: &Shape) -> Vec<Self> {
        let mut all = Vec::new();
        let plain = Self::plain(0, 0);
        for rows in [8, 16, 32, 48, 64, 96, 128] {
            for columns in [64, 128, 256] {
                all.extend([1, 2, 3, 4, 6, 8].map(|split| Self {
                    rows,
                    columns,
                    swapped: true,
                    split,
                    ..plain
                }));
            }
        }
        // MXFP4 has only this form. For routed rows, its finer steps can save a tile in each group.
        if shape.is_mxfp4() || shape.grouping == Grouping::Ends {
            let many =
                [80, 112, 144, 160, 176].map(|rows| [128, 256].map(|columns| (rows, columns)));
            let swapped = |(rows, columns)| Self { rows, columns, swapped: true, ..plain };
            all.extend(many.into_iter().flatten().map(swapped));
        }
        // Twice as many tiles without a split, which batch-invariant calls cannot have.
        if shape.is_mxfp4() && shape.gate.is_some() && shape.is_batch_invariant {
            all.extend([16, 32, 64, 128].map(|rows| Self {
                rows,
                columns: 32,
                swapped: true,
                ..plain
            }));
        }
        let widths: [(usize, &[usize]); 2] = [
            (64, &[16, 32, 48, 64, 96, 112, 128, 192, 256]),
            (128, &[32, 64, 96, 112, 128, 160, 176, 192, 224, 256]),
        ];
        for (rows, widths) in widths {
            for &columns in widths {
                for pair in [Pair::None, Pair::ShareA, Pair::ShareB] {
                    all.extend([1, 2].map(|store_passes| Self {
                        rows,
                        columns,
                        pair,
                        store_passes,
                        ..plain
                    }));
                }
            }
        }
        all.retain(|tiling| tiling.suits(shape));
        all
    }

    fn suits(&self, shape: &Shape) -> bool {
        let pass_bytes = self.columns / self.store_passes * shape.out.size();
        let exchange_bytes =
            self.split * self.rows / self.finishers() * self.columns * shape.matrices() * 4;
        let stages = self.stages(shape);
        let one_pass = Self { store_passes: 1, ..*self }.stages(shape);
        self.wide(shape) <= 256
            && self.registers(shape) <= 200
            && stages >= 3
            // Pairs gain nothing there, and might not all run at once on a GPU that ranks share.
            && (!shape.is_part() || (self.math_groups() == 2 && self.cluster() == 1))
            && (self.swapped || !shape.is_mxfp4() && shape.b_scaling != Scaling::RowBlock)
            && (self.split == 1 || !shape.is_batch_invariant)
            && (!shape.writes_scales() || self.columns == SCALE_BLOCK)
            // Callers start groups at multiples of 128 rows, and a tile across two costs twice.
            && (shape.grouping != Grouping::RowIds || 128usize.is_multiple_of(self.rows))
            // A group's last rows would leave half of such a pair idle.
            && (self.pair != Pair::ShareB || shape.grouping == Grouping::Dense)
            && (self.pair != Pair::ShareA || shape.n > self.columns)
            && (self.split == 1 || (steps(shape) >= 2 * self.split && exchange_bytes <= stages * self.stage_bytes(shape)))
            && self.columns.is_multiple_of(16 * self.store_passes)
            && pass_bytes.is_multiple_of(32)
            // A second pass is worth it only where it buys a stage that is missed.
            && (self.store_passes == 1 || (one_pass < 5 && stages > one_pass))
    }

    pub fn math_groups(&self) -> usize {
        let tall = if self.swapped { self.columns } else { self.rows };
        if tall > 64 { 2 } else { 1 }
    }

    pub(super) fn threads(&self) -> usize {
        (self.math_groups() + 1) * 128
    }

    /// The side of the tile that lies along the matrix instruction's width.
    fn wide(&self, shape: &Shape) -> usize {
        if self.swapped { self.rows } else { self.columns * shape.matrices() }
    }

    /// Sums that each math thread holds.
    pub(super) fn sums(&self, shape: &Shape) -> usize {
        self.rows * self.columns * shape.matrices() / (self.math_groups() * 128)
    }

    /// FP8 needs room for one instruction's result beside the sums, so a wide tile takes two.
    pub(super) fn mma_width(&self, shape: &Shape) -> usize {
        let wide = self.wide(shape);
        if shape.main_loop == MainLoop::Wgmma && shape.dtype.is_fp8() && wide > 192 {
            wide / 2
        } else {
            wide
        }
    }

    /// A math thread's registers for sums, partial sums and scales.
    fn registers(&self, shape: &Shape) -> usize {
        let partial = if shape.dtype.is_fp8() { self.mma_width(shape) / 2 } else { 0 };
        let row_scales =
            if self.swapped && shape.a_scaling == Scaling::Block { self.rows / 4 } else { 0 };
        let runs = match shape.b_scaling {
            Scaling::Block => self.runs() * shape.matrices(),
            Scaling::RowBlock => 4 * self.sums(shape) / self.rows,
            _ => 0,
        };
        // Unrounded results stay in their registers while the channels' scales arrive.
        let channel_scales =
            if shape.b_scaling == Scaling::Row && shape.out.size() == 4 { 16 } else { 0 };
        // Two batches of decoded operands.
        let decoded = if shape.is_mxfp4() { 32 * self.sums(shape) / self.rows } else { 0 };
        self.sums(shape) + decoded + partial + row_scales + runs + channel_scales
    }

    /// Stretches of columns that each fetch their own block scale.
    pub(super) fn runs(&self) -> usize {
        self.columns / power_of_two_factor(self.columns, SCALE_BLOCK)
    }

    /// Blocks of a split that each finish some of the rows.
    fn finishers(&self) -> usize {
        (1..=self.split).rev().find(|count| (self.rows / 8).is_multiple_of(*count)).unwrap_or(1)
    }

    /// Block scales of `a` that a stage has room for.
    pub(super) fn scale_rows(&self, shape: &Shape) -> usize {
        match (shape.a_scaling, shape.grouping) {
            (Scaling::Block, Grouping::Ends | Grouping::RowIds) => self.rows + 4,
            (Scaling::Block, _) => self.rows,
            _ => 4,
        }
    }

    /// At most as many as the kernel fits.
    pub(super) fn stages(&self, shape: &Shape) -> usize {
        let staging =
            self.rows / self.finishers() * self.columns / self.store_passes * shape.out.size();
        let row_maxima = match shape.main_loop {
            // Widened weights come on top.
            MainLoop::Tcgen05 if shape.is_scaled() => 37 << 10,
            MainLoop::Tcgen05 => 1024 + 128,
            _ if self.swapped => 32 * self.rows + 8,
            _ => 24,
        };
        let runs = if shape.b_scaling == Scaling::RowBlock { self.columns } else { self.runs() };
        let notes = (4 * self.scale_rows(shape) + 16 + 4 * runs * shape.matrices())
            .next_multiple_of(128)
            + 16;
        shape.target.shared_bytes().saturating_sub(staging + row_maxima + 32)
            / (self.stage_bytes(shape) + notes)
    }

    /// Rows and row bytes of the box in which a team of threads stores its results.
    pub(super) fn store_box(&self, shape: &Shape) -> (usize, usize) {
        let pass_bytes = self.columns / self.store_passes * shape.out.size();
        let teams = if shape.main_loop == MainLoop::Wgmma { self.math_groups() } else { 1 };
        (self.rows / teams, power_of_two_factor(pass_bytes, 128))
    }

    /// Whether the L2 cache should drop the weights first, and so keep rows, results and code. That
    /// saves a few microseconds where weights are read about once, but reads them a little slower.
    pub(super) fn streams_weights(&self, shape: &Shape, rows_per_group: f32) -> bool {
        const BYTES: Range<f32> = 8e6..1e9;
        let matrix = shape.n * shape.matrices() * shape.k * shape.dtype.size();
        let read = matrix as f32 * shape.groups as f32 * rows_per_group.min(1.0);
        let has_few_rows = match shape.grouping {
            Grouping::Dense => rows_per_group <= 256.0,
            _ => self.rows <= 16 && rows_per_group <= 16.0,
        };
        has_few_rows
            && BYTES.contains(&read)
            && shape.main_loop == MainLoop::Wgmma
            && !shape.is_mxfp4()
    }

    pub(super) fn tma_variant(&self, shape: &Shape) -> Variant {
        let own = [
            ("MMA_N", self.mma_width(shape).into()),
            ("SWAPPED", self.swapped.into()),
            ("PAIR", self.pair.name().into()),
            ("SPLIT_K", self.split.into()),
            ("STORE_PASSES", self.store_passes.into()),
        ];
        self.variant_of(&builtin::GEMM, shape, own)
    }
}

fn power_of_two_factor(number: usize, limit: usize) -> usize {
    limit.min(1 << number.trailing_zeros())
}
