//! Normal forms: a kernel that would do needless work, or that no schedule suits, as a few plain ones.
//!
//! Each form looks for one kind of computation, however it is spelt, and gives the loop nests to run in its place. Those
//! are simplified and looked at again, so forms compose: a transposed convolution splits into phases along one axis, and
//! then along the next.

mod grouped;
mod hoist;
mod masked;
mod phase_fit;
mod phases;
mod pieces;
mod scan;
mod scatter;
mod statements;
mod turned;
mod zero_points;

use hashbrown::HashMap;

use super::analysis::{LoopNest, extent, is_plain, points};
use super::calls::{Call, Calls, Entry, Slots, compacted};
use super::loops::{renumbered, row_major};
use super::passes::Passes;
use super::pipeline::Devices;
use super::{Stage, Target};
use crate::error::Result;
use crate::rewrite::Observer;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Role, Sources};

/// Rewrites of one kernel, past which its parts stay as they are.
const MOST_REWRITES: usize = 4096;
/// A temporary may have this many bytes, or this many times those of its kernel's buffers.
const LARGEST_TEMPORARY: (u64, u64) = (1 << 28, 16);

/// The nests that do the work of one, if it has this form and they are faster.
type Form = fn(&mut Draft<'_>, &LoopNest) -> Option<Vec<Id>>;

const FORMS: [(&str, Form); 13] = [
    ("box", statements::rectangular),
    ("piece", pieces::split),
    ("scatter", scatter::scatter),
    ("scan", scan::scan),
    ("product", hoist::nested_product),
    ("phase", phases::split),
    ("one_hot", masked::one_hot_product),
    ("masked", masked::masked_product),
    ("grouped", grouped::group_rows),
    ("zero_point", zero_points::apart),
    ("shared", hoist::repeated_reduction),
    ("turned", turned::turned_operand),
    ("planes", turned::turned_image),
];

/// A kernel while it is rewritten.
struct Draft<'a> {
    graph: &'a mut Graph,
    passes: &'a Passes,
    /// The dtype and size of each slot: the kernel's own, and then those of temporaries.
    slots: Vec<(DType, u64)>,
    largest_temporary: u64,
}

/// A temporary with one element for each point of some axes, the last of them innermost.
struct Table {
    param: Id,
    extents: Vec<u64>,
}

impl Table {
    fn index(&self, graph: &mut Graph, point: &[Id]) -> Id {
        row_major(graph, &point.iter().copied().zip(self.extents.iter().copied()).collect::<Vec<_>>())
    }

    fn at(&self, graph: &mut Graph, point: &[Id]) -> Id {
        let index = self.index(graph, point);
        graph.apply(Op::Load, &[self.param, index])
    }

    /// The nest that stores a value at every point of the ranges.
    fn fill(&self, graph: &mut Graph, ranges: &[Id], value: Id) -> Id {
        let index = self.index(graph, ranges);
        let store = graph.apply(Op::Store, &[self.param, index, value]);
        graph.end(store, ranges)
    }
}

impl Draft<'_> {
    fn target(&self) -> &Target {
        &self.passes.target
    }

    fn has_work_groups(&self) -> bool {
        self.target().work_group_items() > 1
    }

    /// Loads or products that take about as long as one more launch.
    fn launch_cost(&self) -> u64 {
        if self.has_work_groups() { 1 << 17 } else { 1 << 13 }
    }

    fn range(&mut self, count: u64) -> Id {
        let count = self.graph.index(count as i64);
        self.graph.range(count, AxisKind::Loop)
    }

    /// `None` if it would be too large.
    fn table(&mut self, dtype: DType, extents: Vec<u64>) -> Option<Table> {
        let size = extents.iter().try_fold(1u64, |size, &extent| size.checked_mul(extent))?;
        (size > 0 && size.checked_mul(dtype.bytes() as u64)? <= self.largest_temporary).then(|| {
            self.slots.push((dtype, size));
            Table { param: self.graph.param(dtype, self.slots.len() as u32 - 1, size), extents }
        })
    }

    /// A table of a value over its ranges, and the nest that fills it.
    fn tabulate(&mut self, value: Id, ranges: &[Id]) -> Option<(Table, Id)> {
        let extents = ranges.iter().map(|&range| extent(self.graph, range)).collect();
        let table = self.table(self.graph.dtype(value), extents)?;
        let fill = table.fill(self.graph, ranges, value);
        Some((table, fill))
    }

    /// The nest with another value for one of its nodes.
    fn with(&mut self, nest: &LoopNest, node: Id, value: Id) -> Id {
        self.graph.replace(nest.statement, &[(node, value)])
    }

    fn simplified(&mut self, root: Id) -> Option<Id> {
        self.passes.rewrite(Stage::Fuse, self.graph, root, &mut ()).ok()
    }

    /// What the first form that applies makes of a body.
    fn rewritten(&mut self, body: Id) -> Option<(&'static str, Vec<Id>)> {
        if let Some(parts) = statements::apart(self.graph, body) {
            return Some(("part", parts));
        }
        let nest = LoopNest::of(self.graph, body)?;
        let is_allowed = |&id: &Id| id == body || (is_plain(self.graph, id) && self.graph.op(id) != Op::Local);
        let work = nest.nodes.iter().map(|&id| points(self.graph, self.graph.open_ranges(id))).max()?;
        if work < SMALLEST || !self.graph.postorder(body).iter().all(is_allowed) {
            return None;
        }
        FORMS.iter().find_map(|&(name, form)| {
            let parts = form(self, &nest);
            // A form that cannot build its nests leaves the kernel as it is.
            Some((name, self.graph.take_error().ok().and(parts)?))
        })
    }
}

