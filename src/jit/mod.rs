//! From a variant to a loaded kernel: memory, then disk, then the compiler.

mod builder;
mod kernels;
#[cfg(test)]
mod tests;
mod variant;

pub use self::builder::{Stats, stats};
pub(crate) use self::{
    builder::{Builder, Built, Origin},
    kernels::Kernels,
    variant::Variant,
};
pub(crate) use crate::compiler::Platform;
