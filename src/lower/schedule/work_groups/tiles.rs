//! Sums of products: a tile of results for each group, in the registers of its items.

use std::cmp::Reverse;

use super::super::Scheduler;
use super::Launch;
use super::group::{Group, Point, Space, WARP};
use super::panels::{Factor, LINE, Panel, Source};
use super::plan::{ThreadTile, Tiling};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::Target;
use crate::lower::analysis::{
    Contraction, count, expands, extent, is_uniform, kind, loads_under, points, read_stride, stride,
};
use crate::lower::loops::substitute;
use crate::uop::{AxisKind, DType, Engine, Graph, Id, Op, Scalar, Sources};

/// Elements that an item reads from a panel at once.
const QUAD: u64 = 4;
/// Points of a side that leave most rows of any tile empty.
const THIN: u64 = 32;
/// Tiles from which a factor is better computed once than by each of them.
const MOST_REPEATS: u64 = 3;
/// The bytes that a cache moves as one. Rows that start inside those are copied, if the other side has this many points.
const SECTOR: u64 = 32;
const MANY_READERS: u64 = 512;
/// Points of a side that leave little of its last tile empty.
const LONG_SIDE: u64 = 512;
/// Tiles along the rows that are taken before the next columns, so that groups which run together share their factors.
const BAND: u64 = 16;

/// A nest's largest sum of products, as a batch of matrix products.
#[derive(Clone)]
pub(super) struct Matmul {
    pub reduce: Id,
    /// The left one varies with the rows, and the right one with the columns.
    pub factors: [Id; 2],
    /// Whether the left one is weights that are stored packed.
    pub is_packed: bool,
    pub batch: Sources,
    pub sides: [Sources; 2],
    pub depth: Sources,
}

/// A second product beside a [`Matmul`], and its own factor on one side.
#[derive(Clone, Copy)]
pub(super) struct Twin {
    pub reduce: Id,
    pub side: usize,
    pub value: Id,
}

/// What a factor is widened from, if a matrix unit can take that.
pub(super) fn narrow_source(graph: &Graph, factor: Id) -> Option<Id> {
    let source = *graph.sources(factor).first().filter(|_| graph.op(factor) == Op::Cast)?;
    let is_narrow = match (graph.dtype(source).scalar(), graph.dtype(factor).scalar()) {
        (from, Scalar::F32) => from.is_narrow_float(),
        scalars => matches!(scalars, (Scalar::I8 | Scalar::U8, Scalar::I32)),
    };
    is_narrow.then_some(source)
}

/// Whether a value changes along the range, and none of its loads does.
fn picks(graph: &Graph, value: Id, range: Id) -> bool {
    graph.depends_on(value, range) && !loads_under(graph, value).any(|load| graph.depends_on(load, range))
}

impl Matmul {
    pub fn of(scheduler: &Scheduler<'_>, nest: &Launch) -> Option<Self> {
        Self::all(scheduler, nest).into_iter().max_by_key(|found| points(scheduler.graph, &found.depth))
    }

    fn all(scheduler: &Scheduler<'_>, nest: &Launch) -> Vec<Self> {
        Contraction::under(scheduler.graph, nest.store).filter_map(|found| Self::at(scheduler, nest, found)).collect()
    }

