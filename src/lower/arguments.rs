//! Keeps calls within a target's limit on arguments, by copying small buffers side by side into one.

use super::calls::{Call, Calls, Entry, compacted};
use super::loops::moved_access;
use super::pipeline::Devices;
use crate::error::{Result, ensure};
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Role, Sources};

/// Arguments that are left for the buffers that a schedule adds.
const SPARE: u64 = 4;
/// Each buffer starts at a multiple of this many elements, so that vector accesses stay aligned.
const ALIGNMENT: u64 = 64;

/// The buffers that a kernel may have before it is scheduled.
pub(super) fn room(graph: &Graph, body: Id, most_arguments: u64) -> usize {
    let vars = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Var).count() as u64;
    most_arguments.saturating_sub(vars + SPARE).try_into().unwrap_or(usize::MAX)
}

pub(super) fn within_limits(calls: &mut Calls, devices: &Devices) -> Result<()> {
    let mut rooms = hashbrown::HashMap::new();
    for entry in std::mem::take(&mut calls.entries) {
        let Entry::Call(call) = entry else {
            calls.entries.push(entry);
            continue;
        };
        let most = devices.passes(&calls.graph, &call).target.most_arguments();
        let room = *rooms.entry((call.body, most)).or_insert_with(|| room(&calls.graph, call.body, most));
        match call.args.len().checked_sub(room) {
            Some(1..) => pack(calls, &call, room).map_err(|error| call.name.blame(error))?,
            _ => calls.entries.push(Entry::Call(call)),
        }
    }
    calls.graph.take_error()
}

/// Appends the call with at most `room` buffers, and the copies around it.
fn pack(calls: &mut Calls, call: &Call, room: usize) -> Result<()> {
    let graph = &calls.graph;
    let stores = graph.postorder(call.body).into_iter().filter(|&id| graph.op(id).is_store());
    let written: Vec<Id> = stores.map(|store| graph.storage(graph.sources(store)[0])).collect();
    let is_written =
        |slot: usize| written.iter().any(|&id| graph.op(id) == Op::Param && graph.slot(id) == Some(slot as u32));
    // A call that follows from weights alone must keep doing so, and copies of weights are made only once.
    let kind_of = |slot: usize| (graph.dtype(call.args[slot]), calls.is_fixed(call.args[slot]), is_written(slot));
    let mut slots: Vec<usize> = (0..call.args.len()).collect();
    slots.sort_by_cached_key(|&slot| (is_written(slot), graph.size(call.args[slot])));
    let (mut packs, mut left) = (Vec::<((DType, bool, bool), Vec<usize>)>::new(), call.args.len());
    for slot in slots {
        match packs.iter_mut().find(|(kind, _)| *kind == kind_of(slot)) {
            _ if left <= room => break,
            Some((_, members)) => {
                members.push(slot);
                left -= 1;
            }
            None => packs.push((kind_of(slot), vec![slot])),
        }
    }
    ensure!(
        left <= room,
        Unsupported,
        "its variables and the dtypes of its buffers are more than the target's arguments"
    );
    let device = Calls::device(graph, call).map(String::from);
    let (mut buffers, mut places, mut copies_back) = (call.args.clone(), IdMap::default(), Vec::new());
    for ((dtype, is_fixed, is_written), members) in packs.into_iter().filter(|(_, members)| members.len() > 1) {
        let padded = |calls: &Calls, slot: usize| calls.graph.size(call.args[slot]).next_multiple_of(ALIGNMENT);
        let (total, mut offset) = (members.iter().map(|&slot| padded(calls, slot)).sum(), 0);
        let role = if is_fixed { Role::Derived } else { Role::Temp };
        let pack = calls.add_buffer("arguments", dtype, total, role, device.as_deref());
        let param = calls.graph.param(dtype, buffers.len() as u32, total);
        buffers.push(pack);
        for slot in members {
            let (buffer, step, graph) = (call.args[slot], padded(calls, slot), &mut calls.graph);
            let view = graph.node(Op::View, dtype, &[pack], Arg::Span { offset, size: graph.size(buffer) });
            calls.entries.push(Entry::Fixed(graph.apply(Op::Copy, &[view, buffer])));
            copies_back.extend(is_written.then(|| Entry::Fixed(graph.apply(Op::Copy, &[buffer, view]))));
            places.insert(graph.param(dtype, slot as u32, graph.size(buffer)), (param, offset));
            offset += step;
        }
    }
    let body = calls.graph.transform(
        call.body,
        |_, _| true,
        |graph, id, sources| {
            let accessed = matches!(graph.op(id), Op::Load | Op::Store | Op::Atomic | Op::TileBox)
                .then(|| graph.storage(graph.sources(id)[0]));
            match (places.get(&id), accessed.and_then(|param| places.get(&param))) {
                (Some(&(pack, _)), _) => pack,
                (_, Some(&(_, offset))) if graph.op(id) == Op::TileBox => {
                    let start = graph.apply_int(Op::Add, sources[1], offset);
                    graph.with_sources(id, &[sources[0], start, sources[2], sources[3]])
                }
                (_, Some(&(_, offset))) => {
                    let offset = graph.index(offset as i64);
                    moved_access(graph, id, &Sources::from_slice(sources), offset)
                }
                _ => graph.with_sources(id, sources),
            }
        },
    );
    let (body, slots) = compacted(&mut calls.graph, body);
    calls.entries.push(Entry::Call(Call::new(call.name.clone(), body, &slots, &buffers)));
    calls.entries.extend(copies_back);
    Ok(())
}
