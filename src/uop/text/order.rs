//! Text runs from top to bottom: a load that is written after a store to its buffer sees it. The reader says so with an
//! `after`, and the printer moves the loads that have none out of the way.

use crate::uop::updates::stores;
use crate::uop::{Graph, Id, IdMap, IdSet, Op, Sources};

/// The blocks that are open, outermost first.
#[derive(Default)]
pub(super) struct Blocks(Vec<Block>);

#[derive(Default)]
struct Block {
    /// The ranges of its `for`.
    ranges: Sources,
    /// For each param or local, the last statement so far that stores to it.
    writes: IdMap<Id>,
    /// Memory as each point of its serial loop sees it. Whether that differs shows only at the block's end.
    views: Vec<Id>,
}

fn written(graph: &Graph, statement: Id) -> impl Iterator<Item = Id> {
    graph.writers(statement).into_iter().flat_map(|writer| graph.written(writer))
}

impl Blocks {
    pub fn open(&mut self, ranges: &[Id]) {
        self.0.push(Block { ranges: ranges.into(), ..Block::default() });
    }

    pub fn add(&mut self, graph: &Graph, statement: Id) {
        if let Some(block) = self.0.last_mut() {
            block.writes.extend(written(graph, statement).map(|memory| (memory, statement)));
        }
    }

    /// The memory that a load written here reads.
    pub fn view(&mut self, graph: &mut Graph, memory: Id) -> Id {
        if !matches!(graph.op(memory), Op::Param | Op::Local) {
            return memory;
        }
        let (mut sources, mut depth) = (Sources::from_slice(&[memory]), 0);
        for (position, block) in self.0.iter().enumerate() {
            if let Some(&statement) = block.writes.get(&memory) {
                // A statement runs at each point of its loops, even of those that it does not mention.
                let around = self.0[depth..=position].iter().flat_map(|block| &block.ranges);
                sources.extend(around.copied().filter(|&range| !graph.depends_on(statement, range)).chain([statement]));
                depth = position + 1;
            }
        }
        let view = if depth == 0 { memory } else { graph.apply(Op::After, &sources) };
        self.in_serial_loop(graph, view)
    }

    fn in_serial_loop(&mut self, graph: &mut Graph, memory: Id) -> Id {
        let Some(block) = self.0.iter_mut().rfind(|block| block.ranges.iter().any(|&range| graph.is_serial(range)))
        else {
            return memory;
        };
        let skipped: Sources = block.ranges.iter().copied().filter(|&range| !graph.depends_on(memory, range)).collect();
        if skipped.is_empty() {
            return memory;
        }
        let view = graph.apply(Op::After, &[&[memory], &skipped[..]].concat());
        block.views.push(view);
        view
    }

    /// Closes the block that `body` is the result of, and returns that result.
    pub fn close(&mut self, graph: &mut Graph, body: Id) -> Id {
        let Block { writes, mut views, .. } = self.0.pop().unwrap_or_default();
        views.retain(|&view| !writes.contains_key(&graph.storage(view)));
        let plain = |view: Id| (view, self.in_serial_loop(graph, graph.sources(view)[0]));
        let pairs: Vec<(Id, Id)> = views.into_iter().map(plain).collect();
        graph.replace(body, &pairs)
    }
}

/// The loads that the reader would put behind a store, if they were written inside the statements of `root`.
pub(super) fn loads_to_name(graph: &Graph, root: Id) -> IdSet {
    let (mut found, mut seen, mut stored) = <(IdSet, IdSet, IdSet)>::default();
    let (mut looked_ahead, others) = (IdSet::default(), graph.writers(root));
    stored.extend(others.into_iter().filter(|&id| graph.op(id) != Op::Store).flat_map(|id| graph.written(id)));
    for (store, ends) in stores(graph, root) {
        let is_ordered = |end: &Id| graph.sources(*end)[1..].iter().any(|&range| graph.is_serial(range));
        if let Some(serial) = ends.into_iter().find(is_ordered).filter(|&end| looked_ahead.insert(end)) {
            stored.extend(written(graph, serial));
        }
        let under = graph.postorder_where(store, |id| seen.insert(id));
        found
            .extend(under.into_iter().filter(|&id| graph.op(id) == Op::Load && stored.contains(&graph.sources(id)[0])));
        stored.insert(graph.storage(graph.sources(store)[0]));
    }
    found
}
