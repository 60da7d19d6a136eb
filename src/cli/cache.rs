//! `warpsmith cache`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use indicatif::HumanBytes;
use serde_json::json;

use super::{Report, note};
use crate::{
    Error, Result, Target,
    cache::{Bundle, Description, Disk, Listed, Maker, bundle::Writer},
    check::{Failure, Outcome},
    jit::{Settings, settings},
};

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Show the cache's size and its cap.
    Stats,
    /// List the entries of the cache, or of a bundle.
    Ls {
        /// List this instead of the cache.
        bundle: Option<PathBuf>,
    },
    /// Check every entry of the cache, or of a bundle, against its checksum.
    Verify {
        /// Check this instead of the cache.
        bundle: Option<PathBuf>,
    },
    /// Remove damaged entries and abandoned files, then the least recently used down to the cap.
    Gc {
        /// The size to leave, such as 500MiB [default: WARPSMITH_CACHE_MAX_BYTES].
        #[arg(long, value_name = "BYTES", value_parser = settings::size)]
        max_bytes: Option<u64>,
        /// Release every pin first.
        #[arg(long)]
        unpin: bool,
    },
    /// Write the cache's entries into a bundle.
    Export {
        /// The bundle to write.
        file: PathBuf,
        /// Only for these architectures.
        #[arg(long, value_delimiter = ',')]
        target: Vec<Target>,
    },
    /// Copy bundles into the cache. If any is damaged, nothing changes.
    Import {
        /// The bundles to read.
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Keep these kernels when the cache is full.
        #[arg(long)]
        pin: bool,
    },
}

pub(super) fn run(action: &Action) -> Outcome<Report> {
    let disk = Settings::from_environment().0.disk;
    let root = || match disk.root() {
        // A cache that is not there yet is empty, but one that cannot be read is not.
        Some(root) if !matches!(root.try_exists(), Ok(false)) => {
            root.read_dir().map(|_| &disk).map_err(|error| Error::file(root, error))
        }
        Some(_) => Ok(&disk),
        None => Err(Error::argument("WARPSMITH_CACHE_DIR", "must be set, as HOME is not")),
    };
    let cache = || match (root()?, disk.unreadable_folder()) {
        (_, Some((folder, error))) => Err(Error::file(folder, error)),
        (disk, None) => Ok(disk),
    };
    Ok(match action {
        Action::Stats => stats(cache()?),
        Action::Ls { bundle: Some(path) } => list_bundle(&Bundle::open(path)?),
        Action::Ls { bundle: None } => list_cache(cache()?),
        Action::Verify { bundle: Some(path) } => {
            let bundle = Bundle::open(path)?;
            verify(bundle.records().iter().map(|record| bundle.read(record).err()))
        }
        Action::Verify { bundle: None } => verify(cache()?.list().map(|listed| damage(&listed))),
        Action::Gc { max_bytes, unpin } => collect(cache()?, *max_bytes, *unpin)?,
        Action::Export { file, target } => export(cache()?, file, target)?,
        Action::Import { files, pin } => import(root()?, files, *pin)?,
    })
}

fn stats(disk: &Disk) -> Report {
    let (mut entries, mut bytes, mut pinned) = (0u64, 0, 0u64);
    let mut kinds: BTreeMap<String, BTreeMap<String, u64>> = BTreeMap::new();
    for listed in disk.list() {
        entries += 1;
        bytes += listed.bytes;
        pinned += u64::from(listed.is_pinned);
        if let Some(made) = listed.describe() {
            *kinds.entry(made.target).or_default().entry(made.kernel).or_default() += 1;
        }
    }
    let (path, cap) = (disk.root().unwrap_or(Path::new("")).display(), disk.max_bytes());
    let of_target = |(target, kernels): (&String, &BTreeMap<String, u64>)| {
        let counts: Vec<_> =
            kernels.iter().map(|(name, count)| format!("{count} {name}")).collect();
        format!("{:<9}{}", format!("{target}:"), counts.join(", "))
    };
    let lines = [
        format!("folder:  {path}"),
        format!("entries: {entries}, {pinned} pinned"),
        format!("size:    {} of {}", HumanBytes(bytes), HumanBytes(cap)),
    ];
    let json = json!({
        "path": path.to_string(), "entries": entries, "pinned": pinned, "bytes": bytes,
        "max_bytes": cap, "targets": kinds,
    });
    Report::new(lines.into_iter().chain(kinds.iter().map(of_target)), json)
}

