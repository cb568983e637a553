//! A producer's value in place of the loads that read it.

use hashbrown::HashMap;

use super::shape::Shape;
use super::{Fuser, Usage};
use crate::error::Result;
use crate::lower::analysis::{BlockSum, Contraction, LoopNest, cast_load, divided_range, expands, loads_under, points};
use crate::lower::arguments::room;
use crate::lower::calls::{Call, Entry, Slots, compacted, move_slots, positions};
use crate::lower::kernel_name::KernelName;
use crate::lower::loops::{fresh_copy, split_loop, substitute};
use crate::lower::symbolic::{also_gated, divisions};
use crate::lower::{Stage, Target};
use crate::uop::{Bounds, DType, Graph, Id, IdMap, IdSet, Op, Role, Scalar};

/// Nodes past which a kernel takes no more producers: C compilers slow down, and registers run out.
const LARGEST: usize = 256;
/// The same for a chain of choices, which is split into pieces afterwards.
const LARGEST_CHOICE: usize = 4096;

/// The fused kernel for a consumer, the slot that it reads, a producer, and where the producer's slots go.
pub(super) type Memo = HashMap<(Id, usize, Id, Slots, usize, Reason), Option<(Id, Slots)>>;

/// Why a producer is to be inlined.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reason {
    /// Only if that pays.
    Cost,
    /// It makes weights or narrow integers larger, which each reader does better in its registers.
    Unpacks,
    /// The caller has found that computing it again pays.
    Recomputes,
}

/// Whether a node only chooses among loads, as those of a concatenation do.
fn moves(graph: &Graph, id: Id) -> bool {
    let is_gated =
        |&source: &Id| graph.op(source) == Op::Add || (graph.op(source) == Op::Load && graph.gate(source).is_some());
    matches!(graph.dtype(id), DType::INDEX | DType::BOOL)
        || matches!(graph.op(id), Op::Load | Op::Store | Op::Where | Op::Const)
        || (graph.op(id) == Op::Add && graph.sources(id).iter().all(is_gated))
}

fn is_transcendental(op: Op) -> bool {
    matches!(op, Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow)
}

/// Whether an op takes several times as long as a sum.
pub(super) fn is_slow(op: Op) -> bool {
    is_transcendental(op) || matches!(op, Op::Div | Op::Recip | Op::Sqrt)
}

/// Whether a nest does only a few quick ops for each element.
fn is_cheap(graph: &Graph, nest: &LoopNest) -> bool {
    let is_long = |&id: &Id| is_transcendental(graph.op(id)) || matches!(graph.op(id), Op::Reduce | Op::Custom);
    nest.nodes.iter().filter(|&&id| !moves(graph, id)).count() <= 4 && !nest.nodes.iter().any(is_long)
}

/// Whether a nest stores a number that only says if a position is the one that an index names.
fn is_flag(graph: &Graph, nest: &LoopNest) -> bool {
    let is_data = |&&id: &&Id| graph.op(id) == Op::Load;
    let mut loads = nest.nodes.iter().filter(is_data);
    let is_index = |&load: &Id| graph.dtype(load).is_int() && graph.open_ranges(load).len() < nest.ranges.len();
    let compares = |&id: &Id| matches!(graph.op(id), Op::Eq | Op::Ne);
    loads.next().is_some_and(is_index)
        && loads.next().is_none()
        && nest.nodes.len() <= 32
        && nest.nodes.iter().any(compares)
}

/// Whether a nest makes `i32` of narrow integers, as one that takes a zero point off does. A buffer would hide their bounds.
fn widens_integers(graph: &Graph, nest: &LoopNest) -> bool {
    let value = graph.sources(nest.store)[2];
    graph.dtype(value) == DType::I32 && graph.bounds(value).within(Bounds::of(Scalar::I16)) && is_cheap(graph, nest)
}

