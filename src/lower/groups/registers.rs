//! Moves a local into registers where each of its elements belongs to one item, as in the stages of a fused row.

use super::{item_of, phases};
use crate::lower::analysis::{Linear, fixed_count};
use crate::uop::{Arg, Graph, Id, IdMap, Nest, Op, Sources, Space};

/// Elements of a local that one item may keep in registers.
pub(super) const MOST_REGISTERS: u64 = 256;

/// For an access to `item * width + turn * width * items + offset`: the width, and the index among the item's own.
fn owned(graph: &Graph, access: Id, item: Id, items: u64) -> Option<(u64, u64)> {
    let sources = graph.sources(access);
    let index = Linear::exact(graph, *sources.get(1).filter(|_| matches!(graph.op(access), Op::Load | Op::Store))?)?;
    let (&[(term, width)], constant) = (&index.terms[..], u64::try_from(index.constant).ok()?) else { return None };
    let width = u64::try_from(width).ok().filter(|&width| term == item && width <= MOST_REGISTERS)?;
    let lanes = graph.dtype(if graph.op(access) == Op::Store { sources[2] } else { access }).lanes();
    let (turn, offset) = (constant / (width * items), constant % (width * items));
    let is_own = offset + u64::from(lanes) <= width && fixed_count(graph, item) == Some(items as i64);
    (is_own && constant < graph.size(sources[0])).then_some((width, turn * width + offset))
}

pub(crate) fn promote(graph: &mut Graph, body: Id, nest: &Nest, items: u64) -> Id {
    let (steps, phases) = (nest.steps(), phases(graph, nest));
    // For each local that may move, the width of its accesses so far.
    let (mut widths, mut indices) = (IdMap::<Option<u64>>::default(), IdMap::default());
    for (step, phase) in steps.iter().zip(phases) {
        let node = step.node();
        match (graph.op(node), phase) {
            (Op::Local, None) if graph.space(node).is_none() && graph.size(node) <= MOST_REGISTERS * items => {
                widths.entry(node).or_default();
            }
            (Op::Range, Some(_)) if item_of(graph, node) == Some(node) && step.kind() == crate::uop::StepKind::Open => {
                return body;
            }
            _ => {}
        }
        for (at, _) in graph.accesses(node) {
            let local = graph.storage(graph.sources(node)[at]);
            let Some(common) = widths.get_mut(&local) else { continue };
            match phase.and_then(|phase| owned(graph, node, steps[phase].node(), items)) {
                Some((width, index)) if *common.get_or_insert(width) == width => _ = indices.insert(node, index),
                _ => *common = Some(0),
            }
        }
    }
    let sizes: IdMap<u64> = (widths.into_iter())
        .filter_map(|(local, width)| width.filter(|&width| width > 0).map(|width| (local, width)))
        .map(|(local, width)| (local, graph.size(local).div_ceil(width * items) * width))
        .filter(|&(_, size)| size <= MOST_REGISTERS)
        .collect();
    let Some(&oldest) = sizes.keys().min() else { return body };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| {
            if let (Some(&size), Some(slot)) = (sizes.get(&id), graph.slot(id)) {
                return graph.node(Op::Local, graph.dtype(id), sources, Arg::local(slot, size, Some(Space::Registers)));
            }
            let mut sources = Sources::from_slice(sources);
            if let Some(&index) = indices.get(&id).filter(|_| graph.space(sources[0]).is_some())
                && let Some(item) = item_of(graph, sources[1])
            {
                (sources[0], sources[1]) = (graph.apply(Op::After, &[sources[0], item]), graph.index(index as i64));
            }
            graph.with_sources(id, &sources)
        },
    )
}
