//! Checks rules for every dtype that they match: with the `z3` program, and by testing where that gives no answer.

mod bit_vectors;
mod floats;
mod inputs;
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

use super::instance::Instance;
use super::lanes::{self, Lanes};
use super::matcher::Entry;
use super::readings::Readings;
use super::typings::{self, Coverage};
use super::{PatternMatcher, Rule};
use crate::uop::{Arg, Graph, Id, Op};
use problem::{Floats, Problem, Theory};
use solver::{Answer, Solver};
use trial::{Tally, Trial};

/// Samples for each typing before z3 is asked, and where it gives no answer.
const QUICK_SAMPLES: usize = 48;
const THOROUGH_SAMPLES: usize = 4000;
/// The ends of the guard's ranges are sought from one input for this many samples.
const SAMPLES_FOR_A_PROBE: usize = 400;
/// At each further lane count: the most typings, the most lanes in all of them, and the samples for each.
const FURTHER_TYPINGS: usize = 256;
const FURTHER_WORK: usize = 1 << 16;
const FURTHER_SAMPLES: usize = 6;

/// What is known of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Verdict {
    /// z3 has shown that it holds, at the real widths of all its dtypes and for all lanes, unless the [`Finding`] lists some.
    Proved,
    /// It is fast math, and z3 has shown that it holds over the reals.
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

    /// Takes in how the firings of an unchecked rule have fared in sample programs, and the first that was wrong.
    #[cfg(feature = "cli")]
    pub(crate) fn add_firings(&mut self, checker: &super::Checker, fault: Option<&str>) {
        (self.verdict, self.grounds) = match (fault, checker.checked(), checker.skipped()) {
            (Some(fault), ..) => (Verdict::Refuted, format!(" by{fault}")),
            (_, 0, 0) => (self.verdict, format!("{}, and no sample program fires it", self.grounds)),
            (_, 0, _) => (self.verdict, format!("{}, and none of its firings can be evaluated alone", self.grounds)),
            (_, 1, _) => (Verdict::Tested, " in 1 firing in sample programs".into()),
            (_, count, _) => (Verdict::Tested, format!(" in {count} firings in sample programs")),
        };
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
    /// Those with fp8, which z3 has no sort for. They are tested, and leave a proof of the others as it is.
    with_fp8: usize,
    has_timed_out: bool,
    /// The counts that were chosen where the rule leaves lanes open.
    lanes: BTreeSet<u16>,
    meaningless: Option<String>,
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
        let (rule, lanes) = (&entry.rule, Lanes::of(&entry.rule));
        let (mut evidence, mut outcome) = (Evidence::default(), Ok(()));
        let coverage = typings::for_each(rule, &lanes.counts, |instance| {
            outcome = self.examine(instance, entry, context, &mut evidence);
            outcome.is_ok()
        });
        let has_every_case = lanes.stand_for_all || coverage == Coverage::Complete;
        if outcome.is_ok() && !has_every_case && !matches!(coverage, Coverage::Foreign(_)) {
            outcome = test_further_lanes(entry, context, &mut evidence);
        }
        let Evidence { proved, open, tally, .. } = &evidence;
        match (outcome, coverage, &evidence.meaningless) {
            (Err(counterexample), ..) => (Verdict::Refuted, counterexample),
            (_, Coverage::Foreign(op), _) => {
                (Verdict::Unchecked, format!(": a pattern with this `{op}` is beyond the prover"))
            }
            (.., Some(op)) => (Verdict::Unchecked, format!(": `{op}` has no meaning to compare")),
            _ if coverage.has_all_scalars() && *open == 0 && *proved > 0 => {
                let verdict = if rule.is_fast_math() { Verdict::ProvedOverReals } else { Verdict::Proved };
                let limit = match Vec::from_iter(&evidence.lanes) {
                    _ if has_every_case => String::new(),
                    counts if counts.is_empty() => ", only for the lanes that it states".into(),
                    counts => format!(", only for lanes {counts:?}"),
                };
                let (cases, fp8) = (if *proved == 1 { "case" } else { "cases" }, evidence.with_fp8 > 0);
                (verdict, format!(" in {proved} {cases}{limit}{}", if fp8 { "; tested for fp8" } else { "" }))
            }
            _ if tally.fired == 0 && tally.gave_no_meaning => {
                (Verdict::Unchecked, ": what it gives has no meaning to compare".into())
            }
            _ if tally.fired == 0 => (Verdict::Unchecked, ": it fired on no value that was tried".into()),
            _ => {
                let closeness = match tally.worst_ulp {
                    _ if tally.allows_rounding => "up to rounding".into(),
                    0 => "exactly".into(),
                    ulp => format!("within {ulp} ulp"),
                };
                let values = if evidence.is_sampled || !coverage.has_all_scalars() { "" } else { "all " };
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
        if let Some(op) = without_meaning(&instance.graph) {
            evidence.meaningless = Some(op);
            return Ok(());
        }
        let readings = Readings::new(&mut instance.graph, instance.root, &entry.rule.freedoms);
        let claim = result.map(|result| readings.claim(&mut instance.graph, result));
        let claim = claim.filter(|_| instance.expand().is_ok());
        let mut trial = Trial::new(&instance, &readings, entry, context);
        trial.sample(QUICK_SAMPLES)?;
        evidence.lanes.extend(&instance.open_lanes);
        let has_fp8 = (0..instance.graph.len()).any(|at| instance.graph.dtype(Id::from_index(at)).scalar().is_fp8());
        if has_fp8 && evidence.proved + evidence.open > 0 {
            evidence.with_fp8 += 1;
            evidence.is_sampled = true;
            return trial.sample(THOROUGH_SAMPLES / (8 + evidence.with_fp8));
        }
        let problems = encodings(&instance).into_iter().filter(|_| !has_fp8).filter_map(|encoding| {
            claim.as_ref().and_then(|(forms, result)| Problem::new(&instance, forms, *result, encoding))
        });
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
                Answer::Sat => problem.model(&instance, solver).map_or(Ok(()), |inputs| trial.confirm(&inputs))?,
                Answer::Unknown => evidence.has_timed_out = true,
            }
        }
        // Rules with hundreds of typings get fewer samples for each.
        let samples = THOROUGH_SAMPLES / (1 + evidence.open / 16);
        evidence.open += 1;
        if !trial.exhaust()? {
            evidence.is_sampled = true;
            trial.sample(samples)?;
            trial.probe_ends(samples / SAMPLES_FOR_A_PROBE)?;
        }
        evidence.tally.add(&trial.tally);
        Ok(())
    }
}

