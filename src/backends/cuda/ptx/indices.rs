//! What can be told of an index without running the kernel.

use smallvec::SmallVec;

use crate::uop::{Bounds, Graph, Id, IdMap, Op};

/// Whether an integer node is known not to have wrapped around.
pub(super) fn is_exact(graph: &Graph, id: Id) -> bool {
    let dtype = graph.dtype(id);
    dtype.is_int() && !dtype.is_vector() && graph.bounds(id) != Bounds::of(dtype.scalar())
}

/// Whether a node is a cast between integers that changes no value.
pub(super) fn is_transparent(graph: &Graph, id: Id) -> bool {
    let fits =
        |source: Id| graph.dtype(source).is_int() && graph.bounds(source).within(Bounds::of(graph.dtype(id).scalar()));
    graph.op(id) == Op::Cast && graph.dtype(id).is_int() && fits(graph.sources(id)[0])
}

/// `constant + sum(coefficient * term)`, exactly.
#[derive(Default)]
pub(super) struct Sum {
    pub terms: SmallVec<[(Id, i128); 4]>,
    pub constant: i128,
}

impl Sum {
    pub fn of(graph: &Graph, index: Id) -> Self {
        const REACH: usize = 128;
        let (mut sum, mut stack, mut visited) = (Self::default(), vec![(index, 1i128)], 0);
        while let Some((id, scale)) = stack.pop() {
            visited += 1;
            let opens = visited < REACH && is_exact(graph, id) && scale.unsigned_abs() < 1 << 48;
            match (graph.op(id), graph.sources(id)) {
                (Op::Const, _) => sum.constant += scale * graph.const_int(id).unwrap_or(0),
                (Op::Cast, &[source]) if opens && is_transparent(graph, id) => stack.push((source, scale)),
                (Op::Add, &[a, b]) if opens => stack.extend([(a, scale), (b, scale)]),
                (Op::Mul, &[a, b])
                    if opens && graph.const_int(b).is_some_and(|factor| factor.unsigned_abs() < 1 << 12 << 12) =>
                {
                    stack.push((a, scale * graph.const_int(b).unwrap_or(0)));
                }
                _ => sum.terms.push((id, scale)),
            }
        }
        sum
    }

    /// `range + constant`.
    pub fn shift_of(&self, range: Id) -> Option<i128> {
        (self.terms[..] == [(range, 1)]).then_some(self.constant)
    }

    /// The bounds of the constant and some of the terms.
    pub fn bounds_where(&self, graph: &Graph, counts: impl Fn(Id) -> bool) -> Bounds {
        let (mut min, mut max) = (self.constant, self.constant);
        for &(term, scale) in self.terms.iter().filter(|&&(term, _)| counts(term)) {
            let [a, b] = [graph.bounds(term).min(), graph.bounds(term).max()].map(|end| end.saturating_mul(scale));
            (min, max) = (min.saturating_add(a.min(b)), max.saturating_add(a.max(b)));
        }
        Bounds::new(min, max)
    }
}

/// How many low bits of an integer are known to be zeros, given that for its sources.
pub(super) fn trailing_zeros(graph: &Graph, id: Id, known: &IdMap<u32>) -> u32 {
    let sources = graph.sources(id);
    let of = |at: usize| known.get(&sources[at]).copied().unwrap_or(0);
    let count = || graph.const_bits(sources[1]).map(|count| count.min(64) as u32);
    match graph.op(id) {
        Op::Const if graph.dtype(id).is_int() => graph.const_bits(id).map_or(0, u64::trailing_zeros),
        Op::Add | Op::Sub | Op::Max | Op::Or | Op::Xor | Op::CMod => of(0).min(of(1)),
        Op::Neg | Op::Cast => of(0),
        Op::Mul => (of(0) + of(1)).min(64),
        Op::And => of(0).max(of(1)),
        Op::Shl => (of(0) + count().unwrap_or(0)).min(64),
        Op::Shr => count().map_or(0, |count| of(0).saturating_sub(count)),
        Op::Where => of(1).min(of(2)),
        _ => 0,
    }
}
