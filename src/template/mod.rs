//! Kernel templates: declared parameters, their checks, and rendering to source.

pub(crate) mod builtin;
mod header;
mod part;
mod render;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

pub(crate) use self::{
    header::{ArgumentType, Header},
    source::Source,
    value::{Value, is_identifier},
};
use self::{part::Part, render::Parsed};
use crate::{Error, Result, Target, error::one_of, text};

const MAX_FILE_BYTES: usize = 1 << 20;

/// A parsed template, built in or from a user's file.
#[derive(Debug)]
pub(crate) struct Template {
    /// The name that the compiler sees. It holds no folder of this machine.
    file: String,
    /// Where a user's template and its own headers lie.
    folder: Option<PathBuf>,
    pub header: Header,
    /// What is wrong with it shows when it is rendered.
    body: Result<Parsed, String>,
    parts: Vec<Part>,
}

/// A template with a checked value for each parameter, in the order declared.
#[derive(Debug)]
pub(crate) struct Bound<'a> {
    pub template: &'a Template,
    pub values: IndexMap<String, Value>,
}

impl Template {
    fn parse(file: &str, text: &str, folder: Option<&Path>) -> Result<Self> {
        let (header, body) = Header::split(text)
            .map_err(|message| Error::Template { file: shown(folder, file), message })?;
        Ok(Self {
            file: file.into(),
            folder: folder.map(Path::to_owned),
            header,
            body: Parsed::new(&body),
            parts: Vec::new(),
        })
    }

    /// Reads a user's template. Its includes are looked up beside it, then among the built-ins.
    pub fn open(path: &Path) -> Result<Self> {
        let text = text::read(path, MAX_FILE_BYTES)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::parse(&name, &text, path.parent())
    }

    pub fn name(&self) -> &str {
        &self.header.kernel
    }

    pub fn is_built_in(&self) -> bool {
        self.folder.is_none()
    }

    /// The file as its author knows it.
    pub fn path(&self) -> String {
        shown(self.folder.as_deref(), &self.file)
    }

    pub fn check_target(&self, target: Target) -> Result<()> {
        match &self.header.targets {
            Some(targets) if !targets.iter().any(|name| name == target.name()) => {
                let message = format!("is written for {}, not for {target}", one_of(targets));
                Err(Error::Template { file: self.path(), message })
            }
            _ => Ok(()),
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
    fn own_header(&self, name: &str) -> Result<Option<String>> {
        let path = self.folder.as_ref().map(|folder| folder.join(name)).filter(|it| it.is_file());
        path.map(|path| text::read(&path, MAX_FILE_BYTES)).transpose()
    }
}

fn shown(folder: Option<&Path>, file: &str) -> String {
    folder.map_or(file.into(), |folder| folder.join(file).display().to_string())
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
        let declared = match &self.template.header.shared_bytes {
            Some(Value::Word(name)) => self.values.get(name.as_ref()),
            other => other.as_ref(),
        };
        match declared {
            Some(&Value::Int(bytes)) => bytes.clamp(0, u32::MAX.into()) as u32,
            _ => 0,
        }
    }
}
