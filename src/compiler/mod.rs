//! Turns rendered source into machine code.

mod disassemble;
pub(crate) mod locate;
mod nvrtc;
mod resources;

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::OnceLock,
};

pub(crate) use self::disassemble::disassemble;
pub(crate) use self::resources::Resources;
use self::{locate::Found, nvrtc::Nvrtc};
use crate::{
    Error, Result, Target,
    template::{Bound, Source},
};

/// The options that shape the code. They are part of every id.
pub(crate) const OPTIONS: [&str; 1] = ["-std=c++17"];

/// The first with `--minimal`, which halves the time of a small kernel.
const OLDEST_NVRTC: (u32, u32) = (12, 4);

pub(crate) const INSTALL_ADVICE: &str = "`pip install nvidia-cuda-nvrtc` brings it for a CUDA 13 \
    driver and `pip install nvidia-cuda-nvrtc-cu12` for CUDA 12, or name one in WARPSMITH_NVRTC";

/// A compiler on disk. It is loaded at its first compile, so a warm start never pays for that.
pub(crate) struct Compiler {
    pub found: Found,
    /// Tells builds apart, down to the patch version, wherever they are installed.
    pub fingerprint: String,
    library: OnceLock<Result<Nvrtc>>,
}

pub(crate) struct Compiled {
    pub binary: Vec<u8>,
    pub resources: Resources,
    pub warnings: Vec<String>,
}

impl Compiler {
    /// The compilers of this machine, the preferred one first.
    pub fn discover() -> Vec<Self> {
        locate::nvrtc_libraries().into_iter().filter_map(Self::at).collect()
    }

    pub fn at(found: Found) -> Option<Self> {
        let fingerprint = fingerprint(&found.path).ok()?;
        Some(Self { found, fingerprint, library: OnceLock::new() })
    }

    /// The oldest driver that loads this compiler's output, as 1000 major + 10 minor.
    pub fn min_driver(&self) -> u32 {
        self.found.major.saturating_mul(1000)
    }

    /// Such as "NVRTC 13.0". This loads the library.
    pub fn name(&self) -> Result<String> {
        let (major, minor) = self.library()?.version;
        Ok(format!("NVRTC {major}.{minor}"))
    }

    fn library(&self) -> Result<&Nvrtc> {
        let open = || {
            let refuse = |why: String| {
                Error::Unavailable(format!("{} {why}; {INSTALL_ADVICE}", self.found.path.display()))
            };
            let library = Nvrtc::open(&self.found.path)
                .map_err(|why| refuse(format!("does not load ({why})")))?;
            if library.version < OLDEST_NVRTC {
                return Err(refuse(format!(
                    "is older than NVRTC {}.{}",
                    OLDEST_NVRTC.0, OLDEST_NVRTC.1
                )));
            }
            Ok(library)
        };
        self.library.get_or_init(open).as_ref().map_err(Error::clone)
    }

    pub fn compile(&self, bound: &Bound<'_>, source: &Source, target: Target) -> Result<Compiled> {
        let library = self.library()?;
        let mut options: Vec<String> = OPTIONS.map(String::from).into();
        options.push(format!("--gpu-architecture={target}"));
        // Only the headers in `source` are seen, since only they are in the id.
        options.extend(
            ["--no-source-include", "--minimal", "--ptxas-options=--verbose"].map(String::from),
        );
        if library.version >= (12, 9) {
            // NVRTC's hidden cache would duplicate ours, and returns no resource report.
            options.push("--no-cache".into());
        }

        let refuse = |log| Error::Compile {
            file: bound.template.path(),
            target: target.to_string(),
            parameters: bound.describe(),
            log,
        };
        let (binary, log) = library.compile(source, &options).map_err(refuse)?;
        let kernel = bound.template.name();
        let resources = Resources::parse(&log, kernel).ok_or_else(|| {
            refuse(format!("it defines no `extern \"C\" __global__` function named {kernel}"))
        })?;
        Ok(Compiled { binary, resources, warnings: resources::warnings(&log) })
    }
}

/// Hashes a library's length and both of its ends. They hold the linker's build id and the address
/// of every export and section; hashing all 100 MB would cost more than a warm start does.
fn fingerprint(path: &Path) -> io::Result<String> {
    const END_BYTES: u64 = 64 << 10;
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut hasher = blake3::Hasher::new();
    hasher.update(&length.to_le_bytes());
    for start in [0, length.saturating_sub(END_BYTES)] {
        file.seek(SeekFrom::Start(start))?;
        hasher.update_reader((&file).take(END_BYTES))?;
    }
    Ok(hasher.finalize().to_hex()[..16].to_owned())
}
