//! Recordings, memory and saved programs on a real driver.
#![allow(unsafe_code)]

use std::process::Command;

use uopc::lower::{Options, Stage, listing};
use uopc::uop::DType;
use uopc::{ErrorKind, Instance, Registry};

use crate::common::{STEP, fails, instance, options, program};
use crate::random::Case;
use crate::support::events::{counted, listen_to};
use crate::support::{Trial, test_with, tests};

macro_rules! on_device {
    ($($function:ident),* $(,)?) => {
        [$({
            let registry = Registry::new();
            let need = registry.open("vulkan").map(|_| registry).map_err(|error| error.to_string());
            test_with(concat!("queues::", stringify!($function)), need, $function)
        }),*]
    };
}

pub fn trials() -> Vec<Trial> {
    listen_to("vulkan::recording");
    let on_device = on_device![
        random_programs_give_what_running_them_in_order_gives,
        only_a_misaligned_binding_is_recorded_again,
        long_work_is_cut_into_submissions,
        a_launch_has_more_groups_than_a_device_takes,
        bytes_that_are_shared_in_pairs_are_read_singly,
        long_integers_keep_their_low_bits,
        widened_integers_compare_with_constants,
        a_long_loop_is_right_or_an_error,
        memory_that_cannot_be_had_leaves_the_device_usable,
        an_image_needs_the_features_that_it_was_built_for,
        gpu_stands_for_the_best_device,
        a_lost_device_is_a_clear_error,
        only_kernels_with_loops_look_for_cut_ones,
        quotients_are_rounded_rightly_beside_rare_ones,
    ];
    on_device.into_iter().chain(tests![a_wrong_name_is_explained]).collect()
}

fn random_programs_give_what_running_them_in_order_gives(registry: Registry) {
    // Two names are two devices, even on one physical device.
    let mixes: [&[&str]; 3] = [&["vulkan"], &["cpu", "vulkan"], &["vulkan:slice=100", "vulkan"]];
    for (devices, seed) in mixes.into_iter().flat_map(|devices| (0..4).map(move |seed| (devices, seed))) {
        let options = options(|options| options.lower = options.lower.clone().with_fuse(false));
        Case::new(seed, devices, 20 + 10 * seed as usize).check(&registry, &options);
    }
}

const SIZE: usize = 1 << 16;
/// The number of the second launch's groups follows `n`.
const PREFIX: &str = "
    var n in 0..=65536
    input x: i32[65536]
    output y: i32[65536]
    state z: i32[65536]
    kernel double(to: i32[65536], from: i32[65536]) { for i in 65536 { to[i] = from[i] * 2 } }
    kernel count(to: i32[65536]) { for i in n { to[i] = to[i] + 1 } }
    double(y, x)
    count(z)
";

fn only_a_misaligned_binding_is_recorded_again(registry: Registry) {
    let device = registry.open("vulkan").unwrap();
    let (at_link, mut instance) = counted(|| instance(&device, PREFIX));
    let mut replay = |offset: u64, n: i64| {
        let x = device.allocate(DType::I32, SIZE as u64 + 8).unwrap().view(offset, SIZE as u64).unwrap();
        x.write(&vec![n as i32; SIZE]).unwrap();
        instance.bind("x", &x).and_then(|()| instance.set_var("n", n)).unwrap();
        let count = counted(|| instance.run().unwrap()).0;
        assert_eq!(instance.read::<i32>("y").unwrap(), vec![2 * n as i32; SIZE]);
        count
    };
    assert_eq!([at_link, replay(0, 5), replay(4, 0), replay(8, 40_000), replay(1, 65536)], [1, 0, 0, 0, 1]);
    let wanted: Vec<i32> = (0..SIZE).map(|at| 1 + i32::from(at < 5) + i32::from(at < 40_000)).collect();
    assert_eq!(instance.read::<i32>("z").unwrap(), wanted);
}

fn run_on_numbers(instance: &mut Instance) -> Vec<i32> {
    instance.write("x", &Vec::from_iter(0..SIZE as i32)).and_then(|()| instance.set_var("n", 0)).unwrap();
    instance.run().and_then(|()| instance.read("y")).unwrap()
}

fn long_work_is_cut_into_submissions(registry: Registry) {
    let (pieces, mut instance) = counted(|| instance(&registry.open("vulkan:slice=10000").unwrap(), PREFIX));
    assert!(pieces >= SIZE / 10_000, "{pieces}");
    assert_eq!(run_on_numbers(&mut instance), Vec::from_iter((0..SIZE as i32).map(|x| 2 * x)));
}

