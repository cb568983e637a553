//! Flash attention: two products on tensor cores with an online softmax between them, so that no score is stored.

use super::Launch;
use super::group::Group;
use super::matrix::{Fragment, Fragments};
use super::panels::{Factor, Panel, Source};
use super::plan::{Keys, Tiling};
use super::sweep::{Sweep, padded};
use super::tiles::narrow_source;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{Attention, extent, minimum, points};
use crate::lower::loops::row_major;
use crate::uop::{AxisKind, DType, Graph, Id, Op, scalar};

/// Weights are two to this power too large. Then all that a half can hold are normal in `f32`, and the subnormal powers,
/// which cost a GPU more than the product, can be left out.
const LIFT: f64 = 8.0;

fn lowest() -> u64 {
    scalar::identity(Op::Max, DType::F32.scalar())
}

/// What one group works on.
struct Block {
    found: Attention,
    sweep: Sweep,
    /// Those of the queries, the keys and the values.
    panels: Vec<Panel>,
    results: Fragments,
}

impl Group<'_, '_> {
    /// The weight of a score, times two to the [`LIFT`].
    fn power(&mut self, score: Id, shift: Id, slope: f64) -> Id {
        let (difference, graph) = (self.apply(Op::Sub, score, shift), self.graph());
        let [slope, lift, least, zero] =
            [slope, LIFT, f32::MIN_POSITIVE.into(), 0.0].map(|value| graph.float(graph.dtype(score), value));
        let exponent = graph.apply(Op::Fma, &[difference, slope, lift]);
        let power = graph.apply(Op::Exp2, &[exponent]);
        let is_subnormal = graph.apply(Op::Lt, &[power, least]);
        graph.apply(Op::Where, &[is_subnormal, zero, power])
    }

    /// What is left of sums with an earlier maximum.
    fn decay(&mut self, earlier: Id, shift: Id, slope: f64) -> Id {
        let (difference, graph) = (self.apply(Op::Sub, earlier, shift), self.graph());
        let slope = graph.float(graph.dtype(earlier), slope);
        let exponent = graph.apply(Op::Mul, &[difference, slope]);
        graph.apply(Op::Exp2, &[exponent])
    }

    /// What to take from the scores. While all of a row's are minus infinity, their weights must still be zeros.
    fn shift(&mut self, greatest: Id) -> Id {
        let dtype = self.read().dtype(greatest);
        let nothing = self.graph().constant(dtype, lowest());
        let has_score = self.apply(Op::Ne, greatest, nothing);
        self.or_else(greatest, &[has_score], 0)
    }

    /// The two products of one step, which update the maxima, the totals and the results.
    fn attend(&mut self, block: &Block, factors: [Id; 3], state: [Id; 3], step: Id) -> Result<[Id; 2]> {
        let ([queries, keys, values], [maxima, totals, results], slope) = (factors, state, block.found.slope);
        let dots = self.registers(DType::F32, block.sweep.scores.slots);
        let weights = self.registers(self.read().dtype(values), block.sweep.scores.slots);
        let dot_tile = self.fragment_tile(dots, &block.sweep.scores);
        let first_product = self.multiply([dot_tile, queries, keys], false);
        let dots = self.after(dots, &[first_product]);
        let scores =
            self.map_scores(&block.sweep, step, &[(block.found.dot, dots)], (block.found.score, Op::Max), dots)?;
        let greatest = self.keep(|group, item| {
            let own = group.own(scores, item);
            group.by_row(own, &block.sweep.scores, Op::Max)
        });
        let (greatest, item) = (self.butterfly(greatest, Op::Max, block.sweep.scores.row_mates()), self.item());
        let [greatest, earlier, scores, total, sums] =
            [greatest, maxima, scores, totals, results].map(|memory| self.own(memory, item));
        let greatest = self.apply(Op::Max, earlier, greatest);
        let shift = self.shift(greatest);
        let (decay, shifts) = (self.decay(earlier, shift, slope), self.graph().pick(shift, block.sweep.scores.rows()));
        let (powers, decays) = (self.power(scores, shifts, slope), self.graph().pick(decay, block.results.rows()));
        let (total, added) = (self.apply(Op::Mul, total, decay), self.by_row(powers, &block.sweep.scores, Op::Add));
        let half = self.read().dtype(weights);
        let updates = [
            (maxima, greatest),
            (totals, self.apply(Op::Add, total, added)),
            (results, self.apply(Op::Mul, sums, decays)),
            (weights, self.graph().cast(powers, half)),
        ];
        let stores = updates.map(|(memory, value)| self.set_own(memory, item, value));
        let updated = self.end(&stores, &[item]);
        let [weights, results] = [weights, results].map(|memory| self.after(memory, &[updated]));
        let tiles =
            [self.fragment_tile(results, &block.results), self.fragment_tile(weights, &block.sweep.scores), values];
        Ok([first_product, self.multiply(tiles, true)])
    }

