//! Every rule fires, in code that agrees with the evaluator.

use std::sync::{Arc, Mutex};

use super::{Assembly, Compiler, Kernel, Renderer, Result, Route, Stage, Target, X86, assemble, cpu, select};
use crate::rewrite::{PatternMatcher, Stats};
use crate::uop::Program;
use crate::{CompileOptions, Device, Registry};

#[derive(Clone)]
struct Counting(Arc<Mutex<Stats>>);

impl Renderer for Counting {
    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        Assembly { rules: select::rules()? }.observed(kernel, &mut *self.0.lock().unwrap())
    }

    fn spells(&self, op: &crate::uop::OpDecl) -> bool {
        select::is_assembly(op)
    }
}

impl Route for Counting {
    fn summary(&self) -> String {
        X86.summary()
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        Ok(X86.target(variant)?.with_renderer(self.clone()))
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        X86.compiler(variant)
    }
}

/// What `value` gives for `f`, `g` and `n` with this many lanes, as `f32`.
fn computed(device: &Device, value: &str, lanes: &str, options: &CompileOptions) -> Vec<f32> {
    let text = format!(
        "# The simplifier would leave none of this.
        op late(n: i32{lanes}) -> i32{lanes} \"\" {{
          cdiv(n & 255, 8) + cmod(n & 255, 8) + cast<i32>(cast<bool>(bitcast<f32{lanes}>(cast<f32>(n))))
        }}
        input floats: f32[64]; input words: i32[64]; output y: f32[64]
        kernel k(to: f32[64], x: f32[64], w: i32[64]) {{ for i in range<serial>(8) {{
          f = load<f32{lanes}>(x, 8 * i); g = load<f32{lanes}>(x, 56 - 8 * i); n = load<i32{lanes}>(w, 8 * i)
          to[8 * i] = cast<f32>({value})
        }} }}
        k(y, floats, words)"
    );
    let options = &CompileOptions { allow_code: true, ..options.clone() };
    let mut instance =
        device.compile_with(&Program::parse(value, &text).unwrap(), options).unwrap().instantiate().unwrap();
    let words: Vec<i32> = (0..64i32).map(|at| at.wrapping_mul(0x3c6e_f372) >> (at % 29)).collect();
    instance.write("words", &words).unwrap();
    instance.write("floats", &words.iter().map(|&word| (word % 64) as f32 / 4.0).collect::<Vec<_>>()).unwrap();
    instance.run().unwrap();
    instance.read("y").unwrap()
}

fn agrees(device: &Device, value: &str, lanes: &str, options: &CompileOptions) {
    let got = computed(device, value, lanes, options);
    let wanted = computed(&Device::open("interp").unwrap(), value, lanes, &CompileOptions::default());
    assert_eq!(got, wanted, "{value} on {lanes:?}");
}

/// Forms that the conformance suite lacks.
const VALUES: &[&str] = &[
    "fma(f, g, -f)",
    "where(g < f, f, g)",
    "cdiv(n & 0x7fffffff, 7) % 1000",
    "max(f, 1.5)",
    "late(n)",
    "cast<u8>(n) << 3",
    "cast<i8>(n) >> 3",
];

#[test]
fn it_conforms_and_every_rule_fires() {
    if X86::check_host().is_err() {
        return assert!(Device::open("x86").is_err());
    }
    let counting = Counting(Arc::default());
    let device = Registry::new().register(cpu::Cpu::through("x86", counting.clone())).open("x86").unwrap();
    let report = crate::conform::run(&device);
    assert!(report.conforms(), "{report}");
    for (value, lanes) in VALUES.iter().flat_map(|value| [(value, ""), (value, "x8")]) {
        agrees(&device, value, lanes, &CompileOptions::default());
    }
    let (rules, stats) = (select::rules().unwrap(), counting.0.lock().unwrap());
    let idle: Vec<String> = rules.rules().filter(|rule| stats.hits(rule) == 0).map(ToString::to_string).collect();
    assert!(idle.is_empty(), "nothing fires {idle:?}");
}

#[test]
fn a_declared_op_is_its_assembly_or_else_its_meaning() {
    let Ok(device) = Device::open("x86") else { return assert!(X86::check_host().is_err()) };
    for (spelling, instruction) in [("vpabsd {r}, {0m}", "vpabsd"), ("_mm256_abs_epi32({0})", "vpmaxsd")] {
        let text = format!(
            "op abs(a: i32x8) -> i32x8 {spelling:?} {{ max(a, a * -1) }}\nrule r: where(a < 0, -a, a) => abs(a)"
        );
        let mut options = CompileOptions::default();
        options.lower = options.lower.with_rules(Stage::Vectorise, PatternMatcher::parse("abs.rules", &text).unwrap());
        agrees(&device, "where(n < 0, -n, n)", "x8", &options);
        let kernel =
            "output y: i32[8]; kernel k(to: i32[8]) { n = load<i32x8>(to, 0); to[0] = where(n < 0, -n, n) }; k(y)";
        let program = Program::parse("abs.uop", kernel).unwrap();
        let listing = crate::lower::listing(&program, device.target().unwrap(), &options.lower, Stage::Source).unwrap();
        assert!(listing.contains(instruction), "{listing}");
    }
}

#[test]
fn bad_assembly_is_refused_with_its_cause() {
    for (source, cause) in [
        ("vaddps y3, q0, q1", "line 1: cannot assemble `vaddps y3, q0, q1`"),
        ("\nfrobnicate q0", "line 2: cannot assemble"),
        ("xchg q0, q1", "cannot assemble"),
        ("mov q3, [c0]", "cannot assemble"),
        (".data 1", "cannot assemble"),
        (".frame 99999999", "cannot assemble"),
        ("add q3, 1", "register 3 is read before it is written"),
        ("vaddps y3, y0, y1", "register 0 is used both"),
        (".loop\n.end", "do not nest"),
        (".if e\nmov q3, 1\n.end\nadd q0, q3", "no registers fit"),
        ("mov q3, [q0 + q1*3]", "cannot assemble"),
    ] {
        let error = assemble::binary(source).map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{source:?}: {error}");
    }
}
