//! Calls that pass rows to each other, as stages of one kernel that works row by row.
//!
//! The passes of a softmax or a layer norm then read their row while it is close, and attention keeps only a few rows
//! of its scores. The *rows* are those axes of the last call that every other call has too.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::stages::{staged, without_scaled_rows};
use super::{Fuser, Usage};
use crate::error::Result;
use crate::lower::analysis::{Contraction, count, divided_range, fixed_count, nodes_under, points, stride};
use crate::lower::arguments::room;
use crate::lower::calls::{Call, Entry, Slots, compacted, positions};
use crate::lower::kernel_name::KernelName;
use crate::lower::schedule::LONGEST_ACROSS;
use crate::uop::{Id, IdMap, Op, Sources};

pub(super) const MOST_STAGES: usize = 12;
/// Nodes past which a kernel gains little from fusion, and would be slow to examine.
const LARGEST_STAGE: usize = 1024;
/// Work that one thread does about as fast as several.
const SMALL_WORK: u64 = 1 << 16;
/// Rows that are enough to share among threads.
const ENOUGH_ROWS: u64 = 8;
/// Results that share a statistic, from which they are worth a row.
const GROUP: u64 = 16;
/// Points that one multiprocessor reads in the time of two launches.
const LONG_ROW: u64 = 1 << 16;
/// Keys from which even one query is worth flash attention.
const MANY_KEYS: u64 = 256;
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
pub(super) struct Group {
    pub members: BTreeMap<usize, Alignment>,
    pub rows: Rows,
}

#[derive(Default)]
struct Memo {
    /// For a reader, its slot and a producer: the reader's range that each of the producer's equals.
    links: HashMap<(Id, usize, Id), Option<Alignment>>,
    kernels: HashMap<(Vec<Kernel>, Rows, bool), Option<Kernel>>,
}

