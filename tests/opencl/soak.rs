//! Many replays leave memory and handles flat. It measures the whole process, so it runs in one of its own.

use std::process::Command;

use uopc::Registry;
use uopc::uop::DType;

use crate::common::instance;
use crate::on_device;
use crate::support::{Trial, test_with};

const ALONE: &str = "UOPC_TEST_SOAK";

pub fn trials() -> Vec<Trial> {
    if cfg!(target_os = "linux") {
        return on_device![replays_leave_memory_and_handles_flat];
    }
    vec![test_with("soak::replays_leave_memory_and_handles_flat", Err("the host is not Linux".into()), |()| {})]
}

const ROUND_TRIP: &str = r#"
    var n in 0..=8
    input x: i32[8] on "cpu"
    input step: i32[8]
    temp there: i32[8]
    state total: i32[8]
    output y: i32[8] on "cpu"
    kernel gather(to: i32[8], a: i32[8], b: i32[8]) { for i in n { to[i] = to[i] + a[i] + b[i] } }
    copy(there, x)
    gather(total, there, step)
    copy(y, total)
"#;

/// Resident KiB, threads and open files.
fn usage() -> [usize; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    [field("RssAnon:").unwrap(), field("Threads:").unwrap(), std::fs::read_dir("/proc/self/fd").unwrap().count()]
}

fn replays_leave_memory_and_handles_flat(registry: Registry) {
    if std::env::var_os(ALONE).is_none() {
        let output = Command::new(std::env::current_exe().unwrap()).arg("soak::").env(ALONE, "1").output().unwrap();
        return assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    }
    let device = registry.open("opencl").unwrap();
    let mut replayed = instance(&device, ROUND_TRIP);
    let steps = [0, 1].map(|_| device.allocate(DType::I32, 8).unwrap());
    replayed.write("x", &[1; 8]).unwrap();
    let mut replay = |count: usize| {
        for round in 0..count {
            replayed.set_var("n", 1 + round as i64 % 8).unwrap();
            replayed.bind("step", &steps[round % 2]).unwrap();
            if round % 16 == 0 { replayed.run() } else { replayed.submit() }.unwrap();
            if round % 100 == 0 {
                drop(replayed.compiled().instantiate().unwrap());
            }
        }
        (replayed.read::<i32>("y").unwrap()[0], usage())
    };
    let ((_, before), (total, after)) = (replay(5_000), replay(100_000));
    println!("resident KiB, threads and files: {before:?}, then {after:?}");
    assert_eq!(total, 105_000);
    // One event that leaks in each replay would take over 20 MiB, and one queue in each instance over 256 KiB.
    assert!(after[0] <= before[0] + 256 && after[1..] == before[1..], "{before:?} became {after:?}");
}
