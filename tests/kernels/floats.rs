//! No freedom spoils what the plain reading gets right. Each element is held against the evaluator, on data that rounds.

use uopc::lower::{self, Options, Stage, Target};
use uopc::uop::{Op, Program};

use crate::harness::{Dice, count, first_result, parse, routes, seeds, targets};

/// A program, and how far an element may be from the evaluator's, as a share of it.
struct Drawn {
    text: String,
    error: f64,
}

/// Fills `x`, `g` and `b` with positive numbers that use every digit.
fn prelude(size: i64, columns: i64, most: i64, results: i64) -> String {
    let fill = |name: &str, size: i64, salt: i64| {
        format!(
            "temp {name}: f32[{size}]
             kernel fill_{name}(to: f32[{size}], from: f32[{size}]) {{
               for i in {size} {{ to[i] = sqrt(cast<f32>((i * 7919 + {salt}) % 1009 + 2) + from[i] * 0.25) }}
             }}
             input {name}_noise: f32[{size}]
             fill_{name}({name}, {name}_noise)\n"
        )
    };
    format!("output out: f32[{results}]\nvar n in 0..={most}\n")
        + &fill("x", size, 1)
        + &fill("g", columns, 5)
        + &fill("b", columns, 9)
}

/// A value less its own maximum, each computed in a kernel of its own.
fn recomputed(dice: &mut Dice) -> Drawn {
    let (rows, columns) = (dice.between(1, 9), dice.pick(&[1, 2, 4, 8, 16, 17, 64, 300]));
    let (size, scale) = (rows * columns, dice.pick(&["0.37", "-1.7e3", "3.1e9", "7.7e20"]));
    let value = dice.pick(&[
        "X * S",
        "X * G * S",
        "X * G + B",
        "X * G - B * S",
        "X * recip(G)",
        "X * recip(R) + B",
        "-(X * G)",
    ]);
    let value = [
        ("X", format!("x[i * {columns} + j]")),
        ("G", "g[j]".into()),
        ("B", "b[j]".into()),
        ("R", "x[i]".into()),
        ("S", scale.into()),
    ]
    .iter()
    .fold(value.to_string(), |value, (name, text)| value.replace(name, text));
    let result =
        dice.pick(&["where(0.0 < gap, nan, where(gap == 0.0, f32(1.0), 0.0))", "cast<f32>(exp2(gap * 1.44) == 1.0)"]);
    let params = format!("x: f32[{size}], g: f32[{columns}], b: f32[{columns}]");
    let text = format!(
        "temp top: f32[{rows}]
         kernel greatest(top: f32[{rows}], {params}) {{
           j = range({columns})
           for i in {rows} {{ top[i] = reduce<max>({value}, j) }}
         }}
         kernel gaps(out: f32[{size}], top: f32[{rows}], {params}) {{
           for i in {rows}, j in {columns} {{ gap = ({value}) - top[i]; out[i * {columns} + j] = {result} }}
         }}
         greatest(top, x, g, b); gaps(out, top, x, g, b)"
    );
    Drawn { text: prelude(size, columns, 0, size) + &text, error: 0.0 }
}

/// A sum along either axis, or along two, of any length down to none.
fn long_sum(dice: &mut Dice) -> Drawn {
    let (length, results) = (dice.pick(&[0, 1, 255, 1031, 20_000, 30_011]), dice.pick(&[1, 3, 16]));
    let (count, size) = (if dice.one_in(3) { "n".into() } else { length.to_string() }, (length * results).max(1));
    let element = dice.pick(&[
        format!("x[k * {results} + i]"),
        format!("x[i * {length} + k]"),
        "(x[i] + cast<f32>(k % 2))".into(),
    ]);
    let term = dice.pick(&["E", "E * g[i]", "E * E"]).replace('E', &element);
    let statement = dice.pick(&[
        "for i in RESULTS { out[i] = reduce<add>(TERM, k) }",
        "m = range(2); for i in RESULTS { out[i] = reduce<add>(TERM + b[m], k, m) }",
        "for i in RESULTS { out[i] = reduce<add>(TERM, k) * recip(cast<f32>(COUNT) + 1.0) }",
    ]);
    let statement = statement.replace("RESULTS", &results.to_string()).replace("TERM", &term).replace("COUNT", &count);
    let text = format!(
        "kernel sum(out: f32[{results}], x: f32[{size}], g: f32[16], b: f32[16]) {{ k = range({count}); {statement} }}
         sum(out, x, g, b)"
    );
    // A block of 1,024 equal terms can lose this much; one accumulator for 30,000 loses thirty times more.
    Drawn { text: prelude(size, 16, length, results) + &text, error: 1024.0 / 2f64.powi(26) }
}

