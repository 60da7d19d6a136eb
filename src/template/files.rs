//! The files of templates/, as the build script provides them.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, OnceLock},
};

use super::render::Parsed;

struct File {
    text: &'static str,
    /// Each is parsed once, as that would be most of the cost of a disk hit.
    parsed: OnceLock<Result<Parsed, String>>,
}

static FILES: LazyLock<BTreeMap<&str, File>> = LazyLock::new(|| {
    texts().into_iter().map(|(name, text)| (name, File { text, parsed: OnceLock::new() })).collect()
});

#[cfg(not(live_templates))]
fn texts() -> Vec<(&'static str, &'static str)> {
    include!(concat!(env!("OUT_DIR"), "/templates.rs"))
}

#[cfg(live_templates)]
fn texts() -> Vec<(&'static str, &'static str)> {
    let root = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/templates"));
    let read = |name: String| {
        let text = std::fs::read_to_string(root.join(&name)).expect("a template can be read");
        (&*name.leak(), &*text.leak())
    };
    super::walk::names(root).expect("templates/ can be listed").into_iter().map(read).collect()
}

pub(super) fn text(name: &str) -> Option<&'static str> {
    FILES.get(name).map(|file| file.text)
}

pub(super) fn header(name: &str) -> Option<&'static Result<Parsed, String>> {
    FILES.get(name).map(|file| file.parsed.get_or_init(|| Parsed::new(file.text)))
}

/// The declarations of a template, with each `#include` of a built-in block replaced by its lines.
/// In a block, `one_of = "FOLDER/"` stands for the names of that folder's headers.
pub(super) fn with_shared_blocks(declarations: &str) -> String {
    let expand = |line: &str| {
        let name = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
        let block = name.filter(|name| name.ends_with(".toml")).and_then(text);
        block.map_or_else(|| format!("{line}\n"), |block| with_shared_blocks(&with_choices(block)))
    };
    declarations.lines().map(expand).collect()
}

fn with_choices(block: &str) -> String {
    let mut pieces = block.split("one_of = \"");
    let before = pieces.next().unwrap_or_default().to_owned();
    pieces.filter_map(|piece| piece.split_once('"')).fold(before, |text, (folder, rest)| {
        let stems = FILES.keys().filter_map(|name| name.strip_prefix(folder)?.strip_suffix(".cuh"));
        format!("{text}one_of = {:?}{rest}", Vec::from_iter(stems))
    })
}

/// Whether a compiler's name for a file is one of Warpsmith's own.
pub(crate) fn is_built_in_file(name: &str) -> bool {
    FILES.contains_key(name) || name == "language/entry.cuh"
}
