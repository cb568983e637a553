use std::process::Stdio;

use uopc::lower::Stage;
use uopc::uop::Program;

use crate::{Folder, finish};

#[test]
fn bench_gives_every_figure_and_needs_no_data() {
    let folder = Folder::new();
    folder.capture("published.json", r#""weights": {"hub": "absent/model", "file": "model.safetensors"}"#);
    let figures: serde_json::Value =
        serde_json::from_str(&folder.uopc("bench published.json --json --no-cache --no-fuse --var n=3").succeeds())
            .unwrap();
    assert_eq!((&figures["name"], &figures["launches"]), (&"accumulate".into(), &2.into()));
    let table = folder.uopc("bench published.json").succeeds();
    for label in ["lower_ms", "compile_ms", "link_ms", "replay_us", "submit_us"] {
        assert!(figures[label].as_f64().unwrap() > 0.0 && table.contains(label), "{label}");
    }
}

#[test]
fn lower_prints_source_or_a_graph_that_parses() {
    let folder = Folder::new();
    assert!(folder.uopc("lower accumulate.json --device cc").succeeds().contains("float"));
    assert!(folder.uopc("lower accumulate.json --device x86").succeeds().contains("vfmadd"));
    for stage in Stage::ALL.iter().filter(|stage| stage.takes_rules()) {
        Program::parse("stage.uop", &folder.uopc(&format!("lower accumulate.json --stage {stage}")).succeeds())
            .unwrap();
    }
}

#[test]
fn devices_lists_the_built_in_ones() {
    let listing = Folder::new().uopc("devices").succeeds();
    assert!(["cpu ", "interp "].iter().all(|name| listing.lines().any(|line| line.starts_with(name))), "{listing}");
}

#[test]
fn a_closed_pipe_keeps_the_status() {
    let folder = Folder::new();
    for (line, status, errors) in [("lower accumulate.json", 0, 0), ("check accumulate.json", 1, 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let finished = finish(folder.command(line).stdout(Stdio::from(writer)));
        assert_eq!((finished.status, finished.errors.lines().count()), (Some(status), errors), "{}", finished.errors);
    }
}
