//! A node with its traced inputs, as an operator sees it.

use std::ops::Deref;

use crate::error::{Result, bail, ensure};
use crate::frontend::onnx::element::Element;
use crate::frontend::onnx::graph::{Node, axis_among};
use crate::frontend::onnx::trace::{Entry, Number, Traced, Tracer, Typed};
use crate::frontend::{Builder, Operand, Tensor};
use crate::uop::DType;

pub(in crate::frontend::onnx) struct Call<'a, 'b> {
    pub tracer: &'a Tracer<'b>,
    pub builder: &'b Builder,
    pub node: &'a Node,
    pub inputs: Vec<Option<Entry<'b>>>,
}

impl Deref for Call<'_, '_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

impl<'b> Call<'_, 'b> {
    pub fn has(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    pub fn value(&self, input: usize) -> Result<&Traced<'b>> {
        let Some(Some(entry)) = self.inputs.get(input) else { bail!(Invalid, "input {input} is missing") };
        Ok(&entry.value)
    }

    pub fn typed(&self, input: usize) -> Option<Typed<'b>> {
        self.inputs.get(input)?.as_ref()?.value.tensor().ok().copied()
    }

    pub fn element(&self, input: usize) -> Result<Element> {
        Ok(self.value(input)?.tensor()?.element())
    }

    pub fn input(&self, input: usize) -> Result<Tensor<'b>> {
        Ok(self.value(input)?.tensor()?.tensor)
    }

    /// An input that has one of these ranks.
    pub fn ranked(&self, input: usize, ranks: std::ops::RangeInclusive<usize>) -> Result<Tensor<'b>> {
        let tensor = self.input(input)?;
        ensure!(
            ranks.contains(&tensor.rank()),
            Invalid,
            "input {input} cannot have the shape {:?}",
            tensor.example_shape()
        );
        Ok(tensor)
    }

    pub fn optional(&self, input: usize) -> Option<Tensor<'b>> {
        self.typed(input).map(|typed| typed.tensor)
    }

    /// The first inputs, which must all be there.
    pub fn first<const N: usize>(&self) -> Result<[Tensor<'b>; N]> {
        let mut tensors = [self.input(0)?; N];
        for (input, tensor) in tensors.iter_mut().enumerate() {
            *tensor = self.input(input)?;
        }
        Ok(tensors)
    }

    /// All inputs, of which there must be one at least.
    pub fn all(&self) -> Result<Vec<Tensor<'b>>> {
        (0..self.inputs.len().max(1)).map(|input| self.input(input)).collect()
    }

    /// The elements of an input, which the program is then made for.
    pub fn numbers(&self, input: usize) -> Result<Vec<Number<'b>>> {
        let Some(&Some(slot)) = self.node.inputs.get(input) else { bail!(Invalid, "input {input} is missing") };
        self.tracer.read(slot)
    }

    pub fn number(&self, input: usize) -> Result<Number<'b>> {
        match self.numbers(input)?[..] {
            [only] => Ok(only),
            ref all => bail!(Invalid, "input {input} must have one element, not {}", all.len()),
        }
    }

    /// Like [`Call::numbers`], as indices.
    pub fn indices(&self, input: usize) -> Result<Vec<Number<'b>>> {
        Ok(self.numbers(input)?.into_iter().map(|number| number.cast(DType::INDEX).folded()).collect())
    }

    pub fn sizes(&self, input: usize) -> Result<Vec<Number<'b>>> {
        self.numbers(input)?.into_iter().map(|number| self.size(number)).collect()
    }

    pub fn size(&self, number: Number<'b>) -> Result<Number<'b>> {
        let size = number.to_size();
        ensure!(size.example() >= 0, Invalid, "a size would be {}", size.example());
        Ok(size)
    }

    /// Like [`Call::numbers`], with no variables left.
    pub fn ints(&self, input: usize) -> Result<Vec<i64>> {
        Ok(self.indices(input)?.into_iter().map(Number::fixed).collect())
    }

    pub fn floats(&self, input: usize) -> Result<Vec<f64>> {
        Ok(self.numbers(input)?.into_iter().map(Number::fixed_float).collect())
    }

    pub fn fixed(&self, input: usize) -> Result<i64> {
        Ok(self.number(input)?.cast(DType::INDEX).fixed())
    }

    /// Integers that older opsets have as an attribute, and newer ones as an input.
    pub fn listed(&self, name: &str, input: usize) -> Result<Option<Vec<Number<'b>>>> {
        match self.given_ints(name)? {
            Some(all) => Ok(Some(all.iter().map(|&number| self.index(number)).collect())),
            None => self.has(input).then(|| self.indices(input)).transpose(),
        }
    }

    /// Distinct axes of a tensor of this rank, counted from 0, from the attribute `axes` or else an input.
    pub fn axes(&self, input: usize, rank: usize) -> Result<Option<Vec<isize>>> {
        let Some(given) = self.listed("axes", input)? else { return Ok(None) };
        let mut axes = Vec::new();
        for axis in given {
            let axis = axis_among(axis.fixed(), rank)?;
            ensure!(!axes.contains(&axis), Invalid, "axis {axis} is named twice");
            axes.push(axis);
        }
        Ok(Some(axes))
    }

    /// The attribute `axis`, counted from 0.
    pub fn axis(&self, default: i64, tensor: Tensor<'b>) -> Result<isize> {
        axis_among(self.int("axis", default)?, tensor.rank())
    }

    /// The type that an attribute names.
    pub fn element_of(&self, name: &str) -> Result<Option<Element>> {
        self.given_int(name)?.filter(|&number| number != 0).map(Element::of).transpose()
    }

    pub fn index(&self, number: impl Into<Operand<'b>>) -> Number<'b> {
        self.builder.constant(DType::INDEX, number)
    }

    /// Makes the run fail where any element of a `bool` tensor is true.
    pub fn fail_if(&self, is_wrong: Tensor<'b>, meaning: &str) {
        let any = is_wrong.max(&every_axis(is_wrong));
        self.tracer.faults.borrow_mut().push((any, format!("{}: {meaning}", self.node)));
    }

    /// Positions along an axis of this size, where negative ones count from the end. One outside it fails the run.
    pub fn wrapped(&self, indices: Tensor<'b>, size: Number<'b>) -> Result<Tensor<'b>> {
        ensure!(indices.dtype().is_int(), Invalid, "indices must be integers, not {}", indices.dtype());
        let indices = indices.cast(DType::INDEX);
        let axis = size.known().map_or("its axis".into(), |size| format!("an axis of size {size}"));
        self.fail_if(indices.lt(-size) | indices.ge(size), &format!("an index is outside {axis}"));
        Ok(indices.lt(0).select(indices + size, indices))
    }
}

