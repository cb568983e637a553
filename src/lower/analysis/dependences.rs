//! Which points of a loop nest can store to one element.

use super::{Facts, Linear, count, gcd};
use crate::uop::{Bounds, Graph, Id, IdSet, Op, Sources};

/// Those of the ranges whose point follows from the element that an index names, wherever the gate is true. Two points
/// that differ in one of them never meet, so it can run in parallel. A simplified index shows more of them.
pub fn distinct_ranges(graph: &Graph, index: Id, gate: Option<Id>, ranges: &[Id]) -> Sources {
    let mut told = IdSet::default();
    let (facts, varies) = (Facts::under(graph, gate), |id: Id| ranges.iter().any(|&range| graph.depends_on(id, range)));
    // An index that is read from memory may wrap where the gate is false.
    let (sum, dtype) = (Linear::of(graph, index), graph.dtype(index));
    let is_exact = dtype.is_int()
        && !dtype.is_vector()
        && (sum.fits(graph, dtype) || facts.bounds(graph, &sum).within(Bounds::of(dtype.scalar())));
    let (mut stack, mut divisions) = (Vec::from_iter(is_exact.then_some(sum)), hashbrown::HashSet::new());
    while let Some(mut sum) = stack.pop() {
        sum.terms.retain(|(term, _)| varies(*term) && graph.bounds(*term).value().is_none());
        sum.sort(graph);
        let part = |terms: &[(Id, i64)]| Linear { terms: terms.into(), constant: 0 };
        // Where the low terms span less than the step of the high ones, the sum tells both.
        let carries_nothing = |&at: &usize| {
            let (high, low) = sum.terms.split_at(at);
            let (step, low) =
                (high.iter().fold(0, |step, &(_, scale)| gcd(step, scale)), facts.bounds(graph, &part(low)));
            low.max() - low.min() < step.into()
        };
        if let Some(at) = (1..sum.terms.len()).find(carries_nothing) {
            stack.extend([part(&sum.terms[..at]), part(&sum.terms[at..])]);
            continue;
        }
        match sum.terms[..] {
            [(term, _)] if told.insert(term) => match (graph.op(term), graph.sources(term)) {
                (op @ (Op::FloorDiv | Op::FloorMod), &[x, by]) if !varies(by) => {
                    divisions.insert((op, x, by));
                    let has_both = [Op::FloorDiv, Op::FloorMod].iter().all(|&op| divisions.contains(&(op, x, by)));
                    stack.extend(Linear::exact(graph, x).filter(|_| has_both));
                }
                _ => {}
            },
            // Rows whose length is a variable: `row * n + column`, with `n` columns.
            [(a, scale), (b, other)] if scale == other => {
                for (product, column) in
                    [(a, b), (b, a)].into_iter().filter(|&(_, column)| graph.op(column) == Op::Range)
                {
                    if let (Op::Mul, &[x, y]) = (graph.op(product), graph.sources(product))
                        && let Some((row, _)) =
                            [(x, y), (y, x)].into_iter().find(|&(_, n)| n == count(graph, column) && !varies(n))
                        && !Bounds::might_wrap(Op::Mul, graph.dtype(x).scalar(), &[graph.bounds(x), graph.bounds(y)])
                    {
                        stack.extend(Linear::exact(graph, row).into_iter().chain([Linear::term(column)]));
                    }
                }
            }
            _ => {}
        }
    }
    ranges.iter().copied().filter(|range| told.contains(range)).collect()
}
