//! Turns nodes into operations on tensors, for the arrays of one run.
//!
//! Sizes, and the small tensors that follow from them, are worked out as the nodes are traced. A node that needs the
//! elements of any other tensor has to wait until the program so far has run: the graph is [cut](super::cut) there.

use std::cell::{Cell, RefCell};

use hashbrown::{HashMap, HashSet};

use super::Value;
use super::constant::{Constant, Data};
use super::element::{Element, Narrow};
use super::graph::{Graph, Node, Slot};
use super::imports::Import;
use super::model::Parts;
use super::operators::{Call, Run, unpacked};
use super::plan::{Frame, Source};
use super::symbols::{History, Symbols};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::frontend::data::element_count;
use crate::frontend::{Buffer, Builder, Tensor};
use crate::uop::DType;

/// A size, or any other scalar that only constants and variables decide.
pub(super) type Number<'b> = crate::frontend::Value<'b>;
pub(super) type Traced<'b> = Value<Typed<'b>>;

/// The most elements of an array that a program can be made for.
const MOST_READ: u64 = 1 << 12;

#[derive(Clone, Copy)]
pub(super) struct Typed<'b> {
    pub tensor: Tensor<'b>,
    pub narrow: Option<Narrow>,
    /// What it was dequantised from, so that a product can take the integers.
    pub quantised: Option<super::operators::Quantised<'b>>,
}

impl<'b> Typed<'b> {
    pub fn of(tensor: Tensor<'b>, element: Element) -> Self {
        Self { tensor, narrow: element.narrow, quantised: None }
    }

    pub fn element(self) -> Element {
        Element { held: self.tensor.dtype().scalar(), narrow: self.narrow }
    }
}

impl<'b> From<Tensor<'b>> for Typed<'b> {
    fn from(tensor: Tensor<'b>) -> Self {
        Self { tensor, narrow: None, quantised: None }
    }
}

impl<'b> From<Tensor<'b>> for Traced<'b> {
    fn from(tensor: Tensor<'b>) -> Self {
        Self::Tensor(tensor.into())
    }
}

#[derive(Clone)]
pub(super) struct Entry<'b> {
    pub value: Traced<'b>,
    /// Whether only constants and shapes decide it.
    pub is_known: bool,
}

/// Why a node cannot be traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// It needs the elements of this value, which the program computes.
    Read(Slot),
    /// The session has to run it.
    Host,
}

