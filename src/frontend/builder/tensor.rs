//! Whole tensors: making, combining, reducing and writing them.

use super::functions::{sum_dtypes, working};
use super::{Buffer, Builder, Draft, Operand, Operands, Step, Value, arithmetic, index};
use crate::error::{Result, bail, ensure};
use crate::uop::tensor::{Shape, shape};
use crate::uop::{Arg, DType, Graph, Id, Op, TensorOp, limits};

/// An array of any rank, whose sizes may depend on variables. It is a value: nothing changes it.
///
/// Operators and functions work on each element, and broadcast as in NumPy. A negative axis counts from the end.
/// Nothing is computed unless it reaches [`Tensor::output`] or [`Tensor::assign`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tensor<'b> {
    pub(super) builder: &'b Builder,
    pub(super) id: Id,
}

impl Builder {
    /// A tensor with one value everywhere.
    #[track_caller]
    pub fn full<'b>(&'b self, dtype: DType, shape: impl Operands<'b>, value: impl Into<Operand<'b>>) -> Tensor<'b> {
        let (sizes, value) = (shape.into_operands(), self.constant(dtype, value));
        let id = self.make("full", |draft| {
            let shape = self.sizes(&mut draft.graph, &sizes)?;
            broadcast(&mut draft.graph, value.id, &shape)
        });
        Tensor { builder: self, id }
    }

    /// The `index` tensor 0, 1, ... `count - 1`.
    #[track_caller]
    pub fn arange<'b>(&'b self, count: impl Into<Operand<'b>>) -> Tensor<'b> {
        let count = count.into();
        let id = self.make("arange", |draft| {
            let shape = self.sizes(&mut draft.graph, &[count])?;
            Ok(node(&mut draft.graph, TensorOp::Arange, &shape, &[]))
        });
        Tensor { builder: self, id }
    }

    /// An index that only variables and constants decide, in normal form.
    pub(super) fn offset(&self, graph: &mut Graph, operand: Operand<'_>) -> Result<Id> {
        let id = operand.node(self, graph, DType::INDEX)?;
        ensure!(graph.dtype(id) == DType::INDEX, Invalid, "a size must be an index, not {}", graph.dtype(id));
        require_uniform(graph, id)?;
        Ok(index::linear(graph, &[(id, 1)], 0))
    }

    pub(super) fn sizes(&self, graph: &mut Graph, operands: &[Operand<'_>]) -> Result<Vec<Id>> {
        let sizes = operands.iter().map(|&size| self.offset(graph, size)).collect::<Result<Vec<_>>>()?;
        let is_negative = |&size: &Id| graph.bounds(size).min() < 0;
        ensure!(!sizes.iter().any(is_negative), Invalid, "a size in {} can be negative", Shape(graph, &sizes));
        Ok(sizes)
    }
}

impl<'b> Tensor<'b> {
    /// The number of axes.
    pub fn rank(self) -> usize {
        self.builder.inspect(|graph| shape(graph, self.id).len())
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<Value<'b>> {
        self.builder
            .inspect(|graph| shape(graph, self.id).iter().map(|&id| Value { builder: self.builder, id }).collect())
    }

    /// The greatest size of each axis.
    pub fn max_shape(self) -> Vec<u64> {
        self.builder.inspect(|graph| max_shape(graph, self.id))
    }

