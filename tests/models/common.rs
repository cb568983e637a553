//! What every model is asked.

// Each backend's tests use a part of this.
#![allow(dead_code)]

use std::sync::Arc;
use std::time::Duration;

use uopc::conform::Suite;
use uopc::frontend::{Inputs, compare};
use uopc::lower::{Stage, listing};
use uopc::models::{Panel, registry};
use uopc::uop::{DType, Program};
use uopc::{CompileOptions, Device, ErrorKind, Instance};

use crate::support::{Need, Trial, test_with};

/// A queue that is held never gets anywhere, so any time-out does.
pub const SHORT: Duration = Duration::from_millis(30);

/// Two launches that may overlap, one that needs both, and copies from, within and to the device.
pub const SUMS: &str = "\
var n in 0..=64
input x: i32[64] on \"cpu\"
output y: i32[64] on \"cpu\"
temp inside: i32[64]
temp doubled: i32[64]
temp negated: i32[64]
temp kept: i32[64]
state total: i32[64]
kernel double(to: i32[64], from: i32[64]) { for i in 64 { to[i] = from[i] * 2 } }
kernel negate(to: i32[64], from: i32[64]) { for i in 64 { to[i] = -from[i] } }
kernel accumulate(to: i32[64], a: i32[64], b: i32[64]) { for i in n { to[i] = to[i] + a[i] + b[i] } }
copy(inside, x)
double(doubled, inside)
negate(negated, inside)
accumulate(total, doubled, negated)
copy(kept, total)
copy(y, kept)
";

/// One launch, and nothing that makes the host wait. Each replay adds `n` to `total`.
pub const COUNTER: &str = "\
var n in 0..=1000
state total: i32[4]
kernel count(to: i32[4]) { for i in 4 { to[i] = to[i] + cast<i32>(n) } }
count(total)
";

/// A model under a panel of its own, with these settings.
pub fn open(name: &str, seed: u64, settings: &[(&str, u64)]) -> (Device, Arc<Panel>) {
    let panel = Arc::new(Panel::new(seed));
    settings.iter().for_each(|&(name, value)| panel.set(name, value));
    (registry(&panel).open(name).unwrap(), panel)
}

/// An instance whose calls are not fused, with `n` at 1 if there is one.
pub fn instance(device: &Device, text: &str) -> Instance {
    let mut options = CompileOptions::default();
    options.lower = options.lower.with_fuse(false);
    let program = Program::parse("test", text).unwrap();
    let mut instance = device.compile_with(&program, &options).unwrap().instantiate().unwrap();
    if program.vars().count() > 0 {
        instance.set_var("n", 1).unwrap();
    }
    instance
}

/// Replays [`SUMS`] with another count each time, some of them 0, without waiting in between.
pub fn sums_are_right(device: &Device, replays: i32) -> bool {
    let (mut instance, x) = (instance(device, SUMS), (1..=64).collect::<Vec<i32>>());
    instance.write("x", &x).unwrap();
    let counts = (1..=replays).map(|replay| replay * 16 % 80);
    for count in counts.clone() {
        instance.set_var("n", count.into()).unwrap();
        instance.submit().unwrap();
    }
    let expected: Vec<i32> = x.iter().map(|&x| x * counts.clone().filter(|&count| x <= count).count() as i32).collect();
    instance.read::<i32>("y").unwrap() == expected
}

pub fn assert_conforms(device: &Device, filter: &str) {
    let report = Suite::new().with_filter(filter).run(device);
    assert!(report.conforms() && report.unsupported() == 0, "{report}");
}

/// Runs a program on random inputs, here and on the evaluator.
pub fn assert_agrees_with_evaluator(device: &Device, text: &str) {
    let program = Program::parse("test", text).unwrap();
    let [tested, reference] = [device, &Device::open("interp").unwrap()].map(|on| on.compile(&program).unwrap());
    let verdicts = compare(&program, &tested, &reference, &Inputs::default().with_random(1)).unwrap();
    assert!(!verdicts.is_empty() && verdicts.iter().all(|verdict| verdict.passed()), "{verdicts:?}");
}

pub fn is_full() -> bool {
    std::env::var_os("FULL").is_some_and(|value| value == "1")
}

/// Programs of `tests/cuda/kernels` whose schedules use a matrix unit for `f16`, and for `bf16` if it has that.
pub fn matrix_kernels(has_bf16: bool) -> Vec<&'static str> {
    let mut names = vec!["product_f16", "convolution_f16", "attention_causal"];
    if is_full() {
        names.extend(["product_odd", "product_f16_staged", "packed_weights", "attention_masked"]);
        names.extend(["product_bf16", "attention_grouped"].into_iter().filter(|_| has_bf16));
    }
    names
}

