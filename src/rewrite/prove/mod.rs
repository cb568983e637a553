//! Checks rules for every dtype that they match: with the `z3` program, and by testing where that gives no answer.

mod bit_vectors;
mod floats;
mod integers;
mod problem;
mod solver;
mod symbolic_guard;
mod trial;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hashbrown::HashSet;

use super::instance::{self, Coverage, Instance};
use super::matcher::Entry;
use super::{PatternMatcher, Rule};
use crate::uop::{Id, Op};
use problem::{Floats, Problem, Theory};
use solver::{Answer, Solver};
use trial::{Tally, Trial};

/// Samples for each typing before z3 is asked, and where it gives no answer.
const QUICK_SAMPLES: usize = 48;
const THOROUGH_SAMPLES: usize = 4000;

/// What is known of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Verdict {
    /// z3 has shown that it holds, at the real widths of all its dtypes.
    Proved,
    /// It names a freedom, and z3 has shown that it holds over the reals.
    ProvedOverReals,
    /// It held on every value that was tried.
    Tested,
    /// It is not about arithmetic, or it fired on no value that was tried.
    Unchecked,
    /// The evaluator has confirmed a counterexample.
    Refuted,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Proved => "proved",
            Self::ProvedOverReals => "proved over the reals",
            Self::Tested => "tested",
            Self::Unchecked => "unchecked",
            Self::Refuted => "refuted",
        })
    }
}

/// A rule and its verdict. It displays with the grounds for that, or the counterexample.
#[derive(Debug)]
pub struct Finding<'r> {
    rule: &'r Rule,
    verdict: Verdict,
    grounds: String,
}

impl<'r> Finding<'r> {
    /// The rule.
    pub fn rule(&self) -> &'r Rule {
        self.rule
    }

    /// What is known of it.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }
}

impl fmt::Display for Finding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.rule)?;
        if let [first, rest @ ..] = self.rule.freedoms() {
            write!(f, "rests on {}", first.name())?;
            rest.iter().try_for_each(|freedom| write!(f, " and {}", freedom.name()))?;
            f.write_str(", ")?;
        }
        write!(f, "{}{}", self.verdict, self.grounds)
    }
}

/// Proves, tests or refutes rules.
///
/// ```
/// use uopc::rewrite::{PatternMatcher, Prover, Verdict};
///
/// let rules = PatternMatcher::parse("example.rules", "rule wrong: x + 0.0 => x")?;
/// let verdicts: Vec<_> = Prover::new().prove(&rules, &mut ()).map(|finding| finding.verdict()).collect();
/// assert_eq!(verdicts, [Verdict::Refuted]);
/// # Ok::<(), uopc::Error>(())
/// ```
pub struct Prover {
    solver: Option<Solver>,
    timeout: Duration,
    /// The problems that z3 has found to have no solution. `index` and `i64` give the same ones.
    settled: HashSet<String>,
}

/// What the typings of one rule have shown so far.
#[derive(Default)]
struct Evidence {
    proved: usize,
    open: usize,
    has_timed_out: bool,
    lanes: BTreeSet<u16>,
    tally: Tally,
    is_sampled: bool,
}

impl Prover {
    /// A prover that runs `z3` from the `PATH`, and only tests if there is none.
    pub fn new() -> Self {
        Self::with_z3(Path::new("z3"))
    }

    /// A prover that runs this program as z3, and only tests if that fails.
    pub fn with_z3(program: impl Into<PathBuf>) -> Self {
        Self { solver: Solver::start(program.into()), timeout: Duration::from_secs(5), settled: HashSet::new() }
    }

    /// How long z3 may think about one typing of a rule; 5 seconds unless set.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether z3 has started.
    pub fn has_z3(&self) -> bool {
        self.solver.is_some()
    }

