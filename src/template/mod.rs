//! Kernel templates: declared parameters, their checks, and rendering to source.

mod argument;
mod autotune;
pub(crate) mod builtin;
mod dialect;
mod entry;
mod files;
mod header;
mod lexer;
mod part;
mod pieces;
mod render;
mod source;
#[cfg(test)]
mod tests;
mod value;
#[cfg(live_templates)]
mod walk;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

pub use self::value::Value;
pub(crate) use self::{
    argument::{ArgumentType, Array, Extent, Form, Layout, MAX_RANK},
    autotune::Autotune,
    files::is_built_in_file,
    header::Header,
    source::Source,
    value::is_identifier,
};
use self::{dialect::Uses, lexer::Mention, part::Part, render::Parsed};
use crate::{
    Error, Result, Target,
    error::{one_of, require},
    text,
};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 128;
/// Of a kernel's tensors, so many can have a tensor map.
const MAX_MAPPED: usize = 8;

/// Where a template comes from.
#[derive(Debug)]
pub(crate) enum Home {
    BuiltIn,
    /// Which also holds its own headers.
    Folder(PathBuf),
    Text(String),
}

impl Home {
    fn shown(&self, file: &str) -> String {
        match self {
            Self::Folder(folder) => folder.join(file).display().to_string(),
            Self::BuiltIn | Self::Text(_) => file.into(),
        }
    }
}

/// A parsed template, built in or from a user's file.
#[derive(Debug)]
pub(crate) struct Template {
    /// The name that the compiler sees. It holds no folder of this machine.
    file: String,
    pub home: Home,
    pub header: Header,
    /// What is wrong with it shows when it is rendered.
    body: Result<Parsed, String>,
    parts: Vec<Part>,
    /// Whether it defines its function in the way that gives it the header's arguments.
    pub follows_header: bool,
    pub uses: Uses,
    /// A bit for each argument that a pipeline might load by TMA.
    mapped: u64,
}

/// A template with a checked value for each parameter, in the order declared.
#[derive(Clone, Debug)]
pub(crate) struct Bound<'a> {
    pub template: &'a Template,
    pub values: IndexMap<String, Value>,
}

impl Template {
    fn parse(file: &str, text: &str, home: Home) -> Result<Self> {
        let (header, body) = Header::split(text)
            .map_err(|message| Error::Template { file: home.shown(file), message })?;
        let unspaced = |text: &str| String::from_iter(text.split_whitespace());
        let follows_header = unspaced(&body).contains(&unspaced(&header.opening()));
        let (parsed, parts, uses) = (header.parse_body(&body), Vec::new(), Uses::default());
        let mut template = Self {
            file: file.into(),
            home,
            header,
            body: parsed,
            parts,
            follows_header,
            uses,
            mapped: 0,
        };
        if !template.is_built_in() {
            template.uses = Uses::of(template.with_own_headers(body).iter().map(String::as_str));
        }
        if template.header.is_plain() && template.uses.has("pipeline") {
            let suits = |it: &Array| it.is_const && !it.is_peers && it.extents.len() >= 2;
            let arguments = template.header.arguments.values().enumerate();
            let suited = arguments.filter(|(_, it)| it.array().is_some_and(suits)).take(MAX_MAPPED);
            template.mapped = suited.map(|(index, _)| 1 << index).sum();
        }
        Ok(template)
    }

    /// `body`, and the text of each header of the user's that it reaches. What is wrong with one of
    /// those shows when it is rendered.
    fn with_own_headers(&self, body: String) -> Vec<String> {
        let (mut files, mut next) = (vec![(self.file.clone(), body)], 0);
        while let Some((file, text)) = files.get(next).cloned() {
            for mention in lexer::mentions(&text) {
                if let Mention::Named(place) = mention
                    && let Ok(name) = self.resolve(&file, &text[place])
                    && files.len() <= MAX_HEADERS
                    && files.iter().all(|(known, _)| *known != name)
                    && let Some(Ok(text)) =
                        self.own_header(&name).map(|it| text::read(&it, MAX_FILE_BYTES))
                {
                    files.push((name, text));
                }
            }
            next += 1;
        }
        files.into_iter().map(|(_, text)| text).collect()
    }

    /// Whether a tensor map follows the argument at `index`.
    pub fn is_mapped(&self, index: usize, target: Target) -> bool {
        target == Target::Sm90a && self.mapped >> index & 1 == 1
    }

