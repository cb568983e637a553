//! Costly values inside a kernel that follow from weights alone, such as a batch norm's scale, as calls of their own.

use hashbrown::HashMap;

use super::Fuser;
use crate::lower::analysis::{expands, extent, fixed_count, number, points};
use crate::lower::calls::{Call, Calls, Entry, Slots, compacted};
use crate::lower::loops::row_major;
use crate::uop::{DType, Graph, Id, IdMap, Op, Role, Sources};

/// How many times a value must be used for each time that it is computed.
const REUSE: u64 = 8;

/// A kernel that fills one more slot, and the kernel that is left, which reads it.
struct Split {
    table: (DType, u64),
    fill: (Id, Slots),
    rest: (Id, Slots),
}

/// The largest costly value of a plain kernel that needs only these slots and is worth a table.
fn costly_fixed_value(graph: &Graph, store: Id, is_fixed: &[bool]) -> Option<Id> {
    let uses = points(graph, graph.open_ranges(store));
    // For each fixed node, whether it is costly.
    let (mut fixed, mut found): (IdMap<bool>, _) = (IdMap::default(), None);
    for id in graph.postorder(store) {
        let is_own_fixed = match graph.op(id) {
            Op::Param => graph.slot(id).is_some_and(|slot| is_fixed[slot as usize]),
            op => op != Op::Var && op != Op::Store,
        };
        let sources = || graph.sources(id).iter().map(|source| fixed.get(source));
        if is_own_fixed && sources().all(|source| source.is_some()) {
            let is_costly = matches!(
                graph.op(id),
                Op::Div | Op::Recip | Op::Sqrt | Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow | Op::Reduce
            );
            let is_costly = is_costly || sources().any(|source| source == Some(&true));
            let open = graph.open_ranges(id);
            let is_table = open.iter().all(|&range| fixed_count(graph, range).is_some())
                && points(graph, open).saturating_mul(REUSE) <= uses;
            found = if is_costly
                && is_table
                && graph.dtype(id).is_float()
                && !expands(graph, id)
                && found.is_none_or(|found| graph.sources(id).contains(&found))
            {
                Some(id)
            } else {
                found
            };
            fixed.insert(id, is_costly);
        }
    }
    found
}

fn split(graph: &mut Graph, body: Id, store: Id, is_fixed: &[bool]) -> Option<Split> {
    let value = costly_fixed_value(graph, store, is_fixed)?;
    let mut ranges = Sources::from_slice(graph.open_ranges(value));
    ranges.sort_unstable_by_key(|&range| number(graph, range));
    let table = (graph.dtype(value), points(graph, &ranges));
    let coordinates: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(graph, range))).collect();
    let (param, index) = (graph.param(table.0, is_fixed.len() as u32, table.1), row_major(graph, &coordinates));
    let (store, load) = (graph.apply(Op::Store, &[param, index, value]), graph.apply(Op::Load, &[param, index]));
    let (fill, rest) = (graph.end(store, &ranges), graph.replace(body, &[(value, load)]));
    Some(Split { table, fill: compacted(graph, fill), rest: compacted(graph, rest) })
}

impl Fuser<'_> {
    pub(super) fn precompute_from_weights(&mut self) {
        const MOST_TABLES: usize = 8;
        let mut splits: HashMap<(Id, Vec<bool>), Option<Split>> = HashMap::new();
        for entry in std::mem::take(&mut self.calls.entries) {
            let Entry::Call(mut call) = entry else {
                self.calls.entries.push(entry);
                continue;
            };
            for _ in 0..MOST_TABLES {
                let is_fixed: Vec<bool> = call.args.iter().map(|&buffer| self.calls.is_fixed(buffer)).collect();
                let store = self.shape(call.body).nest.as_ref().map(|nest| nest.store);
                let Some(store) = store.filter(|_| is_fixed.contains(&true) && is_fixed.contains(&false)) else {
                    break;
                };
                let graph = &mut self.calls.graph;
                let known = splits
                    .entry((call.body, is_fixed))
                    .or_insert_with_key(|(body, is_fixed)| split(graph, *body, store, is_fixed));
                let Some(Split { table: (dtype, size), fill, rest }) = known else { break };
                let device = Calls::device(&self.calls.graph, &call).map(String::from);
                call.args.push(self.calls.add_buffer("derived", *dtype, *size, Role::Derived, device.as_deref()));
                self.calls.entries.push(Entry::Call(Call::new(
                    call.name.of_part("table"),
                    fill.0,
                    &fill.1,
                    &call.args,
                )));
                call = Call::new(call.name.clone(), rest.0, &rest.1, &call.args);
            }
            self.calls.entries.push(Entry::Call(call));
        }
    }
}
