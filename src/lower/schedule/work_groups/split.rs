//! `f32` products on tensor cores, as products of three `bf16` parts that add up to each factor exactly.
//!
//! Tensor cores round their sums toward zero. So at each step along the depth the lesser products start from nothing, as
//! do those of the leading parts, and each of the two is added to the totals in `f32`. Factors are scaled up, so that
//! subnormals have exact parts too. An item whose totals are not all finite, through that or through its factors,
//! computes its results as they are written.

use super::Launch;
use super::group::{Group, Space};
use super::matrix::{Fragment, Fragments};
use super::panels::{Factor, Panel};
use super::plan::{Moves, Tiling};
use super::tiles::{Matmul, Tile, no_contraction};
use crate::error::{Result, ensure};
use crate::lower::Target;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, Sources};

pub(super) const PARTS: u64 = 3;
/// The parts of the left and the right factor in each batch of products. Three more are below `f32`'s last digit.
const BATCHES: [&[[usize; 2]]; 2] = [&[[2, 0], [0, 2], [1, 1], [1, 0], [0, 1]], &[[0, 0]]];
/// What makes every part of the least subnormal a normal number.
const SCALE: f64 = (1 << 24) as f64;

pub(super) fn can_split(graph: &Graph, found: &Matmul, target: &Target) -> bool {
    let are_singles = found.factors.iter().chain([&found.reduce]).all(|&id| graph.dtype(id) == DType::F32);
    are_singles && target.multiplies(DType::BF16)
}

/// Part number `part` of a scaled value.
pub(super) fn part_of(graph: &mut Graph, value: Id, part: Id) -> Id {
    let scale = graph.float(DType::F32, SCALE);
    let mut rest = graph.apply(Op::Mul, &[value, scale]);
    for earlier in 0..PARTS as i64 - 1 {
        let (rounded, earlier) = (graph.cast(rest, DType::BF16), graph.index(earlier));
        let (rounded, is_later) = (graph.cast(rounded, DType::F32), graph.apply(Op::Lt, &[earlier, part]));
        let less = graph.apply(Op::Sub, &[rest, rounded]);
        rest = graph.apply(Op::Where, &[is_later, less, rest]);
    }
    graph.cast(rest, DType::BF16)
}

impl Group<'_, '_> {
    /// The parts of a factor, in a copy whose lines run the way that the factor's do.
    fn parts(&mut self, found: &Matmul, side: usize, width: u64) -> Result<Vec<Factor>> {
        let part = self.range(PARTS, AxisKind::Loop);
        let whole = Factor::new(self.read(), found.factors[side], &found.sides[side], &found.depth);
        let whole = Factor { part: Some(part), ..whole };
        let copy = match self.windowed(&whole, found.reduce) {
            Some(window) => window?,
            None if whole.is_k_major || width < 64 => self.packed(&whole, &found.batch, &[])?,
            None => self.packed(&whole.transposed(), &found.batch, &[])?.transposed(),
        };
        let one = |number: u64| {
            let number = self.number(number);
            let value = self.graph().replace(copy.value, &[(part, number)]);
            Factor::new(self.read(), value, &copy.width, &copy.depth)
        };
        Ok((0..PARTS).map(one).collect())
    }

