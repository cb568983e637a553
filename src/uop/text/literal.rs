//! Numbers in text, before they have a dtype.

use std::fmt;

use crate::float_mode::with_standard_floats;
use crate::uop::{Bounds, DType, Scalar, scalar};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Literal {
    Bool(bool),
    Int(i128),
    Float(f64),
}

pub(super) fn parse_integer(text: &str) -> Option<i128> {
    match text.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

impl Literal {
    pub fn from_word(word: &str) -> Option<Self> {
        match word {
            "true" | "false" => Some(Self::Bool(word == "true")),
            "inf" => Some(Self::Float(f64::INFINITY)),
            "nan" => Some(Self::Float(f64::NAN)),
            _ => None,
        }
    }

    pub fn from_number(text: &str) -> Option<Self> {
        parse_integer(text).map(Self::Int).or_else(|| with_standard_floats(|| text.parse().ok()).map(Self::Float))
    }

    /// The dtype that it has where nothing gives it one.
    pub fn default_dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::BOOL,
            Self::Int(_) => DType::INDEX,
            Self::Float(_) => DType::F32,
        }
    }

    /// The lane, if the literal fits the type. A negative number fits an unsigned type as it does the signed one.
    pub fn encode(self, kind: Scalar) -> Option<u64> {
        with_standard_floats(|| match self {
            Self::Bool(value) => (kind == Scalar::Bool).then_some(value.into()),
            Self::Float(value) => kind.is_float().then(|| scalar::from_float(kind, value)),
            Self::Int(_) if kind == Scalar::Void => None,
            Self::Int(value) => {
                let widest = if value < 0 && kind.is_unsigned() { kind.to_int(true) } else { kind };
                (kind.is_float() || Bounds::of(widest).contains(value)).then(|| scalar::from_int(kind, value))
            }
        })
    }

    /// The shortest literal that encodes to this lane; a NaN with a payload has none.
    pub fn decode(kind: Scalar, lane: u64) -> Option<Self> {
        if !kind.is_float() {
            return Some(if kind == Scalar::Bool {
                Self::Bool(lane != 0)
            } else {
                Self::Int(scalar::to_int(kind, lane))
            });
        }
        let value = with_standard_floats(|| scalar::to_float(kind, lane));
        let value = if value.is_nan() { f64::NAN } else { value };
        let is_whole = value.fract() == 0.0 && value.abs() < 1e9;
        let digits = if kind == Scalar::F64 || is_whole { 0..0 } else { 0..9 };
        let shorter = digits.filter_map(|digits| with_standard_floats(|| format!("{value:.digits$e}").parse().ok()));
        shorter.chain([value]).map(Self::Float).find(|literal| literal.encode(kind) == Some(lane))
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) if value.is_nan() => f.write_str("nan"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
