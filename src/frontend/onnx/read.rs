//! From a file's messages to graphs. Whatever is not supported is noted, and reading goes on.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::constant::{Constant, Files};
use super::graph::{Attribute, Graph, Node, Slot};
use super::operators::{self, NEWEST_OPSET};
use super::{idioms, loops, order, proto};
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::frontend::HostTensor;
use crate::frontend::files::excerpt;
use crate::uop::Scalar;

/// Nodes, values and attributes in a model, with its functions expanded.
const MOST_PARTS: usize = 1 << 22;
/// Graphs and functions within each other.
const DEEPEST: usize = 32;

/// What is known of each value.
#[derive(Debug, Default)]
pub(super) struct Values {
    /// No two are alike.
    pub names: Vec<String>,
    pub constants: Vec<Option<Constant>>,
    slots: HashMap<String, Slot>,
}

impl Values {
    pub fn add(&mut self, name: &str) -> Slot {
        let (slot, mut name) = (self.names.len(), name.to_owned());
        while name.is_empty() || self.slots.contains_key(&name) {
            name = format!("{name}.{slot}");
        }
        self.slots.insert(name.clone(), slot);
        self.names.push(name);
        self.constants.push(None);
        slot
    }

    pub fn slot(&self, name: &str) -> Option<Slot> {
        self.slots.get(name).copied()
    }
}

/// The names of a graph or a function, and what its nodes inherit.
struct Scope<'a, 'p> {
    /// An input of a function that its call leaves out is `None`.
    names: HashMap<&'p str, Option<Slot>>,
    outer: Option<&'a Scope<'a, 'p>>,
    opsets: &'p [proto::Opset],
    /// The attributes of the function's call.
    arguments: &'a [(String, Attribute)],
    depth: usize,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        let scopes = std::iter::successors(Some(self), |scope| scope.outer);
        match scopes.filter_map(|scope| scope.names.get(name)).next() {
            Some(&slot) => Ok(slot),
            None if name.is_empty() => Ok(None),
            None => bail!(Invalid, "nothing defines the value {:?}", excerpt(name)),
        }
    }
}

pub(super) struct Reader<'p> {
    pub files: Files<'p>,
    pub values: Values,
    /// What is not supported, and the node that needs it.
    pub missing: Vec<(String, String)>,
    model: &'p proto::Model,
    functions: HashMap<[&'p str; 3], &'p proto::Function>,
    /// Of every graph. A constant among them is only a default.
    inputs: HashSet<Slot>,
    graphs: usize,
    parts: usize,
}

pub(super) fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

impl<'p> Reader<'p> {
    pub fn new(model: &'p proto::Model, files: Files<'p>) -> Self {
        let keyed =
            |function: &'p proto::Function| ([domain(&function.domain), &function.name, &function.overload], function);
        let functions = model.functions.iter().map(keyed).collect();
        Self {
            files,
            values: Values::default(),
            missing: Vec::new(),
            model,
            functions,
            inputs: HashSet::new(),
            graphs: 0,
            parts: 0,
        }
    }

    pub fn main_graph(&mut self, graph: &'p proto::Graph) -> Result<Graph> {
        let opsets = &self.model.opset_import;
        self.graph(graph, &Scope { names: HashMap::new(), outer: None, opsets, arguments: &[], depth: 0 })
    }

