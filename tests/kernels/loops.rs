//! Random kernels of no particular kind: odd and variable sizes, stray indices, gates, nested reductions.

use crate::harness::Dice;

const INTEGERS: [&str; 8] = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"];
/// The size of every input.
const INPUT: i64 = 97;

pub struct Writer {
    pub dice: Dice,
    /// The ranges that are open, and `n`.
    pub names: Vec<String>,
    ranges: Vec<String>,
}

impl Writer {
    pub fn new(seed: u64) -> Self {
        Self { dice: Dice::new(seed), names: vec!["n".into()], ranges: Vec::new() }
    }

    fn range(&mut self, counts: &[&str]) -> (String, i64) {
        let (name, count) = (format!("r{}", self.ranges.len()), self.dice.pick(counts));
        self.ranges.push(format!("  {name} = range({count})\n"));
        (name, count.parse().unwrap_or(20))
    }

    fn affine(&mut self) -> String {
        let term = |this: &mut Self| {
            format!("{} * {}", this.dice.pick(&this.names), this.dice.pick(&[1, 1, 1, 2, 3, 4, 8, 12, -1, -2]))
        };
        let terms: Vec<String> = (0..self.dice.between(1, 3)).map(|_| term(self)).collect();
        format!("({} + {})", terms.join(" + "), self.dice.pick(&[0, 0, 0, 1, 7, -1, -5, 24]))
    }

    pub fn index(&mut self, depth: u32) -> String {
        if depth == 0 {
            return self.affine();
        }
        let (inner, by) = (self.index(depth - 1), self.dice.pick(&[1, 2, 3, 4, 6, 8, 12, 16, -3]));
        match self.dice.between(0, 13) {
            0 | 1 => format!("({inner} // {by})"),
            2 | 3 => format!("({inner} % {by})"),
            4 | 5 => format!("({inner} * {by} + {})", self.index(depth - 1)),
            6 => format!("({inner} // {by} * {by} + {inner} % {by})"),
            7 => format!("({inner} // {by} % 3 * {by} + {inner} % {by})"),
            8 => format!("{}({inner}, {by})", self.dice.pick(&["cdiv", "cmod", "max"])),
            9 => format!(
                "((({} * (n + 1)) + {inner}) {} (n + 1))",
                self.dice.pick(&self.names),
                self.dice.pick(&["//", "%"])
            ),
            10 => format!("where({}, {inner}, {})", self.condition(depth - 1), self.affine()),
            11 => format!("cast<index>(cast<{}>({inner} * 19))", self.dice.pick(&INTEGERS)),
            12 => format!(
                "({inner} * {})",
                self.dice.pick(&["4611686018427387904", "-9223372036854775807", "3000000000"])
            ),
            _ => inner,
        }
    }

    pub fn condition(&mut self, depth: u32) -> String {
        let (side, limit) = (self.index(depth), self.dice.between(-2, 20));
        match self.dice.between(0, 6) {
            0 | 1 => format!("({side} < {limit})"),
            2 => format!("(!({side} < {limit}))"),
            3 => format!("({side} {} {})", self.dice.pick(&["==", "!=", "<"]), self.affine()),
            4 => format!("(cast<i32>({side}) < cast<i32>({}) + 1)", self.affine()),
            _ => format!("(({limit} < {side}) {} {})", self.dice.pick(&["&", "&", "|"]), self.condition(0)),
        }
    }

    fn load(&mut self, buffer: &str) -> String {
        let depth = self.dice.pick(&[0, 0, 0, 1, 2]);
        let index =
            if self.dice.one_in(10) { format!("cast<index>(picks[{}])", self.affine()) } else { self.index(depth) };
        if self.dice.one_in(4) {
            format!("{buffer}[{index} if {}]", self.condition(0))
        } else {
            format!("{buffer}[{index}]")
        }
    }

