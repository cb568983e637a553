//! The steps that reshape and mark loops.

use super::{Scheduler, Tail};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{Linear, count, extent, fixed_count, kind, minimum, number, points, reads_memory};
use crate::lower::loops::numbered_range;
use crate::lower::symbolic::also_gated;
use crate::uop::{AxisKind, Bounds, Graph, Id, Op, Sources, limits, scalar};

/// Counts stay far enough from the ends of `index` that no step's arithmetic wraps.
const SAFE_COUNT: Bounds = Bounds::new(-(1 << 60), 1 << 60);
/// Copies of a body that unrolling one loop nest may make.
const UNROLLED: u64 = 256;

/// A closer's new sources, with `replacement` where `range` stood among its old ones.
fn relisted(graph: &Graph, closer: Id, sources: &[Id], range: Id, replacement: &[Id]) -> Option<Sources> {
    let at = 1 + graph
        .sources(closer)
        .get(1..)?
        .iter()
        .position(|&old| old == range)
        .filter(|_| graph.op(closer).closes_ranges())?;
    Some(sources[..at].iter().chain(replacement).chain(&sources[at + 1..]).copied().collect())
}

impl Scheduler<'_> {
    /// An axis that is still a plain loop, in a nest whose order is free.
    pub(super) fn plain(&self, axis: u32) -> Result<Id> {
        let range = self.range(axis)?;
        ensure!(kind(self.graph, range) == AxisKind::Loop, Schedule, "r{axis} is not a plain loop");
        ensure!(self.graph.bounds(count(self.graph, range)).within(SAFE_COUNT), Schedule, "r{axis} is too long");
        let is_serial = |closer: Id| {
            self.graph.sources(closer)[1..].iter().any(|&other| kind(self.graph, other) == AxisKind::Serial)
        };
        ensure!(!self.closers(range).any(is_serial), Schedule, "r{axis} belongs to a serial loop nest");
        Ok(range)
    }

    /// Whether some store that a loop runs is the same at all its points, so that no gate on a point can skip it.
    fn repeats_a_store(&self, range: Id) -> bool {
        let graph = &*self.graph;
        let mut statements =
            self.closers(range).flat_map(|closer| graph.postorder_where(closer, |id| graph.op(id).is_statement()));
        statements.any(|id| graph.op(id).is_store() && !graph.depends_on(id, range))
    }

    pub(super) fn split_axis(&mut self, axis: u32, factor: u32, tail: Tail) -> Result<Id> {
        let range = self.plain(axis)?;
        ensure!(factor > 0, Schedule, "the factor must be positive");
        let (total, factor) = (count(self.graph, range), i64::from(factor));
        let is_even = Linear::of(self.graph, total).split(factor).1 == Linear::default();
        let is_gated = !is_even && tail != Tail::Shrink;
        ensure!(!is_gated || !self.repeats_a_store(range), Schedule, "a store does not depend on r{axis}");
        let graph = &mut *self.graph;
        let outer_count = match graph.const_int(total) {
            Some(total) => graph.index((total as i64 + factor - 1).div_euclid(factor)),
            None => {
                let rounded_up = graph.apply_int(Op::Add, total, factor - 1);
                graph.apply_int(Op::FloorDiv, rounded_up, factor)
            }
        };
        let outer = numbered_range(graph, axis, AxisKind::Loop, outer_count);
        let (first, mut inner_count) = (graph.apply_int(Op::Mul, outer, factor), graph.index(factor));
        if !is_even && tail == Tail::Shrink {
            let left = graph.apply(Op::Sub, &[total, first]);
            inner_count = minimum(graph, inner_count, left);
        }
        let inner = self.new_range(inner_count);
        let graph = &mut *self.graph;
        let mut position = graph.apply(Op::Add, &[first, inner]);
        let inside = is_gated.then(|| graph.apply(Op::Lt, &[position, total]));
        if is_gated && tail == Tail::Clamp {
            let last = graph.apply_int(Op::Add, total, -1);
            position = minimum(graph, position, last);
            position = graph.apply_int(Op::Max, position, 0);
        }
        Ok(self.rebuild(range, |graph, id, sources| {
            if id == range {
                return Some(position);
            }
            if let Some(mut sources) = relisted(graph, id, sources, range, &[outer, inner]) {
                if let (Some(inside), Some(fold)) = (inside, graph.fold_op(id)) {
                    let dtype = graph.dtype(id);
                    let identity = graph.constant(dtype, scalar::identity(fold, dtype.scalar()));
                    let inside = graph.splat(inside, dtype.lanes());
                    sources[0] = graph.apply(Op::Where, &[inside, sources[0], identity]);
                }
                return Some(graph.with_sources(id, &sources));
            }
            let old = graph.sources(id);
            let needs_gate = match graph.op(id) {
                Op::Load => tail == Tail::Mask && graph.depends_on(old[1], range),
                Op::Store | Op::Atomic => {
                    graph.depends_on(id, range) && !graph.depends_on(graph.storage(old[0]), range)
                }
                _ => false,
            };
            let inside = inside.filter(|_| needs_gate)?;
            let access = graph.with_sources(id, sources);
            Some(also_gated(graph, access, inside))
        }))
    }

    pub(super) fn merge_axes(&mut self, outer_axis: u32, inner_axis: u32) -> Result<Id> {
        let (outer, inner) = (self.plain(outer_axis)?, self.plain(inner_axis)?);
        ensure!(
            outer != inner && self.closers(outer).eq(self.closers(inner)),
            Schedule,
            "they are not two axes of one loop nest"
        );
        let Some(size) = fixed_count(self.graph, inner) else {
            bail!(Schedule, "the count of r{inner_axis} is not constant")
        };
        let outer_count = count(self.graph, outer);
        let is_small = self.graph.bounds(outer_count).min() >= 0
            && i128::from(points(self.graph, &[outer, inner])) < SAFE_COUNT.max();
        ensure!(is_small && !self.graph.depends_on(outer, inner), Schedule, "the counts cannot be multiplied");
        let total =
            Linear::of(self.graph, outer_count).times(size).map_or(outer_count, |total| total.index(self.graph));
        let merged = numbered_range(self.graph, outer_axis, AxisKind::Loop, total);
        let [high, low] = [Op::FloorDiv, Op::FloorMod].map(|op| self.graph.apply_int(op, merged, size));
        Ok(self.rebuild(outer.min(inner), |graph, id, sources| {
            if id == outer || id == inner {
                return Some(if id == outer { high } else { low });
            }
            let mut listed = relisted(graph, id, sources, outer, &[merged])?;
            listed.remove(1 + graph.sources(id)[1..].iter().position(|&range| range == inner)?);
            Some(graph.with_sources(id, &listed))
        }))
    }

    pub(super) fn reorder_axes(&mut self, axes: &[u32]) -> Result<Id> {
        let Some(&first) = axes.first() else { return Ok(self.body) };
        let closer = self.closer(first)?;
        let mut sources = Sources::from_slice(self.graph.sources(closer));
        let is_serial = sources[1..].iter().any(|&range| kind(self.graph, range) == AxisKind::Serial);
        let places: Vec<usize> =
            (1..sources.len()).filter(|&at| axes.contains(&number(self.graph, sources[at]))).collect();
        ensure!(
            places.len() == axes.len() && !is_serial,
            Schedule,
            "they are not different axes of one free loop nest"
        );
        for (at, &axis) in places.into_iter().zip(axes) {
            sources[at] = self.range(axis)?;
        }
        Ok(self.rebuild(closer, |graph, id, _| (id == closer).then(|| graph.with_sources(id, &sources))))
    }

    pub(super) fn mark_axis(&mut self, axis: u32, as_kind: AxisKind) -> Result<Id> {
        let range = self.plain(axis)?;
        match as_kind {
            AxisKind::Vector | AxisKind::Unroll => self.check_expandable(range, as_kind)?,
            AxisKind::Thread | AxisKind::Item => self.check_parallel(range, as_kind)?,
            _ => bail!(Schedule, "an axis cannot be made {}", as_kind.name()),
        }
        let marked = numbered_range(self.graph, axis, as_kind, count(self.graph, range));
        Ok(self.rebuild(range, |_, id, _| (id == range).then_some(marked)))
    }

    fn check_expandable(&self, range: Id, as_kind: AxisKind) -> Result<()> {
        let graph = &*self.graph;
        let Some(size) = fixed_count(graph, range) else { bail!(Schedule, "its count is not constant") };
        let is_marked = |other: &Id| kind(graph, *other) == as_kind;
        let is_vector = as_kind == AxisKind::Vector;
        let mut copies = size as u64;
        for &id in self.order.iter().filter(|&&id| id > range) {
            let (op, sources) = (graph.op(id), graph.sources(id));
            if graph.depends_on(id, range) {
                // Lanes keep in step, so each still sees its own stores to a param.
                let is_ordered = is_vector && op == Op::After && graph.op(graph.storage(id)) == Op::Param;
                let is_expandable = (!op.is_memory() || is_ordered) && op != Op::Range;
                ensure!(is_expandable, Schedule, "a stage or a loop's count depends on it");
                ensure!(
                    !is_vector || (!matches!(op, Op::Custom | Op::Effect | Op::Atomic) && !graph.dtype(id).is_vector()),
                    Schedule,
                    "it is used in vector code"
                );
            }
            let own = if op.closes_ranges() { &sources[1..] } else { &[] };
            if graph.depends_on(id, range) || own.contains(&range) {
                let marked: Sources = graph.open_ranges(id).iter().chain(own).copied().filter(is_marked).collect();
                ensure!(!is_vector || marked.is_empty(), Schedule, "another axis of the same values is a vector");
                copies = copies.max(points(graph, &marked).saturating_mul(size as u64));
            }
        }
        let limit = if is_vector { limits::LANES.into() } else { UNROLLED };
        ensure!(copies <= limit, Schedule, "{copies} points are more than the limit of {limit}");
        Ok(())
    }

    /// The loop nests that can be launched: the kernel's own, and those of hoisted stages.
    pub(super) fn is_launched(&self, end: Id) -> bool {
        let graph = &*self.graph;
        let hoists =
            |&id: &Id| graph.op(id) == Op::After && graph.sources(id).get(1) == Some(&end) && self.is_hoisted(id);
        end == self.body || self.order.iter().any(hoists)
    }

    pub(super) fn is_hoisted(&self, memory: Id) -> bool {
        let storage = self.graph.storage(memory);
        self.graph.op(storage) == Op::Param && self.role(storage).is_none()
    }

    pub(super) fn check_unordered(&self) -> Result<()> {
        let graph = &*self.graph;
        let is_ordered =
            |&id: &Id| graph.op(id) == Op::After && graph.op(graph.storage(id)) == Op::Param && !self.is_hoisted(id);
        ensure!(!self.order.iter().any(is_ordered), Schedule, "the kernel orders its own accesses to a param");
        Ok(())
    }

    fn check_parallel(&self, range: Id, as_kind: AxisKind) -> Result<()> {
        let (graph, target) = (&*self.graph, self.target());
        ensure!(self.closers(range).all(|closer| graph.op(closer) == Op::End), Schedule, "it belongs to a reduction");
        let is_outside = |&source: &Id| graph.op(source).is_statement() && !graph.depends_on(source, range);
        let waits = |&id: &Id| {
            let is_own_param = graph.op(graph.storage(id)) == Op::Param && !self.is_hoisted(id);
            graph.op(id) == Op::After && is_own_param && graph.sources(id).iter().any(is_outside)
        };
        ensure!(!self.order.iter().any(waits), Schedule, "its points wait for a store to a param");
        ensure!(!reads_memory(graph, count(graph, range)), Schedule, "its count is read from memory");
        if as_kind == AxisKind::Item {
            ensure!(target.work_group_items() > 1, Schedule, "the target has no work groups");
            return Ok(());
        }
        ensure!(self.closers(range).all(|closer| self.is_launched(closer)), Schedule, "it belongs to a local stage");
        ensure!(graph.open_ranges(range).len() == 1, Schedule, "its count depends on another axis");
        ensure!(extent(graph, range) < 1 << 31, Schedule, "it is too long");
        Ok(())
    }

    pub(super) fn partial_reduce(&mut self, axis: u32) -> Result<Id> {
        let (range, reduce) = (self.plain(axis)?, self.closer(axis)?);
        let Some(fold) = self.graph.fold_op(reduce) else { bail!(Schedule, "it does not belong to a reduction") };
        let (value, ranges) = (self.graph.sources(reduce)[0], &self.graph.sources(reduce)[1..]);
        let rest: Sources = ranges.iter().copied().filter(|&other| other != range).collect();
        let is_apart = !rest.is_empty() && rest.iter().all(|&other| !self.graph.depends_on(range, other));
        ensure!(is_apart, Schedule, "the reduction has no axis that can stay inside it");
        let inner = self.graph.reduce(fold, value, &rest);
        let outer = self.graph.reduce(fold, inner, &[range]);
        Ok(self.rebuild(reduce, |_, id, _| (id == reduce).then_some(outer)))
    }
}
