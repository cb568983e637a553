//! Building for examples of the variables, as a front end that traces a model does. Whatever the variables' ranges do
//! not decide is decided as it is for the examples, and noted as an assumption. The program is right where those hold.

use super::tensor::is_tensor;
use super::{Builder, Draft, Operand, Tensor, Value, index};
use crate::error::{Result, ensure};
use crate::uop::tensor::{Shape, factors};
use crate::uop::{Bounds, DType, Graph, Id, IdMap, IdSet, Op, Sources, TensorOp, scalar};

#[derive(Debug, Default)]
pub(super) struct Examples {
    /// Whether any variable has one.
    are_given: bool,
    /// The lane of each node that was asked for.
    lanes: IdMap<u64>,
    assumed: Vec<Id>,
    is_assumed: IdSet,
    /// The normal form of each node that was asked for.
    pub folded: IdMap<Id>,
}

/// The lane of a node that only variables and constants decide, from those of its sources.
pub(super) fn lane(graph: &Graph, id: Id, of: impl Fn(Id) -> u64) -> Option<u64> {
    let (sources, result, mut lanes) = (graph.sources(id), graph.dtype(id).scalar(), [0; 3]);
    lanes.iter_mut().zip(sources).for_each(|(lane, &source)| *lane = of(source));
    match graph.op(id) {
        Op::Const => graph.const_bits(id),
        Op::Bitcast => Some(scalar::wrap(result, lanes[0])),
        op => scalar::apply(op, result, graph.dtype(*sources.last()?).scalar(), lanes),
    }
}

/// The index under casts that each keep its value.
fn cast_index(graph: &Graph, id: Id) -> Option<Id> {
    let casts = std::iter::successors(Some(id), |&id| (graph.op(id) == Op::Cast).then(|| graph.sources(id)[0]));
    let index = casts.clone().find(|&id| graph.dtype(id) == DType::INDEX)?;
    let keeps = |id: Id| match graph.dtype(id) {
        DType::F32 | DType::F64 => graph.bounds(index).within(Bounds::new(-1 << 24, 1 << 24)),
        dtype => dtype.is_int() && graph.bounds(index).within(Bounds::of(dtype.scalar())),
    };
    casts.take_while(|&id| id != index).all(keeps).then_some(index)
}

impl Draft {
    /// What a node is for the examples; `None` if it depends on anything else.
    pub(super) fn example(&mut self, root: Id) -> Option<u64> {
        let lanes = &mut self.examples.lanes;
        for id in self.graph.postorder_where(root, |id| !lanes.contains_key(&id)) {
            let found = lane(&self.graph, id, |source| lanes[&source])?;
            lanes.insert(id, found);
        }
        lanes.get(&root).copied()
    }

    /// The constant that a node is assumed to be.
    pub(super) fn fix(&mut self, id: Id) -> Option<Id> {
        let dtype = self.graph.dtype(id);
        if let Some(only) = self.graph.bounds(id).value().filter(|_| !dtype.is_float()) {
            return Some(self.graph.int(dtype, only));
        }
        let lane = self.example(id)?;
        let constant = self.graph.constant(dtype, lane);
        let same = self.graph.apply(Op::Eq, &[id, constant]);
        if id != constant && self.examples.is_assumed.insert(same) {
            self.examples.assumed.push(same);
        }
        Some(constant)
    }

    /// Whether a comparison of two indices holds.
    fn decide(&mut self, op: Op, left: Id, right: Id) -> Option<bool> {
        let is_small = |id: Id| self.graph.bounds(id).within(Bounds::new(-1 << 61, 1 << 61));
        let sources = if is_small(left) && is_small(right) {
            [index::linear(&mut self.graph, &[(left, 1), (right, -1)], 0), self.graph.index(0)]
        } else {
            [left, right]
        };
        let test = self.graph.apply(op, &sources);
        self.fix(test).map(|decided| index::is(&self.graph, decided, 1))
    }

    /// An integer as an index, if it is one or a constant, or a cast of one that keeps its value.
    fn as_index(&mut self, id: Id) -> Option<Id> {
        let graph = &mut self.graph;
        match (graph.op(id), graph.sources(id)) {
            _ if !graph.dtype(id).is_int() => None,
            _ if graph.dtype(id) == DType::INDEX => Some(id),
            (Op::Const, _) => graph.const_int(id).and_then(|number| number.try_into().ok()).map(|n| graph.index(n)),
            _ => cast_index(graph, id),
        }
    }

