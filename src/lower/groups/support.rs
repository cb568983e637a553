//! Whether a target can run a kernel's group nodes as they stand. Every test is exact, so what passes is safe to select.

use super::fallbacks::Kept;
use super::phases;
use super::registers::MOST_REGISTERS;
use crate::lower::analysis::{Alignments, count, extent, fixed_count, kind};
use crate::lower::{MatrixUnit, Target, Warps};
use crate::uop::{
    Access, Arg, AxisKind, Bounds, Engine, Graph, Id, IdSet, Layout, Nest, Op, Pointwise, Space, StepKind,
};

/// Batches of boxes that may be under way at once.
const MOST_BOX_BATCHES: u64 = 8;

fn is_multiple(graph: &Graph, index: Id, bytes: u64, of: u64) -> bool {
    Alignments::under(graph, index).of(index).saturating_mul(bytes) >= of
}

/// Whether a tile is lines of a panel, from a multiple of eight lines on, and inside its local.
fn is_panel(graph: &Graph, unit: &MatrixUnit, tile: Id, layout: &Layout) -> bool {
    let (&[memory, start, flip], bytes) = (graph.sources(tile), graph.dtype(tile).bytes() as u64) else { return false };
    let ([lines, length], last) = (layout.sides(), i128::from(graph.size(memory)) - i128::from(layout.span()));
    *layout == unit.panel([lines, length], bytes)
        && (lines.is_multiple_of(8) && layout.whole_sides()[1] * bytes >= unit.line_bytes)
        && (graph.space(memory) != Some(Space::Registers) && graph.const_bits(flip) == Some(0))
        && (last >= 0 && graph.bounds(start).within(Bounds::new(0, last)))
        && is_multiple(graph, start, bytes, 8 * unit.line_bytes)
}

fn are_fragments(graph: &Graph, unit: &MatrixUnit, tile: Id, items: u64) -> bool {
    let (Some(layout), sources) = (graph.layout(tile), graph.sources(tile)) else { return false };
    graph.space(tile) == Some(Space::Registers)
        && sources[1..].iter().all(|&index| graph.const_bits(index) == Some(0))
        && unit.items(layout.sides()[0]) == items
        && *layout == unit.fragments(layout.sides())
        && layout.span() == graph.size(sources[0]) * items
}

fn is_product(graph: &Graph, unit: &MatrixUnit, mma: Id, items: u64) -> bool {
    let &[results, left, right, _] = graph.sources(mma) else { return false };
    let (bytes, sides) =
        (graph.dtype(left).bytes() as u64, |tile: Id| graph.layout(tile).map_or([0; 2], Layout::sides));
    let is_factor = |tile: Id| {
        let forms = graph.layout(tile).into_iter().flat_map(|layout| [layout.clone(), layout.clone().transposed()]);
        forms.take(if bytes == 2 { 2 } else { 1 }).any(|layout| is_panel(graph, unit, tile, &layout))
    };
    [left, right].iter().all(|&factor| unit.factors.contains(&graph.dtype(factor).scalar()))
        && (unit.takes(sides(results)) && (sides(left)[1] * bytes).is_multiple_of(unit.depth_bytes))
        && are_fragments(graph, unit, results, items)
        && (is_factor(left) || (bytes == 2 && are_fragments(graph, unit, left, items)))
        && is_factor(right)
}

/// Whether the box engine can do a `tile.copy`, given that nothing writes its source.
pub(crate) fn is_box_copy(graph: &Graph, target: &Target, copy: Id) -> bool {
    let (Some(unit), &[tile, source]) = (target.matrix_unit(), graph.sources(copy)) else { return false };
    let (Some(layout), Arg::Matrix(matrix), &[param, start, row, column]) =
        (graph.layout(tile), graph.arg(source), graph.sources(source))
    else {
        return false;
    };
    let (bytes, size) = (graph.dtype(tile).bytes() as u64, graph.size(param));
    let is_small = |count: u64| (1..1 << 30).contains(&count);
    let is_within = |index: Id, most: u64| {
        graph.bounds(index).within(Bounds::new(0, most.into())) && Pointwise::of(graph, index).is_some()
    };
    let reach = matrix.rows.saturating_sub(1).saturating_mul(matrix.pitch).saturating_add(matrix.columns);
    (target.has_engine(Engine::Box) && graph.op(param) == Op::Param)
        && (is_panel(graph, unit, tile, layout) && layout.sides()[0] <= 256 && unit.line_bytes == 128)
        && (layout.sides()[1] * bytes).is_multiple_of(unit.line_bytes)
        && [matrix.rows, matrix.columns * bytes, matrix.pitch * bytes / 1024 + 1, size * bytes / 32 + 1]
            .into_iter()
            .all(is_small)
        && [matrix.columns, matrix.pitch].iter().all(|side| side * bytes % 16 == 0 && *side > 0)
        && [start, column].iter().all(|&index| is_multiple(graph, index, bytes, 16))
        && (reach <= size
            && is_within(start, size - reach)
            && is_within(row, 1 << 30)
            && is_within(column, (1 << 30) / bytes))
}

