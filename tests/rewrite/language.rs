//! Constants in their dtypes, known facts, op variables, derived dtypes, `let` and chains: in firing, `Why` and proofs.

use uopc::rewrite::{Helpers, PatternMatcher, Verdict, Why};
use uopc::uop::eval::Evaluator;
use uopc::uop::{Graph, Op};

use crate::proofs::{assert_refuted, assert_verdicts};
use crate::support::{Trial, program, test_with, tests};
use crate::{assert_has, expression, rewritten, rules};

pub fn all() -> Vec<Trial> {
    let mut all = tests![
        each_construct_gives_what_it_says,
        exact_terms_stay_off_floats,
        rust_functions_hide_built_in_ones,
        uses_are_counted_as_the_graph_changes,
        what_is_known_of_a_node_is_true,
        a_long_chain_is_searched_in_bounded_time,
        why_names_what_stops_a_rule,
        wrong_uses_are_refuted,
    ];
    all.push(test_with("language::right_uses_are_proved", program(&["z3"]), |_| right_uses_are_proved()));
    all
}

/// A rule, which may start with its op variables.
fn named(rule: &str) -> String {
    if rule.starts_with('<') { format!("rule it{rule}") } else { format!("rule it: {rule}") }
}

fn each_construct_gives_what_it_says() {
    for (rule, input, output) in [
        ("(p + const(k)) + const(l) => p + eval(k + l)", "u + 200 + 100", "u + 44"),
        ("(p * const(k)) * const(l) => p * eval(k * l)", "v * 1.5 * 3", "v * 4.5"),
        ("p / k => p * eval(1.0 / k)", "x / 4 + x / y", "x * 0.25 + x / y"),
        ("p / k => p * eval(1.0 / k) if eval(bitcast<u32>(k) << 9) == 0", "x / 4 + x / 3", "x * 0.25 + x / 3.0"),
        ("p - (p & const(k)) => p & eval(~k)", "u - (u & 15)", "u & 240"),
        ("~p + 1 => -p", "~a + 1", "-a"),
        (
            "p * const(k) => p << const(ctz(k)) if popcount(k) == 1",
            "a * 8 + a * 12 + a * -8",
            "(a << 3) + a * 12 + a * -8",
        ),
        ("p >> const(k) => p >> const(min(k, 31))", "a >> 40", "a >> 31"),
        (
            "p * const(k) // const(l) let g = gcd(k, l) => p * const(k // g) // const(l // g) if g > 1",
            "i * 6 // 4",
            "i * 3 // 2",
        ),
        (
            "p & const(k) => p if known_zero(p) | k == -1",
            "((u << 4) & 240) + ((u << 3) & 240)",
            "(u << 4) + ((u << 3) & 240)",
        ),
        ("p | const(k) => p if known_one(p) & k == k", "(a | 7) << 1 | 6", "(a | 7) << 1"),
        ("p % const(k) => 0 if multiple_of(p, k)", "(i * 6 + 9) % 3 + n * 6 % 3 + n * 6 % 2", "0 + n * 6 % 3 + 0"),
        ("p < const(k) => true if fmax(p) < k", "(cast<f32>(i) * 0.5 < 5) & (x < 5)", "true & (x < 5.0)"),
        ("max(p, 0.0) => p if fmin(p) >= 0", "max(where(0 < x, x, 0), 0)", "where(0.0 < x, x, 0.0)"),
        (
            "<f: add|mul>: f(f(p, 2), 3) => f(p, eval(f(2, 3)))",
            "(3 * (i * 2)) ^ (i + 2 + 3) ^ ((i + 2) * 3)",
            "(i * 6) ^ (i + 5) ^ ((i + 2) * 3)",
        ),
        ("<f: add|max>: across<f>(concat(p, q)) => f(p, q)", "across<max>(concat(x, y))", "max(x, y)"),
        ("<f: add|max>: f(p[0..1], p[1..2]) => across<f>(p[0..2])", "v[1..2] + v[0..1]", "across<add>(v[0..2])"),
        ("p < 9 => bitcast<unsigned(p)>(p) < 9 if p: signed", "a < 9", "bitcast<u32>(a) < 9"),
        ("-p => cast(0 - cast<signed(wider(p))>(p))", "-u", "cast<u8>(0 - cast<i16>(u))"),
        ("-p => cast(0 - cast<wider(p)>(p))", "-n", "-n"),
        (
            "to @ cast(p) => cast(-p) if dtype(to) == narrower(p), !(p: neg)",
            "cast<f16>(x) + cast<f16>(a)",
            "cast<f16>(-x) + cast<f16>(a)",
        ),
        ("p - q let t = p ^ q let one = 1 => t * t + one", "a - b", "(a ^ b) * (a ^ b) + 1"),
        ("p * 3 let r = range(3) => reduce<add>(p + r - r, r)", "n * 3", "reduce<add>(n + r0 - r0, r0)"),
        (
            "reduce<add>(where(r == k, e, 0), r) => substitute(e, r, k)",
            "r = range(10); reduce<add>(where(r == i, r * n, 0), r)",
            "i * n",
        ),
        ("k @ pick(concat(xs...)) => xs[first_lane(k)] if len(xs...) == 3", "concat(a, b, a + b)[1..2]", "b"),
        (
            "reduce(e, rs...) => e if !depends(e, rs...)",
            "r = range(1); s = range(1); reduce<max>(n, r, s) + reduce<max>(s, r, s)",
            "n + reduce<max>(r1, r0, r1)",
        ),
        ("load(p, k) => 0.0 if min(k) >= size(p)", "p = param<f32, slot 0 size 10>(); p[j] + p[i]", "0.0 + p0[i]"),
        ("sum(p % k, p // k * k, rest...) => sum(p, rest...)", "n // 7 * 7 + i + (j + n % 7)", "i + j + n"),
        ("sum(p % k, p // k * k, rest...) => sum(p, rest...)", "n % 7 + n // 7 * 7", "n"),
        ("sum(p, -p, rest...) => sum(rest...)", "(a + b + -a + a) * (-b + b)", "(b + a) * 0"),
        ("sum(p, p) => p * 2", "(a + a) ^ (a + b + a)", "(a * 2) ^ (a + b + a)"),
        (
            "sum(p * k, rest...) // const(k) => p + sum(rest...) // k if max(p) < 10",
            "(j * 3 + i * 3 + 1) // 3",
            "i + (j * 3 + 1) // 3",
        ),
        ("product(const(k), const(l), rest...) => product(rest..., eval(k * l))", "2 * a * (b * 3)", "a * b * 6"),
        ("all(p, !p, ...) => false", "c & (x < y) & !c", "false"),
        ("any(p, p, rest...) => any(rest..., p)", "c | d | c", "d | c"),
    ] {
        assert_eq!(rewritten(&rules(&named(rule)), input).unwrap(), output, "{rule}");
    }
}