    /// A node in normal form, whose sources are so already. Integers become sums of sizes, and tests are decided.
    pub(super) fn normalise(&mut self, id: Id) -> Option<Id> {
        let (op, dtype, sources) = (self.graph.op(id), self.graph.dtype(id), Sources::from(self.graph.sources(id)));
        if op == Op::Var {
            return Some(id);
        }
        if sources.iter().all(|&source| self.graph.op(source) == Op::Const) {
            let lane = lane(&self.graph, id, |source| self.graph.const_bits(source).unwrap_or(0))?;
            return Some(self.graph.constant(dtype, lane));
        }
        let indices: Option<Sources> = sources.iter().map(|&source| self.as_index(source)).collect();
        let index = match (op, indices.as_deref()) {
            (Op::Lt | Op::Eq | Op::Ne, Some(&[a, b])) => return self.decide(op, a, b).map(|is| self.graph.boolean(is)),
            _ if dtype.is_float() => return Some(id),
            (Op::Cast, Some(&[a])) if dtype.is_int() => a,
            (Op::Cast, None) if dtype.is_int() && cast_index(&self.graph, sources[0]).is_some() => {
                cast_index(&self.graph, sources[0])?
            }
            (Op::Neg, Some(&[a])) => index::linear(&mut self.graph, &[(a, -1)], 0),
            (Op::Add, Some(&[a, b])) => index::linear(&mut self.graph, &[(a, 1), (b, 1)], 0),
            (Op::Sub, Some(&[a, b])) => index::linear(&mut self.graph, &[(a, 1), (b, -1)], 0),
            (Op::Mul, Some(&[a, b])) => super::movement::quotient(&mut self.graph, &[a, b], &[]),
            (Op::Max, Some(&[a, b])) => [a, b][usize::from(self.decide(Op::Lt, a, b)?)],
            (Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod, Some(&[a, b])) => self.divide(op, a, b)?,
            // Nothing bounds any other integer.
            _ => return self.fix(id),
        };
        Some(match self.graph.const_int(index) {
            Some(number) => self.graph.constant(dtype, scalar::from_int(dtype.scalar(), number)),
            None => self.graph.cast(index, dtype),
        })
    }

    fn divide(&mut self, op: Op, a: Id, b: Id) -> Option<Id> {
        let (zero, is_remainder) = (self.graph.index(0), matches!(op, Op::CMod | Op::FloorMod));
        if !self.decide(Op::Lt, zero, b)? {
            let other = self.graph.apply(op, &[a, b]);
            return self.fix(other);
        }
        let exact = super::movement::quotient(&mut self.graph, &[a], &[b]);
        if factors(&self.graph, &[exact, b]) == factors(&self.graph, &[a]) {
            return Some(if is_remainder { zero } else { exact });
        }
        let is_floor = matches!(op, Op::FloorDiv | Op::FloorMod) || !self.decide(Op::Lt, a, zero)?;
        let floor = if is_remainder { Op::FloorMod } else { Op::FloorDiv };
        Some(self.graph.apply(if is_floor { floor } else { op }, &[a, b]))
    }
}

