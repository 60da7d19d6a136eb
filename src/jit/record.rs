//! Adds the kernels that a process uses to a manifest, for `warpsmith prewarm`.
//!
//! Each is appended in one write as it is first used. So all the ranks of a job can share the
//! file, and it is whole however they end.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde_json::json;

use super::Occasion;
use crate::{
    Target,
    cache::partial_file,
    sync::locked,
    template::{Bound, Home, Value},
};

const HEADING: &str =
    "# The kernels that a job has used. `warpsmith prewarm` builds them.\nformat = 1\n";

pub(super) struct Recorder {
    /// `None` once it has failed.
    path: Mutex<Option<PathBuf>>,
}

impl Recorder {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path: Mutex::new(path) }
    }

    pub fn note(&self, bound: &Bound<'_>, target: Target, chosen_for: Option<&Occasion>) {
        let mut path = locked(&self.path);
        if let Some(file) = &*path
            && let Err(why) = append(file, &table(bound, target, chosen_for))
        {
            tracing::warn!("kernels are not being recorded in {}: {why}", file.display());
            *path = None;
        }
    }
}

fn table(bound: &Bound<'_>, target: Target, chosen_for: Option<&Occasion>) -> String {
    let template = bound.template;
    let (key, name) = match &template.home {
        Home::BuiltIn => ("template", template.name().to_owned()),
        Home::Text(text) => ("source", text.clone()),
        Home::Folder(_) => {
            let path = PathBuf::from(template.path());
            ("file", std::path::absolute(&path).unwrap_or(path).display().to_string())
        }
    };
    // Names and words are identifiers, which JSON and TOML spell alike.
    let pair = |(name, value): (&String, &Value)| format!("{name} = {}", json!(value));
    let parameters = bound.values.iter().map(pair).collect::<Vec<_>>().join(", ");
    let name = toml::Value::from(name);
    let choice = chosen_for.map_or(String::new(), |Occasion { gpu, key }| {
        format!("chosen_for = {{ gpu = {}, key = {key:?} }}\n", toml::Value::from(gpu.as_str()))
    });
    format!(
        "\n[[kernel]]\n{key} = {name}\ntarget = \"{target}\"\n{choice}parameters = {{ {parameters} }}\n"
    )
}

fn append(path: &Path, table: &str) -> io::Result<()> {
    if !fs::exists(path)? {
        let mut new = partial_file(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        new.write_all(HEADING.as_bytes())?;
        // Another rank may have been quicker.
        let _ = new.persist_noclobber(path);
    }
    let text = if path.is_file() { fs::read_to_string(path)? } else { "not a file".into() };
    if text.contains(table) {
        return Ok(());
    }
    let addition = if text.is_empty() { format!("{HEADING}{table}") } else { table.into() };
    // Other tables need no second look, and parsing them for each kernel would be slow.
    let top = text.split("\n[[").next().unwrap_or_default();
    let parsed = format!("{top}\n{addition}").parse::<toml::Table>().ok();
    if parsed.and_then(|parsed| parsed.get("format")?.as_integer()) != Some(1) {
        return Err(io::Error::other("it holds something other than a manifest"));
    }
    File::options().append(true).open(path)?.write_all(addition.as_bytes())
}
