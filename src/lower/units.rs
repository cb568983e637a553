//! What schedules can do with a declared op, read from its meaning: a product of tiles, or a copy.

use std::sync::Arc;

use super::analysis::{Contraction, Linear, LoopNest, count, fixed_count};
use crate::uop::declared::Operand;
use crate::uop::{Arg, DType, Graph, Id, Op, OpDecl, Sources, limits};

/// A target's ops that schedules can use.
#[derive(Clone, Debug, Default)]
pub(super) struct Units {
    pub products: Vec<Arc<ProductUnit>>,
    pub copies: Vec<Arc<CopyUnit>>,
}

/// The positions among an op's operands of a buffer, and of the element at which the op starts in it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    pub memory: usize,
    pub start: Option<usize>,
}

/// What a loop of a product runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Rows,
    Columns,
    Depth,
}

/// The sums, or one factor.
#[derive(Debug)]
pub(super) struct Tile {
    pub pointer: Pointer,
    pub dtype: DType,
    /// How far it moves with each of the op's loops.
    pub strides: Vec<u64>,
    /// The elements from its first to its last.
    pub span: u64,
}

/// An op that adds the product of two tiles to a third, each in any affine layout.
#[derive(Debug)]
pub(super) struct ProductUnit {
    pub op: Arc<OpDecl>,
    /// Each loop of its meaning, and its count.
    pub loops: Vec<(Side, u64)>,
    pub sums: Tile,
    pub factors: [Tile; 2],
}

/// An op that copies a run of elements, as many as an operand says.
#[derive(Debug)]
pub(super) struct CopyUnit {
    pub op: Arc<OpDecl>,
    pub to: Pointer,
    pub from: Pointer,
    pub count: usize,
    /// `None` if it copies any.
    pub dtype: Option<DType>,
}

impl Units {
    fn has(&self, op: &Arc<OpDecl>) -> bool {
        self.products.iter().any(|unit| unit.op == *op) || self.copies.iter().any(|unit| unit.op == *op)
    }

    /// Takes in the op if its meaning is one of the two.
    pub fn add(&mut self, op: &Arc<OpDecl>) {
        if let Some(reading) = Some(op).filter(|op| op.has_effects() && !self.has(op)).and_then(Reading::of) {
            self.products.extend(reading.product().map(Arc::new));
            self.copies.extend(reading.copy().map(Arc::new));
        }
    }
}

impl super::Target {
    /// Whether schedules can use a declared op by its meaning: as a product of tiles or a copy.
    pub fn schedules_with(&self, op: &Arc<OpDecl>) -> bool {
        self.spells(op) && self.units().has(op)
    }
}

impl ProductUnit {
    /// The size of its tiles along a side.
    pub fn size(&self, side: Side) -> u64 {
        self.loops.iter().filter(|(own, _)| *own == side).map(|(_, count)| count).product()
    }
}

/// A node of an op over these sources, each at its position. Indices take the dtypes of their operands.
pub(super) fn call(graph: &mut Graph, op: &Arc<OpDecl>, sources: &[(usize, Id)]) -> Id {
    let mut ordered = sources.to_vec();
    ordered.sort_unstable();
    let operands = op.generic.iter().flat_map(|generic| &generic.operands);
    let typed = ordered.into_iter().zip(operands).map(|((_, source), operand)| match operand {
        &Operand::Of(dtype) => graph.cast(source, dtype),
        _ => source,
    });
    let sources: Sources = typed.collect();
    graph.apply_with(Op::Effect, &sources, Arg::Custom(op.clone()))
}

/// An op's meaning over a param or a variable for each operand.
struct Reading<'a> {
    op: &'a Arc<OpDecl>,
    graph: Graph,
    operands: Vec<Id>,
    nest: LoopNest,
}

impl<'a> Reading<'a> {
    fn of(op: &'a Arc<OpDecl>) -> Option<Self> {
        let (generic, mut graph) = (op.generic.as_ref()?, Graph::new());
        let stated = generic.elements.iter().flatten().next().copied().unwrap_or(DType::I32);
        let operand = |(position, operand): (usize, &Operand)| match operand {
            Operand::Memory(_) => {
                Some(graph.param(generic.elements[position].unwrap_or(stated), position as u32, limits::ELEMENTS))
            }
            Operand::Of(dtype) if !dtype.is_int() => None,
            // So small that no dtype wraps it.
            _ => Some(graph.var(&generic.names[position], 0, 100)),
        };
        let operands: Vec<Id> = generic.operands.iter().enumerate().map(operand).collect::<Option<_>>()?;
        let node = call(&mut graph, op, &operands.iter().copied().enumerate().collect::<Vec<_>>());
        graph.take_error().ok()?;
        let mut statement = graph.without_generic_ops(node).ok()?;
        while let &[inner, ref outer @ ..] = graph.sources(statement)
            && [statement, inner].iter().all(|&id| graph.op(id) == Op::End)
        {
            let (body, ranges) = (graph.sources(inner)[0], [outer, &graph.sources(inner)[1..]].concat());
            statement = graph.end(body, &ranges);
        }
        let nest = LoopNest::of(&graph, statement).filter(|nest| graph.gate(nest.store).is_none())?;
        Some(Self { op, graph, operands, nest })
    }

