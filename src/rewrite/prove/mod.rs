//! Checks rules for every dtype that they match: with the `z3` program, and by testing where that gives no answer.

mod arrays;
mod bit_vectors;
mod floats;
mod inputs;
mod integers;
mod known_facts;
mod problem;
mod programs;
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
use super::pattern::Test;
use super::readings::Readings;
use super::typings::{self, Coverage};
use super::{PatternMatcher, Rule};
use crate::uop::{Arg, Graph, Id, Op};
use problem::{Floats, Problem, Theory};
use programs::Runs;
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
    /// It held on every value, or in every program, that was tried.
    Tested,
    /// Nothing that was tried fires it, or what it matches or gives has no meaning to compare.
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
    /// Those of a refuted rule are its counterexample.
    grounds: String,
    /// Whether only programs have tried it, if anything has.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    needs_programs: bool,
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

    /// If it is refuted, a `.uop` file on which it fires and changes a result. Comments there say how.
    pub fn counterexample(&self) -> Option<&str> {
        (self.verdict == Verdict::Refuted).then_some(&self.grounds)
    }

    /// Whether the firings of real lowerings would add to what is known of it.
    #[cfg(feature = "cli")]
    pub(crate) fn wants_firings(&self) -> bool {
        self.verdict == Verdict::Unchecked || self.verdict == Verdict::Tested && self.needs_programs
    }

    /// Takes in how its firings have fared in the lowering of sample programs, and the first that was wrong.
    #[cfg(feature = "cli")]
    pub(crate) fn add_firings(&mut self, checker: &super::Checker, counterexample: Option<&str>) {
        let (grounds, is_tested) = (&self.grounds, self.verdict == Verdict::Tested);
        let firings = format!(" in {} in sample programs", firings(checker.checked()));
        (self.verdict, self.grounds) = match (counterexample, checker.checked(), checker.skipped()) {
            (Some(counterexample), ..) => (Verdict::Refuted, counterexample.into()),
            (_, 0, _) if is_tested => return,
            (_, 0, 0) => (self.verdict, format!("{grounds}, and no sample program fires it")),
            (_, 0, _) => (self.verdict, format!("{grounds}, and none of its firings can be evaluated alone")),
            _ if is_tested => (self.verdict, format!("{grounds}, and{firings}")),
            _ => (Verdict::Tested, firings),
        };
    }
}

