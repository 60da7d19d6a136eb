//! Kept apart from `fp8.rs`, which the emulator compiles too.

use float8::F8E4M3;
use proptest::prelude::*;

use crate::fp8::*;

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
