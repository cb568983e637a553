//! From calls of plain loops to calls of source text, for any target. [`Stage`] lists the steps on the way.

mod accumulate;
pub mod analysis;
mod arguments;
mod bytes;
mod calls;
mod decompose;
mod dot_meaning;
mod dot_product;
mod estimate;
mod forms;
mod formula;
mod fuse;
mod groups;
mod guard;
mod kernel;
mod kernel_name;
mod launch;
mod listing;
mod long_sums;
mod loops;
mod narrow;
mod op_set;
mod options;
mod partition;
mod passes;
mod permutations;
mod pipeline;
pub mod render;
mod rounding;
mod schedule;
mod select;
mod side_by_side;
mod spellings;
mod strided;
mod symbolic;
mod target;
mod tuning;
mod units;
mod vectorise;
mod widths;

pub use decompose::zero_test_rules;
pub use dot_product::DotProduct;
pub use estimate::Estimate;
pub use formula::library_rules;
pub(crate) use loops::substitute;
pub use op_set::OpSet;
pub use options::{Options, Stage};
pub use schedule::{Dimension, GroupPlan, MatrixUnit, Schedule, Scheduled, Scheduler, Site, Step, Tail, Warps};
pub use select::Selection;
pub use target::Target;
pub use tuning::Tuning;

use crate::error::Result;
use crate::rewrite::{Observer, PatternMatcher};
use crate::uop::Program;

/// The program with every kernel rendered as a `code` node.
pub fn lower(program: &Program, target: &Target, options: &Options) -> Result<Program> {
    lower_to(program, target, options, Stage::Source)
}

/// Like [`lower`], for buffers on several devices. `targets` gets a device's name, or `None` for the program's own.
pub fn lower_across(
    program: &Program,
    targets: &dyn Fn(Option<&str>) -> Result<Target>,
    options: &Options,
) -> Result<Program> {
    lower_across_observed(program, targets, options, None)
}

pub(crate) fn lower_across_observed(
    program: &Program,
    targets: &dyn Fn(Option<&str>) -> Result<Target>,
    options: &Options,
    observer: Option<&mut dyn Observer>,
) -> Result<Program> {
    Ok(pipeline::run(program, targets, options, Stage::Source, observer)?.0)
}

/// The program after a stage.
pub fn lower_to(program: &Program, target: &Target, options: &Options, stage: Stage) -> Result<Program> {
    Ok(pipeline::run(program, &|_| Ok(target.clone()), options, stage, None)?.0)
}

/// Like [`lower_to`], on one thread, telling the observer of every firing, and of each kernel after each stage.
pub fn lower_observed(
    program: &Program,
    target: &Target,
    options: &Options,
    stage: Stage,
    observer: &mut dyn Observer,
) -> Result<Program> {
    Ok(pipeline::run(program, &|_| Ok(target.clone()), options, stage, Some(observer))?.0)
}

/// The program after a stage as text: `.uop` text, except for the steps of `linear` and the source of `source`.
pub fn listing(program: &Program, target: &Target, options: &Options, stage: Stage) -> Result<String> {
    listing_observed(program, target, options, stage, None)
}

pub(crate) fn listing_observed(
    program: &Program,
    target: &Target,
    options: &Options,
    stage: Stage,
    observer: Option<&mut dyn Observer>,
) -> Result<String> {
    let (lowered, schedules) = pipeline::run(program, &|_| Ok(target.clone()), options, stage, observer)?;
    listing::listing(&lowered, &schedules, target, stage).map_err(|error| options.blame_spellings(error))
}

/// Each kernel that is left after fusion, with its schedule.
pub fn schedules(program: &Program, target: &Target, options: &Options) -> Result<Vec<Scheduled>> {
    Ok(pipeline::run(program, &|_| Ok(target.clone()), options, Stage::Schedule, None)?.1)
}

/// The built-in simplifier, with the rules of fast math if the options allow it.
pub fn simplifier(options: &Options) -> Result<PatternMatcher> {
    let rules = symbolic::simplifiers()?;
    Ok(if options.fast_math { &rules.fast_math + &rules.all } else { rules.all.clone() })
}

/// The built-in rules that rewrite what a target lacks; their context is that target.
pub fn decompositions() -> Result<PatternMatcher<Target>> {
    decompose::decompositions().map(|rules| &rules.ops + &rules.floor)
}
