//! Builds the kernel of a group of calls that are fused by rows.

use super::rows::Group;
use super::shape::{Layout, Shape};
use crate::lower::analysis::{Contraction, count, extent, points};
use crate::lower::calls::{Slots, move_slots};
use crate::lower::loops::{fresh_copy, row_major, substitute};
use crate::uop::{AxisKind, Graph, Id, IdMap, Op, Sources};

/// The last of the kernels, reading locals that the others fill for each of its rows.
pub(super) fn staged(graph: &mut Graph, kernels: &[(Id, Slots)], group: &Group) -> Option<Id> {
    let copies: Vec<(Id, Shape)> = (kernels.iter())
        .map(|(body, slots)| {
            let copy = fresh_copy(graph, *body);
            let copy = move_slots(graph, copy, |slot| slots[slot as usize]);
            (copy, Shape::of(graph, copy))
        })
        .collect();
    let outer = &copies.last()?.1.nest.as_ref()?.ranges;
    let rows: Sources = group.rows.iter().map(|&row| outer[row]).collect();
    // For each param that is gone: its producer's layout, the digits that are not rows, and the filled local.
    let mut locals: IdMap<(&Layout, Vec<usize>, Id)> = IdMap::default();
    for (position, ((_, shape), alignment)) in copies.iter().zip(group.members.values()).enumerate() {
        let nest = shape.nest.as_ref()?;
        let mut is_lost = false;
        let store = graph.transform(
            nest.store,
            |_, _| true,
            |graph, id, sources| {
                let node = graph.with_sources(id, sources);
                let Some((layout, kept, filled)) =
                    sources.first().filter(|_| graph.op(id) == Op::Load).and_then(|param| locals.get(param))
                else {
                    return node;
                };
                let Some(point) = layout.coordinates(graph, node) else {
                    is_lost = true;
                    return node;
                };
                let coordinates: Vec<(Id, u64)> =
                    kept.iter().map(|&digit| (point[digit], extent(graph, layout.digits[digit].0))).collect();
                let index = row_major(graph, &coordinates);
                graph.apply(Op::Load, &[&[*filled, index], &sources[2..]].concat())
            },
        );
        let row_of =
            |at: usize| alignment[at].filter(|row| group.rows.contains(row)).map(|row| (nest.ranges[at], outer[row]));
        let aligned: Vec<(Id, Id)> = (0..nest.ranges.len()).filter_map(row_of).collect();
        let is_own = |range: &Id| aligned.iter().all(|(aligned, _)| aligned != range);
        if is_lost {
            return None;
        } else if position + 1 == copies.len() {
            let ranges: Sources = rows.iter().copied().chain(nest.ranges.iter().copied().filter(is_own)).collect();
            let body = graph.end(store, &ranges);
            return share_costly_values(graph, body, &rows);
        }
        let layout = shape.layout.as_ref()?;
        let kept: Vec<usize> = (0..layout.digits.len()).filter(|&digit| is_own(&layout.digits[digit].0)).collect();
        let value = substitute(graph, graph.sources(store)[2], &aligned)?;
        let filled = stage(graph, value, &kept.iter().map(|&digit| layout.digits[digit].0).collect::<Sources>(), &rows);
        locals.insert(graph.sources(store)[0], (layout, kept, filled));
    }
    None
}

/// A local that holds `value` at every point of `ranges`, filled anew for each row.
fn stage(graph: &mut Graph, value: Id, ranges: &[Id], rows: &[Id]) -> Id {
    let local = graph.local(graph.dtype(value), points(graph, ranges), rows);
    let coordinates: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(graph, range))).collect();
    let index = row_major(graph, &coordinates);
    let store = graph.apply(Op::Store, &[local, index, value]);
    let fill = graph.end(store, ranges);
    graph.apply(Op::After, &[local, fill])
}

/// Stages a transcendental function that several loops compute over the same row, as a softmax does.
fn share_costly_values(graph: &mut Graph, body: Id, rows: &[Id]) -> Option<Id> {
    const LONGEST_ROW: u64 = 4096;
    let mut ranges: IdMap<Id> = IdMap::default();
    // A value over a common range, that range, and each node that is the value over a range of its own.
    let mut alike = Vec::<(Id, Id, Vec<_>)>::new();
    for id in graph.postorder(body) {
        let along: Sources = graph.open_ranges(id).iter().copied().filter(|range| !rows.contains(range)).collect();
        let (Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow, &[range]) = (graph.op(id), along.as_slice()) else { continue };
        let common = *ranges.entry(count(graph, range)).or_insert_with_key(|&count| graph.range(count, AxisKind::Loop));
        let value = substitute(graph, id, &[(range, common)])?;
        match alike.iter_mut().find(|(known, ..)| *known == value) {
            Some((.., uses)) => uses.push((id, range)),
            None => alike.push((value, common, vec![(id, range)])),
        }
    }
    let shared = alike.into_iter().find(|(_, common, uses)| uses.len() > 1 && extent(graph, *common) <= LONGEST_ROW);
    let Some((value, common, uses)) = shared else { return Some(body) };
    let filled = stage(graph, value, &[common], rows);
    let loads: Vec<(Id, Id)> =
        uses.into_iter().map(|(id, range)| (id, graph.apply(Op::Load, &[filled, range]))).collect();
    Some(graph.replace(body, &loads))
}

/// Where a factor of a product is a stage that only scales another, as a softmax's last does, the product reads that other.
/// The scale can then leave its sum, which spares a pass over the row and its local.
pub(super) fn without_scaled_rows(graph: &mut Graph, body: Id) -> Id {
    let plain_load = |graph: &Graph, id: Id| match (graph.op(id), graph.sources(id)) {
        (Op::Load, &[filled, index]) if graph.op(filled) == Op::After => Some((filled, index)),
        _ => None,
    };
    let scaled = |factor: Id| {
        let (filled, index) = plain_load(graph, factor)?;
        let &[store, range] = graph.sources(graph.sources(filled)[1]) else { return None };
        let value = graph.sources(store)[2];
        let (Op::Mul, &[a, b]) = (graph.op(value), graph.sources(value)) else { return None };
        [(a, b), (b, a)].into_iter().find_map(|(row, scale)| {
            let (earlier, _) = plain_load(graph, row).filter(|&(_, own)| own == range)?;
            (!graph.depends_on(scale, range)).then_some([factor, earlier, index, scale])
        })
    };
    let products = Contraction::under(graph, body).filter(|found| found.mask.is_none() && found.has_reuse(graph));
    let Some([factor, earlier, index, scale]) = products.flat_map(|found| found.factors).find_map(scaled) else {
        return body;
    };
    let row = graph.apply(Op::Load, &[earlier, index]);
    let product = graph.apply(Op::Mul, &[row, scale]);
    graph.replace(body, &[(factor, product)])
}
