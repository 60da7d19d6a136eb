//! Sorts and scatters a layer's tokens: in one launch if they are few, and else in two.

use std::borrow::Cow;

use super::{
    scatter::{Scatter, THREADS},
    sort::Sort,
};
use crate::{DType, device::Grid, jit::Variant, ops::Work, runtime::arguments, template::builtin};

/// As in permute.cu. With more, having every block read all the ids costs more than a launch.
const MAX_SLOTS: usize = 512;

pub(super) fn launch(work: &mut Work, sort: Sort<'_>, scatter: Scatter) {
    let variant = || {
        let settings =
            [("EXPERTS", sort.experts.into())].into_iter().chain(scatter.settings.clone());
        Variant::new(&builtin::PERMUTE, settings.collect())
    };
    if sort.slots > MAX_SLOTS {
        if work.is_listing() {
            work.could_choose([variant()].iter());
        }
        sort.launch(work);
        return scatter.launch(work);
    }
    let (variant, is_wide) = (variant(), sort.ids.dtype() == DType::Int64);
    let [ids, wide_ids] = [!is_wide, is_wide].map(|is_so| is_so.then_some(sort.ids));
    let arguments =
        scatter.arguments.into_iter().chain(arguments![ids, wide_ids]).chain(sort.arguments);
    work.launch(Cow::Owned(variant), Grid::new(1 + scatter.items, THREADS), arguments);
}
