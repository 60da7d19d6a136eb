//! Options that several commands take.

use clap::builder::RangedU64ValueParser;

use crate::{Device, Result, Target, device::cuda, jit::Platform, parallel};

#[derive(clap::Args)]
pub(super) struct DeviceOption {
    /// The GPU to run on.
    #[arg(long, value_name = "cuda:N", default_value = "cuda:0", value_parser = ordinal)]
    device: u32,
}

impl DeviceOption {
    pub fn open(&self) -> Result<Device> {
        Device::cuda(self.device)
    }
}

fn ordinal(text: &str) -> Result<u32, &'static str> {
    let ordinal =
        text.to_ascii_lowercase().strip_prefix("cuda:").and_then(|number| number.parse().ok());
    ordinal.ok_or("a device is cuda:0, cuda:1 and so on")
}

#[derive(clap::Args)]
pub(super) struct JobsOption {
    /// Threads to work with [default: one for each core].
    #[arg(long, value_name = "N", value_parser = from_one_to(1024))]
    jobs: Option<usize>,
}

impl JobsOption {
    pub fn count(&self) -> usize {
        self.jobs.unwrap_or_else(parallel::cores)
    }
}

pub(super) fn from_one_to(limit: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit)
}

/// Code for `target` that this machine's driver, if it has one, can load.
pub(super) fn platform(target: Target) -> Platform {
    Platform { target, driver: cuda::driver::version().ok() }
}
