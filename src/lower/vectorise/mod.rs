//! Turns vector axes into lanes, and unrolled axes into copies.

mod held;
mod nested;

use super::DotProduct;
use super::analysis::{Linear, closed, conjunction, conjuncts, fixed_count, kind, number, reads_memory};
use super::loops::{rescoped, substitute};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{Arg, AxisKind, Bounds, DType, Graph, Id, Op, Sources, limits};

fn refuse(graph: &mut Graph, range: Id, cause: &str) -> Id {
    let message = format!("{} axis r{}: {cause}", kind(graph, range).name(), number(graph, range));
    graph.fail(Error::new(ErrorKind::Schedule, message))
}

pub(super) fn expand(graph: &mut Graph, root: Id, dots: &[DotProduct]) -> Result<Id> {
    let root = graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            if graph.op(node).closes_ranges() { expand_loops(graph, node, dots) } else { node }
        },
    );
    let root = if !dots.is_empty() && graph.may_have(&[Op::Custom]) { held::without_masks(graph, root) } else { root };
    graph.take_error().map(|()| root)
}

fn expand_loops(graph: &mut Graph, closer: Id, dots: &[DotProduct]) -> Id {
    let ranges = closed(graph, closer);
    let of_kind =
        |wanted: AxisKind| ranges.iter().copied().filter(|&range| kind(graph, range) == wanted).collect::<Sources>();
    let (vectors, unrolled) = (of_kind(AxisKind::Vector), of_kind(AxisKind::Unroll));
    let kept: Sources =
        ranges.iter().copied().filter(|range| !vectors.contains(range) && !unrolled.contains(range)).collect();
    let (fold, mut bodies) = (graph.fold_op(closer), vec![graph.sources(closer)[0]]);
    if kept.len() == ranges.len() {
        return closer;
    }
    for &range in vectors.iter().chain(&unrolled) {
        let fits = |&size: &i64| (size as usize).saturating_mul(bodies.len()) <= limits::LANES.into();
        let Some(size) = fixed_count(graph, range).filter(fits) else {
            return refuse(graph, range, "its count is not a small constant");
        };
        if kept.iter().any(|&other| kind(graph, other) == AxisKind::Serial || graph.depends_on(other, range)) {
            return refuse(graph, range, "another loop of its nest is serial, or has a count that depends on it");
        }
        if size > 1 && vectors.contains(&range) {
            let body = widen(graph, bodies[0], range, size as u16, dots);
            bodies = vec![if fold.is_some() { graph.splat(body, size as u16) } else { body }];
            continue;
        }
        let points = bodies.into_iter().flat_map(|body| (0..size).map(move |point| (body, point)));
        let copy = |(body, point)| {
            let point = graph.index(point);
            substitute(graph, body, &[(range, point)])
                .unwrap_or_else(|| refuse(graph, range, "an inner loop reuses it"))
        };
        bodies = points.map(copy).collect();
    }
    let Some(fold) = fold else {
        let body = if let [only] = bodies[..] { only } else { graph.apply(Op::Group, &bodies) };
        return graph.end(body, &kept);
    };
    // Each copy gets its own accumulator, so that the folds do not wait for each other.
    if !kept.is_empty() {
        bodies.iter_mut().for_each(|body| *body = graph.reduce(fold, *body, &kept));
    }
    let mut total = bodies[1..].iter().fold(bodies[0], |total, &part| graph.apply(fold, &[total, part]));
    if graph.dtype(total) != graph.dtype(closer) {
        total = graph.apply_with(Op::Across, &[total], Arg::Fold(fold));
    }
    if kept.is_empty() { graph.reduce(fold, total, &[]) } else { total }
}

/// `root` with one lane for each point of `range`.
pub(super) fn widen(graph: &mut Graph, root: Id, range: Id, lanes: u16, dots: &[DotProduct]) -> Id {
    let iota = graph.node(Op::Iota, DType::INDEX.with_lanes(lanes), &[], Arg::None);
    let wide = Widening { range, lanes, iota, dots };
    graph.transform(
        root,
        |graph, id| graph.depends_on(id, range),
        |graph, id, sources| match graph.op(id) {
            _ if id == range => iota,
            op if graph.dtype(id).is_vector() || op == Op::Across => {
                wide.nested(graph, id, sources).unwrap_or_else(|| refuse(graph, range, "it is used in vector code"))
            }
            Op::Store if graph.dtype(graph.sources(id)[2]).is_vector() => {
                refuse(graph, range, "it is used in vector code")
            }
            Op::Load => wide.load(graph, id, sources),
            Op::Store => wide.store(graph, id, sources),
            Op::Prefetch => {
                let value = graph.splat(sources[0], lanes);
                wide.prefetch(graph, id, value, sources[1])
            }
            Op::End | Op::Group => graph.with_sources(id, sources),
            Op::After => rescoped(graph, id, sources),
            Op::Reduce => graph.apply_with(Op::Reduce, sources, graph.arg(id).clone()),
            op if op.lanewise_arity().is_some()
                || (op == Op::Bitcast && !graph.dtype(graph.sources(id)[0]).is_vector()) =>
            {
                let sources: Sources = sources.iter().map(|&source| graph.splat(source, lanes)).collect();
                graph.node(op, graph.dtype(id).with_lanes(lanes), &sources, Arg::None)
            }
            op => refuse(graph, range, &format!("a {op} depends on it")),
        },
    )
}

struct Widening<'a> {
    range: Id,
    lanes: u16,
    iota: Id,
    dots: &'a [DotProduct],
}

