//! The raw code in rules. A spelling or an instruction's text reaches a compiler as it is, and can do anything.

use std::sync::Arc;

use super::meanings::{self, with_parts};
use super::{PatternMatcher, Rule};
use crate::uop::text::expr::Kind;
use crate::uop::{Op, OpDecl};

/// A new `param` states its own size, and accesses are guarded by that size.
fn is_raw(op: Op) -> bool {
    matches!(op, Op::Asm | Op::Code | Op::Command(_) | Op::Param)
}

/// What a set of rules has that is code.
pub(crate) struct RawCode<'k> {
    /// Ops whose spellings are trusted wherever they are declared.
    known: &'k [Arc<OpDecl>],
}

impl<'k> RawCode<'k> {
    pub fn beside(known: &'k [Arc<OpDecl>]) -> Self {
        Self { known }
    }

    /// The declared ops whose meanings must stand in for their spellings.
    pub fn spelled_ops<C>(&self, rules: &PatternMatcher<C>) -> Vec<Arc<OpDecl>> {
        let mut ops = with_parts(rules.declared_ops().iter());
        ops.retain(|op| op.has_spelling() && !self.known.contains(op));
        ops.sort_by(|a, b| a.name.cmp(&b.name));
        ops
    }

    /// The name of an op in the rule's result that is code, and has no meaning to stand in for it.
    pub fn without_meaning(&self, rule: &Rule) -> Option<String> {
        let parts = rule.templates.iter().flat_map(|template| &template.tree);
        let mut built: Vec<Op> = parts
            .filter_map(|part| if let Kind::Op(op, _) | Kind::Operator(op) = part.kind { Some(op) } else { None })
            .collect();

        for op in with_parts(rule.given_ops()).into_iter().filter(|op| !self.known.contains(op)) {
            if !op.has_meaning() && op.has_spelling() {
                return Some(op.name.clone());
            }
            built.extend(meanings::ops(&op));
        }
        built.into_iter().find(|&op| is_raw(op)).map(|op| op.to_string())
    }
}

impl<C> PatternMatcher<C> {
    /// What lowering does instead of using the raw code in these rules, unless
    /// [code is allowed](crate::lower::Options::with_code). It is empty if they hold none.
    pub fn code_warnings(&self) -> Vec<String> {
        self.code_warnings_beside(&[])
    }

    /// The same, where the spellings of these ops are trusted.
    pub(crate) fn code_warnings_beside(&self, known: &[Arc<OpDecl>]) -> Vec<String> {
        let code = RawCode::beside(known);
        let spelled = code.spelled_ops(self).into_iter().filter(|op| op.has_meaning());
        let spelled = spelled
            .map(|op| format!("op `{}` is computed by its meaning: its spelling is code", op.name.escape_debug()));
        let left_out = self.rules().filter_map(|rule| {
            let op = code.without_meaning(rule)?;
            Some(format!("rule {rule} is left out: nothing can stand in for its `{}`", op.escape_debug()))
        });
        spelled.chain(left_out).collect()
    }
}
