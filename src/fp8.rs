//! The two FP8 formats on the host. Encoding rounds to nearest even and saturates.

const FN_NAN: u8 = 0x7f;
const FNUZ_NAN: u8 = 0x80;

pub(crate) fn decode_fn(code: u8) -> f64 {
    if code & 0x7f == FN_NAN { f64::NAN } else { units(code) / 512.0 }
}

pub(crate) fn decode_fnuz(code: u8) -> f64 {
    if code == FNUZ_NAN { f64::NAN } else { units(code) / 1024.0 }
}

pub(crate) fn encode_fn(value: f64) -> u8 {
    if value.is_nan() { FN_NAN } else { code(value.clamp(-448.0, 448.0) * 512.0) }
}

pub(crate) fn encode_fnuz(value: f64) -> u8 {
    match value.is_nan() {
        true => FNUZ_NAN,
        // A tiny negative must not become the code of negative zero, which is NaN here.
        false => Some(code(value.clamp(-240.0, 240.0) * 1024.0))
            .filter(|&code| code != FNUZ_NAN)
            .unwrap_or(0),
    }
}

/// A code's value in units of the smallest subnormal.
fn units(code: u8) -> f64 {
    let (exponent, mantissa) = (u32::from(code >> 3 & 15), u32::from(code & 7));
    let magnitude =
        f64::from(if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) });
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn code(units: f64) -> u8 {
    // Codes are 2^shift units apart here. A carry out of the mantissa lands in the exponent.
    let shift = (units.abs() as u32).max(8).ilog2() - 3;
    let steps = (units.abs() / f64::from(1 << shift)).round_ties_even() as u8;
    (shift as u8 * 8 + steps) | u8::from(units.is_sign_negative()) << 7
}

#[cfg(test)]
mod tests {
    use float8::F8E4M3;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_fp8_code_decodes_as_in_an_independent_library_and_encodes_back() {
        for code in 0..=255u8 {
            let value = decode_fn(code);
            if code & 0x7f == 0x7f {
                assert!(value.is_nan());
            } else {
                assert_eq!(value, F8E4M3::from_bits(code).to_f64(), "{code:#x}");
                assert_eq!(encode_fn(value), code);
            }
        }
    }

    #[test]
    fn fp8_saturates_and_rounds_ties_to_even() {
        let round = |value| decode_fn(encode_fn(value));
        assert_eq!(round(1e9), 448.0);
        assert_eq!(round(f64::NEG_INFINITY), -448.0);
        assert_eq!(round(17.0), 16.0);
        assert_eq!(round(19.0), 20.0);
        assert_eq!(encode_fn(-1e-9), 0x80);
    }

    #[test]
    fn fnuz_has_half_the_values_one_nan_and_no_negative_zero() {
        for code in (0..=255u8).filter(|code| code & 0x7f != 0x7f && *code != 0x80) {
            assert_eq!(decode_fnuz(code), decode_fn(code) / 2.0);
            assert_eq!(encode_fnuz(decode_fnuz(code)), code);
        }
        assert!(decode_fnuz(0x80).is_nan());
        assert_eq!([0x7f, 0xff].map(decode_fnuz), [240.0, -240.0]);
        assert_eq!([1e9, -1e9, -1e-9, f64::NAN].map(encode_fnuz), [0x7f, 0xff, 0, 0x80]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn fp8_encoding_finds_the_nearest_code(mantissa in -2.0..2.0f64, exponent in -12..9) {
            let value = mantissa * 2f64.powi(exponent);
            let distance = |code| (decode_fn(code) - value).abs();
            let nearest = (0..=255).map(distance).fold(f64::INFINITY, f64::min);
            prop_assert_eq!(distance(encode_fn(value)), nearest);
        }
    }
}
