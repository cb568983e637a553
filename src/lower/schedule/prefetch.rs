//! The steps that ask for memory before it is needed. They only add hints.

use super::{Scheduler, Site, Step, Tail};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{Linear, closed, count, extent, fixed_count, kind, points, stride};
use crate::uop::{AxisKind, Graph, Id, Op, Role, Sources};

/// A load or a store of a param that walks one row: its index, and the range that it is contiguous along.
fn row_walk(graph: &Graph, access: Id, row: Id) -> Option<(Linear, Id)> {
    let is_param = matches!(graph.op(access), Op::Load | Op::Store) && graph.op(graph.sources(access)[0]) == Op::Param;
    let index = is_param.then(|| Linear::of(graph, graph.sources(access)[1]))?;
    let &(along, _) =
        index.terms.iter().find(|&&(term, step)| step == 1 && term != row && graph.op(term) == Op::Range)?;
    index.stride(graph, row).is_some_and(|stride| stride != 0).then_some((index, along))
}

/// `value`, with a hint at the element that a walk reaches when it is as far along as `loop_range` is.
fn hinted(graph: &mut Graph, value: Id, access: Id, (index, along): &(Linear, Id), loop_range: Id, offset: i64) -> Id {
    let element = index.without(*along).plus(&Linear::term(loop_range), 1).and_then(|element| element.offset(offset));
    // A hint must not tie the value to a loop that it is outside of.
    let is_around =
        |&(term, _): &(Id, i64)| graph.open_ranges(term).iter().all(|&range| graph.depends_on(value, range));
    let Some(element) = element.filter(|element| element.terms.iter().all(is_around)) else { return value };
    let (memory, element) = (graph.sources(access)[0], element.index(graph));
    graph.apply(Op::Prefetch, &[value, memory, element])
}

