//! What heuristics see of a kernel: loop nests that each fill one buffer.

use super::staging::{as_window, product};
use super::{Dimension, Scheduler, Step, Tail};
use crate::error::{Error, ErrorKind, Result};
use crate::lower::loops::{Uses, extent, fixed_count, kind, number};
use crate::lower::symbolic::Linear;
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// Each step rebuilds the kernel, so one with more reductions and stages than this runs as it is written.
const MOST_LOOP_NESTS: usize = 64;

/// Names a loop nest by the buffer that it fills, which no step changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NestKey(Op, u32);

/// A loop nest as it stands after the steps so far.
pub(super) struct LoopNest {
    pub store: Id,
    /// The ranges of its `end`.
    pub ranges: Sources,
    /// What its store computes, without the stages that it reads.
    pub nodes: Vec<Id>,
}

impl LoopNest {
    pub fn with_op<'a>(&'a self, graph: &'a Graph, op: Op) -> impl Iterator<Item = Id> + 'a {
        self.nodes.iter().copied().filter(move |&id| graph.op(id) == op)
    }
}

/// How far an access moves with each step of a range; `None` if that is not constant.
pub(crate) fn stride(graph: &Graph, access: Id, range: Id) -> Option<i64> {
    Linear::of(graph, graph.sources(access)[1]).stride(graph, range)
}

/// The shortest distance that any load under `value` moves with a range.
pub(super) fn read_stride(graph: &Graph, value: Id, range: Id) -> u64 {
    let under = graph.postorder_where(value, |id| !graph.op(id).is_memory() && graph.depends_on(id, range));
    let strides =
        under.into_iter().filter(|&id| graph.op(id) == Op::Load).filter_map(|load| stride(graph, load, range));
    strides.map(i64::unsigned_abs).filter(|&stride| stride > 0).min().unwrap_or(u64::MAX)
}

fn store_of(graph: &Graph, statement: Id) -> Option<Id> {
    let inner = if graph.op(statement) == Op::End { graph.sources(statement)[0] } else { statement };
    (graph.op(inner) == Op::Store).then_some(inner)
}

