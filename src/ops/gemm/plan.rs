//! Chooses a tiling. This touches no device, clock, file or environment.
//!
//! Each shape has a short list of candidates: the best tilings at a few row counts on a nominal device. A call
//! picks from the list of candidates by its own row and SM counts, so neither can ever make a new variant.

use std::sync::LazyLock;

use dashmap::DashMap;

use super::{cost, shape::Shape, tiling::Tiling};
use crate::jit::Variant;

/// Rows of a group for which the candidates are picked.
const BUCKETS: [f32; 12] =
    [8.0, 16.0, 32.0, 64.0, 128.0, 192.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 16384.0];

/// Decoding packed weights is bound by arithmetic from few rows on, so spare rows cost more there.
const PACKED_BUCKETS: [f32; 4] = [24.0, 48.0, 80.0, 160.0];

/// A tiling joins the list of candidates only if it beats those on it by this much, since each costs a compile.
const WORTH_A_COMPILE: f32 = 0.98;

#[derive(Debug)]
pub(crate) struct Choice {
    pub tiling: Tiling,
    pub variant: Variant,
    /// It is offered above this many rows, so a job of few tokens compiles only what it can use.
    above_rows: f32,
}

/// What a group of `rows_per_group` rows, or fewer, may choose from.
pub(crate) fn candidates(shape: &Shape, rows_per_group: f32) -> &'static [Choice] {
    // Only a memo of a pure function. It grows by one short list for each shape of weights.
    static CANDIDATES: LazyLock<DashMap<Shape, &'static [Choice], foldhash::fast::RandomState>> =
        LazyLock::new(DashMap::default);
    let known = CANDIDATES.get(shape).map(|candidates| *candidates);
    let whole = known.unwrap_or_else(|| {
        *CANDIDATES.entry(*shape).or_insert_with(|| select_candidates(shape).leak())
    });
    &whole[..whole.partition_point(|choice| choice.above_rows < rows_per_group)]
}

pub(crate) fn choose(shape: &Shape, rows_per_group: f32, sms: usize) -> &'static Choice {
    // Each pair of parts is a kernel, so only the buckets may make pairs.
    let (rows_per_group, sms) = match shape.is_part() {
        true => (
            buckets_for(rows_per_group).last().unwrap_or(rows_per_group),
            shape.target.nominal_sms(),
        ),
        false => (rows_per_group, sms),
    };
    let offered = candidates(shape, rows_per_group);
    if let [only] = offered {
        return only;
    }
    let (index, _) =
        cheapest(shape, offered.iter().map(|choice| &choice.tiling), rows_per_group, sms);
    &offered[index]
}

/// The buckets up to the one that stands for so many rows.
pub(crate) fn buckets_for(rows_per_group: f32) -> impl Iterator<Item = f32> {
    let passed = BUCKETS.partition_point(|bucket| 1.25 * bucket < rows_per_group);
    BUCKETS.into_iter().take(passed + 1)
}

fn select_candidates(shape: &Shape) -> Vec<Choice> {
    let all = Tiling::all(shape);
    let mut candidates: Vec<Choice> = Vec::new();
    let mut above_rows = f32::NEG_INFINITY;
    let mut buckets = BUCKETS.to_vec();
    buckets.extend(PACKED_BUCKETS.into_iter().filter(|_| shape.format.is_packed()));
    buckets.sort_by(f32::total_cmp);
    for rows in buckets {
        let (index, best) = cheapest(shape, all.iter(), rows, shape.target.nominal_sms());
        let (_, present) = cheapest(
            shape,
            candidates.iter().map(|choice| &choice.tiling),
            rows,
            shape.target.nominal_sms(),
        );
        if candidates.is_empty() || best < present * WORTH_A_COMPILE {
            candidates.push(Choice {
                tiling: all[index],
                variant: all[index].variant(shape),
                above_rows,
            });
        }
        above_rows = rows;
    }
    candidates
}

/// The first of the cheapest, and its cost.
fn cheapest<'a>(
    shape: &Shape,
    tilings: impl Iterator<Item = &'a Tiling>,
    rows: f32,
    sms: usize,
) -> (usize, f32) {
    let costs = tilings.map(|tiling| cost::nanoseconds(shape, tiling, rows, sms)).enumerate();
    costs.fold((0, f32::INFINITY), |best, next| if next.1 < best.1 { next } else { best })
}

/// All tilings, from the one thought fastest to the one thought slowest.
pub(crate) fn ranked(shape: &Shape, rows_per_group: f32, sms: usize) -> Vec<Tiling> {
    let mut all = Tiling::all(shape);
    let time = |tiling: &Tiling| cost::nanoseconds(shape, tiling, rows_per_group, sms);
    all.sort_by(|a, b| time(a).total_cmp(&time(b)));
    all
}
