//! Kernels written by hand, in forms that frameworks do not produce.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Stage};

use crate::harness::{Case, parse, routes};

#[test]
fn odd_kernels_keep_their_meaning() {
    for text in [
        include_str!("written/load_in_own_gate.uop"),
        include_str!("written/load_in_own_index.uop"),
        include_str!("written/local_in_unrolled_loop.uop"),
    ] {
        for (device, target, _) in routes() {
            Case::new(text, 0).check_on(device, &target, Stage::Source);
        }
    }
}

#[test]
fn too_many_copies_are_refused() {
    let program = parse(include_str!("written/endless_unrolling.uop"));
    let error = lower::lower(&program, &cpu::target(), &Options::default()).unwrap_err().to_string();
    assert!(error.contains("not a small constant"), "{error}");
}

#[test]
fn an_axis_number_must_leave_room_for_more() {
    let error = uopc::uop::Graph::parse("test.uop", "range<axis 4294967295 loop>(4)").unwrap_err().to_string();
    assert!(error.contains("must be below"), "{error}");
}
