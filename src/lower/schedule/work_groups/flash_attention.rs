//! Flash attention: two products on tensor cores with an online softmax between them, so that no score is stored.

use super::Launch;
use super::group::{Group, Space};
use super::matrix::{Fragment, Fragments};
use super::panels::{Factor, LINE, Source};
use super::plan::Tiling;
use super::tiles::narrow_source;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{
    Contraction, Linear, Masked, closed, count, is_uniform, minimum, outer_reductions, points,
};
use crate::lower::loops::substitute;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, IdMap, Op, Sources, scalar};

/// `sum(exp2(slope * (score - max(score))) * value) * factors` over the keys, where a score is made of a sum of products.
pub(super) struct Attention {
    /// The nest's store with its stages written out, in terms of `sum` and what else is listed here.
    store: Id,
    sum: Id,
    factors: Sources,
    maxima: Sources,
    totals: Sources,
    slope: f64,
    score: Id,
    dot: Id,
    key: Id,
    /// The query, the key and the value, as halves.
    operands: [Id; 3],
    pub queries: Sources,
    pub batch: Sources,
    pub depth: Sources,
}

fn without_casts(graph: &Graph, mut value: Id) -> Id {
    while graph.op(value) == Op::Cast && graph.dtype(graph.sources(value)[0]).is_float() {
        value = graph.sources(value)[0];
    }
    value
}

/// The value under all casts and all factors that do not vary with the range, and those factors.
fn without_factors(graph: &Graph, mut value: Id, range: Id) -> (Id, Sources) {
    let mut factors = Sources::new();
    loop {
        value = without_casts(graph, value);
        match (graph.op(value), graph.sources(value)) {
            (Op::Mul, &[a, b]) if !graph.depends_on(a, range) || !graph.depends_on(b, range) => {
                let (varying, factor) = if graph.depends_on(a, range) { (a, b) } else { (b, a) };
                factors.push(factor);
                value = varying;
            }
            _ => return (value, factors),
        }
    }
}

/// The store with each load of a stage replaced by what the stage computes there.
fn written_out(graph: &mut Graph, store: Id) -> Option<Id> {
    let mut new = IdMap::<Id>::default();
    for id in graph.postorder(store) {
        let sources: Sources = graph.sources(id).iter().map(|source| new[source]).collect();
        let node = if graph.op(id) == Op::Load && graph.op(graph.storage(sources[0])) == Op::Local {
            let (&[_, index], fill) = (&sources[..], *graph.sources(sources[0]).get(1)?) else { return None };
            let &[_, position, value] = graph.sources(graph.sources(fill)[0]) else { return None };
            match closed(graph, fill)[..] {
                [] if index == position => value,
                [own]
                    if own == position && graph.op(index) == Op::Range && count(graph, index) == count(graph, own) =>
                {
                    substitute(graph, value, &[(own, index)])?
                }
                _ => return None,
            }
        } else {
            graph.with_sources(id, &sources)
        };
        new.insert(id, node);
    }
    Some(new[&store])
}

/// Whether a reduction folds `value` in this way over a range like `key`, casts aside.
fn folds(graph: &mut Graph, reduce: Id, fold: Op, value: Id, key: Id) -> bool {
    let (&[term, range], true) =
        (graph.sources(reduce), graph.op(reduce) == Op::Reduce && graph.fold_op(reduce) == Some(fold))
    else {
        return false;
    };
    count(graph, range) == count(graph, key)
        && substitute(graph, term, &[(range, key)])
            .is_some_and(|term| without_casts(graph, term) == without_casts(graph, value))
}

/// The two factors that a reduction sums, as halves; the second is the one that varies with the range.
fn halves(graph: &Graph, reduce: Id, range: Id) -> Option<[Id; 2]> {
    let found =
        Contraction::of(graph, reduce).filter(|found| found.mask.is_none() && graph.dtype(reduce) == DType::F32)?;
    let mut factors = found.factors;
    factors.sort_by_key(|&factor| graph.depends_on(factor, range));
    factors[1] = narrow_source(graph, factors[1]).filter(|_| !graph.depends_on(factors[0], range))?;
    Some(factors)
}

impl Attention {
    pub fn keys(&self, graph: &Graph) -> u64 {
        points(graph, &[self.key])
    }