/// Tests a rule at lane counts that its proof does not cover. The error is a counterexample.
fn test_further_lanes<C>(entry: &Entry<C>, context: &mut C, evidence: &mut Evidence) -> Result<(), String> {
    let mut outcome = Ok(());
    evidence.is_sampled = true;
    for &count in lanes::FURTHER {
        let mut room = 0..(FURTHER_WORK / usize::from(count)).min(FURTHER_TYPINGS);
        typings::for_each(&entry.rule, &[count, 1], |mut instance| {
            if !instance.open_lanes.contains(&count) || instance.result().is_err() {
                return true;
            }
            let readings = Readings::new(&mut instance.graph, instance.root, &entry.rule.freedoms);
            let mut trial = Trial::new(&instance, &readings, entry, context);
            // The rounding of a long sum would pass for a fault.
            if trial.tally.allows_rounding && count > 8 {
                return true;
            }
            outcome = trial.sample(FURTHER_SAMPLES);
            evidence.tally.add(&trial.tally);
            outcome.is_ok() && room.next().is_some()
        });
        outcome.clone()?;
    }
    Ok(())
}

/// The name of an op in the graph that is only text for a device.
fn without_meaning(graph: &Graph) -> Option<String> {
    (0..graph.len()).map(Id::from_index).find_map(|id| match (graph.op(id), graph.arg(id)) {
        (Op::Asm, _) => Some(Op::Asm.to_string()),
        (_, Arg::Custom(decl)) if !decl.has_meaning() => Some(decl.name.clone()),
        _ => None,
    })
}

/// The encodings to try, in order. Division is hard for z3 in bit-vectors, and its integers know little of bitwise ops.
fn encodings(instance: &Instance) -> [(Theory, Floats); 2] {
    let graph = &instance.graph;
    let mut nodes = (0..graph.len()).map(Id::from_index);
    let is_nonlinear = |id| matches!(graph.op(id), Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod | Op::Mul);
    let floats = if instance.rule.is_fast_math() { Floats::Reals } else { Floats::Exact };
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
