//! The hooks through which tools watch and steer rewriting.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::Rule;
use crate::error::Result;
use crate::uop::{Graph, Id};

/// Watches rewriting. `()` watches nothing.
#[allow(unused_variables)]
pub trait Observer {
    /// Lowering turns to a kernel, which is made of the kernels of these names, for this stage and maybe later ones.
    fn began(&mut self, stage: &str, kernel: &str, parts: &[Arc<str>]) {}

    /// Lowering has finished this stage of a kernel.
    fn stage(&mut self, name: &str, graph: &Graph, root: Id) {}

    /// A rewrite with these rules starts.
    fn runs(&mut self, rules: &mut dyn Iterator<Item = &Arc<Rule>>) {}

    /// Whether a rule, whose pattern and guard have matched, may fire.
    fn allows(&mut self, rule: &Rule) -> bool {
        true
    }

    /// A rule has turned `before` into `after`. An error ends the rewrite.
    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        Ok(())
    }

    /// Whether to call [`Observer::visited`], [`Observer::declined`] and [`Observer::tried`], which slow rewriting down.
    fn watches_tries(&self) -> bool {
        false
    }

    /// Rules are about to be tried on a node.
    fn visited(&mut self, graph: &Graph, node: Id) {}

    /// The pattern of a rule matches the last visited node, but its guard or its result keeps it from firing.
    fn declined(&mut self, rule: &Rule, reason: &dyn Display) {}

    /// One form of a rule has been tried on the last visited node.
    fn tried(&mut self, rule: &Rule, time: Duration) {}
}

impl Observer for () {}

impl<O: Observer + ?Sized> Observer for &mut O {
    fn runs(&mut self, rules: &mut dyn Iterator<Item = &Arc<Rule>>) {
        O::runs(self, rules);
    }

    fn began(&mut self, stage: &str, kernel: &str, parts: &[Arc<str>]) {
        O::began(self, stage, kernel, parts);
    }

    fn stage(&mut self, name: &str, graph: &Graph, root: Id) {
        O::stage(self, name, graph, root);
    }

    fn allows(&mut self, rule: &Rule) -> bool {
        O::allows(self, rule)
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        O::fired(self, rule, graph, before, after)
    }

    fn watches_tries(&self) -> bool {
        O::watches_tries(self)
    }

    fn visited(&mut self, graph: &Graph, node: Id) {
        O::visited(self, graph, node);
    }

    fn declined(&mut self, rule: &Rule, reason: &dyn Display) {
        O::declined(self, rule, reason);
    }

    fn tried(&mut self, rule: &Rule, time: Duration) {
        O::tried(self, rule, time);
    }
}

/// Several observers at once.
impl<O: Observer> Observer for Vec<O> {
    fn runs(&mut self, rules: &mut dyn Iterator<Item = &Arc<Rule>>) {
        let rules: Vec<&Arc<Rule>> = rules.collect();
        self.iter_mut().for_each(|observer| observer.runs(&mut rules.iter().copied()));
    }

    fn began(&mut self, stage: &str, kernel: &str, parts: &[Arc<str>]) {
        self.iter_mut().for_each(|observer| observer.began(stage, kernel, parts));
    }

    fn stage(&mut self, name: &str, graph: &Graph, root: Id) {
        self.iter_mut().for_each(|observer| observer.stage(name, graph, root));
    }

    fn allows(&mut self, rule: &Rule) -> bool {
        self.iter_mut().all(|observer| observer.allows(rule))
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        self.iter_mut().try_for_each(|observer| observer.fired(rule, graph, before, after))
    }

    fn watches_tries(&self) -> bool {
        self.iter().any(O::watches_tries)
    }

    fn visited(&mut self, graph: &Graph, node: Id) {
        self.iter_mut().for_each(|observer| observer.visited(graph, node));
    }

    fn declined(&mut self, rule: &Rule, reason: &dyn Display) {
        self.iter_mut().for_each(|observer| observer.declined(rule, reason));
    }

    fn tried(&mut self, rule: &Rule, time: Duration) {
        self.iter_mut().for_each(|observer| observer.tried(rule, time));
    }
}
