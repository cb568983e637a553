//! Goes through a kernel's steps, and gives each its lanes.

use std::collections::BTreeSet;
use std::rc::Rc;

use hashbrown::HashMap;

use super::emitter::Class::{Double, Predicate, Word};
use super::emitter::Operand::Integer;
use super::emitter::{Class, Emitter, Lanes, Operand, emit, pure};
use super::layout::{Layout, Pipeline, Place};
use super::loops::OpenLoop;
use super::scalars::Lane;
use super::tma_producer::TmaProducer;
use crate::backends::cuda::target::Limits;
use crate::error::{Result, bail};
use crate::lower::render::Kernel;
use crate::uop::{Arg, AxisKind, Bounds, Graph, Id, Op, Scalar, Step, StepKind, scalar};

pub(super) struct Writer<'a> {
    pub kernel: &'a Kernel<'a>,
    pub graph: &'a Graph,
    pub steps: &'a [Step],
    pub layout: &'a Layout<'a>,
    pub out: Emitter,
    pub values: Vec<Lanes>,
    /// Whether params may be taken to start at multiples of 16 bytes, and those that were.
    pub assumes_alignment: bool,
    pub aligned: BTreeSet<usize>,
    pub loops_over_groups: bool,
    /// Matrix units read shared memory on their own, as Hopper's do.
    pub fences_matrix_units: bool,
    pub warp_group: Operand,
    /// By a local's step and an element.
    pub registers: HashMap<(usize, u64), Operand>,
    pub loops: Vec<OpenLoop>,
    pub pipeline: Option<Pipeline>,
    pub producer: Option<Rc<TmaProducer>>,
    /// For each step, whether a barrier stands before it.
    pub barriers: Vec<bool>,
    pub is_copying: bool,
    /// The locals that products under way use.
    pub multiplying: Vec<usize>,
    pub delayed: Vec<String>,
}

impl<'a> Writer<'a> {
    pub fn run(
        kernel: &'a Kernel<'a>,
        layout: &'a Layout<'a>,
        limits: Limits,
        assumes_alignment: bool,
    ) -> Result<Self> {
        let steps = kernel.nest.steps();
        let mut this = Self {
            kernel,
            graph: kernel.graph,
            steps,
            layout,
            out: Emitter::default(),
            values: Vec::with_capacity(steps.len()),
            assumes_alignment,
            aligned: BTreeSet::new(),
            loops_over_groups: false,
            fences_matrix_units: limits.has_wgmma() && (0..steps.len()).any(|step| layout.is_matrix(step)),
            warp_group: Integer(0),
            registers: HashMap::new(),
            loops: Vec::new(),
            pipeline: None,
            producer: None,
            barriers: Vec::new(),
            is_copying: false,
            multiplying: Vec::new(),
            delayed: Vec::new(),
        };
        if this.fences_matrix_units && assumes_alignment {
            this.producer = this.find_producer(limits.shared_bytes).map(Rc::new);
        }
        if this.fences_matrix_units && (kernel.items > 128 || this.producer.is_some()) {
            // The shuffle shows the assembler that a warp's items agree.
            let item = this.item();
            let group = pure!(this.out, Word, "shr.u32", "{item}, 7");
            this.warp_group = pure!(this.out, Word, "shfl.sync.idx.b32", "{group}, 0, 31, -1");
        }
        this.producer.clone().map_or(Ok(()), |producer| this.start_producer(&producer))?;
        this.barriers = this.place_barriers();
        for (position, is_needed) in this.needed_steps().into_iter().enumerate() {
            if matches!(this.graph.op(steps[position].node()), Op::Load | Op::Store) {
                this.synchronise(position);
            }
            let lanes = if is_needed { this.step(position)? } else { Lanes::new() };
            this.values.push(lanes);
        }
        this.flush_stores();
        this.finish_products();
        this.finish_copies();
        Ok(this)
    }

    /// The steps whose values an access needs, beside what it stores.
    fn addressing(&self, step: usize) -> impl Iterator<Item = usize> {
        let index = (self.layout.place(step) != Place::Registers).then(|| self.base_of(step).0);
        index.into_iter().chain(self.layout.gate_of(step)).chain([self.steps[step].inputs()[0] as usize])
    }

