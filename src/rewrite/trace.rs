//! Observers that say what fired, and what it cost.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use super::{Observer, Rule};
use crate::error::Result;
use crate::uop::{Graph, Id};

/// Records each firing: the rule, its file and line, and the node before and after. Display it to see them.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    text: String,
    firings: usize,
    hides_places: bool,
}

impl Trace {
    /// An empty trace.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out files and lines, which a snapshot should not depend on.
    #[must_use]
    pub fn without_places(self) -> Self {
        Self { hides_places: true, ..self }
    }
}

impl Observer for Trace {
    fn stage(&mut self, name: &str, _: &Graph, _: Id) {
        let _ = writeln!(self.text, "end of stage {name}");
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        self.firings += 1;
        let shown: &dyn fmt::Display = if self.hides_places { &rule.name } else { rule };
        let _ =
            writeln!(self.text, "{}. {shown}\n     {}\n  => {}", self.firings, graph.brief(before), graph.brief(after));
        Ok(())
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Counts tries, hits and time by rule. It displays as a table, the slowest rule first.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// By the rule's name and place.
    rows: BTreeMap<String, Row>,
    visits: u64,
}

#[derive(Clone, Debug, Default)]
struct Row {
    tries: u64,
    hits: u64,
    time: Duration,
    /// The forms of a rule at one node are one try.
    last_visit: u64,
}

impl Stats {
    /// Nothing counted yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// How often the rule has fired.
    pub fn hits(&self, rule: &Rule) -> u64 {
        self.rows.get(&rule.to_string()).map_or(0, |row| row.hits)
    }
}

impl Observer for Stats {
    fn fired(&mut self, rule: &Rule, _: &Graph, _: Id, _: Id) -> Result<()> {
        self.rows.entry(rule.to_string()).or_default().hits += 1;
        Ok(())
    }

    fn watches_tries(&self) -> bool {
        true
    }

    fn visited(&mut self, _: &Graph, _: Id) {
        self.visits += 1;
    }

    fn tried(&mut self, rule: &Rule, time: Duration) {
        let row = self.rows.entry(rule.to_string()).or_default();
        row.tries += u64::from(row.last_visit != self.visits);
        (row.time, row.last_visit) = (row.time + time, self.visits);
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|(_, row)| Reverse(row.time));
        writeln!(f, "{:>8} {:>8} {:>10}  rule", "tries", "hits", "time_us")?;
        for (rule, row) in rows {
            writeln!(f, "{:>8} {:>8} {:>10.1}  {rule}", row.tries, row.hits, row.time.as_secs_f64() * 1e6)?;
        }
        writeln!(f, "{} nodes visited", self.visits)
    }
}