/// Rules rely on these having no value for floats, and on constants that do not wrap.
fn exact_terms_stay_off_floats() {
    for (rule, input) in [
        ("(p + const(k)) + const(l) => p + const(k + l)", "x + 1.0 + 2.0"),
        ("max(p, q) => p if min(p) >= max(q)", "max(cast<f32>(j), 1.0)"),
        ("p + const(k) < const(l) => p < const(l - k)", "u + 4 < 1"),
    ] {
        assert_eq!(rewritten(&rules(&named(rule)), input).unwrap(), input);
    }
}

fn rust_functions_hide_built_in_ones() {
    let helpers = Helpers::new()
        .with_function("sum", |found, nodes| Some(found.graph.apply(Op::Xor, nodes)))
        .with_predicate("size", |_, (), _| true);
    let own = PatternMatcher::parse_with("own.rules", "rule it: p - q => sum(p, q) if size(p)", helpers).unwrap();
    assert_eq!(rewritten(&own, "a - b").unwrap(), "a ^ b");
}

fn uses_are_counted_as_the_graph_changes() {
    let own = rules(
        "rule fuse: (m @ mul(p, q)) + r => fma(p, q, r) if one_use(m)\nrule one: p / 1.0 => p\nrule gone: p - p => 0.0",
    );
    for (input, output) in [
        ("x * y + x", "fma(x, y, x)"),
        ("(x * y + x) / (x * y)", "(x * y + x) / (x * y)"),
        ("x / 1 * y + x", "fma(x, y, x)"),
        ("(x / 1 * y + x) / (x * y)", "(x * y + x) / (x * y)"),
        ("max(x * y - x * y, x * y + x)", "max(0.0, fma(x, y, x))"),
    ] {
        for driver in [PatternMatcher::bottom_up, PatternMatcher::single_pass] {
            let (mut graph, root) = expression(input);
            let result = driver(&own, &mut graph, root, &mut (), &mut ()).unwrap();
            assert_eq!(graph.brief(result).to_string(), output);
        }
    }
}

