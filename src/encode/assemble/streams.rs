//! Lays `words` out as bytes and patches.

use super::{Assembler, Time, Value};
use crate::encode::command_buffer::{Fixed, IN_FLIGHT, Input, Label, Step};
use crate::error::{Result, bail, ensure};
use crate::uop::{Command, DType, Id, Op};

const MOST_STREAM_BYTES: u64 = 1 << 31;
/// The strictest that hardware asks of argument blocks and descriptors.
const UPLOAD_ALIGNMENT: u64 = 256;

impl Assembler<'_> {
    /// What a node that only groups others holds.
    fn parts(&self, id: Id) -> Option<&[Id]> {
        match self.graph.op(id) {
            Op::Seq | Op::Command(Command::Words) => Some(self.graph.sources(id)),
            Op::Command(Command::Mark) => Some(&self.graph.sources(id)[1..]),
            _ => None,
        }
    }

    pub(super) fn measure(&mut self, id: Id) {
        self.lengths[id.index()] = match self.parts(id) {
            Some(parts) => parts.iter().map(|part| self.lengths[part.index()]).fold(0, u64::saturating_add),
            None => self.graph.dtype(id).bytes() as u64,
        };
    }

    pub(super) fn pointer(&mut self, words: Id) -> Result<Value> {
        let (start, bytes) = (self.out.stream.len().next_multiple_of(8), self.lengths[words.index()]);
        ensure!(
            bytes < MOST_STREAM_BYTES - start as u64,
            Limit,
            "the command stream has over {MOST_STREAM_BYTES} bytes"
        );
        self.out.stream.resize(start, 0);
        self.out.labels.push((start as u32, Label::Block { bytes: bytes as u32 }));
        let mut stack = vec![words];
        while let Some(id) = stack.pop() {
            let at = self.out.stream.len() as u32;
            if self.graph.op(id) == Op::Command(Command::Mark) {
                let number = self.graph.const_bits(self.graph.sources(id)[0]).unwrap_or(0);
                self.out.labels.push((at, Label::Command(number as u32)));
            }
            if let Some(parts) = self.parts(id) {
                stack.extend(parts.iter().rev());
                continue;
            }
            if self.graph.dtype(id) == DType::VOID {
                bail!(Rewrite, "a queue rule put a {} among `words`, which hold only values", self.graph.op(id));
            }
            let (value, time, bytes) = (self.slot(id)?, self.value(id).time, self.graph.dtype(id).bytes());
            let known = if time == Time::Encode { self.out.slots[value as usize] } else { 0 };
            self.out.stream.extend_from_slice(&known.to_le_bytes()[..bytes]);
            if time != Time::Encode {
                self.emit(time, Step::Patch { at, bytes: bytes as u8, value });
            }
        }
        let address = self.fixed(Fixed::Stream(start as u32));
        Ok(Value { time: address.time.join(self.value(words).time), ..address })
    }

    /// Words that never change are copied to the device once. Others go to the next of several copies in each replay.
    pub(super) fn upload(&mut self, queue: usize, words: Id) -> Result<Value> {
        let (block, length) = (self.pointer(words)?, self.lengths[words.index()]);
        let (room, changes) = (length.next_multiple_of(UPLOAD_ALIGNMENT), block.time != Time::Link);
        let mut offset = self.constant(self.out.queues[queue].upload_bytes);
        self.out.queues[queue].upload_bytes += room * if changes { IN_FLIGHT } else { 1 };
        if changes {
            let (turn, room) = (self.input(Input::Turn), self.constant(room));
            let skipped = self.arithmetic(Op::Mul, turn, room);
            offset = self.arithmetic(Op::Add, offset, skipped);
        }
        let [host, device] = [Fixed::UploadHost(queue), Fixed::UploadDevice(queue)].map(|base| {
            let base = self.fixed(base);
            self.arithmetic(Op::Add, base, offset)
        });
        let bytes = self.constant(length).slot;
        self.emit(host.time, Step::Blit { to: host.slot, from: block.slot, bytes });
        Ok(device)
    }
}
