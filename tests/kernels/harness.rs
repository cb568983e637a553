//! Runs programs on seeded data, and compares them.

use std::ops::Range;

use uopc::backends::cpu;
use uopc::frontend::{HostTensor, Tolerance};
use uopc::lower::{self, Options, Stage, Target};
use uopc::uop::{Id, Program, Role, Scalar, scalar};
use uopc::{CompileOptions, Device};

pub fn seeds(own: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("UOPC_SEEDS") else { return own };
    let (first, end) = text.split_once("..").expect("UOPC_SEEDS is first..end");
    first.parse().unwrap()..end.parse().unwrap()
}

pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn between(&mut self, least: i64, most: i64) -> i64 {
        least + (self.bits() % (most - least + 1) as u64) as i64
    }

    pub fn one_in(&mut self, times: u64) -> bool {
        self.bits().is_multiple_of(times)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.bits() as usize % choices.len()].clone()
    }
}

pub fn parse(text: &str) -> Program {
    Program::parse("test.uop", text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Every fixed CPU, and a device with work groups.
pub fn targets() -> Vec<Target> {
    let cpus = ["avx2", "avx512", "neon", "generic"].map(|name| cpu::variant(name).unwrap());
    let groups = cpus[3].clone().with_work_groups(64).with_narrow_indices().with_local_bytes(32 << 10);
    cpus.into_iter().chain([groups]).collect()
}

/// Each route to machine code that the host has, with a number of cases that suits the speed of its compiler.
pub fn routes() -> Vec<(&'static str, Target, u64)> {
    let open = |(name, cases)| Some((name, Device::open(name).ok()?.target()?.clone(), cases));
    [("cc", 30), ("llvm", 30), ("x86:avx2", 200), ("x86", 400)].into_iter().filter_map(open).collect()
}

fn buffers<'a>(program: &'a Program, roles: &'a [Role]) -> impl Iterator<Item = Id> {
    program.buffers().filter(|&id| roles.contains(&program.graph().buffer_decl(id).unwrap().role))
}

/// What a replay is given. Floats are small multiples of 1/4, so that most sums are exact.
pub struct Data {
    pub vars: Vec<(Id, i64)>,
    pub buffers: Vec<(Id, Vec<u8>)>,
}

impl Data {
    pub fn new(program: &Program, seed: u64) -> Self {
        let (graph, mut dice) = (program.graph(), Dice::new(seed));
        let value = |var| (var, dice.between(graph.bounds(var).min() as i64, graph.bounds(var).max() as i64));
        let vars = program.vars().map(value).collect();
        let contents = |buffer| {
            let kind = graph.dtype(buffer).scalar();
            let mut lane = || match kind.is_float() {
                true => scalar::from_float(kind, dice.between(-8, 8) as f64 / 4.0),
                false if dice.one_in(8) => scalar::from_int(kind, dice.bits().into()),
                false => scalar::from_int(kind, dice.between(-3, 12).into()),
            };
            (
                buffer,
                (0..graph.size(buffer)).flat_map(|_| lane().to_le_bytes().into_iter().take(kind.bytes())).collect(),
            )
        };
        Self { vars, buffers: buffers(program, &[Role::Input, Role::Weight, Role::State]).map(contents).collect() }
    }
}

/// The outputs and the state, from a function that gives a buffer's bytes.
pub fn collect(program: &Program, mut bytes: impl FnMut(Id) -> Vec<u8>) -> Vec<HostTensor> {
    let graph = program.graph();
    let tensor = |buffer| HostTensor::new(graph.dtype(buffer).scalar(), &[graph.size(buffer)], bytes(buffer)).unwrap();
    buffers(program, &[Role::Output, Role::State]).map(tensor).collect()
}

pub fn replay(program: &Program, device: &str, seed: u64) -> Vec<HostTensor> {
    let mut options = CompileOptions::default();
    (options.allow_code, options.cache) = (true, false);
    let compiled = Device::open(device).unwrap().compile_with(program, &options);
    let mut instance = compiled.unwrap_or_else(|error| panic!("seed {seed}: {error}")).instantiate().unwrap();
    let (data, name) = (Data::new(program, seed), |id| program.graph().name(id).unwrap());
    data.vars.iter().for_each(|&(var, value)| instance.set_var(name(var), value).unwrap());
    data.buffers.iter().for_each(|(buffer, bytes)| instance.write_bytes(name(*buffer), bytes).unwrap());
    instance.run().unwrap();
    collect(program, |buffer| instance.read_bytes(name(buffer)).unwrap())
}

/// A program, and what the evaluator makes of it.
pub struct Case {
    pub program: Program,
    seed: u64,
    expected: Vec<HostTensor>,
}

impl Case {
    pub fn new(text: &str, seed: u64) -> Self {
        let program = parse(text);
        Self { expected: replay(&program, "interp", seed), program, seed }
    }

    /// Lowers up to a stage, and runs that on the evaluator; or as C, if the stage is `source`.
    pub fn check(&self, target: &Target, stage: Stage) -> Program {
        self.check_on(if stage == Stage::Source { "cc" } else { "interp" }, target, stage)
    }

    pub fn check_on(&self, device: &str, target: &Target, stage: Stage) -> Program {
        self.check_by(target, stage, |lowered| replay(lowered, device, self.seed))
    }

    pub fn check_by(&self, target: &Target, stage: Stage, run: impl FnOnce(&Program) -> Vec<HostTensor>) -> Program {
        let (options, seed) = (Options::default().with_parallel(false), self.seed);
        let fail = |cause: &dyn std::fmt::Display| -> ! {
            let schedule = lower::listing(&self.program, target, &options, Stage::Schedule).unwrap_or_default();
            panic!("seed {seed}, {}, stage {stage}: {cause}\n{}\n{schedule}", target.name(), self.program)
        };
        let lowered = lower::lower_to(&self.program, target, &options, stage).unwrap_or_else(|error| fail(&error));
        let got = run(&lowered);
        assert_eq!(got.len(), self.expected.len());
        for (got, want) in got.iter().zip(&self.expected) {
            if let Some(difference) = Tolerance::for_program(&self.program).difference(got, want) {
                fail(&difference);
            }
        }
        lowered
    }

    /// Also checks that the lowered program reads back from its text.
    pub fn check_with_text(&self, target: &Target, stage: Stage) {
        let lowered = self.check(target, stage);
        let again = parse(&lowered.to_string());
        assert_eq!(
            again.graph().fingerprint(again.root()),
            lowered.graph().fingerprint(lowered.root()),
            "seed {}",
            self.seed
        );
    }
}

/// The nodes of a program that have this op.
pub fn count(program: &Program, op: uopc::uop::Op) -> usize {
    program.graph().postorder(program.root()).into_iter().filter(|&id| program.graph().op(id) == op).count()
}

/// The first output or state of a program, as numbers.
pub fn first_result(program: &Program, device: &str, seed: u64) -> Vec<f64> {
    let tensor = replay(program, device, seed).swap_remove(0);
    tensor.lanes().map(|lane| f64::from_bits(scalar::cast(tensor.dtype(), Scalar::F64, lane))).collect()
}
