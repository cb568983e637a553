//! What needs no x86 processor. `tests/rewrite/x86.rs` runs the same programs, and compares them with the evaluator.

use std::collections::BTreeSet;

use super::{Isa, Route, X86, assemble, select};
use crate::lower::{Options, Stage, lower_observed};
use crate::rewrite::Stats;
use crate::uop::Program;

/// Sums of products for each dot product, and two with weights of four bits, of which one has a half as its scale.
fn products() -> impl Iterator<Item = String> {
    let scale = "cast<f32>(bitcast<f16>(cast<u16>(b[0]) | cast<u16>(b[1]) << 8))";
    let unpacked = format!("cast<i32>(cast<f32>(b[k] & 15) * {scale} + cast<f32>(b[k] >> 4) * ({scale} * -8.0))");
    let signed = "cast<i32>(cast<f32>(a[k] << 4 >> 4) * 0.5 + cast<f32>(a[k] >> 4))".into();
    ["cast<i32>(b[k] & 15)".into(), "cast<i32>(b[k]) - 300".into(), unpacked, signed].into_iter().map(|right| {
        format!(
            "input a: i8[256]; input b: u8[256]; output c: i32[1]
            kernel sum(c: i32[1], a: i8[256], b: u8[256]) {{ k = range(256); c[0] = reduce<add>(cast<i32>(a[k]) * ({right}), k) }}
            sum(c, a, b)"
        )
    })
}

/// A sum over blocks of integers.
const BLOCKS: &str = "input a: i8[256]; input s: f32[8]; output c: f32[1]
    kernel sum(c: f32[1], a: i8[256], s: f32[8]) {
      b = range(4); k = range(32); at = b * 32 + k
      c[0] = reduce<add>(cast<f32>(reduce<add>(cast<i32>(a[at]) * cast<i32>(a[at + 128]), k)) * s[b], b)
    }
    sum(c, a, s)";

#[test]
fn every_rule_fires() {
    let (mut all, mut fired) = (BTreeSet::new(), BTreeSet::new());
    for isa in Isa::ALL {
        let (target, mut stats) = (X86.target(Some(isa.name())).unwrap(), Stats::new());
        let forms = include_str!("../../../tests/rewrite/x86.uop");
        let own = [forms, BLOCKS, include_str!("../../../tests/kernels/four_bit_blocks.uop")].map(String::from);
        for text in crate::conform::kernel_programs(target.vector_bytes()).chain(own).chain(products()) {
            let program = Program::parse("case", &text).unwrap();
            lower_observed(&program, &target, &Options::default(), Stage::Source, &mut stats).unwrap();
        }
        let rules = select::rules(isa).unwrap();
        all.extend(rules.rules().map(ToString::to_string));
        fired.extend(rules.rules().filter(|rule| stats.hits(rule) > 0).map(ToString::to_string));
    }
    assert!(all == fired, "nothing fires {:?}", all.difference(&fired).collect::<Vec<_>>());
}

#[test]
fn bad_assembly_is_refused_with_its_cause() {
    for (source, cause) in [
        ("vaddps y3, q0, q1", "line 1: cannot assemble `vaddps y3, q0, q1`"),
        ("\nfrobnicate q0", "line 2: cannot assemble"),
        ("xchg q0, q1", "cannot assemble"),
        ("mov q3, [c0]", "cannot assemble"),
        (".data 1", "cannot assemble"),
        (".frame 99999999", "cannot assemble"),
        ("add q3, 1", "register 3 is read before it is written"),
        ("vaddps y3, y0, y1", "register 0 is used both as"),
        ("vpxord z3, z3, z3", "cannot assemble"),
        (".isa avx512", "the code is for avx512, and the processor has only avx2"),
        (".loop\n.end", "do not nest"),
        (".if e\nmov q3, 1\n.end\nadd q0, q3", "no registers fit"),
        ("mov q3, [q0 + q1*3]", "cannot assemble"),
    ] {
        let error = assemble::binary(source, Isa::Avx2).map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{source:?}: {error}");
    }
}
