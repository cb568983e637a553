//! Windows that are walked backward, as in a transposed convolution or the gradient of a pooling. Only every few taps of
//! such a window meet an input, so the results split into phases, each with a dense window of its own.
//!
//! Frameworks spell these with divisions and remainders in many ways. So every pair of a result and a tap is tried, and
//! each division is replaced by the line that gives its value at all pairs that count.

use super::{Draft, narrowed, own_reductions};
use crate::lower::analysis::{
    Contraction, Linear, LoopNest, Masked, by_stride, closed, divided_range, extent, fixed_count, gcd, nodes_under,
    stride,
};
use crate::lower::loops::{row_major, substitute};
use crate::uop::{DType, Graph, Id, Op, Pointwise, Sources};

const MOST_PHASES: i64 = 16;
const MOST_PAIRS: i64 = 1 << 21;

/// A result and a tap that count, and the value of each division there.
struct Pair {
    place: [i64; 2],
    values: smallvec::SmallVec<[i64; 6]>,
}

/// `constant + slopes[0] * result + slopes[1] * tap`.
#[derive(Clone, Copy)]
struct Line {
    slopes: [i64; 2],
    constant: i64,
}

impl Line {
    fn at(self, [result, tap]: [i64; 2]) -> i128 {
        let wide = i128::from;
        wide(self.constant) + wide(self.slopes[0]) * wide(result) + wide(self.slopes[1]) * wide(tap)
    }

    /// The one through all the points, which are sorted.
    fn through(points: &[([i64; 2], i64)]) -> Option<Self> {
        let &(origin, first) = points.first()?;
        let along_taps = points.windows(2).find(|pair| pair[0].0[0] == pair[1].0[0]);
        let tap = along_taps
            .map_or(Some(0), |pair| Some(pair[1].1.checked_sub(pair[0].1)? / (pair[1].0[1] - pair[0].0[1])))?;
        let result = points.iter().find(|(place, _)| place[0] != origin[0]).map_or(Some(0), |(place, value)| {
            Some(
                value.checked_sub(first)?.checked_sub(tap.checked_mul(place[1] - origin[1])?)? / (place[0] - origin[0]),
            )
        })?;
        let mut line = Self { slopes: [result, tap], constant: 0 };
        line.constant = (i128::from(first) - line.at(origin)).try_into().ok()?;
        points.iter().all(|&(place, value)| line.at(place) == value.into()).then_some(line)
    }

    fn build(self, graph: &mut Graph, ranges: [Id; 2]) -> Option<Id> {
        let sum = Linear::constant(self.constant).plus(&Linear::term(ranges[0]), self.slopes[0])?;
        Some(sum.plus(&Linear::term(ranges[1]), self.slopes[1])?.index(graph))
    }
}

/// The results with one remainder, and the taps that they use.
struct Phase {
    counts: [i64; 2],
    first_tap: i64,
    tap_step: i64,
    divisions: Vec<Line>,
    /// A pair counts where each of these lies within its ends.
    bands: Vec<(Line, [i64; 2])>,
}

impl Phase {
    fn of(pairs: &[Pair], results: i64, [phase, period]: [i64; 2]) -> Option<Self> {
        let own: Vec<&Pair> = pairs.iter().filter(|pair| pair.place[0] % period == phase).collect();
        let (results, taps) = ((results - phase + period - 1) / period, || own.iter().map(|pair| pair.place[1]));
        let Some((first_tap, last_tap)) = taps().min().zip(taps().max()) else {
            return Some(Self {
                counts: [results, 0],
                first_tap: 0,
                tap_step: 1,
                divisions: Vec::new(),
                bands: Vec::new(),
            });
        };
        let tap_step = taps().fold(0, |step, tap| gcd(step, tap - first_tap)).max(1);
        let places: Vec<[i64; 2]> =
            own.iter().map(|pair| [pair.place[0] / period, (pair.place[1] - first_tap) / tap_step]).collect();
        let line = |at: usize| {
            Line::through(&places.iter().zip(&own).map(|(&place, pair)| (place, pair.values[at])).collect::<Vec<_>>())
        };
        let divisions: Vec<Line> = (0..own[0].values.len()).map(line).collect::<Option<_>>()?;
        let band = |line: Line| {
            let values = || places.iter().map(|&place| line.at(place) as i64);
            Some((line, [values().min()?, values().max()?]))
        };
        let counts = [results, (last_tap - first_tap) / tap_step + 1];
        let along = Line { slopes: [1, 0], constant: 0 };
        let mut bands: Vec<_> = divisions.iter().copied().filter_map(band).collect();
        let is_exact = |bands: &[(Line, [i64; 2])]| {
            let all = (0..counts[0]).flat_map(|result| (0..counts[1]).map(move |tap| [result, tap]));
            let counts = |&place: &[i64; 2]| {
                bands.iter().all(|(line, ends)| (ends[0]..=ends[1]).contains(&(line.at(place) as i64)))
            };
            all.filter(counts).count() == places.len()
        };
        if !is_exact(&bands) {
            bands.extend(band(along));
        }
        is_exact(&bands).then_some(Self { counts, first_tap, tap_step, divisions, bands })
    }
}

