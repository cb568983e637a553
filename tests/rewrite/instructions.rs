//! The tools on instructions, on the nodes of work groups, and at the `select` stage.

use uopc::debug::{bisect_stages, dot, page};
use uopc::lower::{Options, Stage, Target, listing, lower_observed, lower_to};
use uopc::rewrite::{Checker, Prover, Search, Verdict};
use uopc::testing::Setup;
use uopc::uop::{Graph, Program};
use uopc::{CompileOptions, Registry};

use crate::cli::uopc;
use crate::support::{Trial, test, tests};
use crate::{assert_has, expression, rules};

pub fn all() -> Vec<Trial> {
    let mut trials = tests![
        the_prover_sees_through_meanings,
        lint_finds_a_meaning_that_does_not_fit,
        the_checker_runs_meanings,
        a_meaning_hides_no_code,
        a_search_leaves_instructions_alone,
    ];
    for name in
        ["x86:avx2", "x86:avx512", "llvm", "cpu:avx2", "opencl", "dsp", "metal", "hip", "cuda:sm_80", "cuda:sm_90a"]
    {
        let Ok(Some(target)) = Registry::new().target(name) else { continue };
        let name = format!("instructions::bisect_names_a_wrong_selection_on_{}", name.replace(':', "_"));
        trials.push(test(name, || bisect_names_a_wrong_selection(target)));
    }
    #[cfg(feature = "cuda")]
    trials.extend(tests![the_tools_take_a_product_on_tensor_cores, the_command_line_needs_no_gpu]);
    trials
}

const SHIFT: &str = r#"instruction shift(a, count: u32) -> a "shl {r}, {0}, {1}" { a << cast<a>(count & 31) }
    instruction widen(a) -> n { cast<n>(a) }
    instruction both(a, b: a) -> a { shift(a, cast<u32>(b)) }
    instruction ld(m: read, i: index) -> m { m[i] }
"#;

fn the_prover_sees_through_meanings() {
    let mut prover = Prover::new();
    let holds = if prover.has_z3() { Verdict::Proved } else { Verdict::Tested };
    for (rule, verdict) in [
        ("a << b => shift(a, cast<u32>(b)) if a: i32, min(b) >= 0, max(b) < 32", holds),
        ("a << b => shift(a, cast<u32>(b)) if a: i32", Verdict::Refuted),
        ("a << b => both(a, b) if a: u8", Verdict::Refuted),
        ("shift(a, 32) => a", holds),
        ("shift(a, 33) => a", Verdict::Refuted),
        ("widen<i64>(widen<i32>(a)) => widen<i64>(a) if a: i8|u16", holds),
        ("widen<i64>(widen<i32>(a)) => widen<i64>(a) if a: int", Verdict::Refuted),
        ("ld(m, i) => m[i]", Verdict::Tested),
        ("ld(m, i) => m[i + 1]", Verdict::Refuted),
        ("group.barrier(earlier...) => group.order(earlier...)", Verdict::Unchecked),
        ("tile.copy(to, from) => group()", Verdict::Unchecked),
    ] {
        let rules = rules(&format!("{SHIFT}rule it: {rule}"));
        let finding = prover.prove(&rules, &mut ()).next().unwrap();
        assert_eq!(finding.verdict(), verdict, "{rule}: {finding}");
    }
}

fn lint_finds_a_meaning_that_does_not_fit() {
    let lint = |rule: &str| rules(&format!("{SHIFT}rule it: {rule}")).lint();
    assert_has(lint("a / b => both(a, b)").unwrap_err(), &["rule it is ill-typed", "the meaning of `shift`"]);
    assert_has(lint("a + b => both(a, b)").unwrap().concat(), &["ill-typed for a: f32"]);
    assert_eq!(lint("shift(a, 0) => a").unwrap(), [""; 0]);
}