/// One of those has the instruction in its source, and agrees with the evaluator.
pub fn assert_multiplies_with(device: &Device, name: &str, instruction: &str) -> Program {
    let text =
        std::fs::read_to_string(format!("{}/tests/cuda/kernels/{name}.uop", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let program = Program::parse(name, &text).unwrap();
    let source = listing(&program, device.target().unwrap(), &Default::default(), Stage::Source).unwrap();
    assert!(source.contains(instruction));
    assert_agrees_with_evaluator(device, &text);
    program
}

/// The times of a profile of [`SUMS`] follow its launches, and are all on one clock.
pub fn assert_profile_is_in_order(device: &Device) {
    let mut options = CompileOptions::default();
    (options.profile, options.lower) = (true, options.lower.with_fuse(false));
    let mut instance =
        device.compile_with(&Program::parse("sums", SUMS).unwrap(), &options).unwrap().instantiate().unwrap();
    instance.write("x", &[1; 64]).and_then(|()| instance.set_var("n", 64)).and_then(|()| instance.run()).unwrap();
    let profile = instance.profile().unwrap();
    let event = |name: &str| profile.events().iter().find(|event| event.name.contains(name)).unwrap();
    let [first, second] = ["double", "accumulate"].map(event);
    assert_eq!(profile.events().len(), 6);
    assert!(!first.duration.is_zero() && first.start < second.start, "{:?}", profile.events());
    assert!(profile.events().iter().all(|event| (event.start + event.duration).as_secs() < 600));
}

/// Fails each call that [`SUMS`] makes of these functions in turn. The error names the function, unless the library has
/// tried again, and the device works afterwards.
pub fn assert_each_call_may_fail(name: &str, functions: &[&str]) {
    let program = Program::parse("sums", SUMS).unwrap();
    let attempt = |device: &Device| {
        let mut instance = device.compile(&program)?.instantiate()?;
        instance.set_var("n", 1).and_then(|()| instance.write("x", &[1; 64])).and_then(|()| instance.run())
    };
    let (device, clean) = open(name, 0, &[]);
    attempt(&device).unwrap();
    for function in functions {
        let fails = |&after: &u64| {
            let (device, panel) = open(name, 0, &[]);
            panel.fail_call(function, after);
            let Err(error) = attempt(&device) else { return false };
            assert!(error.to_string().contains(function), "{function}: {error}");
            attempt(&device).unwrap();
            true
        };
        assert!((0..clean.counted(function)).filter(fails).count() > 0, "{function}");
    }
}

/// The device may still be copying from one buffer of the host, and to another, when both are replaced and dropped.
fn buffers_of_the_host_change_in_flight(name: &str) {
    let (device, host) = (open(name, 2, &[]).0, Device::open("cpu").unwrap());
    let mut instance = instance(&device, SUMS);
    instance.set_var("n", 64).unwrap();
    let submit = |step: i32| {
        let [x, y] = [(); 2].map(|()| host.allocate(DType::I32, 64).unwrap());
        x.write(&[step; 64]).unwrap();
        instance.bind("x", &x).and_then(|()| instance.bind("y", &y)).and_then(|()| instance.submit()).unwrap();
        y
    };
    for (y, step) in (1..=9).map(submit).collect::<Vec<_>>().into_iter().zip(1..) {
        assert_eq!(y.read::<i32>().unwrap(), [step * (step + 1) / 2; 64]);
    }
}

fn any_order_of_queues_gives_the_same(name: &str) {
    (0..8).for_each(|seed| assert!(sums_are_right(&open(name, seed, &[]).0, 7), "seed {seed}"));
}

fn a_hung_queue_times_out_and_may_go_on(name: &str) {
    let (device, panel) = open(name, 0, &[]);
    let mut instance = instance(&device, COUNTER);
    instance.run().unwrap();
    panel.hold(true);
    instance.set_timeout(SHORT);
    let error = instance.run().unwrap_err();
    panel.hold(false);
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    assert!(error.to_string().contains(&format!("queue {name}/compute stopped at")), "{error}");
    assert!(error.to_string().contains("count"), "{error}");
    instance.set_timeout(Duration::from_secs(60));
    assert_eq!(instance.read::<i32>("total").unwrap(), [2; 4]);
}

fn the_queue_cases_conform(name: &str) {
    assert_conforms(&open(name, 1, &[]).0, "queue/");
}

/// A trial for each of these functions, if the tools are there.
pub fn needing(group: &str, tools: &Need<()>, tests: &[(&str, fn())]) -> Vec<Trial> {
    tests.iter().map(|&(name, test)| test_with(format!("{group}::{name}"), tools.clone(), move |()| test())).collect()
}

/// Functions with their names, for [`needing`].
#[allow(unused_macros)]
macro_rules! named {
    ($($function:ident),* $(,)?) => { [$((stringify!($function), $function as _)),*] };
}

#[allow(unused_imports)]
pub(crate) use named;

/// The trials that are the same for every model.
pub fn trials(backend: &'static str, tools: &Need<()>) -> Vec<Trial> {
    type Test = (&'static str, fn(&str));
    let tests: [Test; 4] = named![
        buffers_of_the_host_change_in_flight,
        any_order_of_queues_gives_the_same,
        a_hung_queue_times_out_and_may_go_on,
        the_queue_cases_conform
    ];
    let trial = |(name, test): Test| {
        test_with(format!("{backend}::{name}"), tools.clone(), move |()| test(&format!("{backend}:model")))
    };
    tests.map(trial).into()
}
