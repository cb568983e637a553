//! Each message about a rule.

use uopc::ErrorKind;
use uopc::rewrite::PatternMatcher;

use crate::support::{Trial, tests};
use crate::{assert_has, expression, rewritten, rules};

pub fn all() -> Vec<Trial> {
    tests![
        each_fault_of_the_text_names_its_cause,
        endless_rewrites_stop_with_their_rules,
        ill_typed_results_name_the_rule,
        faults_of_closures_name_the_rule,
        lint_rejects_and_warns,
    ]
}

fn each_fault_of_the_text_names_its_cause() {
    let (many_forms, deep) =
        (format!("rule r: {} => a", "a * b + ".repeat(13) + "a"), format!("rule r: {}a => a", "-".repeat(70)));
    let lets: String = (0..40).map(|level| format!("let t{} = t{level} + t{level} ", level + 1)).collect();
    let doubled = format!("rule r: -t0 {lets} => t0 if t40 > 0");
    for (text, cause) in [
        ("rules 9", "1:7: this is version 9"),
        ("a + 0 => a", "1:1: expected `rule`, `op` or `instruction`, found `a`"),
        ("rule r: a", "expected `=>`"),
        ("rule r: -a => a\nrule r: -a => a", "2:6: this file has a rule `r` already"),
        ("rule r: a + 0 => b", "1:18: the pattern does not bind `b`"),
        ("rule r: -a => a if min(b) > 0", "1:24: the pattern does not bind `b`"),
        ("rule r: -a || -b => a", "not every alternative of the pattern binds `a`"),
        ("rule r: concat(a...) => a", "`a` is several nodes, and so needs `...`"),
        ("rule r: -a => concat(a...)", "`a` is one node, and so takes no `...`"),
        ("rule r: concat(a..., b) => b", "`...` can stand only last"),
        ("rule r: concat(a...) + concat(a...) => 0", "a name with `...` can stand only once"),
        ("rule r: cast<t>(a) => a", "neither a dtype nor a name that the pattern binds"),
        ("rule r: twice(a) => a", "unknown op `twice`"),
        ("rule r: -a => twice(a)", "unknown op or function `twice`"),
        ("rule r: -a => a if odd(a)", "unknown guard function `odd`"),
        ("rule r: a <= b => true", "only guards have `<=`"),
        ("rule r: -a => a || a", "only a pattern or a guard can have this"),
        ("rule r: const(1 + 1) => 2", "`const(..)` takes one name"),
        ("rule r: local<size 4>() => 0", "states both the slot and the size"),
        ("rule r: sqrt(a, b) => a", "`sqrt` has 1 sources, not 2"),
        ("rule r: -a => a if a: whole", "expected a dtype, an op, int, signed"),
        ("rule r: -a => a if a / 2 > 0", "guards have no `/`"),
        ("rule r: -a => a if lanes(a, a) > 0", "`lanes` takes 1 arguments, not 2"),
        ("rule r: -a => a if min(a + 1) > 0", "`min` takes names that the pattern binds"),
        ("rule r: -a => a using luck", "expected reorder, contract, divide, factor, mask, split, widen or fast_math"),
        ("rule r: -a => a within 2", "expected `ulp`"),
        ("rule r: -a let a = 1 => a", "`a` is bound already"),
        ("rule r: -a let b = c let c = a => b", "the pattern does not bind `c`"),
        ("rule r<f: plus>: f(a, b) => a", "expected an op"),
        ("rule r<add: mul>: add(a, b) => a", "`add` names an op already"),
        ("rule r<f: add|neg>: f(a, b) => a", "`neg` has 1 sources, not 2"),
        ("rule r: cast<wider(a)>(a) => a", "a pattern has no derived dtypes"),
        ("rule r: -a => cast<longer(a)>(a)", "expected signed, unsigned, float, wider or narrower"),
        ("rule r: sum(rest...) => 0", "`sum` needs a term to look for"),
        ("rule r: -a => sum()", "this needs a term"),
        ("rule r: -a => eval(const(a))", "`eval` takes names, literals and ops"),
        ("rule r: -a => substitute(a, a)", "`substitute` takes 3 arguments, not 2"),
        ("rule r: -a => a if len(a) > 0", "`a` is one node"),
        (&doubled, "at most 1024 parts, 64 deep"),
        (&many_forms, "more than 4096 forms"),
        (&deep, "at most 1024 parts, 64 deep"),
    ] {
        assert_has(PatternMatcher::<()>::parse("bad.rules", text).expect_err(text), &["bad.rules:", cause]);
    }
    assert_has(rules("").rule("missing").unwrap_err(), &["there is no rule `missing`"]);
}

