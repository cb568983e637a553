//! Finds the first stage and rule that changes a program's result.

use std::fmt;

use super::compare::{Reference, program_work};
use super::shrink;
use crate::error::{ErrorKind, Result};
use crate::exec::{CompileOptions, Device};
use crate::lower::{Stage, Target, lower_observed};
use crate::rewrite::{Checker, Observer, Rule};
use crate::uop::{Graph, Id, Program};

/// What [`bisect`] has found, and how much it has looked at. Display it to see.
#[derive(Debug)]
pub struct Bisection {
    culprit: Option<Culprit>,
    coverage: String,
}

/// Where a result first goes wrong.
#[derive(Debug)]
pub struct Culprit {
    fault: Fault,
    program: Program,
}

#[derive(Clone, Debug)]
struct Fault {
    stage: Stage,
    /// The rule's name, and that with its place.
    rule: Option<(String, String)>,
    /// Whether one firing shows it, rather than a whole stage.
    is_firing: bool,
    difference: String,
}

impl Bisection {
    /// `None` if everything that was compared agrees.
    pub fn culprit(&self) -> Option<&Culprit> {
        self.culprit.as_ref()
    }
}

impl Culprit {
    /// The stage. [`Stage::Source`] stands for the renderer, the compiler and the device.
    pub fn stage(&self) -> Stage {
        self.fault.stage
    }

    /// The name of the rule, unless the fault lies in the stage's own work.
    pub fn rule(&self) -> Option<&str> {
        self.fault.rule.as_ref().map(|(name, _)| name.as_str())
    }

    /// A small program that still shows it.
    pub fn program(&self) -> &Program {
        &self.program
    }
}

impl fmt::Display for Bisection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Culprit { fault, .. }) = &self.culprit else { return writeln!(f, "no difference: {}", self.coverage) };
        match (&fault.rule, fault.stage) {
            (Some((_, rule)), stage) => writeln!(f, "stage {stage}, rule {rule}"),
            (None, Stage::Source) => writeln!(f, "stage source: every graph agrees, and the compiled code does not"),
            (None, stage) => writeln!(f, "stage {stage}, in its own work and no one rule"),
        }?;
        writeln!(f, "  {}", fault.difference)
    }
}

/// Compares each firing, each stage and the device with the evaluator, on random and edge values.
///
/// The evaluator takes about a second for 50 million lanes of work. A program that takes more than `most_work` is
/// compared kernel by kernel, with loops shortened to fit; its firings are still those of the whole program.
pub fn bisect(program: &Program, device: &Device, options: &CompileOptions, most_work: u64) -> Result<Bisection> {
    let evaluator = device.registry().open("interp")?;
    search(program, &Bench { target: device.target(), device: Some(device), options, evaluator }, most_work)
}

/// Like [`bisect`], for a target whose device is not here: it compares all but the rendered code.
pub fn bisect_stages(
    program: &Program,
    target: &Target,
    options: &CompileOptions,
    most_work: u64,
) -> Result<Bisection> {
    let evaluator = Device::open("interp")?;
    search(program, &Bench { target: Some(target), device: None, options, evaluator }, most_work)
}

fn search(program: &Program, bench: &Bench<'_>, most_work: u64) -> Result<Bisection> {
    let program = shrink::with_defined_outputs(&shrink::without_instructions(program)?)?;
    let mut watcher = Watcher::checking();
    bench.lower(&program, Stage::Select, &mut watcher)?;
    let (checked, skipped) = watcher.checker.as_ref().map_or((0, 0), |checker| (checker.checked(), checker.skipped()));
    let mut coverage = format!(
        "{checked} firings agree with the evaluator ({skipped} could not be compared), and so does every stage of "
    );
    let mut parts = Vec::new();
    if program_work(&program) <= most_work {
        coverage += "the program";
        parts.push(program.clone());
    } else if watcher.fault.is_none() {
        let (calls, mut shortened) = (shrink::distinct_calls(&program), 0);
        for &call in &calls {
            let whole = shrink::isolated(&program, call)?;
            let is_too_long = program_work(&whole) > most_work;
            let part = shrink::within_work(whole, most_work)?;
            shortened += usize::from(is_too_long && part.is_some());
            parts.extend(part);
        }
        coverage +=
            &format!("{} of {} kernels, each on its own, {shortened} with shorter loops", parts.len(), calls.len());
    }
    if bench.device.is_none() {
        coverage += "; the rendered code was not run";
    }
    let mut found = watcher.fault.map(|fault| (fault, program));
    for part in parts {
        // A stage before that of a wrong firing may be wrong too.
        let stages =
            Stage::ALL.iter().copied().filter(|&stage| found.as_ref().is_none_or(|(fault, _)| stage < fault.stage));
        if let Some(fault) = bench.first_wrong_stage(&part, &Vec::from_iter(stages))? {
            found = Some((fault, part));
            break;
        }
    }
    Ok(Bisection { culprit: found.map(|(fault, program)| bench.shrink(fault, program)), coverage })
}

