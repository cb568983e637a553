//! Device `nv`, on its model.

use std::process::Command;
use std::sync::Arc;

use uopc::models::{Panel, registry};
use uopc::uop::{DType, Program};
use uopc::{CompileOptions, Device, ErrorKind, Registry};

use crate::common::{self, COUNTER, SHORT, SUMS, instance, named, needing, sums_are_right};
use crate::support::{Need, Trial, program, test, test_with};

/// It has literals of 64 bits, shared memory and a barrier.
const NEEDY: &str = "\
input x: f64[4096]
output y: f64[1]
kernel needy(to: f64[1], from: f64[4096]) {
  k = range(4096)
  to[0] = reduce<add>(from[k] * 3.141592653589793 + 2.718281828459045, k)
}
needy(y, x)
";

fn open(settings: &[(&str, u64)]) -> (Device, Arc<Panel>) {
    common::open("nv:model", 0, settings)
}

fn the_ring_wraps_around() {
    let (device, panel) = open(&[("ring_entries", 4)]);
    assert!(sums_are_right(&device, 12));
    assert!(panel.counted("ring_wrap") >= 6);
}

fn a_full_ring_makes_the_host_wait() {
    let (device, panel) = open(&[("ring_entries", 2)]);
    let mut instance = instance(&device, COUNTER);
    instance.run().unwrap();
    let full_before = panel.counted("ring_full");
    panel.hold(true);
    instance.submit().unwrap();
    std::thread::scope(|scope| {
        let submitter = scope.spawn(|| (0..3).for_each(|_| instance.submit().unwrap()));
        std::thread::sleep(SHORT);
        assert!(!submitter.is_finished());
        panel.hold(false);
    });
    assert_eq!(instance.read::<i32>("total").unwrap(), [5; 4]);
    assert!(panel.counted("ring_full") > full_before);
}

fn a_ring_that_stays_full_times_out() {
    let (device, panel) = open(&[("ring_entries", 2)]);
    let mut instance = instance(&device, COUNTER);
    instance.set_timeout(SHORT);
    panel.hold(true);
    instance.submit().unwrap();
    let error = instance.submit().unwrap_err().to_string();
    panel.hold(false);
    assert!(
        error.contains("the compute channel: timed out") && error.contains("GPFIFO of 2 entries is full"),
        "{error}"
    );
    assert!(sums_are_right(&device, 2));
}

fn one_channel_serves_both_queues_of_several_instances() {
    let device = open(&[("channels", 1), ("ring_entries", 4)]).0;
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| assert!(sums_are_right(&device, 9)))));
}

fn a_profile_is_in_order() {
    common::assert_profile_is_in_order(&open(&[]).0);
}

fn a_failing_call_is_named_and_leaves_the_device_usable() {
    common::assert_each_call_may_fail("nv:model", &["allocate", "allocate_shared", "map"]);
}

fn every_mapping_is_given_back() {
    let (device, panel) = open(&[]);
    let (mut instance, host) = (instance(&device, SUMS), Device::open("cpu").unwrap());
    for _ in 0..8 {
        instance.bind("x", &host.allocate(DType::I32, 64).unwrap()).and_then(|()| instance.run()).unwrap();
    }
    assert_eq!([panel.counted("map"), panel.counted("unmap")], [9, 7]);
    drop(instance);
    assert_eq!(panel.counted("unmap"), 9);
}

fn a_long_batch_is_cut_into_push_buffers() {
    let (device, panel) = open(&[("ring_entries", 2)]);
    let mut instance = instance(&device, &(COUNTER.to_owned() + &"count(total)\n".repeat(2999)));
    let before = panel.counted("entry");
    instance.run().unwrap();
    assert_eq!(panel.counted("entry") - before, 2);
    assert_eq!(instance.read::<i32>("total").unwrap(), [3000; 4]);
}

fn memory_is_written_and_read_in_pieces() {
    let data: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(40_000);
    let buffer = open(&[]).0.allocate(DType::U8, data.len() as u64).unwrap();
    buffer.write(&data).unwrap();
    assert!(buffer.read::<u8>().unwrap() == data);
}

fn unaligned_buffers_get_the_other_version() {
    let (device, panel) = open(&[]);
    let text = "input x: f32[4096]\noutput y: f32[4096]\n\
        kernel double(to: f32[4096], from: f32[4096]) { for i in 4096 { to[i] = from[i] * 2 } }\ndouble(y, x)";
    let (mut instance, x) = (instance(&device, text), device.allocate(DType::F32, 4100).unwrap());
    for (offset, launches) in [(0, [1, 0]), (1, [1, 1]), (4, [2, 1])] {
        instance.bind("x", &x.view(offset, 4096).unwrap()).and_then(|()| instance.run()).unwrap();
        assert_eq!(["launch", "unaligned_launch"].map(|event| panel.counted(event)), launches);
    }
}

fn each_architecture_runs_matrix_units_and_constant_buffers() {
    for architecture in [80, 86, 89] {
        let device = open(&[("architecture", architecture)]).0;
        common::assert_agrees_with_evaluator(&device, NEEDY);
        common::assert_conforms(&device, "product/f16_f16_packed");
    }
}

