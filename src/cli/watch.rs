//! The flags that watch and steer rules, and the warning about a rule that never fires.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use super::{Failure, output};
use crate::error::{Error, ErrorKind, Result};
use crate::rewrite::{Observer, Rule, Stats, Trace, Why};
use crate::uop::{Graph, Id};

/// The rules that never fired whose nearest misses are looked for.
const MOST_EXPLAINED: usize = 5;

#[derive(Clone, clap::Args)]
#[group(id = "watch")]
pub(super) struct WatchArgs {
    /// Leave out the rule of this name
    #[arg(long, value_name = "NAME")]
    pub disable: Vec<String>,
    /// Show each firing
    #[arg(long)]
    pub trace: bool,
    /// Say where this rule's pattern or guard fails
    #[arg(long, value_name = "RULE")]
    pub why: Option<String>,
    /// Show tries, hits and time by rule
    #[arg(long)]
    pub stats: bool,
}

/// Keeps some rules from firing, and notes which have run and which have not fired.
struct Roll<'a> {
    disabled: &'a [String],
    names: BTreeSet<String>,
    /// The user's rules that have not fired, by their addresses.
    idle: HashSet<*const Rule>,
}

impl Observer for Roll<'_> {
    fn runs(&mut self, rules: &mut dyn Iterator<Item = &Arc<Rule>>) {
        let is_asked = |rule: &&Arc<Rule>| self.disabled.iter().any(|name| name == rule.name());
        self.names.extend(rules.filter(is_asked).map(|rule| rule.name().to_owned()));
    }

    fn allows(&mut self, rule: &Rule) -> bool {
        self.disabled.iter().all(|name| name != rule.name())
    }

    fn fired(&mut self, rule: &Rule, _: &Graph, _: Id, _: Id) -> Result<()> {
        self.idle.remove(&std::ptr::from_ref(rule));
        Ok(())
    }
}

/// Reports go before the result as comments, so that the output can be read back.
pub(super) fn comment(out: &mut impl Write, report: &dyn Display) -> std::io::Result<()> {
    report.to_string().lines().try_for_each(|line| writeln!(out, "# {line}"))
}

impl WatchArgs {
    pub fn is_asked(&self) -> bool {
        self.trace || self.stats || self.why.is_some() || !self.disable.is_empty()
    }

    /// Like [`WatchArgs::watch`], for work that is faster with no observer. It gets none if nothing would be reported.
    pub fn watch_if_needed<T>(
        &self,
        users: &[&Rule],
        out: &mut impl Write,
        mut work: impl FnMut(Option<&mut dyn Observer>) -> Result<T>,
    ) -> Result<T, Failure> {
        if users.is_empty() && !self.is_asked() {
            return Ok(work(None)?);
        }
        self.watch(users, out, |observer| work(Some(observer)))
    }

    /// Does the work under the observers that the flags ask for, and writes their reports. It warns of each of the user's
    /// rules that has not fired, and does the work again to say why.
    pub fn watch<T>(
        &self,
        users: &[&Rule],
        out: &mut impl Write,
        mut work: impl FnMut(&mut dyn Observer) -> Result<T>,
    ) -> Result<T, Failure> {
        let (mut trace, mut stats) = (self.trace.then(Trace::new), self.stats.then(Stats::new));
        let mut why = self.why.as_deref().map(Why::named);
        let idle = users.iter().map(|&rule| std::ptr::from_ref(rule)).collect();
        let mut roll = Roll { disabled: &self.disable, names: BTreeSet::new(), idle };
        let mut observers: Vec<&mut dyn Observer> = vec![&mut roll];
        observers.extend(trace.as_mut().map(|trace| trace as &mut dyn Observer));
        observers.extend(why.as_mut().map(|why| why as &mut dyn Observer));
        observers.extend(stats.as_mut().map(|stats| stats as &mut dyn Observer));
        let result = work(&mut observers);
        // What led to an error is what is wanted most.
        trace.map_or(Ok(()), |trace| comment(out, &trace))?;
        why.as_ref().filter(|why| why.has_run()).map_or(Ok(()), |why| comment(out, why))?;
        stats.map_or(Ok(()), |stats| comment(out, &stats))?;
        let result = result?;
        let unmet = self.why.iter().filter(|_| why.as_ref().is_some_and(|why| !why.has_run()));
        if let Some(name) = self.disable.iter().filter(|name| !roll.names.contains(*name)).chain(unmet).next() {
            let cause = format!("there is no rule `{}` among those that ran", name.escape_debug());
            return Err(Error::new(ErrorKind::Rewrite, cause).into());
        }

        let is_idle =
            |rule: &&&Rule| roll.idle.contains(&std::ptr::from_ref(**rule)) && !roll.names.contains(rule.name());
        let idle: Vec<&Rule> = users.iter().filter(is_idle).copied().collect();
        let mut misses: Vec<Why> = idle.iter().take(MOST_EXPLAINED).map(|rule| Why::named(rule.name())).collect();
        if !misses.is_empty() {
            work(&mut vec![&mut roll as &mut dyn Observer, &mut misses])?;
        }
        for (rule, miss) in idle.iter().zip(&misses) {
            output::note(format_args!("warning: rule {rule} never fired: {}", miss.nearest()));
        }
        if idle.len() > misses.len() {
            output::note(format_args!("warning: nor did {} more rules", idle.len() - misses.len()));
        }
        Ok(result)
    }
}
