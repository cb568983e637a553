//! The prover.

use std::time::Duration;

use uopc::rewrite::{Prover, Verdict};
use uopc::uop::Graph;

use crate::support::{Trial, program, test_with, tests};
use crate::{WRONG_RULES, assert_has, rules};

pub fn all() -> Vec<Trial> {
    let with_z3: [(&str, fn()); 5] = [
        ("true_rules_are_proved", true_rules_are_proved),
        ("z3_finds_what_no_sample_would", z3_finds_what_no_sample_would),
        ("what_a_freedom_names_is_proved", what_a_freedom_names_is_proved),
        ("a_proof_says_which_lanes_it_covers", a_proof_says_which_lanes_it_covers),
        ("a_time_out_is_no_proof", a_time_out_is_no_proof),
    ];
    let with_z3 = with_z3.map(|(name, body)| test_with(format!("proofs::{name}"), program(&["z3"]), move |_| body()));
    let plain = tests![
        wrong_rules_are_refuted,
        without_z3_rules_are_tested,
        a_rule_is_refuted_at_any_lane_count,
        testing_looks_where_rules_break,
        a_name_may_be_used_before_its_pattern,
        a_freedom_allows_only_what_it_names,
    ];
    plain.into_iter().chain(with_z3).collect()
}

/// Rules that hold only with a freedom.
const FREE_RULES: [(&str, &str); 8] = [
    ("(x + y) - z => x + (y - z) if x: float", "reorder"),
    ("z - x * y => fma(x, -y, z) if x: float", "contract"),
    ("cast<f32>(x * y) + z => fma(cast<f32>(x), cast<f32>(y), z) if x: f16", "contract"),
    ("x * recip(y) => x / y", "divide"),
    ("x * y + x * z => x * (y + z) if x: float", "factor"),
    ("(y - z) / x => y / x - z / x", "factor"),
    ("s + where(i < 9, x, 0.0) * y => where(i < 9, s + x * y, s) if i: index", "mask"),
    ("cast<f32>(cast<bf16>(x)) => x if x: f32", "widen"),
];

pub fn judged(prover: &mut Prover, text: &str) -> (Verdict, String) {
    let rules = rules(text);
    let finding = prover.prove(&rules, &mut ()).next().unwrap();
    // A counterexample is a file on which the rule fires.
    if let Some(file) = finding.counterexample() {
        let (mut graph, root) =
            Graph::parse("counterexample.uop", file).unwrap_or_else(|error| panic!("{error}\n{file}"));
        assert!(rules.single_pass(&mut graph, root, &mut (), &mut ()) != Ok(root), "{text} does not fire on\n{file}");
    }
    (finding.verdict(), finding.to_string())
}

#[track_caller]
pub fn assert_verdicts(verdict: Verdict, texts: &[&str]) {
    let mut prover = Prover::new().with_timeout(Duration::from_secs(60));
    for text in texts {
        let (found, grounds) = judged(&mut prover, text);
        assert_eq!(found, verdict, "{text}\n{grounds}");
    }
}

fn wrong_rules_are_refuted() {
    for (mut prover, (text, _)) in
        WRONG_RULES.into_iter().flat_map(|rule| [(Prover::new(), rule), (Prover::with_z3("no such z3"), rule)])
    {
        assert_has(judged(&mut prover, text).1, &["refuted by\n    # x: ", "evaluates to"]);
    }
}

/// With z3, where there is one, and without.
#[track_caller]
pub fn assert_refuted(texts: &[&str]) {
    for mut prover in [Prover::new().with_timeout(Duration::from_millis(100)), Prover::with_z3("no such z3")] {
        for text in texts {
            let (verdict, grounds) = judged(&mut prover, &format!("rule r: {text}"));
            assert_eq!(verdict, Verdict::Refuted, "{text}\n{grounds}");
        }
    }
}

