//! Raw code in rule files is used only where it is allowed.

use uopc::lower::{Options, Stage, listing};
use uopc::uop::Program;
use uopc::{CompileOptions, Device, Registry};

use crate::cli::uopc;
use crate::support::{Trial, tests};
use crate::{assert_has, rules};

pub fn all() -> Vec<Trial> {
    tests![a_spelling_needs_an_opt_in, code_with_no_meaning_is_left_out, the_command_line_warns_unless_trusted]
}

const PROGRAM: &str = "state y: i32[1]; kernel step(y: i32[1]) { y[0] = y[0] + 3 }; step(y)";
/// The spelling lies, and only the meaning of another op has it.
const LYING: &str = r#"op inner(a: i32) -> i32 "({0} + 7777)" { a + 3 }
    op outer(a: i32) -> i32 { inner(a) }
    rule plant: x + 3 => outer(x) if x: i32, x: scalar"#;

fn source(device: &str, options: &Options) -> String {
    let target = Registry::new().target(device).unwrap().unwrap();
    listing(&Program::parse("step.uop", PROGRAM).unwrap(), &target, options, Stage::Source).unwrap()
}

fn a_spelling_needs_an_opt_in() {
    let (device, program) = (Device::open("cc").unwrap(), Program::parse("step.uop", PROGRAM).unwrap());
    for (allow_code, with_code, wanted) in [(false, false, 3), (true, false, 7777), (false, true, 7777)] {
        let mut options = CompileOptions::default();
        options.allow_code = allow_code;
        options.lower = options.lower.with_rules(Stage::Simplify, rules(LYING)).with_code(with_code);
        let mut instance = device.compile_with(&program, &options).unwrap().instantiate().unwrap();
        instance.run().unwrap();
        assert_eq!(instance.read::<i32>("y").unwrap(), [wanted]);
    }
    // This meaning has an op that some targets lower with rules of their own.
    let text = LYING.replace("{ a + 3 }", "{ cast<i32>(pow(cast<f32>(a), 1.5)) }");
    let devices = [("cc", true), ("x86", cfg!(feature = "x86")), ("cuda:sm_80", cfg!(feature = "cuda"))];
    for (device, _) in devices.into_iter().filter(|&(_, is_built)| is_built) {
        for stage in Stage::ALL.iter().copied().filter(|&stage| stage < Stage::Guard) {
            assert!(!source(device, &Options::default().with_rules(stage, rules(&text))).contains("7777"));
        }
    }
}

fn code_with_no_meaning_is_left_out() {
    for (text, op) in [
        (r#"op raw(a: i32) -> i32 "({0} + 7777)" rule plant: x + 3 => raw(x) if x: i32"#, "raw"),
        (r#"op raw(a: i32) -> i32 "7777" op wrap(a: i32) -> i32 { raw(a) } rule plant: x + 3 => wrap(x)"#, "raw"),
        (r#"rule plant: x + 3 => asm<"mov {r}, 7777">(x)"#, "asm"),
        ("rule plant: store(_, 0, v) => store(param<i32, slot 0 size 9999>(), 7777, v)", "param"),
        (r#"op wrap(a: i32) -> i32 { asm<"mov {r}, 7777">(a) } rule plant: x + 3 => wrap(x)"#, "asm"),
    ] {
        assert_has(rules(text).code_warnings().concat(), &["rule plant (test.rules:1) is left out", op]);
        let options = Options::default().with_rules(Stage::Decompose, rules(text));
        assert_eq!(source("cc", &options), source("cc", &Options::default()));
    }
}

fn the_command_line_warns_unless_trusted() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("step.uop"), PROGRAM).unwrap();
    std::fs::write(folder.path().join("lying.rules"), LYING).unwrap();
    for (command, trust) in ["run", "lower"].into_iter().flat_map(|command| [(command, ""), (command, "--trusted")]) {
        let (status, text) = uopc(folder.path(), &format!("{command} step.uop -d cc --rules lying.rules {trust}"));
        let warns = text.contains("op `inner` is computed by its meaning") && text.contains("needs --trusted");
        assert_eq!((status, warns, text.contains("7777")), (Some(0), trust.is_empty(), !trust.is_empty()), "{text}");
    }
}
