//! Loops whose points meet, and loads beside stores.

use uopc::Device;
use uopc::lower::{self, Options, Stage};
use uopc::uop::{Op, Program};

use crate::harness::{count, first_result, parse, routes, targets};

/// A kernel on `p`, which starts as 0, 1, 2, ...
fn program(size: usize, body: &str) -> String {
    format!(
        "output p: i32[{size}]
kernel start(p: i32[{size}]) {{ for i in {size} {{ p[i] = cast<i32>(i) }} }}
kernel k(p: i32[{size}]) {{
{body}
}}
start(p); k(p)"
    )
}

#[track_caller]
fn assert_gives(body: &str, want: &[i32]) {
    let (program, want) =
        (parse(&program(want.len(), body)), Vec::from_iter(want.iter().map(|&value| f64::from(value))));
    for device in routes().into_iter().map(|(device, ..)| device).chain(["interp"]) {
        assert_eq!(first_result(&program, device, 0), want, "{device}");
    }
    let again = parse(&program.to_string());
    assert_eq!(again.graph().fingerprint(again.root()), program.graph().fingerprint(program.root()), "{program}");
}

#[test]
fn stores_that_meet_accumulate() {
    assert_gives("for i in 2000 { p[1] = p[1] + cast<i32>(i) }", &[0, 1_999_001]);
    assert_gives("for i in 30000 { p[i % 3] = p[i % 3] + 1 }", &[10_000, 10_001, 10_002]);
    assert_gives("for i in 8 { p[i // 4 + 1] = 2 * p[i // 4 + 1] }", &[0, 16, 32]);
    assert_gives("for i in 9, j in 2 { p[j] = max(cast<i32>(i * 7 % 9 + j), p[j]) }", &[8, 9]);
    assert_gives("for i in range<vector>(8) { p[i % 2] = p[i % 2] + 1 }", &[4, 5]);
    assert_gives("for i in range<thread>(9000) { p[0] = p[0] - 1 }", &[-9000]);
    assert_gives("for i in 5 { p[0] = p[0] + 1; p[i % 2] = p[i % 2] + 10 }", &[35, 21]);
    assert_gives("for i in 4 { for j in i { p[j] = p[j] + 1 } }", &[3, 3, 3, 3]);
}

#[test]
fn one_buffer_in_two_slots_accumulates_too() {
    let program = parse(
        "state s: i32[1]
         kernel clear(s: i32[1]) { s[0] = 0 }
         kernel k(to: i32[1], from: i32[1]) { for i in 100 { to[0] = from[0] + cast<i32>(i) } }
         clear(s); k(s, s)",
    );
    for device in ["interp", "cpu"] {
        assert_eq!(first_result(&program, device, 0), [4950.0], "{device}");
    }
}

#[test]
fn an_update_whose_points_cannot_meet_stays_parallel() {
    let listing = |index: &str| {
        let text = format!(
            "var n in 1..=64\n{}",
            program(8192, &format!("for i in 64, j in n {{ p[{index}] = p[{index}] + 1 }}"))
        );
        lower::lower_to(&parse(&text), &targets()[0], &Options::default(), Stage::Input).unwrap().to_string()
    };
    for index in ["i * 64 + j", "4095 - j * 64 - i", "i // 8 * 64 + i % 8 * 512 + j", "i * n + j"] {
        assert!(!listing(index).contains("serial"), "{index}");
    }
    assert_eq!(listing("i // 2 * 64 + j").matches("serial").count(), 1);
    assert_eq!(listing("i * 32 + j").matches("serial").count(), 2);
}

#[test]
fn a_loop_that_the_index_leaves_out_becomes_a_reduction() {
    let program = parse(&program(64, "for i in 64, k in 50 { p[i] = p[i] + cast<i32>(i ^ k) }"));
    let lowered = lower::lower_to(&program, &targets()[0], &Options::default(), Stage::Input).unwrap();
    assert_eq!((count(&lowered, Op::Reduce), count(&lowered, Op::After)), (1, 0));
}

