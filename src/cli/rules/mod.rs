//! The subcommands for people who write rules.

mod bisect;
mod prove;
mod rewrite;
mod viz;

use std::path::{Path, PathBuf};

use super::{Context, Outcome, output};
use crate::error::Result;
use crate::frontend::files::read_text;
use crate::rewrite::{Helpers, PatternMatcher};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Apply rules, or the built-in simplifier, to a program, a kernel or an expression
    Rewrite(rewrite::Args),
    /// Prove, test or refute rules
    Prove(prove::Args),
    /// Find the first stage and rule that changes a result, and shrink the program that shows it
    Bisect(bisect::Args),
    /// Write a page that steps through the stages and firings of lowering, or a graph as DOT
    Viz(viz::Args),
}

pub(super) fn run(command: Command, context: &mut Context) -> Outcome {
    match command {
        Command::Rewrite(args) => rewrite::run(args, context),
        Command::Prove(args) => prove::run(args, context),
        Command::Bisect(args) => bisect::run(args, context),
        Command::Viz(args) => viz::run(args, context),
    }
}

/// The rules of several files as one set, of which a later file can use the ops that an earlier one declares.
fn load(paths: &[PathBuf]) -> Result<PatternMatcher> {
    let mut all = PatternMatcher::default();
    for path in paths {
        let helpers = Helpers::new().with_ops(all.declared_ops().iter().cloned());
        all = all + PatternMatcher::parse_with(&path.to_string_lossy(), &read_text(path)?, helpers)?;
    }
    all.lint()?.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    Ok(all)
}

/// The rules of a file, with a warning for each piece of its code that lowering will not use.
pub(super) fn load_for_lowering(path: &Path, is_trusted: bool) -> Result<PatternMatcher> {
    let rules = load(&[path.into()])?;
    for warning in rules.code_warnings().iter().filter(|_| !is_trusted) {
        output::note(format_args!("warning: {}: {warning}, which needs --trusted", path.display()));
    }
    Ok(rules)
}