    fn at(scheduler: &Scheduler<'_>, nest: &Launch, found: Contraction) -> Option<Self> {
        let graph = &*scheduler.graph;
        let is_stored_packed = |factor: Id| {
            narrow_source(graph, factor)
                .is_some_and(|own| scheduler.is_fixed(own) && (expands(graph, own) || graph.dtype(own).bytes() == 1))
        };
        let Contraction { reduce, mut factors, mask: None, .. } = found else { return None };
        (graph.dtype(reduce).bytes() >= 4).then_some(())?;
        let (mut sides, mut depth) =
            ([0, 1].map(|side| found.own_ranges(graph, side, &nest.ranges)), found.depth(graph));
        let step = |side: &Sources| {
            side.last().map(|&last| stride(graph, nest.store, last).map_or(u64::MAX, i64::unsigned_abs))
        };
        let [is_thin, is_other_thin] =
            [0, 1].map(|side| points(graph, &sides[side]) <= THIN && points(graph, &sides[1 - side]) >= 4 * THIN);
        // Tiles have more rows than columns. Otherwise results are stored along the columns.
        let is_turned = step(&sides[0]).zip(step(&sides[1])).map(|(rows, columns)| rows < columns);
        // Items can unpack only the left factor.
        let [is_packed, is_other_packed] = [0, 1].map(|side| {
            let is_half = |factor: Id| narrow_source(graph, factor).is_some_and(|own| graph.dtype(own).bytes() == 2);
            is_stored_packed(factors[side]) && is_half(factors[1 - side]) && points(graph, &sides[side]) >= 4 * THIN
        });
        let is_turned = (is_turned.or((is_thin || is_other_thin).then_some(false))? && !is_other_thin) || is_thin;
        if if is_packed == is_other_packed { is_turned } else { is_other_packed } {
            factors.reverse();
            sides.reverse();
        }
        // Last comes a range along which both factors are consecutive or nearly so, or else the longest.
        let is_near = |range: Id| {
            let steps = factors.map(|factor| read_stride(graph, factor, range));
            extent(graph, range) >= 8 && matches!(steps, [1, 1 | 2] | [2, 1])
        };
        depth.sort_by_key(|&range| (is_near(range), extent(graph, range)));
        // The others go through memory in order. One that only picks a part of each packed byte comes just before the
        // last, so that one step has both.
        if let Some((_, others)) = depth.split_last_mut() {
            let step = |range: Id| factors.iter().map(|&factor| read_stride(graph, factor, range)).max();
            others.sort_by_key(|&range| {
                (factors.iter().any(|&factor| picks(graph, factor, range)), Reverse(step(range)))
            });
        }
        // Where the depth slides over a few taps, as for the gradient of a filter, the channels come last.
        for (side, factor) in sides.iter_mut().zip(factors) {
            let slides = |&range: &Id| read_stride(graph, factor, range) == 1;
            let is_tap = |range: &Id| slides(range) && extent(graph, *range) < 8;
            let is_half = narrow_source(graph, factor).is_some_and(|source| graph.dtype(source).bytes() == 2)
                || (graph.dtype(factor) == DType::F32 && scheduler.target().has_engine(Engine::Matrix));
            if is_half && side.iter().any(is_tap) && depth.last().is_some_and(|last| slides(last) && !is_tap(last)) {
                side.sort_by_key(|&range| extent(graph, range).is_multiple_of(8));
            }
        }
        let batch =
            nest.ranges.iter().copied().filter(|range| sides.iter().all(|side| !side.contains(range))).collect();
        let is_plain = !depth.is_empty()
            && depth.iter().all(|&range| kind(graph, range) == AxisKind::Loop && is_uniform(graph, range));
        (is_plain && nest.stages.is_empty()).then_some(Self {
            reduce,
            is_packed: is_stored_packed(factors[0]),
            factors,
            batch,
            sides,
            depth,
        })
    }

    /// The nest's ranges in the order of a tile's results, if neither side ends in the one that its store runs along.
    pub fn scattered_order(&self, graph: &Graph, nest: &Launch) -> Option<Sources> {
        let last = nest.ranges.last()?;
        let is_inside = |side: &Sources| side.contains(last) && side.last() != Some(last);
        let is_dense = stride(graph, nest.store, *last) == Some(1);
        (is_dense && self.sides.iter().any(is_inside))
            .then(|| [&self.batch[..], &self.sides[0], &self.sides[1]].concat().into())
    }

    /// The same, where each long side has only the ranges that count as one in its factor. The others join the batch.
    pub fn with_plain_sides(mut self, graph: &Graph) -> Self {
        for (side, factor) in self.sides.iter_mut().zip(self.factors) {
            let step = |range: Id| read_stride(graph, factor, range);
            let gap =
                side.windows(2).rposition(|pair| step(pair[0]) != step(pair[1]).saturating_mul(extent(graph, pair[1])));
            if let Some(gap) = gap.filter(|&gap| points(graph, &side[gap + 1..]) >= LONG_SIDE) {
                self.batch.extend(side.drain(..=gap));
            }
        }
        self
    }

