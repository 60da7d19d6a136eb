//! `warpsmith doctor`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{Report, options::platform};
use crate::{
    Result, Target,
    cache::{Disk, Layer},
    compiler::{Compiler, disassembler},
    device::{
        Facts,
        cuda::{self, driver},
        emulator, hip,
        nccl::Nccl,
    },
    jit::{Builder, Settings, settings},
    platform::{Output, Platform},
    view::DeviceId,
};

/// A finding, as a line and as JSON.
type Finding = (String, Value);

fn problem(message: impl ToString) -> Finding {
    (message.to_string(), json!({ "problem": message.to_string() }))
}

/// It reports, and so succeeds, whatever is missing.
pub(super) fn run() -> Report {
    let (settings, problems) = Settings::from_environment();
    let sections = [
        ("devices", devices()),
        ("peers", peers()),
        ("compilers", compilers()),
        (
            "disassemblers",
            [Target::Sm90a, Target::Gfx942].map(|target| file(disassembler(target))).into(),
        ),
        ("nccl", vec![nccl()]),
        ("emulator", vec![file(emulator::locate())]),
        (
            "cache",
            [cache()]
                .into_iter()
                .chain(shipped(&settings))
                .chain(problems.iter().map(problem))
                .collect(),
        ),
    ];
    let mut lines = vec![format!("warpsmith {}", env!("CARGO_PKG_VERSION"))];
    let mut json = json!({ "version": env!("CARGO_PKG_VERSION") });
    for (title, findings) in sections {
        lines.extend(findings.first().map(|_| format!("{title}:")));
        lines.extend(findings.iter().map(|(line, _)| format!("  {line}")));
        json[title] = findings.into_iter().map(|(_, value)| value).collect();
    }
    Report::new(lines, json)
}

fn devices() -> Vec<Finding> {
    let describe = |facts: Result<Facts>| {
        facts.map_or_else(problem, |facts| {
            let (id, target) = (facts.id.to_string(), facts.platform.target.name());
            let driver = facts.platform.driver.map(driver::version_name);
            let mut line = format!("{id}: {}, {target}, {} SMs", facts.name, facts.sms);
            line.extend(driver.as_ref().map(|driver| format!(", driver for CUDA {driver}")));
            (line, json!({ "device": id, "name": facts.name, "target": target, "sms": facts.sms, "driver": driver }))
        })
    };
    let each = |count: Result<u32>, facts: fn(u32) -> Result<Facts>| match count {
        Ok(count) => (0..count).map(facts).map(describe).collect(),
        Err(error) => vec![problem(error)],
    };
    [each(driver::device_count(), cuda::describe), each(hip::device_count(), hip::describe)]
        .concat()
}

/// Which NVIDIA GPUs can be on one node of a group.
fn peers() -> Vec<Finding> {
    let Ok(count @ 2..) = driver::device_count() else { return Vec::new() };
    let of = |own: u32| -> Result<Finding> {
        let mut lists = [Vec::new(), Vec::new()];
        for peer in (0..count).filter(|peer| *peer != own) {
            let list = &mut lists[usize::from(cuda::has_peer_access([own, peer])?)];
            list.push(DeviceId::Cuda(peer).to_string());
        }
        let (id, [apart, reached]) = (DeviceId::Cuda(own).to_string(), lists);
        let line = match apart.is_empty() {
            true => format!("{id} has peer access to all the others"),
            false => format!("{id} has no peer access to {}, and needs NCCL", apart.join(", ")),
        };
        Ok((line, json!({ "device": id, "reaches": reached, "lacks": apart })))
    };
    (0..count).map(|own| of(own).unwrap_or_else(problem)).collect()
}

fn compilers() -> Vec<Finding> {
    let builder = Builder::new(Disk::new(None));
    let emulated = Platform { output: Output::Bitcode, ..platform(Target::Sm90a) };
    let uses = [Target::Sm90a, Target::Sm100a, Target::Gfx942, Target::Gfx950]
        .map(|target| (target.name(), platform(target)));
    let chosen: Vec<_> = uses
        .into_iter()
        .chain([("the emulator", emulated)])
        .map(|(name, platform)| (name, builder.compiler(platform)))
        .collect();
    let found = builder.compilers().iter().map(|compiler| {
        let is_this = |chosen: &Result<&Compiler>| chosen.as_ref().is_ok_and(|chosen| chosen.found.path == compiler.found.path);
        let used_for: Vec<&str> = chosen.iter().filter(|(_, chosen)| is_this(chosen)).map(|(name, _)| *name).collect();
        // Loading the others would put two builds of one library in the process.
        let name = match (!used_for.is_empty()).then(|| compiler.name()) {
            Some(Err(error)) => return problem(error),
            Some(Ok(name)) => name,
            None => format!("{} {}", compiler.found.kind.name(), compiler.found.major),
        };
        let (path, origin) = (compiler.found.path.display().to_string(), compiler.found.origin);
        let verdict = if used_for.is_empty() { "not used".into() } else { format!("the first that serves {}", used_for.join(", ")) };
        let line = format!("{name} at {path}, found through {origin} ({verdict})");
        (line, json!({ "name": name, "path": path, "origin": origin, "fingerprint": compiler.fingerprint, "used_for": used_for }))
    });
    found
        .chain(chosen.iter().filter_map(|(_, chosen)| chosen.as_ref().err().map(problem)))
        .collect()
}

/// RCCL, if the GPUs are AMD's.
fn nccl() -> Finding {
    let is_amd = driver::device_count().is_err() && hip::device_count().is_ok();
    let found = Nccl::open_for(if is_amd { DeviceId::Hip(0) } else { DeviceId::Cuda(0) });
    found.map_or_else(problem, |Nccl { version, path, .. }| {
        let path = path.display().to_string();
        (format!("{version} at {path}"), json!({ "version": version, "path": path }))
    })
}

fn file(found: Result<PathBuf>) -> Finding {
    found.map_or_else(problem, |path| {
        (path.display().to_string(), json!({ "path": path.display().to_string() }))
    })
}

/// The bundles and the remote. Nothing is sent to that.
fn shipped(settings: &Settings) -> Vec<Finding> {
    let layers = settings.layers.iter().map(|path| {
        let shown = path.display().to_string();
        Layer::open(path).map_or_else(problem, |_| {
            (format!("{shown}, from WARPSMITH_BUNDLES (read-only)"), json!({ "bundle": shown }))
        })
    });
    let remote = settings.remote.as_ref().map(|remote| {
        (format!("{}, from WARPSMITH_REMOTE", remote.url), json!({ "remote": remote.url }))
    });
    layers.chain(remote).collect()
}

fn cache() -> Finding {
    let Some((root, variable)) = settings::cache_folder() else {
        return problem("none, so kernels are compiled at every start; set WARPSMITH_CACHE_DIR");
    };
    // Tried in the nearest folder that exists, so that looking creates nothing.
    let existing = root
        .ancestors()
        .find(|folder| fs::exists(folder).unwrap_or(true))
        .unwrap_or(Path::new("/"));
    let writable = tempfile::tempfile_in(existing).is_ok();
    let (path, state) =
        (root.display().to_string(), if writable { "writable" } else { "not writable" });
    (
        format!("{path}, from {variable} ({state})"),
        json!({ "path": path, "origin": variable, "writable": writable }),
    )
}
