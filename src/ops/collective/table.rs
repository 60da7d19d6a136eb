//! MSCCL++'s table of tuned choices, as JSON.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::{
    plan::Geometry,
    tuned::{ALL_GATHER, ALL_REDUCE},
};
use crate::{Error, Result, cache::partial_file, config::Config};

const VERSION: usize = 1;
/// Of the keys that are not known, in the warning.
const MAX_NAMED: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    /// Of one rank's input.
    pub bytes: usize,
    pub algorithm: String,
    pub geometry: Geometry,
    pub is_symmetric: bool,
    pub microseconds: Option<f64>,
}

/// What a profile is for. A part that is absent suits everything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hardware {
    pub sku: Option<String>,
    pub ranks: Option<usize>,
}

impl Hardware {
    pub fn new(device_name: &str, ranks: usize) -> Self {
        Self { sku: Some(sku(device_name)), ranks: Some(ranks) }
    }
}

/// The short name of a GPU, by MSCCL++'s rule.
fn sku(name: &str) -> String {
    let upper = name.to_uppercase();
    let known =
        ["GB300", "GB200", "MI300X", "H100", "A100"].into_iter().find(|it| upper.contains(it));
    let words = upper.split(|letter: char| !letter.is_ascii_alphanumeric());
    let joined = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    known.unwrap_or(if joined.is_empty() { "UNKNOWN" } else { &joined }).into()
}

/// By collective, each in order of size.
type Profile = BTreeMap<String, Vec<Entry>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Table(IndexMap<Hardware, Profile>);

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::file(path, "is a folder, not a tuning table"));
        }
        let unknown = &mut Vec::new();
        let top = Config::open_json(path)?.respelled(&["version", "profiles"], unknown)?;
        if let Some(other) = top.optional_count(&["version"])?.filter(|&it| it != VERSION) {
            return Err(top.refuse("version", format!("is {other}; this release reads {VERSION}")));
        }
        top.optional(&["profiles"], "a list", Json::as_array)?
            .ok_or_else(|| top.refuse("profiles", "is missing"))?;
        let mut table = Self::default();
        for profile in top.sections("profiles")? {
            let profile = profile.respelled(&["sku", "scale", "collectives"], unknown)?;
            let hardware = Hardware {
                sku: profile.optional(&["sku"], "a string", Json::as_str)?.map(sku),
                ranks: profile.count_in(&["scale"], 1..=1 << 30)?,
            };
            let mut read = Profile::new();
            if let Some(collectives) = profile.section("collectives")? {
                let collectives = collectives.respelled(&[ALL_REDUCE, ALL_GATHER], unknown)?;
                for name in collectives.keys() {
                    read.insert(name.into(), entries(&collectives, name, unknown)?);
                }
            }
            table.0.insert(hardware, read);
        }
        // MSCCL++ may know them, so they are no error.
        if !unknown.is_empty() {
            let more = if unknown.len() > MAX_NAMED { " and more" } else { "" };
            unknown.truncate(MAX_NAMED);
            tracing::warn!("{}: ignoring {}{more}", path.display(), unknown.join(", "));
        }
        Ok(table)
    }

    /// Those of the first of the most specific profiles that suit `run` and have any.
    pub fn entries(&self, run: &Hardware, collective: &str) -> &[Entry] {
        let suits = |it: &Hardware| {
            (it.sku.is_none() || it.sku == run.sku) && (it.ranks.is_none() || it.ranks == run.ranks)
        };
        self.0
            .iter()
            .filter(|(hardware, _)| suits(hardware))
            .filter_map(|(hardware, profile)| Some((hardware, profile.get(collective)?)))
            .filter(|(_, entries)| !entries.is_empty())
            .min_by_key(|(it, _)| u8::from(it.sku.is_none()) + u8::from(it.ranks.is_none()))
            .map_or(&[], |(_, entries)| entries)
    }

    /// With each list of entries that `top` has in the place of its own.
    pub fn overlaid(mut self, top: Self) -> Self {
        for (hardware, profile) in top.0 {
            self.0.entry(hardware).or_default().extend(profile);
        }
        self
    }

    /// Replaces any entry of the same size.
    pub fn set(&mut self, hardware: &Hardware, collective: &str, entry: Entry) {
        let entries =
            self.0.entry(hardware.clone()).or_default().entry(collective.into()).or_default();
        entries.retain(|it| it.bytes != entry.bytes);
        entries.insert(entries.partition_point(|it| it.bytes < entry.bytes), entry);
    }

    /// A reader sees the old file or the new one.
    pub fn save(&self, path: &Path) -> Result<()> {
        let write = || -> std::io::Result<()> {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let mut file = partial_file(path.parent().unwrap_or(&path))?;
            file.write_all(self.to_text().as_bytes())?;
            file.persist(&path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| Error::file(path, format!("cannot be written: {}", error.kind())))
    }

    /// As MSCCL++ lays it out, with an entry to a line.
    pub fn to_text(&self) -> String {
        let mut profiles: Vec<_> = self.0.iter().collect();
        profiles.sort_by_key(|(it, _)| (it.sku.is_none(), &it.sku, it.ranks.is_none(), it.ranks));
        let profile = |(hardware, profile): (&Hardware, &Profile)| {
            let collective = |(name, entries): (&String, &Vec<Entry>)| {
                field(name, block(['[', ']'], entries.iter().map(Entry::to_text)))
            };
            let fields = [
                hardware.sku.as_ref().map(|sku| field("sku", Json::from(sku.as_str()))),
                hardware.ranks.map(|ranks| field("scale", ranks)),
                Some(field("collectives", block(['{', '}'], profile.iter().map(collective)))),
            ];
            block(['{', '}'], fields.into_iter().flatten())
        };
        let profiles = block(['[', ']'], profiles.into_iter().map(profile));
        block(['{', '}'], [field("version", VERSION), field("profiles", profiles)]) + "\n"
    }
}

