//! Draws up the few tilings that a shape's calls choose from. Each costs a compile, and together
//! they must leave no number of rows or of SMs far from the best of all tilings.

use std::{ops::RangeInclusive, sync::OnceLock};

use super::{
    cost::{Estimate, smaller},
    main_loop::WARP,
    shape::{Grouping, Shape},
    tiling::Tiling,
};
use crate::jit::Variant;

/// The most that a menu may lose at the points that are looked at. The 5% that it is held to leave
/// room for the rows in between.
const TOLERANCE: f32 = 1.042;
/// A tiling is also worth a compile if it gains so much on a whole device, over a doubling of the rows.
const WORTH_A_COMPILE: f32 = 1.02;
/// The same for a plain dense GEMM. With wide weights, what the model counts as 3% can be 8%.
const WORTH_A_DENSE_COMPILE: f32 = 1.01;
/// With the fewest rows of a fused layer or a masked group, a high tile loses several times what the
/// model says.
const WORTH_A_LOW_TILE: f32 = 1.005;

/// Each pair of the fused layer's tilings is a kernel, so they are chosen only at these rows.
pub(super) const BUCKETS: [f32; 12] =
    [8.0, 16.0, 32.0, 64.0, 128.0, 192.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 16384.0];

/// A menu is drawn up to each of these rows in turn, as calls first pass the one before. The whole
/// takes tens of milliseconds.
const SECTIONS: [f32; 4] = [128.0, 1024.0, 8192.0, f32::INFINITY];

/// Lanes for the counts of SMs.
type BySms = [f32; 20];

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub tiling: Tiling,
    pub variant: Variant,
    /// It is offered above this many rows, so a job of few tokens compiles only what it can use.
    above_rows: f32,
}

#[derive(Debug)]
pub(super) struct Menu {
    shape: Shape,
    /// Each has the entries of those before it too.
    sections: [OnceLock<Vec<Entry>>; SECTIONS.len()],
}

impl Menu {
    pub fn new(shape: Shape) -> Self {
        Self { shape, sections: Default::default() }
    }

    /// What a group of so many rows, or fewer, may choose from.
    pub fn offered(&self, rows: f32) -> &[Entry] {
        let entries = self.section(SECTIONS.partition_point(|&end| end < rows));
        &entries[..entries.partition_point(|entry| entry.above_rows < rows)]
    }

    fn section(&self, index: usize) -> &[Entry] {
        if let Some(entries) = self.sections[index].get() {
            return entries;
        }
        let (start, before) = match index.checked_sub(1) {
            Some(previous) => (SECTIONS[previous], self.section(previous)),
            None => (f32::NEG_INFINITY, &[][..]),
        };
        // Nothing waits meanwhile, so a fork cannot leave a lock held.
        let entries = extend(&self.shape, before, start, SECTIONS[index]);
        self.sections[index].get_or_init(|| entries)
    }
}

/// For Hopper, from the 114 of its smallest product to all 132.
pub(super) fn sm_counts(shape: &Shape) -> RangeInclusive<usize> {
    let all = shape.target.nominal_sms();
    (if shape.is_part() { all } else { all - 18 })..=all
}

/// Above `start` and up to `end`. The cost jumps just above a multiple of a tile's height, unless
/// routing blurs that.
fn row_counts(shape: &Shape, start: f32, end: f32) -> Vec<f32> {
    if shape.is_part() {
        return BUCKETS.into_iter().filter(|&rows| start < rows && rows <= end).collect();
    }
    let (is_routed, end) = (shape.grouping == Grouping::Ends, end.min((1 << 20) as f32));
    let next = |&rows: &f32| {
        let step = match rows {
            32768.0.. => rows / 8.0,
            _ if is_routed => (rows / 5.0).min((0.6 * rows.sqrt()).max(rows / 48.0)),
            ..8.0 => 7.0,
            ..256.0 => 8.0,
            ..2048.0 => 16.0,
            ..8192.0 => 64.0,
            _ => 128.0,
        };
        (rows < end).then_some((rows + step).min(end))
    };
    let least = if is_routed { 1.0 / shape.groups as f32 } else { 1.0 };
    std::iter::successors(Some(start.max(least)), next).filter(|&rows| rows > start).collect()
}

