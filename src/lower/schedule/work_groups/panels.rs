//! The factors of a sum of products on their way through shared memory.

use super::super::Dimension;
use super::super::staging::as_window;
use super::group::{Group, Point, Space};
use super::split::{PARTS, part_of};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{Linear, extent, fixed_count, minimum, number, points, read_stride};
use crate::lower::groups::is_box_copy;
use crate::lower::loops::row_major;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Layout, Matrix, Op, Sources};

/// The bytes that one copy moves, and those of a line of a matrix unit's panel.
pub(super) const CHUNK: u64 = 16;
pub(super) const LINE: u64 = 128;
/// Elements that a packed copy of a factor may take.
const LARGEST_COPY: u64 = 1 << 30;

/// Whether `lanes` neighbours along a range can be loaded at once, from an address that is a multiple of them.
pub(super) fn is_consecutive(graph: &Graph, value: Id, range: Id, lanes: u64) -> bool {
    let varying = graph.postorder_where(value, |id| !graph.op(id).is_memory() && graph.depends_on(id, range));
    let fits = |load: Id| {
        let index = Linear::of(graph, graph.sources(load)[1]);
        index.stride(graph, range) == Some(1)
            && index.without(range).split(lanes as i64).1 == Linear::default()
            && graph.gate(load).is_none_or(|gate| !graph.depends_on(gate, range))
    };
    fixed_count(graph, range).is_some_and(|count| count % lanes as i64 == 0)
        && varying.into_iter().filter(|&id| graph.op(id) == Op::Load).all(fits)
}

/// One factor, as a matrix of its own ranges by the summed ones.
#[derive(Clone)]
pub(super) struct Factor {
    pub value: Id,
    pub width: Sources,
    pub depth: Sources,
    /// Whether it is read along the depth, and how many elements at once.
    pub is_k_major: bool,
    pub lanes: u64,
    /// Whether a copy of it is to be rounded.
    pub rounds_to_tf32: bool,
    /// The range over its `bf16` parts, if a copy of it is to hold those.
    pub part: Option<Id>,
}

impl Factor {
    pub fn new(graph: &Graph, value: Id, width: &[Id], depth: &[Id]) -> Self {
        let lanes = CHUNK / graph.dtype(value).bytes() as u64;
        let [across, deep] =
            [width, depth].map(|ranges| ranges.last().is_some_and(|&last| is_consecutive(graph, value, last, lanes)));
        let [near_across, near_deep] =
            [width, depth].map(|ranges| ranges.last().map_or(u64::MAX, |&last| read_stride(graph, value, last)));
        let is_k_major = deep || (!across && near_deep < near_across);
        let lanes = if deep || across { lanes } else { 1 };
        Self { value, width: width.into(), depth: depth.into(), is_k_major, lanes, rounds_to_tf32: false, part: None }
    }

    pub fn transposed(self) -> Self {
        Self { width: self.depth, depth: self.width, is_k_major: !self.is_k_major, ..self }
    }

    /// The bytes of an element of its copy.
    fn copied_bytes(&self, graph: &Graph) -> u64 {
        if self.part.is_some() { 2 } else { graph.dtype(self.value).bytes() as u64 }
    }
}

/// How a factor's part of a tile lies in shared memory.
#[derive(Clone)]
pub(super) struct Panel {
    pub factor: Factor,
    pub width: u64,
    pub depth: u64,
    /// That of its lines, if tensor cores read it. Otherwise lines along the depth are padded, so that neighbours lie in
    /// other banks.
    swizzled: Option<Layout>,
    element_bytes: u64,
}

impl Panel {
    /// The same memory, as the panel of the transposed factor.
    pub fn transposed(self) -> Self {
        Self { factor: self.factor.transposed(), width: self.depth, depth: self.width, ..self }
    }

    /// The number of lines, and their length.
    fn lines(&self) -> (u64, u64) {
        if self.factor.is_k_major { (self.width, self.depth) } else { (self.depth, self.width) }
    }

