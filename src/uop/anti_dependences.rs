//! A load that no `after` puts behind a store of its group reads what was there before. It must run ahead of that
//! store, even if only a later statement needs it.

use std::collections::BTreeMap;

use super::{Graph, Id, IdMap, Op, Sources};

/// An index as what varies in it, and its constant.
fn place(graph: &Graph, mut index: Id) -> (Option<Id>, i128) {
    if graph.op(index) == Op::Cast && graph.dtype(graph.sources(index)[0]).bytes() >= 4 {
        index = graph.sources(index)[0];
    }
    match (graph.op(index), graph.sources(index)) {
        (Op::Const, _) => (None, graph.const_int(index).unwrap_or(0)),
        (Op::Add, &[base, offset]) => graph.const_int(offset).map_or((Some(index), 0), |offset| (Some(base), offset)),
        _ => (Some(index), 0),
    }
}

/// The reads of one buffer that have not run, by the two parts of their index.
type Waiting = BTreeMap<Option<Id>, BTreeMap<i128, Sources>>;

/// For each statement of a group, the loads and reductions that must run before it.
pub(super) fn reads_ahead(graph: &Graph, group: Id) -> Vec<Sources> {
    let statements = graph.sources(group);
    let written: Vec<_> = statements.iter().map(|&statement| graph.writers(statement)).collect();
    let storage = |access: Id| graph.storage(graph.sources(access)[graph.accesses(access)[0].0]);
    let mut waiting: IdMap<Waiting> = written
        .iter()
        .flatten()
        .flat_map(|&store| graph.written(store))
        .map(|memory| (memory, Waiting::new()))
        .collect();
    let nodes = graph.postorder_where(group, |id| !graph.op(id).is_memory() && graph.op(id) != Op::Range);
    let is_read = |waiting: &IdMap<Waiting>, id: Id| {
        !graph.op(id).is_statement() && !graph.accesses(id).is_empty() && waiting.contains_key(&storage(id))
    };
    if !nodes.iter().any(|&id| is_read(&waiting, id)) {
        return Vec::new();
    }
    // For each node, how many of the statements must have run first, and the loads under it that loops of its own run.
    let mut after: IdMap<usize> = statements.iter().zip(1..).map(|(&statement, ran)| (statement, ran)).collect();
    let (mut looped, mut ready) = (IdMap::<Sources>::default(), vec![Vec::new(); statements.len() + 1]);
    for id in nodes.into_iter().filter(|&id| !graph.op(id).is_statement()) {
        let first_memory = graph.sources(id).first().copied().filter(|&memory| graph.op(memory) == Op::After);
        let views = std::iter::successors(first_memory, |&view| {
            Some(graph.sources(view)[0]).filter(|&id| graph.op(id) == Op::After)
        });
        let needed = graph.sources(id).iter().chain(views.flat_map(|view| graph.sources(view)));
        let ran = needed.filter_map(|source| after.get(source)).max().copied().unwrap_or(0);
        let mut loads: Sources =
            graph.sources(id).iter().filter_map(|source| looped.get(source)).flatten().copied().collect();
        loads.extend(is_read(&waiting, id).then_some(id));
        loads.sort_unstable_by_key(|&load| storage(load));
        loads.dedup_by_key(|load| storage(*load));
        after.extend((ran > 0).then_some((id, ran)));
        if graph.open_ranges(id).iter().all(|&range| graph.depends_on(group, range)) {
            ready[ran].extend(loads.into_iter().map(|load| (id, load)));
        } else if !loads.is_empty() {
            looped.insert(id, loads);
        }
    }
    let widest = ready.iter().flatten().map(|&(read, _)| graph.dtype(read).lanes()).max().unwrap_or(1);
    let mut ahead = vec![Sources::new(); statements.len()];
    for (position, written) in written.iter().enumerate() {
        for &(read, load) in &ready[position] {
            let (base, offset) = if read == load && graph.op(load) == Op::Load {
                place(graph, graph.sources(load)[1])
            } else {
                (Some(read), 0)
            };
            waiting.entry(storage(load)).or_default().entry(base).or_default().entry(offset).or_default().push(read);
        }
        for &store in written {
            if graph.op(store) != Op::Store {
                let all = graph.written(store).filter_map(|memory| waiting.get_mut(&memory).map(std::mem::take));
                ahead[position].extend(all.flat_map(BTreeMap::into_values).flat_map(BTreeMap::into_values).flatten());
                continue;
            }
            let (index, waiting) = (graph.sources(store)[1], waiting.entry(storage(store)).or_default());
            let ((base, offset), lanes) = (place(graph, index), graph.dtype(graph.sources(store)[2]).lanes());
            let mut near = waiting.remove(&base).unwrap_or_default();
            ahead[position].extend(std::mem::take(waiting).into_values().flat_map(BTreeMap::into_values).flatten());
            let reach = if graph.dtype(index).is_vector() {
                i128::MIN..i128::MAX
            } else {
                offset - i128::from(widest)..offset + i128::from(lanes)
            };
            let overlaps = |(&at, reads): (&i128, &Sources)| {
                let ends = reads.iter().any(|&read| at + i128::from(graph.dtype(read).lanes()) > offset);
                (ends || graph.dtype(index).is_vector()).then_some(at)
            };
            let met: Vec<i128> = near.range(reach).filter_map(overlaps).collect();
            ahead[position].extend(met.iter().filter_map(|at| near.remove(at)).flatten());
            waiting.insert(base, near);
        }
    }
    ahead
}
