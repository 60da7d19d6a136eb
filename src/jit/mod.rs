//! From a variant to a loaded kernel: memory, bundles, disk, the remote, then the compiler.

mod budget;
mod builder;
mod choice;
mod kernels;
mod miss;
mod record;
pub(crate) mod settings;
mod stats;
#[cfg(test)]
mod tests;
pub(crate) mod tune;
mod variant;

pub use self::stats::{Stats, stats};
pub(crate) use self::{
    budget::BUDGET,
    builder::{Builder, Built, Origin, identify},
    choice::Occasion,
    kernels::Kernels,
    settings::{OnMiss, Settings},
    variant::Variant,
};