    /// `None` for what is not supported, which is noted.
    pub fn noting<T>(&mut self, user: &str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.missing.push((error.message().into(), user.into()));
                Ok(None)
            }
            other => other.map(Some).map_err(|error| error.context(user)),
        }
    }

    fn spend(&mut self, parts: usize) -> Result<()> {
        self.parts = self.parts.saturating_add(parts + 1);
        ensure!(self.parts <= MOST_PARTS, Limit, "the model has over {MOST_PARTS} nodes, values and attributes");
        Ok(())
    }

    fn graph(&mut self, graph: &'p proto::Graph, outer: &Scope<'_, 'p>) -> Result<Graph> {
        let mut scope = Scope { names: HashMap::new(), outer: Some(outer), depth: outer.depth + 1, ..*outer };
        self.spend(graph.input.len() + graph.output.len() + graph.initializer.len() + graph.sparse_initializer.len())?;
        let inputs =
            graph.input.iter().map(|input| self.define(&input.name, &mut scope)).collect::<Result<Vec<_>>>()?;
        self.inputs.extend(&inputs);
        let mut constants = Vec::new();
        for tensor in &graph.initializer {
            constants.push((&*tensor.name, self.files.constant(tensor)));
        }
        for tensor in &graph.sparse_initializer {
            constants.push((tensor.values.as_ref().map_or("", |values| &values.name), self.files.sparse(tensor)));
        }
        for (name, constant) in constants {
            // An input of the same name has it as its default.
            let slot = scope.names.get(name).copied().flatten().map_or_else(|| self.define(name, &mut scope), Ok)?;
            self.values.constants[slot] = self.noting(&format!("initializer {:?}", excerpt(name)), constant)?;
        }
        let mut nodes = Vec::new();
        self.nodes(&graph.node, &mut scope, &mut nodes)?;
        let mut outputs = Vec::new();
        for output in &graph.output {
            let Some(slot) = scope.find(&output.name)? else { bail!(Invalid, "an output of a graph has no value") };
            outputs.push(slot);
        }
        self.ordered(inputs, outputs, nodes)
    }

    pub fn ordered(&mut self, inputs: Vec<Slot>, outputs: Vec<Slot>, mut nodes: Vec<Node>) -> Result<Graph> {
        idioms::join(&mut nodes)?;
        let nodes = order::needed_in_order(nodes, &outputs)?;
        let mut seen: HashSet<Slot> = nodes.iter().flat_map(Node::results).chain(inputs.iter().copied()).collect();
        let read = nodes.iter().flat_map(Node::reads).map(|(slot, _)| slot).chain(outputs.iter().copied());
        let may_change = |slot: &Slot| self.values.constants[*slot].is_none() || self.inputs.contains(slot);
        let captured = read.filter(may_change).filter(|&slot| seen.insert(slot)).collect();
        self.graphs += 1;
        Ok(Graph { number: self.graphs, inputs, outputs, nodes, captured })
    }

    fn define(&mut self, name: &'p str, scope: &mut Scope<'_, 'p>) -> Result<Slot> {
        let slot = self.values.add(name);
        let is_new = name.is_empty() || scope.names.insert(name, Some(slot)).is_none();
        ensure!(is_new, Invalid, "the value {:?} is defined twice", excerpt(name));
        Ok(slot)
    }

    /// All names come first, as a file need not have its nodes in order.
    fn nodes(&mut self, nodes: &'p [proto::Node], scope: &mut Scope<'_, 'p>, read: &mut Vec<Node>) -> Result<()> {
        ensure!(
            scope.depth <= DEEPEST,
            Limit,
            "graphs and functions nest over {DEEPEST} deep, or a function calls itself"
        );
        for node in nodes {
            self.spend(node.input.len() + node.output.len() + node.attribute.len())?;
            for name in node.output.iter().filter(|name| !name.is_empty()) {
                self.define(name, scope)?;
            }
        }
        for node in nodes {
            let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
            let label = format!("{} node {:?}", excerpt(&node.op_type), excerpt(name.map_or("", |name| name)));
            match self.node(node, label.as_str().into(), scope, read) {
                // The innermost node is the one to name.
                Err(error) if error.kind() == ErrorKind::Limit => return Err(error),
                result => _ = self.noting(&label, result)?,
            }
        }
        Ok(())
    }

    fn node(
        &mut self,
        node: &'p proto::Node,
        label: Arc<str>,
        scope: &Scope<'_, 'p>,
        read: &mut Vec<Node>,
    ) -> Result<()> {
        let slots = |names: &[String]| names.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>();
        let (inputs, outputs, mut attributes) = (slots(&node.input)?, slots(&node.output)?, Vec::new());
        for attribute in &node.attribute {
            let value = match &*attribute.ref_attr_name {
                "" => Some(self.attribute(attribute, scope)?),
                name => scope.arguments.iter().find(|(own, _)| own == name).map(|(_, value)| value.clone()),
            };
            attributes.extend(value.map(|value| (attribute.name.clone(), value)));
        }
        let (domain, name) = (domain(&node.domain), &*node.op_type);
        let version =
            |opsets: &[proto::Opset]| Some(opsets.iter().find(|opset| self::domain(&opset.domain) == domain)?.version);
        let opset = version(scope.opsets).or(version(&self.model.opset_import));
        let mut made =
            Node { label, operator: operators::identity(), opset: opset.unwrap_or(1), inputs, outputs, attributes };
        if let Some(&function) = self.functions.get(&[domain, name, &node.overload]) {
            return self.expand(function, made, scope.depth, read);
        }
        if (domain, name) == ("", "Constant") {
            let constant = literal(&made)?;
            made.results().for_each(|slot| self.values.constants[slot] = Some(constant.clone()));
            return Ok(());
        }
        made.operator = operators::find(domain, name)?;
        ensure!(opset.is_some(), Invalid, "the model imports no opset for its domain");
        let is_known = !domain.is_empty() || made.opset <= NEWEST_OPSET;
        ensure!(is_known, Unsupported, "opset {} is not supported; the newest is {NEWEST_OPSET}", made.opset);
        made.operator.admit(&made)?;
        loops::rewrite(self, made, read)
    }

    fn expand(
        &mut self,
        function: &'p proto::Function,
        mut call: Node,
        depth: usize,
        read: &mut Vec<Node>,
    ) -> Result<()> {
        let fits = call.inputs.len() <= function.input.len() && call.outputs.len() <= function.output.len();
        ensure!(fits, Invalid, "it has more inputs or outputs than its function");
        self.spend(function.input.len() + function.attribute_proto.len())?;
        let given =
            function.input.iter().enumerate().map(|(at, name)| (&**name, call.inputs.get(at).copied().flatten()));
        let opsets = &function.opset_import;
        let scope = Scope { names: given.collect(), outer: None, opsets, arguments: &[], depth: depth + 1 };
        for default in &function.attribute_proto {
            call.attributes.push((default.name.clone(), self.attribute(default, &scope)?));
        }
        let mut scope = Scope { arguments: &call.attributes, ..scope };
        self.nodes(&function.node, &mut scope, read)?;
        for (name, &output) in function.output.iter().zip(&call.outputs) {
            let (inputs, label) = (vec![scope.find(name)?], call.label.clone());
            read.push(Node { label, inputs, outputs: vec![output], attributes: Vec::new(), ..call });
        }
        Ok(())
    }

    fn attribute(&mut self, attribute: &'p proto::Attribute, scope: &Scope<'_, 'p>) -> Result<Attribute> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        // A function's lists and tensors are read again for each call.
        if scope.depth > 1 {
            let held = attribute.t.as_deref().map_or(0, prost::Message::encoded_len).min(1 << 20);
            self.spend((attribute.ints.len() + attribute.floats.len() + attribute.s.len() + held) / 256)?;
        }
        Ok(match (attribute.kind, &attribute.t, &attribute.g, &attribute.sparse_tensor) {
            (1, ..) => Attribute::Float(attribute.f),
            (2, ..) => Attribute::Int(attribute.i),
            (3, ..) => Attribute::Text(text(&attribute.s).into()),
            (4, Some(tensor), ..) => Attribute::Tensor(self.files.constant(tensor)?.into()),
            (5, _, Some(graph), _) => Attribute::Graph(self.graph(graph, scope)?.into()),
            (6, ..) => Attribute::Floats(attribute.floats[..].into()),
            (7, ..) => Attribute::Ints(attribute.ints[..].into()),
            (8, ..) => Attribute::Texts(attribute.strings.iter().map(|bytes| text(bytes)).collect()),
            (11, .., Some(tensor)) => Attribute::Tensor(self.files.sparse(tensor)?.into()),
            _ => Attribute::Other,
        })
    }
}

/// The value of a `Constant` node.
fn literal(node: &Node) -> Result<Constant> {
    let ints =
        |shape: &[u64], all: &[i64]| HostTensor::from_lanes(Scalar::I64, shape, all.iter().map(|&one| one as u64));
    let floats = |shape: &[u64], all: &[f32]| {
        HostTensor::from_lanes(Scalar::F32, shape, all.iter().map(|one| one.to_bits().into()))
    };
    let tensor = match &node.attributes[..] {
        [(_, Attribute::Tensor(constant))] => return Ok((**constant).clone()),
        [(_, Attribute::Int(one))] => ints(&[], &[*one]),
        [(_, Attribute::Ints(all))] => ints(&[all.len() as u64], all),
        [(_, Attribute::Float(one))] => floats(&[], &[*one]),
        [(_, Attribute::Floats(all))] => floats(&[all.len() as u64], all),
        [(_, Attribute::Text(_) | Attribute::Texts(_))] => bail!(Unsupported, "the type string is not supported"),
        _ => bail!(Invalid, "it must have one attribute, with its value"),
    };
    tensor.map(Constant::of)
}
