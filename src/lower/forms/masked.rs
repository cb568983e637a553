//! Products with a mask: as a plain product of masked factors, which can be tiled, or as a gather or a scatter.
//!
//! Zero times an infinity is NaN, so neither is always the same as what was written. Where the other factor is not finite,
//! the sum that was written runs instead, in a loop whose count is otherwise 0.

use super::{Draft, own_reductions};
use crate::lower::analysis::{
    Contraction, LoopNest, Masked, by_stride, closed, count, extent, is_uniform, points, read_stride, reads_memory,
    solved,
};
use crate::lower::loops::substitute;
use crate::uop::{AxisKind, DType, Id, Op, Sources};

/// Terms that repay a pass over the results, and over a factor.
const SHORTEST: u64 = 32;

/// The nests that compute `fast` in place of a reduction, which it equals if all of `factor` is finite.
fn if_finite(draft: &mut Draft<'_>, nest: &LoopNest, [reduce, fast]: [Id; 2], factor: Option<Id>) -> Option<Vec<Id>> {
    let graph = &mut *draft.graph;
    let Some(factor) = factor.filter(|&factor| graph.dtype(factor).is_float()) else {
        return Some(vec![draft.with(nest, reduce, fast)]);
    };
    let mut all = Sources::from_slice(graph.open_ranges(factor));
    all.sort_by_key(|&range| std::cmp::Reverse(read_stride(graph, factor, range)));
    let difference = graph.apply(Op::Sub, &[factor, factor]);
    let is_special = graph.apply(Op::Ne, &[difference, difference]);
    let is_special = graph.cast(is_special, DType::I32);
    let has_special = graph.reduce(Op::Max, is_special, &all);
    let results = by_stride(graph, nest.store, graph.open_ranges(reduce));
    let ((flag, testing), (table, filling)) = (draft.tabulate(has_special, &[])?, draft.tabulate(fast, &results)?);
    let graph = &mut *draft.graph;
    let (flag, mut summed) = (flag.at(graph, &[]), closed(graph, reduce));
    let (is_slow, none, first) = (graph.apply_int(Op::Ne, flag, 0), graph.index(0), summed[0]);
    let terms = graph.apply(Op::Where, &[is_slow, count(graph, first), none]);
    summed[0] = graph.range(terms, AxisKind::Loop);
    let term = substitute(graph, graph.sources(reduce)[0], &[(first, summed[0])])?;
    let (slow, fast) = (graph.reduce(Op::Add, term, &summed), table.at(graph, &results));
    let value = graph.apply(Op::Where, &[is_slow, slow, fast]);
    Some(vec![testing, filling, draft.with(nest, reduce, value)])
}

/// The nest's products that are large, and over a box.
fn products(draft: &Draft<'_>, nest: &LoopNest) -> Vec<Contraction> {
    let graph = &*draft.graph;
    let is_large = |found: &Contraction| {
        found.size(graph) > 16 * draft.launch_cost()
            && found.depth(graph).iter().all(|&range| extent(graph, range) < 1 << 30)
    };
    own_reductions(graph, nest)
        .into_iter()
        .filter_map(|reduce| Contraction::proper(graph, reduce))
        .filter(is_large)
        .collect()
}

pub(super) fn masked_product(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    products(draft, nest).into_iter().find_map(|found| {
        let graph = &*draft.graph;
        let is_matrix = [0, 1].iter().all(|&side| points(graph, &found.own_ranges(graph, side, &nest.ranges)) >= 8);
        let (mut summed, mut term) = (found.depth(graph), graph.sources(found.reduce)[0]);
        let ragged = summed.iter().rposition(|&range| !is_uniform(graph, range));
        let is_counted = summed.iter().any(|&range| reads_memory(graph, count(graph, range)));
        (is_matrix && !is_counted && points(graph, &summed) >= SHORTEST).then_some(())?;
        if let Some(at) = ragged {
            let (whole, graph) = (draft.range(extent(graph, summed[at])), &mut *draft.graph);
            let inside = graph.apply(Op::Lt, &[whole, count(graph, summed[at])]);
            let value = substitute(graph, term, &[(std::mem::replace(&mut summed[at], whole), whole)])?;
            let mut masked = Masked::of(graph, value, Op::Add);
            masked.conditions.push(inside);
            term = masked.build(graph, Op::Add);
        }
        let graph = &mut *draft.graph;
        let Masked { conditions, value } = Masked::of(graph, term, Op::Add);
        let (Op::Mul, &[a, b], false) = (graph.op(value), graph.sources(value), conditions.is_empty()) else {
            return None;
        };
        let fits = |condition: Id, factor: Id| {
            graph.open_ranges(condition).iter().all(|&range| graph.depends_on(factor, range))
        };
        let masks = [a, b].map(|factor| conditions.iter().copied().filter(|&id| fits(id, factor)).collect::<Sources>());
        // One factor takes all conditions, and the other is exposed to those that it cannot take too.
        let side = masks.iter().position(|mask| mask.len() == conditions.len())?;
        let is_exposed = masks[1 - side].len() < conditions.len();
        let factors = [(a, &masks[0]), (b, &masks[1])]
            .map(|(value, conditions)| Masked { conditions: conditions.clone(), value }.build(graph, Op::Add));
        let product = graph.apply(Op::Mul, &factors);
        let fast = graph.reduce(Op::Add, product, &summed);
        if_finite(draft, nest, [found.reduce, fast], is_exposed.then_some(factors[1 - side]))
    })
}

/// A product with a factor that is zero but for one index, as the sum of the terms that are left.
pub(super) fn one_hot_product(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    products(draft, nest).into_iter().filter(|found| found.mask.is_none()).find_map(|found| {
        (0..2).find_map(|side| {
            let (graph, other) = (&mut *draft.graph, found.factors[1 - side]);
            let Masked { conditions, value } = Masked::of(graph, found.factors[side], Op::Add);
            let ranges = Sources::from_slice(graph.open_ranges(found.product));
            let picks = |&equation: &Id| {
                solved(graph, equation, &ranges).is_some_and(|(range, _)| extent(graph, range) >= SHORTEST)
            };
            let is_one_hot = conditions.iter().any(picks) && ranges.iter().all(|&range| is_uniform(graph, range));
            let is_reused = points(graph, graph.open_ranges(other)).saturating_mul(4) <= found.size(graph);
            (is_one_hot && is_reused).then_some(())?;
            let value = graph.apply(Op::Mul, &[value, other]);
            let term = Masked { conditions, value }.build(graph, Op::Add);
            let fast = graph.with_source(found.reduce, 0, term);
            if_finite(draft, nest, [found.reduce, fast], Some(other))
        })
    })
}
