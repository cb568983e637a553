//! A model's graphs once they are read: values have numbers, functions are expanded, and nodes are in order.

use std::fmt;
use std::sync::Arc;

use super::constant::Constant;
use super::operators::Operator;
use crate::error::{Result, bail};
use crate::frontend::files::excerpt;

/// A value, by its number in the whole model.
pub(super) type Slot = usize;

#[derive(Debug, Default)]
pub(super) struct Graph {
    /// No other graph of the model has it.
    pub number: usize,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub nodes: Vec<Node>,
    /// The values of the graphs around it that it reads, apart from constants.
    pub captured: Vec<Slot>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// Its operator and name as the file has them, for messages.
    pub label: Arc<str>,
    pub operator: &'static Operator,
    /// The version of its operator's domain.
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Vec<(String, Attribute)>,
}

#[derive(Clone, Debug)]
pub(super) enum Attribute {
    Int(i64),
    Float(f32),
    Text(Arc<str>),
    Ints(Arc<[i64]>),
    Floats(Arc<[f32]>),
    Texts(Arc<[String]>),
    Tensor(Box<Constant>),
    Graph(Arc<Graph>),
    /// A kind that no operator looks at.
    Other,
}

macro_rules! getters {
    ($($name:ident: $variant:ident($value:ident) -> $type:ty = $made:expr, $what:literal;)*) => {$(
        pub fn $name(&self, name: &str) -> Result<Option<$type>> {
            match self.attribute(name) {
                None => Ok(None),
                Some(Attribute::$variant($value)) => Ok(Some($made)),
                Some(_) => bail!(Invalid, "attribute {name:?} must be {}", $what),
            }
        }
    )*};
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, attribute)| attribute)
    }

    getters! {
        given_int: Int(value) -> i64 = *value, "an integer";
        given_float: Float(value) -> f64 = f64::from(*value), "a float";
        given_text: Text(value) -> &str = value, "a string";
        given_ints: Ints(values) -> &[i64] = values, "a list of integers";
        given_floats: Floats(values) -> &[f32] = values, "a list of floats";
        given_texts: Texts(values) -> &[String] = values, "a list of strings";
        given_tensor: Tensor(value) -> &Constant = value, "a tensor";
        given_graph: Graph(value) -> &Graph = value, "a graph";
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.given_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// The default is rounded as an attribute would be.
    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.given_float(name)?.unwrap_or(default.into()))
    }

    /// An integer from 1 to 2^31, which must be there unless it has a default.
    pub fn count(&self, name: &str, default: Option<i64>) -> Result<i64> {
        match required(name, self.given_int(name)?.or(default))? {
            count @ 1..=0x7fff_ffff => Ok(count),
            other => bail!(Invalid, "attribute {name:?} is {other}, but must be from 1 to 2^31"),
        }
    }

    /// One of these words, of which the first is the default.
    pub fn choice(&self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let given = self.given_text(name)?.unwrap_or(words[0]);
        match words.iter().find(|&&word| word == given) {
            Some(word) => Ok(word),
            None => bail!(Unsupported, "attribute {name:?} is {:?}, but must be one of {words:?}", excerpt(given)),
        }
    }

    pub fn graph(&self, name: &str) -> Result<&Graph> {
        required(name, self.given_graph(name)?)
    }

    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(Option::is_some)
    }

    /// The values that its graphs read from outside.
    pub fn captured(&self) -> impl Iterator<Item = Slot> {
        let graphs = self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        });
        graphs.flat_map(|graph| graph.captured.iter().copied())
    }

    /// Each value that it reads, and whether it needs the elements, and not just the type and shape.
    pub fn reads(&self) -> impl Iterator<Item = (Slot, bool)> {
        let inputs = self.inputs.iter().enumerate();
        let inputs = inputs.filter_map(|(position, slot)| Some(((*slot)?, Some(position) != self.operator.shape_only)));
        inputs.chain(self.captured().map(|slot| (slot, true)))
    }

    pub fn results(&self) -> impl Iterator<Item = Slot> {
        self.outputs.iter().flatten().copied()
    }
}

pub(super) fn required<T>(name: &str, attribute: Option<T>) -> Result<T> {
    let Some(attribute) = attribute else { bail!(Invalid, "attribute {name:?} is missing") };
    Ok(attribute)
}

/// A position among this many, where a negative one counts from the end.
pub(super) fn axis_among(axis: i64, rank: usize) -> Result<isize> {
    match axis.checked_add(if axis < 0 { rank as i64 } else { 0 }) {
        Some(position) if (0..rank as i64).contains(&position) => Ok(position as isize),
        _ => bail!(Invalid, "axis {axis} is outside a tensor of {rank} axes"),
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}
