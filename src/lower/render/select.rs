//! Runs the rules for C, and answers what they ask about the dialect, masks and accesses.

use std::sync::{Arc, LazyLock};

use super::selector::stored;
use super::values::padded;
use super::{Dialect, Intrinsic, Prelude, Selector};
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::analysis::Contraction;
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{DType, Graph, Id, IdMap, Op, Scalar, Sources, scalar};

/// What is known of the kernel before any rule fires.
pub(super) struct Facts {
    /// With none, as for the prover, every intrinsic counts as spelled.
    dialect: Option<Arc<dyn Dialect>>,
    mask_lane: Scalar,
    has_work_groups: bool,
    /// For each node, how many folds use it.
    folds_of: IdMap<u32>,
}

impl Default for Facts {
    fn default() -> Self {
        Self { dialect: None, mask_lane: Scalar::I32, has_work_groups: false, folds_of: IdMap::default() }
    }
}

impl Facts {
    fn spells(&self, intrinsic: Intrinsic, dtype: DType, arguments: usize) -> bool {
        let spelling = |dialect: &Arc<dyn Dialect>| {
            dialect.intrinsic(&mut Prelude::discarded(), intrinsic, padded(dtype), &["a", "b", "c"][..arguments])
        };
        self.dialect.as_ref().is_none_or(|dialect| spelling(dialect).is_some())
    }
}

type Found<'m, 'a> = &'m mut Match<'a, Selector<Facts>>;

pub(super) fn select(dialect: Arc<dyn Dialect>, selection: &mut Selection<'_>) -> Result<()> {
    selection.place_barriers(1)?;
    let (graph, mut folds_of) = (&*selection.graph, IdMap::default());
    let nodes = graph.postorder(selection.body);
    for &reduce in nodes.iter().filter(|&&id| graph.op(id) == Op::Reduce) {
        let is_fused = |sum: &Contraction| sum.mask.is_none() && graph.dtype(reduce).is_float();
        let factors = Contraction::of(graph, reduce).filter(is_fused).map(|sum| sum.factors);
        for &used in factors.as_ref().map_or(&graph.sources(reduce)[..1], |factors| factors) {
            *folds_of.entry(if graph.op(used) == Op::Prefetch { graph.sources(used)[0] } else { used }).or_default() +=
                1;
        }
    }
    let (mask_lane, has_work_groups) = (commonest_mask_lane(graph, &nodes), selection.target.work_group_items() > 1);
    Selector::select(selection, rules()?, Facts { dialect: Some(dialect), mask_lane, has_work_groups, folds_of })
}

/// Masks all have one width, chosen so that most need no conversion.
fn commonest_mask_lane(graph: &Graph, nodes: &[Id]) -> Scalar {
    let mut uses = [0; 9];
    for &node in nodes.iter().filter(|&&node| graph.op(node).is_comparison() || graph.op(node) == Op::Where) {
        let data = graph.dtype(graph.sources(node)[1]);
        uses[data.scalar().bytes()] += usize::from(data.is_vector() && !data.is_bool());
    }
    let preferred = if nodes.iter().any(|&node| graph.dtype(node).lanes() > 16) { Scalar::I8 } else { Scalar::I32 };
    [Scalar::I8, Scalar::I16, Scalar::I64, Scalar::I32]
        .into_iter()
        .max_by_key(|&lane| (uses[lane.bytes()], lane == preferred))
        .unwrap_or(preferred)
}

fn instruction(graph: &mut Graph, name: &str, sources: &[Id]) -> Option<Id> {
    Selector::instruction(graph, rules().ok()?, name, sources)
}

/// The dtype of integers as wide as a value's lanes.
fn integers(graph: &Graph, value: Id, is_signed: bool) -> DType {
    let dtype = graph.dtype(value);
    dtype.with_scalar(dtype.scalar().to_int(is_signed))
}

/// A value's bits as such integers.
fn as_integers(graph: &mut Graph, value: Id, is_signed: bool) -> Id {
    let dtype = integers(graph, value, is_signed);
    match graph.const_bits(value) {
        Some(bits) => graph.constant(dtype, scalar::wrap(dtype.scalar(), bits)),
        None if graph.dtype(value).is_int() => graph.cast(value, dtype),
        None => graph.bitcast(value, dtype),
    }
}

/// The mask that holds a vector of `bool`.
fn held(found: Found, flags: Id) -> Option<Id> {
    let like = found.graph.constant(found.graph.dtype(flags).with_scalar(found.context.language.mask_lane), 0);
    instruction(found.graph, "c.mask", &[like, flags])
}

