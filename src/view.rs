//! A borrowed window onto device memory.

use std::{fmt, marker::PhantomData, ops::Range};

use crate::{DType, Result, Target, error::require};

/// Which device memory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
// A `Result` of a view keeps its tag in this one. With a narrower tag, the rest of the view would be
// copied in misaligned pieces, and reading those back stalls the processor.
#[repr(u64)]
pub(crate) enum DeviceId {
    Cuda(u32),
    Hip(u32),
    Emulator(Target),
    /// No device: kernels are being listed or calls checked, and nothing is launched.
    Imaginary,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Hip(ordinal) => write!(f, "hip:{ordinal}"),
            Self::Emulator(target) => write!(f, "emulator:{target}"),
            Self::Imaginary => f.write_str("no device"),
        }
    }
}

const MAX_RANK: usize = 3;
/// More than any device addresses, and small enough that no offset can overflow.
const MAX_BYTES: usize = 1 << 56;

/// A tensor of up to three dimensions that someone else owns. Strides count elements.
///
/// Views are `Copy`, and ops write through them: the host never holds a reference to the memory,
/// so ordering accesses is the job of streams.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a> {
    pub(crate) device: DeviceId,
    pub(crate) address: u64,
    dtype: DType,
    rank: usize,
    // Right-aligned: unused leading dimensions have extent 1.
    extents: [usize; MAX_RANK],
    steps: [usize; MAX_RANK],
    memory: PhantomData<&'a ()>,
}

