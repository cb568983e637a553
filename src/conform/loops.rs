//! Kernels of plain loops, one case each, which the device's own heuristic schedules.

use super::batch::{Batch, Case, Input};
use super::ops::scalars;
use super::values::{self, Slack};
use crate::uop::{Role, Scalar};

struct Kernel<'a> {
    group: &'a str,
    name: String,
    /// The dtypes and sizes of `a`, `b` and `c`.
    inputs: &'a [(Scalar, usize)],
    result: (Scalar, usize),
}

impl Kernel<'_> {
    fn with_body(self, body: &str) -> Batch {
        let input = |(stream, (name, &(dtype, size)))| Input::new(name, dtype, values::terms(dtype, stream, size));
        let inputs = (0..).zip(["a", "b", "c"].into_iter().zip(self.inputs)).map(input).collect();
        let (dtype, size) = self.result;
        let case = Case { name: self.name, body: body.into(), dtype, size, slack: Slack::ZeroSign, operands: 0 };
        Batch { name: self.group.into(), inputs, cases: vec![case], ..Batch::default() }
    }
}

pub(super) fn batches() -> impl Iterator<Item = Batch> {
    scalars()
        .flat_map(reductions)
        .chain(products())
        .chain(shapes())
        .chain(meetings())
        .chain(choices())
        .chain(variables())
}

/// The three folds in one kernel, along memory and across it.
fn reductions(dtype: Scalar) -> [Batch; 2] {
    // Odd factors keep a product of integers from becoming 0.
    let factor = match dtype {
        Scalar::Bool => "term == false",
        _ if dtype.is_int() => "term | 1",
        _ => "term",
    };
    [("rows", "i * 37 + k"), ("columns", "k * 133 + i")].map(|(name, index)| {
        let name = format!("{name}_{dtype}");
        Kernel { group: "reduce", name, inputs: &[(dtype, 133 * 37)], result: (dtype, 3 * 133) }.with_body(&format!(
            "k = range(37)\nfor fold in 3, i in 133 {{\nterm = a[{index}]\n\
             others = where(fold == 1, reduce<mul>({factor}, k), reduce<max>(term, k))\n\
             OUT[fold * 133 + i] = where(fold == 0, reduce<add>(term, k), others)\n}}"
        ))
    })
}

/// Matrix products whose sides are whole tiles, and ones whose sides are odd.
fn products() -> Vec<Batch> {
    use Scalar::{BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, U8};
    let mut batches = Vec::new();
    let floats = [(F32, F32), (F16, F16), (BF16, BF16), (F8E5M2, F8E4M3), (BF16, F8E4M3)].map(|(a, b)| (a, b, F32));
    for (left, right, sum) in floats.into_iter().chain([(U8, U8, I32), (U8, I8, I32)]) {
        for (kind, [rows, columns, depth]) in [("even", [64, 128, 64]), ("odd", [19, 133, 37]), ("packed", [9, 70, 50])]
        {
            let (name, inputs) = (format!("{left}_{right}_{kind}"), [(left, rows * depth), (right, depth * columns)]);
            let index = if kind == "packed" { format!("j * {depth} + k") } else { format!("k * {columns} + j") };
            let mut batch = Kernel { group: "product", name, inputs: &inputs, result: (sum, rows * columns) }
                .with_body(&format!(
                    "k = range({depth})\nfor i in {rows}, j in {columns} {{\nOUT[i * {columns} + j] = \
                     reduce<add>(cast<{sum}>(a[i * {depth} + k]) * cast<{sum}>(b[{index}]), k)\n}}"
                ));
            batch.inputs[1].role = if kind == "packed" { Role::Weight } else { Role::Input };
            batches.push(batch);
        }
    }
    batches
}

