//! Runs the rules, and answers what they ask about the machine.

use std::sync::LazyLock;

use super::Convention;
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::render::Selector;
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{Id, Op};

#[derive(Default)]
pub(super) struct Machine {
    is_gpu: bool,
    /// Whether a masked load of words is one instruction.
    has_masked_loads: bool,
}

pub(super) fn select(convention: Convention, selection: &mut Selection<'_>) -> Result<()> {
    selection.place_barriers(u64::MAX)?;
    let is_gpu = convention == Convention::AmdGpu;
    let machine = Machine { is_gpu, has_masked_loads: !is_gpu && selection.target.vector_bytes() >= 32 };
    let rules = if selection.graph.may_have(&[Op::Custom]) { with_arm()? } else { rules()? };
    Selector::select(selection, rules, machine)
}

/// The value of the load that has matched, from what memory gave.
fn loaded(found: &mut Match<Selector<Machine>>, mut value: Id) -> Option<Id> {
    let (load, graph) = (found.root(), &mut *found.graph);
    // A GPU's locals start undefined, and an element that was never written must still have one value.
    if found.context.language.is_gpu && graph.op(graph.sources(load)[0]) != Op::Param {
        value = Selector::instruction(graph, rules().ok()?, "freeze", &[value])?;
    }
    Some(graph.cast(value, graph.dtype(load)))
}

/// The rules, with those that only kernels with Arm's dot products need.
pub(super) fn with_arm() -> Result<&'static PatternMatcher<Selector<Machine>>> {
    static RULES: LazyLock<Result<PatternMatcher<Selector<Machine>>>> = LazyLock::new(|| {
        let helpers = Helpers::new().with_ops(crate::backends::cpu::neon_ops().iter().cloned());
        Ok(rules()?.clone() + PatternMatcher::parse_with("llvm/arm.rules", include_str!("arm.rules"), helpers)?)
    });
    RULES.as_ref().map_err(Clone::clone)
}

fn rules() -> Result<&'static PatternMatcher<Selector<Machine>>> {
    static RULES: LazyLock<Result<PatternMatcher<Selector<Machine>>>> = LazyLock::new(|| {
        let helpers = Helpers::<Selector<Machine>>::new()
            .with_function("loaded", |found, nodes| loaded(found, nodes[0]))
            .with_predicate("is_gpu", |_, context, _| context.language.is_gpu)
            .with_predicate("has_masked_loads", |_, context, _| context.language.has_masked_loads);
        Selector::rules("llvm", include_str!("llvm.rules"), helpers)
    });
    RULES.as_ref().map_err(Clone::clone)
}
