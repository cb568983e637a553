//! What selection shares between the languages that leave some results undefined, as C and LLVM IR do.

use std::sync::LazyLock;

use crate::error::Result;
use crate::lower::select::{expose_fold, total_ops};
use crate::lower::{Selection, Target};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Arg, DType, Graph, Id, Op, Scalar};

/// The context of such a language's rules.
///
/// Shared rules run ahead of the language's. They expose folds ([`Selection::expose_folds`]), and leave it no
/// arithmetic on `bool`, no floor division, no `across` but the product of a mask, and no shift, division or cast
/// whose operands could make it undefined.
#[derive(Debug, Default)]
pub struct Selector<L> {
    /// What the language's own helpers know.
    pub language: L,
    target: Option<Target>,
    totals: i64,
}

impl<L: 'static> Selector<L> {
    /// The shared rules, and then those of `text`, which is `FOLDER/FOLDER.rules` in messages.
    ///
    /// It declares the instructions `div.i`, `rem.i` and `cast.i` (of a float to an integer). Beside `helpers` it can
    /// call `gate(access)`, which is `true` if there is none, `stored(value)`, which makes bytes of `bool`, and
    /// `zeros(load)` of the dtype that memory holds.
    pub fn rules(folder: &str, text: &str, helpers: Helpers<Self>) -> Result<PatternMatcher<Self>> {
        static WORDS: LazyLock<Result<PatternMatcher>> =
            LazyLock::new(|| PatternMatcher::parse("undefined.rules", include_str!("rules/undefined.rules")));
        let words = WORDS.as_ref().map_err(Clone::clone)?.declared_ops();
        let helpers = helpers
            .with_ops(words.iter().chain(total_ops()?).cloned())
            .with_function("gate", |found, nodes| {
                found.graph.gate(nodes[0]).or_else(|| Some(found.graph.boolean(true)))
            })
            .with_function("stored", |found, nodes| Some(found.graph.cast(nodes[0], stored(found.graph, nodes[0]))))
            .with_function("zeros", |found, nodes| Some(found.graph.constant(stored(found.graph, nodes[0]), 0)));
        let own = PatternMatcher::parse_with(&format!("{folder}/{folder}.rules"), text, helpers)?;
        let shared = Helpers::<Self>::new()
            .with_predicate("lacks", |_, _, _| true)
            .with_function("halves_then_lanes", |found, nodes| halves_then_lanes(found.graph, nodes[0]))
            .with_function("with_total", |found, nodes| {
                expose_fold(found.graph, nodes[0], found.context.target.as_ref()?, &mut found.context.totals)
            });
        let floor = PatternMatcher::parse_with("floor.rules", include_str!("../rules/floor.rules"), shared.clone())?;
        let shared = shared.with_ops(own.declared_ops().iter().filter(|op| op.name.ends_with(".i")).cloned());
        let name = format!("{folder}/portable.rules");
        Ok(PatternMatcher::parse_with(&name, include_str!("rules/portable.rules"), shared)? + floor + own)
    }

    /// Selects a kernel's instructions by such rules.
    pub fn select(selection: &mut Selection<'_>, rules: &PatternMatcher<Self>, language: L) -> Result<()> {
        Self::select_and_learn(selection, rules, language).map(drop)
    }

    /// The same, and gives back what the language's helpers have noted on the way.
    pub fn select_and_learn(selection: &mut Selection<'_>, rules: &PatternMatcher<Self>, language: L) -> Result<L> {
        let mut context = Self { language, target: Some(selection.target.clone()), totals: 0 };
        selection.rewrite(rules, &mut context).map(|()| context.language)
    }

    /// For a helper: a node of the instruction of this name, whose dtype follows from its sources.
    pub fn instruction(graph: &mut Graph, rules: &PatternMatcher<Self>, name: &str, sources: &[Id]) -> Option<Id> {
        let decl = rules.declared_ops().iter().find(|op| op.name == name)?;
        Some(graph.apply_with(Op::Custom, sources, Arg::Custom(decl.clone())))
    }
}

/// A `bool` takes a byte in memory.
pub(super) fn stored(graph: &Graph, value: Id) -> DType {
    let dtype = graph.dtype(value);
    if dtype.is_bool() { dtype.with_scalar(Scalar::U8) } else { dtype }
}

/// An `across` that folds halves onto each other while they are even and long, and then lane by lane.
fn halves_then_lanes(graph: &mut Graph, across: Id) -> Option<Id> {
    let (fold, mut vector) = (graph.fold_op(across)?, graph.sources(across)[0]);
    let mut lanes = graph.dtype(vector).lanes();
    while lanes.is_power_of_two() && lanes > 4 {
        lanes /= 2;
        let halves = [0, lanes].map(|first| graph.pick(vector, first..first + lanes));
        vector = graph.apply(fold, &halves);
    }
    // Compilers make a branch of the greater of two scalar floats, which the data then mispredict.
    if lanes == 4 && fold == Op::Max && graph.dtype(vector).is_float() {
        for flip in [2, 1] {
            let others = graph.pick(vector, (0..4).map(|lane| lane ^ flip));
            vector = graph.apply(fold, &[vector, others]);
        }
        lanes = 1;
    }
    let lanes: Vec<Id> = (0..lanes).map(|lane| graph.pick(vector, [lane])).collect();
    lanes.into_iter().reduce(|total, lane| graph.apply(fold, &[total, lane]))
}
