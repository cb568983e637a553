//! Loads and stores. Memory holds unsigned integers, so lanes are packed into those and unpacked from them.

use super::module::{Module, Value, set};
use crate::uop::Scalar;

/// How a param or a local is reached. A local is an array of vectors of `width` integers of `unit` bytes. A param has
/// no name, but addresses, and can be accessed in any integers from `unit` bytes on.
pub(super) struct Memory {
    pub name: Value,
    /// As in `names.txt`.
    pub class: &'static str,
    pub unit: u64,
    pub width: u64,
}

/// What one instruction moves: some lanes from `offset` elements past an address, or past an index of a local.
pub(super) struct Span<'a> {
    pub memory: &'a Memory,
    pub at: &'a str,
    pub offset: i64,
    pub scalar: Scalar,
    pub lanes: u64,
}

pub(super) fn integers(unit: u64, width: u64) -> String {
    if width > 1 { format!("vector_{width}_u{}", 8 * unit) } else { format!("u{}", 8 * unit) }
}

impl Module {
    /// Arithmetic on a word. Constants are folded, since a driver keeps an array in registers only if it sees them.
    pub fn word(&mut self, op: &str, value: &str, number: i64) -> Value {
        let known = value.strip_prefix("%u32_").and_then(|digits| digits.parse().ok()).map(|own: i64| own << 32 >> 32);
        let folded = match (op, known) {
            ("IAdd" | "ShiftRightArithmetic", _) if number == 0 => return value.into(),
            ("IAdd", Some(known)) => known + number,
            ("IMul", Some(known)) => known * number,
            ("ShiftRightArithmetic", Some(known)) => known >> number,
            _ => return set!(self, "Op{op} %u32 {value} %u32_{}", number as u32),
        };
        self.constant(Scalar::U32, folded as u64)
    }

    fn resized(&mut self, value: Value, [from, to]: [u64; 2], width: u64) -> Value {
        if from == to { value } else { set!(self, "OpUConvert %{} {value}", integers(to, width)) }
    }

    fn joined(&mut self, half: &str, halves: &str, whole: &str) -> Value {
        set!(self, "OpBitcast %{whole} {}", set!(self, "OpCompositeConstruct %vector_2_{half} {halves}"))
    }

    /// The pointers that cover a span, the unit and the width of what each points to, the operands of an access to
    /// them, and the bit at which a span starts that is only a part of a word.
    fn cover(&mut self, span: &Span) -> (Vec<Value>, [u64; 2], String, Option<Value>) {
        let (&Memory { ref name, class, unit, mut width }, size) = (span.memory, span.scalar.bytes() as i64);
        let (bytes, offset) = (span.lanes * size as u64, span.offset * size);
        let shift = |out: &mut Self, byte: &str| {
            set!(out, "OpBitwiseAnd %u32 {} %u32_{}", out.word("IMul", byte, 8), 8 * unit - 1)
        };
        if name.is_empty() {
            let (mut address, mut bit) = (set!(self, "OpIAdd %u64 {} %u64_{}", span.at, offset as u64), None);
            if bytes < unit {
                let low = set!(self, "OpUConvert %u32 {address}");
                (bit, address) = (Some(shift(self, &low)), set!(self, "OpBitwiseAnd %u64 {address} %u64_{}", !3u64));
            }
            let (unit, width) = (bytes.clamp(unit, 4), bytes.div_ceil(4));
            let mut pointer = set!(self, "OpConvertUToPtr %{class}_{} {address}", integers(unit, width));
            if class != "Buffer" {
                pointer = set!(self, "OpAccessChain %Buffer_{} {pointer} %u32_0", integers(unit, width));
            }
            let ordered = if class == "Buffer" { "|NonPrivatePointer" } else { "" };
            return (vec![pointer], [unit, width], format!("Aligned{ordered} {}", unit * width), bit);
        }
        // Whole vectors are added last, where the driver can make them a part of the instruction.
        let (vector, byte) = ((unit * width) as i64, self.word("IMul", span.at, size));
        let byte = self.word("IAdd", &byte, offset.rem_euclid(vector));
        let (is_part, low) = (width > 1 && bytes < vector as u64, vector.ilog2());
        // NVIDIA's driver would move them inside a shift, and keep a register for each address.
        let field = is_part.then(|| set!(self, "OpBitFieldSExtract %u32 {byte} %u32_{low} %u32_{}", 32 - low));
        let first = field.unwrap_or_else(|| self.word("ShiftRightArithmetic", &byte, low.into()));
        let (mut index, mut base) = (self.word("IAdd", &first, offset.div_euclid(vector)), name.clone());
        if is_part {
            let lane = set!(self, "OpBitFieldUExtract %u32 {byte} %u32_{} %u32_{}", unit.ilog2(), width.ilog2());
            (base, index, width) = (format!("{name} {index}"), lane, 1);
        }
        let kind = integers(unit, width);
        let pointer = |part| set!(self, "OpAccessChain %{class}_{kind} {base} {}", self.word("IAdd", &index, part));
        let pointers = (0..bytes.div_ceil(unit * width) as i64).map(pointer).collect();
        let operands = if class == "Function" { "" } else { "NonPrivatePointer" };
        (pointers, [unit, width], operands.into(), (bytes < unit).then(|| shift(self, &byte)))
    }

