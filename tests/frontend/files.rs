use std::collections::BTreeMap;

use tempfile::NamedTempFile;
use uopc::frontend::{Builder, HostTensor, Inputs, Interface, StoredTensor, TensorFiles, save_safetensors};
use uopc::uop::{DType, Scalar};

use crate::{assert_fails, interpret};

pub fn file(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn safetensors(header: &str, data: usize) -> uopc::Result<TensorFiles> {
    TensorFiles::open(file(&[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()))
}

fn npy(header: &str, data: &[u8]) -> uopc::Result<StoredTensor> {
    StoredTensor::open_npy(file(
        &[b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat(),
    ))
}

#[test]
fn every_dtype_survives_saving() {
    let tensor =
        |dtype: Scalar| HostTensor::new(dtype, &[1, 3], (0..3 * dtype.bytes()).map(|at| at as u8 % 2).collect());
    let dtypes = Scalar::ALL.iter().filter(|dtype| !matches!(dtype, Scalar::Void | Scalar::Index));
    let saved: BTreeMap<_, _> = dtypes.map(|&dtype| (dtype.to_string(), tensor(dtype).unwrap())).collect();
    let path = file(b"earlier");
    save_safetensors(&path, &saved).unwrap();
    let opened = TensorFiles::open(&path).unwrap();
    assert_eq!(
        opened.iter().map(|(name, tensor)| (name.into(), tensor.read().unwrap())).collect::<BTreeMap<_, _>>(),
        saved
    );
}

#[test]
fn broken_safetensors_are_refused() {
    let header = r#"{"x":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#;
    assert_eq!(safetensors(header, 8).unwrap().get("x").unwrap().shape(), [2]);
    assert_fails(safetensors(header, 7), "cut short: it has 69 bytes, and its data needs 70");
    assert_fails(safetensors(header, 9), "1 bytes follow the last tensor");
    assert_fails(safetensors(&header[..20], 8), "broken safetensors header");
    assert_fails(safetensors(&header.replace("[2]", "[3]"), 8), "broken safetensors header: invalid shape");
    assert_fails(safetensors(&header.replace("[0,8]", "[4,12]"), 12), "invalid offset for tensor `x`");
    assert_fails(
        safetensors(&header.replace("F32", "C64").replace("[2]", "[1]"), 8).unwrap().get("x").unwrap().read(),
        "dtype C64",
    );
    assert_fails(TensorFiles::open(file(b"")), "cut short");
    assert_fails(TensorFiles::open(file(b"plain text, no tensors")), "not a safetensors file");
    assert_fails(TensorFiles::open(file(b"\x93NUMPY\x01\0")), "NAME=FILE.npy");
    assert_fails(TensorFiles::open(tempfile::tempdir().unwrap()), "the folder has no .safetensors file");
    assert_fails(TensorFiles::open("/dev/null"), "not a regular file");
}

#[test]
fn npy_is_read_in_either_order_and_endianness() {
    let read = |header, data| npy(header, data).unwrap().read().unwrap().to_string();
    assert_eq!(
        read("{'descr': '<i2', 'fortran_order': False, 'shape': (2,), }  \n", &[1, 0, 254, 255]),
        "i16[2] = [1, -2]"
    );
    assert_eq!(read("{'descr': '>u2', 'fortran_order': False, 'shape': (), }", &[1, 0]), "u16[] = [256]");
    assert_eq!(
        read("{'shape': (2, 3), 'fortran_order': True, 'descr': '|u1'}", &[1, 4, 2, 5, 3, 6]),
        "u8[2, 3] = [1, 2, 3, 4, 5, 6]"
    );
    assert_eq!(
        npy("{'descr': '|b1', 'fortran_order': False, 'shape': (2,)}", &[0, 7]).unwrap().read().unwrap().bytes(),
        [0, 1]
    );
}

#[test]
fn broken_npy_is_refused() {
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }";
    for (old, new, cause) in [
        ("(2,)", "(3,)", "cut short"),
        ("(2,)", "(99999999999, 99999999999)", "more than 2^64 elements"),
        ("(2,)", &"(".repeat(5000), "its header nests past the limit"),
        ("(2,)", &" ".repeat(20000), "past the limit of 16384"),
        ("(2,)", "(-2,)", "cannot be negative"),
        ("<f4", "|O", "dtype '|O' is not supported"),
        ("'<f4'", "[('a', '<f4')]", "dtype [('a', '<f4'), ] is not supported"),
        ("False", "0", "'fortran_order' value is not a bool"),
    ] {
        assert_fails(npy(&header.replace(old, new), &[0; 8]), cause);
    }
    assert_fails(StoredTensor::open_npy(file(b"PK")), "not a .npy file");
    assert_fails(StoredTensor::open_npy(file(b"\x93NUMPY\x04\0")), "unsupported version: (4, 0)");
}

#[test]
fn a_summary_shows_the_range_and_counts_nan() {
    let values = (0..20).map(|at| if at == 9 { f32::NAN } else { (at % 2) as f32 * -19.0 });
    let tensor = HostTensor::new(Scalar::F32, &[4, 5], values.flat_map(f32::to_le_bytes).collect()).unwrap();
    assert!(tensor.to_string().ends_with("-0.0, -19.0, ...]  min -19.0  max -0.0  mean -9.0  NaN 1"), "{tensor}");
}

#[test]
fn random_values_follow_their_role_and_seed() {
    let builder = Builder::new("random");
    builder.input("x", DType::F32, &[400, 400]);
    builder.input("tokens", DType::I8, &[1000]);
    builder.weight("matrix", DType::F32, &[100, 400]);
    builder.weight("variance", DType::F32, &[1, 64, 1, 1]);
    let interface = Interface::of(&builder.finish().unwrap());
    let filled = |seed| {
        let mut instance = interpret(&builder);
        Inputs::default().with_random(seed).bind(&interface, &mut instance).unwrap();
        instance
    };
    let floats = |seed, name| filled(seed).read::<f32>(name).unwrap();
    let variance =
        |values: Vec<f32>| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64;
    assert!((variance(floats(1, "x")) - 1.0).abs() < 0.03);
    assert!((variance(floats(1, "matrix")) * 200.0 - 1.0).abs() < 0.03);
    assert!(floats(1, "variance").iter().all(|value| (0.5..=1.0).contains(value)));
    assert!(filled(1).read::<i8>("tokens").unwrap().iter().all(|token| (0..100).contains(token)));
    assert_eq!(floats(1, "x"), floats(1, "x"));
    assert_ne!(floats(1, "x"), floats(2, "x"));
}
