//! Symbolic simplification. Local algebra is in text rules; what needs whole sums or loops is here.

mod arithmetic;
mod division;
mod gates;
mod products;
mod sums;

use std::sync::LazyLock;

pub(crate) use arithmetic::evaluate;
pub(crate) use division::Divider;
pub(crate) use gates::{also_gated, with_gate};

use super::analysis::{Facts, Linear};
use crate::error::Result;
use crate::rewrite::{Match, PatternMatcher};
use crate::uop::{DType, Graph, Id, Op};

/// A rule that is a function of the matched node alone.
type Fold = fn(&mut Graph, Id) -> Option<Id>;

trait WithFold: Sized {
    fn with_fold(self, name: &str, pattern: &str, fold: Fold) -> Result<Self>;
}

impl WithFold for PatternMatcher {
    #[track_caller]
    fn with_fold(self, name: &str, pattern: &str, fold: Fold) -> Result<Self> {
        self.with_rule(name, pattern, move |found: &mut Match<()>| {
            let root = found.root();
            fold(found.graph, root)
        })
    }
}

fn pair(graph: &Graph, id: Id) -> (Id, Id) {
    (graph.sources(id)[0], graph.sources(id)[1])
}

fn fold_division(graph: &mut Graph, id: Id) -> Option<Id> {
    let (op, dtype, (x, divisor)) = (graph.op(id), graph.dtype(id), pair(graph, id));
    Divider { graph, facts: &Facts::default(), dtype }.fold(op, x, divisor)
}

fn value_rules() -> Result<PatternMatcher> {
    let foldable = Op::all()
        .filter(|op| op.lanewise_arity().is_some() || matches!(op, Op::Bitcast | Op::Splat | Op::Pick | Op::Var));
    let any_foldable = foldable.map(|op| format!("{op}(...)")).collect::<Vec<_>>().join(" || ");
    let constants = PatternMatcher::default().with_fold("fold_constant", &any_foldable, arithmetic::constant)?;
    let algebra = PatternMatcher::parse("algebra.rules", include_str!("../rules/algebra.rules"))?;
    (constants + algebra)
        .with_fold(
            "canonical_sum",
            "add(a, b) || sub(a, b) || mul(a, b) || neg(a) if a: int",
            arithmetic::canonical_sum,
        )?
        .with_fold("fold_division", "floordiv(a, b) || floormod(a, b)", fold_division)?
        .with_fold("canonical_less", "lt(a, b) if a: int", |graph, id| {
            let (a, b) = pair(graph, id);
            arithmetic::less(graph, &Facts::default(), a, b)
        })?
        .with_fold("not_less", "lt(a, b) != true if a: int", |graph, id| {
            let (first, second) = pair(graph, id);
            let (a, b) = pair(graph, if graph.op(first) == Op::Lt { first } else { second });
            arithmetic::not_less(graph, a, b)
        })?
        .with_fold("decide_equality", "eq(a, b) || ne(a, b) if a: int", |graph, id| {
            let (a, b) = pair(graph, id);
            arithmetic::equality(graph, id, a, b)
        })?
        .with_fold("index_under_gate", "load(p, i, gate) || store(p, i, v, gate)", gates::gated_access)?
        .with_fold("select_into_gate", "where(c, a, b)", gates::select_into_gate)?
        .with_fold("trivial_reduce", "reduce(v, ranges...)", sums::trivial)?
        .with_fold("single_point_loop", "reduce(v, ranges...) || end(v, ranges...)", sums::single_point)
}

fn loop_rules() -> Result<PatternMatcher> {
    const REDUCE: &str = "reduce(v, ranges...)";
    let using = |freedom: &str| format!("{REDUCE} using {freedom}");
    PatternMatcher::parse("sums.rules", include_str!("../rules/sums.rules"))?
        .with_fold("assume_condition", "where(c, a, b)", gates::assume_condition)?
        .with_fold("choose_again", "where(c, a, b)", gates::choose_again)?
        .with_fold("flatten_reduce", &using("reorder"), sums::flatten)?
        .with_fold("one_hot_gather", REDUCE, sums::one_hot)?
        .with_fold("closed_form_sum", &using("reorder"), sums::closed_form)?
        .with_fold("hoist_factors", &using("factor"), sums::hoist_factors)?
        .with_fold("join_ranges", &using("reorder"), sums::join_ranges)
}

/// The built-in rule sets, compiled once.
pub(super) struct Simplifiers {
    /// Leaves loops as they are, so it can follow a schedule.
    pub values: PatternMatcher,
    pub all: PatternMatcher,
    pub fast_math: PatternMatcher,
}

pub(super) fn simplifiers() -> Result<&'static Simplifiers> {
    static BUILT: LazyLock<Result<Simplifiers>> = LazyLock::new(|| {
        let values = value_rules()?;
        let fast_math = PatternMatcher::parse("fast_math.rules", include_str!("../rules/fast_math.rules"))?;
        Ok(Simplifiers { all: values.clone() + loop_rules()?, values, fast_math })
    });
    BUILT.as_ref().map_err(Clone::clone)
}

/// One pass that folds the divisions which a change of ranges has made simpler. It keeps every range in place.
pub(super) fn fold_divisions(graph: &mut Graph, root: Id, nodes: &[Id]) -> Id {
    let is_division = |graph: &Graph, id: Id| matches!(graph.op(id), Op::FloorDiv | Op::FloorMod);
    let Some(oldest) = nodes.iter().copied().filter(|&id| is_division(graph, id)).min() else { return root };
    graph.transform(
        root,
        |_, id| id >= oldest,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            let folded = match graph.op(node) {
                _ if graph.dtype(node) != DType::INDEX => None,
                Op::FloorDiv | Op::FloorMod => fold_division(graph, node),
                Op::Add => {
                    let sum = Linear::of(graph, node);
                    Divider { graph, facts: &Facts::default(), dtype: DType::INDEX }
                        .recombine(&sum)
                        .map(|sum| sum.index(graph))
                }
                _ => None,
            };
            folded.unwrap_or(node)
        },
    )
}

/// The number of floor divisions and remainders under a node.
pub(super) fn divisions(graph: &Graph, root: Id) -> usize {
    graph.postorder(root).into_iter().filter(|&id| matches!(graph.op(id), Op::FloorDiv | Op::FloorMod)).count()
}
