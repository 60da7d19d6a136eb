//! The ways to all-reduce, and the kernels that they need.

use std::{fmt, str::FromStr};

use crate::{
    DType, Error, Result,
    error::one_of,
    jit::Variant,
    template::{Template, builtin},
};

pub(crate) const SUMMED_TYPES: [DType; 8] = [
    DType::Bf16,
    DType::Fp16,
    DType::Fp32,
    DType::Int32,
    DType::Uint8,
    DType::E4m3fn,
    DType::E4m3fnuz,
    DType::E4m3b15,
];

/// A way to all-reduce, under MSCCL++'s name for it. Each takes any tensor of any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// One hop: every rank sends everything to every other, with flags among the data.
    AllpairPacket,
    /// Two such hops, between which each rank sums one slice.
    Packet,
    /// Each rank reads one slice of every input, and writes its sum into every result.
    RsagZeroCopy,
    /// Two hops through the scratch: the terms are sent, and the sums are fetched.
    Fullmesh,
    /// `AllpairPacket`, with the switch delivering each packet to all ranks.
    NvlsPacket,
    /// `RsagZeroCopy`, with the switch adding and delivering.
    NvlsZeroCopy,
}

impl Algorithm {
    pub(crate) const ALL: [Self; 6] = [
        Self::AllpairPacket,
        Self::Packet,
        Self::RsagZeroCopy,
        Self::Fullmesh,
        Self::NvlsPacket,
        Self::NvlsZeroCopy,
    ];

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::AllpairPacket => "allpair_packet",
            Self::Packet => "packet",
            Self::RsagZeroCopy => "rsag_zero_copy",
            Self::Fullmesh => "fullmesh",
            Self::NvlsPacket => "nvls_packet",
            Self::NvlsZeroCopy => "nvls_zero_copy",
        }
    }

    pub(crate) const fn needs_multicast(self) -> bool {
        matches!(self, Self::NvlsPacket | Self::NvlsZeroCopy)
    }

    /// The switch adds only some types, and 16-bit floats only in fp32.
    pub(crate) fn can_sum(self, dtype: DType, accumulation: Accumulation) -> bool {
        self != Self::NvlsZeroCopy
            || dtype == DType::Int32
            || (dtype.size() > 1 && accumulation.of(dtype) == DType::Fp32)
    }

    pub(super) fn variant(self, ranks: usize, dtype: DType, accumulation: Accumulation) -> Variant {
        let template: &'static Template = match self {
            Self::AllpairPacket | Self::NvlsPacket => &builtin::ALLPAIR,
            Self::Packet => &builtin::PACKET,
            Self::RsagZeroCopy | Self::NvlsZeroCopy => &builtin::ZERO_COPY,
            Self::Fullmesh => &builtin::FULLMESH,
        };
        let mut settings = vec![
            ("RANKS", ranks.into()),
            ("DTYPE", dtype.into()),
            ("ACCUMULATOR", accumulation.of(dtype).into()),
        ];
        settings.extend(self.needs_multicast().then(|| ("MULTICAST", true.into())));
        Variant::new(template, settings)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    /// Reads a name, with or without the `default_allreduce_` of tuning tables.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = lower.strip_prefix("default_allreduce_").unwrap_or(&lower);
        Self::ALL.into_iter().find(|it| it.name() == name).ok_or_else(|| {
            Error::argument("algorithm", format!("must be {}, not {text:?}", one_of(Self::ALL)))
        })
    }
}

/// What a running sum of floats is rounded to after each addition. Integers wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// fp32.
    #[default]
    Fp32,
    /// fp16 for FP8 and fp16, and fp32 for the types whose range fp16 lacks.
    Fp16,
    /// The tensor's own type.
    Native,
}

impl Accumulation {
    pub(crate) fn of(self, dtype: DType) -> DType {
        match (self, dtype) {
            (Self::Native, _) | (_, DType::Int32 | DType::Uint8) => dtype,
            (Self::Fp32, _) | (_, DType::Bf16 | DType::Fp32) => DType::Fp32,
            (Self::Fp16, _) => DType::Fp16,
        }
    }
}

impl FromStr for Accumulation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text.trim().to_ascii_lowercase().as_str(), text.parse()) {
            ("native" | "same" | "auto", _) => Ok(Self::Native),
            (_, Ok(DType::Fp16)) => Ok(Self::Fp16),
            (_, Ok(DType::Fp32)) => Ok(Self::Fp32),
            _ => Err(Error::argument(
                "accumulation",
                format!("must be native, float16 or float32, not {text:?}"),
            )),
        }
    }
}

pub(super) fn plain_variant(template: &'static Template, ranks: usize) -> Variant {
    Variant::new(template, vec![("RANKS", ranks.into())])
}
