//! Room for a split of K through memory: templates/gemm/warp/split_k.cuh.

use super::{shape::Shape, tiling::Tiling};
use crate::{DType, Result, TensorView};

/// Higher tiles are enough to fill a device.
const MAX_ROWS: usize = 64;
const COUNTS: [usize; 13] = [1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32];

/// The fp32 sums that a dense GEMM of so many rows can use. It is a tile's for each block of a
/// large device.
pub(crate) fn partial_sums(rows: usize) -> usize {
    rows.min(16) * (80 << 10)
}

/// Those that a layer gives its gate and its shared experts, for routed experts of these sizes and
/// this type. They lie where the routed rows will, so that the workspace stays near the size of those.
pub(crate) fn sums_in_layer(
    [tokens, top_k]: [usize; 2],
    [hidden, intermediate]: [usize; 2],
    dtype: DType,
) -> [usize; 2] {
    let (result, operands) = (2 * hidden, (hidden + intermediate) * dtype.size());
    // The gate's tokens may take one row of results.
    [top_k.saturating_sub(1) * result, top_k * (operands + result)]
        .map(|bytes| (tokens.min(16) * bytes / DType::Fp32.size()).min(partial_sums(tokens)))
}

impl Tiling {
    /// Whether its variant can split K through memory.
    pub(super) fn may_have_parts(&self, shape: &Shape) -> bool {
        shape.has_partials && self.rows <= MAX_ROWS
    }

    /// The counts of parts that there is room for. A split leaves no more than half of a device idle
    /// if it can, as so many SMs are needed to saturate its memory.
    pub(super) fn counts_of_parts(
        &self,
        shape: &Shape,
        rows: usize,
    ) -> impl Iterator<Item = usize> + Clone + use<> {
        let mut counts = &COUNTS[..1];
        if self.may_have_parts(shape) {
            let fitting = partial_sums(rows) / (rows * self.partials_pitch(shape)).max(1);
            let end = COUNTS.partition_point(|&it| it <= fitting.min(shape.k_blocks() / 2)).max(1);
            let too_few = COUNTS.partition_point(|&it| !self.fills_half(shape, rows, it));
            counts = &COUNTS[too_few.min(end - 1)..end];
        }
        counts.iter().copied()
    }

    /// With no more parts than `room` sums allow. The variant stays the same.
    pub(crate) fn within(self, shape: &Shape, rows: usize, room: usize) -> Self {
        let fitting = room / (rows * self.partials_pitch(shape)).max(1);
        Self { parts: self.parts.min(fitting).max(1), ..self }
    }

    pub(super) fn fills_half(&self, shape: &Shape, rows: usize, parts: usize) -> bool {
        2 * rows.div_ceil(self.rows) * shape.n.div_ceil(self.columns) * parts
            >= shape.target.nominal_sms()
    }

    /// Those to memory, one after another. A thread has 64 sums in flight, and a wave an atom or more.
    pub(crate) fn trips_to_add_parts(&self, shape: &Shape) -> usize {
        let threads = 256.min(4 * self.columns);
        if self.parts > 1 {
            (self.parts * self.accumulators(shape)).div_ceil(64 * threads)
        } else {
            0
        }
    }

    /// `room` as the kernel indexes it.
    pub(super) fn partials<'a>(
        &self,
        shape: &Shape,
        rows: usize,
        room: TensorView<'a>,
    ) -> Result<TensorView<'a>> {
        let extents = [self.parts, rows, self.partials_pitch(shape)];
        let used = room.slice(0, 0..extents.iter().product())?;
        TensorView::new(used.device, used.address, DType::Fp32, &extents, None)
    }

    fn partials_pitch(&self, shape: &Shape) -> usize {
        shape.n.next_multiple_of(self.columns) * shape.matrices()
    }
}
