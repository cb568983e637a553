//! Flash attention: two products on tensor cores with an online softmax between them, so that no score is stored.

use super::Launch;
use super::group::{Group, Point, Space};
use super::matrix::{Fragment, Fragments};
use super::panels::{Factor, LINE, Panel, Source};
use super::plan::{Keys, Tiling};
use super::tiles::narrow_source;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{Attention, Edge, Linear, conjunction, extent, minimum, points};
use crate::lower::loops::row_major;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, Sources, scalar};

/// Weights are two to this power too large. Then all that a half can hold are normal in `f32`, and the subnormal powers,
/// which cost a GPU more than the product, can be left out.
const LIFT: f64 = 8.0;

/// The keys and values that groups which run together can share through the last cache.
const CACHED_BYTES: u64 = 16 << 20;

/// A side of a panel that holds this many halves.
pub(super) fn padded(points: u64) -> u64 {
    points.next_power_of_two().max(LINE / 2)
}

fn lowest() -> u64 {
    scalar::identity(Op::Max, DType::F32.scalar())
}

impl Edge {
    /// The greatest or the least of its sum over a block of queries, but for the key.
    fn over_block(&self, graph: &mut Graph, block: Id, rows: u64, pick: fn(i64, i64) -> i64) -> Id {
        let (rest, first) = (self.rest.clone().index(graph), graph.apply_int(Op::Mul, block, self.rise * rows as i64));
        let sum = graph.apply(Op::Add, &[rest, first]);
        let sum = graph.apply_int(Op::Add, sum, pick(self.rise, 0) * (rows as i64 - 1));
        Linear::of(graph, sum).index(graph)
    }
}

/// What one group works on.
struct Block {
    found: Attention,
    edges: Vec<Edge>,
    tiling: Tiling,
    /// Its number among the blocks of queries, and its point of the batch.
    number: Id,
    batch: Point,
    key_count: Id,
    /// Those of the queries, the keys and the values.
    panels: Vec<Panel>,
    scores: Fragments,
    results: Fragments,
}

impl Group<'_, '_> {
    /// The first block of keys that the mask leaves to a block of queries, and the number of such blocks.
    fn unmasked_steps(&mut self, edges: &[Edge], block: Id, tiling: Tiling, steps: Id) -> (Id, Id) {
        let (mut first, mut end) = (self.number(0), steps);
        for edge in edges {
            let most = edge.over_block(self.graph(), block, tiling.rows, i64::max);
            let key = self.graph().apply_int(Op::Mul, most, -edge.fall);
            let step = self.by(Op::FloorDiv, key, tiling.columns);
            if edge.fall > 0 {
                first = self.apply(Op::Max, first, step);
            } else {
                let past = self.by(Op::Add, step, 1);
                end = minimum(self.graph(), end, past);
            }
        }
        if edges.is_empty() {
            return (first, end);
        }
        let count = self.apply(Op::Sub, end, first);
        (first, self.by(Op::Max, count, 0))
    }

    /// Whether every key of a step is there, and no edge hides it from any query. `None` if that is always so.
    fn is_inner(&mut self, block: &Block, step: Id) -> Option<Id> {
        let Tiling { rows, columns, .. } = block.tiling;
        let [first, last] = [0, columns - 1].map(|key| self.sum(&[(step, columns)], key));
        let is_even = self.read().const_int(block.key_count).is_some_and(|count| count % i128::from(columns) == 0);
        let mut tests = Sources::from_iter((!is_even).then(|| self.apply(Op::Lt, last, block.key_count)));
        for edge in &block.edges {
            let graph = self.graph();
            let least = edge.over_block(graph, block.number, rows, i64::min);
            let key = graph.apply_int(Op::Mul, if edge.fall > 0 { first } else { last }, edge.fall);
            let sides = [graph.index(-1), graph.apply(Op::Add, &[least, key])];
            tests.push(graph.apply(Op::Lt, &sides));
        }
        conjunction(self.graph(), tests)
    }

    /// An item's results folded into one lane for each of its rows.
    fn by_row(&mut self, results: Id, fragments: &Fragments, fold: Op) -> Id {
        let (graph, rows) = (self.graph(), fragments.rows());
        let folded = |row: u16| {
            let own = graph.pick(results, (0..).zip(&rows).filter(|&(_, &own)| own == row).map(|(slot, _)| slot));
            graph.apply_with(Op::Across, &[own], Arg::Fold(fold))
        };
        let folded: Sources = (0..=rows.iter().copied().max().unwrap_or(0)).map(folded).collect();
        graph.apply(Op::Concat, &folded)
    }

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

