//! Quantised kernels are right, and take no more instructions than they should. The count is exact, not a timing.

use uopc::uop::Program;

use crate::support::Trial;
use crate::{agrees, with_tools};

/// `out`, `a` and `b` have these types, and `value` is clamped to a byte at each point of the loops.
fn program([out, a, b]: [String; 3], ranges: &str, loops: &str, value: &str) -> String {
    format!(
        "output out: {out}\ninput a: {a}\ninput b: {b}\nkernel k(out: {out}, a: {a}, b: {b}) {{\n{ranges}\n\
         for i in {loops} {{\nv = max({value}, 0)\nout[i * {} + j] = cast<u8>(where(255 < v, 255, v))\n}}\n}}\nk(out, a, b)",
        loops.rsplit(' ').next().unwrap()
    )
}

/// At most 120,000 instructions for every 128^3 products, with the width rounded up to whole vectors.
fn product(layout: &str, weights: &str, [rows, columns, depth]: [u64; 3]) -> (String, String, u64) {
    let a = if layout == "tn" { format!("k * {rows} + i") } else { format!("i * {depth} + k") };
    let b = if layout == "nt" { format!("j * {depth} + k") } else { format!("k * {columns} + j") };
    let types =
        [format!("u8[{rows}, {columns}]"), format!("u8[{rows}, {depth}]"), format!("{weights}[{depth}, {columns}]")];
    let sum = format!("reduce<add>(cast<i32>(a[{a}]) * cast<i32>(b[{b}]), k) >> 13");
    let text = program(types, &format!("k = range({depth})"), &format!("{rows}, j in {columns}"), &sum);
    let bound = (120_000 * rows * depth * columns.next_multiple_of(128)) >> 21;
    (format!("{layout}_{weights}_{rows}x{columns}x{depth}"), text, bound)
}

fn scaled_sum(size: u64) -> (String, String, u64) {
    let value = "(cast<i32>(a[j]) * 2300 - cast<i32>(b[j]) * 900) >> 11";
    let text = program([(); 3].map(|()| format!("u8[{size}]")), "", &format!("1, j in {size}"), value);
    (format!("scaled_sum_{size}"), text, 200 + size.div_ceil(128) * 30)
}

fn depthwise(channels: u64) -> (String, String, u64) {
    let pixel = format!(
        "a[(i + u * 9 + w - 10) * {channels} + j if (0 < i // 9 + u) & (i // 9 + u < 10) & (0 < i % 9 + w) & (i % 9 + w < 10)]"
    );
    let value = format!("reduce<add>(cast<i32>({pixel}) * cast<i32>(b[(u * 3 + w) * {channels} + j]), u, w) >> 8");
    let types = [format!("u8[81, {channels}]"), format!("u8[81, {channels}]"), format!("i8[9, {channels}]")];
    let text = program(types, "u = range(3)\nw = range(3)", &format!("81, j in {channels}"), &value);
    (format!("depthwise_{channels}"), text, 81 * channels.div_ceil(128) * 150)
}

pub fn all() -> Vec<Trial> {
    let cases = [
        product("nn", "u8", [64, 64, 64]),
        product("nn", "u8", [65, 127, 65]),
        product("nn", "i8", [67, 129, 70]),
        product("nt", "u8", [65, 127, 65]),
        product("tn", "u8", [65, 127, 65]),
        scaled_sum(10_007),
        depthwise(96),
        depthwise(256),
    ];
    let trial = |(name, text, bound): (String, String, u64)| {
        with_tools(&format!("counts::{name}"), move |device| {
            let instructions =
                agrees(&device, &Program::parse("case", &text).unwrap()).counters().unwrap()["instructions"];
            assert!((1..=bound).contains(&instructions), "{instructions} instructions, and the bound is {bound}");
        })
    };
    cases.map(trial).into()
}
