//! Rewrites what a target lacks into what it has.

use std::sync::LazyLock;

use super::Target;
use super::formula::Formula;
use super::symbolic::evaluate;
use crate::error::{Result, ensure};
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::updates::{tied, updates};
use crate::uop::{Bounds, DType, Graph, Id, Op, Scalar, Sources};

fn is_narrow(dtype: DType) -> bool {
    dtype.scalar().is_narrow_float()
}

/// A node's op, with the dtypes of its result and of its operand.
fn signature(graph: &Graph, id: Id) -> (Op, DType, DType) {
    let sources = graph.sources(id);
    let operand = if graph.op(id) == Op::Reduce { sources.first() } else { sources.last() };
    (graph.op(id), graph.dtype(id), graph.dtype(*operand.unwrap_or(&id)))
}

fn lacks(graph: &Graph, target: &Target, id: Id) -> bool {
    let (op, result, operand) = signature(graph, id);
    target.lacks(op, result, operand)
}

/// Fails if a node is left that the target has not listed. Group nodes and atomics that it lacks are gone by then.
pub(super) fn check_listed(graph: &Graph, target: &Target, id: Id) -> Result<()> {
    let (op, result, operand) = signature(graph, id);
    if matches!(op, Op::Order | Op::Atomic | Op::Effect) || super::groups::OPS[1..].contains(&op) {
        return Ok(());
    }
    let what = || match op {
        Op::Cast => format!("cast from {operand} to {result}"),
        _ => format!("{op} on {}", if op.is_comparison() { operand } else { result }.scalar()),
    };
    ensure!(target.ops().can_write(op, result, operand), Unsupported, "target {} has no {}", target.name(), what());
    Ok(())
}

/// Arithmetic on narrow floats in a wider type, rounded once: `f32` has digits enough for that, except for `fma`.
fn half_arithmetic(found: &mut Match<Target>, sum_to_odd: &Formula) -> Option<Id> {
    let (id, graph) = (found.root(), &mut *found.graph);
    let (op, dtype) = (graph.op(id), graph.dtype(id));
    if !lacks(graph, found.context, id) {
        return None;
    }
    let wide = if op == Op::Fma { DType::F64 } else { DType::F32 };
    let mut sources = Sources::from_slice(graph.sources(id));
    for source in &mut sources {
        *source = if is_narrow(graph.dtype(*source)) { graph.cast(*source, wide) } else { *source };
    }
    let result = match sources[..] {
        [a, b, c] if op == Op::Fma => {
            let product = graph.apply(Op::Mul, &[a, b]);
            sum_to_odd.apply(graph, &[product, c])
        }
        _ => graph.apply_with(op, &sources, graph.arg(id).clone()),
    };
    Some(graph.cast(result, dtype))
}

/// A cast to or from a narrow float by way of `f32`, still rounding only once.
fn half_cast(found: &mut Match<Target>, to_odd: &Formula) -> Option<Id> {
    let (id, mut value, graph) = (found.root(), found.get("x"), &mut *found.graph);
    let (from, to) = (graph.dtype(value), graph.dtype(id));
    if !(is_narrow(from) || is_narrow(to))
        || [from, to].iter().any(|side| side.scalar() == Scalar::F32)
        || !lacks(graph, found.context, id)
    {
        return None;
    }
    let is_within =
        |graph: &Graph, bits: u32| !from.is_int() || graph.bounds(value).within(Bounds::new(-(1 << bits), 1 << bits));
    // An integer that f32 would round is past the largest f16 or fp8 anyway.
    if from.scalar() == Scalar::F64 || (to.scalar() == Scalar::BF16 && !is_within(graph, 24)) {
        if !is_within(graph, 53) {
            value = fit_in_f64(graph, value);
        }
        let wide = graph.cast(value, DType::F64);
        value = to_odd.apply(graph, &[wide]);
    }
    let single = graph.cast(value, DType::F32);
    Some(graph.cast(single, to))
}

/// A 64-bit integer that `f64` holds exactly and that rounds like this one: a large one keeps its low bits as one.
fn fit_in_f64(graph: &mut Graph, value: Id) -> Id {
    let low = graph.apply_int(Op::And, value, 2047);
    let carried = graph.apply_int(Op::Add, low, 2047);
    let marked = graph.apply(Op::Or, &[value, carried]);
    let short = graph.apply_int(Op::And, marked, -2048);
    let high = graph.apply_int(Op::Shr, value, 52);
    let next = graph.apply_int(Op::Add, high, 1);
    let unsigned = graph.cast(next, DType::U64);
    let is_small = graph.apply_int(Op::Lt, unsigned, 2);
    graph.apply(Op::Where, &[is_small, value, short])
}

