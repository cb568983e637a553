use std::path::Path;

use uopc::ErrorKind;
use uopc::frontend::onnx::Model;

use super::write::{BOOL, F32, Message, STRING, external, floats, graph, int, ints, new, node, tensor};
use super::{numbers, open};
use crate::assert_fails;

fn plain() -> Message {
    new().input("x: 2", F32).output("y")
}

#[test]
fn all_that_is_missing_is_listed_at_once() {
    let inner = graph("then_branch", new().node("v = com.example.Deep x", &[]).output("v"));
    let main =
        plain().input("text: 1", STRING).node("a = Fancy x", &[]).node("b = Fancy a", &[]).node("c = If b", &[inner]);
    let error = open(main.node("d = Relu c", &[int("leak", 1)]).node("y = Neg d d", &[]).model()).unwrap_err();
    let lines = [
        "the model cannot run:",
        "  attribute \"leak\" of Relu is not supported: Relu node \"d\"",
        "  input 1 of Neg is not supported: Neg node \"y\"",
        "  operator Fancy is not supported: Fancy node \"a\", Fancy node \"b\"",
        "  operator com.example.Deep is not supported: Deep node \"v\"",
        "  the type string is not supported: input \"text\"",
    ];
    assert_eq!((error.kind(), error.message()), (ErrorKind::Unsupported, &*lines.join("\n")));
    assert_fails(open(plain().node("y = Neg x", &[]).model_of(99)), "opset 99 is not supported");
}

#[test]
fn broken_graphs_are_named() {
    let add = |tensor: Message| plain().initializer(tensor).node("y = Add x w", &[]);
    for (graph, cause) in [
        (plain().node("y = Neg a", &[]).node("a = Add x y", &[]), "the graph has a cycle through Add node \"a\""),
        (plain().node("y = Neg y", &[]), "a cycle"),
        (plain().node("y = Neg z", &[]), "Neg node \"y\": nothing defines the value \"z\""),
        (plain().node("y = Neg x", &[]).node("y = Abs x", &[]), "the value \"y\" is defined twice"),
        (plain(), "nothing defines the value \"y\""),
        (add(floats("w", &[3], &[1.0])), "initializer \"w\": f32[3] takes 12 bytes, but it has 4"),
        (add(tensor("w", F32, &[1 << 40, 1 << 40])), "past the limit"),
        (add(tensor("w", F32, &[1 << 40])), "but it has 0"),
        (add(tensor("w", F32, &[-2])), "a negative size"),
    ] {
        assert_fails(Model::from_bytes(graph.model()), cause);
    }
}

#[test]
fn nodes_that_do_not_fit_are_named() {
    let with = |sizes: &[i64], text: &str| plain().initializer(ints("s", &[sizes.len() as i64], sizes)).node(text, &[]);
    for (graph, cause) in [
        (with(&[3], "y = Reshape x s"), "Reshape node \"y\": shape [2] cannot become [3]"),
        (with(&[1, 2, 3], "y = Add x s"), "Add node \"y\": "),
        (with(&[-1], "y = Expand x s"), "a size would be -1"),
        (with(&[1 << 40, 1 << 40], "y = ConstantOfShape s"), "limit"),
        (with(&[1 << 44], "y = ConstantOfShape s"), "memory"),
        (plain().node("y = Softmax x", &[int("axis", 4)]), "axis 4 is outside a tensor of 1 axes"),
        (plain().node("y = MatMul x", &[]), "input 1 is missing"),
    ] {
        assert_fails(open(graph.model()).unwrap().run([("x", numbers(&[2], 0))]), cause);
    }
}

#[test]
fn nesting_and_expansion_have_limits() {
    let within = |inner: Message| new().node("y = If c", &[graph("then_branch", inner)]).output("y");
    let nested = (0..2000).fold(new().output("c"), |inner, _| within(inner));
    assert_fails(Model::from_bytes(nested.input("c:", BOOL).model()), "nest too deep");
    let main = plain().node("y = own.F0 x", &[]).model();
    assert_fails(
        Model::from_bytes(main.clone().function("F0", &[node("b = own.F0 a", &[])])),
        "a function calls itself",
    );
    // Each has two calls of the next, and a wide node that makes it quick.
    let doubling = (0..30).fold(main, |model, level| {
        let calls = ["m", "b"].map(|result| node(&format!("{result} = own.F{} a", level + 1), &[]));
        model.function(
            &format!("F{level}"),
            &[&calls[..], &[node(&format!("w = Sum{}", " a".repeat(500)), &[])]].concat(),
        )
    });
    assert_fails(Model::from_bytes(doubling), "the model has over 4194304 nodes");
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let chain = (0..20_000).fold(plain(), |graph, at| graph.node(&format!("v{} = Identity v{at}", at + 1), &[]));
    let mut session = open(chain.node("v0 = Neg x", &[]).node("y = Neg v20000", &[]).model()).unwrap();
    assert_eq!(
        super::floats(&session.run([("x", numbers(&[2], 0))]).unwrap()["y"]),
        numbers(&[2], 0).to_vec::<f32>().unwrap()
    );
}

#[cfg(unix)]
#[test]
fn external_data_stays_in_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    std::fs::create_dir(&folder).unwrap();
    [&outside, &folder.join("inside")].into_iter().for_each(|path| std::fs::write(path, [0; 8]).unwrap());
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    let open = |entries: &[(&str, &str)]| {
        let model = plain().initializer(external("w", &[2], entries)).node("y = Add x w", &[]).model();
        std::fs::write(folder.join("m.onnx"), model).unwrap();
        Model::open(folder.join("m.onnx"))
    };
    let model = open(&[("location", "inside")]).unwrap();
    assert_eq!(model.paths().filter_map(Path::file_name).collect::<Vec<_>>(), ["m.onnx", "inside"]);
    for location in ["../outside", outside.to_str().unwrap(), "link"] {
        assert_fails(open(&[("location", location)]), "leaves the model's folder");
    }
    assert_fails(open(&[("location", "gone")]), "gone");
    assert_fails(open(&[("location", "inside"), ("offset", "4")]), "the file is cut short");
    assert_fails(open(&[("location", "inside"), ("offset", "-1")]), "the offset of its external data is \"-1\"");
    assert_fails(open(&[("location", "inside"), ("length", "4")]), "takes 8 bytes, but it has 4");
}

#[test]
fn cut_and_damaged_files_never_panic() {
    let graph =
        new().input("x: n, 3", F32).output("y").initializer(floats("w", &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let graph = graph.initializer(ints("s", &[2], &[-1, 1])).node("p = MatMul x w", &[]).node("r = Reshape p s", &[]);
    let whole = graph.node("y = Concat r r", &[int("axis", 1)]).model().0;
    // The last eleven bytes import a domain that it does not need.
    for length in 0..whole.len() - 11 {
        assert!(Model::from_bytes(whole[..length].to_vec()).is_err() || length + 13 >= whole.len(), "{length}");
    }
    let mut ran = 0;
    for (position, change) in (0..whole.len()).flat_map(|position| [1, 2, 0x80].map(|change| (position, change))) {
        let mut damaged = whole.clone();
        damaged[position] ^= change;
        ran += usize::from(
            open(Message(damaged)).and_then(|mut session| session.run([("x", numbers(&[2, 3], 0))])).is_ok(),
        );
    }
    assert!((50..2 * whole.len()).contains(&ran), "{ran}");
}