    fn query_at(&mut self, block: &Block, row: Id) -> Point {
        let row = self.sum(&[(block.number, block.tiling.rows), (row, 1)], 0);
        self.locate(&Space::new(&block.found.queries, 1), row, None).and(&block.batch)
    }

    /// Turns the dot products of a step into scores. Most steps lie inside the mask, and take a branch that tests nothing.
    fn scores(&mut self, block: &Block, dots: Id, step: Id) -> Result<Id> {
        let (found, truth) = (&block.found, self.graph().boolean(true));
        let phase = |group: &mut Self, is_inner: bool| {
            group.over_results(
                &block.scores,
                &[found.key],
                step,
                |group, Fragment { item, index, row, point: key, .. }| {
                    let (dot, point) = (group.own_element(dots, item, index), group.query_at(block, row).and(&key));
                    let known = block.edges.iter().filter(|_| is_inner).map(|edge| (edge.test, truth));
                    let score =
                        group.graph().replace(found.score, &known.chain([(found.dot, dot)]).collect::<Vec<_>>());
                    let score = group.at(score, &point)?;
                    let score = group.graph().cast(score, DType::F32);
                    let score = if is_inner { score } else { group.or_else(score, &key.inside, lowest()) };
                    let scores = group.of_item(dots, item);
                    Ok(group.store(scores, index, score, &[]))
                },
            )
        };
        // Both are built in any case, so that later axes have the same numbers.
        let (phases, is_inner) = ([phase(self, true)?, phase(self, false)?], self.is_inner(block, step));
        let (inner, one) = (self.graph().cast(is_inner.unwrap_or(truth), DType::INDEX), self.number(1));
        let branches = [inner, self.apply(Op::Sub, one, inner)].map(|count| self.range_to(count, AxisKind::Loop));
        let filled =
            [0, 1].map(|at| if is_inner.is_some() { self.end(&[phases[at]], &[branches[at]]) } else { phases[0] });
        Ok(self.after(dots, &filled[..1 + usize::from(is_inner.is_some())]))
    }

    /// The two products of one step, which update the maxima, the totals and the results.
    fn attend(&mut self, block: &Block, factors: [Id; 3], state: [Id; 3], step: Id) -> Result<[Id; 2]> {
        let ([queries, keys, values], [maxima, totals, results], slope) = (factors, state, block.found.slope);
        let dots = self.registers(DType::F32, block.scores.slots);
        let weights = self.registers(self.read().dtype(values), block.scores.slots);
        let dot_tile = self.fragment_tile(dots, &block.scores);
        let first_product = self.multiply([dot_tile, queries, keys], false);
        let dots = self.after(dots, &[first_product]);
        let scores = self.scores(block, dots, step)?;
        let greatest = self.keep(|group, item| {
            let own = group.own(scores, item);
            group.by_row(own, &block.scores, Op::Max)
        });
        let (greatest, item) = (self.butterfly(greatest, Op::Max, block.scores.row_mates()), self.item());
        let [greatest, earlier, scores, total, sums] =
            [greatest, maxima, scores, totals, results].map(|memory| self.own(memory, item));
        let greatest = self.apply(Op::Max, earlier, greatest);
        let shift = self.shift(greatest);
        let (decay, shifts) = (self.decay(earlier, shift, slope), self.graph().pick(shift, block.scores.rows()));
        let (powers, decays) = (self.power(scores, shifts, slope), self.graph().pick(decay, block.results.rows()));
        let (total, added) = (self.apply(Op::Mul, total, decay), self.by_row(powers, &block.scores, Op::Add));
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
        let tiles = [self.fragment_tile(results, &block.results), self.fragment_tile(weights, &block.scores), values];
        Ok([first_product, self.multiply(tiles, true)])
    }

