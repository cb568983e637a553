//! ONNX models. `tests/onnx` has the operators' checks against ONNX's own cases and ONNX Runtime.

mod refusals;
mod sessions;
#[path = "../../support/onnx.rs"]
mod write;

use std::collections::BTreeMap;

use uopc::Device;
use uopc::frontend::onnx::{Array, Model, Session, Value, operators};

use write::Message;

fn open(model: Message) -> uopc::Result<Session> {
    Model::from_bytes(model)?.session(&Device::open("cpu")?)
}

/// Small integers, as floats, so that sums are exact.
fn numbers(shape: &[u64], seed: u64) -> Array {
    let all: Vec<f32> = (0..shape.iter().product()).map(|at: u64| ((at + seed) * 7919 % 13) as f32 - 6.0).collect();
    Array::new(shape, &all).unwrap()
}

fn floats(value: &Value) -> Vec<f32> {
    value.tensor().unwrap().to_vec().unwrap()
}

#[test]
fn the_manual_lists_every_operator() {
    const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/onnx.md");
    const MARK: &str = "<!-- made from the source -->\n";
    let mut domains = BTreeMap::<_, Vec<_>>::new();
    operators().into_iter().for_each(|(domain, name)| domains.entry(domain).or_default().push(name));
    let mut table = String::from("| Domain | Operators |\n|---|---|\n");
    for (domain, names) in domains {
        assert!(names.windows(2).all(|pair| pair[0] != pair[1]), "an operator of {domain:?} is there twice");
        table += &format!("| `{}` | {} |\n", if domain.is_empty() { "ai.onnx" } else { domain }, names.join(", "));
    }
    let page = std::fs::read_to_string(PATH).unwrap();
    let (head, own) = page.split_once(MARK).unwrap();
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        return std::fs::write(PATH, [head, MARK, &table].concat()).unwrap();
    }
    assert_eq!(own, table, "docs/onnx.md is stale; INSTA_UPDATE=always rewrites it");
}
