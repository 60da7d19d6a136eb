//! Finds NVIDIA's compiler and disassembler without loading or running anything.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// Names the NVRTC library to use, or its folder. When it is set nothing else is searched.
pub(crate) const NVRTC_VARIABLE: &str = "WARPSMITH_NVRTC";

/// An NVRTC library on disk.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub path: PathBuf,
    /// The CUDA major version, which is the oldest driver that loads its output.
    pub major: u32,
    /// Why this place was searched.
    pub origin: &'static str,
}

/// Every NVRTC that could be used, the preferred one first.
pub(super) fn nvrtc_libraries() -> Vec<Found> {
    if let Some(named) = variable(NVRTC_VARIABLE) {
        return match named.is_dir() {
            true => libraries_in(&named, NVRTC_VARIABLE),
            false => library_at(&named, NVRTC_VARIABLE).into_iter().collect(),
        };
    }
    let linked = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let linked = env::split_paths(&linked).filter(|folder| folder.is_absolute());
    let installed = prefixes().into_iter().flat_map(|(prefix, origin)| {
        ["lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"]
            .map(|folder| (prefix.join(folder), origin))
    });
    let mut found: Vec<Found> = Vec::new();
    for (folder, origin) in installed.chain(linked.map(|folder| (folder, "LD_LIBRARY_PATH"))) {
        for library in libraries_in(&folder, origin) {
            if found.iter().all(|known| known.path != library.path) {
                found.push(library);
            }
        }
    }
    found
}

/// A program of the CUDA toolkit, such as `nvdisasm`.
pub(crate) fn program(name: &str) -> Option<PathBuf> {
    prefixes()
        .into_iter()
        .map(|(prefix, _)| prefix.join("bin").join(name))
        .find(|path| path.is_file())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn libraries_in(folder: &Path, origin: &'static str) -> Vec<Found> {
    let names = ["libnvrtc.so.13", "libnvrtc.so.12"];
    names.iter().filter_map(|name| library_at(&folder.join(name), origin)).collect()
}

fn library_at(path: &Path, origin: &'static str) -> Option<Found> {
    let path = path.canonicalize().ok()?;
    let (_, version) = path.file_name()?.to_str()?.split_once(".so.")?;
    let major = version.split('.').next()?.parse().ok()?;
    Some(Found { path, major, origin })
}

/// Folders that may hold `lib` and `bin`, from the closest to this program to the most general.
fn prefixes() -> Vec<(PathBuf, &'static str)> {
    let mut prefixes = Vec::new();
    for packages in loaded_python_packages() {
        prefixes.extend(wheels(&packages).map(|wheel| (wheel, "this process's Python packages")));
    }
    let mut add_environment = |root: PathBuf, origin| {
        let pythons = fs::read_dir(root.join("lib")).into_iter().flatten().flatten();
        let mut pythons: Vec<PathBuf> = pythons
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
            .map(|entry| entry.path())
            .collect();
        pythons.sort();
        for packages in
            pythons.iter().flat_map(|python| PACKAGE_FOLDERS.map(|name| python.join(name)))
        {
            prefixes.extend(wheels(&packages).map(|wheel| (wheel, origin)));
        }
        prefixes.push((root, origin));
    };

    // A binary in a checkout lies at most as deep as target/release/examples.
    let program = env::current_exe().unwrap_or_default();
    let checkouts =
        program.ancestors().take(5).filter(|folder| folder.join("Cargo.toml").is_file());
    for checkout in checkouts {
        add_environment(checkout.join(".toolchain/venv"), "`make setup`");
    }
    for name in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"] {
        if let Some(root) = variable(name) {
            add_environment(root, name);
        }
    }
    let path = env::var_os("PATH").unwrap_or_default();
    for folder in
        env::split_paths(&path).filter(|folder| folder.is_absolute() && folder.ends_with("bin"))
    {
        add_environment(folder.with_file_name(""), "PATH");
    }
    for root in ["/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"] {
        add_environment(root.into(), "the system");
    }
    prefixes
}

const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

/// Where NVIDIA's CUDA 13 and CUDA 12 wheels unpack.
fn wheels(packages: &Path) -> impl Iterator<Item = PathBuf> {
    ["nvidia/cu13", "nvidia/cuda_nvrtc"]
        .into_iter()
        .map(|wheel| packages.join(wheel))
        .filter(|wheel| wheel.is_dir())
}

/// Package folders that this process has loaded a library from, such as PyTorch's.
fn loaded_python_packages() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let mut folders = Vec::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        let path = &line[line.find('/').unwrap_or(line.len())..];
        let end = PACKAGE_FOLDERS.iter().find_map(|name| Some(path.find(name)? + name.len()));
        if let Some(folder) = end.map(|end| Path::new(&path[..end]))
            && !folders.iter().any(|known| known == folder)
        {
            folders.push(folder.to_owned());
        }
    }
    folders
}