fn a_rule_is_refuted_at_any_lane_count() {
    assert_refuted(&[
        "across<add>(v @ splat(x)) => x * const(1 << log2(lanes(v))) if x: u16",
        "x | 0 => x | const(lanes(x) - 1)",
        "x * 1 => x * const(1 + lanes(x) // 1000)",
        "x - x => x if x: int, lanes(x) == 11",
        "x + 1 => x if x: i32, dtype(x) != i32",
        "x + 1 => x if x: i32, x: vector, !(x: i32x2)",
        "max(i8(iota()), 0) => iota()",
        "cast<i32>(u8(iota())) => iota()",
        "cast<i32>(cast<f16>(n @ i32(iota()))) => n",
        "bitcast<u8>(splat<u16x8>(h)) => splat<u8x16>(cast<u8>(h))",
        "bitcast<u64>(u8(x)) => cast(x[0..1])",
        "x + concat(i32x16(a), i32x8(b)) => x + concat(b, a)",
    ]);
}

fn testing_looks_where_rules_break() {
    assert_refuted(&[
        "cast<i32>(cast<f32>(x)) => x if x: i32, min(x) >= 0, max(x) <= 16777250",
        "x // y => cast<x>(cast<f32>(x) / cast<f32>(y)) if x: u32, max(x) * 3 < 50331700, min(y) > 0",
        "exp2(x) == inf => 127.0 < x if x: f32",
        "exp2(x) == 0.0 => x < -1074.0 if x: f64",
        "sin(x) == 2.0 => x == 987.25 if x: f32",
        "where(x < const(d), const(c), x) => max(x, c) if x: f32, d == c",
    ]);
}

fn a_name_may_be_used_before_its_pattern() {
    assert_refuted(&["where(r < 0, -(r @ cmod(x, 4)), r) => x & 3 if x: signed", "c - (x * const(c)) => x"]);
    let right = judged(&mut Prover::with_z3("no such z3"), "rule r: r - (r @ (x * 2)) => x - x if x: u8");
    assert_has(right.1, &["tested exactly, on all 256 inputs"]);
}

fn a_freedom_allows_only_what_it_names() {
    let rules = [
        "x - inf => x",
        "x * nan => 1.0",
        "x == x => true if x: float",
        "(x - y) + y => x if x: float",
        "(x * y) / y => x if x: float",
        "x + 0.0 => x",
        "x / y => x * recip(y)",
        "fma(a, b, c) => a * b + c",
        "cast<f64>(cast<f32>(x)) => x if x: f64",
        "where(c, x, 0.0) * y => where(c, x * y, 0.0)",
    ];
    let freedoms = ["reorder", "contract", "divide", "factor", "mask", "split", "widen"];
    for (rule, freedom) in rules.into_iter().flat_map(|rule| freedoms.map(|freedom| (rule, freedom))) {
        assert_refuted(&[&format!("{rule} using {freedom}")]);
    }
    for (rule, own) in FREE_RULES {
        // These two allow any rounding of a sum, which cannot be told from some of the others by its values.
        let others = freedoms.iter().filter(|&&other| other != own && !["reorder", "split"].contains(&other));
        others.for_each(|other| assert_refuted(&[&format!("{rule} using {other}")]));
    }
    assert_refuted(&[
        "(x + y) + z => x + y if x: float using reorder",
        "x * y + z => x * (y + z) if x: float using factor",
        "where(x * y < z, x * y + z, z) => where(x * y < z, fma(x, y, z), z) using contract",
        "s + where(z < 1.0, x, 0.0) * y => where(z < 1.0, s + x * y, s) using mask",
        "x * y + z => cast<f32>(cast<bf16>(x)) * y + z if x: f32 using split",
        "x + 0.0 => sqrt(x) * sqrt(x) using fast_math",
        "where(y == 0.0, 0.0, x / y) => x / y using fast_math",
        "x * y => x * y * y / y using fast_math",
    ]);
}

fn without_z3_rules_are_tested() {
    let mut prover = Prover::with_z3("no such z3");
    assert!(!prover.has_z3());
    assert_has(judged(&mut prover, "rule r: x * 2 => x + x if x: u8").1, &["tested exactly, on all 256 inputs"]);
    assert_has(
        judged(&mut prover, "rule r: x / 3.0 => x * recip(3.0) if x: f32 within 1 ulp").1,
        &["tested within 1 ulp"],
    );
    assert_has(judged(&mut prover, "rule r: x / 3.0 => x * recip(3.0) if x: f32").1, &["refuted"]);
    assert_has(judged(&mut prover, "rule r: group.barrier(s) => s").1, &["unchecked", "`group.barrier`"]);
}