    /// The size of one axis.
    #[track_caller]
    pub fn size(self, axis: isize) -> Value<'b> {
        let id = self.derive("size", |graph, shape| Ok(shape[resolve_axis(graph, shape, axis)?])).id;
        Value { builder: self.builder, id }
    }

    /// The sum along these axes, which are dropped. That of `bool` is the count: an `i32`, or an `i64` if it could pass that.
    #[track_caller]
    pub fn sum(self, axes: &[isize]) -> Self {
        let sizes = self.max_shape();
        let size = |&axis: &isize| axis.checked_rem_euclid(sizes.len() as isize).map_or(1, |axis| sizes[axis as usize]);
        let [wide, result] = sum_dtypes(self.dtype(), axes.iter().map(size));
        self.cast(wide).fold("sum", Op::Add, axes).cast(result)
    }

    /// The product along these axes, which are dropped.
    #[track_caller]
    pub fn product(self, axes: &[isize]) -> Self {
        self.cast(working(self.dtype())).fold("product", Op::Mul, axes).cast(self.dtype())
    }

    /// The greatest element along these axes, which are dropped.
    #[track_caller]
    pub fn max(self, axes: &[isize]) -> Self {
        self.fold("max", Op::Max, axes)
    }

    /// The same tensor, computed once into memory of its own rather than inside the kernels that use it.
    #[track_caller]
    pub fn contiguous(self) -> Self {
        self.derive("contiguous", |graph, shape| Ok(node(graph, TensorOp::Contiguous, shape, &[self.id])))
    }

    /// Writes it to a new output buffer, of its greatest shape. Elements past a variable size are unspecified.
    #[track_caller]
    pub fn output(self, name: &str) -> Buffer<'b> {
        self.write_to(self.builder.output(name, self.dtype(), &self.max_shape()))
    }

    /// Writes it to a new temporary buffer of its greatest shape, for loops to read.
    #[track_caller]
    pub fn to_buffer(self) -> Buffer<'b> {
        self.write_to(self.builder.temp(self.dtype(), &self.max_shape()))
    }

    /// Writes a tensor or a number, broadcast, to the part of a buffer that this tensor shows. It must come from
    /// [`Buffer::tensor`] through reshapes, permutes, slices and flips. Call `tensor` again for the new contents.
    #[track_caller]
    pub fn assign(self, value: impl Into<Operand<'b>>) {
        let value = value.into();
        self.builder.make("assign", |draft| {
            let dtype = draft.graph.dtype(self.id);
            let value = value.node(self.builder, &mut draft.graph, dtype)?;
            assign(draft, self.id, value)
        });
    }

    #[track_caller]
    fn write_to(self, buffer: Buffer<'b>) -> Buffer<'b> {
        self.derive("assign", |graph, shape| Ok(contents(graph, shape, buffer.id, 0))).assign(self);
        buffer
    }

    #[track_caller]
    pub(super) fn fold(self, what: &str, op: Op, axes: &[isize]) -> Self {
        self.derive(what, |graph, shape| {
            let axes = resolve_axes(graph, shape, axes)?;
            let mut shrunk = shape.to_vec();
            axes.iter().for_each(|&axis| shrunk[axis] = graph.index(1));
            let sources = [dims(graph, &shrunk), self.id];
            let folded = graph.apply_with(Op::Tensor(TensorOp::Fold), &sources, Arg::Fold(op));
            let kept: Vec<Id> = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
            Ok(reshape(graph, if shrunk == shape { self.id } else { folded }, &kept))
        })
    }

    #[track_caller]
    pub(super) fn apply(self, op: Op, dtype: Option<DType>, operands: &[Operand<'b>]) -> Self {
        let operands = self.builder.agreed(operands);
        self.derive(op.name(), |graph, _| {
            let operands = arithmetic::sources(self.builder, graph, op, &operands)?;
            let common =
                operands.iter().try_fold(Vec::new(), |common, &id| common_shape(graph, &common, shape(graph, id)))?;
            // A mistake reads best as one about the elements.
            let elements: Vec<Id> = operands.iter().map(|&id| graph.constant(graph.dtype(id), 0)).collect();
            let dtype = dtype.or(graph.infer_dtype(op, &elements, &Arg::None)).unwrap_or(DType::VOID);
            graph.try_node(op, dtype, &elements, Arg::None)?;
            let mut sources = vec![dims(graph, &common)];
            for operand in operands {
                sources.push(broadcast(graph, operand, &common)?);
            }
            graph.try_node(Op::Tensor(TensorOp::Map), dtype, &sources, Arg::Fold(op))
        })
    }

    /// A tensor made from this one's shape.
    #[track_caller]
    pub(super) fn derive(self, what: &str, make: impl FnOnce(&mut Graph, &[Id]) -> Result<Id>) -> Self {
        let id = self.builder.make(what, |draft| {
            let sizes = shape(&draft.graph, self.id).to_vec();
            let made = make(&mut draft.graph, &sizes)?;
            let rank = shape(&draft.graph, made).len();
            ensure!(rank <= limits::LOOP_NESTING, Limit, "{rank} axes are past the limit of {}", limits::LOOP_NESTING);
            Ok(made)
        });
        Self { id, ..self }
    }
}

fn assign(draft: &mut Draft, view: Id, value: Id) -> Result<Id> {
    use TensorOp::*;
    let graph = &mut draft.graph;
    let mut buffer = view;
    while graph.op(buffer) != Op::Buffer {
        let Op::Tensor(Contents | Reshape | Permute | Slice | Flip) = graph.op(buffer) else {
            bail!(Invalid, "only a view of a buffer can be written, not the result of {}", graph.op(buffer))
        };
        buffer = graph.sources(buffer)[1];
    }
    let (sizes, held, given) = (shape(graph, view).to_vec(), graph.dtype(view), graph.dtype(value));
    ensure!(held == given, Invalid, "the buffer holds {held}, not {given}");
    let value = broadcast(graph, value, &sizes)?;
    let step = graph.try_node(Op::Tensor(Assign), DType::VOID, &[view, value], Arg::None)?;
    draft.push_step(buffer, Step::Assign(step))
}

pub(super) fn is_tensor(graph: &Graph, id: Id) -> bool {
    matches!(graph.op(id), Op::Tensor(op) if op.is_tensor())
}

pub(super) fn dims(graph: &mut Graph, indices: &[Id]) -> Id {
    graph.apply(Op::Tensor(TensorOp::Dims), indices)
}

/// A tensor of this shape, whose other sources are `rest`.
pub(super) fn node(graph: &mut Graph, op: TensorOp, shape: &[Id], rest: &[Id]) -> Id {
    let sources = [&[dims(graph, shape)], rest].concat();
    graph.apply(Op::Tensor(op), &sources)
}

pub(super) fn contents(graph: &mut Graph, shape: &[Id], buffer: Id, step: usize) -> Id {
    let step = graph.index(step as i64);
    node(graph, TensorOp::Contents, shape, &[buffer, step])
}

pub(super) fn reshape(graph: &mut Graph, tensor: Id, sizes: &[Id]) -> Id {
    let tensor = if graph.op(tensor) == Op::Tensor(TensorOp::Reshape) { graph.sources(tensor)[1] } else { tensor };
    if shape(graph, tensor) == sizes { tensor } else { node(graph, TensorOp::Reshape, sizes, &[tensor]) }
}

pub(super) fn max_shape(graph: &Graph, tensor: Id) -> Vec<u64> {
    shape(graph, tensor).iter().map(|&size| graph.bounds(size).max().max(0) as u64).collect()
}

pub(super) fn require_uniform(graph: &Graph, value: Id) -> Result<()> {
    let varies = |id: Id| matches!(graph.op(id), Op::Range | Op::Tensor(_));
    let is_uniform = !graph.postorder(value).into_iter().any(varies);
    ensure!(is_uniform, Invalid, "a value that meets a tensor may depend only on variables and constants");
    Ok(())
}

pub(super) fn resolve_axis(graph: &Graph, shape: &[Id], axis: isize) -> Result<usize> {
    let position = if axis < 0 { shape.len().checked_add_signed(axis) } else { Some(axis as usize) };
    match position {
        Some(position) if position < shape.len() => Ok(position),
        _ => bail!(Invalid, "shape {} has no axis {axis}", Shape(graph, shape)),
    }
}

pub(super) fn resolve_axes(graph: &Graph, shape: &[Id], axes: &[isize]) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let position = resolve_axis(graph, shape, axis)?;
        ensure!(!resolved.contains(&position), Invalid, "axis {axis} of shape {} is named twice", Shape(graph, shape));
        resolved.push(position);
    }
    Ok(resolved)
}