    /// The maxima, the totals and the results after some steps.
    fn over_keys(&mut self, block: &Block, first: Id, steps: Id, as_boxes: bool) -> Result<[Id; 3]> {
        let source = |first: Id, moves_across: bool| Source { first, batch: block.sweep.batch.clone(), moves_across };
        let (zero, panels) = (self.number(0), &block.panels);
        let queries = self.filled(&panels[0], &source(block.sweep.number, false), zero, false)?;
        let rows = DType::F32.with_lanes(block.sweep.scores.own_rows());
        let maxima = self.keep(|group, _| group.graph().constant(rows, lowest()));
        let ((totals, no_totals), (results, no_results)) =
            (self.zeros(DType::F32, rows.lanes().into()), self.zeros(DType::F32, block.results.slots));
        let (started, step) =
            ([self.read().sources(maxima)[1], no_totals, no_results], self.range_to(steps, AxisKind::Serial));
        let state = |group: &mut Self, last: Id| {
            [maxima, totals, results].map(|memory| group.after(memory, &[&started[..], &[last]].concat()))
        };
        let so_far = state(self, step);
        self.scope.push(step);
        let at = if first == zero { step } else { self.apply(Op::Add, first, step) };
        let tiles =
            self.filled_tiles(&[(&panels[1], source(zero, true)), (&panels[2], source(zero, false))], at, as_boxes)?;
        let factors = [self.factor_tile(&panels[0], queries), tiles[0], tiles[1]];
        let products = self.attend(block, factors, so_far, at)?;
        self.scope.pop();
        let steps = self.end(&products, &[step]);
        let [maxima, totals, results] = state(self, steps);
        Ok([maxima, self.butterfly(totals, Op::Add, block.sweep.scores.row_mates()), results])
    }

    /// What the nest's reductions are, given a row's maximum and total and one of its sums.
    fn outcome(&mut self, block: &Block, [maximum, total, sum]: [Id; 3]) -> Vec<(Id, Id)> {
        let (found, graph, mut known) = (&block.found, self.graph(), Vec::new());
        let [maximum, total, sum] =
            [(maximum, found.scale), (total, (-LIFT).exp2()), (sum, (-LIFT).exp2())].map(|(value, scale)| {
                let scale = graph.float(DType::F32, scale);
                graph.apply(Op::Mul, &[value, scale])
            });
        for (reductions, value) in [(&found.maxima, maximum), (&found.totals, total)] {
            known.extend(reductions.iter().map(|&reduce| (reduce, graph.cast(value, graph.dtype(reduce)))));
        }
        let scaled = found.factors.iter().fold(sum, |scaled, &factor| {
            let factor = graph.replace(factor, &known);
            let factor = graph.cast(factor, DType::F32);
            graph.apply(Op::Mul, &[scaled, factor])
        });
        // A sum of nothing is 0, whatever the factors that have left it are.
        let zero = self.number(0);
        let has_keys = self.apply(Op::Lt, zero, block.sweep.key_count);
        known.push((found.sum, self.or_else(scaled, &[has_keys], 0)));
        known
    }

    /// Has the groups leave what they have of their part of the keys, and returns the nest that combines the parts.
    fn in_parts(&mut self, nest: &Launch, block: &Block, part: Id, [maxima, totals, results]: [Id; 3]) -> Result<Id> {
        let (parts, zero, pair) = (extent(self.read(), part), self.number(0), self.range(2, AxisKind::Loop));
        let (rows, width) = (points(self.read(), &nest.rows), points(self.read(), &nest.ranges));
        let param = self.scheduler.new_param(DType::F32, parts * rows * (width + 2))?;
        let index = |group: &mut Self, part: Id, columns: &[Id], first: u64| {
            let all = [&[part], &nest.rows[..], columns].concat();
            let digits: Vec<(Id, u64)> = all.into_iter().map(|range| (range, extent(group.read(), range))).collect();
            let index = row_major(group.graph(), &digits);
            group.by(Op::Add, index, first)
        };
        let (narrow, first_pair) = (self.fragments([block.sweep.tiling.rows, 8]), parts * rows * width);
        let phases =
            [(&block.results, &nest.ranges[..], 0), (&narrow, &[pair], first_pair)].map(|(tile, columns, first)| {
                self.over_results(
                    tile,
                    columns,
                    zero,
                    |group, Fragment { item, index: own, row, row_index, point, .. }| {
                        let value = if first == 0 {
                            group.own_element(results, item, own)
                        } else {
                            let [maximum, total] =
                                [maxima, totals].map(|memory| group.own_element(memory, item, row_index));
                            let is_maximum = group.by(Op::Lt, pair, 1);
                            group.graph().apply(Op::Where, &[is_maximum, maximum, total])
                        };
                        let (index, point) =
                            (index(group, part, columns, first), group.query_at(&block.sweep, row).and(&point));
                        let store = group.store(param, index, value, &[]);
                        group.store_at(store, &point, &[])
                    },
                )
            });
        let [sums, pairs] = phases;
        let both = self.graph().apply(Op::Group, &[sums?, pairs?]);
        let fill = self.finish(both);
        let left = self.after(param, &[fill]);
        let of_row = |group: &mut Self, part: Id, which: u64| {
            let (index, which) = (index(group, part, &[pair], first_pair), group.number(which));
            let index = group.graph().replace(index, &[(pair, which)]);
            group.load(left, index, 1)
        };
        let [a, b, c] = [(); 3].map(|()| self.range(parts, AxisKind::Loop));
        let maximum = of_row(self, a, 0);
        let maximum = self.graph().reduce(Op::Max, maximum, &[a]);
        let (shift, sum) = (self.shift(maximum), index(self, c, &nest.ranges, 0));
        let [total, sum] = [(b, of_row(self, b, 1)), (c, self.load(left, sum, 1))].map(|(part, value)| {
            let own = of_row(self, part, 0);
            let weight = self.decay(own, shift, block.found.slope);
            let term = self.apply(Op::Mul, value, weight);
            self.graph().reduce(Op::Add, term, &[part])
        });
        let known = self.outcome(block, [maximum, total, sum]);
        let store = self.graph().replace(block.found.store, &known);
        Ok(self.end(&[store], &[&nest.rows[..], &nest.ranges].concat()))
    }