    pub fn tile_in_parts(&mut self, nest: &Launch, tiling: Tiling, moves: Moves) -> Result<Id> {
        let found = Matmul::of(self.scheduler, nest).ok_or_else(no_contraction)?;
        ensure!(can_split(self.read(), &found, self.scheduler.target()), Schedule, "only products of f32 are split");
        tiling.check()?;
        let widths = [tiling.rows, tiling.columns];
        let parts = [self.parts(&found, 0, widths[0])?, self.parts(&found, 1, widths[1])?];
        let tile = self.open_tile(&found, [0, 1].map(|side| parts[side][0].clone()), tiling, true)?;
        let later = (1..PARTS as usize).flat_map(|part| [(part, 0), (part, 1)]);
        let panel = |(part, side): (usize, usize)| {
            Ok((self.panel(parts[side][part].clone(), [widths[side], tiling.depth], true)?, side))
        };
        let others: Vec<(Panel, usize)> = later.map(panel).collect::<Result<_>>()?;
        let panels: Vec<&Panel> = tile.panels.iter().chain(others.iter().map(|(panel, _)| panel)).collect();
        let as_boxes = if tiling.stages > 0 { self.suits_boxes(&panels, tiling.stages) } else { moves.as_boxes };

        let fragments = self.fragments(widths);
        let (totals, cleared) = self.zeros(DType::F32, fragments.slots);
        let (step, memories) = self.start_steps(&tile, &others, as_boxes)?;
        let factors: Sources = panels.iter().zip(memories).map(|(panel, own)| self.factor_tile(panel, own)).collect();
        let (sums, mut statements) = (self.registers(DType::F32, fragments.slots), Sources::new());
        for batch in BATCHES {
            let earlier: Sources = [cleared, step].into_iter().chain(statements.last().copied()).collect();
            let [total, free] = [totals, sums].map(|memory| self.after(memory, &earlier));
            let results = self.fragment_tile(free, &fragments);
            let product = |(number, &[left, right]): (usize, &[usize; 2])| {
                self.multiply([results, factors[2 * left], factors[2 * right + 1]], number > 0)
            };
            let products: Sources = batch.iter().enumerate().map(product).collect();
            let products = self.graph().apply(Op::Group, &products);
            let made = self.after(sums, &[products]);
            statements.extend([products, self.add_unscaled(total, made)]);
        }
        let steps = self.end(&statements, &[step]);
        let totals = self.after(totals, &[cleared, steps]);
        self.store_or_redo(nest, &found, &tile, &fragments, totals)
    }

    /// The phase that adds sums of scaled products to the totals.
    fn add_unscaled(&mut self, totals: Id, sums: Id) -> Id {
        let item = self.item();
        let [sum, total] = [sums, totals].map(|memory| self.own(memory, item));
        let dtype = self.read().dtype(sum);
        let unscale = self.graph().float(dtype, 1.0 / SCALE / SCALE);
        let total = self.graph().apply(Op::Fma, &[sum, unscale, total]);
        let store = self.set_own(totals, item, total);
        self.end(&[store], &[item])
    }

    fn store_or_redo(
        &mut self,
        nest: &Launch,
        found: &Matmul,
        tile: &Tile,
        fragments: &Fragments,
        totals: Id,
    ) -> Result<Id> {
        let zeros = self.keep(|group, item| {
            let own = group.own(totals, item);
            let zero_unless_special = group.apply(Op::Sub, own, own);
            group.graph().apply_with(Op::Across, &[zero_unless_special], Arg::Fold(Op::Add))
        });
        let test = |group: &mut Self, op: Op, item: Id| {
            let own = group.own(zeros, item);
            group.apply(op, own, own)
        };
        let place = |group: &mut Self, fragment: &Fragment| {
            let row = group.sum(&[(tile.place.position[0], tile.panels[0].width), (fragment.row, 1)], 0);
            group.locate(&Space::new(&found.sides[0], 1), row, None).and(&fragment.point).and(&tile.place.batch)
        };
        let stored = self.over_results(fragments, &found.sides[1], tile.place.position[1], |group, fragment| {
            let (mut point, total) =
                (place(group, &fragment), group.own_element(totals, fragment.item, fragment.index));
            point.inside.push(test(group, Op::Eq, fragment.item));
            group.store_at(nest.store, &point, &[(found.reduce, total)])
        })?;
        let runs = |group: &mut Self, item: Id, count: u64| {
            let sources = [test(group, Op::Ne, item), group.number(count), group.number(0)];
            let count = group.graph().apply(Op::Where, &sources);
            group.range_to(count, AxisKind::Loop)
        };
        let redone = self.over_runs(fragments, &found.sides[1], tile.place.position[1], runs, |group, fragment| {
            let point = place(group, &fragment);
            group.store_at(nest.store, &point, &[])
        })?;
        let both = self.graph().apply(Op::Group, &[stored, redone]);
        Ok(self.finish(both))
    }
}
