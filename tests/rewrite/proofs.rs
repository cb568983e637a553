//! The prover.

use std::time::Duration;

use uopc::rewrite::{Prover, Verdict};

use crate::support::{Trial, program, test_with, tests};
use crate::{WRONG_RULES, assert_has, rules};

pub fn all() -> Vec<Trial> {
    let with_z3: [(&str, fn()); 4] = [
        ("true_rules_are_proved", true_rules_are_proved),
        ("z3_finds_what_no_sample_would", z3_finds_what_no_sample_would),
        ("freedoms_are_proved_over_the_reals", freedoms_are_proved_over_the_reals),
        ("a_time_out_is_no_proof", a_time_out_is_no_proof),
    ];
    let with_z3 = with_z3.map(|(name, body)| test_with(format!("proofs::{name}"), program(&["z3"]), move |_| body()));
    tests![wrong_rules_are_refuted, without_z3_rules_are_tested].into_iter().chain(with_z3).collect()
}

fn judged(prover: &mut Prover, text: &str) -> (Verdict, String) {
    let rules = rules(text);
    prover.prove(&rules, &mut ()).map(|finding| (finding.verdict(), finding.to_string())).next().unwrap()
}

#[track_caller]
fn assert_verdicts(verdict: Verdict, texts: &[&str]) {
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
        assert_has(judged(&mut prover, text).1, &["refuted by\n    x: ", "evaluates to"]);
    }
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
    assert_has(judged(&mut prover, "rule r: load(p, i, true) => load(p, i)").1, &["unchecked", "`load`"]);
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

fn freedoms_are_proved_over_the_reals() {
    assert_verdicts(Verdict::ProvedOverReals, &["rule r: x * y + x * z => x * (y + z) if x: float using factor"]);
    assert_verdicts(Verdict::Refuted, &["rule r: x * y + z => x * (y + z) if x: float using factor"]);
    assert_has(
        judged(&mut Prover::new(), "rule r: x * recip(y) => x / y using divide").1,
        &["rests on divide, proved over the reals"],
    );
}

fn a_time_out_is_no_proof() {
    let mut prover = Prover::new().with_timeout(Duration::from_millis(1));
    let (verdict, grounds) = judged(&mut prover, "rule r: x / 4.0 + y * 2.0 => (y + y) + x * 0.25 if x: f64");
    assert_eq!(verdict, Verdict::Tested);
    assert_has(grounds, &["timed out"]);
}
