//! The plans for work groups keep a program's meaning, with and without warps and matrix units.

use uopc::lower::{Options, Stage, Target, listing, lower_to};
use uopc::{Device, Registry};

use crate::support::{Trial, test};

/// Part of the plan that each kind of kernel must get where there are matrix units.
const PLANS: [(&str, &str); 8] = [
    ("attention", " attend "),
    ("convolution_f16", " matrix "),
    ("convolution_f32", " tile "),
    ("product_bf16", " matrix "),
    ("product_f16", " matrix "),
    ("product_f32", " tile "),
    ("product_i8", " matrix "),
    ("product_odd", " matrix "),
];

pub fn target(device: &str) -> Target {
    Registry::new().target(device).unwrap().unwrap()
}

pub fn trials() -> Vec<Trial> {
    let devices = ["cuda:sm_90a"].into_iter().chain(cfg!(feature = "opencl").then_some("opencl:groups"));
    let mut trials = Vec::new();
    for device in devices {
        trials.extend(crate::kernels().into_iter().map(|(name, program)| {
            test(format!("schedules::{name} on {device}"), move || {
                let (target, options) = (target(device), Options::default());
                let plan = PLANS.iter().find(|(kind, _)| name.starts_with(kind) && device.starts_with("cuda"));
                let scheduled = listing(&program, &target, &options, Stage::Schedule).unwrap();
                assert!(scheduled.contains(plan.map_or("group p", |(_, plan)| plan)), "{scheduled}");
                let lowered = lower_to(&program, &target, &options, Stage::Guard).unwrap();
                crate::assert_agrees_with_evaluator(
                    &program,
                    &Device::open("interp").unwrap().compile(&lowered).unwrap(),
                );
            })
        }));
    }
    trials
}
