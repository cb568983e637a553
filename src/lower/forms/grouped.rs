//! Rows that each pick their matrix by an index, as in a mixture of experts. They are sorted into blocks of one matrix
//! each, so that the product has tiles and reads each matrix about once.

use super::{Draft, own_reductions};
use crate::lower::analysis::{
    Contraction, Linear, LoopNest, Masked, by_stride, extent, fixed_count, is_uniform, loads_under, points,
    reads_memory,
};
use crate::lower::loops::{row_major, substitute};
use crate::uop::{Bounds, DType, Graph, Id, Op, Scalar, Sources};

/// Elements of a matrix that are worth sorting for.
const SMALLEST_MATRIX: u64 = 1 << 14;

/// The index by which a factor picks among matrices, and their number. For any other value the factor is as for that number.
fn choice(graph: &mut Graph, factor: Id) -> Option<(Id, u64)> {
    let loads: Sources = loads_under(graph, factor).collect();
    let mut terms = loads.iter().flat_map(|&load| Linear::of(graph, graph.sources(load)[1]).terms);
    let (key, _) =
        terms.find(|&(term, _)| reads_memory(graph, term) && graph.bounds(term).within(Bounds::of(Scalar::I32)))?;
    let (mut matrices, mut zeros) = (0, Vec::new());
    for load in loads {
        let index = Linear::exact(graph, graph.sources(load)[1])?;
        if let step @ 1.. = index.coefficient(key) {
            index.without(key).bounds(graph).within(Bounds::new(0, (step - 1).into())).then_some(())?;
            matrices = matrices.max(graph.size(graph.sources(load)[0]).div_ceil(step as u64));
            zeros.push((load, graph.constant(graph.dtype(load), 0)));
        }
    }
    let rest = graph.replace(factor, &zeros);
    (!graph.postorder(rest).contains(&key)).then_some((key, matrices))
}

/// The sum of a value over the points of a range that lie below `end`.
fn sum_below(graph: &mut Graph, value: Id, range: Id, end: Id) -> Id {
    let conditions = Sources::from_slice(&[graph.apply(Op::Lt, &[range, end])]);
    let term = Masked { conditions, value }.build(graph, Op::Add);
    graph.reduce(Op::Add, term, &[range])
}

pub(super) fn group_rows(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| {
        let found = Contraction::proper(draft.graph, reduce).filter(|found| found.mask.is_none())?;
        (0..2).find_map(|side| grouped(draft, nest, found, side))
    })
}

