//! Values of variables that outlive their builder: a traced program's assumptions, and the sizes of its results.

use super::{Builder, Value, examples};
use crate::uop::{Graph, Id, Op};

#[derive(Debug, Default)]
pub(crate) struct Formulas(Graph);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Formula(Id);

/// Each formula at one setting of the variables.
#[derive(Debug)]
pub(crate) struct Evaluated(Vec<u64>);

impl Formulas {
    pub fn add(&mut self, value: Value<'_>) -> Formula {
        Formula(value.builder.inspect(|graph| self.0.import(graph, value.id)))
    }

    /// One of them in a builder that declares its variables.
    pub fn value<'b>(&self, formula: Formula, builder: &'b Builder) -> Value<'b> {
        Value { builder, id: builder.make("formula", |draft| Ok(draft.graph.import(&self.0, formula.0))) }
    }

    pub fn evaluate(&self, variable: impl Fn(&str) -> i64) -> Evaluated {
        let mut lanes = Vec::with_capacity(self.0.len());
        for id in (0..self.0.len()).map(Id::from_index) {
            let lane = match self.0.op(id) {
                Op::Var => self.0.name(id).map(|name| variable(name) as u64),
                _ => examples::lane(&self.0, id, |source| lanes[source.index()]),
            };
            lanes.push(lane.unwrap_or(0));
        }
        Evaluated(lanes)
    }
}

impl Evaluated {
    pub fn lane(&self, formula: Formula) -> u64 {
        self.0[formula.0.index()]
    }
}