/// Notes the first wrong firing, and the rules that fire in each stage.
#[derive(Default)]
struct Watcher {
    checker: Option<Checker>,
    /// Only this rule's firings are checked.
    suspect: Option<String>,
    disabled: Option<String>,
    fault: Option<Fault>,
    /// What has fired since the last stage ended.
    pending: Vec<(String, String)>,
    fired: Vec<(Stage, (String, String))>,
}

impl Watcher {
    fn checking() -> Self {
        Self { checker: Some(Checker::new()), ..Self::default() }
    }
}

impl Observer for Watcher {
    fn stage(&mut self, name: &str, _: &Graph, _: Id) {
        let Ok(stage) = name.parse() else { return };
        if let Some(fault) = self.fault.as_mut().filter(|fault| fault.stage == Stage::Source) {
            fault.stage = stage;
        }
        self.fired.extend(self.pending.drain(..).map(|rule| (stage, rule)));
    }

    fn allows(&mut self, rule: &Rule) -> bool {
        self.disabled.as_ref().is_none_or(|disabled| *disabled != rule.to_string())
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        let named = (rule.name().to_string(), rule.to_string());
        let is_watched = self.fault.is_none() && self.suspect.as_ref().is_none_or(|suspect| *suspect == named.1);
        if let Some(fault) =
            self.checker.as_mut().filter(|_| is_watched).and_then(|checker| checker.fault(rule, graph, before, after))
        {
            let difference = format!("   {}\n  => {}\n  {fault}", graph.brief(before), graph.brief(after));
            // The stage is known only when it ends.
            self.fault = Some(Fault { stage: Stage::Source, rule: Some(named.clone()), is_firing: true, difference });
        }
        if !self.pending.contains(&named) {
            self.pending.push(named);
        }
        Ok(())
    }
}

struct Bench<'b> {
    target: Option<&'b Target>,
    device: Option<&'b Device>,
    options: &'b CompileOptions,
    evaluator: Device,
}

impl Bench<'_> {
    fn lower(&self, program: &Program, stage: Stage, watcher: &mut Watcher) -> Result<Program> {
        self.target.map_or(Ok(program.clone()), |target| {
            lower_observed(program, target, &self.options.lowering(), stage, watcher)
        })
    }

    fn difference(
        &self,
        reference: &Reference,
        program: &Program,
        stage: Stage,
        watcher: &mut Watcher,
    ) -> Result<Option<String>> {
        if stage == Stage::Source {
            return self.device.map_or(Ok(None), |device| reference.difference(program, Some(device), self.options));
        }
        match reference.difference(&self.lower(program, stage, watcher)?, None, self.options) {
            // A declared op with no meaning leaves only the device to ask.
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            // It has found a race or a missing wait, say.
            Err(error) if error.kind() != ErrorKind::Limit => Ok(Some(format!("it now fails: {error}"))),
            other => other,
        }
    }

    fn first_wrong_stage(&self, program: &Program, stages: &[Stage]) -> Result<Option<Fault>> {
        let reference = Reference::new(program, self.evaluator.clone(), self.options)?;
        for &stage in stages.iter().filter(|&&stage| stage != Stage::Linear) {
            let mut watcher = Watcher::default();
            let Some(difference) = self.difference(&reference, program, stage, &mut watcher)? else { continue };
            let mut suspects = Vec::new();
            for (_, rule) in watcher.fired.into_iter().filter(|(fired_in, _)| *fired_in == stage) {
                suspects.extend((!suspects.contains(&rule)).then_some(rule));
            }
            // Without an earlier rule the guilty one may never match, so the last whose absence helps is blamed.
            let is_guilty = |(_, rule): &(String, String)| {
                let mut watcher = Watcher { disabled: Some(rule.clone()), ..Watcher::default() };
                self.difference(&reference, program, stage, &mut watcher) == Ok(None)
            };
            return Ok(Some(Fault {
                stage,
                rule: suspects.into_iter().rfind(is_guilty),
                is_firing: false,
                difference,
            }));
        }
        Ok(None)
    }

    fn shrink(&self, mut fault: Fault, program: Program) -> Culprit {
        let program = shrink::shrink(program, |smaller| {
            let again = if fault.is_firing {
                let mut watcher = Watcher { suspect: fault.rule.clone().map(|(_, rule)| rule), ..Watcher::checking() };
                self.lower(smaller, fault.stage, &mut watcher).ok().and(watcher.fault)
            } else {
                self.first_wrong_stage(smaller, &[fault.stage]).ok().flatten()
            };
            again
                .filter(|again| (again.stage, &again.rule) == (fault.stage, &fault.rule))
                .map(|again| fault = again)
                .is_some()
        });
        Culprit { fault, program }
    }
}
