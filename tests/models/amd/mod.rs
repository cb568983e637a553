//! Devices `amd`, `hsa` and `hip`.

mod absent;
mod headers;
mod refusals;
mod source;

use std::sync::Arc;
use std::time::Duration;

use uopc::models::{Panel, registry};
use uopc::uop::{DType, Program};
use uopc::{CompileOptions, ErrorKind};

use crate::common::{self, COUNTER, SHORT, SUMS, instance, named, needing, open, sums_are_right};
use crate::support::{Need, Trial, program};

const MODELS: [&str; 3] = ["amd:model", "hsa:model", "hip:model"];
const SMALL_RING: [(&str, u64); 1] = [("ring_bytes", 4096)];

fn compiler() -> Need<()> {
    program(&["clang-19"]).and(program(&["ld.lld-19"])).map(drop)
}

fn rings_wrap_around() {
    for (name, events) in
        [("amd:model", &["compute ring wraps", "copy ring is padded"][..]), ("hsa:model", &["compute ring wraps"])]
    {
        let (device, panel) = open(name, 3, &SMALL_RING);
        assert!(sums_are_right(&device, 200), "{name}");
        events.iter().for_each(|event| assert!(panel.counted(event) > 0, "{name}: {event}"));
    }
}

/// More batches than a small ring holds. Every round adds `n` to `total`, by way of a copy.
fn rounds(count: usize) -> String {
    let kernel = "kernel count(to: i32[4], from: i32[4]) { for i in 4 { to[i] = from[i] + cast<i32>(n) } }";
    format!(
        "var n in 0..=9\nstate total: i32[4]\nstate next: i32[4]\n{kernel}\n{}",
        "count(next, total)\ncopy(total, next)\n".repeat(count)
    )
}

fn a_full_ring_makes_the_host_wait() {
    for name in ["amd:model", "hsa:model"] {
        let (device, panel) = open(name, 4, &SMALL_RING);
        let mut instance = instance(&device, &rounds(100));
        panel.hold(true);
        std::thread::scope(|scope| {
            let submitting = scope.spawn(|| instance.submit());
            std::thread::sleep(SHORT);
            let was_waiting = !submitting.is_finished();
            panel.hold(false);
            assert!(was_waiting, "{name}");
            submitting.join().unwrap().unwrap();
        });
        assert_eq!(instance.read::<i32>("total").unwrap(), [100; 4]);
    }
}

fn a_ring_that_stays_full_times_out() {
    let copies = format!("state a: u8[9]\nstate b: u8[9]\n{}", "copy(a, b)\ncopy(b, a)\n".repeat(100));
    for (name, text) in [("amd:model", rounds(100)), ("amd:model", copies), ("hsa:model", rounds(100))] {
        let (device, panel) = open(name, 0, &SMALL_RING);
        let mut stuck = instance(&device, &text);
        stuck.set_timeout(SHORT);
        panel.hold(true);
        let error = stuck.submit().unwrap_err();
        panel.hold(false);
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        assert!(error.to_string().contains(&format!("queue {name}/")), "{error}");
        assert!(sums_are_right(&device, 3));
    }
}

/// Its packets take over 1 MiB, and many times a small ring.
fn a_long_batch_is_cut() {
    let text = format!("{COUNTER}{}", "count(total)\n".repeat(5999));
    for name in ["amd:model", "hsa:model"] {
        let mut instance = instance(&open(name, 0, &SMALL_RING).0, &text);
        assert!(instance.compiled().command_buffer().to_string().matches("doorbell").count() > 1, "{name}");
        instance.run().unwrap();
        assert_eq!(instance.read::<i32>("total").unwrap(), [6000; 4], "{name}");
    }
}

fn each_call_of_kfd_may_fail() {
    let requests =
        ["AMDKFD_IOC_ALLOC_MEMORY_OF_GPU", "AMDKFD_IOC_MAP_MEMORY_TO_GPU", "AMDKFD_IOC_CREATE_QUEUE", "mmap"];
    common::assert_each_call_may_fail("amd:model", &requests);
}

fn each_call_of_hsa_may_fail() {
    let memory = ["hsa_amd_memory_pool_allocate", "hsa_amd_memory_lock", "hsa_amd_memory_async_copy"];
    common::assert_each_call_may_fail("hsa:model", &memory);
    common::assert_each_call_may_fail("hsa:model", &["hsa_signal_create", "hsa_queue_create"]);
}

fn each_call_of_hip_may_fail() {
    let commands = ["hipModuleLaunchKernel", "hipMemcpyAsync", "hipStreamWriteValue64", "hipStreamWaitValue64"];
    common::assert_each_call_may_fail("hip:model", &commands);
    common::assert_each_call_may_fail("hip:model", &["hipMalloc", "hipStreamCreateWithFlags"]);
}

