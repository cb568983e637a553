//! Matrix products, written in the other operations on tensors.

use super::functions::working;
use super::tensor::common_shape;
use super::{Operand, Tensor};
use crate::error::ensure;
use crate::uop::tensor::{Shape, shape};
use crate::uop::{DType, Op};

impl<'b> Tensor<'b> {
    /// The matrix product, as NumPy's `@`: leading axes broadcast, and a vector counts as a row or a column.
    #[track_caller]
    pub fn matmul(self, other: Tensor<'b>) -> Self {
        let (own, other) = self.multipliable(other);
        let left = own.derive("matmul", |graph, left| {
            let other = Operand::from(other).node(self.builder, graph, DType::F32)?;
            let right = shape(graph, other);
            let [left_batch, right_batch] = [left, right].map(|shape| shape.len().saturating_sub(2));
            let fits = !left.is_empty()
                && left.last() == right.get(right_batch)
                && common_shape(graph, &left[..left_batch], &right[..right_batch]).is_ok();
            ensure!(fits, Invalid, "shapes {} and {} do not multiply", Shape(graph, left), Shape(graph, right));
            Ok(own.id)
        });
        match (left.rank(), other.rank()) {
            (_, 1) => left.contract(other, &[-1]),
            (1, _) => left.unsqueeze(-1).contract(other, &[-2]),
            _ => left.unsqueeze(-1).contract(other.unsqueeze(-3), &[-2]),
        }
    }

    /// Like [`Tensor::matmul`], with the factors converted to this dtype, which the sum and the result have too: `i32` for
    /// bytes, say, or `f32` for halves. The factors' own dtypes may differ.
    #[track_caller]
    pub fn matmul_as(self, other: Tensor<'b>, dtype: DType) -> Self {
        self.cast(dtype).matmul(other.cast(dtype))
    }

    /// The sum of the products along these axes. Halves multiply and add in `f32`, and `bool` stays `bool`.
    #[track_caller]
    pub(super) fn contract(self, other: Self, axes: &[isize]) -> Self {
        // Factors of two dtypes are left for the product to refuse.
        let wide = if self.dtype() == other.dtype() { working(self.dtype()) } else { return self * other };
        (self.cast(wide) * other.cast(wide)).fold("sum", Op::Add, axes).cast(self.dtype())
    }

    /// Two factors whose sizes fit, if they do for the examples.
    fn multipliable(self, other: Self) -> (Self, Self) {
        let ([mut left, mut right], one) = ([self.shape(), other.shape()], self.builder.constant(DType::INDEX, 1));
        let Some(terms) = left.pop().filter(|_| self.builder.has_examples() && !right.is_empty()) else {
            return (self, other);
        };
        let columns = if right.len() > 1 { right.pop() } else { None };
        let other = other.broadcastable(&[terms].into_iter().chain(columns).collect::<Vec<_>>());
        let (Some(rows), Some(columns)) = (left.pop(), columns) else { return (self, other) };
        right.pop();
        let batches = [left, right].map(|sizes| self.builder.full(DType::BOOL, [sizes, vec![one]].concat(), false));
        let mut batch = (batches[0] & batches[1]).shape();
        batch.pop();
        let with = |matrix: [_; 2]| [&batch[..], &matrix].concat();
        (self.broadcastable(&with([rows, terms])), other.broadcastable(&with([terms, columns])))
    }
}
