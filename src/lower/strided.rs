//! Loads of elements at fixed distances, as whole-vector loads and shuffles where their neighbours allow it.

use hashbrown::{HashMap, HashSet};

use super::analysis::{Linear, conjunction, conjuncts, reads_memory};
use crate::uop::{Arg, DType, Graph, Id, IdMap, IdSet, Op, Sources, eval, limits};

/// Loads that one vector may be shuffled together from.
const MOST_WINDOWS: usize = 4;

/// Where the lanes of an index lie, from its scalar part on.
enum Spacing {
    Even(i64),
    Listed(Vec<i64>),
}

/// The parts of `splat(first) + iota * stride`, or of `splat(first)` plus any other function of the lanes alone.
fn spacing(graph: &Graph, index: Id) -> Option<(Linear, Spacing)> {
    let lanes = graph.dtype(index).is_vector().then(|| Linear::of(graph, index))?;
    let (mut first, mut stride, mut listed) = (Linear::constant(lanes.constant), 0, None);
    for (term, scale) in lanes.terms {
        match graph.op(term) {
            Op::Iota => stride = scale,
            Op::Splat => first = first.plus(&Linear::of(graph, graph.sources(term)[0]), scale)?,
            _ if !graph.open_ranges(term).is_empty() || reads_memory(graph, term) => return None,
            _ => {
                let own = eval::value(graph, term, |_| None).ok()?;
                for (sum, lane) in listed.get_or_insert(vec![0i64; own.len()]).iter_mut().zip(own) {
                    *sum = sum.checked_add(scale.checked_mul(lane as i64)?).filter(|sum| sum.abs() < 1 << 48)?;
                }
            }
        }
    }
    // Small enough that no offset below can overflow.
    (stride.unsigned_abs() < 1 << 48 && first.constant.unsigned_abs() < 1 << 60).then_some(())?;
    let with_stride =
        |listed: Vec<i64>| listed.into_iter().zip(0..).map(|(offset, lane)| offset + lane * stride).collect();
    Some((first, listed.map_or(Spacing::Even(stride), |listed| Spacing::Listed(with_stride(listed)))))
}

/// The length and the starts of a few runs of elements that hold all of these. None passes the last that is needed.
pub(super) fn windows(offsets: &[i64]) -> Option<(u16, Vec<i64>)> {
    let mut sorted = offsets.to_vec();
    sorted.sort_unstable();
    let (mut starts, mut length) = (Vec::<i64>::new(), 1);
    for &offset in &sorted {
        match starts.last() {
            Some(start) if offset - start < offsets.len() as i64 => length = length.max(offset - start + 1),
            _ => starts.push(offset),
        }
    }
    let (length, ends) = ((length as u16).next_power_of_two().min(offsets.len() as u16), [sorted[0], *sorted.last()?]);
    starts.iter_mut().for_each(|start| *start = (ends[1] + 1 - i64::from(length)).clamp(ends[0], *start));
    (starts.len() <= MOST_WINDOWS.min(offsets.len().div_ceil(2)) && length <= limits::LANES / 2)
        .then_some((length, starts))
}

/// Loads that differ only in a constant offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Family {
    memory: Id,
    base: Id,
    stride: i64,
    gate: Option<Id>,
    dtype: DType,
}

impl Family {
    fn load(&self, graph: &mut Graph, dtype: DType, offset: i64) -> Id {
        let index = Linear { constant: offset, ..Linear::of(graph, self.base) }.index(graph);
        let sources: Sources = [self.memory, index].into_iter().chain(self.gate).collect();
        graph.node(Op::Load, dtype, &sources, Arg::None)
    }

