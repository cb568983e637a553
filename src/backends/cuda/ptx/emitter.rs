//! Lines of PTX over virtual registers. An instruction with no effects is written once where that is enough.

use std::fmt::{self, Write};

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::uop::Scalar;

/// The width of a register. Integers below 32 bits are held extended in a `Word`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Predicate,
    Half,
    Word,
    Double,
}

impl Class {
    const ALL: [Class; 4] = [Class::Predicate, Class::Half, Class::Word, Class::Double];

    pub fn of(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool => Self::Predicate,
            Scalar::F16 | Scalar::BF16 => Self::Half,
            _ if scalar.bits() == 64 => Self::Double,
            _ => Self::Word,
        }
    }

    pub fn name(self) -> &'static str {
        ["pred", "b16", "b32", "b64"][self as usize]
    }

    fn prefix(self) -> &'static str {
        ["%p", "%h", "%r", "%d"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Register(Class, u32),
    Integer(i64),
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operand::Register(class, number) => write!(f, "{}{number}", class.prefix()),
            Operand::Integer(value) => write!(f, "{value}"),
        }
    }
}

pub(super) type Lanes = SmallVec<[Operand; 4]>;

/// `{a, b}`.
pub(super) fn braced(operands: &[Operand]) -> String {
    format!("{{{}}}", operands.iter().map(Operand::to_string).collect::<Vec<_>>().join(", "))
}

#[derive(Default)]
pub(super) struct Emitter {
    pub text: String,
    counts: [u32; 4],
    known: HashMap<String, Lanes>,
    /// What became known inside each branch or loop that is open.
    scopes: Vec<Vec<String>>,
}

/// Writes an instruction.
macro_rules! emit {
    ($out:expr, $($text:tt)*) => {{
        let line = format!($($text)*);
        $out.line(&line)
    }};
}

/// The register that holds the result of an instruction with no effects.
macro_rules! pure {
    ($out:expr, $class:expr, $name:literal, $($operands:tt)*) => {{
        let (name, operands) = (format!($name), format!($($operands)*));
        $out.pure($class, &name, &operands)
    }};
}

pub(super) use {emit, pure};

impl Emitter {
    pub fn fresh(&mut self, class: Class) -> Operand {
        self.counts[class as usize] += 1;
        Operand::Register(class, self.counts[class as usize] - 1)
    }

    pub fn line(&mut self, instruction: &str) {
        self.text.extend(["  ", instruction, ";\n"]);
    }

    pub fn label(&mut self, name: &str, number: usize) {
        _ = writeln!(self.text, "{name}{number}:");
    }

    pub fn pure(&mut self, class: Class, name: &str, operands: &str) -> Operand {
        self.once(format!("{name} {operands}"), |out| {
            let result = out.fresh(class);
            emit!(out, "{name} {result}, {operands}");
            smallvec::smallvec![result]
        })[0]
    }

    /// What `write` gave for this key before, if that is still in reach.
    pub fn once(&mut self, key: String, write: impl FnOnce(&mut Self) -> Lanes) -> Lanes {
        if let Some(known) = self.known.get(&key) {
            return known.clone();
        }
        let lanes = write(self);
        if let Some(scope) = self.scopes.last_mut() {
            scope.push(key.clone());
        }
        self.known.insert(key, lanes.clone());
        lanes
    }

    /// Notes that an instruction would give a value that is at hand.
    pub fn assume(&mut self, instruction: String, value: Operand) {
        self.once(instruction, |_| smallvec::smallvec![value]);
    }

    pub fn enter(&mut self) {
        self.scopes.push(Vec::new());
    }

    pub fn leave(&mut self) {
        self.scopes.pop().into_iter().flatten().for_each(|key| _ = self.known.remove(&key));
    }

    /// A register of its own with this value, which may be changed.
    pub fn copy(&mut self, class: Class, value: Operand) -> Operand {
        let copy = self.fresh(class);
        emit!(self, "mov.{} {copy}, {value}", class.name());
        copy
    }

    pub fn declarations(&self) -> String {
        let used = Class::ALL.into_iter().zip(self.counts).filter(|&(_, count)| count > 0);
        used.map(|(class, count)| format!("  .reg .{} {}<{count}>;\n", class.name(), class.prefix())).collect()
    }
}
