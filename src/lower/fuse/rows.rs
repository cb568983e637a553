//! Calls that pass rows to each other, as stages of one kernel that works row by row.
//!
//! The passes of a softmax or a layer norm then read their row while it is close, and attention keeps only a few rows
//! of its scores. The *rows* are those axes of the last call that every other call has too.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::shape::Shape;
use super::{Fuser, Usage, joined_name};
use crate::error::Result;
use crate::lower::calls::{Call, Entry, Slots, compacted, move_slots, positions};
use crate::lower::loops::{count, extent, fresh_copy, points, row_major, substitute};
use crate::uop::{AxisKind, Graph, Id, IdMap, Op, Sources};

const MOST_STAGES: usize = 12;
/// Work that one thread does about as fast as several.
const SMALL_WORK: u64 = 1 << 16;
/// Rows that are enough to share among threads.
const ENOUGH_ROWS: u64 = 8;
/// Elements of a contraction's factor that each block of rows can afford to read again.
const SHARED_FACTOR: u64 = 1 << 19;

/// For each range of a call, the position of the last call's range that it always equals.
type Alignment = SmallVec<[Option<usize>; 6]>;

/// Positions among the last call's ranges.
type Rows = SmallVec<[usize; 6]>;
/// A body, and where its slots point.
type Kernel = (Id, Slots);

/// The calls of one fused kernel by their position, and its rows.
#[derive(Clone)]
struct Group {
    members: BTreeMap<usize, Alignment>,
    rows: Rows,
}

#[derive(Default)]
struct Memo {
    /// For a reader, its slot and a producer: the reader's range that each of the producer's equals.
    links: HashMap<(Id, usize, Id), Option<Alignment>>,
    kernels: HashMap<(Vec<Kernel>, Rows), Option<Kernel>>,
}

