//! Estimates a tiling's time on Hopper.

use super::{
    problem::{Grouping, Shape},
    tiling::{Pair, STAGE_ROW_BYTES, Tiling, steps},
};

/// In SM cycles.
pub(crate) fn cycles(shape: &Shape, tiling: &Tiling, rows_per_group: f32, sms: usize) -> f32 {
    let (unit_rows, unit_columns) = tiling.unit();
    let groups = shape.groups as f32 * rows_per_group.min(1.0);
    let rows = rows_per_group.max(1.0);
    let spread = if shape.grouping == Grouping::Dense { 0.0 } else { 1.22 * rows.sqrt() };
    let row_units: f32 = [rows - spread, rows, rows + spread]
        .iter()
        .map(|r| (r.max(1.0) / unit_rows as f32).ceil())
        .sum::<f32>()
        / 3.0;
    let units = groups * row_units * shape.n.div_ceil(unit_columns) as f32;
    let usable = if tiling.cluster() > 2 { sms - sms / 32 } else { sms };
    let slots = (usable / tiling.cluster()).max(1) as f32;
    let waves = (units / slots).ceil();
    let width = tiling.mma_width(shape) as f32;
    let parts = tiling.sums(shape) as f32 * 2.0 / width;
    let instruction = (width / 2.0).max((64.0 + width) / 4.0);
    let math = 4.0 * parts * instruction * tiling.math_groups() as f32;
    let chain =
        parts * (4.0 * instruction + if shape.dtype.is_fp8() { 100.0 + width * 0.7 } else { 20.0 });
    let mut loaded = tiling.stage_bytes(shape) as f32;
    match tiling.pair {
        Pair::ShareA => loaded -= (tiling.rows * STAGE_ROW_BYTES / 2) as f32,
        Pair::ShareB => loaded -= (tiling.columns * shape.matrices() * STAGE_ROW_BYTES / 2) as f32,
        Pair::None => {}
    }
    let step = math.max(chain).max(loaded / 40.0);
    let tile = steps(shape).div_ceil(tiling.split) as f32 * step
        + 400.0
        + 8.0 * tiling.sums(shape) as f32
        + if tiling.split > 1 { 1200.0 } else { 0.0 };
    let memory =
        groups * (shape.n * shape.matrices() * shape.k * shape.dtype.size()) as f32 / 1700.0;
    let compute = waves * tile;
    compute.max(memory) + 0.2 * compute.min(memory) + 3000.0
}
