//! Loads of evenly spaced elements, as whole-vector loads and shuffles where their neighbours allow it.

use hashbrown::HashMap;

use super::analysis::Linear;
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Sources, limits};

/// The first index and the stride of `splat(first) + iota * stride`.
fn spacing(graph: &Graph, index: Id) -> Option<(Linear, i64)> {
    let lanes = graph.dtype(index).is_vector().then(|| Linear::of(graph, index))?;
    let (mut first, mut stride) = (Linear::constant(lanes.constant), 0);
    for (term, scale) in lanes.terms {
        match graph.op(term) {
            Op::Iota => stride = scale,
            Op::Splat => first = first.plus(&Linear::of(graph, graph.sources(term)[0]), scale)?,
            _ => return None,
        }
    }
    // Small enough that no offset below can overflow.
    (stride.unsigned_abs() < 1 << 48 && first.constant.unsigned_abs() < 1 << 60).then_some((first, stride))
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

    fn alone(&self, graph: &mut Graph, offset: i64) -> Id {
        let lanes = self.dtype.lanes();
        match self.stride {
            -1 => {
                let forward = self.load(graph, self.dtype, offset + 1 - i64::from(lanes));
                graph.pick(forward, (0..lanes).rev())
            }
            // The second load overlaps the first, so that it ends on the last element that is needed.
            2 if lanes <= limits::LANES / 2 => {
                let halves = [offset, offset + i64::from(lanes) - 1].map(|offset| self.load(graph, self.dtype, offset));
                let both = graph.apply(Op::Concat, &halves);
                graph.pick(both, (0..lanes).map(|lane| 2 * lane + u16::from(2 * lane >= lanes)))
            }
            stride => {
                let elements: Vec<Id> = (0..lanes)
                    .map(|lane| self.load(graph, self.dtype.with_lanes(1), offset + i64::from(lane) * stride))
                    .collect();
                graph.apply(Op::Concat, &elements)
            }
        }
    }
}

pub(super) fn shuffle_strided_loads(graph: &mut Graph, root: Id) -> Id {
    let mut families: Vec<(Family, Vec<(i64, Id)>)> = Vec::new();
    let mut positions = HashMap::new();
    for load in graph.postorder(root) {
        let is_uniform =
            graph.op(load) == Op::Load && graph.gate(load).is_none_or(|gate| !graph.dtype(gate).is_vector());
        let Some((first, stride)) = is_uniform.then(|| spacing(graph, graph.sources(load)[1])).flatten() else {
            continue;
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
    if families.is_empty() {
        return root;
    }
    // A family's memory and base may hold other strided loads, so each is rebuilt from its new sources.
    let plans: IdMap<Plan> = families.into_iter().flat_map(plan).collect();
    let mut blocks: HashMap<(Family, i64), Vec<Id>> = HashMap::new();
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let planned = plans.get(&id).and_then(|&plan| Some((plan, spacing(graph, sources[1])?.0)));
            let Some(((family, offset, block), first)) = planned else { return graph.with_sources(id, sources) };
            let base = Linear { constant: 0, ..first }.index(graph);
            let family = Family { memory: sources[0], base, gate: sources.get(2).copied(), ..family };
            match block {
                Some(start) => blocks.entry((family, start)).or_insert_with(|| family.transposed(graph, start))
                    [(offset - start) as usize],
                None => family.alone(graph, offset),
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
