//! Adds the kernels that a process uses to a manifest, for `warpsmith prewarm`.
//!
//! Each is appended in one write as it is first used. So all the ranks of a job can share the
//! file, and it is whole however they end.

use std::{
    collections::HashSet,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::Occasion;
use crate::{
    Target,
    cache::partial_file,
    sync::locked,
    template::{Bound, Home, Template, Value},
};

const HEADING: &str =
    "# The kernels that a job has used. `warpsmith prewarm` builds them.\nformat = 1\n";

const TABLE_START: &str = "\n[[kernel]]\n";
/// A holder of the file's lock that needs longer is probably stopped.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Recorder {
    /// `None` once it has failed.
    record: Mutex<Option<Record>>,
}

/// What is known of the file, so that each note reads only what has been added since the last.
#[derive(Default)]
struct Record {
    path: PathBuf,
    inode: u64,
    bytes_read: u64,
    tables: HashSet<blake3::Hash>,
}

impl Recorder {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { record: Mutex::new(path.map(|path| Record { path, ..Record::default() })) }
    }

    pub fn note(&self, bound: &Bound<'_>, target: Target, chosen_for: Option<&Occasion>) {
        let mut record = locked(&self.record);
        if let Some(file) = &mut *record
            && let Err(why) = file.append(&table(bound, target, chosen_for))
        {
            tracing::warn!("kernels are not being recorded in {}: {why}", file.path.display());
            *record = None;
        }
    }
}

fn table(bound: &Bound<'_>, target: Target, chosen_for: Option<&Occasion>) -> String {
    let template = bound.template;
    let naming = |template: &Template, [file, source]: [&str; 2]| {
        let (key, name) = match &template.home {
            Home::BuiltIn => ("template", template.name().to_owned()),
            Home::Text(text) => (source, text.clone()),
            Home::Folder(_) => {
                let path = PathBuf::from(template.path());
                (file, std::path::absolute(&path).unwrap_or(path).display().to_string())
            }
        };
        format!("{key} = {}\n", toml::Value::from(name))
    };
    let epilogue = template.epilogue().map(|it| naming(it, ["epilogue", "epilogue_source"]));
    let names = naming(template, ["file", "source"]) + &epilogue.unwrap_or_default();
    // Names and words are identifiers, which JSON and TOML spell alike.
    let pair = |(name, value): (&String, &Value)| format!("{name} = {}", json!(value));
    let parameters = bound.values.iter().map(pair).collect::<Vec<_>>().join(", ");
    let choice = chosen_for.map_or(String::new(), |Occasion { gpu, key }| {
        format!("chosen_for = {{ gpu = {}, key = {key:?} }}\n", toml::Value::from(gpu.as_str()))
    });
    format!("{TABLE_START}{names}target = \"{target}\"\n{choice}parameters = {{ {parameters} }}\n")
}

impl Record {
    fn append(&mut self, table: &str) -> io::Result<()> {
        if !fs::exists(&self.path)? {
            let mut new = partial_file(self.path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
            new.write_all(HEADING.as_bytes())?;
            // Another rank may have been quicker.
            let _ = new.persist_noclobber(&self.path);
        }
        if !self.path.is_file() {
            return Err(not_a_manifest());
        }
        let (mut file, started) =
            (File::options().read(true).append(true).open(&self.path)?, Instant::now());
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock))
            && started.elapsed() < MAX_WAIT
        {
            thread::sleep(Duration::from_millis(1));
        }
        self.catch_up(&mut file, table)?;
        if !self.tables.insert(hash_of(&table[TABLE_START.len()..])) {
            return Ok(());
        }
        let addition =
            if self.bytes_read == 0 { format!("{HEADING}{table}") } else { table.into() };
        // A full disk takes what fits, and half a table would spoil the whole file.
        let written = file.write(addition.as_bytes())?;
        if written < addition.len() {
            let end = file.stream_position()?;
            file.set_len(end - written as u64)?;
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    fn catch_up(&mut self, file: &mut File, table: &str) -> io::Result<()> {
        let (facts, mut text) = (file.metadata()?, String::new());
        if facts.ino() != self.inode || facts.len() < self.bytes_read {
            (self.inode, self.bytes_read, self.tables) = (facts.ino(), 0, HashSet::new());
        }
        file.seek(SeekFrom::Start(self.bytes_read))?;
        let added = file.read_to_string(&mut text)?;
        let text = crate::text::plain(&text);
        if self.bytes_read == 0 && added > 0 {
            // The tables need no second look, and parsing them all would be slow.
            let top = text.split("\n[[").next().unwrap_or_default();
            let parsed = format!("{top}\n{table}").parse::<toml::Table>().ok();
            if parsed.and_then(|parsed| parsed.get("format")?.as_integer()) != Some(1) {
                return Err(not_a_manifest());
            }
        }
        self.bytes_read += added as u64;
        self.tables.extend(text.split(TABLE_START).skip(1).map(hash_of));
        Ok(())
    }
}

fn hash_of(table: &str) -> blake3::Hash {
    blake3::hash(table.trim_end().as_bytes())
}

fn not_a_manifest() -> io::Error {
    io::Error::other("it holds something other than a manifest")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::builtin;

    #[test]
    fn ranks_that_share_a_file_note_each_kernel_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("used.toml");
        let ranks = [(); 2].map(|()| Recorder::new(Some(path.clone())));
        let note = |rank: &Recorder, index: usize| {
            let settings =
                [("EXPERTS", (1 + index / 32).into()), ("TOP_K", (1 + index % 32).into())];
            rank.note(&builtin::SORT.bind(&settings).unwrap(), Target::Sm90a, None);
        };
        let noted = || fs::read_to_string(&path).unwrap().matches(TABLE_START).count();
        (0..20_000).for_each(|index| ranks.iter().for_each(|rank| note(rank, index)));
        assert_eq!(noted(), 20_000);
        fs::remove_file(&path).unwrap();
        note(&ranks[0], 0);
        assert_eq!(noted(), 1);
    }
}
