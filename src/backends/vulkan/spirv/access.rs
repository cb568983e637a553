//! Loads and stores. Memory holds unsigned integers, so lanes are packed into those and unpacked from them.

use hashbrown::HashMap;

use super::module::{Module, Value};
use crate::uop::Scalar;

/// How a param or a local is reached.
#[derive(Clone)]
pub(super) enum Memory {
    /// By addresses. `has_bytes` says whether less than a word can be.
    Buffer { is_fixed: bool, has_bytes: bool },
    /// An array of vectors of `width` integers of `unit` bytes.
    Array { name: Value, class: &'static str, unit: u64, width: u64 },
}

/// The bytes that one instruction of the rules moves: from `offset` bytes past an address, or past a byte of an array.
pub(super) struct Span {
    pub at: Value,
    pub offset: i64,
    pub bytes: u64,
}

/// The pointers that cover a span, each to `width` integers of `unit` bytes.
struct Cover {
    pointers: Vec<Value>,
    unit: u64,
    width: u64,
    operands: String,
    /// The bit at which a span starts that is only a part of a word.
    shift: Option<Value>,
}

pub(super) fn vector_kind(unit: u64, width: u64) -> String {
    if width > 1 { format!("u{}x{width}", 8 * unit) } else { format!("u{}", 8 * unit) }
}

/// For each run of narrow lanes, the word that it was taken from.
pub(super) type Packed = HashMap<Vec<Value>, Value>;

impl Module {
    /// Arithmetic on a word. Constants are folded, since a driver keeps an array in registers only if it sees them.
    pub fn word(&mut self, op: &str, value: &str, number: i64) -> Value {
        let known =
            value.strip_prefix("%u32_").and_then(|digits| digits.parse::<u32>().ok()).map(|own| i64::from(own as i32));
        let folded = match (op, known) {
            ("OpIAdd" | "OpShiftRightArithmetic", _) if number == 0 => return value.into(),
            ("OpIAdd", Some(known)) => known + number,
            ("OpIMul", Some(known)) => known * number,
            ("OpBitwiseAnd", Some(known)) => known & number,
            ("OpShiftRightArithmetic", Some(known)) => known >> number,
            _ => return self.set(&format!("{op} %u32 {value} %u32_{}", number as u32)),
        };
        self.constant(Scalar::U32, folded as u64)
    }

    /// The byte at which an address or an index lies in its run of `bytes`, in bits or in units.
    fn within(&mut self, byte: &str, bytes: u64, unit: Option<u64>) -> Value {
        let low = self.word("OpBitwiseAnd", byte, bytes as i64 - 1);
        match unit {
            Some(unit) => self.word("OpShiftRightArithmetic", &low, unit.ilog2().into()),
            None => self.word("OpIMul", &low, 8),
        }
    }

