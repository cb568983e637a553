//! An observer that says why one rule does not fire.

use std::fmt;
use std::sync::Arc;

use super::guard::{Condition, Datum, Facts, Query, Term};
use super::pattern::{Registers, Slot, Test, Variant};
use super::{Observer, PatternMatcher, Rule};
use crate::error::Result;
use crate::uop::{Graph, Id};

/// How many nodes are shown, of those where the rule came nearest to firing.
const SHOWN: usize = 20;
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
    slots: &'b [Slot],
    registers: &'b [Id],
}

impl Facts for Bound<'_> {
    fn graph(&self) -> &Graph {
        self.graph
    }

    fn node(&self, slot: usize) -> Id {
        if let Slot::Node(register) = self.slots[slot] { self.registers[usize::from(register)] } else { self.root }
    }

    fn predicate(&self, _: usize, _: &[usize]) -> Option<bool> {
        None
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
    /// How far a variant gets, and what stops it.
    fn attempt(&self, variant: &Variant, graph: &Graph, root: Id) -> (usize, Option<String>) {
        let (source, mut registers) = (self.source(), Registers::new());
        if !variant.run(graph, root, &mut registers) {
            let check = &variant.checks[registers.len()];
            let (node, wanted) = (check.node(graph, root, &registers), source.slice(check.span));
            let detail = match check.test {
                Test::Same(first) => format!(", which is `{}` already", graph.brief(registers[usize::from(first)])),
                Test::Dtype(_) | Test::Like(_) | Test::Literal(_) => format!(" (it is {})", graph.dtype(node)),
                _ => String::new(),
            };
            return (
                registers.len(),
                Some(format!("the pattern fails: `{}` does not match `{wanted}`{detail}", graph.brief(node))),
            );
        }
        let bound = Bound { graph, root, slots: &variant.slots, registers: &registers };
        let calls_rust = |term: &Term| term.parts().iter().any(|part| matches!(part, Term::Predicate(..)));
        let failed =
            self.guard.iter().position(|condition| !calls_rust(&condition.term) && !condition.term.holds(&bound));
        let progress = registers.len() + failed.unwrap_or(self.guard.len());
        (progress, failed.map(|position| self.failed_guard(&self.guard[position], &bound)))
    }

    fn failed_guard(&self, condition: &Condition, bound: &Bound) -> String {
        let mut facts: Vec<String> = Vec::new();
        for part in condition.term.parts() {
            let (Term::Value(slot) | Term::Is(slot, _) | Term::Query(_, [slot, _])) = *part else { continue };
            let (name, node) = (&self.names[slot], bound.node(slot));
            let fact = match (part, part.evaluate(bound)) {
                (Term::Query(Query::Min, _), Some(Datum::Int(value))) => format!("min({name}) is {value}"),
                (Term::Query(Query::Max, _), Some(Datum::Int(value))) => format!("max({name}) is {value}"),
                (Term::Value(_), Some(Datum::Int(value))) => format!("{name} is {value}"),
                _ => format!("{name} is the {} `{}`", bound.graph.dtype(node), bound.graph.brief(node)),
            };
            if !facts.contains(&fact) {
                facts.push(fact);
            }
        }
        format!("the guard `{}` fails: {}", self.source().slice(condition.span), facts.join(", "))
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
        let variants = rule.variants.iter().filter(|variant| variant.root_op().is_none_or(|op| op == graph.op(node)));
        let attempts = variants.map(|variant| rule.attempt(variant, graph, node));
        let best = attempts.min_by_key(|(progress, failure)| (failure.is_some(), usize::MAX - progress));
        self.is_open = matches!(best, Some((_, None)));
        if let Some((progress, failure)) = best {
            let outcome = failure
                .unwrap_or_else(|| "it matches, but its Rust code declines, or its result changes nothing".into());
            self.notes.push(Note { progress, node: graph.brief(node).to_string(), outcome });
        }
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, _: Id, after: Id) -> Result<()> {
        if let Some(note) = self.notes.last_mut().filter(|_| self.is_open) {
            note.outcome = match self.rule.as_deref().is_some_and(|own| std::ptr::eq(rule, own)) {
                true => format!("it fires, and gives `{}`", graph.brief(after)),
                false => format!("it matches, but rule {rule} fires instead"),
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
