//! Windows that are walked backward, as in a transposed convolution or the gradient of a pooling. Only every few taps of
//! such a window meet an input, so the results split into phases, each with a dense window of its own.
//!
//! Frameworks spell these with divisions and remainders in many ways. So every pair of a result and a tap is tried, and
//! each division is replaced by the line that gives its value at all pairs that count.

use super::phase_fit::{Alike, Line, Pair, Phase};
use super::{Draft, narrowed, own_reductions};
use crate::lower::analysis::{
    Contraction, Linear, LoopNest, Masked, by_stride, closed, count, divided_range, extent, fixed_count, nodes_under,
    points, stride,
};
use crate::lower::loops::{renamed, split_loop, substitute};
use crate::lower::symbolic::also_gated;
use crate::uop::{DType, Graph, Id, Op, Pointwise, Sources};

const MOST_PHASES: i64 = 16;
const MOST_PAIRS: i64 = 1 << 21;
/// Terms of all phases together that cost less than a pass through memory.
const FEW_TERMS: u64 = 8;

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

/// A window of a reduction. `node` is its term, or a factor of that.
struct Window<'a> {
    nest: &'a LoopNest,
    reduce: Id,
    node: Id,
    /// That of the results, and that of the taps.
    ranges: [Id; 2],
    divisions: Sources,
    /// The node's conditions on the two ranges alone, and the node without them.
    tests: Sources,
    rest: Masked,
}

