#[path = "../support/gguf.rs"]
mod writer;

use std::io::{Seek, SeekFrom, Write};

use uopc::Device;
use uopc::frontend::{BlockFormat, Builder, Inputs, Interface, TensorFiles};
use uopc::uop::DType;
use writer::{F32, Gguf, LIST, TEXT, U32, list, text};

use crate::assert_fails;
use crate::files::file;

fn open(bytes: &[u8]) -> uopc::Result<TensorFiles> {
    TensorFiles::open(file(bytes))
}

/// `w` is two rows of Q8_0: all 1 times 0.5, and all -3 times 2.
fn model() -> Gguf {
    Gguf::default()
        .key("name", TEXT, text("tiny"))
        .key("layers", U32, 300u32.to_le_bytes())
        .key("tokens", LIST, list(TEXT, 2, &[text("a"), text("é")].concat()))
        .tensor("ints", 25, &[2, 3], &[1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 255, 255])
        .tensor("w", 8, &[2, 32], &[&[0, 0x38][..], &[1; 32], &[0, 0x40], &[0xfd; 32]].concat())
        .tensor("bias", 0, &[2], &[1.0f32, 2.0].map(f32::to_le_bytes).concat())
}

#[test]
fn tensors_have_row_major_shapes_and_blocks_are_bytes() {
    let mut bytes = model().bytes();
    for version in [2, 3] {
        bytes[4] = version;
        let model = open(&bytes).unwrap();
        let (ints, w) = (model.get("ints").unwrap(), model.get("w").unwrap());
        assert_eq!(ints.read().unwrap().to_string(), "i16[2, 3] = [1, 2, 3, 4, 5, -1]");
        assert_eq!((ints.blocks(), w.blocks()), (None, Some(BlockFormat::Q8_0)));
        assert!(w.read().unwrap().to_string().starts_with("u8[2, 34] = [0, 56, 1, 1,"));
    }
}

#[test]
fn metadata_comes_as_any_type_that_holds_it() {
    let more =
        model().key("half", F32, 0.5f32.to_le_bytes()).key("yes", 7, [1]).key("torn", TEXT, b"\x01\0\0\0\0\0\0\0\xff");
    let model = open(&more.bytes()).unwrap();
    assert_eq!(Vec::from_iter(model.metadata_keys()), ["half", "layers", "name", "tokens", "torn", "yes"]);
    assert_eq!(model.metadata("name").unwrap(), Some("tiny"));
    assert_eq!(model.metadata("layers").unwrap(), Some(300u64));
    assert_eq!(model.metadata("layers").unwrap(), Some(300.0));
    assert_eq!(model.metadata("half").unwrap(), Some(0.5));
    assert_eq!(model.metadata("yes").unwrap(), Some(true));
    assert_eq!(model.metadata("torn").unwrap(), Some("\u{fffd}"));
    assert_eq!(model.metadata("tokens").unwrap(), Some(vec!["a", "é"]));
    assert_eq!(model.metadata::<u32>("absent").unwrap(), None);
    assert_fails(model.metadata::<u8>("layers"), r#"metadata "layers": invalid value: integer `300`, expected u8"#);

    for (kind, width, ones) in [(0, 1, 255), (1, 1, -1), (2, 2, 65535), (3, 2, -1), (5, 4, -1), (11, 8, -1)] {
        let model = open(&Gguf::default().key("k", kind, vec![255; width]).key("l", 7, [0]).bytes()).unwrap();
        assert_eq!(model.metadata::<i64>("k").unwrap(), Some(ones), "type {kind}");
    }
}

#[test]
fn data_starts_at_the_stated_alignment() {
    let aligned = |to: u32| model().key("general.alignment", U32, to.to_le_bytes());
    let one = Gguf::default().key("general.alignment", U32, 512u32.to_le_bytes()).tensor("x", 24, &[1], &[7]);
    assert_eq!(open(&one.aligned(512)).unwrap().get("x").unwrap().read().unwrap().bytes(), [7]);
    assert_fails(open(&aligned(64).aligned(64)), r#"tensor "w" is at 32, which is no multiple of 64"#);
    for wrong in [0, 12] {
        assert_fails(open(&aligned(wrong).bytes()), "general.alignment must be");
    }
}

#[test]
fn a_program_runs_on_its_weights() {
    let builder = Builder::new("layer");
    let w = builder.weight("w", DType::U8, &[2, 34]).tensor().unpack(BlockFormat::Q8_0);
    (w.matmul(builder.arange(32).cast(DType::F32)) + builder.weight("bias", DType::F32, &[2]).tensor()).output("y");
    let program = builder.finish().unwrap();
    for device in ["cpu", "interp"] {
        let mut instance = Device::open(device).unwrap().compile(&program).unwrap().instantiate().unwrap();
        let inputs = Inputs::default().with_tensors(open(&model().bytes()).unwrap());
        inputs.bind(&Interface::of(&program), &mut instance).unwrap();
        drop(inputs);
        instance.run().unwrap();
        assert_eq!(instance.read::<f32>("y").unwrap(), [496.0 * 0.5 + 1.0, 496.0 * -6.0 + 2.0]);
    }
}

#[test]
fn the_host_maps_a_tensor_unless_its_file_has_shrunk() {
    let (mut file, cpu) = (file(&model().bytes()), Device::open("cpu").unwrap());
    let bias = TensorFiles::open(&file).unwrap().get("bias").unwrap().clone();
    let mapped = bias.to_buffer(&cpu).unwrap();
    let end = file.seek(SeekFrom::End(-4)).unwrap();
    file.write_all(&9.0f32.to_le_bytes()).unwrap();
    assert_eq!(mapped.read::<f32>().unwrap(), [1.0, 9.0]);
    assert!(mapped.write(&[0.0f32; 2]).is_err());
    drop(mapped);
    file.as_file().set_len(end).unwrap();
    assert_fails(bias.to_buffer(&cpu), "cannot read 8 bytes");
}

#[test]
fn the_first_part_stands_for_a_split_model() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    std::fs::write(&first, model().bytes()).unwrap();
    assert_fails(TensorFiles::open(&first), "m-00002-of-00002.gguf");
    std::fs::write(&second, Gguf::default().tensor("last", 24, &[1], &[7]).bytes()).unwrap();
    let all = TensorFiles::open(&first).unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|(name, _)| name)), ["bias", "ints", "last", "w"]);
    assert_eq!(all.metadata("name").unwrap(), Some("tiny"));
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let bytes = model().bytes();
    for length in 0..bytes.len() {
        assert_fails(open(&bytes[..length]), "cut short");
    }
}

