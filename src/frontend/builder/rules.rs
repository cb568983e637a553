//! The rules that push `element` down through a tensor, until only index arithmetic, reductions and fetches are left.
//! Those that compute no index are in `elements.rules`.

use std::sync::LazyLock;

use super::index::{self, Regrouping};
use super::kernel::Store;
use super::tensor::dims;
use crate::error::Result;
use crate::rewrite::{Match, PatternMatcher};
use crate::uop::tensor::shape;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources, TensorOp};

/// Gives the element that a site asks for, from the elements of its tensor's sources.
type Rule = fn(&mut Graph, Site) -> Id;

const RULES: [(TensorOp, Rule); 10] = [
    (TensorOp::Contents, contents),
    (TensorOp::Fold, fold),
    (TensorOp::Reshape, reshape),
    (TensorOp::Permute, permute),
    (TensorOp::Expand, expand),
    (TensorOp::Pad, pad),
    (TensorOp::Slice, slice),
    (TensorOp::Flip, flip),
    (TensorOp::Unfold, unfold),
    (TensorOp::Gather, gather),
];

static MATCHER: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
    let plain = PatternMatcher::parse("elements.rules", include_str!("elements.rules"))?;
    RULES.into_iter().try_fold(plain, |matcher, (op, rule)| {
        let pattern = format!("tensor_element(whole @ {}(_, sources...), indices, gate)", op.name());
        matcher.with_rule(op.name(), &pattern, move |found| {
            let site = Site::of(found);
            Some(rule(found.graph, site))
        })
    })
});

/// The loops that write a tensor through a view of the same shape.
pub(super) fn store(graph: &mut Graph, view: Id, tensor: Id) -> Result<Store> {
    let matcher = MATCHER.as_ref().map_err(Clone::clone)?;
    let mut ranges = Vec::new();
    let indices: Sources =
        Sources::from_slice(shape(graph, view)).into_iter().map(|size| along(graph, size, &mut ranges)).collect();
    let everywhere = graph.boolean(true);
    let [place, value] = [view, tensor].map(|whole| element(graph, whole, &indices, everywhere));
    let mut place = matcher.top_down(graph, place, &mut (), &mut ())?;
    // The fetch's own gate says all that these do.
    while graph.op(place) == Op::Where {
        place = graph.sources(place)[1];
    }
    Ok(Store { place, value: matcher.top_down(graph, value, &mut (), &mut ())?, ranges })
}

/// An `element` node, pushed through one tensor.
pub(super) fn step(graph: &mut Graph, element: Id) -> Option<Id> {
    MATCHER.as_ref().ok()?.step(graph, element, &mut ()).ok()?
}

/// An index that runs along an axis of this size. It is a new range, unless the size is 1.
fn along(graph: &mut Graph, size: Id, ranges: &mut Vec<Id>) -> Id {
    if index::is(graph, size, 1) {
        return graph.index(0);
    }
    ranges.push(graph.range(size, AxisKind::Loop));
    ranges[ranges.len() - 1]
}

fn element(graph: &mut Graph, tensor: Id, indices: &[Id], gate: Id) -> Id {
    let indices = dims(graph, indices);
    graph.apply(Op::Tensor(TensorOp::Element), &[tensor, indices, gate])
}

/// One element that is asked of a tensor.
struct Site {
    tensor: Id,
    /// The tensor's sources after its shape.
    sources: Sources,
    indices: Sources,
    gate: Id,
    /// The shapes of the tensor, and of its first source.
    new: Sources,
    old: Sources,
}

impl Site {
    fn of(found: &Match<'_>) -> Self {
        let (graph, tensor, sources) = (&*found.graph, found.get("whole"), found.all("sources"));
        let old = sources.first().map_or(&[][..], |&source| shape(graph, source)).into();
        let indices = graph.sources(found.get("indices")).into();
        Self { tensor, sources, indices, gate: found.get("gate"), new: shape(graph, tensor).into(), old }
    }

    /// The members of a `dims` source.
    fn list(&self, graph: &Graph, position: usize) -> Sources {
        graph.sources(self.sources[position]).into()
    }

    /// The element of the first source at these indices.
    fn inner(&self, graph: &mut Graph) -> Id {
        element(graph, self.sources[0], &self.indices, self.gate)
    }

    /// Like `inner`, but `outside` where the index of one of these axes is not within the source.
    fn inner_or(mut self, graph: &mut Graph, axes: &[usize], outside: Id) -> Id {
        let mut inside = graph.boolean(true);
        for &axis in axes {
            let before = graph.index(-1);
            for test in [[before, self.indices[axis]], [self.indices[axis], self.old[axis]]] {
                let holds = graph.apply(Op::Lt, &test);
                if graph.bounds(holds).min() == 0 {
                    inside = index::and(graph, inside, holds);
                }
            }
        }
        self.gate = index::and(graph, self.gate, inside);
        let value = self.inner(graph);
        if index::is(graph, inside, 1) { value } else { graph.apply(Op::Where, &[inside, value, outside]) }
    }
}