impl Window<'_> {
    /// The pairs that count.
    fn pairs(&self, graph: &Graph, [results, taps]: [i64; 2]) -> Option<Vec<Pair>> {
        let all = |nodes: &[Id]| nodes.iter().map(|&id| pointwise(graph, id, self.ranges)).collect::<Option<Vec<_>>>();
        let (mut tests, mut values, mut pairs) = (all(&self.tests)?, all(&self.divisions)?, Vec::new());
        for place in (0..results).flat_map(|result| (0..taps).map(move |tap| [result, tap])) {
            let leaf = |leaf: Id| place[usize::from(leaf == self.ranges[1])];
            if tests.iter_mut().all(|test| test.at(leaf) != 0) {
                pairs.push(Pair { place, values: values.iter_mut().map(|value| value.at(leaf)).collect() });
            }
        }
        Some(pairs)
    }

    /// The reduction over a phase's own taps, moved by `offset`, at a place among its results. What else it has of the
    /// results' range is left.
    fn dense(&self, draft: &mut Draft<'_>, phase: &Phase, place: Id, offset: Linear) -> Option<Id> {
        let (new, graph) = ([place, draft.range(phase.counts[1] as u64)], &mut *draft.graph);
        let fold = graph.fold_op(self.reduce)?;
        let mut known: Vec<(Id, Id)> = self.tests.iter().map(|&test| (test, graph.boolean(true))).collect();
        for (&division, line) in self.divisions.iter().zip(&phase.divisions) {
            known.push((division, line.build(graph, new)?));
        }
        let mut conditions: Sources = self.rest.conditions.iter().map(|&other| graph.replace(other, &known)).collect();
        for &(line, [least, most]) in &phase.bands {
            let [value, below, above] = [line.build(graph, new)?, graph.index(least - 1), graph.index(most + 1)];
            conditions.extend([[below, value], [value, above]].map(|sides| graph.apply(Op::Lt, &sides)));
        }
        let masked = Masked { conditions, value: graph.replace(self.rest.value, &known) }.build(graph, fold);
        let term = graph.replace(graph.sources(self.reduce)[0], &[(self.node, masked)]);
        let tap = offset.offset(phase.first_tap)?.plus(&Linear::term(new[1]), phase.tap_step)?.index(graph);
        let term = substitute(graph, term, &[(self.ranges[1], tap)])?;
        Some(graph.reduce(fold, term, &renamed(&closed(graph, self.reduce), self.ranges[1], &new[1..])))
    }

    /// The place and the phase of a result.
    fn parts(&self, graph: &mut Graph, period: i64, shift: i64) -> [Id; 2] {
        let shifted = graph.apply_int(Op::Add, self.ranges[0], shift);
        [Op::FloorDiv, Op::FloorMod].map(|op| graph.apply_int(op, shifted, period))
    }

    fn alternates(&self, graph: &Graph) -> bool {
        stride(graph, self.nest.store, self.ranges[0]) == Some(1)
    }

    /// One product, in which the phases are more channels of the other factor (a sub-pixel convolution).
    fn as_channels(&self, draft: &mut Draft<'_>, alike: &Alike, period: i64) -> Option<Vec<Id>> {
        let (Alike { common, shift, direction }, Self { nest, reduce, node, ranges, .. }) = (alike, self);
        let [place, phase] = [common.counts[0], period].map(|count| draft.range(count as u64));
        let dense = self.dense(draft, common, place, Linear::term(phase).times(*direction)?)?;
        let graph = &mut *draft.graph;
        (!graph.depends_on(dense, ranges[0])).then_some(())?;
        if !self.alternates(graph) {
            let result = Line { slopes: [period, 1], constant: -shift }.build(graph, [place, phase])?;
            let [before, past] = [graph.index(-1), count(graph, ranges[0])];
            let [is_after, is_before] = [[before, result], [result, past]].map(|sides| graph.apply(Op::Lt, &sides));
            let store = graph.replace(nest.store, &[(*reduce, dense)]);
            let store = substitute(graph, store, &[(ranges[0], result)])?;
            let store = [is_after, is_before].into_iter().fold(store, |store, inside| also_gated(graph, store, inside));
            return Some(vec![graph.end(store, &renamed(&nest.ranges, ranges[0], &[place, phase]))]);
        }
        // A table with the channels last, which a copy then transposes.
        let (mut open, kept) =
            (by_stride(graph, nest.store, graph.open_ranges(*reduce)), narrowed(graph, nest, *reduce));
        let channels = open.iter().copied().filter(|&range| !graph.depends_on(*node, range));
        let widest = channels.max_by_key(|&range| extent(graph, range));
        open.sort_by_key(|&range| Some(range) == widest);
        let dense = graph.cast(dense, graph.dtype(kept));
        let (table, fill) = draft.tabulate(dense, &renamed(&open, ranges[0], &[place, phase]))?;
        let point = renamed(&open, ranges[0], &self.parts(draft.graph, period, *shift));
        let value = table.at(draft.graph, &point);
        Some(vec![fill, draft.with(nest, kept, value)])
    }

    /// One nest that picks each result from its phase.
    fn as_choice(&self, draft: &mut Draft<'_>, phases: &[Phase]) -> Option<Vec<Id>> {
        let ([place, number], mut value) = (self.parts(draft.graph, phases.len() as i64, 0), None);
        for (phase, at) in phases.iter().zip(0..) {
            let (dense, graph) = (self.dense(draft, phase, place, Linear::default())?, &mut *draft.graph);
            let is_own = graph.apply_int(Op::Eq, number, at);
            value = Some(value.map_or(dense, |others| graph.apply(Op::Where, &[is_own, dense, others])));
        }
        Some(vec![draft.with(self.nest, self.reduce, value?)])
    }

    /// A nest for each phase. Those that alternate along a row go to a table, where each has rows of its own, and are
    /// interleaved afterwards.
    fn as_nests(&self, draft: &mut Draft<'_>, phases: &[Phase]) -> Option<Vec<Id>> {
        let (&Self { nest, reduce, ranges, .. }, period, graph) = (self, phases.len() as i64, &*draft.graph);
        let (open, kept) = (by_stride(graph, nest.store, graph.open_ranges(reduce)), narrowed(graph, nest, reduce));
        let length = |&range: &Id| extent(graph, range).div_ceil(if range == ranges[0] { period as u64 } else { 1 });
        let (extents, dtype) =
            ([period as u64].into_iter().chain(open.iter().map(length)).collect(), graph.dtype(kept));
        let table = (period > 1 && self.alternates(graph)).then(|| draft.table(dtype, extents)).flatten();
        let mut nests = Vec::new();
        for (phase, at) in phases.iter().zip(0..) {
            let place = draft.range(phase.counts[0] as u64);
            let (dense, graph) = (self.dense(draft, phase, place, Linear::default())?, &mut *draft.graph);
            let result = Linear::constant(at).plus(&Linear::term(place), period)?.index(graph);
            let (store, own) = match &table {
                None => (graph.replace(nest.store, &[(reduce, dense)]), renamed(&nest.ranges, ranges[0], &[place])),
                Some(table) => {
                    let (own, at) = (renamed(&open, ranges[0], &[place]), graph.index(at));
                    let (index, dense) = (table.index(graph, &[&[at], &own[..]].concat()), graph.cast(dense, dtype));
                    (graph.apply(Op::Store, &[table.param, index, dense]), own)
                }
            };
            let store = substitute(graph, store, &[(ranges[0], result)])?;
            nests.push(graph.end(store, &own));
        }
        if let Some(table) = table {
            let [place, phase] = self.parts(draft.graph, period, 0);
            let value = table.at(draft.graph, &[&[phase], &renamed(&open, ranges[0], &[place])[..]].concat());
            nests.push(draft.with(nest, kept, value));
        }
        Some(nests)
    }
}

