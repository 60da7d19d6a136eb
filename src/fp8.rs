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
