//! Scalars inside loops.

use super::functions::{sum_dtypes, working};
use super::{Builder, Operand, Operands, arithmetic, operand};
use crate::uop::{Arg, DType, Id, Op};

/// A scalar expression over ranges, variables and the elements of buffers.
///
/// It is computed by each store that uses it, from what the buffers hold then. Nothing converts implicitly, but a plain
/// number takes the dtype of what it meets.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Value<'b> {
    pub(super) builder: &'b Builder,
    pub(super) id: Id,
}

impl<'b> Value<'b> {
    /// The same bits as another dtype of the same width.
    #[track_caller]
    pub fn bitcast(self, dtype: DType) -> Self {
        self.apply(Op::Bitcast, Some(dtype), &[self.into()])
    }

    /// The sum over these ranges. That of `bool` is the count, as for [`super::Tensor::sum`].
    #[track_caller]
    pub fn sum(self, ranges: impl Operands<'b>) -> Self {
        let ranges = ranges.into_operands();
        let [wide, result] = sum_dtypes(self.dtype(), ranges.iter().map(|range| range.most_steps(self.builder)));
        self.cast(wide).reduce("sum", Op::Add, &ranges).cast(result)
    }

    /// The product over these ranges.
    #[track_caller]
    pub fn product(self, ranges: impl Operands<'b>) -> Self {
        self.cast(working(self.dtype())).reduce("product", Op::Mul, &ranges.into_operands()).cast(self.dtype())
    }

    /// The greatest value over these ranges.
    #[track_caller]
    pub fn max(self, ranges: impl Operands<'b>) -> Self {
        self.reduce("max", Op::Max, &ranges.into_operands())
    }

    #[track_caller]
    fn reduce(self, what: &str, fold: Op, ranges: &[Operand<'b>]) -> Self {
        let id = self.builder.make(what, |draft| {
            let ranges = operand::nodes(self.builder, &mut draft.graph, ranges, DType::INDEX)?;
            Ok(if ranges.is_empty() { self.id } else { draft.graph.reduce(fold, self.id, &ranges) })
        });
        Self { id, ..self }
    }

    #[track_caller]
    pub(super) fn apply(self, op: Op, dtype: Option<DType>, operands: &[Operand<'b>]) -> Self {
        let id = self.builder.make(op.name(), |draft| {
            let sources = arithmetic::sources(self.builder, &mut draft.graph, op, operands)?;
            Ok(match dtype {
                Some(dtype) => draft.graph.node(op, dtype, &sources, Arg::None),
                None => draft.graph.apply(op, &sources),
            })
        });
        Self { id, ..self }
    }
}