#[test]
fn a_load_sees_the_stores_that_are_written_above_it() {
    assert_gives("for i in 2 { p[i] = p[i] + 5; p[i + 2] = p[i + 2] - p[i] }", &[5, 6, -3, -3]);
    assert_gives("for i in range<vector>(2) { p[i] = p[i] + 5; p[i + 2] = p[i] }", &[5, 6, 5, 6]);
    assert_gives("for i in 3 { p[i] = 7 }; k = range(3); p[3] = reduce<add>(p[k], k)", &[7, 7, 7, 21]);
    assert_gives("for i in range<serial>(3) { p[0] = p[0] * 2 + 1; p[i + 1] = p[0] }", &[7, 1, 3, 7]);
}

#[test]
fn a_load_does_not_see_the_stores_that_are_written_below_it() {
    assert_gives("for i in 2 { old = p[i]; p[i] = p[i + 2]; p[i + 2] = old }", &[2, 3, 0, 1]);
    assert_gives("for i in 2 { old = p[i]; p[i] = old + 5; p[i + 2] = old }", &[5, 6, 0, 1]);
    assert_gives("k = range(3); sum = reduce<add>(p[k], k); p[1] = 50; p[0] = sum", &[3, 50, 2]);
    assert_gives("p[0] = 4; first = p[0]; p[0] = 9; p[1] = first", &[9, 4]);
    assert_gives("first = p[1]; for i in range<serial>(3) { p[1] = p[1] * 2 + first }", &[0, 15]);
}

#[test]
fn a_load_that_is_gated_off_meets_nothing() {
    let body = "for i in 2 { for t in range<serial>(3) { p[i * 3 + t] = p[i * 3 + t] + p[i * 3 + t - 1 if t > 0] } }";
    assert_gives(body, &[0, 1, 3, 3, 7, 12]);
}

#[test]
fn a_conflict_that_shows_is_refused_with_its_line() {
    for body in [
        "for i in 63 { p[i] = p[i + 1] }",
        "for i in 40 { p[i + 24] = p[i] * 2 }",
        "for i in 64 { p[i] = p[63 - i] }",
        "for i in 8, j in 8 { p[i * 8 + j] = p[j * 8 + i] }",
        "for i in 64 { p[i] = p[i] - p[0] }",
        "for i in 64 { p[0] = p[0] * 2 + 1 }",
        "k = range(64); for i in 64 { p[i] = reduce<max>(p[k], k) }",
    ] {
        let error = Program::parse("k.uop", &program(64, body)).unwrap_err().to_string();
        assert!(error.starts_with("k.uop:4:") && error.contains("of \"p\", which another writes"), "{body}: {error}");
    }
}

#[test]
fn loops_that_only_look_like_conflicts_run() {
    assert_gives("for i in 2 { p[i] = p[i + 2] }", &[2, 3, 2, 3]);
    assert_gives("for i in 3 { p[i if i % 2 == 0] = p[i + 1] }", &[1, 1, 3, 3]);
    let rows = "k = range(2); for i in 2 { top = reduce<max>(p[i * 2 + k], k); for j in 2 { p[i * 2 + j] = p[i * 2 + j] - top } }";
    assert_gives(rows, &[-1, 0, -1, 0]);
}

#[test]
fn the_evaluator_reports_a_conflict_that_data_makes() {
    for (places, races) in [([0, 1, 2, 3], false), ([0, 1, 2, 1], true), ([0, 3, 2, 3], true)] {
        let text = "state p: i32[4]; input at: i32[4]
            kernel k(p: i32[4], at: i32[4]) { for i in 4 { p[i] = p[cast<index>(at[i])] * 3 } }
            k(p, at)";
        let mut instance = Device::open("interp").unwrap().compile(&parse(text)).unwrap().instantiate().unwrap();
        instance.write("at", &places).unwrap();
        let error = instance.run().err().map(|error| error.to_string());
        assert_eq!(error.as_ref().is_some_and(|error| error.contains("which another writes")), races, "{error:?}");
        assert_eq!(error.is_some(), races);
    }
}