fn a_launch_has_more_groups_than_a_device_takes(registry: Registry) {
    let text = "output y: i32[70000]
        kernel k(y: i32[70000]) { g = range<thread>(70000); for g { y[g] = cast<i32>(g) } }\nk(y)";
    let mut instance = instance(&registry.open("vulkan").unwrap(), text);
    assert_eq!(instance.run().and_then(|()| instance.read::<i32>("y")).unwrap(), Vec::from_iter(0..70_000));
}

fn bytes_that_are_shared_in_pairs_are_read_singly(registry: Registry) {
    let text = "input x: u8[32]; output y: u8[32]
        kernel k(y: u8[32], x: u8[32]) {
          a = range<item>(32); lane = range<vector>(2); b = range<item>(32); shared = local<u8, size 32>()
          filled = end(store(shared, a * 2 + lane, x[a % 16 * 2 + lane], a < 16), a, lane)
          for b { y[b] = after(shared, filled)[31 - b] }
        }
        k(y, x)";
    let mut instance = instance(&registry.open("vulkan").unwrap(), text);
    instance.write("x", &Vec::from_iter(1..=32u8)).and_then(|()| instance.run()).unwrap();
    assert_eq!(instance.read::<u8>("y").unwrap(), Vec::from_iter((1..=32).rev()));
}

