//! Looks values up in a Hugging Face `config.json`, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result, text};

const MAX_BYTES: usize = 16 << 20;

/// One object of the file. Unknown keys are ignored, and null counts as absent.
#[derive(Clone, Debug)]
pub(super) struct Config {
    path: PathBuf,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
}

impl Config {
    /// `path` is the file or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("config.json") } else { path.into() };
        match serde_json::from_str(&without_python_numbers(&text::read(&path, MAX_BYTES)?)) {
            Ok(Value::Object(entries)) => Ok(Self { path, prefix: String::new(), entries }),
            Ok(_) => Err(Error::file(path, "must hold one JSON object")),
            Err(error) => Err(Error::file(path, format!("is not valid JSON: {error}"))),
        }
    }

    pub fn refuse(&self, key: &str, problem: impl AsRef<str>) -> Error {
        Error::file(&self.path, format!("{}{key} {}", self.prefix, problem.as_ref()))
    }

    /// The first of `keys` that is present, read by `read`. `wanted` says what that accepts.
    pub fn optional<'a, T>(
        &'a self,
        keys: &[&str],
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let present = keys
            .iter()
            .find_map(|key| Some((key, self.entries.get(*key).filter(|value| !value.is_null())?)));
        let refusal = |key, value: &Value| {
            self.refuse(key, format!("must be {wanted}, not {:.60}", value.to_string()))
        };
        present.map(|(key, value)| read(value).ok_or_else(|| refusal(key, value))).transpose()
    }

    pub fn optional_count(&self, keys: &[&str]) -> Result<Option<usize>> {
        let whole = |value: &Value| {
            value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..=1e9).contains(number))
        };
        self.optional(keys, "a whole number from 0 to 10^9", |value| {
            whole(value).map(|number| number as usize)
        })
    }

    pub fn count(&self, keys: &[&str]) -> Result<usize> {
        self.optional_count(keys)?.ok_or_else(|| self.refuse(keys[0], "is missing"))
    }

    /// In lower case.
    pub fn word(&self, keys: &[&str]) -> Result<Option<String>> {
        self.optional(keys, "a string", |value| Some(value.as_str()?.trim().to_ascii_lowercase()))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let entries = self.optional(&[key], "an object", Value::as_object)?.cloned();
        Ok(entries.map(|entries| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            entries,
        }))
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become strings: harmless under a key
/// that is ignored, and refused by name under one that is read.
fn without_python_numbers(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(letter) = rest.chars().next() {
        if !in_string
            && let Some(word) =
                ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| rest.starts_with(word))
        {
            result += &format!("\"{word}\"");
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= letter == '"' && !escaped;
        escaped = in_string && letter == '\\' && !escaped;
        result.push(letter);
        rest = &rest[letter.len_utf8()..];
    }
    result
}
