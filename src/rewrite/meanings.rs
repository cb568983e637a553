//! What the meaning of a declared op is made of, before any use has given it dtypes.

use std::sync::Arc;

use super::Rule;
use super::template::Hole;
use crate::error::Error;
use crate::uop::text::lexer::{Lexer, Token};
use crate::uop::text::source::Source;
use crate::uop::{DType, Op, OpDecl};

/// The ops, and all that their meanings are stated in.
pub(super) fn with_parts<'d>(ops: impl Iterator<Item = &'d Arc<OpDecl>>) -> Vec<Arc<OpDecl>> {
    let (mut pending, mut all): (Vec<&Arc<OpDecl>>, Vec<Arc<OpDecl>>) = (ops.collect(), Vec::new());
    while let Some(op) = pending.pop() {
        if all.contains(op) {
            continue;
        }
        all.push(op.clone());
        pending.extend(op.generic.iter().flat_map(|generic| &generic.calls).map(|(_, called)| called));
        if let Some(meaning) = &op.meaning {
            pending.extend(meaning.graph.postorder(meaning.result).iter().filter_map(|&id| meaning.graph.declared(id)));
        }
    }
    all
}

impl Rule {
    /// The declared ops that its result names.
    pub(crate) fn given_ops(&self) -> impl Iterator<Item = &Arc<OpDecl>> {
        let holes = self.templates.iter().flat_map(|template| &template.holes);
        holes.filter_map(|hole| if let Hole::Op(op) = hole { Some(op) } else { None })
    }

    /// An error about an op that it gives, with both names.
    pub(crate) fn blame_op(&self, op: &OpDecl, error: Error) -> Error {
        error.context(format!("op `{}`, which rule {} gives", op.name.escape_debug(), self.name)).at(self.place())
    }
}

/// Each token in the declaration of an instruction, with the text of the next.
fn tokens(decl: &OpDecl) -> impl Iterator<Item = (Token, &str, &str)> {
    let first = decl.generic.as_ref().and_then(|generic| Lexer::new(Source { name: "", text: &generic.text }).ok());
    let lexers = std::iter::successors(first, |lexer| lexer.peek().ok().filter(|next| next.token != Token::End));
    lexers.map(|lexer| (lexer.token, lexer.text, lexer.peek().map_or("", |next| next.text)))
}

/// The ops that its own meaning may build. Of an instruction's, those that are written as operators are left out.
pub(super) fn ops(decl: &OpDecl) -> Vec<Op> {
    if let Some(meaning) = &decl.meaning {
        return meaning.graph.postorder(meaning.result).iter().map(|&id| meaning.graph.op(id)).collect();
    }
    let op = |token| match token {
        (Token::Word, word, "(" | "<") => Op::from_name(word),
        (Token::Number, _, "..") => Some(Op::Pick),
        _ => None,
    };
    tokens(decl).filter_map(op).collect()
}

/// The dtypes that the declaration of an instruction names.
pub(super) fn dtypes(decl: &OpDecl) -> impl Iterator<Item = DType> {
    tokens(decl).filter(|token| token.0 == Token::Word).filter_map(|(_, word, _)| word.parse().ok())
}
