//! A bump allocator over a caller's workspace.

use std::fmt;

use crate::{
    DType, Operand, Result, TensorView,
    error::require,
    ops::{ROW_ALIGNMENT, SCALE_BLOCK, Work, padded_pitch, rules::Checked},
    view::DeviceId,
};

/// Whole cache lines.
const ALIGNMENT: usize = 128;

/// Hands out consecutive pieces. Sizing a workspace is allocating in one that starts at address 0.
#[derive(Debug)]
pub(super) struct Arena {
    device: DeviceId,
    base: u64,
    used: usize,
    peak: usize,
    room: usize,
}

impl Arena {
    pub fn new(device: DeviceId, base: u64) -> Self {
        Self { device, base, used: 0, peak: 0, room: usize::MAX }
    }

    /// For a caller's `workspace`, which must lie apart from the other tensors that a call has `used`.
    pub fn of(work: &Work, workspace: TensorView<'_>, used: Vec<Checked<'_>>) -> Result<Self> {
        let workspace = work.check("workspace", workspace)?.of_type(&[DType::Uint8])?;
        workspace.of_rank(&["bytes"])?.with_contiguous_rows()?.apart_from(used)?;
        require!(
            workspace.address.is_multiple_of(ROW_ALIGNMENT as u64),
            "workspace",
            "must start at a multiple of {ROW_ALIGNMENT} bytes, not at {:#x}",
            workspace.address
        );
        Ok(Self { room: workspace.span(), ..Self::new(workspace.device, workspace.address) })
    }

    /// Whether all that has been allocated for `call` lies inside the workspace.
    pub fn check_room(&self, call: fmt::Arguments<'_>) -> Result<()> {
        let Self { peak, room, .. } = self;
        require!(peak <= room, "workspace", "must have {peak} bytes for {call}, not {room}");
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.peak
    }

    /// What `allocate` takes is reused by whatever is allocated afterwards.
    pub fn scoped<T>(&mut self, allocate: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let used = self.used;
        let pieces = allocate(self);
        self.used = used;
        pieces
    }

    /// What is allocated next does not overlap `piece`, whose scope has ended.
    pub fn skip_past(&mut self, piece: TensorView<'_>) {
        self.used = self.used.max((piece.address - self.base) as usize + piece.span());
    }

    pub fn dense(&mut self, dtype: DType, shape: &[usize]) -> Result<TensorView<'static>> {
        self.piece(dtype, shape, None)
    }

    /// A matrix whose rows are padded to 16 bytes.
    pub fn matrix(
        &mut self,
        dtype: DType,
        rows: usize,
        columns: usize,
    ) -> Result<TensorView<'static>> {
        self.piece(dtype, &[rows, columns], Some(&[padded_pitch(dtype, columns), 1]))
    }

    /// A padded matrix, with column-major block scales if it is FP8.
    pub fn operand(
        &mut self,
        dtype: DType,
        rows: usize,
        columns: usize,
    ) -> Result<Operand<'static>> {
        let values = self.matrix(dtype, rows, columns)?;
        if !dtype.is_fp8() {
            return Ok(values.into());
        }
        let scales = self.matrix(DType::Fp32, columns.div_ceil(SCALE_BLOCK), rows)?;
        Ok(Operand::scaled(values, scales.transposed()))
    }

    fn piece(
        &mut self,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<TensorView<'static>> {
        let start = self.used.next_multiple_of(ALIGNMENT);
        let view = TensorView::new(self.device, self.base + start as u64, dtype, shape, strides)?;
        self.used = start + view.span();
        self.peak = self.peak.max(self.used);
        Ok(view)
    }
}
