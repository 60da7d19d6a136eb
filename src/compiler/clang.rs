//! Clang as a child process: for AMD targets that hipRTC does not know, and for the emulator's
//! bitcode of NVIDIA targets.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};

use super::OPTIONS;
use crate::{
    interrupt,
    platform::{Output, Platform},
    template::Source,
};

/// The code and the compiler's log, or the log alone if it failed.
pub(super) fn compile(
    program: &Path,
    source: &Source,
    platform: Platform,
) -> Result<(Vec<u8>, String), String> {
    let run = || -> io::Result<_> {
        // Run from here with relative names, so that no path of this machine enters the output.
        let folder = tempfile::tempdir()?;
        for (name, text) in source.files() {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder.path()))?;
            fs::write(path, text)?;
        }
        let mut command = Command::new(program);
        command.current_dir(&folder).args(OPTIONS).args([
            "--no-default-config",
            "-nostdinc",
            "-I.",
            "-fuse-cuid=none",
        ]);
        let target = platform.target;
        if target.is_amd() {
            command.args([
                "-x",
                "hip",
                "--offload-device-only",
                "--no-gpu-bundle-output",
                "-nogpuinc",
                "-nogpulib",
                "-O3",
            ]);
            command.arg(format!("--offload-arch={target}"));
        } else {
            command.args([
                "-x",
                "cuda",
                "--cuda-device-only",
                "-nocudainc",
                "-nocudalib",
                "--cuda-feature=+ptx88",
                "-O1",
                // Left to the host's optimiser, which GEMMs are fused would differ by tiling.
                "-ffp-contract=on",
            ]);
            command.arg("-Wno-unknown-cuda-version");
            command.arg(format!("--cuda-gpu-arch={}", target.architecture()));
        }
        if platform.output == Output::Bitcode {
            command.args(["-emit-llvm", "-c"]).args(super::tracing_options(source));
        }
        // The prefix keeps a file whose name starts with a dash from being read as an option.
        let output = output_of(command.arg(Path::new(".").join(&source.file)).args(["-o", "-"]))?;
        Ok((
            output.status.success(),
            output.stdout,
            String::from_utf8_lossy(&output.stderr).trim_end().to_owned(),
        ))
    };
    match run() {
        Ok((true, code, log)) => Ok((code, log)),
        Ok((false, _, log)) => Err(log),
        Err(error) => Err(format!("{} could not be run: {error}", program.display())),
    }
}

fn output_of(command: &mut Command) -> io::Result<process::Output> {
    if !interrupt::is_possible() {
        return command.output();
    }
    // In a group of its own it can be ended with its children.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn()?;
    let group = Pid::from_child(&child);
    interrupt::abandonable(move |_| child.wait_with_output()).map_err(|error| {
        let _ = kill_process_group(group, Signal::KILL);
        io::Error::other(error)
    })?
}
