//! Products of `f32` in `bf16` parts are as right as plain ones, on ill-scaled and special values too.

use uopc::lower::{Options, Stage, listing, lower_to};
use uopc::{CompileOptions, Compiled};

use crate::card::on_card;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, test};
use crate::waits::{product, with_plan};

const SIDE: usize = 24;
const DEPTH: usize = 136;
const PLANS: [&str; 2] = ["matrix 64 64 64 2 1 split", "matrix 128 64 64 3 2 split"];

/// Each with a name, and what becomes of a value from -1 to 1 at a position of either factor.
type Scaling = (&'static str, [fn(usize, f32) -> f32; 2]);

const SCALINGS: [Scaling; 7] = [
    ("plain", [|_, x| x; 2]),
    ("positive", [|_, x| x.abs(); 2]),
    ("wild", [|at, x| x * 2f32.powi((at * at % 61) as i32 - 30); 2]),
    ("diagonal", [|_, x| x, |at, x| if at / DEPTH == at % DEPTH { x } else { 0.0 }]),
    ("subnormal", [|_, x| x * 1e-41, |_, x| x * 1e20]),
    ("huge", [|_, x| x * 1e37, |_, x| x * 1e-3]),
    (
        "special",
        [|at, x| *[f32::INFINITY, f32::NAN].get(at / DEPTH).filter(|_| at % DEPTH == 5).unwrap_or(&x), |_, x| x],
    ),
];

fn assert_accurate(compiled: &Compiled) {
    let mut instance = compiled.instantiate().unwrap();
    for (name, scalings) in SCALINGS {
        let factor = |side: usize| {
            let value = |at: usize| scalings[side](at, ((at * at + side) as f64 * 0.37).sin() as f32);
            (0..SIDE * DEPTH).map(value).collect::<Vec<f32>>()
        };
        let (a, b) = (factor(0), factor(1));
        instance.write("a", &a).unwrap();
        instance.write("b", &b).unwrap();
        instance.run().unwrap();
        let (mut error, mut plain_error) = (0.0, 0.0);
        for (at, got) in instance.read::<f32>("c").unwrap().into_iter().enumerate() {
            let pairs = || a[at / SIDE * DEPTH..].iter().zip(&b[at % SIDE * DEPTH..]).take(DEPTH);
            let exact: f64 = pairs().map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            let plain: f32 = pairs().map(|(a, b)| a * b).sum();
            if exact.is_finite() {
                error += (f64::from(got) - exact).powi(2);
                plain_error += (f64::from(plain) - exact).powi(2);
            } else {
                assert!(got == plain || (got.is_nan() && plain.is_nan()), "{name}: {got} for {plain} at {at}");
            }
        }
        assert!(error.sqrt() <= 2.0 * plain_error.sqrt(), "{name}: {error} against {plain_error}");
    }
}

pub fn trials() -> Vec<Trial> {
    let program = || product("f32", [SIDE, SIDE, DEPTH].map(|size| size as u64), false);
    let mut trials = vec![
        test("split::on_the_evaluator", move || {
            let (program, target) = (program(), target("cuda:sm_90a"));
            let options = with_plan(&program, &target, PLANS[0]);
            assert_accurate(&evaluated(&lower_to(&program, &target, &options, Stage::Select).unwrap()));
        }),
        test("split::is_taken_only_where_it_is_faster", || {
            for (device, side, splits) in [("sm_90a", 2048, true), ("sm_90a", 64, false), ("sm_80", 2048, false)] {
                let (program, target) = (product("f32", [side; 3], true), target(&format!("cuda:{device}")));
                let schedule = listing(&program, &target, &Options::default(), Stage::Schedule).unwrap();
                assert_eq!(schedule.contains(" split;"), splits, "{device}, {side}");
            }
        }),
    ];
    trials.extend(PLANS.map(|plan| {
        on_card(plan.to_owned(), "cuda:sm_90a", move |card| {
            let mut options = CompileOptions::default();
            options.lower = with_plan(&program(), card.target().unwrap(), plan);
            assert_accurate(&card.compile_with(&program(), &options).unwrap());
        })
    }));
    trials
}