    pub fn of(graph: &mut Graph, nest: &Launch) -> Option<Self> {
        let (store, &column) = (written_out(graph, nest.store)?, nest.ranges.last()?);
        let sum = outer_reductions(graph, store).into_iter().find(|&reduce| graph.depends_on(reduce, column))?;
        let ([weight, value], &[_, key]) = (halves(graph, sum, column)?, graph.sources(sum)) else { return None };
        let (power, factors) = without_factors(graph, weight, key);
        let (difference, slopes) =
            without_factors(graph, *graph.sources(power).first().filter(|_| graph.op(power) == Op::Exp2)?, key);
        let slope = slopes
            .iter()
            .map(|&slope| graph.const_float(slope))
            .product::<Option<f64>>()
            .filter(|slope| (1e-6..1e6).contains(slope))?;
        let (Op::Sub, &[score, maximum]) = (graph.op(difference), graph.sources(difference)) else { return None };
        let &[dot] = &outer_reductions(graph, score)[..] else { return None };
        let [query, keys] = halves(graph, dot, key)?;
        let operands = [narrow_source(graph, query)?, keys, value];
        let (mut maxima, mut totals) = (Sources::new(), Sources::new());
        for reduce in factors.iter().chain([&store]).flat_map(|&root| outer_reductions(graph, root)).collect::<Vec<_>>()
        {
            match reduce {
                _ if reduce == sum => {}
                _ if folds(graph, reduce, Op::Max, score, key) => maxima.push(reduce),
                _ if folds(graph, reduce, Op::Add, power, key) => totals.push(reduce),
                _ => return None,
            }
        }
        let (batch, queries): (Sources, Sources) =
            nest.rows.iter().copied().partition(|&row| graph.depends_on(keys, row) || graph.depends_on(value, row));
        let is_apart = !queries.is_empty() && nest.ranges.iter().all(|&column| !graph.depends_on(weight, column));
        let is_sound = is_apart
            && closed(graph, dot).iter().chain([&key]).all(|&range| is_uniform(graph, range))
            && graph.dtype(operands[0]) == graph.dtype(keys)
            && folds(graph, without_casts(graph, maximum), Op::Max, score, key);
        let depth = closed(graph, dot);
        is_sound.then_some(Self {
            store,
            sum,
            factors,
            maxima,
            totals,
            slope,
            score,
            dot,
            key,
            operands,
            queries,
            batch,
            depth,
        })
    }
}

/// A side of a panel that holds this many halves.
pub(super) fn padded(points: u64) -> u64 {
    points.next_power_of_two().max(LINE / 2)
}

/// The conditions on indices without which a score is minus infinity, whether a mask chooses that or adds it.
fn mask(graph: &mut Graph, score: Id, depth: u32) -> Sources {
    let score = without_casts(graph, score);
    let is_positive = |id: Id| graph.const_float(id).is_some_and(|scale| scale > 0.0);
    let parts = match (graph.op(score), graph.sources(score)) {
        (Op::Add, &[a, b]) => vec![a, b],
        (Op::Mul, &[a, b]) if is_positive(a) || is_positive(b) => vec![a, b],
        _ => Vec::new(),
    };
    let mut found = Masked::of(graph, score, Op::Max).conditions;
    found.extend(parts.into_iter().filter(|_| depth > 0).flat_map(|part| mask(graph, part, depth - 1)));
    found
}

