//! What is particular to a packed format.
//!
//! A packed matrix is its slices along K, one after another. A slice is a column of atoms, and an
//! atom holds the codes and the scales of 16 rows by 64 columns, which is what a warp decodes at once.

use crate::{DType, TensorView, device::TensorMap};

/// As in include/format.cuh.
pub(super) const ATOM_ROWS: usize = 16;
pub(super) const ATOM_K: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    /// For messages.
    pub title: &'static str,
    /// Its name in templates/formats/.
    pub header: &'static str,
    /// The size of the header's `Atom`.
    pub atom_bytes: usize,
    /// What its codes can decode to, and so the types of the activations.
    pub decoded: &'static [DType],
    /// Whether block-scaled matrix instructions can also multiply it by FP8.
    pub suits_scaled_mma: bool,
    /// Those in which a checkpoint may have its block scales.
    pub scale_types: &'static [DType],
    /// For integer codes, whether it has room for zero points.
    pub zero_points: Option<bool>,
    pub row_scales: RowScales,
    pub cost: DecodeCost,
}

/// The fp32 scales that the epilogue applies, beside those in the atoms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowScales {
    None,
    /// The checkpoint has them.
    Given,
    /// Packing works them out.
    Derived,
}

/// What decoding in registers costs the WGMMA loop. Times are multiples of MXFP4's, which the cost
/// model is fitted to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DecodeCost {
    /// For a stage's weights.
    pub time: f32,
    /// For each token that they are multiplied by.
    pub token_time: f32,
    /// For codes and decoded operands, when each thread has two MMA tiles.
    pub registers: usize,
}

impl Packing {
    pub(super) fn row_bytes(&self, k: usize) -> usize {
        k / ATOM_K * self.atom_bytes / ATOM_ROWS
    }

    /// An atom is a row of the map, and a slice of any matrix is a batch. A box has at most 256
    /// elements across, so they are words or double words.
    pub(super) fn tensor_map(&self, packed: &TensorView<'_>, tile_rows: usize) -> TensorMap {
        let ([groups, slices, bytes], atom) = (packed.extents(), self.atom_bytes);
        let element_bytes = if atom > 1024 { 8 } else { 4 };
        TensorMap {
            address: packed.address,
            element_bytes,
            extents: [atom / element_bytes, bytes / atom, groups * slices].map(|it| it as u64),
            pitches: [atom, bytes].map(|pitch| pitch as u64),
            box_row_bytes: atom,
            box_rows: tile_rows / ATOM_ROWS,
            box_batches: 1,
            is_swizzled: false,
        }
    }
}