pub(super) fn common_shape(graph: &Graph, left: &[Id], right: &[Id]) -> Result<Vec<Id>> {
    let (mut common, short) = if left.len() < right.len() { (right.to_vec(), left) } else { (left.to_vec(), right) };
    for (size, &other) in common.iter_mut().rev().zip(short.iter().rev()) {
        if index::is(graph, *size, 1) {
            *size = other;
        }
        let fits = *size == other || index::is(graph, other, 1);
        ensure!(fits, Invalid, "shapes {} and {} do not broadcast", Shape(graph, left), Shape(graph, right));
    }
    Ok(common)
}

/// A tensor or a value, repeated to this shape.
pub(super) fn broadcast(graph: &mut Graph, id: Id, sizes: &[Id]) -> Result<Id> {
    if !is_tensor(graph, id) {
        require_uniform(graph, id)?;
        return Ok(node(graph, TensorOp::Full, sizes, &[id]));
    }
    let own = shape(graph, id).to_vec();
    let fits = common_shape(graph, &own, sizes).is_ok_and(|common| common == sizes);
    ensure!(fits, Invalid, "shape {} does not broadcast to {}", Shape(graph, &own), Shape(graph, sizes));
    let aligned = [vec![graph.index(1); sizes.len() - own.len()], own].concat();
    let id = reshape(graph, id, &aligned);
    Ok(if aligned == sizes { id } else { node(graph, TensorOp::Expand, sizes, &[id]) })
}
