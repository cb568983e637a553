//! The formulas for `f64` functions, on the evaluator, beside the platform's own.

use uopc::lower::{Options, Stage, lower_to};
use uopc::uop::Program;
use uopc::{Device, Registry};

use crate::support::{Trial, tests};

const SPECIAL: [f64; 14] =
    [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -0.5, 5e-324, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1e22];

/// Numbers that cover an interval evenly.
fn spread(low: f64, high: f64) -> impl Iterator<Item = f64> {
    (1..2000).map(move |step| low + (high - low) * (f64::from(step) * 0.618_033_988_749_895).fract())
}

fn assert_within(ulps: u64, call: &str, reference: fn(f64, f64) -> f64, points: impl Iterator<Item = (f64, f64)>) {
    let special = SPECIAL.into_iter().flat_map(|x| SPECIAL.map(|y| (x, y)));
    let (xs, ys): (Vec<f64>, Vec<f64>) = points.chain(special).unzip();
    let all = format!("f64[{}]", xs.len());
    let text = format!(
        "input a: {all}\ninput b: {all}\noutput c: {all}\n\
         kernel apply(to: {all}, x: {all}, y: {all}) {{ for i in {} {{ to[i] = {call} }} }}\napply(c, a, b)",
        xs.len()
    );
    let target = Registry::new().target("cuda").unwrap().unwrap();
    let lowered =
        lower_to(&Program::parse("formula", &text).unwrap(), &target, &Options::default(), Stage::Guard).unwrap();
    let mut instance = Device::open("interp").unwrap().compile(&lowered).unwrap().instantiate().unwrap();
    instance.write("a", &xs).unwrap();
    instance.write("b", &ys).unwrap();
    instance.run().unwrap();
    for ((x, y), got) in xs.into_iter().zip(ys).zip(instance.read::<f64>("c").unwrap()) {
        let want = reference(x, y);
        let is_close = if want.is_nan() { got.is_nan() } else { got.to_bits().abs_diff(want.to_bits()) <= ulps };
        assert!(is_close, "{call} at {x:e}, {y:e} is {got:e}, not {want:e}");
    }
}

fn exp2() {
    assert_within(2, "exp2(x[i])", |x, _| x.exp2(), spread(-1080.0, 1030.0).map(|x| (x, 0.0)));
}

fn log2() {
    let points = spread(-1074.0, 1024.0).map(f64::exp2).chain(spread(0.7, 1.5));
    assert_within(1, "log2(x[i])", |x, _| x.log2(), points.map(|x| (x, 0.0)));
}

fn sin() {
    let near_zeros = (1..500).map(|turns| f64::from(turns) * std::f64::consts::PI);
    let points = spread(-40.0, 1023.0).map(f64::exp2).chain(spread(-10.0, 10.0)).chain(near_zeros);
    assert_within(3, "sin(x[i])", |x, _| x.sin(), points.map(|x| (x, 0.0)));
}

fn pow() {
    let huge = spread(0.6, 1.6).zip(spread(-1000.0, 900.0).skip(7)).map(|(x, power)| (x, power / x.log2()));
    let whole = spread(-9.0, 9.0).zip((-20..20).map(f64::from).cycle());
    assert_within(4, "pow(x[i], y[i])", f64::powf, huge.chain(whole));
}

pub fn trials() -> Vec<Trial> {
    tests![exp2, log2, sin, pow]
}
