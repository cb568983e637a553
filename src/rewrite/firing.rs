//! One rule at one node: the bound names, the guard and the result.

use std::cell::Cell;
use std::fmt;

use super::Observer;
use super::guard::{Datum, Facts};
use super::matcher::Entry;
use super::pattern::{Slot, Variant};
use super::template::{Bindings, Decline};
use super::uses::Uses;
use super::why::MATCHES;
use crate::error::{Error, ErrorKind, Result};
use crate::uop::text::source::Span;
use crate::uop::{Graph, Id, Sources};

/// What a rule's closure gets: the graph, the context, and the nodes that its pattern has bound.
pub struct Match<'a, C = ()> {
    /// The graph that is being rewritten.
    pub graph: &'a mut Graph,
    /// What the caller of the driver passed in.
    pub context: &'a mut C,
    root: Id,
    entry: &'a Entry<C>,
    variant: &'a Variant,
    registers: &'a [Id],
    /// Without them the node stands alone, and each part of it counts as used once.
    uses: Option<&'a Uses>,
    /// A name that the closure asked for in vain.
    unbound: Cell<Option<String>>,
    /// The part of a text result that has no node.
    declined: Option<(Span, Decline)>,
}

/// What a rewrite brings to each try of a rule.
pub(super) struct Pass<'p, C> {
    pub context: &'p mut C,
    pub observer: &'p mut dyn Observer,
    /// Whether the observer watches tries.
    pub watched: bool,
    pub uses: Option<Uses>,
}

impl<'a, C> Match<'a, C> {
    /// The new node, if the guard holds and the rule gives one, where a pattern has matched with these registers.
    #[inline]
    pub(super) fn fire(
        graph: &'a mut Graph,
        pass: &'a mut Pass<C>,
        root: Id,
        (entry, variant): (&'a Entry<C>, &'a Variant),
        registers: &'a [Id],
    ) -> Result<Option<Id>> {
        let Pass { context, observer, watched, uses } = pass;
        let (rule, uses, unbound) = (&entry.rule, uses.as_ref(), Cell::new(None));
        let mut found =
            Match { graph, context: &mut **context, root, entry, variant, registers, uses, unbound, declined: None };
        let holds = rule.guard.iter().all(|condition| condition.term.holds(&found));
        let is_allowed = holds && observer.allows(rule);
        let new = if is_allowed { found.result()? } else { None };
        if *watched && new.is_none() {
            observer.declined(rule, &Miss { found: &found, is_barred: holds && !is_allowed });
        }
        Ok(new)
    }

    /// Runs Rust code that takes another context, on the same match.
    pub(super) fn lend<D>(
        &mut self,
        entry: &Entry<D>,
        context: &mut D,
        code: impl FnOnce(&mut Match<D>) -> Option<Id>,
    ) -> Option<Id> {
        let Self { root, variant, registers, uses, .. } = *self;
        let (graph, unbound) = (&mut *self.graph, Cell::new(None));
        code(&mut Match { graph, context, root, entry, variant, registers, uses, unbound, declined: None })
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
        let slot = self.slot(name).filter(|&slot| matches!(self.variant.slots[slot], Slot::Node(_)))?;
        Some(self.node(slot))
    }

    /// The nodes of `name...`.
    pub fn all(&self, name: &str) -> Sources {
        let slot = self.slot(name).filter(|&slot| matches!(self.variant.slots[slot], Slot::Rest(..) | Slot::Others(_)));
        if slot.is_none() {
            self.unbound.set(Some(format!("{name}...")));
        }
        slot.map(|slot| self.rest(slot)).unwrap_or_default()
    }

    fn slot(&self, name: &str) -> Option<usize> {
        self.entry.rule.names.iter().position(|known| **known == *name)
    }

    fn result(&mut self) -> Result<Option<Id>> {
        let (entry, root, dtype) = (self.entry, self.root, self.graph.dtype(self.root));
        let mut misfit = None;
        let built = match (entry.rule.templates.get(self.variant.case), &entry.closure) {
            (Some(template), _) => match template.build(self, Some(dtype)) {
                Ok(built) => {
                    self.declined = built.err();
                    Ok(built.ok())
                }
                Err(fault) => {
                    misfit = Some(entry.rule.source().place(fault.0).with_note("in this rule"));
                    Err(fault.1)
                }
            },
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
        self.variant.node(slot, self.root, self.registers)
    }

    fn rest(&self, slot: usize) -> Sources {
        self.variant.nodes(slot, self.graph, self.registers)
    }

    fn predicate(&self, function: usize, slots: &[usize]) -> Option<bool> {
        let nodes: Sources = slots.iter().map(|&slot| self.node(slot)).collect();
        Some(self.entry.helpers.as_ref()?.predicates[function].1(self.graph, self.context, &nodes))
    }

    fn uses(&self, node: Id) -> Option<u32> {
        Some(self.uses.map_or(1, |uses| uses.count(node)))
    }
}

impl<C> Bindings<'_> for Match<'_, C> {
    fn graph_mut(&mut self) -> &mut Graph {
        self.graph
    }

    fn call(&mut self, function: usize, arguments: &[Id]) -> Option<Id> {
        let entry = self.entry;
        entry.helpers.as_ref()?.functions[function].1(self, arguments)
    }
}

/// Says why a match has not fired.
struct Miss<'m, 'a, C> {
    found: &'m Match<'a, C>,
    is_barred: bool,
}

impl<C> fmt::Display for Miss<'_, '_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (found, rule) = (self.found, &self.found.entry.rule);
        match (rule.guard.iter().position(|condition| !condition.term.holds(found)), found.declined) {
            (Some(position), _) => f.write_str(&rule.failed_guard(position, found)),
            (_, Some((span, cause))) => {
                write!(f, "{MATCHES}, but `{}` {cause}", rule.source().slice(span))?;
                let mut terms = rule.templates[found.variant.case].terms().flat_map(|term| term.parts());
                let reads_float = terms.any(|term| matches!(term.evaluate(found), Some(Datum::Float(_))));
                let is_float = reads_float && matches!(cause, Decline::NoValue);
                f.write_str(if is_float { "; only `eval(..)` computes with floats" } else { "" })
            }
            _ if self.is_barred => write!(f, "{MATCHES}, but it is disabled"),
            _ if rule.is_text() => write!(f, "{MATCHES}, but its result changes nothing"),
            _ => write!(f, "{MATCHES}, but its Rust code declines, or its result changes nothing"),
        }
    }
}
