//! A warp-specialised pipeline: one more warp starts the TMA copies, and `mbarrier`s pace it.
//!
//! Point `k` of the loop has barrier `k % RING` of two rings. *Filled* completes when the parts that it reads have
//! arrived. *Freed* completes when every warp has reached it, and so no longer reads the parts that it fills.

use super::boxes::{BoxCopy, Coordinate};
use super::emitter::Class::{Double, Predicate, Word};
use super::emitter::Operand::Integer;
use super::emitter::{Operand, emit, pure};
use super::layout::{Place, WARP};
use super::matrix::LINE;
use super::scalars::Lane;
use super::writer::Writer;
use crate::backends::cuda::tensor_map::MapShape;
use crate::error::Result;
use crate::uop::{AxisKind, Bounds, Id, IdMap, Op, Scalar, StepKind};

const RING: u64 = 8;
pub(super) const BARRIER_BYTES: u64 = 2 * RING * 8;
const FILLED: u64 = 0;
const FREED: u64 = RING * 8;

struct Fill {
    /// The item loop that it replaces.
    phase: usize,
    copy: BoxCopy,
    /// The point of the loop that reads it, for a fill before the loop.
    point: Option<i128>,
}

pub(super) struct TmaProducer {
    /// The step that opens the loop.
    pub open: usize,
    distance: i128,
    fills: Vec<Fill>,
}

impl BoxCopy {
    fn map(&self) -> MapShape {
        let Self { param, extents, pitch, lines, .. } = *self;
        MapShape { param, extents: extents.map(|extent| extent as u64), pitch: pitch as u64, lines: lines as u64 }
    }

    fn bytes(&self) -> i128 {
        self.lines * self.blocks * i128::from(LINE)
    }
}

impl TmaProducer {
    pub fn replaces(&self, phase: usize) -> bool {
        self.fills.iter().any(|fill| fill.phase == phase)
    }

    /// The tensor maps that follow the kernel's other arguments.
    pub fn maps(&self) -> Vec<MapShape> {
        let mut maps: Vec<MapShape> = self.fills.iter().map(|fill| fill.copy.map()).collect();
        maps.sort();
        maps.dedup();
        maps
    }
}