impl Scheduler<'_> {
    fn key_of(&self, store: Id) -> NestKey {
        let storage = self.graph.storage(self.graph.sources(store)[0]);
        NestKey(self.graph.op(storage), self.graph.slot(storage).unwrap_or(0))
    }

    /// The kernel's own nest, if the kernel is plain enough for a heuristic.
    pub(super) fn root_nest(&self) -> Option<NestKey> {
        let graph = &*self.graph;
        let is_plain = |&id: &Id| match (graph.op(id), graph.sources(id)) {
            (Op::Range, _) => {
                kind(graph, id) == AxisKind::Loop && graph.open_ranges(id).len() == 1 && extent(graph, id) > 0
            }
            (Op::After, &[local, fill]) => {
                graph.op(local) == Op::Local
                    && store_of(graph, fill).is_some_and(|store| graph.sources(store)[0] == local)
            }
            (op, _) => !matches!(op, Op::After | Op::Custom | Op::Group) && !graph.dtype(id).is_vector(),
        };
        let loops = self.order.iter().filter(|&&id| graph.op(id).closes_ranges()).count();
        store_of(graph, self.body)
            .filter(|_| loops <= MOST_LOOP_NESTS && self.order.iter().all(is_plain))
            .map(|store| self.key_of(store))
    }

    /// The nests that fill locals, producers first.
    pub(super) fn local_nests(&self) -> Vec<NestKey> {
        let stores = self.order.iter().filter(|&&id| self.graph.op(id) == Op::Store);
        stores.map(|&store| self.key_of(store)).filter(|key| key.0 == Op::Local).collect()
    }

    /// The nest that an axis of an `end` belongs to.
    pub(super) fn nest_with(&self, axis: u32) -> Result<NestKey> {
        let store = store_of(self.graph, self.closer(axis)?);
        store
            .map(|store| self.key_of(store))
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "a nest has several stores"))
    }

    pub(super) fn nest(&self, key: NestKey) -> Result<LoopNest> {
        let graph = &*self.graph;
        let fills = |&&id: &&Id| store_of(graph, id).is_some_and(|store| self.key_of(store) == key);
        let statement = self.order.iter().rfind(fills).copied();
        let Some((statement, store)) = statement.zip(statement.and_then(|id| store_of(graph, id))) else {
            return Err(Error::new(ErrorKind::Schedule, "a nest is gone"));
        };
        let ranges = Sources::from_slice(if statement == store { &[] } else { &graph.sources(statement)[1..] });
        Ok(LoopNest { store, ranges, nodes: graph.postorder_where(store, |id| !graph.op(id).is_memory()) })
    }

    /// Whether some stage is redone for each point of the range.
    pub(super) fn scopes_a_stage(&self, range: Id) -> bool {
        self.order.iter().any(|&id| self.graph.op(id) == Op::After && self.graph.depends_on(id, range))
    }

    /// The nest's plain loops that no stage depends on, from the largest stride of its store to the smallest.
    pub(super) fn free_ranges(&self, nest: &LoopNest) -> Sources {
        let is_free = |&range: &Id| kind(self.graph, range) == AxisKind::Loop && !self.scopes_a_stage(range);
        let mut ranges: Sources = nest.ranges.iter().copied().filter(is_free).collect();
        // A loop whose count depends on another must stay inside that one.
        if ranges
            .iter()
            .all(|&range| ranges.iter().all(|&other| other == range || !self.graph.depends_on(range, other)))
        {
            ranges.sort_by_key(|&range| {
                std::cmp::Reverse(stride(self.graph, nest.store, range).map_or(u64::MAX, i64::unsigned_abs))
            });
        }
        ranges
    }

    pub(super) fn numbers(&self, ranges: &[Id]) -> Vec<u32> {
        ranges.iter().map(|&range| number(self.graph, range)).collect()
    }

    /// Splits axes that are divided by a factor of their count, which leaves affine indices.
    pub(super) fn split_divided_axes(&mut self, key: NestKey) -> Result<()> {
        const SPLITS: usize = 6;
        for _ in 0..SPLITS {
            let (nest, graph) = (self.nest(key)?, &*self.graph);
            let mut divisions = nest.with_op(graph, Op::FloorDiv).chain(nest.with_op(graph, Op::FloorMod));
            let split = divisions.find_map(|division| {
                let divisor = i64::try_from(graph.const_int(graph.sources(division)[1])?).ok()?;
                Linear::of(graph, graph.sources(division)[0]).terms.into_iter().find_map(|(range, scale)| {
                    let (factor, is_plain) = (divisor.checked_div(scale)?, graph.axis(range)?.1 == AxisKind::Loop);
                    let count = fixed_count(graph, range).filter(|_| is_plain && factor > 1 && divisor % scale == 0)?;
                    (factor < count && count % factor == 0).then_some((number(graph, range), factor as u64))
                })
            });
            drop(divisions);
            let Some((axis, factor)) = split else { break };
            self.split(axis, factor, Tail::Mask)?;
        }
        Ok(())
    }

    /// Merges the nest's loops wherever every index treats two as one.
    pub(super) fn merge_contiguous_axes(&mut self, key: NestKey) -> Result<()> {
        loop {
            let nest = self.nest(key)?;
            let ranges = self.free_ranges(&nest);
            let uses = (ranges.len() > 1).then(|| Uses::of(self.graph, nest.store, &ranges)).flatten();
            let Some((outer, inner)) = uses.and_then(|uses| uses.contiguous_pair(self.graph, &ranges)) else {
                return Ok(());
            };
            self.apply(Step::Merge(number(self.graph, outer), number(self.graph, inner)))?;
        }
    }

    /// The dimensions that hold a factor of `reduce` with no element twice, in the order of the memory that it reads.
    pub(super) fn footprint(&mut self, reduce: Id, value: Id) -> Vec<Dimension> {
        let graph = &mut *self.graph;
        let mut open = Sources::from_slice(graph.open_ranges(value));
        open.sort_by_cached_key(|&range| (std::cmp::Reverse(read_stride(graph, value, range)), number(graph, range)));
        let (inners, mut outers): (Sources, Sources) =
            open.iter().copied().partition(|range| graph.sources(reduce)[1..].contains(range));
        let uses = Uses::of(graph, value, &open);
        let mut windows = Vec::new();
        for inner in inners {
            let slides = |&outer: &Id| {
                let stride = uses
                    .as_ref()?
                    .ratio(graph, outer, inner)
                    .filter(|&stride| (stride as u64) < extent(graph, inner))?;
                as_window(graph, value, outer, stride, inner).map(|_| (outer, stride as u32))
            };
            if let Some((outer, stride)) = outers.iter().rev().find_map(slides) {
                outers.retain(|other| *other != outer);
                windows.push((outer, stride, inner));
            }
        }
        let dimension = |&range: &Id| match windows.iter().find(|&&(outer, _, inner)| range == outer || range == inner)
        {
            Some(&(outer, stride, inner)) => {
                (range == inner).then(|| Dimension::Window(number(graph, outer), stride, number(graph, inner)))
            }
            None => Some(Dimension::Axis(number(graph, range))),
        };
        open.iter().filter_map(dimension).collect()
    }

    /// The factors of a sum of products, if both vary in it.
    pub(super) fn factors(&self, reduce: Id) -> Option<[Id; 2]> {
        let factors: [Id; 2] = self.graph.sources(product(self.graph, reduce)?).try_into().ok()?;
        let varies =
            |&factor: &Id| self.graph.sources(reduce)[1..].iter().any(|&range| self.graph.depends_on(factor, range));
        factors.iter().all(varies).then_some(factors)
    }
}
