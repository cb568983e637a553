//! Loops, and the waits around them.

use super::emitter::Class::{Predicate, Word};
use super::emitter::Operand::Integer;
use super::emitter::{Class, Operand, emit, pure};
use super::writer::Writer;
use crate::error::Result;
use crate::lower::render::LoopMode;
use crate::uop::{AxisKind, Bounds, Scalar, StepKind};

/// What must be written when a loop closes.
pub(super) struct OpenLoop {
    /// The counter, its type, its step and its limit; `None` if each item runs the body at most once.
    repeats: Option<(Operand, &'static str, Operand, Operand)>,
    is_branch: bool,
}

impl Writer<'_> {
    pub fn item(&mut self) -> Operand {
        pure!(self.out, Word, "mov.u32", "%tid.x")
    }

    /// For each step, whether a barrier stands before it.
    pub fn place_barriers(&self) -> Vec<bool> {
        let (layout, producer) = (self.layout, self.producer.as_ref());
        let is_replaced = |phase: usize| producer.is_some_and(|producer| producer.replaces(phase));
        let shared =
            layout.exchanges(0..self.steps.len()).filter(|touch| !layout.phases[touch.step].is_some_and(is_replaced));
        self.kernel.barriers_among(&shared.collect::<Vec<_>>(), |open| match layout.kind(open) {
            AxisKind::Item | AxisKind::Matrix => LoopMode::Phase,
            _ if layout.pipelines.contains_key(&open) => LoopMode::Pipeline { waits_first: producer.is_none() },
            _ => LoopMode::Uniform,
        })
    }

    fn barrier(&mut self) {
        self.flush_stores();
        if self.fences_matrix_units {
            self.out.line("fence.proxy.async.shared::cta");
        }
        if self.producer.is_some() {
            // The producer warp takes no part.
            emit!(self.out, "bar.sync 1, {}", self.kernel.items);
        } else if self.kernel.items > 1 {
            self.out.line("bar.sync 0");
        }
    }

    pub fn finish_copies(&mut self) {
        if std::mem::take(&mut self.is_copying) {
            self.out.line("cp.async.wait_all");
        }
    }

    /// Lets all items see what the others have done, if a barrier stands before this step.
    pub fn synchronise(&mut self, step: usize) {
        if self.barriers[step] {
            self.finish_products();
            self.finish_copies();
            self.barrier();
        }
    }

    pub fn open(&mut self, open: usize) -> Operand {
        self.flush_stores();
        let (kind, count) = (self.layout.kind(open), self.steps[open].inputs()[0] as usize);
        let (bounds, items) = (self.graph.bounds(self.steps[count].node()), i128::from(self.kernel.items));
        let (is_together, pipeline) = (self.layout.phases[open].is_none(), self.layout.pipelines.get(&open).copied());
        // The first point, the step, and the points up to which one pass is enough.
        let (first, step, one_pass) = match kind {
            AxisKind::Thread => {
                let [first, step] =
                    ["%ctaid.x", "%nctaid.x"].map(|special| pure!(self.out, Word, "mov.u32", "{special}"));
                (first, step, i32::MAX.into())
            }
            AxisKind::Item if is_together => (self.item(), Integer(items as i64), items),
            _ => (Integer(0), Integer(1), 1),
        };
        if is_together && !matches!(kind, AxisKind::Item | AxisKind::Thread) {
            self.finish_products();
            self.finish_copies();
        }
        self.synchronise(open);
        let is_narrow = bounds
            .within(Bounds::new(i32::MIN.into(), if bounds.max() <= one_pass { i32::MAX.into() } else { 1 << 30 }));
        let (scalar, suffix) = if is_narrow { (Scalar::I32, "s32") } else { (Scalar::I64, "s64") };
        let [mut counter, step] = [first, step].map(|value| self.out.cast(Scalar::I32, scalar, value));
        let limit = self.out.cast(Scalar::I64, scalar, self.values[count][0]);
        let is_branch = bounds.min() < if kind == AxisKind::Item && is_together { items } else { 1 };
        if is_branch {
            let is_past = pure!(self.out, Predicate, "setp.ge.{suffix}", "{counter}, {limit}");
            emit!(self.out, "@{is_past} bra after{open}");
        }
        let repeats = bounds.max() > one_pass;
        if repeats {
            counter = self.out.copy(Class::of(scalar), counter);
            self.out.label("loop", open);
            self.loops_over_groups |= kind == AxisKind::Thread;
        }
        if is_branch || repeats {
            self.out.enter();
        }
        if let Some(pipeline) = pipeline {
            self.out.line(".pragma \"nounroll\"");
            if self.producer.is_some() {
                self.take_turn(counter);
            } else {
                emit!(self.out, "cp.async.wait_group {}", pipeline.distance - 1);
                self.barrier();
            }
            self.pipeline = Some(pipeline);
        }
        self.loops.push(OpenLoop { repeats: repeats.then_some((counter, suffix, step, limit)), is_branch });
        self.out.cast(scalar, Scalar::I64, counter)
    }

    pub fn close(&mut self, open: usize) -> Result<()> {
        self.flush_stores();
        let Some(OpenLoop { repeats, is_branch }) = self.loops.pop() else { return Ok(()) };
        let is_together = self.layout.phases[open].is_none() && self.layout.kind(open) != AxisKind::Item;
        let mut overlaps = false;
        if let Some(pipeline) = self.pipeline.take_if(|_| is_together) {
            if self.producer.is_none() {
                self.out.line("cp.async.commit_group");
            }
            // One product may run on into the next point, if no part that it reads is filled there.
            let is_product = |&step: &usize| self.steps[step].kind() == StepKind::Fold && self.layout.is_matrix(step);
            let is_apart = |step: usize| {
                self.layout.is_matrix(step) || !self.multiplying.contains(&(self.steps[step].inputs()[0] as usize))
            };
            overlaps = pipeline.parts > pipeline.distance + 1
                && self.layout.body(open).filter(is_product).count() == 1
                && self.layout.touches(self.layout.body(open)).iter().all(|touch| is_apart(touch.step));
            if overlaps && !self.multiplying.is_empty() {
                self.out.line("wgmma.wait_group.sync.aligned 1")
            } else {
                self.finish_products()
            }
        } else if is_together {
            self.finish_products();
            self.finish_copies();
            if repeats.is_some() {
                self.synchronise(self.layout.closes[&open]);
            }
        }
        if let Some((counter, suffix, step, limit)) = repeats {
            let again = self.out.fresh(Predicate);
            emit!(self.out, "add.{suffix} {counter}, {counter}, {step}");
            emit!(self.out, "setp.lt.{suffix} {again}, {counter}, {limit}");
            emit!(self.out, "@{again} bra loop{open}");
        }
        if overlaps {
            self.finish_products();
        }
        if is_branch {
            self.out.label("after", open);
        }
        if is_branch || repeats.is_some() {
            self.out.leave();
        }
        self.producer
            .clone()
            .filter(|producer| producer.open == open)
            .map_or(Ok(()), |producer| self.end_producer(&producer))
    }
}
