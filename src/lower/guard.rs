//! Gives every access that might leave its buffer a gate that keeps it inside. Renderers test nothing else.

use super::analysis::{Facts, Linear, minimum};
use super::symbolic::also_gated;
use crate::uop::{Arg, AxisKind, Bounds, DType, Graph, Id, Op, Scalar, Sources};

pub(super) fn guard(graph: &mut Graph, root: Id) -> Id {
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            if matches!(graph.op(node), Op::Load | Op::Store | Op::Atomic) { guarded(graph, node) } else { node }
        },
    )
}

/// Whether the meaning of a declared op needs no guard, and writes only what the op says that it does.
pub(super) fn stays_inside(graph: &mut Graph, op: Id, meaning: Id) -> bool {
    let (operands, written): (Sources, Sources) = (graph.sources(op).into(), graph.written(op).collect());
    let storages = operands.iter().map(|&operand| graph.storage(operand));
    let unwritten: Sources = storages.filter(|memory| !written.contains(memory)).collect();
    graph.postorder_where(meaning, |id| !operands.contains(&id)).into_iter().all(|id| match graph.op(id) {
        _ if graph.written(id).any(|memory| unwritten.contains(&memory)) => false,
        Op::Load | Op::Store | Op::Atomic => guarded(graph, id) == id,
        _ if graph.accesses(id).is_empty() => true,
        _ => graph.meaning(id).is_ok_and(|inner| inner != id && stays_inside(graph, id, inner)),
    })
}

/// The element of each lane of an access.
pub(super) fn elements(graph: &mut Graph, index: Id, lanes: u16) -> Id {
    if graph.dtype(index).lanes() == lanes {
        return index;
    }
    let (first, iota) =
        (graph.splat(index, lanes), graph.node(Op::Iota, DType::INDEX.with_lanes(lanes), &[], Arg::None));
    graph.apply(Op::Add, &[first, iota])
}

fn guarded(graph: &mut Graph, access: Id) -> Id {
    let (size, index) = (graph.size(graph.sources(access)[0]) as i64, graph.sources(access)[1]);
    let lanes = graph.dtype(if graph.op(access).is_store() { graph.sources(access)[2] } else { access }).lanes();
    let span = if graph.dtype(index).is_vector() { 0 } else { i64::from(lanes) - 1 };
    if graph.bounds(index).within(Bounds::new(0, (size - 1 - span).into())) {
        return access;
    }
    let (above_start, below_end) = proven(graph, access, lanes, size).unwrap_or((false, false));
    let element = if span == 0 { index } else { tested_lanes(graph, index, lanes, size) };
    let [before, past] = [-1, size].map(|edge| graph.int(graph.dtype(element), edge));
    let tests = [(above_start, [before, element]), (below_end, [element, past])];
    tests.iter().filter(|(is_proven, _)| !is_proven).fold(access, |access, (_, sides)| {
        let inside = graph.apply(Op::Lt, sides);
        also_gated(graph, access, inside)
    })
}

/// What to compare with the ends of a buffer for a run of lanes, as cheaply as can be.
fn tested_lanes(graph: &mut Graph, first: Id, lanes: u16, size: i64) -> Id {
    let is_whole = Linear::of(graph, first).split(lanes.into()).1 == Linear::default() && size % i64::from(lanes) == 0;
    if is_whole && lanes.is_power_of_two() {
        return first;
    }
    if graph.bounds(first).within(Bounds::of(Scalar::I32)) {
        return elements(graph, first, lanes);
    }
    // A run that is wholly outside stays so, and its lanes then fit 32 bits.
    let (low, high) = (graph.apply_int(Op::Max, first, -i64::from(lanes)), graph.index(size));
    let clamped = minimum(graph, low, high);
    elements(graph, clamped, lanes)
}

/// Whether every lane that the gate lets through is known not to lie before the buffer, and not past it.
fn proven(graph: &mut Graph, access: Id, lanes: u16, size: i64) -> Option<(bool, bool)> {
    let (count, index) = (graph.index(lanes.into()), graph.sources(access)[1]);
    let lane = graph.range(count, AxisKind::Loop);
    let element = match graph.dtype(index).is_vector() {
        true => one_lane(graph, index, lane)?,
        false if lanes > 1 => graph.apply(Op::Add, &[index, lane]),
        false => index,
    };
    let gate = graph.gate(access).and_then(|gate| one_lane(graph, gate, lane));
    let (facts, element) = (Facts::under(graph, gate), Linear::exact(graph, element)?);
    let holds =
        |proves: &dyn Fn(&Facts) -> bool| proves(&facts) || facts.of_dividends(graph).is_some_and(|more| proves(&more));
    Some((
        holds(&|facts| facts.proves(graph, &element)),
        holds(&|facts| facts.proves_at_most(graph, &element, size - 1)),
    ))
}

/// Lane `lane` of a vector. Nothing is known of a loaded vector, so its first lane can stand for that one.
fn one_lane(graph: &mut Graph, vector: Id, lane: Id) -> Option<Id> {
    const REACH: usize = 256;
    let (mut reach, mut is_lanewise) = (0..REACH, true);
    let is_computed = |op: Op| matches!(op, Op::Iota | Op::Splat | Op::Const) || op.lanewise_arity().is_some();
    let enter =
        |graph: &Graph, id: Id| graph.dtype(id).is_vector() && is_computed(graph.op(id)) && reach.next().is_some();
    let scalar = graph.transform(vector, enter, |graph, id, sources| {
        let (op, dtype) = (graph.op(id), graph.dtype(id).with_lanes(1));
        let mut own = |&source: &Id| {
            is_lanewise &= !graph.dtype(source).is_vector() || graph.op(source) == Op::Load;
            if graph.dtype(source).is_vector() { graph.pick(source, [0]) } else { source }
        };
        let sources: Sources = sources.iter().map(&mut own).collect();
        match op {
            _ if !is_lanewise => id,
            Op::Iota => graph.cast(lane, dtype),
            Op::Splat => sources[0],
            _ => graph.node(op, dtype, &sources, graph.arg(id).clone()),
        }
    });
    (is_lanewise && !graph.dtype(scalar).is_vector()).then_some(scalar)
}
