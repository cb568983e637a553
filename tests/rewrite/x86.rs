//! The code that the rules of device `x86` give agrees with the evaluator.

use uopc::frontend::{Inputs, compare};
use uopc::lower::{Stage, listing};
use uopc::uop::Program;
use uopc::{CompileOptions, Device};

use crate::support::{Trial, test_with, x86};
use crate::{assert_has, rules};

pub fn all() -> Vec<Trial> {
    let tests = [
        ("it_conforms", it_conforms as fn(Device)),
        ("forms_that_the_suite_lacks_agree", forms_that_the_suite_lacks_agree),
        ("a_declared_op_is_its_assembly_or_else_its_meaning", a_declared_op_is_its_assembly_or_else_its_meaning),
        ("an_instruction_is_its_assembly_where_it_fits", an_instruction_is_its_assembly_where_it_fits),
    ];
    let mut trials = Vec::new();
    for variant in ["avx2", "avx512"] {
        trials.extend(tests.map(|(name, body)| test_with(format!("x86::{name}_with_{variant}"), x86(variant), body)));
    }
    trials
}

fn with_code() -> CompileOptions {
    let mut options = CompileOptions::default();
    options.allow_code = true;
    options
}

fn it_conforms(device: Device) {
    let report = uopc::conform::run(&device);
    assert!(report.conforms(), "{report}");
}

fn forms_that_the_suite_lacks_agree(device: Device) {
    let program = Program::parse("x86.uop", include_str!("x86.uop")).unwrap();
    let words: Vec<i32> = (0..64i32).map(|at| at.wrapping_mul(0x3c6e_f372) >> (at % 29)).collect();
    let [got, wanted] = [device, Device::open("interp").unwrap()].map(|device| {
        let mut instance = device.compile_with(&program, &with_code()).unwrap().instantiate().unwrap();
        instance.write("words", &words).unwrap();
        instance.write("floats", &words.iter().map(|&word| (word % 64) as f32 / 4.0).collect::<Vec<_>>()).unwrap();
        instance.run().unwrap();
        ["singly", "by_lanes"].map(|name| instance.read::<f32>(name).unwrap())
    });
    assert_eq!(got, wanted);
}

fn a_declared_op_is_its_assembly_or_else_its_meaning(device: Device) {
    let text =
        "state y: i32[8]; kernel k(to: i32[8]) { n = load<i32x8>(to, 0) - 50; to[0] = where(n < 0, -n, n) }; k(y)";
    let program = Program::parse("abs.uop", text).unwrap();
    let reference = Device::open("interp").unwrap().compile(&program).unwrap();
    for (spelling, instruction) in [("vpabsd {r}, {0m}", "vpabsd"), ("_mm256_abs_epi32({0})", "vpmaxsd")] {
        let text = format!(
            "op abs(a: i32x8) -> i32x8 {spelling:?} {{ max(a, a * -1) }}\nrule r: where(a < 0, -a, a) => abs(a)"
        );
        let mut options = CompileOptions::default();
        options.lower = options.lower.with_rules(Stage::Input, rules(&text)).with_code(true);
        let tested = device.compile_with(&program, &options).unwrap();
        let verdicts = compare(&program, &tested, &reference, &Inputs::default().with_random(0)).unwrap();
        assert!(verdicts[0].passed(), "{verdicts:?}");
        assert_has(listing(&program, device.target().unwrap(), &options.lower, Stage::Source).unwrap(), &[instruction]);
    }
}

fn an_instruction_is_its_assembly_where_it_fits(device: Device) {
    let text = r#"instruction abs(a) -> a "vpabsd {r}, {0m}" { max(a, -a) }
        rule r: where(a < 0, -a, a) => abs(a)"#;
    let mut options = with_code();
    options.lower = options.lower.with_rules(Stage::Select, rules(text)).with_code(true);
    for (lanes, instruction) in [(8, "vpabsd"), (12, "vpmaxsd")] {
        let text = format!(
            "state y: i32[12]; kernel k(to: i32[12]) {{ n = load<i32x{lanes}>(to, 0) - 50; to[0] = where(n < 0, -n, n) }}; k(y)"
        );
        let program = Program::parse("abs.uop", &text).unwrap();
        let reference = Device::open("interp").unwrap().compile(&program).unwrap();
        let tested = device.compile_with(&program, &options).unwrap();
        assert!(compare(&program, &tested, &reference, &Inputs::default().with_random(0)).unwrap()[0].passed());
        assert_has(listing(&program, device.target().unwrap(), &options.lower, Stage::Source).unwrap(), &[instruction]);
    }
}
