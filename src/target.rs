//! The architectures that kernels are compiled for.

use std::{fmt, str::FromStr};

use crate::{Error, Result, error::one_of};

/// A GPU architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    /// NVIDIA Hopper, with its own instructions.
    Sm90a,
}

impl Target {
    pub const ALL: [Self; 1] = [Self::Sm90a];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm90a => "sm_90a",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|target| target.name().eq_ignore_ascii_case(text)).ok_or_else(
            || Error::argument("target", format!("must be {}, not {text:?}", one_of(Self::ALL))),
        )
    }
}
