//! What a GPU's selection rules ask about loads and stores.

use crate::lower::Selection;
use crate::lower::analysis::{Alignments, displaced};
use crate::rewrite::Helpers;
use crate::uop::{Access, Arg, DType, Engine, Graph, Id, IdSet, Op};

/// What an address can add to a register, in elements.
const MOST_OFFSET: u64 = 1 << 24;

/// What is known of a kernel's accesses before any rule fires, and the alignment that the rules come to rely on.
#[derive(Debug, Default)]
pub struct Accesses {
    /// For [`crate::uop::LaunchNeeds::aligned`], once the rules are done.
    pub aligned: Vec<usize>,
    params: Vec<(Id, Access)>,
    assumes_alignment: bool,
    alignments: Alignments,
    copied: IdSet,
}

impl Accesses {
    /// Those of a kernel as it is now.
    pub fn of(&Selection { ref graph, body, params, assumes_alignment, .. }: &Selection<'_>) -> Self {
        let is_batch = |&id: &Id| graph.op(id) == Op::Async && *graph.arg(id) == Arg::Engine(Engine::Copy);
        let copied = graph.postorder(body).into_iter().filter(is_batch).flat_map(|id| graph.writers(id)).collect();
        let alignments = Alignments::under(graph, body);
        Self { aligned: Vec::new(), params: params.into(), assumes_alignment, alignments, copied }
    }

    /// Notes that a param must be aligned, and returns its position among the arguments.
    pub fn align(&mut self, param: Id) -> Option<usize> {
        let position = self.params.iter().position(|&(own, _)| own == param)?;
        if let Err(at) = self.aligned.binary_search(&position) {
            self.aligned.insert(at, position);
        }
        Some(position)
    }

    /// Whether a memory is a param that the kernel accesses just so.
    pub fn is(&self, graph: &Graph, memory: Id, access: Access) -> bool {
        self.params.contains(&(graph.storage(memory), access))
    }

    /// Whether a store belongs to a batch of asynchronous copies.
    pub fn is_copied(&self, store: Id) -> bool {
        self.copied.contains(&store)
    }

    /// The lanes of an access that one instruction of at most 16 bytes can move.
    pub fn run(&self, graph: &Graph, access: Id) -> u64 {
        let (sources, is_vector) = (graph.sources(access), |id: Id| graph.dtype(id).is_vector());
        let moved = graph.dtype(if graph.op(access) == Op::Store { sources[2] } else { access });
        let is_aligned = self.assumes_alignment || graph.op(graph.storage(sources[0])) == Op::Local;
        if !is_aligned || is_vector(sources[1]) || graph.gate(access).is_some_and(is_vector) {
            return 1;
        }
        self.alignments.of(sources[1]).min(1 << moved.lanes().trailing_zeros()).min(16 / moved.scalar().bytes() as u64)
    }

    /// The same, for an instruction that will move that many.
    pub fn take_run(&mut self, graph: &Graph, access: Id) -> u64 {
        let run = self.run(graph, access);
        if run > 1 {
            self.align(graph.storage(graph.sources(access)[0]));
        }
        run
    }

    /// Gives rules `storage(memory)`, `base(index)` and the constant `displacement(index)` that add up to the index,
    /// `run(access)`, `is_param(memory)`, `is_only_written(memory)`, `is_copied(store)` and `by_halves(across)`.
    /// The two functions find these in the rules' context.
    pub fn helpers<C: 'static>(
        helpers: Helpers<C>,
        own: fn(&C) -> &Self,
        own_mut: fn(&mut C) -> &mut Self,
    ) -> Helpers<C> {
        helpers
            .with_function("by_halves", |found, nodes| Selection::by_halves(found.graph, nodes[0]))
            .with_function("storage", |found, nodes| Some(found.graph.storage(nodes[0])))
            .with_function("base", |found, nodes| Some(displaced(found.graph, nodes[0], MOST_OFFSET).0))
            .with_function("displacement", |found, nodes| {
                let dtype = DType::INDEX.with_lanes(found.graph.dtype(nodes[0]).lanes());
                Some(found.graph.int(dtype, displaced(found.graph, nodes[0], MOST_OFFSET).1))
            })
            .with_function("run", move |found, nodes| {
                let run = own_mut(found.context).take_run(found.graph, nodes[0]);
                Some(found.graph.index(run as i64))
            })
            .with_predicate("is_param", |graph, _, nodes| graph.op(graph.storage(nodes[0])) == Op::Param)
            .with_predicate("is_only_written", move |graph, all, nodes| own(all).is(graph, nodes[0], Access::Write))
            .with_predicate("is_copied", move |_, all, nodes| own(all).is_copied(nodes[0]))
    }
}
