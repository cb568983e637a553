//! Where the items of a work group must wait for each other.
//!
//! A *phase* is a loop that the items share. Outside phases they all run the same steps. A barrier stands before a
//! phase, or a lone access, only if it conflicts with what was touched since the last barrier.

use super::Kernel;
use crate::uop::{Access, AxisKind, Op, StepKind};

/// A load or a store.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    /// Its step.
    pub step: usize,
    /// The step of its param or local.
    pub memory: usize,
    /// Whether it is a store.
    pub writes: bool,
}

/// How a renderer runs a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoopMode {
    /// Every item runs all of its points.
    Uniform,
    /// The items share its points.
    Phase,
    /// A software pipeline, inside which the renderer orders the items itself.
    Pipeline {
        /// Whether its first point waits for all that came before.
        waits_first: bool,
    },
}

/// The memory that was touched since the last barrier, and whether it was written.
type Unsettled = Vec<(usize, bool)>;

impl Kernel<'_> {
    /// Its loads and stores, in order.
    pub fn touches(&self) -> impl Iterator<Item = Touch> {
        self.nest.steps().iter().enumerate().filter_map(|(step, own)| {
            let op = Some(self.graph.op(own.node())).filter(|op| matches!(op, Op::Load | Op::Store))?;
            Some(Touch { step, memory: own.inputs()[0] as usize, writes: op == Op::Store })
        })
    }

    /// Whether one item could notice what another does to the param of this access.
    pub fn is_param_shared(&self, touch: Touch) -> bool {
        let [access, param] = [touch.step, touch.memory].map(|step| self.nest.steps()[step].node());
        match self.params.iter().find(|&&(own, _)| own == param) {
            Some((_, Access::ReadWrite)) => true,
            Some((_, Access::Write)) => self.graph.sources(access)[0] != param,
            _ => false,
        }
    }

    /// For each step, whether a barrier must stand before it, where the items share every local outside an item loop.
    pub fn barriers(&self) -> Vec<bool> {
        let steps = self.nest.steps();
        if self.items <= 1 {
            return vec![false; steps.len()];
        }
        let is_item = |step: usize| self.graph.axis(steps[step].node()).is_some_and(|(_, kind)| kind == AxisKind::Item);
        let (mut is_shared, mut depth) = (vec![false; steps.len()], 0);
        for (position, step) in steps.iter().enumerate() {
            depth += i32::from(is_item(position)) * if step.kind() == StepKind::Open { 1 } else { -1 };
            is_shared[position] = depth == 0 && self.graph.op(step.node()) == Op::Local;
        }
        self.touches().for_each(|touch| is_shared[touch.memory] |= self.is_param_shared(touch));
        let shared: Vec<Touch> = self.touches().filter(|touch| is_shared[touch.memory]).collect();
        self.barriers_among(&shared, |open| if is_item(open) { LoopMode::Phase } else { LoopMode::Uniform })
    }

    /// Like [`Kernel::barriers`], for a renderer that keeps some locals in registers or runs some loops its own way.
    /// `shared` has the accesses that other items could notice, in order, and `mode` gets the step that opens a loop.
    pub fn barriers_among(&self, shared: &[Touch], mode: impl Fn(usize) -> LoopMode) -> Vec<bool> {
        let (graph, steps) = (self.graph, self.nest.steps());
        let mut closes = vec![0; steps.len()];
        for (position, step) in steps.iter().enumerate().filter(|(_, step)| step.kind() == StepKind::Close) {
            closes[step.inputs()[0] as usize] = position;
        }
        let within = |first: usize, last: usize| {
            &shared
                [shared.partition_point(|touch| touch.step < first)..shared.partition_point(|touch| touch.step <= last)]
        };
        let (mut barriers, mut unsettled, mut skipped) = (vec![false; steps.len()], Unsettled::new(), Vec::new());
        let conflicts = |unsettled: &Unsettled, touch: &Touch| {
            unsettled.iter().any(|&(memory, wrote)| memory == touch.memory && (wrote || touch.writes))
        };
        let mut position = 0;
        while let Some(step) = steps.get(position) {
            let (first, last) = match step.kind() {
                StepKind::Open => (position, closes[position]),
                StepKind::Close => (step.inputs()[0] as usize, position),
                _ => (position, position),
            };
            let (touches, points) = (within(first, last), || graph.bounds(graph.sources(step.node())[0]));
            let mode = if step.kind() == StepKind::Open { mode(position) } else { LoopMode::Phase };
            // One group's turn can follow another's, and shares only its locals with that.
            let is_turn = graph.axis(step.node()).is_some_and(|(_, kind)| kind == AxisKind::Thread);
            let comes_next = |touch: &Touch| match step.kind() {
                StepKind::Close => {
                    points().max() > 1 && (!is_turn || graph.op(steps[touch.memory].node()) == Op::Local)
                }
                _ => mode != LoopMode::Pipeline { waits_first: true },
            };
            barriers[position] = touches.iter().any(|touch| comes_next(touch) && conflicts(&unsettled, touch));
            if barriers[position] {
                unsettled.clear();
            }
            if mode == LoopMode::Uniform {
                // A loop with no points settles nothing.
                skipped.push(if points().min() < 1 { unsettled.clone() } else { Unsettled::new() });
            } else if step.kind() == StepKind::Close {
                unsettled.extend(skipped.pop().unwrap_or_default());
            } else {
                unsettled.extend(touches.iter().map(|touch| (touch.memory, touch.writes)));
                unsettled.sort_unstable();
                unsettled.dedup();
                position = last;
            }
            position += 1;
        }
        barriers
    }
}
