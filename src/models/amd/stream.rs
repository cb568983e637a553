//! A stream of the HIP runtime, which does its commands in order.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::ticks;
use crate::error::Result;
use crate::exec::lock;
use crate::models::machine::{Engine, Machine};
use crate::models::twin::{HostKernel, Launch};

#[derive(Default)]
pub(super) struct Event {
    pub is_timed: bool,
    /// How many of its recordings are still in a stream.
    pub pending: usize,
    pub time: Option<u64>,
}

pub(super) enum Command {
    Launch(HostKernel, Launch),
    Copy {
        to: u64,
        from: u64,
        bytes: u64,
    },
    /// From memory that is not pinned, which the runtime has read already.
    Write {
        to: u64,
        data: Vec<u8>,
    },
    /// To memory that is not pinned.
    Read {
        to: usize,
        from: u64,
        bytes: u64,
    },
    Store {
        to: u64,
        value: u64,
    },
    AwaitAtLeast {
        at: u64,
        value: u64,
        mask: u64,
    },
    Record(Arc<Mutex<Event>>),
}

/// A command stays in it until it is done.
#[derive(Clone, Default)]
pub(super) struct Stream(pub Arc<Mutex<VecDeque<Arc<Command>>>>);

impl Engine for Stream {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let (Some(command), space) = (lock(&self.0).front().cloned(), &machine.space) else { return Ok(false) };
        match *command {
            Command::Launch(ref kernel, ref launch) => kernel.run(space, launch)?,
            Command::Copy { to, from, bytes } => space.copy(to, from, bytes)?,
            Command::Write { to, ref data } => space.write(to, data)?,
            Command::Read { to, from, bytes } => {
                // SAFETY: whoever asked for the copy has vouched for the host's bytes until it is done.
                space.with(from, bytes, false, |from| unsafe { from.copy_to(to as *mut u8, bytes as usize) })?;
            }
            Command::Store { to, value } => space.store64(to, value)?,
            Command::AwaitAtLeast { at, value, mask } if space.load64(at)? & mask < value => return Ok(false),
            Command::AwaitAtLeast { .. } => {}
            Command::Record(ref event) => {
                let mut event = lock(event);
                (event.pending, event.time) = (event.pending - 1, Some(ticks()));
            }
        }
        lock(&self.0).pop_front();
        Ok(true)
    }
}