    fn pitch(&self) -> u64 {
        self.lines().1 + if self.factor.is_k_major && self.swizzled.is_none() { CHUNK / self.element_bytes } else { 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.size() * self.element_bytes
    }

    fn size(&self) -> u64 {
        self.swizzled.as_ref().map_or(self.lines().0 * self.pitch(), Layout::span)
    }
}

/// Where a panel's contents come from: its number among the blocks of the factor's own points and among those of the
/// depth, and the points of the other ranges.
pub(super) struct Source {
    pub blocks: [Id; 2],
    pub batch: Point,
    /// The row past which a box does not start.
    pub last_row: Option<u64>,
}

impl Source {
    pub fn new(blocks: [Id; 2], batch: &Point) -> Self {
        Self { blocks, batch: batch.clone(), last_row: None }
    }
}

/// A depth that is one of several parts of a longer one, of which the last is cut short.
struct DepthPart {
    number: Id,
    total: u64,
}

impl DepthPart {
    /// The one whose end the gate of a panel's load tests, if the parts lie in a row and are whole panels.
    fn of(graph: &Graph, gate: Id, index: &Linear, panel: &Panel) -> Option<Self> {
        let (Op::Lt, &[position, total], &[depth]) = (graph.op(gate), graph.sources(gate), &panel.factor.depth[..])
        else {
            return None;
        };
        let (position, size) = (Linear::exact(graph, position)?, fixed_count(graph, depth)?);
        let earlier = position.without(depth);
        let &[(number, step)] = &earlier.terms[..] else { return None };
        let fits = (position.stride(graph, depth), step, earlier.constant) == (Some(1), size, 0)
            && (graph.op(number) == Op::Range && !panel.factor.width.contains(&number))
            && index.stride(graph, number)? == index.stride(graph, depth)?.checked_mul(size)?
            && (size as u64).is_multiple_of(panel.depth);
        fits.then_some(Self { number, total: graph.const_int(total)?.try_into().ok().filter(|&total| total > 0)? })
    }
}

impl Group<'_, '_> {
    /// The factor as a copy that a kernel of its own makes, along a depth that is padded with zeros to whole chunks.
    /// `order` has what each of the low bits of a position along the depth adds to its place in the copy.
    pub fn packed(&mut self, factor: &Factor, batch: &[Id], order: &[u32]) -> Result<Factor> {
        let graph = self.read();
        let own: Sources = batch
            .iter()
            .filter(|&&range| graph.depends_on(factor.value, range))
            .chain(&factor.width)
            .copied()
            .collect();
        let length = points(graph, &factor.depth).next_multiple_of(LINE / factor.copied_bytes(graph));
        let size = points(graph, &own).saturating_mul(length);
        ensure!(size <= LARGEST_COPY, Schedule, "a packed factor would have {size} elements");
        let (mut point, mut written, mut read) = (Point::default(), Vec::new(), Vec::new());
        for range in own {
            let fresh = self.range_to(self.read().sources(range)[0], AxisKind::Loop);
            point.pairs.push((range, fresh));
            written.push((fresh, extent(self.read(), range)));
            read.push((range, extent(self.read(), range)));
        }
        let [position, depth] = [(); 2].map(|()| self.range(length, AxisKind::Loop));
        let bit = |place: usize| order.iter().position(|&base| base == 1 << place).map_or(0, |bit| 1 << bit);
        let mut source = position;
        if !order.is_empty() {
            let (high, low) = self.divide(position, 1 << order.len());
            let low = self.graph().flipped(&[(low, &(0..order.len()).map(bit).collect::<Vec<u32>>())]);
            source = self.sum(&[(high, 1 << order.len()), (low, 1)], 0);
        }
        let value = if let [only] = factor.depth[..] {
            // Left unclamped, a load keeps its stride, and is gated instead.
            point.pairs.push((only, source));
            let inside = self.apply(Op::Lt, source, self.read().sources(only)[0]);
            let value = self.at(factor.value, &point)?;
            self.or_else(value, &[inside], 0)
        } else {
            let point = point.and(&self.locate(&Space::new(&factor.depth, 1), source, None));
            let value = self.at(factor.value, &point)?;
            self.or_else(value, &point.inside, 0)
        };
        written.push((position, length));
        read.push((depth, length));
        let value = self.copied(factor, value, written, read)?;
        Ok(Factor::new(self.read(), value, &factor.width, &[depth]))
    }

