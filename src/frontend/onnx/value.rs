//! What flows along a graph's edges.

use super::Array;
use crate::error::{Result, bail};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<T = Array> {
    /// One tensor.
    Tensor(T),
    /// Any number of tensors.
    Sequence(Vec<T>),
    /// An optional value that is not there.
    Absent,
}

impl<T> Value<T> {
    /// Its tensors.
    pub fn members(&self) -> &[T] {
        match self {
            Self::Tensor(only) => std::slice::from_ref(only),
            Self::Sequence(all) => all,
            Self::Absent => &[],
        }
    }

    /// The tensor that it is.
    pub fn tensor(&self) -> Result<&T> {
        let Self::Tensor(only) = self else { bail!(Invalid, "a tensor is needed, not {}", self.kind()) };
        Ok(only)
    }

    /// The sequence that it is.
    pub fn sequence(&self) -> Result<&[T]> {
        let Self::Sequence(all) = self else { bail!(Invalid, "a sequence is needed, not {}", self.kind()) };
        Ok(all)
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Tensor(_) => "a tensor",
            Self::Sequence(_) => "a sequence",
            Self::Absent => "an absent value",
        }
    }

    /// `make` is given each tensor with its position.
    pub(super) fn try_map<U>(&self, mut make: impl FnMut(usize, &T) -> Result<U>) -> Result<Value<U>> {
        Ok(match self {
            Self::Tensor(only) => Value::Tensor(make(0, only)?),
            Self::Sequence(all) => {
                Value::Sequence(all.iter().enumerate().map(|(at, one)| make(at, one)).collect::<Result<_>>()?)
            }
            Self::Absent => Value::Absent,
        })
    }

    /// Whether both are of one kind and length, and each pair of their tensors passes a test.
    pub(crate) fn pairs_with<U>(&self, other: &Value<U>, mut test: impl FnMut(&T, &U) -> bool) -> bool {
        let (own, others) = (self.members(), other.members());
        self.kind() == other.kind() && own.len() == others.len() && own.iter().zip(others).all(|(a, b)| test(a, b))
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Tensor(array)
    }
}

impl From<Vec<Array>> for Value {
    fn from(arrays: Vec<Array>) -> Self {
        Self::Sequence(arrays)
    }
}
