//! The bits of a tensor as elements of another width.

use super::Tensor;
use super::movement::quotient;
use crate::error::{bail, ensure};
use crate::uop::tensor::{Shape, factors};
use crate::uop::{DType, Op};

impl Tensor<'_> {
    /// The same bits as another dtype. If that is narrower or wider, the last axis grows or shrinks, and the low bits
    /// come first: `u8[n, 8]` is `f32[n, 2]`.
    #[track_caller]
    pub fn bitcast(self, dtype: DType) -> Self {
        let (from, to) = (self.dtype().bytes(), dtype.bytes());
        if from == to {
            return self.apply(Op::Bitcast, Some(dtype), &[self.into()]);
        }
        let (mut sizes, own, mut last) = (self.shape(), self.dtype(), None);
        let checked = self.derive("bitcast", |graph, shape| {
            let is_number = |dtype: DType| (dtype.is_int() || dtype.is_float()) && !dtype.is_vector();
            ensure!(is_number(own) && is_number(dtype), Invalid, "{own} cannot become {dtype}");
            let Some(&size) = shape.last() else { bail!(Invalid, "{own} needs an axis to become {dtype}") };
            let is_whole = (factors(graph, &[size]).0 * from as i128) % to as i128 == 0;
            ensure!(is_whole, Invalid, "the rows of {own}{} are not whole elements of {dtype}", Shape(graph, shape));
            let [from, to] = [from, to].map(|bytes| graph.index(bytes as i64));
            last = Some(quotient(graph, &[size, from], &[to]));
            Ok(self.id)
        });
        let (Some(last), Some(size)) = (last, sizes.last_mut()) else { return checked };
        size.id = last;
        let [source, result] = [own, dtype].map(|dtype| DType::from(dtype.scalar().to_int(false)));
        let bits = if own == source { self } else { self.bitcast(source) };
        let bits = if from > to {
            let shifts = self.builder.arange(from / to).cast(source) * (8 * to);
            (bits.unsqueeze(-1) >> shifts).cast(result).reshape(sizes)
        } else {
            sizes.push(self.builder.constant(DType::INDEX, to / from));
            let parts = bits.reshape(sizes);
            let mut whole = parts.index(-1, 0).cast(result);
            for part in 1..to / from {
                whole = whole | (parts.index(-1, part).cast(result) << (8 * from * part));
            }
            whole
        };
        if dtype == result { bits } else { bits.bitcast(dtype) }
    }
}
