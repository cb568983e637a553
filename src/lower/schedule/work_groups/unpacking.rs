//! A left factor that the items compute in the registers that tensor cores read, as for quantised weights.
//!
//! An item's elements of a row of fragments are pairs that lie far apart. A sum may take its terms in any order, so each
//! item computes runs of the depth instead, and a copy of the other factor has its depth in the order that results.

use super::group::{Group, Space};
use super::matrix::Fragments;
use super::panels::{CHUNK, Factor, Panel, Source, is_consecutive};
use super::plan::Tiling;
use super::tiles::{Matmul, Tile};
use crate::error::{Result, ensure};
use crate::lower::analysis::{extent, fixed_count, loads_under, points};
use crate::lower::loops::row_major;
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// The steps from which it pays to take weights through shared memory.
const FEWEST_STEPS: u64 = 16;

/// What each bit of a position in a step adds to its column among the fragments: first those within an item's run, then
/// those of the items that share a row, then the rest.
fn order(fragments: &Fragments) -> Vec<u32> {
    let [own, shared] = fragments.columns();
    let (run, rest) = own.split_at((CHUNK.ilog2() as usize).min(own.len()));
    [run, &shared, rest].concat()
}

/// The loads of a factor, such as its bytes and their scales, of which a step of this depth reads whole words in each row.
/// Each is given as a factor, with its elements in a step. Through a panel they can be fetched steps ahead.
pub(super) fn stored_factors(
    graph: &Graph,
    Factor { value, width, depth, .. }: &Factor,
    step: u64,
) -> Vec<(Factor, u64)> {
    let as_factor = |load: Id| {
        let own: Sources = depth.iter().copied().filter(|&range| graph.depends_on(load, range)).collect();
        // A step must have all the terms that each of its elements goes into.
        let first_shared = depth.iter().position(|range| !own.contains(range)).unwrap_or(depth.len());
        let (length, bytes) =
            (step * points(graph, &own) / points(graph, depth).max(1), graph.dtype(load).bytes() as u64);
        let lanes = length.min(CHUNK / bytes);
        let fits = points(graph, depth) >= FEWEST_STEPS * step
            && depth.iter().all(|&range| fixed_count(graph, range).is_some())
            && (step.is_multiple_of(points(graph, &depth[first_shared..])) && lanes * bytes >= 4)
            && (width.iter().any(|&range| graph.depends_on(load, range)) && loads_under(graph, load).count() == 1)
            && is_consecutive(graph, load, *own.last()?, lanes);
        fits.then(|| (Factor { is_k_major: true, lanes, ..Factor::new(graph, load, width, &own) }, length))
    };
    loads_under(graph, *value).filter_map(as_factor).collect()
}

impl Group<'_, '_> {
    /// Opens the loop over the tiles.
    pub fn start_unpacking(&mut self, found: &Matmul, values: [Id; 2], tiling: Tiling) -> Result<Tile> {
        let [left, right] = [0, 1].map(|side| Factor::new(self.read(), values[side], &found.sides[side], &found.depth));
        let fits = self.read().dtype(values[0]).bytes() == 2 && tiling.depth >= 4 * CHUNK;
        ensure!(fits, Schedule, "only halves are unpacked, {} or more at a step", 4 * CHUNK);
        let order = order(&self.fragments([tiling.rows, 4 * CHUNK]));
        let right = self.packed(&right, &found.batch, &order)?;
        self.open_tile(found, [Factor { is_k_major: true, ..left }, right], tiling, true)
    }

