use uopc::frontend::TensorFiles;

use crate::{Folder, finish};

const RUN: &str = "run accumulate.json --data in.safetensors";

#[test]
fn the_shipped_example_runs_on_both_devices() {
    let folder = Folder::new();
    folder.write("primes.uop", include_str!("../../examples/primes.uop"));
    for device in ["cpu", "interp"] {
        let summary = folder.uopc(&format!("run primes.uop --device {device} --threads 2")).succeeds();
        assert_eq!(summary, "limits: i32[4] = [10, 100, 1000, 10000]\nprimes: i32[4] = [4, 25, 168, 1229]\n");
    }
}

#[test]
fn saved_state_feeds_the_next_run() {
    let folder = Folder::new();
    assert_eq!(folder.uopc(&format!("{RUN} --var n=2 -o out.safetensors")).succeeds(), "");
    folder.uopc(&format!("{RUN} --data out.safetensors --var n=3 -o out.safetensors")).succeeds();
    let saved = TensorFiles::open(folder.path("out.safetensors")).unwrap();
    let saved: Vec<String> = saved.iter().map(|(name, tensor)| format!("{name} {}", tensor.read().unwrap())).collect();
    assert_eq!(saved, ["total f32[3] = [4.0, 8.0, 6.0]", "y f32[3] = [4.0, 8.0, 6.0]"]);
}

#[test]
fn a_named_npy_file_hides_an_earlier_tensor() {
    let folder = Folder::new();
    let header = "{'descr': '>f4', 'fortran_order': False, 'shape': (), }";
    folder.write(
        "a=b.npy",
        [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), &10f32.to_be_bytes()].concat(),
    );
    assert!(
        folder
            .uopc(&format!("{RUN} --data scale=a=b.npy --var n=3"))
            .succeeds()
            .ends_with("y: f32[3] = [10.0, 20.0, 30.0]\n")
    );
    folder.uopc(&format!("{RUN} --data z=a=b.npy")).fails(1, r#"has no input, output, weight or state "z""#);
    folder.uopc(&format!("{RUN} --data y=a=b.npy")).fails(1, r#""y" is an output"#);
}

#[test]
fn bad_input_is_named_and_leaves_an_earlier_file_whole() {
    let folder = Folder::new();
    folder.write("out.safetensors", "earlier");
    folder.write("broken.uop", "input x: f32[8]\noutput y: f33[8]");
    folder.write("huge.uop", "output y: f64[281474976710656]");
    folder.write("cut.safetensors", &std::fs::read(folder.path("in.safetensors")).unwrap()[..20]);
    folder.save("short.safetensors", &[("x", &[1.0])]);
    folder.write("ints.uop", "input x: i32[3]");
    for (line, cause) in [
        ("run absent.uop", "error: absent.uop: "),
        ("run broken.uop", "broken.uop:2:"),
        ("run huge.uop", "memory"),
        ("run accumulate.json --var n=1", r#"accumulate.json: input "x" is missing; it is f32[3]"#),
        ("run accumulate.json --data cut.safetensors", "cut.safetensors: the file is cut short"),
        ("run ints.uop --data in.safetensors", r#"wrong dtype: input "x" is i32[3], but in.safetensors gives f32[3]"#),
        (
            &format!("{RUN} --var n=1 --data short.safetensors"),
            r#"wrong size: input "x" is f32[3], but short.safetensors gives f32[1]"#,
        ),
        (RUN, r#"variable "n" is missing; its range is 0..=3"#),
        (&format!("{RUN} --var n=4"), r#"variable "n" is 4, outside its range 0..=3"#),
        (&format!("{RUN} --var m=1"), r#"no variable "m""#),
        (&format!("{RUN} --device abacus"), r#"unknown device "abacus""#),
        (&format!("{RUN} --rules absent.rules"), "absent.rules: "),
    ] {
        assert_eq!(folder.uopc(&format!("{line} -o out.safetensors")).fails(1, cause), "");
    }
    assert_eq!(std::fs::read(folder.path("out.safetensors")).unwrap(), b"earlier");
    folder.uopc(&format!("{RUN} --var n=1 -o absent/out.safetensors")).fails(1, "cannot write absent/out.safetensors");
}

#[test]
fn wrong_usage_has_status_two() {
    let folder = Folder::new();
    for (line, cause) in [
        ("", "Usage"),
        ("run", "<PROGRAM>"),
        ("check", "<PATH>"),
        ("run accumulate.json --var n", "expected NAME=VALUE"),
        ("run accumulate.json --var n=1.5", "is not a 64-bit integer"),
        ("run accumulate.json --threads 0", "--threads"),
        ("run accumulate.json --rules late=my.rules", "late"),
        ("lower accumulate.json --stage late", "possible values"),
    ] {
        folder.uopc(line).fails(2, cause);
    }
    assert!(folder.uopc("run --help").succeeds().contains("--data"));
}

#[test]
fn an_empty_file_is_no_program() {
    let folder = Folder::new();
    folder.write("empty.uop", "\u{feff}\r\n");
    folder.uopc("run empty.uop").fails(1, "empty.uop: the file is empty");
}

#[test]
fn a_missing_compiler_is_named() {
    let folder = Folder::new();
    let line = format!("{RUN} --var n=1 --device cc");
    finish(folder.command(&line).env("CC", "absent-compiler")).fails(1, "absent-compiler");
}

#[test]
fn the_cpu_needs_no_compiler_where_another_route_serves() {
    let folder = Folder::new();
    let run = |line: &str| finish(folder.command(line).env("CC", "absent-compiler").env("PATH", ""));
    let devices = run("devices").succeeds();
    let says = |name: &str, text: &str| devices.lines().any(|line| line.starts_with(name) && line.contains(text));
    assert!(says("cc ", "absent-compiler"), "{devices}");
    let has_a_route = says("x86 ", "through x86 rules") || says("llvm ", "through LLVM");
    assert_eq!(has_a_route, says("cpu ", "through"), "{devices}");
    if has_a_route {
        assert!(run(&format!("{RUN} --var n=1")).succeeds().ends_with("[2.0, 0.0, 0.0]\n"));
    }
}

#[test]
fn raw_source_runs_only_when_trusted() {
    let folder = Folder::new();
    let program = uopc::frontend::Capture::load(folder.path("accumulate.json")).unwrap().into_program();
    let target = uopc::Registry::new().target("cpu").unwrap().unwrap();
    folder.write("lowered.uop", uopc::lower::lower(&program, &target, &Default::default()).unwrap().to_string());
    let line = "run lowered.uop --data in.safetensors --var n=1";
    folder.uopc(line).fails(1, "--trusted");
    assert!(folder.uopc(&format!("{line} --trusted")).succeeds().ends_with("[2.0, 0.0, 0.0]\n"));
}
