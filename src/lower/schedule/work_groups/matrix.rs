//! Tiles on tensor cores, in the layouts of the target's [`MatrixUnit`].

use super::super::Scheduler;
use super::group::{Group, Point, Space};
use super::panels::{CHUNK, Panel};
use super::plan::{Moves, Tiling};
use super::tiles::{Matmul, Place, no_contraction};
use super::{Launch, MatrixUnit};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{is_update, points};
use crate::uop::scalar::TF32_BITS;
use crate::uop::{AxisKind, DType, Id, Layout, Op, Sources};

/// The shared memory that is left for the box engine's own barriers.
const ENGINE_BYTES: u64 = 128;

/// One of an item's results.
pub(super) struct Fragment {
    pub item: Id,
    /// Its index among the item's results, and that of its row among the item's rows.
    pub index: Id,
    pub row_index: Id,
    /// Its place in the tile.
    pub row: Id,
    pub column: Id,
    /// Its point among the ranges of the columns.
    pub point: Point,
}

/// How a tile of results is spread over registers, seen from an item.
pub(super) struct Fragments {
    pub layout: Layout,
    /// The registers of each item.
    pub slots: u64,
    items: u64,
}

impl Fragments {
    pub fn new(layout: Layout, items: u64) -> Self {
        Self { slots: layout.span() / items, layout, items }
    }

    /// The first of those registers, which hold results.
    pub fn used(&self) -> u64 {
        self.slots * self.layout.sides()[1] / self.layout.whole_sides()[1]
    }

    /// What each bit of a number adds to the row (axis 0) or the column, if its 1 stands for position `first`.
    fn bases(&self, axis: usize, first: u64, count: u64) -> Vec<u32> {
        (0..count.ilog2()).map(|bit| self.layout.coordinates((first << bit) as u32)[axis] as u32).collect()
    }

    /// For each bit of a result's index, what it adds to the number of its row or column among the item's own.
    fn own_bits(&self, axis: usize) -> Vec<u32> {
        let mut bits = 0..;
        let own = |base: u32| if base > 0 { 1 << bits.next().unwrap_or(0) } else { 0 };
        self.bases(axis, 1, self.slots).into_iter().map(own).collect()
    }

    /// Whether its registers are those of several `part`s in a row, in each of which an item has pairs of columns.
    pub fn repeats(&self, part: &Self) -> bool {
        let more = (0..(self.slots / part.slots).max(1).ilog2()).map(|bit| (part.layout.sides()[1] as u32) << bit);
        let own = [part.bases(0, 1, part.slots), part.bases(1, 1, part.slots)];
        let is_alike = |axis: usize| {
            let bases = own[axis].iter().copied().chain(more.clone().map(|column| column * axis as u32));
            bases.eq(self.bases(axis, 1, self.slots))
                && self.bases(axis, self.slots, self.items) == part.bases(axis, part.slots, self.items)
        };
        own[1].first() == Some(&1) && is_alike(0) && is_alike(1)
    }

    /// The number of each result's row (axis 0) or column among the item's own.
    pub fn places(&self, axis: usize) -> Vec<u16> {
        let bases = Layout::new(&self.own_bits(axis), &[], &[]);
        (0..self.slots).map(|slot| bases.position(slot, 0) as u16).collect()
    }

    pub fn rows(&self) -> Vec<u16> {
        self.places(0)
    }

    /// The number of rows that an item has results of.
    pub fn own_rows(&self) -> u16 {
        self.rows().into_iter().max().unwrap_or(0) + 1
    }

    /// What the bits of a row's number among an item's rows add to its row in the tile, and those of the item's number.
    pub fn row_bases(&self) -> [Vec<u32>; 2] {
        [
            self.bases(0, 1, self.slots).into_iter().filter(|&row| row > 0).collect(),
            self.bases(0, self.slots, self.items),
        ]
    }

    /// What each bit of an item's number adds to its columns.
    pub fn item_columns(&self) -> Vec<u32> {
        self.bases(1, self.slots, self.items)
    }

    /// The bits in which an item's own columns differ, and those in which the items of a row do.
    pub fn columns(&self) -> [Vec<u32>; 2] {
        [self.bases(1, 1, self.slots), self.item_columns()].map(|all| all.into_iter().filter(|&bit| bit > 0).collect())
    }

