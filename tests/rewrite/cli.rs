//! The flags of the subcommands that `docs/rules.md` does not show.

use std::path::Path;
use std::process::Command;

use crate::assert_has;
use crate::support::{Trial, tests};

pub fn all() -> Vec<Trial> {
    tests![
        rewrite_takes_its_flags,
        prove_says_that_z3_is_missing,
        prove_fails_on_what_it_cannot_check,
        a_counterexample_is_a_file_that_shows_the_fault,
        bisect_and_viz_write_files,
        check_passes_only_what_it_compared,
        snapshot_needs_no_crate,
        lower_and_encode_are_watched,
    ]
}

/// The exit status, and standard error followed by standard output.
pub fn uopc(folder: &Path, arguments: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uopc"));
    let output = command.args(arguments.split_whitespace()).current_dir(folder).output().unwrap();
    (output.status.code(), String::from_utf8([output.stderr, output.stdout].concat()).unwrap())
}

const ROOTS: &str = "input x: f32[99]; output y: f32[1]
    kernel k(y: f32[1], x: f32[99]) { r = range(99); y[0] = reduce<add>(TERM, r) }
    k(y, x)";

#[track_caller]
fn expect(arguments: &str, status: i32, parts: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("value.uop", "var a: i8\n(a * 1) ^ 0"),
        ("other.uop", "var a: i8\na + 1"),
        (
            "program.uop",
            "input x: f32[4]; output y: f32[4]\nkernel k(a: f32[4], b: f32[4]) { for i in 4 { a[i] = b[i] * 0 } }\nk(y, x)",
        ),
        ("roots.uop", &ROOTS.replace("TERM", "sqrt(x[r])")),
        ("nans.uop", &ROOTS.replace("TERM", "sqrt(-1.0 - x[r] * x[r])")),
        ("waits.rules", "rule idle: barrier(_) => seq()\nrule silent: signal(_, _) => seq()"),
        ("roots.rules", "rule wrong: sqrt(x) => log2(x)"),
        ("wrong.rules", "rule wrong: x * 0.0 => 0.0\nrule hidden: y * 0.0 => y"),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let (found, text) = uopc(folder.path(), arguments);
    assert_eq!(found, Some(status), "{text}");
    assert_has(text, parts);
    folder
}

fn rewrite_takes_its_flags() {
    expect("rewrite value.uop", 0, &["var a: i8\na\n"]);
    expect("rewrite value.uop --disable or_zero --order top-down", 0, &["\na ^ 0\n"]);
    expect("rewrite value.uop --disable nothing", 1, &["error: there is no rule `nothing`"]);
    expect("rewrite value.uop --stats --check", 0, &["tries", "mul_one (algebra.rules:", "2 firings agree"]);
    expect("rewrite value.uop --equals other.uop", 1, &["not shown to be equal"]);
    expect("rewrite program.uop --fast-math", 0, &["] = 0.0"]);
    expect("rewrite program.uop --rules wrong.rules --check", 1, &["warning: rule hidden", "changes a result"]);
    expect("rewrite value.uop --rules roots.rules", 0, &["rule wrong (roots.rules:1) never fired: no node has the op"]);
    expect("rewrite missing.uop", 1, &["error: missing.uop"]);
}

fn prove_says_that_z3_is_missing() {
    expect("prove --z3 ./missing --only mul_one", 0, &["cannot run ./missing", "tested exactly", "1 rule, 1 tested"]);
    expect("prove --z3 ./missing wrong.rules --only wrong", 1, &["1 rule, 1 refuted"]);
    expect("prove --only nothing", 1, &["there is no text rule `nothing`"]);
}

fn prove_fails_on_what_it_cannot_check() {
    expect("prove waits.rules", 1, &["2 rules, 2 unchecked", "`--allow-unchecked idle,silent`"]);
    expect("prove waits.rules --allow-unchecked idle", 1, &["`--allow-unchecked silent`"]);
    expect("prove waits.rules --allow-unchecked idle,silent", 0, &["2 rules, 2 unchecked"]);
    expect("prove wrong.rules --allow-unchecked wrong,hidden", 1, &["2 refuted"]);
}