    /// Another product of halves in the nest that has one of this one's factors.
    pub fn twin(&self, scheduler: &mut Scheduler<'_>, nest: &Launch) -> Option<Twin> {
        let (others, graph) = (Self::all(scheduler, nest), &mut *scheduler.graph);
        others.into_iter().filter(|other| other.reduce != self.reduce && other.sides == self.sides).find_map(|other| {
            let counts = |ranges: &[Id]| ranges.iter().map(|&range| count(graph, range)).collect::<Sources>();
            (counts(&other.depth) == counts(&self.depth)).then_some(())?;
            let pairs: Vec<(Id, Id)> = other.depth.iter().copied().zip(self.depth.iter().copied()).collect();
            let factors = other.factors.map(|factor| substitute(graph, factor, &pairs));
            let side = (0..2).find(|&side| factors[1 - side] == Some(self.factors[1 - side]))?;
            let (value, own) = (narrow_source(graph, factors[side]?)?, narrow_source(graph, self.factors[side])?);
            (graph.dtype(value) == graph.dtype(own)).then_some(Twin { reduce: other.reduce, side, value })
        })
    }

    /// The dtypes in which matrix units take the factors. Either half holds every fp8.
    pub fn matrix_dtypes(&self, graph: &Graph, target: &Target) -> Option<[DType; 2]> {
        let is_fp8 = |dtype: DType| dtype.scalar().is_fp8();
        let dtypes = match self.factors.map(|factor| Some(graph.dtype(narrow_source(graph, factor)?))) {
            [Some(a), Some(b)] if is_fp8(a) && is_fp8(b) && !target.multiplies(a) => [DType::F16; 2],
            [Some(a), Some(b)] if a == b || a.bytes() + b.bytes() == 2 => [a, b],
            [Some(a), Some(b)] if is_fp8(a) || is_fp8(b) => [if is_fp8(a) { b } else { a }; 2],
            _ => Some([DType::F32; 2]).filter(|_| graph.dtype(self.reduce) == DType::F32)?,
        };
        dtypes.iter().all(|&dtype| target.multiplies(dtype)).then_some(dtypes)
    }

    /// The factors in those dtypes.
    pub fn matrix_factors(&self, graph: &mut Graph, dtypes: [DType; 2]) -> [Id; 2] {
        [0, 1].map(|side| {
            let source = narrow_source(graph, self.factors[side]).filter(|_| dtypes[side] != DType::F32);
            source.map_or(self.factors[side], |source| graph.cast(source, dtypes[side]))
        })
    }
}

/// Where a tile lies among the results.
#[derive(Clone)]
pub(super) struct Place {
    /// Its number along the rows and the columns.
    pub position: [Id; 2],
    /// The row past which no tile starts, if the last one overlaps the one before so that its boxes stay inside the factor.
    pub last_row: Option<u64>,
    pub batch: Point,
}

/// One tile while it is built.
pub(super) struct Tile {
    pub panels: [Panel; 2],
    pub place: Place,
    pub steps: Id,
}

pub(super) fn no_contraction() -> Error {
    Error::new(ErrorKind::Schedule, "the nest has no sum of products of a kind that this can tile")
}

impl Group<'_, '_> {
    /// Opens the loop over the tiles. A factor that can be read only one element at a time is packed first, if matrix
    /// units need that or if it is made of weights. So is one with arithmetic that many tiles on matrix units would repeat.
    pub fn start_tile(
        &mut self,
        found: &Matmul,
        values: [Id; 2],
        tiling: Tiling,
        on_matrix_units: bool,
    ) -> Result<Tile> {
        let [left, right] = [0, 1].map(|side| self.fit_factor(found, values[side], side, tiling, on_matrix_units));
        self.open_tile(found, [left?, right?], tiling, on_matrix_units)
    }

