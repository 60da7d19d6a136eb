//! The comment at the top of a template that declares its parameters and arguments, in TOML.

use indexmap::IndexMap;
use serde::Deserialize;

use super::{
    Autotune, files,
    value::{Kind, Parameter, Value, is_identifier},
};
use crate::{DType, Target, text::toml_error};

const OPENING: &str = "/* warpsmith";
const FORMAT: i64 = 1;
/// Whole warps on every target.
const DEFAULT_THREADS: Value = Value::Int(256);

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
    /// Of a block, in the same way. The built-in ops choose their own.
    #[serde(default = "default_threads")]
    pub threads: Value,
    pub autotune: Option<Autotune>,
    #[serde(default)]
    pub parameters: IndexMap<String, Parameter>,
    #[serde(default)]
    pub arguments: IndexMap<String, ArgumentType>,
}

fn default_threads() -> Value {
    DEFAULT_THREADS
}

/// The type of a kernel argument, written as in C++.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum ArgumentType {
    Int32,
    Int64,
    Fp32,
    TensorMap,
    Symmetric,
    /// `element` is a dtype or the name of a dtype parameter.
    Elements {
        form: Form,
        element: String,
        is_const: bool,
    },
}

/// What a kernel is told of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Its address and strides.
    View,
    /// Also its shape and, in a parameter, its layout.
    Tensor,
    /// The same for every rank's copy.
    Peers,
}

/// What a variant may assume of a tensor's rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    /// They are contiguous, and start and end at multiples of 16 bytes.
    Aligned,
    Contiguous,
    Strided,
}

impl Layout {
    /// The parameter that an argument with a shape brings.
    pub fn parameter_of(argument: &str) -> String {
        format!("{argument}_layout")
    }
}

impl From<Layout> for Value {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Aligned => "aligned".into(),
            Layout::Contiguous => "contiguous".into(),
            Layout::Strided => "strided".into(),
        }
    }
}

impl TryFrom<String> for ArgumentType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let elements = || {
            let (form, inside) = text.strip_suffix('>')?.split_once('<')?;
            let forms = [Form::View, Form::Tensor, Form::Peers];
            let form = forms.into_iter().find(|known| format!("{known:?}") == form)?;
            let (element, is_const) = match inside.split_whitespace().collect::<Vec<_>>()[..] {
                ["const", element] => (element, true),
                [element] => (element, false),
                _ => return None,
            };
            Some(Self::Elements { form, element: element.into(), is_const })
        };
        match text.as_str() {
            "int32" => Ok(Self::Int32),
            "int64" => Ok(Self::Int64),
            "fp32" => Ok(Self::Fp32),
            "TensorMap" => Ok(Self::TensorMap),
            "Symmetric" => Ok(Self::Symmetric),
            _ => elements().ok_or_else(|| format!(
                "an argument is int32, int64, fp32, Tensor<T>, Tensor<const T>, or the same with Peers or View, not {text:?}"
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
        let padded = blank(before) + &files::with_shared_blocks(inside);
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
            if self.arguments.contains_key(name) {
                return Err(format!("{name} is both a parameter and an argument"));
            }
            parameter.validate().map_err(|rule| format!("parameter {name}: {rule}"))?;
        }
        for name in self.targets.iter_mut().flatten() {
            *name = name.parse::<Target>().map_err(|error| error.to_string())?.name().into();
        }
        let is =
            |name: &str, kind| self.parameters.get(name).is_some_and(|found| found.kind == kind);
        for (name, argument) in &self.arguments {
            if let ArgumentType::Elements { element, .. } = argument
                && !is(element, Kind::Dtype)
                && matches!(element.parse(), Err(_) | Ok(DType::E8m0))
            {
                return Err(format!("argument {name}: {element:?} is no dtype or dtype parameter"));
            }
        }
        for (key, size) in
            [("shared_bytes", self.shared_bytes.as_ref()), ("threads", Some(&self.threads))]
        {
            match size {
                None | Some(Value::Int(0..)) => {}
                Some(Value::Word(name)) if is(name, Kind::Int) => {}
                Some(other) => {
                    return Err(format!("{key} must be a size or an int parameter, not {other}"));
                }
            }
        }
        if let Some(autotune) = &mut self.autotune {
            (autotune.validate(&mut self.parameters, &self.arguments))
                .map_err(|rule| format!("autotune: {rule}"))?;
        }
        self.add_layouts()
    }

    fn add_layouts(&mut self) -> Result<(), String> {
        for (name, argument) in &self.arguments {
            if let ArgumentType::Elements { form: Form::Tensor | Form::Peers, .. } = argument {
                let key = Layout::parameter_of(name);
                let layouts = [Layout::Aligned, Layout::Contiguous, Layout::Strided];
                let choice = Parameter::choice(
                    format!("how the rows of {name} lie"),
                    &layouts.map(Value::from),
                );
                if self.arguments.contains_key(&key)
                    || self.parameters.insert(key.clone(), choice).is_some()
                {
                    return Err(format!("the name {key} is taken by the argument {name}"));
                }
            }
        }
        Ok(())
    }
}
