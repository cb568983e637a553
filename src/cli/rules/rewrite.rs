//! `uopc rewrite`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::cli::watch::{WatchArgs, comment};
use crate::cli::{Context, Outcome};
use crate::error::Result;
use crate::frontend::Capture;
use crate::frontend::files::read_text;
use crate::lower::{Options, simplifier};
use crate::rewrite::{Checker, Observer, PatternMatcher, Rule};
use crate::uop::{Graph, Id};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A .uop file with a program, a kernel or an expression, or a capture
    file: PathBuf,
    /// Apply these rules instead of the built-in simplifier
    #[arg(long, value_name = "FILE.rules")]
    rules: Vec<PathBuf>,
    /// Apply the built-in simplifier too, after the given rules
    #[arg(long)]
    simplify: bool,
    /// Add the built-in rules that are wrong for NaN, infinities and signed zeros
    #[arg(long)]
    fast_math: bool,
    /// The order in which nodes are tried
    #[arg(long, value_enum, default_value = "bottom-up")]
    order: Order,
    #[command(flatten)]
    watch: WatchArgs,
    /// Compare each firing with the evaluator, and fail at the first that changes a result
    #[arg(long)]
    check: bool,
    #[cfg(feature = "egraph")]
    #[command(flatten)]
    search: search::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    BottomUp,
    TopDown,
    SinglePass,
}

fn read(path: &Path) -> Result<(Graph, Id)> {
    Capture::parse_graph(&path.to_string_lossy(), &read_text(path)?)
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let own = super::load(&args.rules)?;
    let mut greedy = own.clone();
    if args.rules.is_empty() || args.simplify || args.fast_math {
        greedy = greedy + simplifier(&Options::default().with_fast_math(args.fast_math))?;
    }
    #[cfg(feature = "egraph")]
    let all = args.search.rules(&greedy, args.rules.is_empty() || args.simplify)?;
    #[cfg(not(feature = "egraph"))]
    let all = greedy.clone();
    args.watch.disable.iter().try_for_each(|name| all.rule(name).map(drop))?;
    let enabled =
        |rules: &PatternMatcher| rules.filter(|rule| args.watch.disable.iter().all(|name| name != rule.name()));
    let (own, greedy) = (enabled(&own), enabled(&greedy));
    let (mut graph, mut root) = read(&args.file)?;
    let out = &mut BufWriter::new(&mut context.out);
    #[cfg(feature = "egraph")]
    if args.search.is_asked() {
        if let Some(other) = &args.search.equals {
            return args.search.explain(&enabled(&all), &mut graph, root, other, out);
        }
        // Rules for a search may undo one another, so only the built-in ones also run greedily.
        if args.rules.is_empty() {
            root = rewrite(&args, (&own, &greedy), &mut graph, root, out)?;
        }
        root = args.search.improve(&enabled(&all), &mut graph, root, args.watch.trace, out)?;
        return print(&graph, root, out);
    }
    root = rewrite(&args, (&own, &greedy), &mut graph, root, out)?;
    print(&graph, root, out)
}

fn print(graph: &Graph, root: Id, out: &mut impl Write) -> Outcome {
    write!(out, "{}", graph.display(root))?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn rewrite(
    args: &Args,
    (own, rules): (&PatternMatcher, &PatternMatcher),
    graph: &mut Graph,
    root: Id,
    out: &mut impl Write,
) -> Result<Id, crate::cli::Failure> {
    let driver = match args.order {
        Order::BottomUp => PatternMatcher::bottom_up,
        Order::TopDown => PatternMatcher::top_down,
        Order::SinglePass => PatternMatcher::single_pass,
    };
    let mut checker = args.check.then(Checker::new);
    // `--why` says more than the warning would.
    let own: Vec<&Rule> = own.rules().filter(|_| args.watch.why.is_none()).collect();
    let result = WatchArgs { disable: Vec::new(), ..args.watch.clone() }.watch(&own, out, |observer| {
        let checker = checker.as_mut().map(|checker| checker as &mut dyn Observer);
        let mut observers: Vec<&mut dyn Observer> = vec![observer];
        observers.extend(checker);
        driver(rules, graph, root, &mut (), &mut observers)
    })?;
    checker.map_or(Ok(()), |checker| comment(out, &checker))?;
    Ok(result)
}

#[cfg(feature = "egraph")]
mod search {
    use super::*;
    use crate::cli::Failure;
    use crate::rewrite::Search;

    #[derive(clap::Args)]
    #[group(id = "search")]
    pub(super) struct Args {
        /// Search for the cheapest form with an e-graph; --trace then explains an expression's steps
        #[arg(long)]
        egraph: bool,
        /// Explain why the expression equals the one in this file; the status is 1 if no reason is found
        #[arg(long, value_name = "FILE")]
        pub equals: Option<PathBuf>,
        /// The most terms in the e-graph of one expression
        #[arg(long, value_name = "N", default_value = "2000")]
        terms: usize,
        /// The most rounds of the search
        #[arg(long, value_name = "N", default_value = "8")]
        rounds: usize,
    }

    impl Args {
        pub fn is_asked(&self) -> bool {
            self.egraph || self.equals.is_some()
        }

        pub fn rules(&self, greedy: &PatternMatcher, with_built_in: bool) -> Result<PatternMatcher> {
            Ok(if self.is_asked() && with_built_in { greedy + &Search::index_rules()? } else { greedy.clone() })
        }

        fn search(&self, rules: &PatternMatcher) -> Search {
            Search::new(rules).with_budget(self.terms, self.rounds)
        }

        pub fn improve(
            &self,
            rules: &PatternMatcher,
            graph: &mut Graph,
            root: Id,
            explains: bool,
            out: &mut impl Write,
        ) -> Result<Id, Failure> {
            let search = self.search(rules);
            let (best, stop) = search.improve(graph, root)?;
            if explains
                && best != root
                && let Ok(steps) = search.explain(graph, root, best)?
            {
                comment(out, &steps)?;
            }
            writeln!(out, "# cost {} to {}; {stop}", Search::cost(graph, root), Search::cost(graph, best))?;
            Ok(best)
        }

        pub fn explain(
            &self,
            rules: &PatternMatcher,
            graph: &mut Graph,
            root: Id,
            other: &Path,
            out: &mut impl Write,
        ) -> Outcome {
            let (other_graph, other_root) = read(other)?;
            let other = graph.import(&other_graph, other_root);
            let found = self.search(rules).explain(graph, root, other)?;
            match &found {
                Ok(steps) => write!(out, "{steps}")?,
                Err(stop) => writeln!(out, "not shown to be equal: {stop}")?,
            }
            out.flush()?;
            Ok(if found.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}