impl Group<'_, '_> {
    /// The first block of keys that the mask leaves to a block of queries, and the number of such blocks.
    fn unmasked_steps(&mut self, found: &Attention, block: Id, tiling: Tiling, steps: Id) -> (Id, Id) {
        let (mut first, mut end) = (self.number(0), steps);
        let (&[query], key) = (&found.queries[..], found.key) else { return (first, end) };
        for test in mask(self.graph(), found.score, 3) {
            let graph = self.graph();
            let (Op::Lt, &[a, b]) = (graph.op(test), graph.sources(test)) else { continue };
            let sides = Linear::widened(graph, a).zip(Linear::widened(graph, b));
            // A score counts where this is not negative.
            let Some(slack) = sides.and_then(|(a, b)| b.plus(&a, -1)?.offset(-1)) else { continue };
            let (rise, fall, rest) =
                (slack.coefficient(query), slack.coefficient(key), slack.without(query).without(key));
            let is_uniform = rest.terms.iter().all(|&(term, _)| graph.op(term) == Op::Var);
            if !is_uniform || fall.abs() != 1 || rise.abs() > 1 << 16 || !rest.fits(graph, DType::I32) {
                continue;
            }
            let rows = tiling.rows as i64;
            let most =
                rest.plus(&Linear::term(block), rise * rows).and_then(|most| most.offset(rise.max(0) * (rows - 1)));
            let Some(edge) = most.and_then(|most| most.times(-fall)).map(|edge| edge.index(graph)) else { continue };
            let step = self.by(Op::FloorDiv, edge, tiling.columns);
            if fall > 0 {
                first = self.apply(Op::Max, first, step);
            } else {
                let past = self.by(Op::Add, step, 1);
                end = minimum(self.graph(), end, past);
            }
        }
        if end == steps && self.read().const_int(first) == Some(0) {
            return (first, end);
        }
        let count = self.apply(Op::Sub, end, first);
        (first, self.by(Op::Max, count, 0))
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

    fn power(&mut self, score: Id, shift: Id, slope: f64) -> Id {
        let (difference, graph) = (self.apply(Op::Sub, score, shift), self.graph());
        let slope = graph.float(graph.dtype(score), slope);
        let exponent = graph.apply(Op::Mul, &[difference, slope]);
        graph.apply(Op::Exp2, &[exponent])
    }

    pub fn flash_attention(&mut self, nest: &Launch, tiling: Tiling) -> Result<Id> {
        let found = Attention::of(self.graph(), nest)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "the nest is no softmax between two products of halves"))?;
        let Attention { operands, key, slope, .. } = found;
        let are_listed = operands.iter().all(|&operand| self.scheduler.target().multiplies(self.read().dtype(operand)));
        ensure!(are_listed, Schedule, "the matrix units do not take these halves");
        let (width, keys) = (padded(points(self.read(), &nest.ranges)), tiling.columns);
        ensure!(
            points(self.read(), &found.depth) <= tiling.depth && width <= 256,
            Schedule,
            "a query or a value does not fit the tile"
        );
        let shapes: [(&[Id], &[Id], _); 3] = [
            (&found.queries, &found.depth, [tiling.rows, tiling.depth]),
            (&[key], &found.depth, [keys, tiling.depth]),
            (&nest.ranges, &[key], [width, keys]),
        ];
        let (batches, queries, zero) = (Space::new(&found.batch, 1), Space::new(&found.queries, 1), self.number(0));
        let totals = [&batches, &queries, &Space::new(&[key], 1)].map(|space| self.runs(space));
        let (blocks, steps) = (self.rounded_up(totals[1], tiling.rows), self.rounded_up(totals[2], keys));
        let key_count = totals[2];
        let (batch, mut block) = (self.launch(totals[0]), self.launch(blocks));
        if self.unmasked_steps(&found, block, tiling, steps).1 != steps {
            // Under a causal mask the last queries take longest, so they start first.
            let next = self.by(Op::Add, block, 1);
            block = self.apply(Op::Sub, blocks, next);
        }
        let (first_step, steps) = self.unmasked_steps(&found, block, tiling, steps);
        let (batch, mut panels) = (self.locate(&batches, batch, None), Vec::new());
        for (value, (own, depth, sides)) in operands.into_iter().zip(shapes) {
            let factor = Factor::new(self.read(), value, own, depth);
            let factor = if factor.lanes == 1 { self.packed(&factor, &found.batch)? } else { factor };
            panels.push(self.panel(factor, sides, true)?);
        }
        let source = |first: Id, moves_across: bool| Source { first, batch: batch.clone(), moves_across };
        let query_memory = self.filled(&panels[0], &source(block, false), zero, false)?;
        let [score_tile, result_tile] = [keys, width].map(|columns| self.fragments([tiling.rows, columns]));
        let rows = DType::F32.with_lanes(score_tile.rows().into_iter().max().unwrap_or(0) + 1);
        let query_at = |group: &mut Self, row: Id| {
            let row = group.sum(&[(block, tiling.rows), (row, 1)], 0);
            group.locate(&queries, row, None).and(&batch)
        };
        let lowest = scalar::identity(Op::Max, DType::F32.scalar());
        let maxima = self.keep(|group, _| group.graph().constant(rows, lowest));
        let ((totals, no_totals), (results, no_results)) =
            (self.zeros(DType::F32, rows.lanes().into()), self.zeros(DType::F32, result_tile.slots));
        let started = [self.read().sources(maxima)[1], no_totals, no_results];
        let step = self.range_to(steps, AxisKind::Serial);
        let steps = {
            let group = &mut *self;
            let [maxima, totals, results] =
                [maxima, totals, results].map(|memory| group.after(memory, &[&started[..], &[step]].concat()));
            group.scope.push(step);
            let at = if first_step == zero { step } else { group.apply(Op::Add, first_step, step) };
            let [keys, values] = [1, 2].map(|panel| group.filled(&panels[panel], &source(zero, panel == 1), at, false));
            let [queries, keys, values] = [(0, query_memory), (1, keys?), (2, values?)]
                .map(|(panel, memory)| group.factor_tile(&panels[panel], memory));
            let [dots, scores] = [(); 2].map(|()| group.registers(DType::F32, score_tile.slots));
            let weights = group.registers(group.read().dtype(operands[2]), score_tile.slots);
            let dot_tile = group.fragment_tile(dots, &score_tile);
            let first_product = group.multiply([dot_tile, queries, keys], false);
            let dots = group.after(dots, &[first_product]);
            let scored = group.over_results(
                &score_tile,
                &[key],
                at,
                |group, Fragment { item, index, row, point: column, .. }| {
                    let (dot, point) = (group.own_element(dots, item, index), query_at(group, row).and(&column));
                    let score = group.graph().replace(found.score, &[(found.dot, dot)]);
                    let score = group.at(score, &point)?;
                    let score = group.graph().cast(score, DType::F32);
                    let score = group.or_else(score, &column.inside, lowest);
                    let scores = group.of_item(scores, item);
                    Ok(group.store(scores, index, score, &[]))
                },
            )?;
            let scores = group.after(scores, &[scored]);
            let greatest = group.keep(|group, item| {
                let own = group.own(scores, item);
                group.by_row(own, &score_tile, Op::Max)
            });
            let (greatest, item) = (group.butterfly(greatest, Op::Max, score_tile.row_mates()), group.item());
            group.scope.pop();
            let [greatest, earlier, scores, total, sums] =
                [greatest, maxima, scores, totals, results].map(|memory| group.own(memory, item));
            let (greatest, nothing) = (group.apply(Op::Max, earlier, greatest), group.graph().constant(rows, lowest));
            // While all scores of a row are minus infinity, their weights must still be zeros.
            let has_score = group.apply(Op::Ne, greatest, nothing);
            let shift = group.or_else(greatest, &[has_score], 0);
            let (decay, shifts) = (group.power(earlier, shift, slope), group.graph().pick(shift, score_tile.rows()));
            let (powers, decays) = (group.power(scores, shifts, slope), group.graph().pick(decay, result_tile.rows()));
            let (total, added) = (group.apply(Op::Mul, total, decay), group.by_row(powers, &score_tile, Op::Add));
            let half = group.read().dtype(weights);
            let updates = [
                (maxima, greatest),
                (totals, group.apply(Op::Add, total, added)),
                (results, group.apply(Op::Mul, sums, decays)),
                (weights, group.graph().cast(powers, half)),
            ];
            let stores = updates.map(|(memory, value)| group.set_own(memory, item, value));
            let updated = group.end(&stores, &[item]);
            let [weights, results] = [weights, results].map(|memory| group.after(memory, &[updated]));
            let tiles = [group.fragment_tile(results, &result_tile), group.fragment_tile(weights, &score_tile), values];
            let second_product = group.multiply(tiles, true);
            group.end(&[first_product, second_product], &[step])
        };
        let [maxima, totals, results] =
            [maxima, totals, results].map(|memory| self.after(memory, &[&started[..], &[steps]].concat()));
        let totals = self.butterfly(totals, Op::Add, score_tile.row_mates());
        let phase = self.over_results(
            &result_tile,
            &nest.ranges,
            zero,
            |group, Fragment { item, index, row, row_index, point: column, .. }| {
                let mut known = Vec::new();
                for (reductions, memory) in [(&found.maxima, maxima), (&found.totals, totals)] {
                    let (value, graph) = (group.own_element(memory, item, row_index), group.graph());
                    known.extend(reductions.iter().map(|&reduce| (reduce, graph.cast(value, graph.dtype(reduce)))));
                }
                let (sum, graph) = (group.own_element(results, item, index), group.graph());
                let scaled = found.factors.iter().fold(sum, |scaled, &factor| {
                    let factor = graph.replace(factor, &known);
                    let factor = graph.cast(factor, DType::F32);
                    graph.apply(Op::Mul, &[scaled, factor])
                });
                // A sum of nothing is 0, whatever the factors that have left it are.
                let has_keys = group.apply(Op::Lt, zero, key_count);
                known.push((found.sum, group.or_else(scaled, &[has_keys], 0)));
                let point = query_at(group, row).and(&column);
                group.store_at(found.store, &point, &known)
            },
        )?;
        Ok(self.finish(phase))
    }
}
