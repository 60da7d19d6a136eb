//! Chooses among a checkpoint's files as transformers does.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use super::shard::{MAX_JSON_BYTES, Shard};
use crate::{Error, Result, text};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Files {
    /// In the order in which transformers reads them.
    pub paths: Vec<PathBuf>,
    /// The file of each tensor, if there is an index.
    pub index: BTreeMap<String, PathBuf>,
}

impl Files {
    /// `path` is a file or a folder. `named` is the config's `transformers_weights`.
    pub fn of(path: &Path, named: Option<&str>) -> Result<Self> {
        let single = |path: PathBuf| Self { paths: vec![path], index: BTreeMap::new() };
        if !path.is_dir() {
            return Ok(single(path.into()));
        }
        let usual = [SINGLE, INDEX].into_iter().find(|name| path.join(name).is_file());
        let Some(name) = named.or(usual) else { return Self::loose(path) };
        let file = inside(path, name).ok_or_else(|| {
            Error::file(
                path,
                format!("has the transformers_weights {name:?}, which are outside it"),
            )
        })?;
        if name.ends_with(".json") { Self::indexed(path, &file) } else { Ok(single(file)) }
    }

    fn indexed(folder: &Path, path: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let Index { weight_map } = serde_json::from_str(&text::read(path, MAX_JSON_BYTES)?)
            .map_err(|error| Error::file(path, format!("is not a valid index: {error}")))?;
        let names = BTreeSet::from_iter(weight_map.values());
        let mut paths = Vec::from_iter(names.into_iter().filter_map(|name| inside(folder, name)));
        paths = indexmap::IndexSet::<PathBuf>::from_iter(paths).into_iter().collect();
        let place = |(tensor, file): (String, String)| match inside(folder, &file) {
            Some(file) => Ok((tensor, file)),
            None => Err(Error::file(
                path,
                format!("puts {tensor:?} in {file:?}, which is outside its folder"),
            )),
        };
        Ok(Self { paths, index: weight_map.into_iter().map(place).collect::<Result<_>>()? })
    }

    /// transformers would find nothing here, but engines read every file.
    fn loose(folder: &Path) -> Result<Self> {
        let listing = folder.read_dir().map_err(|error| Error::file(folder, error))?;
        let mut names =
            Vec::from_iter(listing.flatten().map(|file| PathBuf::from(file.file_name())));
        // macOS leaves a hidden `._` file beside each one that it copies.
        names.retain(|name| !name.as_os_str().as_encoded_bytes().starts_with(b"."));
        names.sort();
        let with = |end: &'static str| {
            names.iter().filter(move |name| name.extension().is_some_and(|it| it == end))
        };
        let paths = Vec::from_iter(with("safetensors").map(|name| folder.join(name)));
        if paths.is_empty() {
            let other = ["bin", "pt", "pth", "gguf"].into_iter().flat_map(with).next();
            let other = other.map(|name| format!(", and {} cannot be read", name.display()));
            return Err(Error::file(
                folder,
                format!("has no safetensors file{}", other.unwrap_or_default()),
            ));
        }
        Ok(Self { paths, index: BTreeMap::new() })
    }
}

fn inside(folder: &Path, name: &str) -> Option<PathBuf> {
    Path::new(name).components().try_fold(folder.to_owned(), |path, part| match part {
        Component::Normal(part) => Some(path.join(part)),
        Component::CurDir => Some(path),
        _ => None,
    })
}

/// transformers adds an adapter that lies beside a model to its weights.
pub(super) fn refuse_adapter(folder: &Path, layer: usize, block: &str) -> Result<()> {
    let config = folder.join("adapter_config.json");
    let adapts = |adapter: Shard| {
        let block = format!("layers.{layer}.{block}");
        adapter.header.offset_keys().iter().any(|name| name.contains(&block))
    };
    if config.is_file()
        && Shard::open(&folder.join("adapter_model.safetensors")).ok().is_none_or(adapts)
    {
        return Err(Error::file(
            config,
            format!("adapts layer {layer}, which is not supported; merge the adapter first"),
        ));
    }
    Ok(())
}