/// Each entry with its size, and what else is known of it.
fn listing(entries: impl Iterator<Item = Option<(Description, u64, serde_json::Value)>>) -> Report {
    let mut unread = 0;
    let entries = entries.inspect(|entry| unread += usize::from(entry.is_none())).flatten();
    let row = |(made, bytes, more): (Description, u64, serde_json::Value)| {
        let pairs: Vec<_> =
            made.parameters.iter().map(|(name, it)| format!("{name}={it}")).collect();
        let Description { id, target, kernel, compiler, .. } = &made;
        let pin = if more["pinned"] == true { " (pinned)" } else { "" };
        let line = format!(
            "{id:.12} {target:<7} {bytes:>7} {compiler:<10} {kernel} {}{pin}",
            pairs.join(" ")
        );
        let mut json = json!(made);
        json["bytes"] = bytes.into();
        for (key, value) in more.as_object().into_iter().flatten() {
            json[key] = value.clone();
        }
        (line, json)
    };
    let (lines, entries): (Vec<_>, Vec<_>) = entries.map(row).unzip();
    if unread > 0 {
        note(format!("error: {unread} more entries cannot be read; `cache verify` names them"));
    }
    Report::new(lines, json!({ "entries": entries })).succeeded_if(unread == 0)
}

fn list_cache(disk: &Disk) -> Report {
    listing(disk.list().filter_map(|listed| {
        let used = listed.used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let path = listed.path.display().to_string();
        let more = json!({ "path": path, "last_used": used, "pinned": listed.is_pinned });
        let described = listed.describe().map(|made| (made, listed.bytes, more));
        // One that has been evicted since it was listed is not missed.
        (described.is_some() || listed.path.exists()).then_some(described)
    }))
}

fn list_bundle(bundle: &Bundle) -> Report {
    let records = bundle.records().iter();
    listing(records.map(|at| Some((bundle.describe(at)?, at.bytes as u64, json!({})))))
}

/// One that has been evicted since it was listed is not damaged.
fn damage(listed: &Listed) -> Option<Error> {
    let why = listed.read().err().filter(|_| listed.path.exists())?;
    Some(Error::file(&listed.path, why))
}

fn verify(verdicts: impl Iterator<Item = Option<Error>>) -> Report {
    let mut entries = 0;
    let problems: Vec<_> =
        verdicts.inspect(|_| entries += 1).flatten().map(|error| error.to_string()).collect();
    let json = json!({ "entries": entries, "damaged": problems.len(), "problems": problems });
    let summary = format!("{entries} entries, {} damaged", problems.len());
    Report::new(problems.iter().cloned().chain([summary]), json).succeeded_if(problems.is_empty())
}

fn collect(disk: &Disk, max_bytes: Option<u64>, unpin: bool) -> Outcome<Report> {
    let mut damaged = 0;
    for listed in disk.list() {
        let failed = |error| Failure::Wrong(format!("{}: {error}", listed.path.display()));
        if unpin && listed.is_pinned {
            disk.unpin(&listed).map_err(failed)?;
        }
        if listed.is_damaged() {
            disk.remove(&listed).map_err(failed)?;
            damaged += 1;
        }
    }
    let swept = disk.sweep(max_bytes.unwrap_or(disk.max_bytes()));
    if swept.stuck > 0 {
        note(format!("error: {} entries could not be removed", swept.stuck));
    }
    let line = format!(
        "evicted {} entries ({}); removed {damaged} damaged and {} abandoned files; {} entries ({}) are left",
        swept.evicted,
        HumanBytes(swept.freed_bytes),
        swept.orphans,
        swept.entries,
        HumanBytes(swept.bytes)
    );
    let mut json = json!(swept);
    json["damaged"] = damaged.into();
    Ok(Report::new([line], json).succeeded_if(swept.stuck == 0))
}

