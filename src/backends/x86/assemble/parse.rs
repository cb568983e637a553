//! Reads assembly with any number of registers. docs/cpu.md describes it.

use iced_x86::{Code, InstructionInfoFactory};
use smallvec::SmallVec;

use super::instruction::{Base, Index, Instruction, Operand, Width, WriteMask};
use super::{fault, forms};
use crate::backends::x86::isa::Isa;
use crate::error::Result;

pub(super) enum Line {
    Instruction(Instruction),
    /// A move of a whole register, which only gives a value a second name.
    Copy {
        to: u32,
        from: u32,
    },
    /// Each condition is the jump that is taken if it holds.
    If(Code),
    Else,
    End,
    Loop,
    While(Code),
}

pub(super) struct Listed {
    pub isa: Isa,
    pub lines: Vec<Line>,
    pub frame_bytes: u32,
    /// Each fills a register.
    pub data: Vec<Vec<u8>>,
    /// Every register's number is below this.
    pub names: usize,
}

const MOST_NAMES: u32 = 1 << 24;
const MOST_FRAME_BYTES: u32 = 1 << 20;

pub(super) fn parse(source: &str) -> Result<Listed> {
    let mut listed = Listed { isa: Isa::Avx2, lines: Vec::new(), frame_bytes: 0, data: Vec::new(), names: 3 };
    let mut factory = InstructionInfoFactory::new();
    for (number, text) in source.lines().map(str::trim_ascii).enumerate() {
        if !text.is_empty() && !text.starts_with(';') {
            listed
                .line(&mut factory, text)
                .ok_or_else(|| fault(format!("line {}: cannot assemble `{text:.80}`", number + 1)))?;
        }
    }
    Ok(listed)
}

fn condition(text: &str) -> Option<Code> {
    Some(match text {
        "e" => Code::Je_rel32_64,
        "ne" => Code::Jne_rel32_64,
        "l" => Code::Jl_rel32_64,
        "ge" => Code::Jge_rel32_64,
        "b" => Code::Jb_rel32_64,
        "ae" => Code::Jae_rel32_64,
        _ => return None,
    })
}

impl Listed {
    fn line(&mut self, factory: &mut InstructionInfoFactory, text: &str) -> Option<()> {
        let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
        let line = match word {
            ".isa" if self.lines.is_empty() && self.data.is_empty() => {
                return Isa::of(Some(rest)).ok().map(|isa| self.isa = isa);
            }
            ".frame" => {
                return rest
                    .parse()
                    .ok()
                    .filter(|&bytes| bytes <= MOST_FRAME_BYTES)
                    .map(|bytes| self.frame_bytes = bytes);
            }
            ".data" => {
                let byte =
                    |at: usize| u8::from_str_radix(rest.get((2 * at).checked_rem(rest.len())?..)?.get(..2)?, 16).ok();
                self.data.push((0..self.isa.register_bytes()).map(byte).collect::<Option<_>>()?);
                return Some(());
            }
            ".interleave" => {
                super::interleave::last_run(&mut self.lines);
                return Some(());
            }
            ".if" => Line::If(condition(rest)?),
            ".else" => Line::Else,
            ".end" => Line::End,
            ".loop" => Line::Loop,
            ".while" => Line::While(condition(rest)?),
            _ => {
                let (rest, mask) = match self.isa.has_evex().then(|| rest.split_once(" if ")).flatten() {
                    Some((rest, mask)) => (rest, Some(self.mask(mask)?)),
                    None => (rest, None),
                };
                let operands = rest.split_terminator(',').map(|operand| self.operand(operand.trim_ascii()));
                let operands: SmallVec<[Operand; 4]> = operands.collect::<Option<_>>()?;
                match (word, &operands[..]) {
                    ("mov", &[Operand::Name(Width::Quad, to), Operand::Name(Width::Quad, from)])
                    | ("vmovaps", &[Operand::Name(_, to), Operand::Name(_, from)])
                        if mask.is_none() =>
                    {
                        Line::Copy { to, from }
                    }
                    _ => Line::Instruction(forms::find(factory, self.isa, word, operands, mask)?),
                }
            }
        };
        self.lines.push(line);
        Some(())
    }

    fn mask(&mut self, text: &str) -> Option<WriteMask> {
        let register = text.trim_end_matches(" else 0");
        let (Width::Mask, name) = self.name(register)? else { return None };
        Some(WriteMask { name, clears: register != text })
    }

    fn name(&mut self, text: &str) -> Option<(Width, u32)> {
        let width = match text.as_bytes().first()? {
            b'k' => Width::Mask,
            b'z' => Width::Zmm,
            b'y' => Width::Ymm,
            b'x' => Width::Xmm,
            b'q' => Width::Quad,
            b'd' => Width::Double,
            b'w' => Width::Word,
            b'b' => Width::Byte,
            _ => return None,
        };
        let number: u32 = text[1..].parse().ok().filter(|&number| number < MOST_NAMES)?;
        self.names = self.names.max(number as usize + 1);
        Some((width, number))
    }

    fn operand(&mut self, text: &str) -> Option<Operand> {
        let Some(text) = text.strip_suffix(']') else {
            let name = self.name(text).map(|(width, number)| Operand::Name(width, number));
            return name.or_else(|| text.parse().ok().map(Operand::Number));
        };
        let (size, inside) = text.split_once('[')?;
        let bits = [("", 0), ("all ", 0), ("byte ", 8), ("word ", 16)].into_iter().find(|&(known, _)| known == size)?.1;
        let mut parts = inside.split('+').map(str::trim_ascii);
        let base = match parts.next()? {
            "frame" => Base::Frame,
            base => match base.strip_prefix('c') {
                Some(number) => Base::Data(number.parse().ok().filter(|&number| (number as usize) < self.data.len())?),
                None => Base::Name(self.name(base)?.1),
            },
        };
        let (mut index, mut offset) = (None, 0);
        for part in parts {
            let (name, scale) = part.split_once('*').unwrap_or((part, "1"));
            match self.name(name) {
                Some((width, name)) => {
                    let scale = scale.parse().ok().filter(|scale| [1, 2, 4, 8].contains(scale))?;
                    let is_general = width.class() == Width::Quad.class();
                    index = Some(Index { width: if is_general { Width::Quad } else { width }, name, scale });
                }
                None => offset = part.parse().ok()?,
            }
        }
        Some(Operand::Memory { base, index, offset, bits, is_broadcast: size == "all " })
    }
}