    fn cover(&mut self, memory: &Memory, &Span { ref at, offset, bytes }: &Span) -> Cover {
        match *memory {
            Memory::Buffer { is_fixed, has_bytes } => {
                let (unit, width) = (if has_bytes { bytes.min(4) } else { 4 }, bytes.div_ceil(4));
                let mut address = if offset == 0 {
                    at.clone()
                } else {
                    self.set(&format!("OpIAdd %u64 {at} %u64_{}", offset as u64))
                };
                let shift = (bytes < unit).then(|| {
                    let low = self.set(&format!("OpUConvert %u32 {address}"));
                    address = self.set(&format!("OpBitwiseAnd %u64 {address} %u64_{}", !3u64));
                    self.within(&low, 4, None)
                });
                let (kind, aligned) = (vector_kind(unit, width), unit * width);
                let (pointer, operands) = if is_fixed {
                    let block = self.set(&format!("OpConvertUToPtr %Buffer_fixed_{kind} {address}"));
                    (self.set(&format!("OpAccessChain %Buffer_{kind} {block} %u32_0")), "Aligned")
                } else {
                    (self.set(&format!("OpConvertUToPtr %Buffer_{kind} {address}")), "Aligned|NonPrivatePointer")
                };
                Cover { pointers: vec![pointer], unit, width, operands: format!(" {operands} {aligned}"), shift }
            }
            Memory::Array { ref name, class, unit, width } => {
                // Whole vectors are added last, where the driver can make them a part of the instruction.
                let vector = (unit * width) as i64;
                let byte = self.word("OpIAdd", at, offset.rem_euclid(vector));
                let first = self.word("OpShiftRightArithmetic", &byte, vector.ilog2().into());
                let lane = (width > 1 && bytes < vector as u64).then(|| self.within(&byte, unit * width, Some(unit)));
                let width = if lane.is_some() { 1 } else { width };
                let pointer = |part: i64| {
                    let index =
                        self.word("OpIAdd", &first, offset.div_euclid(vector) + if lane.is_some() { 0 } else { part });
                    let lane =
                        lane.as_ref().map(|lane| format!(" {}", self.word("OpIAdd", lane, part))).unwrap_or_default();
                    self.set(&format!("OpAccessChain %{class}_{} {name} {index}{lane}", vector_kind(unit, width)))
                };
                let pointers = (0..bytes.div_ceil(unit * width) as i64).map(pointer).collect();
                let operands = if class == "Function" { "" } else { " NonPrivatePointer" }.into();
                Cover { pointers, unit, width, operands, shift: (bytes < unit).then(|| self.within(&byte, 4, None)) }
            }
        }
    }

    /// The integers of a span, each as a word or as 0 if the gate is false, and the bytes of each.
    pub fn load(&mut self, memory: &Memory, span: &Span, gate: &str) -> (Vec<Value>, u64) {
        let (before, close) = (self.block(), self.open_if(gate));
        let (Cover { pointers, unit, width, operands, shift }, mut words) = (self.cover(memory, span), Vec::new());
        for pointer in pointers {
            let whole = self.set(&format!("OpLoad %{} {pointer}{operands}", vector_kind(unit, width)));
            let whole =
                if unit < 4 { self.set(&format!("OpUConvert %{} {whole}", vector_kind(4, width))) } else { whole };
            match &shift {
                Some(shift) => words.push(self.set(&format!("OpShiftRightLogical %u32 {whole} {shift}"))),
                None if width == 1 => words.push(whole),
                None => {
                    words.extend((0..width).map(|lane| self.set(&format!("OpCompositeExtract %u32 {whole} {lane}"))))
                }
            }
        }
        if !close.is_empty() {
            let inside = self.block();
            self.lines(&close);
            words = words.iter().map(|word| self.set(&format!("OpPhi %u32 {word} {inside} %u32_0 {before}"))).collect();
        }
        (words, unit)
    }

    pub fn store(&mut self, memory: &Memory, span: &Span, scalar: Scalar, lanes: &[Value], packed: &Packed) {
        let Cover { pointers, unit, width, operands, shift } = self.cover(memory, span);
        let words = self.pack(scalar, lanes, unit, packed);
        for (pointer, words) in pointers.iter().zip(words.chunks(width as usize)) {
            let mut whole = words[0].clone();
            if let Some(shift) = &shift {
                let insert = |into: &str, field: &str| {
                    format!("OpBitFieldInsert %u32 {into} {field} {shift} %u32_{}", 8 * span.bytes)
                };
                // Other items may be writing the rest of the word.
                if !operands.is_empty() {
                    let scope = if matches!(memory, Memory::Buffer { .. }) { 5 } else { 2 };
                    for (op, into, field) in [("And", "%u32_4294967295", "%u32_0"), ("Or", "%u32_0", &whole)] {
                        let bits = self.set(&insert(into, field));
                        self.set(&format!("OpAtomic{op} %u32 {pointer} %u32_{scope} %u32_0 {bits}"));
                    }
                    continue;
                }
                let old = self.set(&format!("OpLoad %u32 {pointer}"));
                whole = self.set(&insert(&old, &whole));
            } else if width > 1 {
                whole = self.set(&format!("OpCompositeConstruct %u32x{width} {}", words.join(" ")));
            }
            let whole =
                if unit < 4 { self.set(&format!("OpUConvert %{} {whole}", vector_kind(unit, width))) } else { whole };
            self.line(&format!("OpStore {pointer} {whole}{operands}"));
        }
    }

