//! What a model declares of its inputs and outputs.

use std::fmt;

use super::element::Element;
use super::{Array, Value, proto};
use crate::error::{Result, bail, ensure};
use crate::uop::Scalar;

/// An input or an output of a model. It displays as its type: `i64[batch, 128]`.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    pub(super) element: Option<Element>,
    shape: Option<Vec<Dimension>>,
    pub(super) is_sequence: bool,
    pub(super) is_optional: bool,
    pub(super) has_default: bool,
}

/// The size of an axis, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// This size.
    Fixed(u64),
    /// Any size, by the model's name for it, which may be empty.
    Named(String),
}

impl Port {
    /// The port, and why it is not supported, if so.
    pub(super) fn read(info: &proto::ValueInfo) -> (Self, Result<()>) {
        let mut port = Self {
            name: info.name.clone(),
            element: None,
            shape: None,
            is_sequence: false,
            is_optional: false,
            has_default: false,
        };
        let outcome = info.kind.as_ref().map_or(Ok(()), |kind| port.read_type(kind));
        (port, outcome)
    }

    fn read_type(&mut self, mut kind: &proto::Type) -> Result<()> {
        if let Some(member) = kind.optional.as_ref().and_then(|optional| optional.member.as_ref()) {
            (self.is_optional, kind) = (true, member);
        }
        if let Some(member) = kind.sequence.as_ref().and_then(|sequence| sequence.member.as_ref()) {
            (self.is_sequence, kind) = (true, member);
        }
        let is_other =
            kind.map.is_some() || kind.sparse.is_some() || kind.sequence.is_some() || kind.optional.is_some();
        ensure!(!is_other, Unsupported, "maps, sparse tensors and nested sequences are not supported");
        let Some(tensor) = &kind.tensor else { return Ok(()) };
        let dimension = |given: &proto::Dimension| match given.value.map(u64::try_from) {
            Some(Ok(size)) => Dimension::Fixed(size),
            _ => Dimension::Named(given.param.clone()),
        };
        self.shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dimension).collect());
        self.element = (tensor.elem_type != 0).then(|| Element::of(tensor.elem_type.into())).transpose()?;
        Ok(())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtype of its arrays, if the model says. Integers of 2 and 4 bits take a byte each, and the floats that
    /// programs lack are `f32`.
    pub fn dtype(&self) -> Option<Scalar> {
        self.element.map(|element| element.held)
    }

    /// Its axes, if the model says.
    pub fn shape(&self) -> Option<&[Dimension]> {
        self.shape.as_deref()
    }

    /// Whether it is a sequence of tensors.
    pub fn is_sequence(&self) -> bool {
        self.is_sequence
    }

    /// Whether an input may be left out.
    pub fn is_optional(&self) -> bool {
        self.is_optional || self.has_default
    }

    /// The value as this input takes it, if it fits.
    pub(super) fn admit(&self, value: Value) -> Result<Value> {
        match &value {
            Value::Tensor(_) if self.is_sequence => {
                bail!(Binding, "input {:?} is {self}, but a tensor was given", self.name)
            }
            Value::Sequence(_) if !self.is_sequence => {
                bail!(Binding, "input {:?} is {self}, but a sequence was given", self.name)
            }
            Value::Absent => ensure!(self.is_optional, Binding, "input {:?} is missing; it is {self}", self.name),
            _ => {}
        }
        value.try_map(|_, array| self.admit_array(array))
    }

    fn admit_array(&self, array: &Array) -> Result<Array> {
        let fits = |(declared, size): (&Dimension, &u64)| !matches!(declared, Dimension::Fixed(fixed) if fixed != size);
        let is_shaped =
            |shape: &[Dimension]| shape.len() == array.shape().len() && shape.iter().zip(array.shape()).all(fits);
        let wrong = match () {
            () if self.dtype().is_some_and(|dtype| dtype != array.dtype()) => "dtype",
            // The members of a sequence are often declared with the shape of one.
            () if !self.is_sequence && !self.shape().is_none_or(is_shaped) => "shape",
            () => return Ok(self.element.map_or_else(|| array.clone(), |element| array.with_element(element))),
        };
        bail!(
            Binding,
            "wrong {wrong}: input {:?} is {self}, but {}{:?} was given",
            self.name,
            array.dtype(),
            array.shape()
        )
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) if name.is_empty() => f.write_str("?"),
            Self::Named(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = if self.is_optional() { "optional " } else { "" };
        let sequence = if self.is_sequence { "sequence of " } else { "" };
        let sizes = self.shape().map(|shape| shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", "));
        write!(
            f,
            "{optional}{sequence}{}[{}]",
            self.element.map_or("?", Element::name),
            sizes.as_deref().unwrap_or("...")
        )
    }
}
