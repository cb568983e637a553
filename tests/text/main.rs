//! The `.uop` text form.

mod errors;
mod round_trip;

use uopc::uop::{DType, Graph, Op, Program};

const EVERYTHING: &str = include_str!("everything.uop");

fn reprinted(text: &str) -> String {
    let (graph, root) = Graph::parse("test.uop", text).unwrap();
    graph.display(root).to_string()
}

#[test]
fn a_program_prints_as_text_that_reads_the_same() {
    let program = Program::parse("everything.uop", EVERYTHING).unwrap();
    let again = Program::parse("printed.uop", &program.to_string()).unwrap();
    assert_eq!(program.graph().fingerprint(program.root()), again.graph().fingerprint(again.root()));
    assert_eq!(program.to_string(), again.to_string());
    assert_eq!((program.name(), program.steps().len(), program.buffers().count()), ("all of it", 4, 5));
}

#[test]
fn text_from_other_editors_reads_like_clean_text() {
    let windows = format!("\u{feff}{}", EVERYTHING.replace('\n', "\r\n").replace("  ", "\t"));
    assert_eq!(reprinted(windows.trim_end()), reprinted(EVERYTHING));
}

#[test]
fn operators_bind_as_in_rust() {
    for (written, printed) in [
        ("a + a * a - a", "a + a * a - a"),
        ("a - (a - a)", "a - (a - a)"),
        ("a | a ^ a & a << a + a", "a | (a ^ (a & (a << (a + a))))"),
        ("a & 1 == 0", "(a & 1) == 0"),
        ("a > 3", "3 < a"),
        ("!(a < 3)", "(a < 3) != true"),
        ("--a - -1", "-(-a) - -1"),
        ("a\n  + 1", "a + 1"),
        ("b = a\n-b", "-a"),
    ] {
        assert_eq!(reprinted(&format!("var a: i32\n{written}")), format!("var a: i32\n{printed}\n"));
    }
}

#[test]
fn literals_take_the_dtype_that_is_needed() {
    for (text, dtype) in [
        ("1 + 2", DType::INDEX),
        ("1 + 2.5", DType::F32),
        ("var a: u8x4 \n (1 + 2) * a", DType::U8.with_lanes(4)),
        ("var a: f16; var c: bool \n where(c, 1, 2) + a", DType::F16),
        ("var a: f64; var i: i8 \n a * cast(i)", DType::F64),
        ("var a: u8x4 \n cast<f32>(a)", DType::F32.with_lanes(4)),
        ("var a: u32x2 \n bitcast<u8>(a)", DType::U8.with_lanes(8)),
    ] {
        let (graph, root) = Graph::parse("test.uop", text).unwrap();
        assert_eq!(graph.dtype(root), dtype, "{text}");
    }
    assert_eq!(reprinted("u8(-1)"), "u8(255)\n");
    assert_eq!(reprinted("f16(0.1)"), "f16(0.1)\n");
}

#[test]
fn every_half_precision_constant_survives() {
    let mut graph = Graph::new();
    for (dtype, bits) in
        [DType::F16, DType::BF16].into_iter().flat_map(|dtype| (0..=0xffff).map(move |bits| (dtype, bits)))
    {
        let constant = graph.constant(dtype, bits);
        let text = graph.display(constant).to_string();
        assert_eq!(graph.read("constant", &text), Ok(constant));
    }
}

#[test]
fn long_chains_need_no_stack() {
    const LINKS: usize = 100_000;
    let lines: String = (0..LINKS).map(|link| format!("v{} = v{link} * x\n", link + 1)).collect();
    let texts = [format!("v0 = x\n{lines}v{LINKS}"), format!("x{}", " * x".repeat(LINKS))];
    let [by_lines, on_one_line] = texts.map(|text| reprinted(&format!("var x: f32\n{text}")));
    assert_eq!(by_lines, on_one_line);
    assert_eq!(reprinted(&by_lines), by_lines);
    let (graph, root) = Graph::parse("test.uop", &format!("{}(1{})", "-".repeat(LINKS), " + 1".repeat(LINKS))).unwrap();
    assert_eq!(graph.op(root), Op::Neg);
    assert!(graph.brief(root).to_string().len() < 200);
}
