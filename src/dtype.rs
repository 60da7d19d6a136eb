//! Element types, and their encodings on the host.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::{Error, Result, error::one_of};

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
    /// A signed 32-bit integer.
    Int32,
    /// A signed 64-bit integer.
    Int64,
    /// A byte.
    Uint8,
}

impl DType {
    const ALL: [Self; 7] =
        [Self::Bf16, Self::Fp16, Self::Fp32, Self::E4m3fn, Self::Int32, Self::Int64, Self::Uint8];

    /// Bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::E4m3fn | Self::Uint8 => 1,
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
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Uint8 => "uint8",
        }
    }

    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3fn)
    }

    /// Writes `value` into one element's bytes. Floats round to nearest even, and FP8 and
    /// integers saturate.
    pub(crate) fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            Self::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_le_bytes()),
            Self::Fp16 => bytes.copy_from_slice(&f16::from_f64(value).to_le_bytes()),
            Self::Fp32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
            Self::E4m3fn => bytes[0] = encode_e4m3fn(value),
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
            Self::E4m3fn => decode_e4m3fn(bytes[0]),
            Self::Int32 => read::<i32>(bytes).into(),
            Self::Int64 => read::<i64>(bytes) as f64,
            Self::Uint8 => bytes[0].into(),
        }
    }
}

const E4M3_NAN: u8 = 0x7f;

fn decode_e4m3fn(code: u8) -> f64 {
    let (exponent, mantissa) = (u32::from(code >> 3 & 15), u32::from(code & 7));
    // In units of the smallest subnormal, 2^-9.
    let units = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    let magnitude = if code & 0x7f == E4M3_NAN { f64::NAN } else { f64::from(units) / 512.0 };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn encode_e4m3fn(value: f64) -> u8 {
    if value.is_nan() {
        return E4M3_NAN;
    }
    let units = value.abs().min(448.0) * 512.0;
    // Codes are 2^shift units apart here. A carry out of the mantissa lands in the exponent.
    let shift = (units as u32).max(8).ilog2() - 3;
    let steps = (units / f64::from(1 << shift)).round_ties_even() as u8;
    (shift as u8 * 8 + steps) | u8::from(value.is_sign_negative()) << 7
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
            name => name,
        };
        Self::ALL.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| {
            Error::argument("dtype", format!("must be {}, not {text:?}", one_of(Self::ALL)))
        })
    }
}

#[cfg(test)]
mod tests {
    use float8::F8E4M3;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_fp8_code_decodes_as_in_an_independent_library_and_encodes_back() {
        for code in 0..=255u8 {
            let value = decode_e4m3fn(code);
            if code & 0x7f == 0x7f {
                assert!(value.is_nan());
            } else {
                assert_eq!(value, F8E4M3::from_bits(code).to_f64(), "{code:#x}");
                assert_eq!(encode_e4m3fn(value), code);
            }
        }
    }

    #[test]
    fn fp8_saturates_and_rounds_ties_to_even() {
        let round = |value| decode_e4m3fn(encode_e4m3fn(value));
        assert_eq!(round(1e9), 448.0);
        assert_eq!(round(f64::NEG_INFINITY), -448.0);
        assert_eq!(round(17.0), 16.0);
        assert_eq!(round(19.0), 20.0);
        assert_eq!(encode_e4m3fn(-1e-9), 0x80);
    }

    #[test]
    fn names_are_read_in_any_case() {
        assert_eq!("BF16".parse::<DType>().unwrap(), DType::Bf16);
        assert_eq!("torch.float8_e4m3fn".parse::<DType>().unwrap(), DType::E4m3fn);
        assert!("fp4".parse::<DType>().unwrap_err().to_string().contains("\"fp4\""));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn fp8_encoding_finds_the_nearest_code(mantissa in -2.0..2.0f64, exponent in -12..9) {
            let value = mantissa * 2f64.powi(exponent);
            let distance = |code| (decode_e4m3fn(code) - value).abs();
            let nearest = (0..=255).map(distance).fold(f64::INFINITY, f64::min);
            prop_assert_eq!(distance(encode_e4m3fn(value)), nearest);
        }
    }
}