fn export(disk: &Disk, file: &Path, targets: &[Target]) -> Outcome<Report> {
    let mut writer = Writer::new(file)?;
    let is_wanted = |name: &str| targets.is_empty() || targets.iter().any(|it| it.name() == name);
    let (mut found, mut left_out) = (BTreeSet::new(), 0);
    for listed in disk.list() {
        match listed.read() {
            Ok(entry) if is_wanted(&entry.description.target) => {
                writer.add(&entry)?;
                found.insert(entry.description.target);
            }
            Err(why) if listed.path.exists() => {
                note(format!("error: {}: {why}", listed.path.display()));
                left_out += 1;
            }
            _ => {}
        }
    }
    let root = disk.root().unwrap_or(Path::new("")).display();
    let lack = match targets.iter().find(|target| !found.contains(target.name())) {
        _ if left_out > 0 => {
            Some(format!("{left_out} entries that cannot be read; `cache gc` removes damaged ones"))
        }
        Some(target) => Some(format!("no entries for {target}")),
        None => found.is_empty().then(|| "no entries".into()),
    };
    if let Some(lack) = lack {
        return Err(Failure::Wrong(format!(
            "{} was not written, as the cache {root} has {lack}",
            file.display()
        )));
    }
    let (entries, bytes) = writer.finish()?;
    let line = format!("wrote {entries} entries to {}, {bytes} bytes", file.display());
    Ok(Report::new([line], json!({ "entries": entries, "bytes": bytes })))
}

fn import(disk: &Disk, files: &[PathBuf], pin: bool) -> Outcome<Report> {
    let bundles = files.iter().map(|file| Bundle::open(file)).collect::<Result<Vec<_>>>()?;
    let records =
        || bundles.iter().flat_map(|bundle| bundle.records().iter().map(move |at| (bundle, at)));
    let bytes: u64 = records().map(|(_, record)| record.bytes as u64).sum();
    if bytes > disk.max_bytes() && !pin {
        let rule = format!("is {}, too little for these {bytes} bytes", disk.max_bytes());
        return Err(Error::argument("WARPSMITH_CACHE_MAX_BYTES", rule).into());
    }
    records().try_for_each(|(bundle, record)| bundle.read(record).map(drop))?;

    let mut written = Vec::new();
    for (bundle, record) in records() {
        let entry = bundle.read(record)?;
        let pinned = if pin { disk.pin(&entry.description.id) } else { Ok(()) };
        (pinned.and_then(|()| disk.write(&entry, Maker::Elsewhere)))
            .map_err(|error| Failure::Wrong(format!("the cache cannot be written: {error}")))?;
        written.push((entry.description, record.bytes as u64));
    }
    // Writing the later ones may have evicted the earlier.
    let offered = written.len();
    written.retain(|(made, _)| disk.has_file(made, Maker::Elsewhere));
    let (entries, bytes) = (written.len(), written.iter().map(|(_, bytes)| bytes).sum());
    if entries < offered {
        note(format!(
            "error: {} of {offered} entries do not fit in WARPSMITH_CACHE_MAX_BYTES; raise it, or use --pin",
            offered - entries
        ));
    }
    let line = format!("imported {entries} entries, {}", HumanBytes(bytes));
    Ok(Report::new([line], json!({ "entries": entries, "bytes": bytes }))
        .succeeded_if(entries == offered))
}