fn shapes() -> Vec<Batch> {
    use Scalar::{F32, I8, I32, U8};
    let shape = |name: &str, inputs: &[(Scalar, usize)], result, body: &str| {
        Kernel { group: "loops", name: name.into(), inputs, result }.with_body(body)
    };
    let padded = "(0 < y + u) & (y + u < 8) & (0 < x + v) & (x + v < 10)";
    let window = |sum: Scalar, channels: &str, own: &str, other: &str| {
        format!(
            "u = range(3)\nv = range(3)\n{channels}for y in 7, x in 9, o in 130 {{\n\
             pixel = a[((y + u - 1) * 9 + x + v - 1) * {own} if {padded}]\n\
             OUT[(y * 9 + x) * 130 + o] = reduce<add>(cast<{sum}>(pixel) * cast<{sum}>(b[{other}]), {})\n}}",
            if channels.is_empty() { "u, v" } else { "u, v, k" }
        )
    };
    let convolution = |sum| window(sum, "k = range(5)\n", "5 + k", "((u * 3 + v) * 5 + k) * 130 + o");
    let depthwise = window(I32, "", "130 + o", "(u * 3 + v) * 130 + o");
    vec![
        shape("one_element", &[(F32, 1)], (F32, 1), "OUT[0] = a[0] * 3.0"),
        shape("tail", &[(F32, 70001), (F32, 70001)], (F32, 70001), "for i in 70001 { OUT[i] = a[i] * b[i] + 1.0 }"),
        shape(
            "transpose",
            &[(F32, 67 * 131)],
            (F32, 67 * 131),
            "for i in 67, j in 131 { OUT[i * 131 + j] = a[j * 67 + i] }",
        ),
        shape("strided", &[(U8, 900)], (U8, 299), "for i in 299 { OUT[i] = a[i * 2] + a[i * 3 + 1] + a[899 - i] }"),
        shape(
            "odd_strides",
            &[(Scalar::F16, 930), (Scalar::F16, 1500)],
            (F32, 13 * 21),
            "k = range(64)\nfor i in 13, j in 21 {\n\
             OUT[i * 21 + j] = reduce<add>(cast<f32>(a[i * 71 + k + 2]) * cast<f32>(b[j * 69 + k + 5]), k)\n}",
        ),
        shape(
            "broadcast",
            &[(I32, 5), (I32, 131)],
            (I32, 655),
            "for i in 5, j in 131 { OUT[i * 131 + j] = a[i] - b[j] }",
        ),
        shape("lookup", &[(U8, 300), (F32, 200)], (F32, 300), "for i in 300 { OUT[i] = b[cast<index>(a[i]) - 20] }"),
        shape(
            "permuted",
            &[(F32, 256), (U8, 8)],
            (F32, 256),
            "for i in range<vector>(8) { OUT[i * 37 % 256] = a[cast<index>(b[i])] }",
        ),
        shape(
            "nibbles",
            &[(U8, 16)],
            (Scalar::BF16, 16),
            "for i in range<vector>(16) { OUT[i] = cast<bf16>(cast<f32>(a[i] & 15)) }",
        ),
        shape(
            "registers",
            &[(I32, 64)],
            (I32, 32),
            "own = local<i32, size 1 registers>()\nfirst = for i in range<item>(32) { store(after(own, i), 0, a[i]) }\n\
             odd = for i in range<item>(32) { store(after(after(own, first), i), 0, a[i + 32], (a[i] & 1) == 1) }\n\
             for i in range<item>(32) { OUT[i] = load(after(after(own, odd), i), 0, a[i + 32] < 0) }",
        ),
        shape("in_place", &[(I32, 300)], (I32, 300), "for i in 300 { OUT[i] = OUT[i] + a[i] }"),
        shape(
            "saturate",
            &[(I32, 1000)],
            (U8, 1000),
            "for i in 1000 {\nv = max(a[i] >> 22, 0)\nOUT[i] = cast<u8>(where(255 < v, 255, v))\n}",
        ),
        shape("long_sum", &[(F32, 100003)], (F32, 1), "k = range(100003)\nOUT[0] = reduce<add>(a[k], k)"),
        shape("long_max", &[(I32, 100003)], (I32, 1), "k = range(100003)\nOUT[0] = reduce<max>(a[k], k)"),
        shape("empty_max", &[(F32, 4)], (F32, 4), "k = range(0)\nfor i in 4 { OUT[i] = reduce<max>(a[i + k], k) }"),
        shape(
            "nested",
            &[(I32, 1309)],
            (I32, 7),
            "j = range(11)\nk = range(17)\nfor i in 7 { OUT[i] = reduce<max>(reduce<add>(a[i * 187 + j * 17 + k], k), j) }",
        ),
        shape("convolution_f32", &[(F32, 315), (F32, 5850)], (F32, 8190), &convolution(F32)),
        shape("convolution_u8", &[(U8, 315), (I8, 5850)], (I32, 8190), &convolution(I32)),
        shape("depthwise_u8", &[(U8, 8190), (I8, 1170)], (I32, 8190), &depthwise),
        shape(
            "serial",
            &[(I32, 50)],
            (I32, 51),
            "for i in range<serial>(50) { OUT[i + 1] = load(after(OUT, i), i) + a[i] }",
        ),
        shape(
            "local",
            &[(I32, 96)],
            (I32, 96),
            "for i in 3 {\nrow = local<i32, size 32>(i)\nfilled = for j in 32 { row[j] = a[i * 32 + j] * 3 }\n\
             for k in 32 { OUT[i * 32 + k] = load(after(row, filled), 31 - k) }\n}",
        ),
    ]
}