impl Builder {
    /// Like [`Builder::var`], with the value that the program is built for. What the range leaves open, such as whether
    /// two sizes broadcast, is then decided as for this example, and joins the [assumptions](Builder::assumptions).
    pub fn var_like(&self, name: &str, min: i64, max: i64, example: i64) -> Value<'_> {
        let var = self.var(name, min, max);
        let examples = &mut self.draft.borrow_mut().examples;
        examples.are_given = true;
        examples.lanes.insert(var.id, example as u64);
        var
    }

    /// A range for a size like this one, unless it must be a constant: 0 and 1 empty a tensor and broadcast. The range is
    /// narrow, which keeps the schedules near the sizes, and shows that windows fit.
    pub fn range_around(size: i64) -> Option<[i64; 2]> {
        const LEAST_ROOM: i64 = 16;
        let max = (2..=1 << 31).contains(&size).then(|| (size as u64).next_power_of_two() as i64)?;
        Some(if max > LEAST_ROOM { [max / 4 + 1, max] } else { [2, LEAST_ROOM] })
    }

    /// The constant of these bits.
    pub(crate) fn of_lane(&self, dtype: DType, lane: u64) -> Value<'_> {
        Value { builder: self, id: self.make("constant", |draft| Ok(draft.graph.constant(dtype, lane))) }
    }

    /// The `bool` values that must be true for the program to be right.
    pub fn assumptions(&self) -> Vec<Value<'_>> {
        self.draft.borrow().examples.assumed.iter().map(|&id| Value { builder: self, id }).collect()
    }

    /// The first mistake so far, without its place in the Rust.
    pub(crate) fn check(&self) -> Result<()> {
        self.draft.borrow().mistake.as_ref().map_or(Ok(()), |mistake| Err(mistake.without_place()))
    }

    /// The first mistake so far, after which building goes on. What was made since that mistake must not be used.
    pub fn take_mistake(&self) -> Result<()> {
        let outcome = self.check();
        self.draft.borrow_mut().mistake = None;
        outcome
    }

    /// The product of sizes.
    pub fn product<'b>(&'b self, sizes: &[Value<'b>]) -> Value<'b> {
        let sizes: Vec<Id> = sizes.iter().map(|size| size.id).collect();
        let id = self.make("product", |draft| Ok(super::movement::quotient(&mut draft.graph, &sizes, &[])));
        Value { builder: self, id }
    }

    pub(super) fn has_examples(&self) -> bool {
        self.draft.borrow().examples.are_given
    }

    /// Operands that broadcast together, if they do for the examples.
    pub(super) fn agreed<'b>(&'b self, operands: &[Operand<'b>]) -> Vec<Operand<'b>> {
        let mut operands = operands.to_vec();
        if !self.has_examples() {
            return operands;
        }
        let tensor = |operand: Operand<'b>| {
            let id = operand.own_node(self).filter(|&id| self.inspect(|graph| is_tensor(graph, id)))?;
            Some(Tensor { builder: self, id })
        };
        let mut common: Vec<Value<'b>> = Vec::new();
        for tensor in operands.iter().filter_map(|&operand| tensor(operand)) {
            for (back, size) in tensor.shape().into_iter().rev().enumerate() {
                match common.get_mut(back) {
                    None => common.push(size),
                    Some(_) if size.known() == Some(1) => {}
                    Some(held) if held.example() == 1 || size.known().is_some() => *held = size,
                    Some(_) => {}
                }
            }
        }
        common.reverse();
        for operand in &mut operands {
            *operand = tensor(*operand).map_or(*operand, |tensor| tensor.broadcastable(&common).into());
        }
        operands
    }
}

impl<'b> Value<'b> {
    /// Its value, if it is a constant integer.
    pub fn known(self) -> Option<i64> {
        self.builder.inspect(|graph| graph.const_int(self.id)).map(|number| number as i64)
    }

    pub(crate) fn is_constant(self) -> bool {
        self.builder.inspect(|graph| graph.op(self.id) == Op::Const)
    }

    /// Whether it is the very same value.
    pub(crate) fn is_same(self, other: Self) -> bool {
        self.id == other.id
    }

    /// The integer that it is for the examples. Nothing is assumed.
    pub fn example(self) -> i64 {
        self.known().or_else(|| Some(self.builder.draft.borrow_mut().example(self.id)? as i64)).unwrap_or(0)
    }

    /// The integer that it is for the examples, and is assumed to be.
    pub fn fixed(self) -> i64 {
        let folded = self.folded();
        self.builder.draft.borrow_mut().fix(folded.id);
        folded.example()
    }

    /// Like [`Value::fixed`], for any number.
    pub(crate) fn fixed_float(self) -> f64 {
        let wide = self.cast(DType::F64).bitcast(DType::I64);
        f64::from_bits(wide.fixed() as u64)
    }

    /// Whether this `bool` is true for the examples. It is assumed to stay so.
    pub fn holds(self) -> bool {
        self.fixed() != 0
    }

    /// Whether two sizes are equal, or are so for the examples and assumed to stay so.
    pub(crate) fn is(self, other: impl Into<Operand<'b>>) -> bool {
        self.eq(other).holds()
    }

    /// The same value in normal form.
    pub fn folded(self) -> Self {
        let id = self.builder.draft.borrow_mut().fold(self.id, &|_, _| None, usize::MAX);
        Self { id: id.unwrap_or(self.id), ..self }
    }

    /// An integer as the size of an axis, which it is assumed to be fit for.
    pub fn to_size(self) -> Self {
        let size = self.cast(DType::INDEX).folded();
        let may_be_negative = self.builder.inspect(|graph| graph.bounds(size.id).min() < 0);
        if may_be_negative && size.ge(0).holds() { size.maximum(0) } else { size }
    }