/// The range of a loop around all of a batch that runs at most once.
fn branch_of(graph: &Graph, batch: Id) -> Option<Id> {
    let statement = graph.enclosed(batch)?;
    let (Op::End, &[_, range]) = (graph.op(statement), graph.sources(statement)) else { return None };
    let is_branch = graph.bounds(count(graph, range)).within(Bounds::new(0, 1));
    (is_branch && kind(graph, range) == AxisKind::Loop).then_some(range)
}

/// Whether the batches of boxes stay few, are all waited for, and come before any other access to what they fill.
fn are_boxes_paced(graph: &Graph, nest: &Nest) -> bool {
    let (mut pending, mut loops, mut touched, mut filled) = (0, Vec::new(), IdSet::default(), IdSet::default());
    let mut copies = IdSet::default();
    for step in nest.steps() {
        let node = step.node();
        let on_boxes = *graph.arg(node) == Arg::Engine(Engine::Box);
        match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) => loops.push(pending),
            (StepKind::Close, _) => match loops.pop().filter(|&before| pending <= before) {
                Some(before) => pending = before,
                None => return false,
            },
            (StepKind::Enter, _) if on_boxes => {
                let own = graph.writers(node);
                let bytes =
                    own.iter().filter_map(|&copy| graph.layout(graph.sources(copy)[0])).map(Layout::span).sum::<u64>();
                if bytes >= 1 << 17 || !own.into_iter().all(|copy| copies.insert(copy)) {
                    return false;
                }
                pending += 1;
            }
            (_, Op::Wait) if on_boxes => pending = pending.min(graph.const_bits(graph.sources(node)[0]).unwrap_or(0)),
            (_, Op::TileCopy) => filled.extend(graph.written(node)),
            (_, Op::Load | Op::Store) if filled.contains(&graph.storage(graph.sources(node)[0])) && pending > 0 => {
                return false;
            }
            (_, Op::Load | Op::Store) => _ = touched.insert(graph.storage(graph.sources(node)[0])),
            _ => {}
        }
        if pending > MOST_BOX_BATCHES || (graph.op(node) == Op::TileCopy && !touched.is_disjoint(&filled)) {
            return false;
        }
    }
    pending == 0
}

/// Whether each loop around a product writes the registers of its left factor. NVIDIA's assembler may reuse those of an
/// asynchronous product as soon as that has read them, although the loop's next point needs them again.
fn are_factors_renewed(graph: &Graph, nest: &Nest) -> bool {
    // For each open loop that repeats, the registers that its products read and those that it writes.
    let (mut loops, mut repeats) = (Vec::<[IdSet; 2]>::new(), Vec::new());
    nest.steps().iter().all(|step| {
        let (node, sources) = (step.node(), graph.sources(step.node()));
        let mut note = |which: usize, view: Id| {
            if let Some(own) = loops.last_mut().filter(|_| graph.space(view) == Some(Space::Registers)) {
                own[which].insert(graph.storage(view));
            }
        };
        match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) => {
                repeats.push(extent(graph, node) > 1 && kind(graph, node) != AxisKind::Item);
                loops.extend((repeats.last() == Some(&true)).then(Default::default));
            }
            (StepKind::Close, _) if repeats.pop() == Some(true) => {
                return loops.pop().is_some_and(|[read, written]| read.is_subset(&written));
            }
            (_, Op::Mma) => note(0, sources[1]),
            (_, Op::Store) => note(1, sources[0]),
            _ => {}
        }
        true
    })
}

