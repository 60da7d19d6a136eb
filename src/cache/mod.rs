//! Compiled kernels, kept by the hash of their source.

mod disk;
mod entry;
mod id;

pub(crate) use self::{
    disk::Disk,
    entry::{Description, Entry},
    id::Id,
};
