//! Simplification under what a gate or a `where` lets one assume.

use super::{Divider, arithmetic};
use crate::lower::analysis::{Facts, Linear, conjunction, conjuncts};
use crate::uop::{DType, Graph, Id, Op, Sources};

/// Nodes that one assumption is carried into.
const REACH: usize = 256;

/// The `load` or `store` with another gate.
pub(crate) fn with_gate(graph: &mut Graph, access: Id, gate: Option<Id>) -> Id {
    let fixed = if graph.op(access).is_store() { 3 } else { 2 };
    let sources: Sources = graph.sources(access)[..fixed].iter().copied().chain(gate).collect();
    graph.with_sources(access, &sources)
}

/// The `load` or `store` with one more condition in its gate.
pub(crate) fn also_gated(graph: &mut Graph, access: Id, condition: Id) -> Id {
    let conditions = graph.gate(access).into_iter().chain([condition]);
    let gate = conjunction(graph, conditions);
    with_gate(graph, access, gate)
}

/// A `load` or `store` with its gate in canonical form, and its index simplified under it.
pub(super) fn gated_access(graph: &mut Graph, access: Id) -> Option<Id> {
    let (gate, index) = (graph.gate(access)?, graph.sources(access)[1]);
    if graph.const_bits(gate) == Some(0) && graph.op(access) == Op::Load {
        return Some(graph.constant(graph.dtype(access), 0));
    }
    let gate = conjunction(graph, [gate]);
    let access = with_gate(graph, access, gate);
    let is_plain =
        Linear::of(graph, index).terms.iter().all(|&(term, _)| matches!(graph.op(term), Op::Range | Op::Var));
    let Some(gate) = gate.filter(|_| !is_plain && !graph.dtype(index).is_vector()) else { return Some(access) };
    let index = index_under(graph, gate, index);
    Some(graph.with_source(access, 1, index))
}

fn index_under(graph: &mut Graph, gate: Id, index: Id) -> Id {
    let (facts, known) = (Facts::under(graph, Some(gate)), conjuncts(graph, gate));
    let mut reach = 0..REACH;
    let enter = |graph: &Graph, id: Id| {
        matches!(graph.dtype(id), DType::INDEX | DType::BOOL)
            && graph.op(id).lanewise_arity().is_some()
            && reach.next().is_some()
    };
    graph.transform(index, enter, |graph, id, sources| {
        let folded = match (graph.op(id), sources) {
            _ if known.contains(&id) => Some(graph.boolean(true)),
            (op @ (Op::FloorDiv | Op::FloorMod), &[x, by]) => {
                Divider { graph, facts: &facts, dtype: DType::INDEX }.fold(op, x, by)
            }
            (Op::Lt, &[a, b]) => arithmetic::less(graph, &facts, a, b),
            (Op::Max, &[a, b]) => (arithmetic::less(graph, &facts, a, b).and_then(|less| graph.const_bits(less)))
                .map(|less| if less == 1 { b } else { a }),
            _ => None,
        };
        folded.unwrap_or_else(|| graph.with_sources(id, sources))
    })
}

/// `where(condition, value, other)` without the tests inside `value` that the condition has made already.
pub(super) fn assume_condition(graph: &mut Graph, select: Id) -> Option<Id> {
    let &[condition, value, _] = graph.sources(select) else { return None };
    // Conditions on data are left alone: a shared value would be computed twice.
    let known: Sources = conjuncts(graph, condition).into_iter().filter(|&id| is_on_indices(graph, id)).collect();
    let oldest = *known.iter().min()?;
    let mut reach = 0..REACH;
    // A range's count, and a stage, are shared with points where the condition is false.
    let enter = |graph: &Graph, id: Id| {
        // The gate of an ordered load may be what keeps it from another point's element.
        let is_ordered = graph.op(id) == Op::Load && graph.op(graph.sources(id)[0]) == Op::After;
        let opaque = graph.op(id) == Op::Range || graph.op(id).is_memory() || is_ordered;
        id >= oldest && !opaque && reach.next().is_some()
    };
    let value = graph.transform(value, enter, |graph, id, sources| match graph.op(id) {
        _ if known.contains(&id) => graph.boolean(true),
        // Under a reduction that closes one of its ranges again, the condition is another one.
        Op::Reduce if sources[1..].iter().any(|&range| graph.depends_on(condition, range)) => id,
        _ => graph.with_sources(id, sources),
    });
    Some(graph.with_source(select, 1, value))
}

fn is_on_indices(graph: &Graph, condition: Id) -> bool {
    graph.op(condition).is_comparison() && graph.dtype(graph.sources(condition)[0]) == DType::INDEX
}

/// `where(condition, load, 0)` as one gated load, also through a cast.
pub(super) fn select_into_gate(graph: &mut Graph, select: Id) -> Option<Id> {
    let &[condition, value, zero] = graph.sources(select) else { return None };
    let load = if graph.op(value) == Op::Cast { graph.sources(value)[0] } else { value };
    let on_indices = conjuncts(graph, condition).iter().all(|&id| is_on_indices(graph, id));
    if graph.const_bits(zero) != Some(0) || graph.op(load) != Op::Load || !on_indices {
        return None;
    }
    let gated = also_gated(graph, load, condition);
    Some(graph.cast(gated, graph.dtype(select)))
}
