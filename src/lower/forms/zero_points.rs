//! Integer products of factors less their zero points. The sum of `(a - z) * b` is that of `a * b` less `z` times that of
//! `b`, exactly, and then dot products take the factors as narrow as they are stored.

use super::{Draft, own_reductions};
use crate::lower::analysis::{Contraction, Linear, LoopNest, is_uniform, points};
use crate::lower::loops::with_fresh_ranges;
use crate::uop::{DType, Id, Op};

/// Results that repay a sum of the other factor.
const SHARED_BY: u64 = 4;

pub(super) fn apart(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    draft.target().has_dot_products().then_some(())?;
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| {
        let (least, graph) = (8 * draft.launch_cost(), &mut *draft.graph);
        let found = Contraction::proper(graph, reduce).filter(|_| graph.dtype(reduce) == DType::I32)?;
        let depth = found.depth(graph);
        (found.size(graph) > least && depth.iter().all(|&range| is_uniform(graph, range))).then_some(())?;
        let (side, varying, zero_point) = (0..2).find_map(|side| {
            let mut zero_point = Linear::of(graph, found.factors[side]);
            let mut varying = Linear::constant(0);
            (varying.terms, zero_point.terms) = zero_point
                .terms
                .iter()
                .copied()
                .partition(|term| depth.iter().any(|&range| graph.depends_on(term.0, range)));
            // The step `offset` moves a constant, where that gains.
            let is_narrow = matches!(varying.terms[..], [(term, 1)] if graph.op(term) == Op::Cast);
            let is_shared = points(graph, &found.own_ranges(graph, side, &nest.ranges)) >= SHARED_BY;
            (is_narrow && is_shared && !zero_point.terms.is_empty()).then_some((side, varying, zero_point))
        })?;
        let [varying, zero_point] = [varying, zero_point].map(|sum| sum.build(graph, DType::I32));
        let others = found.term_with(graph, found.factors[1 - side]);
        let others = graph.with_source(reduce, 0, others);
        let (others, products) = (with_fresh_ranges(graph, others)?, found.with_factor(graph, side, varying));
        let excess = graph.apply(Op::Mul, &[zero_point, others]);
        let total = graph.apply(Op::Add, &[products, excess]);
        Some(vec![draft.with(nest, reduce, total)])
    })
}
