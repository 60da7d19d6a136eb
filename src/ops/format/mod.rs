//! The formats of weights. Each has a header in `templates/formats/`.

pub(crate) mod fp8_codes;
pub(crate) mod int4;
pub mod mxfp4;
pub(crate) mod nvfp4;
pub mod packed;
mod packing;
mod unpacked;

use std::hash::{Hash, Hasher};

pub(crate) use self::{
    packing::{Packing, RowScales},
    unpacked::INTERLEAVE,
};
use crate::{DType, Target, TensorView, device::TensorMap, template::Value};

/// Where scales of one shape suit several, the first counts.
pub(crate) const UNPACKED: &[Format] =
    &[Format::UNSCALED, Format::BLOCK, Format::TENSOR, Format::ROW, Format::ROW_BLOCK];

pub(crate) fn all() -> impl Iterator<Item = &'static Format> + Clone {
    [UNPACKED, mxfp4::ALL, nvfp4::ALL, int4::ALL, fp8_codes::ALL].into_iter().flatten()
}

/// A side of a scale block that covers the whole matrix.
pub(crate) const WHOLE: usize = usize::MAX;
/// A pipeline stage holds so many bytes of each row of activations: one swizzle pattern.
pub(crate) const STAGE_ROW_BYTES: usize = 128;

/// How a matrix of weights is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    /// As manifests and [`Packed`](packed::Packed) name it.
    pub name: &'static str,
    pub element: Element,
    /// The usual type of a scale. uint8 is e8m0, and int32 holds four of those.
    pub scale: DType,
    /// The rows and the columns that share a scale.
    pub block: [usize; 2],
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    /// The activations' 16-bit type, without scales.
    Half,
    /// The target's FP8.
    Fp8,
    /// Codes of so many bits, which the format's header decodes.
    Code { bits: usize },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    /// Rows as checkpoints have them, with the scales in a tensor of their own.
    Rows,
    /// The same, but each [`INTERLEAVE`] rows are followed by as many of another matrix.
    Interleaved,
    /// Codes and scales together, in the order in which lanes read them.
    Packed(&'static Packing),
}