    pub fn fit_factor(
        &mut self,
        found: &Matmul,
        value: Id,
        side: usize,
        tiling: Tiling,
        on_matrix_units: bool,
    ) -> Result<Factor> {
        let (mut factor, widths) =
            (Factor::new(self.read(), value, &found.sides[side], &found.depth), [tiling.rows, tiling.columns]);
        let (bytes, is_fixed) = (self.read().dtype(value).bytes() as u64, self.scheduler.is_fixed(value));
        factor.rounds_to_tf32 = on_matrix_units && bytes == 4;
        let is_repeated = self.read().op(value) != Op::Load
            && points(self.read(), &found.sides[1 - side]).div_ceil(widths[1 - side]) >= MOST_REPEATS
            && !(is_fixed && expands(self.read(), value));
        let is_askew = factor.is_k_major
            && (tiling.is_persistent && points(self.read(), &found.sides[1 - side]) >= MANY_READERS)
            && factor
                .width
                .last()
                .is_some_and(|&row| !read_stride(self.read(), value, row).is_multiple_of(SECTOR / bytes));
        let is_narrow = !factor.is_k_major && (bytes == 1 || widths[side] * bytes < LINE);
        let is_unfit = factor.rounds_to_tf32 || (on_matrix_units && (is_repeated || is_narrow || is_askew));
        let may_slide = factor.rounds_to_tf32 || (on_matrix_units && factor.lanes == 1);
        let is_kept = is_fixed && !expands(self.read(), value);
        match may_slide.then(|| self.windowed(&factor, found.reduce)).flatten() {
            Some(window) => window,
            None if is_unfit || (factor.lanes == 1 && (on_matrix_units || is_kept)) => {
                self.packed(&factor, &found.batch, &[])
            }
            None => Ok(factor),
        }
    }

    /// The same for factors that are fit as they are.
    pub fn open_tile(
        &mut self,
        found: &Matmul,
        factors: [Factor; 2],
        tiling: Tiling,
        on_matrix_units: bool,
    ) -> Result<Tile> {
        let batches = Space::new(&found.batch, 1);
        let [rows, columns, steps] =
            [(&found.sides[0], tiling.rows), (&found.sides[1], tiling.columns), (&found.depth, tiling.depth)].map(
                |(ranges, side)| {
                    let total = self.runs(&Space::new(ranges, 1));
                    self.rounded_up(total, side)
                },
            );
        // Neighbours do best to share the larger factor, and can if the other has few panels.
        let [tall, wide] = [0, 1].map(|side| points(self.read(), &found.sides[side]));
        let goes_across = on_matrix_units && tall > wide && wide <= BAND * tiling.columns / 2;
        let fixed_rows = self.read().const_int(rows).filter(|_| !goes_across).unwrap_or(1) as u64;
        let band = (1..=BAND).rfind(|&band| fixed_rows.is_multiple_of(band)).unwrap_or(1);
        let counts = [self.runs(&batches), self.by(Op::FloorDiv, rows, band), columns, self.number(band)];
        let [batch, band_number, column, in_band] =
            if tiling.is_persistent { self.launch_in_turns(counts)? } else { counts.map(|count| self.launch(count)) };
        let (batch, row) = (self.locate(&batches, batch, None), self.sum(&[(band_number, band), (in_band, 1)], 0));
        let [left, right] = factors;
        let left = self.panel(left, [tiling.rows, tiling.depth], on_matrix_units)?;
        let right = self.panel(right, [tiling.columns, tiling.depth], on_matrix_units)?;
        Ok(Tile { panels: [left, right], place: Place { position: [row, column], batch, last_row: None }, steps })
    }

    /// The nest's store with a value for one of its nodes, at a row of the tile and lane `lane` of a run of its columns.
    fn store_result(
        &mut self,
        nest: &Launch,
        found: &Matmul,
        tile: &Tile,
        [row, run, lane]: [Id; 3],
        known: (Id, Id),
    ) -> Result<Id> {
        let lanes = extent(self.read(), lane);
        let row = self.sum(&[(tile.place.position[0], tile.panels[0].width), (row, 1)], 0);
        let run = self.sum(&[(tile.place.position[1], tile.panels[1].width / lanes), (run, 1)], 0);
        let point = self.locate(&Space::new(&found.sides[0], 1), row, None).and(&self.locate(
            &Space::new(&found.sides[1], lanes),
            run,
            Some(lane),
        ));
        self.store_at(nest.store, &point.and(&tile.place.batch), &[known])
    }

    pub fn zeros(&mut self, dtype: DType, slots: u64) -> (Id, Id) {
        let memory = self.keep(|group, _| group.graph().constant(dtype.with_lanes(slots as u16), 0));
        (memory, self.read().sources(memory)[1])
    }

    /// Opens the loop along the depth, and returns its range and the panels that each of its steps fills:
    /// as boxes if that is asked for and all are. Further panels come with their sides.
    pub fn start_steps(&mut self, tile: &Tile, others: &[(Panel, usize)], as_boxes: bool) -> Result<(Id, Sources)> {
        let step = self.range_to(tile.steps, AxisKind::Serial);
        self.scope.push(step);
        let Place { position, batch, last_row } = &tile.place;
        let source = |side: usize| Source {
            last_row: last_row.filter(|_| side == 0),
            ..Source::new([position[side], step], batch)
        };
        let all = tile.panels.iter().zip(0..).chain(others.iter().map(|(panel, side)| (panel, *side)));
        let panels = self.all_filled(&Vec::from_iter(all.map(|(panel, side)| (panel, source(side)))), as_boxes);
        self.scope.pop();
        Ok((step, panels?))
    }

