//! A rule at one choice of dtypes: its pattern and its result as nodes.

use std::sync::Arc;

use super::Rule;
use super::guard::{Binary, Class, Facts, Query, Term, Unary};
use super::template::{Bindings, Decline, Hole, Template};
use crate::error::Result;
use crate::uop::text::source::Parsed;
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Sources, VarDecl};

/// A pattern as a node, with a variable for each of its leaves.
pub(super) struct Instance<'r> {
    pub rule: &'r Rule,
    /// The position of its result among those of the rule.
    pub case: usize,
    pub graph: Graph,
    pub root: Id,
    pub leaves: Vec<Leaf>,
    /// The node of each name.
    pub nodes: Vec<Option<Id>>,
    /// The nodes of each `name...`.
    pub lists: Vec<Sources>,
    /// Its params, by slot.
    pub params: Vec<Id>,
    /// The node of each `eval(..)` in a term that is well typed here.
    pub evaluated: Vec<(&'r Template, Id)>,
    /// The variables that stand for `const(..)` in the result.
    pub computed: Vec<(&'r Term, Id)>,
    /// The lane counts that were chosen where the rule leaves them open.
    pub open_lanes: Vec<u16>,
    /// Whether it is only one of the shapes that its chains can have, so that a proof of it would say too little.
    pub is_example: bool,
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
    pub fn new(rule: &'r Rule, case: usize) -> Self {
        let (leaves, params, evaluated, computed, open_lanes, is_example, meanings) = Default::default();
        let (graph, root) = (Graph::new(), Id::from_index(0));
        let (nodes, lists) = (vec![None; rule.names.len()], vec![Sources::new(); rule.names.len()]);
        Self {
            rule,
            case,
            graph,
            root,
            leaves,
            nodes,
            lists,
            params,
            evaluated,
            computed,
            open_lanes,
            is_example,
            meanings,
        }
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

    /// The rule's result over the same variables; `None` where Rust gives it, or it depends on more than their values.
    pub fn result(&mut self) -> Parsed<Option<Id>> {
        let (rule, dtype) = (self.rule, self.graph.dtype(self.root));
        let Some(template) = rule.templates.get(self.case) else { return Ok(None) };
        for term in rule.terms() {
            if let Term::Eval(template) = term
                && let Ok(Ok(node)) = template.build(self, None)
            {
                self.evaluated.push((template, node));
            }
        }
        let is_structural = template.holes.iter().any(|hole| matches!(hole, Hole::Nth(..) | Hole::Substitute));
        let result = template.build(self, Some(dtype))?.ok().filter(|_| !is_structural);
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

    fn rest(&self, slot: usize) -> Sources {
        self.lists[slot].clone()
    }
}

impl<'r> Bindings<'r> for Instance<'r> {
    fn graph_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }

    fn constant(&mut self, term: &'r Term, dtype: DType) -> Result<Id, Decline> {
        let decl = VarDecl::new(format!("const {}", self.computed.len()), None);
        let var = self.graph.try_node(Op::Var, dtype, &[], Arg::Var(Arc::new(decl))).map_err(|_| Decline::NoValue)?;
        self.computed.push((term, var));
        Ok(var)
    }

    fn folded(&mut self, node: Id) -> Option<Id> {
        Some(node)
    }
}

impl Term {
    /// Whether dtypes alone decide it.
    pub(super) fn is_static(&self) -> bool {
        self.parts().into_iter().all(|part| match part {
            Self::Value(_) | Self::Predicate(..) | Self::Eval(_) => false,
            Self::Multiple(..) | Self::OneUse(_) | Self::DependsOnAny(..) => false,
            Self::Query(query, _) => {
                matches!(
                    query,
                    Query::Lowest | Query::Highest | Query::Bits | Query::Lanes | Query::Dtype | Query::Lossless
                )
            }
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
        let is_float =
            |term: &Term| matches!(*term, Self::Value(slot) if instance.graph.dtype(instance.node(slot)).is_float());
        match self {
            Self::Unary(op, term) if !matches!(op, Unary::Neg | Unary::Abs) && is_float(term) => false,
            _ if self.is_static() => self.evaluate(instance).is_some(),
            Self::Query(Query::FirstLane, _) => true,
            Self::Query(Query::FloatMin | Query::FloatMax, [slot, _]) => {
                instance.graph.dtype(instance.node(*slot)).is_float()
            }
            Self::Multiple(slot, _) => instance.graph.dtype(instance.node(*slot)).is_int(),
            Self::Query(..) => self.evaluate(instance).is_some(),
            Self::Unary(_, term) => term.may_have_value(instance),
            Self::Binary(Binary::Both | Binary::Either, _) => true,
            Self::Binary(_, terms) => terms.iter().all(|term| term.may_have_value(instance)),
            _ => true,
        }
    }
}
