//! Four-bit floats with an e4m3 scale for each 16, and an fp32 one for the matrix.

use super::{Element, Format, Layout, Packing, RowScales, packing::DecodeCost};
use crate::{DType, ops::rules::HALVES};

pub(crate) const FORMAT: Format = Format {
    name: "nvfp4",
    element: Element::Code { bits: 4 },
    scale: DType::E4m3fn,
    block: [1, 16],
    layout: Layout::Packed(&PACKING),
};

const PACKING: Packing = Packing {
    title: "NVFP4",
    header: "nvfp4",
    atom_bytes: 576,
    decoded: &HALVES,
    suits_scaled_mma: false,
    scale_types: &[DType::E4m3fn, DType::Uint8],
    zero_points: None,
    row_scales: RowScales::Given,
    cost: DecodeCost { time: 1.05, token_time: 1.0, registers: 32 },
};

/// For Blackwell, which multiplies it by activations of the same format.
pub(crate) const FOR_FP4: Format = Format {
    name: "nvfp4_fp4",
    layout: Layout::Packed(&Packing { header: "nvfp4_fp4", decoded: &[], ..PACKING }),
    ..FORMAT
};

pub(super) const ALL: &[Format] = &[FORMAT, FOR_FP4];