    /// An item's slice of the depth, and its place along the rows and the columns.
    fn seat(&mut self, item: Id, counts: [u64; 2]) -> (Id, [Id; 2]) {
        let (slice, place) = self.divide(item, counts[0] * counts[1]);
        // A warp's 4 by 8 items read few enough different vectors that each read of a panel takes one turn.
        if counts[1] > 8 && counts[0] >= 4 {
            let (warp, place) = self.divide(place, WARP);
            let ((warp_row, warp_column), (row, column)) = (self.divide(warp, counts[1] / 8), self.divide(place, 8));
            return (slice, [self.sum(&[(warp_row, 4), (row, 1)], 0), self.sum(&[(warp_column, 8), (column, 1)], 0)]);
        }
        let (row, column) = self.divide(place, counts[1]);
        (slice, [row, column])
    }

    /// Where in the tile an item's row or column `own` lies. Items take turns by vectors of the panel.
    fn spread(&mut self, panel: &Panel, place: Id, count: u64, own: Id) -> Id {
        let run = if panel.factor.is_k_major { 1 } else { QUAD };
        let (turn, within) = self.divide(own, run);
        self.sum(&[(turn, count * run), (place, run), (within, 1)], 0)
    }

    /// An item's `size` elements of a panel at each of four points of the depth.
    fn read_quad(&mut self, panel: &Panel, memory: Id, [place, deep]: [Id; 2], size: u64) -> Vec<Id> {
        let read = |group: &mut Self, own: u64, step: u64| {
            let (own, deep) = (group.number(own), group.by(Op::Add, deep, step));
            let across = group.spread(panel, place, panel.width / size, own);
            let index = group.panel_index(panel, across, deep);
            group.load(memory, index, QUAD)
        };
        let at = |step: u64| {
            let parts: Vec<Id> = match panel.factor.is_k_major {
                true => (0..size)
                    .map(|own| {
                        let quad = read(self, own, 0);
                        self.graph().pick(quad, [step as u16])
                    })
                    .collect(),
                false => (0..size).step_by(QUAD as usize).map(|own| read(self, own, step)).collect(),
            };
            self.graph().apply(Op::Concat, &parts)
        };
        (0..QUAD).map(at).collect()
    }

