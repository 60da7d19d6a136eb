//! Element types, and their encodings on the host.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::{Error, Result, error::one_of, fp8};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    Fp16,
    /// IEEE single precision.
    Fp32,
    /// FP8 with four exponent and three mantissa bits, no infinities, and 448 as its largest value.
    E4m3fn,
    /// The FP8 of AMD's CDNA3: the same fields with half the values, no negative zero, and 240 as
    /// its largest value. [`to_fnuz`](crate::to_fnuz) converts a checkpoint.
    E4m3fnuz,
    /// A signed 32-bit integer.
    Int32,
    /// A signed 64-bit integer.
    Int64,
    /// A byte.
    Uint8,
}

impl DType {
    const ALL: [Self; 8] = [
        Self::Bf16,
        Self::Fp16,
        Self::Fp32,
        Self::E4m3fn,
        Self::E4m3fnuz,
        Self::Int32,
        Self::Int64,
        Self::Uint8,
    ];

    /// Bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::E4m3fn | Self::E4m3fnuz | Self::Uint8 => 1,
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp32 | Self::Int32 => 4,
            Self::Int64 => 8,
        }
    }

    /// The name in templates, on the command line and in messages.
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Fp32 => "fp32",
            Self::E4m3fn => "e4m3fn",
            Self::E4m3fnuz => "e4m3fnuz",
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Uint8 => "uint8",
        }
    }

    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3fn | Self::E4m3fnuz)
    }

    /// Writes `value` into one element's bytes. Floats round to nearest even, and FP8 and
    /// integers saturate.
    pub(crate) fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            Self::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_le_bytes()),
            Self::Fp16 => bytes.copy_from_slice(&f16::from_f64(value).to_le_bytes()),
            Self::Fp32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
            Self::E4m3fn => bytes[0] = fp8::encode_fn(value),
            Self::E4m3fnuz => bytes[0] = fp8::encode_fnuz(value),
            Self::Int32 => bytes.copy_from_slice(&(value as i32).to_le_bytes()),
            Self::Int64 => bytes.copy_from_slice(&(value as i64).to_le_bytes()),
            Self::Uint8 => bytes[0] = value as u8,
        }
    }

    /// The value of one element's bytes.
    pub(crate) fn decode(self, bytes: &[u8]) -> f64 {
        use bytemuck::pod_read_unaligned as read;
        match self {
            Self::Bf16 => read::<bf16>(bytes).to_f64(),
            Self::Fp16 => read::<f16>(bytes).to_f64(),
            Self::Fp32 => read::<f32>(bytes).into(),
            Self::E4m3fn => fp8::decode_fn(bytes[0]),
            Self::E4m3fnuz => fp8::decode_fnuz(bytes[0]),
            Self::Int32 => read::<i32>(bytes).into(),
            Self::Int64 => read::<i64>(bytes) as f64,
            Self::Uint8 => bytes[0].into(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads a name in any letter case. PyTorch's names are understood too.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        let name = match lower.strip_prefix("torch.").unwrap_or(&lower) {
            "bfloat16" => "bf16",
            "float16" => "fp16",
            "float32" => "fp32",
            "fp8" | "e4m3" | "float8_e4m3fn" => "e4m3fn",
            "float8_e4m3fnuz" => "e4m3fnuz",
            name => name,
        };
        Self::ALL.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| {
            Error::argument("dtype", format!("must be {}, not {text:?}", one_of(Self::ALL)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_case() {
        assert_eq!("BF16".parse::<DType>().unwrap(), DType::Bf16);
        assert_eq!("torch.float8_e4m3fn".parse::<DType>().unwrap(), DType::E4m3fn);
        assert!("fp4".parse::<DType>().unwrap_err().to_string().contains("\"fp4\""));
    }
}
