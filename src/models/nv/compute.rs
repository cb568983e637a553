//! The compute engine: its state, and the launches that descriptors (QMDs) describe.

use std::collections::HashMap;
use std::sync::Arc;

use super::cubin::Program;
use super::{MULTIPROCESSORS, Programs};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::lock;
use crate::models::machine::Machine;
use crate::models::twin::Launch;

/// The bits of a descriptor that have not been read yet.
struct Qmd(Vec<u8>);

impl Qmd {
    fn take(&mut self, high: usize, low: usize) -> u64 {
        (low..=high).rev().fold(0, |value, bit| {
            let is_set = self.0[bit / 8] >> (bit % 8) & 1;
            self.0[bit / 8] ^= is_set << (bit % 8);
            value << 1 | u64::from(is_set)
        })
    }
}

/// A launch, as its descriptor has it.
struct Grid {
    program: u64,
    groups: [u64; 3],
    items: [u64; 3],
    /// The contents of each valid constant buffer.
    constants: [Option<Vec<u8>>; 8],
    registers: u64,
    barriers: u64,
    shared_bytes: u64,
    local_bytes: u64,
}

pub(super) struct Compute {
    architecture: u64,
    /// The data of the methods that set state, by their offsets.
    state: HashMap<u32, u32>,
    qmd: Option<u64>,
    programs: Programs,
    /// The instruction cache, which goes stale unless it is invalidated.
    cached: HashMap<u64, Vec<Arc<Program>>>,
    flipped_bit: Option<u64>,
}

impl Compute {
    pub fn new(machine: &Machine, architecture: u64, programs: Programs) -> Self {
        let (state, cached, flipped_bit) = (HashMap::new(), HashMap::new(), machine.panel.setting("flipped_qmd_bit"));
        Self { architecture, state, qmd: None, programs, cached, flipped_bit }
    }

    /// The address of a descriptor, if the method has scheduled one.
    pub fn method(&mut self, offset: u32, data: u32, is_idle: bool) -> Result<Option<u64>> {
        match (offset, data) {
            (0x110, _) | (0x2c0, 0) => {}
            (0x2a0 | 0x2a4 | 0x2e4 | 0x2e8 | 0x2ec | 0x790 | 0x794 | 0x7b0 | 0x7b4, _) => {
                let is_same = self.state.insert(offset, data) == Some(data);
                ensure!(is_idle || is_same, Device, "the windows or the local memory change under a running kernel");
            }
            (0x2b4, _) => self.qmd = Some(u64::from(data) << 8),
            (0x2c0, 3) => {
                ensure!(self.qmd.is_some(), Device, "no QMD was sent");
                return Ok(self.qmd.take());
            }
            (0x1698, _) if data & !0x1011 == 0 => self.cached.retain(|_, _| data & 1 == 0),
            _ => bail!(Device, "the model knows no such method of the compute class"),
        }
        Ok(None)
    }

    /// What two neighbouring methods have set.
    fn pair(&self, upper: u32, what: &str) -> Result<u64> {
        let [Some(&upper), Some(&lower)] = [upper, upper + 4].map(|offset| self.state.get(&offset)) else {
            bail!(Device, "no method has set the {what}")
        };
        Ok(u64::from(upper) << 32 | u64::from(lower))
    }

    fn decode(&self, machine: &Machine, address: u64) -> Result<Grid> {
        let mut qmd = Qmd(machine.space.read(address, 256)?);
        self.flipped_bit.into_iter().for_each(|bit| qmd.0[bit as usize / 8 % 256] ^= 1 << (bit % 8));
        let sass = self.architecture / 10 * 16 + self.architecture % 10;
        ensure!(qmd.take(583, 576) == 0x30, Device, "its version is not 3.0");
        ensure!(qmd.take(1663, 1656) == sass, Device, "its SASS version is not the GPU's");
        ensure!(qmd.take(189, 188) == 3, Device, "it would read stale data from the caches");
        ensure!(qmd.take(369, 368) == 1, Device, "its stores may not reach memory");
        // The group, caching and the limit of calls change no result.
        _ = (qmd.take(134, 128), qmd.take(378, 378));
        let mut constants: [Option<Vec<u8>>; 8] = Default::default();
        for (bank, contents) in constants.iter_mut().enumerate() {
            let (is_valid, at) = (qmd.take(640 + bank, 640 + bank) == 1, 1024 + 64 * bank);
            let (start, is_fresh) = (qmd.take(at + 48, at), qmd.take(at + 50, at + 50) == 1);
            let bytes = 16 * qmd.take(at + 63, at + 51);
            if is_valid {
                ensure!(
                    start % 256 == 0 && bytes <= 64 << 10,
                    Device,
                    "constant buffer {bank} is unaligned or too large"
                );
                ensure!(is_fresh, Device, "constant buffer {bank} may be stale");
                *contents = Some(machine.space.read(start, bytes)?);
            }
        }
        let grid = Grid {
            program: qmd.take(1584, 1536),
            groups: [qmd.take(415, 384), qmd.take(431, 416), qmd.take(463, 448)],
            items: [qmd.take(607, 592), qmd.take(623, 608), qmd.take(639, 624)],
            constants,
            registers: qmd.take(656, 648),
            barriers: qmd.take(767, 763),
            shared_bytes: qmd.take(561, 544),
            local_bytes: qmd.take(1623, 1600),
        };
        let sizes = [qmd.take(567, 562), qmd.take(662, 657), qmd.take(574, 569)].map(|code| 4 * code.saturating_sub(1));
        let most = if self.architecture == 80 { 164 } else { 100 };
        let is_known = sizes.iter().all(|size| [8, 16, 32, 64, 100, 132, 164].contains(size) && *size <= most);
        ensure!(is_known && sizes.is_sorted(), Device, "shared memory cannot be set to {sizes:?} KiB");
        ensure!(grid.shared_bytes <= sizes[0] << 10, Device, "its shared memory does not fit what it sets aside");
        if let Some(byte) = qmd.0.iter().position(|&byte| byte != 0) {
            bail!(Device, "the model knows no field at bit {}", 8 * byte as u32 + qmd.0[byte].trailing_zeros());
        }
        Ok(grid)
    }

