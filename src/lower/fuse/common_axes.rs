//! Gives the calls from a product through a softmax to the next product the same axes, so that they have rows in common.
//!
//! Frameworks reshape between those: a batched product has one axis for batch and heads, and grouped queries have two
//! for their heads. Each axis is split wherever a neighbour's has a border.

use hashbrown::HashMap;

use super::rows::MOST_STAGES;
use super::{Fuser, Usage};
use crate::error::Result;
use crate::lower::Stage;
use crate::lower::analysis::{Linear, fixed_count, points};
use crate::lower::calls::{Call, Entry, Slots, compacted};
use crate::lower::loops::split_loop;
use crate::uop::{Graph, Id, IdMap, Op};

/// A call, the slot that it reads, and the call that fills that. Calls are named by their positions.
type Edge = (usize, usize, usize);
/// A range, and the points of the inner one of the two that take its place.
type Division = (Id, u64);
/// The kernel for a body and a division, on a device.
pub(super) type Splits = HashMap<(Id, Division, usize), (Id, Slots)>;

const MOST_SPLITS: usize = 4 * MOST_STAGES;

/// One of the ranges that runs over a border between the other's digits, and its points below that border.
fn straddling(graph: &Graph, ranges: &[Id], own: &[(Id, i64)], other: &[(Id, i64)]) -> Option<Division> {
    own.iter().filter(|(range, stride)| ranges.contains(range) && *stride > 0).find_map(|&(range, stride)| {
        let count = fixed_count(graph, range)?;
        let mut factors = other.iter().filter(|(_, border)| border % stride == 0).map(|(_, border)| border / stride);
        factors.find(|&factor| (2..count).contains(&factor) && count % factor == 0).map(|factor| (range, factor as u64))
    })
}

impl Fuser<'_> {
    /// A call with two loops in place of one, simplified.
    pub(super) fn with_split_axis(&mut self, call: &Call, division: Division) -> Result<Option<Call>> {
        let (shape, graph) = (self.shape(call.body), &mut self.calls.graph);
        let key = (call.body, division, self.devices.position(graph, call));
        if !self.splits.contains_key(&key) {
            let Some(body) = shape.nest.as_ref().and_then(|nest| split_loop(graph, nest, division)) else {
                return Ok(None);
            };
            let body = self.devices.passes(graph, call).rewrite(Stage::Fuse, graph, body, self.observer);
            self.splits.insert(key, compacted(graph, body.map_err(|error| call.name.blame(error))?));
        }
        let (body, slots) = &self.splits[&key];
        Ok(Some(Call::new(call.name.clone(), *body, slots, &call.args)))
    }

    pub(super) fn share_axes_around_softmaxes(&mut self, usage: &IdMap<Usage>) -> Result<()> {
        for last in 0..self.calls.entries.len() {
            let Some(edges) = self.softmax_before(usage, last) else { continue };
            for _ in 0..MOST_SPLITS {
                let Some((position, division)) = edges.iter().find_map(|&edge| self.coarser_end(edge)) else { break };
                let Some(call) = self.call(position).cloned() else { break };
                // The edges name slots, of which simplifying may drop one.
                match self.with_split_axis(&call, division)?.filter(|split| split.args == call.args) {
                    Some(split) => self.calls.entries[position] = Entry::Call(split),
                    None => break,
                }
            }
        }
        Ok(())
    }

    fn multiplies(&mut self, call: &Call) -> bool {
        self.shape(call.body).contractions(&self.calls.graph).next().is_some()
    }

    /// The edges from a product back through a softmax to another.
    pub(super) fn softmax_before(&mut self, usage: &IdMap<Usage>, last: usize) -> Option<Vec<Edge>> {
        let call = self.call(last).cloned().filter(|call| self.multiplies(call))?;
        (0..call.args.len()).find_map(|slot| self.softmax_under(usage, last, slot))
    }

    /// The edges back from a slot to a product, if the calls between go over its results, and fold and exponentiate them.
    fn softmax_under(&mut self, usage: &IdMap<Usage>, last: usize, slot: usize) -> Option<Vec<Edge>> {
        let first = self.producer(usage, self.call(last)?.args[slot])?;
        let shape = self.shape(self.call(first)?.body);
        let scores = points(&self.calls.graph, &shape.nest.as_ref()?.ranges);
        let (mut edges, mut members, mut next) = (vec![(last, slot, first)], vec![first], 0);
        let (mut has_product, mut has_fold, mut has_power) = (false, false, false);
        while let Some(&member) = members.get(next).filter(|_| next < MOST_STAGES) {
            let call = self.call(member)?.clone();
            next += 1;
            if self.multiplies(&call) {
                has_product = true;
                continue;
            }
            let shape = self.shape(call.body);
            has_fold |= !shape.reductions.is_empty();
            has_power |= shape.nest.as_ref()?.with_op(&self.calls.graph, Op::Exp2).next().is_some();
            for (slot, &buffer) in call.args.iter().enumerate() {
                let Some(producer) = self.producer(usage, buffer).filter(|&producer| producer != member) else {
                    continue;
                };
                let (made, graph) = (self.shape(self.call(producer)?.body), &self.calls.graph);
                let mut nodes = made.nest.iter().flat_map(|nest| &nest.nodes);
                if nodes.any(|&id| points(graph, graph.open_ranges(id)) == scores) {
                    edges.push((member, slot, producer));
                    members.extend((!members.contains(&producer)).then_some(producer));
                }
            }
        }
        (has_product && has_fold && has_power).then_some(edges)
    }

    /// The call at either end of an edge that has an axis to split.
    fn coarser_end(&mut self, (reader, slot, producer): Edge) -> Option<(usize, Division)> {
        let (reads, made) = (self.shape(self.call(reader)?.body), self.shape(self.call(producer)?.body));
        let graph = &self.calls.graph;
        let (read, written) =
            (Linear::exact(graph, graph.sources(*reads.slots[slot].loads.first()?)[1])?, made.layout.as_ref()?);
        let in_reader = straddling(graph, &reads.nest.as_ref()?.ranges, &read.terms, &written.digits);
        let in_producer = straddling(graph, &made.nest.as_ref()?.ranges, &written.digits, &read.terms);
        in_reader.map(|division| (reader, division)).or(in_producer.map(|division| (producer, division)))
    }
}
