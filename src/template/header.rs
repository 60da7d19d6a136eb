//! The comment at the top of a template that declares its parameters and arguments, in TOML.

use indexmap::IndexMap;
use serde::Deserialize;

use super::value::{Kind, Parameter, Value, is_identifier};
use crate::{DType, Target, text::toml_error};

const OPENING: &str = "/* warpsmith";
const FORMAT: i64 = 1;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    #[serde(rename = "format")]
    _format: i64,
    /// The name of the `extern "C"` function.
    pub kernel: String,
    #[serde(default)]
    pub about: String,
    /// Where it can run; everywhere, if absent.
    pub targets: Option<Vec<String>>,
    /// Dynamic shared memory: a number, or the name of an int parameter.
    pub shared_bytes: Option<Value>,
    #[serde(default)]
    pub parameters: IndexMap<String, Parameter>,
    #[serde(default)]
    pub arguments: IndexMap<String, ArgumentType>,
}

/// The type of a kernel argument, written as in C++.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum ArgumentType {
    Int32,
    Fp32,
    TensorMap,
    Symmetric,
    /// `element` is a dtype or the name of a dtype parameter.
    View {
        element: String,
        is_const: bool,
    },
}

impl TryFrom<String> for ArgumentType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let inside = text.strip_prefix("View<").and_then(|rest| rest.strip_suffix('>'));
        let words: Option<Vec<&str>> = inside.map(|inside| inside.split_whitespace().collect());
        match (text.as_str(), words.as_deref()) {
            ("int32", _) => Ok(Self::Int32),
            ("fp32", _) => Ok(Self::Fp32),
            ("TensorMap", _) => Ok(Self::TensorMap),
            ("Symmetric", _) => Ok(Self::Symmetric),
            (_, Some(["const", element])) => {
                Ok(Self::View { element: (*element).into(), is_const: true })
            }
            (_, Some([element])) => Ok(Self::View { element: (*element).into(), is_const: false }),
            _ => Err(format!(
                "an argument is int32, fp32, TensorMap, Symmetric, View<T> or View<const T>, not {text:?}"
            )),
        }
    }
}

impl Header {
    /// The header, and the text with the header blanked, so that its lines keep their numbers and
    /// its wording stays out of the variants' ids.
    pub fn split(text: &str) -> Result<(Self, String), String> {
        let start =
            text.find(OPENING).ok_or(format!("has no header; one starts with `{OPENING}`"))?;
        let (before, rest) = (&text[..start], &text[start + OPENING.len()..]);
        let (inside, after) = rest.split_once("*/").ok_or("its header has no closing `*/`")?;
        let blank = |text: &str| "\n".repeat(text.matches('\n').count());

        // Padded, so that the parser's line numbers are the file's.
        let padded = blank(before) + inside;
        let table: toml::Table = padded.parse().map_err(|error| toml_error(&error, &padded))?;
        match table.get("format").and_then(toml::Value::as_integer) {
            Some(FORMAT) => {}
            Some(format) => {
                return Err(format!("has format {format}; this release reads format {FORMAT}"));
            }
            None => return Err(format!("its header needs the line `format = {FORMAT}`")),
        }
        let mut header: Self =
            toml::from_str(&padded).map_err(|error| toml_error(&error, &padded))?;
        header.validate()?;
        Ok((header, format!("{before}{}{after}", blank(inside))))
    }

    fn validate(&mut self) -> Result<(), String> {
        let names = self.parameters.keys().chain(self.arguments.keys()).chain([&self.kernel]);
        if let Some(name) = names.into_iter().find(|name| !is_identifier(name)) {
            return Err(format!("{name:?} is not a C identifier"));
        }
        for (name, parameter) in &mut self.parameters {
            if super::render::RESERVED.contains(&name.as_str()) {
                return Err(format!("parameter {name} has a name that is reserved"));
            }
            parameter.validate().map_err(|rule| format!("parameter {name}: {rule}"))?;
        }
        for name in self.targets.iter_mut().flatten() {
            *name = name.parse::<Target>().map_err(|error| error.to_string())?.name().into();
        }
        let is =
            |name: &str, kind| self.parameters.get(name).is_some_and(|found| found.kind == kind);
        for (name, argument) in &self.arguments {
            if let ArgumentType::View { element, .. } = argument
                && !is(element, Kind::Dtype)
                && element.parse::<DType>().is_err()
            {
                return Err(format!("argument {name}: {element:?} is no dtype or dtype parameter"));
            }
        }
        match &self.shared_bytes {
            None | Some(Value::Int(0..)) => Ok(()),
            Some(Value::Word(name)) if is(name, Kind::Int) => Ok(()),
            Some(other) => {
                Err(format!("shared_bytes must be a size or an int parameter, not {other}"))
            }
        }
    }
}
