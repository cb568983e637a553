//! ONNX's types of elements, and the dtypes that hold them.

use crate::error::{Result, bail};
use crate::uop::{DType, Scalar, scalar};

/// A type of ONNX. One that programs lack is held in a wider dtype, which has each of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Element {
    pub held: Scalar,
    pub narrow: Option<Narrow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Narrow {
    /// An integer of this many bits.
    Int(u32),
    /// A float with no infinities. That of 8 bits has NaN in place of -0.
    Float { exponent: u32, mantissa: u32, bias: i32 },
    /// A power of two, or NaN.
    Power,
}

const fn float(exponent: u32, mantissa: u32, bias: i32) -> Option<Narrow> {
    Some(Narrow::Float { exponent, mantissa, bias })
}

/// By their numbers, from 1 on.
const TYPES: [(&str, Scalar, Option<Narrow>); 28] = [
    ("f32", Scalar::F32, None),
    ("u8", Scalar::U8, None),
    ("i8", Scalar::I8, None),
    ("u16", Scalar::U16, None),
    ("i16", Scalar::I16, None),
    ("i32", Scalar::I32, None),
    ("i64", Scalar::I64, None),
    ("string", Scalar::Void, None),
    ("bool", Scalar::Bool, None),
    ("f16", Scalar::F16, None),
    ("f64", Scalar::F64, None),
    ("u32", Scalar::U32, None),
    ("u64", Scalar::U64, None),
    ("complex64", Scalar::Void, None),
    ("complex128", Scalar::Void, None),
    ("bf16", Scalar::BF16, None),
    ("f8e4m3", Scalar::F8E4M3, None),
    ("f8e4m3fnuz", Scalar::F32, float(4, 3, 8)),
    ("f8e5m2", Scalar::F8E5M2, None),
    ("f8e5m2fnuz", Scalar::F32, float(5, 2, 16)),
    ("u4", Scalar::U8, Some(Narrow::Int(4))),
    ("i4", Scalar::I8, Some(Narrow::Int(4))),
    ("f4e2m1", Scalar::F32, float(2, 1, 1)),
    ("f8e8m0", Scalar::F32, Some(Narrow::Power)),
    ("u2", Scalar::U8, Some(Narrow::Int(2))),
    ("i2", Scalar::I8, Some(Narrow::Int(2))),
    ("f6e2m3", Scalar::Void, None),
    ("f6e3m2", Scalar::Void, None),
];

impl Element {
    pub fn of(number: i64) -> Result<Self> {
        match usize::try_from(number).ok().and_then(|number| TYPES.get(number.checked_sub(1)?)) {
            None => bail!(Unsupported, "there is no type of elements with the number {number}"),
            Some((name, Scalar::Void, _)) => bail!(Unsupported, "the type {name} is not supported"),
            Some(&(_, held, narrow)) => Ok(Self { held, narrow }),
        }
    }

    pub fn name(self) -> &'static str {
        TYPES.iter().find(|row| (row.1, row.2) == (self.held, self.narrow)).map_or(self.held.name(), |row| row.0)
    }

    pub fn dtype(self) -> DType {
        self.held.into()
    }

    /// Its width in a file.
    pub fn bits(self) -> u32 {
        match self.narrow {
            None => 8 * self.held.bytes() as u32,
            Some(Narrow::Int(bits)) => bits,
            Some(Narrow::Float { exponent, mantissa, .. }) => 1 + exponent + mantissa,
            Some(Narrow::Power) => 8,
        }
    }

    /// The lane that holds the element of these bits.
    pub fn widen(self, bits: u8) -> u64 {
        let value = match self.narrow {
            Some(Narrow::Float { .. }) if bits == 0x80 => f64::NAN,
            Some(Narrow::Float { exponent, mantissa, bias }) => {
                let (scale, digits) =
                    (i32::from(bits >> mantissa) & ((1 << exponent) - 1), bits & ((1 << mantissa) - 1));
                let size = f64::from(digits + (u8::from(scale > 0) << mantissa))
                    * 2f64.powi(scale.max(1) - bias - mantissa as i32);
                if bits >> (exponent + mantissa) == 0 { size } else { -size }
            }
            Some(Narrow::Power) if bits == 0xff => f64::NAN,
            Some(Narrow::Power) => 2f64.powi(i32::from(bits) - 127),
            _ if self.held.is_signed() => f64::from((bits << (8 - self.bits())) as i8 >> (8 - self.bits())),
            _ => f64::from(bits),
        };
        scalar::from_float(self.held, value)
    }

    /// Its least value, if it is an integer of at most 32 bits.
    pub fn least(self) -> f64 {
        if self.held.is_signed() { -self.greatest() - 1.0 } else { 0.0 }
    }

    /// Its greatest finite value, if it is a narrow float or an integer of at most 32 bits.
    pub fn greatest(self) -> f64 {
        match (self.held, self.narrow) {
            (Scalar::F8E4M3, _) => 448.0,
            (Scalar::F8E5M2, _) => 57344.0,
            (_, Some(Narrow::Float { .. })) => scalar::to_float(self.held, self.widen((1 << (self.bits() - 1)) - 1)),
            _ => 2f64.powi(self.bits() as i32 - i32::from(self.held.is_signed())) - 1.0,
        }
    }
}

impl From<DType> for Element {
    fn from(dtype: DType) -> Self {
        Self { held: dtype.scalar(), narrow: None }
    }
}
