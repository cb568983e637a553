//! A fold over the results of short products, on tensor cores. Those results stay in registers, a block of keys at a time.

use super::Launch;
use super::group::Group;
use super::matrix::Fragment;
use super::panels::{Panel, Source};
use super::plan::{Keys, Tiling};
use super::sweep::{Sweep, padded};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{Chain, closed, outer_reductions, points};
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources, scalar};

pub(super) fn chain_of(graph: &Graph, nest: &Launch) -> Option<Chain> {
    outer_reductions(graph, nest.store).into_iter().find_map(|reduce| Chain::of(graph, reduce, &nest.ranges))
}

impl Group<'_, '_> {
    /// The panels of each dot product's query, and those that change with the step: each one's key, and then the value,
    /// unless that is one of the keys.
    fn chain_panels(&mut self, found: &Chain, sweep: &Sweep, as_boxes: bool) -> Result<[Vec<Panel>; 2]> {
        let (Tiling { rows, columns, .. }, mut panels) = (sweep.tiling, [Vec::new(), Vec::new()]);
        for dot in &found.dots {
            let depth = closed(self.read(), dot.reduce);
            let length = padded(points(self.read(), &depth));
            let [query, key] = dot.operands;
            panels[0].push(self.swept_panel(sweep, query, [&found.queries, &depth], [rows, length], false)?);
            panels[1].push(self.swept_panel(sweep, key, [&found.keys, &depth], [columns, length], as_boxes)?);
        }
        if let Some(value) = found.value.filter(|_| found.key_that_is_value(self.graph()).is_none()) {
            let width = padded(points(self.read(), &found.width));
            panels[1].push(self.swept_panel(sweep, value, [&found.width, &found.keys], [width, columns], as_boxes)?);
        }
        Ok(panels)
    }

    pub fn chain(&mut self, nest: &Launch, tiling: Tiling, Keys { as_boxes, parts, lags }: Keys) -> Result<Id> {
        let found = chain_of(self.read(), nest)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "the nest has no fold over short products of halves"))?;
        let mut halves = found.dots.iter().map(|dot| dot.operands[0]).chain(found.value);
        let are_listed = halves.all(|half| self.scheduler.target().multiplies(self.read().dtype(half)));
        ensure!(
            are_listed && parts == 1 && !lags,
            Schedule,
            "the matrix units do not take these halves, or their keys in parts or lagging"
        );
        let (edges, width) = (found.edges(self.graph()), padded(points(self.read(), &found.width)));
        let own_value = found.value.filter(|_| found.key_that_is_value(self.graph()).is_none());
        let swept: Sources = found.dots.iter().map(|dot| dot.operands[1]).chain(own_value).collect();
        let (sweep, [first, steps]) =
            self.open_sweep([&found.batch, &found.queries, &found.keys], edges, tiling, &swept)?;
        let ([queries, others], zero) = (self.chain_panels(&found, &sweep, as_boxes)?, self.number(0));
        let source = |blocks: [Id; 2]| Source::new(blocks, &sweep.batch);
        let filled = queries.iter().map(|panel| self.filled(panel, &source([sweep.number, zero]), false));
        let filled: Sources = filled.collect::<Result<_>>()?;

        // With values an item has a tile's share of the results, and otherwise one for each of its rows.
        let results = self.fragments([tiling.rows, if found.value.is_some() { width } else { 8 }]);
        let lanes = if found.value.is_some() { results.slots as u16 } else { results.own_rows() };
        let nothing = scalar::identity(found.fold, DType::F32.scalar());
        let totals = self.keep(|group, _| group.graph().constant(DType::F32.with_lanes(lanes), nothing));
        let (started, step) = (self.read().sources(totals)[1], self.range_to(steps, AxisKind::Serial));
        let so_far = self.after(totals, &[started, step]);
        self.scope.push(step);
        let at = self.apply(Op::Add, first, step);
        let blocks = queries.iter().map(|_| [at, zero]).chain([[zero, at]]);
        let sources: Vec<_> = others.iter().zip(blocks.map(source)).collect();
        let memories = self.all_filled(&sources, as_boxes)?;
        let mut tiles: Sources =
            others.iter().zip(&memories).map(|(panel, &own)| self.factor_tile(panel, own)).collect();
        if let Some(at) = found.key_that_is_value(self.graph()) {
            tiles.push(self.factor_tile(&others[at].clone().transposed(), memories[at]));
        }
        // These loads are under way while the products run.
        let (mut dots, mut statements, mut products) = (Vec::new(), Sources::new(), Sources::new());
        for load in found.loads_along_keys(self.read()) {
            let registers = self.along_keys(&sweep, at, load)?;
            dots.push((load, registers));
            statements.push(self.read().sources(registers)[1]);
        }
        for (at, dot) in found.dots.iter().enumerate() {
            let registers = self.registers(DType::F32, sweep.scores.slots);
            let own =
                [self.fragment_tile(registers, &sweep.scores), self.factor_tile(&queries[at], filled[at]), tiles[at]];
            products.push(self.multiply(own, false));
            dots.push((dot.reduce, registers));
        }
        let products = self.together(&products);
        dots[statements.len()..].iter_mut().for_each(|(_, registers)| *registers = self.after(*registers, &[products]));
        let dtype = found.value.map_or(DType::F32, |value| self.read().dtype(value));
        let terms = self.registers(dtype, sweep.scores.slots);
        let terms = self.map_scores(&sweep, at, &dots, (found.term, found.fold), terms)?;
        let folded = if found.value.is_some() {
            let own =
                [self.fragment_tile(so_far, &results), self.fragment_tile(terms, &sweep.scores), tiles[queries.len()]];
            self.multiply(own, true)
        } else {
            let item = self.item();
            let [terms, total] = [terms, so_far].map(|memory| self.own(memory, item));
            let added = self.by_row(terms, &sweep.scores, found.fold);
            let total = self.apply(found.fold, total, added);
            let store = self.set_own(so_far, item, total);
            self.end(&[store], &[item])
        };
        self.scope.pop();

        statements.extend([products, folded]);
        let steps = self.end(&statements, &[step]);
        let totals = self.after(totals, &[started, steps]);
        let totals =
            self.butterfly(totals, found.fold, if found.value.is_some() { 0 } else { sweep.scores.row_mates() });
        let place = |group: &mut Self, own: &Fragment| group.query_at(&sweep, own.row).and(&own.point);
        let phase = self.store_results(nest.store, (&results, &found.width, zero), place, |group, fragment| {
            let &Fragment { item, index, row_index, .. } = fragment;
            let total = group.own_element(totals, item, if found.value.is_some() { index } else { row_index });
            let dtype = group.read().dtype(found.reduce);
            vec![(found.reduce, group.graph().cast(total, dtype))]
        })?;
        Ok(self.finish(phase))
    }
}