fn firings(count: usize) -> String {
    format!("{count} firing{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Finding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.rule)?;
        if let [first, rest @ ..] = self.rule.freedoms() {
            write!(f, "rests on {}", first.name())?;
            rest.iter().try_for_each(|freedom| write!(f, " and {}", freedom.name()))?;
            f.write_str(", ")?;
        }
        let Some(counterexample) = self.counterexample() else { return write!(f, "{}{}", self.verdict, self.grounds) };
        write!(f, "{} by", self.verdict)?;
        counterexample.lines().filter(|line| !line.is_empty()).try_for_each(|line| write!(f, "\n    {line}"))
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
    are_accesses_guarded: bool,
}

/// What the typings of one rule have shown so far.
#[derive(Default)]
struct Evidence {
    proved: usize,
    open: usize,
    /// Those with fp8, which z3 has no sort for. They are tested, and leave a proof of the others as it is.
    with_fp8: usize,
    has_timed_out: bool,
    /// Whether z3 has found a solution that the evaluator did not confirm.
    has_doubt: bool,
    /// The counts that were chosen where the rule leaves lanes open.
    lanes: BTreeSet<u16>,
    meaningless: Option<String>,
    tally: Tally,
    is_sampled: bool,
    /// For a rule that is not about arithmetic alone.
    runs: Option<Runs>,
}

impl Prover {
    /// A prover that runs `z3` from the `PATH`, and only tests if there is none.
    pub fn new() -> Self {
        Self::with_z3(Path::new("z3"))
    }

    /// A prover that runs this program as z3, and only tests if that fails.
    pub fn with_z3(program: impl Into<PathBuf>) -> Self {
        let (solver, timeout) = (Solver::start(program.into()), Duration::from_secs(5));
        Self { solver, timeout, settled: HashSet::new(), are_accesses_guarded: false }
    }

    /// How long z3 may think about one typing of a rule; 5 seconds unless set.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether the rules that follow run after the `guard` stage, where a load or a store is inside its memory wherever
    /// its gate holds. They do not unless set.
    pub fn assume_guards(&mut self, are_accesses_guarded: bool) {
        self.are_accesses_guarded = are_accesses_guarded;
    }

    /// Whether z3 has started.
    pub fn has_z3(&self) -> bool {
        self.solver.is_some()
    }

    /// Checks the rules one by one, as the iterator is asked. Their Rust parts get `context`.
    pub fn prove<'r, C>(&mut self, rules: &'r PatternMatcher<C>, context: &mut C) -> impl Iterator<Item = Finding<'r>> {
        rules.entries().map(|entry| {
            let mut evidence = Evidence::default();
            let (verdict, grounds) =
                self.judge(entry, context, &mut evidence).unwrap_or_else(|found| (Verdict::Refuted, found));
            Finding { rule: &entry.rule, verdict, grounds, needs_programs: evidence.runs.is_some() }
        })
    }

    /// The error is a counterexample.
    fn judge<C>(
        &mut self,
        entry: &Entry<C>,
        context: &mut C,
        evidence: &mut Evidence,
    ) -> Result<(Verdict, String), String> {
        let (rule, lanes, mut outcome) = (&entry.rule, Lanes::of(&entry.rule), Ok(()));
        let mut checks = rule.plain_variants().flat_map(|variant| &variant.checks);
        let has_memory =
            checks.any(|check| matches!(check.test, Test::Op { op: Op::Load | Op::Store | Op::After | Op::Group, .. }));
        if has_memory {
            evidence.runs = Some(programs::run_drawn(entry, &lanes.counts, self.are_accesses_guarded, context)?);
        }
        let coverage = typings::for_each(rule, &lanes.counts, |instance| {
            outcome = self.examine(instance, entry, context, evidence);
            // Programs have tested it already, and no further typing can make it proved.
            outcome.is_ok() && !(has_memory && evidence.open > 0)
        });
        outcome?;
        let has_every_case = lanes.stand_for_all || coverage == Coverage::Complete;
        match coverage {
            _ if has_memory => {}
            Coverage::Foreign(_) => {
                evidence.runs = Some(programs::run_drawn(entry, &lanes.counts, self.are_accesses_guarded, context)?)
            }
            _ if !has_every_case => test_further_lanes(entry, context, evidence)?,
            _ => {}
        }
        let Evidence { proved, open, tally, .. } = &*evidence;
        Ok(match (&evidence.meaningless, &evidence.runs) {
            (Some(op), _) => (Verdict::Unchecked, format!(": `{op}` has no meaning to compare")),
            _ if coverage.has_all_scalars() && *open == 0 && *proved > 0 => {
                let verdict = if rule.is_fast_math() { Verdict::ProvedOverReals } else { Verdict::Proved };
                let limit = match Vec::from_iter(&evidence.lanes) {
                    _ if has_every_case => String::new(),
                    counts if counts.is_empty() => ", only for the lanes that it states".into(),
                    counts => format!(", only for lanes {counts:?}"),
                };
                let (cases, fp8) = (if *proved == 1 { "case" } else { "cases" }, evidence.with_fp8 > 0);
                let means = match (has_memory, self.are_accesses_guarded) {
                    (true, true) => " with arrays, for guarded accesses,",
                    (true, false) => " with arrays",
                    _ => "",
                };
                (verdict, format!("{means} in {proved} {cases}{limit}{}", if fp8 { "; tested for fp8" } else { "" }))
            }
            (_, Some(runs)) => {
                let (verdict, grounds) = runs.verdict();
                let solver = match coverage {
                    _ if evidence.has_doubt => " (z3 sees a difference that none has shown)",
                    Coverage::Foreign(Op::Reduce | Op::End | Op::Range) if verdict == Verdict::Tested => {
                        " (z3 takes no loops)"
                    }
                    _ => "",
                };
                (verdict, grounds + solver)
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
        })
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
        let claim = claim.filter(|_| instance.expand().is_ok() && !instance.is_example);
        evidence.lanes.extend(&instance.open_lanes);
        let has_fp8 = (0..instance.graph.len()).any(|at| instance.graph.dtype(Id::from_index(at)).scalar().is_fp8());
        let are_guarded = self.are_accesses_guarded;
        let problems = encodings(&instance).into_iter().filter(|_| !has_fp8).filter_map(|encoding| {
            claim.as_ref().and_then(|(forms, result)| Problem::new(&instance, forms, *result, encoding, are_guarded))
        });
        // Once the verdict cannot be "proved", z3 is asked only in case it finds a counterexample at once.
        let timeout = if evidence.open == 0 { self.timeout } else { self.timeout / 20 };
        if !instance.params.is_empty() {
            let confirm = |problem: &mut Problem, solver: &mut Solver| {
                let Some((mut graph, root, contents)) = problem.concrete(&instance, solver, timeout) else {
                    return Ok(());
                };
                programs::confirm(entry, context, &mut graph, root, &contents)
            };
            if has_fp8 && evidence.proved > 0 {
                evidence.with_fp8 += 1;
            } else if !self.settle(problems, timeout, evidence, confirm)? {
                evidence.open += 1;
            }
            return Ok(());
        }
        let mut trial = Trial::new(&instance, &readings, entry, context);
        trial.sample(QUICK_SAMPLES)?;
        if has_fp8 && evidence.proved + evidence.open > 0 {
            evidence.with_fp8 += 1;
            evidence.is_sampled = true;
            return trial.sample(THOROUGH_SAMPLES / (8 + evidence.with_fp8));
        }
        let confirm = |problem: &mut Problem, solver: &mut Solver| {
            problem.model(&instance, solver).map_or(Ok(()), |inputs| trial.confirm(&inputs))
        };
        if self.settle(problems, timeout, evidence, confirm)? {
            return Ok(());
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

    /// Whether one of these forms of a typing has no solution. `confirm` tries each solution that is found.
    fn settle(
        &mut self,
        problems: impl Iterator<Item = Problem>,
        timeout: Duration,
        evidence: &mut Evidence,
        mut confirm: impl FnMut(&mut Problem, &mut Solver) -> Result<(), String>,
    ) -> Result<bool, String> {
        let Some(solver) = &mut self.solver else { return Ok(false) };
        for mut problem in problems {
            let answer =
                if self.settled.contains(&problem.script) { Answer::Unsat } else { problem.solve(solver, timeout) };
            match answer {
                Answer::Unsat => {
                    self.settled.insert(problem.script);
                    evidence.proved += 1;
                    return Ok(true);
                }
                Answer::Sat => {
                    confirm(&mut problem, solver)?;
                    evidence.has_doubt |= problem.floats != Floats::Sketched;
                }
                Answer::Unknown => evidence.has_timed_out = true,
            }
        }
        Ok(false)
    }
}

impl Runs {
    fn verdict(&self) -> (Verdict, String) {
        let reason = match (self.undrawn, &self.doubt) {
            _ if self.change_events => {
                "it changes a launch's size or how queues wait, which a run in order cannot judge".into()
            }
            (Some(op), _) => format!("a pattern with this `{op}` is beyond the prover"),
            _ if self.compared > 0 => {
                let closeness = if self.allow_rounding { " up to rounding," } else { "" };
                return (Verdict::Tested, format!("{closeness} in {} in drawn programs", firings(self.compared)));
            }
            (_, Some(doubt)) => doubt.clone(),
            _ => "no drawn program fires it".into(),
        };
        (Verdict::Unchecked, format!(": {reason}"))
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