/// Whether inlining computes no element twice, and leaves a kernel that schedules as well as the two did.
fn pays(graph: &Graph, target: &Target, producer: &Shape, consumer: &Shape, load: Id, unpacks: bool) -> Option<bool> {
    let (made, used) = (producer.nest.as_ref()?, consumer.nest.as_ref()?);
    let encloses = |&&reduce: &&Id| graph.sources(reduce)[1..].iter().any(|&range| graph.depends_on(load, range));
    let mut around = used
        .ranges
        .iter()
        .chain(consumer.reductions.iter().filter(encloses).flat_map(|&reduce| &graph.sources(reduce)[1..]));
    // A long concatenation may come as a sum of shorter ones that are padded.
    let joins = |&id: &Id| moves(graph, id) || graph.op(id) == Op::Add;
    let is_choice = made.nodes.iter().all(|&id| moves(graph, id)) && used.nodes.iter().all(joins);
    // An arm of a choice is also computed past its own end, which costs little.
    let is_arm =
        used.with_op(graph, Op::Where).next().is_some() && consumer.reductions.is_empty() && is_cheap(graph, made);
    let is_once = around.all(|&range| graph.depends_on(load, range))
        && (is_choice || is_arm || points(graph, graph.open_ranges(load)) <= points(graph, &made.ranges));
    let value = graph.sources(made.store)[2];
    let continues = |&reduce: &Id| graph.sources(reduce)[0] == load && graph.fold_op(reduce) == graph.fold_op(value);
    // A GPU's scheduler cuts a product into the parts that its tiles need. Under a gate it would find no product.
    let is_split_reduction = consumer.reductions.iter().any(continues)
        && ((target.warps().is_some() && graph.gate(load).is_none()) || producer.contractions(graph).next().is_none());
    // The sums of quantised blocks are scaled while they are in registers.
    let is_block_sum = target.has_dot_products()
        && BlockSum::block(graph, value).is_some()
        && consumer.reductions.iter().any(|&reduce| BlockSum::integers(graph, reduce).any(|own| own == load));
    // Only beside its product can it become a gather or a scatter.
    let is_one_hot = is_flag(graph, made) && consumer.contractions(graph).next().is_some();
    Some(
        (is_once || is_one_hot || unpacks)
            && producer.nodes + consumer.nodes <= if is_choice { LARGEST_CHOICE } else { LARGEST }
            && (producer.reductions.is_empty() || consumer.reductions.is_empty() || is_split_reduction || is_block_sum),
    )
}

/// Whether a load is outside its kernel's one product of halves, and reads another of the same size that shares a factor.
/// Tensor cores run those side by side, as for a gated layer.
fn are_twins(graph: &Graph, producer: &Shape, moved_to: &Slots, consumer: &Shape, load: Id) -> Option<bool> {
    /// A shorter second sum would be left to the items.
    const SHORTEST: u64 = 64;
    let product = |shape: &Shape| {
        let found =
            shape.contractions(graph).next().filter(|found| shape.reductions.len() == 1 && found.mask.is_none())?;
        let slots = found.factors.map(|factor| {
            let load = cast_load(graph, factor).filter(|&load| graph.dtype(load).bytes() == 2)?;
            graph.slot(graph.sources(load)[0])
        });
        let sizes = [graph.open_ranges(found.reduce), &found.depth(graph)].map(|ranges| points(graph, ranges));
        Some(([slots[0]?, slots[1]?], sizes))
    };
    let ((theirs, their_sizes), (own, sizes)) = (product(producer)?, product(consumer)?);
    let is_beside = graph.open_ranges(load) == graph.open_ranges(consumer.reductions[0]);
    let shared = theirs.iter().filter(|&&slot| own.contains(&moved_to[slot as usize])).count();
    Some(
        is_beside
            && sizes[1] >= SHORTEST
            && sizes == their_sizes
            && shared == 1
            && producer.nodes + consumer.nodes <= LARGEST,
    )
}

