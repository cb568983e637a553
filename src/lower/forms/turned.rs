//! A fold that reads a small operand across its rows again and again, as pairwise distances do. A copy of it with the
//! results' innermost axis innermost gives contiguous lanes. Products need none, as their tiles pack what they read.

use super::{Draft, own_reductions};
use crate::lower::analysis::{
    BlockSum, Contraction, Facts, Linear, LoopNest, closed, extent, fixed_count, is_uniform, loads_under, points,
    stride,
};
use crate::lower::loops::row_major;
use crate::lower::symbolic::also_gated;
use crate::uop::{Id, Op, Sources};

/// Reads of each element that repay a copy.
const REUSE: u64 = 16;
/// Results that fill a vector.
const SHORTEST_ROW: u64 = 8;
/// The elements of an image for each result of a window over it.
const MOST_READ: u64 = 16;

/// The range along which a nest stores, and its reductions that are no products.
fn row_and_folds(draft: &Draft<'_>, nest: &LoopNest) -> Option<(Id, Sources)> {
    let graph = &*draft.graph;
    // A GPU's tiles need both sides of a matrix, which a depthwise convolution lacks.
    let has_tiles = |found: Contraction| match draft.has_work_groups() {
        true => (0..2).all(|side| !found.own_ranges(graph, side, &nest.ranges).is_empty()),
        false => found.has_reuse(graph),
    };
    let is_row = |&range: &Id| stride(graph, nest.store, range) == Some(1) && extent(graph, range) >= SHORTEST_ROW;
    let is_product =
        |reduce: Id| Contraction::proper(graph, reduce).is_some_and(has_tiles) || BlockSum::of(graph, reduce).is_some();
    let row = nest.ranges.iter().copied().find(is_row)?;
    Some((row, own_reductions(graph, nest).into_iter().filter(|&reduce| !is_product(reduce)).collect()))
}

/// On a GPU, a window over an image with its channels last, whose results have theirs first, reads a copy like those.
pub(super) fn turned_image(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let (graph, results) = (&*draft.graph, points(draft.graph, &nest.ranges));
    (draft.has_work_groups() && results > 2 * draft.launch_cost()).then_some(())?;
    let (row, folds) = row_and_folds(draft, nest)?;
    let (load, channel, pixel) = folds.into_iter().flat_map(|reduce| loads_under(graph, reduce)).find_map(|load| {
        let index = Linear::exact(graph, graph.sources(load)[1])?;
        let channel = nest.ranges.iter().copied().find(|&range| index.stride(graph, range) == Some(1))?;
        let (channels, size) = (fixed_count(graph, channel)?, graph.size(graph.sources(load)[0]));
        let (pixel, rest) = index.without(channel).split(channels);
        let is_window = size <= MOST_READ * results && nest.ranges.iter().all(|&range| graph.depends_on(load, range));
        let is_window = is_window && graph.open_ranges(load).len() > nest.ranges.len();
        let is_image =
            channels as u64 >= SHORTEST_ROW && size.is_multiple_of(channels as u64) && rest == Linear::default();
        (is_window && is_image && channel != row).then_some((load, channel, pixel))
    })?;
    let (image, channels) = (graph.sources(load)[0], extent(graph, channel));
    let (pixels, facts) = (graph.size(image) / channels, Facts::under(graph, graph.gate(load)));
    // A pixel outside the image would now be one of another channel.
    (facts.proves(graph, &pixel) && facts.proves_at_most(graph, &pixel, pixels as i64 - 1)).then_some(())?;
    let ranges = [channels, pixels].map(|count| draft.range(count));
    let index = row_major(draft.graph, &[(ranges[1], pixels), (ranges[0], channels)]);
    let element = draft.graph.apply(Op::Load, &[image, index]);
    let (table, fill) = draft.tabulate(element, &ranges)?;
    let graph = &mut *draft.graph;
    let (pixel, gate) = (pixel.index(graph), graph.gate(load));
    let turned = table.at(graph, &[channel, pixel]);
    let turned = gate.map_or(turned, |gate| also_gated(graph, turned, gate));
    Some(vec![fill, draft.with(nest, load, turned)])
}

pub(super) fn turned_operand(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let graph = &*draft.graph;
    let (row, folds) = row_and_folds(draft, nest)?;
    let load = folds.into_iter().find_map(|reduce| {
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