fn a_saved_program_runs_on_its_architecture_only() {
    let (program, options) = (Program::parse("counter", COUNTER).unwrap(), CompileOptions::default());
    let image = registry(&Arc::new(Panel::new(0))).build(&program, "nv:model", &options).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: the image was built just now.
    let load = |architecture| unsafe { open(&[("architecture", architecture)]).0.load(&image, &options) };
    let mut instance = load(86).unwrap().instantiate().unwrap();
    instance.set_var("n", 7).and_then(|()| instance.run()).unwrap();
    assert_eq!(instance.read::<i32>("total").unwrap(), [7; 4]);
    assert!(load(80).unwrap_err().to_string().contains("the kernels are for sm_86, and the GPU is sm_80"));
}

fn the_model_refuses_what_is_wrong() {
    let flipped = |bit| ("flipped_qmd_bit", bit);
    for (setting, cause) in [
        (flipped(580), "version is not 3.0"),
        (flipped(385), "other sizes than the QMD"),
        (flipped(416), "groups"),
        (flipped(554), "bytes of shared memory"),
        (flipped(562), "shared memory cannot be set"),
        (flipped(642), "constant buffer 2 is not the kernel's"),
        (flipped(763), "barriers"),
        (flipped(823), "no field at bit 823"),
        (flipped(1064), "page fault"),
        (flipped(1074), "may be stale"),
        (flipped(1575), "no kernel's code"),
        (flipped(1609), "leaves its local memory"),
        (("lost_method", 0x790), "no method has set the local memory"),
        (("lost_method", 0x2b4), "no QMD was sent"),
    ] {
        let mut instance = instance(&open(&[setting]).0, NEEDY);
        let error = instance.write("x", &[0.0; 4096]).and_then(|()| instance.run()).unwrap_err().to_string();
        assert!(error.contains(cause), "{setting:?}: {error}");
    }
}

fn the_model_shows_a_lost_barrier() {
    assert!((0..32).any(|seed| !sums_are_right(&common::open("nv:model", seed, &[("lost_method", 0x78)]).0, 7)));
}

fn without_an_embedder_nothing_opens() {
    let error = Device::open("nv").unwrap_err();
    assert!(error.kind() == ErrorKind::Device && error.to_string().contains("Nv::with_gpu"), "{error}");
    for (name, cause) in [("nv:sm_90", "not for sm_90"), ("nv:first", "no variant")] {
        assert!(Registry::new().describe(name).unwrap_err().to_string().contains(cause));
    }
}

fn python(script: &str) -> Need<String> {
    let output =
        Command::new(program(&["python3"])?).arg("-c").arg(script).output().map_err(|error| error.to_string())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// No package has NVIDIA's class headers, but tinygrad's has bindings that were generated from them.
fn constants_are_those_of_the_headers(_: String) {
    let mut script =
        "from tinygrad.runtime.autogen.nv_570 import *\nfirst = lambda x: x(0) if callable(x) else x\n".to_owned();
    let lines = include_str!("../../src/backends/nv/classes.rs").lines();
    let constants: Vec<&str> = lines.filter_map(|line| line.strip_prefix("pub(super) const ")).collect();
    for constant in &constants {
        let (name, value) = (constant.split_once(':').unwrap().0, constant.split_once(" = ").unwrap().1);
        let value = value.trim_start_matches("Field").trim_end_matches(';');
        script += &format!("if first({name}) != {value}: print('{name} is', {name})\n");
    }
    script += "print(AmpereAControlGPFifo.GPGet.offset, AmpereAControlGPFifo.GPPut.offset)";
    assert!(constants.len() > 70);
    assert_eq!(python(&script), Ok(format!("{} {}", 0x88, 0x8c)));
}

pub fn trials() -> Vec<Trial> {
    let tools = program(&["ptxas"]).map(drop);
    let own = named![
        the_ring_wraps_around,
        a_full_ring_makes_the_host_wait,
        a_ring_that_stays_full_times_out,
        one_channel_serves_both_queues_of_several_instances,
        a_profile_is_in_order,
        a_failing_call_is_named_and_leaves_the_device_usable,
        every_mapping_is_given_back,
        a_long_batch_is_cut_into_push_buffers,
        memory_is_written_and_read_in_pieces,
        unaligned_buffers_get_the_other_version,
        each_architecture_runs_matrix_units_and_constant_buffers,
        a_saved_program_runs_on_its_architecture_only,
        the_model_refuses_what_is_wrong,
        the_model_shows_a_lost_barrier,
    ];
    let bindings = python("import importlib.util as i; assert i.find_spec('tinygrad')");
    let bindings = bindings.map_err(|_| "python3 with tinygrad is not installed".into());
    let others = [
        test("nv::without_an_embedder_nothing_opens", without_an_embedder_nothing_opens),
        test_with("nv::constants_are_those_of_the_headers", bindings, constants_are_those_of_the_headers),
    ];
    [common::trials("nv", &tools), needing("nv", &tools, &own), others.into()].into_iter().flatten().collect()
}
