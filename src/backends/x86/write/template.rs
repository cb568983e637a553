//! Fills in the spelling of an instruction. docs/cpu.md lists what can stand in it.

use std::fmt::Write;

use smallvec::SmallVec;

use super::{Place, Register, Writer, emit};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{DType, Scalar};

/// One instruction while it is written.
struct Filling {
    dtype: DType,
    inputs: SmallVec<[u32; 4]>,
    /// `r`, `t` and `u`.
    registers: [Register; 3],
    line: String,
    /// Whether the line has `{f}`, so that an operand in memory can be a broadcast.
    is_on_floats: bool,
}

fn size_letter(dtype: DType) -> &'static str {
    ["b", "w", "d", "q"][dtype.scalar().bytes().max(1).ilog2() as usize]
}

fn float_suffix(dtype: DType, is_packed: bool) -> &'static str {
    [["ss", "sd"], ["ps", "pd"]][usize::from(is_packed)][usize::from(dtype.scalar() == Scalar::F64)]
}

impl Writer<'_> {
    /// Writes the instructions, and returns the register of their result.
    pub fn fill(&mut self, template: &str, dtype: DType, inputs: &[u32]) -> Result<Register> {
        let mut inputs = SmallVec::from_slice(inputs);
        let text = template.strip_prefix('~').unwrap_or(template);
        // The first may be overwritten, and the second may be a constant or in memory.
        let rank = |step: u32| match self.places[step as usize] {
            Place::Register(_) => u8::from(self.uses[step as usize].0 > 1),
            _ => 2,
        };
        if text.len() < template.len() && matches!(inputs[..], [a, b, ..] if rank(a) > rank(b)) {
            inputs.swap(0, 1);
        }
        let is_mask = self.isa.has_evex() && dtype.is_bool() && dtype.is_vector();
        let letter = if is_mask { b'k' } else { self.letter(dtype, &inputs) };
        let registers = [(); 3].map(|()| self.fresh(letter));
        let mut filling = Filling { dtype, inputs, registers, line: String::new(), is_on_floats: false };
        for instruction in text.split(';') {
            let mut rest = instruction.trim();
            filling.line.clear();
            filling.is_on_floats = rest.contains("{f}");
            while let Some((before, after)) = rest.split_once('{') {
                filling.line += before;
                let (hole, after) = after.split_once('}').unwrap_or_default();
                self.hole(&mut filling, hole.as_bytes()).ok_or_else(|| {
                    Error::new(ErrorKind::Compile, format!("`{{{hole}}}` stands for nothing in {template:?}"))
                })?;
                rest = after;
            }
            if !filling.line.is_empty() || !rest.is_empty() {
                emit!(self, "{}{rest}", filling.line);
            }
        }
        Ok(filling.registers[0])
    }

    fn hole(&mut self, filling: &mut Filling, hole: &[u8]) -> Option<()> {
        let Filling { dtype, inputs, registers, line, is_on_floats } = filling;
        let (&name, flags) = hole.split_first()?;
        let first = inputs.first().map(|&first| self.dtype(first));
        let letter = flags.iter().copied().find(|flag| b"zyxkqdwb".contains(flag));
        let named = |register: Register| register.named(letter.unwrap_or(register.0));
        match name {
            b'f' => line.write_str(float_suffix(first?, first?.is_vector())),
            b'p' => line.write_str(float_suffix(first?, true)),
            b'g' => line.write_str(float_suffix(*dtype, dtype.is_vector())),
            b's' => line.write_str(size_letter(*dtype)),
            b'z' => line.write_str(size_letter(first?)),
            b'r' => write!(line, "{}", named(registers[0])),
            b't' => write!(line, "{}", named(registers[1])),
            b'u' => write!(line, "{}", named(registers[2])),
            b'e' => {
                let (whole, low) = (registers[0], registers[0].named(size_letter(*dtype).as_bytes()[0]));
                match (dtype.bytes(), dtype.scalar().is_signed()) {
                    (8, _) => Ok(()),
                    (4, true) => write!(line, "movsxd {whole}, {low}"),
                    (4, false) => write!(line, "mov {low}, {low}"),
                    (_, true) => write!(line, "movsx {whole}, {low}"),
                    (_, false) => write!(line, "movzx {whole}, {low}"),
                }
            }
            _ => {
                let step = *inputs.get(usize::from(name.checked_sub(b'0')?))?;
                let (own, may_be_memory) = (self.dtype(step), flags.contains(&b'm'));
                // An instruction on part of a register would read past the end of a short vector.
                let is_exact = !own.is_vector() || own.bytes().max(dtype.bytes()) >= 16;
                match (self.places[step as usize], self.immediate(step).filter(|_| flags.contains(&b'i'))) {
                    (_, Some(value)) => write!(line, "{value}"),
                    (Place::Constant, _) if may_be_memory => write!(line, "[c{}]", self.data(self.node(step))),
                    (Place::Loaded(pointer), _) if may_be_memory && is_exact => write!(line, "{pointer}"),
                    (Place::Broadcast(pointer), _) if may_be_memory && *is_on_floats => write!(line, "all {pointer}"),
                    _ => {
                        let mut register = self.register(step);
                        if named(register).is_vector() && !register.is_vector() {
                            let moved = self.fresh(b'x');
                            emit!(self, "vmovq {moved}, {register}");
                            register = moved;
                        }
                        write!(line, "{}", named(register))
                    }
                }
            }
        }
        .ok()
    }
}
