//! Picks the tiles for a sum of products, by a model of their cycles.

use super::super::{Dimension, Scheduler, Step, Tail};
use super::Launch;
use super::group::Space;
use super::heuristic::{Part, power_below};
use super::panels::{CHUNK, Factor, LINE};
use super::plan::{Moves, Plan, ThreadTile, Tiling};
use super::split::{self, can_split};
use super::tiles::Matmul;
use super::unpacking::stored_factors;
use crate::error::Result;
use crate::lower::analysis::{
    cast_load, contiguous_pair, extent, fixed_count, loads_under, number, points, read_stride,
};
use crate::uop::{DType, Engine, Graph, Id};

/// Products below which tiles do not repay their code.
pub(super) const SMALLEST_CONTRACTION: u64 = 1 << 17;
/// Terms that one accumulator of a tile takes; deeper sums are split (split-K).
const DEEPEST_TILE: u64 = 1 << 14;
/// Results that take longer to store one by one than a launch does.
const MANY_SCATTERED: u64 = 1 << 18;
/// Cycles that a group takes to start and finish a tile, and that one more launch takes.
const TILE_CYCLES: u64 = 2000;
const LAUNCH_CYCLES: u64 = 4000;
/// The same for the launch that adds up the parts of a product that is not of halves, on the scale of those tiles' speeds.
const COMBINING_CYCLES: u64 = 6000;

/// Shared memory that holds three stages of none of the large tiles.
const SMALL_ROOM: u64 = 64 << 10;

/// The parts that a depth may be cut into.
const PARTS: [u64; 21] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 16, 24, 28, 32, 48, 56, 64, 112, 128, 256];

/// Rows, columns, depth, an item's rows and columns, the slices of the depth, and multiply-adds a cycle of one multiprocessor.
const TILES: [[u64; 7]; 9] = [
    [128, 256, 32, 8, 16, 1, 100],
    [128, 128, 32, 8, 8, 1, 88],
    [64, 128, 32, 8, 8, 2, 80],
    [64, 64, 32, 8, 4, 2, 70],
    [128, 32, 16, 4, 4, 1, 55],
    [128, 16, 16, 4, 4, 1, 40],
    [32, 64, 32, 4, 4, 2, 52],
    [32, 32, 32, 4, 4, 4, 45],
    [16, 16, 64, 4, 4, 8, 20],
];
/// Those for targets that keep results in local memory.
const PLAIN_TILES: [[u64; 7]; 2] = [[64, 32, 16, 4, 4, 1, 40], [16, 16, 16, 4, 4, 4, 15]];
/// Rows, columns, lines of depth, stages, and multiply-adds of halves a cycle. Thin tiles wait for memory, so they
/// need many bytes under way. The thinnest leave room for a group of the next kernel to start.
const MATRIX_TILES: [[u64; 5]; 9] = [
    [128, 256, 1, 4, 3000],
    [128, 128, 1, 3, 2500],
    [128, 64, 1, 4, 1500],
    [64, 128, 1, 4, 1450],
    [64, 64, 1, 4, 1100],
    [64, 16, 1, 4, 200],
    [64, 16, 2, 5, 450],
    [64, 32, 4, 4, 750],
    [64, 64, 2, 6, 1150],
];
/// One more for a side that it covers. Two such groups share a multiprocessor, and memory stays busy between their tiles.
const THIN_TILE: [u64; 5] = [64, 64, 2, 3, 1600];
/// Those for a few columns and a gathered depth, as in a convolution that makes few channels. Many share a multiprocessor.
const NARROW_TILES: [[u64; 5]; 2] = [[128, 32, 1, 2, 1100], [128, 16, 1, 2, 650]];
/// Rows, columns and speed of tiles with no ring, which repay their size where a ring has no room. The speeds are those of
/// a product of 4096³ in 48 KiB of an H200, on the scale of the others.
const RINGLESS_TILES: [[u64; 3]; 3] = [[256, 128, 2480], [256, 64, 1980], [128, 128, 1680]];
/// Those for two products that share a factor, with the multiply-adds of one.
const TWIN_TILES: [[u64; 5]; 4] =
    [[128, 128, 1, 4, 1500], [64, 16, 2, 3, 225], [64, 32, 2, 5, 400], [64, 64, 2, 4, 650]];
