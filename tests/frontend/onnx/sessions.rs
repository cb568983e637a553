use std::time::Duration;

use uopc::frontend::onnx::{Array, Model, Session, Value};
use uopc::{Device, ErrorKind};

use super::write::{self, BOOL, F32, I64, graph, int, ints, new, node};
use super::{floats, numbers, open};
use crate::assert_fails;

fn product(x: &[f32], w: &[f32], columns: usize) -> Vec<f32> {
    let sum =
        |row: &[f32], column: usize| row.iter().zip(w[column..].iter().step_by(columns)).map(|(a, b)| a * b).sum();
    x.chunks(w.len() / columns).flat_map(|row| (0..columns).map(move |column| sum(row, column))).collect()
}

/// Rows of 128 times weights, with a reshape whose sizes come from the input's.
fn layer(weights: write::Message) -> write::Message {
    let graph = new().input("x: batch, length, 128", F32).output("y").initializer(weights).initializer(ints(
        "open",
        &[1],
        &[-1],
    ));
    let graph = graph.node("outer = Shape x", &[int("end", 2)]).node("sizes = Concat outer open", &[int("axis", 0)]);
    // Its nodes are not in order.
    graph
        .node("y = Reshape p sizes", &[])
        .node("p = MatMul rows w", &[])
        .node("rows = Flatten x", &[int("axis", 2)])
        .model()
}

fn holds_layer(session: &mut Session, w: &[f32], [batch, length]: [u64; 2]) {
    let x = numbers(&[batch, length, 128], length);
    let y = &session.run([("x", x.clone())]).unwrap()["y"];
    assert_eq!(y.tensor().unwrap().shape(), [batch, length, 96]);
    assert_eq!(floats(y), product(&x.to_vec().unwrap(), w, 96), "{batch} by {length}");
}

#[test]
fn sizes_that_change_become_variables() {
    let w: Vec<f32> = numbers(&[128, 96], 1).to_vec().unwrap();
    let mut session = open(layer(write::floats("w", &[128, 96], &w))).unwrap();
    for (sizes, compiled) in
        [([1, 5], 1), ([1, 5], 1), ([1, 9], 2), ([1, 16], 2), ([1, 2], 2), ([1, 17], 3), ([1, 32], 3)]
    {
        holds_layer(&mut session, &w, sizes);
        assert_eq!(session.statistics().compiled, compiled, "{sizes:?}");
    }
    // Two sizes that were equal once need not stay so.
    [[4, 4], [5, 5], [4, 7], [7, 3], [1, 1]].into_iter().for_each(|sizes| holds_layer(&mut session, &w, sizes));
}

#[test]
fn the_programs_are_bounded_and_outputs_outlive_them() {
    let sum = new().input("x: n", F32).input("k: 1", F32).output("y").node("y = Range start k step", &[]);
    let sum = sum.initializer(write::floats("start", &[], &[0.0])).initializer(write::floats("step", &[], &[1.0]));
    let mut session = open(sum.model()).unwrap();
    let mut run = |end: u16| {
        session.run([("x", numbers(&[1], 0)), ("k", Array::new(&[1], &[f32::from(end) - 0.5]).unwrap())]).unwrap()
    };
    let all: Vec<_> = (1..40).map(&mut run).collect();
    for (outputs, end) in all.iter().zip(1u16..) {
        assert_eq!(floats(&outputs["y"]), (0..end).map(f32::from).collect::<Vec<_>>());
    }
    assert_eq!((session.statistics().compiled, session.statistics().held), (39, 12));
}

#[test]
fn later_programs_take_the_weights_of_earlier_ones() {
    let (folder, w) = (tempfile::tempdir().unwrap(), numbers(&[128, 96], 1).to_vec::<f32>().unwrap());
    let (path, data) = (folder.path().join("m.onnx"), folder.path().join("m.data"));
    std::fs::write(&path, layer(write::external("w", &[128, 96], &[("location", "m.data"), ("offset", "3")]))).unwrap();
    std::fs::write(&data, [&[0; 3], &write::float_bytes(&w)[..]].concat()).unwrap();
    let mut session = Model::open(&path).unwrap().session(&Device::open("cpu").unwrap()).unwrap();
    holds_layer(&mut session, &w, [1, 48]);
    // They are not aligned, so they were read and not mapped. Reading them again would give zeros.
    std::fs::write(&data, vec![0; 3 + 4 * w.len()]).unwrap();
    holds_layer(&mut session, &w, [1, 60]);
    assert_eq!(session.statistics().compiled, 2);
}

