//! Element types and their vectors.

use std::fmt;
use std::str::FromStr;

use super::limits;
use crate::error::{Error, Result, bail};

macro_rules! scalars {
    ($($variant:ident $constant:ident $name:literal $bits:literal,)*) => {
        /// The type of one lane.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Scalar {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Scalar {
            /// Every scalar type.
            pub const ALL: &[Scalar] = &[$(Scalar::$variant,)*];

            /// The name in text and captures.
            pub const fn name(self) -> &'static str {
                match self { $(Scalar::$variant => $name,)* }
            }

            fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Scalar::$variant),)* _ => None }
            }

            /// The width in memory. A `bool` takes a byte.
            pub const fn bits(self) -> u32 {
                match self { $(Scalar::$variant => $bits,)* }
            }
        }

        impl DType {
            $(#[doc = concat!("One `", $name, "`.")] pub const $constant: DType = DType::scalar_of(Scalar::$variant);)*
        }
    };
}

scalars! {
    Void VOID "void" 0,
    Bool BOOL "bool" 8,
    I8 I8 "i8" 8,
    I16 I16 "i16" 16,
    I32 I32 "i32" 32,
    I64 I64 "i64" 64,
    U8 U8 "u8" 8,
    U16 U16 "u16" 16,
    U32 U32 "u32" 32,
    U64 U64 "u64" 64,
    F16 F16 "f16" 16,
    BF16 BF16 "bf16" 16,
    F32 F32 "f32" 32,
    F64 F64 "f64" 64,
    Index INDEX "index" 64,
    F8E4M3 F8E4M3 "f8e4m3" 8,
    F8E5M2 F8E5M2 "f8e5m2" 8,
}

impl Scalar {
    /// A float of any width.
    pub const fn is_float(self) -> bool {
        self.is_narrow_float() || matches!(self, Self::F32 | Self::F64)
    }

    /// A float of 8 or 16 bits, which most devices compute with as `f32`.
    pub const fn is_narrow_float(self) -> bool {
        self.is_fp8() || matches!(self, Self::F16 | Self::BF16)
    }

    /// `f8e4m3` or `f8e5m2`.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// A signed integer; `index` is one.
    pub const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::Index)
    }

    /// An unsigned integer; `bool` is not one.
    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// A signed or unsigned integer.
    pub const fn is_int(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    /// The width in bytes.
    pub const fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    /// The integer type of this width.
    pub const fn to_int(self, signed: bool) -> Scalar {
        match (self.bits(), signed) {
            (8, true) => Self::I8,
            (8, false) => Self::U8,
            (16, true) => Self::I16,
            (16, false) => Self::U16,
            (32, true) => Self::I32,
            (32, false) => Self::U32,
            (_, true) => Self::I64,
            (_, false) => Self::U64,
        }
    }
}

/// The type of a node: a scalar, or a vector such as `f32x8`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DType {
    scalar: Scalar,
    lanes: u16,
}

impl DType {
    const fn scalar_of(scalar: Scalar) -> Self {
        Self { scalar, lanes: 1 }
    }

    /// The type of one lane.
    pub const fn scalar(self) -> Scalar {
        self.scalar
    }

    /// The number of lanes; 1 for a scalar.
    pub const fn lanes(self) -> u16 {
        self.lanes
    }

    /// The same scalar with this many lanes.
    #[must_use]
    pub const fn with_lanes(self, lanes: u16) -> Self {
        Self { scalar: self.scalar, lanes }
    }

    /// The same lanes with this scalar.
    #[must_use]
    pub const fn with_scalar(self, scalar: Scalar) -> Self {
        Self { scalar, lanes: self.lanes }
    }

    /// More than one lane.
    pub const fn is_vector(self) -> bool {
        self.lanes > 1
    }

    /// Whether the lanes are floats.
    pub const fn is_float(self) -> bool {
        self.scalar.is_float()
    }

    /// Whether the lanes are integers.
    pub const fn is_int(self) -> bool {
        self.scalar.is_int()
    }

    /// Whether the lanes are `bool`.
    pub const fn is_bool(self) -> bool {
        matches!(self.scalar, Scalar::Bool)
    }

    /// The size of all lanes in bytes.
    pub const fn bytes(self) -> usize {
        self.scalar.bytes() * self.lanes as usize
    }
}

impl From<Scalar> for DType {
    fn from(scalar: Scalar) -> Self {
        Self::scalar_of(scalar)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.scalar.name())?;
        if self.lanes == 1 { Ok(()) } else { write!(f, "x{}", self.lanes) }
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl DType {
    /// Like `parse`, where most words are no dtype and need no message.
    pub(crate) fn from_name(text: &str) -> Option<Self> {
        Scalar::from_name(text).map(Self::from).or_else(|| {
            let (scalar, lanes) = text.split_at(text.bytes().rposition(|byte| byte == b'x')?);
            let (scalar, lanes) = (Scalar::from_name(scalar)?, lanes[1..].parse().ok()?);
            ((2..=limits::LANES).contains(&lanes) && scalar != Scalar::Void).then_some(Self { scalar, lanes })
        })
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(dtype) = Self::from_name(text) else { bail!(Parse, "unknown dtype `{}`", text.escape_debug()) };
        Ok(dtype)
    }
}
