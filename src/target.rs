//! The architectures that kernels are compiled for.

use std::{fmt, str::FromStr};

use crate::{DType, Error, Result, error::one_of};

/// A GPU architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum Target {
    /// NVIDIA Hopper, with its own instructions.
    Sm90a,
    /// NVIDIA Blackwell for data centres, with its own instructions.
    Sm100a,
    /// AMD CDNA3.
    Gfx942,
    /// AMD CDNA4.
    Gfx950,
    Sm89,
    /// Blackwell Ultra, which runs the kernels of sm_100a.
    Sm103,
    Sm120,
    Sm121,
}

impl Target {
    pub const ALL: [Self; 8] = [
        Self::Sm90a,
        Self::Sm100a,
        Self::Gfx942,
        Self::Gfx950,
        Self::Sm89,
        Self::Sm103,
        Self::Sm120,
        Self::Sm121,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm90a => "sm_90a",
            Self::Sm100a => "sm_100a",
            Self::Gfx942 => "gfx942",
            Self::Gfx950 => "gfx950",
            Self::Sm89 => "sm_89",
            Self::Sm103 => "sm_103",
            Self::Sm120 => "sm_120",
            Self::Sm121 => "sm_121",
        }
    }

    /// What a compiler calls it. Bundles hold names without the `a`, which leave out tcgen05 and
    /// the block-scaled instruction.
    pub const fn architecture(self) -> &'static str {
        match self {
            Self::Sm103 => "sm_103a",
            Self::Sm120 => "sm_120a",
            Self::Sm121 => "sm_121a",
            _ => self.name(),
        }
    }

    pub const fn has_tcgen05(self) -> bool {
        matches!(self, Self::Sm100a | Self::Sm103)
    }

    /// The target of a device that calls itself `sm_90` or `gfx942`.
    pub fn of_device(architecture: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|target| target.name().trim_end_matches('a') == architecture)
    }

    pub const fn is_amd(self) -> bool {
        matches!(self, Self::Gfx942 | Self::Gfx950)
    }

    /// Whether it has the instructions for NVLS. The machine may still lack the switch.
    pub const fn has_multicast(self) -> bool {
        matches!(self, Self::Sm90a | Self::Sm100a | Self::Sm103)
    }

    /// The stem of the vendor's headers.
    pub const fn vendor(self) -> &'static str {
        if self.is_amd() { "amd" } else { "nvidia" }
    }

    pub const fn warp_size(self) -> usize {
        if self.is_amd() { 64 } else { 32 }
    }

    /// The FP8 format that its matrix instructions take.
    pub const fn fp8(self) -> DType {
        if matches!(self, Self::Gfx942) { DType::E4m3fnuz } else { DType::E4m3fn }
    }

    /// The most shared memory that a block can have.
    pub const fn shared_bytes(self) -> usize {
        match self {
            Self::Sm90a | Self::Sm100a | Self::Sm103 => 227 << 10,
            Self::Sm89 | Self::Sm120 | Self::Sm121 => 99 << 10,
            Self::Gfx942 => 64 << 10,
            Self::Gfx950 => 160 << 10,
        }
    }

    /// The multiprocessors of its usual product, for which candidate tilings are picked.
    pub const fn nominal_sms(self) -> usize {
        match self {
            Self::Sm90a => 132,
            Self::Sm100a | Self::Sm103 => 148,
            Self::Gfx942 => 304,
            Self::Gfx950 => 256,
            Self::Sm89 => 142,
            Self::Sm120 => 170,
            Self::Sm121 => 48,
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
