//! `uopc encode`, `uopc run --profile`, and OpenCL where there is none.

use super::Folder;

#[test]
fn encode_prints_commands_and_patches() {
    let folder = Folder::new();
    let listing = folder.uopc("encode accumulate.json --device cpu:avx2 --no-fuse").succeeds();
    for expected in ["queue cpu:avx2/compute", "signal +1", r#"var("n"), on a change of "n""#, "host_signal("] {
        assert!(listing.contains(expected), "{listing}");
    }
    assert!(folder.uopc("encode accumulate.json --stage queued").succeeds().contains("exec("));
    assert!(folder.uopc("encode accumulate.json --stage rewritten --timestamps").succeeds().contains("host_timestamp"));
    folder.uopc("encode accumulate.json --device tpu").fails(1, "unknown device");
}

#[test]
fn encode_writes_streams_and_binaries_into_a_folder() {
    let folder = Folder::new();
    let written = folder.uopc("encode accumulate.json --device cc --no-fuse -o out").succeeds();
    let read = |name: &str| std::fs::read(folder.path("out").join(name)).unwrap();
    let tables: serde_json::Value = serde_json::from_slice(&read("replay.json")).unwrap();
    assert_eq!(tables["commands"]["stream"], serde_json::json!(read("replay.stream")));
    assert!(String::from_utf8(read("replay.txt")).unwrap().contains("queue cc/compute"));
    let binaries = tables["binaries"].as_array().unwrap();
    assert_eq!((binaries.len(), written.lines().count()), (2, 5));
    assert!(binaries.iter().all(|name| !read(name.as_str().unwrap()).is_empty()));
    folder.uopc("encode accumulate.json -o accumulate.json").fails(1, "cannot create");
}

#[test]
fn a_profile_is_a_trace_and_a_table() {
    let folder = Folder::new();
    let table =
        folder.uopc("run accumulate.json --data in.safetensors --var n=3 --no-fuse --profile t.json").succeeds();
    assert!(table.contains("GFLOP/s") && table.contains("show"), "{table}");
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.path("t.json")).unwrap()).unwrap();
    let kinds: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().map(|event| &event["ph"]).collect();
    assert_eq!(kinds, ["M", "X", "X"]);
}

#[test]
#[cfg(all(feature = "vulkan", target_os = "linux"))]
fn without_a_vulkan_driver_the_rest_works() {
    let folder = Folder::new();
    let none = ["VK_ICD_FILENAMES", "VK_DRIVER_FILES"].map(|name| (name, folder.path("none.json")));
    let uopc = |line: &str| super::finish(folder.command(line).envs(none.clone()));
    uopc("run accumulate.json --data in.safetensors --var n=3 --device vulkan").fails(1, "mesa-vulkan-drivers");
    assert!(uopc("lower accumulate.json --device vulkan").succeeds().contains("OpEntryPoint GLCompute"));
    uopc("build accumulate.json --device vulkan -o accumulate.saved").succeeds();
}

#[test]
#[cfg(all(feature = "opencl", target_os = "linux"))]
fn without_an_opencl_driver_the_rest_works() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("no_vendors")).unwrap();
    let uopc = |line: &str| super::finish(folder.command(line).env("OCL_ICD_VENDORS", folder.path("no_vendors")));
    let run = "run accumulate.json --data in.safetensors --var n=3";
    uopc(&format!("{run} --device opencl")).fails(1, "pocl-opencl-icd");
    uopc(run).succeeds();
    assert!(uopc("devices").succeeds().contains("there is no OpenCL"));
    assert!(uopc("encode accumulate.json --device opencl").succeeds().contains("check clEnqueueNDRangeKernel"));
}
