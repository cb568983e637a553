//! Runs the rules, and answers what they ask about the device.

use std::sync::LazyLock;

use crate::backends::vulkan::limits::{Limits, MOST_GROUPS};
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::render::{Accesses, Selector};
use crate::rewrite::{Helpers, PatternMatcher};

/// By default every rule can fire, which is how they are proved.
#[derive(Default)]
pub(super) struct Facts {
    accesses: Accesses,
    orders_params: bool,
    lacks_fma: bool,
    is_gpu: bool,
    has_doubles: bool,
}

pub(super) fn select(selection: &mut Selection<'_>, limits: &Limits) -> Result<()> {
    selection.place_barriers(MOST_GROUPS)?;
    let (accesses, orders_params) = (Accesses::of(selection), selection.barriers_order_params()?);
    let (lacks_fma, has_doubles) = (!limits.has("fma"), limits.has("doubles"));
    let facts = Facts { accesses, orders_params, lacks_fma, is_gpu: !lacks_fma, has_doubles };
    let aligned = Selector::select_and_learn(selection, rules()?, facts)?.accesses.aligned;
    (selection.needs.aligned, selection.needs.loops_over_groups) = (aligned, true);
    Ok(())
}

pub(super) fn rules() -> Result<&'static PatternMatcher<Selector<Facts>>> {
    static RULES: LazyLock<Result<PatternMatcher<Selector<Facts>>>> = LazyLock::new(|| {
        let helpers = Helpers::<Selector<Facts>>::new()
            .with_predicate("orders_params", |_, facts, _| facts.language.orders_params)
            .with_predicate("fuses", |_, facts, _| !facts.language.lacks_fma)
            .with_predicate("has_doubles", |_, facts, _| facts.language.has_doubles)
            .with_predicate("drops_zeros", |_, facts, _| !facts.language.is_gpu);
        let helpers = Accesses::helpers(helpers, |own| &own.language.accesses, |own| &mut own.language.accesses);
        Selector::rules("spirv", include_str!("spirv.rules"), helpers)
    });
    RULES.as_ref().map_err(Clone::clone)
}