    /// The bits in which the items that share a row differ.
    pub fn row_mates(&self) -> u64 {
        self.item_columns().into_iter().zip(0..).map(|(column, bit)| u64::from(column > 0) << bit).sum()
    }
}

impl<'s, 'a> Group<'s, 'a> {
    pub fn on_matrix_unit(scheduler: &'s mut Scheduler<'a>, tiling: Tiling) -> Result<Self> {
        Tiling { columns: tiling.columns.next_power_of_two(), ..tiling }.check()?;
        let Some(unit) = scheduler.target().matrix_unit() else { bail!(Schedule, "the target has no matrix units") };
        let (fits, items) = (unit.takes([tiling.rows, tiling.columns]), unit.items(tiling.rows));
        ensure!(fits, Schedule, "matrix units take 64 to 256 rows, up to 256 columns in sixteens, and 32768 results");
        Group::new(scheduler, items)
    }

    pub fn fragments(&self, sides: [u64; 2]) -> Fragments {
        let layout =
            self.scheduler.target().matrix_unit().map(|unit| MatrixUnit::fragments(unit, sides)).unwrap_or_default();
        Fragments::new(layout, self.items)
    }

    /// Registers as the results or the left factor of `tile.mma`.
    pub fn fragment_tile(&mut self, registers: Id, fragments: &Fragments) -> Id {
        let zero = self.number(0);
        self.graph().tile(registers, zero, fragments.layout.clone())
    }

    /// A phase over all fragments of a tile, which holds block `block` of the columns.
    pub fn over_results(
        &mut self,
        fragments: &Fragments,
        columns: &[Id],
        block: Id,
        statement: impl FnOnce(&mut Self, Fragment) -> Result<Id>,
    ) -> Result<Id> {
        self.over_runs(fragments, columns, block, |group, _, count| group.range(count, AxisKind::Unroll), statement)
    }

    /// The same, where `runs` makes the range over an item's runs of neighbouring results from the item and their count.
    pub fn over_runs(
        &mut self,
        fragments: &Fragments,
        columns: &[Id],
        block: Id,
        runs: impl FnOnce(&mut Self, Id, u64) -> Id,
        statement: impl FnOnce(&mut Self, Fragment) -> Result<Id>,
    ) -> Result<Id> {
        let (slots, own_columns) = (fragments.slots, fragments.bases(1, 1, fragments.slots));
        let neighbours = own_columns.iter().zip(0..).take_while(|&(&column, bit)| column == 1 << bit).count();
        let space = Space::widest(self.read(), columns, 1 << neighbours);
        let item = self.item();
        let run = runs(self, item, fragments.used() / space.lanes);
        let lane = self.range(space.lanes, AxisKind::Vector);
        let [row, first] = [0, 1].map(|axis| {
            let bases =
                [fragments.bases(axis, slots, self.items), fragments.bases(axis, space.lanes, slots / space.lanes)];
            self.graph().flipped(&[(item, &bases[0]), (run, &bases[1])])
        });
        let row_index = self.graph().flipped(&[(run, &fragments.own_bits(0)[space.lanes.ilog2() as usize..])]);
        let first_run = self.by(Op::FloorDiv, first, space.lanes);
        let position = self.sum(&[(block, fragments.layout.sides()[1] / space.lanes), (first_run, 1)], 0);
        let point = self.locate(&space, position, Some(lane));
        let (index, column) = (self.sum(&[(run, space.lanes), (lane, 1)], 0), self.sum(&[(first, 1), (lane, 1)], 0));
        let statement = statement(self, Fragment { item, index, row_index, row, column, point })?;
        Ok(self.end(&[statement], &[item, run, lane]))
    }

    /// A phase over a tile of a product's results. `statement` gets each one's point of the nest, and the value there of
    /// each node that has registers.
    pub fn over_tile(
        &mut self,
        found: &Matmul,
        place: &Place,
        fragments: &Fragments,
        registers: &[(Id, Id)],
        statement: impl FnOnce(&mut Self, &Fragment, &Point, &[(Id, Id)]) -> Result<Id>,
    ) -> Result<Id> {
        self.over_results(fragments, &found.sides[1], place.position[1], |group, fragment| {
            let known = group.own_elements(registers, &fragment);
            let point = group.point_in_tile(found, place, fragments, &fragment);
            statement(group, &fragment, &point, &known)
        })
    }

