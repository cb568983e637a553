//! Masked attention on cores, as one call for each band of queries that goes over only the keys which that band sees.

use std::ops::Range;

use super::Fuser;
use crate::error::Result;
use crate::lower::Stage;
use crate::lower::analysis::{Attention, LoopNest, closed, extent, fixed_count};
use crate::lower::calls::{Call, Entry, Slots, compacted};
use crate::uop::{AxisKind, Graph, Id, IdMap, IdSet, Op, Sources};

/// Each band is a kernel to compile, and packs its keys and values anew.
const MOST_BANDS: i64 = 8;
const FEWEST_QUERIES: i64 = 96;
/// Bands start at whole register tiles and vectors.
const STEP: [i64; 2] = [48, 16];

fn round_up(value: i64, step: i64) -> i64 {
    (value + step - 1) / step * step
}

fn has_reduction(graph: &Graph, root: Id) -> bool {
    graph.postorder(root).into_iter().any(|id| graph.op(id) == Op::Reduce)
}

/// The ranges of a fused kernel that go over keys, and the locals that hold something for each key.
fn along_keys(graph: &Graph, body: Id, key: Id) -> Option<IdSet> {
    let mut accesses = Vec::new();
    for load in graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Load) {
        let &[filled, index, ..] = graph.sources(load) else { continue };
        if let (Op::After, &[local, fill]) = (graph.op(filled), graph.sources(filled))
            && has_reduction(graph, filled)
        {
            accesses.extend([(local, index), (local, graph.sources(graph.sources(fill)[0])[1])]);
        }
    }
    let mut found = IdSet::from_iter([key]);
    while let Some(&(local, index)) = accesses.iter().find(|(a, b)| found.contains(a) != found.contains(b)) {
        (graph.op(index) == Op::Range).then(|| found.extend([local, index]))?;
    }
    Some(found)
}

/// The kernel with each of these ranges, and each local that they index, cut to a part of its points.
fn cut(graph: &mut Graph, body: Id, part_of: impl Fn(Id) -> Option<Range<i64>>) -> Id {
    // The new node, and for a range also its point in the old one.
    let mut new = IdMap::<[Id; 2]>::default();
    for id in graph.postorder(body) {
        let (op, old) = (graph.op(id), Sources::from_slice(graph.sources(id)));
        let is_index = matches!(op, Op::Load | Op::Store) && part_of(graph.storage(old[0])).is_some();
        let is_itself = |at: usize| op == Op::Local || (op.closes_ranges() && at > 0) || (is_index && at == 1);
        let sources: Sources = (0..old.len()).map(|at| new[&old[at]][usize::from(!is_itself(at))]).collect();
        let made = match part_of(id) {
            Some(part) if op == Op::Local => {
                [graph.local(graph.dtype(id), (part.end - part.start) as u64, &sources); 2]
            }
            Some(part) => {
                let count = graph.index(part.end - part.start);
                let range = graph.range(count, AxisKind::Loop);
                [range, graph.apply_int(Op::Add, range, part.start)]
            }
            None => [graph.with_sources(id, &sources); 2],
        };
        new.insert(id, made);
    }
    new[&body][0]
}

/// A quick test, which spares most kernels the search.
fn may_have_bands(graph: &Graph, body: Id) -> bool {
    let is_tall = |&id: &Id| graph.op(id) == Op::Range && extent(graph, id) > FEWEST_QUERIES as u64;
    let nodes = if graph.sources(body).iter().any(is_tall) { graph.postorder(body) } else { Vec::new() };
    [Op::Local, Op::Exp2, Op::Where].iter().all(|&op| nodes.iter().any(|&id| graph.op(id) == op))
}

/// `None` unless the kernel is attention whose bands leave out a fifth of its scores.
fn bands(graph: &mut Graph, body: Id) -> Option<Vec<Id>> {
    let nest = LoopNest::of(graph, body).filter(|nest| nest.with_op(graph, Op::Reduce).next().is_some())?;
    let stages: Sources = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Local).collect();
    let (rows, columns): (Sources, Sources) =
        nest.ranges.iter().copied().partition(|range| stages.iter().any(|&local| graph.sources(local).contains(range)));
    let found = (!rows.is_empty()).then(|| Attention::of(graph, nest.store, &rows, &columns))??;
    let is_plain = |&operand: &Id| !has_reduction(graph, operand);
    let (&[query], true) = (&found.queries[..], found.operands.iter().all(is_plain)) else { return None };
    let (queries, keys) = (fixed_count(graph, query)?, fixed_count(graph, found.key)?);
    let edges = found.edges(graph);
    let height = round_up(((queries + MOST_BANDS - 1) / MOST_BANDS).max(FEWEST_QUERIES), STEP[0]);
    let band = |first: i64| {
        let (own, mut seen) = (first..queries.min(first + height), 0..keys);
        for edge in edges.iter().filter(|edge| edge.rest.terms.is_empty()) {
            let slack = edge.rest.constant + (edge.rise * own.start).max(edge.rise * (own.end - 1));
            seen = if edge.fall < 0 { seen.start..seen.end.min(slack + 1) } else { seen.start.max(-slack)..seen.end };
        }
        // A query that sees no key keeps one, which makes its result NaN as all of them would.
        let start = seen.start.min(keys - 1) / STEP[1] * STEP[1];
        [own, start..keys.min(round_up(seen.end.max(start + 1), STEP[1]))]
    };
    (queries < 1 << 30 && (1..1 << 30).contains(&keys) && !edges.is_empty()).then_some(())?;
    let parts: Vec<_> = (0..queries).step_by(height as usize).map(band).collect();
    let scores: i64 = parts.iter().map(|[own, seen]| (own.end - own.start) * (seen.end - seen.start)).sum();
    // Written out, the sum keeps its range.
    let is_own = nest.with_op(graph, Op::Reduce).any(|sum| closed(graph, sum)[..] == [found.key]);
    let keyed = along_keys(graph, body, found.key).filter(|_| is_own && scores <= queries * keys / 5 * 4)?;
    let part = |[own, seen]: [Range<i64>; 2]| {
        cut(graph, body, |id| if id == query { Some(own.clone()) } else { keyed.contains(&id).then(|| seen.clone()) })
    };
    Some(parts.into_iter().map(part).collect())
}

impl Fuser<'_> {
    pub(super) fn split_into_bands(&mut self) -> Result<()> {
        let mut known = hashbrown::HashMap::<_, Vec<(Id, Slots)>>::new();
        for entry in std::mem::take(&mut self.calls.entries) {
            let graph = &mut self.calls.graph;
            let Entry::Call(call) = &entry else {
                self.calls.entries.push(entry);
                continue;
            };
            let (key, passes) = ((call.body, self.devices.position(graph, call)), self.devices.passes(graph, call));
            if !known.contains_key(&key) {
                let mut kernels = Vec::new();
                let simplified = (passes.target.work_group_items() == 1 && may_have_bands(graph, call.body))
                    .then(|| passes.rewrite(Stage::Fuse, graph, call.body, &mut ()));
                for body in simplified.transpose()?.and_then(|body| bands(graph, body)).into_iter().flatten() {
                    let body = passes.rewrite(Stage::Fuse, graph, body, self.observer)?;
                    kernels.push(compacted(graph, body));
                }
                known.insert(key, kernels);
            }
            let band = |(body, slots): &(Id, Slots)| Call::new(call.name.of_part("band"), *body, slots, &call.args);
            self.calls.entries.extend(known[&key].iter().map(band).map(Entry::Call));
            if known[&key].is_empty() {
                self.calls.entries.push(entry);
            }
        }
        Ok(())
    }
}