impl Fuser<'_> {
    pub(super) fn fuse_rows(&mut self) -> Result<()> {
        let (usage, mut memo) = (self.usage(), Memo::default());
        let mut is_absorbed = vec![false; self.calls.entries.len()];
        for last in (0..is_absorbed.len()).rev() {
            let group = (!is_absorbed[last]).then(|| self.gather(&usage, &mut memo, last)).flatten();
            let Some(group) = group.filter(|group| group.members.len() > 1) else { continue };
            if let Some(call) = self.fused(&mut memo, &group) {
                group.members.keys().for_each(|&member| is_absorbed[member] = member != last);
                self.calls.entries[last] = Entry::Call(call);
            }
        }
        self.remove(&is_absorbed);
        self.calls.graph.take_error()
    }

    /// Takes in producers, latest first, for as long as the group still pays.
    fn gather(&mut self, usage: &IdMap<Usage>, memo: &mut Memo, last: usize) -> Option<Group> {
        let ranges = self.shape(self.call(last)?.body).nest.as_ref()?.ranges.len();
        let mut group =
            Group { members: [(last, (0..ranges).map(Some).collect())].into(), rows: (0..ranges).collect() };
        let mut before = last;
        while group.members.len() < MOST_STAGES {
            let buffers = group.members.keys().filter_map(|&member| self.call(member)).flat_map(|call| &call.args);
            let producers = buffers.filter_map(|&buffer| Some((self.producer(usage, buffer)?, buffer)));
            let Some((producer, buffer)) = producers.filter(|&(producer, _)| producer < before).max() else { break };
            before = producer;
            let Some(alignment) = self.align(usage, memo, &group, producer, buffer) else { continue };
            let mut larger = group.clone();
            larger.rows.retain(|row| alignment.contains(&Some(*row)));
            larger.members.insert(producer, alignment);
            if self.can_move(usage, producer, last) && self.pays(&larger, last) == Some(true) {
                group = larger;
            }
        }
        Some(group)
    }

    /// How a producer's ranges line up with the last call's, if only members read its buffer.
    fn align(
        &mut self,
        usage: &IdMap<Usage>,
        memo: &mut Memo,
        group: &Group,
        producer: usize,
        buffer: Id,
    ) -> Option<Alignment> {
        let body = self.call(producer)?.body;
        let mut agreed: Option<Alignment> = None;
        for reader in &usage[&buffer].readers {
            let (known, call) = (group.members.get(reader)?, self.call(*reader)?);
            let key = (call.body, call.args.iter().position(|&arg| arg == buffer)?, body);
            let link = memo.links.entry(key).or_insert_with(|| self.link(key)).as_ref()?;
            let own = link.iter().map(|&range| known[range?]);
            agreed = Some(match agreed {
                None => own.collect(),
                Some(agreed) => own.zip(agreed).map(|(own, agreed)| own.filter(|_| own == agreed)).collect(),
            });
        }
        agreed
    }

    fn link(&mut self, (reader, slot, producer): (Id, usize, Id)) -> Option<Alignment> {
        let (reads, made) = (self.shape(reader), self.shape(producer));
        let (graph, own, nest) = (&mut self.calls.graph, &reads.nest.as_ref()?.ranges, made.nest.as_ref()?);
        let layout = nest.layout.as_ref()?;
        let points: Vec<Sources> =
            reads.slots[slot].loads.iter().map(|&load| layout.coordinates(graph, load)).collect::<Option<_>>()?;
        let mut link = Alignment::new();
        for &range in &nest.ranges {
            let digit = layout.digits.iter().position(|&(digit, _)| digit == range)?;
            let is_same = |&other: &Id| {
                count(graph, other) == count(graph, range) && points.iter().all(|point| point[digit] == other)
            };
            link.push(own.iter().position(is_same).filter(|&position| !link.contains(&Some(position))));
        }
        Some(link)
    }

    fn pays(&mut self, group: &Group, last: usize) -> Option<bool> {
        let (mut work, mut row_bytes, mut has_contraction) = (0u64, 0u64, false);
        let mut are_halves = true;
        for (&member, alignment) in &group.members {
            let call = self.call(member)?.clone();
            let (shape, graph) = (self.shape(call.body), &self.calls.graph);
            let nest = shape.nest.as_ref()?;
            let is_row = |at: usize| alignment[at].is_some_and(|row| group.rows.contains(&row));
            let (rows, rest): (Sources, Sources) = nest
                .ranges
                .iter()
                .copied()
                .partition(|range| nest.ranges.iter().position(|own| own == range).is_some_and(is_row));
            let bytes = points(graph, &rest).saturating_mul(graph.dtype(graph.sources(nest.store)[2]).bytes() as u64);
            (work, row_bytes) =
                (work.saturating_add(shape.work), row_bytes.saturating_add(if member == last { 0 } else { bytes }));
            for (reduce, factors) in shape.contractions(graph) {
                // Weights are better read once for all rows, and a long sum hardly feels the cost of storing its results.
                let size = |factor: Id| {
                    points(
                        graph,
                        &graph
                            .open_ranges(factor)
                            .iter()
                            .copied()
                            .filter(|range| !rows.contains(range))
                            .collect::<Sources>(),
                    )
                };
                let is_long = member != last
                    && points(graph, &graph.sources(reduce)[1..]) > 2 * points(graph, &rest).min(SHARED_FACTOR);
                if is_long
                    || rest.len() != 1
                    || factors.iter().any(|&factor| self.is_fixed(&call, factor) || size(factor) > SHARED_FACTOR)
                {
                    return Some(false);
                }
                has_contraction = true;
                let is_half =
                    |&factor: &Id| graph.op(factor) == Op::Cast && graph.dtype(graph.sources(factor)[0]).is_float();
                are_halves &= factors.iter().all(is_half);
            }
            // A row that is not the outermost part of what a stage reads would make that stage stride through memory.
            let is_strided = |&load: &Id| {
                rows.iter().any(|&row| crate::lower::schedule::stride(graph, load, row) == Some(1))
                    && graph.open_ranges(load).len() > rows.len()
            };
            if shape.work > SMALL_WORK && shape.slots.iter().flat_map(|slot| &slot.loads).any(is_strided) {
                return Some(false);
            }
        }
        let call = self.call(last)?.clone();
        let (shape, graph) = (self.shape(call.body), &self.calls.graph);
        let rows: Sources =
            group.rows.iter().map(|&row| Some(shape.nest.as_ref()?.ranges[row])).collect::<Option<_>>()?;
        let target = &self.devices.passes(graph, &call).target;
        // Half the room is for values that stages share, and a contraction needs several rows at once.
        let room = target.local_bytes() / if has_contraction { 16 } else { 2 };
        Some(
            row_bytes <= room
                && (points(graph, &rows) >= ENOUGH_ROWS || work <= SMALL_WORK)
                && !(has_contraction && target.work_group_items() > 1 && !(are_halves && target.has_matrix_units())),
        )
    }

    fn fused(&mut self, memo: &mut Memo, group: &Group) -> Option<Call> {
        let members: Vec<&Call> = group.members.keys().map(|&member| self.call(member)).collect::<Option<_>>()?;
        let (last, earlier) = members.split_last()?;
        let mut buffers = last.args.clone();
        let stages: Vec<(Id, Slots)> =
            members.iter().map(|call| (call.body, positions(&mut buffers, &call.args))).collect();
        let name = earlier.iter().rev().fold(last.name.clone(), |name, call| joined_name(&call.name, &name));
        let graph = &mut self.calls.graph;
        let kernel = memo.kernels.entry((stages, group.rows.clone())).or_insert_with_key(|(stages, _)| {
            let body = staged(graph, stages, group)?;
            Some(compacted(graph, body))
        });
        kernel.as_ref().map(|(body, slots)| Call::new(name, *body, slots, &buffers))
    }
}