fn cache() -> Session {
    let graph = new().input("past: 2, n, 3", F32).input("new: 2, 1, 3", F32).output("present").output("total");
    open(graph.node("present = Concat past new", &[int("axis", 1)]).node("total = ReduceSum present", &[]).model())
        .unwrap()
}

fn grow(session: &mut Session, past: &Value, step: u16) -> Value {
    let new = Array::new(&[2, 1, 3], &[f32::from(step); 6]).unwrap();
    let mut outputs = session.run([("past", past.clone()), ("new", new.into())]).unwrap();
    assert_eq!(floats(&outputs["total"]), [floats(&outputs["present"]).iter().sum::<f32>()]);
    outputs.remove("present").unwrap()
}

fn rows(steps: impl Iterator<Item = u16> + Clone) -> Vec<f32> {
    steps.clone().chain(steps).flat_map(|step| [f32::from(step); 3]).collect()
}

#[test]
fn a_cache_grows_where_it_is() {
    let (mut session, mut past) = (cache(), Value::from(numbers(&[2, 0, 3], 0)));
    for step in 0..100 {
        past = grow(&mut session, &past, step);
    }
    assert_eq!(floats(&past), rows(0..100));
    // One for each of the sizes 0 and 1, and one for each range.
    assert_eq!((session.statistics().compiled, session.statistics().moved), (6, 4));
}

#[test]
fn a_cache_that_is_used_twice_keeps_both_futures() {
    let (mut session, mut past) = (cache(), Value::from(numbers(&[2, 0, 3], 0)));
    for step in 0..5 {
        past = grow(&mut session, &past, step);
    }
    let [first, second] = [50, 60].map(|step| grow(&mut session, &past, step));
    let [first, second] = [first, second].map(|present| grow(&mut session, &present, 70));
    assert_eq!(floats(&first), rows((0..5).chain([50, 70])));
    assert_eq!(floats(&second), rows((0..5).chain([60, 70])));
    assert_eq!(floats(&past), rows(0..5));
}

#[test]
fn a_size_that_data_decides_cuts_the_model() {
    let graph = new().input("x: n", F32).output("y").node("r = Relu x", &[]).node("found = NonZero r", &[]);
    let mut session = open(graph.node("g = Gather x found", &[]).node("y = Add g g", &[]).model()).unwrap();
    for (length, seed) in [(9, 0), (9, 1), (14, 2), (1, 0), (12, 3), (9, 0)] {
        let x = numbers(&[length], seed);
        let want: Vec<f32> = x.to_vec::<f32>().unwrap().into_iter().filter(|&x| x > 0.0).map(|x| x + x).collect();
        assert_eq!(floats(&session.run([("x", x)]).unwrap()["y"]), want);
    }
    assert_eq!(session.programs([("x".into(), numbers(&[9], 0).into())].into()).unwrap().len(), 2);
}

/// Adds `x` to a total `count` times, and keeps each total.
fn repeated(count: &str) -> Session {
    let body = new().input("i:", I64).input("on:", BOOL).input("sum", F32).output("on").output("next").output("next");
    let graph_of = new().input("x: 2", F32).input("count:", I64).output("y").output("all");
    let body = graph("body", body.node("next = Add sum x", &[]));
    open(graph_of.node(&format!("y all = Loop {count} _ x"), &[body]).model()).unwrap()
}

#[test]
fn a_loop_runs_any_number_of_steps() {
    let mut session = repeated("count");
    for count in [3i16, 0, 1, 200, 7, 1000] {
        let inputs =
            [("x", Array::new(&[2], &[1f32, -2.0]).unwrap()), ("count", Array::new(&[], &[i64::from(count)]).unwrap())];
        let (outputs, total) =
            (session.run(inputs).unwrap(), |steps: i16| [f32::from(steps + 1), -2.0 * f32::from(steps + 1)]);
        assert_eq!(floats(&outputs["y"]), total(count));
        assert_eq!(outputs["all"].tensor().unwrap().shape(), [count as u64, 2]);
        assert_eq!(floats(&outputs["all"]), (1..=count).flat_map(total).collect::<Vec<_>>());
    }
    assert!(session.statistics().compiled <= 5, "{session:?}");
}

