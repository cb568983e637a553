//! The two sides of a firing in a form that can be evaluated on its own.

use crate::error::Result;
use crate::uop::{Graph, Id, IdSet, Op};

/// Whether it has a meaning only inside a whole work group.
fn needs_group(graph: &Graph, id: Id) -> bool {
    graph.op(id).is_collective() || graph.op(id) == Op::Shuffle || graph.space(id).is_some()
}

/// A copy of the node with each instruction replaced by its meaning.
pub(super) fn without_instructions(graph: &mut Graph, from: &Graph, root: Id) -> Result<Id> {
    let root = graph.import(from, root);
    graph.without_generic_ops(root)
}

/// The nodes with a new param for each memory that both read or write, so that what the group has done to it is gone.
/// `None` if they need the group even then.
pub(super) fn outside_group(graph: &mut Graph, roots: [Id; 2]) -> Option<[Id; 2]> {
    let has_group = |graph: &Graph, roots: [Id; 2]| {
        roots.iter().any(|&root| graph.postorder(root).into_iter().any(|id| needs_group(graph, id)))
    };
    if !has_group(graph, roots) {
        return Some(roots);
    }
    let [first, second] = roots.map(|root| graph.postorder(root));
    let mut slots = first.iter().chain(&second).filter_map(|&id| graph.slot(id)).max().unwrap_or(0) + 1..;
    let (second, mut pairs): (IdSet, Vec<(Id, Id)>) = (second.into_iter().collect(), Vec::new());
    let is_cut = |graph: &Graph, id: Id| matches!(graph.op(id), Op::After | Op::Local) && second.contains(&id);
    for user in graph.postorder_where(roots[0], |id| !is_cut(graph, id)) {
        for memory in graph.sources(user).to_vec() {
            if is_cut(graph, memory) && pairs.iter().all(|pair| pair.0 != memory) {
                pairs.push((memory, graph.param(graph.dtype(memory), slots.next()?, graph.size(memory))));
            }
        }
    }
    let cut = |graph: &mut Graph, id: Id, sources: &[Id]| {
        let param = |source: &Id| pairs.iter().find(|pair| pair.0 == *source).map_or(*source, |pair| pair.1);
        graph.with_sources(id, &sources.iter().map(param).collect::<Vec<_>>())
    };
    let roots = roots.map(|root| graph.transform(root, |_, id| pairs.iter().all(|pair| pair.0 != id), cut));
    (graph.take_error().is_ok() && !has_group(graph, roots)).then_some(roots)
}
