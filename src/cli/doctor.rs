//! `warpsmith doctor`.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::{Report, options::platform};
use crate::{
    Target,
    cache::Disk,
    compiler::locate,
    device::cuda::{self, driver},
    jit::Builder,
};

/// A finding, as a line and as JSON.
type Finding = (String, Value);

fn problem(message: impl ToString) -> Finding {
    (message.to_string(), json!({ "problem": message.to_string() }))
}

/// It reports, and so succeeds, whatever is missing.
pub(super) fn run() -> Report {
    let sections = [
        ("devices", devices()),
        ("compilers", compilers()),
        ("disassembler", vec![disassembler()]),
        ("cache", vec![cache()]),
    ];
    let mut lines = vec![format!("warpsmith {}", env!("CARGO_PKG_VERSION"))];
    let mut json = json!({ "version": env!("CARGO_PKG_VERSION") });
    for (title, findings) in sections {
        lines.push(format!("{title}:"));
        lines.extend(findings.iter().map(|(line, _)| format!("  {line}")));
        json[title] = findings.into_iter().map(|(_, value)| value).collect();
    }
    Report::new(lines, json)
}

fn devices() -> Vec<Finding> {
    let describe = |ordinal| {
        cuda::describe(ordinal).map_or_else(problem, |facts| {
            let (id, target, driver) = (facts.id.to_string(), facts.target.name(), driver::version_name(facts.driver));
            let line = format!("{id}: {}, {target}, {} SMs, driver for CUDA {driver}", facts.name, facts.sms);
            (line, json!({ "device": id, "name": facts.name, "target": target, "sms": facts.sms, "driver": driver }))
        })
    };
    match driver::device_count() {
        Ok(count) => (0..count).map(describe).collect(),
        Err(error) => vec![problem(format!("{error}; compile and prewarm work without a GPU"))],
    }
}

fn compilers() -> Vec<Finding> {
    let builder = Builder::shared();
    let chosen = builder.compiler(platform(Target::Sm90a));
    let found = builder.compilers().iter().map(|compiler| {
        let is_chosen = chosen.as_ref().is_ok_and(|chosen| chosen.found.path == compiler.found.path);
        // Loading the others would put two builds of one library in the process.
        let name = match is_chosen.then(|| compiler.name()) {
            Some(Err(error)) => return problem(error),
            Some(Ok(name)) => name,
            None => format!("NVRTC {}", compiler.found.major),
        };
        let (path, origin) = (compiler.found.path.display().to_string(), compiler.found.origin);
        let verdict = if is_chosen { "used: the first that suits the driver" } else { "not used" };
        let line = format!("{name} at {path}, found through {origin} ({verdict})");
        (line, json!({ "name": name, "path": path, "origin": origin, "fingerprint": compiler.fingerprint, "used": is_chosen }))
    });
    found.chain(chosen.as_ref().err().map(problem)).collect()
}

fn disassembler() -> Finding {
    match locate::program("nvdisasm").map(|path| path.display().to_string()) {
        Some(path) => (path.clone(), json!({ "path": path })),
        None => {
            problem("none; only `compile --emit asm` needs it: pip install nvidia-cuda-nvdisasm")
        }
    }
}

fn cache() -> Finding {
    let Some((root, variable)) = Disk::default_root() else {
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