/// The columns of persistent tiles, of which one makes the last wave nearly full.
const PERSISTENT_COLUMNS: [u64; 7] = [256, 224, 192, 160, 128, 96, 64];
/// The multiply-adds a cycle of the widest, and the terms past which a long ring repays its start for the narrow ones.
const PERSISTENT_SPEED: u64 = 3300;
const NARROW_DEPTH: u64 = 1024;
/// Rows, columns, stages, and multiply-adds a cycle for `f32` in parts.
const SPLIT_TILES: [[u64; 4]; 3] = [[128, 128, 2, 275], [128, 64, 3, 240], [64, 64, 2, 215]];
/// The elements that a device splits into parts in a cycle.
const SPLIT_RATE: u64 = 192;

/// The persistent tiles of some rows for factors of a dtype whose rings fit this many bytes, each with its multiply-adds
/// a cycle.
fn persistent_tiles(
    rows: u64,
    dtype: DType,
    depth: u64,
    has_twin: bool,
    room: u64,
) -> impl Iterator<Item = (Tiling, u64)> {
    let (products, bytes) = (1 + u64::from(has_twin), dtype.bytes() as u64);
    let suits = move |&columns: &u64| match bytes {
        1 => columns == 256,
        2 => columns * products <= 256 && (columns >= 128 || depth > NARROW_DEPTH),
        _ => false,
    };
    PERSISTENT_COLUMNS.into_iter().filter(suits).filter(move |_| depth * bytes > LINE).map(move |columns| {
        let all = columns * products;
        let stages = (room / (LINE * (rows + all.next_power_of_two()))).clamp(3, 8);
        let ahead = stages - if dtype.scalar().is_fp8() { 1 } else { 2 };
        let tiling = Tiling { ahead, is_persistent: true, ..Tiling::new([rows, columns, LINE / bytes], stages) };
        // Shared memory bounds all but the widest: each warp group reads the whole of the right panel.
        (tiling, PERSISTENT_SPEED * columns / (64 * 128 / rows + all * 3 / 4) * 2 / bytes)
    })
}

/// The cycles that a tile takes to start and finish. Where two groups fit a multiprocessor, one works meanwhile.
fn ends(plan: Plan, tiling: Tiling, bytes: u64, waves: u64, room: u64) -> u64 {
    let Plan::TensorCores(_, Moves { splits, has_twin, .. }) = plan else { return TILE_CYCLES };
    if tiling.is_persistent {
        return TILE_CYCLES / 8;
    }
    let bytes = bytes * tiling.stages * tiling.depth * (tiling.rows + tiling.columns);
    let fit_twice = !splits && !has_twin && 2 * bytes <= room && tiling.rows * tiling.columns <= 128 * 128;
    let is_hidden = fit_twice && waves > 1;
    (TILE_CYCLES + tiling.rows * tiling.columns / 8) >> u32::from(is_hidden)
}

/// Whether the tail of a split can lose its mask, which would take the product off its tiles.
fn can_unmask(graph: &Graph, found: &Matmul, range: Id) -> bool {
    found.factors.iter().all(|&factor| cast_load(graph, factor).is_some() && graph.depends_on(factor, range))
}

