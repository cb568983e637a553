//! Device `metal`, on its stand-in.

use std::sync::Arc;
use std::time::Duration;

use uopc::lower::Stage;
use uopc::models::Panel;
use uopc::rewrite::PatternMatcher;
use uopc::uop::{DType, Program};
use uopc::{CompileOptions, Device, Instance};

use crate::common::{self, COUNTER, SHORT, instance, named, needing, sums_are_right};
use crate::support::{Trial, program, test, test_with};

const HEAD: &str = "\
var n in 0..=4096
input x: i32[4096]
temp doubled: i32[4096]
state y: i32[4096]
kernel double(to: i32[4096], from: i32[4096]) { for i in 4096 { to[i] = from[i] * 2 } }
kernel head(to: i32[4096], from: i32[4096]) { for i in n { to[i] = to[i] + from[i] } }
double(doubled, x)
head(y, doubled)
";

fn open(settings: &[(&str, u64)]) -> (Device, Arc<Panel>) {
    common::open("metal:model", 0, settings)
}

fn a_replay_sets_only_what_has_changed() {
    let (device, panel) = open(&[]);
    let mut instance = instance(&device, HEAD);
    let messages =
        ["newIndirectCommandBuffer", "setIndirectPipeline", "setKernelBuffer", "concurrentDispatchThreadgroups"];
    let counts = |instance: &mut Instance| instance.run().map(|()| messages.map(|name| panel.counted(name))).unwrap();
    instance.write("x", &[1; 4096]).unwrap();
    assert_eq!(counts(&mut instance), [1, 2, 5, 2]);
    assert_eq!(counts(&mut instance), [1, 2, 5, 2]);
    instance.set_var("n", 4096).unwrap();
    assert_eq!(counts(&mut instance), [1, 2, 5, 3]);
    let x = device.allocate(DType::I32, 4096).unwrap();
    x.write(&[10; 4096]).and_then(|()| instance.bind("x", &x)).unwrap();
    assert_eq!(counts(&mut instance), [1, 2, 6, 3]);
    assert_eq!(instance.read::<i32>("y").unwrap()[..2], [26, 22]);
    assert_eq!(panel.counted("executeCommandsInBuffer"), 4);
}

fn only_a_change_waits_for_earlier_replays() {
    let (device, panel) = open(&[]);
    let mut instance = instance(&device, COUNTER);
    instance.set_timeout(SHORT);
    panel.hold(true);
    (0..3).for_each(|_| instance.submit().unwrap());
    let error = instance.set_var("n", 2).and_then(|()| instance.submit()).unwrap_err().to_string();
    panel.hold(false);
    assert!(error.contains("set_variable") && error.contains("3 of its command buffers still under way"), "{error}");
}

/// Each of its launches has a command buffer of its own.
fn a_hundred_command_buffers(device: &Device) -> Instance {
    let mut options = CompileOptions::default();
    (options.signal_each, options.lower) = (true, options.lower.with_fuse(false));
    let program = Program::parse("counter", &(COUNTER.to_owned() + &"count(total)\n".repeat(99))).unwrap();
    let mut instance = device.compile_with(&program, &options).unwrap().instantiate().unwrap();
    instance.set_var("n", 1).unwrap();
    instance
}

fn a_full_queue_makes_the_host_wait_and_is_used_again() {
    let (device, panel) = open(&[]);
    let mut instance = a_hundred_command_buffers(&device);
    panel.hold(true);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..3).for_each(|_| instance.submit().unwrap()));
        assert!(uopc::exec::poll(Duration::from_secs(60), || Ok(panel.counted("enqueue") == 64)).unwrap());
        panel.hold(false);
    });
    assert_eq!(instance.read::<i32>("total").unwrap(), [300; 4]);
}

fn a_queue_that_stays_full_times_out() {
    let (device, panel) = open(&[]);
    let mut instance = a_hundred_command_buffers(&device);
    instance.set_timeout(SHORT);
    panel.hold(true);
    let error = instance.submit().unwrap_err().to_string();
    panel.hold(false);
    assert!(error.contains("timed out") && error.contains("64 of its command buffers"), "{error}");
}

fn a_profile_is_in_order() {
    common::assert_profile_is_in_order(&open(&[]).0);
}

fn a_failing_call_is_named_and_leaves_the_device_usable() {
    let makers = ["newLibrary", "newCommandQueue", "newIndirectCommandBuffer", "newBuffer", "commandBuffer"];
    let others = ["computeCommandEncoder", "blitCommandEncoder", "commit"];
    common::assert_each_call_may_fail("metal:model", &[&makers[..], &others].concat());
}

