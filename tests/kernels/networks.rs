//! Random chains of the kernels that networks are made of, at random sizes and in random layouts.

use crate::harness::Dice;

/// A matrix, or a batch of them, in a buffer.
#[derive(Clone)]
struct Matrix {
    name: String,
    shape: [i64; 3],
    is_transposed: bool,
}

impl Matrix {
    fn at(&self, batch: &str, row: &str, column: &str) -> String {
        let [_, rows, columns] = self.shape;
        let (down, across) = if self.is_transposed { (1, rows) } else { (columns, 1) };
        format!("{}_[({batch}) * {} + ({row}) * {down} + ({column}) * {across}", self.name, rows * columns)
    }

    fn get(&self, batch: &str, row: &str, column: &str) -> String {
        self.at(batch, row, column) + "]"
    }
}

struct Network {
    dice: Dice,
    text: String,
    buffers: usize,
    sides: &'static [i64],
    /// The number of rows that are used: a constant, or the variable `n`.
    rows: Option<i64>,
}

impl Network {
    fn buffer(&mut self, role: &str, shape: [i64; 3]) -> Matrix {
        self.buffers += 1;
        let name = format!("m{}", self.buffers);
        self.text += &format!("{role} {name}: f32[{}]\n", shape.iter().product::<i64>());
        Matrix { name, shape, is_transposed: self.dice.one_in(4) }
    }

    fn operand(&mut self, shape: [i64; 3]) -> Matrix {
        let role = self.dice.pick(&["input", "weight"]);
        self.buffer(role, shape)
    }

    fn side(&mut self) -> i64 {
        self.dice.pick(self.sides)
    }

    /// `value` may use the loops `b`, `i` and `j`, and the ranges that `ranges` defines.
    fn layer(&mut self, role: &str, shape: [i64; 3], reads: &[&Matrix], ranges: &str, value: &str) -> Matrix {
        let to = self.buffer(role, shape);
        let mut all: Vec<&Matrix> = [&to].into_iter().chain(reads.iter().copied()).collect();
        all.dedup_by_key(|matrix| matrix.name.clone());
        let params: Vec<String> = all
            .iter()
            .map(|matrix| format!("{}_: f32[{}]", matrix.name, matrix.shape.iter().product::<i64>()))
            .collect();
        let args: Vec<&str> = all.iter().map(|matrix| matrix.name.as_str()).collect();
        let rows = if self.rows == Some(shape[1]) { "n".into() } else { shape[1].to_string() };
        let loops = format!("b = range({}); i = range({rows}); j = range({}); {ranges}", shape[0], shape[2]);
        let (name, store) = (format!("fill_{}", to.name), to.get("b", "i", "j"));
        self.text += &format!(
            "kernel {name}({}) {{ {loops}\n  for b, i, j {{ {store} = {value} }} }}\n{name}({})\n",
            params.join(", "),
            args.join(", ")
        );
        to
    }

    fn product(&mut self, x: &Matrix) -> Matrix {
        let ([batches, rows, depth], columns, is_shared) = (x.shape, self.side(), self.dice.one_in(2));
        let (w, bias) =
            (self.operand([if is_shared { 1 } else { batches }, depth, columns]), self.operand([1, 1, columns]));
        let mut factors = [x.get("b", "i", "k"), w.get(if is_shared { "0" } else { "b" }, "k", "j")];
        factors.rotate_left(self.dice.pick(&[0, 1]));
        let value = format!("reduce<add>({}, k) * 0.25 + {}", factors.join(" * "), bias.get("0", "0", "j"));
        self.layer("temp", [batches, rows, columns], &[x, &w, &bias], &format!("k = range({depth})"), &value)
    }

