//! The `select` stage of each device: it prints, reads back and keeps the meaning.

use uopc::Registry;
use uopc::lower::{Stage, Target};
use uopc::uop::Op;

use crate::harness::{Case, seeds};
use crate::{loops, networks, vectors};

fn target(device: &str) -> Target {
    Registry::new().target(device).unwrap().unwrap()
}

fn selection_keeps_the_meaning(devices: &[&str]) {
    let targets: Vec<Target> = devices.iter().copied().map(target).collect();
    for seed in seeds(0..60) {
        let text = [loops::program, vectors::program, networks::small_program][seed as usize % 3](seed);
        let case = Case::new(&text, seed);
        for target in &targets {
            case.check_with_text(target, Stage::Select);
        }
    }
}

fn leaves_no_arithmetic(device: &str) {
    let target = &target(device);
    let text = "input x: i32[64]; output y: f32[8]
        kernel k(y: f32[8], x: i32[64]) { r = range(8); for i in 8 { y[i] = reduce<max>(cast<f32>(cdiv(7, x[i * 8 + r])), r) } }
        k(y, x)";
    let selected = Case::new(text, 0).check(target, Stage::Select);
    let graph = selected.graph();
    let mut ops = graph.postorder(selected.root()).into_iter().map(|id| graph.op(id));
    assert_eq!(ops.find(|op| op.lanewise_arity().is_some()), None::<Op>, "{}\n{selected}", target.name());
}

#[test]
fn on_cc() {
    selection_keeps_the_meaning(&["cc:avx512", "cc:generic"]);
    leaves_no_arithmetic("cc");
}

#[test]
#[cfg(feature = "llvm")]
fn on_llvm() {
    selection_keeps_the_meaning(&["llvm:avx2", "llvm:gfx1100"]);
    leaves_no_arithmetic("llvm");
}

#[test]
#[cfg(feature = "opencl")]
fn on_opencl() {
    selection_keeps_the_meaning(&["opencl", "opencl:vectors", "opencl:groups"]);
    leaves_no_arithmetic("opencl");
}

#[test]
#[cfg(feature = "vulkan")]
fn on_vulkan() {
    selection_keeps_the_meaning(&["vulkan:generic", "vulkan:generic,no-fma", "vulkan:generic,halves,warps,exp2"]);
    leaves_no_arithmetic("vulkan:generic");
}

#[test]
#[cfg(feature = "dsp")]
fn on_the_dsp() {
    selection_keeps_the_meaning(&["dsp"]);
    leaves_no_arithmetic("dsp");
}

#[test]
#[cfg(feature = "x86")]
fn on_x86() {
    selection_keeps_the_meaning(&["x86:avx2", "x86:avx512"]);
}
