//! Hoisted stages as kernels of their own.

use crate::uop::{Graph, Id, Op};

/// The bodies to run in turn: one for each stage that fills a param from slot `first_slot` on, then what is left.
pub(crate) fn extract_hoisted(graph: &mut Graph, body: Id, first_slot: u32) -> Vec<Id> {
    let mut bodies = Vec::new();
    let rest = graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| match (graph.op(id), sources) {
            (Op::After, &[param, fill]) if graph.op(param) == Op::Param && graph.slot(param) >= Some(first_slot) => {
                bodies.push(fill);
                param
            }
            _ => graph.with_sources(id, sources),
        },
    );
    bodies.push(rest);
    bodies
}