#[test]
fn a_wrong_byte_anywhere_gives_an_error_or_tensors_within_the_file() {
    let whole = model().bytes();
    for (at, byte) in (0..whole.len()).flat_map(|at| [0, 9, 0x7f, 0xff].map(|byte| (at, byte))) {
        let mut bytes = whole.clone();
        bytes[at] = byte;
        for (_, tensor) in open(&bytes).unwrap_or_default().iter().filter(|(_, tensor)| tensor.dtype().is_ok()) {
            assert!(tensor.read().unwrap().bytes().len() < bytes.len(), "{byte} at {at}");
        }
    }
}

#[test]
fn malformed_files_are_refused() {
    let nested = (0..100).fold(list(U32, 0, &[]), |inner, _| list(LIST, 1, &inner));
    for (broken, cause) in [
        (model().key("name", 7, [1]), r#"the key "name" is there twice"#),
        (model().key("k", 13, []), r#"key "k": GGUF has no type of value 13"#),
        (model().key("k", 7, [2]), "a bool is 2"),
        (model().key("k", LIST, nested), "arrays nest past the limit"),
        (model().entry("w", 0, &[1], 0), r#"the tensor "w" is there twice"#),
        (model().entry("t", 0, &[1], 4), "no multiple of 32"),
        (model().entry("t", 0, &[1; 9], 0), "9 axes are past the limit"),
        (model().entry("t", 2, &[32, 1], 0), "not whole Q4_0 blocks of 32"),
        (model().entry("t", 12, &[], 0), "not whole Q4_K blocks of 256"),
    ] {
        assert_fails(open(&broken.bytes()), cause);
    }
    for (version, cause) in [([1, 0, 0, 0], "GGUF version 1 is not supported"), ([0, 0, 0, 3], "big-endian")] {
        assert_fails(open(&[b"GGUF", &version, &model().bytes()[8..]].concat()), cause);
    }
    let unknown = open(&model().entry("t", 999, &[1], 0).bytes()).unwrap();
    assert_fails(unknown.get("t").unwrap().read(), "999 of GGML");
}

#[test]
fn absurd_sizes_are_refused() {
    for (broken, cause) in [
        (model().key("k", TEXT, u64::MAX.to_le_bytes()), "bytes in a string are past the limit"),
        (model().key("k", TEXT, 90_000_000u64.to_le_bytes()), "cut short"),
        (model().key("k", LIST, list(U32, u64::MAX, &[])), "values are past the limit"),
        (model().key("k", LIST, list(U32, 4_000_000, &[])), "cut short"),
        (model().key("k", LIST, list(LIST, 4_000_000, &list(U32, 4_000_000, &[]))), "values are past the limit"),
        (model().entry("t", 0, &[1 << 40, 1 << 40], 0), "too many elements"),
        (model().entry("t", 0, &[1 << 62], 0), "cut short"),
        (model().entry("t", 8, &[u64::MAX - 31], 0), "cut short"),
        (model().entry("t", 0, &[1], u64::MAX - 31), "cut short"),
    ] {
        assert_fails(open(&broken.bytes()), cause);
    }
    for (count, cause) in [(8..16, "tensors are past the limit"), (16..24, "keys are past the limit")] {
        let mut bytes = model().bytes();
        bytes[count].fill(0xff);
        assert_fails(open(&bytes), cause);
    }
}
