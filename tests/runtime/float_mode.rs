//! A caller that flushes subnormals and rounds toward zero gets the same results, and keeps its mode.
#![allow(unsafe_code)]

use std::arch::asm;

use uopc::backends::cpu::Cpu;
use uopc::frontend::Builder;
use uopc::uop::DType;
use uopc::{Device, Registry};

use crate::common::instance_with;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![kernels_and_constants_ignore_the_callers_mode, so_do_kernels_on_the_callers_pool, so_do_built_constants]
}

const ODD_MODE: u64 = if cfg!(target_arch = "x86_64") { 0xffc0 } else { 1 << 24 | 3 << 22 };

/// Sets this thread's mode, and returns the one before.
fn swap_mode(mode: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: the tests do no float arithmetic of their own, and put the mode back.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) old, in(reg) mode);
    }
    // The low bits of MXCSR only record exceptions.
    old & !0x3f
}

fn in_odd_mode(work: impl FnOnce()) {
    let usual = swap_mode(ODD_MODE);
    work();
    assert_eq!(swap_mode(usual), ODD_MODE);
}

fn check(device: &Device) {
    const SIZE: usize = 1 << 17;
    let text = format!(
        "input x: f32[{SIZE}]\noutput y: f32[{SIZE}]\noutput folded: f32[3]
        kernel third(to: f32[{SIZE}], from: f32[{SIZE}]) {{ for i in {SIZE} {{ to[i] = from[i] / 3.0 }} }}
        kernel fold(to: f32[3]) {{
            for i in 3 {{ to[i] = where(i == 0, f32(1e-38) * 0.25, where(i == 1, f32(1.0) / 3.0, f32(0.1))) }}
        }}
        third(y, x)\nfold(folded)"
    );
    let (x, y) = const { ([1.0, 3e-40], [1f32 / 3.0, 3e-40 / 3.0]) };
    let bits = |values: Vec<f32>| values.into_iter().map(f32::to_bits).collect::<Vec<_>>();
    let mut instance = instance_with(device, &text, |options| options.threads = Some(4));
    for is_inline in [true, false, true, false] {
        instance.write::<f32>("x", &x.repeat(SIZE / 2)).unwrap();
        if is_inline { instance.run() } else { instance.submit() }.unwrap();
        assert!(bits(instance.read("y").unwrap()) == bits(y.repeat(SIZE / 2)), "{device:?}");
        assert_eq!(bits(instance.read("folded").unwrap()), bits(const { [1e-38 * 0.25, 1.0 / 3.0, 0.1] }.into()));
    }
}

fn kernels_and_constants_ignore_the_callers_mode() {
    for name in ["cpu", "interp"] {
        in_odd_mode(|| check(&Device::open(name).unwrap()));
    }
}

fn so_do_kernels_on_the_callers_pool() {
    let cpu = Cpu::new().with_thread_pool(|count, part| {
        std::thread::scope(|scope| _ = scope.spawn(|| in_odd_mode(|| (0..count).for_each(part))));
    });
    check(&Registry::empty().register(cpu).open("cpu").unwrap());
}

fn so_do_built_constants() {
    in_odd_mode(|| {
        let builder = Builder::new("constants");
        (builder.full(DType::F32, [1], 1e-40) * 0.1 * 16_777_219).output("y");
        let text = builder.finish().unwrap().to_string();
        assert!(["1e-40", "0.1", "16777220"].iter().all(|number| text.contains(number)), "{text}");
    });
}
