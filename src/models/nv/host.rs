//! A channel's front end: it fetches GPFIFO entries, decodes push buffers, and does the host class's methods itself.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::compute::Compute;
use super::copy::{Copier, Line};
use super::{Programs, bits};
use crate::error::{Result, bail, ensure};
use crate::exec::now;
use crate::models::machine::{Engine, Machine};

/// The GPU's clock is nowhere near the host's.
const CLOCK_START: u64 = 1 << 60;

#[derive(Clone, Copy)]
struct Method {
    subchannel: u32,
    offset: u32,
    data: u32,
}

pub(super) struct Fifo {
    ring: u64,
    entries: u32,
    control: u64,
    doorbell: u64,
    get: u32,
    /// As it was when the doorbell last rang.
    put: u32,
    /// What is left of the push buffer at hand.
    rest: Range<u64>,
    decoded: VecDeque<Method>,
}

impl Fifo {
    pub fn new(ring: u64, entries: u32, control: u64, doorbell: u64) -> Self {
        Self { ring, entries, control, doorbell, get: 0, put: 0, rest: 0..0, decoded: VecDeque::new() }
    }

    pub fn token(&self) -> u32 {
        (self.ring >> 12) as u32
    }

    fn listen(&mut self, machine: &Machine) -> Result<()> {
        // SAFETY: the word is mapped, and aligned.
        let take = |word: *mut u8| unsafe { AtomicU32::from_ptr(word.cast()) }.swap(0, SeqCst);
        let token = machine.space.with(self.doorbell, 4, true, take)?;
        if token != 0 {
            ensure!(token == self.token(), Device, "the doorbell rang with {token:#x}, which is no channel's token");
            let (put, ahead) = (machine.space.load32(self.control + 0x8c)?, |put: u32| put.wrapping_sub(self.get));
            ensure!(put < self.entries, Device, "GPPut is {put}, past the ring");
            let [before, after] = [self.put, put].map(|put| ahead(put) % self.entries);
            ensure!(after >= before, Device, "GPPut has overtaken GPGet");
            if after == self.entries - 1 {
                machine.panel.count("ring_full");
            }
            self.put = put;
        }
        Ok(())
    }

    /// Says whether there was an entry.
    fn fetch_entry(&mut self, machine: &Machine) -> Result<bool> {
        self.listen(machine)?;
        if self.get == self.put {
            return Ok(false);
        }
        let entry = machine.space.load64(self.ring + 8 * u64::from(self.get))?;
        let (low, high) = (entry as u32, (entry >> 32) as u32);
        let (start, words) = (u64::from(bits(high, 7, 0)) << 32 | u64::from(low), bits(high, 30, 10));
        ensure!(
            words > 0 && low % 4 == 0 && bits(high, 8, 8) == 0,
            Device,
            "GPFIFO entry {entry:#x} is no push buffer"
        );
        self.rest = start..start + 4 * u64::from(words);
        self.get = (self.get + 1) % self.entries;
        machine.panel.count("entry");
        if self.get == 0 {
            machine.panel.count("ring_wrap");
        }
        machine.space.store32(self.control + 0x88, self.get).map(|()| true)
    }

    fn word(&mut self, machine: &Machine) -> Result<u32> {
        ensure!(!self.rest.is_empty(), Device, "a push buffer ends within a method's data");
        self.rest.start += 4;
        machine.space.load32(self.rest.start - 4)
    }

    fn decode_header(&mut self, machine: &Machine) -> Result<()> {
        let header = self.word(machine)?;
        let (subchannel, first, count) = (bits(header, 15, 13), 4 * bits(header, 11, 0), bits(header, 28, 16));
        // How many of the data each move on to the next method.
        let moves = match bits(header, 31, 29) {
            _ if bits(header, 12, 12) == 1 => bail!(Device, "method header {header:#x} has a reserved bit set"),
            1 => count,
            3 => 0,
            4 => {
                self.decoded.push_back(Method { subchannel, offset: first, data: count });
                return Ok(());
            }
            5 => 1,
            _ => bail!(Device, "{header:#x} is no method header"),
        };
        for position in 0..count {
            let data = self.word(machine)?;
            self.decoded.push_back(Method { subchannel, offset: first + 4 * position.min(moves), data });
        }
        Ok(())
    }
}

/// What an engine has begun, and nothing has yet made it finish.
enum Work {
    Grid(u64),
    Line(Line),
}

pub(super) struct Host {
    /// The compute and the copy class of this GPU, and which of them each subchannel has.
    classes: [u32; 2],
    bound: [Option<u32>; 8],
    /// The registers from `SEM_ADDR_LO` to `SEM_PAYLOAD_HI`.
    semaphore: [u32; 4],
    compute: Compute,
    copier: Copier,
    open: Vec<Work>,
    lost_method: Option<u64>,
}

