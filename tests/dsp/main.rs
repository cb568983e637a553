//! Device `dsp`: its rules, its intrinsics against QEMU, its instruction counts, and the FastRPC path on a fake.

mod counts;
mod failures;
mod fastrpc;
mod intrinsics;
mod rules;
#[path = "../support/mod.rs"]
mod support;

use std::process::{Command, ExitCode};

use support::Trial;
use uopc::uop::{Program, Role};
use uopc::{CompileOptions, Device, Instance};

/// A test that needs clang, lld and QEMU.
fn with_tools(name: &str, body: impl FnOnce(Device) + Send + 'static) -> Trial {
    let tools = [&["clang-19"][..], &["ld.lld-19"], &["qemu-hexagon", "qemu-hexagon-static"]];
    let found = tools.iter().try_for_each(|names| support::program(names).map(drop));
    support::test_with(name, found.and_then(|()| Device::open("dsp").map_err(|error| error.to_string())), body)
}

/// Half of the bytes are at the edges of their range.
fn noise(stream: usize, bytes: &mut [u8]) -> uopc::Result<()> {
    for (position, byte) in bytes.iter_mut().enumerate() {
        let mixed = ((stream << 32 | position) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40;
        *byte = [0, 127, 128, 255].get(mixed as usize % 8).copied().unwrap_or((mixed >> 8) as u8);
    }
    Ok(())
}

/// Runs a program on the device and on the evaluator, which must agree on every output.
fn agrees(device: &Device, program: &Program) -> Instance {
    let (graph, mut options) = (program.graph(), CompileOptions::default());
    options.allow_code = true;
    let named = |role| program.buffers().filter_map(|id| graph.buffer_decl(id)).filter(move |decl| decl.role == role);
    let [got, want] = [device.clone(), Device::open("interp").unwrap()].map(|device| {
        let mut instance = device.compile_with(program, &options).unwrap().instantiate().unwrap();
        for (stream, decl) in named(Role::Input).chain(named(Role::Weight)).enumerate() {
            instance.write_with(&decl.name, |bytes| noise(stream, bytes)).unwrap();
        }
        instance.run().unwrap();
        instance
    });
    for decl in named(Role::Output) {
        assert!(got.read_bytes(&decl.name).unwrap() == want.read_bytes(&decl.name).unwrap(), "{} differs", decl.name);
    }
    got
}

/// Whether the command line succeeds, and all that it prints.
fn uopc(prepare: impl FnOnce(&mut Command) -> &mut Command) -> (bool, String) {
    let output = prepare(&mut Command::new(env!("CARGO_BIN_EXE_uopc"))).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn main() -> ExitCode {
    support::run(
        [rules::all(), intrinsics::all(), counts::all(), failures::all(), fastrpc::all()].into_iter().flatten(),
    )
}
