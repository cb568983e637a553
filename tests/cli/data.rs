//! The files that `--data` takes, and which tensors fit a buffer.

use std::io::{Cursor, Write};

use uopc::frontend::{HostTensor, TensorFiles, save_safetensors};
use uopc::uop::{Scalar, scalar};
use zip::CompressionMethod::{Deflated, Stored};

use crate::Folder;

const RUN: &str = "run accumulate.json --device interp --var n=3";
const RIGHT: &str = "y: f32[3] = [2.0, 4.0, 6.0]\n";

pub fn npy(dtype: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), data].concat()
}

/// Every second member is compressed.
pub fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for ((name, contents), method) in members.iter().zip([Stored, Deflated].into_iter().cycle()) {
        archive.start_file(name, zip::write::SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(contents).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_shape_fits_if_neighbouring_axes_merge_into_it() {
    let folder = Folder::new();
    folder.write("cube.uop", "input x: u8[2, 1, 3, 4]");
    let run = |shape| {
        folder.write("x.npy", npy("|u1", shape, &[0; 24]));
        folder.uopc("run cube.uop --device interp --data x=x.npy")
    };
    for shape in ["(24,)", "(6, 4)", "(2, 12)", "(1, 2, 3, 4, 1)", "(2, 3, 2, 2)"] {
        run(shape).succeeds();
    }
    for (shape, shown) in [("(3, 2, 4)", "[3, 2, 4]"), ("(4, 6)", "[4, 6]"), ("(2, 4, 3)", "[2, 4, 3]")] {
        run(shape).fails(1, &format!(r#"wrong shape: input "x" is u8[2, 1, 3, 4], but x.npy gives u8{shown}"#));
    }
}

#[test]
fn a_misnamed_tensor_is_named_with_its_buffer() {
    let folder = Folder::new();
    let run = |name, more: &str| {
        folder.save("s.safetensors", &[(name, &[1.0; 3]), ("scale", &[2.0])]);
        folder.uopc(&format!("{RUN} --data s.safetensors {more}"))
    };
    for name in ["model.total", "Total", "_orig_mod/total"] {
        let cause =
            format!(r#"state "total" is missing; it is f32[3]. s.safetensors has "{name}", which names no buffer"#);
        run(name, "--data in.safetensors").fails(1, &cause);
    }
    run("batch.x", "").fails(1, r#"input "x" is missing; it is f32[3]. s.safetensors has "batch.x""#);
    let unlike = run("sum", "--data in.safetensors");
    assert!(unlike.errors.contains(r#"state "total" starts as zeros; s.safetensors has "sum""#), "{}", unlike.errors);
    assert!(unlike.succeeds().ends_with(RIGHT));

    folder.save("own.safetensors", &[("0.total", &[1.0; 3])]);
    folder.capture("checked.json", r#""data": "own.safetensors", "checks": [{"expect": {"total": "0.total"}}]"#);
    assert_eq!(folder.uopc("run checked.json --var n=3 --data in.safetensors").errors, "");
}

#[test]
fn npz_is_read_and_its_damage_is_seen() {
    let folder = Folder::new();
    let x = npy("<f4", "(3,)", &[1f32, 2.0, 3.0].map(f32::to_le_bytes).concat());
    let (scale, label) = (npy(">f4", "()", &2f32.to_be_bytes()), npy("<U1", "()", b"a\0\0\0"));
    let mut archive = zip(&[("x.npy", &x), ("scale.npy", &scale), ("label.npy", &label)]);
    let run = |archive: &[u8]| {
        folder.write("in.npz", archive);
        folder.uopc(&format!("{RUN} --data in.npz"))
    };
    assert!(run(&archive).succeeds().ends_with(RIGHT));
    run(&archive[..archive.len() / 2]).fails(1, "in.npz: broken zip archive");
    let at = archive.windows(4).position(|bytes| bytes == 3f32.to_le_bytes()).unwrap();
    archive[at] = 1;
    run(&archive).fails(1, "in.npz: broken zip archive: Invalid checksum");
}

#[test]
fn shards_are_read_by_their_index_or_their_folder() {
    let folder = Folder::new();
    folder.save("model/1.safetensors", &[("x", &[1.0, 2.0, 3.0])]);
    folder.save("model/2.safetensors", &[("scale", &[2.0])]);
    let run = |path: &str| folder.uopc(&format!("{RUN} --data {path}"));
    assert!(run("model").succeeds().ends_with(RIGHT));
    folder.save("model/old.safetensors", &[("scale", &[9.0])]);
    run("model").fails(1, r#"both model/2.safetensors and model/old.safetensors have a tensor "scale""#);

    let index = "model/model.safetensors.index.json";
    let put_scale_in = |shard: &str| {
        folder.write(
            index,
            format!(r#"{{"metadata": {{}}, "weight_map": {{"x": "1.safetensors", "scale": "{shard}"}}}}"#),
        );
    };
    put_scale_in("2.safetensors");
    assert!([index, "model"].iter().all(|path| run(path).succeeds().ends_with(RIGHT)));
    for (shard, cause) in [
        ("3.safetensors", "index.json: model/3.safetensors: No such file"),
        ("1.safetensors", r#"model/1.safetensors has no tensor "scale""#),
        ("../in.safetensors", "is outside the index's folder"),
    ] {
        put_scale_in(shard);
        run("model").fails(1, cause);
    }
    std::os::unix::fs::symlink("../in.safetensors", folder.path("model/link")).unwrap();
    put_scale_in("link");
    folder.capture("model/capture.json", r#""data": "model.safetensors.index.json""#);
    folder.uopc("run model/capture.json").fails(1, "leaves the capture's folder through a link");
}

#[test]
fn floats_widen_exactly_and_narrow_only_when_asked() {
    use Scalar::{BF16, F16, F32, F64};
    let folder = Folder::new();
    let load = |from: Scalar, to: Scalar, lanes: &[u64], option: &str| {
        let bytes = lanes.iter().flat_map(|lane| lane.to_le_bytes().into_iter().take(from.bytes())).collect();
        let tensor = HostTensor::new(from, &[lanes.len() as u64], bytes).unwrap();
        save_safetensors(folder.path("s.safetensors"), &[("s".into(), tensor)].into()).unwrap();
        folder.write("keep.uop", format!("state s: {to}[{}]", lanes.len()));
        folder.uopc(&format!("run keep.uop --device interp --data s.safetensors {option}"))
    };
    let halves: Vec<u64> = (0..=1 << 16).map(|lane| lane % (1 << 16)).collect();
    for (from, to) in [(F16, F32), (BF16, F32), (F16, F64), (F32, F64)] {
        load(from, to, &halves, "-o out.safetensors").succeeds();
        let got = TensorFiles::open(folder.path("out.safetensors")).unwrap().get("s").unwrap().read().unwrap();
        assert_eq!(got.dtype(), to);
        for (got, &want) in got.lanes().zip(&halves) {
            let (got, want) = (scalar::to_float(to, got), scalar::to_float(from, want));
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{from} {want}: {to} {got}");
        }
    }
    for (from, to, value, rounded) in [
        (F32, F16, 2051.0, 2052.0),
        (F64, F32, 16777217.0, 16777216.0),
        (F16, BF16, 257.0, 256.0),
        (BF16, F16, 1e-9, 0.0),
    ] {
        let lanes = [scalar::from_float(from, value)];
        load(from, to, &lanes, "").fails(1, "to round it, pass --narrow");
        assert_eq!(load(from, to, &lanes, "--narrow").succeeds(), format!("s: {to}[1] = [{rounded:.1}]\n"));
    }
    load(Scalar::I32, F32, &[1], "--narrow").fails(1, "wrong dtype");
}

#[test]
fn a_file_of_another_format_is_named() {
    let folder = Folder::new();
    for (name, contents, what) in [
        ("m.pt", &zip(&[("m/data.pkl", b"")])[..], "a PyTorch checkpoint"),
        ("m.bin", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j", "a Python pickle"),
        ("m.h5", b"\x89HDF\r\n\x1a\n\0", "an HDF5 file"),
        ("m.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ] {
        folder.write(name, contents);
        for line in [format!("{RUN} --data {name}"), format!("{RUN} --data x={name}"), format!("run {name}")] {
            folder.uopc(&line).fails(1, what);
        }
    }
    folder.write("m.onnx", b"\x08\x07\x12\x07pytorch");
    folder.uopc(&format!("{RUN} --data x=m.onnx")).fails(1, "this is an ONNX model");
    folder.write("m.gguf", b"GGUF\x03\0\0\0\0\0\0\0");
    folder.uopc("run m.gguf").fails(1, "a GGUF model");
    folder.uopc(&format!("{RUN} --data m.gguf")).fails(1, "m.gguf: the file is cut short");
    folder.uopc("run in.safetensors").fails(1, "in.safetensors: this is a safetensors file");
    folder.uopc(&format!("{RUN} --data x=in.safetensors")).fails(1, "this is a safetensors file, not a .npy file");
    folder.uopc(&format!("{RUN} --data accumulate.json")).fails(1, "this is JSON, but no index of shards");

    // The length of this header starts as a pickle does.
    folder.write("640.safetensors", [&640u64.to_le_bytes(), format!("{:640}", "{}").as_bytes()].concat());
    folder.uopc(&format!("{RUN} --data in.safetensors --data 640.safetensors")).succeeds();
}
