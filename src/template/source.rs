//! Renders a template and the headers that it reaches.

use std::collections::BTreeMap;

use handlebars::Context;
use serde_json::json;

use super::{
    ArgumentType, Bound, Form, Layout, MAX_FILE_BYTES, MAX_HEADERS, Template, Value, files,
    lexer::{Mention, mentions},
    render::Parsed,
};
use crate::{DType, Error, Result, Target, text};

/// Of all headers together, once they are rendered.
const MAX_HEADER_BYTES: usize = 16 << 20;

/// Everything that a compiler needs, and nothing that depends on where it came from.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Source {
    pub file: String,
    pub text: String,
    /// The headers that `text` reaches, rendered, by the names that include them.
    pub headers: BTreeMap<String, String>,
    /// Whether it is a user's kernel, for which the emulator keeps lines and names.
    pub is_traced: bool,
}

impl Source {
    /// The name and text of the template, and then of each header.
    pub fn files(&self) -> impl Iterator<Item = (&String, &String)> {
        [(&self.file, &self.text)].into_iter().chain(&self.headers)
    }

    /// All of them, for reading.
    pub fn listing(&self) -> String {
        self.files()
            .map(|(name, text)| format!("// ==== {name} ====\n{text}"))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

impl Bound<'_> {
    pub fn render(&self, target: Target) -> Result<Source> {
        let template = self.template;
        template.check_target(target)?;
        let values = self.context(target);
        let (text, wanted) = self.main_file(target, &values)?;
        let mut headers = self.render_headers(wanted, &values, &BTreeMap::new())?;

        // The parts share the headers that the whole has included for itself.
        let mut of_parts = BTreeMap::new();
        for part in &template.parts {
            let (bound, prefix) = (part.bound(self), format!("{}/", part.name));
            let named = headers.values().chain([&text]).flat_map(|text| includes(text));
            let wanted = named.filter_map(|name| name.strip_prefix(&prefix).map(str::to_owned));
            let own = bound.render_headers(wanted.collect(), &bound.context(target), &headers)?;
            for (name, text) in &own {
                let moved = includes(text).filter(|it| own.contains_key(it)).fold(
                    text.clone(),
                    |text, it| {
                        text.replace(
                            &format!("#include \"{it}\""),
                            &format!("#include \"{prefix}{it}\""),
                        )
                    },
                );
                of_parts.insert(format!("{prefix}{name}"), moved);
            }
        }
        headers.append(&mut of_parts);
        let is_traced = !matches!(template.home, super::Home::BuiltIn);
        Ok(Source { file: template.authored().file.clone(), text, headers, is_traced })
    }

    /// What a user's source of format 1 ends with on the emulator. On a GPU it would change the ids
    /// that stored kernels have.
    pub fn ending_for_emulator(&self) -> String {
        let Template { header, home, .. } = self.template;
        if header.is_plain() || matches!(home, super::Home::BuiltIn) {
            return String::new();
        }
        super::entry::names_for_emulator(header.arguments.keys().map(String::as_str))
    }

    /// The text that the compiler starts with, and the headers that it names.
    fn main_file(&self, target: Target, values: &Context) -> Result<(String, Vec<String>)> {
        let template = self.template;
        let text = self.render_file(&template.file, &template.body, values)?;
        let is_built_in = matches!(template.home, super::Home::BuiltIn);
        let (text, mut wanted) = self.with_includes(&template.file, text, is_built_in)?;
        if let Some(epilogue) = self.epilogue() {
            let (own, more) = epilogue.main_file(target, values)?;
            let (function, file) = (epilogue.epilogue_function(target), &template.file);
            let whole = format!(
                "{own}namespace ws_internal {{\n{function}#line 1 \"{file}\"\n{text}\n}}\n"
            );
            return Ok((whole, [wanted, more].concat()));
        }
        if !template.header.is_plain() {
            return Ok((text, wanted));
        }
        wanted.push("language/language.cuh".into());
        let entry = if template.header.is_epilogue { String::new() } else { self.entry(target) };
        Ok((self.enclosed(&text) + &entry, wanted))
    }

    fn epilogue(&self) -> Option<Bound<'static>> {
        self.template.epilogue().map(|_| self.template.parts[0].bound(self))
    }

