//! Where a kernel's memory lives, and which of its loops are pipelines.

use std::ops::Range;

use hashbrown::{HashMap, HashSet};

use super::indices::trailing_zeros;
use super::matrix::Product;
use crate::error::{Result, ensure};
use crate::lower::analysis::Linear;
use crate::lower::render::{Kernel, Touch};
use crate::uop::{AxisKind, Graph, Id, IdMap, Op, Step, StepKind};

pub const WARP: u64 = 32;
/// Elements of a local that one item may keep in registers.
const MOST_REGISTERS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    /// The param of this position.
    Global(usize),
    /// At this byte of the group's shared memory.
    Shared(u64),
    /// On each item's stack.
    Stack,
    /// Every element belongs to one item, which only others of its warp read.
    Registers,
}

/// A serial loop that fills one part of its shared locals while it reads another.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pipeline {
    pub parts: i128,
    /// The one that its first point reads.
    pub first_part: i128,
    /// The points of the loop between the filling of a part and its reading.
    pub distance: i128,
}

pub(super) struct Layout<'a> {
    pub graph: &'a Graph,
    pub steps: &'a [Step],
    pub items: u64,
    /// For the step that opens a loop, the one that closes it.
    pub closes: HashMap<usize, usize>,
    /// For each step, the loop around it that the items share: its outermost item or matrix loop.
    pub phases: Vec<Option<usize>>,
    pub places: HashMap<usize, Place>,
    pub shared_bytes: u64,
    touches: Vec<Touch>,
    /// Memory through which items may pass values to each other.
    exchanged: HashSet<usize>,
    pub pipelines: HashMap<usize, Pipeline>,
    /// Shared locals that pipelines and matrix units read, which are worth filling asynchronously.
    pub streamed: HashSet<usize>,
    pub zeros: IdMap<u32>,
    /// By the step that opens their nests.
    pub products: HashMap<usize, Product>,
}

impl<'a> Layout<'a> {
    pub fn new(kernel: &Kernel<'a>, most_shared_bytes: u64) -> Result<Self> {
        let (graph, steps) = (kernel.graph, kernel.nest.steps());
        let mut this = Self {
            graph,
            steps,
            items: kernel.items,
            closes: HashMap::new(),
            phases: Vec::with_capacity(steps.len()),
            places: HashMap::new(),
            shared_bytes: 0,
            touches: kernel.touches().collect(),
            exchanged: HashSet::new(),
            pipelines: HashMap::new(),
            streamed: HashSet::new(),
            zeros: IdMap::default(),
            products: HashMap::new(),
        };
        let innermost = this.survey();
        let mut by_memory: HashMap<usize, Vec<Touch>> = HashMap::new();
        this.touches.iter().for_each(|touch| by_memory.entry(touch.memory).or_default().push(*touch));
        for (position, node) in steps.iter().map(Step::node).enumerate() {
            let touches = by_memory.get(&position).map_or(&[][..], Vec::as_slice);
            let place = match graph.op(node) {
                Op::Param => {
                    let slot = kernel.params.iter().position(|&(param, _)| param == node).unwrap_or(0);
                    if touches.iter().any(|&touch| kernel.is_param_shared(touch)) {
                        this.exchanged.insert(position);
                    }
                    Place::Global(slot)
                }
                Op::Local if this.phases[position].is_some() => Place::Stack,
                Op::Local if this.fits_registers(node, touches, &innermost) => Place::Registers,
                Op::Local => {
                    let bytes = graph.size(node) * graph.dtype(node).bytes() as u64;
                    let is_panel = touches.iter().any(|touch| this.is_matrix(touch.step));
                    let start = this.shared_bytes.next_multiple_of(if is_panel { 1024 } else { 16 });
                    this.shared_bytes = start + bytes;
                    this.streamed.extend(is_panel.then_some(position));
                    this.exchanged.insert(position);
                    Place::Shared(start)
                }
                _ => continue,
            };
            this.places.insert(position, place);
        }
        let bytes = this.shared_bytes;
        ensure!(
            bytes <= most_shared_bytes,
            Unsupported,
            "its locals take {bytes} bytes, and the target has {most_shared_bytes}"
        );
        for open in (0..steps.len()).filter(|&open| steps[open].kind() == StepKind::Open) {
            let Some(pipeline) = this.pipeline(open) else { continue };
            let filled: Vec<usize> = this.exchanges(this.body(open)).map(|touch| touch.memory).collect();
            this.streamed.extend(filled);
            this.pipelines.insert(open, pipeline);
        }
        this.products = this.matrix_nests().filter_map(|open| Some((open, this.recognise(open)?))).collect();
        Ok(this)
    }

