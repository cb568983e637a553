//! No target is handed a width, a number of arguments or a buffer that it lacks.

use uopc::lower::{OpSet, Options, Stage, lower};
use uopc::uop::{Op, Role, Scalar, verify_kernel};

use crate::harness::{Case, parse, seeds, targets};
use crate::{networks, vectors};

#[test]
fn vectors_are_cut_to_the_most_lanes() {
    let targets = targets();
    for seed in seeds(0..150) {
        let (most, text) =
            (2 << (seed % 4), if seed % 5 == 0 { networks::small_program(seed) } else { vectors::program(seed) });
        let lowered = Case::new(&text, seed).check(&targets[1].clone().with_most_lanes(most), Stage::Guard);
        let lanes = lowered.graph().postorder(lowered.root()).into_iter().map(|id| lowered.graph().dtype(id).lanes());
        assert!(u64::from(lanes.max().unwrap()) <= most, "seed {seed}");
    }
}

#[test]
fn calls_stay_within_the_most_arguments() {
    let names = || (0..30).map(|number| (format!("b{number}"), ["input", "weight", "state"][number % 3], 5 + number));
    let declared: String = names().map(|(name, role, size)| format!("{role} {name}: f32[{size}]\n")).collect();
    let params: String = names().map(|(name, _, size)| format!(", {name}: f32[{size}]")).collect();
    let arguments: String = names().map(|(name, ..)| format!(", {name}")).collect();
    // Most of these reach outside their buffers.
    let terms: String = names().map(|(name, ..)| format!(" + {name}[i - 3]")).collect();
    let stores: String =
        names().filter(|&(_, role, _)| role == "state").map(|(name, ..)| format!("{name}[i * 2] = 4.0\n")).collect();
    let one_kernel = format!(
        "output o: f32[40]; var n in 0..=40\n{declared}
         kernel k(o: f32[40]{params}) {{ for i in 40 {{ o[i] = cast<f32>(n){terms} }}\n for i in 9 {{ {stores} }} }}
         k(o{arguments})"
    );
    let step = |number: usize| {
        format!("input x{number}: f32[8]; temp t{}: f32[8]; plus(t{0}, t{number}, x{number})\n", number + 1)
    };
    let chain = format!(
        "input t0: f32[8]; output o: f32[8]
         kernel plus(to: f32[8], a: f32[8], b: f32[8]) {{ for i in 8 {{ to[i] = a[i] + b[i] }} }}
         {}plus(o, t30, t0)",
        (0..30).map(step).collect::<String>()
    );
    for (text, copies) in [(one_kernel, true), (chain, false)] {
        for most in [10, 20] {
            let lowered = Case::new(&text, most).check(&targets()[1].clone().with_most_arguments(most), Stage::Guard);
            let (graph, nodes) = (lowered.graph(), lowered.graph().postorder(lowered.root()));
            let kernels = nodes.iter().filter(|&&id| graph.op(id) == Op::Kernel);
            assert!(kernels.map(|&id| verify_kernel(graph, id).unwrap().len()).all(|params| (params as u64) < most));
            assert_eq!(nodes.iter().any(|&id| graph.op(id) == Op::Copy), copies);
        }
    }
}

#[test]
fn a_schedule_adds_no_buffer_past_the_largest() {
    let text = "input a: f32[2048]; weight b: f32[4096]; output c: f32[2048]
        kernel k(c: f32[2048], a: f32[2048], b: f32[4096]) {
          k = range(64)
          for i in 32, j in 64 { c[i * 64 + j] = reduce<add>(a[i * 64 + k] * b[j * 64 + k], k) }
        }
        k(c, a, b)";
    for (largest, packs) in [(1 << 20, true), (10_000, false)] {
        let lowered = Case::new(text, 0).check(&targets()[0].clone().with_largest_buffer(largest), Stage::Guard);
        let is_derived = |id| lowered.graph().buffer_decl(id).unwrap().role == Role::Derived;
        assert_eq!(lowered.buffers().any(is_derived), packs);
    }
}

#[test]
fn an_op_that_is_not_listed_is_rewritten_or_refused_by_name() {
    let lowered = |value: &str, ops: OpSet| {
        let text =
            format!("input x: f32[4]; output y: f32[4]; kernel k(y: f32[4], x: f32[4]) {{ y[0] = {value} }}; k(y, x)");
        lower(&parse(&text), &targets()[1].clone().with_ops(ops), &Options::default())
            .map_err(|error| error.to_string())
    };
    assert!(lowered("exp2(cast<f32>(cast<f16>(x[0]) * 3.0))", OpSet::basic()).is_ok());
    assert!(lowered("pow(x[0], x[1])", OpSet::basic().with(&[Op::Pow], &[Scalar::F32])).is_ok());
    assert!(lowered("pow(x[0], x[1])", OpSet::basic()).unwrap_err().contains("has no pow on f32"));
    let error = lowered("cast<f32>(cast<f64>(x[0]) + 1.0)", OpSet::basic().without(Scalar::F64)).unwrap_err();
    assert!(error.contains("has no") && error.contains("f64"), "{error}");
}