    fn reduction(&mut self, dtype: &str, depth: u32) -> String {
        let ranges: Vec<String> =
            (0..self.dice.pick(&[1, 1, 2])).map(|_| self.range(&["1", "3", "5", "8", "13", "n", "0"]).0).collect();
        self.names.extend(ranges.clone());
        let (fold, value) = match self.dice.between(0, 7) {
            0 => ("max", self.value(dtype, depth)),
            1 if !dtype.starts_with('f') => ("mul", self.value(dtype, depth)),
            2 => (
                "add",
                format!(
                    "where(picks[{}] != cast<i32>({}), {dtype}(0), {})",
                    self.dice.pick(&self.names),
                    ranges[0],
                    self.value(dtype, depth)
                ),
            ),
            3 => ("add", format!("where({}, {}, {dtype}(0))", self.condition(0), self.value(dtype, 0))),
            _ => ("add", format!("{} * {}", self.value(dtype, depth), self.value(dtype, 0))),
        };
        self.names.truncate(self.names.len() - ranges.len());
        format!("reduce<{fold}>({value}, {})", ranges.join(", "))
    }

    fn value(&mut self, dtype: &str, depth: u32) -> String {
        let is_float = dtype.starts_with('f');
        if depth == 0 {
            return match self.dice.between(0, 7) {
                0 => format!("{dtype}({})", self.dice.between(0, 5)),
                1 => format!("cast<{dtype}>({})", self.affine()),
                choice => self.load(if choice < 5 { "a" } else { "b" }),
            };
        }
        match self.dice.between(0, 8) {
            0..=2 if self.names.len() < 6 => self.reduction(dtype, depth - 1),
            3 => format!("where({}, {}, {})", self.condition(1), self.value(dtype, depth - 1), self.value(dtype, 0)),
            4 => format!(
                "where({} < {}, {}, {})",
                self.load("a"),
                self.load("b"),
                self.value(dtype, 0),
                self.value(dtype, depth - 1)
            ),
            5 if !is_float => {
                format!("cast<{dtype}>(cast<{}>({}))", self.dice.pick(&INTEGERS), self.value(dtype, depth - 1))
            }
            _ => {
                let ops =
                    ["add", "sub", "mul", "max", "floordiv", "floormod", "cdiv", "cmod", "and", "xor", "shl", "shr"];
                let op = self.dice.pick(if is_float { &ops[..4] } else { &ops });
                format!("{op}({}, {})", self.value(dtype, depth - 1), self.value(dtype, depth - 1))
            }
        }
    }
}

pub fn program(seed: u64) -> String {
    let mut writer = Writer::new(seed);
    let dtype =
        if writer.dice.one_in(2) { writer.dice.pick(&["f32", "f32", "f64"]) } else { writer.dice.pick(&INTEGERS) };
    let (mut index, mut size) = ("0".to_owned(), 1);
    let mut loops: Vec<String> = Vec::new();
    for position in 0..writer.dice.between(1, 3) {
        let (name, count) =
            writer.range(if position == 0 { &["1", "7", "8", "16", "19", "24", "n"] } else { &["2", "3", "4", "9"] });
        (index, size) = (format!("{name} * {size} + {index}"), size * count);
        loops.insert(writer.dice.between(0, position) as usize, name);
    }
    writer.names.extend(loops.clone());
    let mut value = writer.value(dtype, 3);
    if writer.dice.one_in(3) {
        value = format!("to[{index}] + {value}");
    }
    let gate = if writer.dice.one_in(4) { format!(" if {}", writer.condition(0)) } else { String::new() };
    format!(
        "var n in 0..=20\nstate y: {dtype}[{size}]\ninput x: {dtype}[{INPUT}]\nweight w: {dtype}[{INPUT}]\ninput p: i32[{INPUT}]\n\
         kernel k(to: {dtype}[{size}], a: {dtype}[{INPUT}], b: {dtype}[{INPUT}], picks: i32[{INPUT}]) {{\n{}  for {} {{ to[{index}{gate}] = {value} }}\n}}\n\
         k(y, x, w, p)\n",
        writer.ranges.concat(),
        loops.join(", ")
    )
}