    pub fn flash_attention(&mut self, nest: &Launch, tiling: Tiling, Keys { as_boxes, parts }: Keys) -> Result<Id> {
        let found = attention_of_halves(self.graph(), nest)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "the nest is no softmax between two products of halves"))?;
        let Attention { operands, key, .. } = found;
        let are_listed = operands.iter().all(|&operand| self.scheduler.target().multiplies(self.read().dtype(operand)));
        ensure!(are_listed, Schedule, "the matrix units do not take these halves");
        let (width, keys) = (padded(points(self.read(), &nest.ranges)), tiling.columns);
        let fits = points(self.read(), &found.depth) <= tiling.depth && width <= 256;
        ensure!(fits, Schedule, "a query or a value does not fit the tile");
        let shapes: [(&[Id], &[Id], _); 3] = [
            (&found.queries, &found.depth, [tiling.rows, tiling.depth]),
            (&[key], &found.depth, [keys, tiling.depth]),
            (&nest.ranges, &[key], [width, keys]),
        ];
        let edges = found.edges(self.graph());
        let (sweep, [mut first, mut steps]) =
            self.open_sweep([&found.batch, &found.queries, &[key]], edges, tiling, width);
        let part = (parts > 1).then(|| {
            let (count, each) = (self.number(parts), self.rounded_up(steps, parts));
            let part = self.launch(count);
            let skipped = self.apply(Op::Mul, part, each);
            let left = self.apply(Op::Sub, steps, skipped);
            let own = minimum(self.graph(), left, each);
            (first, steps) = (self.apply(Op::Add, first, skipped), self.by(Op::Max, own, 0));
            part
        });
        let mut panels = Vec::new();
        for (value, (own, depth, sides)) in operands.into_iter().zip(shapes) {
            // The few queries of keys that are in parts do not repay a copy.
            panels.push(match panels.is_empty() && parts > 1 {
                true => self.panel(Factor::new(self.read(), value, own, depth), sides, true)?,
                false => self.swept_panel(&sweep, value, [own, depth], sides, as_boxes && !panels.is_empty())?,
            });
        }
        let block = Block { results: self.fragments([tiling.rows, width]), found, sweep, panels };
        let (state, zero) = (self.over_keys(&block, first, steps, as_boxes)?, self.number(0));
        if let Some(part) = part {
            return self.in_parts(nest, &block, part, state);
        }
        let phase = self.over_results(&block.results, &nest.ranges, zero, |group, fragment| {
            let Fragment { item, index, row, row_index, point, .. } = fragment;
            let own = [(0, row_index), (1, row_index), (2, index)]
                .map(|(at, index)| group.own_element(state[at], item, index));
            let (known, point) = (group.outcome(&block, own), group.query_at(&block.sweep, row).and(&point));
            group.store_at(block.found.store, &point, &known)
        })?;
        Ok(self.finish(phase))
    }
}

/// The attention of a nest with its operands as they are before they are widened, if tensor cores can take them.
pub(super) fn attention_of_halves(graph: &mut Graph, nest: &Launch) -> Option<Attention> {
    let found = Attention::of(graph, nest.store, &nest.rows, &nest.ranges)?;
    let [query, keys, value] = found.operands.map(|operand| narrow_source(graph, operand));
    let operands = [query?, keys?, value?];
    let are_wide = [found.sum, found.dot].iter().all(|&sum| graph.dtype(sum) == DType::F32);
    (are_wide && graph.dtype(operands[0]) == graph.dtype(operands[1])).then_some(Attention { operands, ..found })
}
