//! The simplifier: sound on random expressions, and strong on the forms that frameworks produce.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Stage};
use uopc::uop::eval::Evaluator;
use uopc::uop::{Graph, Id, Op};

use crate::harness::{Case, count, parse, seeds};
use crate::loops::Writer;

fn simplified(text: &str) -> (Graph, Id, Id) {
    let (mut graph, before) = Graph::parse("test.uop", text).unwrap_or_else(|error| panic!("{error}"));
    let rules = lower::simplifier(&Options::default()).unwrap();
    let after = rules.bottom_up(&mut graph, before, &mut (), &mut ()).unwrap_or_else(|error| panic!("{error}\n{text}"));
    (graph, before, after)
}

#[test]
fn a_choice_is_bounded_by_the_operands_that_choose_each_arm() {
    let bounds = |text: &str| {
        let (graph, root) = Graph::parse("test.uop", &format!("var a in 0..=149\nvar b: i8\n{text}")).unwrap();
        let values = (0..=149).flat_map(|a| (0..256).map(move |b| [a, b]));
        let mut evaluator = Evaluator::new(&graph, root).unwrap();
        for point in values {
            let lane = evaluator.run(&mut [], &[], |id| Some(vec![lane(&graph, id, point)])).unwrap()[0];
            assert!(graph.bounds(root).contains((lane as i64).into()), "{text} at {point:?}");
        }
        (graph.bounds(root).min(), graph.bounds(root).max())
    };
    fn lane(graph: &Graph, var: Id, [a, b]: [u64; 2]) -> u64 {
        if graph.name(var) == Some("a") { a } else { b as i8 as u64 }
    }
    assert_eq!(bounds("where(a < 1, 0, a * 200 + -50)"), (0, 29750));
    assert_eq!(bounds("where(99 < a, 99, a)"), (0, 99));
    assert_eq!(bounds("where(b < 0, 0, b)"), (0, 127));
    assert_eq!(bounds("where(b < 100, i8(0), b + 100)"), (-56, 0));
    assert_eq!(bounds("where(cast<index>(b) < a, cast<index>(b), a)"), (-128, 127));
}

