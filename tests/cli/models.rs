//! ONNX models, through each command.

#[path = "../support/onnx.rs"]
mod write;

use write::{F32, Message, external, float_bytes, floats, new};

use crate::Folder;

const RUN: &str = "run m.onnx --data x.safetensors";
const RIGHT: &str = "y: f32[3] = [0.0, 1.0, 4.0]\n";

/// `relu(x * w - 2)`, where `w` is 1.5 or 2 and in a file of its own.
fn scaled() -> Message {
    let graph = new().input("x: n", F32).output("y: n").initializer(external("w", &[3], &[("location", "m.data")]));
    graph
        .initializer(floats("two", &[], &[2.0]))
        .node("p = Mul x w", &[])
        .node("d = Sub p two", &[])
        .node("y = Relu d", &[])
}

fn with_model(at: &str) -> Folder {
    let folder = Folder::new();
    folder.write(&format!("{at}m.onnx"), scaled().model());
    folder.write(&format!("{at}m.data"), float_bytes(&[2.0, 1.5, 2.0]));
    folder.save("x.safetensors", &[("x", &[1.0, 2.0, 3.0])]);
    folder
}

#[test]
fn a_model_runs_on_data_of_each_kind() {
    let folder = with_model("");
    folder.write("set/input_0.pb", floats("", &[3], &[1.0, 2.0, 3.0]));
    folder.write("no_extension", folder.read("m.onnx"));
    for line in
        [RUN, "run m.onnx --data set", "run m.onnx --data x=set/input_0.pb --vary", "run no_extension --data set"]
    {
        assert_eq!(folder.uopc(line).succeeds(), RIGHT);
    }
    assert!(folder.uopc(&format!("{RUN} --profile t.json")).succeeds().contains("GFLOP/s"));
    folder.uopc("run m.onnx").fails(1, "m.onnx: input \"x\" is missing; it is f32[n]");
    folder.uopc(&format!("{RUN} --var n=4")).fails(1, "dimension \"n\" is 4, but the data has 3");
    folder.uopc("bench m.onnx --var k=4").fails(1, "no input of the model has a dimension \"k\"");
}

#[test]
fn no_output_replaces_a_model_or_its_weights() {
    let folder = with_model("");
    for command in [RUN, "build m.onnx --var n=3"] {
        for file in ["m.onnx", "m.data"] {
            folder.uopc(&format!("{command} -o {file}")).fails(1, "would destroy");
        }
    }
    assert_eq!(folder.uopc(RUN).succeeds(), RIGHT);
}

#[test]
fn info_lists_what_a_model_takes_and_lacks() {
    let folder = Folder::new();
    folder.write("m.onnx", new().input("x: n, 3", F32).output("y").node("y = Fancy x", &[]).model());
    let lines = [
        "opset        ai.onnx 21",
        "opset        own 1",
        "input        x: f32[n, 3]",
        "output       y: ?[...]",
        "unsupported  operator Fancy is not supported: Fancy node \"y\"\n",
    ];
    assert_eq!(folder.uopc("info m.onnx").succeeds(), lines.join("\n"));
    folder.uopc("bench m.onnx").fails(1, "operator Fancy is not supported");
    folder.uopc("info in.safetensors").fails(1, "this is a safetensors file");
    folder.write("lfs.onnx", "version https://git-lfs.github.com/spec/v1\n");
    folder.uopc("run lfs.onnx").fails(1, "a Git LFS pointer");
    folder.write("empty.onnx", "");
    folder.uopc("run empty.onnx").fails(1, "it is empty");
}

#[test]
fn the_other_commands_take_a_model() {
    let folder = with_model("");
    assert!(folder.uopc("bench m.onnx --var n=3 --json").succeeds().contains("\"launches\":1,"));
    assert!(folder.uopc("lower m.onnx --var n=3 --stage input").succeeds().contains("weight w: f32[3]"));
    assert!(folder.uopc("explain m.onnx --var n=3 --run").succeeds().contains("k0"));
    assert!(folder.uopc("tune m.onnx --var n=3 --budget 0 -o t.tuning").succeeds().contains("schedules tried"));
    assert!(folder.uopc("check m.onnx --var n=3 --against interp").succeeds().ends_with("1 passed, 0 failed\n"));
    folder.uopc("build m.onnx --data x.safetensors -o m.saved").succeeds();
    assert_eq!(folder.uopc("run m.saved --trusted --data m.onnx --data x.safetensors").succeeds(), RIGHT);
    folder.uopc("lower accumulate.json --var n=3").fails(1, "give an ONNX model its sizes");

    let cut = new()
        .input("x: 3", F32)
        .output("y")
        .node("r = Relu x", &[])
        .node("at = NonZero r", &[])
        .node("y = Neg at", &[]);
    folder.write("cut.onnx", cut.model());
    assert_eq!(
        folder.uopc("lower cut.onnx --data x.safetensors --stage input").succeeds().matches("kernel ").count(),
        2
    );
    folder.uopc("build cut.onnx --data x.safetensors -o c.saved").fails(1, "the model is 2 programs");
}

#[test]
fn each_set_of_a_test_folder_counts_once() {
    let folder = with_model("all/case/");
    for (set, last) in [(0, 4.0), (1, 4.001), (2, 4.1)] {
        folder.write(&format!("all/case/test_data_set_{set}/input_0.pb"), floats("", &[3], &[1.0, 2.0, 3.0]));
        folder.write(&format!("all/case/test_data_set_{set}/output_0.pb"), floats("", &[3], &[0.0, 1.0, last]));
    }
    folder.write("all/unrelated.onnx", "It has no test data, so it is not opened.");
    for paths in ["all", "all/case/m.onnx", "all all/case ./all/case/m.onnx"] {
        let out = folder.uopc(&format!("check {paths}")).fails(1, "");
        assert!(
            out.contains("test_data_set_2: \"y\": 1 of 3 elements differ") && out.ends_with("2 passed, 1 failed\n"),
            "{out}"
        );
    }
    folder.write("all/case/data.json", "\u{feff}{\"rtol\": 0.1, \"atol\": 0}\r\n");
    assert!(folder.uopc("check all").succeeds().ends_with("3 passed, 0 failed\n"));
}

#[test]
fn a_published_model_comes_from_the_cache_with_its_data() {
    let folder = with_model("hf/hub/models--some--one/snapshots/c0ffee/onnx/");
    folder.write("hf/hub/models--some--one/refs/main", "c0ffee");
    assert_eq!(folder.uopc("run hf://some/one/onnx/m.onnx --data x.safetensors").succeeds(), RIGHT);
    folder.uopc("info hf://some/one/other.onnx").fails(1, "is not in the cache");
    folder.uopc("info hf://some").fails(1, "hf://OWNER/NAME/FILE.onnx");
}

#[test]
fn only_a_model_takes_vary() {
    let folder = Folder::new();
    for command in ["run", "bench", "check", "lower", "explain"] {
        folder.uopc(&format!("{command} accumulate.json --vary")).fails(1, "but accumulate.json holds none");
    }
}
