//! From a lowered kernel to source text.

mod barriers;
mod c_like;
mod dialect;
mod memory;
mod values;

pub use barriers::{LoopMode, Touch};
pub use c_like::CLike;
pub use dialect::{Dialect, Intrinsic, Prelude};

use super::Target;
use crate::error::Result;
use crate::rewrite::PatternMatcher;
use crate::uop::{Access, Graph, Id, Nest, Op, OpDecl, Step, StepKind};

/// Writes a kernel in a target's language.
pub trait Renderer: Send + Sync {
    /// A whole translation unit. Every access in the kernel is inside its buffer wherever its gate is true.
    fn render(&self, kernel: &Kernel<'_>) -> Result<String>;

    /// Whether it can write a declared op by its spelling. One that it cannot is replaced with its meaning.
    fn spells(&self, _op: &OpDecl) -> bool {
        true
    }

    /// The rules with which it selects instructions, for `uopc prove`.
    fn rules(&self) -> PatternMatcher {
        PatternMatcher::default()
    }

    /// What people are shown of a kernel that it has rendered.
    fn listing(&self, source: &str) -> Result<String> {
        Ok(source.into())
    }
}

/// A kernel at the end of lowering. It has at most one thread axis, which is its outermost loop.
#[derive(Debug)]
#[non_exhaustive]
pub struct Kernel<'a> {
    /// Owns the nodes.
    pub graph: &'a Graph,
    /// The entry point's name: letters, digits and underscores.
    pub name: &'a str,
    /// The params in the order of the arguments.
    pub params: &'a [(Id, Access)],
    /// The variables, which follow the params among the arguments.
    pub vars: &'a [Id],
    /// The items in each work group. An item axis with more points than that gives each item several.
    pub items: u64,
    /// The statement that it runs.
    pub body: Id,
    /// The steps of that statement.
    pub nest: &'a Nest,
    /// What it was lowered for.
    pub target: &'a Target,
}

impl<'a> Kernel<'a> {
    /// The same kernel with a statement that a renderer has made of its own, in a copy of its graph.
    pub fn with_body(&self, graph: &'a Graph, body: Id, nest: &'a Nest) -> Self {
        Self { graph, body, nest, ..*self }
    }

    /// The steps of the two factors, if a fold adds their product and the target can do that in one instruction.
    pub fn fused_factors(&self, fold: &Step) -> Option<&'a [u32]> {
        let (dtype, term) = (self.graph.dtype(fold.node()), &self.nest.steps()[fold.inputs()[1] as usize]);
        let is_product = term.kind() == StepKind::Compute && self.graph.op(term.node()) == Op::Mul;
        let is_sum = dtype.is_float() && self.graph.is_sum(fold.node());
        (is_product && is_sum && !self.target.lacks(Op::Fma, dtype, dtype)).then(|| term.inputs())
    }
}