    fn position(&self, id: Id) -> Option<usize> {
        let is_cast = |&id: &Id| self.graph.op(id) == Op::Cast;
        let bare = std::iter::successors(Some(id), |id| is_cast(id).then(|| self.graph.sources(*id)[0])).last()?;
        self.operands.iter().position(|&operand| operand == bare)
    }

    /// Where an access starts, and how far it moves with each of the ranges.
    fn access(&self, access: Id, ranges: &[Id]) -> Option<(Pointer, Vec<u64>)> {
        let graph = &self.graph;
        let is_plain = matches!(graph.op(access), Op::Load | Op::Store) && graph.gate(access).is_none();
        let index = Linear::of(graph, *graph.sources(access).get(1).filter(|_| is_plain)?);
        let rest = ranges.iter().fold(index.clone(), |rest, &range| rest.without(range));
        let start = match (&rest.terms[..], rest.constant) {
            ([], 0) => None,
            (&[(start, 1)], 0) => Some(self.position(start)?),
            _ => return None,
        };
        let strides = ranges.iter().map(|&range| index.coefficient(range).try_into().ok()).collect::<Option<_>>()?;
        Some((Pointer { memory: self.position(graph.storage(graph.sources(access)[0]))?, start }, strides))
    }

    /// Whether these are all of the op's operands, each once.
    fn uses_all(&self, pointers: &[Pointer], other: Option<usize>) -> bool {
        let positions = pointers.iter().flat_map(|pointer| [Some(pointer.memory), pointer.start]);
        let mut positions: Vec<usize> = positions.chain([other]).flatten().collect();
        positions.sort_unstable();
        positions.into_iter().eq(0..self.operands.len())
    }

    fn copy(&self) -> Option<CopyUnit> {
        let (store, &[range]) = (self.nest.store, &self.nest.ranges[..]) else { return None };
        let run =
            |access: Id| self.access(access, &[range]).filter(|(at, strides)| at.start.is_some() && *strides == [1]);
        let ((to, _), (from, _)) = (run(store)?, run(self.graph.sources(store)[2])?);
        let count = self.position(count(&self.graph, range))?;
        let dtype = self.op.generic.as_ref()?.elements.iter().flatten().next().copied();
        self.uses_all(&[to, from], Some(count)).then(|| CopyUnit { op: self.op.clone(), to, from, count, dtype })
    }

    fn tile(&self, access: Id, ranges: &[Id], counts: &[u64]) -> Option<Tile> {
        let (pointer, strides) = self.access(access, ranges)?;
        let mut steps: Vec<(u64, u64)> = strides.iter().copied().zip(counts.iter().copied()).collect();
        steps.retain(|&(stride, _)| stride > 0);
        steps.sort_unstable();
        // No two points may meet at one element.
        let span = steps.iter().try_fold(1u64, |span, &(stride, count)| {
            stride.checked_mul(count - 1)?.checked_add(span).filter(|_| stride >= span)
        })?;
        let dtype = self.graph.dtype(self.operands[pointer.memory]);
        (span <= limits::LOCAL_ELEMENTS).then_some(Tile { pointer, dtype, strides, span })
    }

    fn product(&self) -> Option<ProductUnit> {
        let (graph, store) = (&self.graph, self.nest.store);
        let (value, mut ranges) = (graph.sources(store)[2], self.nest.ranges.clone());
        let is_total = |id: Id| graph.op(id) == Op::Load && graph.sources(id) == &graph.sources(store)[..2];
        let mut term = match (graph.op(value), graph.sources(value)) {
            (Op::Add, &[total, term] | &[term, total]) if is_total(total) => term,
            _ => return None,
        };
        if let Some(sum) = Contraction::of(graph, term).filter(|sum| sum.mask.is_none()) {
            ranges.extend(sum.depth(graph));
            term = sum.product;
        }
        let counts: Vec<u64> =
            ranges.iter().map(|&range| Some(fixed_count(graph, range)? as u64)).collect::<Option<_>>()?;
        let factor = |id: Id| {
            let load = if graph.op(id) == Op::Cast { graph.sources(id)[0] } else { id };
            let [own, sum] = [load, id].map(|id| graph.dtype(id));
            let is_widened = own == sum || (own.is_int() == sum.is_int() && own.bytes() < sum.bytes());
            self.tile(load, &ranges, &counts).filter(|_| is_widened && !own.is_vector() && !own.is_bool())
        };
        let (Op::Mul, &[left, right]) = (graph.op(term), graph.sources(term)) else { return None };
        let (sums, factors) = (self.tile(store, &ranges, &counts)?, [factor(left)?, factor(right)?]);
        let side =
            |(at, &count): (usize, &u64)| match [&sums, &factors[0], &factors[1]].map(|tile| tile.strides[at] > 0) {
                [true, true, false] => Some((Side::Rows, count)),
                [true, false, true] => Some((Side::Columns, count)),
                [false, true, true] => Some((Side::Depth, count)),
                _ => None,
            };
        let loops = counts.iter().enumerate().map(side).collect::<Option<_>>()?;
        let pointers = [sums.pointer, factors[0].pointer, factors[1].pointer];
        self.uses_all(&pointers, None).then(|| ProductUnit { op: self.op.clone(), loops, sums, factors })
    }
}
