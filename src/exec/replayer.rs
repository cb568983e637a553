//! Binds buffers to a linked command buffer, and keeps its replays in order with all else that uses them.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use super::compile::Executable;
use super::machine::Machine;
use super::progress::Progress;
use super::{Buffer, Communicator, lock};
use crate::encode::command_buffer::{IN_FLIGHT, Input};
use crate::error::{Result, bail, ensure};
use crate::uop::Role;

/// Kernels may run on it, and they may use 768 KiB.
const WORKER_STACK_BYTES: usize = 2 << 20;

/// The inputs of one replay.
#[derive(Clone)]
struct Frame {
    values: Vec<u64>,
    /// Buffers that were bound anew. A driver may give a new one the handle of one that was freed.
    rebound: u64,
}

/// Replays that wait for the worker thread, which makes a command buffer that blocks the host asynchronous.
#[derive(Default)]
struct Backlog {
    frames: VecDeque<Frame>,
    spare: Vec<Frame>,
    closed: bool,
}

struct Shared {
    machine: Mutex<Machine>,
    progress: Arc<Progress>,
    backlog: Mutex<Backlog>,
    filled: Condvar,
}

pub(super) struct Replayer {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
    submitted: u64,
    frame: Frame,
    pub variables: Vec<i64>,
    bindings: Vec<Option<Buffer>>,
    /// The bit of each binding among the inputs.
    masks: Vec<u64>,
    /// A binding for each allocation, and whether that is written. Claiming in this order of addresses cannot deadlock.
    claims: Vec<(usize, bool)>,
    claims_are_stale: bool,
    /// Buffers that were replaced, each kept until the replay of that ticket has finished.
    retired: VecDeque<(u64, Buffer)>,
    /// The first ticket that uses each binding.
    bound_for: Vec<u64>,
}

impl Replayer {
    pub fn link(executable: &Arc<Executable>, communicator: Option<Communicator>) -> Result<Self> {
        let (progress, commands) = (Arc::new(Progress::new(executable, communicator)?), &executable.commands);
        let machine = Mutex::new(Machine::link(&progress)?);
        let count = commands.buffers.len();
        let mut masks = vec![0; count];
        for input in &commands.inputs {
            if let Input::Handle(buffer) = input.input {
                masks[buffer] = input.mask;
            }
        }
        Ok(Self {
            shared: Arc::new(Shared { machine, progress, backlog: Mutex::default(), filled: Condvar::new() }),
            worker: None,
            submitted: 0,
            frame: Frame { values: vec![0; commands.inputs.len()], rebound: 0 },
            variables: vec![0; commands.variables.len()],
            bindings: vec![None; count],
            masks,
            claims: Vec::with_capacity(count),
            claims_are_stale: true,
            retired: VecDeque::with_capacity(count),
            bound_for: vec![1; count],
        })
    }

    pub fn progress(&self) -> &Progress {
        &self.shared.progress
    }

    pub fn has_run(&self) -> bool {
        self.submitted > 0
    }

    /// The buffer must fit the command buffer's entry of that position.
    pub fn bind(&mut self, position: usize, buffer: Buffer) {
        let same = |old: &Buffer| Arc::ptr_eq(&old.allocation, &buffer.allocation) && old.bytes == buffer.bytes;
        if self.bindings[position].as_ref().is_some_and(same) {
            return;
        }
        let in_use = self.submitted >= self.bound_for[position].max(self.progress().finished() + 1);
        let old = self.bindings[position].replace(buffer);
        self.retired.extend(old.filter(|_| in_use).map(|old| (self.submitted, old)));
        self.bound_for[position] = self.submitted + 1;
        self.frame.rebound |= self.masks[position];
        self.claims_are_stale = true;
    }

    /// Sorts the bindings by address, and refuses any that is written and overlaps another.
    fn refresh_claims(&mut self) -> Result<()> {
        let (uses, bindings) = (&self.shared.progress.executable.commands.buffers, &self.bindings);
        let describe = |position: usize| format!("{} {:?}", uses[position].role.name(), uses[position].name);
        self.claims.clear();
        for (position, used) in uses.iter().enumerate().filter(|(_, used)| used.role != Role::Temp) {
            if bindings[position].is_none() {
                bail!(Binding, "{} has not been given", describe(position));
            }
            self.claims.push((position, used.written));
        }
        let owner =
            |position: usize| bindings[position].as_ref().map_or(0, |buffer| Arc::as_ptr(&buffer.allocation) as usize);
        let place = |position: usize| bindings[position].as_ref().map_or(((0, 0), 0, 0), Buffer::place);
        self.claims.sort_unstable_by_key(|&(position, _)| (place(position), position));
        // Of the bindings so far, the one that reaches furthest, and the written one that does.
        let (mut furthest, mut furthest_written) = (None, None);
        for &(position, written) in self.claims.iter().filter(|claim| uses[claim.0].bytes > 0) {
            let (space, start, end) = place(position);
            let reaches =
                |other: Option<usize>, byte| other.filter(|&other| place(other).0 == space && place(other).2 > byte);
            if let Some(other) = reaches(if written { furthest } else { furthest_written }, start) {
                bail!(
                    Binding,
                    "{} and {} are bound to the same memory, which the program writes",
                    describe(other),
                    describe(position)
                );
            }
            furthest = reaches(furthest, end).or(Some(position));
            furthest_written = if written { Some(position) } else { furthest_written };
        }
        self.claims.sort_unstable_by_key(|&(position, _)| owner(position));
        self.claims.dedup_by(|later, kept| {
            let same = owner(later.0) == owner(kept.0);
            kept.1 |= same && later.1;
            same
        });
        self.claims_are_stale = false;
        Ok(())
    }

