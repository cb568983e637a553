//! The two floats of 8 bits, as the Open Compute Project defines them.

use half::f16;

/// An `f8e5m2` is the high byte of an `f16`.
pub fn from_e5m2(bits: u8) -> f64 {
    f16::from_bits(u16::from(bits) << 8).to_f64()
}

/// An `f8e4m3` has no infinities, so all but one pattern of its last exponent are numbers.
pub fn from_e4m3(bits: u8) -> f64 {
    let (sign, size) = (u16::from(bits & 0x80), u16::from(bits & 0x7f));
    if size == 0x7f { f64::NAN } else { f16::from_bits(sign << 8 | size << 7).to_f64() * 256.0 }
}

/// The nearest, ties to even, with this many digits after the point and this least exponent. Past the bits `last` it stays
/// at those.
fn nearest(value: f32, digits: i32, least: i32, last: u8) -> u8 {
    let sign = u8::from(value.is_sign_negative()) << 7;
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(least);
    let steps = (f64::from(value.abs()) * 2f64.powi(digits - exponent)).round_ties_even();
    sign | (f64::from((exponent - least) << digits) + steps).min(last.into()) as u8
}

/// What is too large becomes an infinity.
pub fn to_e5m2(value: f32) -> u8 {
    if value.is_nan() { 0x7e } else { nearest(value, 2, -14, 0x7c) }
}

/// What is too large becomes 448.
pub fn to_e4m3(value: f32) -> u8 {
    if value.is_nan() { 0x7f } else { nearest(value, 3, -6, 0x7e) }
}
