//! What the stand-in's objects hold, and the GPU that runs committed command buffers.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::shader::{Shader, Threads};
use crate::error::{Result, bail, ensure};
use crate::exec::{HostMemory, Memory, lock, now};
use crate::models::machine::{Engine, Machine};
use crate::models::space::Space;
use crate::models::twin::Launch;

/// Kernels run on the host, so a buffer has the same address on the GPU.
pub(super) type Buffer = HostMemory;

/// It retains neither its pipeline nor its buffers.
#[derive(Clone, Default)]
pub(super) struct IndirectCommand {
    pub pipeline: Weak<Shader>,
    pub buffers: BTreeMap<usize, (Weak<Buffer>, usize)>,
    pub sizes: Option<[[usize; 3]; 2]>,
    pub has_barrier: bool,
}

pub(super) struct Indirect {
    pub slots: usize,
    pub commands: Mutex<Vec<IndirectCommand>>,
}

/// What one encoder has been told.
#[derive(Default)]
pub(super) struct Pass {
    /// Each with whether it may be written.
    pub declared: Vec<(Arc<Buffer>, bool)>,
    pub pipeline: Option<Arc<Shader>>,
    pub dispatched: Vec<Arc<Shader>>,
    pub ranges: Vec<(Arc<Indirect>, Range<usize>)>,
    /// To where, from where, and how many bytes, all in declared buffers.
    pub copies: Vec<[u64; 3]>,
}

#[derive(Default)]
pub(super) struct CommandBuffer {
    pub passes: Mutex<Vec<Pass>>,
    /// When it began and ended.
    pub outcome: OnceLock<Result<[Duration; 2]>>,
}

pub(super) type Committed = Arc<Mutex<VecDeque<Arc<CommandBuffer>>>>;

/// The GPU's clock is nowhere near the host's.
pub(super) fn clock() -> Duration {
    now() + Duration::from_secs(1 << 20)
}

pub(super) struct Gpu {
    pub family: u64,
    pub committed: Committed,
}

impl Engine for Gpu {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let Some(next) = lock(&self.committed).pop_front() else { return Ok(false) };
        let (passes, start) = (std::mem::take(&mut *lock(&next.passes)), clock());
        let run = || {
            ensure!(!machine.panel.call_fails("commit"), Device, "the model was told to fail this commit");
            passes.into_iter().try_for_each(|pass| self.run_pass(machine, &pass))
        };
        _ = next.outcome.set(run().map(|()| [start, clock()]));
        Ok(true)
    }
}

impl Gpu {
    fn run_pass(&self, machine: &Machine, pass: &Pass) -> Result<()> {
        // Only what the encoder has declared is resident.
        let resident = Space::default();
        for (buffer, _) in &pass.declared {
            let writes = pass.declared.iter().any(|(other, writes)| *writes && Arc::ptr_eq(buffer, other));
            _ = resident.unmap(buffer.handle());
            // SAFETY: the pass holds the buffer.
            unsafe { resident.map(buffer.handle(), buffer.handle() as *mut u8, buffer.bytes() as u64, writes) }?;
        }
        pass.copies.iter().try_for_each(|&[to, from, bytes]| resident.copy(to, from, bytes))?;
        for (indirect, range) in &pass.ranges {
            let mut commands = lock(&indirect.commands)[range.clone()].to_vec();
            for concurrent in commands.chunk_by_mut(|_, next| !next.has_barrier) {
                machine.shuffle(concurrent);
                concurrent.iter().try_for_each(|command| self.dispatch(machine, pass, &resident, command))?;
            }
        }
        Ok(())
    }

    fn dispatch(&self, machine: &Machine, pass: &Pass, resident: &Space, command: &IndirectCommand) -> Result<()> {
        let (Some(shader), Some([groups, items])) = (command.pipeline.upgrade(), command.sizes) else {
            bail!(Device, "an indirect command has no live pipeline, or no dispatch")
        };
        let is_known = self.family >= 9 || pass.dispatched.iter().any(|known| Arc::ptr_eq(known, &shader));
        ensure!(is_known, Device, "invalid resource: the encoder has not used the pipeline of an indirect command");
        let (mut buffers, mut arguments) = ([0; 31], Vec::new());
        for binding in &shader.bindings {
            let bound =
                command.buffers.get(&binding.slot).and_then(|(buffer, at)| Some((buffer.upgrade()?, *at as u64)));
            let Some((buffer, offset)) = bound else { bail!(Device, "slot {} has no live buffer", binding.slot) };
            let address = buffer.handle() + offset;
            buffers[binding.slot] = address;
            if binding.struct_bytes == 0 {
                arguments.push(address);
            } else {
                ensure!(offset % 256 == 0, Device, "constant buffer {} is unaligned", binding.slot);
                let fields = resident.read(address, binding.struct_bytes)?;
                arguments.extend(fields.as_chunks().0.iter().map(|&field| u64::from_le_bytes(field)));
            }
        }
        let fits = groups[1..] == [1, 1] && items[1..] == [1, 1] && items[0] as u64 <= shader.most_items;
        ensure!(fits && (groups[0] * items[0]) >> 32 == 0, Device, "it cannot run {groups:?} groups of {items:?}");
        let (groups, items) = (groups[0] as u64, items[0] as u64);
        shader.twin.check(resident, &Launch { arguments, groups, items, most_groups: Some(groups.max(1)) })?;
        let threads = Threads {
            buffers: buffers.as_ptr(),
            groups: groups as u32,
            items: items as u32,
            has_barriers: shader.has_barriers.into(),
            is_reversed: machine.pick(2) as u32,
        };
        // SAFETY: every buffer is as large as the kernel takes it to be, and only this thread runs kernels.
        ensure!(unsafe { (shader.run)(&threads) } != 0, Device, "a threadgroup's threads reach different barriers");
        machine.panel.count("launch");
        Ok(())
    }
}
