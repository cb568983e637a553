//! Device `cuda`. Its schedules run on the evaluator and its PTX goes through `ptxas`; only `card` needs a GPU.

mod assembler;
mod card;
mod chains;
mod embedding;
mod formulas;
mod layouts;
mod persistent;
mod requirements;
mod reshapes;
mod schedules;
mod softmax;
mod split;
#[path = "../support/mod.rs"]
mod support;
mod tf32;
mod training;
mod waits;

use std::path::Path;

use uopc::frontend::{Inputs, compare};
use uopc::uop::Program;
use uopc::{Compiled, Device};

/// One small program of each kind that has a plan, by name.
fn kernels() -> Vec<(String, Program)> {
    programs_in("kernels")
}

fn kernel(name: &str) -> Program {
    kernels().into_iter().find(|(own, _)| own == name).unwrap().1
}

/// Those that are too large for the evaluator.
fn large_kernels() -> Vec<(String, Program)> {
    programs_in("large")
}

fn programs_in(folder: &str) -> Vec<(String, Program)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cuda").join(folder);
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let read = |path: &Path| {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let program = Program::parse(&name, &std::fs::read_to_string(path).unwrap()).unwrap();
        (name, program)
    };
    paths.iter().map(|path| read(path)).collect()
}

fn assert_agrees_with_evaluator(program: &Program, tested: &Compiled) {
    let reference = Device::open("interp").unwrap().compile(program).unwrap();
    let inputs = Inputs::default().with_random(1);
    let all = match program.vars().count() {
        0 => vec![inputs],
        _ => [53, 0].map(|count| Inputs::default().with_random(1).with_var("n", count)).into(),
    };
    for inputs in all {
        let verdicts = compare(program, tested, &reference, &inputs).unwrap();
        assert!(!verdicts.is_empty());
        for verdict in verdicts {
            assert!(verdict.passed(), "{}: {:?}", verdict.name, verdict.differences);
        }
    }
}

fn main() -> std::process::ExitCode {
    support::run(
        [
            schedules::trials(),
            chains::trials(),
            layouts::trials(),
            formulas::trials(),
            requirements::trials(),
            reshapes::trials(),
            assembler::trials(),
            persistent::trials(),
            softmax::trials(),
            split::trials(),
            tf32::trials(),
            training::trials(),
            waits::trials(),
            card::trials(),
        ]
        .into_iter()
        .flatten(),
    )
}
