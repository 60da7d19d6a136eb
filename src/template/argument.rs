//! The types of a kernel's arguments, as a header writes them.

use std::fmt;

use serde::Deserialize;

use super::{Value, is_identifier};

/// Of an [`Array`].
pub(crate) const MAX_RANK: usize = 4;

/// The type of a kernel argument, written as in C++.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum ArgumentType {
    Int32,
    Int64,
    Fp32,
    Bool,
    TensorMap,
    Symmetric,
    /// A tensor of format 1. `element` is a dtype or the name of a dtype parameter.
    Elements {
        form: Form,
        element: String,
        is_const: bool,
    },
    Array(Array),
}

/// What a kernel is told of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Its address and strides.
    View,
    /// Also its shape and, in format 1, its layout in a parameter.
    Tensor,
    /// The same for every rank's copy.
    Peers,
}

/// A tensor of format 2, which declares its dimensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Array {
    pub is_peers: bool,
    pub element: String,
    pub is_const: bool,
    pub extents: Vec<Extent>,
    pub is_optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Any,
    Fixed(u32),
    /// An int parameter, or else a number that the kernel gets as it runs.
    Named(String),
}

/// What a variant of format 1 may assume of a tensor's rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    /// They are contiguous, and start at multiples of 16 bytes. For a template that reads its
    /// layouts they also end at one.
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

impl ArgumentType {
    /// Of a tensor: its dtype, or the parameter that holds it.
    pub fn element(&self) -> Option<&str> {
        match self {
            Self::Elements { element, .. } | Self::Array(Array { element, .. }) => Some(element),
            _ => None,
        }
    }

    pub fn is_written(&self) -> bool {
        matches!(
            self,
            Self::Elements { is_const: false, .. } | Self::Array(Array { is_const: false, .. })
        )
    }

    pub fn is_peers(&self) -> bool {
        matches!(
            self,
            Self::Elements { form: Form::Peers, .. } | Self::Array(Array { is_peers: true, .. })
        )
    }

    pub fn array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    fn tensor(text: &str) -> Option<Self> {
        let (form, rest) = text.split_once('<')?;
        let (inside, rest) = rest.split_once('>')?;
        let forms = [Form::View, Form::Tensor, Form::Peers];
        let form = forms.into_iter().find(|known| format!("{known:?}") == form)?;
        let (element, is_const) = match inside.split_whitespace().collect::<Vec<_>>()[..] {
            ["const", element] => (element.to_owned(), true),
            [element] => (element.to_owned(), false),
            _ => return None,
        };
        if rest.is_empty() {
            return Some(Self::Elements { form, element, is_const });
        }
        let (listed, rest) = rest.trim_start().strip_prefix('[')?.split_once(']')?;
        let extent = |word: &str| match word.trim() {
            "_" => Some(Extent::Any),
            name if is_identifier(name) => Some(Extent::Named(name.into())),
            number => number.parse().ok().map(Extent::Fixed),
        };
        let extents = listed.trim().split_terminator(',').map(extent).collect::<Option<_>>()?;
        let (is_peers, is_optional) = (form == Form::Peers, rest.trim() == "?");
        (form != Form::View && (is_optional || rest.trim().is_empty()))
            .then_some(Self::Array(Array { is_peers, element, is_const, extents, is_optional }))
    }
}

impl TryFrom<String> for ArgumentType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "int32" => Ok(Self::Int32),
            "int64" => Ok(Self::Int64),
            "fp32" => Ok(Self::Fp32),
            "bool" => Ok(Self::Bool),
            "TensorMap" => Ok(Self::TensorMap),
            "Symmetric" => Ok(Self::Symmetric),
            _ => Self::tensor(&text).ok_or_else(|| format!(
                "an argument is int32, int64, fp32, bool or a tensor such as \"Tensor<const T>[M, N]\", or in format 1 \"Tensor<const T>\", not {text:?}"
            )),
        }
    }
}

impl Array {
    /// Its dimensions, as the header has them.
    pub fn shape(&self) -> String {
        format!("[{}]", Vec::from_iter(self.extents.iter().map(Extent::to_string)).join(", "))
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("_"),
            Self::Fixed(extent) => extent.fmt(f),
            Self::Named(name) => name.fmt(f),
        }
    }
}