/// The divisions under a node that depend on these two ranges alone, and on both.
fn divisions(graph: &Graph, root: Id, ranges: [Id; 2]) -> Sources {
    let is_wanted = |&id: &Id| {
        matches!(graph.op(id), Op::FloorDiv | Op::FloorMod)
            && graph.dtype(id) == DType::INDEX
            && graph.open_ranges(id).len() == 2
            && ranges.iter().all(|&range| graph.depends_on(id, range))
    };
    nodes_under(graph, root).into_iter().filter(is_wanted).collect()
}

/// Index arithmetic on these ranges and constants alone.
fn pointwise(graph: &Graph, id: Id, ranges: [Id; 2]) -> Option<Pointwise> {
    Pointwise::of(graph, id).filter(|found| found.leaves().all(|leaf| ranges.contains(&leaf)))
}

/// The nest in phases along `ranges[0]`. `node` is a reduction's term, or a factor of it.
fn in_phases(draft: &mut Draft<'_>, nest: &LoopNest, [reduce, node]: [Id; 2], ranges: [Id; 2]) -> Option<Vec<Id>> {
    let graph = &mut *draft.graph;
    let (fold, [results, taps]) =
        (graph.fold_op(reduce)?, [fixed_count(graph, ranges[0])?, fixed_count(graph, ranges[1])?]);
    let found = divisions(graph, node, ranges);
    (!found.is_empty() && results.checked_mul(taps)? <= MOST_PAIRS).then_some(())?;
    let Masked { conditions, value } = Masked::of(graph, node, fold);
    let (own, others): (Sources, Sources) =
        conditions.into_iter().partition(|&id| pointwise(graph, id, ranges).is_some());
    let all = |nodes: &[Id]| nodes.iter().map(|&id| pointwise(graph, id, ranges)).collect::<Option<Vec<_>>>();
    let (mut tests, mut values, mut pairs) = (all(&own)?, all(&found)?, Vec::new());
    for place in (0..results).flat_map(|result| (0..taps).map(move |tap| [result, tap])) {
        let leaf = |leaf: Id| place[usize::from(leaf == ranges[1])];
        if tests.iter_mut().all(|test| test.at(leaf) != 0) {
            pairs.push(Pair { place, values: values.iter_mut().map(|value| value.at(leaf)).collect() });
        }
    }
    // With nothing to leave out, phases would only make the stores strided.
    let most = if pairs.len() as i64 * 4 > results * taps * 3 { 1 } else { MOST_PHASES.min(results) };
    let with_period =
        |period| (0..period).map(|phase| Phase::of(&pairs, results, [phase, period])).collect::<Option<Vec<_>>>();
    let phases = (1..=most).find_map(with_period)?;
    let period = phases.len() as i64;
    // Phases that alternate along a row go to a table, where each has rows of its own, and are interleaved afterwards.
    let (open, kept) = (by_stride(graph, nest.store, graph.open_ranges(reduce)), narrowed(graph, nest, reduce));
    let length = |&range: &Id| extent(graph, range).div_ceil(if range == ranges[0] { period as u64 } else { 1 });
    let (extents, dtype) = ([period as u64].into_iter().chain(open.iter().map(length)).collect(), graph.dtype(kept));
    let alternates = period > 1 && stride(graph, nest.store, ranges[0]) == Some(1);
    let (table, mut nests) = (alternates.then(|| draft.table(dtype, extents)).flatten(), Vec::new());
    for (Phase { counts, first_tap, tap_step, divisions, bands }, phase) in phases.into_iter().zip(0..) {
        let (new, graph) = (counts.map(|count| draft.range(count as u64)), &mut *draft.graph);
        let mut known: Vec<(Id, Id)> = own.iter().map(|&test| (test, graph.boolean(true))).collect();
        for (&division, line) in found.iter().zip(divisions) {
            known.push((division, line.build(graph, new)?));
        }
        let mut conditions: Sources = others.iter().map(|&other| graph.replace(other, &known)).collect();
        for (line, [least, most]) in bands {
            let [value, below, above] = [line.build(graph, new)?, graph.index(least - 1), graph.index(most + 1)];
            conditions.extend([[below, value], [value, above]].map(|sides| graph.apply(Op::Lt, &sides)));
        }
        let masked = Masked { conditions, value: graph.replace(value, &known) }.build(graph, fold);
        let term = graph.replace(graph.sources(reduce)[0], &[(node, masked)]);
        let result = Line { slopes: [period, 0], constant: phase }.build(graph, new)?;
        let tap = Line { slopes: [0, tap_step], constant: first_tap }.build(graph, new)?;
        let term = substitute(graph, term, &[(ranges[1], tap)])?;
        let renamed = |all: &[Id], at: usize| {
            all.iter().map(|&id| if id == ranges[at] { new[at] } else { id }).collect::<Sources>()
        };
        let dense = graph.reduce(fold, term, &renamed(&closed(graph, reduce), 1));
        let Some(table) = &table else {
            let store = graph.replace(nest.store, &[(reduce, dense)]);
            let store = substitute(graph, store, &[(ranges[0], result)])?;
            nests.push(graph.end(store, &renamed(&nest.ranges, 0)));
            continue;
        };
        let (dense, own, phase) =
            (substitute(graph, dense, &[(ranges[0], result)])?, renamed(&open, 0), graph.index(phase));
        let (index, dense) = (table.index(graph, &[&[phase], &own[..]].concat()), graph.cast(dense, graph.dtype(kept)));
        let store = graph.apply(Op::Store, &[table.param, index, dense]);
        nests.push(graph.end(store, &own));
    }
    if let Some(table) = table {
        let graph = &mut *draft.graph;
        let [place, phase] = [Op::FloorDiv, Op::FloorMod].map(|op| graph.apply_int(op, ranges[0], period));
        let point: Sources = open.iter().map(|&range| if range == ranges[0] { place } else { range }).collect();
        let value = table.at(graph, &[&[phase], &point[..]].concat());
        nests.push(draft.with(nest, kept, value));
    }
    Some(nests)
}

