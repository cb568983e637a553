//! The steps that give a value a buffer.

use super::{Dimension, Scheduler, Site};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::lower::analysis::{Contraction, Linear, Uses, count, extent, fixed_count, kind, minimum, number};
use crate::lower::loops::{moved_access, row_major, substitute};
use crate::uop::{Arg, AxisKind, Bounds, DType, Graph, Id, IdMap, Op, Scalar, Sources, limits};

fn shadowed() -> Error {
    Error::new(ErrorKind::Schedule, "a loop inside the value reuses one of the axes")
}

/// The value in a form that depends on the two ranges only through `outer * stride + inner`.
pub(super) fn as_window(graph: &mut Graph, value: Id, outer: Id, stride: i64, inner: Id) -> Option<Id> {
    const TRIED_POINTS: i64 = 1 << 16;
    let (outers, inners) = (fixed_count(graph, outer)?, fixed_count(graph, inner)?);
    let exceptions: Sources = Uses::of(graph, value, &[outer, inner])?.exceptions(outer, inner, stride).collect();
    let mut repairs = Vec::new();
    // A test such as `outer + inner < 1` can still be a threshold on the position, which trying every point shows.
    for test in exceptions {
        let (Op::Lt, &[a, b]) = (graph.op(test), graph.sources(test)) else { return None };
        let sum = Linear::exact(graph, a)?.plus(&Linear::exact(graph, b)?, -1)?;
        if !sum.without(outer).without(inner).terms.is_empty() || outers.saturating_mul(inners) > TRIED_POINTS {
            return None;
        }
        let mut positions: [Option<Bounds>; 2] = [None, None];
        for (o, i) in (0..outers).flat_map(|o| (0..inners).map(move |i| (i128::from(o), i128::from(i)))) {
            let holds = i128::from(sum.coefficient(outer)) * o
                + i128::from(sum.coefficient(inner)) * i
                + i128::from(sum.constant)
                < 0;
            let (seen, here) = (&mut positions[usize::from(holds)], Bounds::point(o * i128::from(stride) + i));
            *seen = Some(seen.map_or(here, |seen| seen.hull(here)));
        }
        let position = Linear::term(inner).plus(&Linear::term(outer), stride)?.index(graph);
        let sides = match (positions[0]?, positions[1]?) {
            (fails, holds) if holds.max() < fails.min() => [position, graph.index(fails.min() as i64)],
            (fails, holds) if fails.max() < holds.min() => [graph.index(fails.max() as i64), position],
            _ => return None,
        };
        repairs.push((test, graph.apply(Op::Lt, &sides)));
    }
    Some(graph.replace(value, &repairs))
}