/// The meaning of a declared op that the renderer cannot spell, or whose accesses would need guards.
fn meaning(found: &mut Match<Target>) -> Option<Id> {
    let (id, graph) = (found.root(), &mut *found.graph);
    let decl = graph.declared(id).filter(|decl| decl.has_meaning())?.clone();
    let is_spelled = found.context.spells(&decl);
    if is_spelled && !decl.has_effects() {
        return None;
    }
    let meaning = graph.meaning(id).unwrap_or_else(|error| graph.fail(error));
    if is_spelled && super::guard::stays_inside(graph, id, meaning) {
        return None;
    }
    let accumulating = if decl.has_effects() { updates(graph, meaning, |a, b| a == b) } else { Vec::new() };
    Some(tied(graph, meaning, &accumulating))
}

/// The first node, with a quiet NaN for any NaN if the second can be the number that the third is.
fn quiet_beside(graph: &mut Graph, nodes: &[Id]) -> Id {
    let (value, nan) = (nodes[0], graph.float(graph.dtype(nodes[0]), f64::NAN));
    let is_quiet = match *graph.sources(value) {
        [test, first, kept] if graph.op(value) == Op::Where => {
            first == nan && test == graph.apply(Op::Ne, &[kept, kept])
        }
        _ => graph.const_float(value).is_some_and(|number| !number.is_nan()),
    };
    if is_quiet || graph.const_float(nodes[1]).is_some_and(|other| Some(other) != graph.const_float(nodes[2])) {
        return value;
    }
    let is_nan = graph.apply(Op::Ne, &[value, value]);
    graph.apply(Op::Where, &[is_nan, nan, value])
}

fn helpers() -> Helpers<Target> {
    macro_rules! formulas {
        ($($name:literal)*) => { [$((concat!($name, "_formula"), include_str!(concat!("formulas/", $name, ".uop"))),)* ] };
    }
    let mut helpers = Helpers::new()
        .with_function("quiet_beside", |found, nodes| Some(quiet_beside(found.graph, nodes)))
        .with_predicate("lacks", |graph, target: &Target, nodes| lacks(graph, target, nodes[0]))
        .with_predicate("fuses", |graph, target, nodes| {
            !target.lacks(Op::Fma, graph.dtype(nodes[0]), graph.dtype(nodes[0]))
        })
        .with_predicate("varies_like", |graph, _, nodes| graph.open_ranges(nodes[0]) == graph.open_ranges(nodes[1]));
    for (name, text) in formulas!("exp2" "log2" "sin" "from_f16" "to_f16" "from_bf16" "to_bf16" "from_e4m3" "to_e4m3" "from_e5m2" "to_e5m2")
    {
        let formula = Formula::new(name, &[text]);
        helpers = helpers.with_function(name, move |found, nodes| Some(formula.apply(found.graph, nodes)));
    }
    helpers
}

/// The rule sets, compiled once.
pub(super) struct Decompositions {
    pub ops: PatternMatcher<Target>,
    pub floor: PatternMatcher<Target>,
}

pub(super) fn decompositions() -> Result<&'static Decompositions> {
    static BUILT: LazyLock<Result<Decompositions>> = LazyLock::new(|| {
        let computes = |op: &Op| {
            !matches!(op, Op::Where | Op::Cast)
                && (op.lanewise_arity().is_some() || matches!(op, Op::Reduce | Op::Across))
        };
        let arithmetic = Op::all().filter(computes).map(|op| format!("{op}(x, ...)")).collect::<Vec<_>>().join(" || ");
        let to_odd = Formula::new("to_odd_f32.uop", &[include_str!("formulas/to_odd_f32.uop")]);
        let sum_to_odd = Formula::new("sum_to_odd.uop", &[include_str!("formulas/sum_to_odd.uop")]);
        let halves = PatternMatcher::default()
            .with_rule("widen_constant", "cast(const(c))", |found: &mut Match<Target>| {
                let root = found.root();
                evaluate(found.graph, root)
            })?
            .with_rule(
                "half_arithmetic",
                &format!("{arithmetic} if x: f16|bf16|f8e4m3|f8e5m2 using reorder within 1 ulp"),
                move |found| half_arithmetic(found, &sum_to_odd),
            )?
            .with_rule("half_cast", "cast(x)", move |found| half_cast(found, &to_odd))?
            .with_rule("meaning", "custom(...) || group.effect(...)", meaning)?;
        Ok(Decompositions {
            ops: halves
                + PatternMatcher::parse_with("decompose.rules", include_str!("rules/decompose.rules"), helpers())?,
            floor: PatternMatcher::parse_with("floor.rules", include_str!("rules/floor.rules"), helpers())?,
        })
    });
    BUILT.as_ref().map_err(Clone::clone)
}

/// Rules for the `decompose` stage of a target whose source LLVM may compile: they keep the sign of a zero from it.
pub fn zero_test_rules() -> PatternMatcher {
    static RULES: LazyLock<PatternMatcher> = LazyLock::new(|| {
        let rules = PatternMatcher::parse("zero_tests.rules", include_str!("rules/zero_tests.rules"));
        rules.expect("the built-in rules are well formed")
    });
    RULES.clone()
}
