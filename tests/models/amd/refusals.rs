//! The models refuse packets that have been tampered with, and the backends a kernel that does not fit its launch.
#![allow(unsafe_code)]

use std::time::Duration;

use serde_json::Value;
use uopc::exec::Image;
use uopc::uop::Program;
use uopc::{CompileOptions, Device, Result};

use crate::common::{SUMS, named, needing, open};
use crate::support::Trial;

/// Runs [`SUMS`] after a change to its command buffer.
fn run_changed(device: &Device, change: impl FnOnce(&mut Value)) -> Result<()> {
    let mut options = CompileOptions::default();
    options.lower = options.lower.with_fuse(false);
    let bytes = device.registry().build(&Program::parse("sums", SUMS)?, device.name(), &options)?.to_bytes();
    let (header, binaries) = bytes[12..].split_at(u64::from_le_bytes(bytes[4..12].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    change(&mut header["buffers"][0][0]);
    let header = header.to_string();
    let image =
        Image::from_bytes(&[&bytes[..4], &(header.len() as u64).to_le_bytes(), header.as_bytes(), binaries].concat())?;
    // SAFETY: only what the model reads has changed, and it checks every address.
    let mut instance = unsafe { device.load(&image, &options) }?.instantiate()?;
    instance.set_timeout(Duration::from_secs(30));
    instance.set_var("n", 1).and_then(|()| instance.write("x", &[1; 64])).and_then(|()| instance.run())
}

/// Replaces a 32-bit number wherever the stream or a slot has it.
fn replace(commands: &mut Value, old: u32, new: u32) {
    let [old_bytes, new_bytes] = [old, new].map(|word| word.to_le_bytes().map(Value::from));
    let stream = commands["stream"].as_array_mut().unwrap();
    stream.chunks_mut(4).filter(|word| *word == old_bytes).for_each(|word| word.clone_from_slice(&new_bytes));
    commands["slots"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .filter(|slot| **slot == old)
        .for_each(|slot| *slot = new.into());
}

fn wrong_packets_are_refused() {
    let cases = [
        ("amd:model", 0x3f0, 0, "stale caches"),
        ("amd:model", 0xc3f0, 0x3f0, "stale caches"),
        ("amd:model", 0xc3f1, 0xc3f0, "stale caches"),
        ("amd:model", 0x70_f514, 0x514, "leaves results in the L2 cache"),
        ("amd:model", 0x8005, 5, "waves have the wrong size"),
        ("amd:model", 0x228, 0x229, "never set"),
        ("amd:model", 0xc003_1500, 0xc002_1500, "no PM4 packet"),
        ("amd:model", 0xfff_0004, 0xf_0004, "a poll gives up"),
        ("amd:model", 0x3_0005, 0x3_0007, "no SDMA header"),
        ("hsa:model", 0x1503, 0x0503, "before the system can see"),
        ("hsa:model", 0x3_1502, 0x1502, "reserved bits"),
    ];
    for (name, old, new, expected) in cases {
        let error = run_changed(&open(name, 0, &[]).0, |commands| replace(commands, old, new)).unwrap_err();
        assert!(error.to_string().contains(expected), "{old:#x}: {error}");
    }
}

/// Trades the code of a kernel with two buffers for that of one with three and a variable.
fn arguments_are_held_against_the_code_object() {
    for name in super::MODELS {
        let device = open(name, 0, &[]).0;
        run_changed(&device, |_| {}).unwrap();
        let error = run_changed(&device, |commands| {
            let fixed = commands["fixed"].as_array_mut().unwrap();
            let mut kernels = fixed.iter_mut().filter_map(|entry| entry[1].get_mut("Kernel"));
            *kernels.next().unwrap() = 2.into();
        });
        let error = error.unwrap_err().to_string();
        assert!(error.contains("takes 4 arguments in 32 bytes, and its launch passes 2"), "{error}");
    }
}

pub fn trials() -> Vec<Trial> {
    needing(
        "amd::refusals",
        &super::compiler(),
        &named![wrong_packets_are_refused, arguments_are_held_against_the_code_object],
    )
}
