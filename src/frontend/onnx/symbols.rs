//! Which of the numbers that a program is made for become variables.
//!
//! A number is a constant until it has been seen with two values, so a model that keeps its sizes gets the fastest code.

use hashbrown::HashMap;

use super::plan::{Source, Variable};
use crate::frontend::{Builder, Value};
use crate::uop::DType;

#[derive(Default)]
pub(super) struct History {
    /// The one value that each number has had, or `None` for several.
    seen: HashMap<Source, Option<u64>>,
    /// Whether named dimensions are taken to vary before they have.
    pub names_vary: bool,
}

impl History {
    /// Whether any number may be a variable.
    pub fn has_variables(&self) -> bool {
        self.names_vary || self.seen.values().any(Option::is_none)
    }
}

pub(super) struct Symbols<'b> {
    pub builder: &'b Builder,
    pub history: &'b mut History,
    /// Whether every number is a constant.
    pub are_fixed: bool,
    pub variables: Vec<Variable>,
    pub expected: Vec<(Source, Value<'b>)>,
    /// The values that others may be equal to.
    pub known: Vec<Value<'b>>,
    /// The sizes of named dimensions, of which another may be the sum: a cache and what is added to it.
    pub terms: Vec<Value<'b>>,
}

impl<'b> Symbols<'b> {
    /// What stands for a number. That of a named dimension is called by its name.
    pub fn symbol(&mut self, source: Source, dtype: DType, lane: u64, name: Option<&str>) -> Value<'b> {
        if let Some(&(_, symbol)) = self.expected.iter().rev().take(64).find(|(own, _)| *own == source) {
            return symbol;
        }
        let first = Some(lane).filter(|_| !self.history.names_vary || name.is_none());
        let seen = self.history.seen.entry(source).or_insert(first);
        *seen = seen.filter(|&only| only == lane);
        let range = Builder::range_around(lane as i64).filter(|_| seen.is_none() && !self.are_fixed && dtype.is_int());
        let symbol = match range {
            Some(range) => {
                self.related(lane as i64, name.is_some()).unwrap_or_else(|| self.variable(source, lane, range, name))
            }
            None => self.builder.of_lane(dtype, lane),
        };
        if name.is_some() && !self.terms.iter().any(|term| term.is_same(symbol)) {
            self.terms.push(symbol);
        }
        if range.is_some() && !self.known.iter().any(|known| known.is_same(symbol)) {
            self.known.push(symbol);
        }
        self.expected.push((source, symbol.cast(dtype)));
        symbol.cast(dtype)
    }

    fn related(&self, number: i64, is_named: bool) -> Option<Value<'b>> {
        let terms = if is_named { &self.terms[..] } else { &[] };
        let mut pairs = self.known.iter().flat_map(|&a| terms.iter().map(move |&b| (a, b)));
        let is_sum = |&(a, b): &(Value<'b>, Value<'b>)| !a.is_same(b) && a.example() + b.example() == number;
        let equal = self.known.iter().copied().find(|known| known.example() == number);
        equal.or_else(|| pairs.find(is_sum).map(|(a, b)| (a + b).folded()))
    }

    fn variable(&mut self, source: Source, lane: u64, [min, max]: [i64; 2], name: Option<&str>) -> Value<'b> {
        let stem: String =
            name.unwrap_or_default().chars().filter(|c| c.is_ascii_alphabetic() || *c == '_').take(32).collect();
        let name = format!("{}_{}", if stem.is_empty() { "size" } else { &stem }, self.variables.len());
        let variable = self.builder.var_like(&name, min, max, lane as i64);
        self.variables.push(Variable { name, min, max, source: Some(source) });
        variable
    }
}