#[test]
fn an_endless_loop_times_out() {
    let mut session = repeated("_");
    session.set_timeout(Duration::from_millis(50));
    let error = session.run([("x", numbers(&[2], 0)), ("count", Array::new(&[], &[0i64]).unwrap())]).unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Timeout, "Loop node \"y\": it has not ended after 50ms"));
}

#[test]
fn a_branch_is_taken_anew_in_each_run() {
    let arm = |name: &str, operator: &str| graph(name, new().node(&format!("v = {operator} x"), &[]).output("v"));
    let main = new().input("x: 2", F32).input("test:", BOOL).output("y");
    let mut session =
        open(main.node("y = If test", &[arm("then_branch", "Neg"), arm("else_branch", "Abs")]).model()).unwrap();
    for (test, want) in [(true, [-1.0, 2.0]), (false, [1.0, 2.0]), (true, [-1.0, 2.0])] {
        let inputs = [("x", Array::new(&[2], &[1f32, -2.0]).unwrap()), ("test", Array::new(&[], &[test]).unwrap())];
        assert_eq!(floats(&session.run(inputs).unwrap()["y"]), want);
    }
}

#[test]
fn functions_are_expanded_with_their_attributes() {
    let axis = new().bytes(1, "axis").int(20, 2).bytes(21, "along");
    let main = new()
        .input("x: 2, 2", F32)
        .output("y")
        .node("a = own.Twice x", &[int("along", 1)])
        .node("y = own.Twice a", &[int("along", 0)]);
    let model = main.model().function("Twice", &[node("b = Concat a n", &[axis]), node("n = own.Minus a", &[])]);
    let mut session = open(model.function("Minus", &[node("b = Neg a", &[])])).unwrap();
    let y = floats(&session.run([("x", Array::new(&[2, 2], &[1f32, 2.0, 3.0, 4.0]).unwrap())]).unwrap()["y"]);
    assert_eq!(y, [1., 2., -1., -2., 3., 4., -3., -4., -1., -2., 1., 2., -3., -4., 3., 4.]);
}

#[test]
fn an_input_with_a_default_may_be_given() {
    let graph = new().input("x: 2", F32).input("w: 2", F32).initializer(write::floats("w", &[2], &[10.0, 20.0]));
    let mut session = open(graph.output("y").output("w").node("y = Add x w", &[]).model()).unwrap();
    let x = Array::new(&[2], &[1f32, 2.0]).unwrap();
    for _ in 0..2 {
        let outputs = session.run([("x", x.clone())]).unwrap();
        assert_eq!([floats(&outputs["y"]), floats(&outputs["w"])], [[11.0, 22.0], [10.0, 20.0]]);
        assert_eq!(floats(&session.run([("x", x.clone()), ("w", x.clone())]).unwrap()["y"]), [2.0, 4.0]);
    }
}

#[test]
fn a_branch_sees_what_is_given_for_a_default() {
    let arm = |name: &str, operator: &str| graph(name, new().node(&format!("v = {operator} w"), &[]).output("v"));
    let main = new().input("test:", BOOL).input("w: 2", F32).initializer(write::floats("w", &[2], &[10.0, 20.0]));
    let main = main.output("y").node("y = If test", &[arm("then_branch", "Neg"), arm("else_branch", "Abs")]);
    let (mut session, test) = (open(main.model()).unwrap(), ("test", Array::new(&[], &[true]).unwrap()));
    for _ in 0..2 {
        assert_eq!(floats(&session.run([test.clone()]).unwrap()["y"]), [-10.0, -20.0]);
        let given = ("w", Array::new(&[2], &[1f32, 2.0]).unwrap());
        assert_eq!(floats(&session.run([test.clone(), given]).unwrap()["y"]), [-1.0, -2.0]);
    }
}