    /// The maxima, the totals and the results after some steps.
    fn over_keys(&mut self, block: &Block, first: Id, steps: Id, as_boxes: bool) -> Result<[Id; 3]> {
        let source = |first: Id, moves_across: bool| Source { first, batch: block.batch.clone(), moves_across };
        let (zero, panels) = (self.number(0), &block.panels);
        let queries = self.filled(&panels[0], &source(block.number, false), zero, false)?;
        let rows = DType::F32.with_lanes(block.scores.rows().into_iter().max().unwrap_or(0) + 1);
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
        let both = |group: &mut Self, as_box: bool| {
            let [keys, values] =
                [1, 2].map(|panel| group.filled(&panels[panel], &source(zero, panel == 1), at, as_box));
            Ok([keys?, values?])
        };
        let [keys, values] = both(self, as_boxes).or_else(|_: Error| both(self, false))?;
        let factors =
            [(0, queries), (1, keys), (2, values)].map(|(panel, memory)| self.factor_tile(&panels[panel], memory));
        let products = self.attend(block, factors, so_far, at)?;
        self.scope.pop();
        let steps = self.end(&products, &[step]);
        let [maxima, totals, results] = state(self, steps);
        Ok([maxima, self.butterfly(totals, Op::Add, block.scores.row_mates()), results])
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
        let has_keys = self.apply(Op::Lt, zero, block.key_count);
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
        let (narrow, first_pair) = (self.fragments([block.tiling.rows, 8]), parts * rows * width);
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
                            (index(group, part, columns, first), group.query_at(block, row).and(&point));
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

    /// Opens the loops over heads and blocks of queries. Under a causal mask the last blocks take longest, so they start
    /// first, in up to `most` heads at a time.
    fn launch_longest_first(&mut self, heads: Id, blocks: Id, most: u64) -> (Id, Id) {
        let count = self.read().const_int(heads).unwrap_or(1) as u64;
        let together = (1..=most.min(count)).rfind(|&together| count.is_multiple_of(together)).unwrap_or(1);
        let counts = [self.by(Op::FloorDiv, heads, together), self.by(Op::Mul, blocks, together)];
        let [section, within] = counts.map(|count| self.launch(count));
        let (earlier, head) = self.divide(within, together);
        let next = self.by(Op::Add, earlier, 1);
        (self.sum(&[(section, together), (head, 1)], 0), self.apply(Op::Sub, blocks, next))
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
        let (batches, edges) = (Space::new(&found.batch, 1), found.edges(self.graph()));
        let [batch, queries, key_count] =
            [&found.batch[..], &found.queries, &[key]].map(|own| self.runs(&Space::new(own, 1)));
        let (blocks, steps) = (self.rounded_up(queries, tiling.rows), self.rounded_up(key_count, keys));
        let (batch, number) = if edges.iter().any(|edge| edge.fall < 0) {
            let head_bytes = 2 * extent(self.read(), key) * (tiling.depth + width);
            self.launch_longest_first(batch, blocks, CACHED_BYTES / head_bytes.max(1))
        } else {
            (self.launch(batch), self.launch(blocks))
        };
        let (mut first, mut steps) = self.unmasked_steps(&edges, number, tiling, steps);
        let part = (parts > 1).then(|| {
            let (count, each) = (self.number(parts), self.rounded_up(steps, parts));
            let part = self.launch(count);
            let skipped = self.apply(Op::Mul, part, each);
            let left = self.apply(Op::Sub, steps, skipped);
            let own = minimum(self.graph(), left, each);
            (first, steps) = (self.apply(Op::Add, first, skipped), self.by(Op::Max, own, 0));
            part
        });
        let (batch, mut panels) = (self.locate(&batches, batch, None), Vec::new());
        for (value, (own, depth, sides)) in operands.into_iter().zip(shapes) {
            let factor = Factor::new(self.read(), value, own, depth);
            // Keys and values are read again by every block of queries.
            let is_repeated =
                !panels.is_empty() && self.read().op(value) != Op::Load && self.read().bounds(blocks).max() > 2;
            let is_gathered = factor.lanes == 1 && !(panels.is_empty() && parts > 1);
            let factor = if is_gathered || (is_repeated && as_boxes) {
                self.packed(&factor, &found.batch, &[])?
            } else {
                factor
            };
            panels.push(self.panel(factor, sides, true)?);
        }
        let [scores, results] = [keys, width].map(|columns| self.fragments([tiling.rows, columns]));
        let block = Block { found, edges, tiling, number, batch, key_count, panels, scores, results };
        let (state, zero) = (self.over_keys(&block, first, steps, as_boxes)?, self.number(0));
        if let Some(part) = part {
            return self.in_parts(nest, &block, part, state);
        }
        let phase = self.over_results(&block.results, &nest.ranges, zero, |group, fragment| {
            let Fragment { item, index, row, row_index, point, .. } = fragment;
            let own = [(0, row_index), (1, row_index), (2, index)]
                .map(|(at, index)| group.own_element(state[at], item, index));
            let (known, point) = (group.outcome(&block, own), group.query_at(&block, row).and(&point));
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