    /// Has a kernel of its own store a value at every point of `written`, and loads it at `read`.
    fn copied(
        &mut self,
        factor: &Factor,
        value: Id,
        mut written: Vec<(Id, u64)>,
        mut read: Vec<(Id, u64)>,
    ) -> Result<Id> {
        let mut value = if factor.rounds_to_tf32 { self.rounded_to_tf32(value) } else { value };
        if let Some(part) = factor.part {
            // The parts of a line lie together, so that all are made while it is in the cache.
            let (own, place) = (self.range(PARTS, AxisKind::Loop), written.len() - 1);
            value = part_of(self.graph(), value, own);
            written.insert(place, (own, PARTS));
            read.insert(place, (part, PARTS));
        }
        let ranges: Sources = written.iter().map(|&(range, _)| range).collect();
        let param = self.scheduler.new_param(self.read().dtype(value), points(self.read(), &ranges))?;
        let index = row_major(self.graph(), &written);
        let store = self.store(param, index, value, &[]);
        let fill = self.end(&[store], &ranges);
        let (memory, index) = (self.after(param, &[fill]), row_major(self.graph(), &read));
        Ok(self.load(memory, index, 1))
    }

    /// A factor that slides, as in a convolution, as a padded copy with no element twice and consecutive channels.
    pub fn windowed(&mut self, factor: &Factor, reduce: Id) -> Option<Result<Factor>> {
        let (bytes, mut dimensions) =
            (factor.copied_bytes(self.read()), self.scheduler.footprint(reduce, factor.value));
        dimensions.iter().find(|dimension| matches!(dimension, Dimension::Window(..)))?;
        let whole = |&range: &Id| {
            let is_even = (fixed_count(self.read(), range)? as u64).is_multiple_of(CHUNK / bytes);
            Some(Dimension::Axis(number(self.read(), range))).filter(|own| is_even && dimensions.contains(own))
        };
        // Only halves can lie across the depth.
        let deepest =
            factor.depth.last().into_iter().chain(factor.width.last().filter(|_| bytes == 2)).find_map(whole)?;
        dimensions.sort_by_key(|&dimension| dimension == deepest);
        let (mut value, mut point, mut written, mut read) = (factor.value, Point::default(), Vec::new(), Vec::new());
        for dimension in dimensions {
            let (Dimension::Axis(axis) | Dimension::Window(_, _, axis)) = dimension;
            let range = self.scheduler.range(axis).ok()?;
            let (mut position, mut total) = (range, self.read().sources(range)[0]);
            if let Dimension::Window(outer, stride, _) = dimension {
                let outer = self.scheduler.range(outer).ok()?;
                value = as_window(self.graph(), value, outer, stride.into(), range)?;
                position = self.sum(&[(outer, stride.into()), (range, 1)], 0);
                total = self.number(self.read().bounds(position).max() as u64 + 1);
                point.pairs.push((outer, self.number(0)));
            }
            let fresh = self.range_to(total, AxisKind::Loop);
            point.pairs.push((range, fresh));
            written.push((fresh, extent(self.read(), fresh)));
            read.push((position, extent(self.read(), fresh)));
        }
        Some(self.at(value, &point).and_then(|value| {
            let value = self.copied(factor, value, written, read)?;
            Ok(Factor::new(self.read(), value, &factor.width, &factor.depth))
        }))
    }

