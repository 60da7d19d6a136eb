//! Memory that several ranks map, whether they are threads or processes.

use std::{io, os::fd::OwnedFd};

use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::{Error, Result};

/// The most ranks that map each other's memory. Kernels have a constant of the same name.
pub(crate) const MAX_RANKS: usize = 16;

pub(crate) const HOST_WORDS: usize = 512;

/// What lets another rank map some memory.
#[derive(Debug, Default)]
pub(crate) struct Ticket {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

pub(crate) fn host_failure(error: impl Into<io::Error>) -> Error {
    Error::Device { call: "mmap", message: error.into().to_string() }
}

impl Ticket {
    /// For zeros in host memory: a file that has no name.
    pub fn on_host(bytes: usize) -> Result<Self> {
        let file = memfd_create("warpsmith", MemfdFlags::CLOEXEC).map_err(host_failure)?;
        ftruncate(&file, bytes as u64).map_err(host_failure)?;
        Ok(file.into())
    }

    pub fn map_on_host(&self, bytes: usize) -> Result<MmapMut> {
        // SAFETY: the memory is only ever reached by its address, as a device's is.
        unsafe { MmapOptions::new().len(bytes).map_mut(self.descriptor()?) }.map_err(host_failure)
    }

    pub(super) fn descriptor(&self) -> Result<&OwnedFd> {
        self.descriptor.as_ref().ok_or_else(|| {
            Error::Unavailable(
                "another rank's memory did not arrive; too many files may be open".into(),
            )
        })
    }
}

impl From<OwnedFd> for Ticket {
    fn from(descriptor: OwnedFd) -> Self {
        Self { bytes: Vec::new(), descriptor: Some(descriptor) }
    }
}

/// Runs a function when it is dropped.
pub(crate) struct Release(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Release {
    pub(super) fn new(release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(release)))
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

/// An address that is valid until this is dropped, which waits for the device.
pub(crate) struct Mapping {
    pub address: u64,
    /// Run in this order.
    _releases: Vec<Release>,
}

impl Mapping {
    pub(super) fn new(address: u64, releases: impl Into<Vec<Release>>) -> Self {
        Self { address, _releases: releases.into() }
    }
}

/// What the ranks must know of each other's devices.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Link {
    /// The same for ranks whose kernels compete for one GPU's multiprocessors.
    pub gpu: Option<String>,
    /// Shared memory comes in multiples of this.
    pub page_bytes: usize,
    pub has_multicast: bool,
}

/// Binds this rank's copy, given by its address, once all ranks have joined.
pub(crate) type Binder = Box<dyn FnOnce(u64) -> Result<Mapping>>;

/// Sizes are whole pages, and a ticket comes from the same kind of device for the same size.
pub(crate) trait Sharing {
    fn link(&self) -> Result<Link>;

    /// Memory that `is_coherent` is kept out of caches that other GPUs cannot see into. HIP promises
    /// nothing of any other memory that passes between running kernels.
    fn create_shared(&self, bytes: usize, is_coherent: bool) -> Result<(Mapping, Ticket)>;
    fn map_shared(&self, ticket: &Ticket, bytes: usize) -> Result<Mapping>;

    /// What the size of memory that is to have a multicast address must be a multiple of.
    fn multicast_page_bytes(&self, _ranks: usize, _bytes: usize) -> Result<usize> {
        Err(no_multicast())
    }

    /// One rank makes the object that stands for all copies, and every rank joins it.
    fn create_multicast(&self, _ranks: usize, _bytes: usize) -> Result<Ticket> {
        Err(no_multicast())
    }
    fn join_multicast(&self, _ticket: &Ticket, _bytes: usize) -> Result<Binder> {
        Err(no_multicast())
    }

    /// Lets kernels reach host memory that ranks share.
    fn register(&self, mut memory: MmapMut) -> Result<Mapping> {
        Ok(Mapping::new(memory.as_mut_ptr() as u64, [Release::new(move || drop(memory))]))
    }

    /// [`HOST_WORDS`] of 64 bits in host memory, which have the same address on the device.
    fn host_words(&self) -> Result<Mapping>;
}

fn no_multicast() -> Error {
    Error::Unavailable("this device has no multicast".into())
}
