//! Flash attention: two products on tensor cores with an online softmax between them, so that no score is stored.

use super::Launch;
use super::group::Group;
use super::matrix::{Fragment, Fragments};
use super::online_softmax::{LIFT, State};
use super::panels::{Factor, LINE, Panel, Source};
use super::plan::{Keys, Tiling};
use super::sweep::{Sweep, needed, padded};
use super::tiles::narrow_source;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{Attention, extent, minimum, points};
use crate::lower::loops::row_major;
use crate::uop::{AxisKind, DType, Engine, Graph, Id, Op, Sources};

/// What one group works on.
pub(super) struct Block {
    pub found: Attention,
    pub sweep: Sweep,
    /// Those of the queries, the keys and the values.
    pub panels: Vec<Panel>,
    pub results: Fragments,
}

impl Group<'_, '_> {
    /// The phase that rounds the weights to halves.
    fn narrow(&mut self, powers: Id, weights: Id) -> Id {
        let (item, dtype) = (self.item(), self.read().dtype(weights));
        let powers = self.own(powers, item);
        let halves = self.graph().cast(powers, dtype);
        let store = self.set_own(weights, item, halves);
        self.end(&[store], &[item])
    }

    /// The product that makes a step's dot products, and their registers.
    fn score(&mut self, block: &Block, [queries, keys]: [Id; 2]) -> (Id, Id) {
        let dots = self.registers(DType::F32, block.sweep.scores.slots);
        let tile = self.fragment_tile(dots, &block.sweep.scores);
        (self.multiply([tile, queries, keys], false), dots)
    }

    fn add_values(&mut self, block: &Block, state: &State, values: Id) -> Id {
        let results = self.fragment_tile(state.results, &block.results);
        let weights = self.fragment_tile(state.weights, &block.sweep.scores);
        self.multiply([results, weights, values], true)
    }

    /// The two products of one step, and the softmax between them.
    fn attend(&mut self, block: &Block, [queries, keys, values]: [Id; 3], state: &State, step: Id) -> Result<Sources> {
        let (scored, dots) = self.score(block, [queries, keys]);
        let dots = self.after(dots, &[scored]);
        let weighed = self.softmax(block, state, dots, step, false)?;
        let [powers, weights] = [dots, state.weights].map(|memory| self.after(memory, &[weighed]));
        let narrowed = self.narrow(powers, weights);
        let state = self.state_after(state, &[narrowed]);
        Ok([scored, self.add_values(block, &state, values)][..].into())
    }

    /// The same where the second product is that of the step before, and runs under this one's softmax.
    fn attend_behind(
        &mut self,
        block: &Block,
        factors: [Id; 3],
        state: &State,
        step: Id,
        has_keys: Id,
    ) -> Result<Sources> {
        let ((scored, dots), added) =
            (self.score(block, [factors[0], factors[1]]), self.add_values(block, state, factors[2]));
        let batches = [scored, added].map(|product| self.graph().start(Engine::Matrix, &[product]));
        let (scored, count) =
            (self.graph().wait(Engine::Matrix, 1, &batches), self.graph().cast(has_keys, DType::INDEX));
        let branch = self.range_to(count, AxisKind::Loop);
        self.scope.push(branch);
        let (inside, dots) = (self.state_after(state, &[scored, branch]), self.after(dots, &[scored, branch]));
        let weighed = self.softmax(block, &inside, dots, step, true)?;
        self.scope.pop();
        let weighed = self.end(&[weighed], &[branch]);
        let added = self.graph().wait(Engine::Matrix, 0, &[scored, weighed]);
        let (state, powers) = (self.state_after(state, &[added]), self.after(dots, &[added]));
        let scaled = self.catch_up(block, &state, added);
        Ok([scored, scaled, self.narrow(powers, state.weights)][..].into())
    }