    pub fn panel(&mut self, factor: Factor, [width, depth]: [u64; 2], is_swizzled: bool) -> Result<Panel> {
        let dtype: DType = self.read().dtype(factor.value);
        let mut panel = Panel { factor, width, depth, swizzled: None, element_bytes: dtype.bytes() as u64 };
        let ((lines, length), unit) = (panel.lines(), self.scheduler.target().matrix_unit().filter(|_| is_swizzled));
        panel.swizzled = unit.map(|unit| unit.panel([lines, length], panel.element_bytes));
        let fits = if is_swizzled {
            (length * panel.element_bytes).is_multiple_of(LINE) && lines % 8 == 0
        } else {
            length >= panel.factor.lanes
        };
        ensure!(fits, Schedule, "a panel's lines of {length} elements are too short");
        Ok(panel)
    }

    /// The index of an element of a panel.
    pub fn panel_index(&mut self, panel: &Panel, across: Id, deep: Id) -> Id {
        let (line, along) = if panel.factor.is_k_major { (across, deep) } else { (deep, across) };
        match &panel.swizzled {
            Some(layout) => self.graph().flipped(&[(line, &layout.rows), (along, &layout.columns)]),
            None => self.sum(&[(line, panel.pitch()), (along, 1)], 0),
        }
    }

    /// A swizzled panel as a factor of `tile.mma`.
    pub fn factor_tile(&mut self, panel: &Panel, memory: Id) -> Id {
        let (start, lines) = (self.number(0), panel.swizzled.clone().unwrap_or_default());
        self.graph().tile(memory, start, if panel.factor.is_k_major { lines } else { lines.transposed() })
    }

    /// A new local that holds a panel. If `as_box`, that is one `tile.copy`.
    pub fn filled(&mut self, panel: &Panel, source: &Source, as_box: bool) -> Result<Id> {
        let memory = self.shared(self.read().dtype(panel.factor.value), panel.size());
        let fill = match as_box {
            true => self
                .box_copy(panel, memory, source)
                .ok_or_else(|| Error::new(ErrorKind::Schedule, "a panel is no box"))?,
            false => self.fill(panel, memory, source)?,
        };
        Ok(self.after(memory, &[fill]))
    }

    /// The same for several panels: as boxes if that is asked for and all are.
    pub fn all_filled(&mut self, panels: &[(&Panel, Source)], as_boxes: bool) -> Result<Sources> {
        let mut all = |as_box: bool| -> Result<Sources> {
            panels.iter().map(|(panel, source)| self.filled(panel, source, as_box)).collect()
        };
        all(as_boxes).or_else(|_| all(false))
    }

    pub fn no_later(&mut self, row: Id, last: Option<u64>) -> Id {
        last.map_or(row, |last| {
            let last = self.number(last);
            minimum(self.graph(), row, last)
        })
    }