    /// The loads at `offset`, `offset + 1`, ...: a square block, read by rows and transposed.
    fn transposed(&self, graph: &mut Graph, offset: i64) -> Vec<Id> {
        let lanes = self.dtype.lanes();
        let mut rows: Vec<Id> =
            (0..lanes).map(|row| self.load(graph, self.dtype, offset + i64::from(row) * self.stride)).collect();
        for bit in (0..lanes.ilog2()).rev().map(|position| 1u16 << position) {
            for low in (0..lanes).filter(|row| row & bit == 0) {
                let (low, high) = (usize::from(low), usize::from(low | bit));
                let both = graph.apply(Op::Concat, &[rows[low], rows[high]]);
                rows[low] =
                    graph.pick(both, (0..lanes).map(|lane| if lane & bit == 0 { lane } else { lanes + lane - bit }));
                rows[high] =
                    graph.pick(both, (0..lanes).map(|lane| if lane & bit == 0 { lane + bit } else { lanes + lane }));
            }
        }
        rows
    }

    /// The elements at these offsets, from a few loads and shuffles of two vectors each.
    fn shuffled(&self, graph: &mut Graph, offsets: &[i64]) -> Option<Id> {
        let (length, starts) = windows(offsets)?;
        let window = |offset: i64| starts.iter().position(|&start| offset < start + i64::from(length)).unwrap_or(0);
        let mut pair = |first: usize| {
            let own = &starts[first..starts.len().min(first + 2)];
            let loads: Vec<Id> =
                own.iter().map(|&start| self.load(graph, self.dtype.with_lanes(length), start)).collect();
            let both = if let [only] = loads[..] { only } else { graph.apply(Op::Concat, &loads) };
            let lane = |&offset: &i64| match window(offset).checked_sub(first).filter(|&at| at < 2) {
                Some(at) => at as u16 * length + (offset - own[at]) as u16,
                None => 0,
            };
            if graph.dtype(both).is_vector() {
                graph.pick(both, offsets.iter().map(lane))
            } else {
                graph.splat(both, self.dtype.lanes())
            }
        };
        let low = pair(0);
        let Some(high) = (starts.len() > 2).then(|| pair(2)) else { return Some(low) };
        let (both, lanes) = (graph.apply(Op::Concat, &[low, high]), self.dtype.lanes());
        Some(
            graph.pick(
                both,
                offsets.iter().zip(0..).map(|(&offset, lane)| lane + lanes * u16::from(window(offset) > 1)),
            ),
        )
    }

    fn alone(&self, graph: &mut Graph, offset: i64, has_shuffles: bool) -> Id {
        let offsets: Vec<i64> = (0..self.dtype.lanes()).map(|lane| offset + i64::from(lane) * self.stride).collect();
        let is_near = (has_shuffles && self.dtype.lanes() <= limits::LANES / 2) || matches!(self.stride, -1 | 2);
        is_near.then(|| self.shuffled(graph, &offsets)).flatten().unwrap_or_else(|| {
            let elements: Vec<Id> =
                offsets.iter().map(|&offset| self.load(graph, self.dtype.with_lanes(1), offset)).collect();
            graph.apply(Op::Concat, &elements)
        })
    }
}

/// The elements of the longest vectors that stay aligned as the terms of an index change.
fn aligned_length(graph: &Graph, memory: Id, index: &Linear, vector_bytes: u64) -> i64 {
    let most = (vector_bytes / graph.dtype(memory).scalar().bytes() as u64).max(1);
    1 << index.terms.iter().fold(graph.size(memory) | most, |all, &(_, step)| all | step as u64).trailing_zeros()
}

/// The aligned vector that holds the element of a scalar load: its memory, terms, gate and start, and then its length
/// and the element's lane.
type Holder = ((Id, Vec<(Id, i64)>, Option<Id>, i64), [u16; 2]);

fn holder(graph: &Graph, load: Id, vector_bytes: u64) -> Option<Holder> {
    let (&[memory, index, ..], dtype) = (graph.sources(load), graph.dtype(load)) else { return None };
    let index = (!dtype.is_vector() && dtype.bytes() > 1).then(|| Linear::of(graph, index))?;
    let length = aligned_length(graph, memory, &index, vector_bytes);
    let lane = index.constant.rem_euclid(length);
    let vector = (memory, index.terms.to_vec(), graph.gate(load), index.constant - lane);
    (length > 1).then_some((vector, [length as u16, lane as u16]))
}

