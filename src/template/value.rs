//! A template parameter: its declaration, and the typed values that it admits.

use std::{borrow::Cow, fmt};

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{DType, error::one_of};

/// A parameter's value. There is no free text, so nothing that a caller passes becomes code.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, expecting = "a whole number, true, false or a word")]
#[non_exhaustive]
pub enum Value {
    /// For an int.
    Int(i64),
    /// For a bool.
    Bool(bool),
    /// A dtype's name or one of a declared list of identifiers.
    Word(Cow<'static, str>),
}

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Self::Int(i64::try_from(value).unwrap_or(i64::MAX))
    }
}

impl From<i32> for Value {
    fn from(value: i32) -> Self {
        Self::Int(value.into())
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<&'static str> for Value {
    fn from(word: &'static str) -> Self {
        Self::Word(word.into())
    }
}

impl From<DType> for Value {
    fn from(dtype: DType) -> Self {
        dtype.name().into()
    }
}

impl Value {
    /// Reads a value from a command line. The parameter decides later whether it fits.
    pub(crate) fn parse(text: &str) -> Self {
        let flag = || text.to_ascii_lowercase().parse().map(Self::Bool);
        text.parse()
            .map(Self::Int)
            .or_else(|_| flag())
            .unwrap_or(Self::Word(text.to_owned().into()))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
            Self::Word(word) => word.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Int,
    Bool,
    Dtype,
    Choice,
}

/// One entry of a header's `[parameters]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameter {
    #[serde(rename = "type")]
    pub kind: Kind,
    #[serde(default)]
    pub about: String,
    pub default: Option<Value>,
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub multiple_of: Option<i64>,
    pub one_of: Option<Vec<Value>>,
    /// Those that format 2 has added, too.
    #[serde(skip)]
    pub takes_any_dtype: bool,
}

/// A header's `[parameters]`. Each is a table, or for short its type or its default.
pub(super) fn declarations<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<IndexMap<String, Parameter>, D::Error> {
    struct Declared(Parameter);
    struct Forms;

    impl<'de> de::Visitor<'de> for Forms {
        type Value = Parameter;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a table, a type such as \"int\", a whole number, true or false")
        }

        fn visit_i64<E>(self, default: i64) -> Result<Parameter, E> {
            Ok(Parameter::plain(Kind::Int, Some(Value::Int(default))))
        }

        fn visit_bool<E>(self, default: bool) -> Result<Parameter, E> {
            Ok(Parameter::plain(Kind::Bool, Some(default.into())))
        }

        fn visit_str<E: de::Error>(self, kind: &str) -> Result<Parameter, E> {
            Ok(Parameter::plain(Kind::deserialize(de::value::StrDeserializer::new(kind))?, None))
        }

        fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Parameter, A::Error> {
            Parameter::deserialize(de::value::MapAccessDeserializer::new(table))
        }
    }

    impl<'de> Deserialize<'de> for Declared {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_any(Forms).map(Self)
        }
    }

    let declared = IndexMap::<String, Declared>::deserialize(deserializer)?;
    Ok(declared.into_iter().map(|(name, it)| (name, it.0)).collect())
}

impl Parameter {
    fn plain(kind: Kind, default: Option<Value>) -> Self {
        let (about, [min, max, multiple_of]) = (String::new(), [None; 3]);
        Self { kind, about, default, min, max, multiple_of, one_of: None, takes_any_dtype: false }
    }

    /// The first of `words` is its default.
    pub fn choice(about: String, words: &[Value]) -> Self {
        let first = words.first().cloned();
        Self { about, one_of: Some(words.into()), ..Self::plain(Kind::Choice, first) }
    }

    /// Checks the declaration itself, and spells its dtypes the usual way.
    pub fn validate(&mut self) -> Result<(), String> {
        let has_range = self.min.is_some() || self.max.is_some() || self.multiple_of.is_some();
        if has_range && self.kind != Kind::Int {
            return Err("only an int can have min, max or multiple_of".into());
        }
        if self.multiple_of.is_some_and(|step| step <= 0) {
            return Err("multiple_of must be positive".into());
        }
        if self.kind == Kind::Choice && self.one_of.as_ref().is_none_or(Vec::is_empty) {
            return Err("a choice needs a one_of list".into());
        }
        if let Some(listed) = &self.one_of {
            let typed = listed.iter().map(|value| {
                self.typed(value)
                    .ok_or_else(|| format!("{:?} does not fit its type", value.to_string()))
            });
            self.one_of = Some(typed.collect::<Result<_, _>>()?);
        }
        let default = self.default.as_ref().map(|value| self.admit(value)).transpose();
        self.default = default.map_err(|rule| format!("its default {rule}"))?;
        Ok(())
    }

    /// The value in its usual spelling, or the rule that it breaks.
    pub fn admit(&self, value: &Value) -> Result<Value, String> {
        let in_range = |value: &Value| match *value {
            Value::Int(number) => {
                self.min.is_none_or(|min| number >= min)
                    && self.max.is_none_or(|max| number <= max)
                    && self.multiple_of.is_none_or(|step| number % step == 0)
            }
            _ => true,
        };
        self.typed(value)
            .filter(in_range)
            .filter(|value| self.one_of.as_ref().is_none_or(|listed| listed.contains(value)))
            .ok_or_else(|| format!("must be {}, not {:?}", self.rule(), value.to_string()))
    }

    fn typed(&self, value: &Value) -> Option<Value> {
        match (self.kind, value) {
            (Kind::Int, Value::Int(_)) | (Kind::Bool, Value::Bool(_)) => Some(value.clone()),
            (Kind::Dtype, Value::Word(word)) => word
                .parse::<DType>()
                .ok()
                .filter(|it| it.is_of_kernels(self.takes_any_dtype))
                .map(Value::from),
            (Kind::Choice, Value::Word(word)) if is_identifier(word) => Some(value.clone()),
            _ => None,
        }
    }

    /// What the parameter admits, in words.
    pub fn rule(&self) -> String {
        if let Some(listed) = &self.one_of {
            return one_of(listed);
        }
        let mut rule = match (self.kind, self.multiple_of) {
            (Kind::Bool, _) => "true or false".to_owned(),
            (Kind::Int, Some(step)) => format!("a multiple of {step}"),
            (Kind::Int, None) => "a whole number".to_owned(),
            _ if self.takes_any_dtype => "a dtype".to_owned(),
            _ => "a dtype of format 1".to_owned(),
        };
        rule.extend(self.min.map(|min| format!(" from {min}")));
        rule.extend(self.max.map(|max| format!(" up to {max}")));
        rule
    }
}

pub(crate) fn is_identifier(word: &str) -> bool {
    word.starts_with(|first: char| !first.is_ascii_digit())
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}