    /// The maxima, the totals and the results after some steps.
    fn over_keys(&mut self, block: &Block, first: Id, steps: Id, keys: Keys) -> Result<[Id; 3]> {
        let (zero, panels, batch) = (self.number(0), &block.panels, &block.sweep.batch);
        let queries = self.filled(&panels[0], &Source::new([block.sweep.number, zero], batch), false)?;
        let state = self.start_softmax(block);
        let (started, count) =
            (state.all().map(|memory| self.read().sources(memory)[1]), self.sum(&[(steps, 1)], keys.lags.into()));
        let step = self.range_to(count, AxisKind::Serial);
        let so_far = self.state_after(&state, &[&started[..], &[step]].concat());
        self.scope.push(step);
        let at = if first == zero { step } else { self.apply(Op::Add, first, step) };
        let mut weighed = at;
        if keys.lags {
            // The first step has no weights yet, and takes the zeros past the last values.
            let (is_later, past) =
                (self.apply(Op::Lt, zero, step), self.rounded_up(block.sweep.key_count, block.sweep.tiling.columns));
            let before = self.graph().apply_int(Op::Add, at, -1);
            let sources = [is_later, self.by(Op::Max, before, 0), past];
            weighed = self.graph().apply(Op::Where, &sources);
        }
        let sources = [(&panels[1], Source::new([at, zero], batch)), (&panels[2], Source::new([zero, weighed], batch))];
        let tiles = self.filled_tiles(&sources, keys.as_boxes)?;
        // Panels have whole lines, and products leave out the zeros at their ends.
        let (Tiling { rows, columns, depth, .. }, width) = (block.sweep.tiling, block.results.layout.sides()[1]);
        let depth = needed(points(self.read(), &block.found.depth).max(depth / 2 + 1));
        let factors = [
            (self.factor_tile(&panels[0], queries), [rows, depth]),
            (tiles[0], [columns, depth]),
            (tiles[1], [width, columns]),
        ]
        .map(|(tile, sides)| self.graph().cut_tile(tile, sides));
        let statements = match keys.lags.then(|| self.apply(Op::Lt, step, steps)) {
            Some(has_keys) => self.attend_behind(block, factors, &so_far, at, has_keys)?,
            None => self.attend(block, factors, &so_far, at)?,
        };
        self.scope.pop();
        let steps = self.end(&statements, &[step]);
        let (state, item) = (self.state_after(&state, &[&started[..], &[steps]].concat()), self.item());
        let stores = self.rebase(block, &state, item, false);
        let rebased = self.end(&stores, &[item]);
        let State { maxima, totals, results, .. } = self.state_after(&state, &[rebased]);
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

    pub fn flash_attention(
        &mut self,
        nest: &Launch,
        tiling: Tiling,
        how @ Keys { as_boxes, parts, .. }: Keys,
    ) -> Result<Id> {
        let found = attention_of_halves(self.graph(), nest)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "the nest is no softmax between two products of halves"))?;
        let Attention { operands, key, .. } = found;
        let are_listed = operands.iter().all(|&operand| self.scheduler.target().multiplies(self.read().dtype(operand)));
        ensure!(are_listed, Schedule, "the matrix units do not take these halves");
        let (width, keys) = (padded(points(self.read(), &nest.ranges)), tiling.columns);
        let fits = points(self.read(), &found.depth) <= tiling.depth && width <= 256;
        ensure!(fits, Schedule, "a query or a value does not fit the tile");
        let in_lines = |points: u64| needed(points).next_multiple_of(LINE / 2);
        let depth = in_lines(points(self.read(), &found.depth).max(tiling.depth / 2 + 1));
        let shapes: [(&[Id], &[Id], _); 3] = [
            (&found.queries, &found.depth, [tiling.rows, depth]),
            (&[key], &found.depth, [keys, depth]),
            (&nest.ranges, &[key], [in_lines(points(self.read(), &nest.ranges)), keys]),
        ];
        let edges = found.edges(self.graph());
        let (sweep, [mut first, mut steps]) =
            self.open_sweep([&found.batch, &found.queries, &[key]], edges, tiling, &operands[1..])?;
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
        let block = Block {
            results: self.fragments([tiling.rows, needed(points(self.read(), &nest.ranges))]),
            found,
            sweep,
            panels,
        };
        let state = self.over_keys(&block, first, steps, how)?;
        if let Some(part) = part {
            return self.in_parts(nest, &block, part, state);
        }
        let results = (&block.results, &nest.ranges[..], self.number(0));
        let place = |group: &mut Self, own: &Fragment| group.query_at(&block.sweep, own.row).and(&own.point);
        let phase = self.store_results(block.found.store, results, place, |group, fragment| {
            let own = [(0, fragment.row_index), (1, fragment.row_index), (2, fragment.index)]
                .map(|(at, index)| group.own_element(state[at], fragment.item, index));
            group.outcome(&block, own)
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