    pub fn tile(&mut self, nest: &Launch, tiling: Tiling, thread_tile: ThreadTile) -> Result<Id> {
        let found = Matmul::of(self.scheduler, nest).ok_or_else(no_contraction)?;
        let (dtype, slots, own_depth) = (
            self.read().dtype(found.reduce),
            thread_tile.rows * thread_tile.columns,
            tiling.depth / thread_tile.slices,
        );
        let are_quads = [thread_tile.rows, thread_tile.columns, own_depth]
            .iter()
            .all(|&size| size >= QUAD && size.is_power_of_two());
        let fits = are_quads
            && slots <= 128
            && thread_tile.rows <= tiling.rows
            && thread_tile.columns <= tiling.columns
            && thread_tile.slices.is_power_of_two();
        ensure!(
            fits,
            Schedule,
            "an item's rows, columns and depth must be powers of two from {QUAD} on, inside the tile"
        );
        let (tile, counts) = (
            self.start_tile(&found, found.factors, tiling, false)?,
            [tiling.rows / thread_tile.rows, tiling.columns / thread_tile.columns],
        );
        let (results, cleared) = self.zeros(dtype, slots);
        let fuses = dtype.is_float() && !self.scheduler.target().lacks(Op::Fma, dtype, dtype);
        let (step, memories) = self.start_steps(&tile, &[], false)?;
        let (earlier, item) = (self.after(results, &[cleared, step]), self.item());
        let ((slice, places), mut sums) = (self.seat(item, counts), self.own(earlier, item));
        for quad in (0..own_depth).step_by(QUAD as usize) {
            let deep = self.sum(&[(slice, own_depth)], quad);
            let lefts = self.read_quad(&tile.panels[0], memories[0], [places[0], deep], thread_tile.rows);
            let rights = self.read_quad(&tile.panels[1], memories[1], [places[1], deep], thread_tile.columns);
            for (left, right) in lefts.into_iter().zip(rights) {
                let graph = self.graph();
                let left = graph.pick(left, (0..slots).map(|slot| (slot / thread_tile.columns) as u16));
                let right = graph.pick(right, (0..slots).map(|slot| (slot % thread_tile.columns) as u16));
                let term = graph.apply(Op::Mul, &[left, right]);
                sums = if fuses {
                    graph.apply(Op::Fma, &[left, right, sums])
                } else {
                    graph.apply(Op::Add, &[term, sums])
                };
            }
        }
        let store = self.set_own(earlier, item, sums);
        let phase = self.end(&[store], &[item]);
        let steps = self.end(&[phase], &[step]);
        let results = self.after(results, &[cleared, steps]);
        let widest = Space::widest(self.read(), &found.sides[1], QUAD).lanes;
        let lanes = if tile.panels[1].factor.is_k_major {
            1
        } else if thread_tile.slices > 1 {
            QUAD
        } else {
            widest
        };
        let (item, row) = (self.item(), self.range(thread_tile.rows, AxisKind::Unroll));
        let (run, lane) =
            (self.range(thread_tile.columns / lanes, AxisKind::Unroll), self.range(lanes, AxisKind::Vector));
        let ((slice, places), first) = (self.seat(item, counts), self.by(Op::Mul, run, lanes));
        let (own, index) =
            (self.of_item(results, item), self.sum(&[(row, thread_tile.columns), (first, 1), (lane, 1)], 0));
        let value = self.load(own, index, 1);
        let (tile_row, column) = (
            self.spread(&tile.panels[0], places[0], counts[0], row),
            self.spread(&tile.panels[1], places[1], counts[1], first),
        );
        if thread_tile.slices == 1 {
            let tile_run = self.by(Op::FloorDiv, column, lanes);
            let store = self.store_result(nest, &found, &tile, [tile_row, tile_run, lane], (found.reduce, value))?;
            let phase = self.end(&[store], &[item, row, run, lane]);
            return Ok(self.finish(phase));
        }
        let size = tiling.rows * tiling.columns;
        let (parts, index) = (
            self.shared(dtype, thread_tile.slices * size),
            self.sum(&[(slice, size), (tile_row, tiling.columns), (column, 1), (lane, 1)], 0),
        );
        let store = self.store(parts, index, value, &[]);
        let fill = self.end(&[store], &[item, row, run, lane]);
        let parts = self.after(parts, &[fill]);
        self.store_from_shared(
            nest,
            &found,
            &tile,
            (found.reduce, parts),
            [thread_tile.slices, tiling.columns, widest.min(size / self.items).max(1)],
        )
    }

    /// Runs the nest's store with all items in step along the rows. One of its nodes is the sum of the copies of a tile
    /// that a shared local holds.
    pub fn store_from_shared(
        &mut self,
        nest: &Launch,
        found: &Matmul,
        tile: &Tile,
        (node, parts): (Id, Id),
        [copies, pitch, lanes]: [u64; 3],
    ) -> Result<Id> {
        let [rows, columns] = [0, 1].map(|side| tile.panels[side].width);
        let runs = rows * columns / lanes;
        let (item, copy) = (self.item(), self.range(runs.div_ceil(self.items), AxisKind::Unroll));
        let (lane, part) = (self.range(lanes, AxisKind::Vector), self.range(copies, AxisKind::Unroll));
        let (position, runs) = (self.sum(&[(copy, self.items), (item, 1)], 0), self.number(runs));
        let (position, is_needed) = self.clamp(position, runs);
        let (row, run) = self.divide(position, columns / lanes);
        let index = self.sum(&[(part, rows * pitch), (row, pitch), (run, lanes), (lane, 1)], 0);
        let value = self.load(parts, index, 1);
        let value = if copies > 1 { self.graph().reduce(Op::Add, value, &[part]) } else { value };
        let store = self.store_result(nest, found, tile, [row, run, lane], (node, value))?;
        let store = self.gated(store, is_needed.as_slice());
        let phase = self.end(&[store], &[item, copy, lane]);
        Ok(self.finish(phase))
    }
}