    pub fn load(&mut self, span: &Span, gate: &str) -> Vec<Value> {
        let (before, close) = (self.block.clone(), self.open_if(gate));
        let ((pointers, [unit, width], operands, shift), mut words) = (self.cover(span), Vec::new());
        for pointer in pointers {
            let whole = self.set(format!("OpLoad %{} {pointer} {operands}", integers(unit, width)).trim_end());
            let whole = self.resized(whole, [unit, 4], width);
            match &shift {
                Some(shift) => words.push(set!(self, "OpShiftRightLogical %u32 {whole} {shift}")),
                None if width == 1 => words.push(whole),
                None => words.extend((0..width).map(|lane| set!(self, "OpCompositeExtract %u32 {whole} {lane}"))),
            }
        }
        let inside = self.block.clone();
        self.lines(&close);
        for word in words.iter_mut().filter(|_| inside != before) {
            *word = set!(self, "OpPhi %u32 {word} {inside} %u32_0 {before}");
        }
        self.unpack(span.scalar, &words, unit, span.lanes as usize)
    }

    pub fn store(&mut self, span: &Span, lanes: &[Value], gate: &str) {
        let (close, (pointers, [unit, width], operands, shift)) = (self.open_if(gate), self.cover(span));
        let (words, bits) = (self.pack(span.scalar, lanes, unit), 8 * lanes.len() * span.scalar.bytes());
        let bits = format!("{} %u32_{bits}", shift.as_deref().unwrap_or("%u32_0"));
        for (to, words) in pointers.iter().zip(words.chunks(width as usize)) {
            let whole = match (&shift, words) {
                // Other items may be writing the rest of the word.
                (Some(_), [own]) if !operands.is_empty() => {
                    let scope = if span.memory.name.is_empty() { "%u32_5" } else { "%u32_2" };
                    for (op, into, part) in [("And", u32::MAX, "%u32_0"), ("Or", 0, own)] {
                        let mask = set!(self, "OpBitFieldInsert %u32 %u32_{into} {part} {bits}");
                        set!(self, "OpAtomic{op} %u32 {to} {scope} %u32_0 {mask}");
                    }
                    continue;
                }
                (Some(_), [own]) => set!(self, "OpBitFieldInsert %u32 {} {own} {bits}", set!(self, "OpLoad %u32 {to}")),
                (_, [own]) => own.clone(),
                _ => set!(self, "OpCompositeConstruct %vector_{width}_u32 {}", words.join(" ")),
            };
            let whole = self.resized(whole, [4, unit], width);
            self.lines(&format!("OpStore {to} {whole} {operands}"));
        }
        self.lines(&close);
    }

    /// Lanes as words that each hold `unit` bytes of them. Bits past those are arbitrary.
    pub fn pack(&mut self, scalar: Scalar, lanes: &[Value], unit: u64) -> Vec<Value> {
        let (mut words, bits, kind) = (Vec::new(), 8 * scalar.bytes(), self.kind(scalar));
        for run in lanes.chunks((unit as usize / scalar.bytes()).max(1)) {
            let (first, last) = (&run[0], &run[run.len() - 1]);
            let word = match (self.packed.get(run), kind) {
                (Some(word), _) => word.clone(),
                (_, "u64" | "f64") => {
                    let pair = set!(self, "OpBitcast %vector_2_u32 {first}");
                    words.push(set!(self, "OpCompositeExtract %u32 {pair} 0"));
                    set!(self, "OpCompositeExtract %u32 {pair} 1")
                }
                (_, "f32") => set!(self, "OpBitcast %u32 {first}"),
                (_, "f16") => self.joined("f16", &format!("{first} {last}"), "u32"),
                _ => run.iter().zip((0..).step_by(bits)).fold(Value::new(), |word, (own, at)| {
                    let own = if kind == "bool" { set!(self, "OpSelect %u32 {own} %u32_1 %u32_0") } else { own.into() };
                    if at == 0 { own } else { set!(self, "OpBitFieldInsert %u32 {word} {own} %u32_{at} %u32_{bits}") }
                }),
            };
            words.push(word);
        }
        words
    }

    /// The first `count` lanes of words that each hold `unit` bytes.
    pub fn unpack(&mut self, scalar: Scalar, words: &[Value], unit: u64, count: usize) -> Vec<Value> {
        let (bits, kind, each) = (8 * scalar.bytes(), self.kind(scalar), (unit as usize / scalar.bytes()).max(1));
        let lane = |lane: usize| {
            let (word, at) = (words[lane / each * bits.div_ceil(32)..][..bits.div_ceil(32)].join(" "), lane % each);
            let field = |sign| format!("OpBitField{sign}Extract %u32 {word} %u32_{} %u32_{bits}", at * bits);
            match kind {
                // NVIDIA's driver gets the low bits of a bitcast pair wrong.
                "u64" => {
                    let [low, high] = [0, 1].map(|half| set!(self, "OpUConvert %u64 {}", words[2 * lane + half]));
                    set!(self, "OpBitwiseOr %u64 {low} {}", set!(self, "OpShiftLeftLogical %u64 {high} %u64_32"))
                }
                "f64" => self.joined("u32", &word, kind),
                "f32" => set!(self, "OpBitcast %f32 {word}"),
                "f16" => set!(self, "OpCompositeExtract %f16 {} {at}", set!(self, "OpBitcast %vector_2_f16 {word}")),
                "bool" => set!(self, "OpINotEqual %bool {} %u32_0", self.set(&field('U'))),
                _ if bits == 32 => word.clone(),
                _ => self.set(&field(if scalar.is_int() && scalar.is_signed() { 'S' } else { 'U' })),
            }
        };
        let lanes: Vec<Value> = (0..count).map(lane).collect();
        let whole = lanes.chunks_exact(each).zip(words).filter(|_| each * bits == 32 && kind != "bool");
        self.packed.extend(whole.map(|(run, word)| (run.into(), word.clone())));
        lanes
    }
}