/// Whether computing a value again at each of a stencil's loads takes a GPU less time than its round trip through memory.
fn recomputing_pays(graph: &Graph, producer: &Shape, consumer: &Shape, loads: &[Id]) -> Option<bool> {
    /// The operations that take as long as a byte of memory, as a launch, and as a load from the cache.
    const BYTE: u64 = 9;
    const LAUNCH: u64 = 1 << 25;
    const LOAD: u64 = 4;
    let (made, _) = (producer.nest.as_ref()?, consumer.nest.as_ref()?);
    let cost = |&id: &Id| match graph.op(id) {
        _ if graph.open_ranges(id).len() < made.ranges.len() => 0,
        Op::Load => LOAD,
        op if is_slow(op) || op == Op::Custom => 4 * LOAD,
        _ => u64::from(graph.dtype(id) != DType::INDEX),
    };
    let (own, uses) = (points(graph, &made.ranges), loads.iter().map(|&load| points(graph, graph.open_ranges(load))));
    let added = uses.fold(0, u64::saturating_add).saturating_sub(own).saturating_mul(made.nodes.iter().map(cost).sum());
    let saved = own.saturating_mul(2 * BYTE * graph.dtype(*loads.first()?).bytes() as u64).saturating_add(LAUNCH);
    let are_maps = producer.reductions.is_empty() && consumer.reductions.is_empty();
    Some(are_maps && added <= saved && loads.len() * producer.nodes + consumer.nodes <= LARGEST)
}