fn every_object_is_released() {
    let (device, panel) = open(&[]);
    assert!(sums_are_right(&device, 5));
    drop(device);
    assert!(panel.counted("object") > 20);
    assert_eq!(panel.counted("object"), panel.counted("release"));
}

fn only_the_m1_and_m2_get_empty_dispatches() {
    for (family, dispatches) in [(7, 3), (8, 3), (9, 0)] {
        let (device, panel) = open(&[("family", family)]);
        assert!(sums_are_right(&device, 1));
        assert_eq!(panel.counted("dispatchThreadgroups"), dispatches);
    }
}

fn a_long_batch_is_executed_in_ranges() {
    let (device, panel) = open(&[]);
    let mut instance = instance(&device, &(COUNTER.to_owned() + &"count(total)\n".repeat(1 << 14)));
    instance.run().unwrap();
    assert_eq!(instance.read::<i32>("total").unwrap(), [(1 << 14) + 1; 4]);
    assert_eq!(["newIndirectCommandBuffer", "executeCommandsInBuffer"].map(|name| panel.counted(name)), [1, 2]);
}

/// One kernel has all of a dtype's cases, and so more buffers than there are slots.
fn doubles_and_further_buffers_conform() {
    let (device, panel) = open(&[]);
    common::assert_conforms(&device, "f64/");
    common::assert_conforms(&device, "i8x3/");
    assert!(panel.counted("gpuAddress") > 0);
}

fn the_stand_in_refuses_what_is_wrong() {
    for (lost, cause) in [
        ("lose useResources", "page fault"),
        ("lose dispatchThreadgroups", "has not used the pipeline"),
        ("lose setKernelBuffer", "slot 0 has no live buffer"),
        ("lose concurrentDispatchThreadgroups", "no dispatch"),
        ("lose endEncoding", "still encoding"),
    ] {
        let mut instance = instance(&open(&[(lost, 1)]).0, COUNTER);
        let error = instance.run().unwrap_err().to_string();
        assert!(error.contains(cause), "{lost}: {error}");
    }
    assert!((0..32).any(|seed| !sums_are_right(&common::open("metal:model", seed, &[("lose setBarrier", 1)]).0, 7)));
}

fn the_compiler_refuses_what_metal_lacks() {
    let (device, program) = (open(&[]).0, Program::parse("counter", &COUNTER.replace('4', "1")).unwrap());
    for (spelling, cause) in
        [("int(double({0}))", "poisoned"), ("[&] { const int *own = p0; return *own; }()", "device int")]
    {
        let rules = format!(
            "op odd(a: i32) -> i32 {spelling:?} {{ a }}\nrule odd: a + b => odd(a) if a: i32, a: load, a: scalar"
        );
        let mut options = CompileOptions::default();
        options.allow_code = true;
        options.lower = options.lower.with_rules(Stage::Decompose, PatternMatcher::parse("odd.rules", &rules).unwrap());
        let error = device.compile_with(&program, &options).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn elsewhere_nothing_opens() {
    if cfg!(not(target_os = "macos")) {
        assert!(Device::open("metal").unwrap_err().to_string().contains("needs macOS"));
    }
    assert!(Device::open("metal:1").unwrap_err().to_string().contains("only `metal`"));
}

pub fn trials() -> Vec<Trial> {
    let tools = program(&["clang++-19", "clang++"]).map(drop);
    let own = named![
        a_replay_sets_only_what_has_changed,
        only_a_change_waits_for_earlier_replays,
        a_full_queue_makes_the_host_wait_and_is_used_again,
        a_queue_that_stays_full_times_out,
        a_profile_is_in_order,
        a_failing_call_is_named_and_leaves_the_device_usable,
        every_object_is_released,
        only_the_m1_and_m2_get_empty_dispatches,
        a_long_batch_is_executed_in_ranges,
        doubles_and_further_buffers_conform,
        the_stand_in_refuses_what_is_wrong,
        the_compiler_refuses_what_metal_lacks,
    ];
    let others = vec![test("metal::elsewhere_nothing_opens", elsewhere_nothing_opens)];
    let products = common::matrix_kernels(false).into_iter().map(|name| {
        test_with(format!("metal::{name} has simdgroup matrices"), tools.clone(), move |()| {
            common::assert_multiplies_with(
                &common::open("metal:model", 0, &[]).0,
                name,
                "simdgroup_multiply_accumulate",
            );
        })
    });
    [common::trials("metal", &tools), needing("metal", &tools, &own), products.collect(), others]
        .into_iter()
        .flatten()
        .collect()
}
