//! Entries in a folder. For a running job nothing here fails: what cannot be read is a miss, and
//! what cannot be written costs one warning.

use std::{
    collections::HashSet,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Mutex, Once,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use super::{Description, Entry, Id, Wanted, entry};
use crate::sync::locked;

/// Each layout gets its own folder, so that releases can share a cache.
const LAYOUT: &str = "v1";
/// Beside the entries of a variant that is never evicted.
const PIN: &str = "pinned";
pub(crate) const DEFAULT_MAX_BYTES: u64 = 4 << 30;

/// Where an entry was compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Maker {
    /// It serves only those who have the same compiler, or none.
    Here,
    /// It was imported or fetched, and serves everyone.
    Elsewhere,
}

impl Maker {
    fn extension(self) -> &'static str {
        if self == Self::Here { "kernel" } else { "adopted" }
    }

    fn of(path: &Path) -> Option<Self> {
        let extension = path.extension()?;
        [Self::Here, Self::Elsewhere].into_iter().find(|maker| extension == maker.extension())
    }
}

/// An entry's file, not yet read.
#[derive(Debug)]
pub(crate) struct Listed {
    pub id: Id,
    pub path: PathBuf,
    pub bytes: u64,
    pub used: SystemTime,
    pub is_pinned: bool,
}

impl Listed {
    /// The checked entry, or what is wrong with it.
    pub fn read(&self) -> Result<Entry, String> {
        let (_, bytes) = read_file(&self.path, entry::MAX_BYTES).map_err(|why| why.to_string())?;
        Ok(check(&bytes, &self.path, &self.id)?)
    }

    /// Whether it can be read and is wrong. One that cannot be read may be sound.
    pub fn is_damaged(&self) -> bool {
        read_file(&self.path, entry::MAX_BYTES)
            .is_ok_and(|(_, bytes)| check(&bytes, &self.path, &self.id).is_err())
    }

    /// Quick, and not checked against the checksum.
    pub fn describe(&self) -> Option<Description> {
        let (_, head) = read_file(&self.path, entry::HEAD_BYTES).ok()?;
        Description::peek(&head).or_else(|| Some(self.read().ok()?.description))
    }
}

pub(crate) struct Disk {
    /// `None` where the environment names no folder.
    root: Option<PathBuf>,
    pub(super) max_bytes: u64,
    is_read_only: bool,
    /// Those that have been warned of and not yet replaced.
    damaged_files: Mutex<HashSet<PathBuf>>,
    damaged: AtomicU64,
    pub(super) evicted: AtomicU64,
    write_warning: Once,
}

impl Disk {
    pub fn new(root: Option<PathBuf>) -> Self {
        Self {
            root,
            max_bytes: DEFAULT_MAX_BYTES,
            is_read_only: false,
            damaged_files: Mutex::default(),
            damaged: AtomicU64::new(0),
            evicted: AtomicU64::new(0),
            write_warning: Once::new(),
        }
    }