    /// Finds the loops, and returns the innermost loop around each step.
    fn survey(&mut self) -> Vec<Option<usize>> {
        let (mut open, mut phase, mut innermost) = (Vec::new(), None, Vec::new());
        for (position, step) in self.steps.iter().enumerate() {
            innermost.push(open.last().copied());
            self.phases.push(phase);
            match (step.kind(), self.graph.op(step.node())) {
                (StepKind::Open, _) => {
                    open.push(position);
                    phase =
                        phase.or(matches!(self.kind(position), AxisKind::Item | AxisKind::Matrix).then_some(position));
                }
                (StepKind::Close, _) => {
                    let start = open.pop().unwrap_or(0);
                    self.closes.insert(start, position);
                    phase = phase.filter(|&phase| phase != start);
                }
                (StepKind::Compute, Op::Load | Op::Store) => {}
                _ if self.graph.dtype(step.node()).is_int() => {
                    self.zeros.insert(step.node(), trailing_zeros(self.graph, step.node(), &self.zeros));
                }
                _ => {}
            }
        }
        innermost
    }

    pub fn place(&self, step: usize) -> Place {
        self.places[&(self.steps[step].inputs()[0] as usize)]
    }

    pub fn gate_of(&self, step: usize) -> Option<usize> {
        let step = &self.steps[step];
        step.inputs().get(if self.graph.op(step.node()) == Op::Store { 3 } else { 2 }).map(|&gate| gate as usize)
    }

    /// Whether some nest of matrix axes is not a product that matrix units can run.
    pub fn has_odd_nest(&self) -> bool {
        self.matrix_nests().any(|open| !self.products.contains_key(&open))
    }

    fn matrix_nests(&self) -> impl Iterator<Item = usize> {
        self.closes.keys().copied().filter(|&open| self.phases[open].is_none() && self.kind(open) == AxisKind::Matrix)
    }

    pub fn kind(&self, open: usize) -> AxisKind {
        self.graph.axis(self.steps[open].node()).map_or(AxisKind::Loop, |(_, kind)| kind)
    }

    pub fn is_matrix(&self, step: usize) -> bool {
        self.phases[step].is_some_and(|phase| self.kind(phase) == AxisKind::Matrix)
    }

    pub fn body(&self, open: usize) -> Range<usize> {
        open + 1..self.closes[&open]
    }

    pub fn touches(&self, steps: Range<usize>) -> &[Touch] {
        let [first, end] = [steps.start, steps.end].map(|edge| self.touches.partition_point(|touch| touch.step < edge));
        &self.touches[first..end]
    }

    /// The accesses among these steps that other items could notice.
    pub fn exchanges(&self, steps: Range<usize>) -> impl Iterator<Item = Touch> {
        self.touches(steps).iter().copied().filter(|touch| self.exchanged.contains(&touch.memory))
    }

    /// For an access to `(item ^ mask) * width + slot`: the mask, the width and the slot.
    pub fn owner(&self, step: usize) -> Option<(u64, u64, u64)> {
        let (graph, range) = (self.graph, self.steps[self.phases[step]?].node());
        let sum = Linear::through_casts(graph, graph.sources(self.steps[step].node())[1]);
        let &[(term, width)] = &sum.terms[..] else { return None };
        let mask = match (graph.op(term), graph.sources(term)) {
            _ if term == range => 0,
            (Op::Xor, &[a, b]) => {
                let (item, mask) = if graph.op(a) == Op::Const { (b, a) } else { (a, b) };
                graph
                    .const_bits(mask)
                    .filter(|&mask| mask < WARP && Linear::through_casts(graph, item).shift_of(range) == Some(0))?
            }
            _ => return None,
        };
        let is_whole = graph.const_bits(graph.sources(range)[0]) == Some(self.items);
        is_whole.then_some((mask, width.try_into().ok()?, sum.constant.try_into().ok()?))
    }

