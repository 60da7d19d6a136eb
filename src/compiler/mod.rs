//! Turns rendered source into machine code, or into bitcode for the emulator.

mod clang;
mod disassemble;
pub(crate) mod found;
mod resources;
mod rtc;
mod summary;
pub(crate) mod worker;

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::OnceLock,
};

use serde::{Deserialize, Serialize};

pub(crate) use self::{
    disassemble::{disassemble, disassembler},
    resources::{Resources, dynamic_shared_bytes},
};
use self::{
    found::{Found, Kind},
    rtc::Rtc,
};
use crate::{
    Error, Result, Target, interrupt, locate,
    platform::{Output, Platform},
    template::{Bound, Source},
};

/// The options that shape the code, whatever the compiler. They are part of every id.
pub(crate) const OPTIONS: [&str; 1] = ["-std=c++17"];

/// The first with `--minimal`, which shortens the compile of a small kernel.
const OLDEST_NVRTC: (u32, u32) = (12, 4);

/// For bitcode in which the emulator can name a fault's argument and line.
fn tracing_options(source: &Source) -> &'static [&'static str] {
    const ALL: [&str; 3] = ["-gline-tables-only", "-fdebug-compilation-dir=.", "-DWS_EMULATED"];
    if source.is_traced { &ALL } else { &[] }
}

/// The error for when no compiler of `found` serves `platform`.
pub(crate) fn none_serves(platform: Platform, found: &[Compiler]) -> Error {
    let kind = match (platform.target.is_amd(), platform.output) {
        (true, _) => Kind::Hiprtc,
        (false, Output::MachineCode) => Kind::Nvrtc,
        (false, Output::Bitcode) => Kind::Clang,
    };
    let problem = match (
        found.iter().find(|compiler| compiler.found.kind == kind),
        locate::variable(kind.variable()),
    ) {
        (Some(other), _) if kind == Kind::Nvrtc => {
            format!("{} is too new for this driver", other.found.path.display())
        }
        (Some(other), _) => {
            format!("{} does not know {}", other.found.path.display(), platform.target)
        }
        (None, Some(named)) => {
            format!("{} is {named:?}, where there is no {}", kind.variable(), kind.name())
        }
        (None, None) => {
            format!("{}, the compiler for {}, was not found", kind.name(), platform.target)
        }
    };
    Error::Unavailable(format!("{problem}; {}", advice(kind)))
}

/// Each `min_driver` that code for `platform` may have, from that of the newest compiler down.
pub(crate) fn min_drivers(platform: Platform) -> impl Iterator<Item = u32> {
    let all = if platform.target.is_amd() { &[0][..] } else { &[13_000, 12_000] };
    all.iter().copied().filter(move |&min_driver| platform.loads(min_driver))
}

fn advice(kind: Kind) -> &'static str {
    match kind {
        Kind::Nvrtc => {
            "`pip install nvidia-cuda-nvrtc` brings it for a CUDA 13 driver and `pip install nvidia-cuda-nvrtc-cu12` for CUDA 12, or name one in WARPSMITH_NVRTC"
        }
        Kind::Hiprtc => {
            "install ROCm (6 for gfx942, 7 for gfx950; conda-forge has hip-runtime-amd), or clang-22 with lld-22"
        }
        Kind::Clang => {
            "`conda install -c conda-forge clang=22 lld=22` or `apt install clang-22 lld-22` brings it, or name one in WARPSMITH_CLANG"
        }
    }
}

/// A compiler on disk. It is loaded at its first compile, so a warm start never pays for that.
pub(crate) struct Compiler {
    pub found: Found,
    /// Tells builds apart, down to the patch version, wherever they are installed.
    pub fingerprint: String,
    library: OnceLock<Result<Rtc>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Compiled {
    /// The compiler's name.
    pub compiler: String,
    pub binary: Vec<u8>,
    /// All zero for bitcode.
    pub resources: Resources,
    pub warnings: Vec<String>,
}

/// Why there is no code.
#[derive(Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// The source is at fault, as the compiler's log says.
    Source(String),
    Unusable(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Unusable(error.to_string())
    }
}

impl Refusal {
    pub fn of(self, bound: &Bound<'_>, platform: Platform) -> Error {
        match self {
            Self::Unusable(why) => Error::Unavailable(why),
            Self::Source(log) => Error::Compile {
                file: bound.template.path(),
                target: platform.target.to_string(),
                parameters: bound.describe(),
                log: summary::with_summary(log),
            },
        }
    }
}

impl Compiler {
    /// The compilers of this machine, the preferred one first.
    pub fn discover() -> Vec<Self> {
        found::all().into_iter().filter_map(Self::at).collect()
    }

    pub fn at(found: Found) -> Option<Self> {
        let fingerprint = fingerprint(&found.path).ok()?;
        Some(Self { found, fingerprint, library: OnceLock::new() })
    }

    pub fn serves(&self, platform: Platform) -> bool {
        let Platform { target, output, .. } = platform;
        match self.found.kind {
            Kind::Nvrtc => {
                !target.is_amd()
                    && output == Output::MachineCode
                    && platform.loads(self.min_driver())
            }
            // It crashes the process on a target that it does not know, so it is never asked.
            Kind::Hiprtc => {
                target.is_amd() && self.found.major >= if target == Target::Gfx942 { 6 } else { 7 }
            }
            Kind::Clang => target.is_amd() || output == Output::Bitcode,
        }
    }

