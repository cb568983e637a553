//! Graphs and rules, for people who write rules.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use uopc::frontend::Capture;
use uopc::lower::{self, Stage, Target};
use uopc::rewrite::{Checker, Helpers, Observer, PatternMatcher, Prover};
use uopc::uop::{self, Id, Program};
use uopc::{Error, ErrorKind, Explanation, Registry};

use crate::errors::Outcome;
use crate::interrupt::interruptibly;
use crate::settings::options;

/// A text, after the name that errors call it by.
type Source = (String, String);

#[pyclass(frozen)]
pub struct Graph {
    graph: uop::Graph,
    root: Id,
    /// What it was read from, if it is a program as given, so that errors can point there.
    source: Option<Source>,
}

/// Several texts as one set, of which a later one can use the ops that an earlier one declares.
fn parse_rules(sources: &[Source], target: Option<&Target>) -> uopc::Result<PatternMatcher> {
    sources.iter().try_fold(PatternMatcher::default(), |all, (name, text)| {
        let ops = target.iter().flat_map(|target| target.ops_called_in(text)).chain(all.declared_ops().iter().cloned());
        let more = PatternMatcher::parse_with(name, text, Helpers::new().with_ops(ops))?;
        Ok(all + more)
    })
}

/// How to lower: a device, options by name, and rules with their stages.
#[derive(FromPyObject)]
struct Lowering(String, BTreeMap<String, u64>, Vec<(String, Source)>);

impl Lowering {
    fn open(self) -> uopc::Result<(Target, lower::Options)> {
        let Self(device, given, rules) = self;
        let lowers_nothing = || Error::new(ErrorKind::Unsupported, format!("device {device} runs kernels as they are"));
        let (target, options) = (Registry::new().target(&device)?.ok_or_else(lowers_nothing)?, options(given)?);
        let mut lower = options.lower.with_code(options.allow_code);
        for (stage, source) in rules {
            lower = lower.with_rules(stage.parse()?, parse_rules(&[source], Some(&target))?);
        }
        Ok((target, lower))
    }
}

impl Graph {
    fn lowered<T: Send + 'static>(
        &self,
        py: Python<'_>,
        lowering: Lowering,
        work: impl FnOnce(&Program, &Target, &lower::Options) -> uopc::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let (name, text) = self.source.clone().unwrap_or_else(|| ("graph".into(), self.text()));
        interruptibly(py, move || {
            let (target, options) = lowering.open()?;
            work(Capture::parse_any(PathBuf::from(name), &text)?.program(), &target, &options)
        })
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new(py: Python<'_>, source: Source) -> Outcome<Self> {
        interruptibly(py, move || {
            let (graph, root) = Capture::parse_graph(&source.0, &source.1)?;
            Ok(Self { graph, root, source: Some(source) })
        })
    }

    fn text(&self) -> String {
        self.graph.display(self.root).to_string()
    }

    fn dot(&self) -> String {
        uopc::debug::dot(&self.graph, self.root)
    }

    fn page(&self) -> Outcome<String> {
        Ok(uopc::debug::graph_page(&self.graph, self.root)?)
    }

    fn rewrite(
        &self,
        py: Python<'_>,
        rules: Vec<Source>,
        simplify: bool,
        fast_math: bool,
        check: bool,
    ) -> Outcome<Self> {
        let mut graph = uop::Graph::new();
        let root = graph.import(&self.graph, self.root);
        interruptibly(py, move || {
            let mut rules = parse_rules(&rules, None)?;
            if simplify {
                rules = rules + lower::simplifier(&lower::Options::default().with_fast_math(fast_math))?;
            }
            let observer: &mut dyn Observer = if check { &mut Checker::new() } else { &mut () };
            let root = rules.bottom_up(&mut graph, root, &mut (), observer)?;
            Ok(Self { graph, root, source: None })
        })
    }

    fn lower(&self, py: Python<'_>, lowering: Lowering, stage: &str) -> Outcome<Self> {
        let stage: Stage = stage.parse()?;
        let (graph, root) = self
            .lowered(py, lowering, move |program, target, options| lower::lower_to(program, target, options, stage))?
            .into_parts();
        Ok(Self { graph, root, source: None })
    }

    fn listing(&self, py: Python<'_>, lowering: Lowering) -> Outcome<String> {
        self.lowered(py, lowering, |program, target, options| lower::listing(program, target, options, Stage::Source))
    }

    fn explain(&self, py: Python<'_>, lowering: Lowering) -> Outcome<String> {
        self.lowered(py, lowering, |program, target, options| {
            Ok(Explanation::new(program, target, options)?.to_string())
        })
    }
}

#[pyfunction]
pub fn read_text(path: PathBuf) -> Outcome<String> {
    Ok(uopc::frontend::read_text(&path)?)
}

/// For each rule its name, its verdict, the report, and any counterexample.
#[pyfunction]
#[allow(clippy::type_complexity)]
pub fn prove(
    py: Python<'_>,
    rules: Vec<Source>,
    timeout: Duration,
) -> Outcome<Vec<(String, String, String, Option<String>)>> {
    interruptibly(py, move || {
        let (rules, mut prover, context) = (parse_rules(&rules, None)?, Prover::new().with_timeout(timeout), &mut ());
        let findings = prover.prove(&rules, context).map(|finding| {
            let counterexample = finding.counterexample().map(String::from);
            (finding.rule().name().into(), finding.verdict().to_string(), finding.to_string(), counterexample)
        });
        Ok(findings.collect())
    })
}
