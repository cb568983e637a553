//! `f32` products reach the matrix units only when the user allows it, and then with their factors rounded to nearest.

use uopc::lower::{Options, Stage, Target, Tuning, listing, lower_to};
use uopc::uop::Program;
use uopc::{CompileOptions, Compiled, Device};

use crate::assembler::assemble;
use crate::card::on_card;
use crate::schedules::target;
use crate::support::{Trial, program, test, test_with};

const SIDE: usize = 40;
const DEPTH: usize = 1000;

fn product(side: usize) -> Program {
    let (factor, result) = (format!("f32[{}]", side * DEPTH), format!("f32[{}]", side * side));
    let text = format!(
        "input a: {factor}\ninput b: {factor}\noutput c: {result}
        kernel product(c: {result}, a: {factor}, b: {factor}) {{ for i in {side}, j in {side} {{
          k = range({DEPTH})
          c[i * {side} + j] = reduce<add>(a[i * {DEPTH} + k] * b[k * {side} + j], k) }} }}
        product(c, a, b)"
    );
    Program::parse("product", &text).unwrap()
}

/// A product this small is faster without matrix units, so its schedule is given.
fn options(target: &Target, allows_tf32: bool) -> Options {
    let key = uopc::lower::schedules(&product(SIDE), target, &Options::default()).unwrap()[0].key;
    let mut tuning = Tuning::default();
    tuning.insert(
        target.name(),
        key,
        "group p0 matrix 64 64 32 4 2; group p3 share 128 1 1; group p4 share 128 1 1".parse().unwrap(),
        "",
    );
    Options::default().with_tf32(allows_tf32).with_tuning(tuning)
}

/// Every sum has one term, so it shows exactly what became of a factor.
fn assert_factors_become(compiled: &Compiled, rounded: fn(f32) -> f32) {
    let special = [f32::from_bits(u32::MAX >> 1), f32::INFINITY];
    let mut a: Vec<f32> = (0..SIDE * DEPTH).map(|at| (at as f32 * 0.37).sin()).collect();
    (a[0], a[DEPTH]) = special.into();
    let picked = |column: usize| column * 25;
    let b: Vec<f32> = (0..DEPTH * SIDE).map(|at| f32::from(at / SIDE == picked(at % SIDE))).collect();
    let mut instance = compiled.instantiate().unwrap();
    instance.write("a", &a).unwrap();
    instance.write("b", &b).unwrap();
    instance.run().unwrap();
    let got = instance.read::<f32>("c").unwrap();
    assert!(got[0].is_nan() && got[SIDE] == f32::INFINITY);
    for (at, &got) in got.iter().enumerate().skip(2 * SIDE) {
        assert_eq!(got, rounded(a[at / SIDE * DEPTH + picked(at % SIDE)]), "at {at}");
    }
}

fn to_eleven_digits(value: f32) -> f32 {
    let unit = (f64::from(value).abs().log2().floor() - 10.0).exp2();
    ((f64::from(value) / unit).round() * unit) as f32
}

fn on_the_evaluator() {
    let target = target("cuda");
    for (allows_tf32, rounded) in [(true, to_eleven_digits as fn(f32) -> f32), (false, |value| value)] {
        let lowered = lower_to(&product(SIDE), &target, &options(&target, allows_tf32), Stage::Guard).unwrap();
        assert_factors_become(&Device::open("interp").unwrap().compile(&lowered).unwrap(), rounded);
    }
}

fn the_heuristic_asks_first() {
    let (large, target) = (product(2048), target("cuda"));
    for allows_tf32 in [true, false] {
        let schedule = listing(&large, &target, &Options::default().with_tf32(allows_tf32), Stage::Schedule).unwrap();
        assert!(schedule.contains(" matrix ") && schedule.contains(" split;") != allows_tf32);
    }
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        test("tf32::on_the_evaluator", on_the_evaluator),
        test("tf32::the_heuristic_asks_first", the_heuristic_asks_first),
    ];
    for (device, architecture) in [("cuda:sm_80", "sm_80"), ("cuda:sm_90a", "sm_90a")] {
        trials.push(test_with(format!("tf32::assembles for {architecture}"), program(&["ptxas"]), move |ptxas| {
            assert!(
                assemble(&ptxas, &product(SIDE), architecture, &options(&target(device), true)).contains(".tf32.tf32")
            );
        }));
        trials.push(on_card(format!("tf32 on {device}"), device, |opened| {
            let mut compile = CompileOptions::default();
            compile.lower = options(opened.target().unwrap(), true);
            assert_factors_become(&opened.compile_with(&product(SIDE), &compile).unwrap(), to_eleven_digits);
        }));
    }
    trials
}
