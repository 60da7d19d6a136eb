//! One safetensors file.
//!
//! It is read and not mapped: a mapped file that shrinks ends the process with a signal.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use safetensors::tensor::Metadata;

use crate::{Error, Result};

/// For a file's header, and for an index.
pub(super) const MAX_JSON_BYTES: usize = 100 << 20;

pub(super) struct Shard {
    pub path: PathBuf,
    pub header: Metadata,
    file: File,
    /// Where the tensors' bytes start.
    start: u64,
    /// Its length and the time of its last write, before anything was read.
    stamp: (u64, SystemTime),
}

fn stamp(file: &File) -> io::Result<(u64, SystemTime)> {
    let facts = file.metadata()?;
    Ok((facts.len(), facts.modified()?))
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |why: &str| Error::file(path, why);
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => refuse("is cut off inside its header"),
            _ => Error::file(path, error),
        };
        let file = File::open(path).map_err(failed)?;
        let (stamp, mut length) = (stamp(&file).map_err(failed)?, [0; 8]);
        file.read_exact_at(&mut length, 0).map_err(failed)?;
        let header_bytes = u64::from_le_bytes(length);
        if header_bytes > MAX_JSON_BYTES as u64 {
            return Err(refuse(match &length {
                b"version " => "is not a safetensors file; was it fetched without Git LFS?",
                _ => "is not a safetensors file",
            }));
        }
        let mut text = vec![0; header_bytes as usize];
        file.read_exact_at(&mut text, 8).map_err(failed)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| refuse(&format!("has a malformed header: {error}")))?;

        let (start, tensors) = (8 + header_bytes, header.tensors());
        let present = stamp.0.saturating_sub(start);
        let lost = tensors.iter().filter(|(_, info)| info.data_offsets.1 as u64 > present);
        if let Some((name, _)) = lost.min_by_key(|(_, info)| info.data_offsets) {
            return Err(refuse(&format!("is cut off inside the tensor {}", name.escape_debug())));
        }
        Ok(Self { path: path.into(), header, file, start, stamp })
    }

    /// `offset` counts from the first tensor.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        crate::interrupt::check()?;
        self.file.read_exact_at(bytes, self.start + offset as u64).map_err(|error| {
            self.check_unchanged().err().unwrap_or_else(|| Error::file(&self.path, error))
        })
    }

    /// Whether both have the tensor `name`, and it is the same.
    pub fn has_same(&self, name: &str, other: &Self) -> Result<bool> {
        const CHUNK: usize = 1 << 20;
        let both = self.header.info(name).zip(other.header.info(name));
        let Some((ours, theirs)) = both.filter(|(a, b)| (a.dtype, &a.shape) == (b.dtype, &b.shape))
        else {
            return Ok(false);
        };
        let length = ours.data_offsets.1 - ours.data_offsets.0;
        for start in (0..length).step_by(CHUNK) {
            let [mut a, mut b] = [(); 2].map(|()| vec![0; CHUNK.min(length - start)]);
            self.read(ours.data_offsets.0 + start, &mut a)?;
            other.read(theirs.data_offsets.0 + start, &mut b)?;
            if a != b {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match stamp(&self.file) {
            Ok(now) if now == self.stamp => Ok(()),
            Ok(_) => Err(Error::file(&self.path, "was changed while it was being read")),
            Err(error) => Err(Error::file(&self.path, error)),
        }
    }
}
