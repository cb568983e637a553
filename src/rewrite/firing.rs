//! One rule at one node: the bound names, the guard and the result.

use std::cell::Cell;

use super::Observer;
use super::guard::{Facts, Term};
use super::matcher::Entry;
use super::pattern::Slot;
use super::template::{self, Bindings};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{DType, Graph, Id, Sources};

/// What a rule's closure gets: the graph, the context, and the nodes that its pattern has bound.
pub struct Match<'a, C = ()> {
    /// The graph that is being rewritten.
    pub graph: &'a mut Graph,
    /// What the caller of the driver passed in.
    pub context: &'a mut C,
    root: Id,
    entry: &'a Entry<C>,
    slots: &'a [Slot],
    registers: &'a [Id],
    /// A name that the closure asked for in vain.
    unbound: Cell<Option<String>>,
}

impl<'a, C> Match<'a, C> {
    pub(super) fn new(
        graph: &'a mut Graph,
        context: &'a mut C,
        root: Id,
        entry: &'a Entry<C>,
        slots: &'a [Slot],
        registers: &'a [Id],
    ) -> Self {
        Self { graph, context, root, entry, slots, registers, unbound: Cell::new(None) }
    }

    /// Runs Rust code that takes another context, on the same match.
    pub(super) fn lend<D>(
        &mut self,
        entry: &Entry<D>,
        context: &mut D,
        code: impl FnOnce(&mut Match<D>) -> Option<Id>,
    ) -> Option<Id> {
        code(&mut Match::new(self.graph, context, self.root, entry, self.slots, self.registers))
    }

    /// The node that the whole pattern has matched.
    pub fn root(&self) -> Id {
        self.root
    }

    /// The node of a name. Asking for one that the pattern has not bound ends the rewrite with an error.
    pub fn get(&self, name: &str) -> Id {
        self.find(name).unwrap_or_else(|| {
            self.unbound.set(Some(name.into()));
            self.root
        })
    }

    /// The node of a name that only some alternatives of the pattern bind.
    pub fn find(&self, name: &str) -> Option<Id> {
        if let Slot::Node(register) = self.slot(name) { Some(self.registers[usize::from(register)]) } else { None }
    }

    /// The nodes of `name...`.
    pub fn all(&self, name: &str) -> Sources {
        if !matches!(self.slot(name), Slot::Rest(..)) {
            self.unbound.set(Some(format!("{name}...")));
        }
        self.nodes(self.slot(name)).into()
    }

    fn slot(&self, name: &str) -> Slot {
        self.entry.rule.names.iter().position(|known| **known == *name).map_or(Slot::Unbound, |slot| self.slots[slot])
    }

    fn nodes(&self, slot: Slot) -> &[Id] {
        match slot {
            Slot::Rest(user, first) => &self.graph.sources(self.registers[usize::from(user)])[usize::from(first)..],
            _ => &[],
        }
    }

    /// The new node, if the guard holds and the rule gives one.
    #[inline]
    pub(super) fn fire(&mut self, observer: &mut dyn Observer) -> Result<Option<Id>> {
        let rule = &self.entry.rule;
        if rule.guard.iter().all(|condition| condition.term.holds(self)) && observer.allows(rule) {
            self.result()
        } else {
            Ok(None)
        }
    }

    fn result(&mut self) -> Result<Option<Id>> {
        let (entry, root, dtype) = (self.entry, self.root, self.graph.dtype(self.root));
        let mut misfit = None;
        let built = match (&entry.rule.template, &entry.closure) {
            (Some(template), _) => template.build(self, dtype).map_err(|fault| {
                misfit = Some(entry.rule.source().place(fault.0).with_note("in this rule"));
                fault.1
            }),
            (_, Some(closure)) => Ok(closure(self)),
            _ => Ok(None),
        };
        let outcome = self.graph.take_error().and(built);
        let (kind, cause) = match (self.unbound.take(), &outcome) {
            (Some(name), _) => (ErrorKind::Rewrite, format!("asks for `{name}`, which its pattern has not bound")),
            (_, Err(error)) => match error.kind() {
                ErrorKind::Limit => (ErrorKind::Limit, format!("fails: {}", error.message())),
                ErrorKind::Invalid | ErrorKind::Parse => {
                    (ErrorKind::Rewrite, format!("gives an ill-typed result: {}", error.message()))
                }
                _ => return outcome,
            },
            (_, Ok(Some(new))) if new.index() >= self.graph.len() => {
                (ErrorKind::Rewrite, "gives a node of another graph".into())
            }
            (_, &Ok(Some(new))) if self.graph.dtype(new) != dtype => {
                let (found, shown) = (self.graph.dtype(new), self.graph.brief(new));
                (ErrorKind::Rewrite, format!("gives an ill-typed result: `{shown}` is {found}, not {dtype}"))
            }
            (_, Ok(new)) => return Ok(new.filter(|&new| new != root)),
        };
        let error = Error::new(kind, format!("rule {} {cause}\n  at `{}`", entry.rule, self.graph.brief(root)));
        let error = error.at(misfit.unwrap_or_else(|| entry.rule.place()));
        Err(if let Err(source) = outcome { error.because(source) } else { error })
    }
}

impl<C> Facts for Match<'_, C> {
    fn graph(&self) -> &Graph {
        self.graph
    }

    #[inline]
    fn node(&self, slot: usize) -> Id {
        if let Slot::Node(register) = self.slots[slot] { self.registers[usize::from(register)] } else { self.root }
    }

    fn predicate(&self, function: usize, slots: &[usize]) -> Option<bool> {
        let nodes: Sources = slots.iter().map(|&slot| Facts::node(self, slot)).collect();
        Some(self.entry.helpers.as_ref()?.predicates[function].1(self.graph, self.context, &nodes))
    }
}

impl<C> Bindings<'_> for Match<'_, C> {
    fn graph(&mut self) -> &mut Graph {
        self.graph
    }

    fn node(&self, slot: usize) -> Id {
        Facts::node(self, slot)
    }

    fn rest(&self, slot: usize) -> &[Id] {
        self.nodes(self.slots[slot])
    }

    fn constant(&mut self, term: &Term, dtype: DType) -> Option<Id> {
        let bits = template::encode(term.evaluate(self)?, dtype)?;
        Some(self.graph.constant(dtype, bits))
    }

    fn call(&mut self, function: usize, arguments: &[Id]) -> Option<Id> {
        let entry = self.entry;
        entry.helpers.as_ref()?.functions[function].1(self, arguments)
    }
}
