//! Compiled kernels, kept by the hash of their source: in a folder, in bundles, or far away.

pub(crate) mod bundle;
mod disk;
mod entry;
mod evict;
mod id;
mod layer;
mod lock;
pub(crate) mod remote;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    bundle::Bundle,
    disk::{Disk, Listed, Maker, partial_file},
    entry::{Description, Entry},
    id::Id,
    layer::Layer,
    lock::Turn,
    remote::Remote,
};
use crate::{platform::Platform, template::Bound};

/// A kernel that is being looked for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub id: &'a Id,
    pub bound: &'a Bound<'a>,
    pub platform: Platform,
    /// Binaries that the driver has refused.
    pub refused: &'a [Vec<u8>],
}

impl Wanted<'_> {
    /// Whether `entry` is this kernel, in all that the driver will be told.
    pub fn is_met_by(&self, entry: &Entry) -> bool {
        let made = &entry.description;
        made.id == *self.id
            && made.kernel == self.bound.template.name()
            && (made.dynamic_shared_bytes == self.bound.shared_bytes()
                || self.bound.template.header.is_plain())
            && self.platform.loads(made.min_driver)
            && !self.refused.contains(&entry.binary)
    }
}
