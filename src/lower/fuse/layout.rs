//! The order of a temporary's dimensions.
//!
//! A product with weights is fastest with its lanes along the weights' own axis, such as a convolution's channels. If
//! its results lie with that axis innermost, nothing is transposed, and the next product sums over contiguous memory.
//! Tensor cores want a factor whose terms lie together, as the heads of attention do once they follow its queries.

use hashbrown::HashMap;

use super::Fuser;
use super::shape::{Layout, Shape};
use crate::lower::analysis::{Contraction, Facts, Linear, extent, stride};
use crate::lower::calls::{Call, Entry};
use crate::lower::loops::row_major;
use crate::lower::symbolic::{Divider, divisions};
use crate::uop::{DType, Graph, Id, IdSet};

/// The index of a point of the layout, with some digits moved to the end.
fn index(graph: &mut Graph, layout: &Layout, innermost: &[usize], point: &[Id]) -> Id {
    let order = (0..point.len()).filter(|digit| !innermost.contains(digit)).chain(innermost.iter().copied());
    let coordinates: Vec<(Id, u64)> =
        order.map(|digit| (point[digit], extent(graph, layout.digits[digit].0))).collect();
    row_major(graph, &coordinates)
}

/// The reader with its loads of one slot in the new order, if their indices stay affine.
fn reading(graph: &mut Graph, body: Id, loads: &[Id], layout: &Layout, innermost: &[usize]) -> Option<Id> {
    let (loads, mut is_affine): (IdSet, _) = (loads.iter().copied().collect(), true);
    // Sources first, as one load can be part of another's index or gate.
    let moved = graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            if !loads.contains(&id) {
                return node;
            }
            // A single innermost digit must be affine by itself. Others may be the parts of one range, as a pooling's are.
            let moved = layout.coordinates(graph, node).and_then(|point| {
                let is_plain = point.iter().all(|&digit| divisions(graph, digit) == 0);
                let index = index(graph, layout, innermost, &point);
                if is_plain || matches!(*innermost, [digit] if divisions(graph, point[digit]) > 0) {
                    return is_plain.then_some(index);
                }
                let sum = Linear::of(graph, index);
                let whole = Divider { graph, facts: &Facts::default(), dtype: DType::INDEX }.recombine(&sum)?;
                Some(whole.index(graph)).filter(|&index| divisions(graph, index) == 0)
            });
            is_affine &= moved.is_some();
            moved.map_or(node, |index| graph.with_source(node, 1, index))
        },
    );
    is_affine.then_some(moved)
}

impl Fuser<'_> {
    pub(super) fn choose_layouts(&mut self) {
        let (usage, mut reordered) = (self.usage(), IdSet::default());
        let mut readers: HashMap<(Id, usize, Id, Vec<usize>), Option<Id>> = HashMap::new();
        for position in 0..self.calls.entries.len() {
            let (Some((_, result)), Some(call)) = (self.own_result(&usage, position), self.call(position).cloned())
            else {
                continue;
            };
            let shape = self.shape(call.body);
            let innermost = self.better_innermost(&call, &shape, &reordered).map(|digit| vec![digit]);
            let innermost = innermost.or_else(|| self.summed_digits(&call, &shape, (result, &usage[&result].readers)));
            let Some((nest, innermost)) = shape.nest.as_ref().zip(innermost.as_ref()) else { continue };
            let Some(layout) = &shape.layout else { continue };
            let changed = |&reader: &usize| {
                let (body, slot) = self
                    .call(reader)
                    .and_then(|call| Some((call.body, call.args.iter().position(|&arg| arg == result)?)))?;
                let reads = self.shape(body);
                let change = || {
                    reads
                        .nest
                        .as_ref()
                        .and_then(|_| reading(&mut self.calls.graph, body, &reads.slots[slot].loads, layout, innermost))
                };
                readers
                    .entry((body, slot, call.body, innermost.clone()))
                    .or_insert_with(change)
                    .map(|body| (reader, body))
            };
            let Some(mut bodies) = usage[&result].readers.iter().map(changed).collect::<Option<Vec<_>>>() else {
                continue;
            };
            let graph = &mut self.calls.graph;
            let index =
                index(graph, layout, innermost, &layout.digits.iter().map(|&(range, _)| range).collect::<Vec<_>>());
            let store = graph.with_source(nest.store, 1, index);
            bodies.push((position, graph.with_source(call.body, 0, store)));
            for (position, body) in bodies {
                if let Entry::Call(call) = &mut self.calls.entries[position] {
                    call.body = body;
                }
            }
            reordered.insert(result);
        }
    }

    /// The digits of a call's halves over which their only reader sums a product on tensor cores, if the last is one of
    /// them and others lie between.
    fn summed_digits(&mut self, call: &Call, shape: &Shape, (result, readers): (Id, &[usize])) -> Option<Vec<usize>> {
        let (graph, layout, &[reader]) = (&self.calls.graph, shape.layout.as_ref()?, readers) else { return None };
        let takes = self.devices.passes(graph, call).target.multiplies(graph.dtype(result));
        (takes && graph.dtype(result).bytes() == 2 && layout.size(graph) <= graph.size(result)).then_some(())?;
        let (body, slot) =
            self.call(reader).and_then(|call| Some((call.body, call.args.iter().position(|&arg| arg == result)?)))?;
        let (reads, graph) = (self.shape(body), &mut self.calls.graph);
        let &[load] = &reads.slots[slot].loads[..] else { return None };
        let is_read = |found: &Contraction| found.factors.iter().any(|&factor| graph.sources(factor) == [load]);
        let summed = reads.contractions(graph).find(is_read)?.depth(graph);
        let point = layout.coordinates(graph, load)?;
        let is_summed = |&digit: &usize| summed.iter().any(|&range| graph.depends_on(point[digit], range));
        let digits: Vec<usize> = (0..point.len()).filter(is_summed).collect();
        (digits.last()? + 1 == point.len() && digits[0] + digits.len() < point.len()).then_some(digits)
    }

    /// The digit of a call's result that should be innermost and is not: that of its weights, or else the one along
    /// which it reads a temporary that has been reordered.
    fn better_innermost(&self, call: &Call, shape: &Shape, reordered: &IdSet) -> Option<usize> {
        let (graph, layout) = (&self.calls.graph, shape.layout.as_ref()?);
        let target = &self.devices.passes(graph, call).target;
        let of_weights = |range: Id| {
            let is_own = |weights: Id, other: Id| {
                graph.depends_on(weights, range) && !graph.depends_on(other, range) && self.is_fixed(call, weights)
            };
            shape.contractions(graph).any(|Contraction { factors: [a, b], .. }| is_own(a, b) || is_own(b, a))
        };
        let loads = || {
            call.args
                .iter()
                .zip(&shape.slots)
                .filter(|(buffer, _)| reordered.contains(*buffer))
                .flat_map(|(_, slot)| &slot.loads)
        };
        let follows = |range: Id| loads().any(|&load| stride(graph, load, range) == Some(1));
        let find = |suits: &dyn Fn(Id) -> bool| {
            layout.digits.iter().rposition(|&(range, _)| extent(graph, range) >= 8 && suits(range))
        };
        let is_inside = layout.size(graph) <= graph.size(call.args[shape.written_slot()?]);
        let has_lanes = target.vector_bytes() > 0 && target.work_group_items() == 1;
        find(&of_weights)
            .or_else(|| find(&follows))
            .filter(|&digit| digit + 1 < layout.digits.len() && is_inside && has_lanes)
    }
}
