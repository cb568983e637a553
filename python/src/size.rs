//! Sizes that depend on variables, which Python code can treat as integers.

use pyo3::basic::CompareOp;
use pyo3::prelude::*;
use uopc::frontend::{self, Detached, Value};
use uopc::uop::DType;

use crate::builder::Shared;
use crate::errors::Outcome;

/// Whatever asks for its value, or compares it, gets the answer for the examples, and the program assumes that answer.
#[pyclass(frozen)]
#[derive(Clone)]
pub struct Size {
    shared: Shared,
    node: Detached,
}

/// An `int` or a `Size`.
#[derive(Clone, Copy)]
pub enum Index {
    Known(i64),
    Open(Detached),
}

impl FromPyObject<'_, '_> for Index {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object
            .cast_exact::<Size>()
            .map_or_else(|_| object.extract().map(Self::Known), |size| Ok(Self::Open(size.get().node)))
    }
}

impl Index {
    pub fn on(self, builder: &frontend::Builder) -> Value<'_> {
        match self {
            Self::Known(number) => builder.constant(DType::INDEX, number),
            Self::Open(node) => builder.value_of(node),
        }
    }
}

pub fn sizes<'b>(builder: &'b frontend::Builder, shape: &[Index]) -> Vec<Value<'b>> {
    shape.iter().map(|size| size.on(builder).to_size()).collect()
}

/// What Python gets for a size.
#[derive(IntoPyObject)]
pub enum Number {
    Known(i64),
    Open(Size),
}

impl Number {
    pub fn of(shared: &Shared, value: Value<'_>) -> Self {
        value.known().map_or_else(|| Self::Open(Size { shared: shared.clone(), node: value.detach() }), Self::Known)
    }
}

impl Size {
    fn with<T>(&self, other: Index, work: impl for<'b> FnOnce(Value<'b>, Value<'b>) -> T) -> Outcome<T> {
        self.shared.with(|builder| work(builder.value_of(self.node), other.on(builder)))
    }

    fn combine(&self, other: Index, make: impl for<'b> FnOnce(Value<'b>, Value<'b>) -> Value<'b>) -> Outcome<Number> {
        self.with(other, |own, other| Number::of(&self.shared, make(own, other).folded()))
    }
}

#[pymethods]
impl Size {
    fn __add__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| a + b)
    }

    fn __radd__(&self, other: Index) -> Outcome<Number> {
        self.__add__(other)
    }

    fn __sub__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| a - b)
    }

    fn __rsub__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| b - a)
    }

    fn __mul__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| a * b)
    }

    fn __rmul__(&self, other: Index) -> Outcome<Number> {
        self.__mul__(other)
    }

    fn __floordiv__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| a.floor_div(b))
    }

    fn __rfloordiv__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| b.floor_div(a))
    }

    fn __mod__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| a.floor_mod(b))
    }

    fn __rmod__(&self, other: Index) -> Outcome<Number> {
        self.combine(other, |a, b| b.floor_mod(a))
    }

    fn __neg__(&self) -> Outcome<Number> {
        self.__rsub__(Index::Known(0))
    }

    fn __richcmp__(&self, other: Index, op: CompareOp) -> Outcome<bool> {
        self.with(other, |a, b| {
            match op {
                CompareOp::Lt => a.lt(b),
                CompareOp::Le => a.le(b),
                CompareOp::Eq => a.eq(b),
                CompareOp::Ne => a.ne(b),
                CompareOp::Gt => a.gt(b),
                CompareOp::Ge => a.ge(b),
            }
            .holds()
        })
    }

    fn __bool__(&self) -> Outcome<bool> {
        self.__richcmp__(Index::Known(0), CompareOp::Ne)
    }

    fn __index__(&self) -> Outcome<i64> {
        self.with(Index::Known(0), |own, _| own.fixed())
    }

    /// What it is for the examples. Nothing is assumed.
    #[getter]
    fn example(&self) -> Outcome<i64> {
        self.with(Index::Known(0), |own, _| own.example())
    }

    /// Its greatest value.
    #[getter]
    fn most(&self) -> Outcome<u64> {
        self.with(Index::Known(0), |own, _| own.most())
    }
}
