//! Virtual registers, one for each lane, and the moves between lanes and the words that memory holds.

use std::fmt::{self, Write};

use smallvec::SmallVec;

use crate::uop::Scalar;

/// The letter and the type of each class of registers.
const CLASSES: [(char, &str); 4] = [('p', "pred"), ('h', "b16"), ('r', "b32"), ('d', "b64")];

fn class(scalar: Scalar) -> usize {
    match scalar {
        Scalar::Bool => 0,
        Scalar::F16 | Scalar::BF16 => 1,
        _ => 2 + usize::from(scalar.bits() == 64),
    }
}

/// The type of the register that holds a lane.
pub(super) fn bits_type(scalar: Scalar) -> &'static str {
    CLASSES[class(scalar)].1
}

/// The type that arithmetic on a lane has.
pub(super) fn number_type(scalar: Scalar) -> &'static str {
    let integers = [["u32", "s32"], ["u64", "s64"]][usize::from(scalar.bits() == 64)];
    if scalar.is_float() { scalar.name() } else { integers[usize::from(scalar.is_signed())] }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Register(char, u32),
    Integer(i64),
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operand::Register(letter, number) => write!(f, "%{letter}{number}"),
            Operand::Integer(value) => value.fmt(f),
        }
    }
}

pub(super) type Lanes = SmallVec<[Operand; 4]>;

/// `{a, b}`, or one operand alone.
pub(super) fn braced(operands: &[Operand]) -> String {
    let listed = operands.iter().map(Operand::to_string).collect::<Vec<_>>().join(", ");
    if operands.len() == 1 { listed } else { format!("{{{listed}}}") }
}

/// Writes an instruction.
macro_rules! emit {
    ($out:expr, $($text:tt)*) => {{
        let line = format!($($text)*);
        $out.text.extend(["  ", &line, ";\n"]);
    }};
}
pub(super) use emit;

#[derive(Default)]
pub(super) struct Registers {
    pub text: String,
    counts: [u32; 4],
}

impl Registers {
    pub fn fresh(&mut self, scalar: Scalar) -> Operand {
        self.counts[class(scalar)] += 1;
        Operand::Register(CLASSES[class(scalar)].0, self.counts[class(scalar)] - 1)
    }

    /// A new register with the result of an instruction.
    pub fn set(&mut self, scalar: Scalar, name: &str, operands: fmt::Arguments) -> Operand {
        let result = self.fresh(scalar);
        _ = writeln!(self.text, "  {name} {result}, {operands};");
        result
    }

    pub fn copy(&mut self, scalar: Scalar, value: impl fmt::Display) -> Operand {
        self.set(scalar, &["mov.", bits_type(scalar)].concat(), format_args!("{value}"))
    }

    pub fn constant(&mut self, scalar: Scalar, bits: u64) -> Operand {
        match scalar {
            Scalar::Bool => self.set(scalar, "setp.ne.u32", format_args!("{bits}, 0")),
            _ if scalar.is_int() => Operand::Integer(bits as i64),
            _ => self.copy(scalar, format_args!("{bits:#x}")),
        }
    }

    fn split(&mut self, whole: Operand, part: Scalar) -> Lanes {
        let parts = Lanes::from_slice(&[self.fresh(part), self.fresh(part)]);
        emit!(self, "mov.b{} {}, {whole}", 2 * part.bits(), braced(&parts));
        parts
    }

    /// The bytes of some lanes as words, the last of them padded.
    pub fn pack(&mut self, scalar: Scalar, lanes: &[Operand]) -> Lanes {
        let mut words = Lanes::new();
        for group in lanes.chunks((4 / scalar.bytes()).max(1)) {
            let (bits, mut word) = (8 * scalar.bytes(), None);
            for (at, &lane) in group.iter().enumerate().filter(|_| class(scalar) != 1) {
                let lane = match (lane, scalar) {
                    (_, Scalar::Bool) => self.set(Scalar::U8, "selp.b32", format_args!("1, 0, {lane}")),
                    (Operand::Integer(_), _) => self.copy(scalar, lane),
                    _ => lane,
                };
                let insert =
                    |word| self.set(Scalar::U32, "bfi.b32", format_args!("{lane}, {word}, {}, {bits}", at * bits));
                word = Some(word.map_or(lane, insert));
            }
            match word {
                Some(whole) if bits == 64 => words.extend(self.split(whole, Scalar::U32)),
                Some(word) => words.push(word),
                None => words.push(self.copy(Scalar::U32, braced(&[group[0], group[group.len() - 1]]))),
            }
        }
        words
    }

    /// The first `count` lanes that the words hold.
    pub fn unpack(&mut self, scalar: Scalar, words: &[Operand], count: usize) -> Lanes {
        let (mut lanes, bits, name) = (Lanes::new(), 8 * scalar.bytes(), ["bfe.", number_type(scalar)].concat());
        for group in words.chunks(scalar.bytes().div_ceil(4)) {
            match class(scalar) {
                3 => lanes.push(self.copy(scalar, braced(group))),
                1 => lanes.extend(self.split(group[0], scalar)),
                _ if bits == 32 => lanes.push(group[0]),
                class => lanes.extend((0..32).step_by(bits).take(count).map(|at| {
                    let lane = self.set(Scalar::U32, &name, format_args!("{}, {at}, {bits}", group[0]));
                    if class == 0 { self.set(scalar, "setp.ne.u32", format_args!("{lane}, 0")) } else { lane }
                })),
            }
        }
        lanes.truncate(count);
        lanes
    }

    pub fn declarations(&self) -> String {
        let used = CLASSES.into_iter().zip(self.counts).filter(|&(_, count)| count > 0);
        used.map(|((letter, name), count)| format!("  .reg .{name} %{letter}<{count}>;\n")).collect::<Vec<_>>().concat()
    }
}
