//! The compilers that are installed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use goblin::elf::Elf;
use serde::{Deserialize, Serialize};

use crate::locate::{Place, library_folders, loaded_hip, prefixes, program_folders, variable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Nvrtc,
    Hiprtc,
    Clang,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvrtc => "NVRTC",
            Self::Hiprtc => "hipRTC",
            Self::Clang => "clang",
        }
    }

    /// Names the file to use, or its folder. When it is set nothing else is searched.
    pub fn variable(self) -> &'static str {
        match self {
            Self::Nvrtc => "WARPSMITH_NVRTC",
            Self::Hiprtc => "WARPSMITH_HIPRTC",
            Self::Clang => "WARPSMITH_CLANG",
        }
    }

    /// The preferred one first. Clang's version is that of the emulator's LLVM.
    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Nvrtc => &["libnvrtc.so.13", "libnvrtc.so.12"],
            Self::Hiprtc => &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"],
            Self::Clang => &["clang-22"],
        }
    }
}

/// A compiler on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Found {
    pub kind: Kind,
    pub path: PathBuf,
    /// Of CUDA, ROCm or LLVM.
    pub major: u32,
    /// Why this place was searched.
    #[serde(skip)]
    pub origin: &'static str,
}

/// Every compiler that could be used, the preferred one of each kind first.
pub(super) fn all() -> Vec<Found> {
    let prefixes = prefixes();
    let (libraries, programs) = (library_folders(&prefixes), program_folders(&prefixes));
    // Another release's would bring a second copy of their common libraries into the process.
    let beside_hip = loaded_hip().map(|file| (file.with_file_name(""), "the loaded HIP runtime"));
    let for_hip = Vec::from_iter(beside_hip.into_iter().chain(libraries.iter().cloned()));
    let mut found: Vec<Found> = Vec::new();
    for (kind, folders) in
        [(Kind::Nvrtc, &libraries), (Kind::Hiprtc, &for_hip), (Kind::Clang, &programs)]
    {
        let files_in = |(folder, origin): &Place| {
            kind.files().iter().map(|name| (folder.join(name), *origin)).collect::<Vec<_>>()
        };
        let files: Vec<Place> = match variable(kind.variable()) {
            Some(folder) if folder.is_dir() => files_in(&(folder, kind.variable())),
            Some(file) => vec![(file, kind.variable())],
            None => folders.iter().flat_map(files_in).collect(),
        };
        for compiler in files.iter().filter_map(|(path, origin)| compiler_at(kind, path, origin)) {
            if found.iter().all(|known| known.path != compiler.path) {
                found.push(compiler);
            }
        }
    }
    found
}

fn compiler_at(kind: Kind, named: &Path, origin: &'static str) -> Option<Found> {
    let version = |path: &Path| {
        let (_, version) = path.file_name()?.to_str()?.split_once(if kind == Kind::Clang {
            "clang-"
        } else {
            ".so."
        })?;
        version.split('.').next()?.parse().ok()
    };
    let path = named.is_file().then(|| named.canonicalize().ok())??;
    // PyTorch's wheels take the version out of the file's name.
    let of_soname = || version(Elf::parse(&fs::read(&path).ok()?).ok()?.soname?.as_ref());
    let major = version(&path).or_else(|| version(named)).or_else(of_soname)?;
    Some(Found { kind, major, path, origin })
}
