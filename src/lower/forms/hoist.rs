//! Reductions that get a kernel of their own: products inside another fold, which could not be tiled there, and any that
//! a nest would compute again and again.

use super::{Draft, narrowed, own_reductions};
use crate::lower::analysis::{
    BlockSum, Contraction, Facts, Linear, LoopNest, Masked, closed, conjunction, extent, is_uniform, loads_under,
    points, read_stride, stride,
};
use crate::uop::{Graph, Id, Op, Sources};

/// Terms that repay storing their sum.
const SHORTEST: u64 = 8;
/// Rows and columns that make a product worth tiles.
const NARROWEST: u64 = 4;

/// The quotients and remainders of several ranges through which a reduction's loads see them, each with the number of
/// values that it has where the facts hold. A table over those is smaller than one over the ranges.
fn digits(graph: &Graph, reduce: Id, facts: &Facts) -> Vec<(Id, u64)> {
    let mut found: Vec<(Id, u64)> = Vec::new();
    for (term, _) in loads_under(graph, reduce).flat_map(|load| Linear::of(graph, graph.sources(load)[1]).terms) {
        let is_outside = graph.open_ranges(term).iter().all(|&range| graph.depends_on(reduce, range));
        let is_digit = matches!(graph.op(term), Op::FloorDiv | Op::FloorMod) && graph.open_ranges(term).len() > 1;
        if is_digit && is_outside && graph.bounds(term).min() >= 0 && found.iter().all(|known| known.0 != term) {
            let (mut low, mut high) = (0, graph.bounds(term).max() as i64);
            while low < high {
                let middle = low + (high - low) / 2;
                let holds = facts.proves_at_most(graph, &Linear::term(term), middle);
                (low, high) = if holds { (low, middle) } else { (middle + 1, high) };
            }
            found.push((term, low as u64 + 1));
        }
    }
    found
}

pub(super) fn nested_product(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let has_dot_products = draft.target().has_dot_products();
    let reductions: Sources = nest.with_op(draft.graph, Op::Reduce).collect();
    reductions.iter().find_map(|&reduce| {
        let graph = &mut *draft.graph;
        Contraction::proper(graph, reduce).filter(|found| points(graph, &found.depth(graph)) >= SHORTEST)?;
        let encloses = |&&outer: &&Id| closed(graph, outer).iter().any(|&range| graph.depends_on(reduce, range));
        let outer = *reductions.iter().find(encloses)?;
        if has_dot_products && BlockSum::of(graph, outer).is_some() {
            return None;
        }
        let mask = Masked::of(graph, graph.sources(outer)[0], graph.fold_op(outer)?).conditions;
        let gate = conjunction(graph, mask);
        let value = narrowed(graph, nest, reduce);
        let digits = digits(graph, reduce, &Facts::under(graph, gate));
        let pairs: Vec<(Id, Id)> = digits.iter().map(|&(digit, values)| (digit, draft.range(values))).collect();
        let graph = &mut *draft.graph;
        let by_digits = graph.replace(value, &pairs);
        let is_smaller = points(graph, graph.open_ranges(by_digits)) <= points(graph, graph.open_ranges(value));
        let table_value = if is_smaller { by_digits } else { value };
        let read_at = |range: Id| pairs.iter().find(|pair| pair.1 == range).map_or(range, |pair| pair.0);
        let found = Contraction::under(graph, table_value).next()?;
        let mut ranges = Sources::from_slice(graph.open_ranges(table_value));
        let sides = [0, 1].map(|side| found.own_ranges(graph, side, &ranges));
        let are_uniform = ranges.iter().all(|&range| is_uniform(graph, range));
        let is_matrix = sides.iter().all(|side| points(graph, side) >= NARROWEST);
        // The reader's lanes will run along its long folds, or else along its rows.
        let long = closed(graph, outer).into_iter().filter(|&range| extent(graph, range) >= 64).rev();
        let rows = nest.ranges.iter().copied().filter(|&range| stride(graph, nest.store, range) == Some(1));
        let lanes = long.chain(rows).find(|&range| graph.depends_on(value, range));
        let length = |side: &Sources| {
            let own = side.iter().filter(|&&range| lanes.is_some_and(|lanes| graph.depends_on(read_at(range), lanes)));
            own.map(|&range| extent(graph, range)).max()
        };
        let last = usize::from(length(&sides[1]) >= length(&sides[0]));
        ranges.sort_by_key(|range| {
            let side = sides.iter().position(|side| side.contains(range));
            (side.map(|side| side == last), std::cmp::Reverse(read_stride(graph, found.product, *range)))
        });
        (are_uniform && is_matrix && found.size(graph) > 8 * draft.launch_cost()).then_some(())?;
        let (table, fill) = draft.tabulate(table_value, &ranges)?;
        let load = table.at(draft.graph, &ranges.into_iter().map(read_at).collect::<Sources>());
        Some(vec![fill, draft.with(nest, value, load)])
    })
}

pub(super) fn repeated_reduction(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| {
        let graph = &*draft.graph;
        let (ranges, missing): (Sources, Sources) =
            nest.ranges.iter().copied().partition(|&range| graph.depends_on(reduce, range));
        let depth = points(graph, &closed(graph, reduce));
        let wasted =
            points(graph, &ranges).saturating_mul(points(graph, &missing).saturating_sub(1)).saturating_mul(depth);
        let are_uniform = ranges.iter().chain(&closed(graph, reduce)).all(|&range| is_uniform(graph, range));
        (depth >= SHORTEST && wasted > 4 * draft.launch_cost() && are_uniform).then_some(())?;
        let (table, fill) = draft.tabulate(reduce, &ranges)?;
        let load = table.at(draft.graph, &ranges);
        Some(vec![fill, draft.with(nest, reduce, load)])
    })
}
