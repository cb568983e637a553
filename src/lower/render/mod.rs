//! From a lowered kernel to source text.

mod accesses;
mod c_like;
mod dialect;
mod layout;
mod products;
mod select;
mod selector;
mod spelling;
mod values;
mod warps;

pub use accesses::Accesses;
pub use c_like::CLike;
pub use dialect::{Dialect, Intrinsic, Prelude};
pub use products::{Fragment, MatrixInstruction, Product};
pub use selector::Selector;

use hashbrown::HashMap;

use super::analysis::number;
use super::{Selection, Target, spellings};
use crate::error::Result;
use crate::rewrite::PatternMatcher;
use crate::uop::{Access, Bounds, Graph, Id, LaunchNeeds, Nest, Op, OpDecl};

/// Writes a kernel in a target's language.
pub trait Renderer: Send + Sync {
    /// Rewrites a kernel's ops into the instructions that [`Renderer::render`] writes. The result must mean the same.
    ///
    /// One that wraps another renderer passes this on, so that the `select` stage shows what is rendered.
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        selection.is_skipped = true;
        Ok(())
    }

    /// A whole translation unit. Every access in the kernel is inside its buffer wherever its gate is true.
    fn render(&self, kernel: &Kernel<'_>) -> Result<String>;

    /// The same, for a renderer that has more to tell the driver than selection has.
    fn render_with_needs(&self, kernel: &Kernel<'_>, _needs: &mut LaunchNeeds) -> Result<String> {
        self.render(kernel)
    }

    /// Whether it can write a declared op by its spelling. One that it cannot is replaced with its meaning.
    fn spells(&self, _op: &OpDecl) -> bool {
        true
    }

    /// Fails, with the cause, if the spelling of an op that a user's rule gives cannot be filled in. The caller adds
    /// the names of the op and the rule.
    fn check_spelling(&self, op: &OpDecl) -> Result<()> {
        // In assembly the operand after the last source is the result too.
        spellings::check_holes(op, op.arity() + usize::from(!op.is_generic()))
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
    pub(super) is_selected: bool,
    pub(super) counts: &'a HashMap<u32, Bounds>,
}

impl<'a> Kernel<'a> {
    /// What `print` makes of the kernel once `renderer` has selected its instructions. That is left to do only if the
    /// target's renderer wraps it and does not select.
    pub fn selected_by(
        &self,
        renderer: &dyn Renderer,
        print: impl FnOnce(&Kernel<'_>) -> Result<String>,
    ) -> Result<String> {
        if self.is_selected {
            return print(self);
        }
        let (mut graph, mut observer) = (self.graph.clone(), ());
        let mut selection = Selection::new(&mut graph, self.body, self.params, self.items, self.target, &mut observer);
        renderer.select(&mut selection)?;
        let body = selection.body;
        print(&Kernel { graph: &graph, body, nest: &Nest::new(&graph, body)?, is_selected: true, ..*self })
    }

    /// What the count of a range lies within. The graph no longer knows that once the count is instructions.
    pub fn points(&self, range: Id) -> Bounds {
        let own = || self.graph.bounds(self.graph.sources(range)[0]);
        let is_constant = self.graph.op(self.graph.sources(range)[0]) == Op::Const;
        self.counts.get(&number(self.graph, range)).copied().filter(|_| !is_constant).unwrap_or_else(own)
    }

    /// The node that stands for a reduction's accumulator, after [`Selection::expose_folds`].
    pub fn total(&self, reduce: Id) -> Option<Id> {
        let term = self.graph.sources(reduce)[0];
        self.graph.sources(term).get(1).copied().filter(|_| self.graph.name(term) == Some("fold"))
    }
}
