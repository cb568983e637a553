//! Group nodes as plain loops over plain locals, which every target has.

use smallvec::SmallVec;

use super::item_of;
use crate::lower::analysis::conjunction;
use crate::uop::{Arg, AxisKind, DType, Engine, Graph, Id, Layout, Op, Sources, Space, scalar};

/// What stays as it is.
#[derive(Clone, Debug)]
pub(crate) struct Kept {
    /// Barriers, and the shared locals that they order.
    pub barriers: bool,
    /// Registers, shuffles and products.
    pub registers: bool,
    pub engines: SmallVec<[Engine; 3]>,
    /// The most points of an item loop.
    pub items: u64,
}

/// The body without what is not kept. New accesses are inside their memory wherever the tiles were.
pub(crate) fn without(graph: &mut Graph, body: Id, kept: &Kept) -> Id {
    let mut kept = kept.clone();
    let order = graph.postorder(body);
    // A box brings an order of its own, so without it all barriers are placed anew.
    let has_boxes = order.iter().any(|&id| *graph.arg(id) == Arg::Engine(Engine::Box));
    if !kept.barriers || (has_boxes && !kept.engines.contains(&Engine::Box)) {
        (kept.barriers, kept.engines) = (false, SmallVec::new());
    }
    let is_lacking = |graph: &Graph, id: Id| match (graph.op(id), graph.arg(id)) {
        (_, Arg::Engine(engine)) => !kept.engines.contains(engine),
        (Op::Barrier, _) | (_, Arg::Placed { space: Space::Shared, .. }) => !kept.barriers,
        (Op::Mma | Op::Shuffle, _) | (_, Arg::Placed { .. }) => !kept.registers,
        (op, _) => op == Op::TileCopy && !kept.engines.contains(&Engine::Box),
    };
    let Some(oldest) = order.into_iter().filter(|&id| is_lacking(graph, id)).min() else { return body };
    let rebuild = |graph: &mut Graph, id: Id, sources: &[Id]| match graph.op(id) {
        Op::Load | Op::Store | Op::Shuffle
            if !kept.registers && graph.space(graph.sources(id)[0]) == Some(Space::Registers) =>
        {
            in_own_part(graph, id, sources)
        }
        _ if !is_lacking(graph, id) => graph.with_sources(id, sources),
        Op::Local => {
            let parts = if graph.space(id) == Some(Space::Registers) { kept.items } else { 1 };
            let arg = Arg::local(graph.slot(id).unwrap_or(0), graph.size(id).saturating_mul(parts), None);
            graph.node(Op::Local, graph.dtype(id), sources, arg)
        }
        Op::Async => sources[0],
        Op::TileCopy => copy(graph, [sources[0], sources[1]], kept.items),
        Op::Mma => multiply(graph, sources, kept.items),
        op => graph.apply(Op::Order, &sources[usize::from(op == Op::Wait)..]),
    };
    graph.transform(body, |_, id| id >= oldest, rebuild)
}

/// An access to registers, in a local that has a part for each item.
fn in_own_part(graph: &mut Graph, access: Id, sources: &[Id]) -> Id {
    let (mut sources, size) = (Sources::from_slice(sources), graph.size(graph.sources(access)[0]));
    let (mut item, is_shuffle) = (item_of(graph, sources[0]).unwrap_or(sources[1]), graph.op(access) == Op::Shuffle);
    if is_shuffle {
        item = graph.apply(Op::Xor, &[item, sources.remove(2)]);
    }
    let first = if size == 1 { item } else { graph.apply_int(Op::Mul, item, size) };
    let first = graph.splat(first, graph.dtype(sources[1]).lanes());
    sources[1] =
        if graph.const_bits(sources[1]) == Some(0) { first } else { graph.apply(Op::Add, &[first, sources[1]]) };
    graph.node(if is_shuffle { Op::Load } else { graph.op(access) }, graph.dtype(access), &sources, Arg::None)
}

fn sides(graph: &Graph, tile: Id) -> [u64; 2] {
    graph.layout(tile).map_or([1; 2], Layout::sides)
}

