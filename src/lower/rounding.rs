//! Which products may go unrounded. A value is the same for all its readers, also where a program computes it twice:
//! `x * s - max(x * s)` is never positive, as it could be if only the subtraction were a fused multiply-add.
//! A sum does not count as a reader: it rounds in any way that it likes, so nothing can rely on its terms being rounded.

use std::hash::BuildHasher;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Target;
use super::calls::{Calls, Entry};
use crate::uop::{Arg, DType, Graph, Id, IdMap, IdSet, Op, Sources};

fn is_product(graph: &Graph, id: Id) -> bool {
    graph.op(id) == Op::Mul && graph.dtype(id).is_float()
}

/// The nodes of a kernel that hold data, and the products among them that more than sums read.
fn data_flow(graph: &Graph, body: Id) -> (Vec<Id>, IdSet) {
    let nodes = graph.postorder_where(body, |id| graph.dtype(id) != DType::INDEX || graph.op(id) == Op::Load);
    let read = nodes.iter().filter(|&&id| !graph.is_sum(id)).flat_map(|&id| graph.sources(id));
    let products = read.copied().filter(|&id| is_product(graph, id)).collect();
    (nodes, products)
}

/// The kernels with a product that the program may compute a second time.
///
/// This is value numbering that is blind to indices, signs and casts, and that sees through buffers. So it finds too
/// many equal values, which costs an instruction each, rather than too few.
pub(super) fn recomputing_kernels(calls: &Calls) -> IdSet {
    let (graph, hasher) = (&calls.graph, foldhash::fast::FixedState::default());
    let (mut flows, mut contents, mut numbers) = (IdMap::default(), IdMap::<u64>::default(), IdMap::<u64>::default());
    let (mut first_seen, mut found) = (HashMap::<u64, Id>::new(), IdSet::default());
    for entry in &calls.entries {
        let call = match entry {
            Entry::Call(call) => call,
            &Entry::Fixed(step) => {
                if let (Op::Copy, &[to, from]) = (graph.op(step), graph.sources(step)) {
                    let from = graph.storage(from);
                    contents.insert(graph.storage(to), contents.get(&from).copied().unwrap_or(graph.fingerprint(from)));
                }
                continue;
            }
        };
        let buffer = |access: Id| {
            let memory = graph.storage(graph.sources(access)[0]);
            let argument = graph.slot(memory).filter(|_| graph.op(memory) == Op::Param);
            argument.map_or(memory, |slot| graph.storage(call.args[slot as usize]))
        };
        let (nodes, products) = flows.entry(call.body).or_insert_with(|| data_flow(graph, call.body));
        numbers.clear();
        for &id in nodes.iter() {
            let of = |source: &Id| numbers.get(source).copied().unwrap_or(0);
            let number = match (graph.op(id), graph.sources(id)) {
                (Op::Load, _) => contents.get(&buffer(id)).copied().unwrap_or(graph.fingerprint(buffer(id))),
                (Op::Store, sources) => *contents.entry(buffer(id)).insert_entry(of(&sources[2])).get(),
                (Op::Const, _) => graph.const_float(id).map_or(0, |value| value.abs().to_bits()),
                (Op::Neg | Op::Cast | Op::Splat | Op::Pick | Op::Prefetch, sources) => of(&sources[0]),
                (op, sources) => {
                    let mut parts: SmallVec<[u64; 3]> = sources.iter().map(of).filter(|&part| part != 0).collect();
                    parts.sort_unstable();
                    hasher.hash_one((if op == Op::Sub { Op::Add } else { op }, parts))
                }
            };
            numbers.insert(id, number);
            if let Some(earlier) = products.contains(&id).then(|| first_seen.insert(number, call.body)).flatten() {
                found.extend([earlier, call.body]);
            }
        }
    }
    found
}

/// Puts a cast to its own dtype, which rules do not look through, around each product that must be rounded before it
/// is added, and around each reciprocal that must not become a division.
pub(super) fn fence(graph: &mut Graph, body: Id, recomputes: bool, target: &Target) -> Id {
    let is_addition = |graph: &Graph, id: Id| matches!(graph.op(id), Op::Add | Op::Sub) && graph.dtype(id).is_float();
    let (order, mut rounded) = (graph.postorder(body), IdSet::default());
    for &reader in order.iter().filter(|&&id| !graph.is_sum(id)) {
        let products = || graph.sources(reader).iter().copied().filter(|&source| is_product(graph, source));
        // Of two products that meet only one could stay unrounded, and then equal ones would not cancel.
        if recomputes || !is_addition(graph, reader) || products().count() > 1 {
            rounded.extend(products());
        }
    }
    let is_fenced = |graph: &Graph, reader: Id, source: Id| {
        let could_fuse = match graph.op(source) {
            Op::Mul => is_addition(graph, reader) && rounded.contains(&source),
            op => op == Op::Recip && recomputes && graph.op(reader) == Op::Mul,
        };
        // What a target computes in a wider dtype is rounded by the cast back.
        could_fuse && !target.lacks(graph.op(source), graph.dtype(source), graph.dtype(source))
    };
    let has_fence = |&id: &Id| graph.sources(id).iter().any(|&source| is_fenced(graph, id, source));
    let Some(oldest) = order.iter().copied().filter(has_fence).min() else { return body };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| {
            let mut sources = Sources::from_slice(sources);
            for (position, source) in sources.iter_mut().enumerate() {
                if is_fenced(graph, id, graph.sources(id)[position]) {
                    *source = graph.node(Op::Cast, graph.dtype(*source), &[*source], Arg::None);
                }
            }
            graph.with_sources(id, &sources)
        },
    )
}

/// Takes the fences away again.
pub(super) fn unfence(graph: &mut Graph, body: Id) -> Id {
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| match (graph.op(id), sources) {
            (Op::Cast, &[value]) if graph.dtype(value) == graph.dtype(id) => value,
            _ => graph.with_sources(id, sources),
        },
    )
}
