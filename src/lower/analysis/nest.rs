//! Loops around one store.

use super::{closed, is_uniform, kind};
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// Names a loop nest by the param or local that it fills, which no schedule step changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NestKey {
    /// Whether that is a local, so that the nest is a stage of another.
    pub is_local: bool,
    /// The number of the local, or the slot of the param.
    pub slot: u32,
}

/// One store, and the loops that run it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoopNest {
    /// Its `end`, or its store if it has no loops.
    pub statement: Id,
    /// The store.
    pub store: Id,
    /// The ranges of its `end`, outermost first.
    pub ranges: Sources,
    /// What its store computes; see [`nodes_under`].
    pub nodes: Vec<Id>,
}

fn store_of(graph: &Graph, statement: Id) -> Option<Id> {
    let inner = if graph.op(statement) == Op::End { graph.sources(statement)[0] } else { statement };
    (graph.op(inner) == Op::Store).then_some(inner)
}

impl NestKey {
    /// That of the nest which a statement is, if it is one.
    pub fn of(graph: &Graph, statement: Id) -> Option<Self> {
        let memory = graph.storage(graph.sources(store_of(graph, statement)?)[0]);
        Some(Self { is_local: graph.op(memory) == Op::Local, slot: graph.slot(memory)? })
    }
}

impl LoopNest {
    /// `None` unless the statement is a store, or an `end` right around one.
    pub fn of(graph: &Graph, statement: Id) -> Option<Self> {
        let store = store_of(graph, statement)?;
        let ranges = if statement == store { Sources::new() } else { closed(graph, statement) };
        Some(Self { statement, store, ranges, nodes: nodes_under(graph, store) })
    }

    /// Its nodes that have this op.
    pub fn with_op<'a>(&'a self, graph: &'a Graph, op: Op) -> impl Iterator<Item = Id> + 'a {
        self.nodes.iter().copied().filter(move |&id| graph.op(id) == op)
    }
}

/// A node and all that it is computed from, sources first, without memory and the stages that fill it.
pub fn nodes_under(graph: &Graph, root: Id) -> Vec<Id> {
    graph.postorder_where(root, |id| !graph.op(id).is_memory())
}

/// The loads among [`nodes_under`].
pub fn loads_under(graph: &Graph, root: Id) -> impl Iterator<Item = Id> {
    nodes_under(graph, root).into_iter().filter(|&id| graph.op(id) == Op::Load)
}

/// Whether a store's value reads the memory that it writes.
pub(crate) fn is_update(graph: &Graph, store: Id) -> bool {
    let memory = |access: Id| graph.storage(graph.sources(access)[0]);
    loads_under(graph, graph.sources(store)[2]).any(|load| memory(load) == memory(store))
}

/// The reductions under a node that no other reduction there uses.
pub fn outer_reductions(graph: &Graph, root: Id) -> Sources {
    let mut found = Sources::new();
    graph.postorder_where(root, |id| {
        found.extend((graph.op(id) == Op::Reduce).then_some(id));
        graph.op(id) != Op::Reduce && !graph.op(id).is_memory()
    });
    found
}

/// Whether a node can belong to a kernel that no one has scheduled: one nest of rectangular plain loops on scalars, and
/// such nests that fill the locals which it reads.
pub fn is_unscheduled(graph: &Graph, id: Id) -> bool {
    match (graph.op(id), graph.sources(id)) {
        (Op::Range, _) => kind(graph, id) == AxisKind::Loop && is_uniform(graph, id),
        (Op::After, &[local, fill]) => {
            graph.op(local) == Op::Local && store_of(graph, fill).is_some_and(|store| graph.sources(store)[0] == local)
        }
        (op, _) => !matches!(op, Op::After | Op::Custom | Op::Group) && !graph.dtype(id).is_vector(),
    }
}

/// Like [`is_unscheduled`], but a reduction's count may be anything, and scalar ops may be declared ones.
pub(crate) fn is_plain(graph: &Graph, id: Id) -> bool {
    match (graph.op(id), graph.sources(id)) {
        (Op::Range, _) => kind(graph, id) == AxisKind::Loop,
        (Op::End, sources) => sources[1..].iter().all(|&range| is_uniform(graph, range)),
        (Op::Custom, _) => !graph.dtype(id).is_vector() && graph.accesses(id).is_empty(),
        _ => is_unscheduled(graph, id),
    }
}