    fn needed_steps(&self) -> Vec<bool> {
        let mut needed = vec![false; self.steps.len()];
        for (position, step) in self.steps.iter().enumerate().rev() {
            if self
                .producer
                .as_ref()
                .is_some_and(|producer| producer.replaces(self.layout.phases[position].unwrap_or(position)))
            {
                continue;
            }
            let (op, is_computed) = (self.graph.op(step.node()), step.kind() == StepKind::Compute);
            let is_matrix = self.layout.is_matrix(position);
            needed[position] |=
                if is_matrix { step.kind() == StepKind::Close } else { !is_computed || op == Op::Store };
            let mut need = |step: usize| needed[step] = true;
            match op {
                Op::Load if is_matrix => self.addressing(position).for_each(need),
                Op::Store if !is_matrix => {
                    self.addressing(position).for_each(&mut need);
                    match self.copied_load(position) {
                        Some(load) => self.addressing(load).for_each(need),
                        None => need(step.inputs()[2] as usize),
                    }
                }
                _ if !needed[position] => {}
                Op::Load => self.addressing(position).for_each(|step| needed[step] = true),
                Op::Prefetch => needed[step.inputs()[0] as usize] = true,
                _ => step.inputs().iter().for_each(|&input| needed[input as usize] = true),
            }
        }
        needed
    }

