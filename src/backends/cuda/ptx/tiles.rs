//! What the rules ask about tiles. All of it is read off their layouts.

use super::select::Facts;
use crate::lower::Warps;
use crate::rewrite::{Helpers, Match};
use crate::uop::{Arg, DType, Graph, Id, Layout, Op, Sources, Space, TensorMap};

/// The bytes in a line of a panel, and along the depth of one instruction.
const LINE: u64 = 128;
const STEP: u64 = 32;

fn sides(graph: &Graph, tile: Id) -> [u64; 2] {
    graph.layout(tile).map_or([0; 2], Layout::sides)
}

fn bytes(graph: &Graph, tile: Id) -> u64 {
    graph.dtype(tile).bytes() as u64
}

/// Whether a panel's lines run across the depth.
fn lies_across(graph: &Graph, tile: Id) -> bool {
    graph.layout(tile).is_some_and(|layout| layout.rows.first() == Some(&1))
}

/// A product that first loads one of its factors into the registers that `mma.sync` takes it from.
fn from_fragments(found: &mut Match<Facts>, product: Id, factor: Id) -> Option<Id> {
    let (graph, warps) = (&mut *found.graph, (found.context.items / Warps::ITEMS).max(1).ilog2());
    let (word, is_left) = (4 / bytes(graph, factor) as u32, graph.sources(product)[1] == factor);
    // An item has four words: of two rows and two parts of the depth.
    let (own, [eighth_row, far_depth]) = (4 * word, if is_left { [word, 2 * word] } else { [2 * word, word] });
    let warps: Vec<u32> = (0..warps).map(|bit| (32 * own) << bit).collect();
    let (more_rows, copies) = if is_left { (&warps[..], &[][..]) } else { (&[][..], &warps[..]) };
    let columns: Vec<u32> = (0..word.ilog2()).map(|bit| 1 << bit).chain([own, 2 * own, far_depth]).collect();
    let layout = Layout::new(&[&[4 * own, 8 * own, 16 * own, eighth_row], more_rows].concat(), &columns, copies);
    let (scope, zero) = (Sources::from_slice(graph.open_ranges(product)), graph.index(0));
    let registers = graph.local_in(Some(Space::Registers), graph.dtype(factor), own.into(), &scope);
    let fragments = graph.tile(registers, zero, layout);
    let steps = [
        graph.apply(Op::TileCopy, &[fragments, factor]),
        graph.with_source(product, if is_left { 1 } else { 2 }, fragments),
    ];
    Some(graph.apply(Op::Group, &steps))
}

/// Where in its panel the line starts that an item names for `ldmatrix`: line `item % 8` of the block of word `item / 8`.
fn line_of(graph: &mut Graph, copy: Id, item: Id) -> Option<Id> {
    let &[to, from] = graph.sources(copy) else { return None };
    let (fragments, panel, word) = (graph.layout(to)?, graph.layout(from)?, 4 / bytes(graph, to) as u32);
    let lines = if lies_across(graph, from) { [1, 4 * word, 8 * word] } else { [16 * word, 32 * word, 64 * word] };
    let warps = fragments.bases().filter(|&base| base >= 128 * word);
    let position =
        |base: u32| Some(fragments.coordinates(base)).map_or(0, |[row, column]| panel.position(row, column) as u32);
    let bases: Vec<u32> = lines.into_iter().chain([word, 2 * word]).chain(warps).map(position).collect();
    let (flip, moving) =
        (graph.const_bits(graph.sources(from)[2])? as u32, bases.iter().fold(0, |all, base| all | base));
    let line = graph.flipped(&[(item, &bases)]);
    let line = graph.apply_int(Op::Xor, line, flip & moving);
    Some(graph.apply_int(Op::Add, line, flip & !moving))
}

/// The position of a box's tensor map among the kernel's.
fn tensor_map(found: &mut Match<Facts>, to: Id, from: Id) -> Option<Id> {
    let (graph, facts) = (&mut *found.graph, &mut *found.context);
    let (Arg::Matrix(matrix), size, param) = (graph.arg(from), bytes(graph, from), graph.storage(from)) else {
        return None;
    };
    let extents = [matrix.columns * size / 16, matrix.rows, graph.size(param) * size / 16];
    let (map, maps) = (
        TensorMap::new(facts.accesses.align(param)?, extents, matrix.pitch * size, sides(graph, to)[0]),
        &mut facts.needs.tensor_maps,
    );
    maps.extend((!maps.contains(&map)).then_some(map));
    maps.iter().position(|known| *known == map).map(|position| graph.index(position as i64))
}

pub(super) fn helpers() -> Helpers<Facts> {
    let halves = [("top", 0, false), ("bottom", 0, true), ("left", 1, false), ("right", 1, true)];
    let half = |helpers: Helpers<Facts>, (name, axis, is_second)| {
        helpers.with_function(name, move |found, nodes| found.graph.half_tile(nodes[0], axis, is_second))
    };
    let word = |value: fn(&Graph, Id) -> u64| {
        move |found: &mut Match<Facts>, nodes: &[Id]| Some(found.graph.int(DType::I32, value(found.graph, nodes[0])))
    };
    (halves.into_iter().fold(Helpers::new(), half))
        .with_function("from_fragments", |found, nodes| from_fragments(found, nodes[0], nodes[1]))
        .with_function("line_of", |found, nodes| line_of(found.graph, nodes[0], nodes[1]))
        .with_function("map_number", |found, nodes| tensor_map(found, nodes[0], nodes[1]))
        .with_function("moved_right", |found, nodes| {
            let column = found.graph.apply_int(
                Op::Add,
                found.graph.sources(nodes[0])[3],
                sides(found.graph, nodes[1])[1].next_power_of_two() / 2,
            );
            Some(found.graph.with_source(nodes[0], 3, column))
        })
        .with_function("is_across", word(|graph, tile| lies_across(graph, tile).into()))
        // From one block of 64 rows to the next.
        .with_function(
            "block_bytes",
            word(|graph, tile| {
                graph
                    .layout(tile)
                    .and_then(|layout| layout.rows.get(6))
                    .map_or(64 * LINE, |&base| u64::from(base) * bytes(graph, tile))
            }),
        )
        .with_function(
            "copied_bytes",
            word(|graph, batch| {
                let tiles = graph.writers(batch).into_iter().map(|copy| graph.sources(copy)[0]);
                tiles.map(|tile| sides(graph, tile).iter().product::<u64>() * bytes(graph, tile)).sum()
            }),
        )
        .with_predicate("lies_across", |graph, _, nodes| lies_across(graph, nodes[0]))
        .with_predicate("is_past_a_line", |graph, _, nodes| sides(graph, nodes[0])[1] * bytes(graph, nodes[0]) > LINE)
        .with_predicate("is_past_a_step", |graph, _, nodes| sides(graph, nodes[0])[1] * bytes(graph, nodes[0]) > STEP)
        .with_predicate("is_past_a_load", |graph, _, nodes| {
            sides(graph, nodes[0])[0] > if graph.space(nodes[0]) == Some(Space::Registers) { 8 } else { 16 }
        })
        .with_predicate("uses_wgmma", |_, facts, _| facts.uses_wgmma)
        .with_predicate("has_one_warp_group", |_, facts, _| facts.items <= 4 * Warps::ITEMS)
}
