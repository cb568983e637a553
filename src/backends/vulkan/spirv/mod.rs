//! SPIR-V: the rules turn a kernel's ops into instructions, `print` lays those out in loops as assembly, and `assemble` makes
//! a module of that.

mod access;
mod assemble;
mod matrix;
mod module;
mod print;

use std::sync::LazyLock;

pub(super) use assemble::assemble;
pub(super) use matrix::probe;

use super::limits::{Limits, MOST_GROUPS};
use crate::error::Result;
use crate::lower::render::{Accesses, Kernel, Renderer, Selector};
use crate::lower::{OpSet, Selection, Stage, Target, Warps, library_rules, zero_test_rules};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::Scalar::{self, F16, F32, F64, I32, I64, Index, U32, U64};
use crate::uop::{Engine, Op, OpDecl, Space};

/// What the rules ask about. With no limits every rule can fire, which is how they are proved.
#[derive(Default)]
struct Facts {
    accesses: Accesses,
    orders_params: bool,
    limits: Option<Limits>,
}

static RULES: LazyLock<Result<PatternMatcher<Selector<Facts>>>> = LazyLock::new(|| {
    let has = |facts: &Selector<Facts>, feature| facts.language.limits.as_ref().map(|limits| limits.has(feature));
    let helpers = Helpers::<Selector<Facts>>::new()
        .with_function("in_all_lanes", |found, nodes| Selection::in_all_lanes(found.graph, nodes[0]))
        .with_predicate("orders_params", |_, facts, _| facts.language.orders_params)
        .with_predicate("fuses", move |_, facts, _| has(facts, "fma") != Some(false))
        .with_predicate("has_doubles", move |_, facts, _| has(facts, "doubles") == Some(true))
        .with_predicate("drops_zeros", move |_, facts, _| has(facts, "fma") != Some(true));
    let helpers = Accesses::helpers(helpers, |own| &own.language.accesses, |own| &mut own.language.accesses);
    Selector::rules("spirv", include_str!("spirv.rules"), helpers)
});

struct SpirV(Limits);

impl Renderer for SpirV {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        selection.place_barriers(MOST_GROUPS)?;
        let (accesses, orders_params) = (Accesses::of(selection), selection.barriers_order_params()?);
        let facts = Facts { accesses, orders_params, limits: Some(self.0.clone()) };
        let facts = Selector::select_and_learn(selection, RULES.as_ref().map_err(Clone::clone)?, facts)?;
        (selection.needs.aligned, selection.needs.loops_over_groups) = (facts.accesses.aligned, true);
        Ok(())
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| print::module(kernel, &self.0))
    }

    fn spells(&self, op: &OpDecl) -> bool {
        op.spelling.split_whitespace().any(|word| word.starts_with("Op"))
    }

    fn rules(&self) -> PatternMatcher {
        RULES.as_ref().map(|rules| rules.with_context(Default::default)).unwrap_or_default()
    }
}

pub(super) fn target(limits: &Limits) -> Result<Target> {
    static UNFUSED: LazyLock<Result<PatternMatcher>> =
        LazyLock::new(|| PatternMatcher::parse("spirv/unfused.rules", include_str!("unfused.rules")));
    let Limits { items, shared_bytes, multiprocessors, .. } = *limits;
    let given = |feature: &str, scalars: &'static [Scalar]| if limits.has(feature) { scalars } else { &[] };
    let mut ops = OpSet::basic()
        .with(&[Op::Atomic], &[F32, I32, U32])
        .with(&[Op::Atomic], given("atomics", &[F64, I64, U64, Index]))
        .with(&[Op::Fma], given("fma", &[F32, F64]))
        .with(&[Op::Exp2], given("exp2", &[F32]))
        .with(&[Op::Add, Op::Sub, Op::Mul], given("halves", &[F16]));
    ops = if limits.has("halves") { ops.with_casts(F16, F32) } else { ops };
    // Where `Fma` may only flush subnormals, schedules still use it, but an `fma` that a program asks for is exact.
    let (unfused, fuses) = (UNFUSED.clone()?.filter(|_| limits.has("doubles")), limits.has("fma"));
    let asked_for = unfused.filter(|rule| fuses && !limits.has("tiny") && rule.name() == "unfused_single");
    let target = Target::new(&format!("vulkan:{},{multiprocessors}", limits.requirements()), SpirV(limits.clone()))
        .with_work_groups(items)
        .with_spaces(&[Space::Shared])
        .with_engines(&[Engine::Copy])
        .with_local_bytes(shared_bytes)
        .with_local_alignment(16)
        .with_vectors(16, 64)
        .with_largest_buffer(limits.largest_buffer)
        .with_narrow_indices()
        .with_ops(if limits.has("doubles") { ops } else { ops.without(F64) })
        .with_rules(Stage::Input, asked_for)
        .with_rules(Stage::Decompose, zero_test_rules() + library_rules()? + unfused.filter(|_| !fuses));
    let (unit, warps) = (matrix::ALONG.unit(&[F16], 32), Warps::new(multiprocessors, shared_bytes));
    let warps = if limits.has("matrices") && limits.has("halves") { warps.with_matrix_unit(unit) } else { warps };
    let with_warps = target.clone().with_warps(warps).with_spaces(&[Space::Shared, Space::Registers]);
    Ok(if limits.has("warps") { with_warps.with_local_bytes(2 * shared_bytes) } else { target })
}
