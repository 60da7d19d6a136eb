//! A device that runs nothing: for checking arguments, and for tests of what is loaded and launched.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use super::{
    Argument, Backend, Facts, Function, Grid, Handle, LibraryCall, Rows,
    sharing::{Binder, HOST_WORDS, Link, Mapping, Release, Sharing, Ticket},
};
use crate::{
    Error, Result, Target,
    platform::{Output, Platform},
    sync::locked,
    view::DeviceId,
};

#[derive(Default)]
pub struct Record {
    pub loaded: Vec<(String, Vec<u8>)>,
    pub launches: Vec<(String, Grid)>,
    /// How many of the next loads to refuse.
    pub refusals: usize,
    allocated: u64,
}

pub(crate) struct Imaginary {
    facts: Facts,
    record: Arc<Mutex<Record>>,
}

impl Imaginary {
    pub fn new(target: Target) -> Self {
        let platform = Platform { target, output: Output::MachineCode, driver: None };
        let (name, sms) = (format!("an imaginary {target}"), target.nominal_sms());
        Self {
            facts: Facts { id: DeviceId::Imaginary, name, platform, sms },
            record: Arc::default(),
        }
    }

    /// One that passes for a GPU, so that kernels are built for it, and what it is asked to do.
    #[cfg(test)]
    pub fn recording(target: Target) -> (Self, Arc<Mutex<Record>>) {
        let mut backend = Self::new(target);
        backend.facts.id = DeviceId::Cuda(0);
        let record = backend.record.clone();
        (backend, record)
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        locked(&self.record)
    }
}

impl Sharing for Imaginary {
    fn link(&self) -> Result<Link> {
        let has_multicast = self.facts.platform.target.has_multicast();
        Ok(Link { gpu: None, page_bytes: 4096, has_multicast })
    }

    fn create_shared(&self, bytes: usize, _: bool) -> Result<(Mapping, Ticket)> {
        Ok((self.map_shared(&Ticket::default(), bytes)?, Ticket::default()))
    }

    fn map_shared(&self, _: &Ticket, bytes: usize) -> Result<Mapping> {
        Ok(Mapping::new(self.allocate(bytes)?, []))
    }

    fn create_multicast(&self, _: usize, _: usize) -> Result<Ticket> {
        Ok(Ticket::default())
    }

    fn join_multicast(&self, ticket: &Ticket, bytes: usize) -> Result<Binder> {
        let mapping = self.map_shared(ticket, bytes);
        Ok(Box::new(|_| mapping))
    }

    fn host_words(&self) -> Result<Mapping> {
        let mut words = vec![0u64; HOST_WORDS];
        Ok(Mapping::new(words.as_mut_ptr() as u64, [Release::new(move || drop(words))]))
    }
}

impl Backend for Imaginary {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut record = self.record();
        let address = record.allocated + 256;
        record.allocated = (address + bytes.next_multiple_of(256) as u64) % (1 << 62);
        Ok(address)
    }

    unsafe fn free(&self, _: u64) {}

    unsafe fn upload(&self, _: Handle, _: Rows, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: Handle, _: Rows, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0xff);
        Ok(())
    }

    unsafe fn fill(&self, _: Handle, _: Rows, _: u8) -> Result<()> {
        Ok(())
    }

    unsafe fn duplicate(&self, _: Handle, _: u64, _: u64, _: usize) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(Handle(1))
    }

    unsafe fn destroy_stream(&self, _: Handle) {}

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn follow(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn time(&self, _: Handle, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        work().map(|()| Duration::ZERO)
    }

    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function> {
        let mut record = self.record();
        if record.refusals > 0 {
            record.refusals -= 1;
            return Err(Error::Device { call: "load", message: "refused by the test".into() });
        }
        record.loaded.push((kernel.into(), binary.into()));
        Ok(Function { handle: Handle(record.loaded.len() - 1), shared_bytes })
    }

    unsafe fn launch(
        &self,
        _: Handle,
        function: Function,
        grid: Grid,
        _: &[Argument],
    ) -> Result<()> {
        let mut record = self.record();
        let kernel = record.loaded[function.handle.0].0.clone();
        record.launches.push((kernel, grid));
        Ok(())
    }

    unsafe fn call_library(&self, _: Handle, _: LibraryCall) -> Result<()> {
        Err(Error::argument("device", "is imaginary, and cannot reach other nodes"))
    }

    unsafe fn is_capturing(&self, _: Handle) -> Result<bool> {
        Ok(false)
    }

    unsafe fn begin_capture(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn end_capture(&self, _: Handle) -> Result<Handle> {
        Ok(Handle(1))
    }

    unsafe fn replay(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn destroy_graph(&self, _: Handle) {}
}
