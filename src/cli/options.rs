//! Options that several commands take.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::Report;
use crate::{
    Deadlines, Device, Error, Group, Result, Stream, Target,
    check::{Outcome, ranks::on_devices},
    compiler::worker::Pool,
    device::{cuda, hip, sharing::MAX_RANKS},
    group::launcher::Launched,
    jit::{Builder, settings},
    ops::gemm::main_loop,
    platform::{Output, Platform},
    template::Value,
    view::DeviceId,
};

#[derive(clap::Args)]
pub(super) struct DeviceOption {
    /// cuda:N, hip:N or emulator:TARGET [default: the first GPU, else emulator:sm_90a].
    #[arg(long, value_parser = device)]
    device: Option<DeviceId>,
}

impl DeviceOption {
    pub fn open(&self) -> Result<Device> {
        self.open_for(0)
    }

    /// Unless one is named, ranks take the GPUs in turn.
    fn open_for(&self, rank: usize) -> Result<Device> {
        let usual = || match (cuda::driver::device_count(), hip::device_count()) {
            (Ok(count @ 1..), _) => DeviceId::Cuda(rank as u32 % count),
            (_, Ok(count @ 1..)) => DeviceId::Hip(rank as u32 % count),
            _ => DeviceId::Emulator(Target::Sm90a),
        };
        Device::open(self.device.unwrap_or_else(usual))
    }

    /// The target, where the name of the device says it.
    pub fn named_target(&self) -> Option<Target> {
        if let Some(DeviceId::Emulator(target)) = self.device { Some(target) } else { None }
    }

    pub fn stream(&self) -> Result<Stream> {
        let mut stream = Stream::new(&self.open()?)?;
        // Set outright, so that a failed trial cannot pass off another loop's times.
        stream.force(main_loop::preferred(stream.device().target()).name());
        Ok(stream)
    }
}

#[derive(clap::Args)]
pub(super) struct RanksOption {
    #[command(flatten)]
    device: DeviceOption,
    /// Ranks as threads of this process [default: one, or the processes of torchrun or mpirun].
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_RANKS as u64))]
    ranks: Option<usize>,
}

impl RanksOption {
    /// Runs this process's ranks. Only rank 0 reports.
    pub fn run(
        &self,
        deadlines: Deadlines,
        body: impl Fn(&Group, &mut Stream) -> Outcome<Report> + Sync,
    ) -> Outcome<Report> {
        let body = |group: &Group, stream: &mut Stream| {
            stream.force(main_loop::preferred(stream.device().target()).name());
            let report = body(group, stream)?;
            Ok(if group.rank() == 0 {
                report
            } else {
                Report::silent().succeeded_if(report.succeeded)
            })
        };
        match (Launched::find()?, self.ranks) {
            (Some(Launched { ranks: 2.., .. }), Some(_)) => {
                Err(Error::argument("--ranks", "cannot be given under torchrun or mpirun").into())
            }
            (Some(launched), None) => {
                let device = self.device.open_for(launched.rank)?;
                body(&launched.join(&device, deadlines)?, &mut Stream::new(&device)?)
            }
            (_, ranks) => {
                let devices = (0..ranks.unwrap_or(1)).map(|rank| self.device.open_for(rank));
                let devices = devices.collect::<Result<Vec<_>>>()?;
                Ok(on_devices(&devices, deadlines, body)?.swap_remove(0))
            }
        }
    }
}

/// For the head of a report.
pub(super) fn describe(group: &Group) -> String {
    match (group.size(), group.sharers()) {
        (1, _) => group.device().to_string(),
        (ranks, 1) => format!("{ranks} ranks, the first on {}", group.device()),
        (ranks, _) => format!(
            "{ranks} ranks that share {}, so no link between GPUs is measured",
            group.device()
        ),
    }
}

fn device(text: &str) -> Result<DeviceId, String> {
    let lower = text.to_ascii_lowercase();
    match lower.split_once(':').map(|(kind, which)| (kind, which, which.parse())) {
        Some(("cuda", _, Ok(ordinal))) => Ok(DeviceId::Cuda(ordinal)),
        Some(("hip", _, Ok(ordinal))) => Ok(DeviceId::Hip(ordinal)),
        Some(("emulator", target, _)) => {
            target.parse().map(DeviceId::Emulator).map_err(|error| error.to_string())
        }
        _ => Err("a device is named like cuda:0, hip:0 or emulator:gfx942".into()),
    }
}

#[derive(clap::Args)]
pub(super) struct SettingsOption {
    /// Parameters; `warpsmith list` shows those of the built-in templates.
    #[arg(long = "set", value_name = "NAME=VALUE", num_args = 1.., value_parser = setting)]
    pub values: Vec<(String, Value)>,
}

fn setting(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("a setting is NAME=VALUE")?;
    Ok((name.trim().into(), Value::parse(value.trim())))
}

#[derive(clap::Args)]
pub(super) struct JobsOption {
    /// Threads to work with [default: one for each core].
    #[arg(long, value_name = "N", value_parser = from_one_to(1024))]
    jobs: Option<usize>,
}

impl JobsOption {
    pub fn count(&self) -> usize {
        self.jobs.unwrap_or_else(crate::resources::cores)
    }
}

#[derive(clap::Args)]
pub(super) struct CompilerOptions {
    /// Compilers to run at once [default: one for each core, as far as memory allows].
    #[arg(long, value_name = "N", value_parser = from_one_to(1024))]
    jobs: Option<usize>,
    /// Seconds after which a compile is given up.
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = settings::seconds)]
    deadline: Duration,
}

impl CompilerOptions {
    pub fn jobs(&self) -> usize {
        self.jobs.unwrap_or_else(crate::resources::compilers)
    }

    /// One whose compilers run in processes of their own.
    pub fn builder(&self) -> Builder {
        Builder::from_environment().with_workers(Pool::new(self.deadline))
    }
}

pub(super) fn from_one_to(limit: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit)
}

/// Code for `target` that this machine's driver, if it has one, can load.
pub(super) fn platform(target: Target) -> Platform {
    Platform { target, output: Output::MachineCode, driver: cuda::driver::version().ok() }
}
