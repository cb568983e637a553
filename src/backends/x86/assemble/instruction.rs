//! An instruction whose registers are still names.

use iced_x86::{Code, IcedError, MemoryOperand, Register};
use regalloc2::RegClass;
use smallvec::SmallVec;

/// How much of a register an operand means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Width {
    Byte,
    Word,
    Double,
    Quad,
    Xmm,
    Ymm,
    Zmm,
    Mask,
}

impl Width {
    pub fn class(self) -> RegClass {
        match self {
            Self::Xmm | Self::Ymm | Self::Zmm => RegClass::Vector,
            Self::Mask => super::MASKS,
            _ => RegClass::Int,
        }
    }

    /// The register of this number.
    pub fn register(self, number: usize) -> Register {
        let number = number as u32;
        match self {
            // The four high bytes stand between `bl` and `spl`.
            Self::Byte => Register::AL + if number < 4 { number } else { number + 4 },
            Self::Word => Register::AX + number,
            Self::Double => Register::EAX + number,
            Self::Quad => Register::RAX + number,
            Self::Xmm => Register::XMM0 + number,
            Self::Ymm => Register::YMM0 + number,
            Self::Zmm => Register::ZMM0 + number,
            Self::Mask => Register::K0 + number,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Base {
    Name(u32),
    Frame,
    Data(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operand {
    Name(Width, u32),
    Number(i64),
    /// `bits` is 0 where the text gives no size.
    Memory {
        base: Base,
        index: Option<Index>,
        offset: i32,
        bits: u16,
        /// One lane is read, and stands for all.
        is_broadcast: bool,
    },
}

/// The scaled register of an address. That of a gather is a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Index {
    pub width: Width,
    pub name: u32,
    pub scale: u8,
}

/// The mask register that says which lanes are written.
#[derive(Clone, Copy)]
pub(super) struct WriteMask {
    pub name: u32,
    /// Whether the other lanes become zeros.
    pub clears: bool,
}

impl Operand {
    /// The registers that it names.
    pub fn names(&self) -> impl Iterator<Item = (Width, u32)> + use<> {
        let names = match *self {
            Self::Name(width, name) => [Some((width, name)), None],
            Self::Memory { base, index, .. } => [
                if let Base::Name(base) = base { Some((Width::Quad, base)) } else { None },
                index.map(|index| (index.width, index.name)),
            ],
            Self::Number(_) => [None, None],
        };
        names.into_iter().flatten()
    }
}

/// What an instruction does with its first operand. It only reads the others.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Reads,
    Writes,
    Updates,
    /// It writes it, and reads no operand: `vxorps` of a register with itself, say.
    Clears,
}

pub(super) struct Instruction {
    pub code: Code,
    /// The same with a VEX prefix, which is shorter but reaches only the first 16 vectors.
    pub short: Option<Code>,
    pub mask: Option<WriteMask>,
    pub operands: SmallVec<[Operand; 4]>,
    pub effect: Effect,
    /// The position of a register that may stay where it was spilled.
    pub may_spill: Option<usize>,
    /// The names that a division updates in `rdx` and `rax`.
    pub pair: Option<[u32; 2]>,
}

impl Instruction {
    /// Its encoding with its operands and its mask in these places.
    pub fn made(&self, code: Code, operands: &[Placed], mask: Register) -> Result<iced_x86::Instruction, IcedError> {
        let mut made = placed(code, operands)?;
        made.set_op_mask(mask);
        made.set_zeroing_masking(self.mask.is_some_and(|mask| mask.clears));
        made.set_is_broadcast(
            self.operands.iter().any(|own| matches!(own, Operand::Memory { is_broadcast: true, .. })),
        );
        Ok(made)
    }

    pub fn is_gather(&self) -> bool {
        self.operands
            .iter()
            .any(|own| matches!(own, Operand::Memory { index: Some(index), .. } if index.width != Width::Quad))
    }

    /// How many of its first operands are only written.
    pub fn unread(&self) -> usize {
        match self.effect {
            Effect::Reads | Effect::Updates => 0,
            Effect::Writes => 1,
            Effect::Clears => self.operands.len(),
        }
    }
}

/// An operand as it is encoded.
#[derive(Clone, Copy)]
pub(super) enum Placed {
    Register(Register),
    Number(i64),
    Memory(MemoryOperand),
}

pub(super) fn in_memory(base: Register, index: Option<(Register, u8)>, offset: i64) -> Placed {
    let (index, scale) = index.unwrap_or((Register::None, 1));
    let size = u32::from(offset != 0 || base == Register::RIP);
    Placed::Memory(MemoryOperand::new(base, index, scale.into(), offset, size, false, Register::None))
}

pub(super) fn placed(code: Code, operands: &[Placed]) -> Result<iced_x86::Instruction, IcedError> {
    use Placed::{Memory as M, Number as N, Register as R};
    use iced_x86::Instruction as Made;
    match *operands {
        [R(a)] => Made::with1(code, a),
        [M(a)] => Made::with1(code, a),
        [R(a), R(b)] => Made::with2(code, a, b),
        [R(a), M(b)] => Made::with2(code, a, b),
        [R(a), N(b)] => Made::with2(code, a, b),
        [M(a), R(b)] => Made::with2(code, a, b),
        [M(a), N(b)] => Made::with2(code, a, b as i32),
        [R(a), R(b), R(c)] => Made::with3(code, a, b, c),
        [R(a), R(b), M(c)] => Made::with3(code, a, b, c),
        [R(a), M(b), R(c)] => Made::with3(code, a, b, c),
        [M(a), R(b), R(c)] => Made::with3(code, a, b, c),
        [R(a), R(b), N(c)] => Made::with3(code, a, b, c as i32),
        [R(a), M(b), N(c)] => Made::with3(code, a, b, c as i32),
        [M(a), R(b), N(c)] => Made::with3(code, a, b, c as i32),
        [R(a), R(b), R(c), R(d)] => Made::with4(code, a, b, c, d),
        [R(a), R(b), M(c), R(d)] => Made::with4(code, a, b, c, d),
        [R(a), R(b), R(c), N(d)] => Made::with4(code, a, b, c, d as i32),
        [R(a), R(b), M(c), N(d)] => Made::with4(code, a, b, c, d as i32),
        _ => Ok(Made::with(code)),
    }
}
