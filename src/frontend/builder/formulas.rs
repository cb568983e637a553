//! Values of variables that outlive their builder: a traced program's assumptions, and the sizes of its results.

use super::{Value, examples};
use crate::uop::{Graph, Id, Op};

/// Values that only variables decide, apart from their builder.
#[derive(Debug, Default)]
pub struct Formulas(Graph);

/// One of some [`Formulas`].
#[derive(Clone, Copy, Debug)]
pub struct Formula(Id);

/// Each formula at one setting of the variables.
#[derive(Debug)]
pub struct Evaluated(Vec<u64>);

impl Formulas {
    /// Keeps a value.
    pub fn add(&mut self, value: Value<'_>) -> Formula {
        Formula(value.builder.inspect(|graph| self.0.import(graph, value.id)))
    }

    /// One of them in a builder that declares its variables.
    #[cfg(feature = "onnx")]
    pub(crate) fn value<'b>(&self, formula: Formula, builder: &'b super::Builder) -> Value<'b> {
        Value { builder, id: builder.make("formula", |draft| Ok(draft.graph.import(&self.0, formula.0))) }
    }

    /// All of them, with the value that `variable` gives for each name.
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
    /// The bits of one.
    pub fn lane(&self, formula: Formula) -> u64 {
        self.0[formula.0.index()]
    }
}