/// A tiling, and how many of its clusters run at once.
type Candidate = (Tiling, BySms);

/// The tilings that are near the best at one number of rows.
struct Row {
    rows: f32,
    /// Each one's index, and its cost over the best's.
    near: Vec<(usize, BySms)>,
    /// The same of the menu so far.
    losses: BySms,
}

impl Row {
    const NONE: BySms = [f32::INFINITY; _];

    /// `order` starts with the tilings that are likeliest to be good, which spares work on the rest.
    /// `floors` has each tiling's lower bound for fewer rows, which holds for more too.
    fn new(
        shape: &Shape,
        all: &[Candidate],
        order: &[usize],
        floors: &mut [f32],
        rows: f32,
    ) -> Self {
        let (mut best, mut near, mut bar) = (Self::NONE, Vec::new(), f32::INFINITY);
        for &index in order {
            if floors[index] > bar {
                continue;
            }
            let ((tiling, clusters), mut costs) = (&all[index], Self::NONE);
            floors[index] = f32::INFINITY;
            for launch in tiling.launches(shape, rows) {
                let estimate =
                    Estimate::new(shape.main_loop.constants(shape), shape, &launch, rows);
                let bound = estimate.lower_bound(clusters[clusters.len() - 1]);
                floors[index] = smaller(bound, floors[index]);
                if bound <= bar {
                    for lane in 0..costs.len() {
                        costs[lane] = smaller(estimate.nanoseconds(clusters[lane]), costs[lane]);
                    }
                }
            }
            if costs[0].is_finite() {
                best = std::array::from_fn(|lane| smaller(costs[lane], best[lane]));
                bar = TOLERANCE * best.into_iter().fold(0.0, f32::max);
                near.push((index, costs));
            }
        }
        near.retain_mut(|(_, costs)| {
            *costs = std::array::from_fn(|lane| costs[lane] / best[lane]);
            costs.iter().any(|&loss| loss <= TOLERANCE)
        });
        Self { rows, near, losses: Self::NONE }
    }

    fn losses_of(&self, index: usize) -> &BySms {
        self.near.iter().find(|it| it.0 == index).map_or(&Self::NONE, |it| &it.1)
    }

    /// The points that a tiling with these losses would bring within the tolerance.
    fn rescued_by(&self, losses: &BySms) -> usize {
        let pairs = self.losses.iter().zip(losses);
        pairs.filter(|&(&old, &new)| old > TOLERANCE && new <= TOLERANCE).count()
    }

    /// The factor that it would gain on a whole device.
    fn gain_by(&self, losses: &BySms) -> f32 {
        let whole = losses.len() - 1;
        (self.losses[whole] / losses[whole]).max(1.0)
    }

    fn add(&mut self, index: usize) {
        let losses = self.losses_of(index);
        self.losses = std::array::from_fn(|lane| smaller(losses[lane], self.losses[lane]));
    }

    fn reset(&mut self, menu: impl IntoIterator<Item = usize>) {
        self.losses.fill(f32::INFINITY);
        menu.into_iter().for_each(|index| self.add(index));
    }

    fn is_covered(&self) -> bool {
        self.losses.iter().all(|&loss| loss <= TOLERANCE)
    }
}