/// What a target can keep of a kernel. What it cannot keep in one place, it keeps nowhere.
pub(crate) fn kept_by(graph: &Graph, nest: &Nest, target: &Target, params: &[(Id, Access)]) -> Kept {
    let (steps, phases, items) = (nest.steps(), phases(graph, nest), nest.items(graph));
    let mut kept = Kept {
        barriers: target.has_space(Space::Shared),
        registers: target.has_space(Space::Registers) && items <= target.work_group_items(),
        engines: [Engine::Copy, Engine::Box, Engine::Matrix]
            .into_iter()
            .filter(|&engine| target.has_engine(engine))
            .collect(),
        items,
    };
    let (mut batch, mut entered, mut loops) = (None, None, Vec::new());
    let mut lacking = Vec::new();
    for (position, step) in steps.iter().enumerate() {
        let (node, op, sources) = (step.node(), graph.op(step.node()), graph.sources(step.node()));
        let engine = if let &Arg::Engine(engine) = graph.arg(node) { Some(engine) } else { None };
        let in_registers = !graph.accesses(node).is_empty() && graph.space(sources[0]) == Some(Space::Registers);
        let is_own = || {
            let lanes = graph.dtype(if op == Op::Store { sources[2] } else { node }).lanes();
            let first = graph.const_bits(sources[1]).filter(|_| !graph.dtype(sources[1]).is_vector());
            first.is_some_and(|first| first.saturating_add(lanes.into()) <= graph.size(sources[0]))
        };
        entered = if step.kind() == StepKind::Enter { Some(node) } else { entered };
        match (step.kind(), op) {
            (StepKind::Open, _) => loops.push(position),
            (StepKind::Close, _) => _ = loops.pop(),
            (StepKind::Enter, _) => lacking.extend(
                std::mem::replace(&mut batch, engine).into_iter().flat_map(|outer| [Some(outer), engine]).flatten(),
            ),
            (_, Op::Async) => batch = None,
            (_, Op::Local) if graph.space(node) == Some(Space::Registers) => {
                kept.registers &= graph.size(node) <= MOST_REGISTERS
            }
            (_, Op::Load | Op::Store) if in_registers => kept.registers &= is_own(),
            (_, Op::Shuffle) => {
                // All items of a warp must come to it together.
                let phase = phases[position].filter(|phase| loops.last() == Some(phase));
                let count = phase.and_then(|phase| fixed_count(graph, steps[phase].node()));
                let is_within = |warp: u64| {
                    graph.const_bits(sources[2]).is_some_and(|mask| mask < warp)
                        && count.is_some_and(|count| (count as u64).is_multiple_of(warp))
                };
                let is_near =
                    is_within(Warps::ITEMS) || target.matrix_unit().is_some_and(|unit| is_within(unit.holders));
                kept.registers &= is_own() && is_near;
            }
            (_, Op::Mma) => {
                kept.registers &= target.matrix_unit().is_some_and(|unit| is_product(graph, unit, node, items));
                lacking.extend((batch != Some(Engine::Matrix)).then_some(Engine::Matrix));
            }
            (_, Op::TileCopy) => {
                let is_read_only = params.contains(&(graph.sources(sources[1])[0], Access::Read));
                let is_box = batch == Some(Engine::Box) && is_read_only && is_box_copy(graph, target, node);
                lacking.extend((!is_box || items % (4 * Warps::ITEMS) != 0).then_some(Engine::Box));
                kept.registers &= sources.iter().all(|&tile| graph.space(tile) != Some(Space::Registers));
            }
            _ => {}
        }
        // A batch holds only its engine's own work, and that on memory whose barriers are stated.
        let fits = match batch.filter(|_| step.kind() != StepKind::Enter) {
            Some(Engine::Box) if step.kind() == StepKind::Open => {
                entered.is_some_and(|own| branch_of(graph, own) == Some(node))
            }
            _ if !op.is_statement() => {
                !matches!(step.kind(), StepKind::Open) || matches!(batch, None | Some(Engine::Copy))
            }
            Some(Engine::Copy) if op == Op::Effect => target.work_group_items() == 1,
            Some(Engine::Copy) => op == Op::Store && graph.space(sources[0]) == Some(Space::Shared),
            Some(Engine::Box) => op == Op::TileCopy && graph.space(sources[0]) == Some(Space::Shared),
            Some(_) => op == Op::Mma && sources[..3].iter().all(|&tile| graph.space(tile).is_some()),
            None => true,
        };
        lacking.extend(batch.filter(|_| !fits));
    }
    let has_products = kept.engines.contains(&Engine::Matrix) && graph.may_have(&[Op::Mma]);
    lacking.extend((!kept.registers || (has_products && !are_factors_renewed(graph, nest))).then_some(Engine::Matrix));
    lacking.extend((kept.engines.contains(&Engine::Box) && !are_boxes_paced(graph, nest)).then_some(Engine::Box));
    kept.engines.retain(|engine| !lacking.contains(engine));
    kept
}