fn a_counterexample_is_a_file_that_shows_the_fault() {
    for rule in ["x + 0.0 => x", "n @ load(p, i, _) => load<n>(p, i)", "after(p, _) => p", "seq(c, c) => seq(c)"] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("own.rules"), format!("rule wrong: {rule}")).unwrap();
        assert_eq!(uopc(folder.path(), "prove own.rules -o found").0, Some(1));
        let (status, text) = uopc(folder.path(), "rewrite found/wrong.uop --rules own.rules --check");
        assert!(status == Some(1) && text.contains("changes a result"), "{rule}: {text}");
        if !rule.starts_with('x') {
            let (_, rewritten) = uopc(folder.path(), "rewrite found/wrong.uop --rules own.rules");
            std::fs::write(folder.path().join("rewritten.uop"), rewritten).unwrap();
            let [before, after] =
                ["found/wrong.uop", "rewritten.uop"].map(|file| uopc(folder.path(), &format!("run {file} -d interp")));
            assert!(before.0 == Some(0) && after.0 == Some(0) && before.1 != after.1, "{rule}: {before:?} {after:?}");
        }
    }
}

fn check_passes_only_what_it_compared() {
    expect("check roots.uop --against interp", 0, &["ok "]);
    expect(
        "check roots.uop --against interp --rules roots.rules",
        1,
        &["with positive inputs: \"y\": the relative error"],
    );
    expect("check nans.uop --against interp", 1, &["\"y\": no element is finite"]);
}

fn bisect_and_viz_write_files() {
    for (arguments, status, file, content) in [
        ("bisect program.uop --rules wrong.rules --no-cache -o small.uop", 1, "small.uop", "* 0.0"),
        ("viz program.uop -o page.html", 0, "page.html", "<!doctype html>"),
        ("viz program.uop --stage simplify -o graph.dot", 0, "graph.dot", "digraph"),
    ] {
        assert_has(std::fs::read_to_string(expect(arguments, status, &[]).path().join(file)).unwrap(), &[content]);
    }
}

fn snapshot_needs_no_crate() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let expect = |flag: &str, status: i32, parts: &[&str]| {
        let (own, text) = uopc(folder.path(), &format!("snapshot . {flag}"));
        assert_eq!(own, Some(status), "{text}");
        assert_has(text, parts);
    };
    let program = "state y: i32[1]; kernel k(y: i32[1]) { y[0] = y[0] ^ 5 }; k(y)";
    write("late.rules", "rule late: x ^ 5 => x ^ 77");
    write(
        "a.uop",
        &format!("\u{feff}# run: stage guard\r\n# Note: a comment\r\n# rules: decompose=late.rules\r\n{program}"),
    );
    expect("", 1, &["it has no snapshot", "^ 77"]);
    expect("--bless", 0, &["0 passed, 1 blessed"]);
    expect("", 0, &["1 passed, 0 blessed, 0 failed"]);
    write("a.uop", &format!("# run: stage simplify\n# rules: decompose=late.rules\n{program}"));
    expect("", 1, &["it differs", "\n-  p0[0] = p0[0] ^ 77", "\n+  p0[0] = p0[0] ^ 5"]);
    write("a.uop", &format!("# run: rewrite\n# rule: late.rules\n{program}"));
    expect("--bless", 1, &["unknown header `rule:`"]);
    let (status, text) = uopc(Path::new(env!("CARGO_MANIFEST_DIR")), "snapshot snapshots");
    assert_eq!(status, Some(0), "{text}");
}

fn lower_and_encode_are_watched() {
    let folder = tempfile::tempdir().unwrap();
    let program = "state y: i32[1]; kernel k(y: i32[1]) { y[0] = y[0] ^ 5 }; k(y)";
    let rules = "rule hit: x ^ 5 => x ^ 77\nrule miss: x ^ const(c) => x if c == 0";
    for (name, text) in [("k.uop", program), ("own.rules", rules)] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    for (line, status, parts, absent) in [
        (
            "lower --rules own.rules",
            0,
            &["^ 77", "rule miss (own.rules:2) never fired: at `", "`c == 0` fails"][..],
            "rule hit",
        ),
        ("lower --rules own.rules --disable hit --disable miss", 0, &["^ 5"], "warning"),
        ("lower --rules decompose=own.rules --stage simplify", 0, &["^ 5"], "warning"),
        ("lower --rules decompose=own.rules --why hit", 0, &["it fires, and gives"], "declines"),
        ("lower --trace", 0, &["(c/c.rules:", "# end of stage select"], "queue.rules"),
        ("encode --trace --stats", 0, &["queue.rules:", "nodes visited"], "warning"),
        ("encode --disable nothing", 1, &["there is no rule `nothing`"], "warning"),
        ("lower --why nothing", 1, &["there is no rule `nothing`"], "warning"),
    ] {
        let (own, text) = uopc(folder.path(), &format!("{line} k.uop -d cpu:generic"));
        assert!(own == Some(status) && !text.contains(absent), "{line}: {text}");
        assert_has(text, parts);
    }
}
