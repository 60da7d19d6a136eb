//! Entries in a folder. Nothing here fails: what cannot be read is a miss, and what cannot be
//! written costs one warning.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Once,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{Entry, Id};

/// Each layout gets its own folder, so that releases can share a cache.
const LAYOUT: &str = "v1";
const EXTENSION: &str = "kernel";
const MAX_ENTRY_BYTES: u64 = 256 << 20;

pub(crate) struct Disk {
    /// `None` where the environment names no folder.
    root: Option<PathBuf>,
    damaged: AtomicU64,
    write_warning: Once,
}

impl Disk {
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { root, damaged: AtomicU64::new(0), write_warning: Once::new() }
    }

    /// The folder that the environment names, and the variable that names it.
    pub fn default_root() -> Option<(PathBuf, &'static str)> {
        let places = [
            ("WARPSMITH_CACHE_DIR", ""),
            ("XDG_CACHE_HOME", "warpsmith"),
            ("HOME", ".cache/warpsmith"),
        ];
        places.into_iter().find_map(|(variable, below)| {
            let base = env::var_os(variable).filter(|value| !value.is_empty())?;
            // Absolute, so that the cache stays put if the program changes its directory.
            let root = std::path::absolute(Path::new(&base).join(below)).ok()?;
            Some((root.components().collect(), variable))
        })
    }

    /// How many entries have been found damaged.
    pub fn damaged(&self) -> u64 {
        self.damaged.load(Ordering::Relaxed)
    }

    fn folder(&self, id: &Id) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join(LAYOUT).join(&id.as_str()[..2]).join(id.as_str()))
    }

    pub fn path(&self, id: &Id, fingerprint: &str) -> Option<PathBuf> {
        Some(self.folder(id)?.join(fingerprint).with_extension(EXTENSION))
    }

    /// The entry that one exact compiler made.
    pub fn get(&self, id: &Id, fingerprint: &str) -> Option<Entry> {
        self.read(&self.path(id, fingerprint)?, id)
    }

    /// The entries of any compiler, in a fixed order.
    pub fn all(&self, id: &Id) -> impl Iterator<Item = Entry> {
        let listing = self.folder(id).and_then(|folder| fs::read_dir(folder).ok());
        let mut paths: Vec<PathBuf> =
            listing.into_iter().flatten().flatten().map(|file| file.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        paths.sort();
        paths.into_iter().filter_map(move |path| self.read(&path, id))
    }

    fn read(&self, path: &Path, id: &Id) -> Option<Entry> {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_ENTRY_BYTES).read_to_end(&mut bytes).ok()?;
        let checked = Entry::decode(&bytes).and_then(|entry| {
            let made = &entry.description;
            let belongs = made.id == *id
                && path.file_stem().is_some_and(|stem| *stem == *made.compiler_fingerprint);
            belongs.then_some(entry).ok_or("it belongs to another kernel or compiler")
        });
        let count = |why: &&str| {
            self.damaged.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("ignoring the cache entry {}: {why}", path.display());
        };
        checked.inspect_err(count).ok()
    }

    /// Stores an entry, over any older one. Says whether it is now on disk.
    pub fn put(&self, entry: &Entry) -> bool {
        let written =
            match self.path(&entry.description.id, &entry.description.compiler_fingerprint) {
                Some(path) => write_atomically(&path, &entry.encode())
                    .map_err(|error| format!("{}: {error}", path.display())),
                None => Err("HOME is not set".into()),
            };
        let warn = |why: &String| {
            self.write_warning.call_once(|| {
                tracing::warn!("compiled kernels are not being kept ({why}); set WARPSMITH_CACHE_DIR to a writable folder");
            });
        };
        written.inspect_err(warn).is_ok()
    }
}

/// Readers see the old file or the whole new one. There is no flush to the platter: a file torn by
/// a power cut fails its checksum and is rebuilt, which is cheaper than waiting at every write.
fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    // The umask decides who else may read it, as for any file; a temporary one would be private.
    let permissions = Permissions::from_mode(0o666);
    let mut file =
        tempfile::Builder::new().suffix(".partial").permissions(permissions).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
