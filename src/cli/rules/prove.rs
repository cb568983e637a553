//! `uopc prove`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::cli::{Context, Outcome, output};
use crate::debug::check_firings;
use crate::error::{Error, ErrorKind};
use crate::lower::render::{Kernel, Renderer};
use crate::lower::{Options, Target, decompositions, simplifier};
use crate::rewrite::{Finding, PatternMatcher, Prover, Verdict};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The rules to check [default: the built-in text rules]
    #[arg(value_name = "FILE.rules")]
    files: Vec<PathBuf>,
    /// Check the rules that this device adds to lowering, instead of the built-in ones; it can be repeated
    #[arg(long, short, value_name = "D")]
    device: Vec<String>,
    /// Check only the rule of this name
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// How long z3 may think about one rule at one choice of dtypes
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    timeout: Duration,
    /// The z3 program
    #[arg(long, value_name = "PROGRAM", default_value = "z3")]
    z3: PathBuf,
}

fn seconds(text: &str) -> Result<Duration, String> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number of seconds".into())
}

/// The renderer of a target that exists only to lack ops, so that every decomposition fires.
struct Nowhere;

impl Renderer for Nowhere {
    fn render(&self, _: &Kernel<'_>) -> crate::Result<String> {
        Err(Error::new(ErrorKind::Unsupported, "this target renders nothing"))
    }
}

struct Session<'s> {
    prover: Prover,
    only: &'s [String],
    counts: BTreeMap<Verdict, usize>,
    unseen: Vec<&'s String>,
    /// The places of the rules that have been checked, for devices share some.
    checked: BTreeSet<String>,
}

impl Session<'_> {
    /// What the prover cannot take is fired in lowerings for the targets.
    fn check<C>(
        &mut self,
        rules: &PatternMatcher<C>,
        context: &mut C,
        targets: &[Target],
        out: &mut impl Write,
    ) -> Outcome {
        let rules = rules.filter(|rule| {
            rule.is_text()
                && (self.only.is_empty() || self.only.iter().any(|name| name == rule.name()))
                && self.checked.insert(rule.to_string())
        });
        let mut report = |finding: &Finding| {
            *self.counts.entry(finding.verdict()).or_default() += 1;
            self.unseen.retain(|name| *name != finding.rule().name());
            writeln!(out, "{finding}")
        };
        let mut unchecked = Vec::new();
        for finding in self.prover.prove(&rules, context) {
            match finding.verdict() {
                Verdict::Unchecked if !targets.is_empty() => unchecked.push(finding),
                _ => report(&finding)?,
            }
        }
        check_firings(&mut unchecked, targets)?;
        unchecked.iter().try_for_each(report)?;
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let targets = args.device.iter().filter_map(|device| context.registry.target(device).transpose());
    let targets: Vec<Target> = targets.collect::<crate::Result<_>>()?;
    let (rules, out) = (super::load_for(&args.files, &targets)?, &mut context.out);
    let prover = Prover::with_z3(&args.z3).with_timeout(args.timeout);
    if !prover.has_z3() {
        output::note(format_args!(
            "warning: cannot run {}, so rules are only tested; install z3 to prove them",
            args.z3.display()
        ));
    }
    let (counts, checked) = Default::default();
    let mut session = Session { prover, only: &args.only, counts, unseen: args.only.iter().collect(), checked };
    session.check(&rules, &mut (), &[], out)?;
    for target in &targets {
        for rules in target.rules().map(|(_, rules)| rules).chain([&target.renderer().rules()]) {
            session.check(rules, &mut (), &targets, out)?;
        }
    }
    if args.files.is_empty() && args.device.is_empty() {
        session.check(&simplifier(&Options::default().with_fast_math(true))?, &mut (), &[], out)?;
        let mut target = Target::new("lacking", Nowhere).with_lacks(|op, _, _| op != crate::uop::Op::Fma);
        session.check(&decompositions()?, &mut target, &[], out)?;
        #[cfg(feature = "egraph")]
        session.check(&crate::rewrite::Search::index_rules()?, &mut (), &[], out)?;
    }
    if let Some(name) = session.unseen.first() {
        return Err(Error::new(ErrorKind::Rewrite, format!("there is no text rule `{}`", name.escape_debug())).into());
    }
    let counts: String = session.counts.iter().map(|(verdict, count)| format!(", {count} {verdict}")).collect();
    let total: usize = session.counts.values().sum();
    writeln!(out, "{total} {}{counts}", if total == 1 { "rule" } else { "rules" })?;
    Ok(if session.counts.contains_key(&Verdict::Refuted) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
