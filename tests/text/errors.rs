//! Each message of the reader.

use uopc::ErrorKind;
use uopc::uop::{Graph, Program, limits};

#[test]
fn an_error_shows_its_place_and_line() {
    let error = Graph::parse("bad.uop", "var a: i32\r\nvar b: f32\r\n\ta + b # mixed\r\n").unwrap_err();
    let first = "bad.uop:3:4: add<i32>(i32, f32): its operands must have one dtype";
    let drawn = if cfg!(feature = "diagnostics") { "\n  |\n3 |     a + b # mixed\n  |       ^" } else { "" };
    assert_eq!((error.kind(), error.to_string()), (ErrorKind::Invalid, format!("{first}{drawn}")));
}

#[test]
fn each_fault_names_its_cause() {
    for (text, cause) in [
        ("", "1:1: expected a program, a kernel or an expression, found the end of the text"),
        ("uop 2", "1:5: this is version 2, and uopc reads version 1"),
        ("# old\r1", "1:6: a carriage return stands alone"),
        ("1 $ 2", "1:3: unexpected character `$`"),
        ("1 + é", "1:5: unexpected character `é`"),
        ("program \"a", "1:9: this string never ends"),
        ("program \"\\q\"", "unknown escape"),
        ("program a\nprogram b", "2:1: a file holds one program"),
        ("1 +", "1:4: expected an expression"),
        ("(1", "expected `)`"),
        ("1 2", "1:3: expected the end of the line, found `2`"),
        ("1\n2", "2:1: a file that is no program has one result"),
        ("12abc", "this is no number"),
        ("1 < 2 < 3", "1:7: comparisons do not chain"),
        ("1 <= 2", "only guards have `<=` and `>=`"),
        ("true && false", "values are joined with `&` and `|`"),
        ("a @ 1", "only a pattern can bind a name"),
        ("group(...)", "only rules have `...`"),
        ("...", "`...` can stand only among the sources of an op"),
        ("missing", "unknown name `missing`"),
        ("launch(1)", "unknown op or kernel `launch`"),
        ("cast<f33>(1)", "1:6: unknown dtype `f33`"),
        ("var a: f33", "expected a dtype, found `f33`"),
        ("cast<f32, i32>(1)", "a node has one dtype and one argument"),
        ("range<step 2>(1)", "unknown argument `step`"),
        ("range<axis 1 fast>(1)", "expected a kind of axis"),
        ("range<axis -1>(1)", "-1 is out of range for an axis number"),
        ("cast(1)", "nothing gives this a dtype"),
        ("local<size 4>()", "`local` needs sources or a dtype"),
        ("add(i32(1))", "it needs 2 sources, not 1"),
        ("u8(256)", "256 is not a value of u8"),
        ("i32(1) + 0.5", "0.5 is not a value of i32"),
        ("f32(1, 2)", "`f32(..)` takes one value"),
        ("f32(i32(1))", "this is i32, not f32; `cast<f32>(..)` converts"),
        ("a = 1\na = 2", "2:1: `a` is defined twice"),
        ("var nan", "`nan` cannot be a name"),
        ("var n in 3..=2", "has min 3 above max 2"),
        ("1 = 2", "only a name or `buffer[index]` can stand before `=`"),
        ("kernel add() {}", "this names an op or a dtype; write `kernel other \"add\"(..)`"),
        ("kernel k() { for i {} }", "unknown range `i`"),
        ("kernel k(p: f32[1]) { p[range(2)] = 1 }", "range 0 is used but never closed"),
        ("kernel k(p: f32[1]) { for i in 2 { p[i] = 1 }\n p[i] = 2 }", "2:4: unknown name `i`"),
        ("op add(a: u8) -> u8", "`add` already names an op or a dtype"),
        ("op f(a: u8) -> i8 { a }", "the meaning of `f` is u8, not i8"),
        ("input x: f32[4]\n1", "its steps must be void"),
    ] {
        let message = Graph::parse("bad.uop", text).expect_err(text).to_string();
        assert!(message.starts_with("bad.uop:") && message.contains(cause), "{text}\n{message}");
    }
}

#[test]
fn the_verifier_points_at_the_call() {
    let text = "input x: f32[4]\nkernel k(p: f32[4]) { p[0] = 1 }\n\nk(x)";
    let message = Program::parse("bad.uop", text).unwrap_err().to_string();
    assert!(message.starts_with("bad.uop:4:1: call 0, of kernel \"k\": it writes input \"x\""), "{message}");
}

#[test]
fn input_past_a_limit_is_refused() {
    let nested = |depth| format!("{}1{}", "neg(".repeat(depth), ")".repeat(depth));
    assert!(Graph::parse("deep.uop", &nested(limits::TEXT_NESTING)).is_ok());
    let meanings: String = (0..20).map(|level| format!("op g{}(a: u8) -> u8 {{ g{level}(a) }}\n", level + 1)).collect();
    for (text, cause) in [
        (nested(limits::TEXT_NESTING + 1), "brackets nest past the limit of 256"),
        ("for i in 1 { ".repeat(1000), "brackets nest past the limit of 256"),
        (format!("op g0(a: u8) -> u8\n{meanings}"), "meanings nest past the limit of 16"),
        ("pick<lanes 0..9999>(1)".into(), "a vector has at most 4096 lanes"),
        // The name is unknown, so these are refused before anything is built.
        (format!("x{}", "+x".repeat(limits::NODES + 1)), "the text has more than 16777216 nodes"),
        (format!("group({})", "x,".repeat(limits::EXPRESSION_PARTS + 1)), "the expression has more than 4194304 parts"),
        (" ".repeat(limits::FILE_BYTES as usize + 1), "the text is past the limit"),
    ] {
        let error = Graph::parse("deep.uop", &text).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(cause), "{error}");
        assert!(error.to_string().len() < 500);
    }
}
