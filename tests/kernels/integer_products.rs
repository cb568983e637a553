//! Random sums of products of narrow integers: matrix products, batches of them, and convolutions.

use crate::harness::Dice;

/// A factor as `i32` at an index of a buffer, and that buffer's dtype.
fn factor(dice: &mut Dice, name: &str, index: &str) -> (&'static str, String) {
    let load = format!("{name}[{index}]");
    match dice.between(0, 7) {
        0..=2 => ("i8", format!("cast<i32>({load})")),
        3 => ("u8", format!("cast<i32>({load})")),
        4 => ("u8", format!("(cast<i32>({load}) - {})", dice.pick(&[8, 128, 200]))),
        5 => ("u8", format!("cast<i32>({load} & {})", dice.pick(&[15, 127]))),
        6 => ("u8", format!("(cast<i32>({load} >> 4) - 8)")),
        _ => ("i16", format!("cast<i32>({load})")),
    }
}

pub fn program(seed: u64) -> String {
    let mut dice = Dice::new(seed);
    let (rows, columns, taps) = (dice.pick(&[1, 1, 3, 7, 20]), dice.pick(&[5, 16, 33]), dice.pick(&[1, 1, 1, 3]));
    let depth = dice.pick(&[3, 10, 37, 64, 132]);
    let padding = if taps > 1 { format!(" if (0 < i + t) & (i + t < {})", rows + 1) } else { String::new() };
    let left =
        dice.pick(&[format!("(i + t - {}) * {depth} + k", taps / 2), format!("k * {rows} + i + t - {}", taps / 2)]);
    let right = dice.pick(&[format!("(j * {taps} + t) * {depth} + k"), format!("(k * {taps} + t) * {columns} + j")]);
    let ((a_type, a), (b_type, b)) = (factor(&mut dice, "a", &(left + &padding)), factor(&mut dice, "b", &right));
    let (a_size, b_size, size) = (rows * depth, columns * depth * taps, rows * columns);
    let (role, product) = (dice.pick(&["weight", "input"]), dice.pick(&[format!("{a} * {b}"), format!("{b} * {a}")]));
    format!(
        "input a: {a_type}[{a_size}]; {role} b: {b_type}[{b_size}]; output c: i32[{size}]
        kernel product(c: i32[{size}], a: {a_type}[{a_size}], b: {b_type}[{b_size}]) {{
          t = range({taps}); k = range({depth})
          for i in {rows}, j in {columns} {{ c[i * {columns} + j] = reduce<add>({product}, t, k) }}
        }}
        product(c, a, b)"
    )
}

/// A product of quantised factors: rows of bytes, and weights in blocks of 4 or 8 bits. Each block has a scale.
pub fn in_blocks(seed: u64) -> String {
    let mut dice = Dice::new(seed);
    let (rows, columns, blocks) = (dice.pick(&[1, 1, 2, 5, 19]), dice.pick(&[3, 17, 40]), dice.pick(&[2, 3, 5]));
    let half = dice.pick(&[8, 16, 16, 20, 32]);
    let (length, first) = (2 * half, format!("(j * {blocks} + b) * {half}"));
    let nibbles = format!("cast<i32>(where(h == 0, w[{first} + k] & 15, w[{first} + k] >> 4))");
    let (place, digit) = dice.pick(&[
        (format!("h * {half} + k"), format!("({nibbles} - 8)")),
        ("k * 2 + h".into(), format!("({nibbles} - cast<i32>(w[b] & 15))")),
        ("k * 2 + h".into(), nibbles.clone()),
        (format!("h * {half} + k"), format!("cast<i32>(bitcast<i8>(w[{first} * 2 + h * {half} + k]))")),
    ]);
    let (ours, theirs) = (format!("s[i * {blocks} + b]"), format!("cast<f32>(t[j * {blocks} + b])"));
    let term = dice.pick(&[
        format!("sum * {theirs} * {ours}"),
        format!("{ours} * {theirs} * sum"),
        format!("{theirs} * ({ours} * sum)"),
        format!("sum * {theirs}"),
        format!("sum * (sum * {ours})"),
    ]);
    let (count, role) = (dice.pick(&["n".into(), rows.to_string()]), dice.pick(&["weight", "weight", "input"]));
    let buffers = [
        format!("y: f32[{}]", rows * columns),
        format!("x: i8[{}]", rows * blocks * length),
        format!("s: f32[{}]", rows * blocks),
        format!("w: u8[{}]", columns * blocks * length),
        format!("t: f16[{}]", columns * blocks),
    ];
    let [y, x, s, w, t] = &buffers;
    format!(
        "var n in 0..={rows}; state {y}; input {x}; input {s}; {role} {w}; {role} {t}
        kernel product({}) {{
          i = range({count}); j = range({columns}); b = range({blocks}); h = range(2); k = range({half})
          sum = cast<f32>(reduce<add>(cast<i32>(x[(i * {blocks} + b) * {length} + {place}]) * {digit}, h, k))
          for i, j {{ y[i * {columns} + j] = reduce<add>({term}, b) }}
        }}
        product(y, x, s, w, t)",
        buffers.join(", ")
    )
}
