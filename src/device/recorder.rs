//! A device for tests that runs nothing, and notes what it is asked to load and launch.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Argument, Backend, Facts, Function, Grid, Handle, Rows, SharedMemory};
use crate::{
    Device, Error, Result, Target,
    compiler::{Output, Platform},
    jit::Builder,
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

struct Recorder {
    facts: Facts,
    record: Arc<Mutex<Record>>,
}

pub fn device(builder: Arc<Builder>, target: Target) -> (Device, Arc<Mutex<Record>>) {
    let platform = Platform { target, output: Output::MachineCode, driver: None };
    let facts = Facts {
        id: DeviceId::Cuda(0),
        name: "recorder".into(),
        platform,
        sms: target.nominal_sms(),
    };
    let record = Arc::<Mutex<Record>>::default();
    (Device::new(Box::new(Recorder { facts, record: record.clone() }), builder), record)
}

impl Backend for Recorder {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut record = self.record.lock().unwrap();
        let address = record.allocated + 256;
        record.allocated = address + bytes.next_multiple_of(256) as u64;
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

    unsafe fn export(&self, _: u64) -> Result<SharedMemory> {
        Err(Error::Unavailable("the recorder has no memory".into()))
    }

    unsafe fn import(&self, _: SharedMemory) -> Result<u64> {
        Err(Error::Unavailable("the recorder has no memory".into()))
    }

    unsafe fn close(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(Handle(1))
    }

    unsafe fn destroy_stream(&self, _: Handle) {}

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn time(&self, _: Handle, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        work().map(|()| Duration::ZERO)
    }

    unsafe fn load(&self, binary: &[u8], kernel: &str, shared_bytes: u32) -> Result<Function> {
        let mut record = self.record.lock().unwrap();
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
        let mut record = self.record.lock().unwrap();
        let kernel = record.loaded[function.handle.0].0.clone();
        record.launches.push((kernel, grid));
        Ok(())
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