/// A load as lanes of aligned vectors, if there are fewer of those than the accesses that it would take.
fn aligned_lanes(graph: &mut Graph, load: Id, vector_bytes: u64) -> Option<Id> {
    let (&[memory, index, ..], dtype) = (graph.sources(load), graph.dtype(load)) else { return None };
    let lanes = i64::from(dtype.lanes());
    (lanes > 1 && dtype.scalar().bytes() > 1).then_some(())?;
    let (first, spacing) = if graph.dtype(index).is_vector() {
        spacing(graph, index)?
    } else {
        (Linear::of(graph, index), Spacing::Even(1))
    };
    (first.constant.unsigned_abs() < 1 << 60).then_some(())?;
    let is_run = matches!(spacing, Spacing::Even(1));
    let offsets: Vec<i64> = match spacing {
        Spacing::Even(stride) => (0..lanes).map(|lane| first.constant + lane * stride).collect(),
        Spacing::Listed(offsets) => offsets.iter().map(|offset| first.constant + offset).collect(),
    };
    let length = aligned_length(graph, memory, &first, vector_bytes).min(1 << lanes.trailing_zeros());
    let count = |length: i64| offsets.iter().map(|offset| offset.div_euclid(length)).collect::<HashSet<_>>().len();
    let conditions = graph.gate(load).map(|gate| conjuncts(graph, gate)).unwrap_or_default();
    let (masks, gates): (Sources, Sources) =
        conditions.into_iter().partition(|&id| graph.dtype(id).is_vector() && graph.op(id) != Op::Splat);
    let usual = if is_run && masks.is_empty() { length.min(1 << first.constant.trailing_zeros().min(8)) } else { 1 };
    (count(length) < count(usual) && count(length) <= MOST_WINDOWS).then_some(())?;

    let scalar = |id: Id| if graph.op(id) == Op::Splat { graph.sources(id)[0] } else { id };
    let (gates, base): (Sources, _) = (gates.into_iter().map(scalar).collect(), Linear { constant: 0, ..first });
    let family = Family { memory, base: base.index(graph), stride: 1, gate: conjunction(graph, gates), dtype };
    let element = |&offset: &i64| {
        let lane = offset.rem_euclid(length);
        let vector = family.load(graph, dtype.with_lanes(length as u16), offset - lane);
        graph.pick(vector, [lane as u16])
    };
    let elements: Vec<Id> = offsets.iter().map(element).collect();
    let (value, zero) = (graph.apply(Op::Concat, &elements), graph.constant(dtype, 0));
    Some(conjunction(graph, masks).map_or(value, |mask| graph.apply(Op::Where, &[mask, value, zero])))
}

/// On a GPU a vector that is shifted, strided or masked is read an element at a time, and each such load costs as much
/// as an aligned vector. So those of inputs are picked from aligned vectors, which the taps of a stencil then share.
/// So are scalars that make up more than half of one.
pub(super) fn from_aligned_vectors(graph: &mut Graph, root: Id, vector_bytes: u64) -> Id {
    let nodes = graph.postorder(root);
    let written: IdSet = nodes.iter().flat_map(|&id| graph.written(id)).collect();
    let is_input = |graph: &Graph, id: Id| matches!((graph.op(id), graph.sources(id)), (Op::Load, [memory, ..]) if graph.op(*memory) == Op::Param && !written.contains(memory));
    let mut vectors: HashMap<_, Vec<(Id, [u16; 2])>> = HashMap::new();
    for load in nodes.into_iter().filter(|&id| is_input(graph, id)) {
        if let Some((vector, place)) = holder(graph, load, vector_bytes) {
            vectors.entry(vector).or_default().push((load, place));
        }
    }
    let are_most = |loads: &Vec<(Id, [u16; 2])>| 2 * loads.len() > usize::from(loads[0].1[0]);
    let places: IdMap<[u16; 2]> = vectors.into_values().filter(are_most).flatten().collect();
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            if let Some(&[length, lane]) = places.get(&id) {
                let (gate, dtype) = (sources.get(2).copied(), graph.dtype(id).with_lanes(length));
                let first = Linear::of(graph, sources[1]);
                let (start, base) = (first.constant - i64::from(lane), Linear { constant: 0, ..first }.index(graph));
                let vector = Family { memory: sources[0], base, stride: 1, gate, dtype }.load(graph, dtype, start);
                return graph.pick(vector, [lane]);
            }
            let node = graph.with_sources(id, sources);
            is_input(graph, node).then(|| aligned_lanes(graph, node, vector_bytes)).flatten().unwrap_or(node)
        },
    )
}