    /// Checks the rules one by one, as the iterator is asked. Their Rust parts get `context`.
    pub fn prove<'r, C>(&mut self, rules: &'r PatternMatcher<C>, context: &mut C) -> impl Iterator<Item = Finding<'r>> {
        rules.entries().map(|entry| {
            let (verdict, grounds) = self.judge(entry, context);
            Finding { rule: &entry.rule, verdict, grounds }
        })
    }

    fn judge<C>(&mut self, entry: &Entry<C>, context: &mut C) -> (Verdict, String) {
        let (mut evidence, mut counterexample) = (Evidence::default(), None);
        let coverage = instance::for_each(&entry.rule, |instance| {
            counterexample = self.examine(instance, entry, context, &mut evidence).err();
            counterexample.is_none()
        });
        let Evidence { proved, open, tally, lanes, .. } = &evidence;
        match (counterexample, coverage) {
            (Some(counterexample), _) => (Verdict::Refuted, counterexample),
            (_, Coverage::Complete) if *open == 0 && *proved > 0 => {
                let verdict = if entry.rule.freedoms.is_empty() { Verdict::Proved } else { Verdict::ProvedOverReals };
                let widths = if lanes.last() > Some(&1) {
                    format!(", with lanes {:?}", Vec::from_iter(lanes))
                } else {
                    String::new()
                };
                (verdict, format!(" in {proved} {}{widths}", if *proved == 1 { "case" } else { "cases" }))
            }
            (_, Coverage::Foreign(op)) => {
                (Verdict::Unchecked, format!(": a pattern with this `{op}` is beyond the prover"))
            }
            _ if tally.fired == 0 => (Verdict::Unchecked, ": it fired on no value that was tried".into()),
            _ => {
                let closeness = match tally.worst_ulp {
                    _ if !entry.rule.freedoms.is_empty() => "up to rounding".into(),
                    0 => "exactly".into(),
                    ulp => format!("within {ulp} ulp"),
                };
                let values = if evidence.is_sampled || coverage != Coverage::Complete { "" } else { "all " };
                let rest = match (evidence.has_timed_out, proved) {
                    (true, _) => format!("; z3 proved {proved} of {} cases, and timed out or gave up", proved + open),
                    (_, 1..) => format!("; z3 proved {proved} of {} cases", proved + open),
                    _ => String::new(),
                };
                (Verdict::Tested, format!(" {closeness}, on {values}{} inputs{rest}", tally.fired))
            }
        }
    }

    /// The error is a counterexample.
    fn examine<C>(
        &mut self,
        mut instance: Instance,
        entry: &Entry<C>,
        context: &mut C,
        evidence: &mut Evidence,
    ) -> Result<(), String> {
        // A typing for which the result is ill-typed is an error when it is met, and never a wrong value.
        let Ok(result) = instance.result() else { return Ok(()) };
        let mut trial = Trial::new(&instance, entry, context);
        trial.sample(QUICK_SAMPLES)?;
        evidence.lanes.extend(instance.leaves.iter().map(|leaf| instance.graph.dtype(leaf.var).lanes()));
        let problems =
            encodings(&instance).into_iter().filter_map(|encoding| Problem::new(&instance, result?, encoding));
        // Once the verdict cannot be "proved", z3 is asked only in case it finds a counterexample at once.
        let timeout = if evidence.open == 0 { self.timeout } else { self.timeout / 20 };
        for problem in problems {
            let Some(solver) = &mut self.solver else { break };
            let answer =
                if self.settled.contains(&problem.script) { Answer::Unsat } else { problem.solve(solver, timeout) };
            match answer {
                Answer::Unsat => {
                    self.settled.insert(problem.script);
                    evidence.proved += 1;
                    return Ok(());
                }
                Answer::Sat => problem.model(&instance, solver).map_or(Ok(()), |inputs| trial.run(&inputs))?,
                Answer::Unknown => evidence.has_timed_out = true,
            }
        }
        // Rules with hundreds of typings get fewer samples for each.
        let samples = THOROUGH_SAMPLES / (1 + evidence.open / 16);
        evidence.open += 1;
        trial.sample(samples)?;
        evidence.is_sampled |= !trial.exhaust()?;
        evidence.tally.add(&trial.tally);
        Ok(())
    }
}

/// The encodings to try, in order. Division is hard for z3 in bit-vectors, and its integers know little of bitwise ops.
fn encodings(instance: &Instance) -> [(Theory, Floats); 2] {
    let graph = &instance.graph;
    let mut nodes = (0..graph.len()).map(Id::from_index);
    let is_nonlinear = |id| matches!(graph.op(id), Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod | Op::Mul);
    let floats = if instance.rule.freedoms.is_empty() { Floats::Exact } else { Floats::Reals };
    let has_floats = nodes.clone().any(|id| graph.dtype(id).is_float());
    match (floats, has_floats) {
        (Floats::Exact, true) => [(Theory::BitVectors, Floats::Sketched), (Theory::BitVectors, Floats::Exact)],
        _ if has_floats || nodes.any(is_nonlinear) => [(Theory::Integers, floats), (Theory::BitVectors, floats)],
        _ => [(Theory::BitVectors, floats), (Theory::Integers, floats)],
    }
}

impl Default for Prover {
    fn default() -> Self {
        Self::new()
    }
}
