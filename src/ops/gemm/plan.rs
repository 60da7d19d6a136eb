//! Chooses a tiling. This touches no device, clock, file or environment.
//!
//! A call picks from its shape's menu by its own row and SM counts, so neither can ever make a new
//! variant.

use std::{cell::RefCell, sync::LazyLock};

use dashmap::DashMap;
use foldhash::HashMap;

use super::{
    cost,
    menu::{BUCKETS, Entry, Menu},
    shape::Shape,
    tiling::Tiling,
};
use crate::jit::Variant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Choice {
    pub tiling: Tiling,
    pub variant: &'static Variant,
}

/// What a group of `rows_per_group` rows, or fewer, may choose from.
pub(crate) fn candidates(shape: &Shape, rows_per_group: f32) -> &'static [Entry] {
    // Only a memo of a pure function. It grows by a few short lists for each shape of weights.
    static MENUS: LazyLock<DashMap<Shape, &'static Menu, foldhash::fast::RandomState>> =
        LazyLock::new(DashMap::default);
    let known = MENUS.get(shape).map(|menu| *menu);
    let new = || *MENUS.entry(*shape).or_insert_with(|| Box::leak(Box::new(Menu::new(*shape))));
    known.unwrap_or_else(new).offered(rows_per_group)
}

pub(crate) fn choose(shape: &Shape, rows_per_group: f32, sms: usize) -> Choice {
    let (rows, sms) = match shape.is_part() {
        true => (
            buckets_for(rows_per_group).last().unwrap_or(rows_per_group),
            shape.target.nominal_sms(),
        ),
        false => (rows_per_group, sms),
    };
    let offered = candidates(shape, rows);
    let cheapest = || {
        let launches = offered.iter().flat_map(|Entry { tiling, variant, .. }| {
            tiling.launches(shape, rows).map(move |tiling| Choice { tiling, variant })
        });
        let costs = launches.map(|it| (cost::nanoseconds(shape, &it.tiling, rows, sms), it));
        let best = costs.reduce(|best, next| if next.0 < best.0 { next } else { best });
        best.expect("a menu is never empty").1
    };

    // Weighing a menu takes longer than a launch, and an engine's layers all bring the same rows.
    const CAPACITY: usize = 1024;
    thread_local! {
        static RECENT: RefCell<HashMap<(*const Entry, u32, usize), Choice>> = RefCell::default();
    }
    let recall = |recent: &RefCell<HashMap<_, _>>| {
        let mut recent = recent.borrow_mut();
        if recent.len() == CAPACITY {
            recent.clear();
        }
        *recent.entry((offered.as_ptr(), rows.to_bits(), sms)).or_insert_with(cheapest)
    };
    RECENT.try_with(recall).unwrap_or_else(|_| cheapest())
}

/// The fused layer's buckets, up to the one that stands for so many rows.
pub(crate) fn buckets_for(rows_per_group: f32) -> impl Iterator<Item = f32> {
    let passed = BUCKETS.partition_point(|bucket| 1.25 * bucket < rows_per_group);
    BUCKETS.into_iter().take(passed + 1)
}

/// All tilings, each at its best height, from the one thought fastest to the one thought slowest.
#[cfg(any(test, feature = "cli"))]
pub(crate) fn ranked(shape: &Shape, rows_per_group: f32, sms: usize) -> Vec<Tiling> {
    let timed = |tiling: Tiling| (cost::nanoseconds(shape, &tiling, rows_per_group, sms), tiling);
    let best = |tiling: Tiling| {
        tiling.launches(shape, rows_per_group).map(timed).min_by(|a, b| a.0.total_cmp(&b.0))
    };
    let mut all = Vec::from_iter(Tiling::all(shape).into_iter().filter_map(best));
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all.into_iter().map(|it| it.1).collect()
}