    pub fn capped(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Hits then leave no trace.
    pub(super) fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// How many entries this process has found damaged.
    pub fn damaged(&self) -> u64 {
        self.damaged.load(Ordering::Relaxed)
    }

    /// How many entries this process has evicted.
    pub fn evicted(&self) -> u64 {
        self.evicted.load(Ordering::Relaxed)
    }

    pub(super) fn below(&self, name: &str) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join(LAYOUT).join(name))
    }

    /// Holds the locks and the files that are being written.
    pub(super) fn work_folder(&self) -> Option<PathBuf> {
        self.below("work")
    }

    fn folder(&self, id: &Id) -> Option<PathBuf> {
        Some(self.below(&id.as_str()[..2])?.join(id.as_str()))
    }

    pub fn path(&self, id: &Id, fingerprint: &str, maker: Maker) -> Option<PathBuf> {
        Some(self.folder(id)?.join(fingerprint).with_extension(maker.extension()))
    }

    /// The entry of the compiler with `fingerprint`, or else an adopted one. With no compiler to
    /// prefer, any will do.
    pub fn get(&self, wanted: &Wanted<'_>, fingerprint: Option<&str>) -> Option<Entry> {
        let own = fingerprint.and_then(|print| self.path(wanted.id, print, Maker::Here));
        let others = std::iter::once_with(|| self.paths(wanted.id))
            .flatten()
            .filter(|path| fingerprint.is_none() || Maker::of(path) == Some(Maker::Elsewhere));
        own.into_iter()
            .chain(others)
            .filter_map(|path| self.read(&path, wanted.id))
            .find(|entry| wanted.is_met_by(entry))
    }

    /// The entries of any compiler, in a fixed order.
    pub fn all(&self, id: &Id) -> impl Iterator<Item = Entry> {
        self.paths(id).into_iter().filter_map(move |path| self.read(&path, id))
    }

    /// Whether an entry's file is there, sound or not.
    pub fn has_file(&self, made: &Description, maker: Maker) -> bool {
        self.path(&made.id, &made.compiler_fingerprint, maker).is_some_and(|path| path.is_file())
    }

    /// A folder that [`list`](Self::list) would pass over because it cannot be read, and why.
    pub fn unreadable_folder(&self) -> Option<(PathBuf, io::Error)> {
        let is_ours = |depth: usize, name: &str| {
            if depth == 0 { name.len() == 2 } else { Id::parse(name).is_some() }
        };
        let mut folders = vec![(self.below("")?, 0)];
        while let Some((folder, depth)) = folders.pop() {
            // Looking up `.` needs the right to enter, which listing alone does not.
            match fs::read_dir(folder.join(".")).and_then(|it| it.collect::<io::Result<Vec<_>>>()) {
                Ok(files) if depth < 2 => folders.extend(
                    files
                        .iter()
                        .filter(|it| is_ours(depth, &it.file_name().to_string_lossy()))
                        .map(|it| (folder.join(it.file_name()), depth + 1)),
                ),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if depth == 0 || error.kind() != io::ErrorKind::NotADirectory => {
                    return Some((folder, error));
                }
                _ => {}
            }
        }
        None
    }

    fn paths(&self, id: &Id) -> Vec<PathBuf> {
        let mut paths: Vec<_> = self.folder(id).into_iter().flat_map(children).collect();
        paths.retain(|path| Maker::of(path).is_some());
        paths
    }

    /// Every entry, in the order of the ids. Files that the cache did not make are passed over.
    pub fn list(&self) -> impl Iterator<Item = Listed> {
        let is_shard = |path: &PathBuf| path.file_name().is_some_and(|name| name.len() == 2);
        let shards = self.below("").into_iter().flat_map(children).filter(is_shard);
        shards.flat_map(children).flat_map(|folder| {
            let id = folder.file_name().and_then(|name| Id::parse(name.to_str()?));
            let files = if id.is_some() { children(folder) } else { Vec::new() };
            let is_pinned = files.iter().any(|path| path.ends_with(PIN));
            files.into_iter().filter_map(move |path| {
                let facts = Maker::of(&path).and_then(|_| fs::metadata(&path).ok())?;
                let (bytes, used) = (facts.len(), facts.modified().ok()?);
                Some(Listed { id: id.clone()?, path, bytes, used, is_pinned })
            })
        })
    }

    fn read(&self, path: &Path, id: &Id) -> Option<Entry> {
        let (file, bytes) = read_file(path, entry::MAX_BYTES).ok()?;
        let entry = check(&bytes, path, id).inspect_err(|why| {
            if locked(&self.damaged_files).insert(path.into()) {
                self.damaged.fetch_add(1, Ordering::Relaxed);
                tracing::warn!("ignoring the cache entry {}: {why}", path.display());
            }
        });
        // The time of last use orders eviction. A hit does not depend on it.
        let may_write = || file.metadata().is_ok_and(|facts| !facts.permissions().readonly());
        if entry.is_ok() && !self.is_read_only && may_write() {
            let _ = file.set_modified(SystemTime::now());
        }
        entry.ok()
    }

    /// Stores an entry, over any older one. Says whether it is now on disk.
    pub fn put(&self, entry: &Entry, maker: Maker) -> bool {
        let warn = |why: &io::Error| {
            self.write_warning.call_once(|| {
                tracing::warn!("compiled kernels are not being kept ({why}); set WARPSMITH_CACHE_DIR to a writable folder");
            });
        };
        self.write(entry, maker).inspect_err(warn).is_ok()
    }

    /// The same, for callers to whom a failure matters.
    pub fn write(&self, entry: &Entry, maker: Maker) -> io::Result<()> {
        let made = &entry.description;
        let (path, work) = (self.path(&made.id, &made.compiler_fingerprint, maker))
            .zip(self.work_folder())
            .ok_or_else(no_folder)?;
        let bytes = entry.encode();
        retried(&path, || write_atomically(&path, &work, &bytes))?;
        locked(&self.damaged_files).remove(&path);
        self.account_for(bytes.len());
        Ok(())
    }

    /// Keeps a variant's entries from eviction, also those that are yet to be written.
    pub fn pin(&self, id: &Id) -> io::Result<()> {
        let folder = self.folder(id).ok_or_else(no_folder)?;
        let pin = folder.join(PIN);
        retried(&pin, || fs::create_dir_all(&folder).and_then(|()| fs::write(&pin, [])))
    }

    pub fn unpin(&self, listed: &Listed) -> io::Result<()> {
        remove_if_present(&listed.path.with_file_name(PIN))
    }

    /// Safe beside readers, who keep what they have opened and otherwise miss.
    pub fn remove(&self, listed: &Listed) -> io::Result<()> {
        remove_if_present(&listed.path)?;
        // This fails, as it should, while the folder holds anything else.
        let _ = listed.path.parent().map(fs::remove_dir);
        Ok(())
    }
}