fn grouped(draft: &mut Draft<'_>, nest: &LoopNest, found: Contraction, side: usize) -> Option<Vec<Id>> {
    let (graph, [matrix, vector]) = (&mut *draft.graph, [found.factors[side], found.factors[1 - side]]);
    let columns = by_stride(graph, nest.store, &found.own_ranges(graph, side, &nest.ranges));
    let depth = found.depth(graph);
    (points(graph, &columns) >= 8 && points(graph, &columns).saturating_mul(points(graph, &depth)) >= SMALLEST_MATRIX)
        .then_some(())?;
    let (key, matrices) = choice(graph, matrix)?;
    let rows: Sources = nest
        .ranges
        .iter()
        .copied()
        .filter(|&range| graph.depends_on(found.reduce, range) && !columns.contains(&range))
        .collect();
    let total = points(graph, &rows);
    let is_box =
        rows.iter().all(|&row| fixed_count(graph, row).is_some()) && depth.iter().all(|&own| is_uniform(graph, own));
    // Rows that share a key already have their tiles.
    let is_apart = graph.open_ranges(key).iter().all(|range| rows.contains(range))
        && total < 4 * points(graph, graph.open_ranges(key));
    (is_box && is_apart && total >= 4 * matrices && total.saturating_mul(matrices) < 1 << 26).then_some(())?;
    let block = (1 << (total / matrices).ilog2()).clamp(if draft.has_work_groups() { 16 } else { 4 }, 128);
    let blocks = total / block + matrices + 1;
    let [row, end, group, earlier, number, within] =
        [total, total + 1, matrices + 1, matrices + 1, blocks, block].map(|count| draft.range(count));

    let graph = &mut *draft.graph;
    let picked = graph.cast(number, DType::INDEX);
    let by_block = graph.replace(matrix, &[(key, picked)]);
    rows.iter().all(|&own| !graph.depends_on(by_block, own)).then_some(())?;
    let [before, past] = [-1, matrices as i64].map(|edge| graph.index(edge));
    let tests = [[before, key], [key, past]].map(|sides| graph.apply(Op::Lt, &sides));
    let is_inside = graph.apply(Op::And, &tests);
    let own = graph.apply(Op::Where, &[is_inside, key, past]);
    let own = graph.cast(own, DType::I32);
    let (mut keys, keying) = draft.tabulate(own, &rows)?;
    keys.extents = vec![total];

    // How many rows before each have each key, and the first block of each key.
    let graph = &mut *draft.graph;
    let (own, wanted) = (keys.at(graph, &[row]), graph.cast(group, DType::I32));
    let is_same = graph.apply(Op::Eq, &[own, wanted]);
    let is_same = graph.cast(is_same, DType::I32);
    let rank = sum_below(graph, is_same, row, end);
    let (ranks, ranking) = draft.tabulate(rank, &[group, end])?;
    let graph = &mut *draft.graph;
    let all = graph.index(total as i64);
    let size = ranks.at(graph, &[earlier, all]);
    let size = graph.apply_int(Op::Add, size, block - 1);
    let size = graph.apply_int(Op::FloorDiv, size, block);
    let first = sum_below(graph, size, earlier, group);
    let (firsts, starting) = draft.tabulate(first, &[group])?;

    // The place of each row, and the key of each block.
    let graph = &mut *draft.graph;
    let own = graph.cast(own, DType::INDEX);
    let [first, rank] = [firsts.at(graph, &[own]), ranks.at(graph, &[own, row])];
    let first = graph.apply_int(Op::Mul, first, block);
    let place = graph.apply(Op::Add, &[first, rank]);
    let (places, placing) = draft.tabulate(place, &[row])?;
    let graph = &mut *draft.graph;
    let (first, own) = (firsts.at(graph, &[group]), graph.cast(number, DType::I32));
    let is_later = graph.apply(Op::Lt, &[own, first]);
    let is_later = graph.cast(is_later, DType::I32);
    let later = graph.reduce(Op::Add, is_later, &[group]);
    let last = graph.int(DType::I32, matrices);
    let owner = graph.apply(Op::Sub, &[last, later]);
    let (owners, owning) = draft.tabulate(owner, &[number])?;

    // The rows in their places, and their product block by block.
    let graph = &mut *draft.graph;
    let position = row_major(graph, &rows.iter().map(|&own| (own, extent(graph, own))).collect::<Vec<_>>());
    let place = places.at(graph, &[position]);
    let place = graph.cast(place, DType::INDEX);
    let stored = graph.sources(vector).first().copied().filter(|_| graph.op(vector) == Op::Cast).unwrap_or(vector);
    let (zero, slot) = (graph.constant(graph.dtype(stored), 0), row_major(graph, &[(number, blocks), (within, block)]));
    let any = draft.range(blocks * block);
    let (sorted, clearing) = draft.tabulate(zero, &[&[any], &depth[..]].concat())?;
    let graph = &mut *draft.graph;
    let index = sorted.index(graph, &[&[place], &depth[..]].concat());
    let store = graph.apply(Op::Store, &[sorted.param, index, stored]);
    let sorting = graph.end(store, &[&rows[..], &depth].concat());
    let (owner, left) = (owners.at(graph, &[number]), sorted.at(graph, &[&[slot], &depth[..]].concat()));
    let (owner, left) = (graph.cast(owner, DType::INDEX), graph.cast(left, graph.dtype(vector)));
    let right = substitute(graph, by_block, &[(number, owner)])?;
    let product = graph.apply(Op::Mul, &[left, right]);
    let sum = graph.with_source(found.reduce, 0, product);
    let (mut results, multiplying) = draft.tabulate(sum, &[&[number, within], &columns[..]].concat())?;
    results.extents.splice(..2, [blocks * block]);
    let value = results.at(draft.graph, &[&[place], &columns[..]].concat());
    let rest = draft.with(nest, found.reduce, value);
    Some(vec![keying, ranking, starting, placing, owning, clearing, sorting, multiplying, rest])
}
