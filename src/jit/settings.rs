//! What the environment says about the cache. It is read once, off the hot path.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    Error,
    cache::{Disk, Remote},
    locate::variable,
};

/// What happens when a kernel would have to be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnMiss {
    Compile,
    Warn,
    Error,
}

pub(crate) struct Settings {
    pub disk: Disk,
    /// Bundles and other caches, in the order in which they are searched.
    pub layers: Vec<PathBuf>,
    pub remote: Option<Remote>,
    pub on_miss: OnMiss,
    /// The manifest that gains each kernel that is used.
    pub record: Option<PathBuf>,
}

impl From<Disk> for Settings {
    fn from(disk: Disk) -> Self {
        Self { disk, layers: Vec::new(), remote: None, on_miss: OnMiss::Compile, record: None }
    }
}

impl Settings {
    /// The settings, and what was wrong with the variables that had to be passed over.
    pub fn from_environment() -> (Self, Vec<Error>) {
        let mut problems = Vec::new();
        let mut disk = Disk::new(cache_folder().map(|(root, _)| root));
        if let Some(max_bytes) = read(&mut problems, "WARPSMITH_CACHE_MAX_BYTES", |text| {
            size(text).and_then(|bytes| (bytes > 0).then_some(bytes).ok_or("must not be 0".into()))
        }) {
            disk = disk.capped(max_bytes);
        }
        let on_miss = read(&mut problems, "WARPSMITH_ON_MISS", |text| {
            match text.to_ascii_lowercase().as_str() {
                "compile" => Ok(OnMiss::Compile),
                "warn" => Ok(OnMiss::Warn),
                "error" => Ok(OnMiss::Error),
                _ => Err(format!("must be compile, warn or error, not {text:?}")),
            }
        });
        let timeout = read(&mut problems, "WARPSMITH_REMOTE_TIMEOUT", seconds);
        let remote = read(&mut problems, "WARPSMITH_REMOTE", |url| {
            Remote::new(url, token().as_deref(), timeout)
        });
        let bundles = env::var_os("WARPSMITH_BUNDLES").unwrap_or_default();
        let settings = Self {
            disk,
            // An empty part of the list has no absolute form, and so is dropped.
            layers: env::split_paths(&bundles).filter_map(|path| absolute(&path)).collect(),
            remote,
            on_miss: on_miss.unwrap_or(OnMiss::Compile),
            record: variable("WARPSMITH_RECORD").and_then(|path| absolute(&path)),
        };
        (settings, problems)
    }
}

/// The cache's folder, and the variable that names it.
pub(crate) fn cache_folder() -> Option<(PathBuf, &'static str)> {
    let places = [
        ("WARPSMITH_CACHE_DIR", ""),
        ("XDG_CACHE_HOME", "warpsmith"),
        ("HOME", ".cache/warpsmith"),
    ];
    places
        .into_iter()
        .find_map(|(name, below)| Some((absolute(&variable(name)?.join(below))?, name)))
}

/// The secret that a server and its clients share.
pub(crate) fn token() -> Option<String> {
    text_of("WARPSMITH_TOKEN")
}

/// So that it stays put if the program changes its directory.
fn absolute(path: &Path) -> Option<PathBuf> {
    Some(std::path::absolute(path).ok()?.components().collect())
}

fn text_of(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn read<T>(
    problems: &mut Vec<Error>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Option<T> {
    parse(&text_of(name)?).map_err(|rule| problems.push(Error::argument(name, rule))).ok()
}

pub(crate) fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text)
        .map_err(|_| format!("must be a number of bytes, such as 500000000 or 2GiB, not {text:?}"))
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    let refuse = || format!("must be a number of seconds from 0.001 to 3600, not {text:?}");
    seconds.map(Duration::from_secs_f64).ok_or_else(refuse)
}
