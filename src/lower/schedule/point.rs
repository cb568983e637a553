//! A point of a nest, in terms of the loops that a step puts in its place.

use crate::error::{Error, ErrorKind, Result};
use crate::lower::loops::substitute;
use crate::uop::{Graph, Id, Sources};

/// A value for each of some ranges, and the conditions under which that is a real point.
#[derive(Clone, Default)]
pub(super) struct Point {
    pub pairs: Vec<(Id, Id)>,
    pub inside: Sources,
}

impl Point {
    pub fn and(mut self, other: &Point) -> Self {
        self.pairs.extend(&other.pairs);
        self.inside.extend_from_slice(&other.inside);
        self
    }

    /// What a node is there.
    pub fn value(&self, graph: &mut Graph, of: Id) -> Result<Id> {
        substitute(graph, of, &self.pairs)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "a loop inside the nest reuses one of its axes"))
    }
}
