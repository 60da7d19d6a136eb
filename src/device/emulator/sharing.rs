//! Memory for several emulated ranks: a file in memory, which other processes can map too.

use std::io;

use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::Emulator;
use crate::{
    Error, Result,
    device::sharing::{Binder, Link, Mapping, Release, Sharing, Ticket},
};

fn failure(error: impl Into<io::Error>) -> Error {
    Error::Device { call: "mmap", message: error.into().to_string() }
}

fn mapping(memory: io::Result<MmapMut>) -> Result<Mapping> {
    let mut memory = memory.map_err(failure)?;
    Ok(Mapping::new(memory.as_mut_ptr() as u64, [Release::new(move || drop(memory))]))
}

impl Sharing for Emulator {
    fn link(&self) -> Result<Link> {
        // Each launch runs on a machine of its own.
        let has_multicast = self.facts.platform.target.has_multicast();
        Ok(Link { gpu: None, page_bytes: 4096, has_multicast })
    }

    fn create_shared(&self, bytes: usize, _: bool) -> Result<(Mapping, Ticket)> {
        let file = memfd_create("warpsmith", MemfdFlags::CLOEXEC).map_err(failure)?;
        ftruncate(&file, bytes as u64).map_err(failure)?;
        let ticket = file.into();
        Ok((self.map_shared(&ticket, bytes)?, ticket))
    }

    fn map_shared(&self, ticket: &Ticket, bytes: usize) -> Result<Mapping> {
        // SAFETY: the memory is only ever reached by its address, as a device's is.
        mapping(unsafe { MmapOptions::new().len(bytes).map_mut(ticket.descriptor()?) })
    }

    fn create_multicast(&self, _: usize, _: usize) -> Result<Ticket> {
        Ok(Ticket::default())
    }

    /// Only the addresses are used: a launch tells the emulator which copies they stand for.
    fn join_multicast(&self, _: &Ticket, bytes: usize) -> Result<Binder> {
        Ok(Box::new(move |_| mapping(MmapOptions::new().len(bytes).no_reserve_swap().map_anon())))
    }

    fn host_word(&self) -> Result<Mapping> {
        mapping(MmapMut::map_anon(8))
    }
}
