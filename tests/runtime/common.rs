//! Small programs, and short ways to run them.

// Each test binary uses a part of this.
#![allow(dead_code)]

use std::fmt::{Debug, Write};

use uopc::uop::Program;
use uopc::{CompileOptions, Device, Instance};

/// `y = x + 1`, and `total += x`.
pub const STEP: &str = "
    input x: i32[8]
    output y: i32[8]
    state total: i32[8]
    kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }
    kernel gather(to: i32[8], from: i32[8]) { for i in 8 { to[i] = to[i] + from[i] } }
    next(y, x)
    gather(total, x)
";

pub fn program(text: &str) -> Program {
    Program::parse("test.uop", text).unwrap()
}

pub fn options(change: impl FnOnce(&mut CompileOptions)) -> CompileOptions {
    let mut options = CompileOptions::default();
    options.cache_dir = Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/cache").into());
    change(&mut options);
    options
}

pub fn instance_with(device: &Device, text: &str, change: impl FnOnce(&mut CompileOptions)) -> Instance {
    device.compile_with(&program(text), &options(change)).unwrap().instantiate().unwrap()
}

pub fn instance(device: &Device, text: &str) -> Instance {
    instance_with(device, text, |_| {})
}

/// `y = x + calls`, one call at a time.
pub fn chain(calls: usize) -> String {
    let mut text = String::from("input t0 \"x\": i32[8]\n");
    (1..calls).for_each(|call| writeln!(text, "temp t{call}: i32[8]").unwrap());
    writeln!(text, "output t{calls} \"y\": i32[8]").unwrap();
    text += "kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }\n";
    (1..=calls).for_each(|call| writeln!(text, "next(t{call}, t{})", call - 1).unwrap());
    text
}

#[track_caller]
pub fn fails<T: Debug>(outcome: uopc::Result<T>, cause: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}
