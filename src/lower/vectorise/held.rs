//! The step `dot` masks a staged factor, so that its bounds can be seen. Once the instruction is chosen the mask can go.

use crate::uop::{Bounds, Graph, Id, IdMap, Op};

/// Drops each `and` that keeps all the bits that any store gives to the local which it reads.
pub(super) fn without_masks(graph: &mut Graph, root: Id) -> Id {
    let (order, mut held) = (graph.postorder(root), IdMap::<Bounds>::default());
    for &id in order.iter().filter(|&&id| !matches!(graph.op(id), Op::Load | Op::After | Op::Prefetch)) {
        for local in graph.sources(id).iter().map(|&source| graph.storage(source)) {
            if graph.op(local) == Op::Local && graph.dtype(local).is_int() {
                let stored = (graph.op(id) == Op::Store).then(|| graph.bounds(graph.sources(id)[2]));
                let bounds = held.entry(local).or_insert(Bounds::point(0));
                *bounds = bounds.hull(stored.unwrap_or(Bounds::of(graph.dtype(local).scalar())));
            }
        }
    }
    let is_needless = |graph: &Graph, id: Id| {
        let (Op::And, &[load, mask]) = (graph.op(id), graph.sources(id)) else { return None };
        let bounds = held.get(&graph.storage(*graph.sources(load).first()?)).filter(|_| graph.op(load) == Op::Load)?;
        let mask = graph.const_int(mask).filter(|mask| (mask + 1).count_ones() == 1)?;
        bounds.within(Bounds::new(0, mask)).then_some(())
    };
    let Some(oldest) = order.into_iter().filter(|&id| is_needless(graph, id).is_some()).min() else { return root };
    graph.transform(
        root,
        |_, id| id >= oldest,
        |graph, id, sources| is_needless(graph, id).map_or_else(|| graph.with_sources(id, sources), |()| sources[0]),
    )
}
