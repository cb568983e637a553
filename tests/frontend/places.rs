//! Errors point at the user's line, from reading a program to compiling it.

use std::error::Error as _;
use std::panic::{RefUnwindSafe, UnwindSafe};

use uopc::backends::cpu::{self, Cpu};
use uopc::frontend::{Builder, Capture};
use uopc::lower::{self, Options, Stage, Tuning};
use uopc::rewrite::PatternMatcher;
use uopc::uop::{DType, Graph, Program};
use uopc::{CompileOptions, Device, Error, Registry};

const CHAIN: &str = "\
input x: f32[8]
output y: f32[8]
output z: f32[8]
temp t: f32[8]
kernel other(to: f32[8], from: f32[8]) { for i in 8 { to[i] = from[i] + 1 } }
kernel root(to: f32[8], from: f32[8]) { for i in 8 { to[i] = sqrt(from[i]) } }
kernel negate(to: f32[8], from: f32[8]) { for i in 8 { to[i] = -from[i] } }
other(z, x)
root(t, x)
negate(y, t)";

const CAPTURE: &str = r#"{"format": "uop-capture", "version": 1, "name": "é",
"buffers": [{"name": "y", "dtype": "f32", "shape": [1], "role": "output"}],
"kernels": [{"name": "root", "nodes": [
  ["param", "f32", [], {"slot": 0, "size": 1}], ["const", "index", [], 0], ["load", "f32", [0, 1]],
  ["sqrt", "f32", [2]], ["store", "void", [0, 1, 3]], ["end", "void", [4]]]}],
"calls": [{"kernel": 0, "args": [0]}]}"#;

fn places(error: &Error) -> Vec<String> {
    error.places().iter().map(ToString::to_string).collect()
}

/// The text that the first place marks.
fn marked(error: &Error) -> &str {
    let place = error.place().unwrap();
    &place.source_line().unwrap()[place.span().unwrap()]
}

/// The error of lowering with a rule that fails where `pattern` matches.
fn lowering_error(program: &Program, stage: Stage, pattern: &str) -> Error {
    let rules = PatternMatcher::parse("bad.rules", &format!("rule bad: {pattern} =>\n p << p")).unwrap();
    lower::lower(program, &cpu::target(), &Options::default().with_rules(stage, rules)).unwrap_err()
}

#[test]
fn lowering_points_at_the_kernel_and_at_the_rule() {
    let error = lowering_error(&Program::parse("chain.uop", CHAIN).unwrap(), Stage::Simplify, "sqrt(p)");
    assert_eq!(places(&error), ["chain.uop:6:8", "bad.rules:2:4"]);
    assert_eq!(marked(&error), "root");
    assert!(error.to_string().starts_with("chain.uop:6:8: kernel \"root\": rule bad"), "{error}");
    assert!(error.source().unwrap().to_string().contains("needs integers"));
}

#[test]
fn a_fused_kernel_points_at_its_parts() {
    let program = Program::parse("chain.uop", CHAIN).unwrap();
    let target = cpu::target();
    let fused = lower::lower_to(&program, &target, &Options::default(), Stage::Fuse).unwrap();
    for (program, stage) in [(&program, Stage::Fuse), (&program, Stage::Decompose), (&fused, Stage::Simplify)] {
        let error = lowering_error(program, stage, "-sqrt(p)");
        assert_eq!(places(&error), ["chain.uop:6:8", "chain.uop:7:8", "bad.rules:2:4"], "{stage}");
        assert!(error.to_string().contains("\nchain.uop:7:8: note: fused with this kernel"), "{error}");
    }
}

#[test]
fn compiling_points_at_the_kernel() {
    let program = Program::parse("chain.uop", &CHAIN.replace("other(z, x)", "")).unwrap();
    let mut registry = Registry::empty();
    registry.register(Cpu::new().with_compiler("cc -include absent.h"));
    let mut options = CompileOptions::default();
    options.cache = false;
    let compiled = registry.open("cpu").unwrap().compile_with(&program, &options).map(drop);
    for error in [compiled.unwrap_err(), registry.build(&program, "cpu", &options).map(drop).unwrap_err()] {
        assert_eq!(places(&error), ["chain.uop:6:8", "chain.uop:7:8"], "{error}");
        assert!(error.message().contains("absent.h"), "{error}");
    }
}

#[test]
fn encoding_points_at_the_call() {
    // A lowered call is known by its kernel, as it may stand for several that the user wrote.
    for (device, other, place, text) in
        [("interp", "cpu", "chain.uop:8:1", "other(z, x)"), ("cpu", "interp", "chain.uop:5:8", "other")]
    {
        let program = Program::parse("chain.uop", &CHAIN.replace("x: f32[8]", &format!("x: f32[8] on {other:?}")));
        let error = Device::open(device).unwrap().compile(&program.unwrap()).unwrap_err();
        assert!(error.message().contains("has buffers on both"), "{error}");
        assert_eq!((places(&error), marked(&error)), (vec![place.into()], text));
    }
}