fn hip_replays_a_graph_and_sets_only_what_has_changed() {
    let (device, panel) = open("hip:model", 0, &[]);
    let mut instance = instance(&device, SUMS);
    let names = ["hipGraphInstantiate", "hipGraphLaunch", "hipGraphExecKernelNodeSetParams", "hipModuleLaunchKernel"];
    assert_eq!(names.map(|name| panel.counted(name)), [1, 0, 0, 0]);
    instance.write("x", &[1; 64]).unwrap();
    let mut replay = |n: i64| {
        let before = names.map(|name| panel.counted(name));
        instance.set_var("n", n).and_then(|()| instance.run()).unwrap();
        [0, 1, 2, 3].map(|at| panel.counted(names[at]) - before[at])
    };
    assert_eq!([64, 64, 32].map(&mut replay), [[0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 1, 0]]);
    assert_eq!(instance.read::<i32>("y").unwrap(), [[3; 32], [2; 32]].concat());
}

fn hip_launches_one_by_one_what_no_graph_can_hold() {
    let (old, panel) = open("hip:model", 0, &[("graphs", 0)]);
    assert!(sums_are_right(&old, 7) && panel.counted("hipGraphLaunch") == 0);
    let text = "var n in 0..=5000\nstate y: i32[5000]
        kernel count(to: i32[5000]) { for i in n { to[i] = to[i] + 1 } }
        kernel twice(to: i32[5000]) { for i in 5000 { to[i] = to[i] * 2 } }
        count(y)\ntwice(y)";
    let (device, panel) = open("hip:model", 0, &[]);
    let mut instance = instance(&device, text);
    [5000, 0, 5000].into_iter().for_each(|n| instance.set_var("n", n).and_then(|()| instance.submit()).unwrap());
    assert_eq!(instance.read::<i32>("y").unwrap(), [10; 5000]);
    assert_eq!(["hipGraphLaunch", "hipModuleLaunchKernel"].map(|name| panel.counted(name)), [2, 1]);
}

fn each_call_on_a_graph_may_fail() {
    let calls = [
        "hipGraphCreate",
        "hipGraphAddKernelNode",
        "hipGraphInstantiate",
        "hipGraphExecKernelNodeSetParams",
        "hipGraphLaunch",
    ];
    let mut options = CompileOptions::default();
    options.lower = options.lower.with_fuse(false);
    for call in calls {
        let (device, panel) = open("hip:model", 0, &[]);
        panel.fail_call(call, 0);
        let outcome =
            device.compile_with(&Program::parse("sums", SUMS).unwrap(), &options).unwrap().instantiate().and_then(
                |mut instance| {
                    instance.set_var("n", 9).and_then(|()| instance.write("x", &[1; 64])).and_then(|()| instance.run())
                },
            );
        assert!(outcome.unwrap_err().to_string().contains(call), "{call}");
        assert!(sums_are_right(&device, 3));
        drop(device);
        assert_eq!(panel.counted("leak"), 0, "{call}");
    }
}

fn cards_copy_between_each_other() {
    for (name, peers) in MODELS.into_iter().flat_map(|name| [(name, 0), (name, 1)]) {
        let text = format!(
            "var n in 0..=9\nstate here: i32[8]\ntemp there: i32[8] on \"{name}1\"\ntemp sum: i32[8] on \"{name}1\"\n\
             kernel raise(to: i32[8], from: i32[8]) {{ for i in 8 {{ to[i] = from[i] + cast<i32>(n) }} }}\n\
             raise(here, here)\ncopy(there, here)\nraise(sum, there)\ncopy(here, sum)"
        );
        let (device, panel) = open(name, 5 + peers, &[("peers", peers)]);
        let mut instance = instance(&device, &text);
        (0..12).for_each(|_| instance.submit().unwrap());
        assert_eq!(instance.read::<i32>("here").unwrap(), [24; 8], "{name}");
        let is_direct = name == "hip:model" || (name == "hsa:model" && peers == 1);
        assert_eq!(instance.compiled().command_buffer().to_string().contains("host staging"), !is_direct, "{name}");
        assert_eq!(panel.counted("peer copy") > 0, name == "hip:model" && peers == 1);
    }
}

