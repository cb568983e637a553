//! Loads and stores. No lane whose gate is false touches memory.

use super::{ADDRESS, Place, Pointer, Register, STREAM, Writer, emit, spelling};
use crate::uop::DType;

/// Whether `vmaskmov` moves it.
fn has_masked_move(dtype: DType) -> bool {
    dtype.scalar().bytes() >= 4 && dtype.bytes() >= 16
}

impl Writer<'_> {
    pub fn load(&mut self, step: u32) -> Place {
        let (inputs, dtype) = (self.steps[step as usize].inputs(), self.dtype(step));
        if self.dtype(inputs[1]).is_vector() {
            return Place::Register(self.gather(dtype, inputs));
        }
        let pointer = self.pointer(inputs[0], inputs[1]);
        let Some(&gate) = inputs.get(2) else { return self.unless_deferred(step, pointer) };
        let (gate, from) = (self.register(gate), self.fresh(b'q'));
        if gate.0 == b'k' {
            let (value, mask) = (self.fresh(Register::letter(dtype)), self.exact(gate, dtype));
            emit!(self, "vmovdqu{} {value}, {pointer} if {mask} else 0", 8 * dtype.scalar().bytes());
            return Place::Register(value);
        }
        if !gate.is_vector() {
            let (zeros, number) = (self.fresh(b'q'), self.repeated("00".into()));
            emit!(self, "lea {from}, {pointer}\nlea {zeros}, [c{number}]\ntest {gate}, {gate}\ncmove {from}, {zeros}");
        } else if has_masked_move(dtype) {
            let value = self.fresh(Register::letter(dtype));
            emit!(self, "vmaskmovps {value}, {}, {pointer}", gate.named(value.0));
            return Place::Register(value);
        } else {
            let (zero, scratch) = (self.fresh(b'y'), self.fresh(b'q'));
            emit!(self, "lea {from}, {pointer}");
            let bits = self.if_partial(gate, dtype);
            emit!(self, "vxorps {zero}, {zero}, {zero}\nlea {scratch}, [frame]\nvmovups [{scratch}], {zero}");
            self.copy_bytes(scratch, from, bits);
            emit!(self, "mov {from}, {scratch}\n.end");
            return Place::Register(self.read(dtype, Pointer::at(from)));
        }
        self.unless_deferred(step, Pointer::at(from))
    }

    /// The mask without its bits for the rest of a register that the value does not fill.
    fn exact(&mut self, mask: Register, dtype: DType) -> Register {
        if dtype.bytes() >= 16 {
            return mask;
        }
        let (exact, rest) = (self.fresh(b'k'), 16 - dtype.lanes());
        emit!(self, "kshiftlw {exact}, {mask}, {rest}\nkshiftrw {exact}, {exact}, {rest}");
        exact
    }

    /// A load whose offsets fill at least 16 bytes.
    fn gather(&mut self, dtype: DType, inputs: &[u32]) -> Register {
        let offsets = self.register(self.steps[inputs[1] as usize].inputs()[0]);
        let (pointer, value) = (self.scattered(inputs[0], offsets), self.fresh(Register::letter(dtype)));
        let mask = inputs.get(2).map(|&gate| self.register(gate)).unwrap_or_else(|| {
            let (ones, mask) = (self.fresh(b'q'), self.fresh(b'k'));
            emit!(self, "mov {ones}, -1\nkmovq {mask}, {ones}");
            mask
        });
        let size = if dtype.scalar().bytes() == 4 { "ps" } else { "pd" };
        emit!(self, "vxorps {value}, {value}, {value}\nvgatherd{size} {value}, {pointer} if {mask}");
        value
    }

    /// Whether a step has one user, and nothing comes between them that could change what it reads.
    pub fn may_defer(&self, step: u32) -> bool {
        let (uses, user) = self.uses[step as usize];
        let is_term = spelling(self.graph, self.node(user)) == ADDRESS;
        uses == 1 && self.epochs[user as usize] == self.epochs[step as usize] && !is_term
    }

    /// Whether a step gives the bytes of a vector that is yet to be loaded, as another vector.
    pub fn is_another_view(&self, step: u32) -> bool {
        let &[source] = self.steps[step as usize].inputs() else { return false };
        let [from, to] = [source, step].map(|step| self.dtype(step));
        let is_data = |dtype: DType| dtype.is_vector() && !dtype.is_bool();
        matches!(self.places[source as usize], Place::Loaded(_))
            && is_data(from)
            && is_data(to)
            && from.bytes() == to.bytes()
    }

    /// Takes the place of the load that is its source.
    pub fn reread(&mut self, step: u32) -> Place {
        let source = self.steps[step as usize].inputs()[0];
        match self.places[source as usize] {
            Place::Loaded(from) => self.unless_deferred(step, from),
            _ => Place::Register(self.register(source)),
        }
    }

    fn unless_deferred(&mut self, step: u32, pointer: Pointer) -> Place {
        if self.may_defer(step) {
            Place::Loaded(pointer)
        } else {
            Place::Register(self.read(self.dtype(step), pointer))
        }
    }

    pub fn read(&mut self, dtype: DType, from: Pointer) -> Register {
        let value = self.fresh(Register::letter(dtype));
        let extend = if dtype.scalar().is_signed() { "movsx" } else { "movzx" };
        match (dtype.bytes(), value.is_vector()) {
            (1, _) => emit!(self, "{extend} {value}, byte {from}"),
            (2, false) => emit!(self, "{extend} {value}, word {from}"),
            (4, false) if dtype.scalar().is_signed() => emit!(self, "movsxd {value}, {from}"),
            (4, false) => emit!(self, "mov {}, {from}", value.named(b'd')),
            (_, false) => emit!(self, "mov {value}, {from}"),
            (2, true) => emit!(self, "vpbroadcastw {value}, {from}"),
            (4, true) => emit!(self, "vmovss {value}, {from}"),
            (8, true) => emit!(self, "vmovsd {value}, {from}"),
            _ => emit!(self, "vmovups {value}, {from}"),
        }
        value
    }

    pub fn store(&mut self, inputs: &[u32]) -> Place {
        let (pointer, value, dtype) =
            (self.pointer(inputs[0], inputs[1]), self.register(inputs[2]), self.dtype(inputs[2]));
        let value = value.named(Register::letter(dtype));
        if spelling(self.graph, self.node(inputs[2])) == STREAM {
            // It faults unless it is aligned, which a caller's buffer need not be.
            let (to, low_bits) = (self.fresh(b'q'), dtype.bytes() - 1);
            emit!(self, "lea {to}, {pointer}\ntest {}, {low_bits}", to.named(b'b'));
            emit!(self, ".if e\nvmovntps [{to}], {value}\n.else\nvmovups [{to}], {value}\n.end");
            return Place::Nowhere;
        }
        let Some(gate) = inputs.get(3).map(|&gate| self.register(gate)) else {
            self.put(dtype, pointer, value);
            return Place::Nowhere;
        };
        if gate.0 == b'k' {
            // An empty mask often points past the buffer, where suppressing the fault takes hundreds of cycles.
            let (mask, bits) = (self.exact(gate, dtype), 8 * dtype.scalar().bytes());
            let size = ["b", "w", "d", "q"][dtype.lanes().max(8).ilog2() as usize - 3];
            emit!(self, "kortest{size} {mask}, {mask}\n.if ne\nvmovdqu{bits} {pointer}, {value} if {mask}\n.end");
            return Place::Nowhere;
        }
        if gate.is_vector() {
            // Masked stores are slow on some cores, and a tail's mask is nearly always full.
            let bits = self.if_partial(gate, dtype);
            if has_masked_move(dtype) {
                emit!(
                    self,
                    "test {bits}, {bits}\n.if ne\nvmaskmovps {pointer}, {}, {value}\n.end",
                    gate.named(value.0)
                );
            } else {
                let (to, scratch) = (self.fresh(b'q'), self.fresh(b'q'));
                emit!(self, "lea {to}, {pointer}\nlea {scratch}, [frame]\nvmovups [{scratch}], {value}");
                self.copy_bytes(to, scratch, bits);
            }
            emit!(self, ".else");
        } else {
            emit!(self, "test {gate}, {gate}\n.if ne");
        }
        self.put(dtype, pointer, value);
        emit!(self, ".end");
        Place::Nowhere
    }

    fn put(&mut self, dtype: DType, to: Pointer, value: Register) {
        match (dtype.bytes(), value.is_vector()) {
            (bytes, false) => emit!(self, "mov {to}, {}", value.named(b"bwdq"[bytes.ilog2() as usize])),
            (2, true) => emit!(self, "vpextrw {to}, {value}, 0"),
            (4, true) => emit!(self, "vmovss {to}, {value}"),
            (8, true) => emit!(self, "vmovsd {to}, {value}"),
            _ => emit!(self, "vmovups {to}, {value}"),
        }
    }

    /// Opens the branch for a mask that is not full, and returns a register with a bit for each byte of it.
    fn if_partial(&mut self, mask: Register, dtype: DType) -> Register {
        let (bits, full) = (self.fresh(b'd'), (u32::MAX >> (32 - dtype.bytes())) as i32);
        emit!(self, "vpmovmskb {bits}, {}", mask.named(Register::letter(dtype)));
        if dtype.bytes() < 16 {
            emit!(self, "and {bits}, {full}");
        }
        emit!(self, "cmp {bits}, {full}\n.if ne");
        bits
    }

    /// Copies the bytes whose bits are set.
    fn copy_bytes(&mut self, to: Register, from: Register, bits: Register) {
        let (at, byte, left) = (self.fresh(b'q'), self.fresh(b'b'), self.fresh(b'd'));
        emit!(self, "mov {left}, {bits}\ntest {left}, {left}\n.if ne\n.loop\ntzcnt {}, {left}", at.named(b'd'));
        emit!(self, "movzx {}, byte [{from} + {at}]\nmov [{to} + {at}], {byte}", byte.named(b'd'));
        emit!(self, "blsr {left}, {left}\n.while ne\n.end");
    }

    pub fn prefetch(&mut self, step: u32) -> Place {
        let &[_, memory, address] = self.steps[step as usize].inputs() else { return Place::Nowhere };
        // The copies of an unrolled load often ask for one line.
        let (line, depth) = (self.pointer(memory, address).by_lines(), self.depth());
        if self.levels[depth].hints.insert(line) {
            emit!(self, "prefetcht1 {line}");
        }
        self.reread(step)
    }
}
