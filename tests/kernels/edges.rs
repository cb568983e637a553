//! Loops whose first and last vectors are masked: tails, padding and variable lengths.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Stage};
use uopc::uop::{Op, Program};

use crate::harness::{Case, Dice, parse, routes, seeds};

const BODIES: [&str; 8] = [
    "for r in ROWS, i in COUNT { y[r * WIDTH + i] = x[r * WIDTH + i] + x[i] }",
    "for r in ROWS, i in COUNT { y[r * WIDTH + i] = y[r * WIDTH + i] + x[r * WIDTH + WIDTH - 1 - i] }",
    "k = range(COUNT); for r in ROWS { y[r] = reduce<max>(x[r * WIDTH + k], k) }",
    "k = range(COUNT); for r in ROWS { y[r] = cast<TYPE>(reduce<add>(cast<SUM>(x[r * WIDTH + k]), k)) }",
    "for r in ROWS, i in COUNT { y[r * WIDTH + i] = x[r * WIDTH + i - 3 if (2 < i) & (i < WIDTH - 2)] }",
    "t = range(3); for r in ROWS, i in COUNT {
       y[r * WIDTH + i] = reduce<max>(where((0 < i + t) & (i + t < WIDTH + 1), x[r * WIDTH + i + t - 1], 1), t) }",
    "for r in ROWS, i in COUNT { y[r * WIDTH + i] = x[r * WIDTH + i % 2 * (WIDTH // 2) + i // 2] }",
    "for r in ROWS, i in COUNT { y[r * WIDTH + i] = x[r * WIDTH + cast<index>(at[i]) if at[i] < WIDTH] }",
];

fn text(body: &str, dtype: &str, width: i64, count: &str) -> String {
    let (rows, body) = (9000 / width + 1, body.replace("COUNT", count));
    let [size, rows, width] = [rows * width, rows, width].map(|number| number.to_string());
    let buffers =
        format!("var n: index in 0..=WIDTH\nstate y: TYPE[{size}]\ninput x: TYPE[{size}]\ninput at: i32[WIDTH]");
    let kernel = format!("kernel whole(y: TYPE[{size}], x: TYPE[{size}], at: i32[WIDTH]) {{\n{body}\n}}");
    let all = format!("{buffers}\n{kernel}\nwhole(y, x, at)");
    all.replace("ROWS", &rows)
        .replace("WIDTH", &width)
        .replace("TYPE", dtype)
        .replace("SUM", if dtype == "i64" { dtype } else { "f32" })
}

#[test]
fn every_point_of_a_partitioned_loop_runs_once() {
    for seed in seeds(0..48) {
        let (mut dice, body) = (Dice::new(seed), BODIES[seed as usize % BODIES.len()]);
        let (dtype, width) = (dice.pick(&["f32", "f16", "bf16", "u8", "i64"]), dice.between(5, 150));
        let case = Case::new(&text(body, dtype, width, dice.pick(&["WIDTH", "WIDTH", "n"])), seed);
        case.check_with_text(&cpu::variant(dice.pick(&["avx2", "avx512", "neon"])).unwrap(), Stage::Guard);
        for (device, target, _) in routes().into_iter().filter(|route| route.2 > 100 || seed % 3 == 0) {
            case.check_on(device, &target, Stage::Source);
        }
    }
}

fn lowered(text: &str, stage: Stage) -> Program {
    lower::lower_to(&parse(text), &cpu::variant("avx2").unwrap(), &Options::default(), stage).unwrap()
}

#[test]
fn rows_of_a_fixed_length_need_no_masked_access() {
    for body in &BODIES[2..5] {
        let program = lowered(&text(body, "f16", 85, "WIDTH"), Stage::Vectorise);
        let graph = program.graph();
        let accesses = graph
            .postorder(program.root())
            .into_iter()
            .filter(|&id| graph.op(id) == Op::Load || graph.op(id) == Op::Store);
        assert!(accesses.filter_map(|id| graph.gate(id)).all(|gate| !graph.dtype(gate).is_vector()), "{program}");
    }
}

#[test]
fn a_scan_of_eight_lanes_takes_three_shuffles() {
    let body = "j = range(i + 1); for r in ROWS, i { y[r * WIDTH + i] = reduce<add>(x[r * WIDTH + j], j) }";
    let program = lowered(&text(&format!("i = range(WIDTH); {body}"), "f32", 32, ""), Stage::Vectorise);
    let graph = program.graph();
    let last = graph.postorder(program.root()).into_iter().rfind(|&id| graph.op(id) == Op::Store).unwrap();
    let own = graph.postorder_where(last, |id| !graph.op(id).is_memory());
    assert_eq!(own.into_iter().filter(|&id| graph.op(id) == Op::Pick).count(), 3, "{program}");
}
