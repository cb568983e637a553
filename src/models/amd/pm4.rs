//! A compute queue's command processor. It has no caches, but refuses packets that would let a cache be stale.

use std::collections::HashMap;
use std::sync::Arc;

use super::code::{Catalogue, Descriptor, Dispatch};
use super::kfd::Ring;
use super::{number, ticks};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::models::machine::{Engine, Machine};

const SHADER_ENGINES: u64 = 6;

/// The bits of `GCR_CNTL` that invalidate a cache.
const INSTRUCTIONS: u64 = 1;
const SCALARS_AND_VECTORS: u64 = 0x380;
const SECOND_LEVEL: u64 = 0x4000;

pub(super) struct CommandProcessor {
    ring: Ring,
    catalogue: Arc<Catalogue>,
    read: u64,
    /// What is left of the indirect buffer that is being run: its address and its dwords.
    called: Option<(u64, u64)>,
    /// By byte address.
    registers: HashMap<u64, u64>,
    running: Vec<Dispatch>,
    /// The layout that each scratch memory has been used with.
    scratch: HashMap<u64, u64>,
    stale: u64,
    is_dirty: bool,
}

fn address(halves: &[u64]) -> u64 {
    halves[0] | halves[1] << 32
}

impl CommandProcessor {
    pub fn new(ring: Ring, catalogue: &Arc<Catalogue>) -> Self {
        let ((registers, running, scratch), catalogue) = (Default::default(), catalogue.clone());
        Self { ring, catalogue, read: 0, called: None, registers, running, scratch, stale: u64::MAX, is_dirty: false }
    }

    fn dword(&self, machine: &Machine, position: u64) -> Result<u64> {
        let in_ring = || self.ring.address + (self.read + position) * 4 % self.ring.bytes;
        Ok(number(&machine.space.read(self.called.map_or_else(in_ring, |(start, _)| start + 4 * position), 4)?))
    }

    fn register(&self, at: u64) -> Result<u64> {
        let unset = || Error::new(ErrorKind::Device, format!("a dispatch needs register {at:#x}, which was never set"));
        self.registers.get(&at).copied().ok_or_else(unset)
    }

    fn registers<const COUNT: usize>(&self, first: u64) -> Result<[u64; COUNT]> {
        let mut values = [0; COUNT];
        for (value, at) in values.iter_mut().zip((first..).step_by(4)) {
            *value = self.register(at)?;
        }
        Ok(values)
    }

    fn finish_launches(&mut self, machine: &Machine) -> Result<()> {
        machine.shuffle(&mut self.running);
        self.running.drain(..).try_for_each(|dispatch| dispatch.run(machine))
    }

    /// Whether the registers give a kernel what its descriptor asks for.
    fn check_resources(&mut self, machine: &Machine, descriptor: &Descriptor, initiator: u64) -> Result<()> {
        let ([first, second], third) = (self.registers(0xb848)?, self.register(0xb8a0)?);
        let (local_bytes, given) = ((second >> 15 & 0x1ff) * 512, [first & !(1 << 20), second & !(0x1ff << 15), third]);
        ensure!(given == descriptor.resources, Device, "the resources are {given:x?}, not {:x?}", descriptor.resources);
        ensure!(
            (descriptor.group_bytes..=65536).contains(&local_bytes),
            Device,
            "the group gets {local_bytes} bytes of LDS"
        );
        ensure!((initiator >> 15 & 1 == 1) == descriptor.has_waves_of_32, Device, "the waves have the wrong size");
        ensure!(second >> 1 & 0x1f >= 2, Device, "the kernel gets no user registers for its arguments' address");
        if descriptor.private_bytes > 0 {
            let (start, layout) = (address(&self.registers::<2>(0xb840)?) << 8, self.register(0xb860)?);
            let (waves, wave_bytes) = (layout & 0xfff, (layout >> 12) * 256);
            ensure!(
                waves > 0 && wave_bytes >= 32 * descriptor.private_bytes,
                Device,
                "the scratch memory is too small"
            );
            ensure!(*self.scratch.entry(start).or_insert(layout) == layout, Device, "scratch memory has two layouts");
            machine.space.with(start, SHADER_ENGINES * waves * wave_bytes, true, drop)?;
            machine.panel.count("scratch");
        }
        Ok(())
    }

