//! Code for other processors than the host's: NEON runs under an emulator, and AVX2 and AVX-512 are compiled. And device `llvm`.

#[cfg(feature = "x86")]
mod encodings;
// Only a part of each shared module is used here.
#[allow(dead_code)]
#[path = "../kernels/harness.rs"]
mod harness;
#[path = "../kernels/integer_products.rs"]
mod integer_products;
#[cfg(all(feature = "llvm", feature = "cli"))]
mod llvm;
#[allow(dead_code)]
#[path = "../kernels/loops.rs"]
mod loops;
#[allow(dead_code)]
#[path = "../kernels/networks.rs"]
mod networks;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "x86")]
#[path = "../kernels/vectors.rs"]
mod vectors;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use harness::{Case, Data, seeds};
use uopc::backends::cpu;
use uopc::frontend::HostTensor;
use uopc::lower::{self, Options, Stage};
use uopc::uop::{Arg, Id, Program, eval};

const FLAGS: [&str; 4] = ["-O2", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"];

fn text(seed: u64) -> String {
    if seed.is_multiple_of(3) { loops::program(seed) } else { networks::program(seed) }
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn write_kernels(lowered: &Program, folder: &Path) -> Vec<PathBuf> {
    let graph = lowered.graph();
    let write = |id| {
        let Arg::Code(code) = graph.arg(id) else { return None };
        let path = folder.join(format!("{}.c", code.name));
        std::fs::write(&path, &code.source).unwrap();
        Some(path)
    };
    graph.postorder(lowered.root()).into_iter().filter_map(write).collect()
}

/// A `main` that reads each buffer from the file of its name, makes the calls, and writes the buffers back.
fn driver(lowered: &Program, data: &Data) -> String {
    let (graph, mut text) = (lowered.graph(), "#include <stdio.h>\nint main(void) {\nFILE *file;\n".to_owned());
    let name = |id: Id| graph.name(id).unwrap();
    let value = |id: Id| {
        eval::value(graph, id, |var| {
            data.vars.iter().find(|(known, _)| *known == var).map(|&(_, value)| vec![value as u64])
        })
        .unwrap()[0]
    };
    for buffer in lowered.buffers() {
        let (name, bytes) = (name(buffer), graph.size(buffer) as usize * graph.dtype(buffer).bytes());
        writeln!(text, "static _Alignas(8) char {name}[{bytes}]; if ((file = fopen(\"{name}\", \"r\"))) fread({name}, 1, {bytes}, file);").unwrap();
    }
    for &call in lowered.steps() {
        let (&code, buffers) = graph.sources(call).split_first().unwrap();
        let buffers = buffers.iter().map(|&buffer| format!("(long){}", name(buffer)));
        let arguments: Vec<String> =
            buffers.chain(graph.sources(code)[6..].iter().map(|&var| value(var).to_string())).collect();
        let (kernel, tasks) = (name(code), value(graph.sources(code)[0]) as i64);
        writeln!(
            text,
            "void {kernel}(long *, long, long); {kernel}((long[]){{{}}}, 0, {tasks});",
            arguments.join(", ")
        )
        .unwrap();
    }
    lowered
        .buffers()
        .map(name)
        .for_each(|name| writeln!(text, "fwrite({name}, 1, sizeof {name}, fopen(\"{name}\", \"w\"));").unwrap());
    text + "}\n"
}

fn emulate(
    lowered: &Program,
    seed: u64,
    write_kernels: impl Fn(&Program, &Path) -> Vec<PathBuf>,
    compiler: &Path,
    emulator: &Path,
) -> Vec<HostTensor> {
    let (folder, data) = (tempfile::tempdir().unwrap(), Data::new(lowered, seed));
    let file = |id: Id| folder.path().join(lowered.graph().name(id).unwrap());
    data.buffers.iter().for_each(|(buffer, bytes)| std::fs::write(file(*buffer), bytes).unwrap());
    std::fs::write(folder.path().join("main.c"), driver(lowered, &data)).unwrap();
    let kernels = write_kernels(lowered, folder.path());
    succeed(Command::new(compiler).current_dir(&folder).args(FLAGS).args(kernels).args([
        "main.c",
        "-march=armv8.2-a+dotprod+i8mm",
        "-static",
        "-lm",
        "-o",
        "main",
    ]));
    succeed(Command::new(emulator).current_dir(&folder).arg("./main"));
    harness::collect(lowered, |buffer| std::fs::read(file(buffer)).unwrap())
}

fn neon_agrees_with_the_evaluator((compiler, emulator): (PathBuf, PathBuf)) {
    for seed in seeds(0..18) {
        let run = |lowered: &Program| emulate(lowered, seed, write_kernels, &compiler, &emulator);
        Case::new(&text(seed), seed).check_by(&cpu::variant("neon").unwrap(), Stage::Source, run);
    }
}

/// Random products of integers, run for Arm with its dot products. Each of those must turn up.
fn check_dot_products(target: &lower::Target, run: impl Fn(&Program, u64) -> Vec<HostTensor>) {
    for seed in 0..6 {
        let case = Case::new(&integer_products::in_blocks(seed), seed);
        case.check_by(target, Stage::Source, |lowered| run(lowered, seed));
    }
    let mut missing = vec!["sdot", "udot", "usdot"];
    for seed in 0..200 {
        let case = Case::new(&integer_products::program(seed), seed);
        let source = lower::listing(&case.program, target, &Options::default(), Stage::Source).unwrap();
        let (before, mut words) = (missing.len(), source.split(|c: char| !c.is_ascii_alphabetic()));
        let used = words.find(|word| missing.contains(word));
        missing.retain(|&name| Some(name) != used);
        if missing.len() < before || seed < 6 {
            case.check_by(target, Stage::Source, |lowered| run(lowered, seed));
        }
        if missing.is_empty() && seed >= 6 {
            return;
        }
    }
    panic!("nothing uses {missing:?}");
}

fn arm_dot_products_agree((compiler, emulator): (PathBuf, PathBuf)) {
    check_dot_products(&cpu::variant("i8mm").unwrap(), |lowered, seed| {
        emulate(lowered, seed, write_kernels, &compiler, &emulator)
    });
}

/// The assembly of a program for a variant of x86-64, whichever the host is.
fn assembly(compiler: &Path, text: &str, [variant, processor]: [&str; 2]) -> String {
    let (folder, target) = (tempfile::tempdir().unwrap(), cpu::variant(variant).unwrap());
    let lowered = lower::lower(&harness::parse(text), &target, &Options::default()).unwrap();
    let compile = |kernel: PathBuf| {
        let march = format!("-march={processor}");
        succeed(Command::new(compiler).current_dir(&folder).args(FLAGS).args([&march, "-S"]).arg(&kernel));
        std::fs::read_to_string(kernel.with_extension("s")).unwrap()
    };
    write_kernels(&lowered, folder.path()).into_iter().map(compile).collect()
}

fn vectors_compile_to_wide_instructions(compiler: PathBuf) {
    let variants = [["avx512", "skylake-avx512"], ["avx2", "haswell"]];
    let wide: String = seeds(0..9).map(|seed| assembly(&compiler, &text(seed), variants[0])).collect();
    assert!(wide.lines().any(|line| line.contains("vfmadd") && line.contains("zmm")));
    for (dtype, instruction) in [("u8", "vpmovzxbd"), ("i8", "vpmovsxbd"), ("u16", "vpmovzxwd"), ("i16", "vpmovsxwd")] {
        let kernel = format!("kernel k(y: f32[256], x: {dtype}[256]) {{ for i in 256 {{ y[i] = cast<f32>(x[i]) }} }}");
        let text = format!("output y: f32[256]; input x: {dtype}[256]; {kernel}; k(y, x)");
        assert!(variants.iter().all(|&variant| assembly(&compiler, &text, variant).contains(instruction)), "{dtype}");
    }
}

fn main() -> ExitCode {
    let arm = support::program(&["aarch64-linux-gnu-gcc"])
        .and_then(|compiler| Ok((compiler, support::program(&["qemu-aarch64"])?)));
    let x86 = |name: &str| {
        if cfg!(target_arch = "x86_64") { support::program(&[name]) } else { Err("the host is not x86-64".into()) }
    };
    let wide = ["gcc", "clang"].map(|name| {
        support::test_with(format!("vectors_compile_with_{name}"), x86(name), vectors_compile_to_wide_instructions)
    });
    let neon = support::test_with("neon_agrees_with_the_evaluator", arm.clone(), neon_agrees_with_the_evaluator);
    let trials = wide
        .into_iter()
        .chain([neon, support::test_with("arm_dot_products_agree", arm.clone(), arm_dot_products_agree)]);
    #[cfg(feature = "x86")]
    let trials =
        trials.chain([support::test_with("objdump_reads_what_is_listed", x86("objdump"), encodings::read_back)]);
    #[cfg(all(feature = "llvm", feature = "cli"))]
    let trials = trials.chain(llvm::trials(arm));
    support::run(trials)
}
