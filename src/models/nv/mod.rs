//! A model of an Ampere GPU behind two channels, which stands where an embedder's GPU would.
#![allow(unsafe_code)]

mod compute;
mod copy;
mod cubin;
mod host;

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::device::Model;
use super::machine::{Machine, Running};
use super::space::{Block, Space};
use crate::backends::nv::{Channel, Gpu, Nv, Properties};
use crate::encode::QueueKind;
use crate::error::{Result, bail};
use crate::exec::kit::DriverMemory;
use crate::exec::{Backend, Driver, Memory, lock};
use cubin::Program;

const MULTIPROCESSORS: u64 = 4;

/// The bits of a word from `high` down to `low`.
fn bits(word: u32, high: u32, low: u32) -> u32 {
    word << (31 - high) >> (31 - high + low)
}

/// Every entry point that has been loaded.
type Programs = Arc<Mutex<Vec<Arc<Program>>>>;

#[derive(Default)]
pub(super) struct NvModel(Programs);

impl Model for NvModel {
    fn open(&self, machine: &Arc<Machine>, _: usize) -> Result<Arc<dyn Driver>> {
        let architecture = machine.panel.setting("architecture").unwrap_or(86);
        let open = |_| OpenChannel::new(machine, host::Host::new(machine, architecture, self.0.clone()));
        let channels = (0..machine.panel.setting("channels").unwrap_or(2).clamp(1, 2)).map(open);
        let gpu = ModelGpu { channels: channels.collect::<Result<_>>()?, architecture, machine: machine.clone() };
        Nv::new().with_gpu(Arc::new(gpu)).open(None)
    }

    fn codes(&self, name: &str, binary: &[u8]) -> Result<Vec<Vec<u8>>> {
        let programs = Program::all_in(binary, name)?;
        let codes = programs.iter().map(Program::identity).collect();
        lock(&self.0).extend(programs.into_iter().map(Arc::new));
        Ok(codes)
    }
}

struct OpenChannel {
    running: Running,
    channel: Channel,
    _memory: [Block; 3],
}

impl OpenChannel {
    fn new(machine: &Arc<Machine>, host: host::Host) -> Result<Self> {
        let (space, entries) = (&machine.space, machine.panel.setting("ring_entries").unwrap_or(64) as u32);
        let memory = [space.allocate(8 * entries as usize)?, space.allocate(512)?, space.allocate(4)?];
        let [ring, control, doorbell] = memory.each_ref().map(Block::handle);
        space.write(control, &[0; 512]).and_then(|()| space.store32(doorbell, 0))?;
        let fifo = host::Fifo::new(ring, entries, control, doorbell);
        let [ring, control, doorbell] = memory.each_ref().map(|block| block.host().unwrap_or(NonNull::dangling()));
        // SAFETY: the blocks last as long as the channel.
        let channel = unsafe { Channel::new(ring.cast(), entries, control.cast(), doorbell.cast(), fifo.token()) }?;
        Ok(Self { running: machine.start(host::FrontEnd { fifo, host })?, channel, _memory: memory })
    }
}

struct ModelGpu {
    channels: Vec<OpenChannel>,
    architecture: u64,
    machine: Arc<Machine>,
}

impl ModelGpu {
    fn call(&self, function: &str) -> Result<&Arc<Space>> {
        if self.machine.panel.call_fails(function) {
            bail!(Device, "the model was told to fail `{function}`");
        }
        Ok(&self.machine.space)
    }
}

// SAFETY: handles are addresses in the machine's space.
unsafe impl Gpu for ModelGpu {
    fn properties(&self) -> Properties {
        Properties::new(self.architecture, MULTIPROCESSORS)
    }

    fn channel(&self, kind: QueueKind) -> &Channel {
        &self.channels[usize::from(kind == QueueKind::Copy) % self.channels.len()].channel
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let block = self.call("allocate")?.allocate(bytes)?;
        // SAFETY: it owns the block, which the host is not to reach.
        Ok(Box::new(unsafe { DriverMemory::new(block.handle(), block.bytes(), || drop(block)) }))
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.call("allocate_shared")?.allocate(bytes)?))
    }

    unsafe fn map(&self, start: NonNull<u8>, bytes: usize, writable: bool) -> Result<Box<dyn Memory>> {
        let address = self.call("map")?.reserve(bytes as u64);
        let machine = self.machine.clone();
        // SAFETY: the caller vouches for the bytes whenever a command uses them.
        unsafe {
            machine.space.map(address, start.as_ptr(), bytes as u64, writable)?;
            Ok(Box::new(DriverMemory::new(address, bytes, move || {
                machine.panel.count("unmap");
                _ = machine.space.unmap(address);
            })))
        }
    }

    fn check(&self) -> Result<()> {
        self.channels.iter().try_for_each(|channel| channel.running.check())
    }
}
