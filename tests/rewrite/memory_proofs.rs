//! The prover on memory, loops and commands.

use uopc::rewrite::{Prover, Verdict};

use crate::assert_has;
use crate::proofs::{assert_refuted, assert_verdicts, judged};
use crate::support::{Trial, program, test_with, tests};

pub fn all() -> Vec<Trial> {
    let mut all = tests![
        drawn_programs_refute_wrong_rules,
        drawn_programs_pass_right_rules,
        what_cannot_be_run_is_unchecked,
        guards_are_assumed_only_if_asked
    ];
    all.push(test_with("memory_proofs::arrays_prove_and_refute", program(&["z3"]), |_| arrays_prove_and_refute()));
    all
}

fn drawn_programs_refute_wrong_rules() {
    assert_refuted(&[
        "load(p, i, _) => load(p, i)",
        "store(p, i, v, i < n) => store(p, i, v, i + -1 < n) if i: range",
        "store(p, i, load(p, i)) => group()",
        "after(p, _) => p",
        "load(after(p, store(p, i, v)), i) => v",
        "group(a @ store(...), b @ store(...)) => group(b, a)",
        "atomic.fold<add>(p, i, v) => store(p, i, v)",
        "reduce<add>(x, range(n)) => x * cast<x>(n) if x: int, x: scalar, min(n) >= 0",
        "reduce<add>(const(c), range(n)) => c * cast<c>(n) if c: int, c: scalar",
        "reduce<add>(where(r == i, v, 0), r) => substitute(v, r, i) if !depends(i, r)",
        "reduce<add>(x * k, r) => reduce<add>(x, r) * k if x: f32, !depends(k, r)",
        "reduce<max>(x * k, r) => reduce<max>(x, r) * k if x: f32, !depends(k, r) using factor",
        "end(s, r) => s if !depends(s, r)",
        "end(s, a @ range<serial>(_), b @ range<serial>(_)) => end(s, b, a)",
        "range(const(n)) => range(const(n - 1)) if n == 4",
        "seq(c, c) => seq(c)",
        "seq(a, b) => seq(b, a)",
        "call(k, a, b) => call(k, b, a)",
        "submit(q, a, b) => submit(q, b, a)",
        "transfer(q, to, from, n) => transfer(q, from, to, n)",
    ]);
}

fn drawn_programs_pass_right_rules() {
    for rule in [
        "n @ load(p, i, true) => load<n>(p, i)",
        "prefetch(v, ...) => v",
        "reduce<add>(x, r @ range(n)) => x * cast<x>(n) if x: int, x: scalar, min(n) >= 0, !depends(x, r)",
        "reduce<add>(x * k, r @ range(n)) => reduce<add>(x, r) * k if x: f32, min(n) > 0, !depends(k, r) using factor",
        "reduce<max>(reduce<max>(x, r), s) => reduce<max>(x, s, r)",
        "end(s, a @ range<loop>(_), b @ range<loop>(_)) => end(s, b, a)",
        "range<loop>(n) => range<unroll>(n)",
        "n @ pick(whole @ concat(xs...)) => xs[first_lane(n)] if n: scalar, len(xs...) == lanes(whole)",
        "seq(c @ copy(_, _), c) => seq(c)",
        "submit(q, a, b) => submit(q, seq(a, b))",
    ] {
        let (_, grounds) = judged(&mut Prover::with_z3("no such z3"), &format!("rule r: {rule}"));
        assert_has(grounds, &["tested", "firings in drawn programs"]);
    }
}

fn what_cannot_be_run_is_unchecked() {
    for (rule, reason) in [
        ("submit(q, barrier(q), c) => submit(q, c)", "how queues wait"),
        ("submit(q, c, s @ signal(q, _)) => submit(q, s, c)", "how queues wait"),
        ("transfer(q, to, from, n) => ccall(symbol<\"copy\">(q), to, from, n)", "`ccall` has no meaning"),
        ("tile.copy(to, to) => group()", "this `tile.copy` is beyond the prover"),
        ("reduce<add>(x, range(n)) => x if max(n) > 99999, max(n) < 5", "no drawn program fires it"),
    ] {
        assert_has(judged(&mut Prover::new(), &format!("rule r: {rule}")).1, &["unchecked", reason]);
    }
}

fn guards_are_assumed_only_if_asked() {
    let narrow = "rule r: n @ load(p, i) => load<n>(p, max(i, 0)) if n: scalar, n: i32";
    for mut prover in [Prover::new(), Prover::with_z3("no such z3")] {
        assert_eq!(judged(&mut prover, narrow).0, Verdict::Refuted);
        prover.assume_guards(true);
        assert_has(judged(&mut prover, narrow).1, &[if prover.has_z3() { "for guarded accesses" } else { "tested" }]);
        assert_eq!(judged(&mut prover, "rule r: n @ load(p, i, _) => load<n>(p, i)").0, Verdict::Refuted);
    }
}

fn arrays_prove_and_refute() {
    for rule in [
        "n @ load(p, i, g) => where(g, load(p, i), 0) if n: scalar, n: i32",
        "n @ load(after(p, store(p, i, v)), i) => v if n: scalar, v: scalar, v: f32, min(i) >= 0, max(i) < size(p)",
        "group(store(p, i, a, ...), last @ store(p, i, b)) => last if a: u8x2, b: u8x2",
        "store(p, i, v, false) => group() if v: i32",
        "concat(load(p, i), load(p, i + 1)) => load<u8x2>(p, i) if p: u8",
    ] {
        assert_has(judged(&mut Prover::new(), &format!("rule r: {rule}")).1, &["proved with arrays"]);
    }
    assert_verdicts(
        Verdict::Refuted,
        &[
            "rule r: n @ load(p, i, i != 123456) => load<n>(p, i)",
            "rule r: n @ load(p, i, _) => load<n>(p, i) if min(i) == 777",
            "rule r: store(p, i, v, v * 3 != 123456789) => store(p, i, v) if v: i32",
        ],
    );
}
