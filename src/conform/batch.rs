//! Cases that share one kernel, because compiling is what takes the time.

use std::fmt::Write;
use std::time::Duration;

use super::values::{self, Slack};
use super::{Conformance, Outcome};
use crate::error::Result;
use crate::exec::{CompileOptions, Device};
use crate::uop::{Program, Role, Scalar};

/// How long one replay may take.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Input {
    pub name: &'static str,
    pub role: Role,
    pub dtype: Scalar,
    pub lanes: Vec<u64>,
}

impl Input {
    pub fn new(name: &'static str, dtype: Scalar, lanes: Vec<u64>) -> Self {
        Self { name, role: Role::Input, dtype, lanes }
    }
}

pub(super) struct Case {
    pub name: String,
    /// Statements that write the buffer `OUT`.
    pub body: String,
    pub dtype: Scalar,
    pub size: usize,
    pub slack: Slack,
    /// Each element of the result comes from the same element of this many of the first inputs.
    pub operands: usize,
}

#[derive(Default)]
pub(super) struct Batch {
    pub name: String,
    pub inputs: Vec<Input>,
    /// What stands before and after the cases' statements.
    pub frame: [String; 2],
    /// The values of the variable `n`, one replay for each.
    pub counts: Vec<i64>,
    pub cases: Vec<Case>,
}

/// The elements of a case's result, after each replay.
type Replays = Vec<Vec<u64>>;
/// Those of each case.
type Results = Vec<Replays>;

impl Batch {
    fn name_of(&self, case: &Case) -> String {
        format!("{}/{}", self.name, case.name)
    }

    pub fn filtered(mut self, filter: &str) -> Option<Self> {
        let cases = std::mem::take(&mut self.cases);
        self.cases = cases.into_iter().filter(|case| self.name_of(case).contains(filter)).collect();
        (!self.cases.is_empty()).then_some(self)
    }

    /// Results are state, so that the elements which a case leaves alone are known.
    pub fn text(&self, cases: &[Case]) -> String {
        let inputs = self.inputs.iter().map(|input| (input.role, input.name.into(), input.dtype, input.lanes.len()));
        let results =
            cases.iter().enumerate().map(|(at, case)| (Role::State, format!("out{at}"), case.dtype, case.size));
        let (mut text, mut params, mut arguments) = (String::new(), Vec::new(), Vec::<String>::new());
        if let (Some(min), Some(max)) = (self.counts.iter().min(), self.counts.iter().max()) {
            _ = writeln!(text, "var n in {min}..={max}");
        }
        for (role, name, dtype, size) in results.chain(inputs) {
            _ = writeln!(text, "{} {name}: {dtype}[{size}]", role.name());
            params.push(format!("{name}: {dtype}[{size}]"));
            arguments.push(name);
        }
        _ = writeln!(text, "kernel cases({}) {{\n{}", params.join(", "), self.frame[0]);
        for (at, case) in cases.iter().enumerate() {
            _ = writeln!(text, "{}", case.body.replace("OUT", &format!("out{at}")));
        }
        text + &format!("{}}}\ncases({})\n", self.frame[1], arguments.join(", "))
    }

    fn results(&self, cases: &[Case], program: &Program, device: &Device, options: &CompileOptions) -> Result<Results> {
        let mut instance = device.compile_with(program, options)?.instantiate()?;
        instance.set_timeout(TIMEOUT);
        for input in &self.inputs {
            instance.write_bytes(input.name, &values::to_bytes(input.dtype, &input.lanes))?;
        }
        let mut results = vec![Vec::new(); cases.len()];
        for replay in 0..self.counts.len().max(1) {
            self.counts.get(replay).map(|&count| instance.set_var("n", count)).transpose()?;
            instance.run()?;
            for (at, case) in cases.iter().enumerate() {
                results[at].push(values::to_lanes(case.dtype, &instance.read_bytes(&format!("out{at}"))?));
            }
        }
        Ok(results)
    }

    fn verdicts(&self, cases: &[Case], device: &Device, options: &CompileOptions) -> Result<Vec<Conformance>> {
        let program = Program::parse(&self.name, &self.text(cases))?;
        let got = self.results(cases, &program, device, options)?;
        let want = self.results(cases, &program, &Device::open("interp")?, &CompileOptions::default())?;
        let verdict = |(case, (got, want)): (&Case, (&Replays, &Replays))| {
            let difference =
                (0..got.len()).find_map(|replay| self.difference(case, replay, &got[replay], &want[replay]));
            difference.map_or(Conformance::Passed, Conformance::Failed)
        };
        Ok(cases.iter().zip(got.iter().zip(&want)).map(verdict).collect())
    }

    fn difference(&self, case: &Case, replay: usize, got: &[u64], want: &[u64]) -> Option<String> {
        let mut wrong = (0..want.len()).filter(|&at| !case.slack.admits(case.dtype, got[at], want[at]));
        let at = wrong.next()?;
        let operands = self.inputs[..case.operands].iter().map(|input| values::show(input.dtype, input.lanes[at]));
        let given: Vec<String> = operands.chain(self.counts.get(replay).map(|count| format!("n = {count}"))).collect();
        let given = if given.is_empty() { String::new() } else { format!(" ({})", given.join(", ")) };
        let [got, expected] = [got[at], want[at]].map(|lane| values::show(case.dtype, lane));
        let (count, size) = (wrong.count() + 1, want.len());
        Some(format!("{count} of {size} elements differ, the first at {at}{given}: got {got}, expected {expected}"))
    }

    pub fn run(&self, device: &Device, options: &CompileOptions) -> Vec<Outcome> {
        let outcome =
            |(at, verdict)| Outcome::new(self.name_of(&self.cases[at]), verdict, || self.text(&self.cases[at..=at]));
        self.bisect(&self.cases, device, options).into_iter().enumerate().map(outcome).collect()
    }

    /// After an error, runs each half on its own, to find the cases that cause it.
    fn bisect(&self, cases: &[Case], device: &Device, options: &CompileOptions) -> Vec<Conformance> {
        let whole = match self.verdicts(cases, device, options) {
            Ok(verdicts) => return verdicts,
            Err(error) => Conformance::from(error),
        };
        if cases.len() == 1 {
            return vec![whole];
        }
        let (first, second) = cases.split_at(cases.len() / 2);
        let parts = [first, second].map(|half| self.bisect(half, device, options)).concat();
        match whole {
            Conformance::Failed(cause) if parts.iter().all(|verdict| *verdict == Conformance::Passed) => {
                vec![
                    Conformance::Failed(format!("only with {} others in its kernel: {cause}", cases.len() - 1));
                    cases.len()
                ]
            }
            _ => parts,
        }
    }
}