    /// Opens the loop along the depth, and returns its range and the factors of each step.
    pub fn unpacking_steps(&mut self, tile: &Tile) -> Result<(Id, [Id; 2])> {
        let step = self.range_to(tile.steps, AxisKind::Serial);
        self.scope.push(step);
        let [left, right] = tile.place.position.map(|own| Source::new([own, step], &tile.place.batch));
        let (panel, mut stored) = (self.filled(&tile.panels[1], &right, false)?, Vec::new());
        for (factor, length) in stored_factors(self.read(), &tile.panels[0].factor, tile.panels[0].depth) {
            let own = self.panel(factor, [tile.panels[0].width, length], false)?;
            stored.push((self.filled(&own, &left, false)?, own));
        }
        let factors = [self.unpacked(tile, step, &stored)?, self.factor_tile(&tile.panels[1], panel)];
        self.scope.pop();
        Ok((step, factors))
    }

    /// `stored` has the memory and the panel of each load that comes through one.
    fn unpacked(&mut self, tile: &Tile, step: Id, stored: &[(Id, Panel)]) -> Result<Id> {
        let (panel, factor) = (&tile.panels[0], &tile.panels[0].factor);
        let (fragments, space) =
            (self.fragments([panel.width, panel.depth]), Space::widest(self.read(), &factor.depth, CHUNK));
        let (order, [own_rows, item_rows], [_, shared]) =
            (order(&fragments), fragments.row_bases(), fragments.columns());
        // What each bit of a number adds to a position in the step.
        let deep = |column: u32| order.iter().position(|&base| base == column).map_or(0, |bit| 1u32 << bit);
        let own: Vec<u32> = order.iter().filter(|base| !shared.contains(base)).map(|&base| deep(base)).collect();
        let of_items: Vec<u32> = fragments.item_columns().into_iter().map(deep).collect();
        let (length, in_order) = (1 << own.len(), self.registers(self.read().dtype(factor.value), fragments.slots));
        let (item, row) = (self.item(), self.range(fragments.slots / length, AxisKind::Unroll));
        let (run, lane) =
            (self.range(length / space.lanes, AxisKind::Unroll), self.range(space.lanes, AxisKind::Vector));
        let in_runs = |bases: &[u32]| bases.iter().map(|base| base / space.lanes as u32).collect::<Vec<u32>>();
        let across = self.graph().flipped(&[(item, &item_rows), (row, &own_rows)]);
        let along =
            self.graph().flipped(&[(item, &in_runs(&of_items)), (run, &in_runs(&own[space.lanes.ilog2() as usize..]))]);
        let from_panel = |(memory, own): &(Id, Panel)| {
            let digits: Vec<(Id, u64)> =
                own.factor.depth.iter().map(|&range| (range, extent(self.read(), range))).collect();
            let deep = row_major(self.graph(), &digits);
            let deep = self.by(Op::FloorMod, deep, own.depth);
            let index = self.panel_index(own, across, deep);
            (own.factor.value, self.load(*memory, index, 1))
        };
        let loads: Vec<(Id, Id)> = stored.iter().map(from_panel).collect();
        let value = self.graph().replace(factor.value, &loads);
        let across = self.sum(&[(tile.place.position[0], panel.width), (across, 1)], 0);
        let along = self.sum(&[(step, panel.depth / space.lanes), (along, 1)], 0);
        let (across, along) =
            (self.locate(&Space::new(&factor.width, 1), across, None), self.locate(&space, along, Some(lane)));
        let value = self.at(value, &across.and(&along).and(&tile.place.batch))?;
        let value = self.or_else(value, &along.inside, 0);
        let (memory, index) =
            (self.of_item(in_order, item), self.sum(&[(row, length), (run, space.lanes), (lane, 1)], 0));
        let store = self.store(memory, index, value, &[]);
        let fill = self.end(&[store], &[item, row, run, lane]);
        let (in_order, places) = (self.after(in_order, &[fill]), fragments.rows().into_iter().zip(fragments.places(1)));
        let slots = places.map(|(row, column)| row * length as u16 + column);
        let registers = self.keep(|group, item| {
            let own = group.own(in_order, item);
            group.graph().pick(own, slots)
        });
        Ok(self.fragment_tile(registers, &fragments))
    }
}