pub(super) fn split(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let graph = &*draft.graph;
    let (mut candidates, mut windows) = (Vec::new(), Sources::new());
    for reduce in own_reductions(graph, nest) {
        let (term, summed) = (graph.sources(reduce)[0], closed(graph, reduce));
        let factors = Contraction::of(graph, reduce).filter(|found| found.mask.is_none()).map(|found| found.factors);
        for division in
            nodes_under(graph, term).into_iter().filter(|&id| matches!(graph.op(id), Op::FloorDiv | Op::FloorMod))
        {
            let open = graph.open_ranges(division);
            windows.extend(open.iter().copied().filter(|_| open.iter().any(|range| summed.contains(range))));
            let &[a, b] = open else { continue };
            let ranges = if summed.contains(&a) { [b, a] } else { [a, b] };
            if nest.ranges.contains(&ranges[0]) && summed.contains(&ranges[1]) {
                let nodes = factors.as_ref().map_or(std::slice::from_ref(&term), |factors| factors);
                candidates.extend(nodes.iter().map(|&node| ([reduce, node], ranges)));
            }
        }
    }
    // A reshape can have merged the axes of an image, and each has a window of its own.
    let is_merged = |range: Id| nest.ranges.contains(&range) && windows.contains(&range);
    let alone: Vec<Id> = nest.nodes.iter().copied().filter(|&id| graph.open_ranges(id).len() == 1).collect();
    if let Some((range, factor)) = divided_range(graph, &alone, is_merged) {
        let [outer, inner] = [extent(graph, range) / factor, factor].map(|count| draft.range(count));
        let position = row_major(draft.graph, &[(outer, 1), (inner, factor)]);
        let store = substitute(draft.graph, nest.store, &[(range, position)])?;
        let ranges = nest.ranges.iter().flat_map(|&own| if own == range { vec![outer, inner] } else { vec![own] });
        return Some(vec![draft.graph.end(store, &ranges.collect::<Sources>())]);
    }
    // Outer axes go first, so that a table's rows lie next to each other.
    candidates.sort_by_key(|&(nodes, ranges)| {
        (
            stride(graph, nest.store, ranges[0]) == Some(1),
            [ranges, nodes].map(|pair| pair.map(|id| graph.fingerprint(id))),
        )
    });
    candidates.dedup();
    candidates.into_iter().find_map(|(nodes, ranges)| in_phases(draft, nest, nodes, ranges))
}