/// Stores that meet, and loads beside stores.
fn meetings() -> impl Iterator<Item = Batch> {
    let case = |name: &str, size: usize, body: &str| {
        let inputs = &[(Scalar::I32, 6000), (Scalar::U8, 6000)];
        Kernel { group: "meeting", name: name.into(), inputs, result: (Scalar::I32, size) }.with_body(body)
    };
    let bin = "cast<index>(b[i])";
    let atomics = [(Scalar::F32, "f32(0.25)"), (Scalar::I64, "cast<i64>(i) << 30")].map(|(dtype, term)| {
        Kernel {
            group: "meeting",
            name: format!("atomic_{dtype}"),
            inputs: &[(Scalar::U8, 6000)],
            result: (dtype, 200),
        }
        .with_body(&format!("for i in 6000 {{ atomic.fold<add>(OUT, cast<index>(a[i]), {term}) }}"))
    });
    [
        case("total", 1, "for i in 6000 { OUT[0] = OUT[0] + a[i] }"),
        case("bins", 4, "for i in 6000 { OUT[i % 4] = OUT[i % 4] + a[i] }"),
        case("histogram", 200, &format!("for i in 6000 {{ OUT[{bin}] = OUT[{bin}] + 1 }}")),
        case(
            "rows",
            8000,
            &format!("for i in 150, j in 40 {{\nat = {bin} * 40 + j\nOUT[at] = max(OUT[at], a[i * 40 + j])\n}}"),
        ),
        case("windows", 3004, "for i in 3000, k in 5 { OUT[i + k] = OUT[i + k] - a[i] * a[k] }"),
        case("threads", 7, "for i in range<thread>(500) { OUT[i % 7] = OUT[i % 7] + a[i] }"),
        case("in_turn", 200, "for i in 100 { OUT[i] = OUT[i] + a[i]; OUT[i + 100] = OUT[i] * 3 }"),
        case("swap", 200, "for i in 100 { OUT[i] = a[i]; old = OUT[i]; OUT[i] = OUT[i + 100]; OUT[i + 100] = old }"),
    ]
    .into_iter()
    .chain(atomics)
}

/// Choices that compilers have got wrong.
fn choices() -> Vec<Batch> {
    use Scalar::{F16, F32, F64, U8, U64};
    let masks = "for i in 256 { OUT[i] = where(where(a[i] < 70, b[i] < 140, 200 < b[i]), a[i], 9) }";
    let inputs = &[(U8, 256), (U8, 256)];
    let mut batches =
        vec![Kernel { group: "choice", name: "masks".into(), inputs, result: (U8, 256) }.with_body(masks)];
    for (from, to) in [(F32, F64), (F64, F32), (F32, F32), (F16, F32)] {
        for (name, range) in [("lanes", "range<vector>(8)"), ("scalars", "range<serial>(8)")] {
            let mut body = format!("i = {range}\nx = a[i] * 0.0\nfor i {{\n");
            let tests = ["x < 0.0", "0.0 < x", "x < -0.0", "-0.0 < x"].into_iter();
            for (position, (test, zero)) in tests.flat_map(|test| [(test, "0.0"), (test, "-0.0")]).enumerate() {
                for (side, arms) in
                    [format!("{to}({zero}), cast<{to}>(x)"), format!("cast<{to}>(x), {to}({zero})")].iter().enumerate()
                {
                    let (first, bits) = (16 * position + 8 * side, to.to_int(false));
                    body += &format!("OUT[i + {first}] = cast<u64>(bitcast<{bits}>(where({test}, {arms})))\n");
                }
            }
            let name = format!("zero_{from}_{to}_{name}");
            batches.push(
                Kernel { group: "choice", name, inputs: &[(from, 8)], result: (U64, 128) }.with_body(&(body + "}")),
            );
        }
    }
    batches
}

/// Each is replayed with several values of `n`.
fn variables() -> Vec<Batch> {
    use Scalar::{F32, I32, I64, U8};
    let variable = |name: &str, input, result, counts: &[i64], body: &str| Batch {
        counts: counts.into(),
        ..Kernel { group: "variable", name: name.into(), inputs: &[input], result }.with_body(body)
    };
    let counts = [0, 1, 130, -3, 7, 256, 300];
    vec![
        variable("count", (U8, 300), (U8, 300), &counts, "for i in n { OUT[i] = OUT[i] + a[i] }"),
        variable("offset", (F32, 300), (F32, 200), &counts, "for i in 200 { OUT[i] = a[i + n] }"),
        variable("gate", (I32, 300), (I32, 300), &counts, "for i in 300 { OUT[i if i < n] = a[i] + cast<i32>(n) }"),
        variable(
            "sum",
            (F32, 900),
            (F32, 3),
            &counts,
            "k = range(n)\nfor i in 3 { OUT[i] = reduce<add>(a[i * 300 + k], k) }",
        ),
        variable(
            "wide",
            (I64, 4),
            (I64, 4),
            &[1 << 40, -(1 << 50), 5],
            "for i in 4 { OUT[i] = a[i + n] + cast<i64>(n) }",
        ),
    ]
}