    fn context(&self, target: Target) -> Context {
        if self.template.header.is_plain() {
            return self.language_values(target).into();
        }
        let mut values = self.epilogue().map_or(json!({}), |it| it.language_values(target));
        self.values.iter().for_each(|(name, value)| values[name] = json!(value));
        values["arguments"] = self.signature(false).into();
        values["threads"] = self.threads(target).into();
        values["aligned_bytes"] = self.aligned_bytes().into();
        values["target"] = target.name().into();
        values["vendor"] = target.vendor().into();
        // With these a kernel's body is a function, which another kernel can call.
        let names = self.template.header.arguments.keys().cloned().collect::<Vec<_>>();
        values["names"] = names.join(", ").into();
        values["references"] = self.signature(true).into();
        for part in &self.template.parts {
            values[part.name] = json!({ "names": part.names() });
        }
        values.into()
    }

    /// Of an argument that has a shape.
    fn layout(&self, argument: &str) -> Option<&Value> {
        match self.template.header.arguments[argument] {
            ArgumentType::Elements { form: Form::Tensor | Form::Peers, .. } => {
                self.values.get(&Layout::parameter_of(argument))
            }
            _ => None,
        }
    }

    /// A type, or the parameter that holds one.
    pub(super) fn dtype(&self, element: &str) -> Option<DType> {
        self.values.get(element).map_or(element.into(), Value::to_string).parse().ok()
    }

    fn aligned_bytes(&self) -> usize {
        let size = |(name, argument): (&String, &ArgumentType)| match argument {
            ArgumentType::Elements { element, .. }
                if self.layout(name) == Some(&Layout::Aligned.into()) =>
            {
                self.dtype(element).map(DType::size)
            }
            _ => None,
        };
        self.template.header.arguments.iter().filter_map(size).max().unwrap_or(0)
    }

    fn refuse(&self, file: &str, message: String) -> Error {
        Error::Template { file: self.template.authored().home.shown(file), message }
    }

    fn render_file(
        &self,
        file: &str,
        parsed: &Result<Parsed, String>,
        values: &Context,
    ) -> Result<String> {
        let rendered = parsed.as_ref().map_err(String::clone).and_then(|it| it.render(values));
        rendered.map_err(|message| self.refuse(file, message))
    }