/// A gate that joins one mask with scalar conditions, as those and that mask.
fn split(graph: &Graph, gate: Id) -> (Sources, Id) {
    let (mut masks, mut conditions, mut rest) = (Sources::new(), Sources::new(), Some(gate));
    while let Some(mut part) = rest.take().filter(|_| masks.len() < 2) {
        if let (Op::And, &[earlier, last]) = (graph.op(part), graph.sources(part)) {
            (rest, part) = (Some(earlier), last);
        }
        if graph.op(part) == Op::Splat { conditions.push(graph.sources(part)[0]) } else { masks.push(part) }
    }
    if let [mask] = masks[..] { (conditions, mask) } else { (Sources::new(), gate) }
}

/// The value of the load that has matched, from what memory gave.
fn loaded(found: Found, mut value: Id) -> Option<Id> {
    let (load, facts, graph) = (found.root(), &found.context.language, &mut *found.graph);
    let is_reused = graph.dtype(load).is_vector() && facts.folds_of.get(&load).is_some_and(|&folds| folds > 1);
    if is_reused && facts.spells(Intrinsic::InRegister, graph.dtype(value), 1) {
        value = instruction(graph, "c.in_register", &[value])?;
    }
    Some(graph.cast(value, graph.dtype(load)))
}

/// The indices of a gather before they were widened.
fn narrow(graph: &Graph, index: Id) -> Id {
    let is_widened = graph.op(index) == Op::Cast && graph.dtype(index).is_vector();
    let is_word = |&source: &Id| is_widened && graph.dtype(source).scalar() == Scalar::I32;
    graph.sources(index).first().copied().filter(is_word).unwrap_or(index)
}

fn helpers() -> Helpers<Selector<Facts>> {
    let mut helpers = Helpers::<Selector<Facts>>::new()
        .with_function("signed", |found, nodes| Some(as_integers(found.graph, nodes[0], true)))
        .with_function("unsigned", |found, nodes| Some(as_integers(found.graph, nodes[0], false)))
        .with_function("reinterpreted", |found, nodes| {
            Some(found.graph.dtype(found.root())).map(|dtype| found.graph.bitcast(nodes[0], dtype))
        })
        .with_function("picked", |found, nodes| Some(found.root()).map(|pick| found.graph.with_sources(pick, nodes)))
        .with_function("no_mask", |found, nodes| Some(found.graph.constant(integers(found.graph, nodes[0], true), 0)))
        .with_function("held", |found, nodes| held(found, nodes[0]))
        .with_function("mask", |found, nodes| {
            held(found, nodes[0]).map(|mask| found.graph.cast(mask, integers(found.graph, nodes[1], true)))
        })
        .with_function("flags", |found, nodes| {
            let mask = found.graph.cast(nodes[0], found.context.language.mask_lane);
            instruction(found.graph, "c.flags", &[mask])
        })
        .with_function("varying", |found, nodes| Some(split(found.graph, nodes[0]).1))
        .with_function("conditions", |found, nodes| {
            let all = split(found.graph, nodes[0]).0.into_iter().reduce(|a, b| found.graph.apply(Op::And, &[a, b]));
            all.or_else(|| Some(found.graph.boolean(true)))
        })
        .with_function("narrow", |found, nodes| Some(narrow(found.graph, nodes[0])))
        .with_function("loaded", |found, nodes| loaded(found, nodes[0]))
        .with_predicate("is_block", |graph, context, nodes| {
            !context.language.has_work_groups && Contraction::of(graph, nodes[0]).is_some()
        })
        .with_predicate("spells_all", |graph, Selector { language, .. }, nodes| {
            language.spells(Intrinsic::All, graph.dtype(nodes[0]).with_scalar(language.mask_lane), 1)
        });
    for (name, intrinsic, arguments) in [
        ("spells_max", Intrinsic::Op(Op::Max), 2),
        ("spells_greater", Intrinsic::Greater, 2),
        ("spells_masked_load", Intrinsic::MaskedLoad, 2),
        ("spells_masked_store", Intrinsic::MaskedStore, 3),
        ("spells_prefetch", Intrinsic::Prefetch, 1),
    ] {
        helpers = helpers.with_predicate(name, move |graph, context, nodes| {
            context.language.spells(intrinsic, stored(graph, nodes[0]), arguments)
        });
    }
    helpers
}

pub(super) fn rules() -> Result<&'static PatternMatcher<Selector<Facts>>> {
    static RULES: LazyLock<Result<PatternMatcher<Selector<Facts>>>> =
        LazyLock::new(|| Selector::rules("c", include_str!("rules/c.rules"), helpers()));
    RULES.as_ref().map_err(Clone::clone)
}