fn endless_rewrites_stop_with_their_rules() {
    for (text, names) in [
        ("rule there: p * 2 => p + p\nrule back: p + p => p * 2", &["there (test.rules:1)", "back (test.rules:2)"][..]),
        ("rule swap: p * q => q * p", &["swap (test.rules:1)"]),
        ("rule wrap: p * 2 => p * 2 + 0", &["wrap (test.rules:1)"]),
        ("rule grow: p * 2 => -p * 2", &["grow (test.rules:1)"]),
        ("rule count: p * const(k) => p * const(k + 1)", &["count (test.rules:1)"]),
        ("rule split: p * 2 => -p * 2 + (p + 1) * 2", &["split (test.rules:1)"]),
    ] {
        for driver in [PatternMatcher::bottom_up, PatternMatcher::top_down] {
            let (mut graph, root) = expression("a * 2");
            let error = driver(&rules(text), &mut graph, root, &mut (), &mut ()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Rewrite);
            assert_has(&error, &[&["the rewrite never ends", "`"], names].concat());
        }
    }
}

fn ill_typed_results_name_the_rule() {
    let error = |rule: &str, input: &str| rewritten(&rules(rule), input).unwrap_err();
    assert_has(
        error("rule shift: p + p => p << 1", "x + x"),
        &["rule shift (test.rules:1) gives an ill-typed", "needs integers", "at `x + x`"],
    );
    assert_has(error("rule test: p + 1 => p < 1", "a + 1"), &["rule test", "`a < 1` is bool, not i32"]);
    let misfit = error("rule odd: param() => 1.0", "param<f32, slot 0 size 4>()[0]");
    assert_has(misfit, &["a result does not fit its user", "rule odd (test.rules:1)"]);
}

fn faults_of_closures_name_the_rule() {
    let bad_pattern = PatternMatcher::<()>::default().with_rule("cut", "a + b => a", |_| None).unwrap_err();
    assert_has(
        bad_pattern,
        &["tests/rewrite/errors.rs:", ": rule cut: expected `if`, `using` or the end", "pattern:1:7"],
    );
    let misspelt = PatternMatcher::default().with_rule("typo", "-p", |found| Some(found.get("q"))).unwrap();
    assert_has(rewritten(&misspelt, "-a").unwrap_err(), &["rule typo", "asks for `q`"]);
    let mixed = PatternMatcher::default().with_rule("mixed", "-p", |found| {
        let (value, one) = (found.get("p"), found.graph.index(1));
        Some(found.graph.apply(uopc::uop::Op::Add, &[value, one]))
    });
    assert_has(rewritten(&mixed.unwrap(), "-a").unwrap_err(), &["rule mixed", "add<i32>(i32, index)"]);
}

fn lint_rejects_and_warns() {
    assert_has(rules("rule r: p + 1 => p < 1").lint().unwrap_err(), &["test.rules:1:18: rule r is ill-typed", "^^^^^"]);
    for (text, warning) in [
        ("rule r: p + p => p << 1", "test.rules:1:20: rule r is ill-typed for p: f32"),
        ("rule r: sqrt(p) => p if p: int", "rule r (test.rules:1) never fires: no dtypes fit"),
        (
            "rule a: p + q => p\nrule b: 0 + r => r",
            "rule b (test.rules:2) never fires: the earlier rule a (test.rules:1)",
        ),
        ("rule r: -p => cast(cast<wider(p)>(p)) if p: u64|f64", "never fires: no dtypes fit"),
        ("rule r: -p => p if known_zero(p) < 0, p: float", "never fires: no dtypes fit"),
        ("rule r<f: add|shl>: p * q => f(p, q)", "rule r is ill-typed for p: f32"),
        ("rule r: load(p, i, _) => load(p, i)", "the result is i32, and the pattern i32x2"),
        ("rule a<f: add|mul>: f(p, 2) => p\nrule b: 2 * q => q", "the earlier rule a"),
        ("rule a: sum(-p, ...) => p if one_use(p)\nrule b: sum(-q, 1) => q if one_use(q)", "the earlier rule a"),
        ("rule a: p * const(k) => p if p: int\nrule b: 2 * q => q if q: u8", "the earlier rule a"),
        ("rule a: p % q => p if max(p) < min(q)\nrule b: r % s => r if r: u8, max(r) < min(s)", "the earlier rule a"),
    ] {
        assert_has(rules(text).lint().unwrap().concat(), &[warning]);
    }
    for text in [
        "rule a: p + p => p\nrule b: p + q => p",
        "rule a: p - p => p if lanes(p) % 23 == 0, lanes(p) > 30",
        "rule a: bitcast<u16>(splat<u64x8>(p)) => splat<u16x32>(cast<u16>(p))",
        "rule a: p + q => p if p: int\nrule b: p + q => q",
        "rule a: p % q => p if max(p) < min(q)\nrule b: p % q => p if max(q) < min(p)",
        "rule a: p + const(k) => p - eval(-k) if p: int\nrule b: p + q => p if p: int",
        "rule a: -p => p if fmax(p) < 1.0",
        "rule a: p * const(k) => p << const(ctz(k)) if popcount(k) == 1, !(p: bool)",
        "rule a: p + 0.0 => p\nrule b: p + -0.0 => p",
    ] {
        assert_eq!(rules(text).lint(), Ok(Vec::new()), "{text}");
    }
}
