//! Runs the rules, and answers what they ask about the device and about accesses.

use std::sync::LazyLock;

use crate::backends::vulkan::limits::{FEATURES, Limits, MOST_GROUPS};
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::analysis::{Alignments, displaced};
use crate::lower::render::Selector;
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{Access, DType, Graph, Id, IdSet, Op};

/// What is taken off an index as a constant, in elements.
const MOST_OFFSET: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Facts {
    lacking: Vec<&'static str>,
    params: Vec<(Id, Access)>,
    alignments: Alignments,
    /// The positions of the params that vectors are moved from or to; `None` if those may not be aligned.
    aligned: Option<Vec<usize>>,
    orders_params: bool,
    /// The stores that belong to a batch of copies.
    copied: IdSet,
}

pub(super) fn select(selection: &mut Selection<'_>, limits: &Limits) -> Result<()> {
    selection.place_barriers(MOST_GROUPS)?;
    let batches =
        selection.graph.postorder(selection.body).into_iter().filter(|&id| selection.graph.op(id) == Op::Async);
    let facts = Facts {
        lacking: FEATURES.into_iter().filter(|feature| !limits.has(feature)).collect(),
        params: selection.params.into(),
        alignments: Alignments::under(selection.graph, selection.body),
        aligned: selection.assumes_alignment.then(Vec::new),
        orders_params: selection.barriers_order_params()?,
        copied: batches.flat_map(|batch| selection.graph.writers(batch)).collect(),
    };
    selection.needs.aligned = Selector::select_and_learn(selection, rules()?, facts)?.aligned.unwrap_or_default();
    Ok(())
}

/// The lanes of an access that one instruction moves.
fn run(found: &mut Match<Selector<Facts>>, access: Id) -> u64 {
    let (graph, facts): (&Graph, _) = (found.graph, &mut found.context.language);
    let (memory, index) = (graph.storage(graph.sources(access)[0]), graph.sources(access)[1]);
    let dtype = graph.dtype(if graph.op(access) == Op::Store { graph.sources(access)[2] } else { access });
    let is_by_lanes = graph.gate(access).into_iter().chain([index]).any(|id| graph.dtype(id).is_vector());
    let run =
        facts.alignments.of(index).min(1 << dtype.lanes().trailing_zeros()).min(16 / dtype.scalar().bytes() as u64);
    match (facts.params.iter().position(|&(param, _)| param == memory), &mut facts.aligned) {
        _ if is_by_lanes || run == 1 => return 1,
        (Some(_), None) => return 1,
        (Some(position), Some(aligned)) if !aligned.contains(&position) => aligned.push(position),
        _ => {}
    }
    run
}

pub(super) fn rules() -> Result<&'static PatternMatcher<Selector<Facts>>> {
    static RULES: LazyLock<Result<PatternMatcher<Selector<Facts>>>> = LazyLock::new(|| {
        let helpers = Helpers::<Selector<Facts>>::new()
            .with_function("by_halves", |found, nodes| Selection::by_halves(found.graph, nodes[0]))
            .with_function("storage", |found, nodes| Some(found.graph.storage(nodes[0])))
            .with_function("base", |found, nodes| Some(displaced(found.graph, nodes[0], MOST_OFFSET).0))
            .with_function("displacement", |found, nodes| {
                let dtype = DType::INDEX.with_lanes(found.graph.dtype(nodes[0]).lanes());
                Some(found.graph.int(dtype, displaced(found.graph, nodes[0], MOST_OFFSET).1))
            })
            .with_function("run", |found, nodes| Some(run(found, nodes[0])).map(|run| found.graph.index(run as i64)))
            .with_predicate("is_param", |graph, _, nodes| graph.op(graph.storage(nodes[0])) == Op::Param)
            .with_predicate("is_only_written", |graph, facts, nodes| {
                facts.language.params.contains(&(graph.storage(nodes[0]), Access::Write))
            })
            .with_predicate("is_copied", |_, facts, nodes| facts.language.copied.contains(&nodes[0]))
            .with_predicate("orders_params", |_, facts, _| facts.language.orders_params)
            .with_predicate("fuses", |_, facts, _| !facts.language.lacking.contains(&"fma"))
            .with_predicate("has_doubles", |_, facts, _| !facts.language.lacking.contains(&"doubles"));
        Selector::rules("spirv", include_str!("spirv.rules"), helpers)
    });
    RULES.as_ref().map_err(Clone::clone)
}
