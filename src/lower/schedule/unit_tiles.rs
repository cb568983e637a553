//! Sums of products on a declared op that multiplies tiles: packing, staging, and double buffering.

use std::sync::Arc;

use hashbrown::HashSet;

use super::point::Point;
use super::{Scheduler, Step};
use crate::error::{Result, bail, ensure};
use crate::lower::Target;
use crate::lower::analysis::{
    Contraction, LoopNest, conjunction, count, extent, fixed_count, is_marked, is_uniform, number, points,
};
use crate::lower::loops::{after, numbered_range, row_major, weighted_sum};
use crate::lower::symbolic::also_gated;
use crate::lower::units::{CopyUnit, ProductUnit, Side, Tile, call};
use crate::uop::{AxisKind, Bounds, DType, Engine, Graph, Id, Op, Sources, Space};

/// The bytes of both factors that one turn of the loop stages, at most.
const PANEL_BYTES: u64 = 4096;
/// The elements of a packed factor, or of the results, at most.
const MOST_ELEMENTS: u64 = 1 << 32;
/// Each step rebuilds the kernel, so only this many of its sums are looked at.
const MOST_SUMS: usize = 64;

/// A sum of products as a batch of matrix products that a unit takes.
struct Product {
    unit: Arc<ProductUnit>,
    reduce: Id,
    /// In the unit's order, and exact in its dtypes.
    factors: [Id; 2],
    batch: Sources,
    /// The ranges along each [`Side`].
    sides: [Sources; 3],
}

impl Product {
    fn tiles(&self, graph: &Graph, side: Side) -> u64 {
        points(graph, &self.sides[side as usize]).div_ceil(self.unit.size(side))
    }

    /// How often the op runs for one matrix of the batch.
    fn calls(&self, graph: &Graph) -> u64 {
        let tiles = [Side::Rows, Side::Columns, Side::Depth].map(|side| self.tiles(graph, side));
        tiles.into_iter().fold(1, u64::saturating_mul)
    }

    fn tile_bytes(&self) -> u64 {
        self.unit.factors.iter().map(bytes).sum()
    }

    /// The room for the sums, and for this many tiles of each factor.
    fn local_bytes(&self, target: &Target, tiles: u64) -> u64 {
        let factors = self.unit.factors.iter().map(|tile| tiles * bytes(tile));
        factors.chain([bytes(&self.unit.sums)]).map(|own| target.room_for(own)).sum()
    }
}

fn bytes(tile: &Tile) -> u64 {
    tile.span * tile.dtype.bytes() as u64
}

/// What to cast to a unit's dtype for it to take the place of a factor.
fn narrowed(graph: &Graph, factor: Id, to: DType) -> Option<Id> {
    let own = graph.dtype(factor);
    if own.is_int() {
        let fits = || to.bytes() >= own.bytes() || graph.bounds(factor).within(Bounds::of(to.scalar()));
        return (to.is_int() && fits()).then_some(factor);
    }
    let widened = graph.sources(factor).first().filter(|_| graph.op(factor) == Op::Cast && to.bytes() < own.bytes());
    [factor].iter().chain(widened).copied().find(|&value| graph.dtype(value) == to)
}

fn ranges_among(graph: &Graph, counters: &[Id]) -> Sources {
    counters.iter().copied().filter(|&id| graph.op(id) == Op::Range).collect()
}

fn looped(graph: &mut Graph, statement: Id, counters: &[Id]) -> Id {
    let ranges = ranges_among(graph, counters);
    if ranges.is_empty() { statement } else { graph.end(statement, &ranges) }
}

