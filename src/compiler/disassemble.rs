//! Machine code as text, through NVIDIA's disassembler.

use std::{io::Write, process::Command};

use super::locate;
use crate::{Error, Result};

pub(crate) fn disassemble(cubin: &[u8]) -> Result<String> {
    let program = locate::program("nvdisasm").ok_or_else(|| {
        Error::Unavailable(
            "nvdisasm was not found; `pip install nvidia-cuda-nvdisasm` brings it".into(),
        )
    })?;
    let run = || {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(cubin)?;
        Command::new(&program).arg("--print-code").arg(file.path()).output()
    };
    let output = run().map_err(|error| Error::file(&program, error))?;
    if !output.status.success() {
        return Err(Error::file(&program, String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
