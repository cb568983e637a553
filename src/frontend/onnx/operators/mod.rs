//! The operators, as operations on tensors. Each file has a table of its own.

mod attention;
mod call;
mod casts;
mod control;
mod elementwise;
mod host;
mod indexing;
mod linear;
mod movement;
mod norms;
mod packed;
mod quantised;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sequences;
mod signals;
mod windows;

use std::fmt;
use std::sync::LazyLock;

use hashbrown::HashMap;

pub(super) use call::Call;
pub(super) use control::SCAN;
pub(super) use packed::unpacked;
pub(super) use quantised::Quantised;

use super::graph::Node;
use super::plan::Frame;
use super::trace::{Entry, Stop, Traced, Typed};
use super::{Array, Session, Value};
use crate::error::{Result, bail, ensure};
use crate::frontend::Tensor;
use crate::frontend::files::excerpt;
use crate::sort::Sort;

/// The newest version of the default domain whose operators are known.
pub const NEWEST_OPSET: i64 = 29;
/// As many inputs as a node has.
const ANY: usize = usize::MAX;

pub(super) struct Operator {
    /// After its domain and a dot, unless that is the default one.
    name: &'static str,
    most_inputs: usize,
    /// Their names, with spaces between. A node with any other is refused, as it might mean something else.
    attributes: &'static str,
    pub run: Run,
    /// The input of which only the type and the shape count.
    pub shape_only: Option<usize>,
    pub is_random: bool,
}

type Interprets = fn(&mut Session, &Node, Vec<Value>, &Frame) -> Result<Vec<Value>>;

#[derive(Clone, Copy)]
pub(super) enum Run {
    Map(for<'b> fn(Tensor<'b>) -> Tensor<'b>),
    Zip(for<'b> fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>),
    /// From tensors to one tensor, or to several. A narrow type passes from the first input to the results.
    One(for<'a, 'b> fn(&Call<'a, 'b>) -> Result<Tensor<'b>>),
    Many(for<'a, 'b> fn(&Call<'a, 'b>) -> Result<Vec<Tensor<'b>>>),
    /// From tensors to one that states its own type.
    Retypes(for<'a, 'b> fn(&Call<'a, 'b>) -> Result<Typed<'b>>),
    /// On sequences and optional values too.
    Values(for<'a, 'b> fn(&Call<'a, 'b>) -> Result<Vec<Traced<'b>>>),
    /// Its results' sizes depend on data.
    Host(fn(&Node, &[Value]) -> Result<Vec<Array>>),
    /// Its graph is traced in its place where that can be done, and is otherwise run by the session.
    Control(for<'a, 'b> fn(&Call<'a, 'b>) -> Result<Vec<Entry<'b>>>, Interprets),
    /// These two [become loops](super::loops) as they are read.
    Scan,
    Recurrent(&'static Recurrence),
}

/// The state and the context are sequences.
pub(super) struct Recurrence {
    /// From the node's inputs to the count of steps, the first state and the context.
    pub start: Operator,
    /// From a step's number, the state and the context to the next state and a row of each stacked output.
    pub step: Operator,
    /// From the last state, the context and the stacks to the node's outputs.
    pub finish: Operator,
    /// The outputs that have a row for each step.
    pub stacked: &'static [usize],
}

const fn op(name: &'static str, most_inputs: usize, attributes: &'static str, run: Run) -> Operator {
    Operator { name, most_inputs, attributes, run, shape_only: None, is_random: false }
}

fn all() -> impl Iterator<Item = &'static Operator> {
    let tables: [&[Operator]; 18] = [
        attention::OPERATORS,
        casts::OPERATORS,
        control::OPERATORS,
        elementwise::OPERATORS,
        host::OPERATORS,
        indexing::OPERATORS,
        linear::OPERATORS,
        movement::OPERATORS,
        norms::OPERATORS,
        packed::OPERATORS,
        quantised::OPERATORS,
        random::OPERATORS,
        recurrent::OPERATORS,
        reductions::OPERATORS,
        resize::OPERATORS,
        sequences::OPERATORS,
        signals::OPERATORS,
        windows::OPERATORS,
    ];
    tables.into_iter().flatten()
}

/// The domain and the name of each supported operator, in order. The default domain's name is empty.
pub fn operators() -> Vec<(&'static str, &'static str)> {
    let mut names: Vec<_> = all().map(Operator::qualified).chain([("", "Constant")]).collect();
    names.order();
    names
}

pub(super) fn find(domain: &str, name: &str) -> Result<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<(&str, &str), &Operator>> =
        LazyLock::new(|| all().map(|operator| (operator.qualified(), operator)).collect());
    let Some(operator) = BY_NAME.get(&(domain, name)) else {
        let dot = if domain.is_empty() { "" } else { "." };
        bail!(
            Unsupported,
            "operator {}{dot}{} is not supported",
            excerpt(domain).escape_debug(),
            excerpt(name).escape_debug()
        )
    };
    Ok(operator)
}

pub(super) fn identity() -> &'static Operator {
    &sequences::OPERATORS[0]
}

impl Operator {
    const fn reading_shape_of(self, input: usize) -> Self {
        Self { shape_only: Some(input), ..self }
    }

    const fn random(self) -> Self {
        Self { is_random: true, ..self }
    }

    fn qualified(&self) -> (&'static str, &'static str) {
        self.name.rsplit_once('.').unwrap_or(("", self.name))
    }

    /// Refuses a node with an input or an attribute that it does not know.
    pub fn admit(&self, node: &Node) -> Result<()> {
        let name = self.name;
        if let Some(last) = node.inputs.iter().rposition(Option::is_some) {
            ensure!(last < self.most_inputs, Unsupported, "input {last} of {name} is not supported");
        }
        // Before opset 7 a node could say which of its inputs it may overwrite.
        let is_known =
            |given: &str| given == "consumed_inputs" || self.attributes.split(' ').any(|known| known == given);
        if let Some((other, _)) = node.attributes.iter().find(|(given, _)| !is_known(given)) {
            bail!(Unsupported, "attribute {:?} of {name} is not supported", excerpt(other));
        }
        Ok(())
    }

    pub fn apply<'b>(&self, call: &Call<'_, 'b>) -> Result<Vec<Traced<'b>>> {
        if let Run::Values(run) = self.run {
            return run(call);
        }
        call.inputs.iter().flatten().try_for_each(|entry| entry.value.tensor().map(drop))?;
        let tensors = match self.run {
            Run::Map(run) => vec![run(call.input(0)?)],
            Run::Zip(run) => vec![run(call.input(0)?, call.input(1)?)],
            Run::One(run) => vec![run(call)?],
            Run::Many(run) => run(call)?,
            Run::Retypes(run) => return Ok(vec![Value::Tensor(run(call)?)]),
            _ => return Err(call.tracer.stop(Stop::Host)),
        };
        let narrow = |tensor: Tensor<'b>| call.typed(0).filter(|first| first.tensor.dtype() == tensor.dtype())?.narrow;
        Ok(tensors.into_iter().map(|tensor| Value::Tensor(Typed { narrow: narrow(tensor), ..tensor.into() })).collect())
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