impl Fuser<'_> {
    pub(super) fn inline_producers(&mut self) -> Result<()> {
        let (mut usage, mut memo) = (self.usage(), Memo::new());
        let mut is_inlined = vec![false; self.calls.entries.len()];
        let (mut fixed, mut unpacked) = (IdSet::default(), IdSet::default());
        for position in 0..is_inlined.len() {
            let mut slot = 0;
            while let Some(&buffer) = self.call(position).and_then(|call| call.args.get(slot)) {
                let (producer, unpacks) = (self.producer(&usage, buffer), unpacked.contains(&buffer));
                let is_shared = unpacks || producer.is_some_and(|producer| self.only_reorders(&usage, producer));
                slot = match producer.filter(|_| is_shared || usage[&buffer].readers == [position]) {
                    Some(producer)
                        if self.inline(&mut usage, &mut memo, [producer, position, slot], [unpacks, is_shared])? =>
                    {
                        is_inlined[producer] = !is_shared;
                        0
                    }
                    _ => slot + 1,
                };
            }
            let (Some((_, result)), Some(call)) = (self.own_result(&usage, position), self.call(position).cloned())
            else {
                continue;
            };
            if self.feeds_dot_products(&usage, &call, result) {
                unpacked.insert(result);
            }
            if call
                .args
                .iter()
                .all(|&buffer| buffer == result || self.calls.is_fixed(buffer) || fixed.contains(&buffer))
            {
                let (shape, graph) = (self.shape(call.body), &self.calls.graph);
                let expands = shape.nest.as_ref().is_some_and(|nest| expands(graph, graph.sources(nest.store)[2]));
                fixed.insert(result);
                unpacked.extend((expands && shape.reductions.is_empty()).then_some(result));
            }
        }
        self.remove(&is_inlined);
        // Simplifying a fused kernel can drop loads.
        self.drop_dead_calls();
        Ok(())
    }

    /// Whether a call only widens integers for sums of products, which could take several at once.
    fn feeds_dot_products(&mut self, usage: &IdMap<Usage>, call: &Call, result: Id) -> bool {
        let (shape, graph) = (self.shape(call.body), &self.calls.graph);
        let multiplies = |&reader: &usize| {
            let nest = self.call(reader).and_then(|reader| LoopNest::of(graph, reader.body));
            nest.is_some_and(|nest| {
                Contraction::under(graph, nest.store).any(|sum| graph.dtype(sum.reduce) == DType::I32)
            })
        };
        self.devices.passes(graph, call).target.has_dot_products()
            && shape.nest.as_ref().is_some_and(|nest| widens_integers(graph, nest))
            && usage[&result].readers.iter().all(multiplies)
    }

    /// Whether a call copies a temporary that is updated in place, and so cannot take another order itself.
    fn only_reorders(&mut self, usage: &IdMap<Usage>, position: usize) -> bool {
        let Some(call) = self.call(position).cloned() else { return false };
        let (shape, graph) = (self.shape(call.body), &self.calls.graph);
        let is_copy = shape.nest.as_ref().is_some_and(|nest| graph.op(graph.sources(nest.store)[2]) == Op::Load);
        let is_updated = |buffer: &Id| {
            usage.get(buffer).is_some_and(|own| own.writers.iter().any(|writer| own.readers.contains(writer)))
        };
        is_copy && call.args.iter().any(|buffer| self.calls.role(*buffer) == Role::Temp && is_updated(buffer))
    }

    /// With `is_shared` the producer stays, for its other readers.
    fn inline(
        &mut self,
        usage: &mut IdMap<Usage>,
        memo: &mut Memo,
        [from, into, slot]: [usize; 3],
        [unpacks, is_shared]: [bool; 2],
    ) -> Result<bool> {
        let (Some(producer), Some(consumer)) = (self.call(from).cloned(), self.call(into).cloned()) else {
            return Ok(false);
        };
        if !self.can_move(usage, from, into) {
            return Ok(false);
        }
        let reason = if unpacks { Reason::Unpacks } else { Reason::Cost };
        let Some(merged) = self.merged(memo, &producer, &consumer, slot, reason)? else { return Ok(false) };
        for &buffer in &producer.args {
            let usage = usage.entry(self.calls.graph.storage(buffer)).or_default();
            if let Ok(at) = usage.readers.binary_search(&from) {
                usage.readers.drain(at..at + usize::from(!is_shared));
                usage.add_reader(into);
            }
        }
        self.calls.entries[into] = Entry::Call(merged);
        Ok(true)
    }

    /// The consumer with the producer in place of its loads of a slot.
    pub(super) fn merged(
        &mut self,
        memo: &mut Memo,
        producer: &Call,
        consumer: &Call,
        slot: usize,
        reason: Reason,
    ) -> Result<Option<Call>> {
        let mut buffers = consumer.args.clone();
        let device = self.devices.position(&self.calls.graph, consumer);
        let key = (consumer.body, slot, producer.body, positions(&mut buffers, &producer.args), device, reason);
        let name = || KernelName::joined(&producer.name, &consumer.name);
        if !memo.contains_key(&key) {
            let fused = self.inlined(producer, &key.3, consumer, slot, reason).map_err(|error| name().blame(error))?;
            memo.insert(key.clone(), fused);
        }
        Ok(memo[&key].as_ref().map(|(body, slots)| Call::new(name(), *body, slots, &buffers)))
    }

    fn inlined(
        &mut self,
        producer: &Call,
        moved_to: &Slots,
        consumer: &Call,
        slot: usize,
        reason: Reason,
    ) -> Result<Option<(Id, Slots)>> {
        let unpacks = reason == Reason::Unpacks;
        let (made, used) = (self.shape(producer.body), self.shape(consumer.body));
        let graph = &mut self.calls.graph;
        let (loads, passes) = (&used.slots[slot].loads, self.devices.passes(graph, consumer));
        let verdict = match loads[..] {
            _ if reason == Reason::Recomputes => {
                used.nest.as_ref().map(|_| used.nodes + loads.len() * made.nodes <= 2 * LARGEST)
            }
            [load]
                if passes.target.matrix_unit().is_some()
                    && are_twins(graph, &made, moved_to, &used, load) == Some(true) =>
            {
                Some(true)
            }
            [load] => pays(graph, &passes.target, &made, &used, load, unpacks),
            _ => passes.target.warps().and_then(|_| recomputing_pays(graph, &made, &used, loads)),
        };
        // One load's index or gate may not hold another.
        let is_apart =
            |&load: &Id| loads.len() == 1 || loads_under(graph, load).all(|own| own == load || !loads.contains(&own));
        if verdict != Some(true) || !loads.iter().all(is_apart) {
            return Ok(None);
        }
        let (mut values, mut is_reshaped) = (Vec::new(), false);
        for &load in loads {
            let value = value_at(graph, producer.body, moved_to, load).or_else(|| {
                let load = where_chosen(graph, used.nest.as_ref()?, load)?;
                value_at(graph, producer.body, moved_to, load)
            });
            let Some((value, divides)) = value else { return Ok(None) };
            values.push((load, value));
            is_reshaped |= divides;
        }
        let fused = graph.replace(consumer.body, &values);
        graph.take_error()?;
        let mut fused = passes.rewrite(Stage::Fuse, graph, fused, self.observer)?;
        if is_reshaped && !unpacks {
            let most = loads.len() * divisions(graph, producer.body) + divisions(graph, consumer.body);
            // A map can take the axes of a product or a group norm in place of those that a reshape has merged.
            let takes_axes = used.reductions.is_empty()
                && (made.contractions(graph).next().is_some() || is_normalised(graph, &made));
            while divisions(graph, fused) > most {
                let Some(split) = takes_axes.then(|| unmerged(graph, fused)).flatten() else { return Ok(None) };
                fused = passes.rewrite(Stage::Fuse, graph, split, self.observer)?;
            }
        }
        let (body, slots) = compacted(graph, fused);
        Ok((slots.len() <= room(graph, body, passes.target.most_arguments())).then_some((body, slots)))
    }
}

