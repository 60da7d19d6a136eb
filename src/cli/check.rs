//! `warpsmith check`.

use std::sync::{Mutex, PoisonError};

use serde_json::json;

use super::{
    Report,
    options::{DeviceOption, JobsOption},
    progress,
};
use crate::{
    Error,
    check::{self, Machine, Outcome},
    ops::gemm::main_loop,
    sync::locked,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    device: DeviceOption,
    /// Run only the cases whose names hold this text.
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    /// Run a shorter list, which has every pair of features but not every tiling.
    #[arg(long)]
    pairwise: bool,
    /// For `make quick`: a few cases of each op from that list.
    #[arg(long, hide = true)]
    sample: bool,
    /// Name the cases without running them.
    #[arg(long)]
    list: bool,
    /// Chooses the random data.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    jobs: JobsOption,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let options = &arguments.device;
    let (target, is_emulated) = match options.named_target() {
        Some(target) => (target, true),
        None => {
            options.open().map(|device| (device.target(), check::ranks::is_emulated(&device)))?
        }
    };
    let main_loop = main_loop::preferred(target);
    let machine = Machine { target, main_loop };
    let mut cases = check::cases_on(machine, is_emulated);
    if arguments.sample {
        cases = check::sample(cases);
    }
    cases.retain(|case| {
        case.name.contains(&arguments.filter) && (case.in_cover || !arguments.pairwise)
    });
    if cases.is_empty() {
        return Err(Error::argument(
            "--filter",
            "matches no case; `warpsmith check --list` names them",
        )
        .into());
    }
    if arguments.list {
        let names: Vec<String> = cases.into_iter().map(|case| case.name).collect();
        return Ok(Report::new(names.clone(), json!({ "cases": names })));
    }

    let device = arguments.device.open()?;
    let skipped = Vec::from_iter(
        cases.iter().filter_map(|case| Some(format!("SKIPPED {}: {}", case.name, case.obstacle?))),
    );
    cases.retain(|case| case.obstacle.is_none());
    let bar = progress(cases.len());
    skipped.iter().for_each(|line| bar.note(line.clone()));
    let failures = Mutex::new(Vec::new());
    check::run(
        &device,
        main_loop,
        &cases,
        arguments.seed,
        arguments.jobs.count(),
        |case, outcome| {
            if let Err(failure) = outcome {
                bar.note(format!("FAILED {}: {failure}", case.name));
                let record = json!({ "case": case.name, "message": failure.to_string() });
                locked(&failures).push(record);
            }
            bar.step();
        },
    );
    bar.finish();

    let failures = failures.into_inner().unwrap_or_else(PoisonError::into_inner);
    let (passed, failed) = (cases.len() - failures.len(), failures.len());
    let links = check::ranks::crossed_links();
    let json = json!({ "device": device.to_string(), "links": links, "passed": passed, "failed": failed, "skipped": skipped.len(), "failures": failures });
    let mut lines = vec![format!("on {device}, main loop {main_loop:?}")];
    if !is_emulated {
        let links = Vec::from_iter(links.iter().map(|pair| pair.join(" to ")));
        lines.push(match links.is_empty() {
            true => "no link between GPUs was crossed".into(),
            false => format!("links crossed: {}", links.join(", ")),
        });
    }
    lines.push(match skipped.len() {
        0 => format!("{passed} passed, {failed} failed"),
        skipped => format!("{passed} passed, {failed} failed, {skipped} skipped"),
    });
    Ok(Report::new(lines, json).succeeded_if(failed == 0))
}
