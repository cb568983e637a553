//! Replays a file from `uopc build`. It links neither the lowering nor a compiler, and so stays small.
//!
//! `replay_saved FILE [DATA.safetensors | NAME=VALUE]...`
#![allow(unsafe_code)]

use std::error::Error;
use std::time::Instant;

use uopc::backends::cpu::Cpu;
use uopc::frontend::{Inputs, SavedExecutable, TensorFiles};
use uopc::{CompileOptions, Registry};

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let path = args.next().ok_or("usage: replay_saved FILE [DATA.safetensors | NAME=VALUE]...")?;

    let start = Instant::now();
    let saved = SavedExecutable::open(path)?;
    let device = Registry::empty().register(Cpu::replay_only()).open("cpu")?;
    // SAFETY: whoever names a file here trusts it as they would a program.
    let mut instance = unsafe { saved.load(&device, &CompileOptions::default()) }?.instantiate()?;
    eprintln!("ready in {:.1?}", start.elapsed());

    let (interface, mut inputs) = (saved.interface()?, Inputs::default());
    for arg in args {
        inputs = match arg.split_once('=') {
            Some((name, value)) => inputs.with_var(name, value.parse()?),
            None => inputs.with_tensors(TensorFiles::open(arg)?),
        };
    }
    inputs.bind(&interface, &mut instance)?;
    instance.run()?;
    for (name, tensor) in interface.read_results(&instance)? {
        println!("{name}: {tensor}");
    }
    Ok(())
}
