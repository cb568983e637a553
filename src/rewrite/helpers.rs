//! Rust functions and declared ops for text rules to call.

use std::sync::Arc;

use super::Match;
use crate::uop::{Graph, Id, OpDecl};

type Function<C> = Arc<dyn Fn(&mut Match<C>, &[Id]) -> Option<Id> + Send + Sync>;
type Predicate<C> = Arc<dyn Fn(&Graph, &C, &[Id]) -> bool + Send + Sync>;

/// What a `.rules` text can call beside the built-in ops; see [`super::PatternMatcher::parse_with`].
///
/// ```
/// use uopc::rewrite::{Helpers, PatternMatcher};
/// use uopc::uop::{Graph, Op};
///
/// let helpers = Helpers::new()
///     .with_function("twice", |found, nodes| Some(found.graph.apply_int(Op::Shl, nodes[0], 1)))
///     .with_predicate("wanted", |_, &shifts: &bool, _| shifts);
/// let rules = PatternMatcher::parse_with("example", "rule shift: x + x => twice(x) if wanted()", helpers)?;
/// let (mut graph, root) = Graph::parse("example", "var a: u8 \n a + a")?;
/// let result = rules.bottom_up(&mut graph, root, &mut true, &mut ())?;
/// assert_eq!(graph.brief(result).to_string(), "a << 1");
/// # Ok::<(), uopc::Error>(())
/// ```
pub struct Helpers<C = ()> {
    pub(super) functions: Vec<(String, Function<C>)>,
    pub(super) predicates: Vec<(String, Predicate<C>)>,
    pub(super) ops: Vec<Arc<OpDecl>>,
}

impl<C> Helpers<C> {
    /// None yet.
    pub fn new() -> Self {
        Self { functions: Vec::new(), predicates: Vec::new(), ops: Vec::new() }
    }

    /// Adds a function for results, which gets the nodes of its arguments. Where it gives `None`, the rule does not fire.
    #[must_use]
    pub fn with_function(
        mut self,
        name: &str,
        function: impl Fn(&mut Match<C>, &[Id]) -> Option<Id> + Send + Sync + 'static,
    ) -> Self {
        self.functions.push((name.into(), Arc::new(function)));
        self
    }

    /// Adds a function for guards, which gets the context and the nodes of its arguments.
    #[must_use]
    pub fn with_predicate(
        mut self,
        name: &str,
        predicate: impl Fn(&Graph, &C, &[Id]) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicates.push((name.into(), Arc::new(predicate)));
        self
    }

    /// Adds ops that are declared elsewhere: in Rust, or in another file.
    #[must_use]
    pub fn with_ops(mut self, ops: impl IntoIterator<Item = Arc<OpDecl>>) -> Self {
        self.ops.extend(ops);
        self
    }
}

impl<C> Default for Helpers<C> {
    fn default() -> Self {
        Self::new()
    }
}

impl<C> Clone for Helpers<C> {
    fn clone(&self) -> Self {
        Self { functions: self.functions.clone(), predicates: self.predicates.clone(), ops: self.ops.clone() }
    }
}
