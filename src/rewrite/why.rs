//! An observer that says why one rule does not fire.

use std::fmt;
use std::sync::Arc;

use super::guard::{Facts, Query, Term};
use super::pattern::{Registers, Test, Variant};
use super::terms::QUERIES;
use super::{Observer, PatternMatcher, Rule, known};
use crate::error::Result;
use crate::uop::{Graph, Id, Sources};

/// How many nodes are shown, of those where the rule came nearest to firing.
const SHOWN: usize = 20;
pub(super) const MATCHES: &str = "it matches";
const NO_NODE: &str = "no node has the op at the top of its pattern";

/// Says, at each node that has the op of a rule's pattern, where that pattern or its guard failed. Display it to see.
#[derive(Debug)]
pub struct Why {
    name: String,
    /// The rule, once it is known, and whether it is among those that are running.
    rule: Option<Arc<Rule>>,
    is_running: bool,
    notes: Vec<Note>,
    /// Whether the last note is of the node that is being tried, and all of the rule held there.
    is_open: bool,
}

#[derive(Debug)]
struct Note {
    /// How many checks and conditions held.
    progress: usize,
    node: String,
    outcome: String,
}

struct Bound<'b> {
    graph: &'b Graph,
    root: Id,
    variant: &'b Variant,
    registers: &'b [Id],
}

impl Facts for Bound<'_> {
    fn graph(&self) -> &Graph {
        self.graph
    }

    fn node(&self, slot: usize) -> Id {
        self.variant.node(slot, self.root, self.registers)
    }

    fn rest(&self, slot: usize) -> Sources {
        self.variant.nodes(slot, self.graph, self.registers)
    }
}

impl Why {
    /// Watches the first rule of this name.
    pub fn new<C>(rules: &PatternMatcher<C>, name: &str) -> Result<Self> {
        Ok(Self { rule: Some(rules.entry(name)?.rule.clone()), ..Self::named(name) })
    }

    /// Watches the first rule of this name that runs, in whichever set.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), rule: None, is_running: false, notes: Vec::new(), is_open: false }
    }

    /// Whether it has met a rule of its name.
    pub fn has_run(&self) -> bool {
        self.rule.is_some()
    }

    /// Where the rule came nearest to firing, on one line.
    pub fn nearest(&self) -> String {
        match self.notes.iter().min_by_key(|note| usize::MAX - note.progress) {
            Some(note) => format!("at `{}`, {}", note.node, note.outcome),
            None if self.has_run() => NO_NODE.into(),
            None => "it was not run".into(),
        }
    }
}

impl Rule {
    /// How far a variant gets, with these registers and perhaps a node at which the next check fails, and what stops it.
    fn attempt(&self, bound: &Bound, failed: Option<Id>) -> (usize, Option<String>) {
        let Bound { graph, variant, registers, .. } = *bound;
        if let Some(node) = failed {
            let check = &variant.checks[registers.len()];
            let detail = match check.test {
                Test::Same(first) => format!(", which is `{}` already", graph.brief(registers[usize::from(first)])),
                Test::Dtype(_) | Test::Like(_) | Test::Literal(_) => format!(" (it is {})", graph.dtype(node)),
                Test::Chain { .. } | Test::Term(_) => ", which has another number of terms".into(),
                _ => String::new(),
            };
            let (node, wanted) = (graph.brief(node), self.source().slice(check.span));
            return (registers.len(), Some(format!("the pattern fails: `{node}` does not match `{wanted}`{detail}")));
        }
        // The matcher says how these fare, if it comes to the rule.
        let is_unknown = |part: &&Term| matches!(part, Term::Predicate(..) | Term::OneUse(_));
        let mut terms = self.guard.iter().map(|condition| &condition.term);
        let failed = terms.position(|term| !term.parts().iter().any(is_unknown) && !term.holds(bound));
        let progress = registers.len() + failed.unwrap_or(self.guard.len());
        (progress, failed.map(|position| self.failed_guard(position, bound)))
    }

