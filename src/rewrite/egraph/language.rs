//! Nodes as egg's terms, what is known of each class, and what an expression costs.

use egg::{Analysis, CostFunction, DidMerge, Id as Class, Language};
use smallvec::SmallVec;

use crate::uop::{Bounds, DType, Graph, Id, Op, scalar};

pub(super) type EGraph = egg::EGraph<Term, Ranges>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Head {
    Const(u64),
    /// A node that is no arithmetic, with its bounds.
    Leaf(Id, [i128; 2]),
    Op(Op),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term {
    pub head: Head,
    pub dtype: DType,
    pub sources: SmallVec<[Class; 3]>,
}

impl Term {
    /// The term of a node, whose sources have these classes.
    pub fn of(graph: &Graph, id: Id, class: impl Fn(Id) -> Class) -> Self {
        let (head, sources) = match graph.const_bits(id) {
            Some(bits) => (Head::Const(bits), &[][..]),
            None if is_arithmetic(graph, id) => (Head::Op(graph.op(id)), graph.sources(id)),
            None => (Head::Leaf(id, [graph.bounds(id).min(), graph.bounds(id).max()]), &[][..]),
        };
        Self { head, dtype: graph.dtype(id), sources: sources.iter().copied().map(class).collect() }
    }

    /// Its node, over these sources.
    pub fn node(&self, graph: &mut Graph, sources: &[Id]) -> Id {
        match self.head {
            Head::Const(bits) => graph.constant(self.dtype, bits),
            Head::Leaf(id, _) => id,
            Head::Op(op) => graph.node(op, self.dtype, sources, Default::default()),
        }
    }
}

impl Language for Term {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head
    }

    fn matches(&self, other: &Self) -> bool {
        (self.head, self.dtype) == (other.head, other.dtype)
    }

    fn children(&self) -> &[Class] {
        &self.sources
    }

    fn children_mut(&mut self) -> &mut [Class] {
        &mut self.sources
    }
}

pub(super) fn is_arithmetic(graph: &Graph, id: Id) -> bool {
    graph.op(id).lanewise_arity().is_some()
}

/// The analysis: a class lies within the bounds of each of its terms.
pub(super) struct Ranges;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Known {
    pub dtype: DType,
    pub bounds: Bounds,
    pub constant: Option<u64>,
}

impl Known {
    fn new(dtype: DType, bounds: Bounds, constant: Option<u64>) -> Self {
        let kind = dtype.scalar();
        match constant.or(bounds.value().filter(|_| !kind.is_float()).map(|value| scalar::from_int(kind, value))) {
            Some(bits) if !kind.is_float() => {
                Self { dtype, bounds: Bounds::point(scalar::to_int(kind, bits)), constant: Some(bits) }
            }
            constant => Self { dtype, bounds, constant },
        }
    }
}

impl Analysis<Term> for Ranges {
    type Data = Known;

    fn make(egraph: &mut EGraph, term: &Term, _: Class) -> Known {
        let (dtype, all) = (term.dtype, Bounds::of(term.dtype.scalar()));
        let op = match term.head {
            Head::Const(bits) => return Known::new(dtype, all, Some(bits)),
            Head::Leaf(_, [min, max]) => return Known::new(dtype, Bounds::new(min, max), None),
            Head::Op(op) => op,
        };
        let sources: SmallVec<[Known; 3]> = term.sources.iter().map(|&source| egraph[source].data).collect();
        let operand = sources[sources.len() - 1].dtype.scalar();
        let lanes = [0, 1, 2].map(|position| sources.get(position).map_or(Some(0), |source| source.constant));
        let constant = if let [Some(a), Some(b), Some(c)] = lanes {
            scalar::apply(op, dtype.scalar(), operand, [a, b, c])
        } else {
            None
        };
        let bounds: SmallVec<[Bounds; 3]> = sources.iter().map(|source| source.bounds).collect();
        let is_float = dtype.is_float() || operand.is_float();
        Known::new(dtype, if is_float { all } else { Bounds::of_op(op, dtype.scalar(), &bounds) }, constant)
    }

    fn merge(&mut self, known: &mut Known, other: Known) -> DidMerge {
        let (min, max) = (known.bounds.min().max(other.bounds.min()), known.bounds.max().min(other.bounds.max()));
        // Only a wrong rule leaves nothing in common.
        let bounds = if min <= max { Bounds::new(min, max) } else { known.bounds };
        let merged = Known::new(known.dtype, bounds, known.constant.or(other.constant));
        DidMerge(std::mem::replace(known, merged) != merged, other != merged)
    }

    fn modify(egraph: &mut EGraph, class: Class) {
        if let Known { dtype, constant: Some(bits), .. } = egraph[class].data {
            let constant = egraph.add_uncanonical(Term { head: Head::Const(bits), dtype, sources: SmallVec::new() });
            egraph.union_trusted(class, constant, "constants and bounds");
            egraph[class].nodes.retain(|term| matches!(term.head, Head::Const(_)));
        }
    }
}

/// Roughly the instructions that an op takes. `last` is its last source, if that is a constant.
fn op_cost(op: Op, last: Option<u64>) -> u64 {
    let is_shift = last.is_some_and(u64::is_power_of_two);
    match op {
        Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod | Op::Mul if is_shift => 1,
        Op::CDiv | Op::FloorDiv if last.is_some() => 5,
        Op::CMod | Op::FloorMod if last.is_some() => 7,
        Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod | Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow => 24,
        Op::Div | Op::Recip | Op::Sqrt => 8,
        Op::Mul | Op::Fma => 2,
        _ => 1,
    }
}

pub(super) fn node_cost(graph: &Graph, id: Id) -> u64 {
    let last = graph.sources(id).last().and_then(|&source| graph.const_bits(source));
    if is_arithmetic(graph, id) { op_cost(graph.op(id), last) } else { 0 }
}

/// The cost of a term as a tree, which is what egg can minimise.
pub(super) struct TreeCost<'e>(pub &'e EGraph);

impl CostFunction<Term> for TreeCost<'_> {
    type Cost = u64;

    fn cost<F: FnMut(Class) -> u64>(&mut self, term: &Term, mut cost_of: F) -> u64 {
        let Head::Op(op) = term.head else { return 0 };
        let own = op_cost(op, term.sources.last().and_then(|&source| self.0[source].data.constant));
        term.fold(own, |total, source| total.saturating_add(cost_of(source)))
    }
}
