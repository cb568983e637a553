//! Stores that accumulate: `p[i] = p[i] + v`, or with `*` or `max`. Points that meet at one element all count there.

use super::{Graph, Id, IdMap, IdSet, Op, Sources};

/// Additions that may stand between a load and its store.
const REACH: usize = 64;

/// A store with a load that it may accumulate into. It does so if both access one buffer.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub store: Id,
    pub load: Id,
    pub fold: Op,
    /// The ranges of the loops around the store, outermost first.
    pub ranges: Sources,
}

/// Each store that a statement runs, with the `end`s around it, outermost first.
pub(crate) fn stores(graph: &Graph, statement: Id) -> Vec<(Id, Sources)> {
    let (mut found, mut seen, mut stack) = (Vec::new(), IdSet::default(), vec![(statement, Sources::new())]);
    while let Some((id, mut ends)) = stack.pop() {
        match graph.op(id) {
            _ if !seen.insert(id) => {}
            Op::Store => found.push((id, ends)),
            Op::End => {
                ends.push(id);
                stack.push((graph.sources(id)[0], ends));
            }
            Op::Group => stack.extend(graph.sources(id).iter().rev().map(|&inner| (inner, ends.clone()))),
            _ => {}
        }
    }
    found
}

/// The ranges that these `end`s close.
pub(crate) fn ranges_of(graph: &Graph, ends: &[Id]) -> Sources {
    ends.iter().flat_map(|&end| &graph.sources(end)[1..]).copied().collect()
}

/// The updates of a kernel's statement, where `is_same` says whether two params or locals could be one buffer.
pub(crate) fn updates(graph: &Graph, body: Id, is_same: impl Fn(Id, Id) -> bool) -> Vec<Update> {
    let (order, mut candidates) = (graph.postorder(body), Vec::new());
    // A stage's loops can be reached through its `after` alone.
    let staged = order.iter().filter(|&&id| graph.op(id) == Op::After).flat_map(|&id| &graph.sources(id)[1..]);
    let mut seen = IdSet::default();
    for (store, ends) in [body].iter().chain(staged).flat_map(|&root| stores(graph, root)) {
        let sources = graph.sources(store);
        let fold = if graph.op(sources[2]) == Op::Sub { Op::Add } else { graph.op(sources[2]) };
        if !seen.insert(store) || !matches!(fold, Op::Add | Op::Mul | Op::Max) {
            continue;
        }
        let is_target = |id: Id| {
            graph.op(id) == Op::Load
                && graph.sources(id)[1] == sources[1]
                && graph.gate(id).is_none_or(|gate| graph.gate(store) == Some(gate))
                && is_same(graph.storage(graph.sources(id)[0]), graph.storage(sources[0]))
        };
        // Each node of the chain, with the position of the one that reads it.
        let (mut chain, mut next) = (vec![(sources[2], usize::MAX)], 0);
        while let Some(&(id, _)) = chain.get(next).filter(|_| next < REACH) {
            match graph.op(id) {
                Op::Sub if fold == Op::Add => chain.push((graph.sources(id)[0], next)),
                op if op == fold => chain.extend(graph.sources(id).iter().map(|&source| (source, next))),
                _ if is_target(id) && !is_read_again(graph, store, id) => {
                    let path = std::iter::successors(Some(chain[next]), |&(_, reader)| chain.get(reader).copied());
                    let update = Update { store, load: id, fold, ranges: ranges_of(graph, &ends) };
                    candidates.push((update, path.map(|(id, _)| id).collect::<Sources>()));
                }
                _ => {}
            }
            next += 1;
        }
    }
    if candidates.is_empty() {
        return Vec::new();
    }
    // What anything else reads of the element depends on the order of the points.
    let mut readers = IdMap::<u32>::default();
    order.iter().flat_map(|&id| graph.sources(id)).for_each(|&source| *readers.entry(source).or_default() += 1);
    candidates
        .into_iter()
        .filter(|(_, path)| path.iter().all(|id| readers[id] == 1))
        .map(|(update, _)| update)
        .collect()
}

/// Whether a store also needs the element of a load as it is at another time.
fn is_read_again(graph: &Graph, store: Id, load: Id) -> bool {
    let (mut reach, place) = (0..4 * REACH, |id: Id| (graph.storage(graph.sources(id)[0]), graph.sources(id)[1]));
    let under = graph.postorder_where(store, |id| !graph.op(id).is_memory() && reach.next().is_some());
    under.into_iter().any(|id| id != load && graph.op(id) == Op::Load && place(id) == place(load))
}

impl Update {
    /// The loops around the store that its load would be hoisted out of.
    pub fn skipped(&self, graph: &Graph) -> Sources {
        self.ranges.iter().copied().filter(|&range| !graph.depends_on(self.load, range)).collect()
    }
}

/// The statement with each update's load done anew at every point.
pub(crate) fn tied(graph: &mut Graph, body: Id, updates: &[Update]) -> Id {
    let skipped = updates.iter().map(|update| (update.load, update.skipped(graph)));
    let skipped: IdMap<Sources> = skipped.filter(|(_, ranges)| !ranges.is_empty()).collect();
    if skipped.is_empty() {
        return body;
    }
    // A range's count reads nothing that is updated, so ranges stay as they are.
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| {
            let mut sources = Sources::from_slice(sources);
            if let Some(ranges) = skipped.get(&id) {
                sources[0] = graph.apply(Op::After, &[&sources[..1], ranges].concat());
            }
            graph.with_sources(id, &sources)
        },
    )
}
