//! Rules, the matcher, and the tools around them.

mod built_in;
mod cli;
mod code;
mod docs;
mod errors;
mod instructions;
mod language;
mod matching;
mod memory_proofs;
mod mutants;
mod ops;
mod proofs;
mod search;
#[path = "../support/mod.rs"]
mod support;
mod symbolic;
mod tools;
mod x86;

use std::process::ExitCode;

use uopc::rewrite::PatternMatcher;
use uopc::uop::Graph;

const VARS: &str = "var a: i32; var b: i32; var u: u8; var x: f32; var y: f32; var v: f32x4; var c: bool; var d: bool
    var i in 0..=9; var j in 10..=19; var n; var w in -5..=5\n";

/// Rules that look right and are not, each with an expression of `a`, `u` or `x` that it matches.
const WRONG_RULES: [(&str, &str); 5] = [
    ("rule wrong: x * 0.0 => 0.0", "x * 0.0"),
    ("rule wrong: x + 0.0 => x", "x + 0.0"),
    ("rule wrong: (x * 4) // 4 => x if x: u8", "(u * 4) // 4"),
    ("rule wrong: cdiv(x, 8) => x >> 3 if x: i32", "cdiv(a, 8)"),
    ("rule wrong: x + 1 < x => false if x: i32", "a + 1 < a"),
];

fn rules(text: &str) -> PatternMatcher {
    PatternMatcher::parse("test.rules", text).unwrap()
}

/// An expression over [`VARS`].
fn expression(text: &str) -> (Graph, uopc::uop::Id) {
    Graph::parse("test.uop", &format!("{VARS}{text}")).unwrap()
}

fn rewritten(rules: &PatternMatcher, text: &str) -> uopc::Result<String> {
    let (mut graph, root) = expression(text);
    rules.bottom_up(&mut graph, root, &mut (), &mut ()).map(|result| graph.brief(result).to_string())
}

#[track_caller]
fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in:\n{text}"));
}

fn main() -> ExitCode {
    let areas = [
        built_in::all,
        cli::all,
        code::all,
        docs::all,
        errors::all,
        instructions::all,
        language::all,
        matching::all,
        memory_proofs::all,
        mutants::all,
        ops::all,
        proofs::all,
        search::all,
        symbolic::all,
        tools::all,
        x86::all,
    ];
    support::run(areas.into_iter().flat_map(|all| all()))
}
