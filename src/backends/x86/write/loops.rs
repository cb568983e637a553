//! Loops, and the offsets that run along with their counters.

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{END_OF_TASKS, FIRST_TASK, Place, Pointer, Register, Writer, emit};
use crate::uop::{AxisKind, Id, Op, StepKind};

/// An open loop, or the outside of all. A loop's text joins the level around it only when it closes, so a line that is
/// added to that level meanwhile runs before the loop.
#[derive(Default)]
pub(super) struct Level {
    pub text: String,
    pub is_innermost: bool,
    pub constants: HashMap<Id, Register>,
    pub products: HashMap<(Register, i64), Register>,
    pub sums: HashMap<Pointer, Register>,
    /// What it has asked for ahead.
    pub hints: HashSet<Pointer>,
    /// The end of the locals that are alive.
    pub frame_bytes: u64,
    counter: Option<Counter>,
}

struct Counter {
    register: Register,
    is_used: bool,
    runs_tasks: bool,
    /// The step of the count.
    count: u32,
    /// Registers that hold a multiple of it, with their factors.
    multiples: SmallVec<[(Register, i32); 4]>,
}

impl Level {
    pub fn outside_loops(frame_bytes: u64) -> Self {
        Self { frame_bytes, ..Self::default() }
    }
}

impl Writer<'_> {
    fn next_edge(&self, from: usize) -> Option<usize> {
        (from..self.steps.len()).find(|&at| matches!(self.steps[at].kind(), StepKind::Open | StepKind::Close))
    }

    /// If this step opens a loop that is written once for each point, their number and the step that closes it.
    pub fn unrolled(&self, position: usize) -> Option<(i32, usize)> {
        let (points, close) = self.nest.short_loop(self.graph, position)?;
        self.steps[position..close]
            .iter()
            .all(|step| self.graph.op(step.node()) != Op::Local)
            .then_some((points as i32, close))
    }

    fn runs_tasks(&self, position: usize) -> bool {
        matches!(self.graph.axis(self.steps[position].node()), Some((_, AxisKind::Thread)))
    }

    pub fn open(&mut self, position: usize) -> Register {
        let (step, register) = (&self.steps[position], self.fresh(b'q'));
        let mut next = position + 1;
        while let Some(edge) = self.next_edge(next)
            && let Some((_, close)) = self.unrolled(edge)
        {
            next = close + 1;
        }
        let runs_tasks = self.runs_tasks(position);
        let counter =
            Counter { register, is_used: false, runs_tasks, count: step.inputs()[0], multiples: SmallVec::new() };
        self.levels.push(Level {
            is_innermost: self.next_edge(next).is_some_and(|edge| self.steps[edge].kind() == StepKind::Close),
            counter: Some(counter),
            ..Level::outside_loops(self.levels[self.depth()].frame_bytes)
        });
        register
    }

    /// Notes that an instruction names the register, which may be a counter.
    pub fn used(&mut self, register: Register) -> Register {
        for counter in self.levels.iter_mut().filter_map(|level| level.counter.as_mut()) {
            counter.is_used |= counter.register == register;
        }
        register
    }

    /// If `term` counts the innermost loop, a register and a scale whose product is `term * factor`.
    pub fn multiple(&mut self, term: Register, factor: i64) -> Option<(Register, u8)> {
        let (factor, spare) = (i32::try_from(factor).ok()?, self.fresh(b'q'));
        let level = self.levels.last_mut().filter(|level| level.is_innermost)?;
        let counter = level.counter.as_mut().filter(|counter| counter.register == term && !counter.runs_tasks)?;
        let scaled = |&(register, own): &(Register, i32)| {
            [1, 2, 4, 8]
                .into_iter()
                .find(|&scale| own.checked_mul(scale.into()) == Some(factor))
                .map(|scale| (register, scale))
        };
        counter.multiples.iter().find_map(scaled).or_else(|| {
            counter.multiples.push((spare, factor));
            Some((spare, 1))
        })
    }

    pub fn close(&mut self) -> Place {
        let Some(Level { text, counter: Some(counter), .. }) = self.levels.pop() else { return Place::Nowhere };
        let Counter { register, is_used, runs_tasks, count, mut multiples } = counter;
        let fixed = self.immediate(count).filter(|&count| count > 0 && !runs_tasks);
        // A multiple can tell the end, and then the counter need not be kept.
        let ends = |&(multiple, factor): &(Register, i32)| Some((multiple, fixed?.checked_mul(factor)?));
        let (tested, end) = match (multiples.iter().find_map(ends).filter(|_| !is_used), fixed) {
            (Some((multiple, end)), _) => (multiple, end.to_string()),
            (_, Some(count)) => (register, count.to_string()),
            _ if runs_tasks => (register, END_OF_TASKS.to_string()),
            _ => (register, self.register(count).to_string()),
        };
        multiples.extend((tested == register).then_some((register, 1)));
        let first = if runs_tasks { FIRST_TASK.to_string() } else { "0".into() };
        multiples.iter().for_each(|(multiple, _)| emit!(self, "mov {multiple}, {first}"));
        if fixed.is_none() {
            emit!(self, "cmp {tested}, {end}\n.if l");
        }
        emit!(self, ".loop\n{}", text.trim_end());
        multiples.iter().for_each(|(multiple, factor)| emit!(self, "add {multiple}, {factor}"));
        emit!(self, "cmp {tested}, {end}\n.while ne{}", if fixed.is_none() { "\n.end" } else { "" });
        // Making one again is cheaper than keeping it through a loop.
        let depth = self.depth();
        self.levels[depth].constants.clear();
        Place::Nowhere
    }
}
