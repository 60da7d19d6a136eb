//! Memory for several emulated ranks: a file in memory, which other processes can map too.

use memmap2::{MmapMut, MmapOptions};

use super::Emulator;
use crate::{
    Result,
    device::sharing::{Binder, HOST_WORDS, Link, Mapping, Sharing, Ticket, host_failure},
};

impl Sharing for Emulator {
    fn link(&self) -> Result<Link> {
        // Each launch runs on a machine of its own.
        let has_multicast = self.facts.platform.target.has_multicast();
        Ok(Link { gpu: None, page_bytes: 4096, has_multicast })
    }

    fn create_shared(&self, bytes: usize, _: bool) -> Result<(Mapping, Ticket)> {
        let ticket = Ticket::on_host(bytes)?;
        Ok((self.map_shared(&ticket, bytes)?, ticket))
    }

    fn map_shared(&self, ticket: &Ticket, bytes: usize) -> Result<Mapping> {
        self.register(ticket.map_on_host(bytes)?)
    }

    fn create_multicast(&self, _: usize, _: usize) -> Result<Ticket> {
        Ok(Ticket::default())
    }

    /// Only the addresses are used: a launch tells the emulator which copies they stand for.
    fn join_multicast(&self, _: &Ticket, bytes: usize) -> Result<Binder> {
        let addresses = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        let mapping = self.register(addresses.map_err(host_failure)?);
        Ok(Box::new(|_| mapping))
    }

    fn host_words(&self) -> Result<Mapping> {
        self.register(MmapMut::map_anon(8 * HOST_WORDS).map_err(host_failure)?)
    }
}