    /// The value at a fragment of each node that has registers.
    fn own_elements(&mut self, registers: &[(Id, Id)], fragment: &Fragment) -> Vec<(Id, Id)> {
        registers.iter().map(|&(node, own)| (node, self.own_element(own, fragment.item, fragment.index))).collect()
    }

    fn point_in_tile(&mut self, found: &Matmul, place: &Place, fragments: &Fragments, fragment: &Fragment) -> Point {
        let own_first = self.by(Op::Mul, place.position[0], fragments.layout.sides()[0]);
        let first = self.no_later(own_first, place.last_row);
        let row = self.apply(Op::Add, fragment.row, first);
        let mut point = self.locate(&Space::new(&found.sides[0], 1), row, None).and(&fragment.point).and(&place.batch);
        if place.last_row.is_some() {
            let before = self.graph().apply_int(Op::Add, own_first, -1);
            point.inside.push(self.apply(Op::Lt, before, row));
        }
        point
    }

    /// One of an item's elements of a local in registers.
    pub fn own_element(&mut self, registers: Id, item: Id, index: Id) -> Id {
        let own = self.of_item(registers, item);
        self.load(own, index, 1)
    }

    /// The nearest TF32. Matrix units would round toward zero, and so shrink every sum.
    pub fn rounded_to_tf32(&mut self, value: Id) -> Id {
        let graph = self.graph();
        let bits = graph.bitcast(value, DType::U32);
        let bits = graph.apply_int(Op::Add, bits, !TF32_BITS / 2 + 1);
        let bits = graph.apply_int(Op::And, bits, TF32_BITS);
        let nearest = graph.bitcast(bits, DType::F32);
        let (is_number, nan) = (graph.apply(Op::Eq, &[value, value]), graph.float(DType::F32, f64::NAN));
        graph.apply(Op::Where, &[is_number, nearest, nan])
    }

    /// Sets the first tile to the product of the others, or adds that to it.
    pub fn multiply(&mut self, tiles: [Id; 3], adds: bool) -> Id {
        let adds = self.graph().boolean(adds);
        self.graph().apply(Op::Mma, &[&tiles[..], &[adds]].concat())
    }

    /// With room for two groups on a multiprocessor, the warps that start boxes cost more than they save.
    pub fn suits_boxes(&self, panels: &[&Panel], stages: u64) -> bool {
        let room = self.scheduler.target().warps().map_or(0, |warps| warps.shared_bytes);
        (room / 2..room.saturating_sub(ENGINE_BYTES)).contains(&panels.iter().map(|panel| stages * panel.bytes()).sum())
    }