impl Writer<'_> {
    /// The kernel's pipeline, if it runs once, and all that fills its panels is boxes that one product reads.
    pub fn find_producer(&self, most_shared_bytes: u64) -> Option<TmaProducer> {
        let (graph, layout) = (self.graph, self.layout);
        let (&open, pipeline) = layout.pipelines.iter().next().filter(|_| layout.pipelines.len() == 1)?;
        let count = graph.sources(self.steps[open].node())[0];
        let runs_once = |step: usize| {
            (0..step).filter(|outer| layout.closes.get(outer) > Some(&step)).all(|outer| {
                layout.kind(outer) == AxisKind::Thread && graph.bounds(self.steps[outer].node()).max() < i32::MAX.into()
            })
        };
        // Where a multiprocessor has room for two groups, the extra warps cost more than they save.
        let is_alone = (most_shared_bytes / 2..most_shared_bytes - BARRIER_BYTES).contains(&layout.shared_bytes);
        let fits = is_alone
            && runs_once(open)
            && layout.body(open).filter(|&step| self.steps[step].kind() == StepKind::Fold).count() == 1
            && crate::uop::Pointwise::of(graph, count).is_some()
            && graph.bounds(count).within(Bounds::new(-(1 << 30), 1 << 30))
            && pipeline.first_part == 0
            && pipeline.distance < RING.into();
        fits.then_some(())?;
        let panels: Vec<usize> =
            layout.exchanges(layout.body(open)).filter(|touch| touch.writes).map(|touch| touch.memory).collect();
        let mut fills: Vec<Fill> = Vec::new();
        for touch in layout.touches(0..layout.closes[&open]).iter().filter(|touch| panels.contains(&touch.memory)) {
            let phase = layout.phases[touch.step]?;
            let is_read = layout.is_matrix(touch.step) && phase > open && !touch.writes;
            if is_read || fills.last().is_some_and(|fill| fill.phase == phase) {
                continue;
            }
            let copy = self.box_copy(phase, pipeline.parts)?;
            let point = (phase < open).then_some(copy.start.constant / copy.bytes());
            let is_first = fills.iter().all(|fill| (fill.copy.panel, fill.point) != (copy.panel, point));
            let is_early = |point: i128| point < pipeline.distance && copy.start.terms.is_empty() && runs_once(phase);
            let is_aligned = matches!(layout.places[&copy.panel], Place::Shared(start) if start % 1024 == 0);
            (is_first && is_aligned && point.is_none_or(is_early)).then_some(())?;
            fills.push(Fill { phase, copy, point });
        }
        Some(TmaProducer { open, distance: pipeline.distance, fills })
    }

    /// The address of the barrier of a point in a ring.
    fn barrier_of(&mut self, ring: u64, point: Operand) -> Operand {
        let (shared, start) =
            (pure!(self.out, Word, "mov.u32", "locals"), self.layout.shared_bytes.next_multiple_of(8));
        let first = pure!(self.out, Word, "add.s32", "{shared}, {}", start + ring);
        let slot = pure!(self.out, Word, "and.b32", "{point}, {}", RING - 1);
        pure!(self.out, Word, "mad.lo.s32", "{slot}, 8, {first}")
    }

    fn wait_for(&mut self, ring: u64, point: Operand) {
        let (barrier, is_done, label) = (self.barrier_of(ring, point), self.out.fresh(Predicate), self.out.text.len());
        let parity = pure!(self.out, Word, "bfe.u32", "{point}, {}, 1", RING.ilog2());
        self.out.label("wait", label);
        emit!(self.out, "mbarrier.try_wait.parity.shared::cta.b64 {is_done}, [{barrier}], {parity}");
        emit!(self.out, "@!{is_done} bra wait{label}");
    }

    /// Sets up the barriers, and sends the extra warp on its way.
    pub fn start_producer(&mut self, producer: &TmaProducer) -> Result<()> {
        let (item, warps) = (self.item(), self.kernel.items / WARP);
        let [is_filled, exists] =
            [RING, 2 * RING].map(|end| pure!(self.out, Predicate, "setp.lt.u32", "{item}, {end}"));
        let arrivals = self.out.select(Word, is_filled, Integer(1), Integer(warps as i64));
        let first = self.barrier_of(FILLED, Integer(0));
        let own = pure!(self.out, Word, "mad.lo.s32", "{item}, 8, {first}");
        emit!(self.out, "@{exists} mbarrier.init.shared::cta.b64 [{own}], {arrivals}");
        self.out.line("fence.mbarrier_init.release.cluster");
        self.out.line("bar.sync 0");
        let multiplies = pure!(self.out, Predicate, "setp.lt.u32", "{}, {}", self.warp_group, warps / 4);
        emit!(self.out, "@{multiplies} bra.uni multiply0");
        self.out.enter();
        self.feed_panels(producer)?;
        self.out.leave();
        self.out.label("multiply", 0);
        self.aligned.extend(producer.fills.iter().map(|fill| fill.copy.param));
        Ok(())
    }

    fn feed_panels(&mut self, producer: &TmaProducer) -> Result<()> {
        let is_elected = self.out.fresh(Predicate);
        emit!(self.out, "elect.sync _|{is_elected}, -1");
        emit!(self.out, "@!{is_elected} ret");
        for early in 0..producer.distance {
            self.fetch(producer, Some(early), Integer(early as i64), Integer(0))?;
        }
        let (count, point) = (self.points(producer)?, self.out.copy(Word, Integer(0)));
        self.out.label("producer", 0);
        let is_past = pure!(self.out, Predicate, "setp.ge.s32", "{point}, {count}");
        emit!(self.out, "@{is_past} ret");
        self.wait_for(FREED, point);
        let reader = pure!(self.out, Word, "add.s32", "{point}, {}", producer.distance);
        self.fetch(producer, None, reader, point)?;
        emit!(self.out, "add.s32 {point}, {point}, 1");
        self.out.line("bra producer0");
        Ok(())
    }

    /// Starts the fills that point `reader` waits for.
    fn fetch(&mut self, producer: &TmaProducer, which: Option<i128>, reader: Operand, point: Operand) -> Result<()> {
        let copies = producer.fills.iter().filter(|fill| fill.point == which).map(|fill| &fill.copy);
        let (filled, bytes) = (self.barrier_of(FILLED, reader), copies.clone().map(BoxCopy::bytes).sum::<i128>());
        emit!(self.out, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{filled}], {bytes}");
        for copy in copies {
            let [along, line, matrix] = copy.corner.each_ref().map(|at| self.coordinate(at, point));
            let (along, line, matrix) = (along?, line?, matrix?);
            let (panel, start) = (self.start_of(copy.panel), self.coordinate(&copy.start, point)?);
            let start = pure!(self.out, Word, "add.s32", "{start}, {panel}");
            let map =
                pure!(self.out, Double, "mov.b64", "map{}", producer.maps().binary_search(&copy.map()).unwrap_or(0));
            let map = pure!(self.out, Double, "cvta.param.u64", "{map}");
            for offset in (0..copy.blocks).map(|block| block * i128::from(LINE)) {
                let byte = pure!(self.out, Word, "mad.lo.s32", "{along}, 16, {offset}");
                emit!(
                    self.out,
                    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes \
                     [{start}+{}], [{map}, {{{byte}, {line}, {matrix}}}], [{filled}]",
                    offset * copy.lines
                );
            }
        }
        Ok(())
    }

    fn points(&mut self, producer: &TmaProducer) -> Result<Operand> {
        let count = self.computed(self.graph.sources(self.steps[producer.open].node())[0], Integer(0))?;
        Ok(pure!(self.out, Word, "max.s32", "{count}, 0"))
    }

    fn coordinate(&mut self, coordinate: &Coordinate, point: Operand) -> Result<Operand> {
        let mut sum = pure!(self.out, Word, "mov.b32", "{}", coordinate.constant as i32);
        for &(term, scale) in &coordinate.terms {
            let term = self.computed(term, point)?;
            sum = pure!(self.out, Word, "mad.lo.s32", "{term}, {}, {sum}", scale as i32);
        }
        Ok(sum)
    }

    /// The low word of a node in this group, at a point of the loop.
    fn computed(&mut self, root: Id, point: Operand) -> Result<Operand> {
        let (graph, mut values) = (self.graph, IdMap::<Operand>::default());
        for id in graph.postorder(root) {
            let (sources, to) = (graph.sources(id), graph.dtype(id).scalar());
            let from = sources.last().map_or(to, |&source| graph.dtype(source).scalar());
            let lanes: Vec<Lane> =
                sources.iter().map(|&id| Lane { value: values[&id], bounds: graph.bounds(id) }).collect();
            let value = match (graph.op(id), graph.axis(id)) {
                (_, Some((_, AxisKind::Thread))) => {
                    let group = pure!(self.out, Word, "mov.u32", "%ctaid.x");
                    self.out.cast(Scalar::I32, to, group)
                }
                (Op::Range, _) => self.out.cast(Scalar::I32, to, point),
                (Op::Const, _) => self.out.constant(to, graph.const_bits(id).unwrap_or(0)),
                (Op::Var, _) => self.variable(id),
                (Op::Cast, _) => self.out.cast(from, to, lanes[0].value),
                (op, _) => self.out.apply(op, from, &lanes)?,
            };
            values.insert(id, value);
        }
        Ok(self.out.cast(graph.dtype(root).scalar(), Scalar::I32, values[&root]))
    }

    /// What the other warps do at the start of each point.
    pub fn take_turn(&mut self, point: Operand) {
        let (item, freed) = (self.item(), self.barrier_of(FREED, point));
        let member = pure!(self.out, Word, "and.b32", "{item}, {}", WARP - 1);
        let is_first = pure!(self.out, Predicate, "setp.eq.u32", "{member}, 0");
        emit!(self.out, "@{is_first} mbarrier.arrive.shared::cta.b64 _, [{freed}]");
        self.wait_for(FILLED, point);
    }

    /// Waits for the fills that no point reads, since the panels may be used for something else now.
    pub fn end_producer(&mut self, producer: &TmaProducer) -> Result<()> {
        let count = self.points(producer)?;
        for ahead in 0..producer.distance {
            let point = pure!(self.out, Word, "add.s32", "{count}, {ahead}");
            self.wait_for(FILLED, point);
        }
        Ok(())
    }
}