/// Whether a map takes from each element something that the points of several axes share, as a norm does its mean.
fn is_normalised(graph: &Graph, shape: &Shape) -> bool {
    let is_shared = |id: Id, all: usize| {
        graph.op(id) == Op::Load
            && graph.dtype(id).is_float()
            && (2..=all.saturating_sub(2)).contains(&graph.open_ranges(id).len())
    };
    shape
        .nest
        .as_ref()
        .filter(|_| shape.reductions.is_empty())
        .is_some_and(|nest| nest.with_op(graph, Op::Sub).any(|id| is_shared(graph.sources(id)[1], nest.ranges.len())))
}

/// A nest with two axes for one that it divides, unless that leaves its last too short for a vector.
fn unmerged(graph: &mut Graph, body: Id) -> Option<Id> {
    const SHORTEST: u64 = 8;
    let nest = LoopNest::of(graph, body)?;
    let (range, factor) = divided_range(graph, &nest.nodes, |range| nest.ranges.contains(&range))?;
    (factor >= SHORTEST || nest.ranges.last() != Some(&range)).then(|| split_loop(graph, &nest, (range, factor)))?
}

/// What `load` would read of the producer's buffer, and whether finding the element takes divisions.
fn value_at(graph: &mut Graph, producer: Id, moved_to: &Slots, load: Id) -> Option<(Id, bool)> {
    let copy = fresh_copy(graph, producer);
    let shape = Shape::of(graph, copy);
    let (nest, layout) = shape.nest.zip(shape.layout)?;
    let point: Vec<(Id, Id)> =
        layout.digits.iter().map(|&(range, _)| range).zip(layout.coordinates(graph, load)?).collect();
    let value = move_slots(graph, graph.sources(nest.store)[2], |slot| moved_to[slot as usize]);
    let value = substitute(graph, value, &point)?;
    let zero = graph.constant(graph.dtype(load), 0);
    let is_reshaped = point.iter().any(|&(_, coordinate)| divisions(graph, coordinate) > 0);
    Some((graph.gate(load).map_or(value, |gate| graph.apply(Op::Where, &[gate, value, zero])), is_reshaped))
}

/// A load that is only an arm of a choice, with that as its gate. It may stray from its buffer elsewhere.
fn where_chosen(graph: &mut Graph, nest: &LoopNest, load: Id) -> Option<Id> {
    let mut readers = nest.nodes.iter().filter(|&&id| graph.sources(id).contains(&load));
    let (Some(&reader), None) = (readers.next(), readers.next()) else { return None };
    let (Op::Where, &[condition, chosen, other]) = (graph.op(reader), graph.sources(reader)) else { return None };
    (chosen == load && other != load && condition != load).then(|| also_gated(graph, load, condition))
}
