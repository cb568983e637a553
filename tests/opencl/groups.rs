//! Subgroups.

use uopc::frontend::{Inputs, compare};
use uopc::lower::{Stage, listing};
use uopc::{Device, Registry};

use crate::common::program;
use crate::on_device;
use crate::support::Trial;

pub fn trials() -> Vec<Trial> {
    on_device![rows_are_right_with_and_without_subgroups]
}

/// The first has subgroups only where the driver does.
fn rows_are_right_with_and_without_subgroups(registry: Registry) {
    let softmax = program(include_str!("../cuda/kernels/softmax.uop"));
    let reference = Device::open("interp").unwrap().compile(&softmax).unwrap();
    let [own, plain] = ["opencl:groups", "opencl:groups,no-subgroups"].map(|name| registry.open(name).unwrap());
    for (device, has_warps) in [(&own, own.target().unwrap().name().contains("warps")), (&plain, false)] {
        let source = listing(&softmax, device.target().unwrap(), &Default::default(), Stage::Source).unwrap();
        assert_eq!(source.contains("shuffle_xor"), has_warps);
        let verdicts =
            compare(&softmax, &device.compile(&softmax).unwrap(), &reference, &Inputs::default().with_random(1))
                .unwrap();
        assert!(!verdicts.is_empty() && verdicts.iter().all(|verdict| verdict.passed()), "{verdicts:?}");
    }
}