impl Point {
    /// Says that it is the `position`th point of these ranges, or else padding.
    fn place(&mut self, graph: &mut Graph, ranges: &[Id], position: Id) {
        if graph.bounds(position).max() >= points(graph, ranges).into() {
            self.inside.push(graph.apply_int(Op::Lt, position, points(graph, ranges)));
        }
        for (at, &range) in ranges.iter().enumerate() {
            let mut own = graph.apply_int(Op::FloorDiv, position, points(graph, &ranges[at + 1..]));
            if at > 0 {
                own = graph.apply_int(Op::FloorMod, own, extent(graph, range));
            }
            if fixed_count(graph, range).is_none() {
                self.inside.push(graph.apply(Op::Lt, &[own, count(graph, range)]));
            }
            self.pairs.push((range, own));
        }
    }
}

/// The loops over one tile.
struct Within {
    counters: Sources,
    element: Id,
    /// The position along each [`Side`].
    positions: [Id; 3],
}

impl Scheduler<'_> {
    fn effects(&self) -> impl Iterator<Item = Id> {
        self.order.iter().copied().filter(|&id| self.graph.declared(id).is_some_and(|op| op.has_effects()))
    }

    pub(super) fn has_effects(&self) -> bool {
        self.graph.may_have(&[Op::Effect, Op::Custom]) && self.effects().next().is_some()
    }

    /// Whether a step could change the order in which ops with effects run. No analysis knows what they touch.
    pub(super) fn would_move_effects(&self, step: &Step) -> bool {
        let is_around =
            |axis: &u32| self.range(*axis).is_ok_and(|range| self.effects().any(|op| self.graph.depends_on(op, range)));
        self.has_effects()
            && match step {
                Step::Unit(..) => false,
                Step::Split(axis, ..) | Step::Mark(axis, _) => is_around(axis),
                Step::Merge(outer, inner) => is_around(outer) || is_around(inner),
                Step::Reorder(axes) => axes.iter().any(is_around),
                _ => true,
            }
    }

    /// Puts each sum of products on the target's declared op that takes it in the fewest calls. Returns whether any fits.
    pub fn for_units(&mut self) -> bool {
        let target = self.target();
        let units: Vec<_> = target.units().products.iter().filter(|unit| target.spells(&unit.op)).collect();
        let (mut tried, mut has_any) = (HashSet::new(), false);
        while target.packs_products() && tried.len() < MOST_SUMS {
            let graph = &*self.graph;
            let mut sums = self.order.iter().filter_map(|&id| Contraction::proper(graph, id));
            let Some(sum) = sums.find(|sum| tried.insert(number(graph, graph.sources(sum.reduce)[1]))) else { break };
            let axis = number(graph, graph.sources(sum.reduce)[1]);
            // If none fits, the one that adds up the same kind of number says why.
            let is_unlike = |unit: &ProductUnit| unit.sums.dtype.is_int() != graph.dtype(sum.reduce).is_int();
            let fits = units.iter().map(|unit| (self.as_product(sum.reduce, unit), is_unlike(unit)));
            let calls = |fit: &Result<Product>| fit.as_ref().map_or(u64::MAX, |product| product.calls(graph));
            let best = fits.min_by_key(|(fit, is_unlike)| (calls(fit), *is_unlike)).map(|(fit, _)| fit);
            has_any |= self.attempt(|this| {
                let Some(product) = best.transpose().map_err(|error| error.context(format!("the sum over r{axis}")))?
                else {
                    return Ok(());
                };
                let (graph, unit) = (&*this.graph, &product.unit);
                let is_matrix = unit.size(Side::Rows) * unit.size(Side::Columns) > 1;
                let is_idle = is_matrix && !product.batch.is_empty() && !sum.has_reuse(graph);
                ensure!(!is_idle, Schedule, "the sums over r{axis} share no factor, so each would take a whole tile");
                // Two turns at the least, so that a copy can overlap the products.
                let depth = product.tiles(graph, Side::Depth);
                let most = if has_starts(unit) { (PANEL_BYTES / product.tile_bytes()).min(depth / 2) } else { 1 };
                let fits = |panel: u64| product.local_bytes(target, 2 * panel) <= this.local_room();
                let panel = (1..=most).rfind(|&panel| depth % panel == 0 && fits(panel)).unwrap_or(1);
                this.apply(Step::Unit(axis, unit.op.name.clone(), panel as u32))
            });
        }
        has_any
    }

    /// Whether a value reads nothing but params as they were when the kernel began, and what other kernels pack.
    fn is_free(&self, value: Id) -> bool {
        let graph = &*self.graph;
        let is_packed = |id: Id| graph.op(graph.storage(id)) == Op::Param && self.role(graph.storage(id)).is_none();
        let nodes = graph.postorder_where(value, |id| !graph.op(id).is_memory() || !is_packed(id));
        nodes.into_iter().all(|id| !matches!(graph.op(id), Op::Local | Op::After) && !is_marked(graph, id))
    }

    fn as_product(&self, reduce: Id, unit: &Arc<ProductUnit>) -> Result<Product> {
        let (graph, name) = (&*self.graph, &unit.op.name);
        let Some(sum) = Contraction::of(graph, reduce).filter(|sum| sum.mask.is_none()) else {
            bail!(Schedule, "it is no plain sum of products")
        };
        let (own, sums) = (graph.dtype(reduce), unit.sums.dtype);
        let fitting = |[left, right]: [usize; 2]| {
            let narrow = |side: usize, tile: &Tile| narrowed(graph, sum.factors[side], tile.dtype);
            Some(([left, right], [narrow(left, &unit.factors[0])?, narrow(right, &unit.factors[1])?]))
        };
        let holds = own == sums || (!own.is_vector() && own.is_int() == sums.is_int() && own.bytes() < sums.bytes());
        let Some((order, factors)) = [[0, 1], [1, 0]].into_iter().find_map(fitting).filter(|_| holds && !own.is_bool())
        else {
            let [left, right] = unit.factors.each_ref().map(|tile| tile.dtype);
            bail!(Schedule, "`{name}` adds products of {left} and {right} into {sums}, which do not hold its values")
        };
        ensure!(self.is_free(reduce), Schedule, "it has marked axes, or reads what its own kernel has written");
        let (mut batch, depth) = (Sources::from_slice(graph.open_ranges(reduce)), sum.depth(graph));
        let is_box = batch.iter().chain(&depth).all(|&range| is_uniform(graph, range) && extent(graph, range) > 0);
        ensure!(is_box, Schedule, "its loops are ragged or empty");
        batch.sort_unstable_by_key(|&range| number(graph, range));
        let [rows, columns] = order.map(|side| sum.own_ranges(graph, side, &batch));
        batch.retain(|range| !rows.contains(range) && !columns.contains(range));
        Ok(Product { unit: unit.clone(), reduce, factors, batch, sides: [rows, columns, depth] })
    }

    /// A new loop's counter, or 0 if it would have one point.
    fn counter(&mut self, points: u64, kind: AxisKind) -> Id {
        if points == 1 {
            return self.graph.index(0);
        }
        let count = self.graph.index(points as i64);
        self.next_axis += 1;
        numbered_range(self.graph, self.next_axis - 1, kind, count)
    }

    /// The loops over the tile that has these numbers along the sides.
    fn within(&mut self, unit: &ProductUnit, tile: &Tile, numbers: [Id; 3]) -> Within {
        let (mut terms, mut positions) = (Vec::new(), numbers);
        for (&(side, count), &stride) in unit.loops.iter().zip(&tile.strides).filter(|(_, stride)| **stride > 0) {
            let counter = self.counter(count, AxisKind::Loop);
            positions[side as usize] = weighted_sum(self.graph, [(positions[side as usize], count), (counter, 1)]);
            terms.push((counter, stride));
        }
        terms.sort_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        Within {
            counters: terms.iter().map(|term| term.0).collect(),
            element: weighted_sum(self.graph, terms),
            positions,
        }
    }

    fn new_buffer(&mut self, dtype: DType, sizes: &[u64]) -> Result<Id> {
        let size = sizes.iter().copied().fold(1, u64::saturating_mul);
        ensure!(size <= MOST_ELEMENTS, Schedule, "a packed copy would have more than {MOST_ELEMENTS} elements");
        self.new_param(dtype, size)
    }

    /// A buffer that a kernel of its own fills with a factor's tiles, `depth` of them in a row, padded with zeros.
    fn packed(&mut self, product: &Product, factor: usize, depth: u64) -> Result<Id> {
        let (tile, side) = (&product.unit.factors[factor], [Side::Rows, Side::Columns][factor]);
        let sizes = [points(self.graph, &product.batch), product.tiles(self.graph, side), depth, tile.span];
        let memory = self.new_buffer(tile.dtype, &sizes)?;
        let [matrix, own, deep] = [0, 1, 2].map(|at| self.counter(sizes[at], AxisKind::Loop));
        let (within, mut point) = (self.within(&product.unit, tile, [own, own, deep]), Point::default());
        let graph = &mut *self.graph;
        point.place(graph, &product.batch, matrix);
        for side in [side as usize, Side::Depth as usize] {
            point.place(graph, &product.sides[side], within.positions[side]);
        }
        let value = point.value(graph, product.factors[factor])?;
        let (value, zero) = (graph.cast(value, tile.dtype), graph.constant(tile.dtype, 0));
        let value = conjunction(graph, point.inside).map_or(value, |is| graph.apply(Op::Where, &[is, value, zero]));
        let coordinates: Vec<(Id, u64)> = [matrix, own, deep, within.element].into_iter().zip(sizes).collect();
        let index = row_major(graph, &coordinates);
        let store = graph.apply(Op::Store, &[memory, index, value]);
        let fill = looped(graph, store, &[&[matrix, own, deep], &within.counters[..]].concat());
        Ok(graph.apply(Op::After, &[memory, fill]))
    }

    fn copy_unit(&self, dtype: DType) -> Option<Arc<CopyUnit>> {
        let fits = |unit: &&Arc<CopyUnit>| unit.dtype.is_none_or(|own| own == dtype) && self.target().spells(&unit.op);
        self.target().units().copies.iter().find(fits).cloned()
    }

    /// Copies a run of elements, by the target's op for that if it has one.
    fn copy_run(&mut self, [to, at]: [Id; 2], [from, start]: [Id; 2], elements: u64) -> Id {
        if let Some(unit) = self.copy_unit(self.graph.dtype(to)) {
            let mut sources = vec![(unit.to.memory, to), (unit.from.memory, from)];
            sources.extend(unit.to.start.zip(Some(at)).into_iter().chain(unit.from.start.zip(Some(start))));
            sources.push((unit.count, self.graph.index(elements as i64)));
            return call(self.graph, &unit.op, &sources);
        }
        let (element, graph) = (self.counter(elements, AxisKind::Loop), &mut *self.graph);
        let [at, start] = [at, start].map(|first| weighted_sum(graph, [(first, 1), (element, 1)]));
        let value = graph.apply(Op::Load, &[from, start]);
        let store = graph.apply(Op::Store, &[to, at, value]);
        looped(graph, store, &[element])
    }

    /// A local with the finished sums of the tile that `scope` numbers: by its matrix, its row and its column.
    fn tile_of_sums(&mut self, product: &Product, panel: u64, scope: [Id; 3]) -> Result<Id> {
        let (unit, target) = (&*product.unit, self.target());
        let turns = product.tiles(self.graph, Side::Depth).div_ceil(panel);
        let is_async = target.has_engine(Engine::Copy)
            && target.has_space(Space::Shared)
            && unit.factors.iter().all(|tile| self.copy_unit(tile.dtype).is_some());
        let needs = |slots: u64| product.local_bytes(target, slots * panel);
        let slots = if is_async && turns > 1 && has_starts(unit) && needs(2) <= self.local_room() { 2 } else { 1 };
        ensure!(needs(slots) <= self.local_room(), Schedule, "{} bytes of local memory are too many", needs(slots));

        let packed = [self.packed(product, 0, turns * panel)?, self.packed(product, 1, turns * panel)?];
        let open = ranges_among(self.graph, &scope);
        let rings = unit.factors.each_ref().map(|tile| self.graph.local(tile.dtype, slots * panel * tile.span, &open));
        let sums = self.graph.local(unit.sums.dtype, unit.sums.span, &open);
        let slot = |graph: &mut Graph, turn: Id| graph.apply_int(Op::FloorMod, turn, slots);
        // Fills a turn's slot of both rings, after some statements.
        let fetch = |this: &mut Self, turn: Id, earlier: &[Id]| {
            let copies = [(0, Side::Rows), (1, Side::Columns)].map(|(factor, side)| {
                let (graph, elements) = (&mut *this.graph, panel * unit.factors[factor].span);
                let (tiles, slot) = (product.tiles(graph, side), slot(graph, turn));
                let start = row_major(graph, &[(scope[0], 1), (scope[1 + factor], tiles), (turn, turns)]);
                let [at, start] = [slot, start].map(|position| weighted_sum(graph, [(position, elements)]));
                let ring = after(graph, rings[factor], earlier);
                this.copy_run([ring, at], [packed[factor], start], elements)
            });
            if is_async { this.graph.start(Engine::Copy, &copies) } else { this.graph.apply(Op::Group, &copies) }
        };
        // Adds the products of a turn's slot, once it has arrived, to the sums as a statement has left them.
        let multiply = |this: &mut Self, turn: Id, arrived: Id, earlier: Id| {
            let (tile, graph) = (this.counter(panel, AxisKind::Serial), &mut *this.graph);
            let (slot, mut sources) = (slot(graph, turn), Vec::new());
            let earlier = [&[earlier], &ranges_among(graph, &[turn, tile])[..]].concat();
            sources.push((unit.sums.pointer.memory, after(graph, sums, &earlier)));
            sources.extend(unit.sums.pointer.start.zip(Some(graph.index(0))));
            for (factor, ring) in unit.factors.iter().zip(rings) {
                let start = weighted_sum(graph, [(slot, panel * factor.span), (tile, factor.span)]);
                sources.push((factor.pointer.memory, after(graph, ring, &[arrived])));
                sources.extend(factor.pointer.start.zip(Some(start)));
            }
            let op = call(graph, &unit.op, &sources);
            looped(graph, op, &[tile])
        };

        let (element, zero) = (self.counter(unit.sums.span, AxisKind::Loop), self.graph.constant(unit.sums.dtype, 0));
        let clear = self.graph.apply(Op::Store, &[sums, element, zero]);
        let cleared = looped(self.graph, clear, &[element]);
        let turn = self.counter(turns + 1 - slots, AxisKind::Serial);
        let done = if slots == 2 {
            let [first, last] = [0, turns - 1].map(|turn| self.graph.index(turn as i64));
            let (primed, next) = (fetch(self, first, &[]), self.graph.apply_int(Op::Add, turn, 1));
            let ahead = fetch(self, next, &[primed]);
            let arrived = self.graph.wait(Engine::Copy, 1, &[ahead]);
            let products = multiply(self, turn, arrived, cleared);
            let steady = looped(self.graph, products, &[turn]);
            let arrived = self.graph.wait(Engine::Copy, 0, &[steady]);
            multiply(self, last, arrived, steady)
        } else {
            let fetched = fetch(self, turn, &[]);
            let arrived = if is_async { self.graph.wait(Engine::Copy, 0, &[fetched]) } else { fetched };
            let products = multiply(self, turn, arrived, cleared);
            looped(self.graph, products, &[turn])
        };
        Ok(after(self.graph, sums, &[done]))
    }

    /// The kernel's one store, if it can be done for each tile of sums while that is in its local.
    fn epilogue(&self, reduce: Id) -> Option<Id> {
        let (graph, nest) = (&*self.graph, LoopNest::of(self.graph, self.body)?);
        let is_own = |&range: &Id| graph.depends_on(reduce, range) && !graph.is_serial(range);
        let is_alone = nest.nodes.iter().all(|&id| id == reduce || Contraction::proper(graph, id).is_none());
        let is_same = nest.ranges.len() == graph.open_ranges(reduce).len() && nest.ranges.iter().all(is_own);
        (is_same && is_alone && self.is_free(nest.store)).then_some(nest.store)
    }

    pub(super) fn sum_on_unit(&mut self, axis: u32, name: &str, panel: u64) -> Result<Id> {
        let target = self.target();
        let Some(unit) = target.units().products.iter().find(|unit| unit.op.name == name && target.spells(&unit.op))
        else {
            bail!(Schedule, "the target spells no op `{name}` that multiplies tiles")
        };
        ensure!(target.work_group_items() == 1, Schedule, "the target has work groups");
        ensure!(panel == 1 || (panel > 1 && has_starts(unit)), Schedule, "`{name}` takes no panel of {panel} tiles");
        self.check_unordered()?;
        let product = self.as_product(self.closer(axis)?, unit)?;
        let Product { reduce, batch, sides: [rows, columns, _], .. } = &product;
        let tiles = [Side::Rows, Side::Columns].map(|side| product.tiles(self.graph, side));
        let sizes = [points(self.graph, batch), tiles[0], tiles[1]];
        let most = sizes.into_iter().fold(product.tiles(self.graph, Side::Depth), u64::max);
        ensure!(most <= MOST_ELEMENTS, Schedule, "it has more than {MOST_ELEMENTS} tiles along one side");
        let scope = sizes.map(|size| self.counter(size, AxisKind::Loop));
        let sums = self.tile_of_sums(&product, panel, scope)?;
        let Within { counters, element, positions: [row, column, _] } =
            self.within(unit, &unit.sums, [scope[1], scope[2], scope[0]]);
        let (counters, dtype) = ([&scope[..], &counters].concat(), self.graph.dtype(*reduce));
        let sum = self.graph.apply(Op::Load, &[sums, element]);
        let sum = self.graph.cast(sum, dtype);
        if let Some(store) = self.epilogue(*reduce) {
            let (graph, mut point) = (&mut *self.graph, Point::default());
            [(batch, scope[0]), (rows, row), (columns, column)]
                .iter()
                .for_each(|&(own, at)| point.place(graph, own, at));
            let store = graph.replace(store, &[(*reduce, sum)]);
            let store = point.value(graph, store)?;
            let store = point.inside.iter().fold(store, |store, &is_inside| also_gated(graph, store, is_inside));
            return Ok(looped(graph, store, &counters));
        }
        let sizes = [sizes[0], tiles[0] * unit.size(Side::Rows), tiles[1] * unit.size(Side::Columns)];
        let (results, graph) = (self.new_buffer(dtype, &sizes)?, &mut *self.graph);
        let read_at = [batch, rows, columns].map(|ranges| {
            let coordinates: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(graph, range))).collect();
            row_major(graph, &coordinates)
        });
        let [written_at, read_at] = [[scope[0], row, column], read_at]
            .map(|at| row_major(graph, &at.into_iter().zip(sizes).collect::<Vec<_>>()));
        let store = graph.apply(Op::Store, &[results, written_at, sum]);
        let fill = looped(graph, store, &counters);
        let filled = graph.apply(Op::After, &[results, fill]);
        let load = graph.apply(Op::Load, &[filled, read_at]);
        Ok(self.rebuild(*reduce, |_, id, _| (id == *reduce).then_some(load)))
    }
}

/// Whether an op can take its factors from anywhere in their buffers.
fn has_starts(unit: &ProductUnit) -> bool {
    unit.factors.iter().all(|tile| tile.pointer.start.is_some())
}
