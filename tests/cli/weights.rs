use crate::{Folder, finish};

pub const RUN: &str = "run published.json --device interp --data x.safetensors --var n=1";

pub fn published() -> Folder {
    let folder = Folder::new();
    folder.capture("published.json", r#""weights": {"hub": "owner/model", "file": "model.safetensors"}"#);
    folder.save("x.safetensors", &[("x", &[5.0; 3])]);
    folder
}

#[test]
fn weights_come_from_the_cache_unless_they_are_given() {
    let folder = published();
    folder.uopc("run published.json --var n=1").fails(1, r#"input "x" is missing"#);
    folder.uopc(RUN).fails(1, "owner/model/model.safetensors is not in the cache at");
    assert!(folder.uopc(&format!("{RUN} --data in.safetensors")).succeeds().ends_with("[2.0, 0.0, 0.0]\n"));
    for (cache, scale) in [("hf/hub", 3.0), ("elsewhere", 4.0)] {
        folder.write(&format!("{cache}/models--owner--model/refs/main"), "abc\n");
        folder.save(&format!("{cache}/models--owner--model/snapshots/abc/model.safetensors"), &[("scale", &[scale])]);
    }
    assert!(folder.uopc(RUN).succeeds().ends_with("[15.0, 0.0, 0.0]\n"));
    assert!(finish(folder.command(RUN).env("HF_HUB_CACHE", "elsewhere")).succeeds().ends_with("[20.0, 0.0, 0.0]\n"));
}

#[test]
fn a_revision_picks_the_weights_and_is_saved_with_the_executable() {
    let folder = published();
    folder.write("hf/hub/models--owner--model/refs/v1", "abc");
    for (commit, scale) in [("abc", 3.0), ("def", 4.0)] {
        folder.save(&format!("hf/hub/models--owner--model/snapshots/{commit}/m.safetensors"), &[("scale", &[scale])]);
    }
    let run = |revision: &str| {
        let weights =
            format!(r#""weights": {{"hub": "owner/model", "file": "m.safetensors", "revision": "{revision}"}}"#);
        folder.capture("published.json", &weights);
        folder.uopc(RUN)
    };
    run("v2").fails(1, "owner/model/m.safetensors at v2 is not in the cache");
    run("../v1").fails(1, "is not the name of a branch, a tag or a commit");
    assert!(run("v1").succeeds().ends_with("[15.0, 0.0, 0.0]\n"));
    assert!(run("def").succeeds().ends_with("[20.0, 0.0, 0.0]\n"));
    folder.uopc("build published.json --device cc -o saved").succeeds();
    let replayed = folder.uopc("run saved --trusted --data x.safetensors --var n=1").succeeds();
    assert!(replayed.ends_with("[20.0, 0.0, 0.0]\n"));
}