impl Fuser<'_> {
    /// Splits an axis whose points share statistics in groups, as the channels of a group norm do. Each group is then a row.
    pub(super) fn split_grouped_axes(&mut self, usage: &IdMap<Usage>) -> Result<()> {
        for position in 0..self.calls.entries.len() {
            let Some(call) = self.call(position).cloned() else { continue };
            let shape = self.shape(call.body);
            let Some(nest) = shape.nest.as_ref().filter(|_| shape.reductions.is_empty()) else { continue };
            let mut indices = Vec::new();
            for (&buffer, slot) in call.args.iter().zip(&shape.slots) {
                let Some(body) = self.producer(usage, buffer).and_then(|at| Some(self.call(at)?.body)) else {
                    continue;
                };
                let (made, graph) = (self.shape(body), &self.calls.graph);
                if !made.reductions.is_empty()
                    && graph.size(buffer).saturating_mul(GROUP) <= points(graph, &nest.ranges)
                {
                    indices.extend(slot.loads.iter().flat_map(|&load| nodes_under(graph, graph.sources(load)[1])));
                }
            }
            let Some(division) = divided_range(&self.calls.graph, &indices, |_| true) else { continue };
            if let Some(split) = self.with_split_axis(&call, division)? {
                self.calls.entries[position] = Entry::Call(split);
            }
        }
        Ok(())
    }

    pub(super) fn fuse_rows(&mut self, usage: &IdMap<Usage>) -> Result<()> {
        let mut memo = Memo::default();
        let mut is_absorbed = vec![false; self.calls.entries.len()];
        for last in (0..is_absorbed.len()).rev() {
            let group = (!is_absorbed[last]).then(|| self.gather(usage, &mut memo, last)).flatten();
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
            if self.can_move(usage, producer, last) && self.pays(usage, &larger, last) == Some(true) {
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
        let layout = made.layout.as_ref()?;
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

    /// Whether many rows, or long ones, end in a product on tensor cores, after a softmax. Their scores are then never stored.
    fn may_be_flash_attention(&mut self, usage: &IdMap<Usage>, group: &Group, last: usize) -> Option<bool> {
        let (shape, graph) = (self.shape(self.call(last)?.body), &self.calls.graph);
        self.devices.passes(graph, self.call(last)?).target.matrix_unit()?;
        let (found, ranges) = (shape.contractions(graph).next()?, &shape.nest.as_ref()?.ranges);
        let rows: Sources = group.rows.iter().map(|&row| ranges[row]).collect();
        let has_queries = (0..2).any(|side| points(graph, &found.own_ranges(graph, side, &rows)) >= ENOUGH_ROWS);
        let is_long = points(graph, &found.depth(graph)) >= MANY_KEYS;
        Some((has_queries || is_long) && self.softmax_before(usage, last).is_some())
    }

    fn pays(&mut self, usage: &IdMap<Usage>, group: &Group, last: usize) -> Option<bool> {
        let (mut work, mut row_bytes, mut longest, mut has_contraction) = (0u64, 0u64, 0, false);
        let (mut are_halves, is_flash) = (true, self.may_be_flash_attention(usage, group, last) == Some(true));
        for (&member, alignment) in &group.members {
            let call = self.call(member)?.clone();
            let (shape, graph) = (self.shape(call.body), &self.calls.graph);
            let nest = shape.nest.as_ref().filter(|_| shape.nodes <= LARGEST_STAGE)?;
            let is_row = |at: usize| alignment[at].is_some_and(|row| group.rows.contains(&row));
            let (rows, rest): (Sources, Sources) = nest
                .ranges
                .iter()
                .copied()
                .partition(|range| nest.ranges.iter().position(|own| own == range).is_some_and(is_row));
            let bytes = points(graph, &rest).saturating_mul(graph.dtype(graph.sources(nest.store)[2]).bytes() as u64);
            (work, row_bytes) =
                (work.saturating_add(shape.work), row_bytes.saturating_add(if member == last { 0 } else { bytes }));
            for Contraction { reduce, factors, .. } in shape.contractions(graph) {
                // Weights are better read once for all rows, and a long sum hardly feels the cost of storing its results.
                let size = |factor: Id| {
                    let own = graph.open_ranges(factor).iter().filter(|range| !rows.contains(range));
                    points(graph, &own.copied().collect::<Sources>())
                };
                let is_long = member != last
                    && points(graph, &graph.sources(reduce)[1..]) > 2 * points(graph, &rest).min(SHARED_FACTOR);
                let is_large = is_long || factors.iter().any(|&factor| size(factor) > SHARED_FACTOR);
                let is_chained = graph.open_ranges(reduce).iter().any(|range| !nest.ranges.contains(range))
                    && self.devices.passes(graph, &call).target.matrix_unit().is_some();
                if (is_large && !is_flash)
                    || is_chained
                    || rest.len() != 1
                    || self.devices.passes(graph, &call).target.packs_products()
                    || factors.iter().any(|&factor| self.is_fixed(&call, factor))
                {
                    return Some(false);
                }
                has_contraction = true;
                let is_half =
                    |&factor: &Id| graph.op(factor) == Op::Cast && graph.dtype(graph.sources(factor)[0]).is_float();
                are_halves &= factors.iter().all(is_half);
            }
            // A row that is not the outermost part of what a stage reads would make that stage stride through memory,
            // unless a block of rows becomes its lanes.
            let is_strided = |&load: &Id| {
                rows.iter().any(|&row| stride(graph, load, row) == Some(1))
                    && graph.open_ranges(load).len() > rows.len()
            };
            let result = (member == last).then_some(&nest.store);
            let length =
                nest.nodes.iter().map(|&id| points(graph, graph.open_ranges(id))).max()? / points(graph, &rows).max(1);
            longest = longest.max(length);
            let has_lanes = self.devices.passes(graph, &call).target.work_group_items() == 1 && !has_contraction;
            let is_blocked =
                has_lanes && length <= LONGEST_ACROSS && rows.iter().all(|&row| fixed_count(graph, row).is_some());
            if shape.work > SMALL_WORK
                && !is_blocked
                && shape.slots.iter().flat_map(|slot| &slot.loads).chain(result).any(is_strided)
            {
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
        // It takes half of the multiprocessors to use the memory's bandwidth.
        let (count, busy) = (points(graph, &rows), target.warps().map_or(0, |warps| warps.multiprocessors / 2));
        let are_enough = count >= ENOUGH_ROWS && longest.saturating_mul(busy.saturating_sub(count)) <= LONG_ROW * busy;
        Some(
            (row_bytes <= room || is_flash)
                && (are_enough || work <= SMALL_WORK || is_flash)
                && !(has_contraction
                    && target.work_group_items() > 1
                    && !(are_halves && target.matrix_unit().is_some())),
        )
    }

    fn fused(&mut self, memo: &mut Memo, group: &Group) -> Option<Call> {
        let members: Vec<&Call> = group.members.keys().map(|&member| self.call(member)).collect::<Option<_>>()?;
        let (last, earlier) = members.split_last()?;
        let mut buffers = last.args.clone();
        let stages: Vec<(Id, Slots)> =
            members.iter().map(|call| (call.body, positions(&mut buffers, &call.args))).collect();
        let name = earlier.iter().rev().fold(last.name.clone(), |name, call| KernelName::joined(&call.name, &name));
        let target = &self.devices.passes(&self.calls.graph, last).target;
        let (most_arguments, has_cores) = (target.most_arguments(), target.work_group_items() == 1);
        let graph = &mut self.calls.graph;
        let kernel = memo.kernels.entry((stages, group.rows.clone(), has_cores)).or_insert_with_key(|(stages, ..)| {
            let body = staged(graph, stages, group)?;
            let body = if has_cores { without_scaled_rows(graph, body) } else { body };
            Some(compacted(graph, body))
        });
        let fits = |(body, slots): &&Kernel| slots.len() <= room(graph, *body, most_arguments);
        kernel.as_ref().filter(fits).map(|(body, slots)| Call::new(name, *body, slots, &buffers))
    }
}
