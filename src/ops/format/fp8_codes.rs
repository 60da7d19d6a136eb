//! FP8 weights that are packed with their scales, mostly to be decoded for 16-bit activations.

use super::{Element, Format, Layout, Packing, RowScales, WHOLE, packing::DecodeCost};
use crate::{
    DType,
    ops::{SCALE_BLOCK, rules::HALVES},
};

pub(crate) const MXFP8: Format = Format {
    name: "mxfp8",
    scale: DType::Uint8,
    block: [1, 32],
    layout: Layout::Packed(&OF_MXFP8),
    ..ROW
};

const OF_MXFP8: Packing = Packing {
    title: "MXFP8",
    header: "mxfp8",
    scale_types: &[DType::Uint8, DType::E8m0],
    cost: DecodeCost { time: 1.5, ..PACKING.cost },
    ..PACKING
};

/// For Blackwell, whose instruction applies the scales.
const MXFP8_FOR_FP8: Format = Format {
    name: "mxfp8_fp8",
    layout: Layout::Packed(&Packing {
        header: "mxfp8_fp8",
        atom_bytes: 1056,
        decoded: &[],
        suits_scaled_mma: true,
        ..OF_MXFP8
    }),
    ..MXFP8
};

/// With a scale for each row, which may be the same for all.
pub(crate) const ROW: Format = Format {
    name: "w8a16",
    element: Element::Code { bits: 8 },
    scale: DType::Fp32,
    block: [1, WHOLE],
    layout: Layout::Packed(&PACKING),
};
pub(crate) const BLOCK: Format = Format { name: "w8a16_block", block: [SCALE_BLOCK; 2], ..ROW };

pub(super) const ALL: &[Format] = &[MXFP8, MXFP8_FOR_FP8, ROW, BLOCK];

const PACKING: Packing = Packing {
    title: "weight-only FP8",
    header: "w8a16",
    atom_bytes: 1088,
    decoded: &HALVES,
    suits_scaled_mma: false,
    scale_types: &[DType::Fp32, DType::Bf16, DType::Fp16, DType::E8m0, DType::Uint8],
    zero_points: None,
    row_scales: RowScales::None,
    cost: DecodeCost { time: 2.5, token_time: 1.0, registers: 48 },
};