/// Points below which a kernel is quick in any form.
const SMALLEST: u64 = 1 << 11;

/// The reductions of a nest that lie inside no other's loops.
fn own_reductions(graph: &Graph, nest: &LoopNest) -> Sources {
    let is_own = |&reduce: &Id| graph.open_ranges(reduce).iter().all(|range| nest.ranges.contains(range));
    nest.with_op(graph, Op::Reduce).filter(is_own).collect()
}

/// The cast that narrows a value, if nothing else reads that; or else the value.
fn narrowed(graph: &Graph, nest: &LoopNest, value: Id) -> Id {
    let mut readers = nest.nodes.iter().copied().filter(|&id| graph.sources(id).contains(&value));
    match (readers.next(), readers.next()) {
        (Some(cast), None) if graph.op(cast) == Op::Cast && graph.dtype(cast).bytes() < graph.dtype(value).bytes() => {
            cast
        }
        _ => value,
    }
}

/// What a kernel has become.
struct Parts {
    kernels: Vec<(&'static str, Id, Slots)>,
    slots: Vec<(DType, u64)>,
}

fn parts(graph: &mut Graph, call: &Call, passes: &Passes, observer: &mut dyn Observer) -> Result<Option<Parts>> {
    let slots: Vec<(DType, u64)> = call.args.iter().map(|&buffer| (graph.dtype(buffer), graph.size(buffer))).collect();
    let bytes = slots.iter().fold(0u64, |sum, (dtype, size)| sum.saturating_add(size * dtype.bytes() as u64));
    let largest_temporary =
        LARGEST_TEMPORARY.0.max(bytes.saturating_mul(LARGEST_TEMPORARY.1)).min(passes.target.largest_buffer());
    let mut draft = Draft { graph, passes, slots, largest_temporary };
    let (mut pending, mut kernels, mut rewrites) = (vec![("", call.body)], Vec::new(), 0);
    while let Some((name, body)) = pending.pop() {
        match (rewrites < MOST_REWRITES).then(|| draft.rewritten(body)).flatten() {
            None if rewrites == 0 => return Ok(None),
            None => {
                let (body, slots) = compacted(draft.graph, body);
                kernels.push((name, body, slots));
            }
            Some((name, parts)) => {
                rewrites += 1;
                for &part in parts.iter().rev() {
                    let part = renumbered(draft.graph, part);
                    pending.push((name, passes.rewrite(Stage::Fuse, draft.graph, part, observer)?));
                }
            }
        }
    }
    Ok(Some(Parts { kernels, slots: draft.slots }))
}

/// Returns whether any call has changed.
pub(super) fn normalise(calls: &mut Calls, devices: &Devices, observer: &mut dyn Observer) -> Result<bool> {
    let (mut known, mut has_changed) = (HashMap::new(), false);
    for entry in std::mem::take(&mut calls.entries) {
        let Entry::Call(call) = &entry else {
            calls.entries.push(entry);
            continue;
        };
        let key = (call.body, devices.position(&calls.graph, call));
        if !known.contains_key(&key) {
            let passes = devices.passes(&calls.graph, call);
            let found = parts(&mut calls.graph, call, passes, observer).map_err(|error| call.name.blame(error))?;
            known.insert(key, found);
        }
        let Some(Parts { kernels, slots }) = &known[&key] else {
            calls.entries.push(entry);
            continue;
        };
        let device = Calls::device(&calls.graph, call).map(String::from);
        let mut buffers: HashMap<u32, Id> = (0..).zip(call.args.iter().copied()).collect();
        for (form, body, own) in kernels {
            let mut buffer = |&slot: &u32| {
                let (dtype, size) = slots[slot as usize];
                *buffers
                    .entry(slot)
                    .or_insert_with(|| calls.add_buffer(form, dtype, size, Role::Temp, device.as_deref()))
            };
            let args = own.iter().map(&mut buffer).collect();
            calls.entries.push(Entry::Call(Call { name: call.name.of_part(form), body: *body, args }));
        }
        has_changed = true;
    }
    Ok(has_changed)
}

pub(super) use statements::with_fewer_axes;
