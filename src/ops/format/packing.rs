//! What is particular to a packed format.
//!
//! A packed matrix is its slices along K, one after another. A slice is a column of atoms, and an
//! atom holds the codes and the scales of 16 rows by 64 columns, which is what a warp decodes at once.

use crate::{DType, TensorView, device::TensorMap, ops::rules::HALVES};

/// As in include/format.cuh.
pub(super) const ATOM_ROWS: usize = 16;
pub(super) const ATOM_K: usize = 64;

/// Of an atom.
pub(super) const fn code_bytes(bits: usize) -> usize {
    ATOM_ROWS * ATOM_K * bits / 8
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    /// For messages.
    pub title: &'static str,
    /// Its name in templates/formats/.
    pub header: &'static str,
    /// The size of the header's `Atom`.
    pub atom_bytes: usize,
    /// What its codes can decode to, and so the types of the activations. With none, tcgen05 takes
    /// them as they are: beside FP8 if it `suits_scaled_mma`, and else beside NVFP4.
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
    /// The usual types of its activations.
    pub fn activations(&self) -> &'static [DType] {
        match self.decoded {
            [] if self.suits_scaled_mma => &[DType::E4m3fn],
            [] => &HALVES,
            decoded => decoded,
        }
    }

    pub(super) fn row_bytes(&self, k: usize) -> usize {
        k / ATOM_K * self.atom_bytes / ATOM_ROWS
    }

    /// An atom is a row of the map, and a slice of any matrix is a batch. A box has at most 256
    /// elements across, so they are words or double words.
    pub(super) fn tensor_map(
        &self,
        packed: &TensorView<'_>,
        tile_rows: usize,
        copied: usize,
    ) -> TensorMap {
        let ([groups, slices, bytes], atom) = (packed.extents(), self.atom_bytes);
        let element_bytes = if atom > 1024 { 8 } else { 4 };
        TensorMap {
            address: packed.address,
            element_bytes,
            extents: [copied / element_bytes, bytes / atom, groups * slices].map(|it| it as u64),
            pitches: [atom, bytes].map(|pitch| pitch as u64),
            box_row_bytes: copied,
            box_rows: tile_rows / ATOM_ROWS,
            box_batches: 1,
            is_swizzled: false,
            pads_codes: false,
        }
    }

    /// A box that is padded is 128 codes across, which is a core matrix. An atom is a batch of them.
    pub(super) fn padding_map(&self, packed: &TensorView<'_>, tile_rows: usize) -> TensorMap {
        const CORE_BYTES: usize = 64;
        let (cores, atoms) = (code_bytes(4) / CORE_BYTES, packed.span() / self.atom_bytes);
        TensorMap {
            address: packed.address,
            element_bytes: 1,
            extents: [CORE_BYTES, cores, atoms].map(|it| it as u64),
            pitches: [CORE_BYTES, self.atom_bytes].map(|pitch| pitch as u64),
            box_row_bytes: CORE_BYTES,
            box_rows: cores,
            box_batches: tile_rows / ATOM_ROWS,
            is_swizzled: false,
            pads_codes: true,
        }
    }
}