pub(super) struct Tracer<'b> {
    pub model: &'b Parts,
    pub builder: &'b Builder,
    pub frame: &'b Frame,
    pub symbols: RefCell<Symbols<'b>>,
    pub entries: RefCell<HashMap<Slot, Entry<'b>>>,
    pub imports: RefCell<Vec<Import<'b>>>,
    /// Whether each check has failed, and what that means.
    pub faults: RefCell<Vec<(Tensor<'b>, String)>>,
    pub seed: RefCell<Option<(Buffer<'b>, String, String)>>,
    /// The nodes so far.
    pub traced: Cell<usize>,
    stop: Cell<Option<Stop>>,
    buffers: RefCell<HashSet<String>>,
}

impl<'b> Tracer<'b> {
    pub fn new(
        model: &'b Parts,
        builder: &'b Builder,
        frame: &'b Frame,
        history: &'b mut History,
        are_fixed: bool,
    ) -> Self {
        let (variables, expected, known, terms) = Default::default();
        Self {
            model,
            builder,
            frame,
            symbols: RefCell::new(Symbols { builder, history, are_fixed, variables, expected, known, terms }),
            entries: RefCell::default(),
            imports: RefCell::default(),
            faults: RefCell::default(),
            seed: RefCell::default(),
            traced: Cell::new(0),
            stop: Cell::new(None),
            buffers: RefCell::default(),
        }
    }

    /// A name that no other buffer has, and no value but the one of this slot.
    pub fn buffer_name(&self, stem: &str, slot: Option<Slot>) -> String {
        let (mut taken, mut name) = (self.buffers.borrow_mut(), stem.to_owned());
        while self.model.values.slot(&name).is_some_and(|own| Some(own) != slot) || !taken.insert(name.clone()) {
            name = format!("{name}.{}", taken.len());
        }
        name
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.model.values.constants[slot].is_some() || self.entries.borrow().contains_key(&slot)
    }

    pub fn entry(&self, slot: Slot) -> Result<Entry<'b>> {
        if let Some(entry) = self.entries.borrow().get(&slot) {
            return Ok(entry.clone());
        }
        let name = &self.model.values.names[slot];
        let Some(constant) = &self.model.values.constants[slot] else {
            bail!(Invalid, "the value {name:?} is not there")
        };
        let entry =
            Entry { value: Value::Tensor(Typed::of(self.constant(name, constant), constant.element)), is_known: true };
        self.entries.borrow_mut().insert(slot, entry.clone());
        Ok(entry)
    }

    fn constant(&self, name: &str, constant: &Constant) -> Tensor<'b> {
        let (dtype, shape) = (constant.element.dtype(), &constant.shape[..]);
        if let Some(lane) = constant.uniform().or(shape.contains(&0).then_some(0)) {
            return self.builder.full(dtype, shape, self.builder.of_lane(dtype, lane));
        }
        self.buffers.borrow_mut().insert(name.into());
        let (Data::Stored(stored), Some(Narrow::Int(bits))) = (&constant.data, constant.element.narrow) else {
            return self.builder.weight(name, dtype, shape).tensor();
        };
        let bytes = self.builder.weight(name, DType::U8, stored.shape()).tensor();
        match shape.split_last() {
            Some((&last, rows)) if (last * u64::from(bits)).is_multiple_of(8) => {
                unpacked(bytes.reshape([rows, &[last * u64::from(bits) / 8]].concat()), bits, dtype).flatten(-2, -1)
            }
            _ => unpacked(bytes, bits, dtype).reshape([-1]).slice(0, 0, element_count(shape)).reshape(shape),
        }
    }

    /// The elements of a tensor that constants and shapes decide, if they are few.
    pub fn known(&self, tensor: Tensor<'b>) -> Option<Vec<Number<'b>>> {
        let values = &self.model.values;
        tensor.elements(&|name, position| match &values.constants[values.slot(name)?].as_ref()?.data {
            Data::Held(tensor) => tensor.lane(position),
            Data::Stored(_) => None,
        })
    }

    /// The elements of a value. The program is then made for them.
    pub fn read(&self, slot: Slot) -> Result<Vec<Number<'b>>> {
        let entry = self.entry(slot)?;
        let tensor = entry.value.tensor()?.tensor;
        let count = element_count(&tensor.example_shape());
        ensure!(count <= MOST_READ, Limit, "a list of {count} sizes or settings is past the limit of {MOST_READ}");
        if let Some(elements) = (entry.is_known || count == 0).then(|| self.known(tensor)).flatten() {
            return Ok(elements);
        }
        let found = self.member_of(tensor).and_then(|member| Some((member, self.frame.array(member)?)));
        let Some((member, array)) = found else { return Err(self.stop(Stop::Read(slot))) };
        tensor.shape().into_iter().for_each(|size| _ = size.fixed());
        let symbol = |(position, lane)| {
            self.symbols.borrow_mut().symbol(Source::Element(member, position), tensor.dtype(), lane, None)
        };
        Ok((0..).zip(array.to_host()?.lanes()).map(symbol).collect())
    }

    /// The error that unwinds a node which cannot be traced.
    pub fn stop(&self, stop: Stop) -> Error {
        self.stop.set(Some(stop));
        Error::new(
            ErrorKind::Unsupported,
            "a size in its graph depends on data, which is not supported for this operator",
        )
    }

    /// The stop that an error stands for, if it is one.
    pub fn take_stop(&self) -> Option<Stop> {
        self.stop.take()
    }

    /// Whether a node's results follow from constants and shapes.
    pub fn is_known(&self, node: &Node) -> bool {
        let entries = self.entries.borrow();
        let is_known =
            |(slot, needs_data): (Slot, bool)| !needs_data || entries.get(&slot).is_none_or(|entry| entry.is_known);
        !node.operator.is_random && node.reads().all(is_known)
    }

    pub fn node(&self, node: &Node) -> Result<()> {
        self.traced.set(self.traced.get() + 1);
        let results = self.results(node);
        // What fails after a mistake only follows from it.
        let results = self.builder.check().and(results).map_err(|error| error.context(node))?;
        if let Some(extra) = (results.len()..node.outputs.len()).find(|&output| node.wants(output)) {
            bail!(Unsupported, "{node}: output {extra} is not supported");
        }
        let mut entries = self.entries.borrow_mut();
        entries.extend(node.outputs.iter().zip(results).filter_map(|(&slot, entry)| Some((slot?, entry))));
        Ok(())
    }

    fn results(&self, node: &Node) -> Result<Vec<Entry<'b>>> {
        let inputs =
            node.inputs.iter().map(|slot| slot.map(|slot| self.entry(slot)).transpose()).collect::<Result<_>>()?;
        let call = Call { tracer: self, builder: self.builder, node, inputs };
        if let Run::Control(run, _) = node.operator.run {
            return run(&call);
        }
        let is_known = self.is_known(node);
        let entry = |value: Traced<'b>| match value {
            Value::Tensor(typed) if is_known => Entry { value: Value::Tensor(self.as_literal(typed)), is_known },
            value => Entry { value, is_known },
        };
        Ok(node.operator.apply(&call)?.into_iter().map(entry).collect())
    }

    /// A single known element needs no kernel, and keeps the next one's way back short.
    fn as_literal(&self, typed: Typed<'b>) -> Typed<'b> {
        let (tensor, sizes) = (typed.tensor, typed.tensor.shape());
        let is_single =
            sizes.iter().all(|size| size.known() == Some(1)) && !tensor.uniform().is_some_and(Number::is_constant);
        match is_single.then(|| self.known(tensor)).flatten().as_deref() {
            Some(&[only]) => Typed { tensor: self.builder.full(tensor.dtype(), sizes, only), ..typed },
            _ => typed,
        }
    }

    /// Traces a graph as a part of the one around it. If it would need a cut, the session has to run its node.
    pub fn inline(&self, graph: &Graph, arguments: Vec<Entry<'b>>) -> Result<Vec<Entry<'b>>> {
        self.trace_graph(graph, arguments).inspect_err(|_| self.stop.set(self.take_stop().map(|_| Stop::Host)))
    }

    /// Like [`Tracer::inline`], for a node that the session cannot run.
    pub fn inline_only(&self, graph: &Graph, arguments: Vec<Entry<'b>>) -> Result<Vec<Entry<'b>>> {
        self.trace_graph(graph, arguments).inspect_err(|_| self.stop.set(None))
    }

    fn trace_graph(&self, graph: &Graph, arguments: Vec<Entry<'b>>) -> Result<Vec<Entry<'b>>> {
        let (taken, given) = (graph.inputs.len(), arguments.len());
        ensure!(taken == given, Invalid, "its graph takes {taken} inputs, but gets {given}");
        self.entries.borrow_mut().extend(graph.inputs.iter().copied().zip(arguments));
        graph.nodes.iter().try_for_each(|node| self.node(node))?;
        graph.outputs.iter().map(|&slot| self.entry(slot)).collect()
    }
}