pub(super) fn every_axis(tensor: Tensor<'_>) -> Vec<isize> {
    axes_from(0, tensor)
}

pub(super) fn axes_from(first: isize, tensor: Tensor<'_>) -> Vec<isize> {
    (first..tensor.rank() as isize).collect()
}

/// In the type that it is computed in.
pub(super) fn wide(tensor: Tensor<'_>) -> Tensor<'_> {
    tensor.cast(crate::frontend::builder::working(tensor.dtype()))
}

/// A tensor plus one that may be absent.
pub(super) fn plus<'b>(tensor: Tensor<'b>, other: Option<Tensor<'b>>) -> Tensor<'b> {
    other.map_or(tensor, |other| tensor + other.cast(tensor.dtype()))
}

/// A tensor times a number that is most often 1.
pub(super) fn times(tensor: Tensor<'_>, factor: f64) -> Tensor<'_> {
    match () {
        () if factor == 1.0 => tensor,
        () if tensor.dtype().is_float() => tensor * factor,
        () => (tensor.cast(DType::F64) * factor).cast(tensor.dtype()),
    }
}

/// Broadcast to a shape.
pub(super) fn spread<'b>(tensor: Tensor<'b>, sizes: &[Number<'b>]) -> Tensor<'b> {
    tensor.broadcastable(sizes).expand(sizes)
}