fn long_integers_keep_their_low_bits(registry: Registry) {
    let text = "input x: i64[6]; output y: i64[6]
        kernel k(y: i64[6], x: i64[6]) { for i in 6 { y[i] = cast<i64>(cast<i32>(x[i] & 1) * 5) + x[i] // 10 * 10 } }
        k(y, x)";
    let (mut instance, x) = (instance(&registry.open("vulkan").unwrap(), text), [3, 2, 24, -7, 1 << 40, 0i64]);
    instance.write("x", &x).and_then(|()| instance.run()).unwrap();
    assert_eq!(instance.read::<i64>("y").unwrap(), x.map(|x| (x & 1) * 5 + x.div_euclid(10) * 10));
}

fn widened_integers_compare_with_constants(registry: Registry) {
    let text = "input x: i32[6]; output y: i32[6]
        kernel k(y: i32[6], x: i32[6]) {
          for i in 6 { y[i] = where(20 < cast<i64>(x[i]), 1, 0) + where(cast<i64>(cast<i8>(x[i])) < -3, 2, 0) }
        }
        k(y, x)";
    let (mut instance, x) = (instance(&registry.open("vulkan").unwrap(), text), [i32::MIN, -4, 0, 20, 200, i32::MAX]);
    instance.write("x", &x).and_then(|()| instance.run()).unwrap();
    assert_eq!(instance.read::<i32>("y").unwrap(), x.map(|x| i32::from(x > 20) + 2 * i32::from((x as i8) < -3)));
}

fn a_long_loop_is_right_or_an_error(registry: Registry) {
    let device = registry.open("vulkan").unwrap();
    let text = "state y: i32[1]\ninput n: i32[1]
        kernel k(y: i32[1], n: i32[1]) {
          j = range<serial>(-max(-cast<index>(n[0]), -100000))
          for j { y[0] = y[0] * 3 + cast<i32>(j) }
        }
        k(y, n)";
    for count in [65_000, 70_000, 3] {
        let mut instance = instance(&device, text);
        let result =
            instance.write("n", &[count]).and_then(|()| instance.run()).and_then(|()| instance.read::<i32>("y"));
        if count > 65_535 && device.description().summary.contains("65535 passes") {
            fails(result, "65535 passes");
        } else {
            assert_eq!(result.unwrap(), [(0..count).fold(0i32, |y, j| y.wrapping_mul(3).wrapping_add(j))]);
        }
    }
}

fn only_kernels_with_loops_look_for_cut_ones(registry: Registry) {
    let description = registry.describe("vulkan").unwrap();
    let looks = |value: &str| {
        let text = format!(
            "input x: i32[999]; output y: i32[8]
            kernel k(y: i32[8], x: i32[999]) {{ j = range<serial>(991); for i in 8 {{ y[i] = {value} }} }}\nk(y, x)"
        );
        let source = listing(&program(&text), description.target.as_ref().unwrap(), &Options::default(), Stage::Source);
        source.unwrap().contains("%alarm")
    };
    assert_eq!(
        [looks("x[i]"), looks("reduce<add>(x[i + j], j)")],
        [false, description.summary.contains("65535 passes")]
    );
}

/// The lanes of a vector share the branch to the slow way.
fn quotients_are_rounded_rightly_beside_rare_ones(registry: Registry) {
    let text = "input a: f32[65536]; input b: f32[65536]; output y: f32[65536]
        kernel k(y: f32[65536], a: f32[65536], b: f32[65536]) { for i in 65536 { y[i] = a[i] / b[i] } }\nk(y, a, b)";
    let values = [1.0, -3.0, 0.1, 7e25, 1.999_999_9, 3e-25, 1e5, 0.75, 13.0, -1.1, 2.5f32];
    let [a, b] = [11, 7].map(|count| Vec::from_iter((0..SIZE).map(|at| values[at % count] * (1 + at % 5) as f32)));
    let mut instance = instance(&registry.open("vulkan").unwrap(), text);
    instance.write("a", &a).and_then(|()| instance.write("b", &b)).and_then(|()| instance.run()).unwrap();
    assert!(instance.read::<f32>("y").unwrap() == Vec::from_iter(a.iter().zip(b).map(|(a, b)| a / b)));
}

/// Wherever in a run it is lost, the run ends, and says so.
fn a_lost_device_is_a_clear_error(_: Registry) {
    let (folder, real) =
        (tempfile::tempdir().unwrap(), Command::new("cc").arg("-print-file-name=libvulkan.so.1").output());
    let real = format!("-DREAL={:?}", String::from_utf8(real.unwrap().stdout).unwrap().trim());
    for (name, text) in [
        ("losing.c", include_str!("losing.c")),
        (
            "step.uop",
            "state y: i32[8]; temp t: i32[8]
        kernel k(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }\nk(t, y)\ncopy(y, t)",
        ),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let arguments = ["-shared", "-fPIC", "-w", &real, "losing.c", "-ldl", "-o", "libvulkan.so.1"];
    assert!(Command::new("cc").current_dir(&folder).args(arguments).status().unwrap().success());
    let paths = format!("{}:{}", folder.path().display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let run = |call: u32| {
        let mut uopc = Command::new(env!("CARGO_BIN_EXE_uopc"));
        uopc.current_dir(&folder).env("LD_LIBRARY_PATH", &paths).env("LOST_AT", call.to_string());
        let output = uopc.args(["run", "step.uop", "--device", "vulkan"]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() || (output.status.code() == Some(1) && errors.contains("the device was lost")),
            "{call}: {output:?}"
        );
        output.status.success()
    };
    let failures = (0..16).filter(|&call| !run(call)).count();
    assert!(failures >= 8 && run(1 << 30), "{failures}");
}

fn memory_that_cannot_be_had_leaves_the_device_usable(registry: Registry) {
    let device = registry.open("vulkan").unwrap();
    assert_eq!(device.allocate(DType::U8, 1 << 46).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(device.allocate(DType::U8, 3).unwrap().read_bytes().unwrap(), [0; 3]);
}

fn an_image_needs_the_features_that_it_was_built_for(registry: Registry) {
    let load = |built_for: &str, device: &str| {
        let image = registry.build(&program(STEP), built_for, &options(|_| {})).unwrap();
        // SAFETY: the image was just built.
        unsafe { registry.open(device).unwrap().load(&image, &options(|_| {})) }
    };
    for name in ["vulkan", "vulkan:generic,no-fma,no-doubles"] {
        let mut instance = load(name, "vulkan").unwrap().instantiate().unwrap();
        instance.write("x", &[4; 8]).and_then(|()| instance.run()).unwrap();
        assert_eq!(instance.read::<i32>("y").unwrap(), [5; 8]);
    }
    fails(load("vulkan:generic,no-fma,no-doubles", "vulkan:no-bytes"), "the kernels need bytes");
}

fn gpu_stands_for_the_best_device(mut registry: Registry) {
    fails(registry.set_gpus(&["vulkan:99"]).open("gpu"), "none of vulkan:99 is there");
    assert_eq!(registry.set_gpus(&["vulkan:99", "vulkan"]).open("gpu").unwrap().name(), "vulkan");
    assert_eq!(registry.build(&program(STEP), "gpu", &options(|_| {})).unwrap().device(), "vulkan");
    // The evaluator does not say that it runs on the host, so it stands in for a GPU that is listed later.
    let best = if registry.open("vulkan").unwrap().description().runs_on_host { "interp" } else { "vulkan" };
    assert_eq!(registry.set_gpus(&["vulkan", "interp"]).open("gpu").unwrap().name(), best);
}

fn a_wrong_name_is_explained() {
    for name in ["vulkan:fast", "vulkan:no-wings", "vulkan:slice=0"] {
        fails(Registry::new().open(name), "is no number, `generic`");
    }
}