fn number(graph: &Graph, id: Id) -> usize {
    graph.const_int(id).unwrap_or(0) as usize
}

fn contents(graph: &mut Graph, site: Site) -> Id {
    let position = index::in_buffer(graph, site.sources[0], &site.indices);
    graph.apply(Op::Tensor(TensorOp::Fetch), &[site.sources[0], position, site.gate])
}

fn fold(graph: &mut Graph, mut site: Site) -> Id {
    let mut ranges = Vec::new();
    for axis in (0..site.old.len()).filter(|&axis| site.old[axis] != site.new[axis]) {
        site.indices[axis] = along(graph, site.old[axis], &mut ranges);
    }
    let term = site.inner(graph);
    graph.reduce(graph.fold_op(site.tensor).unwrap_or(Op::Invalid), term, &ranges)
}

fn reshape(graph: &mut Graph, mut site: Site) -> Id {
    let Regrouping { old, new, kept } = Regrouping::of(graph, &site.old, &site.new);
    let mut indices = Sources::from_elem(graph.index(0), site.old.len());
    kept.into_iter().for_each(|(from, to)| indices[from] = site.indices[to]);
    let (parts, sizes): (Sources, Sources) = new.into_iter().map(|axis| (site.indices[axis], site.new[axis])).unzip();
    let mut rest = index::flatten(graph, &parts, &sizes);
    if let Some((&outermost, inner)) = old.split_first() {
        for &axis in inner.iter().rev() {
            indices[axis] = graph.apply(Op::FloorMod, &[rest, site.old[axis]]);
            rest = graph.apply(Op::FloorDiv, &[rest, site.old[axis]]);
        }
        indices[outermost] = rest;
    }
    site.indices = indices;
    site.inner(graph)
}

fn permute(graph: &mut Graph, mut site: Site) -> Id {
    for (axis, index) in site.list(graph, 1).into_iter().zip(site.indices.clone()) {
        site.indices[number(graph, axis)] = index;
    }
    site.inner(graph)
}

fn expand(graph: &mut Graph, mut site: Site) -> Id {
    for axis in (0..site.old.len()).filter(|&axis| site.old[axis] != site.new[axis]) {
        site.indices[axis] = graph.index(0);
    }
    site.inner(graph)
}

fn pad(graph: &mut Graph, mut site: Site) -> Id {
    for (axis, before) in site.list(graph, 1).into_iter().enumerate() {
        let shift = index::linear(graph, &[(before, -1)], 0);
        site.indices[axis] = index::add(graph, site.indices[axis], shift);
    }
    let padded: Vec<usize> = (0..site.old.len()).filter(|&axis| site.old[axis] != site.new[axis]).collect();
    let value = site.sources[2];
    site.inner_or(graph, &padded, value)
}

fn slice(graph: &mut Graph, mut site: Site) -> Id {
    let mut unproved = Vec::new();
    for (axis, (start, step)) in site.list(graph, 1).into_iter().zip(site.list(graph, 2)).enumerate() {
        let distance = index::mul(graph, site.indices[axis], step);
        site.indices[axis] = index::add(graph, distance, start);
        let step = number(graph, step) as i64;
        let excess = index::linear(graph, &[(start, 1), (site.new[axis], step), (site.old[axis], -1)], 1 - step);
        unproved.extend((graph.bounds(start).min() < 0 || graph.bounds(excess).max() > 0).then_some(axis));
    }
    let zero = graph.constant(graph.dtype(site.tensor), 0);
    site.inner_or(graph, &unproved, zero)
}

fn flip(graph: &mut Graph, mut site: Site) -> Id {
    let axis = number(graph, site.sources[1]);
    let (last, backward) = (index::linear(graph, &[(site.old[axis], 1)], -1), graph.index(-1));
    let distance = index::mul(graph, site.indices[axis], backward);
    site.indices[axis] = index::add(graph, distance, last);
    site.inner(graph)
}

fn unfold(graph: &mut Graph, mut site: Site) -> Id {
    let (layout, within) = (site.list(graph, 1), site.indices.remove(site.old.len()));
    let axis = number(graph, layout[0]);
    let (start, distance) = (index::mul(graph, site.indices[axis], layout[1]), index::mul(graph, within, layout[2]));
    site.indices[axis] = index::add(graph, start, distance);
    site.inner(graph)
}

fn gather(graph: &mut Graph, mut site: Site) -> Id {
    let outer: Sources = site.indices.drain(..shape(graph, site.sources[1]).len()).collect();
    let row = element(graph, site.sources[1], &outer, site.gate);
    site.indices.insert(0, graph.cast(row, DType::INDEX));
    let zero = graph.constant(graph.dtype(site.tensor), 0);
    site.inner_or(graph, &[0], zero)
}
