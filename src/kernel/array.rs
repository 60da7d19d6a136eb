//! A tensor of format 2, as a kernel gets it.

use crate::{
    Result, TensorView,
    device::{RawArray, TensorMap},
    error::require,
    ops::ROW_ALIGNMENT,
    template::MAX_RANK,
};

/// As in language/feed.cuh.
const BOX_ROWS: usize = 64;
const BOX_ROW_BYTES: usize = 128;
/// Of a tensor map: its coordinates have 32 bits, and its pitches 40.
const MAX_MAPPED_EXTENT: usize = 1 << 30;
const MAX_PITCH: usize = 1 << 40;

/// Up to four dimensions. Those that it lacks come first, with an extent of 1.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    /// The last three.
    pub view: TensorView<'a>,
    rank: usize,
    extents: [usize; MAX_RANK],
    steps: [usize; MAX_RANK],
}

impl<'a> Strided<'a> {
    pub fn of(view: TensorView<'a>) -> Self {
        let ([a, b, c], [d, e, f]) = (view.extents(), view.steps());
        Self { view, rank: view.shape().len(), extents: [1, a, b, c], steps: [0, d, e, f] }
    }

    pub fn stacked(name: &str, first: TensorView<'a>, count: usize, stride: usize) -> Result<Self> {
        let mut stack = Self::of(first);
        require!(stack.rank == 3, name, "must be a stack of tensors of three dimensions");
        let bytes = count.saturating_mul(stride).saturating_mul(first.dtype().size());
        require!(count <= 1 || bytes < 1 << 56, name, "passes the end of the address space");
        (stack.rank, stack.extents[0]) = (MAX_RANK, count);
        stack.steps[0] = if count > 1 { stride } else { 0 };
        Ok(stack)
    }

    pub fn shape(&self) -> &[usize] {
        &self.extents[MAX_RANK - self.rank..]
    }

    pub fn strides(&self) -> &[usize] {
        &self.steps[MAX_RANK - self.rank..]
    }

    pub fn is_empty(&self) -> bool {
        self.extents.contains(&0)
    }

    pub fn overlaps_itself(&self) -> bool {
        let repeats = |(&extent, &step): (&usize, &usize)| extent > 1 && step == 0;
        !self.is_empty() && self.extents.iter().zip(&self.steps).any(repeats)
    }

    /// What the addresses of all its rows are multiples of, or 0 if the rows are not contiguous.
    fn alignment(&self) -> usize {
        let size = self.view.dtype().size();
        let bits =
            self.steps[..3].iter().fold(self.view.address as usize, |all, it| all | (it * size));
        if self.steps[3] > 1 || (self.steps[3] == 0 && self.extents[3] > 1) {
            return 0;
        }
        1 << (bits | ROW_ALIGNMENT).trailing_zeros()
    }

    pub fn raw(&self) -> RawArray {
        let before_last = self.extents[0].saturating_sub(1) * self.steps[0];
        let span = before_last * self.view.dtype().size() + self.view.span();
        RawArray {
            address: if self.is_empty() { 0 } else { self.view.address },
            shape: self.extents.map(|it| it as u64),
            strides: self.steps.map(|it| it as u64),
            alignment: self.alignment() as u32,
            map_steps: [-1; 2],
            rank: self.rank as u32,
            span: if self.is_empty() { 0 } else { span as u64 },
        }
    }

    /// Its tensor map, if the copy engine can read it, and the steps along the map's third
    /// dimension. That stands for the first two here, in units of their strides' common divisor.
    pub fn map(&self) -> Option<(TensorMap, [i32; 2])> {
        let (size, [outer, inner, rows, columns]) = (self.view.dtype().size(), self.extents);
        let unit = greatest_common_divisor(self.steps[0], self.steps[1]);
        let steps = [0, 1].map(|axis| self.steps[axis].checked_div(unit).unwrap_or(0));
        let batches = outer.checked_sub(1)? * steps[0] + inner.checked_sub(1)? * steps[1] + 1;
        let pitches = [self.steps[2], unit].map(|step| (step * size).max(ROW_ALIGNMENT));
        let suits = size <= 2
            && self.alignment() == ROW_ALIGNMENT
            && (rows == 1 || self.steps[2] > 0)
            && [columns, rows, batches].iter().all(|it| (1..=MAX_MAPPED_EXTENT).contains(it))
            && pitches.iter().all(|&pitch| pitch < MAX_PITCH);
        let map = TensorMap {
            address: self.view.address,
            element_bytes: size,
            extents: [columns, rows, batches].map(|it| it as u64),
            pitches: pitches.map(|it| it as u64),
            box_row_bytes: BOX_ROW_BYTES,
            box_rows: BOX_ROWS,
            box_batches: 1,
            is_swizzled: true,
            pads_codes: false,
        };
        suits.then_some((map, steps.map(|it| it as i32)))
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{DType, view::DeviceId};

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_map_reaches_each_matrix_where_its_strides_put_it(
            [outer, inner] in [1..5usize, 1..5usize],
            steps in [0..40usize, 0..40usize],
        ) {
            let (shape, strides) = ([inner, 3, 8], [steps[1] * 8, 8, 1]);
            let first = TensorView::new(DeviceId::Imaginary, 4096, DType::Bf16, &shape, Some(&strides));
            let stack = Strided::stacked("x", first.unwrap(), outer, steps[0] * 8).unwrap();
            let (map, along) = stack.map().unwrap();
            for (i, j) in (0..outer).flat_map(|i| (0..inner).map(move |j| (i, j))) {
                let batch = (i * along[0] as usize + j * along[1] as usize) as u64;
                prop_assert!(batch < map.extents[2]);
                prop_assert_eq!(batch * map.pitches[1], 16 * (i * steps[0] + j * steps[1]) as u64);
            }
        }
    }
}
