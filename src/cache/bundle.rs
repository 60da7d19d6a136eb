//! Many entries in one file, which is read in place. docs/formats.md gives the format.
//!
//! It holds no names, times or paths, so the same entries always make the same bytes, and nothing
//! in it can say where to write.

use std::{
    fs::File,
    io::{self, BufWriter, Seek, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use super::{Description, Entry, Id, Wanted, disk::partial_file, entry};
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"WSBUNDLE";
const VERSION: u32 = 1;
/// The magic, the version, the count and the index's checksum.
const HEADER_BYTES: usize = 48;
/// An id, the entry's checksum and its length.
const RECORD_BYTES: usize = 68;
const MAX_ENTRIES: usize = 1 << 20;

/// Where an entry lies in the file.
#[derive(Debug)]
pub(crate) struct Record {
    id: [u8; 32],
    checksum: [u8; 32],
    offset: u64,
    pub bytes: usize,
}

#[derive(Debug)]
pub(crate) struct Bundle {
    path: PathBuf,
    /// Kept open, so that the bundle can be replaced under a running job.
    file: File,
    /// In the order of their ids.
    records: Vec<Record>,
    damaged: AtomicU64,
}

impl Bundle {
    /// Checks the index and the file's length. Each entry is checked when it is read.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        let records = read_index(&file).map_err(|why| Error::file(path, why))?;
        Ok(Self { path: path.into(), file, records, damaged: AtomicU64::new(0) })
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    pub fn damaged(&self) -> u64 {
        self.damaged.load(Ordering::Relaxed)
    }

    fn bytes(&self, record: &Record, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; record.bytes.min(limit)];
        self.file.read_exact_at(&mut bytes, record.offset).map(|()| bytes)
    }

    pub fn read(&self, record: &Record) -> Result<Entry> {
        let refuse = |why: &str| {
            let id = Id::from_bytes(record.id);
            Error::file(&self.path, format!("the entry {id:.12} is damaged: {why}"))
        };
        let bytes = self.bytes(record, usize::MAX).map_err(|why| refuse(&why.to_string()))?;
        if blake3::hash(&bytes) != record.checksum {
            return Err(refuse("its checksum is wrong"));
        }
        let entry = Entry::decode(&bytes).map_err(refuse)?;
        let belongs = entry.description.id.to_bytes() == record.id;
        belongs.then_some(entry).ok_or_else(|| refuse("it belongs to another kernel"))
    }

    /// Quick, and not checked against the checksum.
    pub fn describe(&self, record: &Record) -> Option<Description> {
        Description::peek(&self.bytes(record, entry::HEAD_BYTES).ok()?)
            .or_else(|| Some(self.read(record).ok()?.description))
    }

    /// The entries of any compiler.
    pub fn all(&self, id: &Id) -> impl Iterator<Item = Entry> {
        let id = id.to_bytes();
        let from_first = &self.records[self.records.partition_point(|record| record.id < id)..];
        from_first.iter().take_while(move |record| record.id == id).filter_map(|record| {
            let count = |error: &Error| {
                self.damaged.fetch_add(1, Ordering::Relaxed);
                tracing::warn!("{error}");
            };
            self.read(record).inspect_err(count).ok()
        })
    }

    pub fn get(&self, wanted: &Wanted<'_>) -> Option<Entry> {
        self.all(wanted.id).find(|entry| wanted.is_met_by(entry))
    }
}

fn read_index(file: &File) -> Result<Vec<Record>, String> {
    let length = file.metadata().map_err(|error| error.to_string())?.len();
    let short = || format!("is cut short, at {length} bytes");
    let read = |offset: usize, count: usize| {
        if (offset + count) as u64 > length {
            return Err(short());
        }
        let mut bytes = vec![0; count];
        file.read_exact_at(&mut bytes, offset as u64).map_err(|error| error.to_string())?;
        Ok(bytes)
    };
    let number = |bytes: &[u8]| u32::from_le(bytemuck::pod_read_unaligned(&bytes[..4]));

    if !MAGIC.starts_with(&read(0, length.min(8) as usize)?) {
        return Err("is not a Warpsmith bundle".into());
    }
    let header = read(0, HEADER_BYTES)?;
    let (version, count) = (number(&header[8..]), number(&header[12..]) as usize);
    if version != VERSION {
        return Err(format!("has format {version}; this release reads format {VERSION}"));
    }
    if count > MAX_ENTRIES {
        return Err(format!("claims {count} entries; the limit is {MAX_ENTRIES}"));
    }
    let index = read(HEADER_BYTES, count * RECORD_BYTES)?;
    if blake3::hash(&index).as_bytes() != &header[16..] {
        return Err("is damaged: the checksum of its index is wrong".into());
    }

    let mut end = (HEADER_BYTES + index.len()) as u64;
    let record = |bytes: &[u8]| {
        let [id, checksum] = [0, 32].map(|at| bytemuck::pod_read_unaligned(&bytes[at..at + 32]));
        let record = Record { id, checksum, offset: end, bytes: number(&bytes[64..]) as usize };
        end += record.bytes as u64;
        record
    };
    let records: Vec<Record> = index.chunks(RECORD_BYTES).map(record).collect();
    if !records.is_sorted_by_key(|record| record.id)
        || records.iter().any(|record| record.bytes > entry::MAX_BYTES)
    {
        return Err("is damaged: its index is malformed".into());
    }
    match length.cmp(&end) {
        std::cmp::Ordering::Less => Err(format!("{} of {end}", short())),
        std::cmp::Ordering::Equal => Ok(records),
        std::cmp::Ordering::Greater => Err(format!("has {} bytes after its end", length - end)),
    }
}

/// Gathers entries in any order. The bundle appears whole, or what had its name stays.
pub(crate) struct Writer {
    path: PathBuf,
    /// The entries as they came, so that memory does not grow with them.
    spool: File,
    records: Vec<Record>,
}

impl Writer {
    /// Fails at once if the bundle could not be written.
    pub fn new(path: &Path) -> Result<Self> {
        // Renaming over a device, such as /dev/stdout, would replace it.
        if path.metadata().is_ok_and(|facts| !facts.is_file()) {
            return Err(Error::file(path, "must name a plain file"));
        }
        let spool = tempfile::tempfile_in(folder_of(path)).map_err(|why| Error::file(path, why))?;
        Ok(Self { path: path.into(), spool, records: Vec::new() })
    }

    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        if self.records.len() == MAX_ENTRIES {
            return Err(Error::file(&self.path, format!("may hold {MAX_ENTRIES} entries")));
        }
        let bytes = entry.encode();
        let offset = self.records.last().map_or(0, |last| last.offset + last.bytes as u64);
        self.spool.write_all_at(&bytes, offset).map_err(|why| Error::file(&self.path, why))?;
        let (id, checksum) = (entry.description.id.to_bytes(), blake3::hash(&bytes).into());
        self.records.push(Record { id, checksum, offset, bytes: bytes.len() });
        Ok(())
    }

    /// Gives the number of entries and the file's length.
    pub fn finish(mut self) -> Result<(usize, u64)> {
        self.records.sort_by_key(|record| (record.id, record.checksum));
        self.records.dedup_by_key(|record| record.checksum);
        let bytes = self.write().map_err(|why| Error::file(&self.path, why))?;
        Ok((self.records.len(), bytes))
    }

    fn write(&self) -> io::Result<u64> {
        let encode = |record: &Record| {
            [&record.id[..], &record.checksum, &(record.bytes as u32).to_le_bytes()].concat()
        };
        let index: Vec<u8> = self.records.iter().flat_map(encode).collect();
        let [version, count] = [VERSION, self.records.len() as u32].map(u32::to_le_bytes);

        let partial = partial_file(folder_of(&self.path))?;
        let mut out = BufWriter::new(partial.as_file());
        out.write_all(&[&MAGIC[..], &version, &count, blake3::hash(&index).as_bytes()].concat())?;
        out.write_all(&index)?;
        for record in &self.records {
            let mut bytes = vec![0; record.bytes];
            self.spool.read_exact_at(&mut bytes, record.offset)?;
            out.write_all(&bytes)?;
        }
        let length = out.stream_position()?;
        out.into_inner()?.sync_all()?;
        partial.persist(&self.path)?;
        Ok(length)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
