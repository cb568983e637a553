//! Attention, and rotary positions.

use super::Tensor;
use super::functions::working;
use crate::uop::DType;

impl<'b> Tensor<'b> {
    /// The products of each query with each key, for `[batch, heads, length, size]`. Where the keys have fewer heads,
    /// neighbouring heads of queries share one.
    #[track_caller]
    pub fn scores(self, keys: Self) -> Self {
        self.by_groups(keys.transpose(-1, -2))
    }

    /// `softmax(scale * queries.scores(keys) + mask)` times the values. A `bool` mask keeps the keys where it is true.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, scale: f64, mask: Option<Self>) -> Self {
        let wide = working(self.dtype());
        let scores = self.cast(wide).scores(keys.cast(wide)) * scale;
        mask.map_or(scores, |mask| scores.masked(mask)).softmax(-1).cast(values.dtype()).by_groups(values)
    }

    /// Scores with a mask of floats added, or at minus infinity where one of `bool` is false.
    #[track_caller]
    pub fn masked(self, mask: Self) -> Self {
        if mask.dtype() == DType::BOOL { mask.select(self, f64::NEG_INFINITY) } else { self + mask.cast(self.dtype()) }
    }

    /// The product of each head with the matrix of its group.
    #[track_caller]
    pub fn by_groups(self, matrices: Self) -> Self {
        let (heads, groups) = (self.size(-3), matrices.size(-3));
        if heads.is(groups) {
            return self.matmul(matrices);
        }
        let members = heads.floor_div(groups).to_size();
        self.unflatten(-3, [groups, members]).matmul(matrices.unsqueeze(-3)).flatten(-4, -3)
    }

    /// Pairs of the last axis, turned by the angles of these cosines and sines. Those broadcast, and have an element for
    /// each pair. The pairs are neighbours if `interleaved`, and otherwise the two halves. What they leave is kept.
    #[track_caller]
    pub fn rotate_pairs(self, cos: Self, sin: Self, interleaved: bool) -> Self {
        let (wide, pairs, two) = (working(self.dtype()), cos.size(-1), self.builder.constant(DType::INDEX, 2));
        let (width, side) = ((pairs * 2).to_size(), if interleaved { -1 } else { -2 });
        let turned = self.slice(-1, 0, width).unflatten(-1, if interleaved { [pairs, two] } else { [two, pairs] });
        let [turned, cos, sin] = [turned, cos.unsqueeze(side), sin.unsqueeze(side)].map(|tensor| tensor.cast(wide));
        let other = turned.flip(side) * sin;
        let turned = turned * cos + self.builder.arange(2).lt(1).along(side, 0).select(-other, other);
        let (turned, rest) = (turned.flatten(-2, -1).cast(self.dtype()), (self.size(-1) - width).to_size());
        if rest.known() == Some(0) { turned } else { turned.concat(self.slice(-1, width, rest), -1) }
    }
}