fn field(name: &str, value: impl std::fmt::Display) -> String {
    format!("{}: {value}", Json::from(name))
}

fn block([open, close]: [char; 2], items: impl IntoIterator<Item = String>) -> String {
    match items.into_iter().collect::<Vec<_>>().join(",\n") {
        inner if inner.is_empty() => format!("{open}{close}"),
        inner => format!("{open}\n  {}\n{close}", inner.replace('\n', "\n  ")),
    }
}

fn entries(collectives: &Config, name: &str, unknown: &mut Vec<String>) -> Result<Vec<Entry>> {
    let listed = match collectives.get(name) {
        Some(Json::Array(_)) => collectives.sections(name)?,
        Some(Json::Object(_)) => collectives
            .required_section(name)?
            .respelled(&["configs"], unknown)?
            .sections("configs")?,
        _ => return Err(collectives.refuse(name, "must be a list of entries")),
    };
    let read = |entry: &Config| Entry::read(&entry.respelled(&Entry::KEYS, unknown)?);
    let mut entries = listed.iter().map(read).collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.bytes);
    Ok(entries)
}

impl Entry {
    const KEYS: [&str; 6] =
        ["message_size", "algorithm", "nblocks", "nthreads", "symmetric_memory", "time_us"];

    fn read(entry: &Config) -> Result<Self> {
        let missing = |key| entry.refuse(key, "is missing");
        // Zero stands for the default.
        let size = |key| Ok::<_, Error>(entry.optional_count(&[key])?.filter(|&count| count > 0));
        Ok(Self {
            bytes: entry
                .count_in(&["message_size"], 1..=1 << 53)?
                .ok_or_else(|| missing("message_size"))?,
            algorithm: entry.word(&["algorithm"])?.ok_or_else(|| missing("algorithm"))?,
            geometry: Geometry { blocks: size("nblocks")?, threads: size("nthreads")? },
            is_symmetric: entry.flag("symmetric_memory")?.unwrap_or(false),
            microseconds: entry.optional(&["time_us"], "a number", Json::as_f64)?,
        })
    }

    fn to_text(&self) -> String {
        let fields = [
            Some(field("message_size", self.bytes)),
            Some(field("algorithm", Json::from(self.algorithm.as_str()))),
            self.geometry.blocks.map(|blocks| field("nblocks", blocks)),
            self.geometry.threads.map(|threads| field("nthreads", threads)),
            self.is_symmetric.then(|| field("symmetric_memory", true)),
            self.microseconds.map(|time| field("time_us", Json::from(time))),
        ];
        format!("{{{}}}", fields.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
