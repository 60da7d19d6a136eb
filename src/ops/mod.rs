//! The operations. Each checks its arguments, plans without touching a device, then launches.

mod all_to_all;
mod bias;
pub mod collective;
pub mod engram;
pub mod ep;
mod execute;
pub(crate) mod format;
pub(crate) mod gemm;
pub mod moe;
mod operand;
pub(crate) mod pack;
pub(crate) mod recent;
mod rules;
mod signal;
mod work;

pub(crate) use self::rules::{MAX_EXPERTS, MAX_TOP_K};
pub(crate) use self::work::Work;
pub(crate) use self::{format::Format, operand::Scaling};
pub use self::{
    format::{mxfp4, packed},
    moe::scatter::quantize,
    operand::Operand,
    pack::{pack, to_fnuz},
};

use crate::DType;

/// Kernels index each dimension with 32 bits and need room to round up.
const MAX_EXTENT: usize = 1 << 30;

/// Channels that share one scale in the block-scaled format.
pub(crate) const SCALE_BLOCK: usize = 128;

/// The alignment of rows that are moved by wide accesses or by the copy engine.
pub(crate) const ROW_ALIGNMENT: usize = 16;

/// Elements between the rows of a padded matrix of `columns`: the next multiple of 16 bytes.
pub fn padded_pitch(dtype: DType, columns: usize) -> usize {
    columns.saturating_add(ROW_ALIGNMENT / dtype.size() - 1) & !(ROW_ALIGNMENT / dtype.size() - 1)
}
