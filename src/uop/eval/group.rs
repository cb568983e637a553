//! Tells, while the evaluator runs a work group, when a barrier or a wait is missing.
//!
//! Time advances with each barrier. Two accesses to an element of a `shared` local race if one writes, different items
//! make them, and they have one time. What an engine does has no time until its batch is waited for.

use std::collections::VecDeque;

use crate::error::{Result, bail};
use crate::uop::{Engine, Space};

/// Who makes an access: an item, or all of them.
pub(super) type Agent = Option<u64>;

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    agent: Agent,
    time: u64,
    batch: Option<usize>,
}

/// An element's last write, its last read by an item, and that by an engine.
type Marks = [Mark; 3];

#[derive(Debug)]
struct Batch {
    engine: Engine,
    waited_at: Option<u64>,
}

#[derive(Debug)]
struct Local {
    number: u32,
    is_shared: bool,
    marks: Vec<Marks>,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    locals: Vec<Local>,
    batches: Vec<Batch>,
    /// The batches that are not waited for, oldest first.
    pending: VecDeque<usize>,
    /// Those that are being started, outermost first.
    open: Vec<usize>,
    now: u64,
}

impl Group {
    pub fn declare(&mut self, number: u32, space: Option<Space>) {
        self.locals.push(Local { number, is_shared: space == Some(Space::Shared), marks: Vec::new() });
    }

    /// Another group starts.
    pub fn reset(&mut self) {
        self.locals.iter_mut().for_each(|local| local.marks.clear());
        (self.batches, self.pending, self.open, self.now) = (Vec::new(), VecDeque::new(), Vec::new(), 1);
    }

    pub fn finish(&mut self) -> Result<()> {
        if let Some(&batch) = self.pending.front() {
            bail!(
                Invalid,
                "a wait is missing: a group ends while its {} engine runs",
                self.batches[batch].engine.name()
            )
        }
        self.reset();
        Ok(())
    }

    pub fn barrier(&mut self) {
        self.now += 1;
    }

    pub fn open_batch(&mut self, engine: Engine) {
        self.open.push(self.batches.len());
        self.batches.push(Batch { engine, waited_at: None });
    }

    pub fn close_batch(&mut self) {
        self.pending.extend(self.open.pop());
    }

    /// Completes all batches of an engine but the last `left`.
    pub fn wait(&mut self, engine: Engine, left: u64) {
        let own = self.pending.iter().filter(|&&batch| self.batches[batch].engine == engine).count();
        let mut completed = 0..(own as u64).saturating_sub(left);
        self.pending.retain(|&batch| {
            let batch = &mut self.batches[batch];
            if batch.engine == engine && completed.next().is_some() {
                // Every item waits for a box itself, so no barrier has to follow.
                batch.waited_at = Some(if engine == Engine::Box { 0 } else { self.now });
            }
            batch.waited_at.is_none()
        });
    }

    /// An element is read or written. `engine` is the one that does that inside a batch of its own.
    pub fn touch(
        &mut self,
        [local, element]: [usize; 2],
        agent: Agent,
        access: Touch,
        engine: Option<Engine>,
    ) -> Result<()> {
        let batch = self.open.last().copied().filter(|&batch| Some(self.batches[batch].engine) == engine);
        let (engine, Local { number, is_shared, marks }) = (batch.and(engine), &mut self.locals[local]);
        if marks.len() <= element {
            marks.resize(element + 1, Marks::default());
        }
        let (marks, writes) = (&mut marks[element], access != Touch::Read);
        for (position, mark) in marks.iter().enumerate().take(if writes { 3 } else { 1 }) {
            let (verb, earlier) =
                (if writes { "written" } else { "read" }, mark.batch.map(|batch| &self.batches[batch]));
            match earlier.map_or(Some(mark.time), |earlier| earlier.waited_at) {
                // Products run in the order in which they were started.
                None if engine == Some(Engine::Matrix)
                    && earlier.is_some_and(|earlier| Some(earlier.engine) == engine) => {}
                None => bail!(
                    Invalid,
                    "a wait is missing: element {element} of l{number} is {verb} while the {} engine has it",
                    earlier.map_or("", |earlier| earlier.engine.name())
                ),
                Some(time) if time < self.now || !*is_shared || engine == Some(Engine::Box) => {}
                Some(_) if (agent.is_some() && agent == mark.agent) || (position == 0 && access == Touch::Rewrite) => {}
                Some(_) => bail!(
                    Invalid,
                    "a barrier is missing: element {element} of l{number} is {verb} after another item has {} it",
                    if position == 0 { "written" } else { "read" }
                ),
            }
        }
        let own = &mut marks[if writes { 0 } else { 1 + usize::from(batch.is_some()) }];
        let joins_others = !writes && own.time == self.now && own.agent != agent;
        *own = Mark { agent: agent.filter(|_| !joins_others), time: self.now, batch };
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Touch {
    Read,
    Write,
    /// A write of what is there already, so that its order among other writes does not matter.
    Rewrite,
}