    /// The `wanted` headers and all that they reach, but for those that are `known`.
    fn render_headers(
        &self,
        mut wanted: Vec<String>,
        values: &Context,
        known: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>> {
        let (template, mut headers, mut bytes) = (self.template, BTreeMap::new(), 0);
        while let Some(name) = wanted.pop() {
            if headers.contains_key(&name) || known.contains_key(&name) {
                continue;
            }
            if headers.len() == MAX_HEADERS {
                return Err(
                    self.refuse(&template.file, format!("includes over {MAX_HEADERS} headers"))
                );
            }
            // The compiler reports a missing header with its line, unless an #if skips it.
            let own = template.own_header(&name).map(|path| text::read(&path, MAX_FILE_BYTES));
            let own = own.transpose()?.map(|text| template.authored().header.parse_body(&text));
            let Some(parsed) = own.as_ref().or_else(|| files::header(&name)) else { continue };
            let rendered = self.render_file(&name, parsed, values)?;
            bytes += rendered.len();
            if bytes > MAX_HEADER_BYTES {
                let problem =
                    format!("includes headers that render to over {MAX_HEADER_BYTES} bytes in all");
                return Err(self.refuse(&template.file, problem));
            }
            let (rendered, names) = self.with_includes(&name, rendered, own.is_none())?;
            wanted.extend(names);
            headers.insert(name, rendered);
        }
        Ok(headers)
    }

    /// The headers that a rendered file names, and the file with those very names in it. A compiler
    /// must read no other file: that would be behind the id's back, and a change would go unseen.
    fn with_includes(
        &self,
        file: &str,
        text: String,
        is_built_in: bool,
    ) -> Result<(String, Vec<String>)> {
        if is_built_in {
            let names = includes(&text).collect();
            return Ok((text, names));
        }
        let (mut rewritten, mut names, mut copied) = (String::new(), indexmap::IndexMap::new(), 0);
        for mention in mentions(&text) {
            let (place, replacement) = match mention {
                Mention::Named(place) => {
                    let written = &text[place.clone()];
                    if !names.contains_key(written) {
                        names.insert(written, self.template.resolve(file, written)?);
                    }
                    (place, names[written].as_str())
                }
                Mention::Opaque(word) if text[word.clone()].starts_with("__") => {
                    return Err(self.refuse(
                        file,
                        "must give __has_include the name of a file, not a macro".into(),
                    ));
                }
                // That is no error where an #if skips it.
                Mention::Opaque(word) => (
                    word,
                    "error a template can only #include a file by its name, not through a macro:",
                ),
            };
            rewritten.extend([&text[copied..place.start], replacement]);
            copied = place.end;
        }
        Ok((rewritten + &text[copied..], names.into_values().collect()))
    }

    /// The kernel's C++ parameter list, so that it cannot differ from the declaration.
    fn signature(&self, by_reference: bool) -> String {
        let arguments = self.template.header.arguments.iter();
        Vec::from_iter(arguments.map(|(name, it)| self.declare(name, it, by_reference))).join(", ")
    }

    pub(super) fn declare(
        &self,
        name: &str,
        argument: &ArgumentType,
        by_reference: bool,
    ) -> String {
        let (constant, by) = if by_reference { ("", "&") } else { ("__grid_constant__ ", "") };
        match argument {
            ArgumentType::Int32 | ArgumentType::Bool => format!("const int {name}"),
            ArgumentType::Int64 => format!("const long long {name}"),
            ArgumentType::Fp32 => format!("const float {name}"),
            ArgumentType::TensorMap => format!("const {constant}TensorMap{by} {name}"),
            ArgumentType::Symmetric => format!("const {constant}Symmetric{by} {name}"),
            ArgumentType::Array(_) => format!("const ::ws_internal::language::RawArray{by} {name}"),
            ArgumentType::Elements { form, element, is_const } => {
                let dtype = self.dtype(element).map_or("void", DType::name);
                let qualifier = if *is_const { "const " } else { "" };
                let mut inside = format!("{qualifier}{dtype}");
                if let Some(layout) = self.layout(name) {
                    inside += &format!(", TensorLayout::{layout}");
                }
                match form {
                    Form::View => format!("const View<{inside}>{by} {name}"),
                    Form::Tensor => format!("const Tensor<{inside}>{by} {name}"),
                    Form::Peers => format!("const {constant}Peers<{inside}>{by} {name}"),
                }
            }
        }
    }
}

impl Template {
    /// From the template's folder, among the built-ins, or beside the `file` that includes it.
    pub(super) fn resolve(&self, file: &str, written: &str) -> Result<String> {
        let refuse = |message| Error::Template { file: self.authored().home.shown(file), message };
        let parts = Vec::from_iter(written.split('/').filter(|part| !matches!(*part, "" | ".")));
        if written.starts_with('/') || written.contains('\\') || parts.contains(&"..") {
            let problem = format!(
                "includes {written:?} by a path that does not lead straight down from its folder"
            );
            return Err(refuse(problem));
        }
        let (name, is_own) = (parts.join("/"), |name: &String| self.own_header(name).is_some());
        let is_found =
            !written.starts_with("./") && (is_own(&name) || files::header(&name).is_some());
        let beside = file
            .rsplit_once('/')
            .filter(|_| !is_found)
            .map(|(folder, _)| format!("{folder}/{name}"));
        let name = beside.filter(is_own).unwrap_or(name);
        if self.authored().header.is_plain() && files::header(&name).is_some() {
            return Err(refuse(format!(
                "includes {name:?}, but format 2 has the language without that"
            )));
        }
        Ok(name)
    }
}

/// The built-in files write each include plainly, and are read too often for more care.
fn includes(text: &str) -> impl Iterator<Item = String> {
    text.lines().filter_map(|line| {
        let directive =
            line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?;
        let (name, _) = directive.trim_start().strip_prefix(['"', '<'])?.split_once(['"', '>'])?;
        Some(name.to_owned())
    })
}
