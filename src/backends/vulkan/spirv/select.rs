//! Runs the rules, and answers what they ask about the device and about accesses.

use std::sync::LazyLock;

use crate::backends::vulkan::limits::{Feature, Limits, MOST_GROUPS};
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::analysis::{Alignments, displaced, kind};
use crate::lower::render::Selector;
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{Access, AxisKind, DType, Graph, Id, Nest, Op, StepKind};

/// What is taken off an index as a constant, in elements.
const MOST_OFFSET: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Facts {
    lacking: Vec<Feature>,
    params: Vec<(Id, Access)>,
    alignments: Alignments,
    /// The positions of the params that vectors are moved from or to; `None` if those may not be aligned.
    aligned: Option<Vec<usize>>,
    orders_params: bool,
}

pub(super) fn select(selection: &mut Selection<'_>, limits: &Limits) -> Result<()> {
    selection.place_barriers(MOST_GROUPS)?;
    let facts = Facts {
        lacking: Feature::ALL.into_iter().filter(|&feature| !limits.has(feature)).collect(),
        params: selection.params.into(),
        alignments: Alignments::under(selection.graph, selection.body),
        aligned: selection.assumes_alignment.then(Vec::new),
        orders_params: selection.graph.may_have(&[Op::Barrier]) && orders_params(selection)?,
    };
    selection.needs.aligned = Selector::select_and_learn(selection, rules()?, facts)?.aligned.unwrap_or_default();
    Ok(())
}

/// Whether a barrier can come after an access to a param that is written. Any other needs to order only locals.
fn orders_params(&Selection { ref graph, body, params, .. }: &Selection<'_>) -> Result<bool> {
    let (mut depth, mut is_touched, mut has_barrier) = (0, false, false);
    for step in Nest::new(graph, body)?.steps() {
        let (node, sources) = (step.node(), graph.sources(step.node()));
        let is_written = |memory: Id| params.iter().any(|&(param, access)| param == memory && access != Access::Read);
        match step.kind() {
            StepKind::Open | StepKind::Close if kind(graph, node) == AxisKind::Thread => {}
            StepKind::Open => depth += 1,
            StepKind::Close => depth -= 1,
            _ => is_touched |= graph.accesses(node).iter().any(|&(at, _)| is_written(graph.storage(sources[at]))),
        }
        // A barrier in a loop also comes after all else in that loop.
        has_barrier = graph.op(node) == Op::Barrier || (has_barrier && depth > 0);
        if is_touched && has_barrier {
            return Ok(true);
        }
    }
    Ok(false)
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
            .with_predicate("orders_params", |_, facts, _| facts.language.orders_params)
            .with_predicate("fuses", |_, facts, _| !facts.language.lacking.contains(&Feature::Fma))
            .with_predicate("has_doubles", |_, facts, _| !facts.language.lacking.contains(&Feature::Doubles));
        Selector::rules("spirv", &std::fs::read_to_string("/work/vk/src/backends/vulkan/spirv/spirv.rules").unwrap_or(include_str!("spirv.rules").into()), helpers)
    });
    RULES.as_ref().map_err(Clone::clone)
}
