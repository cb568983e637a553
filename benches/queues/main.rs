//! What the command half costs: `cargo bench --bench queues`.

#[cfg(feature = "opencl")]
mod opencl;

use std::fmt::Write;
use std::time::Instant;

use uopc::encode;
use uopc::lower::{self, Options};
use uopc::uop::Program;
use uopc::{CompileOptions, Device, Instance, Registry, Result};

/// `y = x + calls`. Every `hop` calls the value moves to the other of two devices.
fn chain(calls: usize, devices: [&str; 2], hop: usize) -> Result<Program> {
    let mut text = format!("input t0 \"x\": f32[16] on {:?}\n", devices[0]);
    text += "kernel next(to: f32[16], from: f32[16]) { for i in 16 { to[i] = from[i] + 1 } }\n";
    for call in 1..=calls {
        let (role, step) =
            (if call == calls { "output" } else { "temp" }, if call % hop == 0 { "copy" } else { "next" });
        _ = writeln!(text, "{role} t{call}: f32[16] on {:?}\n{step}(t{call}, t{})", devices[call / hop % 2], call - 1);
    }
    Program::parse("chain.uop", &text)
}

fn unfused() -> CompileOptions {
    let mut options = CompileOptions::default();
    options.lower = Options::default().with_fuse(false);
    options
}

fn chain_instance(device: &str) -> Result<Instance> {
    let program = chain(1000, [device; 2], usize::MAX)?;
    let mut instance = Device::open(device)?.compile_with(&program, &unfused())?.instantiate()?;
    instance.write("x", &[0f32; 16])?;
    Ok(instance)
}

/// The median of each in microseconds. They take turns, so that a busy machine slows all alike.
fn medians<const N: usize>(rounds: usize, mut contenders: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..rounds {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            let started = Instant::now();
            contender()?;
            times.push(started.elapsed().as_secs_f64() * 1e6);
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[rounds / 2]
    }))
}

fn encoding(name: &str, devices: [&str; 2], hop: usize) -> Result<()> {
    let registry = Registry::new();
    let target = |device: Option<&str>| Ok(registry.target(device.unwrap_or(devices[0]))?.expect("it has a target"));
    let lowered = |calls| lower::lower_across(&chain(calls, devices, hop)?, &target, &unfused().lower);
    let model = |device: &str| Ok(registry.describe(device)?.queues);
    let encode = |program| encode::encode(program, devices[0], &model, &encode::Options::default()).map(drop);
    let (few, many) = (lowered(10_000)?, lowered(100_000)?);
    let [few, many] = medians(3, [&mut || encode(&few), &mut || encode(&many)])?.map(|micros| micros / 1e3);
    println!("encode, {name}: 10,000 calls in {few:.1} ms, 100,000 in {many:.1} ms ({:.1} times)", many / few);
    Ok(())
}

fn launches() -> Result<()> {
    let mut instance = chain_instance("cpu")?;
    println!("cpu: a chain of 1,000 launches in {:.2} us", medians(2001, [&mut || instance.run()])?[0]);
    Ok(())
}

fn main() -> Result<()> {
    launches()?;
    encoding("cpu", ["cpu"; 2], usize::MAX)?;
    #[cfg(feature = "opencl")]
    {
        encoding("opencl", ["opencl:groups"; 2], usize::MAX)?;
        encoding("cpu and opencl in turns", ["cpu", "opencl:groups"], 10)?;
        opencl::launches()?;
    }
    Ok(())
}