    /// Lanes as words that each hold `unit` bytes of them. Bits past those are arbitrary.
    pub fn pack(&mut self, scalar: Scalar, lanes: &[Value], unit: u64, packed: &Packed) -> Vec<Value> {
        let (mut words, bits) = (Vec::new(), 8 * scalar.bytes());
        for run in lanes.chunks((unit as usize / scalar.bytes()).max(1)) {
            let (first, last) = (&run[0], &run[run.len() - 1]);
            match (packed.get(run), self.kind(scalar)) {
                (Some(word), _) => words.push(word.clone()),
                (_, "u64" | "f64") => {
                    let pair = self.set(&format!("OpBitcast %u32x2 {first}"));
                    words.extend([0, 1].map(|half| self.set(&format!("OpCompositeExtract %u32 {pair} {half}"))));
                }
                (_, "f32") => words.push(self.set(&format!("OpBitcast %u32 {first}"))),
                (_, "f16") => {
                    let pair = self.set(&format!("OpCompositeConstruct %f16x2 {first} {last}"));
                    words.push(self.set(&format!("OpBitcast %u32 {pair}")));
                }
                (_, kind) => {
                    let mut word = Value::new();
                    for (lane, at) in run.iter().zip((0..).step_by(bits)) {
                        let lane = if kind == "bool" {
                            self.set(&format!("OpSelect %u32 {lane} %u32_1 %u32_0"))
                        } else {
                            lane.clone()
                        };
                        word = if at == 0 {
                            lane
                        } else {
                            self.set(&format!("OpBitFieldInsert %u32 {word} {lane} %u32_{at} %u32_{bits}"))
                        };
                    }
                    words.push(word);
                }
            }
        }
        words
    }

    /// The first `count` lanes of words that each hold `unit` bytes.
    pub fn unpack(
        &mut self,
        scalar: Scalar,
        words: &[Value],
        unit: u64,
        count: usize,
        packed: &mut Packed,
    ) -> Vec<Value> {
        let (mut lanes, bits, kind) = (Vec::new(), 8 * scalar.bytes(), self.kind(scalar));
        for group in words.chunks(scalar.bytes().div_ceil(4)) {
            let (word, first) = (&group[0], lanes.len());
            let own = 0..(unit as usize / scalar.bytes()).min(count - first);
            match kind {
                "u64" | "f64" => {
                    let pair = self.set(&format!("OpCompositeConstruct %u32x2 {}", group.join(" ")));
                    lanes.push(self.set(&format!("OpBitcast %{kind} {pair}")));
                }
                "f32" => lanes.push(self.set(&format!("OpBitcast %f32 {word}"))),
                "f16" => {
                    let pair = self.set(&format!("OpBitcast %f16x2 {word}"));
                    lanes.extend(own.map(|half| self.set(&format!("OpCompositeExtract %f16 {pair} {half}"))));
                }
                _ if bits == 32 => lanes.push(word.clone()),
                _ => lanes.extend(own.map(|lane| {
                    let sign = if scalar.is_int() && scalar.is_signed() { 'S' } else { 'U' };
                    let field =
                        self.set(&format!("OpBitField{sign}Extract %u32 {word} %u32_{} %u32_{bits}", lane * bits));
                    if kind == "bool" { self.set(&format!("OpINotEqual %bool {field} %u32_0")) } else { field }
                })),
            }
            if (lanes.len() - first) * bits == 32 && kind != "bool" {
                packed.insert(lanes[first..].into(), word.clone());
            }
        }
        lanes
    }
}
