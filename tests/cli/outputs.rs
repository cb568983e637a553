//! What a command writes never costs an input, and is whole or absent.

use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use crate::Folder;

const SNAPSHOT: &str = "hf/hub/models--owner--model/snapshots/main";

#[test]
fn no_output_replaces_an_input() {
    let folder = Folder::new();
    let fields = r#""data": "own.safetensors", "weights": {"hub": "owner/model", "file": "m.safetensors.index.json"}"#;
    folder.capture("model.json", fields);
    let shard = format!("{SNAPSHOT}/1.safetensors");
    folder.write(&format!("{SNAPSHOT}/m.safetensors.index.json"), r#"{"weight_map": {"w": "1.safetensors"}}"#);
    folder.write(&shard, folder.read("in.safetensors"));
    folder.write("own.safetensors", folder.read("in.safetensors"));
    folder.write("my.rules", "rules 1\n");
    folder.write("my.tuning", "tuning 1\n");
    folder.write("cache/schedules.tuning", "tuning 1\n");
    symlink("own.safetensors", folder.path("link")).unwrap();
    symlink(".", folder.path("here")).unwrap();
    std::fs::hard_link(folder.path("model.json"), folder.path("twin")).unwrap();
    for (output, what) in [
        ("model.json", "the program"),
        ("twin", "the program"),
        ("hf/../here/./model.json", "the program"),
        ("own.safetensors", "the capture's data"),
        ("link", "the capture's data"),
        (&shard, "the published weights"),
        ("my.rules", "the rules"),
        ("my.tuning", "the tuning file"),
        ("cache/schedules.tuning", "the tuning file"),
    ] {
        let (before, shared) = (folder.read(output), "model.json --rules simplify=my.rules --tuning my.tuning");
        for (command, option) in [
            ("run --var n=1", "-o"),
            ("run --var n=1 --data own.safetensors", "-o"),
            ("run --var n=1", "--profile"),
            ("build", "-o"),
            ("viz", "-o"),
            ("bisect", "-o"),
        ] {
            let cause = format!("writing {output} would destroy {what}");
            folder.uopc(&format!("{command} {shared} {option} {output}")).fails(1, &cause);
        }
        if what != "the tuning file" {
            folder.uopc(&format!("tune {shared} --budget 0 -o {output}")).fails(1, output);
        }
        assert_eq!(folder.read(output), before);
    }
}

#[test]
fn data_that_cannot_be_updated_is_protected() {
    let folder = Folder::new();
    folder.write("x.npy", crate::data::npy("<f4", "(3,)", &[0; 12]));
    folder.write("x.npz", crate::data::zip(&[("x.npy", &folder.read("x.npy"))]));
    folder.write("shards/1.safetensors", folder.read("in.safetensors"));
    for (options, cause) in [
        ("--data x=x.npy -o x.npy", "would destroy the data, x.npy"),
        ("--data x.npz -o x.npz", "would destroy the data, x.npz"),
        ("--data shards -o shards/1.safetensors", "would destroy the data, shards/1.safetensors"),
        ("--profile in.safetensors", "would destroy the data, in.safetensors"),
        ("-o new --profile ./new", "-o and --profile both name"),
        ("-o in.safetensors --profile ./in.safetensors", "-o and --profile both name"),
    ] {
        folder.uopc(&format!("run accumulate.json --var n=1 --data in.safetensors {options}")).fails(1, cause);
    }
    folder.uopc("run accumulate.json --var n=1 --data in.safetensors -o /dev/null --profile /dev/null").succeeds();
}

#[test]
fn a_folder_of_outputs_spares_the_program() {
    let folder = Folder::new();
    let written = folder.uopc("encode accumulate.json -o out").succeeds();
    let last = written.lines().last().unwrap();
    folder.write(last, crate::ACCUMULATE);
    folder.uopc(&format!("encode {last} -o out")).fails(1, "would destroy the program");
    assert_eq!(folder.read(last), crate::ACCUMULATE.as_bytes());
}

#[test]
fn carrying_state_keeps_the_other_tensors_and_the_metadata() {
    let folder = Folder::new();
    let header = r#"{"__metadata__": {"step": "7"}, "odd": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [0, 3]},
        "x": {"dtype": "F32", "shape": [3], "data_offsets": [3, 15]}}"#;
    let x = [1f32, 2.0, 3.0].map(f32::to_le_bytes).concat();
    folder.write("state", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), b"odd", &x].concat());
    folder.save("scale.safetensors", &[("scale", &[2.0])]);
    symlink("state", folder.path("link")).unwrap();
    for output in ["state", "link"] {
        folder
            .uopc(&format!("run accumulate.json --var n=3 --data scale.safetensors --data state -o {output}"))
            .succeeds();
    }
    let bytes = folder.read("state");
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["step"], "7");
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let total = [4f32, 8.0, 12.0].map(f32::to_le_bytes).concat();
    for (name, contents) in [("odd", &b"odd"[..]), ("x", &x), ("total", &total), ("y", &total)] {
        assert_eq!(tensors.tensor(name).unwrap().data(), contents, "{name}");
    }
}

fn signal(child: &Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success());
}

#[test]
fn an_interrupt_leaves_no_part_of_an_output() {
    let folder = Folder::new();
    folder.write("large.uop", "state s: f32[16000000]");
    // A run may finish its file before the signal comes.
    let was_cut = |_| {
        folder.write("out/s.safetensors", "earlier");
        let mut child = folder.command("run large.uop -o out/s.safetensors").spawn().unwrap();
        while folder.list("out").len() == 1 {
            if child.try_wait().unwrap().is_some() {
                return false;
            }
        }
        signal(&child, "TERM");
        let status = child.wait().unwrap();
        assert_eq!(folder.list("out"), ["s.safetensors"]);
        status.signal().is_some() && folder.read("out/s.safetensors") == b"earlier"
    };
    assert!((0..20).any(was_cut));
}

#[test]
fn an_interrupt_leaves_nothing_of_a_compile() {
    let folder = Folder::new();
    let script = "case \"$*\" in *kernel.c*) touch started; exec cat held;; esac\nexec cc \"$@\"\n";
    folder.write("slow-cc", script);
    assert!(Command::new("mkfifo").arg(folder.path("held")).status().unwrap().success());
    // The compiler waits for as long as this is open.
    let _held = std::fs::File::options().read(true).write(true).open(folder.path("held")).unwrap();
    let mut command = folder.command("run accumulate.json --data in.safetensors --var n=1 --device cc");
    let temporary = folder.path("tmp");
    std::fs::create_dir(&temporary).unwrap();
    let mut child = command.env("CC", "sh slow-cc").env("TMPDIR", temporary).spawn().unwrap();
    while !folder.path("started").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    assert!(!folder.list("tmp").is_empty());
    signal(&child, "TERM");
    assert_eq!(child.wait().unwrap().signal(), Some(15));
    assert_eq!(folder.list("tmp"), [""; 0]);
}