impl Host {
    pub fn new(machine: &Machine, architecture: u64, programs: Programs) -> Self {
        let classes = match architecture {
            80 => [0xc6c0, 0xc6b5],
            86 => [0xc7c0, 0xc7b5],
            _ => [0xc9c0, 0xc7b5],
        };
        Self {
            classes,
            bound: [None; 8],
            semaphore: [0; 4],
            compute: Compute::new(machine, architecture, programs),
            copier: Copier::default(),
            open: Vec::new(),
            lost_method: machine.panel.setting("lost_method"),
        }
    }

    /// Work reads its memory as late as it may.
    fn finish(&mut self, machine: &Machine) -> Result<()> {
        machine.shuffle(&mut self.open);
        std::mem::take(&mut self.open).into_iter().try_for_each(|work| match work {
            Work::Grid(qmd) => {
                self.compute.run(machine, qmd).map_err(|error| error.context(format!("QMD at {qmd:#x}")))
            }
            Work::Line(line) => line.run(machine),
        })
    }

    /// Says whether it is done, which an acquire may not be.
    fn execute(&mut self, machine: &Machine, Method { subchannel, offset, data }: Method) -> Result<bool> {
        let (slot, is_copy) = (&mut self.bound[subchannel as usize], subchannel == 4);
        match offset {
            _ if self.lost_method == Some(offset.into()) => {}
            0x00 => {
                let fits = subchannel <= 4 && data == self.classes[usize::from(is_copy)];
                ensure!(fits, Device, "subchannel {subchannel} cannot have class {data:#x}");
                *slot = Some(data);
            }
            0x5c..=0x68 => self.semaphore[(offset as usize - 0x5c) / 4] = data,
            0x6c => return self.execute_semaphore(machine, data),
            0x78 if data <= 1 => self.finish(machine)?,
            _ if offset < 0x100 => bail!(Device, "the model knows no such method of the host class"),
            _ => {
                ensure!(slot.is_some(), Device, "subchannel {subchannel} has no class");
                // The front end waits for one engine before it turns to the other.
                let switches = self.open.last().is_some_and(|work| matches!(work, Work::Line(_)) != is_copy);
                if switches || (offset, is_copy) == (0x110, false) {
                    self.finish(machine)?;
                }
                if !is_copy {
                    self.open.extend(self.compute.method(offset, data, self.open.is_empty())?.map(Work::Grid));
                } else if let Some(line) = self.copier.method(offset, data)? {
                    if !line.is_pipelined {
                        self.finish(machine)?;
                    }
                    self.open.push(Work::Line(line));
                }
            }
        }
        Ok(true)
    }

    fn execute_semaphore(&mut self, machine: &Machine, flags: u32) -> Result<bool> {
        let ([low, high, payload_low, payload_high], space) = (self.semaphore.map(u64::from), &machine.space);
        let (address, payload) = (high << 32 | low, payload_high << 32 | payload_low);
        ensure!(high < 256, Device, "a semaphore's address has 40 bits, and {address:#x} has more");
        ensure!(flags & !0x0310_1007 == 0, Device, "the model knows no such flags");
        ensure!(bits(flags, 24, 24) == 1, Device, "the model has only semaphores of 64 bits");
        match bits(flags, 2, 0) {
            0 => return Ok(space.load64(address)? == payload),
            1 => {}
            2 => return Ok(space.load64(address)? >= payload),
            3 => return Ok(space.load64(address)?.wrapping_sub(payload) as i64 >= 0),
            _ => bail!(Device, "the model knows no such operation"),
        }
        if bits(flags, 20, 20) == 1 {
            self.finish(machine)?;
        }
        if bits(flags, 25, 25) == 1 {
            ensure!(address % 16 == 0, Device, "a semaphore with a time lies at a multiple of 16, not at {address:#x}");
            space.store64(address + 8, CLOCK_START + now().as_nanos() as u64)?;
        }
        space.store64(address, payload).map(|()| true)
    }
}

pub(super) struct FrontEnd {
    pub fifo: Fifo,
    pub host: Host,
}

impl Engine for FrontEnd {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let Self { fifo, host } = self;
        if fifo.decoded.is_empty() {
            if fifo.rest.is_empty() {
                return fifo.fetch_entry(machine);
            }
            fifo.decode_header(machine)?;
        }
        let waiting = fifo.decoded.len();
        while let Some(&method) = fifo.decoded.front() {
            let place = || format!("method {:#x} with {:#x}", method.offset, method.data);
            if !host.execute(machine, method).map_err(|error| error.context(place()))? {
                break;
            }
            fifo.decoded.pop_front();
        }
        Ok(fifo.decoded.len() < waiting || waiting == 0)
    }
}
