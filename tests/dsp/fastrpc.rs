//! The hardware path, against `fake_device.c`.

use std::process::Command;

use crate::support::{self, Trial};
use crate::{uopc, with_tools};

pub fn all() -> Vec<Trial> {
    vec![
        with_tools("fastrpc::runs_libraries_on_ion_buffers", |_| runs_libraries_on_ion_buffers()),
        with_tools("fastrpc::reconnects_to_open_but_never_runs_twice", |_| reconnects_to_open_but_never_runs_twice()),
    ]
}

/// Runs conformance cases on the fake. Gives whether they passed, what was printed, and the fake's log.
fn conform(filter: &str, refuse: &str) -> (bool, String, Vec<String>) {
    let folder = tempfile::tempdir().unwrap();
    let build = |line: &str, source: &str| {
        let (program, arguments) = line.split_once(' ').unwrap();
        let source = format!("{}/tests/dsp/{source}", env!("CARGO_MANIFEST_DIR"));
        assert!(
            Command::new(program)
                .current_dir(&folder)
                .arg(source)
                .args(arguments.split(' '))
                .status()
                .unwrap()
                .success()
        );
    };
    build("cc -shared -fPIC -o device.so -ldl", "fake_device.c");
    build("clang-19 --target=hexagon -mcpu=hexagonv65 -O1 -G0 -ffreestanding -c -o loader.o", "fake_loader.c");
    assert!(
        Command::new("ld.lld-19").current_dir(&folder).args(["loader.o", "-o", "loader"]).status().unwrap().success()
    );
    std::fs::write(folder.path().join("shell"), "shell").unwrap();
    let paths = [("LD_PRELOAD", "device.so"), ("FAKE_LOADER", "loader"), ("FAKE_SHELL", "shell"), ("FAKE_LOG", "log")];
    let (passed, text) = uopc(|command| {
        command.args(["conform", "--device", "dsp:fastrpc", filter]).env("FAKE_REFUSE", refuse);
        command.env("FAKE_QEMU", support::program(&["qemu-hexagon", "qemu-hexagon-static"]).unwrap());
        command.envs(paths.map(|(variable, name)| (variable, folder.path().join(name))))
    });
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap_or_default();
    (passed, text, log.lines().map(String::from).collect())
}

fn count(log: &[String], request: &str) -> usize {
    log.iter().filter(|line| *line == request).count()
}

fn runs_libraries_on_ion_buffers() {
    for filter in ["queue/", "product/u8_i8_odd"] {
        let (passed, text, log) = conform(filter, "");
        assert!(passed && text.contains(" 0 unsupported"), "{text}");
        assert_eq!(log[..5], ["allocate", "channel", "control", "init", "listen"]);
        assert!(count(&log, "run") > 0);
        assert_eq!(["open", "close"].map(|request| count(&log, request)), [count(&log, "run"); 2]);
        assert_eq!((count(&log, "free"), count(&log, "end")), (count(&log, "allocate"), 1));
    }
}

fn reconnects_to_open_but_never_runs_twice() {
    let (passed, text, log) = conform("loops/in_place", "open");
    assert!(passed, "{text}");
    assert_eq!((count(&log, "init"), count(&log, "run")), (2, 1));
    let (passed, text, log) = conform("loops/in_place", "run");
    assert!(!passed && text.contains("cannot run \"uop_cases\""), "{text}");
    assert_eq!(count(&log, "run"), 0);
}