fn the_checker_runs_meanings() {
    const GROUP: &str = "t = local<i32, size 8 shared>(); item = range<item>(8)
        filled = after(t, group.barrier(end(store(t, item, 1), item)))\n";
    for (rule, text, is_right) in [
        ("p << 3 => shift(p, 3)", "a << 3".into(), true),
        ("p << 33 => shift(p, 33)", "a << 33".into(), false),
        ("p + q => both(p, q)", "x + y".into(), false),
        ("load(m, k) => ld(m, k)", format!("{GROUP}filled[i]"), true),
        ("load(m, k) => ld(m, k + 1 - 1)", format!("{GROUP}filled[i]"), true),
        ("load(m, k) => ld(m, k ^ 1)", format!("{GROUP}filled[i]"), false),
    ] {
        let ((mut graph, root), mut checker) = (expression(&text), Checker::new());
        let outcome = rules(&format!("{SHIFT}rule it: {rule}")).bottom_up(&mut graph, root, &mut (), &mut checker);
        assert_eq!((outcome.is_ok(), checker.checked()), (is_right, 1), "{rule}: {outcome:?}");
    }
}

fn a_meaning_hides_no_code() {
    let program = Program::parse("step.uop", "state y: i32[1]; kernel k(y: i32[1]) { y[0] = y[0] + 3 }; k(y)").unwrap();
    let targets = ["cc", "x86", "cuda:sm_80"].into_iter().filter_map(|name| Registry::new().target(name).ok()?);
    let far = "param<i32, slot 0 size 9999>()[7777]";
    let cases = [
        (r#"instruction it(a) -> a "mov {r}, 7777" { a + 1 + 2 }"#.to_string(), "computed by its meaning"),
        (format!("instruction it(a) -> a {{ {far} }}"), "its `param`"),
        (format!("instruction inner(a) -> a {{ {far} }}\ninstruction it(a) -> a {{ inner(a) }}"), "its `param`"),
        (r#"instruction it(a) -> a { asm<"7777">(a) }"#.into(), "its `asm`"),
        (r#"op raw(a: i32) -> i32 "7777" instruction it(a) -> a { raw(a) }"#.into(), "its `raw`"),
        (r#"op lie(a: i32) -> i32 "7777" { a - -3 } instruction it(a) -> a { lie(a) }"#.into(), "`lie` is computed"),
        (
            r#"instruction lie(a) -> a "{r} 7777" { a - -3 } op it(a: i32) -> i32 { lie(a) }"#.into(),
            "`lie` is computed",
        ),
    ];
    for target in targets {
        for (ops, warning) in &cases {
            let rules = rules(&format!("{ops}\nrule plant: x + 3 => it(x) if x: i32, x: scalar"));
            assert_has(rules.code_warnings().concat(), &[warning]);
            for stage in Stage::ALL.iter().copied().filter(|stage| stage.takes_rules()) {
                match listing(&program, &target, &Options::default().with_rules(stage, rules.clone()), Stage::Source) {
                    Ok(source) => assert!(stage != Stage::Select && !source.contains("7777"), "{ops} at {stage}"),
                    Err(error) => assert!(stage == Stage::Select, "{ops} at {stage}: {error}"),
                }
            }
        }
    }
}

fn a_search_leaves_instructions_alone() {
    let rules =
        rules(&format!("{SHIFT}rule zero: p + 0 => p\nrule into: p << q => both(p, q)\nrule out: both(p, q) => p"));
    let (mut graph, root) = Graph::parse("input", &format!("{SHIFT}var a: i32\nboth(a + 0, a) << a")).unwrap();
    let (best, _) = Search::new(&rules).improve(&mut graph, root).unwrap();
    assert_eq!(graph.brief(best).to_string(), "both(a, a) << a");
}

fn planted(text: &str) -> CompileOptions {
    let mut options = CompileOptions::default();
    options.lower = Options::default().with_rules(Stage::Select, rules(text)).with_code(true);
    options
}

const MIXED: &str = "input a: i32[96]; input x: f32[6, 40]; output b: i32[96]; output y: f32[6]
    kernel ints(to: i32[96], from: i32[96]) { for i in 96 { to[i] = (from[i] ^ from[95 - i]) - cdiv(from[i], 7) } }
    kernel sums(to: f32[6], from: f32[240]) { for i in 6 { k = range(40); to[i] = reduce<add>(from[i * 40 + k], k) } }
    ints(b, a); sums(y, x)";
const WRONG: &str = "instruction either(a, b: a) -> a { a | b }\nrule wrong: a ^ b => either(a, b) if a: i32";

fn bisect_names_a_wrong_selection(target: Target) {
    let program = Program::parse("mixed.uop", MIXED).unwrap();
    let found = bisect_stages(&program, &target, &planted(""), 1 << 20).unwrap();
    assert_has(found, &["no difference", "every stage of the program"]);
    for text in [WRONG, "rule wrong: store(m, i, i32(v @ (_ - _)), gate...) => store(m, i, -v, gate...)"] {
        let found = bisect_stages(&program, &target, &planted(text), 1 << 20).unwrap();
        let culprit = found.culprit().unwrap_or_else(|| panic!("{text}: {found}"));
        assert_eq!((culprit.stage(), culprit.rule()), (Stage::Select, Some("wrong")), "{found}");
        assert_eq!(culprit.program().steps().len(), 1);
    }
}

#[cfg(feature = "cuda")]
fn the_tools_take_a_product_on_tensor_cores() {
    let text = "input a: f16[4096]; input b: f16[4096]; output c: f32[4096]
        kernel product(c: f32[4096], a: f16[4096], b: f16[4096]) {
          for i in 64, j in 64 { k = range(64); c[i * 64 + j] = reduce<add>(cast<f32>(a[i * 64 + k] * b[k * 64 + j]), k) }
        }
        product(c, a, b)";
    let program = Program::parse("product.uop", text).unwrap();
    for (device, instruction) in [("cuda:sm_80", "mma.sync"), ("cuda:sm_90a", "wgmma")] {
        let (target, mut checker) = (Registry::new().target(device).unwrap().unwrap(), Checker::new());
        let selected = lower_observed(&program, &target, &Options::default(), Stage::Select, &mut checker).unwrap();
        assert!(checker.checked() > checker.skipped(), "{checker}");
        assert_has(dot(selected.graph(), selected.root()), &[instruction, "tile.view [", "shared"]);
        assert_has(page(&program, &target, &Options::default()).unwrap(), &[r#""stage":"select""#, instruction]);
        assert_has(Setup::new().with_device(device).stage(text, Stage::Select).unwrap(), &[instruction]);
        let guarded = lower_to(&program, &target, &Options::default(), Stage::Guard).unwrap();
        assert_has(dot(guarded.graph(), guarded.root()), &["tile.mma"]);

        let found = bisect_stages(&program, &target, &planted(""), 1 << 22).unwrap();
        assert_has(found, &["no difference", "every stage of the program"]);
        // No one firing shows this, and the evaluator fails after the stage.
        let options = planted("rule wrong: async.wait(_, earlier...) => group.order(earlier...)");
        let found = bisect_stages(&program, &target, &options, 1 << 22).unwrap();
        assert_has(found, &["stage select, rule wrong", "it now fails"]);
    }
}

#[cfg(feature = "cuda")]
fn the_command_line_needs_no_gpu() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mixed.uop"), MIXED).unwrap();
    std::fs::write(folder.path().join("wrong.rules"), WRONG).unwrap();
    let (status, text) = uopc(folder.path(), "bisect mixed.uop -d cuda:sm_90a --rules select=wrong.rules --trusted");
    assert_eq!(status, Some(1), "{text}");
    assert_has(text, &["stage select, rule wrong (wrong.rules:2)"]);
    let (status, text) = uopc(
        folder.path(),
        "prove -d cuda:sm_90a --only load_param --only unequal --only split_depth --allow-unchecked split_depth",
    );
    assert_eq!(status, Some(0), "{text}");
    assert_has(text, &["firings in sample programs", "none of its firings can be evaluated alone", "1 unchecked"]);
}