fn no_folder() -> io::Error {
    io::Error::other("HOME is not set")
}

/// In the order of their names; none if the folder cannot be read.
pub(super) fn children(folder: PathBuf) -> Vec<PathBuf> {
    let listing = fs::read_dir(folder).into_iter().flatten();
    let mut paths: Vec<_> = listing.map_while(Result::ok).map(|file| file.path()).collect();
    paths.sort();
    paths
}

fn read_file(path: &Path, limit: usize) -> io::Result<(File, Vec<u8>)> {
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(limit.min(64 << 10));
    (&file).take(limit as u64).read_to_end(&mut bytes)?;
    Ok((file, bytes))
}

fn check(bytes: &[u8], path: &Path, id: &Id) -> Result<Entry, &'static str> {
    let entry = Entry::decode(bytes)?;
    let made = &entry.description;
    let belongs =
        made.id == *id && path.file_stem().is_some_and(|stem| *stem == *made.compiler_fingerprint);
    belongs.then_some(entry).ok_or("it belongs to another kernel or compiler")
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Another process's eviction can take a folder away between making it and using it.
fn retried(path: &Path, write: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let mut result = write();
    for _ in 0..3 {
        use io::ErrorKind::{AlreadyExists, NotFound, StaleNetworkFileHandle};
        if let Err(NotFound | AlreadyExists | StaleNetworkFileHandle) =
            result.as_ref().map_err(io::Error::kind)
        {
            result = write();
        }
    }
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Readers see the old file or the whole new one. There is no flush to the platter: a file torn by
/// a power cut fails its checksum and is rebuilt, which is cheaper than waiting at every write.
fn write_atomically(path: &Path, work: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(work)?;
    let mut partial = partial_file(work)?;
    // The lock tells a sweep that this file's writer is alive.
    let _ = partial.as_file().try_lock();
    partial.write_all(bytes)?;
    // The kernel's own clock for files is too coarse to order entries that are written in a burst.
    let _ = partial.as_file().set_modified(SystemTime::now());
    fs::create_dir_all(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
    fs::rename(partial.path(), path)?;
    partial.disable_cleanup(true);
    Ok(())
}

/// A file that removes itself unless it is given its final name. The umask decides who else may
/// read it, as for any file; a temporary one would be private.
pub(crate) fn partial_file(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let permissions = Permissions::from_mode(0o666);
    tempfile::Builder::new().suffix(".partial").permissions(permissions).tempfile_in(folder)
}
