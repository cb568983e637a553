//! A folder's schedules: steps that name axes by what they do in a kernel.

use super::manifest::{self, KernelKind, Recipe};
use crate::error::{Error, ErrorKind, Result};
use crate::lower::analysis::{Contraction, LoopNest, by_stride, number, outer_reductions};
use crate::lower::{Scheduler, Step};
use crate::uop::text::source::Source;
use crate::uop::{Graph, Id};

const ROLES: [&str; 5] = ["outer", "inner", "sum", "rows", "columns"];

/// The text of each recipe's steps, with the kernels that it is for.
pub(super) struct Recipes(Vec<(KernelKind, Vec<String>)>);

/// A step, in which `axis` gives the number for each `{NAME}`.
fn step(mut rest: &str, axis: impl Fn(&str) -> Result<u32>) -> Result<Step> {
    let mut text = String::new();
    while let Some((before, (name, after))) = rest.split_once('{').and_then(|(a, b)| Some((a, b.split_once('}')?))) {
        text += &format!("{before}r{}", axis(name)?);
        rest = after;
    }
    (text + rest).parse()
}

/// Which of the new axes `new1`, `new2`, ... is, counted from 0.
fn made(name: &str) -> Option<u32> {
    u32::from(name.strip_prefix("new")?.parse::<u16>().ok()?).checked_sub(1)
}

/// What kind of kernel a nest is, and its range in each of the [`ROLES`].
fn roles(graph: &Graph, nest: &LoopNest) -> (KernelKind, [Option<Id>; 5]) {
    let (ranges, product) = (by_stride(graph, nest.store, &nest.ranges), Contraction::under(graph, nest.store).next());
    let reduce = product.map(|product| product.reduce).or(outer_reductions(graph, nest.store).first().copied());
    let [rows, columns] = [0, 1].map(|side| product?.own_ranges(graph, side, &ranges).last().copied());
    let sum = reduce.and_then(|reduce| graph.sources(reduce)[1..].last().copied());
    let kind = match (product, reduce) {
        (Some(_), _) => KernelKind::Product,
        (_, Some(_)) => KernelKind::Reduction,
        _ => KernelKind::Map,
    };
    (kind, [ranges.first().copied(), ranges.last().copied(), sum, rows, columns])
}

impl Recipes {
    pub fn new(source: Source, recipes: &[Recipe]) -> Result<Self> {
        let known = |name: &str| match ROLES.contains(&name) || made(name).is_some() {
            true => Ok(0),
            false => Err(Error::new(
                ErrorKind::Parse,
                format!("`{{{name}}}` is no axis; there are {}, and new1, new2, ...", ROLES.join(", ")),
            )),
        };
        let read = |Recipe { kind, steps }: &Recipe| {
            let lines: Vec<String> =
                steps.get_ref().split([';', '\n']).filter(|line| !line.trim().is_empty()).map(String::from).collect();
            let checked = lines.iter().try_for_each(|line| step(line, known).map(drop));
            checked.map(|()| (*kind, lines)).map_err(|error| manifest::blame(source, steps, error))
        };
        recipes.iter().map(read).collect::<Result<_>>().map(Self)
    }

    /// Applies the first recipe that fits the kernel, or else the built-in heuristic.
    pub fn schedule(&self, scheduler: &mut Scheduler<'_>) {
        if let Some(nest) = scheduler.unscheduled_nests().last().and_then(|&key| scheduler.nest(key).ok()) {
            let ((kind, ranges), first) = (roles(scheduler.graph(), &nest), scheduler.next_axis());
            let axes = ranges.map(|range| Some(number(scheduler.graph(), range?)));
            let axis = |name: &str| {
                let found = made(name)
                    .map(|later| first + later)
                    .or_else(|| axes[ROLES.iter().position(|role| *role == name)?]);
                found.ok_or_else(|| Error::new(ErrorKind::Schedule, format!("the kernel has no `{{{name}}}`")))
            };
            for (_, lines) in self.0.iter().filter(|(own, _)| *own == kind) {
                if scheduler.attempt(|scheduler| lines.iter().try_for_each(|line| scheduler.apply(step(line, axis)?))) {
                    return;
                }
            }
        }
        scheduler.by_default().unwrap_or_else(|error| scheduler.refuse(error));
    }
}