    fn dispatch(&mut self, machine: &Machine, groups: [u64; 3], initiator: u64) -> Result<()> {
        ensure!(initiator & !(1 << 15 | 4) == 1, Device, "the dispatch initiator is {initiator:#x}");
        let stale = self.stale & (INSTRUCTIONS | SCALARS_AND_VECTORS | SECOND_LEVEL);
        ensure!(stale == 0, Device, "a dispatch may read stale caches; ACQUIRE_MEM lacks {stale:#x}");
        ensure!(self.registers(0xb810)? == [0; 3] && self.registers(0xb86c)? == [0; 3], Device, "a grid starts past 0");
        let (entry, arguments) = (address(&self.registers::<2>(0xb830)?) << 8, address(&self.registers::<2>(0xb900)?));
        let (kernel, items) = (machine.kernel_at(entry)?, self.registers(0xb81c)?);
        let mut dispatch = Dispatch { kernel, arguments, argument_bytes: 0, groups, items };
        let mut outcome = Ok(());
        for descriptor in self.catalogue.descriptors(machine, entry) {
            dispatch.argument_bytes = descriptor.argument_bytes;
            outcome = self.check_resources(machine, &descriptor, initiator);
            outcome = outcome.and_then(|()| dispatch.kernel.check(&machine.space, &dispatch.launch(machine)?));
            if outcome.is_ok() {
                break;
            }
        }
        self.running.extend((!groups.contains(&0)).then_some(dispatch));
        self.is_dirty = true;
        outcome
    }

    fn release(&mut self, machine: &Machine, event: u64, selection: u64, to: u64, value: u64) -> Result<()> {
        ensure!(event & 0xfff == 0x514, Device, "RELEASE_MEM has event {event:#x}, which is not the end of the pipe");
        ensure!(selection & 0x1fff_ffff == 0, Device, "RELEASE_MEM asks for an interrupt, or another destination");
        self.finish_launches(machine)?;
        self.is_dirty &= event & 1 << 21 == 0;
        match selection >> 29 {
            2 if self.is_dirty && self.called.is_some() => bail!(Device, "a signal leaves results in the L2 cache"),
            2 => machine.space.store64(to, value),
            3 => machine.space.store64(to, ticks()),
            other => bail!(Device, "RELEASE_MEM selects data {other}"),
        }
    }

    /// Whether the packet is done.
    fn packet(&mut self, machine: &Machine, opcode: u64, body: &[u64]) -> Result<bool> {
        match (opcode, body) {
            (0x76, [first, values @ ..]) => {
                let compute = 0x200..=0x250 - values.len().min(0x50) as u64;
                ensure!(
                    !values.is_empty() && compute.contains(first),
                    Device,
                    "SET_SH_REG leaves the compute registers"
                );
                self.registers.extend((0xb000 + 4 * first..).step_by(4).zip(values.iter().copied()));
            }
            (0x15, &[x, y, z, initiator]) => self.dispatch(machine, [x, y, z], initiator)?,
            (0x46, [0x407]) => {
                self.finish_launches(machine)?;
                self.stale |= SCALARS_AND_VECTORS;
            }
            (0x58, &[0, 0xffff_ffff, size, 0, 0, _, caches]) if size & 0xff == 0xff => self.stale &= !caches,
            (0x49, &[event, selection, low, high, value, value_high, 0]) => {
                self.release(machine, event, selection, address(&[low, high]), address(&[value, value_high]))?;
            }
            (0x3c, &[test @ (0x13 | 0x15), low, high, wanted, mask, _]) => {
                let found = u64::from(machine.space.load32(address(&[low, high]))?) & mask;
                self.stale |= SCALARS_AND_VECTORS | SECOND_LEVEL;
                return Ok(found == wanted || (test == 0x15 && found > wanted));
            }
            _ => bail!(Device, "no PM4 packet has opcode {opcode:#x} and the body {body:x?}"),
        }
        Ok(true)
    }
}

impl Engine for CommandProcessor {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let filled = self.ring.filled(machine, self.read, 4)?;
        let left = self.called.map_or(filled - self.read, |(_, dwords)| dwords);
        if left == 0 {
            return Ok(false);
        }
        let header = self.dword(machine, 0)?;
        let (opcode, dwords) = (header >> 8 & 0xff, (header >> 16 & 0x3fff) + 2);
        ensure!(header >> 30 == 3 && header & 0xff == 0, Device, "{header:#010x} is no PM4 header");
        ensure!(dwords <= left, Device, "a PM4 packet is cut short");
        let body = (1..dwords).map(|position| self.dword(machine, position)).collect::<Result<Vec<_>>>()?;
        let mut callee = None;
        if let (0x3f, &[low, high, control], None) = (opcode, &body[..], self.called) {
            ensure!(
                control >> 20 == 8 && control & 0xf_ffff > 0 && low % 4 == 0,
                Device,
                "INDIRECT_BUFFER has {body:x?}"
            );
            callee = Some((address(&[low, high]), control & 0xf_ffff));
        } else if !self.packet(machine, opcode, &body)? {
            return Ok(false);
        }
        if let Some((start, left)) = self.called {
            self.called = (left > dwords).then_some((start + 4 * dwords, left - dwords));
            // The host may have changed anything before the next call.
            self.stale |= if self.called.is_none() { u64::MAX } else { 0 };
            return Ok(true);
        }
        let size = self.ring.bytes / 4;
        if self.read % size + dwords > size {
            machine.panel.count("compute ring wraps");
        }
        (self.read, self.called) = (self.read + dwords, callee);
        machine.space.store32(self.ring.read_pointer, (self.read % size) as u32).map(|()| true)
    }
}
