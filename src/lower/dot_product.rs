//! Instructions that add up a few products of narrow integers in each 32-bit lane.

use std::sync::Arc;

use crate::error::{Result, bail};
use crate::uop::{Bounds, DType, OpDecl, Scalar};

/// A declared op `(sum, a, b)` on a vector of `i32` and two of bytes or of 16-bit integers. To each lane of the sum it adds
/// the products of the factors' lanes that lie in the same four bytes. Schedules pack integer sums of products for it.
#[derive(Clone, Debug)]
pub struct DotProduct {
    pub(super) op: Arc<OpDecl>,
    largest_product: i128,
}

impl DotProduct {
    /// Fails if the op's dtypes are not such.
    pub fn new(op: Arc<OpDecl>) -> Result<Self> {
        let is_factor =
            |dtype: &DType| dtype.is_int() && dtype.scalar().bytes() <= 2 && dtype.bytes() == op.result.bytes();
        match op.operands[..] {
            [sum, a, b]
                if sum == op.result
                    && sum.scalar() == Scalar::I32
                    && [a, b].iter().all(is_factor)
                    && a.lanes() == b.lanes() =>
            {
                Ok(Self { op, largest_product: i128::MAX })
            }
            _ => bail!(
                Invalid,
                "op `{}` does not take a sum of i32, and two vectors of as many bytes of narrow integers",
                op.name
            ),
        }
    }

    /// The op as one, if that is what its meaning computes.
    pub(super) fn by_meaning(op: &Arc<OpDecl>) -> Option<Self> {
        Self::new(op.clone()).ok().filter(|_| super::dot_meaning::is_dot_product(op))
    }

    /// It is right only while no product is larger than this in size, as when it saturates.
    #[must_use]
    pub fn with_largest_product(self, largest: u32) -> Self {
        Self { largest_product: largest.into(), ..self }
    }

    pub(super) fn factors(&self) -> [Scalar; 2] {
        [1, 2].map(|side| self.op.operands[side].scalar())
    }

    /// The products in one lane.
    pub(super) fn terms(&self) -> u64 {
        4 / self.factors()[0].bytes() as u64
    }

    pub(super) fn lanes(&self) -> u64 {
        self.op.result.lanes().into()
    }

    /// Whether it gives the exact sum for factors within these bounds.
    pub(super) fn takes(&self, bounds: [Bounds; 2]) -> bool {
        let [a, b] = bounds.map(|bounds| bounds.max().max(-bounds.min()));
        bounds.iter().zip(self.factors()).all(|(bounds, scalar)| bounds.within(Bounds::of(scalar)))
            && a * b <= self.largest_product
    }
}