/// The nest in phases along `ranges[0]`.
fn in_phases(draft: &mut Draft<'_>, nest: &LoopNest, [reduce, node]: [Id; 2], ranges: [Id; 2]) -> Option<Vec<Id>> {
    let graph = &mut *draft.graph;
    let (fold, [results, taps]) =
        (graph.fold_op(reduce)?, [fixed_count(graph, ranges[0])?, fixed_count(graph, ranges[1])?]);
    let divisions = divisions(graph, node, ranges);
    (!divisions.is_empty() && results.checked_mul(taps)? <= MOST_PAIRS).then_some(())?;
    let Masked { conditions, value } = Masked::of(graph, node, fold);
    let (tests, conditions): (Sources, Sources) =
        conditions.into_iter().partition(|&id| pointwise(graph, id, ranges).is_some());
    let window = Window { nest, reduce, node, ranges, divisions, tests, rest: Masked { conditions, value } };
    let pairs = window.pairs(graph, [results, taps])?;
    // With nothing to leave out, phases would only make the stores strided.
    let most = if pairs.len() as i64 * 4 > results * taps * 3 { 1 } else { MOST_PHASES.min(results) };
    let with_period =
        |period| (0..period).map(|phase| Phase::of(&pairs, results, [phase, period])).collect::<Option<Vec<_>>>();
    let phases = (1..=most).find_map(with_period)?;
    let (period, is_product) = (phases.len() as i64, node != graph.sources(reduce)[0]);
    let terms = points(graph, &closed(graph, reduce)) / taps as u64
        * phases.iter().map(|own| own.counts[1] as u64).sum::<u64>();
    let is_rewritten = nest.with_op(graph, Op::Load).any(|load| graph.sources(load)[0] == graph.sources(nest.store)[0]);
    let alternates = window.alternates(graph);
    // Cores keep what the phases share in their caches, and gain nothing from fewer nests.
    if period > 1 && !is_rewritten && draft.has_work_groups() {
        if alternates && terms <= FEW_TERMS {
            return window.as_choice(draft, &phases);
        }
        let alike = is_product.then(|| Alike::of(&pairs, results, period)).flatten();
        if let Some(nests) = alike.and_then(|alike| window.as_channels(draft, &alike, period)) {
            return Some(nests);
        }
    }
    window.as_nests(draft, &phases)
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
    if let Some(division) = divided_range(graph, &alone, is_merged) {
        return Some(vec![split_loop(draft.graph, nest, division)?]);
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
