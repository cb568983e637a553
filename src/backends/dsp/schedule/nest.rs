//! What the heuristic sees of a kernel: loop nests that each fill one buffer.

use super::super::target::VECTOR_BYTES;
use crate::lower::Scheduler;
use crate::uop::{AxisKind, Bounds, Graph, Id, IdMap, Op, Scalar};

/// Names a nest by the buffer that it fills, which no step changes.
pub(super) type NestKey = (Op, u32);

pub(super) struct Nest {
    pub store: Id,
    pub ranges: Vec<Id>,
    /// What its store computes, without the stages that it reads.
    pub nodes: Vec<Id>,
}

pub(super) fn number(graph: &Graph, range: Id) -> u32 {
    graph.axis(range).map_or(0, |(number, _)| number)
}

pub(super) fn extent(graph: &Graph, range: Id) -> u64 {
    (graph.bounds(range).max() + 1) as u64
}

/// The count of a range, if it is constant.
pub(super) fn fixed_count(graph: &Graph, range: Id) -> Option<u64> {
    graph.const_int(graph.sources(range)[0])?.try_into().ok()
}

/// The nodes of a value, without the stages that it reads.
pub(super) fn nodes_of(graph: &Graph, value: Id) -> Vec<Id> {
    graph.postorder_where(value, |id| !graph.op(id).is_memory())
}

pub(super) fn is_access(graph: &Graph, id: Id) -> bool {
    matches!(graph.op(id), Op::Load | Op::Store)
}

/// How far each sum under `root` moves with a step of the range. Other nodes that depend on it have no entry.
fn slopes(graph: &Graph, root: Id, range: Id) -> IdMap<i128> {
    let mut slopes = IdMap::default();
    for id in graph.postorder_where(root, |id| graph.depends_on(id, range) && !graph.op(id).is_memory()) {
        let slope = |id: Id| if graph.depends_on(id, range) { slopes.get(&id).copied() } else { Some(0i128) };
        let scaled = |term: Id, factor: Id| slope(term)?.checked_mul(graph.const_int(factor)?);
        let own = match (graph.op(id), graph.sources(id)) {
            _ if id == range => Some(1),
            (Op::Add, &[a, b]) => slope(a).zip(slope(b)).and_then(|(a, b)| a.checked_add(b)),
            (Op::Mul, &[a, b]) => scaled(a, b).or_else(|| scaled(b, a)),
            _ => None,
        };
        slopes.extend(own.map(|own| (id, own)));
    }
    slopes
}

/// How far an access moves with each step of a range; `None` if that is not constant.
pub(super) fn stride(graph: &Graph, access: Id, range: Id) -> Option<i128> {
    let index = graph.sources(access)[1];
    if graph.depends_on(index, range) { slopes(graph, index, range).get(&index).copied() } else { Some(0) }
}

pub(super) fn key_of(graph: &Graph, store: Id) -> NestKey {
    let memory = graph.storage(graph.sources(store)[0]);
    (graph.op(memory), graph.slot(memory).unwrap_or(0))
}

fn store_of(graph: &Graph, statement: Id) -> Option<Id> {
    let inner = if graph.op(statement) == Op::End { graph.sources(statement)[0] } else { statement };
    (graph.op(inner) == Op::Store).then_some(inner)
}

/// The kernel's nests, producers first; none if it was scheduled by hand.
pub(super) fn plain_nests(scheduler: &Scheduler) -> Vec<NestKey> {
    let (graph, body) = (scheduler.graph(), scheduler.body());
    let is_plain = |&id: &Id| match (graph.op(id), graph.sources(id)) {
        (Op::Range, &[count]) => {
            graph.axis(id).is_some_and(|(_, kind)| kind == AxisKind::Loop) && graph.open_ranges(count).is_empty()
        }
        (Op::After, &[local, fill]) => {
            graph.op(local) == Op::Local && store_of(graph, fill).is_some_and(|store| graph.sources(store)[0] == local)
        }
        (op, _) => !matches!(op, Op::After | Op::Custom | Op::Group) && !graph.dtype(id).is_vector(),
    };
    let order = graph.postorder(body);
    let is_plain = store_of(graph, body).is_some() && order.iter().all(is_plain);
    order.iter().filter(|&&id| is_plain && graph.op(id) == Op::Store).map(|&store| key_of(graph, store)).collect()
}

impl Nest {
    pub fn find(scheduler: &Scheduler, key: NestKey) -> Option<Self> {
        let graph = scheduler.graph();
        let fills = |&id: &Id| store_of(graph, id).is_some_and(|store| key_of(graph, store) == key);
        Self::of(graph, graph.postorder(scheduler.body()).into_iter().rfind(fills)?)
    }

    pub fn of(graph: &Graph, statement: Id) -> Option<Self> {
        let store = store_of(graph, statement)?;
        let ranges = if statement == store { Vec::new() } else { graph.sources(statement)[1..].to_vec() };
        Some(Self { store, ranges, nodes: nodes_of(graph, store) })
    }

    /// Two of its loops that every index treats as one, and that nothing else depends on.
    pub fn contiguous_pair(&self, graph: &Graph) -> Option<(Id, Id)> {
        let only_indexes = |range: Id| {
            let sums = slopes(graph, self.store, range);
            self.nodes.iter().all(|&id| match graph.sources(id) {
                [memory, _, rest @ ..] if is_access(graph, id) => {
                    !graph.depends_on(*memory, range) && rest.iter().all(|source| !sums.contains_key(source))
                }
                sources => sums.contains_key(&id) || sources.iter().all(|source| !sums.contains_key(source)),
            })
        };
        let free: Vec<Id> = self.ranges.iter().copied().filter(|&range| only_indexes(range)).collect();
        let follow = |&(outer, inner): &(Id, Id)| {
            let across = |access| Some(stride(graph, access, inner)? * i128::from(fixed_count(graph, inner)?));
            let mut accesses = self.nodes.iter().filter(|&&id| is_access(graph, id));
            outer != inner && accesses.all(|&id| across(id).is_some() && across(id) == stride(graph, id, outer))
        };
        free.iter().flat_map(|&outer| free.iter().map(move |&inner| (outer, inner))).find(follow)
    }
}

/// The lanes that fill a register with the narrowest data, if HVX can do all that varies with the range.
/// It has no floats, no 64-bit lanes and no division. `reads` says which loads may be made into vectors.
pub(super) fn lanes_for(graph: &Graph, nodes: &[Id], range: Id, reads: impl Fn(Id) -> bool) -> Option<u64> {
    let mut narrowest = 4;
    for &id in nodes.iter().filter(|&&id| graph.depends_on(id, range)) {
        let (op, sources) = (graph.op(id), graph.sources(id));
        let lane = graph.dtype(if op == Op::Store { sources[2] } else { id }).scalar();
        let is_cheap = match op {
            _ if lane.is_float() || matches!(lane, Scalar::I64 | Scalar::U64) => false,
            Op::Load => lane != Scalar::Index && !graph.depends_on(sources[0], range) && reads(id),
            Op::Store => lane != Scalar::Index && stride(graph, id, range) == Some(1),
            Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod => graph.const_int(sources[1]).is_some_and(|by| by > 0),
            Op::Shl | Op::Shr => graph.bounds(sources[1]).within(Bounds::new(0, i128::from(lane.bits()) - 1)),
            _ => true,
        };
        if !is_cheap {
            return None;
        }
        narrowest = if is_access(graph, id) { narrowest.min(lane.bytes() as u64) } else { narrowest };
    }
    Some(VECTOR_BYTES / narrowest)
}