    pub(super) fn failed_guard(&self, position: usize, bound: &impl Facts) -> String {
        let (condition, graph, mut facts) = (&self.guard[position], bound.graph(), Vec::<String>::new());
        let name = |slot: usize| &self.names[slot];
        let shown = |slot: usize| {
            format!("{} is the {} `{}`", name(slot), graph.dtype(bound.node(slot)), graph.brief(bound.node(slot)))
        };
        for part in condition.term.parts() {
            let fact = match (part, part.evaluate(bound)) {
                (&Term::Value(slot), Some(value)) => format!("{} is {value}", name(slot)),
                (&Term::Query(query, [slot, _]), Some(value)) if !part.is_static() && !query.is_relation() => {
                    let function = QUERIES.iter().find(|entry| entry.1 == query).map_or("", |entry| entry.0);
                    format!("{function}({}) is {value}", name(slot))
                }
                (&Term::Query(Query::FloatMin | Query::FloatMax, [slot, _]), _) => {
                    format!("{}, which has no bounds as a float that is never NaN", shown(slot))
                }
                (&Term::Multiple(slot, _), Some(_)) => {
                    format!(
                        "{} is only known to be a multiple of {}",
                        name(slot),
                        known::divisor(graph, bound.node(slot))
                    )
                }
                (&Term::OneUse(slot), Some(_)) => {
                    format!("{} has {} uses", name(slot), bound.uses(bound.node(slot)).unwrap_or(0))
                }
                (&Term::Len(slot), Some(count)) => format!("len({}...) is {count}", name(slot)),
                (Term::Eval(template), value) => match value {
                    Some(value) => format!("`{}` is {value}", self.source().slice(template.span())),
                    None => template.names().map(shown).collect::<Vec<_>>().join(", "),
                },
                (
                    &(Term::Value(slot)
                    | Term::Is(slot, _)
                    | Term::Query(_, [slot, _])
                    | Term::Multiple(slot, _)
                    | Term::DependsOnAny(slot, _)),
                    _,
                ) => shown(slot),
                _ => continue,
            };
            if !facts.contains(&fact) {
                facts.push(fact);
            }
        }
        let text = self.source().slice(condition.span);
        let failure = match &condition.term {
            _ if position < self.written => format!("the guard `{text}` fails"),
            Term::Is(..) => format!("`eval` needs `{text}` to be a constant"),
            _ => format!("there is no dtype `{text}`"),
        };
        if facts.is_empty() { failure } else { format!("{failure}: {}", facts.join(", ")) }
    }
}

impl Observer for Why {
    fn watches_tries(&self) -> bool {
        true
    }

    fn runs(&mut self, mut rules: &mut dyn Iterator<Item = &Arc<Rule>>) {
        let is_own =
            |rule: &&Arc<Rule>| self.rule.as_ref().map_or(rule.name == self.name, |own| Arc::ptr_eq(own, rule));
        let found = (&mut rules).find(is_own).cloned();
        (self.is_running, self.is_open) = (found.is_some(), false);
        self.rule = found.or(self.rule.take());
    }

    fn visited(&mut self, graph: &Graph, node: Id) {
        let Some(rule) = self.rule.as_ref().filter(|_| self.is_running) else { return };
        let variants = rule.variants.iter().filter(|variant| variant.root_op.is_none_or(|op| op == graph.op(node)));
        let mut best: Option<(usize, Option<String>)> = None;
        for variant in variants {
            variant.search(graph, node, &mut |registers: &Registers, failed| {
                let most = if failed.is_some() { registers.len() } else { usize::MAX };
                if best.as_ref().is_none_or(|(progress, failure)| failure.is_some() && most > *progress) {
                    let attempt = rule.attempt(&Bound { graph, root: node, variant, registers }, failed);
                    let is_nearer = best.as_ref().is_none_or(|best| attempt.1.is_none() || attempt.0 > best.0);
                    best = if is_nearer { Some(attempt) } else { best.take() };
                }
            });
        }
        self.is_open = matches!(best, Some((_, None)));
        if let Some((progress, failure)) = best {
            let outcome = failure.unwrap_or_default();
            self.notes.push(Note { progress, node: graph.brief(node).to_string(), outcome });
        }
    }

    fn declined(&mut self, rule: &Rule, reason: &dyn fmt::Display) {
        // Of several ways to match, one that has passed the guard says most.
        if let Some(note) = self.notes.last_mut().filter(|note| self.is_open && !note.outcome.starts_with(MATCHES))
            && self.rule.as_deref().is_some_and(|own| std::ptr::eq(rule, own))
        {
            note.outcome = reason.to_string();
        }
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, _: Id, after: Id) -> Result<()> {
        if let Some(note) = self.notes.last_mut().filter(|_| self.is_open) {
            note.outcome = match self.rule.as_deref().is_some_and(|own| std::ptr::eq(rule, own)) {
                true => format!("it fires, and gives `{}`", graph.brief(after)),
                false if note.outcome.is_empty() => format!("{MATCHES}, but rule {rule} fires instead"),
                false => return Ok(()),
            };
        }
        Ok(())
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule: &dyn fmt::Display = if let Some(rule) = &self.rule { rule } else { &self.name };
        if self.notes.is_empty() {
            return writeln!(f, "rule {rule}: {}", self.nearest());
        }
        writeln!(f, "rule {rule}:")?;
        let mut notes: Vec<&Note> = self.notes.iter().collect();
        notes.sort_by_key(|note| usize::MAX - note.progress);
        notes.iter().take(SHOWN).try_for_each(|note| writeln!(f, "  at `{}`\n    {}", note.node, note.outcome))?;
        if notes.len() > SHOWN {
            writeln!(f, "  and {} more nodes, where it came no nearer", notes.len() - SHOWN)
        } else {
            Ok(())
        }
    }
}
