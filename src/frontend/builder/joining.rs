//! Joining, splitting, repeating and extending tensors, written in the movements.

use super::{Builder, Operand, Operands, Tensor, Value};
use crate::error::{bail, ensure};
use crate::uop::DType;

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Border {
    /// The nearest element.
    Edge,
    /// The elements backward, with each end once.
    Reflect,
    /// The elements again, from the other end.
    Wrap,
}

impl Builder {
    /// One tensor after another along an axis. There must be at least one.
    #[track_caller]
    pub fn concat<'b>(&'b self, parts: &[Tensor<'b>], axis: isize) -> Tensor<'b> {
        match parts {
            [] => Tensor { builder: self, id: self.make("concat", |_| bail!(Invalid, "there are no tensors to join")) },
            [only] => only.position("concat", axis).map_or(*only, |_| *only),
            _ => {
                let (first, second) = parts.split_at(parts.len() / 2);
                self.concat(first, axis).concat(self.concat(second, axis), axis)
            }
        }
    }

    /// Tensors of one shape along a new axis, which is `axis` of the result.
    #[track_caller]
    pub fn stack<'b>(&'b self, parts: &[Tensor<'b>], axis: isize) -> Tensor<'b> {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }

    /// A vector of these numbers or values.
    #[track_caller]
    pub fn vector<'b>(&'b self, dtype: DType, elements: impl Operands<'b>) -> Tensor<'b> {
        let elements = elements.into_operands();
        let positions = self.arange(elements.len());
        let mut vector = self.full(dtype, [elements.len()], elements.first().copied().unwrap_or(0.into()));
        for (position, &element) in elements.iter().enumerate().skip(1) {
            vector = positions.lt(position).select(vector, self.constant(dtype, element));
        }
        vector
    }
}

impl<'b> Tensor<'b> {
    /// Parts of these sizes along an axis, which they must fill.
    #[track_caller]
    pub fn split(self, axis: isize, sizes: impl Operands<'b>) -> Vec<Self> {
        let (mut start, mut parts) = (self.builder.constant(DType::INDEX, 0), Vec::new());
        for size in sizes.into_operands() {
            parts.push(self.slice(axis, start, size));
            start = (start + size).folded();
        }
        let is_filled = start.is(self.size(axis));
        self.builder.make("split", |_| {
            ensure!(is_filled, Invalid, "the sizes of the parts do not add up to that of axis {axis}");
            Ok(self.id)
        });
        parts
    }

    /// With the axes from `first` to `last`, both included, as one.
    #[track_caller]
    pub fn flatten(self, first: isize, last: isize) -> Self {
        let (Some(first), Some(last)) = (self.position("flatten", first), self.position("flatten", last)) else {
            return self;
        };
        let mut sizes = self.shape();
        let merged = self.builder.product(&sizes[first.min(last)..=last.max(first)]);
        sizes.splice(first.min(last)..=last.max(first), [merged]);
        self.reshape(sizes)
    }

    /// With an axis as several of these sizes, of which one may be -1.
    #[track_caller]
    pub fn unflatten(self, axis: isize, sizes: impl Operands<'b>) -> Self {
        let Some(axis) = self.position("unflatten", axis) else { return self };
        let mut shape = self.shape().into_operands();
        shape.splice(axis..=axis, sizes.into_operands());
        self.reshape(shape)
    }

    /// With one axis moved to another place.
    #[track_caller]
    pub fn move_axis(self, from: isize, to: isize) -> Self {
        let (Some(from), Some(to)) = (self.position("move_axis", from), self.position("move_axis", to)) else {
            return self;
        };
        let mut order: Vec<isize> = (0..self.rank() as isize).collect();
        let moved = order.remove(from);
        order.insert(to, moved);
        self.permute(&order)
    }

    /// All of an axis, this many times over.
    #[track_caller]
    pub fn tile(self, axis: isize, times: impl Into<Operand<'b>>) -> Self {
        self.repeated("tile", axis, 0, times.into())
    }

    /// Each element of an axis, this many times in a row.
    #[track_caller]
    pub fn repeat(self, axis: isize, times: impl Into<Operand<'b>>) -> Self {
        self.repeated("repeat", axis, 1, times.into())
    }

    /// With `before` and `after` more elements along an axis, which its own give.
    #[track_caller]
    pub fn pad_with(
        self,
        axis: isize,
        before: impl Into<Operand<'b>>,
        after: impl Into<Operand<'b>>,
        border: Border,
    ) -> Self {
        let [before, after] = [before.into(), after.into()].map(|margin| self.builder.constant(DType::INDEX, margin));
        let size = self.size(axis);
        let part = |start, length| self.gather(axis, (self.builder.arange(length) + start).within(size, border));
        // With known margins, only those need their positions worked out.
        let (Some(first @ 0..), Some(last @ 0..)) = (before.known(), after.known()) else {
            return part(-before, size + before + after);
        };
        let parts = [(first > 0).then(|| part(-before, before)), Some(self), (last > 0).then(|| part(size, after))];
        self.builder.concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis)
    }

    /// Positions along an axis of this size, with those outside it moved in.
    #[track_caller]
    pub(super) fn within(self, size: Value<'b>, border: Border) -> Self {
        let last = size - 1;
        match border {
            Border::Edge => self.clamp(0, last),
            Border::Wrap => self.floor_mod(size),
            Border::Reflect => -(self.floor_mod((last * 2).maximum(1)) - last).abs() + last,
        }
    }

    #[track_caller]
    fn repeated(self, what: &str, axis: isize, offset: usize, times: Operand<'b>) -> Self {
        let Some(axis) = self.position(what, axis) else { return self };
        let mut sizes = self.shape().into_operands();
        sizes.insert(axis + offset, times);
        self.unsqueeze((axis + offset) as isize).expand(sizes).flatten(axis as isize, axis as isize + 1)
    }
}
