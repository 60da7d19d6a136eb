//! From JSON or TOML to a tree of values whose size is bounded.

use std::{cell::Cell, fmt};

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::text;

/// A value takes fifty times the room of its text at worst, so a file's size is not limit enough.
pub(super) const MAX_VALUES: usize = 1 << 20;
/// TOML's parser holds every token, and cannot leave any out.
const MAX_TOML_TOKENS: usize = 1 << 22;
/// Stands for a list or an object that passed [`MAX_VALUES`]. That is an error only if it is read.
pub(super) const TOO_LARGE: &str = "\0too large";

pub(super) fn json(text: &str) -> Result<Value, String> {
    let text = without_python_numbers(text);
    let mut parser = serde_json::Deserializer::from_str(&text);
    let value = Bounded(&Cell::new(MAX_VALUES)).deserialize(&mut parser);
    let value = value.and_then(|value| parser.end().map(|()| value));
    value.map_err(|error| format!("is not valid JSON: {error}"))
}

pub(super) fn toml(text: &str) -> Result<Value, String> {
    if toml_parser::Source::new(text).lex().nth(MAX_TOML_TOKENS).is_some() {
        return Err(format!("passes the limit of {MAX_TOML_TOKENS} words, signs and spaces"));
    }
    toml::Deserializer::parse(text)
        .and_then(|parser| Bounded(&Cell::new(MAX_VALUES)).deserialize(parser))
        .map_err(|error| format!("is not valid TOML: {}", text::toml_error(&error, text)))
}

/// Builds a value out of as many as are left.
#[derive(Clone, Copy)]
struct Bounded<'a>(&'a Cell<usize>);

impl Bounded<'_> {
    fn take_one(self) -> bool {
        self.0.replace(self.0.get().saturating_sub(1)) > 0
    }

    /// What a dropped container held is free again.
    fn dropped(self, left_before: usize) -> Value {
        self.0.set(left_before);
        TOO_LARGE.into()
    }
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! visit_plain {
    ($($name:ident: $type:ty),*) => {$(
        fn $name<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value of at most 64 bits")
    }

    visit_plain!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    /// What JSON lacks becomes a string, to be refused by the name of its key.
    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(if number.is_finite() { number.into() } else { number.to_string().into() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let (left_before, mut items) = (self.0.get(), Vec::new());
        while let Some(item) = source.next_element_seed(self)? {
            if !self.take_one() {
                return IgnoredAny.visit_seq(source).map(|_| self.dropped(left_before));
            }
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let (left_before, mut entries) = (self.0.get(), Map::with_capacity(1));
        while let Some(key) = source.next_key()? {
            let value = source.next_value_seed(self)?;
            if !self.take_one() {
                return IgnoredAny.visit_map(source).map(|_| self.dropped(left_before));
            }
            entries.insert(key, value);
        }
        Ok(entries.into())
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