    /// False for an NVRTC that is older than the target. Loading it to ask would be too late, so
    /// its version is read from the name of its companion library.
    pub fn may_know(&self, target: Target) -> bool {
        let first_minor = match target {
            Target::Sm100a | Target::Sm120 => 8,
            Target::Sm103 | Target::Sm121 => 9,
            _ => return true,
        };
        let Found { kind, major, path, .. } = &self.found;
        let is_at =
            |minor| path.with_file_name(format!("libnvrtc-builtins.so.12.{minor}")).exists();
        (*kind, *major) != (Kind::Nvrtc, 12) || !(0..first_minor).any(is_at)
    }

    /// The oldest CUDA driver that loads this compiler's output, as 1000 major + 10 minor.
    pub fn min_driver(&self) -> u32 {
        if self.found.kind == Kind::Nvrtc { self.found.major.saturating_mul(1000) } else { 0 }
    }

    /// Such as "NVRTC 13.0". This loads NVRTC; hipRTC does not know its own version.
    pub fn name(&self) -> Result<String> {
        let Found { kind, major, .. } = self.found;
        let minor = (kind == Kind::Nvrtc)
            .then(|| self.library().map(|library| format!(".{}", library.version.1)));
        Ok(format!("{} {major}{}", kind.name(), minor.transpose()?.unwrap_or_default()))
    }

    fn unusable(&self, why: &str) -> Error {
        Error::Unavailable(format!(
            "{} {why}; {}",
            self.found.path.display(),
            advice(self.found.kind)
        ))
    }

    fn library(&self) -> Result<&Rtc> {
        let open = || {
            let library = Rtc::open(self.found.kind, &self.found.path)
                .map_err(|why| self.unusable(&format!("does not load ({why})")))?;
            if self.found.kind == Kind::Nvrtc && library.version < OLDEST_NVRTC {
                return Err(self.unusable(&format!(
                    "is older than NVRTC {}.{}",
                    OLDEST_NVRTC.0, OLDEST_NVRTC.1
                )));
            }
            Ok(library)
        };
        self.library.get_or_init(open).as_ref().map_err(Error::clone)
    }

    fn rtc_options(&self, library: &Rtc, Platform { target, output, .. }: Platform) -> Vec<String> {
        let mut options: Vec<String> = OPTIONS.map(String::from).into();
        if self.found.kind == Kind::Nvrtc {
            options.push(format!("--gpu-architecture={}", target.architecture()));
            // Only the headers in the source are seen, since only they are in the id.
            options.extend(
                ["--no-source-include", "--minimal", "--ptxas-options=--verbose"].map(String::from),
            );
            // NVRTC would take a lambda with `auto` parameters for a host function.
            options.push("--device-as-default-execution-space".into());
            // NVRTC's hidden cache would duplicate ours, and returns no resource report.
            options.extend((library.version >= (12, 9)).then(|| "--no-cache".into()));
        } else {
            options.push(format!("--offload-arch={target}"));
            // Without the last, the same source gives other bytes each time.
            options
                .extend(["-O3", "--hiprtc-no-builtin-header", "-fuse-cuid=none"].map(String::from));
            options.extend((output == Output::Bitcode).then(|| "-fgpu-rdc".into()));
        }
        options
    }

    pub fn compile(
        &self,
        kernel: &str,
        source: &Source,
        platform: Platform,
    ) -> Result<Compiled, Refusal> {
        let refuse = |log: String| match log.contains("invalid value for --gpu-architecture") {
            true => self.unusable(&format!("is too old for {}", platform.target)).into(),
            false => Refusal::Source(log),
        };
        let (binary, log) = match self.found.kind {
            Kind::Clang => clang::compile(&self.found.path, source, platform),
            Kind::Nvrtc | Kind::Hiprtc => {
                let library = *self.library()?;
                let (source, mut options) = (source.clone(), self.rtc_options(&library, platform));
                if platform.output == Output::Bitcode {
                    options.extend(tracing_options(&source).iter().map(|it| it.to_string()));
                }
                interrupt::abandonable(move |flag| {
                    library.compile(&source, &options, platform.output, flag)
                })?
                .map(|(binary, log)| (binary, with_own_names(&log)))
                .map_err(|log| with_own_names(&log))
            }
        }
        .map_err(|log| interrupt::check().map_or_else(Refusal::from, |()| refuse(log)))?;

        let resources = match (platform.output, platform.target.is_amd()) {
            (Output::Bitcode, _) => Some(Resources::default()),
            (Output::MachineCode, true) => Resources::of_code_object(&binary, kernel),
            (Output::MachineCode, false) => Resources::parse(&log, kernel),
        };
        let resources = resources.ok_or_else(|| {
            refuse(format!("it defines no `extern \"C\" __global__` function named {kernel}"))
        })?;
        Ok(Compiled {
            compiler: self.name()?,
            binary,
            resources,
            warnings: resources::warnings(&log),
        })
    }
}

/// hipRTC calls each file by its copy in a temporary folder, such as /tmp/comgr-5e91/input/add.cu.
fn with_own_names(log: &str) -> String {
    fn shorten(word: &str) -> &str {
        word.split_once("/comgr-").and_then(|it| it.1.splitn(3, '/').nth(2)).unwrap_or(word)
    }
    log.split_inclusive(char::is_whitespace).map(shorten).collect()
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
