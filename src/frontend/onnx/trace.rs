//! Turns nodes into operations on tensors, for the arrays of one run.
//!
//! Sizes, and the small tensors that follow from them, are worked out as the nodes are traced. A node that needs the
//! elements of any other tensor has to wait until the program so far has run: the graph is [cut](super::cut) there.

use std::cell::{Cell, RefCell};

use hashbrown::{HashMap, HashSet};

use super::constant::{Constant, Data};
use super::element::{Element, Narrow};
use super::graph::{Graph, Node, Slot};
use super::model::Parts;
use super::operators::{Call, Run, unpacked};
use super::plan::{Frame, Member, Plan, Source, Variable};
use super::symbols::{History, Symbols};
use super::{Array, Dimension, Value};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::frontend::data::element_count;
use crate::frontend::{Buffer, Builder, Tensor};
use crate::sort::Sort;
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

/// A tensor that shows an array.
pub(super) struct Import<'b> {
    pub tensor: Tensor<'b>,
    pub member: Member,
    pub buffer: String,
    pub room: Vec<u64>,
    /// Whether the tensor has more appended, in place.
    pub is_grown: bool,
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

    /// Takes in what the part before has left, with the sizes as that one knows them.
    pub fn inherit(&self, before: &Plan) -> Result<()> {
        for variable in &before.variables {
            let Variable { name, min, max, .. } = variable;
            _ = self.builder.var_like(name, *min, *max, self.frame.variables.get(name).copied().unwrap_or(*min));
            self.symbols.borrow_mut().variables.push(Variable { source: None, ..variable.clone() });
        }
        for (&slot, kept) in &before.kept {
            let value = kept.try_map(|position, kept| {
                let mut sizes = Vec::new();
                for &formula in &kept.sizes {
                    let (size, symbols) =
                        (before.formulas.value(formula, self.builder), &mut *self.symbols.borrow_mut());
                    let size = if symbols.are_fixed {
                        self.builder.constant(DType::INDEX, size.fixed())
                    } else {
                        size.to_size()
                    };
                    if size.known().is_none() && !symbols.known.iter().any(|known| known.is_same(size)) {
                        symbols.known.push(size);
                    }
                    sizes.push(size);
                }
                Ok(self.import((slot, position), kept.element, &sizes))
            })?;
            self.entries.borrow_mut().insert(slot, Entry { value, is_known: false });
        }
        Ok(())
    }

    /// Takes in the other values of the frame, and says what they are.
    pub fn receive(&self) -> Result<Vec<(Slot, Value<(Element, usize)>)>> {
        let fresh: Vec<_> =
            self.frame.values.iter().filter(|(slot, _)| !self.entries.borrow().contains_key(*slot)).collect();
        let symbol = |member: Member, axis: usize, size: u64| {
            let port =
                self.model.graph.inputs.iter().position(|&slot| slot == member.0).map(|at| &self.model.inputs[at]);
            let name = match port.and_then(|port| port.shape()?.get(axis)) {
                Some(Dimension::Named(name)) => Some(&**name),
                _ => None,
            };
            self.symbols.borrow_mut().symbol(Source::Size(member, axis), DType::INDEX, size, name)
        };
        let mut axes = Vec::new();
        for &(&slot, value) in &fresh {
            for (position, array) in value.members().iter().enumerate() {
                axes.extend(array.shape().iter().enumerate().map(|(axis, &size)| (size, (slot, position), axis)));
            }
        }
        // A sum comes after its terms.
        axes.order();
        let sizes: HashMap<_, _> =
            axes.into_iter().map(|(size, member, axis)| ((member, axis), symbol(member, axis, size))).collect();
        let mut given = Vec::new();
        for (&slot, value) in fresh {
            let import = |position: usize, array: &Array| {
                let sizes: Vec<_> = (0..array.shape().len()).map(|axis| sizes[&((slot, position), axis)]).collect();
                Ok(self.import((slot, position), array.element, &sizes))
            };
            let entry = Entry { value: value.try_map(import)?, is_known: false };
            self.entries.borrow_mut().insert(slot, entry);
            given.push((slot, value.try_map(|_, array| Ok((array.element, array.shape().len())))?));
        }
        Ok(given)
    }

    fn import(&self, member: Member, element: Element, sizes: &[Number<'b>]) -> Typed<'b> {
        let tensor = match self.frame.array(member).filter(|_| !is_empty(self.builder, sizes)) {
            Some(array) => self.declare(member, array, sizes, false),
            None => self.builder.full(element.dtype(), sizes, 0),
        };
        Typed::of(tensor, element)
    }

    fn declare(&self, member: Member, array: &Array, sizes: &[Number<'b>], is_grown: bool) -> Tensor<'b> {
        let least: Vec<u64> = sizes.iter().map(|size| size.most()).collect();
        let room =
            array.room().filter(|room| room.iter().zip(&least).all(|(own, least)| own >= least)).unwrap_or(&least);
        let (name, dtype) =
            (self.buffer_name(&self.model.values.names[member.0], Some(member.0)), array.element.dtype());
        let buffer =
            if is_grown { self.builder.state(&name, dtype, room) } else { self.builder.input(&name, dtype, room) };
        let tensor = start_of(buffer.tensor(), sizes);
        self.imports.borrow_mut().push(Import { tensor, member, buffer: name, room: room.to_vec(), is_grown });
        tensor
    }

    /// The array that a tensor shows, as it is.
    fn member_of(&self, tensor: Tensor<'b>) -> Option<Member> {
        self.imports
            .borrow()
            .iter()
            .find(|import| import.tensor.is_same(tensor) && !import.is_grown)
            .map(|import| import.member)
    }

    /// `old` and then `new` along an axis. An input of the model that grows from run to run stays where it is.
    pub fn append(&self, old: Tensor<'b>, new: Tensor<'b>, axis: isize) -> Tensor<'b> {
        let (whole, length) = (old.concat(new, axis), old.size(axis));
        let member = self
            .member_of(old)
            .filter(|member| length.known().is_none() && self.model.graph.inputs.contains(&member.0));
        let Some((member, array)) = member.and_then(|member| Some((member, self.frame.array(member)?))) else {
            return whole;
        };
        if self.builder.check().is_err() || whole.is_same(old) {
            return whole;
        }
        let sizes = whole.shape();
        _ = self.declare(member, array, &sizes, true);
        let mut imports = self.imports.borrow_mut();
        let Some(import) = imports.last_mut() else { return whole };
        let buffer = self.builder.state(&import.buffer, old.dtype(), &import.room);
        let tail = start_of(buffer.tensor(), &sizes).slice(axis, length, new.size(axis));
        tail.assign(new.broadcastable(&tail.shape()));
        import.tensor = start_of(buffer.tensor(), &sizes);
        import.tensor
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

/// The start of each axis.
fn start_of<'b>(whole: Tensor<'b>, sizes: &[Number<'b>]) -> Tensor<'b> {
    let cut = |tensor: Tensor<'b>, (axis, &size): (isize, &Number<'b>)| {
        if tensor.size(axis).is_same(size) { tensor } else { tensor.slice(axis, 0, size) }
    };
    (0..).zip(sizes).fold(whole, cut)
}

/// Whether a shape has no elements for the examples. It is then assumed to have none.
pub(super) fn is_empty<'b>(builder: &'b Builder, sizes: &[Number<'b>]) -> bool {
    sizes.iter().any(|size| size.example() == 0) && builder.product(sizes).is(0)
}
