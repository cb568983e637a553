//! The subcommands for people who write rules.

mod bisect;
mod prove;
mod rewrite;
mod viz;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Context, Outcome, output};
use crate::error::Result;
use crate::frontend::files::read_text;
use crate::lower::Target;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::OpDecl;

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
    load_for(paths, &[])
}

/// The same, where they can use the ops of these targets too.
fn load_for(paths: &[PathBuf], targets: &[Target]) -> Result<PatternMatcher> {
    let mut all = PatternMatcher::default();
    for path in paths {
        let text = read_text(path)?;
        let own = targets.iter().flat_map(|target| target.ops_called_in(&text));
        let helpers = Helpers::new().with_ops(own.chain(all.declared_ops().iter().cloned()));
        all = all + PatternMatcher::parse_with(&path.to_string_lossy(), &text, helpers)?;
    }
    all.lint()?.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    Ok(all)
}

/// The rules of a file, with a warning for each piece of its code that lowering will not use.
pub(super) fn load_for_lowering(path: &Path, targets: &[Target], is_trusted: bool) -> Result<PatternMatcher> {
    let rules = load_for(&[path.into()], targets)?;
    let own: Vec<_> = targets.iter().flat_map(Target::declared_ops).collect();
    for warning in rules.code_warnings_beside(&own).iter().filter(|_| !is_trusted) {
        output::note(format_args!("warning: {}: {warning}, which needs --trusted", path.display()));
    }
    for language in targets.iter().map(Target::language).filter(|_| is_trusted) {
        let is_foreign = |op: &&Arc<OpDecl>| op.has_spelling() && op.in_language(language).spelling.is_empty();
        for op in rules.declared_ops().iter().filter(is_foreign).filter(|op| op.has_meaning()) {
            let name = op.name.escape_debug();
            output::note(format_args!(
                "note: op `{name}` has no spelling on {language}, and is computed by its meaning"
            ));
        }
    }
    Ok(rules)
}
