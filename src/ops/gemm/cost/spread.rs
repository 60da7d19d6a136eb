//! How the rows of a GEMM fall into tiles.

use super::{Constants, larger};
use crate::ops::gemm::{
    shape::{Grouping, Shape},
    tiling::Tiling,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Spread {
    /// Groups that have rows, and the rows of such a group.
    pub groups: f32,
    pub rows: f32,
    /// Cluster tiles down such a group, and across it.
    pub row_tiles: f32,
    pub column_tiles: f32,
    /// The rows that a tile multiplies, and those that it loads.
    pub multiplied: f32,
    pub loaded: f32,
    /// The share of the tiles in which the second warpgroup has no rows.
    pub half_tiles: f32,
}

impl Spread {
    /// One SM's time for so many bytes of weights, on a chip that has not been timed. Half of the SMs
    /// are taken to saturate the memory, and the tiles of a column to share the reading.
    pub fn own_read(&self, c: &Constants, shape: &Shape, bytes: usize) -> f32 {
        c.read * (shape.target.nominal_sms() / 2 * bytes) as f32 / self.row_tiles
    }

    /// From 0 to 1: how far the GEMM drives the card into its limit of power.
    pub fn warmth(&self, c: &Constants, shape: &Shape) -> f32 {
        let matrix = shape.n * shape.matrices() * shape.k * shape.dtype.size();
        let work = self.groups * self.rows * matrix as f32 / 1e9;
        work / (work + c.half_heat)
    }

    pub fn of(shape: &Shape, tiling: &Tiling, rows_per_group: f32) -> Self {
        let is_routed = shape.grouping == Grouping::Ends;
        let all = shape.groups as f32;
        // Routing gives groups about Poisson sizes, so with few rows some get none.
        let (groups, rows, deviation) = if is_routed {
            let rows = (1.0 + rows_per_group * rows_per_group).sqrt();
            ((all * rows_per_group / rows).max(1.0), rows, rows_per_group.sqrt())
        } else {
            (all, rows_per_group.max(1.0), 0.0)
        };
        // Two even distributions stand for the bell curve.
        let tiles_of = |height: usize| {
            let [mean, deviation] = [rows, deviation].map(|it| it / height as f32);
            let [narrow, wide] = [2.2, 4.4].map(|it| mean_ceiling(mean, it * deviation));
            ((narrow + wide) / 2.0).max(1.0)
        };
        let (cluster_rows, cluster_columns) = tiling.cluster_tile();
        let (row_tiles, step) = (tiles_of(cluster_rows), tiling.row_step as f32);
        let (each, height) = (rows / row_tiles, tiling.height as f32);
        let multiplied = match shape.grouping {
            Grouping::Ends => (each + step / 2.0).max(step),
            Grouping::Masked => ceiling(each / step) * step,
            Grouping::Dense | Grouping::RowIds => ceiling(rows / step) * step,
        };
        let loaded = match shape.grouping {
            _ if shape.is_gathered => ceiling(each / 32.0) * 32.0,
            Grouping::Dense => rows,
            _ => height,
        };
        let skips = is_routed && !tiling.swapped && tiling.consumer_groups() == 2;
        Self {
            groups,
            rows,
            row_tiles,
            column_tiles: shape.n.div_ceil(cluster_columns) as f32,
            multiplied: multiplied.min(height),
            loaded: loaded.min(height),
            half_tiles: if skips { 2.0 - tiles_of(tiling.rows / 2) / row_tiles } else { 0.0 },
        }
    }
}

/// Exact for what is not negative and under 2^23. `f32::ceil` is a call of the C library on baseline
/// x86-64.
#[inline(always)]
pub(super) fn ceiling(number: f32) -> f32 {
    const NO_FRACTION: f32 = (1 << 23) as f32;
    let nearest = number + NO_FRACTION - NO_FRACTION;
    nearest + if nearest < number { 1.0 } else { 0.0 }
}

/// The mean of a number rounded up, if it is spread evenly over `width` around `mean`.
#[inline(always)]
pub(super) fn mean_ceiling(mean: f32, width: f32) -> f32 {
    let (low, high) = (larger(mean - width / 2.0, 0.0), mean + width / 2.0);
    // What rounding adds has the integral 1/2 over each whole step.
    let added = |number: f32| {
        let gap = ceiling(number) - number;
        (ceiling(number) - gap * gap) / 2.0
    };
    let spread = (low + high) / 2.0 + (added(high) - added(low)) / (high - low);
    if high - low < 1e-3 { ceiling(mean) } else { spread }
}

#[test]
fn the_mean_ceiling_is_that_of_many_samples() {
    for (mean, width) in [(0.3, 2.0), (1.0, 0.5), (2.0, 0.0), (2.4, 0.1), (7.9, 3.3)] {
        let (low, high) = (f32::max(mean - width / 2.0, 0.0), mean + width / 2.0);
        let samples = (0..1000).map(|i| (low + (high - low) * (i as f32 + 0.5) / 1000.0).ceil());
        assert!((samples.sum::<f32>() / 1000.0 - mean_ceiling(mean, width)).abs() < 0.005);
    }
}
