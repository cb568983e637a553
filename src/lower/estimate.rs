//! What a kernel must move and compute, and how near its schedule comes to a device's peak.

use super::Target;
use super::analysis::{Contraction, is_marked, kind, points};
use crate::uop::{AxisKind, DType, Graph, Id, IdMap, IdSet, Op, Sources};

/// What one call of a kernel costs, at the greatest values of its variables.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Estimate {
    /// What it must read and write, if it moves each element once.
    pub bytes: u64,
    /// Its arithmetic on data.
    pub operations: u64,
    /// Whether its products run on tensor cores.
    pub uses_matrix_unit: bool,
    /// The time that those bytes or operations take at the peak, over the time that a count of its instructions and
    /// threads suggests. That knows nothing of caches and latencies.
    pub share: f64,
}

/// What a core or a multiprocessor does in one cycle, and how many of those a device is taken to have.
struct Rates {
    bytes: f64,
    operations: f64,
    instructions: f64,
    workers: f64,
}

impl Rates {
    fn of(target: &Target, uses_matrix_unit: bool) -> Self {
        if target.work_group_items() == 1 {
            let workers = if target.has_threads() { 8.0 } else { 1.0 };
            return Self { bytes: 8.0, operations: target.vector_bytes().max(4) as f64, instructions: 4.0, workers };
        }
        let workers = target.warps().map_or(32, |warps| warps.multiprocessors) as f64;
        Self { bytes: 14.0, operations: if uses_matrix_unit { 4096.0 } else { 256.0 }, instructions: 128.0, workers }
    }
}

impl Estimate {
    /// For a kernel as it was before its schedule, and the launches that it has become.
    pub(super) fn of(graph: &Graph, plain: Id, launches: &[Id], target: &Target) -> Self {
        let order = graph.postorder(plain);
        let mut moved = IdMap::<[u64; 2]>::default();
        for &access in order.iter().filter(|&&id| graph.op(id) == Op::Load || graph.op(id).is_store()) {
            let (memory, runs) = (graph.storage(graph.sources(access)[0]), points(graph, graph.open_ranges(access)));
            let own = &mut moved.entry(memory).or_default()[usize::from(graph.op(access).is_store())];
            *own = own.saturating_add(runs).min(graph.size(memory));
        }
        let params = moved.iter().filter(|&(&memory, _)| graph.op(memory) == Op::Param);
        let bytes = params.map(|(&param, [read, written])| (read + written) * graph.dtype(param).bytes() as u64).sum();
        let (operations, nodes) = (operations(graph, &order), launches.iter().map(|&body| graph.postorder(body)));
        let nodes: Vec<Vec<Id>> = nodes.collect();
        let uses_matrix_unit = nodes.iter().flatten().any(|&id| graph.op(id) == Op::Mma);
        let mut rates = Rates::of(target, uses_matrix_unit);
        // The peak of a product is one call of a declared unit in each cycle, whether or not it has got there.
        let has_product = || order.iter().any(|&id| Contraction::proper(graph, id).is_some());
        for unit in target.units().products.iter().filter(|_| has_product()) {
            rates.operations =
                rates.operations.max(2.0 * unit.loops.iter().map(|&(_, count)| count as f64).product::<f64>());
        }
        let least = (bytes as f64 / rates.bytes).max(operations as f64 / rates.operations) / rates.workers;
        let cycles: f64 = nodes.iter().map(|nodes| cycles(graph, nodes, &rates, target)).sum();
        Self { bytes, operations, uses_matrix_unit, share: if cycles > least { least / cycles } else { 1.0 } }
    }
}

/// The cycles that issuing the instructions of a launch takes.
fn cycles(graph: &Graph, nodes: &[Id], rates: &Rates, target: &Target) -> f64 {
    let has_groups = target.work_group_items() > 1;
    let runs = |&id: &Id| {
        let is_repeated = |&range: &Id| has_groups || kind(graph, range) != AxisKind::Vector;
        let ranges: Sources = graph.open_ranges(id).iter().copied().filter(is_repeated).collect();
        points(graph, &ranges) as f64 * if has_groups { graph.dtype(id).lanes().max(1).into() } else { 1.0 }
    };
    let is_issued = |&&id: &&Id| {
        let op = graph.op(id);
        graph.dtype(id) != DType::INDEX
            && (op.lanewise_arity().is_some() || matches!(op, Op::Load | Op::Effect) || op.is_store())
    };
    let instructions: f64 = nodes.iter().filter(is_issued).map(runs).sum();
    let count = |wanted: AxisKind| {
        let own = nodes.iter().filter(|&&id| is_marked(graph, id) && kind(graph, id) == wanted);
        own.map(|&range| points(graph, &[range]) as f64).collect::<Vec<f64>>()
    };
    let (tasks, items) =
        (count(AxisKind::Thread).iter().product::<f64>(), count(AxisKind::Item).into_iter().fold(1.0, f64::max));
    let busy = if has_groups { tasks * (items / rates.instructions).min(1.0) } else { tasks };
    instructions / rates.instructions / busy.min(rates.workers)
}

/// The arithmetic on data that one launch does.
pub(super) fn operations(graph: &Graph, order: &[Id]) -> u64 {
    let (mut total, mut from_memory) = (0u64, IdSet::default());
    for &id in order {
        let (op, dtype, sources) = (graph.op(id), graph.dtype(id), graph.sources(id));
        let is_loaded =
            matches!(op, Op::Load | Op::Reduce) || sources.iter().any(|source| from_memory.contains(source));
        from_memory.extend(is_loaded.then_some(id));
        let sides = |tile: usize| graph.layout(sources[tile]).map_or([0; 2], |layout| layout.sides());
        let each = match op {
            Op::Reduce => points(graph, &sources[1..]),
            Op::Fma => 2,
            Op::Mma => 2 * sides(0)[0] * sides(0)[1] * sides(1)[1],
            Op::Cast | Op::Where => 0,
            _ => u64::from(is_loaded && !dtype.is_bool() && op.lanewise_arity().is_some()),
        };
        let each = each.saturating_mul(dtype.lanes().into());
        total = total.saturating_add(points(graph, graph.open_ranges(id)).saturating_mul(each));
    }
    total
}