    /// Reads a user's template. Its includes are looked up beside it, then among the built-ins.
    pub fn open(path: &Path) -> Result<Self> {
        let text = text::read(path, MAX_FILE_BYTES)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::parse(&name, &text, Home::Folder(path.parent().unwrap_or(path).into()))
    }

    /// A user's template that has no file. Messages call it by its kernel's name.
    pub fn of_text(text: &str) -> Result<Self> {
        require!(text.len() <= MAX_FILE_BYTES, "source", "may have {MAX_FILE_BYTES} bytes");
        let text = text::plain(text);
        let template = Self::parse("the source", &text, Home::Text(text.clone()))?;
        Ok(Self { file: format!("{}.cu", template.name()), ..template })
    }

    pub fn name(&self) -> &str {
        &self.header.kernel
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self.home, Home::BuiltIn) && self.epilogue().is_none()
    }

    /// The template that its errors are most likely in: a GEMM's epilogue, or else itself.
    fn authored(&self) -> &Self {
        self.epilogue().unwrap_or(self)
    }

    /// The file as its author knows it.
    pub fn path(&self) -> String {
        self.authored().home.shown(&self.authored().file)
    }

    pub fn check_target(&self, target: Target) -> Result<()> {
        match &self.header.targets {
            Some(targets) if !targets.iter().any(|name| name == target.name()) => {
                let message = format!("is written for {}, not for {target}", one_of(targets));
                Err(Error::Template { file: self.path(), message })
            }
            _ => self.epilogue().map_or(Ok(()), |epilogue| epilogue.check_target(target)),
        }
    }

    /// Checks `settings` against the declaration and fills in the defaults.
    pub fn bind(&self, settings: &[(impl AsRef<str>, Value)]) -> Result<Bound<'_>> {
        let declared = &self.header.parameters;
        let refuse = |message| Error::Template { file: self.path(), message };
        let mut given = BTreeMap::new();
        for (name, value) in settings {
            let name = name.as_ref();
            if !declared.contains_key(name) {
                let known =
                    if declared.is_empty() { "none".into() } else { one_of(declared.keys()) };
                return Err(refuse(format!("has no parameter {name:?}; it takes {known}")));
            }
            if given.insert(name, value).is_some() {
                return Err(refuse(format!("parameter {name} is set twice")));
            }
        }
        let values = declared.iter().map(|(name, parameter)| {
            let value = given.get(name.as_str()).copied().or(parameter.default.as_ref());
            let value = value.ok_or_else(|| format!("is not set; it must be {}", parameter.rule()));
            match value.and_then(|value| parameter.admit(value)) {
                Ok(value) => Ok((name.clone(), value)),
                Err(rule) => Err(refuse(format!("parameter {name} {rule}"))),
            }
        });
        Ok(Bound { template: self, values: values.collect::<Result<_>>()? })
    }

    /// A header that lies beside a user's template.
    fn own_header(&self, name: &str) -> Option<PathBuf> {
        let Home::Folder(folder) = &self.authored().home else { return None };
        Some(folder.join(name)).filter(|it| it.is_file())
    }
}

impl Bound<'_> {
    /// `NAME=VALUE` for each parameter.
    pub fn describe(&self) -> String {
        let pairs: Vec<String> =
            self.values.iter().map(|(name, value)| format!("{name}={value}")).collect();
        if pairs.is_empty() { "no parameters".into() } else { pairs.join(" ") }
    }

    /// Dynamic shared memory that a launch needs.
    pub fn shared_bytes(&self) -> u32 {
        self.size(self.template.header.shared_bytes.as_ref())
    }

    pub fn threads(&self, target: Target) -> u32 {
        let (header, warp) = (&self.template.header, target.warp_size() as u32);
        match (&header.threads, &header.warps) {
            (Some(threads), _) => self.size(Some(threads)),
            (None, Some(warps)) => self.size(Some(warps)).saturating_mul(warp),
            (None, None) if header.is_plain() => 4 * warp,
            (None, None) => 256,
        }
    }

    /// `declared` is a number, or the name of a parameter.
    fn size(&self, declared: Option<&Value>) -> u32 {
        let value = match declared {
            Some(Value::Word(name)) => self.values.get(name.as_ref()),
            other => other,
        };
        match value {
            Some(&Value::Int(size)) => size.clamp(0, u32::MAX.into()) as u32,
            _ => 0,
        }
    }
}