    pub fn tile_on_matrix_units(&mut self, nest: &Launch, tiling: Tiling, mut moves: Moves) -> Result<Id> {
        let found = Matmul::of(self.scheduler, nest).ok_or_else(no_contraction)?;
        let found = if tiling.is_persistent { found.with_plain_sides(self.read()) } else { found };
        let dtypes = found.matrix_dtypes(self.read(), self.scheduler.target()).ok_or_else(no_contraction)?;
        if moves.unpacks || dtypes[0].scalar().is_fp8() {
            tiling.check()?;
        }
        let values = found.matrix_factors(self.graph(), dtypes);
        let mut tile = match moves.unpacks {
            true => self.start_unpacking(&found, values, tiling)?,
            false => self.start_tile(&found, values, tiling, true)?,
        };
        let mut twin = None;
        if moves.has_twin {
            let Some(other) =
                found.twin(self.scheduler, nest).filter(|_| !moves.unpacks && !dtypes[0].scalar().is_fp8())
            else {
                bail!(Schedule, "no second product shares a factor")
            };
            let value = self.graph().cast(other.value, dtypes[other.side]);
            let factor = self.fit_factor(&found, value, other.side, tiling, true)?;
            twin = Some((other, self.panel(factor, [tile.panels[other.side].width, tiling.depth], true)?));
        }
        let fragments = self.fragments([tiling.rows, tiling.columns]);
        let reductions: Sources =
            [found.reduce].into_iter().chain(twin.as_ref().map(|(other, _)| other.reduce)).collect();
        let totals: Vec<(Id, Id)> =
            reductions.iter().map(|&reduce| self.zeros(self.read().dtype(reduce), fragments.slots)).collect();
        let (stored, pitch) = (self.read().sources(nest.store)[2], tiling.columns + CHUNK / 2);
        if tiling.stages > 0 {
            let panels: Vec<&Panel> = tile.panels.iter().chain(twin.as_ref().map(|(_, panel)| panel)).collect();
            moves.as_boxes = tiling.is_persistent || self.suits_boxes(&panels, tiling.stages);
            // Staging is free where it can take the place of a ring.
            let dtype = self.read().dtype(tile.panels[1].factor.value);
            moves.is_staged = self.read().dtype(stored) == dtype
                && !tiling.is_persistent
                && tiling.stages * panels[1].bytes() >= tiling.rows * pitch * dtype.bytes() as u64;
        }
        // The box engine takes far longer over a row that lies outside its matrix than over one inside.
        let (graph, rows) = (self.read(), points(self.read(), &found.sides[0]));
        let is_in_place = is_update(graph, nest.store);
        let overlaps = tiling.is_persistent && !moves.is_staged && !moves.unpacks && !is_in_place;
        tile.place.last_row = rows
            .checked_sub(tiling.rows)
            .filter(|last| overlaps && tile.panels[0].factor.is_k_major && !last.is_multiple_of(tiling.rows));
        let (step, factors) = if moves.unpacks {
            self.unpacking_steps(&tile).map(|(step, factors)| (step, vec![factors]))?
        } else {
            let others = Vec::from_iter(twin.as_ref().map(|(other, panel)| (panel.clone(), other.side)));
            let (step, memories) = self.start_steps(&tile, &others, moves.as_boxes)?;
            let is_box = |&memory: &Id| self.read().op(self.read().sources(memory)[1]) == Op::TileCopy;
            ensure!(!tiling.is_persistent || memories.iter().all(is_box), Schedule, "persistent tiles need boxes");
            let mut factors = vec![[0, 1].map(|side| self.factor_tile(&tile.panels[side], memories[side]))];
            if let Some((other, panel)) = &twin {
                factors.push(factors[0]);
                factors[1][other.side] = self.factor_tile(panel, memories[2]);
            }
            (step, factors)
        };
        let cleared: Sources = totals.iter().map(|total| total.1).collect();
        let (mut products, before) = (Sources::new(), [&cleared[..], &[step]].concat());
        for (&(results, _), [left, right]) in totals.iter().zip(factors) {
            if dtypes[0].scalar().is_fp8() {
                products.extend(self.promoted(results, &before, [left, right], tiling)?);
                continue;
            }
            let earlier = self.after(results, &before);
            let earlier = self.fragment_tile(earlier, &fragments);
            products.push(self.multiply([earlier, left, right], true));
        }
        let may_hold = tiling.is_persistent && !moves.is_staged && !dtypes[0].scalar().is_fp8();
        let held = may_hold.then(|| self.hold(nest, &tile, &reductions)).flatten();
        if let Some(held) = &held {
            products = [self.together(&products), self.store_earlier(nest, &found, &tile, held, step)?][..].into();
        }
        let (steps, is_staged) = (self.end(&products, &[step]), moves.is_staged);
        let after_steps = |total: &(Id, Id)| self.after(total.0, &[&cleared[..], &[steps]].concat());
        let results: Vec<(Id, Id)> = reductions.iter().copied().zip(totals.iter().map(after_steps)).collect();
        if let Some(held) = &held {
            return self.finish_turns(nest, &found, &tile, held, (steps, &results));
        }
        let staging = self.shared(self.read().dtype(stored), tiling.rows * pitch);
        if !is_staged {
            let stores = self.store_results(
                nest.store,
                (&fragments, &found.sides[1], tile.place.position[1]),
                |group, fragment| group.point_in_tile(&found, &tile.place, &fragments, fragment),
                |group, fragment| group.own_elements(&results, fragment),
            )?;
            return Ok(self.finish(stores));
        }
        let phase = self.over_tile(&found, &tile.place, &fragments, &results, |group, fragment, point, known| {
            let value = group.graph().replace(stored, known);
            let (value, index) =
                (group.at(value, point)?, group.sum(&[(fragment.row, pitch), (fragment.column, 1)], 0));
            Ok(group.store(staging, index, value, &[]))
        })?;
        let (staged, lanes) =
            (self.after(staging, &[phase]), Space::widest(self.read(), &found.sides[1], CHUNK / 2).lanes);
        self.store_from_shared(nest, &found, &tile, (stored, staged), [1, pitch, lanes])
    }
}
