//! A rule at one choice of dtypes: its pattern and its result as nodes.

use std::sync::Arc;

use super::Rule;
use super::guard::{Binary, Class, Facts, Query, Term};
use super::template::Bindings;
use crate::error::Result;
use crate::uop::text::source::Parsed;
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, VarDecl};

/// A pattern as a node, with a variable for each of its leaves.
pub(super) struct Instance<'r> {
    pub rule: &'r Rule,
    pub graph: Graph,
    pub root: Id,
    pub leaves: Vec<Leaf>,
    /// The node of each name.
    pub nodes: Vec<Option<Id>>,
    /// The variables that stand for `const(..)` in the result.
    pub computed: Vec<(&'r Term, Id)>,
    /// The lane counts that were chosen where the rule leaves them open.
    pub open_lanes: Vec<u16>,
    /// What each instruction stands for.
    pub meanings: IdMap<Id>,
}

#[derive(Clone, Copy)]
pub(super) struct Leaf {
    pub var: Id,
    /// Whether the pattern matches only a constant here.
    pub is_const: bool,
}

impl<'r> Instance<'r> {
    /// No nodes yet.
    pub fn new(rule: &'r Rule) -> Self {
        let (leaves, computed, open_lanes, meanings) = Default::default();
        let (graph, nodes) = (Graph::new(), vec![None; rule.names.len()]);
        Self { rule, graph, root: Id::from_index(0), leaves, nodes, computed, open_lanes, meanings }
    }

    /// Builds the meanings of all instructions so far. That fails where one is not defined on their dtypes.
    pub fn expand(&mut self) -> Result<()> {
        let mut next = 0;
        while next < self.graph.len() {
            let id = Id::from_index(next);
            if self.graph.generic(id).is_some() && !self.meanings.contains_key(&id) {
                self.meanings.insert(id, self.graph.meaning(id)?);
            }
            next += 1;
        }
        Ok(())
    }

    /// The rule's result over the same variables; `None` where Rust gives it.
    pub fn result(&mut self) -> Parsed<Option<Id>> {
        let (Some(template), dtype) = (&self.rule.template, self.graph.dtype(self.root)) else { return Ok(None) };
        let result = template.build(self, dtype)?;
        self.expand().map_err(|error| template.span().blame(error))?;
        match result.map(|id| self.graph.dtype(id)) {
            Some(found) if found != dtype => {
                Err(template.span().fault(format!("the result is {found}, and the pattern {dtype}")))
            }
            _ => Ok(result),
        }
    }

    /// The dtypes of its leaves, for messages.
    pub fn typing(&self) -> String {
        let show = |leaf: &Leaf| format!("{}: {}", self.graph.brief(leaf.var), self.graph.dtype(leaf.var));
        self.leaves.iter().map(show).collect::<Vec<_>>().join(", ")
    }
}

impl Facts for Instance<'_> {
    fn graph(&self) -> &Graph {
        &self.graph
    }

    fn node(&self, slot: usize) -> Id {
        self.nodes[slot].unwrap_or(self.root)
    }

    fn predicate(&self, _: usize, _: &[usize]) -> Option<bool> {
        None
    }
}

impl<'r> Bindings<'r> for Instance<'r> {
    fn graph(&mut self) -> &mut Graph {
        &mut self.graph
    }

    fn node(&self, slot: usize) -> Id {
        Facts::node(self, slot)
    }

    fn rest(&self, _: usize) -> &[Id] {
        &[]
    }

    fn constant(&mut self, term: &'r Term, dtype: DType) -> Option<Id> {
        let decl = VarDecl::new(format!("const {}", self.computed.len()), None);
        let var = self.graph.try_node(Op::Var, dtype, &[], Arg::Var(Arc::new(decl))).ok()?;
        self.computed.push((term, var));
        Some(var)
    }

    fn call(&mut self, _: usize, _: &[Id]) -> Option<Id> {
        None
    }
}

impl Term {
    /// Itself and every term inside it.
    pub(super) fn parts(&self) -> Vec<&Term> {
        let inner: &[Term] = match self {
            Self::Unary(_, term) => std::slice::from_ref(term),
            Self::Binary(_, terms) => &terms[..],
            _ => &[],
        };
        [self].into_iter().chain(inner.iter().flat_map(Term::parts)).collect()
    }

    /// Whether dtypes alone decide it.
    pub(super) fn is_static(&self) -> bool {
        self.parts().into_iter().all(|part| match part {
            Self::Value(_) | Self::Predicate(..) => false,
            Self::Query(query, _) => !matches!(query, Query::Min | Query::Max | Query::Same | Query::Depends),
            Self::Is(_, classes) => !classes.iter().any(|class| matches!(class, Class::Op(_))),
            _ => true,
        })
    }

    pub(super) fn may_hold(&self, instance: &Instance) -> bool {
        match self {
            Self::Binary(Binary::Both, terms) => terms.iter().all(|term| term.may_hold(instance)),
            Self::Binary(Binary::Either, terms) => terms.iter().any(|term| term.may_hold(instance)),
            _ if self.is_static() => self.holds(instance),
            _ => self.may_have_value(instance),
        }
    }

    fn may_have_value(&self, instance: &Instance) -> bool {
        match self {
            Self::Query(..) => self.evaluate(instance).is_some(),
            Self::Unary(_, term) => term.may_have_value(instance),
            Self::Binary(Binary::Both | Binary::Either, _) => true,
            Self::Binary(_, terms) => terms.iter().all(|term| term.may_have_value(instance)),
            _ => true,
        }
    }
}
