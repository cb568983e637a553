//! Looks for two points of a loop that touch one element. It tries likely points, so what it finds is certain, and
//! finding nothing proves nothing.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::updates::{ranges_of, stores, updates};
use super::{Graph, Id, Op, Pointwise, Sources};

/// Pairs of a load and a store that are tried in one kernel.
const MOST_PAIRS: usize = 64;
/// Beside its last, the points of each range that are tried.
const STEPS: [i64; 24] =
    [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16, 20, 24, 32, 50, 64, 100, 128, 256, 512, 1000, 1024];

/// A point reads an element that another writes.
pub(crate) struct Conflict {
    /// The store that the load is for.
    pub reader: Id,
    pub param: Id,
    pub element: i64,
}

impl Conflict {
    pub fn cause(buffer: impl std::fmt::Display, element: impl std::fmt::Display) -> String {
        format!(
            "one point of a loop reads element {element} of {buffer}, which another writes, and points run in any \
             order; write to another buffer, or make the loop a `range<serial>`"
        )
    }
}

type Point = SmallVec<[i64; 8]>;

/// An access, within some ranges. Variables have their greatest values.
struct Probe<'a> {
    graph: &'a Graph,
    ranges: Sources,
    counts: Vec<Pointwise>,
    gates: Vec<Pointwise>,
    index: Pointwise,
    size: i64,
}

impl<'a> Probe<'a> {
    /// `access` counts only where `store` writes. `None` if memory decides any of that.
    fn new(graph: &'a Graph, access: Id, store: Id, around: &[Id]) -> Option<Self> {
        let summed = graph.open_ranges(access).iter().filter(|range| !around.contains(range));
        let ranges: Sources = around.iter().chain(summed).copied().collect();
        let counts =
            ranges.iter().map(|&range| Pointwise::of(graph, graph.sources(range)[0])).collect::<Option<_>>()?;
        let gates = [access, store].into_iter().filter_map(|id| graph.gate(id)).map(|gate| Pointwise::of(graph, gate));
        let (index, size) = (Pointwise::of(graph, graph.sources(access)[1])?, graph.size(graph.sources(access)[0]));
        Some(Self { graph, ranges, counts, gates: gates.collect::<Option<_>>()?, index, size: size as i64 })
    }

    fn leaf<'p>(graph: &'p Graph, ranges: &'p [Id], point: &'p [i64]) -> impl Fn(Id) -> i64 + Copy + 'p {
        |id| ranges.iter().position(|&range| range == id).map_or(graph.bounds(id).max() as i64, |at| point[at])
    }

    fn index(&mut self, point: &[i64]) -> i64 {
        self.index.at(Self::leaf(self.graph, &self.ranges, point))
    }

    /// The element that it touches, if that is a point and it touches any.
    fn element(&mut self, point: &[i64]) -> Option<i64> {
        let (element, leaf) = (self.index(point), Self::leaf(self.graph, &self.ranges, point));
        let is_point = self.counts.iter_mut().zip(point).all(|(count, &at)| (0..count.at(leaf)).contains(&at));
        (is_point && (0..self.size).contains(&element) && self.gates.iter_mut().all(|gate| gate.at(leaf) != 0))
            .then_some(element)
    }

    fn along(&self, axis: usize, step: i64) -> Point {
        (0..self.ranges.len()).map(|other| if other == axis { step } else { 0 }).collect()
    }

    /// Both corners and points along each edge from the first, with their elements.
    fn samples(&mut self) -> Vec<(Point, i64)> {
        let last: Point = self.ranges.iter().map(|&range| self.graph.bounds(range).max() as i64).collect();
        let edge = |(axis, &last): (usize, &i64)| {
            STEPS.into_iter().take_while(move |&step| step < last).chain([last]).map(move |step| (axis, step))
        };
        let edges = last.iter().enumerate().flat_map(edge).map(|(axis, step)| self.along(axis, step));
        let points: Vec<Point> = [self.along(0, 0), last.clone()].into_iter().chain(edges).collect();
        points.into_iter().filter_map(|point| self.element(&point).map(|element| (point, element))).collect()
    }

    /// The point that touches an element, as far as the index is a sum of digits.
    fn solve(&mut self, element: i64, strides: &[(i64, usize)]) -> Option<Point> {
        let mut point = self.along(0, 0);
        let mut rest = element.checked_sub(self.index(&point))?;
        for &(stride, axis) in strides {
            point[axis] = rest.checked_div(stride)?.clamp(0, self.graph.bounds(self.ranges[axis]).max().max(0) as i64);
            rest -= point[axis] * stride;
        }
        (self.element(&point) == Some(element)).then_some(point)
    }

    /// An element that both touch, at points that differ in their first `shared` ranges.
    fn meets(&mut self, other: &mut Probe<'_>, shared: usize) -> Option<i64> {
        let mut touched: HashMap<i64, Vec<Point>> = HashMap::new();
        self.samples().into_iter().for_each(|(point, element)| touched.entry(element).or_default().push(point));
        let start = self.index(&self.along(0, 0));
        let strides = (0..self.ranges.len()).map(|axis| (self.index(&self.along(axis, 1)).wrapping_sub(start), axis));
        let mut strides: Vec<(i64, usize)> = strides.filter(|&(stride, _)| stride != 0).collect();
        strides.sort_by_key(|&(stride, _)| std::cmp::Reverse(stride.unsigned_abs()));
        other.samples().into_iter().find_map(|(point, element)| {
            let solved = self.solve(element, &strides);
            let mut own = touched.get(&element).into_iter().flatten().chain(&solved);
            own.any(|own| own[..shared] != point[..shared]).then_some(element)
        })
    }
}

