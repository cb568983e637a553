//! What the builder's methods accept: plain numbers beside values and tensors.

use super::{Builder, Tensor, Value};
use crate::error::{Result, ensure};
use crate::uop::{Bounds, DType, Graph, Id};

/// A [`Value`], a [`Tensor`], or a plain number, which takes the dtype of what it meets.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'b>(Kind<'b>);

#[derive(Clone, Copy, Debug)]
enum Kind<'b> {
    Int(i128),
    Float(f64),
    Node(&'b Builder, Id),
}

impl Operand<'_> {
    /// Its dtype, unless it is a plain number.
    pub(super) fn dtype(self, builder: &Builder, graph: &Graph) -> Option<DType> {
        self.own_node(builder).map(|id| graph.dtype(id))
    }

    /// Its node, if it is one of this builder's.
    pub(super) fn own_node(self, builder: &Builder) -> Option<Id> {
        match self.0 {
            Kind::Node(owner, id) if std::ptr::eq(owner, builder) => Some(id),
            _ => None,
        }
    }

    /// The greatest count of a range.
    pub(super) fn most_steps(self, builder: &Builder) -> u64 {
        self.own_node(builder).map_or(0, |id| Value { builder, id }.most()).saturating_add(1)
    }

    /// Its node. A plain number gets this dtype, which must be able to hold it.
    pub(super) fn node(self, builder: &Builder, graph: &mut Graph, dtype: DType) -> Result<Id> {
        match self.0 {
            Kind::Node(owner, id) => {
                ensure!(std::ptr::eq(owner, builder), Invalid, "an operand belongs to another builder");
                Ok(id)
            }
            Kind::Float(number) => {
                ensure!(dtype.is_float(), Invalid, "{number:?} is not a value of {dtype}");
                Ok(graph.float(dtype, number))
            }
            Kind::Int(number) => {
                let fits = dtype.is_float() || Bounds::point(number).within(Bounds::of(dtype.scalar()));
                ensure!(fits, Invalid, "{number} is not a value of {dtype}");
                Ok(graph.int(dtype, number))
            }
        }
    }
}

macro_rules! from_number {
    ($kind:ident as $wide:ty: $($number:ty),*) => {$(
        impl From<$number> for Operand<'_> {
            fn from(number: $number) -> Self {
                Self(Kind::$kind(number as $wide))
            }
        }
    )*};
}

from_number!(Int as i128: bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);
from_number!(Float as f64: f32, f64);

impl<'b> From<Value<'b>> for Operand<'b> {
    fn from(value: Value<'b>) -> Self {
        Self(Kind::Node(value.builder, value.id))
    }
}

impl<'b> From<Tensor<'b>> for Operand<'b> {
    fn from(tensor: Tensor<'b>) -> Self {
        Self(Kind::Node(tensor.builder, tensor.id))
    }
}

/// A list of sizes or indices: an array, a slice or a vector, or a tuple that mixes numbers with values.
pub trait Operands<'b> {
    /// Its members, in order.
    fn into_operands(self) -> Vec<Operand<'b>>;
}

impl<'b, T: Into<Operand<'b>>, const N: usize> Operands<'b> for [T; N] {
    fn into_operands(self) -> Vec<Operand<'b>> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<'b, T: Into<Operand<'b>>> Operands<'b> for Vec<T> {
    fn into_operands(self) -> Vec<Operand<'b>> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<'b, T: Into<Operand<'b>> + Copy> Operands<'b> for &[T] {
    fn into_operands(self) -> Vec<Operand<'b>> {
        self.to_vec().into_operands()
    }
}

macro_rules! tuples {
    ($(($($member:ident $position:tt),*))*) => {$(
        impl<'b, $($member: Into<Operand<'b>>),*> Operands<'b> for ($($member,)*) {
            fn into_operands(self) -> Vec<Operand<'b>> {
                vec![$(self.$position.into()),*]
            }
        }
    )*};
}

tuples!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// The nodes of operands that meet in one op. Plain numbers follow the first that has a dtype, or else `fallback`.
pub(super) fn nodes(
    builder: &Builder,
    graph: &mut Graph,
    operands: &[Operand<'_>],
    fallback: DType,
) -> Result<Vec<Id>> {
    let dtype = operands.iter().find_map(|operand| operand.dtype(builder, graph)).unwrap_or(fallback);
    operands.iter().map(|operand| operand.node(builder, graph, dtype)).collect()
}

/// The dtype for operands that are all plain numbers.
pub(super) fn default_dtype(operands: &[Operand<'_>]) -> DType {
    if operands.iter().any(|operand| matches!(operand.0, Kind::Float(_))) { DType::F32 } else { DType::I32 }
}