    fn step(&mut self, position: usize) -> Result<Lanes> {
        let (graph, step) = (self.graph, &self.steps[position]);
        let (node, dtype, inputs) = (step.node(), graph.dtype(step.node()), step.inputs());
        let (scalar, lanes, fold) =
            (dtype.scalar(), usize::from(dtype.lanes()), graph.fold_op(node).unwrap_or(Op::Add));
        let one = |operand: Operand| Lanes::from_elem(operand, 1);
        let is_together = self.layout.phases[position].is_none();
        Ok(match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) if self.layout.is_matrix(position) => one(Integer(0)),
            (StepKind::Open, _) if is_together && self.layout.kind(position) == AxisKind::Matrix => {
                self.flush_stores();
                self.synchronise(position);
                one(Integer(0))
            }
            (StepKind::Open, _) => one(self.open(position)),
            (StepKind::Close, _) => {
                let open = inputs[0] as usize;
                match self.layout.is_matrix(position) {
                    true if self.layout.phases[open].is_none() => self.multiply(open),
                    true => {}
                    false => self.close(open)?,
                }
                Lanes::new()
            }
            (StepKind::Start, _) => {
                let identity = self.out.constant(scalar, scalar::identity(fold, scalar));
                (0..lanes).map(|_| self.out.copy(Class::of(scalar), identity)).collect()
            }
            (StepKind::Fold, _) => {
                // The accumulator changes, so nothing that is computed from it here may be used again.
                self.out.enter();
                for lane in 0..lanes {
                    let [total, term] = [0, 1].map(|at| self.values[inputs[at] as usize][lane]);
                    let folded = match self.kernel.fused_factors(step) {
                        Some(&[a, b]) => {
                            let sources = [self.values[a as usize][lane], self.values[b as usize][lane], total];
                            self.out.apply(
                                Op::Fma,
                                scalar,
                                &sources.map(|value| Lane { value, bounds: Bounds::of(scalar) }),
                            )?
                        }
                        _ => self.fold(fold, scalar, total, term)?,
                    };
                    emit!(self.out, "mov.{} {total}, {folded}", Class::of(scalar).name());
                }
                self.out.leave();
                Lanes::new()
            }
            (_, Op::Const) => Lanes::from_elem(self.out.constant(scalar, graph.const_bits(node).unwrap_or(0)), lanes),
            (_, Op::Var) => one(self.variable(node)),
            (_, Op::Param | Op::Local) => one(self.start_of(position)),
            (_, op @ (Op::Load | Op::Store)) => {
                if op == Op::Load {
                    return Ok(self.load(position));
                }
                // Outside an item loop every item would do the same store.
                let item = (is_together && self.kernel.items > 1).then(|| self.item());
                let is_first = item.map(|item| pure!(self.out, Predicate, "setp.eq.u32", "{item}, 0"));
                self.store(position, is_first);
                Lanes::new()
            }
            _ => self.value(step)?,
        })
    }

    pub fn variable(&mut self, node: Id) -> Operand {
        let at = self.kernel.vars.iter().position(|&var| var == node).unwrap_or(0);
        pure!(self.out, Double, "ld.param.u64", "[v{at}]")
    }

    pub fn start_of(&mut self, memory: usize) -> Operand {
        let node = self.steps[memory].node();
        match self.layout.places[&memory] {
            Place::Global(slot) => {
                let generic = pure!(self.out, Double, "ld.param.u64", "[p{slot}]");
                pure!(self.out, Double, "cvta.to.global.u64", "{generic}")
            }
            Place::Shared(start) => {
                let shared = pure!(self.out, Word, "mov.u32", "locals");
                pure!(self.out, Word, "add.s32", "{shared}, {start}")
            }
            Place::Stack => {
                let bytes = self.graph.size(node).max(1) * self.graph.dtype(node).bytes() as u64;
                emit!(self.out, ".local .align 16 .b8 stack{memory}[{bytes}]");
                pure!(self.out, Word, "mov.u32", "stack{memory}")
            }
            Place::Registers => Integer(0),
        }
    }

    fn fold(&mut self, fold: Op, scalar: Scalar, a: Operand, b: Operand) -> Result<Operand> {
        self.out.apply(fold, scalar, &[a, b].map(|value| Lane { value, bounds: Bounds::of(scalar) }))
    }

    fn value(&mut self, step: &Step) -> Result<Lanes> {
        let (graph, node) = (self.graph, step.node());
        let (to, lanes, sources) =
            (graph.dtype(node).scalar(), usize::from(graph.dtype(node).lanes()), graph.sources(node));
        let from = sources.last().map_or(to, |&source| graph.dtype(source).scalar());
        let first = step.inputs().first().map(|&input| self.values[input as usize].clone()).unwrap_or_default();
        Ok(match (graph.op(node), graph.arg(node)) {
            (Op::Prefetch, _) => first,
            (Op::Splat, _) => Lanes::from_elem(first[0], lanes),
            (Op::Iota, _) => (0..lanes).map(|lane| Integer(scalar::wrap(to, lane as u64) as i64)).collect(),
            (Op::Concat, _) => step.inputs().iter().flat_map(|&input| self.values[input as usize].clone()).collect(),
            (Op::Pick, Arg::Lanes(picked)) => picked.iter().map(|&lane| first[usize::from(lane)]).collect(),
            (Op::Across, &Arg::Fold(fold)) => {
                let mut level = first;
                while level.len() > 1 {
                    let pair =
                        |pair: &[Operand]| if let &[a, b] = pair { self.fold(fold, to, a, b) } else { Ok(pair[0]) };
                    level = level.chunks(2).map(pair).collect::<Result<_>>()?;
                }
                level
            }
            (Op::Bitcast, _)
                if from.bits() == to.bits()
                    && to.bits() >= 32
                    && !first.iter().any(|lane| matches!(lane, Integer(_))) =>
            {
                first
            }
            (Op::Bitcast, _) => {
                let words = self.out.pack(from, &first);
                self.out.unpack(to, &words).into_iter().take(lanes).collect()
            }
            (Op::Cast, _) if from == Scalar::F32 && Class::of(to) == Class::Half && lanes % 2 == 0 => {
                first.chunks(2).flat_map(|pair| self.out.narrow_pair(to, pair[0], pair[1])).collect()
            }
            (Op::Cast, _) => first.iter().map(|&lane| self.out.cast(from, to, lane)).collect(),
            (Op::Custom, Arg::Custom(decl)) => {
                // The spelling is an instruction, whose result is the operand after the last source.
                let results: Lanes = (0..lanes).map(|_| self.out.fresh(Class::of(to))).collect();
                let operands = step.inputs().iter().map(|&input| &self.values[input as usize]).chain([&results]);
                let spelled = operands.enumerate().fold(decl.spelling.clone(), |text, (at, lanes)| {
                    let operand = if let [only] = lanes[..] { only.to_string() } else { super::emitter::braced(lanes) };
                    text.replace(&format!("{{{at}}}"), &operand)
                });
                self.out.line(&spelled);
                results
            }
            (op, _) if op.lanewise_arity().is_some() => {
                let lane = |lane: usize| {
                    let operand = |(&input, &source): (&u32, _)| Lane {
                        value: self.values[input as usize][lane],
                        bounds: graph.bounds(source),
                    };
                    let operands: smallvec::SmallVec<[Lane; 3]> =
                        step.inputs().iter().zip(sources).map(operand).collect();
                    self.out.apply(op, from, &operands)
                };
                (0..lanes).map(lane).collect::<Result<_>>()?
            }
            (op, _) => bail!(Unsupported, "cuda cannot render a {op}"),
        })
    }
}
