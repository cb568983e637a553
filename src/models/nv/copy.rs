//! The copy engine, for single lines between virtual addresses.

use super::bits;
use crate::error::{Result, bail, ensure};
use crate::models::machine::Machine;

#[derive(Default)]
pub(super) struct Copier {
    /// The source and then the destination, upper halves first.
    offsets: [u32; 4],
    length: u32,
}

pub(super) struct Line {
    from: u64,
    to: u64,
    bytes: u64,
    /// It may start before earlier ones have finished.
    pub is_pipelined: bool,
}

impl Copier {
    pub fn method(&mut self, offset: u32, data: u32) -> Result<Option<Line>> {
        match offset {
            0x400..=0x40c => self.offsets[(offset as usize - 0x400) / 4] = data,
            0x418 => self.length = data,
            0x300 => return self.launch(data).map(Some),
            _ => bail!(Device, "the model knows no such method of the copy class"),
        }
        Ok(None)
    }

    fn launch(&self, flags: u32) -> Result<Line> {
        let [from_upper, from, to_upper, to] = self.offsets.map(u64::from);
        ensure!((from_upper | to_upper) >> 17 == 0, Device, "an address has more than 49 bits");
        ensure!(matches!(bits(flags, 1, 0), 1 | 2), Device, "it transfers nothing");
        ensure!(bits(flags, 2, 2) == 1, Device, "without a flush, the host may never see the copy");
        ensure!(flags >> 3 == 0x30, Device, "the model copies only single lines, in pitch layout");
        let is_pipelined = bits(flags, 1, 0) == 1;
        Ok(Line { from: from_upper << 32 | from, to: to_upper << 32 | to, bytes: self.length.into(), is_pipelined })
    }
}

impl Line {
    pub fn run(self, machine: &Machine) -> Result<()> {
        machine.space.copy(self.to, self.from, self.bytes)
    }
}