    /// Starts a replay. With `inline`, a command buffer that blocks the host runs in this thread.
    pub fn submit(&mut self, inline: bool) -> Result<()> {
        if !self.progress().process.is_current() {
            self.link_in_child()?;
        }
        if self.claims_are_stale {
            self.refresh_claims()?;
        }
        let (ticket, blocks) = (self.submitted + 1, self.progress().executable.commands.blocks_host);
        if blocks && !inline && self.worker.is_none() {
            self.start_worker()?;
        }
        self.wait_for(if blocks && inline { ticket - 1 } else { ticket.saturating_sub(IN_FLIGHT) })?;
        self.claim(ticket)?;
        if let Some(among) = self.progress().communicator.as_ref().filter(|_| self.progress().communicates()) {
            among.take_turn(&self.shared.progress, ticket).map_err(|error| self.progress().fail(error))?;
        }
        self.fill_frame(ticket);
        self.submitted = ticket;
        if blocks && !inline {
            let mut backlog = lock(&self.shared.backlog);
            let spare = backlog.spare.pop().unwrap_or_else(|| self.frame.clone());
            backlog.frames.push_back(std::mem::replace(&mut self.frame, spare));
            drop(backlog);
            self.shared.filled.notify_one();
        } else {
            self.shared.replay(&self.frame)?;
        }
        self.frame.rebound = 0;
        Ok(())
    }

    /// After a `fork` the worker is gone, and may have left the machine locked. The buffers and variables stay.
    #[cold]
    fn link_in_child(&mut self) -> Result<()> {
        self.wait()?;
        ensure!(!self.progress().communicates(), Device, "the process has forked, and its child is none of the ranks");
        let mut own = Self::link(&self.progress().executable, self.progress().communicator.clone())?;
        own.progress().set_timeout(self.progress().timeout());
        own.variables = std::mem::take(&mut self.variables);
        own.bindings = std::mem::take(&mut self.bindings);
        *self = own;
        Ok(())
    }

    fn claim(&self, ticket: u64) -> Result<()> {
        let progress = &self.shared.progress;
        let claims =
            || self.claims.iter().filter_map(|&(at, written)| Some((&self.bindings[at].as_ref()?.allocation, written)));
        let outcome = claims().try_for_each(|(allocation, written)| allocation.claim(progress, ticket, written));
        outcome.inspect_err(|_| claims().for_each(|(allocation, _)| allocation.withdraw(progress, ticket)))
    }

    fn fill_frame(&mut self, ticket: u64) {
        let progress = &self.shared.progress;
        for (value, input) in self.frame.values.iter_mut().zip(&progress.executable.commands.inputs) {
            *value = match input.input {
                Input::Handle(buffer) => self.bindings[buffer].as_ref().map_or(0, |buffer| buffer.allocation.handle),
                Input::Offset(buffer) => self.bindings[buffer].as_ref().map_or(0, |buffer| buffer.bytes.start as u64),
                Input::Variable(variable) => self.variables[variable] as u64,
                Input::Timeline(queue) => progress.timeline_after(queue, ticket - 1),
                Input::Turn => ticket % IN_FLIGHT,
            };
        }
    }

    fn start_worker(&mut self) -> Result<()> {
        let mut backlog = lock(&self.shared.backlog);
        backlog.frames.reserve(IN_FLIGHT as usize);
        // One more than can be in flight, as the worker hands a frame back only after its last signal.
        backlog.spare = vec![self.frame.clone(); IN_FLIGHT as usize + 1];
        let (shared, builder) = (self.shared.clone(), std::thread::Builder::new().name("uopc replay".into()));
        self.worker = Some(crate::threads::spawn(builder.stack_size(WORKER_STACK_BYTES), move || shared.work())?);
        Ok(())
    }

    fn wait_for(&mut self, ticket: u64) -> Result<()> {
        self.progress().wait(ticket)?;
        while self.retired.front().is_some_and(|(last_use, _)| *last_use <= ticket) {
            self.retired.pop_front();
        }
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.wait_for(self.submitted)
    }
}

impl Shared {
    fn replay(&self, frame: &Frame) -> Result<()> {
        let mut machine = lock(&self.machine);
        machine.touch(frame.rebound);
        machine.replay(&self.progress, &frame.values)
    }

    fn work(&self) {
        let mut done = None;
        loop {
            let mut backlog = lock(&self.backlog);
            backlog.spare.extend(done.take());
            let idle = |backlog: &mut Backlog| backlog.frames.is_empty() && !backlog.closed;
            let next = self.filled.wait_while(backlog, idle).unwrap_or_else(PoisonError::into_inner).frames.pop_front();
            // Whoever waits finds the error.
            match next {
                Some(frame) if self.progress.check().is_ok() && self.replay(&frame).is_ok() => done = Some(frame),
                _ => return,
            }
        }
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        if !self.progress().process.is_current() {
            return std::mem::forget((self.shared.clone(), self.worker.take()));
        }
        let quiet = self.progress().wait_until_quiet(self.submitted);
        lock(&self.shared.backlog).closed = true;
        self.shared.filled.notify_one();
        if let Err(error) = quiet {
            tracing::warn!("leaking an instance whose device may still use its memory: {error}");
            std::mem::forget((
                self.shared.clone(),
                std::mem::take(&mut self.bindings),
                std::mem::take(&mut self.retired),
            ));
        } else if let Some(worker) = self.worker.take() {
            _ = worker.join();
        }
    }
}