/// Each rule turns a fact into an expression that must then be true, on all values of random expressions.
fn what_is_known_of_a_node_is_true() {
    let claims = [
        "p == p => (p & const(known_one(p))) == const(known_one(p))",
        "p == p => (p | const(~known_zero(p))) == const(~known_zero(p))",
        "p == p => p % 3 == 0 if multiple_of(p, 3)",
        "p == p => p % 4 == 0 if multiple_of(p, 4)",
        "p == p => !(p < const(fmin(p))) & !(const(fmax(p)) < p) & !(p != p)",
    ];
    let (claims, mut fired, mut seed) = (claims.map(|claim| rules(&named(claim))), [0; 5], 1u64);
    let mut pick = |options: &[&'static str]| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        options[(seed >> 33) as usize % options.len()]
    };
    let integers = [
        "E * 6",
        "E << 2",
        "E >> 1",
        "E & 108",
        "E | 5",
        "E ^ 9",
        "E + 12",
        "-(E)",
        "E % 9",
        "max(E, 24)",
        "E - k * 4",
    ];
    let choices = ["where(k < 7, E, 36)", "cast<T>(cast<u16>(E) * 3)", "cast<T>(cast<i8>(E))", "E & k"];
    let floats =
        ["E * -300.0", "E + 0.1", "sqrt(E)", "-(E)", "max(E, 2.0)", "where(E < 3.0, E, 1.0)", "E - inf", "E * E"];
    for round in 0..1500 {
        let (dtype, is_float) = (pick(&["u8", "i8"]), round % 3 == 0);
        let mut text = String::from(if is_float { "cast<f16>(k)" } else { "k" });
        for _ in 0..3 {
            text = pick(&if is_float { floats.to_vec() } else { [&integers[..], &choices].concat() })
                .replace('E', &format!("({text})"));
        }
        let (mut graph, root) =
            Graph::parse("known.uop", &format!("var k: T; e = {text}; e == e").replace('T', dtype)).unwrap();
        for (claim, fired) in claims.iter().zip(&mut fired) {
            let result = claim.single_pass(&mut graph, root, &mut (), &mut ()).unwrap();
            let mut evaluator = Evaluator::new(&graph, result).unwrap();
            *fired += usize::from(result != root);
            for value in
                (0..256).filter(|_| result != root).map(|value: i64| value - if dtype == "i8" { 128 } else { 0 })
            {
                assert_eq!(
                    evaluator.run(&mut [], &[], |_| Some(vec![value as u64])).unwrap(),
                    [1],
                    "{claim:?}: {text} of {dtype} {value}"
                );
            }
        }
    }
    assert!(fired.iter().all(|&count| count > 20), "{fired:?}");
}

fn a_long_chain_is_searched_in_bounded_time() {
    let terms: Vec<String> = (0..70).map(|term| format!("(n ^ {term})")).collect();
    let (mut graph, root) = expression(&terms.join(" + "));
    let own = rules("rule it: sum(p, q, r, s, t, u, -v, ...) => p");
    assert_eq!(own.bottom_up(&mut graph, root, &mut (), &mut ()), Ok(root));
}

