//! Looks values up in a JSON or TOML file, with errors that name the file and the key.

mod parse;

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::{Map, Value};

use self::parse::{MAX_VALUES, TOO_LARGE};
use crate::{Error, Result, error::one_of, text};

const MAX_BYTES: usize = 16 << 20;
const MAX_COUNT: usize = 1 << 30;

/// One object of the file. Null counts as absent. Where a method takes several keys, they are
/// spellings of one, and the first that is present counts.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    path: PathBuf,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    entries: Arc<Map<String, Value>>,
}

impl Config {
    /// `path` is the file or its folder.
    pub fn open_json(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("config.json") } else { path.into() };
        Self::open(&path, parse::json)
    }

    pub fn open_toml(path: &Path) -> Result<Self> {
        Self::open(path, parse::toml)
    }

    fn open(path: &Path, parse: fn(&str) -> Result<Value, String>) -> Result<Self> {
        let problem = match parse(&text::read(path, MAX_BYTES)?) {
            Ok(Value::Object(entries)) => {
                return Ok(Self {
                    path: path.into(),
                    prefix: String::new(),
                    entries: entries.into(),
                });
            }
            Ok(value) if value == TOO_LARGE => too_large(),
            Ok(_) => "must hold one JSON object".into(),
            Err(problem) => problem,
        };
        Err(Error::file(path, problem))
    }

    /// Another JSON file of the same folder, if it is there.
    pub fn beside(&self, name: &str) -> Result<Option<Self>> {
        let path = self.path.with_file_name(name);
        path.is_file().then(|| Self::open_json(&path)).transpose()
    }

    pub fn refuse(&self, key: &str, problem: impl AsRef<str>) -> Error {
        Error::file(
            &self.path,
            format!("{}{} {}", self.prefix, key.escape_debug(), problem.as_ref()),
        )
    }

    /// For what is wrong with no one key.
    pub fn refuse_whole(&self, problem: impl AsRef<str>) -> Error {
        let message = format!("{} {}", self.prefix.trim_end_matches('.'), problem.as_ref());
        Error::file(&self.path, message.trim_start())
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str).filter(|key| self.get(key).is_some())
    }

    /// Whether the key is there, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// Whether `test` holds for any key and its value, at any depth.
    pub fn any_within(&self, test: impl Fn(&str, &Value) -> bool) -> bool {
        let mut objects = vec![&*self.entries];
        while let Some(entries) = objects.pop() {
            if entries.iter().any(|(key, value)| test(key, value)) {
                return true;
            }
            for value in entries.values() {
                objects.extend(items_of(value).iter().filter_map(Value::as_object));
            }
        }
        false
    }

    /// With each key that differs from a `known` one only in case, `_` or `-` spelt as that one.
    /// The other keys are added to `unknown`.
    pub fn respelled(&self, known: &[&str], unknown: &mut Vec<String>) -> Result<Self> {
        let bare = |key: &str| key.replace(['_', '-'], "").to_lowercase();
        let mut entries = Map::new();
        for (key, value) in self.entries.iter() {
            let name = known.iter().copied().find(|name| name == key || bare(name) == bare(key));
            if name.is_none() {
                unknown.push(format!("{}{}", self.prefix, key.escape_debug()));
            }
            if entries.insert(name.unwrap_or(key).into(), value.clone()).is_some() {
                return Err(self.refuse(key, "is given twice, in two spellings"));
            }
        }
        Ok(Self { entries: entries.into(), ..self.clone() })
    }

    /// Refuses any other key, which may be a misspelling.
    pub fn only(&self, known: &[&str]) -> Result<()> {
        match self.keys().find(|key| !known.contains(key)) {
            Some(key) => {
                Err(self.refuse(key, format!("is not known; a key here is {}", one_of(known))))
            }
            None => Ok(()),
        }
    }

    fn find<'k>(&self, keys: &[&'k str]) -> Result<Option<(&'k str, &Value)>> {
        match keys.iter().find_map(|key| Some((*key, self.get(key)?))) {
            Some((key, value)) if items_of(value).iter().any(|item| item == TOO_LARGE) => {
                Err(self.refuse(key, too_large()))
            }
            found => Ok(found),
        }
    }

    fn refuse_value(&self, key: &str, wanted: &str, value: &Value) -> Error {
        self.refuse(key, format!("must be {wanted}, not {:.60}", value.to_string()))
    }

    /// The value as `read` gives it. `wanted` says what that accepts.
    pub fn optional<'a, T>(
        &'a self,
        keys: &[&str],
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |(key, value)| read(value).ok_or_else(|| self.refuse_value(key, wanted, value));
        self.find(keys)?.map(read).transpose()
    }

    /// The same for a list, or for one value that stands for a list of one.
    pub fn list<'a, T>(
        &'a self,
        keys: &[&str],
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        let Some((key, value)) = self.find(keys)? else { return Ok(Vec::new()) };
        items_of(value)
            .iter()
            .map(|item| read(item).ok_or_else(|| self.refuse_value(key, wanted, item)))
            .collect()
    }

    pub fn count_in(&self, keys: &[&str], range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.optional(keys, &whole_numbers(&range), |value| whole_number(value, &range))
    }

    pub fn counts(&self, keys: &[&str], range: RangeInclusive<usize>) -> Result<Vec<usize>> {
        self.list(keys, &whole_numbers(&range), |value| whole_number(value, &range))
    }

    pub fn optional_count(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.count_in(keys, 0..=MAX_COUNT)
    }

    pub fn count(&self, keys: &[&str]) -> Result<usize> {
        let missing = || self.refuse_whole(format!("lacks {}", one_of(keys)));
        self.count_in(keys, 1..=MAX_COUNT)?.ok_or_else(|| match keys {
            [key] => self.refuse(key, "is missing"),
            _ => missing(),
        })
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        let number = |value: &Value| Some(value.as_f64()? as f32);
        self.optional(&[key], "a positive number", |it| {
            number(it).filter(|x| x.is_finite() && *x > 0.0)
        })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.optional(&[key], "true or false", Value::as_bool)
    }

    /// In lower case.
    pub fn word(&self, keys: &[&str]) -> Result<Option<String>> {
        self.optional(keys, "a string", |value| Some(value.as_str()?.trim().to_ascii_lowercase()))
    }

    /// The meaning of a word that must be one of `choices`.
    pub fn choice<T: Copy>(&self, keys: &[&str], choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(((key, _), word)) = self.find(keys)?.zip(self.word(keys)?) else {
            return Ok(None);
        };
        let meaning = choices.iter().find(|(name, _)| *name == word).ok_or_else(|| {
            let names = one_of(choices.iter().map(|(name, _)| name));
            self.refuse(key, format!("{word:?} is not supported; it must be {names}"))
        })?;
        Ok(Some(meaning.1))
    }

    pub fn required_choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        self.choice(&[key], choices)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    fn child(&self, name: &str, entries: &Map<String, Value>) -> Self {
        let prefix = format!("{}{}.", self.prefix, name.escape_debug());
        Self { path: self.path.clone(), prefix, entries: entries.clone().into() }
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let entries = self.optional(&[key], "an object", Value::as_object)?;
        Ok(entries.map(|entries| self.child(key, entries)))
    }

    pub fn required_section(&self, key: &str) -> Result<Self> {
        self.section(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    /// They are numbered from 1 in messages.
    pub fn sections(&self, key: &str) -> Result<Vec<Self>> {
        let tables = (1..).zip(self.list(&[key], "a table", Value::as_object)?);
        Ok(tables
            .map(|(number, entries)| self.child(&format!("{key}[{number}]"), entries))
            .collect())
    }
}

fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn too_large() -> String {
    format!("passes the limit of {MAX_VALUES} values in a file")
}

fn whole_numbers(range: &RangeInclusive<usize>) -> String {
    format!("a whole number from {} to {}", range.start(), range.end())
}

fn whole_number(value: &Value, range: &RangeInclusive<usize>) -> Option<usize> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0)?;
    Some(number as usize).filter(|number| range.contains(number))
}
