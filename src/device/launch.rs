//! A launch's geometry and arguments, in terms that no vendor owns.

use std::{ffi::c_void, ptr};

use super::sharing::MAX_RANKS;
use crate::TensorView;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    /// Blocks to a cluster. It divides `blocks`.
    pub cluster: usize,
    /// Blocks along the second and third axes.
    pub layers: [usize; 2],
    /// Whether the kernel waits for the previous one itself, and so may start before that ends.
    pub may_overlap: bool,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, cluster: 1, layers: [1; 2], may_overlap: true }
    }
}

/// The kernels' `View<T>`, and after it what only the emulator reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct RawView {
    pub address: u64,
    pub strides: [u64; 3],
    /// Bytes from the first element to the end of the last.
    pub span: u64,
}

/// The kernels' `Tensor<T>`, and after it what only the emulator reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct RawTensor {
    pub shape: [u64; 3],
    pub view: RawView,
}

/// The kernels' `Peers<T>`, and after it what only the emulator reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct RawPeers {
    /// By rank, and then zeros.
    pub copies: [u64; MAX_RANKS],
    pub rank: u32,
    pub ranks: u32,
    pub own: RawTensor,
}

/// The language's `RawArray`, and after it what only the emulator reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct RawArray {
    pub address: u64,
    pub shape: [u64; 4],
    pub strides: [u64; 4],
    pub alignment: u32,
    pub map_steps: [i32; 2],
    /// The kernel's structure has padding here.
    pub rank: u32,
    pub span: u64,
}

impl From<TensorView<'_>> for RawView {
    fn from(view: TensorView<'_>) -> Self {
        let strides = view.steps().map(|step| step as u64);
        Self { address: view.address, strides, span: view.span() as u64 }
    }
}

impl From<TensorView<'_>> for RawTensor {
    fn from(view: TensorView<'_>) -> Self {
        Self { shape: view.extents().map(|extent| extent as u64), view: view.into() }
    }
}

/// The kernels' `Symmetric`, and after it what only the emulator reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct RawSymmetric {
    /// By rank, and then zeros.
    pub copies: [u64; MAX_RANKS],
    /// The multicast address, or zero.
    pub everywhere: u64,
    pub pitch: u64,
    pub span: u64,
}

impl RawSymmetric {
    /// The same memory from `offset` on.
    pub fn after(self, offset: usize) -> Self {
        let advance = |address| if address == 0 { 0 } else { address + offset as u64 };
        Self {
            copies: self.copies.map(advance),
            everywhere: advance(self.everywhere),
            span: self.span - offset as u64,
            ..self
        }
    }
}

/// A tensor that the copy engine moves in boxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorMap {
    pub address: u64,
    pub element_bytes: usize,
    /// Columns, rows and batches.
    pub extents: [u64; 3],
    /// Bytes between rows and between batches.
    pub pitches: [u64; 2],
    pub box_row_bytes: usize,
    pub box_rows: usize,
    pub box_batches: usize,
    /// In shared memory, by a pattern as wide as a box row, which is then 32, 64 or 128 bytes.
    pub is_swizzled: bool,
    /// Whether the bytes are four-bit codes, of which each 8 bytes get 16 in shared memory.
    pub pads_codes: bool,
}

impl TensorMap {
    /// `view` is not empty, and its rows are contiguous and 16-byte aligned.
    pub fn new(view: &TensorView<'_>, box_rows: usize, box_row_bytes: usize) -> Self {
        let element_bytes = view.dtype().size();
        let [batches, rows, columns] = view.extents();
        let [batch_step, row_step, _] = view.steps();
        // A dimension of one is never stepped along, but the driver still checks its pitch.
        let pitch = |extent, step| if extent > 1 { step * element_bytes } else { 16 };
        Self {
            address: view.address,
            element_bytes,
            extents: [columns, rows, batches].map(|extent| extent as u64),
            pitches: [pitch(rows, row_step), pitch(batches, batch_step)].map(|pitch| pitch as u64),
            box_row_bytes,
            box_rows,
            box_batches: 1,
            is_swizzled: true,
            pads_codes: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Argument {
    Int32(i32),
    Int64(i64),
    Fp32(f32),
    View(RawView),
    Tensor(RawTensor),
    Peers(RawPeers),
    Array(RawArray),
    Symmetric(RawSymmetric),
    /// `None` for a map that this launch does not use.
    TensorMap(Option<TensorMap>),
}

impl Argument {
    /// A view for a kernel that takes its elements as units of `bytes`, which divides their size.
    pub fn units_of(view: TensorView<'_>, bytes: usize) -> Self {
        let strides = view.steps().map(|step| (step * view.dtype().size() / bytes) as u64);
        Self::View(RawView { address: view.address, strides, span: view.span() as u64 })
    }

    /// Where a driver reads it from. A tensor map has to be encoded first.
    pub fn pointer(&self) -> Option<*mut c_void> {
        self.place().map(|(pointer, _)| pointer)
    }

    /// The same, with the size of the kernel's parameter.
    pub fn place(&self) -> Option<(*mut c_void, usize)> {
        fn of<T>(value: &T, hidden_bytes: usize) -> Option<(*mut c_void, usize)> {
            Some((ptr::from_ref(value) as *mut c_void, size_of::<T>() - hidden_bytes))
        }
        const SPAN: usize = size_of::<u64>();
        match self {
            Self::Int32(value) => of(value, 0),
            Self::Int64(value) => of(value, 0),
            Self::Fp32(value) => of(value, 0),
            Self::View(view) => of(view, SPAN),
            Self::Tensor(tensor) => of(tensor, SPAN),
            Self::Peers(peers) => of(peers, SPAN),
            Self::Array(array) => of(array, SPAN),
            Self::Symmetric(all) => of(all, SPAN),
            Self::TensorMap(_) => None,
        }
    }
}

impl From<usize> for Argument {
    /// Views bound every count by 2^30.
    fn from(count: usize) -> Self {
        debug_assert!(i32::try_from(count).is_ok());
        Self::Int32(count as i32)
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Fp32(number)
    }
}

impl From<RawView> for Argument {
    fn from(view: RawView) -> Self {
        Self::View(view)
    }
}

impl From<RawSymmetric> for Argument {
    fn from(all: RawSymmetric) -> Self {
        Self::Symmetric(all)
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::Int32(flag.into())
    }
}

impl From<TensorView<'_>> for Argument {
    fn from(view: TensorView<'_>) -> Self {
        Self::View(view.into())
    }
}

impl From<Option<TensorView<'_>>> for Argument {
    fn from(view: Option<TensorView<'_>>) -> Self {
        view.map_or(Self::View(RawView::default()), Self::from)
    }
}