    fn check_resources(&self, machine: &Machine, grid: &Grid) -> Result<()> {
        let (items, warps) = (grid.items.iter().product::<u64>(), if self.architecture == 80 { 64 } else { 48 });
        ensure!(!grid.groups.contains(&0) && grid.groups[0] >> 31 == 0, Device, "it has {:?} groups", grid.groups);
        ensure!((1..=1024).contains(&items), Device, "its groups have {:?} items", grid.items);
        let registers = grid.registers.next_multiple_of(8) * items.next_multiple_of(32);
        ensure!(grid.registers <= 255 && registers <= 1 << 16, Device, "a group needs {registers} registers");
        let (memory, per_pair) = (self.pair(0x790, "local memory")?, self.pair(0x2e4, "size of local memory")?);
        let fits = grid.local_bytes.is_multiple_of(16)
            && grid.local_bytes * 32 * warps * 2 <= per_pair
            && per_pair % 0x8000 == 0;
        ensure!(fits, Device, "{per_pair} bytes of local memory do not suit threads of {} bytes", grid.local_bytes);
        machine.space.with(memory, per_pair * MULTIPROCESSORS / 2, true, drop)
    }

    fn run_as(&self, machine: &Machine, grid: &Grid, program: &Program) -> Result<()> {
        for (bank, wanted) in &program.constants {
            let is_bound = grid.constants[*bank].as_ref().is_some_and(|given| given.starts_with(wanted));
            ensure!(is_bound, Device, "constant buffer {bank} is not the kernel's");
        }
        ensure!(grid.registers >= program.registers, Device, "the kernel needs {} registers", program.registers);
        ensure!(grid.barriers >= program.barriers, Device, "the kernel needs {} barriers", program.barriers);
        let shared_bytes = program.shared_bytes + 1024;
        ensure!(grid.shared_bytes >= shared_bytes, Device, "the kernel needs {shared_bytes} bytes of shared memory");
        let first = grid.constants[0].as_deref().unwrap_or_default();
        let read = |at: usize, bytes: usize| match first.get(at..at + bytes) {
            Some(bytes) => Ok(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))),
            None => Err(Error::new(ErrorKind::Device, format!("constant buffer 0 ends before {at:#x}"))),
        };
        for (position, size) in grid.items.into_iter().chain(grid.groups).enumerate() {
            ensure!(read(4 * position, 4)? == size, Device, "constant buffer 0 has other sizes than the QMD");
        }
        let windows = [self.pair(0x2a0, "shared window")?, self.pair(0x7b0, "local window")?];
        ensure!([read(0x18, 8)?, read(0x20, 8)?] == windows, Device, "constant buffer 0 has other windows");
        let stack = (read(0x28, 4)?, (16u64 << 20).saturating_sub(grid.local_bytes));
        let has_room = stack.0 <= 16 << 20 && stack.0 >= stack.1 + program.stack_bytes;
        ensure!(has_room, Device, "the kernel's stack of {} bytes leaves its local memory", program.stack_bytes);
        let launch = Launch {
            arguments: program.arguments.iter().map(|&at| read(at, 8)).collect::<Result<_>>()?,
            groups: grid.groups.iter().product(),
            items: grid.items.iter().product(),
            most_groups: Some(i32::MAX as u64),
        };
        machine.kernel_of(&program.identity())?.run(&machine.space, &launch)?;
        machine.panel.count(if program.is_for_unaligned { "unaligned_launch" } else { "launch" });
        Ok(())
    }

    pub fn run(&mut self, machine: &Machine, qmd: u64) -> Result<()> {
        let grid = self.decode(machine, qmd)?;
        self.check_resources(machine, &grid)?;
        ensure!(grid.program % 128 == 0, Device, "its program is unaligned");
        let fetch = || {
            let is_there = |program: &&Arc<Program>| machine.space.holds(grid.program, &program.text);
            lock(&self.programs).iter().filter(is_there).cloned().collect()
        };
        let programs = self.cached.entry(grid.program).or_insert_with(fetch).clone();
        let mut outcome = Err(Error::new(ErrorKind::Device, format!("no kernel's code is at {:#x}", grid.program)));
        for program in programs {
            outcome = outcome.or_else(|_| self.run_as(machine, &grid, &program));
        }
        outcome
    }
}
