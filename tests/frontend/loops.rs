use uopc::frontend::Builder;
use uopc::uop::{DType, Op, Program};

use crate::{assert_fails, interpret};

#[test]
fn operators_follow_rust() {
    let builder = Builder::new("operators");
    let x = builder.input("x", DType::I32, &[]).at(());
    let results = [
        x / 2,
        x % 2,
        x.floor_div(2),
        x.floor_mod(2),
        10 - x,
        -x,
        !x,
        x >> 1,
        x.abs(),
        x.minimum(3),
        x.le(-7).select(1, 2),
    ];
    let out = builder.output("out", DType::I32, &[results.len() as u64]);
    results.into_iter().enumerate().for_each(|(position, result)| out.store([position], result));
    let mut instance = interpret(&builder);
    instance.write("x", &[-7]).unwrap();
    instance.run().unwrap();
    assert_eq!(instance.read::<i32>("out").unwrap(), [-3, -1, -4, 1, 17, 7, 6, -4, 7, -7, 1]);
}

#[test]
fn functions_match_the_standard_library() {
    let builder = Builder::new("functions");
    let x = builder.constant(DType::F64, 0.7);
    let gelu = 0.35 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (0.7 + 0.044715 * 0.343)).tanh());
    let pairs = [
        (x.exp(), 0.7f64.exp()),
        (x.ln(), 0.7f64.ln()),
        (x.cos(), 0.7f64.cos()),
        (x.tanh(), 0.7f64.tanh()),
        (x.gelu(), gelu),
        (1.0 / x, 1.0 / 0.7),
    ];
    let out = builder.output("out", DType::F64, &[pairs.len() as u64]);
    pairs.iter().enumerate().for_each(|(position, pair)| out.store([position], pair.0));
    let mut instance = interpret(&builder);
    instance.run().unwrap();
    for (got, (_, want)) in instance.read::<f64>("out").unwrap().into_iter().zip(pairs) {
        assert!((got - want).abs() < 1e-14, "{got} {want}");
    }
}

#[test]
fn the_readme_shows_the_matmul_example() {
    let (_, example) = include_str!("../../examples/matmul.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../README.md").contains(example));
}

#[test]
fn gates_and_variables_limit_a_loop() {
    let builder = Builder::new("gates");
    let (x, out) = (builder.input("x", DType::U8, &[5]), builder.output("out", DType::U8, &[5]));
    let at = builder.range(builder.var("n", 0, 5));
    out.store_if(at.ne(2), [at], x.at_if(at.gt(0), [at]) + 1);
    let mut instance = interpret(&builder);
    instance.write("x", &[10u8, 20, 30, 40, 50]).unwrap();
    instance.set_var("n", 4).unwrap();
    instance.run().unwrap();
    assert_eq!(instance.read::<u8>("out").unwrap(), [1, 21, 0, 41, 0]);
}

#[test]
fn equal_layers_share_one_kernel() {
    let builder = Builder::new("layers");
    let mut x = builder.input("x", DType::F32, &[4]);
    for _ in 0..5000 {
        let (next, at) = (builder.temp(DType::F32, &[4]), builder.range(4));
        next.store([at], x.at([at]) * 2);
        x = next;
    }
    let program = builder.finish().unwrap();
    let graph = program.graph();
    assert_eq!(graph.postorder(program.root()).into_iter().filter(|&id| graph.op(id) == Op::Kernel).count(), 1);
    assert_eq!(Program::parse("layers.uop", &program.to_string()).unwrap().steps().len(), 5000);
}

#[test]
fn a_mistake_names_its_line_and_cause() {
    type Mistake = fn(&Builder);
    let mistakes: [(Mistake, &str); 9] = [
        (|b| _ = b.range(2) + b.constant(DType::F32, 1), "add<index>(index, f32): its operands must have one dtype"),
        (|b| _ = b.range(2) * 0.5, "mul: 0.5 is not a value of index"),
        (|b| _ = b.constant(DType::U8, 256), "constant: 256 is not a value of u8"),
        (|b| _ = b.input("x", DType::F32, &[2, 2]).at([0, 0, 0]), "at: 3 indices do not fit shape [2, 2]"),
        (
            |b| _ = b.input("x", DType::F32, &[2]).at([b.constant(DType::F32, 0)]),
            "an index must be an integer, not f32",
        ),
        (|b| b.input("x", DType::F32, &[2]).store([0], 1), r#"store: input "x" cannot be written"#),
        (|b| b.output("y", DType::F32, &[2]).store([0], b.range(2)), "store: the buffer holds f32, not index"),
        (|b| b.output("y", DType::INDEX, &[2]).store([0], b.range(2)), "is a reduction missing?"),
        (|b| _ = b.range(2) + Builder::new("other").range(2), "belongs to another builder"),
    ];
    for (mistake, cause) in mistakes {
        let builder = Builder::new("mistake");
        mistake(&builder);
        assert_fails(builder.finish(), cause);
        assert_fails(builder.finish(), "loops.rs:");
    }
}