impl Scheduler<'_> {
    /// The reduction or the `end` that a site belongs to, and its value.
    pub fn site(&self, site: Site) -> Result<(Id, Id)> {
        let (Site::Left(axis) | Site::Right(axis) | Site::Result(axis) | Site::Stored(axis)) = site;
        let reduce = self.closer(axis)?;
        if site == Site::Stored(axis) {
            let store = self.graph.sources(reduce)[0];
            ensure!(self.graph.op(store) == Op::Store, Schedule, "r{axis} does not run around one store");
            return Ok((reduce, self.graph.sources(store)[2]));
        }
        ensure!(self.graph.op(reduce) == Op::Reduce, Schedule, "r{axis} does not belong to a reduction");
        if site == Site::Result(axis) {
            return Ok((reduce, reduce));
        }
        let Some(found) = Contraction::of(self.graph, reduce) else {
            bail!(Schedule, "r{axis} does not sum a product")
        };
        Ok((reduce, found.factors[usize::from(site == Site::Right(axis))]))
    }

    pub(super) fn replace_site(&mut self, site: Site, with: Id) -> Result<Id> {
        let (reduce, _) = self.site(site)?;
        let replacement = match (site, Contraction::of(self.graph, reduce)) {
            (Site::Left(_) | Site::Right(_), Some(found)) => {
                found.with_factor(self.graph, usize::from(matches!(site, Site::Right(_))), with)
            }
            (Site::Stored(_), _) => {
                let store = self.graph.with_source(self.graph.sources(reduce)[0], 2, with);
                self.graph.with_source(reduce, 0, store)
            }
            _ => with,
        };
        Ok(self.rebuild(reduce, |_, id, _| (id == reduce).then_some(replacement)))
    }

    pub(super) fn stage_site(&mut self, site: Site, dimensions: &[Dimension], hoists: bool) -> Result<Id> {
        let (_, mut value) = self.site(site)?;
        ensure!(!self.graph.dtype(value).is_vector(), Schedule, "the value is a vector");
        let open = Sources::from_slice(self.graph.open_ranges(value));
        let (mut pairs, mut read_at, mut written_at) = (Vec::new(), Vec::new(), Vec::new());
        for &dimension in dimensions {
            let (Dimension::Axis(axis) | Dimension::Window(_, _, axis)) = dimension;
            let range = self.range(axis)?;
            let (mut position, mut total) =
                (range, substitute(self.graph, count(self.graph, range), &pairs).ok_or_else(shadowed)?);
            if let Dimension::Window(outer, stride, _) = dimension {
                let outer = self.range(outer)?;
                let window =
                    (outer != range).then(|| as_window(self.graph, value, outer, stride.into(), range)).flatten();
                let Some(window) = window else { bail!(Schedule, "the value does not slide along r{axis}") };
                let scaled = self.graph.apply_int(Op::Mul, outer, stride);
                (value, position) = (window, self.graph.apply(Op::Add, &[scaled, range]));
                total = self.graph.index(self.graph.bounds(position).max().min(1 << 60) as i64 + 1);
                pairs.push((outer, self.graph.index(0)));
            }
            let filled = self.new_range(total);
            pairs.push((range, filled));
            read_at.push((position, extent(self.graph, filled)));
            written_at.push((filled, extent(self.graph, filled)));
        }
        let listed = |range: &Id| pairs.iter().filter(|(listed, _)| listed == range).count();
        ensure!(pairs.iter().all(|(range, _)| listed(range) == 1), Schedule, "an axis is listed twice");
        let enclosing = self.enclosing(self.site(site)?.0, !matches!(site, Site::Result(_)));
        let is_around = |range: &Id| open.contains(range) || enclosing.contains(range);
        ensure!(pairs.iter().all(|(range, _)| is_around(range)), Schedule, "an axis does not run around the value");
        let mut scope: Sources = open.iter().copied().filter(|range| listed(range) == 0).collect();
        scope.sort_unstable_by_key(|&range| number(self.graph, range));
        for &range in &scope {
            let is_expanded = matches!(kind(self.graph, range), AxisKind::Vector | AxisKind::Unroll);
            let is_inside = self.graph.open_ranges(range).iter().any(|range| listed(range) > 0);
            ensure!(
                !hoists && !is_expanded && !is_inside,
                Schedule,
                "r{} must be among the dimensions",
                number(self.graph, range)
            );
        }
        let size = written_at.iter().fold(1u64, |size, &(_, extent)| size.saturating_mul(extent));
        let memory = self.new_memory(value, size, (!hoists).then_some(&scope))?;
        let graph = &mut *self.graph;
        let (stored, index) = (substitute(graph, value, &pairs).ok_or_else(shadowed)?, row_major(graph, &written_at));
        let store = graph.apply(Op::Store, &[memory, index, stored]);
        let fill = graph.end(store, &written_at.iter().map(|&(range, _)| range).collect::<Sources>());
        ensure!(graph.open_ranges(fill).len() == scope.len(), Schedule, "a dimension's count depends on a later one");
        let (filled, index) = (graph.apply(Op::After, &[memory, fill]), row_major(graph, &read_at));
        let load = graph.apply(Op::Load, &[filled, index]);
        self.replace_site(site, load)
    }

    /// The ranges that are open wherever a reduction is used, or inside it.
    fn enclosing(&self, reduce: Id, inside: bool) -> Sources {
        let own = self.graph.sources(reduce)[1..].iter().filter(|_| inside);
        own.chain(self.graph.open_ranges(reduce)).copied().collect()
    }

    /// A local with this scope, or else a new param.
    fn new_memory(&mut self, value: Id, size: u64, scope: Option<&Sources>) -> Result<Id> {
        let dtype = self.graph.dtype(value);
        let Some(scope) = scope else {
            self.check_unordered()?;
            return self.new_param(dtype, size);
        };
        self.check_room(size.saturating_mul(dtype.bytes() as u64))?;
        Ok(self.graph.local(dtype, size, scope))
    }

    /// A buffer that a kernel of its own will fill.
    pub(super) fn new_param(&mut self, dtype: DType, size: u64) -> Result<Id> {
        ensure!(
            self.can_add_param(size.saturating_mul(dtype.bytes() as u64)),
            Schedule,
            "the target takes no such buffer"
        );
        self.next_slot += 1;
        Ok(self.graph.param(dtype, self.next_slot - 1, size))
    }

    pub(super) fn can_add_param(&self, bytes: u64) -> bool {
        let vars = self.order.iter().filter(|&&id| self.graph.op(id) == Op::Var).count() as u64;
        u64::from(self.next_slot) + vars < self.target().most_arguments() && bytes <= self.target().largest_buffer()
    }

    /// The bytes that locals may still take.
    pub(super) fn local_room(&self) -> u64 {
        let locals = self.order.iter().filter(|&&id| self.graph.op(id) == Op::Local);
        self.target().local_bytes().saturating_sub(
            locals.map(|&id| self.target().room_for(self.graph.size(id) * self.graph.dtype(id).bytes() as u64)).sum(),
        )
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let bytes = self.target().room_for(bytes);
        ensure!(
            bytes <= self.local_room().min(limits::LOCAL_ELEMENTS),
            Schedule,
            "{bytes} more bytes of local memory are too many"
        );
        Ok(())
    }

    pub(super) fn spread_axis(&mut self, axis: u32) -> Result<Id> {
        let range = self.range(axis)?;
        let (graph, rows) = (&*self.graph, extent(self.graph, range));
        let scoped =
            |op: Op| self.order.iter().copied().filter(move |&id| graph.op(id) == op && graph.depends_on(id, range));
        ensure!(scoped(Op::Range).eq([range]), Schedule, "a loop's count depends on it");
        let bytes: u64 = scoped(Op::Local).map(|id| graph.size(id) * graph.dtype(id).bytes() as u64).sum();
        self.check_room(bytes.saturating_mul(rows.saturating_sub(1)))?;
        let is_across = self.lies_across(&[range]);
        let mut stages = IdMap::default();
        for after in scoped(Op::After) {
            let is_simple = matches!(*graph.sources(after), [local, fill] if graph.op(local) == Op::Local
                && graph.sources(local).contains(&range)
                && graph.op(fill) == Op::End
                && graph.op(graph.sources(fill)[0]) == Op::Store
                && graph.sources(graph.sources(fill)[0])[0] == local
                && graph.sources(fill)[1..].iter().all(|&own| kind(graph, own) != AxisKind::Serial));
            ensure!(is_simple, Schedule, "a stage is not one loop nest that fills one local");
            stages.insert(graph.sources(after)[1], after);
        }
        let fills: Vec<Id> = self.order.iter().copied().filter(|id| stages.contains_key(id)).collect();
        let own_ranges: IdMap<Id> =
            fills.into_iter().map(|fill| (fill, self.new_range(count(self.graph, range)))).collect();
        let mut is_shadowed = false;
        let body = self.rebuild(range, |graph, id, sources| match graph.op(id) {
            Op::Local if graph.depends_on(id, range) => {
                let scope: Sources = sources.iter().copied().filter(|&other| other != range).collect();
                let arg = Arg::Memory { slot: graph.slot(id)?, size: graph.size(id) * rows };
                Some(graph.node(Op::Local, graph.dtype(id), &scope, arg))
            }
            Op::Load | Op::Store if graph.depends_on(graph.sources(id)[0], range) => {
                Some(if is_across { in_column(graph, sources, id, range) } else { in_row(graph, id, sources, range) })
            }
            Op::End => {
                let own = *own_ranges.get(&id)?;
                let store = substitute(graph, sources[0], &[(range, own)]);
                is_shadowed |= store.is_none();
                Some(graph.end(store?, &[&[own], &sources[1..]].concat()))
            }
            _ => None,
        });
        if is_shadowed { Err(shadowed()) } else { Ok(body) }
    }
}

/// An access to a local that now has a row for each point of `range`. It must not stray into another row.
fn in_row(graph: &mut Graph, access: Id, sources: &[Id], range: Id) -> Id {
    let first = graph.apply_int(Op::Mul, range, graph.size(graph.sources(access)[0]));
    moved_access(graph, access, sources, first)
}

/// The same with the points of `range` side by side. An index outside stays outside.
fn in_column(graph: &mut Graph, sources: &[Id], access: Id, range: Id) -> Id {
    let (mut sources, size) = (Sources::from_slice(sources), graph.size(graph.sources(access)[0]));
    if !graph.bounds(sources[1]).within(Bounds::of(Scalar::I32)) {
        let (low, high) = (graph.apply_int(Op::Max, sources[1], -1), graph.index(size as i64));
        sources[1] = minimum(graph, low, high);
    }
    sources[1] = row_major(graph, &[(sources[1], size), (range, extent(graph, range))]);
    graph.with_sources(access, &sources)
}