fn a_file_is_copied_from_where_it_is_mapped() {
    let (file, bytes) =
        (tempfile::NamedTempFile::new().unwrap(), (0..9000).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    std::fs::write(&file, &bytes).unwrap();
    for name in MODELS {
        let device = open(name, 0, &[]).0;
        let mapped = device.registry().open("disk").unwrap().map(&file).unwrap();
        let mut instance = instance(&device, "input x: u8[5000] on \"disk\"\noutput y: u8[5000]\ncopy(y, x)");
        instance.bind("x", &mapped.view(77, 5000).unwrap()).unwrap();
        instance.run().unwrap();
        assert!(instance.read::<u8>("y").unwrap() == bytes[77..5077], "{name}");
    }
}

fn large_buffers_pass_through_the_stages() {
    let elements: Vec<u32> = (0..(5 << 18) + 3).collect();
    for name in MODELS {
        let buffer = open(name, 0, &[]).0.allocate(DType::U32, elements.len() as u64).unwrap();
        buffer.write(&elements).unwrap();
        assert!(buffer.read::<u32>().unwrap() == elements, "{name}");
    }
}

/// The engines compare 32 bits, and here two queues wait for each other while those wrap.
fn waits_hold_past_32_bits() {
    for name in MODELS {
        let mut options = CompileOptions::default();
        (options.lower, options.timeline_start) = (options.lower.with_fuse(false), (1 << 32) - 9);
        let compiled = open(name, 7, &[]).0.compile_with(&Program::parse("sums", SUMS).unwrap(), &options);
        let mut instance = compiled.unwrap().instantiate().unwrap();
        instance.write("x", &[1; 64]).and_then(|()| instance.set_var("n", 64)).unwrap();
        (0..30).for_each(|_| instance.submit().unwrap());
        assert_eq!(instance.read::<i32>("y").unwrap(), [30; 64], "{name}");
    }
}

fn replays_make_nothing_new_and_all_is_given_back() {
    for name in MODELS {
        let (device, panel) = open(name, 0, &[]);
        let mut instance = instance(&device, SUMS);
        instance.write("x", &[1; 64]).unwrap();
        let made = || {
            ["pin", "hsa_signal_create", "AMDKFD_IOC_ALLOC_MEMORY_OF_GPU", "hipEventCreateWithFlags"]
                .map(|event| panel.counted(event))
        };
        (0..8).for_each(|_| instance.run().unwrap());
        let before = made();
        (0..20).for_each(|_| instance.run().unwrap());
        assert_eq!(made(), before, "{name}");
        drop((instance, device));
        assert_eq!(panel.counted("leak"), 0, "{name}");
    }
}

fn a_profile_has_every_launch_and_copy_in_order() {
    for name in MODELS {
        let mut options = CompileOptions::default();
        (options.lower, options.profile) = (options.lower.with_fuse(false), true);
        let compiled = open(name, 0, &[]).0.compile_with(&Program::parse("sums", SUMS).unwrap(), &options);
        let mut instance = compiled.unwrap().instantiate().unwrap();
        instance.write("x", &[1; 64]).and_then(|()| instance.set_var("n", 64)).and_then(|()| instance.run()).unwrap();
        let profile = instance.profile().unwrap();
        let event = |part: &str| profile.events().iter().find(|event| event.name.contains(part)).unwrap();
        let (first, second) = (event("double"), event("accumulate"));
        assert_eq!(profile.events().len(), 6, "{name}");
        assert!(first.duration > Duration::ZERO && first.start + first.duration <= second.start, "{name}: {profile:?}");
    }
}

/// Each item indexes a table of its own by what it has loaded, so the table cannot be in registers.
const SCRATCH: &str = include_str!("scratch.uop");

fn private_arrays_get_scratch_memory() {
    let (device, panel) = open("amd:model", 0, &[]);
    common::assert_agrees_with_evaluator(&device, SCRATCH);
    assert!(panel.counted("scratch") > 0);
    common::assert_agrees_with_evaluator(&open("hsa:model", 0, &[]).0, SCRATCH);
}

fn a_card_runs_out_of_memory_and_of_copy_queues() {
    let device = registry(&Arc::new(Panel::new(0))).open("amd:model").unwrap();
    assert_eq!(device.allocate(DType::U64, 4 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let compiled =
        device.compile(&Program::parse("copy", "input x: u8[4]\noutput y: u8[4]\ncopy(y, x)").unwrap()).unwrap();
    let mut instances: Vec<_> = (0..11).map(|_| compiled.instantiate().unwrap()).collect();
    assert!(compiled.instantiate().unwrap_err().to_string().contains("no copy queue"));
    instances.pop();
    compiled.instantiate().unwrap();
}

pub fn trials() -> Vec<Trial> {
    let own = named![
        rings_wrap_around,
        a_full_ring_makes_the_host_wait,
        a_ring_that_stays_full_times_out,
        a_long_batch_is_cut,
        each_call_of_kfd_may_fail,
        each_call_of_hsa_may_fail,
        each_call_of_hip_may_fail,
        hip_replays_a_graph_and_sets_only_what_has_changed,
        hip_launches_one_by_one_what_no_graph_can_hold,
        each_call_on_a_graph_may_fail,
        cards_copy_between_each_other,
        a_file_is_copied_from_where_it_is_mapped,
        large_buffers_pass_through_the_stages,
        waits_hold_past_32_bits,
        replays_make_nothing_new_and_all_is_given_back,
        a_profile_has_every_launch_and_copy_in_order,
        private_arrays_get_scratch_memory,
        a_card_runs_out_of_memory_and_of_copy_queues,
    ];
    let shared = ["amd", "hsa", "hip"].into_iter().flat_map(|backend| common::trials(backend, &compiler()));
    let parts =
        [needing("amd", &compiler(), &own), absent::trials(), headers::trials(), refusals::trials(), source::trials()];
    shared.chain(parts.into_iter().flatten()).collect()
}
