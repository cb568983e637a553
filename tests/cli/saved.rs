use crate::{Folder, finish};

const RUN: &str = "run saved --data in.safetensors";

fn built() -> (Folder, Vec<u8>) {
    let folder = Folder::new();
    folder.uopc("build accumulate.json --device cpu -o saved").succeeds();
    let bytes = std::fs::read(folder.path("saved")).unwrap();
    (folder, bytes)
}

#[test]
fn it_replays_with_no_compiler_and_its_variable_varies() {
    let (folder, _) = built();
    std::fs::remove_dir_all(folder.path("cache")).unwrap();
    for (n, result) in [(1, "y: f32[3] = [2.0, 0.0, 0.0]\n"), (3, "y: f32[3] = [2.0, 4.0, 6.0]\n")] {
        let mut command = folder.command(&format!("{RUN} --trusted --var n={n}"));
        assert!(finish(command.env("CC", "absent-compiler").env("PATH", "")).succeeds().ends_with(result));
    }
    assert!(folder.uopc("bench saved --trusted --json").succeeds().contains(r#""name":"accumulate""#));
}

/// What `cpu` means where it is loaded depends on the processor and on the tools there.
#[test]
fn it_loads_whichever_route_the_host_would_take() {
    let folder = Folder::new();
    let with = |line: &str, compiler: &str| finish(folder.command(line).env("CC", compiler));
    let mut builds = vec![("cpu", "cc"), ("cpu:generic", "cc")];
    if with("devices", "absent-compiler")
        .succeeds()
        .lines()
        .any(|line| line.starts_with("cpu") && line.contains("through"))
    {
        builds.push(("cpu", "absent-compiler"));
    }
    for (device, compiler) in builds {
        with(&format!("build accumulate.json --device {device} -o saved"), compiler).succeeds();
        for compiler in ["cc", "absent-compiler"] {
            let printed = with(&format!("{RUN} --trusted --var n=2 --device cpu"), compiler).succeeds();
            assert!(printed.ends_with("y: f32[3] = [2.0, 4.0, 0.0]\n"), "{printed}");
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn a_build_says_what_it_needs() {
    let built = Folder::new().uopc("build accumulate.json --device cuda:sm_90 -o saved");
    assert_eq!(built.errors, "built for cuda:sm_90; it needs sm_90 or later, PTX 8.1, 0 bytes of shared memory\n");
    built.succeeds();
}

#[test]
fn it_is_refused_without_trust_or_where_it_does_not_fit() {
    let (folder, _) = built();
    folder.uopc(&format!("{RUN} --var n=1")).fails(1, "runs only with --trusted");
    folder.uopc(&format!("{RUN} --trusted")).fails(1, r#"variable "n""#);
    folder.uopc(&format!("{RUN} --trusted --device interp")).fails(1, "was built for cpu, not for interp");
    folder.uopc(&format!("{RUN} --trusted --no-fuse")).fails(1, "it is lowered already");
    folder.uopc("lower saved").fails(1, "holds no graph");
    folder.uopc("build accumulate.json --device interp -o saved").fails(1, "has no binaries");
    folder.uopc(&format!("{RUN} --trusted --var n=1")).succeeds();
}

#[test]
fn a_changed_file_is_refused_with_the_reason() {
    let (folder, bytes) = built();
    let flipped = |at: usize| [&bytes[..at], &[bytes[at] ^ 2], &bytes[at + 1..]].concat();
    for (changed, cause) in [
        (bytes[..5].to_vec(), "cut short"),
        (bytes[..bytes.len() - 1].to_vec(), "cut short"),
        ([&bytes[..], &[0]].concat(), "damaged"),
        (flipped(bytes.len() / 2), "damaged"),
        (flipped(8), "format version 3, newer than this uopc's 1"),
    ] {
        folder.write("saved", changed);
        folder.uopc(&format!("{RUN} --trusted --var n=1")).fails(1, cause);
    }
    assert!((0..bytes.len()).step_by(97).all(|at| uopc::frontend::SavedExecutable::from_bytes(&flipped(at)).is_err()));
}

#[test]
fn a_file_for_another_processor_is_refused() {
    use sha2::{Digest, Sha256};

    let (folder, mut bytes) = built();
    let key = br#""requirements":""#;
    let architecture = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len();
    bytes[architecture] = b'z';
    bytes.truncate(bytes.len() - 32);
    bytes.extend(Sha256::digest(&bytes));
    folder.write("saved", bytes);
    folder.uopc(&format!("{RUN} --trusted --var n=1")).fails(1, "built for another processor: this one lacks z");
}

/// The file is `accumulate.json`, built for `cpu:generic` on x86-64 Linux. It is never built again.
#[test]
fn a_file_of_version_one_still_runs() {
    let folder = Folder::new();
    folder.write("saved", include_bytes!("version-1.saved"));
    let finished = folder.uopc(&format!("{RUN} --trusted --var n=2"));
    if cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        assert!(finished.succeeds().ends_with("y: f32[3] = [2.0, 4.0, 0.0]\n"));
    } else {
        finished.fails(1, "built for another processor");
    }
}