impl<'a> TensorView<'a> {
    /// The caller vouches for the memory. Without `strides` the view is row-major and dense.
    #[inline]
    pub(crate) fn new(
        device: DeviceId,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, "shape", "may have {MAX_RANK} dimensions, not {rank}");
        // A copy of a length that varies would be a call of memcpy, for each tensor of each op.
        let right_aligned = |given: &[usize], rest: [usize; MAX_RANK]| -> [usize; MAX_RANK] {
            let own = |axis: usize| given.get((axis + rank).wrapping_sub(MAX_RANK));
            std::array::from_fn(|axis| own(axis).copied().unwrap_or(rest[axis]))
        };
        let extents = right_aligned(shape, [1; MAX_RANK]);
        let mut steps = [extents[1].saturating_mul(extents[2]), extents[2], 1];
        if let Some(strides) = strides {
            require!(strides.len() == rank, "strides", "must be {rank}, one for each dimension");
            steps = right_aligned(strides, steps);
        }
        let fits = |(&extent, &step): (&usize, &usize)| {
            extent <= 1 || extent.saturating_mul(step).saturating_mul(dtype.size()) < MAX_BYTES
        };
        require!(
            extents.iter().zip(&steps).all(fits) && address < u64::MAX / 2,
            "shape",
            "{shape:?} with these strides passes the end of the address space"
        );
        Ok(Self { device, address, dtype, rank, extents, steps, memory: PhantomData })
    }

    /// Equal for one device's views of the same elements in the same arrangement.
    pub(crate) fn identity(&self) -> [u64; 8] {
        let Self { device: _, address, dtype, rank, extents, steps, memory: _ } = *self;
        let [[a, b, c], [d, e, f]] = [extents, steps].map(|sizes| sizes.map(|it| it as u64));
        [address, (dtype as u64) << 8 | rank as u64, a, b, c, d, e, f]
    }

    /// Where its first element lies on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.extents[MAX_RANK - self.rank..]
    }

    /// Elements between neighbours along each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.steps[MAX_RANK - self.rank..]
    }

    /// The part whose index along `dimension` lies in `range`.
    pub fn slice(mut self, dimension: usize, range: Range<usize>) -> Result<Self> {
        require!(
            dimension < self.rank,
            "dimension",
            "must be under {}, not {dimension}",
            self.rank
        );
        let axis = MAX_RANK - self.rank + dimension;
        let extent = self.extents[axis];
        require!(
            range.start <= range.end && range.end <= extent,
            "range",
            "must lie in 0..{extent}, not {range:?}"
        );
        if !range.is_empty() {
            self.address += (range.start * self.steps[axis] * self.dtype.size()) as u64;
        }
        self.extents[axis] = range.len();
        Ok(self)
    }

    /// One entry of the first dimension, such as one expert's matrix.
    pub fn select(self, index: usize) -> Result<Self> {
        let mut entry = self.slice(0, index..index.saturating_add(1))?;
        entry.rank -= 1;
        Ok(entry)
    }

    /// The same elements with the last two dimensions exchanged. A vector becomes a column.
    pub fn transposed(mut self) -> Self {
        self.rank = self.rank.max(2);
        self.extents.swap(1, 2);
        self.steps.swap(1, 2);
        self
    }

    /// The same elements with `count` dimensions of one appended. The result must fit in three.
    pub(crate) fn with_trailing_ones(mut self, count: usize) -> Self {
        debug_assert!(self.rank + count <= MAX_RANK);
        self.rank += count;
        self.extents.rotate_left(count);
        self.steps.rotate_left(count);
        self
    }

    /// A matrix as `batches` matrices that follow each other. They divide its rows.
    pub(crate) fn in_batches(mut self, batches: usize) -> Self {
        self.rank = MAX_RANK;
        self.extents = [batches, self.extents[1] / batches, self.extents[2]];
        self.steps[0] = self.extents[1] * self.steps[1];
        self
    }

    /// The rows of all its matrices as one matrix, if they are evenly spaced.
    pub(crate) fn flattened(mut self) -> Option<Self> {
        let ([batches, rows, columns], [batch_step, row_step, _]) = (self.extents, self.steps());
        let step = if rows > 1 { row_step } else { batch_step };
        (self.rank, self.extents, self.steps[1]) = (2, [1, batches * rows, columns], step);
        (batches == 1 || self.is_empty() || batch_step == rows * step).then_some(self)
    }

    /// The shape as (batches, rows, columns).
    pub(crate) fn extents(&self) -> [usize; MAX_RANK] {
        self.extents
    }

    /// The strides of [`Self::extents`], with zero where there is nowhere to step to. Frameworks
    /// leave arbitrary values there, and zero also broadcasts.
    pub(crate) fn steps(&self) -> [usize; MAX_RANK] {
        std::array::from_fn(|axis| if self.extents[axis] > 1 { self.steps[axis] } else { 0 })
    }

    /// Whether its elements follow each other in row-major order.
    pub(crate) fn is_contiguous(&self) -> bool {
        let [_, rows, columns] = self.extents;
        let dense = [rows * columns, columns, 1];
        self.is_empty()
            || (0..MAX_RANK).all(|axis| self.extents[axis] == 1 || self.steps[axis] == dense[axis])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.extents.contains(&0)
    }

    /// Bytes from the start of the first element to the end of the last.
    pub(crate) fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let last: usize = self.extents.iter().zip(self.steps).map(|(n, step)| (n - 1) * step).sum();
        (last + 1) * self.dtype.size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(shape: &[usize], strides: Option<&[usize]>) -> Result<TensorView<'static>> {
        TensorView::new(DeviceId::Imaginary, 4096, DType::Bf16, shape, strides)
    }

    #[test]
    fn slices_move_the_address_and_keep_the_strides() {
        let part = view(&[4, 6, 8], None).unwrap().slice(1, 2..5).unwrap().select(3).unwrap();
        assert_eq!((part.shape(), part.strides()), (&[3, 8][..], &[8, 1][..]));
        assert_eq!(part.address, 4096 + 2 * (3 * 48 + 2 * 8));
        assert_eq!(part.span(), 48);
        assert_eq!(part.transposed().strides(), [1, 8]);
    }

    #[test]
    fn a_view_cannot_be_widened_past_its_memory() {
        let whole = view(&[4, 8], None).unwrap();
        assert!(whole.slice(0, 2..5).is_err());
        assert!(whole.slice(2, 0..1).is_err());
        assert!(whole.select(4).is_err());
        assert!(whole.select(usize::MAX).is_err());
    }

    #[test]
    fn sizes_that_would_overflow_are_refused() {
        assert!(view(&[1 << 30, 1 << 30, 1 << 30], None).is_err());
        assert!(view(&[2, 2], Some(&[usize::MAX, 1])).is_err());
        assert!(view(&[1, 1, 1, 1], None).is_err());
    }
}