impl Widening<'_> {
    /// The value with the hint of the first lane.
    fn prefetch(&self, graph: &mut Graph, hint: Id, value: Id, memory: Id) -> Id {
        let zero = graph.index(0);
        let first = substitute(graph, graph.sources(hint)[2], &[(self.range, zero)]).unwrap_or(zero);
        graph.apply(Op::Prefetch, &[value, memory, first])
    }

    /// A scalar index for consecutive elements, `splat(first) + iota * stride` for evenly spaced ones, else `widened`.
    fn address(&self, graph: &mut Graph, access: Id, widened: Id) -> Id {
        let index = Linear::of(graph, graph.sources(access)[1]);
        let Some(stride) = index.stride(graph, self.range) else { return widened };
        let first = index.without(self.range).index(graph);
        if stride == 1 {
            return first;
        }
        let (first, steps) = (graph.splat(first, self.lanes), graph.apply_int(Op::Mul, self.iota, stride));
        graph.apply(Op::Add, &[first, steps])
    }

    /// A load whose index moves only as a quotient by more than the lanes does, as a choice between two scalar loads.
    fn as_two_loads(&self, graph: &mut Graph, load: Id) -> Option<Id> {
        let (memory, index) = (graph.sources(load)[0], graph.sources(load)[1]);
        let varying = graph.postorder_where(index, |id| graph.depends_on(id, self.range));
        let quotient =
            varying.into_iter().find(|&id| graph.op(id) == Op::FloorDiv && graph.depends_on(id, self.range))?;
        let &[dividend, divisor] = graph.sources(quotient) else { return None };
        let is_slow = graph.const_int(divisor)? >= self.lanes.into()
            && Linear::exact(graph, dividend)?.stride(graph, self.range) == Some(1)
            && graph.bounds(dividend).within(Bounds::new(-1 << 30, 1 << 30))
            && graph.bounds(divisor).max() < 1 << 30
            && graph.dtype(dividend) == DType::INDEX;
        let zero = is_slow.then(|| graph.index(0))?;
        let first = substitute(graph, quotient, &[(self.range, zero)])?;
        let next = graph.apply_int(Op::Add, first, 1);
        let indices = [first, next].map(|known| graph.replace(index, &[(quotient, known)]));
        (!graph.depends_on(indices[0], self.range) && !graph.depends_on(memory, self.range)).then_some(())?;
        let [early, late] = indices.map(|index| graph.apply(Op::Load, &[memory, index]));
        let (edge, nothing) = (graph.apply(Op::Mul, &[next, divisor]), graph.constant(graph.dtype(load), 0));
        let is_early = graph.apply(Op::Lt, &[dividend, edge]);
        let value = graph.apply(Op::Where, &[is_early, early, late]);
        Some(graph.gate(load).map_or(value, |gate| graph.apply(Op::Where, &[gate, value, nothing])))
    }

    /// Lanes that go backwards through memory are turned round, and stored as one run.
    fn store(&self, graph: &mut Graph, store: Id, sources: &[Id]) -> Id {
        let (index, mut wide) = (Linear::of(graph, graph.sources(store)[1]), Sources::from_slice(sources));
        wide[2] = graph.splat(wide[2], self.lanes);
        if index.stride(graph, self.range) == Some(-1) {
            let last = index.without(self.range).index(graph);
            wide[1] = graph.apply_int(Op::Add, last, 1 - i64::from(self.lanes));
            for source in &mut wide[2..] {
                if graph.dtype(*source).is_vector() {
                    *source = graph.apply_with(Op::Pick, &[*source], Arg::Lanes((0..self.lanes).rev().collect()));
                }
            }
        } else {
            wide[1] = self.address(graph, store, sources[1]);
        }
        graph.apply(Op::Store, &wide)
    }

    fn load(&self, graph: &mut Graph, load: Id, sources: &[Id]) -> Id {
        let dtype = graph.dtype(load).with_lanes(self.lanes);
        let stride = Linear::of(graph, graph.sources(load)[1]).stride(graph, self.range);
        if let Some(choice) = stride.is_none().then(|| self.as_two_loads(graph, load)).flatten() {
            return widen(graph, choice, self.range, self.lanes, self.dots);
        }
        let index = if stride == Some(0) { graph.sources(load)[1] } else { self.address(graph, load, sources[1]) };
        let is_fixed = |&(term, _): &(Id, i64)| {
            let is_known = |&own: &Id| own == self.range || kind(graph, own) == AxisKind::Unroll;
            !graph.depends_on(term, self.range)
                || (graph.open_ranges(term).iter().all(is_known) && !reads_memory(graph, term))
        };
        let is_listed = stride.is_none() && Linear::of(graph, graph.sources(load)[1]).terms.iter().all(is_fixed);
        if (matches!(stride, None | Some(1)) && !is_listed) || graph.depends_on(index, self.range) {
            let index = if graph.depends_on(index, self.range) { sources[1] } else { index };
            return graph.node(Op::Load, dtype, &[&[sources[0], index], &sources[2..]].concat(), Arg::None);
        }
        // A load is defined everywhere, so lanes that are not consecutive can be read first and masked afterwards.
        let conditions = graph.gate(load).map(|gate| conjuncts(graph, gate)).unwrap_or_default();
        let uniform: Sources =
            conditions.iter().copied().filter(|&condition| !graph.depends_on(condition, self.range)).collect();
        let gate = conjunction(graph, uniform.iter().copied());
        let read_as = if stride == Some(0) { graph.dtype(load) } else { dtype };
        let value =
            graph.node(Op::Load, read_as, &[sources[0], index].into_iter().chain(gate).collect::<Sources>(), Arg::None);
        let (value, zero) = (graph.splat(value, self.lanes), graph.constant(dtype, 0));
        if uniform.len() == conditions.len() { value } else { graph.apply(Op::Where, &[sources[2], value, zero]) }
    }
}
