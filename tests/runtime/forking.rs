//! A child of `fork` compiles and replays, though its parent's threads are gone.
#![allow(unsafe_code)]

use std::process::Command;
use std::time::Duration;

use uopc::{Device, Instance};

use crate::common::{fails, instance_with};
use crate::simulated;
use crate::support::{Trial, tests};

const ASKED: &str = "UOPC_TEST_FORK";
const SIZE: usize = 1 << 18;

pub fn trials() -> Vec<Trial> {
    tests![a_child_compiles_and_replays]
}

/// In a process of its own, as the other tests' threads could hold any lock at the fork.
fn a_child_compiles_and_replays() {
    let output = Command::new(std::env::current_exe().unwrap()).env(ASKED, "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Two kernels, so that they compile side by side, and long enough to run on several threads.
fn counter(device: &Device, step: i32) -> Instance {
    let kernel = |name: &str, sign: &str| {
        format!(
            "state {name}: i32[{SIZE}]
            kernel {name}_step(to: i32[{SIZE}]) {{ for i in {SIZE} {{ to[i] = to[i] {sign} cast<i32>(n) * {step} }} }}
            {name}_step({name})\n"
        )
    };
    let text = format!("var n in 0..=1\n{}{}", kernel("up", "+"), kernel("down", "-"));
    let mut instance = instance_with(device, &text, |options| (options.threads, options.cache) = (Some(3), false));
    instance.set_var("n", 1).unwrap();
    instance
}

/// Replays twice: through the instance's own thread, and in this one.
fn assert_counts_to(instance: &mut Instance, total: i32) {
    instance.submit().unwrap();
    instance.run().unwrap();
    assert!(instance.read::<i32>("up").unwrap() == vec![total; SIZE]);
    assert!(instance.read::<i32>("down").unwrap() == vec![-total; SIZE]);
}

/// Gives the state to a child, and has it back once that has succeeded.
fn in_child<T>(state: T, work: impl FnOnce(T)) -> T {
    let mut status = 0;
    // SAFETY: only uopc has other threads here, and the child never returns from this function.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // A child that hangs is killed.
            libc::alarm(120);
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(state))).is_err().into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    state
}

pub fn fork_if_asked() {
    if std::env::var_os(ASKED).is_none() {
        return;
    }
    let device = Device::open("cpu").unwrap();
    let mut instance = counter(&device, 1);
    assert_counts_to(&mut instance, 2);
    let state = in_child((device, instance), |(device, mut instance)| {
        assert_counts_to(&mut instance, 4);
        if let Ok(threads) = std::fs::read_dir("/proc/self/task") {
            assert_eq!(threads.count(), 4, "this thread, the instance's, and two more for kernels");
        }
        assert_counts_to(&mut counter(&device, 5), 10);
        in_child(instance, |mut instance| assert_counts_to(&mut instance, 6));
    });
    let (_, mut instance) = in_child(state, drop);
    assert_counts_to(&mut instance, 4);

    let (registry, panel) = simulated::registry();
    let mut unfinished = counter(&registry.open("sim").unwrap(), 1);
    panel.paused.store(true, std::sync::atomic::Ordering::SeqCst);
    unfinished.set_timeout(Duration::from_secs(1));
    unfinished.submit().unwrap();
    let _paused = in_child(unfinished, |mut unfinished| fails(unfinished.run(), "in flight when the process forked"));
    std::process::exit(0);
}
