//! A fold that reads a small operand across its rows again and again, as pairwise distances do. A copy of it with the
//! results' innermost axis innermost gives contiguous lanes. Products need none, as their tiles pack what they read.

use super::{Draft, own_reductions};
use crate::lower::analysis::{
    BlockSum, Contraction, LoopNest, closed, extent, is_uniform, loads_under, points, stride,
};
use crate::uop::{Id, Sources};

/// Reads of each element that repay a copy.
const REUSE: u64 = 16;
/// Results that fill a vector.
const SHORTEST_ROW: u64 = 8;

pub(super) fn turned_operand(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let graph = &*draft.graph;
    let is_row = |&range: &Id| stride(graph, nest.store, range) == Some(1) && extent(graph, range) >= SHORTEST_ROW;
    let row = nest.ranges.iter().copied().find(is_row)?;
    let is_product = |&reduce: &Id| {
        Contraction::proper(graph, reduce).is_some_and(|found| found.has_reuse(graph))
            || BlockSum::of(graph, reduce).is_some()
    };
    let load = own_reductions(graph, nest).into_iter().filter(|reduce| !is_product(reduce)).find_map(|reduce| {
        let (summed, terms) = (closed(graph, reduce), points(graph, graph.open_ranges(graph.sources(reduce)[0])));
        loads_under(graph, reduce).filter(|_| terms > 8 * draft.launch_cost()).find(|&load| {
            let own = graph.open_ranges(load);
            stride(graph, load, row).is_some_and(|step| step.unsigned_abs() > 2)
                && summed.iter().any(|range| own.contains(range))
                && own.iter().all(|&range| is_uniform(graph, range))
                && points(graph, own) <= (terms / REUSE).min(graph.size(graph.sources(load)[0]))
        })
    })?;
    let mut ranges = Sources::from_slice(graph.open_ranges(load));
    ranges.sort_by_key(|&range| (range == row, !nest.ranges.contains(&range)));
    let (table, fill) = draft.tabulate(load, &ranges)?;
    let turned = table.at(draft.graph, &ranges);
    Some(vec![fill, draft.with(nest, load, turned)])
}
