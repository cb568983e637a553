//! Long float sums in blocks. One accumulator's error grows with the number of its terms, and that of a sum of sums only
//! with the number in each. This follows the schedule, so it holds under tuned and hand-written ones too.

use super::analysis::{Contraction, closed, count, extent, fixed_count, kind, minimum, points};
use super::loops::substitute;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources};

/// The terms that one accumulator takes. For a register tile of products, ending a block costs more.
const BLOCK: u64 = 256;
const BLOCK_OF_PRODUCTS: u64 = 1024;

pub(super) fn in_blocks(graph: &mut Graph, body: Id) -> Id {
    if !graph.may_have(&[Op::Reduce]) {
        return body;
    }
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            (graph.is_sum(node) && graph.dtype(node).is_float()).then(|| blocked(graph, node)).flatten().unwrap_or(node)
        },
    )
}

fn blocked(graph: &mut Graph, sum: Id) -> Option<Id> {
    let (dtype, term) = (graph.dtype(sum), graph.sources(sum)[0]);
    // Each lane and each unrolled copy has an accumulator of its own.
    let (copies, mut loops): (Sources, Sources) = closed(graph, sum)
        .into_iter()
        .partition(|&range| matches!(kind(graph, range), AxisKind::Vector | AxisKind::Unroll));
    let is_plain = loops.iter().all(|&range| matches!(kind(graph, range), AxisKind::Loop | AxisKind::Serial));
    let block = if Contraction::of(graph, sum).is_some() { BLOCK_OF_PRODUCTS } else { BLOCK };
    let is_half = dtype.scalar().bytes() < 4;
    if !is_plain || (points(graph, &loops) <= block && !is_half) {
        return None;
    }
    let (mut total, mut inside) = (if is_half { graph.cast(term, DType::F32) } else { term }, Sources::new());
    while let Some(range) = loops.pop() {
        let room = block / points(graph, &inside).max(1);
        if extent(graph, range) <= room {
            inside.insert(0, range);
            continue;
        }
        total = graph.reduce(Op::Add, total, &inside);
        let mut blocks = range;
        // The loops inside may be most of a block already, and then a short split would only add a ragged loop.
        if room >= 4 {
            let (outer, inner, position) = split(graph, range, room);
            let moved = substitute(graph, total, &[(range, position)])?;
            let ranges: Sources = [inner].into_iter().chain(closed(graph, moved)).collect();
            (total, blocks) = (graph.reduce(Op::Add, graph.sources(moved)[0], &ranges), outer);
        }
        inside.clear();
        loops.push(blocks);
    }
    inside.extend(copies);
    let total = graph.reduce(Op::Add, total, &inside);
    Some(graph.cast(total, dtype))
}

/// The range over blocks of at most `most` points, the range within one, and the position that they stand for.
fn split(graph: &mut Graph, range: Id, most: u64) -> (Id, Id, Id) {
    let (total, most) = (count(graph, range), most as i64);
    let even = fixed_count(graph, range).and_then(|total| (2.max(most / 4)..=most).rfind(|size| total % size == 0));
    let size = even.unwrap_or(most);
    // This rounds up without passing the greatest index.
    let last = graph.apply_int(Op::Max, total, 0);
    let last = graph.apply_int(Op::Add, last, -1);
    let last = graph.apply_int(Op::FloorDiv, last, size);
    let blocks = graph.apply_int(Op::Add, last, 1);
    let blocks = graph.bounds(blocks).value().map_or(blocks, |blocks| graph.index(blocks as i64));
    let outer = graph.range(blocks, AxisKind::Loop);
    let (first, mut length) = (graph.apply_int(Op::Mul, outer, size), graph.index(size));
    if even.is_none() {
        let left = graph.apply(Op::Sub, &[total, first]);
        length = minimum(graph, length, left);
    }
    let inner = graph.range(length, AxisKind::Loop);
    (outer, inner, graph.apply(Op::Add, &[first, inner]))
}