/// `has_shuffles` says that lanes lie in one register, so that a gather costs more than a few loads.
pub(super) fn shuffle_strided_loads(graph: &mut Graph, root: Id, has_shuffles: bool) -> Id {
    let mut families: Vec<(Family, Vec<(i64, Id)>)> = Vec::new();
    let (mut positions, mut listed) = (HashMap::new(), IdSet::default());
    for load in graph.postorder(root) {
        let is_uniform =
            graph.op(load) == Op::Load && graph.gate(load).is_none_or(|gate| !graph.dtype(gate).is_vector());
        let (first, stride) = match is_uniform.then(|| spacing(graph, graph.sources(load)[1])).flatten() {
            Some((first, Spacing::Even(stride))) => (first, stride),
            other => {
                listed.extend(other.filter(|_| has_shuffles).map(|_| load));
                continue;
            }
        };
        let (offset, base) = (first.constant, Linear { constant: 0, ..first }.index(graph));
        let family =
            Family { memory: graph.sources(load)[0], base, stride, gate: graph.gate(load), dtype: graph.dtype(load) };
        let position = *positions.entry(family).or_insert(families.len());
        if position == families.len() {
            families.push((family, Vec::new()));
        }
        families[position].1.push((offset, load));
    }
    if families.is_empty() && listed.is_empty() {
        return root;
    }
    // A family's memory and base may hold other strided loads, so each is rebuilt from its new sources.
    let plans: IdMap<Plan> = families.into_iter().flat_map(plan).collect();
    let mut blocks: HashMap<(Family, i64), Vec<Id>> = HashMap::new();
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            if let Some((first, Spacing::Listed(offsets))) =
                listed.contains(&id).then(|| spacing(graph, sources[1])).flatten()
            {
                let offsets: Vec<i64> = offsets.iter().map(|offset| first.constant + offset).collect();
                let (base, gate) = (Linear { constant: 0, ..first }.index(graph), sources.get(2).copied());
                let family = Family { memory: sources[0], base, stride: 0, gate, dtype: graph.dtype(id) };
                return family.shuffled(graph, &offsets).unwrap_or_else(|| graph.with_sources(id, sources));
            }
            let planned = plans.get(&id).and_then(|&plan| Some((plan, spacing(graph, sources[1])?.0)));
            let Some(((family, offset, block), first)) = planned else { return graph.with_sources(id, sources) };
            let base = Linear { constant: 0, ..first }.index(graph);
            let family = Family { memory: sources[0], base, gate: sources.get(2).copied(), ..family };
            match block {
                Some(start) => blocks.entry((family, start)).or_insert_with(|| family.transposed(graph, start))
                    [(offset - start) as usize],
                None => family.alone(graph, offset, has_shuffles),
            }
        },
    )
}

/// A load's family, its offset, and the first offset of the square block that it lies in, if any.
type Plan = (Family, i64, Option<i64>);

fn plan((family, mut loads): (Family, Vec<(i64, Id)>)) -> Vec<(Id, Plan)> {
    loads.sort_unstable();
    let lanes = usize::from(family.dtype.lanes());
    let (mut planned, mut rest) = (Vec::new(), loads.as_slice());
    while let Some(&(start, _)) = rest.first() {
        let in_block = rest.iter().take_while(|&&(offset, _)| offset < start + lanes as i64).count();
        let block = (lanes.is_power_of_two() && lanes <= 64 && in_block >= lanes).then_some(start);
        let (taken, left) = rest.split_at(if block.is_some() { in_block } else { 1 });
        planned.extend(taken.iter().map(|&(offset, load)| (load, (family, offset, block))));
        rest = left;
    }
    planned
}
