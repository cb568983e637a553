//! Scans, and reads and writes at positions that tensors name. Each is written as a masked fold, which lowering runs in
//! linear time.

use super::functions::{sum_dtypes, working};
use super::tensor::resolve_axis;
use super::{Operand, Tensor, Value};
use crate::error::ensure;
use crate::uop::tensor::{Shape, shape};
use crate::uop::{DType, Op, scalar};

impl<'b> Tensor<'b> {
    /// The sum of the elements up to each one along an axis. Its dtype is that of [`Tensor::sum`].
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Self {
        let [wide, result] = sum_dtypes(self.dtype(), self.size_of(axis).into_iter());
        self.cast(wide).scan("cumsum", Op::Add, axis).cast(result)
    }

    /// The product of the elements up to each one along an axis.
    #[track_caller]
    pub fn cumprod(self, axis: isize) -> Self {
        self.cast(working(self.dtype())).scan("cumprod", Op::Mul, axis).cast(self.dtype())
    }

    /// The greatest of the elements up to each one along an axis.
    #[track_caller]
    pub fn cummax(self, axis: isize) -> Self {
        self.cast(working(self.dtype())).scan("cummax", Op::Max, axis).cast(self.dtype())
    }

    /// The elements that `indices` names along an axis, as NumPy's `take_along_axis`. `indices` has this tensor's rank,
    /// and broadcasts along its other axes. An index outside gives 0.
    #[track_caller]
    pub fn take_along(self, axis: isize, indices: Tensor<'b>) -> Self {
        let Some(axis) = self.indexed("take_along", axis, indices) else { return self };
        // Last axes along which the indices only broadcast are read as whole rows.
        let (sizes, mut named) = (self.shape(), indices.shape());
        while named.len() > axis + 1 && named.pop_if(|size| size.known() == Some(1)).is_some() {}
        let (rank, indices) = (named.len(), indices.cast(DType::INDEX).reshape(named));
        let own = |at: usize| self.builder.arange(sizes[at]).along(at as isize, rank);
        let coordinate = |at: usize| if at == axis { indices } else { own(at) };
        let flat = (1..rank).fold(coordinate(0), |flat, at| flat * sizes[at] + coordinate(at));
        let is_inside = indices.ge(0) & indices.lt(sizes[axis]);
        self.flatten(0, rank as isize - 1).gather(0, is_inside.select(flat, -1))
    }

    /// This tensor with each element of `updates` added at the position along an axis that `indices` names for it. Both
    /// have this tensor's rank, and `indices` broadcasts: with shape `[n, 1]` it names whole rows. An index outside adds nothing.
    #[track_caller]
    pub fn scatter_add(self, axis: isize, indices: Tensor<'b>, updates: Tensor<'b>) -> Self {
        let Some(axis) = self.indexed("scatter_add", axis, indices) else { return self };
        let wide = if self.dtype() == updates.dtype() { working(self.dtype()) } else { return self + updates };
        let sums = self.folded_at("scatter_add", Op::Add, axis, indices, updates.cast(wide));
        let total = self.cast(wide) + sums;
        // Sums alone are scattered in place, with no pass to add them.
        let is_zero =
            self.uniform().is_some_and(|value| self.builder.inspect(|graph| graph.const_bits(value.id) == Some(0)));
        if is_zero { sums.broadcastable(&total.shape()).expand(total.shape()) } else { total }.cast(self.dtype())
    }

    /// Like [`Tensor::scatter_add`], with the product.
    #[track_caller]
    pub fn scatter_mul(self, axis: isize, indices: Tensor<'b>, updates: Tensor<'b>) -> Self {
        let Some(axis) = self.indexed("scatter_mul", axis, indices) else { return self };
        self * self.folded_at("scatter_mul", Op::Mul, axis, indices, updates)
    }

    /// Like [`Tensor::scatter_add`], with the greatest.
    #[track_caller]
    pub fn scatter_max(self, axis: isize, indices: Tensor<'b>, updates: Tensor<'b>) -> Self {
        let Some(axis) = self.indexed("scatter_max", axis, indices) else { return self };
        self.maximum(self.folded_at("scatter_max", Op::Max, axis, indices, updates))
    }

