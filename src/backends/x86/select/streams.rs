//! Which stores go past the caches. Those need not read their lines first, and evict nothing.

use crate::backends::x86::isa::Isa;
use crate::lower::Selection;
use crate::lower::analysis::stride;
use crate::uop::{Access, Id, IdSet, Op};

/// The stores of whole registers with which an innermost loop fills a run of a large buffer that it does not read.
pub(super) fn stores(selection: &Selection<'_>, order: &[Id], isa: Isa) -> IdSet {
    let (graph, mut found) = (&*selection.graph, IdSet::default());
    for &end in order.iter().filter(|&&id| graph.op(id) == Op::End) {
        let &[statement, .., innermost] = graph.sources(end) else { continue };
        let stores = if graph.op(statement) == Op::Group { graph.sources(statement) } else { &graph.sources(end)[..1] };
        let fills = |&store: &Id| {
            selection.target.streams(graph, store, innermost) && {
                let (memory, dtype) = (graph.sources(store)[0], graph.dtype(graph.sources(store)[2]));
                selection.params.contains(&(memory, Access::Write))
                    && memory == graph.sources(stores[0])[0]
                    && dtype.bytes() == isa.register_bytes()
                    && !dtype.is_bool()
                    && stride(graph, store, innermost) == Some(i64::from(dtype.lanes()) * stores.len() as i64)
            }
        };
        if stores.iter().all(fills) {
            found.extend(stores.iter().copied());
        }
    }
    found
}
