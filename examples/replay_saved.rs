//! Replays a file from `uopc build`. It links neither the lowering nor the readers of programs, and so stays small.
//!
//! `replay_saved SAVED [var NAME VALUE | in NAME FILE | out NAME FILE]...`, where each FILE holds a buffer's bytes.
#![allow(unsafe_code)]

use std::error::Error;
use std::time::Instant;

use uopc::backends::cpu::Cpu;
use uopc::frontend::SavedExecutable;
use uopc::{CompileOptions, Registry};

const USAGE: &str = "usage: replay_saved SAVED [var NAME VALUE | in NAME FILE | out NAME FILE]...";

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (path, bindings) = args.split_first().ok_or(USAGE)?;

    let start = Instant::now();
    let saved = SavedExecutable::open(path)?;
    let device = Registry::empty().register(Cpu::replay_only()).open("cpu")?;
    // SAFETY: whoever names a file here trusts it as they would a program.
    let mut instance = unsafe { saved.load(&device, &CompileOptions::default()) }?.instantiate()?;
    eprintln!("ready in {} µs", start.elapsed().as_micros());

    let mut outputs = Vec::new();
    for binding in bindings.chunks(3) {
        match binding {
            [kind, name, value] if kind == "var" => instance.set_var(name, value.parse()?)?,
            [kind, name, file] if kind == "in" => instance.write_bytes(name, &std::fs::read(file)?)?,
            [kind, name, file] if kind == "out" => outputs.push((name, file)),
            _ => return Err(USAGE.into()),
        }
    }
    instance.run()?;
    for (name, file) in outputs {
        std::fs::write(file, instance.read_bytes(name)?)?;
    }
    Ok(())
}