/// Whole numbers that accumulate where points meet.
fn meeting(dice: &mut Dice) -> Drawn {
    let (rows, columns) = (dice.pick(&[0, 1, 5, 300]), dice.pick(&[1, 7, 32]));
    let index =
        dice.pick(&["0", "j", "i % 3", "i + j", "(i // 4) * 32 + j", "cast<index>(x[i]) % 5 * 32 + j", "i * 32 + j"]);
    let update = dice.pick(&["P + V", "V + P", "P - V", "max(P, V)", "(P + V) + 1.0"]);
    let update = update.replace('P', "out[at]").replace('V', "trunc(x[i] + g[j])");
    let (gate, count) = (dice.pick(&["", " if j != 1", " if x[i] < 20.0"]), dice.pick(&["n".into(), rows.to_string()]));
    let text = format!(
        "kernel clear(out: f32[400]) {{ for i in 400 {{ out[i] = 2.0 }} }}
         kernel update(out: f32[400], x: f32[300], g: f32[32]) {{
           for i in {count}, j in {columns} {{ at = {index}; out[at{gate}] = {update} }}
         }}
         clear(out); update(out, x, g)"
    );
    Drawn { text: prelude(300, 32, rows, 400) + &text, error: 0.0 }
}

fn check(seed: u64, target: &Target, stage: Stage, device: &str) {
    let mut dice = Dice::new(seed);
    let Drawn { text, error } =
        dice.pick(&[recomputed, recomputed, long_sum, meeting].map(|draw| draw as fn(&mut Dice) -> Drawn))(&mut dice);
    let (program, options) = (parse(&text), Options::default().with_parallel(false).with_fuse(!dice.one_in(3)));
    let lowered = lower::lower_to(&program, target, &options, stage).unwrap();
    let (got, want) = (first_result(&lowered, device, seed), first_result(&program, "interp", seed));
    for (position, (got, want)) in got.into_iter().zip(want).enumerate() {
        let name = target.name();
        assert!(
            (got - want).abs() <= error * want.abs(),
            "seed {seed}, {name}: element {position} is {got}, not {want}\n{text}"
        );
    }
}

#[test]
fn drawn_programs_keep_each_element_on_every_target() {
    let targets = targets();
    seeds(0..200).for_each(|seed| check(seed, &targets[seed as usize % targets.len()], Stage::Guard, "interp"));
}

#[test]
fn drawn_programs_keep_each_element_in_machine_code() {
    for (device, target, cases) in routes() {
        seeds(0..cases / 2).for_each(|seed| check(seed, &target, Stage::Source, device));
    }
    // C has vectors of 16, 32 and 64 bytes on any host.
    let targets = targets();
    seeds(100..124).for_each(|seed| check(seed, &targets[seed as usize % 4], Stage::Source, "cc"));
}

#[test]
fn a_long_sum_down_columns_stays_near_the_true_one() {
    let program = parse(
        "output out: f32[16]
         kernel sum(out: f32[16]) {
           k = range(3000000)
           for i in 16 { out[i] = reduce<add>(cast<f32>((k + i) % 2) + 0.1, k) }
         }
         sum(out)",
    );
    for (device, ..) in routes() {
        let sums = first_result(&program, device, 0);
        assert!(sums.iter().all(|sum| (sum / 1.8e6 - 1.0).abs() < 1e-5), "{device}: {sums:?}");
    }
}

#[test]
fn only_a_product_that_nothing_else_reads_is_contracted() {
    let multiply_adds = |value: &str| {
        let text = format!(
            "input x: f32[4]; input y: f32[4]; output out: f32[1]
             kernel k(out: f32[1], x: f32[4], y: f32[4]) {{ p = x[0] * y[0]; out[0] = {value} }}
             k(out, x, y)"
        );
        let lowered: Program =
            lower::lower_to(&parse(&text), &targets()[0], &Options::default(), Stage::Guard).unwrap();
        count(&lowered, Op::Fma)
    };
    assert_eq!(multiply_adds("p + y[1]"), 1);
    assert_eq!(multiply_adds("(p + y[1]) / (p - y[2])"), 2);
    assert_eq!(multiply_adds("max(p + y[1], p)"), 0);
    assert_eq!(multiply_adds("p - x[1] * x[2]"), 0);
}