#[test]
fn random_index_expressions_keep_every_value_within_their_bounds() {
    for seed in seeds(0..3000) {
        let mut writer = Writer::new(seed);
        writer.names.extend(["a".into(), "b".into()]);
        let (low, high) = (writer.dice.pick(&[0, 0, -3]), writer.dice.pick(&[1, 2, 3, 7]));
        let expression = if seed % 4 == 0 { writer.condition(2) } else { writer.index(3) };
        let text = format!("var n in 0..=3\nvar a in {low}..={high}\nvar b in 0..=11\n{expression}");
        let (graph, before, after) = simplified(&text);
        let mut sides = [before, after].map(|root| Evaluator::new(&graph, root).unwrap());
        for (n, a, b) in (0..=3).flat_map(|n| (low..=high).flat_map(move |a| (0..=11).map(move |b| (n, a, b)))) {
            let var = |id| {
                Some(vec![
                    [("n", n), ("a", a), ("b", b)].iter().find(|(name, _)| graph.name(id) == Some(name))?.1 as u64,
                ])
            };
            let [want, got] = sides.each_mut().map(|side| side.run(&mut [], &[], var).unwrap()[0] as i64);
            assert_eq!(got, want, "seed {seed} at n={n} a={a} b={b}:\n{text}\n=>\n{}", graph.display(after));
            assert!(
                graph.bounds(before).contains(want.into()) && graph.bounds(after).contains(want.into()),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn index_arithmetic_folds() {
    let vars = "var a in 0..=99\nvar b in 0..=3\nvar c in 0..=1\nvar n in 1..=9\nvar s in -50..=50\n";
    for (before, after) in [
        ("(a * 4 + b) // 4", "a"),
        ("(a * 4 + b) % 4", "b"),
        ("(a * 4 + b) // 8", "a // 2"),
        ("(a * 4 + b) % 8", "a % 2 * 4 + b"),
        ("a // 3 // 5", "a // 15"),
        ("(a // 3 + 2) // 5", "(a + 6) // 15"),
        ("a % 12 % 4", "a % 4"),
        ("(a % 12 + b) % 4", "(a + b) % 4"),
        ("a % 7 + a // 7 * 7", "a"),
        ("s % 7 * 3 + s // 7 * 21", "s * 3"),
        ("a % 4 + a // 4 % 5 * 4", "a % 20"),
        ("a // 2 % 5 + a // 10 * 5", "a // 2"),
        ("(b * 11 + c) % 10", "b + c"),
        ("(b * 9 + 5) // 10", "b"),
        ("(c * 5 + 3) % 7", "c * -2 + 3"),
        ("(a + b) * 2 - a - a", "b * 2"),
        ("a * 4 + b < 8", "a < 2"),
        ("a // 5 < 3", "a < 15"),
        ("!(a + b < 1)", "0 < a + b"),
        ("a * 2 == 7", "false"),
        ("cdiv(a * 6, 3)", "a * 2"),
        ("(a * (n * 2 + 2) + c) // (n + 1)", "a * 2"),
    ] {
        let [got, want] = [before, after].map(|side| simplified(&format!("{vars}{side}")));
        assert_eq!(got.0.fingerprint(got.2), want.0.fingerprint(want.2), "{before} became {}", got.0.brief(got.2));
        assert_ne!(got.1, got.2, "{before}");
    }
}

#[test]
fn what_might_wrap_stays() {
    for text in [
        "var x: u8\n(x * 4) // 4",
        "var x: i32\ncdiv(x, 8)",
        "var x: i32\nx + 1 < x",
        "var x: u8\ncast<i8>(x) < 0",
        "var x: f32\nx * 0.0",
    ] {
        let (graph, before, after) = simplified(text);
        assert_eq!(before, after, "{text} became {}", graph.brief(after));
    }
}

/// One kernel over `i` and the ranges `j` and `k`, checked after simplification.
fn kernel(value: &str) -> uopc::uop::Program {
    let text = format!(
        "output y: i32[28]\ninput x: i32[3136]\nkernel f(to: i32[28], from: i32[3136]) {{ j = range(3); k = range(50)\n\
         for i in 28 {{ to[i] = {value} }} }}\nf(y, x)"
    );
    Case::new(&text, 1).check(&cpu::target(), Stage::Simplify)
}

#[test]
fn a_gate_makes_a_strided_window_affine() {
    let lowered = kernel(
        "reduce<add>(from[(i * 2 + j + 55) % 56 + (((j + 1) // 2 + i + 27) // 28 + 63) % 64 * 56 if !(i + j < 1)], j)",
    );
    assert_eq!(count(&lowered, Op::FloorDiv) + count(&lowered, Op::FloorMod), 0, "{lowered}");
}

#[test]
fn sums_over_masks_and_lines_lose_their_loops() {
    for value in [
        "reduce<add>(where(from[i] != cast<i32>(k), i32(0), from[k * 28 + i]), k)",
        "reduce<add>(cast<i32>(from[i] == cast<i32>(k)) * from[k], k)",
        "reduce<add>(where(from[i] != cast<i32>(j * 50 + k), i32(0), from[j * 50 + k]), j, k)",
        "reduce<add>(where(k + i < 49, i32(0), i32(3)), k)",
        "reduce<add>(where((i < k * 2) & (k < 40), from[i], i32(0)), k)",
        "reduce<add>(cast<i32>(k * 3 + i), k)",
        "reduce<add>(from[i], j, k)",
    ] {
        let lowered = kernel(value);
        assert_eq!(count(&lowered, Op::Reduce), 0, "{lowered}");
    }
}

#[test]
fn a_long_chain_lowers_without_recursion() {
    let steps: String = (1..20_000).map(|at| format!("v{at} = (v{} ^ {at}) * 3 + 1\n", at - 1)).collect();
    let program = parse(&format!(
        "state y: i32[4]\nkernel f(p: i32[4]) {{ for i in 4 {{ v0 = p[i]\n{steps} p[i] = v19999 }} }}\nf(y)"
    ));
    let lower =
        move || lower::lower(&program, &cpu::target(), &Options::default()).map(|lowered| count(&lowered, Op::Code));
    assert_eq!(std::thread::Builder::new().stack_size(512 << 10).spawn(lower).unwrap().join().unwrap(), Ok(1));
}
