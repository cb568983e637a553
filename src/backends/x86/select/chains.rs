//! The copies of an unrolled body whose values are long chains of arithmetic are computed side by side, and then stored.

use super::instruction;
use crate::uop::{Graph, Id, IdMap, Op, Sources};

/// The ops in a row from which a chain holds up the next.
const LONG: u32 = 12;
/// The cycles of an `exp2` are those of this many other ops.
const EXP2: u32 = 10;

/// Whether a statement stores such a vector, which waits for no sum and none of the statements.
fn stores_a_chain(graph: &Graph, store: Id, statements: &[Id]) -> bool {
    let (Op::Store, &[_, _, value, ..]) = (graph.op(store), graph.sources(store)) else { return false };
    let mut lengths = IdMap::default();
    for id in graph.postorder_where(value, |id| graph.dtype(id).is_vector()) {
        let longest = graph.sources(id).iter().filter_map(|source| lengths.get(source)).max();
        lengths.insert(id, longest.map_or(0, |longest| longest + if graph.op(id) == Op::Exp2 { EXP2 } else { 1 }));
    }
    let is_apart = || {
        let oldest = statements.iter().copied().min().unwrap_or(store);
        graph.postorder_where(value, |id| id >= oldest).iter().all(|id| !statements.contains(id))
    };
    lengths.get(&value).is_some_and(|&length| length >= LONG)
        && lengths.keys().all(|&id| graph.op(id) != Op::Reduce)
        && is_apart()
}

/// The same statements, with all values made before the first is stored where that gains.
pub(super) fn side_by_side(graph: &mut Graph, statements: &[Id]) -> Sources {
    let mut changed = Sources::from_slice(statements);
    if (2..=4).contains(&statements.len()) && statements.iter().all(|&store| stores_a_chain(graph, store, statements)) {
        let values: [Id; 4] = std::array::from_fn(|at| graph.sources(statements[at.min(statements.len() - 1)])[2]);
        let first = instruction(graph, "side_by_side", graph.dtype(values[0]), &values);
        changed[0] = graph.with_source(statements[0], 2, first);
    }
    changed
}
