//! Built-in templates that are made of others.
//!
//! A part brings its parameters and arguments, with its name before theirs. Including
//! `PART/header` gives that header as the part's values render it, so two parts of one template
//! can lie side by side in two namespaces.

use super::{ArgumentType, Bound, Template, builtin};

/// The part of a GEMM that is a user's.
const EPILOGUE: &str = "epilogue";

#[derive(Debug)]
pub(crate) struct Part {
    pub(super) name: &'static str,
    template: &'static Template,
    /// Where its own start among the whole's.
    first_parameter: usize,
}

impl Template {
    pub(super) fn with_part(mut self, name: &'static str, template: &'static Self) -> Self {
        let (own, header) = (&template.header, &mut self.header);
        self.parts.push(Part { name, template, first_parameter: header.parameters.len() });
        let prefixed = |key: &String| format!("{name}_{key}");
        header
            .parameters
            .extend(own.parameters.iter().map(|(key, it)| (prefixed(key), it.clone())));
        header.arguments.extend(own.arguments.iter().map(|(key, argument)| {
            let mut argument = argument.clone();
            if let ArgumentType::Elements { element, .. } = &mut argument
                && own.parameters.contains_key(element)
            {
                *element = prefixed(element);
            }
            (prefixed(key), argument)
        }));
        self
    }

    /// A built-in GEMM that ends with a user's `epilogue`.
    pub fn with_epilogue(&self, epilogue: &'static Self) -> Self {
        builtin::parse(&self.file).with_part(EPILOGUE, epilogue)
    }

    pub fn epilogue(&self) -> Option<&'static Self> {
        self.parts.first().filter(|part| part.name == EPILOGUE).map(|part| part.template)
    }

    /// What this template calls a parameter of its part number `part`.
    pub fn parameter_of(&self, part: usize, name: &str) -> Option<&str> {
        let part = self.parts.get(part)?;
        let index = part.first_parameter + part.template.header.parameters.get_index_of(name)?;
        self.header.parameters.get_index(index).map(|(name, _)| name.as_str())
    }
}

impl Part {
    pub(super) fn bound(&self, whole: &Bound<'_>) -> Bound<'static> {
        let values = whole.values.values().skip(self.first_parameter).cloned();
        let names = self.template.header.parameters.keys().cloned();
        Bound { template: self.template, values: names.zip(values).collect() }
    }

    /// Its arguments, as the whole passes them.
    pub(super) fn names(&self) -> String {
        let names = self.template.header.arguments.keys().map(|key| format!("{}_{key}", self.name));
        names.collect::<Vec<_>>().join(", ")
    }
}
