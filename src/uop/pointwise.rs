//! Index arithmetic at given points, without the loops around it.

use super::{Graph, Id, Op, Scalar, scalar};

/// A scalar expression over ranges, variables and constants, ready to be computed at many points.
#[derive(Clone, Debug)]
pub struct Pointwise {
    terms: Vec<Term>,
    values: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Term {
    Constant,
    Leaf(Id),
    Apply { op: Op, result: Scalar, operand: Scalar, sources: [usize; 3] },
}

impl Pointwise {
    /// `None` if the node depends on memory, on vectors or on a loop.
    pub fn of(graph: &Graph, root: Id) -> Option<Self> {
        let (mut positions, mut this) = (super::IdMap::default(), Self { terms: Vec::new(), values: Vec::new() });
        let mut leaves = Vec::new();
        let inner = graph.postorder_where(root, |id| {
            leaves.extend((graph.op(id) == Op::Range).then_some(id));
            graph.op(id) != Op::Range
        });
        for id in leaves.into_iter().chain(inner) {
            let (op, sources) = (graph.op(id), graph.sources(id));
            this.terms.push(match op {
                _ if graph.dtype(id).is_vector() => return None,
                Op::Const => Term::Constant,
                Op::Range | Op::Var => Term::Leaf(id),
                _ => Term::Apply {
                    op,
                    result: graph.dtype(id).scalar(),
                    operand: graph.dtype(sources[op.lanewise_arity()? - 1]).scalar(),
                    sources: [0, 1, 2].map(|at| sources.get(at).map_or(0, |source| positions[source])),
                },
            });
            positions.insert(id, this.values.len());
            this.values.push(graph.const_bits(id).unwrap_or(0));
        }
        Some(this)
    }

    /// The ranges and variables that it reads.
    pub fn leaves(&self) -> impl Iterator<Item = Id> {
        self.terms.iter().filter_map(|term| if let Term::Leaf(id) = term { Some(*id) } else { None })
    }

    /// Its value where each range and variable has the one that `leaf` gives.
    pub fn at(&mut self, leaf: impl Fn(Id) -> i64) -> i64 {
        for (position, term) in self.terms.iter().enumerate() {
            self.values[position] = match *term {
                Term::Constant => continue,
                Term::Leaf(id) => leaf(id) as u64,
                Term::Apply { op, result, operand, sources } => {
                    scalar::apply(op, result, operand, sources.map(|source| self.values[source])).unwrap_or(0)
                }
            };
        }
        self.values[self.values.len() - 1] as i64
    }
}