/// The memory, the index and any gate of an element of a tile or a box.
fn element(graph: &mut Graph, view: Id, [row, column, copy]: [Id; 3]) -> Sources {
    let sources = Sources::from_slice(graph.sources(view));
    let (position, gate) = match graph.arg(view).clone() {
        Arg::Layout(layout) => {
            let position = graph.flipped(&[(row, &layout.rows), (column, &layout.columns), (copy, &layout.copies)]);
            (graph.apply(Op::Xor, &[position, sources[2]]), None)
        }
        Arg::Matrix(matrix) => {
            let [row, column] = [[sources[2], row], [sources[3], column]].map(|parts| graph.apply(Op::Add, &parts));
            let is_below = |(at, side): (Id, u64)| {
                let at = graph.cast(at, DType::U64);
                graph.apply_int(Op::Lt, at, side)
            };
            let (inside, line) = (
                [(row, matrix.rows), (column, matrix.columns)].map(is_below),
                graph.apply_int(Op::Mul, row, matrix.pitch),
            );
            (graph.apply(Op::Add, &[line, column]), conjunction(graph, inside))
        }
        _ => (sources[1], None),
    };
    [sources[0], graph.apply(Op::Add, &[sources[1], position])].into_iter().chain(gate).collect()
}

/// Has the items store what `value` makes of each row and column, in every copy of a tile's elements.
fn fill(graph: &mut Graph, tile: Id, items: u64, value: impl FnOnce(&mut Graph, [Id; 3]) -> Id) -> Id {
    let ([rows, columns], copies) =
        (sides(graph, tile), graph.layout(tile).map_or(1, |layout| 1 << layout.copies.len()));
    let items = (1 << items.ilog2()).min(1 << (rows * columns * copies).trailing_zeros());
    let [item, turn] =
        [(items, AxisKind::Item), (rows * columns * copies / items, AxisKind::Loop)].map(|(count, kind)| {
            let count = graph.index(count as i64);
            graph.range(count, kind)
        });
    let point = graph.apply_int(Op::Mul, turn, items);
    let point = graph.apply(Op::Add, &[point, item]);
    let point = [(columns, rows), (1, columns), (rows * columns, copies)].map(|(stride, side)| {
        let coordinate = graph.apply_int(Op::FloorDiv, point, stride);
        graph.apply_int(Op::FloorMod, coordinate, side)
    });
    let (mut sources, value) = (element(graph, tile, point), value(graph, point));
    sources.push(value);
    let store = graph.apply(Op::Store, &sources);
    graph.end(store, &[item, turn])
}

fn read(graph: &mut Graph, view: Id, [row, column]: [Id; 2]) -> Id {
    let first = graph.index(0);
    let sources = element(graph, view, [row, column, first]);
    graph.apply(Op::Load, &sources)
}

fn copy(graph: &mut Graph, [to, from]: [Id; 2], items: u64) -> Id {
    fill(graph, to, items, |graph, [row, column, _]| read(graph, from, [row, column]))
}

fn multiply(graph: &mut Graph, sources: &[Id], items: u64) -> Id {
    fill(graph, sources[0], items, |graph, [row, column, copy]| {
        let depth = graph.index(sides(graph, sources[1])[1] as i64);
        let (deep, dtype) = (graph.range(depth, AxisKind::Loop), graph.dtype(sources[0]));
        let factors =
            [(sources[1], row), (sources[2], column)].map(|(tile, own)| match read(graph, tile, [own, deep]) {
                factor if graph.dtype(factor) == DType::F32 => {
                    let bits = graph.bitcast(factor, DType::U32);
                    let kept = graph.apply_int(Op::And, bits, scalar::TF32_BITS);
                    graph.bitcast(kept, DType::F32)
                }
                factor => graph.cast(factor, dtype),
            });
        let term = graph.apply(Op::Mul, &factors);
        let sum = graph.reduce(Op::Add, term, &[deep]);
        if graph.const_bits(sources[3]) == Some(0) {
            return sum;
        }
        let earlier = element(graph, sources[0], [row, column, copy]);
        let earlier = graph.apply(Op::Load, &earlier);
        graph.apply(Op::Add, &[earlier, sum])
    })
}