#[test]
fn the_verifier_points_at_a_kernel_whatever_it_is_called() {
    let text =
        "var n: i32\nkernel k \"call 0, one point of a loop\"(p: i32[4]) { for i in cast<index>(p[0]) { p[i] = 1 } }";
    let error = Program::parse("bad.uop", text).unwrap_err();
    assert_eq!(places(&error), ["bad.uop:1:5"], "{error}");
    let error =
        Program::parse("bad.uop", &format!("{text}\nstate s: i32[4]\nk(s)").replace("n: i32", "n")).unwrap_err();
    assert_eq!(places(&error), ["bad.uop:2:8"], "{error}");
}

#[test]
fn a_capture_points_at_its_parts() {
    let capture = Capture::parse("a.json", CAPTURE).unwrap();
    let error = lowering_error(capture.program(), Stage::Simplify, "sqrt(p)");
    assert_eq!((places(&error)[0].as_str(), marked(&error)), ("a.json:3:22", "\"root\""));
    for (old, new, place, text) in [
        ("\"sqrt\"", "\"tanh\"", "a.json:5:3", r#"["tanh", "f32", [2]]"#),
        ("\"args\": [0]", "\"args\": []", "a.json:6:11", r#"{"kernel": 0, "args": []}"#),
        ("[1], \"role", "[true], \"role", "a.json:2:56", "e"),
        ("\"version\": 1", "\"version\": 7", "a.json:1:38", "7"),
        ("\"é\",", "\"é\"é", "a.json:1:52", "é"),
    ] {
        let error = Capture::parse("a.json", &format!("\u{feff}{}", CAPTURE.replace(old, new))).unwrap_err();
        assert_eq!((places(&error), marked(&error)), (vec![place.into()], text), "{error}");
    }
}

#[test]
fn the_builder_points_at_its_caller() {
    let line = |error: &Error| error.place().filter(|place| place.file() == file!()).map(|place| place.line());
    let builder = Builder::new("rows");
    let x = builder.input("x", DType::F32, &[4, 8]).tensor();
    let (sums, summed_at) = (x.sqrt().sum(&[1]), line!());
    let (_, stored_at) = ((x + sums.reshape([4, 1])).sin().output("y"), line!());
    let program = builder.finish().unwrap();
    assert_eq!(line(&lowering_error(&program, Stage::Simplify, "sqrt(p)")), Some(summed_at));
    assert_eq!(line(&lowering_error(&program, Stage::Simplify, "sin(p)")), Some(stored_at));

    let (s, i) = (builder.state("s", DType::F32, &[8]), builder.range(7));
    let ((), shifted_at) = (s.store([i + 1], s.at([i])), line!());
    assert_eq!(line(&builder.finish().unwrap_err()), Some(shifted_at));
    let (_, mistaken_at) = (x.reshape([5]), line!());
    assert_eq!(line(&builder.finish().unwrap_err()), Some(mistaken_at));
}

#[test]
fn places_are_no_part_of_a_program() {
    let keys = |name: &str, text: &str| {
        let program = Program::parse(name, text).unwrap();
        let schedules = lower::schedules(&program, &cpu::target(), &Options::default()).unwrap();
        (program.graph().fingerprint(program.root()), schedules.iter().map(|kernel| kernel.key).collect::<Vec<_>>())
    };
    assert_eq!(keys("a.uop", CHAIN), keys("b.uop", &CHAIN.replace('\n', "\n\n  ")));
}

#[test]
fn a_tuning_file_points_at_the_step() {
    let error = Tuning::parse("a.tuning", "tuning 1\ncpu 1f vector r0; split r0 ; vector r1 # slow").unwrap_err();
    assert_eq!((places(&error), marked(&error)), (vec!["a.tuning:2:19".into()], "split r0"));
}

#[test]
fn a_long_line_is_cut_around_the_place() {
    let text = format!("var a \"{}\"; a + b {}", "é".repeat(500), "+ a ".repeat(500));
    let error = Graph::parse("long.uop", &text).unwrap_err();
    assert_eq!((places(&error), marked(&error)), (vec!["long.uop:1:515".into()], "b"));
    assert_eq!(error.place().unwrap().source_line().unwrap().chars().count(), 160);
    assert!(error.to_string().chars().count() < 400, "{error}");
}

#[test]
fn an_error_keeps_its_source_and_crosses_threads_and_panics() {
    fn shared<T: Send + Sync + UnwindSafe + RefUnwindSafe>(value: T) -> T {
        value
    }
    let error = shared(Capture::load("absent.json").unwrap_err());
    let cause = error.source().and_then(|source| source.downcast_ref::<std::io::Error>());
    assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
    assert!(Capture::parse("a.json", "{").unwrap_err().source().unwrap().is::<serde_json::Error>());
}
