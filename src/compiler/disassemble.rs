//! Machine code as text, through the vendor's disassembler.

use std::{io::Write, path::PathBuf, process::Command};

use crate::{Error, Result, Target, locate};

pub(crate) fn disassembler(target: Target) -> Result<PathBuf> {
    let (names, advice): (&[&str], _) = match target.is_amd() {
        true => (&["llvm-objdump-22", "llvm-objdump"], "LLVM 22 has it"),
        false => (&["nvdisasm"], "`pip install nvidia-cuda-nvdisasm` brings it"),
    };
    let missing = || {
        Error::Unavailable(format!(
            "{} was not found; `compile --emit asm` needs it, and {advice}",
            names[0]
        ))
    };
    locate::program(names).ok_or_else(missing)
}

pub(crate) fn disassemble(code: &[u8], target: Target) -> Result<String> {
    let (program, option) =
        (disassembler(target)?, if target.is_amd() { "--disassemble" } else { "--print-code" });
    let run = || {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(code)?;
        Command::new(&program).arg(option).arg(file.path()).output()
    };
    let output = run().map_err(|error| Error::file(&program, error))?;
    if !output.status.success() {
        return Err(Error::file(&program, String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
