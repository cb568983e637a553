//! Random kernels that are written in vectors: of any width, shuffled, masked, gathered and folded.

use std::fmt::Write;

use uopc::uop::{DType, Scalar};

use crate::harness::Dice;

const KINDS: [Scalar; 11] = {
    use Scalar::*;
    [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
};
const SIZE: u16 = 96;

struct Writer {
    dice: Dice,
    text: String,
    values: Vec<DType>,
}

impl Writer {
    fn bind(&mut self, dtype: DType, value: &str) -> String {
        _ = writeln!(self.text, "    v{} = {value}", self.values.len());
        self.values.push(dtype);
        format!("v{}", self.values.len() - 1)
    }

    fn lanes(&mut self) -> u16 {
        self.dice.pick(&[1, 2, 2, 3, 4, 4, 5, 8, 8, 8, 12, 16, 16, 32, 33, 64])
    }

    /// Lanes of `0..from`: in a pattern that has an instruction, or in none.
    fn picks(&mut self, from: u16, count: u16) -> String {
        let (style, start, step) =
            (self.dice.between(0, 4), self.dice.pick(&[0, 1, 2, 4, 8, 16]), self.dice.pick(&[1, 2, 4]));
        let mut lane = |at: u16| match style {
            0 => start + at * step,
            1 => at / step % 2 * (from / 2) + at / (2 * step) * step + at % step + start,
            2 => at ^ step,
            3 => at + self.dice.pick(&[0, from / 2]),
            _ => self.dice.bits() as u16,
        };
        (0..count).map(|at| format!(" {}", lane(at) % from)).collect()
    }

    /// The index and the gate of an access.
    fn place(&mut self, lanes: u16, depth: u32) -> [String; 2] {
        let (start, step) = (self.dice.between(-3, 70), self.dice.pick(&[-1, 2, 3]));
        let index = match lanes > 1 && self.dice.one_in(5) {
            true => format!("splat<indexx{lanes}>(i + {start}) + iota<indexx{lanes}>() * {step}"),
            false => format!("i + {start}"),
        };
        let gate = DType::BOOL.with_lanes(self.dice.pick(&[1, lanes, lanes]));
        [
            index,
            if depth > 0 && self.dice.one_in(2) { format!(", {}", self.value(gate, depth - 1)) } else { String::new() },
        ]
    }

    fn value(&mut self, dtype: DType, depth: u32) -> String {
        let known = self.values.iter().rposition(|&known| known == dtype);
        if let Some(known) = known.filter(|_| self.dice.one_in(4)) {
            return format!("v{known}");
        }
        let (kind, lanes, below) = (dtype.scalar(), dtype.lanes(), depth.saturating_sub(1));
        let other = dtype.with_scalar(self.dice.pick(&KINDS));
        let text = match if depth == 0 { 0 } else { self.dice.between(0, 10) } {
            1 => format!("cast<{kind}>({})", self.value(other, below)),
            2 => {
                let condition = self.value(dtype.with_scalar(Scalar::Bool), below);
                format!("where({condition}, {}, {})", self.value(dtype, below), self.value(dtype, below))
            }
            3 | 4 => {
                let from = self.lanes().max(2);
                format!("pick<lanes{}>({})", self.picks(from, lanes), self.value(dtype.with_lanes(from), below))
            }
            5 if lanes > 1 => {
                let first = self.dice.pick(&[1, lanes / 2, lanes / 2, lanes - 1]);
                let parts = [first, lanes - first].map(|lanes| self.value(dtype.with_lanes(lanes), below));
                format!("concat({})", parts.join(", "))
            }
            6 if lanes > 1 => format!("splat<{dtype}>({})", self.value(dtype.with_lanes(1), below)),
            5 | 6 => {
                let (from, folds) = (self.lanes().max(2), if kind.is_float() { 1 } else { 3 });
                let fold = self.dice.pick(&["max", "add", "mul"][..folds]);
                format!("across<{fold}>({})", self.value(dtype.with_lanes(from), below))
            }
            7 if kind.is_int()
                && !other.is_float()
                && dtype.bytes().is_multiple_of(other.scalar().bytes())
                && dtype.bytes() <= 128 =>
            {
                let from = other.with_lanes((dtype.bytes() / other.scalar().bytes()) as u16);
                format!("bitcast<{dtype}>({})", self.value(from, below))
            }
            7 | 8 if dtype.is_bool() => {
                format!(
                    "{} {} {}",
                    self.value(other, below),
                    self.dice.pick(&["<", "==", "!="]),
                    self.value(other, below)
                )
            }
            8..=10 => {
                let ops = ["max", "add", "mul", "and", "or", "xor", "sub", "shl", "shr", "cdiv", "floormod"];
                let op = self.dice.pick(
                    &ops[..if kind.is_float() {
                        1
                    } else if kind.is_int() {
                        ops.len()
                    } else {
                        6
                    }],
                );
                let second = match kind.is_int() && self.dice.one_in(2) {
                    true => self.dice.between(0, 9).to_string(),
                    false => self.value(dtype, below),
                };
                format!("{op}({}, {second})", self.value(dtype, below))
            }
            _ => {
                let [index, gate] = self.place(lanes, below);
                format!("load<{dtype}>(in_{kind}, {index}{gate})")
            }
        };
        self.bind(dtype, &text)
    }
}

pub fn program(seed: u64) -> String {
    let mut writer = Writer { dice: Dice::new(seed), text: String::new(), values: Vec::new() };
    let dtype = DType::from(writer.dice.pick(&KINDS)).with_lanes(writer.lanes());
    let (value, [index, gate]) = (writer.value(dtype, 4), writer.place(dtype.lanes(), 2));
    let (kind, body) = (dtype.scalar(), writer.text);
    let used: Vec<Scalar> = KINDS.into_iter().filter(|kind| body.contains(&format!("in_{kind},"))).collect();
    let each = |text: &dyn Fn(Scalar) -> String| used.iter().copied().map(text).collect::<String>();
    format!(
        "{}state out: {kind}[{SIZE}]\nkernel k(to: {kind}[{SIZE}]{}) {{\n  for i in range<serial>(3) {{\n{body}    store(to, {index}, {value}{gate})\n  }}\n}}\nk(out{})\n",
        each(&|kind| format!("input {kind}s: {kind}[{SIZE}]\n")),
        each(&|kind| format!(", in_{kind}: {kind}[{SIZE}]")),
        each(&|kind| format!(", {kind}s")),
    )
}
