//! From stores to the kernels and calls of a program.

use super::Draft;
use crate::error::Result;
use crate::uop::origins::{Origin, Origins};
use crate::uop::{Arg, AxisKind, Graph, Id, IdMap, IdSet, Op, Program, Sources, TensorOp};

/// What one kernel does: at every point of the ranges, it writes the value where the `fetch` node `place` would read.
#[derive(Clone, Debug)]
pub(super) struct Store {
    pub place: Id,
    pub value: Id,
    pub ranges: Vec<Id>,
}

/// The program that runs each store in order. It has a graph of its own, without the nodes that led to it.
pub(super) fn program(built: &Draft, declarations: &[Id], stores: &[(Store, Origin)]) -> Result<Program> {
    let (draft, mut graph, mut origins) = (&built.graph, Graph::new(), Origins::default());
    declarations.iter().for_each(|&id| origins.insert(draft, id, built.node_origin(id)));
    let mut seen = IdSet::default();
    let declarations: Vec<Id> =
        declarations.iter().filter(|&&id| seen.insert(id)).map(|&id| graph.import(draft, id)).collect();
    // Slots and ranges are numbered afresh in each kernel, so the layers of a model share their kernels.
    let mut kernels: IdMap<Id> = IdMap::default();
    let mut calls = Vec::with_capacity(stores.len());
    for (store, origin) in stores {
        let mut copy = KernelCopy { draft, graph: &mut graph, copies: IdMap::default(), buffers: Vec::new(), axes: 0 };
        let body = copy.body(store);
        let (buffers, number) = (copy.buffers, kernels.len());
        let kernel = *kernels.entry(body).or_insert_with(|| graph.kernel(&format!("k{number}"), body));
        let sources: Vec<Id> = [kernel].into_iter().chain(buffers).collect();
        let call = graph.apply(Op::Call, &sources);
        origins.insert_call(&graph, call, origin);
        calls.push(call);
    }
    Program::with_origins(graph, &built.name, &declarations, &calls, origins)
}

struct KernelCopy<'a> {
    draft: &'a Graph,
    graph: &'a mut Graph,
    copies: IdMap<Id>,
    buffers: Vec<Id>,
    axes: u32,
}

impl KernelCopy<'_> {
    fn body(&mut self, store: &Store) -> Id {
        let ranges: Sources = store.ranges.iter().map(|&range| self.copy(range)).collect();
        let mut sources: Sources = self.draft.sources(store.place).iter().map(|&source| self.copy(source)).collect();
        sources.insert(2, self.copy(store.value));
        let statement = self.access(Op::Store, &sources);
        self.graph.end(statement, &ranges)
    }

    fn copy(&mut self, root: Id) -> Id {
        let draft = self.draft;
        for id in draft.postorder_where(root, |id| !self.copies.contains_key(&id)) {
            let sources: Sources = draft.sources(id).iter().map(|source| self.copies[source]).collect();
            let copy = match draft.op(id) {
                Op::Buffer => {
                    self.buffers.push(self.graph.import(draft, id));
                    self.graph.param(draft.dtype(id), self.buffers.len() as u32 - 1, draft.size(id))
                }
                Op::Range => {
                    self.axes += 1;
                    self.graph.apply_with(Op::Range, &sources, Arg::Axis { id: self.axes - 1, kind: AxisKind::Loop })
                }
                Op::Tensor(TensorOp::Fetch) => self.access(Op::Load, &sources),
                op => self.graph.node(op, draft.dtype(id), &sources, draft.arg(id).clone()),
            };
            self.copies.insert(id, copy);
        }
        self.copies[&root]
    }

    /// A load or a store, without its gate if that is always true.
    fn access(&mut self, op: Op, sources: &[Id]) -> Id {
        let is_open = sources.last().is_some_and(|&gate| super::index::is(self.graph, gate, 1));
        self.graph.apply(op, &sources[..sources.len() - usize::from(is_open)])
    }
}