impl Scheduler<'_> {
    pub(super) fn prefetch_site(&mut self, site: Site, axis: u32) -> Result<Id> {
        let ((reduce, factor), passes) = (self.site(site)?, self.range(axis)?);
        let graph = &mut *self.graph;
        let load = if graph.op(factor) == Op::Cast { graph.sources(factor)[0] } else { factor };
        ensure!(
            graph.op(load) == Op::Load && !graph.dtype(load).is_vector(),
            Schedule,
            "the value is not a scalar load"
        );
        ensure!(
            graph.depends_on(reduce, passes) && !graph.depends_on(load, passes),
            Schedule,
            "r{axis} does not read the value again"
        );
        let (memory, mut ahead) = (graph.sources(load)[0], Linear::of(graph, graph.sources(load)[1]));
        let is_expanded = |term: Id| matches!(kind(graph, term), AxisKind::Vector | AxisKind::Unroll);
        let is_summed = |term: Id| graph.sources(reduce)[1..].contains(&term);
        let spans = ahead
            .terms
            .iter()
            .filter(|&&(term, _)| is_summed(term))
            .map(|&(term, step)| step.unsigned_abs().saturating_mul(extent(graph, term)));
        let block = spans.max().unwrap_or(0).min(1 << 40);
        let share = |elements: u64| elements.div_ceil(extent(graph, passes).max(1)) as i64;
        ahead.terms.retain(|(term, _)| !is_expanded(*term));
        ahead
            .terms
            .iter_mut()
            .filter(|(term, _)| is_summed(*term))
            .for_each(|(_, step)| *step = share(step.unsigned_abs()));
        ahead.terms.push((passes, share(block)));
        ahead.constant = ahead.constant.wrapping_add(block as i64);
        let ahead = ahead.index(graph);
        let hinted = self.graph.apply(Op::Prefetch, &[load, memory, ahead]);
        let hinted = self.graph.cast(hinted, self.graph.dtype(factor));
        self.replace_site(site, hinted)
    }

    /// In a tile that is read along this unrolled axis and across its lanes, each copy asks for more of one lane's row.
    pub(super) fn prefetch_tile(&mut self, axis: u32) -> Result<Id> {
        const AHEAD_BYTES: usize = 128;
        let copies = self.range(axis)?;
        let hint = |graph: &mut Graph, id: Id, sources: &[Id]| {
            let &[memory, index, ..] = graph.sources(id) else { return None };
            let is_read = graph.op(id) == Op::Load && graph.op(memory) == Op::Param && !graph.dtype(id).is_vector();
            let index = is_read.then(|| Linear::of(graph, index)).filter(|index| index.coefficient(copies) == 1)?;
            let &(lanes, row) = index.terms.iter().find(|&&(term, _)| kind(graph, term) == AxisKind::Vector)?;
            let ahead = index.without(copies).without(lanes).plus(&Linear::term(copies), row)?;
            let ahead = ahead.offset((AHEAD_BYTES / graph.dtype(id).bytes()) as i64)?.index(graph);
            let load = graph.with_sources(id, sources);
            Some(graph.apply(Op::Prefetch, &[load, memory, ahead]))
        };
        let body = self.rebuild(copies, hint);
        ensure!(body != self.body, Schedule, "no tile is read along r{axis}");
        Ok(body)
    }

    /// The loads that run along these lanes through a param that is too large for a core's cache, or is one of many weights.
    fn streams(&self, lanes: Id) -> impl Iterator<Item = Id> {
        let graph = &*self.graph;
        self.order.iter().copied().filter(move |&id| {
            let &[memory, ..] = graph.sources(id) else { return false };
            let least = self.target().cache_bytes() / if self.role(memory) == Some(Role::Weight) { 16 } else { 1 };
            graph.op(id) == Op::Load
                && graph.op(memory) == Op::Param
                && graph.size(memory).saturating_mul(graph.dtype(memory).bytes() as u64) >= least
                && stride(graph, id, lanes) == Some(graph.dtype(id).lanes().into())
                && points(graph, graph.open_ranges(id)).saturating_mul(4 * u64::from(graph.dtype(id).lanes()))
                    >= graph.size(memory)
        })
    }

    pub(super) fn prefetch_streams(&mut self, axis: u32) -> Result<Id> {
        const AHEAD_BYTES: u64 = 4096;
        let lanes = self.range(axis)?;
        let (streams, summed): (Sources, _) = (self.streams(lanes).collect(), closed(self.graph, self.closer(axis)?));
        ensure!(!streams.is_empty(), Schedule, "no large param is read along r{axis}");
        let run = extent(self.graph, lanes);
        Ok(self.rebuild(lanes, |graph, id, sources| {
            let mut index = streams.contains(&id).then(|| Linear::of(graph, sources[1]))?;
            let is_summed = |term: Id| graph.open_ranges(term).iter().all(|range| summed.contains(range));
            let is_copy =
                |term: Id| graph.op(term) == Op::Range && kind(graph, term) == AxisKind::Unroll && !is_summed(term);
            let span = |&(term, step): &(Id, i64)| {
                step.unsigned_abs().saturating_mul(graph.bounds(term).max().clamp(0, 1 << 40) as u64 + 1)
            };
            let length = index.terms.iter().filter(|&&(term, _)| is_summed(term)).map(span).max().unwrap_or(0);
            let mut ahead = AHEAD_BYTES / graph.dtype(id).scalar().bytes() as u64;
            // Rows that lie back to back ask for a later tile in the order of its memory, which is then one stream.
            if let Some(&(copy, _)) = index.terms.iter().find(|&&(term, step)| is_copy(term) && step as u64 == length) {
                let rows = extent(graph, copy);
                ahead = ahead.max(rows.saturating_mul(length)).min(1 << 40);
                let passes = index.terms.iter().filter(|&&(term, _)| is_summed(term) && term != lanes);
                let each = passes.filter(|&&(term, _)| graph.bounds(term).max() > 0).map(|&(_, step)| step.abs()).min();
                let each = each.unwrap_or((run * u64::from(graph.dtype(id).lanes())) as i64);
                for (term, step) in &mut index.terms {
                    match *term {
                        _ if *term == copy => *step = each,
                        _ if is_summed(*term) => *step = step.wrapping_mul(rows as i64),
                        _ => {}
                    }
                }
            }
            let (ahead, load) = (index.offset(ahead as i64)?.index(graph), graph.with_sources(id, sources));
            Some(graph.apply(Op::Prefetch, &[load, sources[0], ahead]))
        }))
    }

    /// Splits copies of a sum off the axis of a matrix's rows, which are read along the other axes. Returns the copies'
    /// axis, and whether to hint at the rows that follow.
    ///
    /// A core fetches several long streams much faster than one, and with no hints. So each copy takes a run of the rows
    /// of a large matrix, and not every few.
    pub(super) fn split_rows(&mut self, axis: u32, copies: u64, along: &[u32]) -> Result<(u32, bool)> {
        let (rows, along) = (self.range(axis)?, along.iter().map(|&own| self.range(own)).collect::<Result<Sources>>()?);
        let streams: Sources = along.into_iter().flat_map(|lanes| self.streams(lanes)).collect();
        let is_streamed = streams.iter().any(|&load| self.graph.depends_on(load, rows));
        let count = fixed_count(self.graph, rows).filter(|_| is_streamed && copies > 1);
        match count.filter(|&count| count as u64 >= 4 * copies && self.choose(true, &[false])) {
            Some(count) => self.split(axis, (count as u64).div_ceil(copies), Tail::Clamp).map(|_| (axis, false)),
            None => {
                let inner = self.split(axis, copies, Tail::Clamp)?;
                Ok((inner, !streams.is_empty() && self.choose(true, &[false])))
            }
        }
    }

    /// Asks ahead for what is read along these lanes, where that is large enough.
    pub(super) fn hint_streams(&mut self, vectors: &[u32]) {
        vectors.iter().for_each(|&lanes| _ = self.apply(Step::Ahead(lanes)));
    }

    /// While a row is written, asks for the next row of the inputs; while its last long stage runs, for the row that
    /// will be written.
    pub(super) fn prefetch_rows(&mut self, axis: u32) -> Result<Id> {
        let (row, graph) = (self.range(axis)?, &*self.graph);
        let store = graph.sources(self.closer(axis)?)[0];
        let Some(written) = row_walk(graph, store, row).filter(|_| graph.op(store) == Op::Store) else {
            bail!(Schedule, "the nest does not store rows along r{axis}")
        };
        let is_as_long = |range: Id| count(graph, range) == count(graph, written.1);
        let loads = self.order.iter().filter(|&&id| graph.op(id) == Op::Load);
        let reads: Vec<(Id, (Linear, Id))> = loads
            .filter_map(|&load| Some((load, row_walk(graph, load, row)?)))
            .filter(|(_, walk)| is_as_long(walk.1))
            .collect();
        let in_stage = reads.iter().rfind(|(_, walk)| walk.1 != written.1).map(|(load, walk)| (*load, walk.1));
        let stored = graph.sources(store)[2];
        let stage = in_stage.map(|(load, along)| (load, hinted(self.graph, load, store, &written, along, 0)));
        Ok(self.rebuild(stage.map_or(stored, |(load, _)| load.min(stored)), |graph, id, sources| match stage {
            Some((load, hinted)) if id == load => Some(hinted),
            _ if id == store => {
                let mut value = sources[2];
                for (position, (load, walk)) in reads.iter().enumerate() {
                    if reads[..position]
                        .iter()
                        .all(|(earlier, _)| graph.sources(*earlier)[0] != graph.sources(*load)[0])
                    {
                        value = hinted(graph, value, *load, walk, written.1, walk.0.coefficient(row));
                    }
                }
                Some(graph.with_sources(id, &[&sources[..2], &[value], &sources[3..]].concat()))
            }
            _ => None,
        }))
    }
}
