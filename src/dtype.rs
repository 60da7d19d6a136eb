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
    /// The FP8 of MSCCL++'s collectives: the same fields with a bias of 15, no NaN, and 1.875 as
    /// its largest value.
    E4m3b15,
    /// A signed 32-bit integer.
    Int32,
    /// A signed 64-bit integer.
    Int64,
    /// A byte.
    Uint8,
    /// An unsigned 32-bit integer. As an expert's id, its largest value stands for -1.
    Uint32,
    /// A power of two whose exponent is a byte biased by 127, for scales. 255 is NaN.
    E8m0,
    /// A byte that is 0 or 1. This and the following are only for your own kernels.
    Bool,
    /// A signed byte.
    Int8,
    /// A signed 16-bit integer.
    Int16,
    /// FP8 with five exponent and two mantissa bits: the upper byte of an fp16.
    E5m2,
}

impl DType {
    const ALL: [Self; 15] = [
        Self::Bf16,
        Self::Fp16,
        Self::Fp32,
        Self::E4m3fn,
        Self::E4m3fnuz,
        Self::E4m3b15,
        Self::Int32,
        Self::Int64,
        Self::Uint8,
        Self::Uint32,
        Self::E8m0,
        Self::Bool,
        Self::Int8,
        Self::Int16,
        Self::E5m2,
    ];

    /// Bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::E4m3fn | Self::E4m3fnuz | Self::E4m3b15 | Self::Uint8 | Self::E8m0 => 1,
            Self::Bool | Self::Int8 | Self::E5m2 => 1,
            Self::Bf16 | Self::Fp16 | Self::Int16 => 2,
            Self::Fp32 | Self::Int32 | Self::Uint32 => 4,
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
            Self::E4m3b15 => "e4m3b15",
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Uint8 => "uint8",
            Self::Uint32 => "uint32",
            Self::E8m0 => "e8m0",
            Self::Bool => "bool",
            Self::Int8 => "int8",
            Self::Int16 => "int16",
            Self::E5m2 => "e5m2",
        }
    }

    /// Whether a template has this type. They take the bytes of e8m0 as uint8.
    pub(crate) const fn is_of_kernels(self, has_format_2: bool) -> bool {
        match self {
            Self::E8m0 => false,
            Self::Bool | Self::Int8 | Self::Int16 | Self::E5m2 => has_format_2,
            _ => true,
        }
    }

    /// Whether it is an FP8 that some target multiplies.
    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3fn | Self::E4m3fnuz)
    }

    /// Writes `value` into one element's bytes. Floats round to nearest even, and FP8 and
    /// integers saturate.
    pub(crate) fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            Self::Bf16 => {
                bytes.copy_from_slice(&bf16::from_f32(rounded_to_odd(value)).to_le_bytes())
            }
            Self::Fp16 => {
                bytes.copy_from_slice(&f16::from_f32(rounded_to_odd(value)).to_le_bytes())
            }
            Self::Fp32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
            Self::E4m3fn => bytes[0] = fp8::encode_fn(value),
            Self::E4m3fnuz => bytes[0] = fp8::encode_fnuz(value),
            Self::E4m3b15 => bytes[0] = encode_b15(value),
            Self::Int32 => bytes.copy_from_slice(&(value as i32).to_le_bytes()),
            Self::Int64 => bytes.copy_from_slice(&(value as i64).to_le_bytes()),
            Self::Uint8 => bytes[0] = value as u8,
            Self::Uint32 => bytes.copy_from_slice(&(value as u32).to_le_bytes()),
            Self::Bool => bytes[0] = u8::from(value != 0.0),
            Self::Int8 => bytes[0] = value as i8 as u8,
            Self::Int16 => bytes.copy_from_slice(&(value as i16).to_le_bytes()),
            Self::E5m2 => bytes[0] = encode_e5m2(value),
            Self::E8m0 if value.is_nan() => bytes[0] = 255,
            Self::E8m0 => bytes[0] = (value.abs().log2().round() + 127.0).min(254.0) as u8,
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
            Self::E4m3b15 => {
                fp8::decode_fnuz(bytes[0] & 0x7f) / if bytes[0] < 0x80 { 128.0 } else { -128.0 }
            }
            Self::Int32 => read::<i32>(bytes).into(),
            Self::Int64 => read::<i64>(bytes) as f64,
            Self::Uint8 | Self::Bool => bytes[0].into(),
            Self::Int8 => (bytes[0] as i8).into(),
            Self::Int16 => read::<i16>(bytes).into(),
            Self::E5m2 => f16::from_le_bytes([0, bytes[0]]).to_f64(),
            Self::Uint32 => read::<u32>(bytes).into(),
            Self::E8m0 if bytes[0] == 255 => f64::NAN,
            Self::E8m0 => (f64::from(bytes[0]) - 127.0).exp2(),
        }
    }
}