    fn fits_registers(&self, local: Id, touches: &[Touch], innermost: &[Option<usize>]) -> bool {
        let (graph, mut common_width) = (self.graph, None);
        let fits = |touch: &Touch| {
            let Some((mask, width, slot)) = self.owner(touch.step) else { return false };
            let node = self.steps[touch.step].node();
            let lanes = u64::from(graph.dtype(if touch.writes { graph.sources(node)[2] } else { node }).lanes());
            // All items of a warp must reach a shuffle together.
            let can_shuffle =
                !touch.writes && self.items.is_multiple_of(WARP) && innermost[touch.step] == self.phases[touch.step];
            *common_width.get_or_insert(width) == width
                && slot % (width * self.items) + lanes <= width
                && (mask == 0 || can_shuffle)
        };
        let mut by_items = touches.iter().filter(|touch| !self.is_matrix(touch.step)).peekable();
        graph.size(local) <= MOST_REGISTERS * self.items && by_items.peek().is_some() && by_items.all(fits)
    }

    /// For an access to part `(range + shift) % parts` of its memory: the shift and the number of parts.
    fn part(&self, touch: Touch, range: Id) -> Option<(i128, i128)> {
        let (graph, node) = (self.graph, self.steps[touch.step].node());
        let sum = Linear::through_casts(graph, graph.sources(node)[1]);
        let lanes = i128::from(graph.dtype(if touch.writes { graph.sources(node)[2] } else { node }).lanes());
        sum.terms.iter().find_map(|&(term, stride)| {
            let (&[point, constant], stride) = (graph.sources(term), i128::from(stride)) else { return None };
            let parts = match (graph.op(term), graph.const_int(constant)?) {
                (Op::And, mask @ 1..16) if mask & (mask + 1) == 0 => mask + 1,
                (Op::CMod, parts @ 2..16) if graph.bounds(point).min() >= 0 => parts,
                _ => return None,
            };
            let rest = sum.without(term).bounds(graph);
            let size = graph.size(self.steps[touch.memory].node());
            let stays_inside = rest.min() >= 0 && rest.max() <= stride - lanes && stride * parts == size.into();
            Linear::through_casts(graph, point)
                .shift_of(range)
                .filter(|_| stays_inside)
                .map(|shift| (shift.into(), parts))
        })
    }

    fn pipeline(&self, open: usize) -> Option<Pipeline> {
        if self.kind(open) != AxisKind::Serial || self.phases[open].is_some() {
            return None;
        }
        let written: HashSet<usize> =
            self.exchanges(self.body(open)).filter(|touch| touch.writes).map(|touch| touch.memory).collect();
        let mut sides = [None, None];
        for touch in self.exchanges(self.body(open)).filter(|touch| written.contains(&touch.memory)) {
            let part = self.part(touch, self.steps[open].node())?;
            let is_shared = matches!(self.places[&touch.memory], Place::Shared(_)) && self.phases[touch.step].is_some();
            if !is_shared || *sides[usize::from(touch.writes)].get_or_insert(part) != part {
                return None;
            }
        }
        let ((read, parts), (filled, filled_parts)) = (sides[0]?, sides[1]?);
        let distance = (filled - read).rem_euclid(parts);
        // Two fills of one local, or a loop around a fill, would need barriers of their own.
        let mut fills: Vec<_> = self
            .exchanges(self.body(open))
            .filter(|touch| touch.writes)
            .map(|touch| (touch.memory, self.phases[touch.step]))
            .collect();
        fills.sort_unstable();
        fills.dedup();
        let is_flat = self.body(open).all(|step| {
            self.steps[step].kind() != StepKind::Open
                || self.phases[step].is_some()
                || self.phases[step + 1] == Some(step)
        });
        (parts == filled_parts && distance > 0 && is_flat && fills.len() == written.len()).then_some(Pipeline {
            parts,
            first_part: read.rem_euclid(parts),
            distance,
        })
    }
}