    /// Its greatest value.
    pub fn most(self) -> u64 {
        self.builder.inspect(|graph| graph.bounds(self.id).max().max(0) as u64)
    }
}

impl<'b> Tensor<'b> {
    /// With this size along an axis, which it must have for the examples.
    #[track_caller]
    pub fn fitted(self, axis: isize, size: Value<'b>) -> Self {
        let own = self.size(axis);
        if own.id == size.id {
            return self;
        }
        let is_equal = own.is(size);
        let checked = self.derive("shape", |graph, sizes| {
            let wanted = Shape(graph, &[size.id]).to_string();
            ensure!(is_equal, Invalid, "axis {axis} of {} does not have the size {wanted}", Shape(graph, sizes));
            Ok(self.id)
        });
        checked.slice(axis, 0, size)
    }

    /// With a size along an axis that is plainly not under this, where it is not for the examples.
    pub fn at_least(self, axis: isize, least: u64) -> Self {
        let size = self.size(axis);
        let is_open = self.builder.inspect(|graph| graph.bounds(size.id).min() < least.into());
        if is_open && size.example() as u64 >= least { self.fitted(axis, size.maximum(least)) } else { self }
    }

    /// With each of its last axes of size 1 or of that in this shape, where that is so for the examples.
    pub fn broadcastable(mut self, sizes: &[Value<'b>]) -> Self {
        if !self.builder.has_examples() {
            return self;
        }
        for (back, (own, &size)) in self.shape().into_iter().rev().zip(sizes.iter().rev()).enumerate() {
            let axis = -1 - back as isize;
            if own.id != size.id && own.example() == size.example() && own.known() != Some(1) {
                self = self.fitted(axis, size);
            } else if own.known().is_none() && own.id != size.id && own.example() == 1 {
                self = self.fitted(axis, self.builder.constant(DType::INDEX, 1));
            }
        }
        self
    }

    /// Like [`Tensor::reshape`], where the counts of elements need only be equal for the examples.
    #[track_caller]
    pub fn reshape_like(mut self, sizes: &[Value<'b>]) -> Self {
        let (own, count) = (self.shape(), |sizes: &[Value<'b>]| self.builder.product(sizes));
        if count(&own).id == count(sizes).id || count(&own).example() != count(sizes).example() {
            return self.reshape(sizes);
        }
        if count(sizes).example() == 0 {
            _ = count(&own).is(count(sizes));
            return self.builder.full(self.dtype(), sizes, 0);
        }
        // The axes at both ends that stay as they are keep their indices plain.
        let are_alike = |&(a, b): &(&Value<'b>, &Value<'b>)| a.example() == b.example();
        let first = own.iter().zip(sizes).take_while(are_alike).count();
        let last = own[first..].iter().rev().zip(sizes[first..].iter().rev()).take_while(are_alike).count();
        for axis in (0..first as isize).chain(-(last as isize)..0) {
            self = self.fitted(axis, sizes[axis.rem_euclid(sizes.len() as isize) as usize]);
        }
        let [old, new] = [&own[..], sizes].map(|sizes| count(&sizes[first..sizes.len() - last]));
        let merged = [&sizes[..first], &[old], &sizes[sizes.len() - last..]].concat();
        self.reshape(merged).fitted(first as isize, new).reshape(sizes)
    }

    /// The value of every element, if it was made with one.
    pub(crate) fn uniform(self) -> Option<Value<'b>> {
        let id = self.builder.inspect(|graph| {
            let inner = |&id: &Id| {
                matches!(graph.op(id), Op::Tensor(TensorOp::Reshape | TensorOp::Expand)).then(|| graph.sources(id)[1])
            };
            let last = std::iter::successors(Some(self.id), inner).last()?;
            (graph.op(last) == Op::Tensor(TensorOp::Full)).then(|| graph.sources(last)[1])
        });
        Some(Value { builder: self.builder, id: id? }.folded())
    }

    /// Whether it is the very same tensor.
    pub(crate) fn is_same(self, other: Self) -> bool {
        self.id == other.id
    }

    /// Its shape for the examples.
    pub(crate) fn example_shape(self) -> Vec<u64> {
        self.shape().into_iter().map(|size| size.example() as u64).collect()
    }
}