    /// The copy that fills a panel, if the box engine can do that.
    fn box_copy(&mut self, panel: &Panel, memory: Id, source: &Source) -> Option<Id> {
        let (Factor { value, width, depth, is_k_major, .. }, graph) = (&panel.factor, self.read());
        let (Op::Load, &[param, index, ref gate @ ..]) = (graph.op(*value), graph.sources(*value)) else { return None };
        let mut start = Linear::exact(graph, index).filter(|_| graph.bounds(index).min() >= 0)?;
        let part = gate.first().map_or(Some(None), |&gate| DepthPart::of(graph, gate, &start, panel).map(Some))?;
        start = part.as_ref().map_or(start.clone(), |part| start.without(part.number));
        // The points of some ranges and their stride, if they count as one.
        let mut side = |ranges: &[Id]| {
            let (stride, mut total) = (start.stride(graph, *ranges.last()?)?, 1);
            for &range in ranges.iter().rev() {
                (start.stride(graph, range)? == stride.checked_mul(total)?).then_some(())?;
                (start, total) = (start.without(range), total.checked_mul(fixed_count(graph, range)?)?);
            }
            Some((total as u64, u64::try_from(stride).ok()?))
        };
        let (mut sides, mut step) = ([side(width)?, side(depth)?], source.blocks[1]);
        if let Some(DepthPart { number, total }) = part {
            let number = self.at(number, &source.batch).ok()?;
            (step, sides[1].0) = (self.sum(&[(number, sides[1].0 / panel.depth), (step, 1)], 0), total);
        }
        let mut sides = [(sides[0], source.blocks[0], panel.width), (sides[1], step, panel.depth)];
        sides.rotate_left(usize::from(!is_k_major));
        let [((rows, pitch), ..), ((columns, 1), ..)] = sides else { return None };
        let [row, column] = sides.map(|(_, block, length)| self.by(Op::Mul, block, length));
        let row = self.no_later(row, source.last_row);
        let (start, first) = (start.index(self.graph()), self.number(0));
        let (start, matrix) = (self.at(start, &source.batch).ok()?, Matrix::new([rows, columns], pitch));
        let (plain, graph) = (self.read().storage(param), self.graph());
        let to = graph.tile(memory, first, panel.swizzled.clone()?);
        let [tested, copy] = [plain, param].map(|param| {
            let from = graph.apply_with(Op::TileBox, &[param, start, row, column], Arg::Matrix(matrix.into()));
            graph.apply(Op::TileCopy, &[to, from])
        });
        is_box_copy(self.read(), self.scheduler.target(), tested).then_some(copy)
    }

    /// The phase that fills a panel. Past the depth it is zeros.
    fn fill(&mut self, panel: &Panel, memory: Id, source: &Source) -> Result<Id> {
        let (Factor { value, is_k_major, lanes, .. }, (lines, length)) = (&panel.factor, panel.lines());
        let (value, is_k_major, lanes) = (*value, *is_k_major, *lanes);
        let (runs, item) = (length / lanes, self.item());
        let (copy, lane) =
            (self.range((lines * runs).div_ceil(self.items), AxisKind::Unroll), self.range(lanes, AxisKind::Vector));
        let (chunk, chunks) = (self.sum(&[(copy, self.items), (item, 1)], 0), self.number(lines * runs));
        let (chunk, is_needed) = self.clamp(chunk, chunks);
        let (line, run) = self.divide(chunk, runs);
        let [across_lanes, deep_lanes] = if is_k_major { [1, lanes] } else { [lanes, 1] };
        let (across, deep) = if is_k_major { (line, run) } else { (run, line) };
        let [first, first_deep] = source.blocks;
        let own = self.sum(&[(first, panel.width / across_lanes), (across, 1)], 0);
        let summed = self.sum(&[(first_deep, panel.depth / deep_lanes), (deep, 1)], 0);
        let spaces = [Space::new(&panel.factor.width, across_lanes), Space::new(&panel.factor.depth, deep_lanes)];
        let lanes_on = [(!is_k_major).then_some(lane), is_k_major.then_some(lane)];
        let (own, summed) = if panel.swizzled.is_some() {
            let own = self.locate_gated(&spaces[0], own, lanes_on[0]);
            let mut summed = self.locate_gated(&spaces[1], summed, lanes_on[1]);
            summed.inside.extend_from_slice(&own.inside);
            (own, summed)
        } else {
            (self.locate(&spaces[0], own, lanes_on[0]), self.locate(&spaces[1], summed, lanes_on[1]))
        };
        let value = self.at(value, &own.and(&summed).and(&source.batch))?;
        let value = self.or_else(value, &summed.inside, 0);
        let along = self.by(Op::Mul, run, lanes);
        let index =
            if is_k_major { self.panel_index(panel, line, along) } else { self.panel_index(panel, along, line) };
        let index = self.apply(Op::Add, index, lane);
        let store = self.store(memory, index, value, is_needed.as_slice());
        Ok(self.end(&[store], &[item, copy, lane]))
    }
}