    fn softmax(&mut self, x: &Matrix) -> Matrix {
        let ([batches, rows, columns], term) = (x.shape, x.get("b", "i", "k"));
        let along = format!("k = range({columns})");
        let most = self.layer("temp", [batches, rows, 1], &[x], &along, &format!("reduce<max>({term}, k)"));
        let power = |term: &str| format!("exp2({term} - {})", most.get("b", "i", "0"));
        let sum =
            self.layer("temp", [batches, rows, 1], &[x, &most], &along, &format!("reduce<add>({}, k)", power(&term)));
        let value = format!("{} * recip({})", power(&x.get("b", "i", "j")), sum.get("b", "i", "0"));
        self.layer("temp", x.shape, &[x, &most, &sum], "", &value)
    }

    /// The batch is the channels; each result reads all of them, or only its own.
    fn convolution(&mut self, x: &Matrix) -> Matrix {
        let ([channels, rows, columns], size, stride) =
            (x.shape, self.dice.pick(&[1, 2, 3, 3]), self.dice.pick(&[1, 1, 2]));
        let (pad, is_depthwise) = (size / 2, self.dice.one_in(3));
        let outputs = if is_depthwise { channels } else { self.dice.pick(&[4, 9, 16]) };
        let (read, channel) = if is_depthwise { (1, "b") } else { (channels, "c") };
        let w = self.operand([outputs, read, size * size]);
        let (y, z) = (format!("i * {stride} + u - {pad}"), format!("j * {stride} + v - {pad}"));
        let pixel =
            format!("{} if !({y} < 0) & ({y} < {rows}) & !({z} < 0) & ({z} < {columns})]", x.at(channel, &y, &z));
        let value = format!(
            "max(reduce<add>({pixel} * {}, c, u, v) * 0.25, -1.0)",
            w.get("b", "c", &format!("u * {size} + v"))
        );
        let shape = [outputs, (rows + stride - 1) / stride, (columns + stride - 1) / stride];
        self.layer("temp", shape, &[x, &w], &format!("c = range({read}); u = range({size}); v = range({size})"), &value)
    }

    fn step(&mut self, x: &Matrix) -> Matrix {
        let [batches, rows, columns] = x.shape;
        match self.dice.between(0, if self.rows.is_some() { 4 } else { 9 }) {
            0 | 1 => self.product(x),
            2 => self.softmax(x),
            3 => {
                let other = self.operand(x.shape);
                self.layer(
                    "temp",
                    x.shape,
                    &[x, &other],
                    "",
                    &format!("max({}, 0.5) - {}", x.get("b", "i", "j"), other.get("b", "i", "j")),
                )
            }
            4 => {
                let scores = self.product(x);
                let weights = self.softmax(&scores);
                self.product(&weights)
            }
            5 => self.layer("temp", [batches, columns, rows], &[x], "", &x.get("b", "j", "i")),
            6 => self.layer(
                "temp",
                [batches, 1, columns],
                &[x],
                &format!("k = range({rows})"),
                &format!("reduce<add>({}, k) * 0.125", x.get("b", "k", "j")),
            ),
            _ => self.convolution(x),
        }
    }
}

pub fn program(seed: u64) -> String {
    with_sides(seed, &[1, 3, 8, 13, 16, 24, 29, 40, 64], &[7, 50, 200])
}

/// For schedules that may compute every stage again at each point.
pub fn small_program(seed: u64) -> String {
    with_sides(seed, &[1, 3, 4, 7, 8], &[7])
}

fn with_sides(seed: u64, sides: &'static [i64], variable_rows: &[i64]) -> String {
    let mut network = Network { dice: Dice::new(seed), text: String::new(), buffers: 0, sides, rows: None };
    let mut shape = [network.dice.pick(&[1, 1, 2, 5]), network.side(), network.side()];
    if network.dice.one_in(5) {
        shape[1] = network.dice.pick(variable_rows);
        shape[0] = shape[0].min(2);
        (network.rows, network.text) = (Some(shape[1]), format!("var n in 0..={}\n", shape[1]));
    }
    let mut x = network.operand(shape);
    for _ in 0..network.dice.between(1, 3) {
        x = network.step(&x);
    }
    network.layer("output", x.shape, &[&x], "", &format!("{} + 1.0", x.get("b", "i", "j")));
    network.text
}