/// The last of the kernels, reading locals that the others fill for each of its rows.
fn staged(graph: &mut Graph, kernels: &[(Id, Slots)], group: &Group) -> Option<Id> {
    let copies: Vec<(Id, Shape)> = (kernels.iter())
        .map(|(body, slots)| {
            let copy = fresh_copy(graph, *body);
            let copy = move_slots(graph, copy, |slot| slots[slot as usize]);
            (copy, Shape::of(graph, copy))
        })
        .collect();
    let outer = &copies.last()?.1.nest.as_ref()?.ranges;
    let rows: Sources = group.rows.iter().map(|&row| outer[row]).collect();
    // For each param that is gone: its producer's layout, the digits that are not rows, and the filled local.
    let mut locals: IdMap<(&super::shape::Layout, Vec<usize>, Id)> = IdMap::default();
    for (position, ((_, shape), alignment)) in copies.iter().zip(group.members.values()).enumerate() {
        let nest = shape.nest.as_ref()?;
        let mut is_lost = false;
        let store = graph.transform(
            nest.store,
            |_, _| true,
            |graph, id, sources| {
                let node = graph.with_sources(id, sources);
                let Some((layout, kept, filled)) =
                    sources.first().filter(|_| graph.op(id) == Op::Load).and_then(|param| locals.get(param))
                else {
                    return node;
                };
                let Some(point) = layout.coordinates(graph, node) else {
                    is_lost = true;
                    return node;
                };
                let coordinates: Vec<(Id, u64)> =
                    kept.iter().map(|&digit| (point[digit], extent(graph, layout.digits[digit].0))).collect();
                let index = row_major(graph, &coordinates);
                graph.apply(Op::Load, &[&[*filled, index], &sources[2..]].concat())
            },
        );
        let row_of =
            |at: usize| alignment[at].filter(|row| group.rows.contains(row)).map(|row| (nest.ranges[at], outer[row]));
        let aligned: Vec<(Id, Id)> = (0..nest.ranges.len()).filter_map(row_of).collect();
        let is_own = |range: &Id| aligned.iter().all(|(aligned, _)| aligned != range);
        if is_lost {
            return None;
        } else if position + 1 == copies.len() {
            let ranges: Sources = rows.iter().copied().chain(nest.ranges.iter().copied().filter(is_own)).collect();
            let body = graph.end(store, &ranges);
            return share_costly_values(graph, body, &rows);
        }
        let layout = nest.layout.as_ref()?;
        let kept: Vec<usize> = (0..layout.digits.len()).filter(|&digit| is_own(&layout.digits[digit].0)).collect();
        let value = substitute(graph, graph.sources(store)[2], &aligned)?;
        let filled = stage(graph, value, &kept.iter().map(|&digit| layout.digits[digit].0).collect::<Sources>(), &rows);
        locals.insert(graph.sources(store)[0], (layout, kept, filled));
    }
    None
}

/// A local that holds `value` at every point of `ranges`, filled anew for each row.
fn stage(graph: &mut Graph, value: Id, ranges: &[Id], rows: &[Id]) -> Id {
    let local = graph.local(graph.dtype(value), points(graph, ranges), rows);
    let coordinates: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(graph, range))).collect();
    let index = row_major(graph, &coordinates);
    let store = graph.apply(Op::Store, &[local, index, value]);
    let fill = graph.end(store, ranges);
    graph.apply(Op::After, &[local, fill])
}

/// Stages a transcendental function that several loops compute over the same row, as a softmax does.
fn share_costly_values(graph: &mut Graph, body: Id, rows: &[Id]) -> Option<Id> {
    const LONGEST_ROW: u64 = 4096;
    let mut ranges: IdMap<Id> = IdMap::default();
    // A value over a common range, that range, and each node that is the value over a range of its own.
    let mut alike = Vec::<(Id, Id, Vec<_>)>::new();
    for id in graph.postorder(body) {
        let along: Sources = graph.open_ranges(id).iter().copied().filter(|range| !rows.contains(range)).collect();
        let (Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow, &[range]) = (graph.op(id), along.as_slice()) else { continue };
        let common = *ranges.entry(count(graph, range)).or_insert_with_key(|&count| graph.range(count, AxisKind::Loop));
        let value = substitute(graph, id, &[(range, common)])?;
        match alike.iter_mut().find(|(known, ..)| *known == value) {
            Some((.., uses)) => uses.push((id, range)),
            None => alike.push((value, common, vec![(id, range)])),
        }
    }
    let shared = alike.into_iter().find(|(_, common, uses)| uses.len() > 1 && extent(graph, *common) <= LONGEST_ROW);
    let Some((value, common, uses)) = shared else { return Some(body) };
    let filled = stage(graph, value, &[common], rows);
    let loads: Vec<(Id, Id)> =
        uses.into_iter().map(|(id, range)| (id, graph.apply(Op::Load, &[filled, range]))).collect();
    Some(graph.replace(body, &loads))
}
