//! Virtual registers, one for each lane, and the moves between lanes and the words that memory holds.

use std::fmt::{self, Write};

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::uop::Scalar;

/// The prefix and the type of each class of registers.
const CLASSES: [(&str, &str); 4] = [("%p", "pred"), ("%h", "b16"), ("%r", "b32"), ("%d", "b64")];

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operand {
    Register(u8, u32),
    Integer(i64),
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operand::Register(class, number) => write!(f, "{}{number}", CLASSES[usize::from(*class)].0),
            Operand::Integer(value) => value.fmt(f),
        }
    }
}

pub(super) type Lanes = SmallVec<[Operand; 4]>;

/// Appends `{a, b}`, or one operand alone.
pub(super) fn list(text: &mut String, operands: &[Operand]) {
    let mut digits = itoa::Buffer::new();
    for (at, &operand) in operands.iter().enumerate() {
        *text += if at > 0 {
            ", "
        } else if operands.len() > 1 {
            "{"
        } else {
            ""
        };
        match operand {
            Operand::Register(class, number) => text.extend([CLASSES[usize::from(class)].0, digits.format(number)]),
            Operand::Integer(value) => *text += digits.format(value),
        }
    }
    *text += if operands.len() > 1 { "}" } else { "" };
}

#[derive(Default)]
pub(super) struct Registers {
    pub text: String,
    counts: [u32; 4],
    /// The word that each run of bytes was taken from.
    words: HashMap<Lanes, Operand>,
}

impl Registers {
    pub fn fresh(&mut self, scalar: Scalar) -> Operand {
        self.counts[class(scalar)] += 1;
        Operand::Register(class(scalar) as u8, self.counts[class(scalar)] - 1)
    }

    /// A new register with the result of an instruction.
    pub fn set(&mut self, scalar: Scalar, name: &str, operands: fmt::Arguments) -> Operand {
        let result = self.fresh(scalar);
        _ = writeln!(self.text, "  {name} {result}, {operands};");
        result
    }

    /// A move between lists of operands, each of which has this type in all.
    pub fn assign(&mut self, kind: &str, to: &[Operand], from: &[Operand]) {
        self.text.extend(["  mov.", kind, " "]);
        for (operands, end) in [(to, ", "), (from, ";\n")] {
            list(&mut self.text, operands);
            self.text += end;
        }
    }

    /// A new register that holds these parts.
    pub fn copy(&mut self, scalar: Scalar, parts: &[Operand]) -> Operand {
        let result = self.fresh(scalar);
        self.assign(bits_type(scalar), &[result], parts);
        result
    }

    pub fn constant(&mut self, scalar: Scalar, bits: u64) -> Operand {
        match scalar {
            Scalar::Bool => self.set(scalar, "setp.ne.u32", format_args!("{bits}, 0")),
            _ if scalar.is_int() => Operand::Integer(bits as i64),
            _ => self.set(scalar, &["mov.", bits_type(scalar)].concat(), format_args!("{bits:#x}")),
        }
    }

    fn split(&mut self, whole: Operand, part: Scalar) -> Lanes {
        let parts = Lanes::from_slice(&[self.fresh(part), self.fresh(part)]);
        self.assign(if part.bits() == 16 { "b32" } else { "b64" }, &parts, &[whole]);
        parts
    }

    /// The bytes of some lanes as words, the last of them padded.
    pub fn pack(&mut self, scalar: Scalar, lanes: &[Operand]) -> Lanes {
        let mut words = Lanes::new();
        for group in lanes.chunks((4 / scalar.bytes()).max(1)) {
            let (bits, mut word) = (8 * scalar.bytes(), self.words.get(group).copied());
            let is_spread = class(scalar) != 1 && word.is_none();
            for (at, &lane) in group.iter().enumerate().filter(|_| is_spread) {
                let lane = match (lane, scalar) {
                    (_, Scalar::Bool) => self.set(Scalar::U8, "selp.b32", format_args!("1, 0, {lane}")),
                    (Operand::Integer(_), _) => self.copy(scalar, &[lane]),
                    _ => lane,
                };
                let insert =
                    |word| self.set(Scalar::U32, "bfi.b32", format_args!("{lane}, {word}, {}, {bits}", at * bits));
                word = Some(word.map_or(lane, insert));
            }
            match word {
                Some(whole) if bits == 64 => words.extend(self.split(whole, Scalar::U32)),
                Some(word) => words.push(word),
                None => words.push(self.copy(Scalar::U32, &[group[0], group[group.len() - 1]])),
            }
        }
        words
    }

    /// The first `count` lanes that the words hold.
    pub fn unpack(&mut self, scalar: Scalar, words: &[Operand], count: usize) -> Lanes {
        let (mut lanes, bits, name) =
            (Lanes::new(), 8 * scalar.bytes(), if scalar.is_signed() { "bfe.s32" } else { "bfe.u32" });
        for group in words.chunks(scalar.bytes().div_ceil(4)) {
            match class(scalar) {
                3 => lanes.push(self.copy(scalar, group)),
                1 => lanes.extend(self.split(group[0], scalar)),
                _ if bits == 32 => lanes.push(group[0]),
                class => lanes.extend((0..32).step_by(bits).take(count).map(|at| {
                    let lane = self.set(Scalar::U32, name, format_args!("{}, {at}, {bits}", group[0]));
                    if class == 0 { self.set(scalar, "setp.ne.u32", format_args!("{lane}, 0")) } else { lane }
                })),
            }
        }
        lanes.truncate(count);
        let whole = lanes.chunks_exact(4).zip(words).filter(|_| bits == 8 && class(scalar) != 0);
        self.words.extend(whole.map(|(bytes, &word)| (bytes.into(), word)));
        lanes
    }

    pub fn declarations(&self) -> String {
        let used = CLASSES.into_iter().zip(self.counts).filter(|&(_, count)| count > 0);
        used.map(|((prefix, name), count)| format!("  .reg .{name} {prefix}<{count}>;\n")).collect::<Vec<_>>().concat()
    }
}