fn true_rules_are_proved() {
    assert_verdicts(
        Verdict::Proved,
        &[
            "rule r: x % c + (x // c) * c => x if x: index, is_const(c)",
            "rule r: x + 1 < x => false if max(x) < highest(x)",
            "rule r: cdiv(x, 8) => x >> 3 if min(x) >= 0",
            "rule r: x * const(c) => x << const(log2(c)) if x: u8|i16, is_pow2(c)",
            "rule r: max(x, y) => max(y, x) if x: f16",
            "rule r: -x => bitcast<f32>(bitcast<u32>(x) ^ 0x80000000) if x: f32",
            "rule r: cast<u8>(cast<f32>(x)) => cast<u8>(max(max(x, 0) ^ -1, -256) ^ -1) if x: i16",
            "rule r: concat(x, y)[0..2] => x if x: i32x2",
            "rule r: bitcast<u16>(concat(u8(x), 0 & x)) => cast<u16>(x) if x: scalar",
            "op pack(high: i32x64, low: i32x64) -> u8x128 \"pack({0}, {1})\" {
           both = concat(low, high)
           cast<u8>(where(both < 0, 0, where(both > 255, 255, both)))
         }
         rule r: cast<u8x128>(max(max(i32(x), 0) ^ -1, -256) ^ -1) => pack(x[64..128], x[0..64])",
        ],
    );
}

fn z3_finds_what_no_sample_would() {
    assert_verdicts(
        Verdict::Refuted,
        &[
            "rule r: x * 3 == 123456789 => false if x: i32",
            "rule r: x ^ 987654321 == 5 => false if x: u64",
            "rule r: x == 1234.5 => false if x: f32",
            "rule r: x < y => true if x: index, min(x) == 777777, max(x) == 777779, min(y) > min(x)",
            "rule r: x + const(c) => x if x: i64, c % 1000003 == 7919",
            "rule r: where(x == 4321, x, y) => y if x: i32x4",
            "rule r: max(x, -1000.0) => x if x: f32 using fast_math",
        ],
    );
}

fn what_a_freedom_names_is_proved() {
    for (rule, freedom) in FREE_RULES {
        let grounds = judged(&mut Prover::new(), &format!("rule r: {rule} using {freedom}")).1;
        assert_has(grounds, &[&format!("rests on {freedom}, proved in")]);
    }
    assert_verdicts(Verdict::ProvedOverReals, &["rule r: (x + y) - y => x if x: float using fast_math"]);
    assert_verdicts(Verdict::Unchecked, &["rule r: x + nan => 1.0 using fast_math"]);
    assert_verdicts(
        Verdict::Tested,
        &[
            "rule r: across<add>(v) => cast<f16>(across<add>(cast<f32>(v))) if v: f16x4 using reorder",
            "rule r: across<add>(v * splat(k)) => across<add>(v) * k if v: f32x2 using factor",
        ],
    );
}

fn a_proof_says_which_lanes_it_covers() {
    for (rule, ending) in [
        ("x * 2 => x + x if x: u8", "proved in 1 case"),
        ("x * 2 => x + x if x: u8, x: vector", "proved in 1 case"),
        ("bitcast<u8>(splat<i8x32>(x)) => splat<u8x32>(cast<u8>(x))", "proved in 1 case"),
        ("across<max>(splat(x)) => x if x: u8", "proved in 3 cases, only for lanes [2, 3, 4]"),
        ("x * 2 => x + x if x: u8, lanes(x) == 11", "proved in 1 case, only for lanes [11]"),
    ] {
        let grounds = judged(&mut Prover::new(), &format!("rule r: {rule}")).1;
        assert!(grounds.ends_with(ending), "{rule}: {grounds}");
    }
}

fn a_time_out_is_no_proof() {
    let mut prover = Prover::new().with_timeout(Duration::from_millis(1));
    let (verdict, grounds) = judged(&mut prover, "rule r: x / 4.0 + y * 2.0 => (y + y) + x * 0.25 if x: f64");
    assert_eq!(verdict, Verdict::Tested);
    assert_has(grounds, &["timed out"]);
}
