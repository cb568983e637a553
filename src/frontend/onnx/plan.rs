//! What tracing makes of a part of a graph: a program, the values that it is right for, and what it leaves.

use std::collections::BTreeMap;

use super::element::Element;
use super::graph::Slot;
use super::{Array, Value};
use crate::frontend::builder::{Evaluated, Formula, Formulas};

/// The type and the rank of each tensor of a value.
pub(super) type Given = (Slot, Value<(Element, usize)>);

/// A tensor of a value: its slot, and its position in a sequence.
pub(super) type Member = (Slot, usize);

/// The values and variables of one run of a graph.
#[derive(Default)]
pub(super) struct Frame {
    pub values: BTreeMap<Slot, Value>,
    pub variables: BTreeMap<String, i64>,
}

impl Frame {
    pub fn array(&self, (slot, position): Member) -> Option<&Array> {
        self.values.get(&slot)?.members().get(position)
    }

    pub fn lane(&self, source: Source) -> Option<u64> {
        match source {
            Source::Size(member, axis) => self.array(member)?.shape().get(axis).copied(),
            Source::Element(member, position) => self.array(member)?.to_host().ok()?.lane(position),
        }
    }
}

/// A number that a program is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Size(Member, usize),
    Element(Member, u64),
}

#[derive(Clone, Debug)]
pub(super) struct Variable {
    pub name: String,
    pub min: i64,
    pub max: i64,
    /// `None` if an earlier part has set it.
    pub source: Option<Source>,
}

/// An array that the program reads.
pub(super) struct Feed {
    pub member: Member,
    pub buffer: String,
    pub room: Vec<u64>,
    /// The shape that it has once the program has appended to it.
    pub grows_to: Option<Vec<Formula>>,
}

/// A tensor that outlasts the part.
pub(super) struct Kept {
    pub element: Element,
    pub sizes: Vec<Formula>,
    pub place: Place,
}

pub(super) enum Place {
    /// An output buffer, with its room.
    Written(String, Vec<u64>),
    /// An array that was there before.
    Same(Member),
    /// The feed of this buffer, with what was appended.
    Grown(String),
    Empty,
    /// Only its type and its shape are needed.
    Nowhere,
}

pub(super) struct Plan {
    pub formulas: Formulas,
    /// What the part before does not describe.
    pub given: Vec<Given>,
    pub variables: Vec<Variable>,
    /// What each of these must be.
    pub expected: Vec<(Source, Formula)>,
    pub assumptions: Vec<Formula>,
    pub feeds: Vec<Feed>,
    pub kept: BTreeMap<Slot, Value<Kept>>,
    /// The buffer whose elements say that a node met bad data, and what each means.
    pub faults: (String, Vec<String>),
    /// The buffer that keys its random numbers, and a node that draws some.
    pub seed: Option<(String, String)>,
    /// The nodes that the session runs itself after the program, and those that are left then.
    pub on_host: Vec<usize>,
    pub pending: Vec<usize>,
    pub is_last: bool,
}

impl Plan {
    /// Its formulas, if it is right for a frame. That then has its variables.
    pub fn fit(&self, frame: &mut Frame, is_first: bool) -> Option<Evaluated> {
        let is_alike = |(slot, kinds): &Given| {
            let fits = |&kind: &(Element, usize), array: &Array| kind == (array.element, array.shape().len());
            frame.values.get(slot).is_some_and(|value| kinds.pairs_with(value, fits))
        };
        if (is_first && self.given.len() != frame.values.len()) || !self.given.iter().all(is_alike) {
            return None;
        }
        for Variable { name, min, max, source } in &self.variables {
            let Some(source) = *source else { continue };
            let value = Some(frame.lane(source)? as i64).filter(|value| (min..=max).contains(&value))?;
            frame.variables.insert(name.clone(), value);
        }
        let formulas = self.evaluate(frame);
        let holds = self.assumptions.iter().all(|&assumption| formulas.lane(assumption) != 0)
            && self.expected.iter().all(|&(source, formula)| frame.lane(source) == Some(formulas.lane(formula)));
        holds.then_some(formulas)
    }

    fn evaluate(&self, frame: &Frame) -> Evaluated {
        self.formulas.evaluate(|name| frame.variables.get(name).copied().unwrap_or(0))
    }
}
