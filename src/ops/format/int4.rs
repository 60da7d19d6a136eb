//! Four-bit integers with a scale, and perhaps a zero point, for each group of 32, 64 or 128.

use super::{
    Element, Format, Layout, Packing, RowScales,
    packing::{ATOM_K, ATOM_ROWS, DecodeCost},
};
use crate::{
    DType,
    ops::rules::{FLOATS, HALVES},
};

pub(super) const ALL: &[Format] = &[
    format("int4_g32", 32, &for_halves(32, false)),
    format("int4_g64", 64, &for_halves(64, false)),
    format("int4_g128", 128, &for_halves(128, false)),
    format("int4_g32_zp", 32, &for_halves(32, true)),
    format("int4_g64_zp", 64, &for_halves(64, true)),
    format("int4_g128_zp", 128, &for_halves(128, true)),
    format("int4_g32_fp8", 32, &for_fp8(32)),
    format("int4_g64_fp8", 64, &for_fp8(64)),
    format("int4_g128_fp8", 128, &for_fp8(128)),
];

/// The one for 16-bit activations, if groups of that size have one.
pub(crate) fn in_groups_of(group: usize, has_zero_points: bool) -> Option<Format> {
    let has_room = |it: &Packing| it.zero_points == Some(has_zero_points);
    ALL.iter().copied().find(|it| it.block[1] == group && it.packing().is_some_and(has_room))
}

const fn format(name: &'static str, group: usize, packing: &'static Packing) -> Format {
    let (element, layout) = (Element::Code { bits: 4 }, Layout::Packed(packing));
    Format { name, element, scale: DType::Bf16, block: [1, group], layout }
}

const fn atom_bytes(group: usize, bytes_of_a_scale: usize) -> usize {
    ATOM_ROWS * (ATOM_K / 2 + ATOM_K.div_ceil(group) * bytes_of_a_scale)
}

const fn for_halves(group: usize, has_zero_points: bool) -> Packing {
    Packing {
        title: "int4",
        header: "int4",
        atom_bytes: atom_bytes(group, 2 + has_zero_points as usize),
        decoded: &HALVES,
        suits_scaled_mma: false,
        scale_types: &FLOATS,
        zero_points: Some(has_zero_points),
        row_scales: RowScales::None,
        cost: DecodeCost { time: 1.1, token_time: 1.0, registers: 32 },
    }
}

/// Each group's sums are scaled apart, so small groups take longer.
const fn for_fp8(group: usize) -> Packing {
    let token_time = 1.0 + 0.6 * (128 / group) as f32;
    Packing {
        header: "int4_fp8",
        atom_bytes: atom_bytes(group, 4),
        decoded: &[DType::E4m3fn],
        scale_types: &HALVES,
        cost: DecodeCost { time: 2.0, token_time, registers: 48 },
        ..for_halves(group, true)
    }
}