/// A plan whose ring suits the number of its groups. A thin tile waits for memory, so a second wave would start too
/// late, and two groups share a multiprocessor instead. One that is alone there, and gathers many terms along several
/// axes or takes `f32` in parts, hides that behind a deeper ring.
fn with_ring_for(plan: Plan, waves: u64, gathered: u64, bytes: u64, room: u64) -> Plan {
    if let (Plan::TensorCores(Tiling { rows, columns, depth, stages, .. }, moves @ Moves { splits: true, .. }), 1) =
        (plan, waves)
    {
        let fitting = room / (split::PARTS * LINE * (rows + columns));
        return Plan::TensorCores(Tiling::new([rows, columns, depth], fitting.max(stages)), moves);
    }
    let Plan::TensorCores(mut tiling, moves @ Moves { splits: false, has_twin: false, .. }) = plan else { return plan };
    if tiling.is_persistent {
        return plan;
    }
    let stage = bytes * tiling.depth * (tiling.rows + tiling.columns);
    if tiling.depth * bytes > LINE {
        tiling.depth >>= u32::from(waves > 1 && 2 * tiling.stages * stage > room);
    } else if waves == 1 && gathered >= 16 * tiling.depth && bytes == 2 && room >= 6 * stage {
        (tiling.stages, tiling.ahead) = (6, 4);
    }
    Plan::TensorCores(tiling, moves)
}