/// `before`, and then what the rows from `start` to `end` need, in the order in which they do.
fn extend(shape: &Shape, before: &[Entry], start: f32, end: f32) -> Vec<Entry> {
    let (least, most) = sm_counts(shape).into_inner();
    // With fewer counts than lanes, some repeat.
    let sms = |lane: usize| least + (lane * (most - least)).div_ceil(Row::NONE.len() - 1);
    let all = Vec::from_iter(Tiling::all(shape).into_iter().map(|it| {
        (it, std::array::from_fn(|lane| it.resident_clusters(sms(lane), it.per_sm()) as f32))
    }));
    let place = |entry: &Entry| all.iter().position(|it: &Candidate| it.0 == entry.tiling);
    let mut offered = Vec::from_iter(before.iter().filter_map(place));

    let (mut order, mut floors) = (Vec::from_iter(0..all.len()), vec![0.0; all.len()]);
    let mut table = Vec::from_iter(row_counts(shape, start, end).into_iter().map(|rows| {
        let row = Row::new(shape, &all, &order, &mut floors, rows);
        let mut is_far = vec![true; all.len()];
        row.near.iter().for_each(|(index, _)| is_far[*index] = false);
        order.sort_by_key(|&index| is_far[index]);
        row
    }));
    let mut menu = cover(&mut table, &offered, all.len());
    let worth = if shape.is_plain_dense() { WORTH_A_DENSE_COMPILE } else { WORTH_A_COMPILE };
    menu.extend(improve(&mut table, all.len(), worth));
    // The warp-level loop reads a masked group's weights more slowly with a low tile.
    let is_masked = shape.grouping == Grouping::Masked && shape.main_loop != WARP;
    if before.is_empty() && (shape.is_part() || is_masked) {
        // A masked group's count is a guess, so its lowest tile leaves room.
        let low = table.partition_point(|row| !shape.is_part() && row.rows < 16.0);
        menu.extend(improve(&mut table[low..=low], all.len(), WORTH_A_LOW_TILE));
    }

    let (mut entries, mut above_rows) = (before.to_vec(), start);
    for row in &mut table {
        row.reset(offered.iter().copied());
        loop {
            let merit =
                |index| (row.rescued_by(row.losses_of(index)), row.gain_by(row.losses_of(index)));
            let merits = menu.iter().map(|&index| (merit(index), index));
            let worthy = merits.filter(|&((rescued, gain), _)| rescued > 0 || gain >= 1.01);
            let Some((_, index)) =
                worthy.reduce(|best, next| if next.0 > best.0 { next } else { best })
            else {
                break;
            };
            entries.push(Entry {
                tiling: all[index].0,
                variant: all[index].0.variant(shape),
                above_rows,
            });
            offered.push(index);
            row.add(index);
        }
        above_rows = row.rows;
    }
    entries
}

/// A greedy set cover: the tiling that rescues the most points, until none is left. It gives
/// those that it adds to the `offered`.
fn cover(table: &mut [Row], offered: &[usize], tilings: usize) -> Vec<usize> {
    table.iter_mut().for_each(|row| row.reset(offered.iter().copied()));
    let mut menu = Vec::new();
    while !table.iter().all(Row::is_covered) {
        let mut rescued = vec![0; tilings];
        for row in table.iter().filter(|row| !row.is_covered()) {
            row.near.iter().for_each(|(index, losses)| rescued[*index] += row.rescued_by(losses));
        }
        let index = (0..tilings).rev().max_by_key(|&index| rescued[index]).unwrap_or(0);
        assert!(rescued[index] > 0, "a cost is not a number");
        table.iter_mut().for_each(|row| row.add(index));
        menu.push(index);
    }
    // Later ones can make an earlier one needless.
    for index in menu.clone() {
        let others = Vec::from_iter(menu.iter().copied().filter(|&it| it != index));
        if table.iter_mut().all(|row| {
            row.reset(offered.iter().chain(&others).copied());
            row.is_covered()
        }) {
            menu = others;
        }
    }
    table.iter_mut().for_each(|row| row.reset(offered.iter().chain(&menu).copied()));
    menu
}

/// The further tilings that gain more than `least`.
fn improve(table: &mut [Row], tilings: usize, least: f32) -> Vec<usize> {
    let mut added = Vec::new();
    let doubling = |row: &Row| row.rows.to_bits() >> (f32::MANTISSA_DIGITS - 1);
    loop {
        let mut best = (least, None);
        for rows in table.chunk_by(|a, b| doubling(a) == doubling(b)) {
            let mut gains = vec![1.0; tilings];
            for row in rows {
                for (index, losses) in &row.near {
                    gains[*index] += (row.gain_by(losses) - 1.0) / rows.len() as f32;
                }
            }
            for (index, gain) in gains.into_iter().enumerate() {
                best = if gain > best.0 { (gain, Some(index)) } else { best };
            }
        }
        let Some(index) = best.1 else { return added };
        table.iter_mut().for_each(|row| row.add(index));
        added.push(index);
    }
}
