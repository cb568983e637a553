//! The operators and ops that values and tensors share. On tensors they work on each element, and broadcast.

use std::ops;

use super::{Operand, Tensor, Value, operand};
use crate::error::Result;
use crate::uop::{DType, Graph, Id, Op};

/// The nodes of an op's operands.
pub(super) fn sources(
    builder: &super::Builder,
    graph: &mut Graph,
    op: Op,
    operands: &[Operand<'_>],
) -> Result<Vec<Id>> {
    let (condition, values) = operands.split_at(usize::from(op == Op::Where));
    let mut sources = operand::nodes(builder, graph, condition, DType::BOOL)?;
    sources.extend(operand::nodes(builder, graph, values, operand::default_dtype(values))?);
    Ok(sources)
}

macro_rules! operator {
    ($type:ident, $trait:ident::$method:ident, $on_floats:ident, $on_integers:ident) => {
        impl<'b, T: Into<Operand<'b>>> ops::$trait<T> for $type<'b> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                let op = if self.dtype().is_float() { Op::$on_floats } else { Op::$on_integers };
                self.apply(op, None, &[self.into(), other.into()])
            }
        }

        operator!(@after f64, $type, $trait::$method, $on_floats, $on_integers);
        operator!(@after i64, $type, $trait::$method, $on_floats, $on_integers);
    };
    (@after $number:ty, $type:ident, $trait:ident::$method:ident, $on_floats:ident, $on_integers:ident) => {
        impl<'b> ops::$trait<$type<'b>> for $number {
            type Output = $type<'b>;

            #[track_caller]
            fn $method(self, other: $type<'b>) -> $type<'b> {
                let op = if other.dtype().is_float() { Op::$on_floats } else { Op::$on_integers };
                other.apply(op, None, &[self.into(), other.into()])
            }
        }
    };
}

macro_rules! methods {
    ($($(#[$doc:meta])* $method:ident($($other:ident)?) $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self $(, $other: impl Into<Operand<'b>>)?) -> Self {
            self.apply(Op::$op, None, &[self.into() $(, $other.into())?])
        }
    )*};
}

macro_rules! arithmetic {
    ($type:ident) => {
        operator!($type, Add::add, Add, Add);
        operator!($type, Sub::sub, Sub, Sub);
        operator!($type, Mul::mul, Mul, Mul);
        operator!($type, Div::div, Div, CDiv);
        operator!($type, Rem::rem, CMod, CMod);
        operator!($type, BitAnd::bitand, And, And);
        operator!($type, BitOr::bitor, Or, Or);
        operator!($type, BitXor::bitxor, Xor, Xor);
        operator!($type, Shl::shl, Shl, Shl);
        operator!($type, Shr::shr, Shr, Shr);

        impl ops::Neg for $type<'_> {
            type Output = Self;

            #[track_caller]
            fn neg(self) -> Self {
                self.apply(Op::Neg, None, &[self.into()])
            }
        }

        impl ops::Not for $type<'_> {
            type Output = Self;

            #[track_caller]
            fn not(self) -> Self {
                self ^ self.builder.constant(DType::I64, -1).cast(self.dtype())
            }
        }

        impl<'b> $type<'b> {
            /// Its dtype.
            pub fn dtype(self) -> DType {
                self.builder.inspect(|graph| graph.dtype(self.id))
            }

            methods! {
                /// The greater; NaN if either is NaN.
                maximum(other) Max,
                /// Integer division toward minus infinity. `/` and `%` go toward zero, as in Rust.
                floor_div(other) FloorDiv,
                /// The remainder of `floor_div`.
                floor_mod(other) FloorMod,
                /// Whether it is less.
                lt(other) Lt,
                /// Whether they are equal.
                eq(other) Eq,
                /// Whether they differ.
                ne(other) Ne,
                /// It, to this power.
                pow(exponent) Pow,
                /// One divided by it.
                recip() Recip,
                /// The square root.
                sqrt() Sqrt,
                /// Rounded toward zero.
                trunc() Trunc,
                /// Two to this power.
                exp2() Exp2,
                /// The logarithm to base two.
                log2() Log2,
                /// The sine.
                sin() Sin,
            }

            /// Whether it is greater.
            #[track_caller]
            pub fn gt(self, other: impl Into<Operand<'b>>) -> Self {
                self.apply(Op::Lt, None, &[other.into(), self.into()])
            }

            /// Whether it is less or equal.
            #[track_caller]
            pub fn le(self, other: impl Into<Operand<'b>>) -> Self {
                let other = other.into();
                if self.dtype().is_float() { self.lt(other) | self.eq(other) } else { !self.gt(other) }
            }

            /// Whether it is greater or equal.
            #[track_caller]
            pub fn ge(self, other: impl Into<Operand<'b>>) -> Self {
                let other = other.into();
                if self.dtype().is_float() { self.gt(other) | self.eq(other) } else { !self.lt(other) }
            }

            /// `then` where this `bool` is true, and `otherwise` where it is not. Two plain numbers give `i32` or `f32`.
            #[track_caller]
            pub fn select(self, then: impl Into<Operand<'b>>, otherwise: impl Into<Operand<'b>>) -> Self {
                self.apply(Op::Where, None, &[self.into(), then.into(), otherwise.into()])
            }

            /// The lesser; NaN if either is NaN.
            #[track_caller]
            pub fn minimum(self, other: impl Into<Operand<'b>>) -> Self {
                let other = other.into();
                let is_kept = if self.dtype().is_float() { self.lt(other) | self.ne(self) } else { self.lt(other) };
                is_kept.select(self, other)
            }

            /// The magnitude.
            #[track_caller]
            pub fn abs(self) -> Self {
                // Subtracting from zero also turns -0.0 into 0.0.
                self.gt(0).select(self, 0 - self)
            }

            /// Converted: integers wrap, floats round to nearest, and a float saturates as an integer.
            #[track_caller]
            pub fn cast(self, dtype: DType) -> Self {
                if dtype == self.dtype() { self } else { self.apply(Op::Cast, Some(dtype), &[self.into()]) }
            }

            /// `max(x, 0)`.
            #[track_caller]
            pub fn relu(self) -> Self {
                self.maximum(0)
            }
        }
    };
}

arithmetic!(Value);
arithmetic!(Tensor);