fn why_names_what_stops_a_rule() {
    let fold = "(p + const(k)) + const(l) => p + const(k + l)";
    for (rule, input, reason) in [
        (fold, "u + 200 + 100", "`const(k + l)` overflows: 300 does not fit u8"),
        (fold, "x + 1 + 2", "`const(k + l)` has no value; only `eval(..)` computes with floats"),
        ("p / k => p * eval(1.0 / k)", "x / y", "`eval` needs `k` to be a constant: k is the f32 `y`"),
        ("-k => k if eval(k * 2) == 1", "-u8(128)", "`k * 2` is 0"),
        ("-p => cast(cast<wider(p)>(p))", "-n", "there is no dtype `wider(p)`: p is the index `n`"),
        ("-p => p if known_zero(p) & 3 == 3", "-(a * 2)", "known_zero(p) is 1"),
        ("-p => p if multiple_of(p, 4)", "-(i * 6)", "p is only known to be a multiple of 6"),
        ("-p => p if fmax(p) < 1.0", "-cast<f32>(i)", "fmax(p) is 9.0"),
        ("-p => p if fmax(p) < 1.0", "-x", "has no bounds"),
        ("-p => p if one_use(p)", "-a + a", "the guard `one_use(p)` fails: p has 2 uses"),
        ("p * const(k) let g = gcd(k, 6) => p if g > 1", "a * 5", "the guard `g > 1` fails: k is 5"),
        ("<f: add|mul>: f(p, 0) => p", "a * 5", "does not match `0`"),
        ("sum(p, -p, ...) => 0", "a + b + -(a * b)", "does not match `p`"),
        ("sum(-p, -q) => 0", "-a + b + -b", "another number of terms"),
        ("sum(p * const(k), const(l), ...) => p if k == l", "a * 3 + b + 4", "k is 3, l is 4"),
        ("-p => -p", "-a", "its result changes nothing"),
    ] {
        let (own, (mut graph, root)) = (rules(&named(rule)), expression(input));
        let mut why = Why::new(&own, "it").unwrap();
        own.bottom_up(&mut graph, root, &mut (), &mut why).unwrap();
        assert_has(why, &[reason]);
    }
}

fn wrong_uses_are_refuted() {
    assert_refuted(&[
        "x / const(c) => x * eval(1.0 / c)",
        "(x + const(a)) + const(b) => x + eval(a + b)",
        "(x * const(a)) // const(b) let g = gcd(a, b) => (x * const(a // g)) // const(b // g)",
        "x * const(c) => x << const(ctz(c)) if popcount(c) <= 2",
        "x & const(c) => x if known_one(x) | c == -1",
        "x + y => x | y if max(x) & max(y) == 0, one_use(x)",
        "x // const(c) => x if multiple_of(x, c)",
        "x < 1.0 => true if fmax(x) <= 1.0",
        "x < y => bitcast<unsigned(x)>(x) < bitcast<unsigned(y)>(y) if min(x) >= 0",
        "sum(x, -x, rest...) => sum(rest...)",
        "sum(x, 1.0, rest...) => sum(1.0, rest..., x)",
        "sum(x * 2, rest...) => sum(x, x, product(rest...)) if x: int",
        "n @ pick(concat(xs...)) => xs[first_lane(n)] if n: scalar",
    ]);
    assert_verdicts(Verdict::Refuted, &["rule r<f: add|sub>: f(x, y) => f(y, x) if x: int"]);
}

fn right_uses_are_proved() {
    let right = [
        "(x + const(a)) + const(b) => x + eval(a + b) if x: int",
        "(x * const(a)) * const(b) => x * eval(a * b) if x: float using reorder",
        "x * const(c) => 0 if x: u8, eval(c + 1) == 1",
        "(x * const(a)) // const(b) let g = gcd(a, b) => (x * const(a // g)) // const(b // g) if x: u8, max(x) * a < 256",
        "x * const(c) => x << const(ctz(c)) if x: u8, popcount(c) == 1",
        "max(x, const(c)) => max(max(x, c), const(min(c, 3))) if x: int",
        "x + y => x | y if known_zero(x) | known_zero(y) == -1, one_use(x)",
        "x | const(c) => x if known_one(x) & c == c",
        "x // const(c) * c => x if multiple_of(x, c), x: u8|i32",
        "x < 1.0 => true if fmax(x) < 1.0, x: f32",
        "x < y => bitcast<unsigned(x)>(x) < bitcast<unsigned(y)>(y) if min(x) >= 0, min(y) >= 0",
        "<f: add|mul|max>: f(where(c, a, b), where(c, d, e)) => where(c, f(a, d), f(b, e)) if a: u8",
        "sum(x % c, x // c * c, rest...) => sum(x, rest...) if x: index",
    ];
    assert_verdicts(Verdict::Proved, &right.map(named).each_ref().map(String::as_str));
    let tested = "rule r: sum(x, 1.0, rest...) => sum(1.0, rest..., x) if x: f32 using reorder";
    assert_verdicts(Verdict::Tested, &[tested]);
}
