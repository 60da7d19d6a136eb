//! The comment at the top of a template that declares its parameters and arguments, in TOML.

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;

use super::{
    ArgumentType, Array, Autotune, Extent, Form, Layout, MAX_RANK, dialect, files,
    render::Parsed,
    value::{Kind, Parameter, Value, declarations, is_identifier},
};
use crate::{DType, Target, text::toml_error};

const OPENING: &str = "/* warpsmith";
const NEWEST_FORMAT: i64 = 2;
/// What an epilogue's body is given beside its arguments.
const EPILOGUE_NAMES: [&str; 5] = ["acc", "up", "rows", "columns", "group"];
/// With what they bring along, they must fit in the 4 KiB of a launch.
const MAX_TENSORS: usize = 20;
const MAX_PEERS: usize = 4;
const MAX_ARGUMENTS: usize = 64;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    format: i64,
    /// The name of the `extern "C"` function, or of the epilogue.
    #[serde(default)]
    pub kernel: String,
    /// In place of `kernel`, to which it is moved.
    epilogue: Option<String>,
    #[serde(skip)]
    pub is_epilogue: bool,
    /// Whether an epilogue joins the two sums of a gated GEMM.
    #[serde(default)]
    pub gated: bool,
    #[serde(default)]
    pub about: String,
    /// Where it can run; everywhere, if absent.
    pub targets: Option<Vec<String>>,
    /// Dynamic shared memory: a number, or the name of an int parameter.
    pub shared_bytes: Option<Value>,
    /// Of a block, in the same way. The built-in ops choose their own.
    pub threads: Option<Value>,
    pub warps: Option<Value>,
    pub autotune: Option<Autotune>,
    #[serde(default, deserialize_with = "declarations")]
    pub parameters: IndexMap<String, Parameter>,
    #[serde(default)]
    pub arguments: IndexMap<String, ArgumentType>,
    /// The named extents that are no parameters.
    #[serde(skip)]
    pub extents: IndexSet<String>,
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
            Some(1..=NEWEST_FORMAT) => {}
            Some(format) => {
                return Err(format!("has format {format}; this release reads formats 1 and 2"));
            }
            None => return Err(format!("its header needs the line `format = {NEWEST_FORMAT}`")),
        }
        let mut header: Self =
            toml::from_str(&padded).map_err(|error| toml_error(&error, &padded))?;
        header.validate()?;
        Ok((header, format!("{before}{}{after}", blank(inside))))
    }

    /// Whether the body is the plain C++ of format 2, which is not rendered.
    pub fn is_plain(&self) -> bool {
        self.format >= 2
    }

    /// Whether the kernel waits for the previous one itself, before any of the user's code, and so
    /// can be launched under it. Early blocks could take the room that another rank still needs.
    pub fn starts_early(&self) -> bool {
        self.is_plain() && !self.arguments.values().any(ArgumentType::is_peers)
    }

    /// How a body must start its function.
    pub fn opening(&self) -> String {
        match (self.is_plain(), self.is_epilogue) {
            (false, _) => format!("{}({{{{arguments}}}})", self.kernel),
            (true, false) => "WS_KERNEL {".into(),
            (true, true) => "WS_EPILOGUE {".into(),
        }
    }

    /// The template's own text, or that of a header beside it.
    pub(super) fn parse_body(&self, text: &str) -> Result<Parsed, String> {
        match self.is_plain() {
            true => dialect::translate(text, self.targets.is_some()).map(Parsed::Plain),
            false => Parsed::new(text),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = (&String, &Array)> {
        self.arguments.iter().filter_map(|(name, argument)| Some((name, argument.array()?)))
    }

    fn validate(&mut self) -> Result<(), String> {
        match self.epilogue.take() {
            Some(name) if self.kernel.is_empty() => (self.kernel, self.is_epilogue) = (name, true),
            None if !self.kernel.is_empty() => {}
            _ => return Err("its header must name either a `kernel` or an `epilogue`".into()),
        }
        if self.is_plain() { self.validate_format_2() } else { self.validate_format_1() }?;
        let names = self.parameters.keys().chain(self.arguments.keys()).chain([&self.kernel]);
        if let Some(name) = names.into_iter().find(|name| !is_identifier(name)) {
            return Err(format!("{name:?} is not a C identifier"));
        }
        for (name, parameter) in &mut self.parameters {
            if self.format == 1 && super::render::RESERVED.contains(&name.as_str()) {
                return Err(format!("parameter {name} has a name that is reserved"));
            }
            if self.arguments.contains_key(name) {
                return Err(format!("{name} is both a parameter and an argument"));
            }
            parameter.takes_any_dtype = self.format >= 2;
            parameter.validate().map_err(|rule| format!("parameter {name}: {rule}"))?;
        }
        for name in self.targets.iter_mut().flatten() {
            *name = name.parse::<Target>().map_err(|error| error.to_string())?.name().into();
        }
        let is =
            |name: &str, kind| self.parameters.get(name).is_some_and(|found| found.kind == kind);
        for (name, argument) in &self.arguments {
            if let Some(element) = argument.element()
                && !is(element, Kind::Dtype)
                && !element.parse().is_ok_and(|it: DType| it.is_of_kernels(self.is_plain()))
            {
                return Err(format!("argument {name}: {element:?} is no dtype or dtype parameter"));
            }
        }
        for (key, size) in [
            ("shared_bytes", &self.shared_bytes),
            ("threads", &self.threads),
            ("warps", &self.warps),
        ] {
            match size {
                None | Some(Value::Int(0..)) => {}
                Some(Value::Word(name)) if is(name, Kind::Int) => {}
                Some(other) => {
                    return Err(format!("{key} must be a size or an int parameter, not {other}"));
                }
            }
        }
        if let Some(autotune) = &mut self.autotune {
            (autotune.validate(&mut self.parameters, &self.arguments, &self.extents))
                .map_err(|rule| format!("autotune: {rule}"))?;
        }
        self.add_layouts()
    }

    fn validate_format_1(&self) -> Result<(), String> {
        let is_new = |it: &ArgumentType| matches!(it, ArgumentType::Bool | ArgumentType::Array(_));
        let feature = match self.arguments.iter().find(|(_, argument)| is_new(argument)) {
            Some((name, _)) => format!("the type of argument {name}"),
            None if self.warps.is_some() => "`warps`".into(),
            None if self.is_epilogue || self.gated => "an epilogue".into(),
            None => return Ok(()),
        };
        Err(format!("{feature} needs `format = 2`"))
    }

    fn validate_format_2(&mut self) -> Result<(), String> {
        for (name, argument) in &self.arguments {
            self.validate_argument(name, argument)
                .map_err(|rule| format!("argument {name} {rule}"))?;
        }
        let named = self.arrays().flat_map(|(_, array)| &array.extents).filter_map(|it| match it {
            Extent::Named(name) if !self.parameters.contains_key(name) => Some(name.clone()),
            _ => None,
        });
        self.extents = named.collect();
        let mut names = self.parameters.keys().chain(self.arguments.keys()).chain(&self.extents);
        let is_given = |name: &str| self.is_epilogue && EPILOGUE_NAMES.contains(&name);
        if let Some(name) = names.find(|name| name.starts_with("ws_") || is_given(name)) {
            return Err(format!("the name {name} is reserved"));
        }
        let peers = self.arrays().filter(|(_, array)| array.is_peers).count();
        let has_block = self.threads.is_some() || self.warps.is_some() || self.autotune.is_some();
        let problem = if self.shared_bytes.is_some() {
            "format 2 has no `shared_bytes`; declare an array `__shared__` instead".into()
        } else if self.threads.is_some() && self.warps.is_some() {
            "its header may give `threads` or `warps`, but not both".into()
        } else if self.is_epilogue && has_block {
            "an epilogue has the GEMM's threads, and cannot be tuned".into()
        } else if self.gated && !self.is_epilogue {
            "only an epilogue can be `gated`".into()
        } else if self.arguments.len() > MAX_ARGUMENTS
            || self.arrays().count() > MAX_TENSORS
            || peers > MAX_PEERS
        {
            format!(
                "it may have {MAX_ARGUMENTS} arguments, of which {MAX_TENSORS} are tensors and {MAX_PEERS} Peers"
            )
        } else {
            return Ok(());
        };
        Err(problem)
    }

    fn validate_argument(&self, name: &str, argument: &ArgumentType) -> Result<(), String> {
        use ArgumentType::{Elements, Symmetric, TensorMap};
        if matches!(argument, Elements { .. } | TensorMap | Symmetric) {
            return Err("needs its dimensions, as in \"Tensor<const T>[M, N]\"".into());
        }
        let Some(array) = argument.array() else { return Ok(()) };
        let misnamed = array.extents.iter().find(|extent| {
            matches!(extent, Extent::Named(it) if it == name || self.arguments.contains_key(it)
                || self.parameters.get(it).is_some_and(|it| it.kind != Kind::Int))
        });
        let ranks = if array.is_peers { 1..=MAX_RANK - 1 } else { 0..=MAX_RANK };
        if let Some(extent) = misnamed {
            Err(format!("has the extent {extent}, which must be an int parameter or a new name"))
        } else if !ranks.contains(&array.extents.len()) {
            Err(format!("may have {} to {} dimensions", ranks.start(), ranks.end()))
        } else if array.is_peers && array.is_optional {
            Err("is Peers, and so cannot be optional".into())
        } else if self.is_epilogue && (array.is_peers || !array.is_const) {
            Err("must be a const Tensor, as an epilogue only reads".into())
        } else {
            Ok(())
        }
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
