//! A copy engine. Copies with no other packet between them may overlap.

use super::kfd::Ring;
use super::{number, ticks};
use crate::error::{Result, bail, ensure};
use crate::models::machine::{Engine, Machine};

pub(super) struct CopyProcessor {
    ring: Ring,
    read: u64,
}

impl CopyProcessor {
    pub fn new(ring: Ring) -> Self {
        Self { ring, read: 0 }
    }

    /// The header and the rest of the packet at this position.
    fn packet(&self, machine: &Machine, position: u64, filled: u64) -> Result<(u32, Vec<u8>)> {
        let offset = position % self.ring.bytes;
        let header = machine.space.load32(self.ring.address + offset)?;
        let bytes = match header & 0xff {
            0 => 4,
            1 => 28,
            5 => 16,
            8 => 24,
            13 => 12,
            _ => bail!(Device, "{header:#010x} is no SDMA header"),
        };
        ensure!(position + bytes <= filled, Device, "an SDMA packet is cut short");
        ensure!(offset + bytes <= self.ring.bytes, Device, "an SDMA packet crosses the end of the ring");
        Ok((header, machine.space.read(self.ring.address + offset + 4, bytes - 4)?))
    }
}

impl Engine for CopyProcessor {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let (filled, space) = (self.ring.filled(machine, self.read, 1)?, &machine.space);
        let (mut end, mut copies) = (self.read, Vec::new());
        while end < filled {
            let (header, body) = self.packet(machine, end, filled)?;
            let field = |at: usize, bytes: usize| number(&body[at..at + bytes]);
            match header {
                1 => {
                    ensure!(field(0, 8) < 1 << 30, Device, "a copy has over 2^30 bytes, or swaps them");
                    copies.push((field(16, 8), field(8, 8), field(0, 4) + 1));
                }
                _ if !copies.is_empty() => break,
                0 => {}
                0x3_0005 => space.store32(field(0, 8), field(8, 4) as u32)?,
                0x20d => {
                    ensure!(field(0, 8).is_multiple_of(32), Device, "a timestamp is not at a multiple of 32 bytes");
                    space.store64(field(0, 8), ticks())?;
                }
                0xb000_0008 | 0xd000_0008 => {
                    ensure!(field(18, 2) == 0xfff, Device, "a poll gives up after some tries");
                    let (found, wanted) = (u64::from(space.load32(field(0, 8))?) & field(12, 4), field(8, 4));
                    if found < wanted || (found > wanted && header >> 28 == 0xb) {
                        return Ok(false);
                    }
                }
                _ => bail!(Device, "{header:#010x} is no SDMA header"),
            }
            end += 4 + body.len() as u64;
            if end.is_multiple_of(self.ring.bytes) && header == 0 {
                machine.panel.count("copy ring is padded");
            }
            if copies.is_empty() {
                break;
            }
        }
        machine.shuffle(&mut copies);
        copies.into_iter().try_for_each(|(to, from, bytes)| space.copy(to, from, bytes))?;
        let has_moved = std::mem::replace(&mut self.read, end) < end;
        space.store64(self.ring.read_pointer, end).map(|()| has_moved)
    }
}
