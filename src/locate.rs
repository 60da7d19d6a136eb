//! Finds vendors' libraries and tools without loading or running anything.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// A file or folder, and why it is searched.
pub(crate) type Place = (PathBuf, &'static str);

/// The first of `names` that is installed, such as `nvdisasm`.
pub(crate) fn program(names: &[&str]) -> Option<PathBuf> {
    first_of(names, &program_folders(&prefixes()))
}

/// The same for a shared library.
pub(crate) fn library(names: &[&str]) -> Option<PathBuf> {
    first_of(names, &library_folders(&prefixes()))
}

fn first_of(names: &[&str], folders: &[Place]) -> Option<PathBuf> {
    folders
        .iter()
        .flat_map(|(folder, _)| names.iter().map(|name| folder.join(name)))
        .find(|path| path.is_file())
}

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn program_folders(prefixes: &[Place]) -> Vec<Place> {
    prefixes.iter().map(|(prefix, origin)| (prefix.join("bin"), *origin)).collect()
}

pub(crate) fn library_folders(prefixes: &[Place]) -> Vec<Place> {
    let names = ["lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"];
    let installed =
        prefixes.iter().flat_map(|(prefix, origin)| names.map(|name| (prefix.join(name), *origin)));
    let linked = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let linked = env::split_paths(&linked)
        .filter(|folder| folder.is_absolute())
        .map(|folder| (folder, "LD_LIBRARY_PATH"));
    installed.chain(linked).filter(|(folder, _)| folder.is_dir()).collect()
}

/// Folders that may hold `lib` and `bin`, from the closest to this program to the most general.
pub(crate) fn prefixes() -> Vec<Place> {
    let mut prefixes = Vec::new();
    let loaded = loaded_files();
    let packages: indexmap::IndexSet<&Path> = loaded
        .iter()
        .filter_map(|file| {
            let is_for_packages =
                |folder: &&Path| PACKAGE_FOLDERS.iter().any(|name| folder.ends_with(name));
            // `pip install --target` puts them in a folder of any name.
            let beside_ours =
                || file.parent().filter(|folder| folder.ends_with("warpsmith"))?.parent();
            file.ancestors().find(is_for_packages).or_else(beside_ours)
        })
        .collect();
    for packages in packages {
        prefixes.extend(wheels(packages).map(|wheel| (wheel, "this process's Python packages")));
    }
    let python_path = env::var_os("PYTHONPATH").unwrap_or_default();
    for packages in env::split_paths(&python_path).filter(|folder| folder.is_absolute()) {
        prefixes.extend(wheels(&packages).map(|wheel| (wheel, "PYTHONPATH")));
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

    if let Some(checkout) = checkout() {
        add_environment(checkout.join(".toolchain/venv"), "`make setup`");
        add_environment(checkout.join(".toolchain/llvm"), "`make setup`");
    }
    for name in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH"] {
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
    for root in ["/usr/local/cuda", "/opt/cuda", "/opt/rocm", "/usr/local", "/usr"] {
        add_environment(root.into(), "the system");
    }
    prefixes
}

/// The checkout that this code was built in, if it is running from there.
pub(crate) fn checkout() -> Option<PathBuf> {
    let program = env::current_exe().ok().into_iter();
    let module = loaded_files()
        .into_iter()
        .filter(|file| file.parent().is_some_and(|folder| folder.ends_with("warpsmith")));
    // Neither lies deeper than target/release/examples/NAME.
    let is_checkout = |folder: &&Path| {
        folder.join("templates/gemm").is_dir() && folder.join(".toolchain").is_dir()
    };
    program
        .chain(module)
        .find_map(|file| file.ancestors().take(5).find(is_checkout).map(Path::to_owned))
}

const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

/// Where NVIDIA's CUDA 13 and CUDA 12 wheels unpack, those that bring ROCm for PyTorch, and the
/// emulator's.
fn wheels(packages: &Path) -> impl Iterator<Item = PathBuf> {
    [
        "nvidia/cu13",
        "nvidia/cuda_nvrtc",
        "nvidia/nccl",
        "_rocm_sdk_core",
        "torch",
        "warpsmith_emulator",
    ]
    .into_iter()
    .map(|wheel| packages.join(wheel))
    .filter(|wheel| wheel.is_dir())
}

/// The HIP runtime that this process has loaded already, such as PyTorch's.
pub(crate) fn loaded_hip() -> Option<PathBuf> {
    let is_runtime =
        |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"libamdhip64.so");
    loaded_files().into_iter().find(|file| file.file_name().is_some_and(is_runtime))
}

/// The libraries that this process has loaded, such as PyTorch's.
pub(crate) fn loaded_files() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mut paths: Vec<&str> =
        maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).collect();
    paths.dedup();
    paths.into_iter().map(PathBuf::from).collect()
}
