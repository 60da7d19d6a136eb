//! Kernels that were shipped with a job, and are only read.

use std::path::Path;

use super::{Bundle, Description, Disk, Entry, Id, Wanted};
use crate::Result;

/// It matches by id alone, whatever compiler this machine has.
pub(crate) enum Layer {
    Bundle(Bundle),
    /// Another cache.
    Folder(Disk),
}

impl Layer {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Bundle::open(path).map(Self::Bundle);
        }
        let disk = Disk::new(Some(path.into())).read_only();
        match disk.below("").is_some_and(|layout| layout.is_dir()) {
            true => Ok(Self::Folder(disk)),
            false => {
                Err(crate::Error::file(path, "is a folder, but not a cache; name each bundle"))
            }
        }
    }

    pub fn get(&self, wanted: &Wanted<'_>) -> Option<Entry> {
        match self {
            Self::Bundle(bundle) => bundle.get(wanted),
            Self::Folder(disk) => disk.get(wanted, None),
        }
    }

    pub fn all(&self, id: &Id) -> Vec<Entry> {
        match self {
            Self::Bundle(bundle) => bundle.all(id).collect(),
            Self::Folder(disk) => disk.all(id).collect(),
        }
    }

    pub fn descriptions(&self, limit: usize) -> Vec<Description> {
        match self {
            Self::Bundle(bundle) => {
                bundle.records().iter().take(limit).filter_map(|at| bundle.describe(at)).collect()
            }
            Self::Folder(disk) => disk.list().take(limit).filter_map(|at| at.describe()).collect(),
        }
    }

    pub fn damaged(&self) -> u64 {
        match self {
            Self::Bundle(bundle) => bundle.damaged(),
            Self::Folder(disk) => disk.damaged(),
        }
    }
}
