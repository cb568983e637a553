use crate::Folder;

/// Three checks, of which the second only advances the state.
fn write_capture(folder: &Folder, name: &str, last: f32) {
    let checks = r#"[{"vars": {"n": 3}, "inputs": {"x": "ones"}, "expect": {"y": "first"}, "rtol": 0, "atol": 0},
        {"vars": {"n": 1}, "inputs": {"x": "ones"}, "expect": {}, "rtol": 0, "atol": 0},
        {"vars": {"n": 2}, "inputs": {"x": "ones"}, "expect": {"total": "start"}, "rtol": 0, "atol": 0.5}]"#;
    let stem = name.rsplit('/').next().unwrap();
    folder.capture(&format!("{name}.json"), &format!(r#""data": "{stem}.safetensors", "checks": {checks}"#));
    let tensors: [(&str, &[f32]); 4] =
        [("scale", &[2.0]), ("ones", &[1.0; 3]), ("first", &[2.0; 3]), ("start", &[6.0, last])];
    folder.save(&format!("{name}.safetensors"), &tensors);
}

#[test]
fn a_folder_is_checked_to_its_end_and_in_order() {
    let folder = Folder::new();
    write_capture(&folder, "all/b/right", 4.5);
    assert_eq!(folder.uopc("check all").succeeds(), "ok    all/b/right.json\n2 passed, 0 failed\n");
    write_capture(&folder, "all/c", 4.75);
    folder.write("all/a.json", "{");
    let report = folder.uopc("check all accumulate.json --device interp").fails(1, "all/a.json:1:");
    let expected = r#"FAIL  all/a.json
ok    all/b/right.json
FAIL  all/c.json
      check 2: "total": 1 of 2 elements differ, the first at 1: got 4.0, expected 4.75
none  accumulate.json
3 passed, 2 failed
"#;
    assert_eq!(report, expected);
}

#[test]
fn no_checks_is_a_failure() {
    let folder = Folder::new();
    folder.path("empty/file");
    for path in ["empty", "accumulate.json"] {
        assert!(
            folder.uopc(&format!("check {path}")).fails(1, "there are no checks").ends_with("0 passed, 0 failed\n")
        );
    }
    assert!(folder.uopc("check absent").fails(1, "absent: ").ends_with("0 passed, 1 failed\n"));
}

#[test]
fn a_missing_tensor_fails_every_check_of_its_capture() {
    let folder = Folder::new();
    write_capture(&folder, "lacking", 4.0);
    folder.save("lacking.safetensors", &[("scale", &[2.0])]);
    let report = folder
        .uopc("check lacking.json -d interp")
        .fails(1, r#"lacking.json: check 0: the `data` file has no tensor "ones""#);
    assert!(report.ends_with("0 passed, 2 failed\n"));
}

#[test]
fn two_devices_agree_until_a_wrong_rule_is_added() {
    let folder = Folder::new();
    let line = "check accumulate.json --device cpu --against interp";
    assert!(folder.uopc(line).succeeds().ends_with("3 passed, 0 failed\n"));
    folder.write("wrong.rules", "rule wrong: x * y => x - y if x: f32");
    let report = folder.uopc(&format!("{line} --var n=3 --rules wrong.rules")).fails(1, "");
    assert!(
        report.contains(r#"n=3: "y": the relative error is"#) && report.ends_with("0 passed, 1 failed\n"),
        "{report}"
    );
}