/// Whether two points of these ranges that may run in either order are seen to store to one element.
pub(crate) fn is_seen_to_meet(graph: &Graph, store: Id, ranges: &[Id]) -> bool {
    let (serial, mut all): (Sources, Sources) = ranges.iter().copied().partition(|&range| graph.is_serial(range));
    let free = all.len();
    all.extend(serial);
    let probe = || Probe::new(graph, store, store, &all);
    probe().zip(probe()).is_some_and(|(mut a, mut b)| a.meets(&mut b, free).is_some())
}

/// A conflict in an outermost loop of a kernel's statement. `is_same` says whether two params are one buffer.
pub(crate) fn conflict(graph: &Graph, body: Id, is_same: impl Fn(Id, Id) -> bool + Copy) -> Option<Conflict> {
    let param = |access: Id| Some(graph.storage(graph.sources(access)[0])).filter(|&id| graph.op(id) == Op::Param);
    let is_free = |end: Id| !graph.sources(end)[1..].iter().any(|&range| graph.is_serial(range));
    let mut all = stores(graph, body);
    all.retain(|(store, ends)| ends.first().is_some_and(|&end| is_free(end)) && param(*store).is_some());
    all.truncate(MOST_PAIRS);
    let accumulated: Sources = updates(graph, body, is_same).into_iter().map(|update| update.load).collect();
    let mut budget = 0..MOST_PAIRS;
    for (reader, ends) in all.iter().filter(|(store, _)| !graph.dtype(graph.sources(*store)[2]).is_vector()) {
        // A load under a `where` may not be chosen.
        let under = graph.postorder_where(*reader, |id| !graph.op(id).is_memory() && graph.op(id) != Op::Where);
        let is_plain =
            |&id: &Id| graph.op(id) == Op::Load && !graph.dtype(id).is_vector() && !accumulated.contains(&id);
        for (load, read) in under.into_iter().filter(is_plain).filter_map(|load| Some((load, param(load)?))) {
            let writes =
                |(store, own): &&(Id, Sources)| own[0] == ends[0] && param(*store).is_some_and(|p| is_same(p, read));
            for (store, own) in all.iter().filter(writes) {
                budget.next()?;
                let writing = Probe::new(graph, *store, *store, &ranges_of(graph, own));
                let reading = Probe::new(graph, load, *reader, &ranges_of(graph, ends));
                let shared = graph.sources(ends[0]).len() - 1;
                if let Some(element) = writing.zip(reading).and_then(|(mut a, mut b)| a.meets(&mut b, shared)) {
                    return Some(Conflict { reader: *reader, param: read, element });
                }
            }
        }
    }
    None
}