impl Format {
    pub fn packing(&self) -> Option<&'static Packing> {
        match self.layout {
            Layout::Packed(packing) => Some(packing),
            Layout::Rows | Layout::Interleaved => None,
        }
    }

    pub fn is_packed(&self) -> bool {
        self.packing().is_some()
    }

    pub fn is_interleaved(&self) -> bool {
        matches!(self.layout, Layout::Interleaved)
    }

    /// How many rows share a scale, if the main loop must apply one along K.
    pub fn rows_of_k_scale(&self) -> Option<usize> {
        (!self.is_packed() && self.block[1] != WHOLE).then_some(self.block[0])
    }

    /// Whether the epilogue applies a scale for each output channel.
    pub fn has_channel_scales(&self) -> bool {
        self.packing().map_or(self.block == [1, WHOLE], |it| it.row_scales != RowScales::None)
    }

    /// Whether its codes are decoded to FP8, which only WGMMA takes from registers.
    pub fn decodes_to_fp8(&self) -> bool {
        self.packing().is_some_and(|packing| packing.decoded == [DType::E4m3fn])
    }

    /// The format in which `target` multiplies the same checkpoint by FP8 activations.
    pub fn for_fp8(&self, target: Target) -> Option<Self> {
        let Some(packing) = self.packing() else {
            return Some(*self).filter(|it| it.element == Element::Fp8);
        };
        let is_sibling = |it: &&Self| {
            it.block == self.block && it.packing().is_some_and(|it| it.title == packing.title)
        };
        let suits = |it: &Self| it.packing().is_some_and(|it| it.suits_scaled_mma);
        let mut siblings = all().filter(is_sibling).copied();
        match target {
            Target::Sm90a => siblings.find(Self::decodes_to_fp8),
            Target::Sm100a | Target::Sm103 => siblings.find(suits),
            Target::Gfx950 | Target::Sm120 | Target::Sm121 => {
                siblings.find(|it| suits(it) && !it.is_for_tcgen05())
            }
            Target::Gfx942 | Target::Sm89 => None,
        }
    }

    /// Whether it has no decoder, as only tcgen05 reads it.
    pub fn is_for_tcgen05(&self) -> bool {
        self.packing().is_some_and(|packing| packing.decoded.is_empty())
    }

    /// Whether its 16-bit activations are rounded to NVFP4 on their way.
    pub fn takes_fp4(&self) -> bool {
        self.packing().is_some_and(|it| it.decoded.is_empty() && !it.suits_scaled_mma)
    }

    /// Whether the copy engine gives each of its codes a byte's room, beside FP8 activations.
    pub fn is_padded_on(&self, target: Target) -> bool {
        target.has_tcgen05() && self.element == (Element::Code { bits: 4 }) && !self.takes_fp4()
    }

    /// Those of formats/parameters.toml.
    pub fn settings(&self) -> Vec<(&'static str, Value)> {
        let mut settings =
            vec![("B_SCALES", self.packing().map_or(self.name, |it| it.header).into())];
        if let Some(has_them) = self.packing().and_then(|it| it.zero_points) {
            settings
                .extend([("B_GROUP", self.block[1].into()), ("B_ZERO_POINTS", has_them.into())]);
        }
        settings
    }

    /// The type of the tensor of scales that a kernel is given, or fp32 without one.
    pub fn scale_argument(&self) -> DType {
        if self.is_packed() { DType::Fp32 } else { self.scale }
    }

    /// The last two dimensions of a matrix's scales.
    pub fn blocks(&self, [n, k]: [usize; 2]) -> [usize; 2] {
        [n.div_ceil(self.block[0]), k.div_ceil(self.block[1])]
    }

    /// The columns of a pipeline stage, beside `activations`.
    pub fn block_k(&self, activations: DType) -> usize {
        if self.takes_fp4() { 2 * STAGE_ROW_BYTES } else { STAGE_ROW_BYTES / activations.size() }
    }

    /// What one row takes of such a stage.
    pub fn stage_row_bytes(&self, activations: DType) -> usize {
        let block_k = self.block_k(activations);
        self.packing().map_or(STAGE_ROW_BYTES, |packing| packing.row_bytes(block_k))
    }

    /// The pieces in which a stage holds a matrix: its slices of packed weights, or else one.
    pub fn stage_slices(&self, activations: DType) -> usize {
        if self.is_packed() { self.block_k(activations) / packing::ATOM_K } else { 1 }
    }

    /// For copying `rows` of `stored` into a stage.
    pub fn tensor_map(&self, stored: &TensorView<'_>, rows: usize, target: Target) -> TensorMap {
        match self.layout {
            Layout::Rows => TensorMap::new(stored, rows, STAGE_ROW_BYTES),
            Layout::Interleaved => unpacked::interleaved_map(stored, rows),
            Layout::Packed(packing) if self.is_padded_on(target) => {
                packing.padding_map(stored, rows)
            }
            Layout::Packed(packing) => {
                // tcgen05 takes the codes alone, which come first.
                let copied = match self.element {
                    Element::Code { bits } if target.has_tcgen05() => packing::code_bytes(bits),
                    _ => packing.atom_bytes,
                };
                packing.tensor_map(stored, rows, copied)
            }
        }
    }

    /// A tensor-parallel share is widened to multiples of this, so that it cuts no scale block.
    pub fn shard_block(&self) -> usize {
        if self.block[1] == WHOLE { 1 } else { self.block[1] }
    }

    /// The channels of a share are a multiple of this, before it is widened.
    pub fn shard_unit(&self) -> usize {
        match self.element {
            // A share that is not widened must suit a GEMM as it is.
            _ if self.shard_block() == 1 => 8,
            Element::Code { bits } => 8 / bits,
            _ => 1,
        }
    }

    /// The name implies the rest.
    fn key(&self) -> (&'static str, DType, bool) {
        (self.name, self.scale, self.is_interleaved())
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Format {}

impl Hash for Format {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