    /// Like [`Tensor::scatter_add`], but an update takes the element's place. Of several for one element, the last does.
    #[track_caller]
    pub fn scatter(self, axis: isize, indices: Tensor<'b>, updates: Tensor<'b>) -> Self {
        let Some(axis) = self.indexed("scatter", axis, indices) else { return self };
        let order = self.builder.arange(indices.size(axis as isize)).cast(DType::I32).along(axis as isize, self.rank());
        let last = self.folded_at("scatter", Op::Max, axis, indices, order).contiguous();
        let sizes = self.with_size(axis, indices.size(axis as isize));
        let updates = updates.broadcastable(&sizes).expand(sizes);
        last.ge(0).select(updates.take_along(axis as isize, last), self)
    }

    /// The greatest size of an axis, if there is one.
    pub(super) fn size_of(self, axis: isize) -> Option<u64> {
        self.builder.inspect(|graph| {
            let sizes = shape(graph, self.id);
            Some(graph.bounds(sizes[resolve_axis(graph, sizes, axis).ok()?]).max().max(0) as u64)
        })
    }

    /// The position of an axis; `None` after a mistake, which is kept.
    #[track_caller]
    pub(crate) fn position(self, what: &str, axis: isize) -> Option<usize> {
        let mut found = None;
        _ = self.derive(what, |graph, sizes| {
            found = Some(resolve_axis(graph, sizes, axis)?);
            Ok(self.id)
        });
        found
    }

    #[track_caller]
    fn indexed(self, what: &str, axis: isize, indices: Tensor<'b>) -> Option<usize> {
        let checked = self.derive(what, |graph, own| {
            let indices = Operand::from(indices).node(self.builder, graph, DType::INDEX)?;
            let (dtype, theirs) = (graph.dtype(indices), shape(graph, indices));
            ensure!(dtype.is_int(), Invalid, "the indices must be integers, not {dtype}");
            let (is_alike, own, theirs) = (own.len() == theirs.len(), Shape(graph, own), Shape(graph, theirs));
            ensure!(is_alike, Invalid, "indices of shape {theirs} do not have the rank of shape {own}");
            Ok(self.id)
        });
        checked.position(what, axis)
    }

    fn with_size(self, axis: usize, size: Value<'b>) -> Vec<Value<'b>> {
        let mut sizes = self.shape();
        sizes[axis] = size;
        sizes
    }

    #[track_caller]
    pub(crate) fn identity(self, fold: Op) -> Value<'b> {
        let dtype = self.dtype();
        let id =
            self.builder.make("fold", |draft| Ok(draft.graph.constant(dtype, scalar::identity(fold, dtype.scalar()))));
        Value { builder: self.builder, id }
    }

    #[track_caller]
    fn scan(self, what: &str, fold: Op, axis: isize) -> Self {
        let Some(axis) = self.position(what, axis).map(|axis| axis as isize) else { return self };
        let [result, term] = [axis, axis + 1].map(|at| self.builder.arange(self.size(axis)).along(at, self.rank() + 1));
        term.le(result).select(self.unsqueeze(axis), self.identity(fold)).fold(what, fold, &[axis + 1])
    }

    /// For each position along this tensor's axis, the fold of the terms that name it.
    #[track_caller]
    fn folded_at(self, what: &str, fold: Op, axis: usize, indices: Self, terms: Self) -> Self {
        let (at, rank) = (axis as isize, self.rank());
        let positions = self.builder.arange(self.size(at)).along(at, rank + 1);
        let (named, terms) = (indices.cast(DType::INDEX).unsqueeze(at), terms.unsqueeze(at - rank as isize - 1));
        // A test that is broadcast afterwards would be stored.
        let all = (positions + named + terms.cast(DType::INDEX)).shape();
        let whole = |tensor: Self| tensor.broadcastable(&all).expand(&all[..]);
        let is_named = whole(positions).eq(whole(named));
        is_named.select(terms, terms.identity(fold)).fold(what, fold, &[at + 1])
    }
}