impl Scheduler<'_> {
    /// What copies of both factors cost, in elements that are read in order. One that slides along whole channels has
    /// no more than what it reads, and any other is padded to whole lines.
    fn copied_elements(&mut self, found: &Matmul) -> u64 {
        let elements = |side: usize| {
            let (value, dimensions) = (found.factors[side], self.footprint(found.reduce, found.factors[side]));
            let (graph, depth) = (&*self.graph, points(self.graph, &found.depth).max(1));
            let is_channel = |&last: &Id| {
                extent(graph, last).is_multiple_of(8) && dimensions.contains(&Dimension::Axis(number(graph, last)))
            };
            let all =
                (points(graph, graph.open_ranges(value)) / depth).saturating_mul(depth.next_multiple_of(LINE / 2));
            let slides = dimensions.iter().any(|dimension| matches!(dimension, Dimension::Window(..)));
            match loads_under(graph, value).map(|load| graph.size(graph.sources(load)[0])).max() {
                Some(read)
                    if slides
                        && [&found.depth, &found.sides[side]].iter().any(|own| own.last().is_some_and(is_channel)) =>
                {
                    all.min(read)
                }
                _ if Factor::new(graph, value, &found.sides[side], &found.depth).lanes > 1 => all,
                _ => all.saturating_mul(2),
            }
        };
        [0, 1].map(elements).into_iter().fold(0, u64::saturating_add)
    }

    /// How to cut the depth into about this many parts, each of whole steps.
    fn part_of(&self, found: &Matmul, parts: u64, step: u64) -> Option<Part> {
        let graph = &*self.graph;
        let whole = |range: Id| if found.depth.last() == Some(&range) { step } else { 1 };
        let divides = |&range: &Id| {
            fixed_count(graph, range).is_some_and(|count| (count as u64).is_multiple_of(parts * whole(range)))
        };
        // A mask along a factor's lines would keep it from being read in vectors.
        let may_mask = |&range: &Id| {
            parts.is_power_of_two()
                && fixed_count(graph, range).is_some_and(|count| count as u64 >= parts * whole(range))
                && can_unmask(graph, found, range)
                && found.factors.iter().all(|&factor| read_stride(graph, factor, range) > 1)
        };
        let range =
            found.depth.iter().copied().rfind(divides).or_else(|| found.depth.iter().copied().find(may_mask))?;
        Some((number(graph, range), extent(graph, range).div_ceil(parts).next_multiple_of(whole(range))))
    }

    /// The plans that could tile a contraction, each with its cycles and the parts that the depth is cut into.
    fn tilings(&mut self, found: &Matmul, may_split: bool, has_twin: bool) -> Vec<(u64, Plan, Option<Part>)> {
        // Six products of parts are faster than one of `f32` only where they run beside the items' own work.
        let splits = self.target().has_engine(Engine::Matrix) && can_split(self.graph, found, self.target());
        let copied = splits.then(|| self.copied_elements(found));
        let (graph, warps) = (&*self.graph, self.target().warps());
        let plain = found.clone().with_plain_sides(graph);
        let [rows, columns, depth, batch] =
            [&found.sides[0], &found.sides[1], &found.depth, &found.batch].map(|ranges| points(graph, ranges));
        let room = warps.map_or(self.target().local_bytes(), |warps| warps.shared_bytes);
        let dtype = found.matrix_dtypes(graph, self.target()).map(|[left, _]| left);
        let (on_matrix_units, is_fp8) =
            (dtype.map(|own| own.bytes() as u64), dtype.is_some_and(|own| own.scalar().is_fp8()));
        // Each with its tiling, its speed, and the cycles that come before it.
        let mut plans: Vec<(Plan, Tiling, u64, u64)> = Vec::new();
        if self.unpacks(found) {
            // Past a few columns the other factor's panels are most of what a group reads, so it shares them among more rows.
            let is_wide = columns > 64;
            let own = if depth < 1024 { 64 } else { 256 >> u32::from(columns > 32) };
            let tiling = Tiling::new([64 << u32::from(is_wide), columns.next_power_of_two().clamp(16, 128), own], 3);
            let (first, tiles) =
                (found.depth[0], batch * rows.div_ceil(tiling.rows) * columns.div_ceil(tiling.columns));
            // Weights that are not fetched ahead need many other groups to hide the wait for them.
            let left = Factor::new(graph, found.factors[0], &found.sides[0], &found.depth);
            let is_fetched_ahead = tiles >= 2 * self.multiprocessors()
                && stored_factors(graph, &left, own).iter().any(|(own, _)| graph.dtype(own.value).bytes() == 1);
            let groups = if is_wide { 2 } else { 16 >> u32::from(is_fetched_ahead) };
            let most = (groups * self.multiprocessors() / tiles).min(depth / (4 * own));
            let divides =
                |parts: &u64| fixed_count(graph, first).is_some_and(|count| (count as u64).is_multiple_of(*parts));
            let parts = (2..=most).rev().filter(|_| may_split).find(divides);
            let plan = Plan::TensorCores(tiling, Moves { unpacks: true, ..Moves::default() });
            return vec![(0, plan, parts.map(|parts| (number(graph, first), extent(graph, first) / parts)))];
        }
        if let Some(bytes) = on_matrix_units {
            // TF32 runs from rounded copies of the factors.
            let copying =
                LAUNCH_CYCLES.saturating_add(batch.saturating_mul(depth).saturating_mul(rows + columns) / 256);
            let before = if bytes == 4 { copying } else { 0 };
            let fits = |&&[rows, columns, lines, stages, _]: &&[u64; 5]| {
                lines == 1
                    || (bytes == 2 && stages * lines * LINE * (rows + columns + u64::from(has_twin) * rows) < room)
            };
            let tiles = if has_twin { &TWIN_TILES[..] } else { &MATRIX_TILES };
            let thin = (!has_twin && rows.min(columns) <= THIN_TILE[1]).then_some(&THIN_TILE);
            let is_narrow = |tile: &&[u64; 5]| !has_twin && found.depth.len() > 1 && columns <= tile[1];
            let tiles = tiles.iter().chain(thin).chain(NARROW_TILES.iter().filter(is_narrow));
            plans.extend(tiles.filter(fits).map(|&[rows, columns, lines, stages, speed]| {
                let stages = stages.min(room / ((rows + columns + u64::from(has_twin) * rows) * LINE));
                // Results leave through the ring, which must hold them however short the depth is.
                let steps = depth.div_ceil(lines * LINE / bytes);
                let stages = stages.min(steps.max(rows / (lines * LINE / 2) + 1)).max(2);
                let ahead = (if stages > 3 && lines == 1 && !is_fp8 { stages - 2 } else { stages - 1 }).min(steps);
                let tiling = Tiling { ahead, ..Tiling::new([rows, columns, lines * LINE / bytes], stages) };
                (Plan::TensorCores(tiling, Moves { has_twin, ..Moves::default() }), tiling, speed * 2 / bytes, before)
            }));
        }
        if let Some(unit) =
            self.target().matrix_unit().filter(|_| room <= SMALL_ROOM && on_matrix_units == Some(2) && !has_twin)
        {
            plans.extend(RINGLESS_TILES.map(|[rows, columns, speed]| {
                let tiling = Tiling { stages: 0, ..Tiling::new([rows, columns, LINE / 2], 1) };
                (Plan::TensorCores(tiling, Moves::default()), tiling, speed, 0)
            }));
            // The first plan decides how the depth is cut, so it must fit. The smallest stays in any case.
            plans.retain(|(_, Tiling { rows, columns, depth, stages, .. }, ..)| {
                let fits = 2 * stages.max(&1) * depth * (rows + columns) <= room
                    && unit.items(*rows) <= self.target().work_group_items();
                fits || rows * columns * depth == 64 * 16 * LINE / 2
            });
        }
        // A thin product waits for memory instead, and results that have no wide stores are better staged.
        let may_persist = (self.target().has_engine(Engine::Box) && found.depth.len() == 1)
            && (rows.min(columns) > 64 && Space::widest(graph, &found.sides[1], CHUNK / 2).lanes == CHUNK / 2);
        if let Some(dtype) = dtype.filter(|_| may_persist) {
            // A tile with more rows than its factor is slow to fill, and one of half the height may waste fewer.
            let may_halve = dtype.bytes() == 2 && (rows < 120 || (rows < 512 && rows.div_ceil(64) % 2 == 1));
            let is_short = may_halve && rows < 120;
            let heights = [(!is_short).then_some(128), may_halve.then_some(64)].into_iter().flatten();
            let tiles = heights.flat_map(|rows| persistent_tiles(rows, dtype, depth, has_twin, room));
            let right = Factor::new(graph, found.factors[1], &found.sides[1], &found.depth);
            let has_lines = |(tiling, _): &(Tiling, u64)| right.is_k_major || tiling.columns.is_multiple_of(LINE / 2);
            plans.extend(tiles.filter(has_lines).map(|(tiling, speed)| {
                let plan = Plan::TensorCores(tiling, Moves { has_twin, ..Moves::default() });
                (plan, tiling, speed, TILE_CYCLES + tiling.rows * tiling.columns / 16)
            }));
        }
        if let Some(copied) = copied.filter(|_| on_matrix_units.is_none()) {
            let before = 2 * LAUNCH_CYCLES + copied / SPLIT_RATE;
            plans.extend(SPLIT_TILES.map(|[rows, columns, stages, speed]| {
                let tiling = Tiling::new([rows, columns, LINE / 2], stages);
                (Plan::TensorCores(tiling, Moves { splits: true, ..Moves::default() }), tiling, speed, before)
            }));
        }
        if on_matrix_units.is_none_or(|bytes| bytes == 4) {
            let is_wide = graph.dtype(found.reduce).bytes() > 4;
            let tiles = if warps.is_some() { &TILES[if is_wide { 3 } else { 0 }..] } else { &PLAIN_TILES[..] };
            plans.extend(tiles.iter().map(|&[rows, columns, depth, own_rows, own_columns, slices, speed]| {
                // A large tile is worth more than a deep ring, where there is no room for both.
                let fits = |stages: u64| 4 * stages * depth * (rows + columns + 8) <= room;
                let stages = if warps.is_some() && (fits(3) || room > SMALL_ROOM) { 3 } else { 2 };
                let halvings =
                    (0..2).take_while(|&done| room <= SMALL_ROOM && 8 * (depth >> done) * (rows + columns + 8) > room);
                let depth = depth >> halvings.count();
                let tiling = Tiling::new([rows, columns, depth], stages);
                (Plan::Tile(tiling, ThreadTile { rows: own_rows, columns: own_columns, slices }), tiling, speed, 0)
            }));
        }
        let combining = if on_matrix_units.is_some() { LAUNCH_CYCLES } else { COMBINING_CYCLES };
        // The partial results that are added up in a cycle. A thin product has too few to keep the device busy.
        let rate = if on_matrix_units.is_some() && rows.min(columns) > 64 { 512 } else { 256 };
        let mut costed = Vec::new();
        for (plan, tiling, speed, before) in plans {
            let Matmul { batch: own, sides, .. } = if tiling.is_persistent { &plain } else { found };
            let [down, across] =
                [(0, tiling.rows), (1, tiling.columns)].map(|(at, side)| points(graph, &sides[at]).div_ceil(side));
            let tiles = points(graph, own).saturating_mul(down * across);
            for parts in PARTS.into_iter().filter(|&parts| parts == 1 || may_split) {
                let part = self.part_of(found, parts, tiling.depth);
                let own = part.map_or(depth, |(axis, size)| depth / self.extent(axis).max(1) * size);
                let (work, summing) = (
                    tiling.rows * tiling.columns * own.next_multiple_of(tiling.depth),
                    (batch * rows * columns).saturating_mul(parts) / rate,
                );
                let waves = tiles.saturating_mul(parts).div_ceil(self.multiprocessors());
                let cycles = waves
                    .saturating_mul(work / speed + ends(plan, tiling, on_matrix_units.unwrap_or(2), waves, room))
                    .saturating_add(before);
                let gathered = if found.depth.len() > 1 { own } else { 0 };
                let plan = with_ring_for(plan, waves, gathered, on_matrix_units.unwrap_or(2), room);
                match part {
                    _ if parts == 1 => costed.push((cycles, plan, None)),
                    Some(_) => costed.push((cycles.saturating_add(combining + summing), plan, part)),
                    None => {}
                }
            }
        }
        costed.sort_by_key(|&(cycles, ..)| cycles);
        costed
    }

    /// How to split a float sum that is too deep for a tile, whose accumulators no later pass can put in blocks.
    fn part_of_deep_sum(&self, found: &Matmul) -> Option<Part> {
        let (graph, mut room) = (&*self.graph, DEEPEST_TILE);
        let is_too_long = |&&range: &&Id| {
            room /= extent(graph, range).max(1);
            room == 0
        };
        let &range = found.depth.iter().rev().find(is_too_long).filter(|_| graph.dtype(found.reduce).is_float())?;
        let inside = found.depth.iter().rev().take_while(|&&other| other != range).copied().collect::<Vec<_>>();
        let (most, count) = (DEEPEST_TILE / points(graph, &inside), fixed_count(graph, range));
        let even =
            count.and_then(|count| (most.div_ceil(16)..=most).rfind(|&size| (count as u64).is_multiple_of(size)));
        let size = even.or(can_unmask(graph, found, range).then(|| power_below(most)))?;
        Some((number(graph, range), size))
    }

    fn unpacks(&self, found: &Matmul) -> bool {
        found.is_packed && self.multiplies_halves(found)
    }

    fn multiplies_halves(&self, found: &Matmul) -> bool {
        found.matrix_dtypes(self.graph, self.target()).is_some_and(|[left, _]| left.bytes() == 2)
    }

    /// Returns whether the nest's only two long sums are products of halves that share a factor, and have one plan.
    fn plan_twins(&mut self, slot: u32, nest: &Launch, found: &Matmul) -> bool {
        self.other_long_reductions(nest, found.reduce).len() == 1
            && self.multiplies_halves(found)
            && found.twin(self, nest).is_some()
            && self.tilings(found, false, true).into_iter().any(|(_, plan, _)| self.try_plan(slot, plan))
    }

    /// Pads the channels of a convolution of halves with zeros to whole chunks. Its input is then copied once, where it
    /// would be copied for each tap. Returns whether it has.
    fn pad_channels(&mut self, found: &Matmul) -> bool {
        if !self.multiplies_halves(found) || found.depth.len() < 2 {
            return false;
        }
        let (summed, lanes) = (self.numbers(&found.depth), CHUNK / 2);
        let longest = summed.iter().map(|&axis| self.extent(axis)).max().unwrap_or(0);
        let channels = found.factors.into_iter().find_map(|factor| {
            let dimensions = self.footprint(found.reduce, factor);
            let is_channel = |&axis: &u32| dimensions.contains(&Dimension::Axis(axis));
            let slides = dimensions.iter().any(|dimension| matches!(dimension, Dimension::Window(..)));
            summed.iter().copied().rfind(is_channel).filter(|_| slides)
        });
        let Some((axis, count)) = channels.map(|axis| (axis, self.extent(axis))) else { return false };
        let padded = count.next_multiple_of(lanes);
        (count + 1..=3 * count).contains(&padded)
            && padded >= longest
            && self.attempt(|scheduler| {
                scheduler.split(axis, padded, Tail::Mask)?;
                scheduler.apply(Step::Unmask(axis))
            })
    }

    /// Merges the last axis of a side with the one around it, if it is no whole number of chunks. Returns whether it has.
    fn join_short_lines(&mut self, store: Id, found: &Matmul) -> bool {
        let graph = &*self.graph;
        let pair = found.sides.iter().find_map(|side| {
            let last = side.last_chunk::<2>().filter(|last| !extent(graph, last[1]).is_multiple_of(CHUNK / 2))?;
            contiguous_pair(graph, store, last)
        });
        pair.is_some_and(|(outer, inner)| {
            self.apply(Step::Merge(number(self.graph, outer), number(self.graph, inner))).is_ok()
        })
    }

    /// Returns whether the nest has its plan.
    pub(super) fn plan_contraction(&mut self, slot: u32, may_split: bool) -> Result<bool> {
        let (nest, graph) = (self.launch_of(slot)?, &*self.graph);
        let Some(found) = Matmul::of(self, &nest) else { return Ok(false) };
        let [rows, columns, depth] =
            [&found.sides[0], &found.sides[1], &found.depth].map(|ranges| points(graph, ranges));
        let fewest = if found.matrix_dtypes(graph, self.target()).is_some() && rows.max(columns) >= 64 { 2 } else { 8 };
        if (rows.min(columns) < fewest && !self.unpacks(&found))
            || depth < 8
            || points(graph, &nest.ranges).saturating_mul(depth) < SMALLEST_CONTRACTION
        {
            return Ok(false);
        }
        if self.pad_channels(&found) || self.join_short_lines(nest.store, &found) {
            return self.plan_contraction(slot, may_split);
        }
        let graph = &*self.graph;
        // A result that serves several points is computed once.
        if found.batch.iter().any(|&range| !graph.depends_on(found.reduce, range)) {
            return self.hoist_reduction(&nest.ranges, found.reduce, None).map(|()| false);
        }
        let is_busy = points(graph, &nest.ranges) >= self.multiprocessors() / 2 * 64 * columns.min(64);
        if is_busy && depth <= DEEPEST_TILE && !self.unpacks(&found) && self.plan_twins(slot, &nest, &found) {
            return Ok(true);
        }
        if let Some(&other) = self.other_long_reductions(&nest, found.reduce).first() {
            return self
                .hoist_reduction(&nest.ranges, other, None)
                .and_then(|()| self.plan_contraction(slot, may_split));
        }
        let mut tilings = self.tilings(&found, may_split, false);
        let first = self.choose(0, &[1, 2, 3, 4, 5, 6, 7]).min(tilings.len() - 1);
        tilings.swap(0, first);
        // Stores of single elements take longer than a second kernel that puts whole tiles in order.
        let order = found.scattered_order(self.graph, &nest);
        let part = tilings.first().and_then(|&(.., part)| part).or_else(|| self.part_of_deep_sum(&found));
        if part.is_some() || (order.is_some() && points(self.graph, &nest.ranges) >= MANY_SCATTERED) {
            return self.hoist_reduction(order.as_ref().unwrap_or(&nest.ranges), found.reduce, part).map(|()| false);
        }
        Ok(tilings.into_iter().filter(|(.., part)| part.is_none()).any(|(_, plan, _)| self.try_plan(slot, plan)))
    }
}