#[test]
fn random_numbers_differ_from_run_to_run_and_follow_a_seed() {
    let seed = new().bytes(1, "seed").int(20, 1);
    let draws = |attributes: &[write::Message]| {
        let graph = new().input("x: 4096", F32).output("y").output("z").node("y = RandomNormalLike x", attributes);
        let mut session = open(graph.node("z = RandomNormalLike x", attributes).model()).unwrap();
        [(); 2]
            .map(|()| session.run([("x", numbers(&[4096], 0))]).unwrap())
            .map(|run| [floats(&run["y"]), floats(&run["z"])])
    };
    let [[first, beside], [second, _]] = draws(&[]);
    assert!(first != beside && first != second && first != draws(&[])[0][0]);
    let moment = |power: i32| first.iter().map(|x| x.powi(power)).sum::<f32>() / 4096.0;
    assert!(moment(1).abs() < 0.1 && (moment(2) - 1.0).abs() < 0.15);
    assert_eq!(draws(std::slice::from_ref(&seed)), draws(&[seed]));
}

#[test]
fn inputs_and_indices_that_do_not_fit_are_named() {
    let graph = new().input("at: n", I64).output("y").initializer(write::floats("table", &[3], &[5.0, 6.0, 7.0]));
    let mut session = open(graph.node("y = Gather table at", &[]).model()).unwrap();
    let at = |shape: &[u64], indices: &[i64]| [("at", Array::new(shape, indices).unwrap())];
    for outside in [3, -4, i64::MIN] {
        assert_fails(session.run(at(&[2], &[0, outside])), "Gather node \"y\": an index is outside an axis of size 3");
    }
    assert_eq!(floats(&session.run(at(&[2], &[2, -3])).unwrap()["y"]), [7.0, 5.0]);
    assert_fails(session.run(at(&[1, 1], &[0])), "wrong shape: input \"at\" is i64[n], but i64[1, 1] was given");
    assert_fails(session.run([("at", numbers(&[1], 0))]), "wrong dtype: input \"at\" is i64[n], but f32[1] was given");
    assert_fails(session.run([("ta", numbers(&[1], 0))]), "the model has no input \"ta\"; it has [\"at\"]");
    assert_fails(session.run::<&str, Array>([]), "input \"at\" is missing; it is i64[n]");
}

#[test]
fn non_zero_lists_each_coordinate() {
    let mut session = open(new().input("x: 2, 2, 3", F32).output("y").node("y = NonZero x", &[]).model()).unwrap();
    let x = [0.0, -0.0, 1e-45, f32::NAN, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0, 2.0, 0.0];
    let y = &session.run([("x", Array::new(&[2, 2, 3], &x).unwrap())]).unwrap()["y"];
    assert_eq!(y.tensor().unwrap().to_vec::<i64>().unwrap(), [0, 0, 1, 1, 0, 1, 1, 1, 2, 0, 0, 1]);
}

#[test]
fn a_small_recurrent_layer_takes_any_number_of_steps() {
    let (w, r) = ([0.5, -0.25], [0.1, 0.7, -0.4, 0.2]);
    let graph = new().input("x: n, 1, 1", F32).output("y").output("last").node("y last = RNN x w r", &[]);
    let graph = graph.initializer(write::floats("w", &[1, 2, 1], &w)).initializer(write::floats("r", &[1, 2, 2], &r));
    let mut session = open(graph.model()).unwrap();
    for length in [67, 80, 121, 33, 9] {
        let (x, mut state) = (numbers(&[length, 1, 1], length), [0.0f32; 2]);
        let step = |x: f32| {
            state = [0, 1].map(|at| (w[at] * x + r[2 * at] * state[0] + r[2 * at + 1] * state[1]).tanh());
            state
        };
        let want: Vec<f32> = x.to_vec().unwrap().into_iter().flat_map(step).collect();
        let outputs = session.run([("x", x)]).unwrap();
        for (got, want) in [(floats(&outputs["y"]), &want[..]), (floats(&outputs["last"]), &state)] {
            assert_eq!(got.len(), want.len());
            assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{length}: {got:?}");
        }
    }
}
