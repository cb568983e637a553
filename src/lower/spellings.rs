//! Which spelling of an added op a target takes, and whether that makes sense there.

use std::sync::Arc;

use super::{Stage, Target};
use crate::error::{Result, ensure};
use crate::rewrite::PatternMatcher;
use crate::uop::{Arg, Graph, Id, Op, OpDecl};

/// The body with each declared op spelled in the target's language.
pub(super) fn translate(graph: &mut Graph, body: Id, target: &Target) -> Id {
    let has_several = |graph: &Graph, id: Id| graph.declared(id).is_some_and(|op| !op.translations.is_empty());
    let nodes = if graph.may_have(&[Op::Custom, Op::Effect]) { graph.postorder(body) } else { Vec::new() };
    let Some(oldest) = nodes.into_iter().filter(|&id| has_several(graph, id)).min() else { return body };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| match graph.declared(id).map(|op| op.in_language(target.language())) {
            Some(own) => graph.node(graph.op(id), graph.dtype(id), sources, Arg::Custom(own)),
            None => graph.with_sources(id, sources),
        },
    )
}

/// Refuses an op that the rules give and the target could not write.
pub(super) fn check(target: &Target, stage: Stage, rules: &PatternMatcher) -> Result<()> {
    rules.rules().try_for_each(|rule| {
        rule.given_ops().try_for_each(|op| check_op(target, stage, op).map_err(|error| rule.blame_op(op, error)))
    })
}

fn check_op(target: &Target, stage: Stage, op: &Arc<OpDecl>) -> Result<()> {
    let (own, language) = (op.in_language(target.language()), target.language());
    if stage == Stage::Select && op.is_generic() {
        let is_foreign = own.spelling.is_empty() && op.has_spelling();
        ensure!(!is_foreign, Unsupported, "it has no spelling on {language}");
    } else if !target.spells(op) {
        let is_foreign = !op.has_meaning() && op.has_spelling();
        ensure!(!is_foreign, Unsupported, "it has no meaning, and no spelling that {language} can use");
        return Ok(());
    }
    target.renderer().check_spelling(&own)
}

/// The words in braces, such as `0`, `r` and `1m`.
pub(super) fn holes(spelling: &str) -> impl Iterator<Item = &str> {
    let closed = spelling.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    closed.filter(|hole| !hole.is_empty() && hole.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
}

/// What holds in every language: a number names an operand, and `r` the result. Other words are the renderer's own.
pub(super) fn check_holes(op: &OpDecl, most_operands: usize) -> Result<()> {
    for hole in holes(&op.spelling) {
        let letters = hole.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let fits = match hole[..hole.len() - letters.len()].parse::<usize>() {
            Ok(position) => position < most_operands,
            Err(_) => hole != "r" || op.op() == Op::Custom,
        };
        ensure!(fits, Compile, "{}", unknown_hole(op, hole));
    }
    Ok(())
}

pub(super) fn unknown_hole(op: &OpDecl, hole: &str) -> String {
    let result = if op.op() == Op::Custom { "its result is `{r}`" } else { "it has no result" };
    format!(
        "`{{{hole}}}` stands for nothing in its spelling: its {} operands count from `{{0}}`, and {result}",
        op.arity()
    )
}
