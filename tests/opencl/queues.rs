//! Queues, timelines and memory on a real driver.
#![allow(unsafe_code)]

use std::time::Duration;

use uopc::uop::DType;
use uopc::{ErrorKind, Registry};

use crate::common::{STEP, fails, instance, instance_with, options, program};
use crate::on_device;
use crate::random::Case;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    let on_device = on_device![
        random_programs_give_what_running_them_in_order_gives,
        a_time_out_names_the_command,
        a_profile_has_a_track_for_each_queue,
        memory_that_cannot_be_had_leaves_the_device_usable,
        images_hold_binaries_or_source,
    ];
    on_device.into_iter().chain(tests![an_argument_is_set_only_when_it_changes, a_wrong_name_is_explained]).collect()
}

fn random_programs_give_what_running_them_in_order_gives(registry: Registry) {
    // Two names are two contexts, even on one physical device.
    let mixes: [&[&str]; 4] =
        [&["opencl"], &["cpu", "opencl"], &["opencl", "opencl:0"], &["opencl:groups", "cpu", "opencl"]];
    for (devices, seed) in mixes.into_iter().flat_map(|devices| (0..8).map(move |seed| (devices, seed))) {
        let options = options(|options| {
            options.lower = options.lower.clone().with_fuse(false);
            options.timeline_start = if seed % 2 == 0 { 0 } else { (1 << 32) - 3 };
        });
        Case::new(seed, devices, 20 + 10 * seed as usize).check(&registry, &options);
    }
}

fn a_time_out_names_the_command(registry: Registry) {
    let text = "var n in 0..=100000000\noutput y: f32[1]
        kernel slow(to: f32[1]) { j = range(n); to[0] = reduce<add>(sqrt(cast<f32>(j)), j) }\nslow(y)";
    let mut instance = instance(&registry.open("opencl").unwrap(), text);
    instance.set_var("n", 100_000_000).unwrap();
    instance.set_timeout(Duration::ZERO);
    instance.submit().unwrap();
    fails(instance.wait(), "queue opencl/compute stopped ");
    instance.set_timeout(Duration::from_secs(300));
    instance.wait().unwrap();
}

const ACROSS: &str = r#"
    input x: i32[8] on "cpu"
    temp there: i32[8]
    output y: i32[8]
    kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }
    copy(there, x)
    next(y, there)
"#;

fn a_profile_has_a_track_for_each_queue(registry: Registry) {
    let mut instance = instance_with(&registry.open("opencl").unwrap(), ACROSS, |options| options.profile = true);
    instance.write("x", &[1; 8]).unwrap();
    instance.run().unwrap();
    let profile = instance.profile().unwrap();
    assert_eq!(profile.queues(), ["opencl/copy", "opencl/compute"]);
    let [copy, launch] = profile.events() else { panic!("{profile}") };
    assert_eq!((copy.queue, launch.queue), (0, 1));
    assert!(!launch.duration.is_zero() && copy.start < launch.start + launch.duration);
}

fn memory_that_cannot_be_had_leaves_the_device_usable(registry: Registry) {
    let device = registry.open("opencl").unwrap();
    assert_eq!(device.allocate(DType::U8, 1 << 46).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(device.allocate(DType::U8, 3).unwrap().read_bytes().unwrap(), [0; 3]);
}

fn images_hold_binaries_or_source(registry: Registry) {
    for name in ["opencl", "opencl:groups"] {
        let image = registry.build(&program(STEP), name, &options(|_| {})).unwrap();
        // SAFETY: the image was just built.
        let compiled = unsafe { registry.open("opencl").unwrap().load(&image, &options(|_| {})) };
        let mut instance = compiled.unwrap().instantiate().unwrap();
        instance.write("x", &[4; 8]).unwrap();
        instance.run().unwrap();
        assert_eq!(instance.read::<i32>("y").unwrap(), [5; 8]);
    }
}

fn an_argument_is_set_only_when_it_changes() {
    let encoding = Registry::new().encode(&program(ACROSS), "opencl:groups", &options(|_| {})).unwrap();
    let listing = encoding.replay.command_buffer().to_string();
    let (link, replay) = listing.split_once("\nreplay:").unwrap();
    let count = |part: &str, indent: &str| {
        part.lines().filter(|line| line.starts_with(&format!("{indent}check clSetKernelArg"))).count()
    };
    // The temporary's buffer and offset are set when linking, and the output's under `on a change of "y"`.
    assert_eq!([count(link, "  "), count(replay, "  "), count(replay, "      ")], [2, 0, 2], "{listing}");
}

fn a_wrong_name_is_explained() {
    fails(Registry::new().open("opencl:fast"), "neither a device's number");
    fails(Registry::new().open("opencl:99"), "there is no OpenCL");
}