/// An inexact result has its last bit set, so that a second rounding sees no false tie. The `half`
/// crate's own conversions from f64 drop the low bits instead.
fn rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

fn encode_e5m2(value: f64) -> u8 {
    let size = value.abs().clamp(0.0, 57344.0);
    let step = (size.max(2f64.powi(-14)).log2().floor() - 2.0).exp2();
    f16::from_f64(((size / step).round_ties_even() * step).copysign(value)).to_le_bytes()[1]
}

/// As MSCCL++ defines it: through fp16, with ties away from zero. NaN becomes the largest value.
fn encode_b15(value: f64) -> u8 {
    let half = f16::from_f32(if value.is_nan() { 2.0 } else { rounded_to_odd(value) });
    let size = half.to_f64().abs().min(1.875);
    let step = (size.max(2f64.powi(-14)).log2().floor() - 3.0).exp2();
    fp8::encode_fnuz((size / step).round() * step * 128.0) | u8::from(half.is_sign_negative()) << 7
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads a name in any letter case. PyTorch's and MSCCL++'s names are understood too.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase().replace('-', "_");
        let name = match lower.strip_prefix("torch.").unwrap_or(&lower) {
            "bfloat16" => "bf16",
            "float16" | "half" => "fp16",
            "float32" | "float" => "fp32",
            "fp8" | "e4m3" | "float8_e4m3fn" | "fp8_e4m3fn" => "e4m3fn",
            "float8_e4m3fnuz" | "fp8_e4m3fnuz" => "e4m3fnuz",
            "float8_e4m3b15" | "fp8_e4m3b15" => "e4m3b15",
            "float8_e8m0fnu" => "e8m0",
            "float8_e5m2" | "fp8_e5m2" => "e5m2",
            "i32" => "int32",
            "u8" => "uint8",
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
    fn b15_is_the_top_of_fp16_and_rounds_twice() {
        for code in 0..=255u8 {
            let half = f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7);
            assert_eq!(DType::E4m3b15.decode(&[code]).to_bits(), half.to_f64().to_bits());
            assert_eq!(encode_b15(half.to_f64()), code);
        }
        // Just under a tie, which fp16 makes of it.
        assert_eq!(encode_b15(1.0625 - 1e-4), 0x79);
        assert_eq!([f64::NAN, f64::NEG_INFINITY, 3.0].map(encode_b15), [0x7f, 0xff, 0x7f]);
    }

    #[test]
    fn a_value_just_off_a_tie_goes_to_the_nearer_side() {
        for (dtype, step) in [(DType::Bf16, 2f64.powi(-7)), (DType::Fp16, 2f64.powi(-10))] {
            let rounded = |value: f64| {
                let mut bytes = [0; 2];
                dtype.encode(value, &mut bytes);
                dtype.decode(&bytes)
            };
            for nudge in [2f64.powi(-23), 2f64.powi(-50)] {
                assert_eq!(rounded(1.0 + step / 2.0 + nudge), 1.0 + step);
                assert_eq!(rounded(-1.0 - 1.5 * step + nudge), -1.0 - step);
            }
            assert_eq!([1.0 + step / 2.0, 1e300, 1e-300].map(rounded), [1.0, f64::INFINITY, 0.0]);
        }
    }

    #[test]
    fn e5m2_keeps_its_codes_rounds_to_even_and_saturates() {
        for code in (0..=255u8).filter(|code| code & 0x7c != 0x7c) {
            assert_eq!(encode_e5m2(DType::E5m2.decode(&[code])), code);
        }
        assert_eq!([1.125, 1.375, -1e9].map(encode_e5m2), [0x3c, 0x3e, 0xfb]);
        assert!(DType::E5m2.decode(&[encode_e5m2(f64::NAN)]).is_nan());
    }

    #[test]
    fn names_are_read_in_any_case() {
        assert_eq!("BF16".parse::<DType>().unwrap(), DType::Bf16);
        assert_eq!("torch.float8_e4m3fn".parse::<DType>().unwrap(), DType::E4m3fn);
        assert!("fp4".parse::<DType>().unwrap_err().to_string().contains("\"fp4\""));
    }
}
