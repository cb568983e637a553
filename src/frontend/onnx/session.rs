//! Running a model: finding or making the program for each part of a graph, and the nodes between those.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cut::Request;
use super::graph::{Graph, Node};
use super::operators::Run;
use super::part::Part;
use super::plan::{Frame, Plan};
use super::symbols::History;
use super::{Model, Value};
use crate::error::{Result, bail, ensure};
use crate::frontend::builder::Evaluated;
use crate::frontend::{Capture, Interface};
use crate::uop::{Program, Role};
use crate::{CompileOptions, Device, Instance};

/// The programs that are kept for one part of a graph, and for all parts. The one that was not used for longest goes.
const MOST_VARIANTS: usize = 12;
const MOST_PROGRAMS: usize = 512;

/// A model on a device, with the programs that its runs have needed so far.
pub struct Session {
    model: Model,
    device: Device,
    options: CompileOptions,
    cached: Vec<Cached>,
    history: History,
    statistics: Statistics,
    /// Counts the uses of parts.
    clock: u64,
    timeout: Duration,
    deadline: Option<Instant>,
    /// The programs of this run, where those are asked for.
    recorded: Option<Vec<Program>>,
    drew_random: Option<String>,
}

/// Where a part starts: at the start of the graph of this number, or after the part that was made at this time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Graph(usize),
    After(u64),
}

struct Cached {
    start: Start,
    made: u64,
    used: u64,
    part: Part,
}

/// What a session has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The programs that it has compiled.
    pub compiled: usize,
    /// Those of them that it still holds.
    pub held: usize,
    /// How often an output has been copied, to be an input with other strides or with more room.
    pub moved: usize,
    /// The launches of its last run.
    pub launches: usize,
    /// The time from nodes to kernels' source, over all programs.
    pub lower_time: Duration,
    /// The time from there to loaded code.
    pub compile_time: Duration,
    /// The time for linking them, and for reading and packing weights.
    pub link_time: Duration,
}

impl Session {
    pub(super) fn new(model: &Model, device: &Device, options: &CompileOptions) -> Self {
        Self {
            model: model.clone(),
            device: device.clone(),
            options: options.clone(),
            cached: Vec::new(),
            history: History::default(),
            statistics: Statistics::default(),
            clock: 0,
            timeout: Duration::from_secs(300),
            deadline: None,
            recorded: None,
            drew_random: None,
        }
    }

    /// Its model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Runs the model on these inputs, and gives each output by its name. Sizes that no program so far is right for are
    /// compiled first.
    pub fn run<N: AsRef<str>, V: Into<Value>>(
        &mut self,
        inputs: impl IntoIterator<Item = (N, V)>,
    ) -> Result<BTreeMap<String, Value>> {
        let given = inputs.into_iter().map(|(name, value)| (name.as_ref().to_owned(), value.into())).collect();
        let outputs = self.run_model(given).map_err(|error| self.model.blame(error))?;
        Ok(self.model.outputs().iter().map(|port| port.name().to_owned()).zip(outputs).collect())
    }

    /// The programs that a first run on these inputs would compile, in order, with the model's file as their data. There
    /// is one, unless a size or a branch depends on data. All but the last are run.
    pub fn programs(&self, inputs: BTreeMap<String, Value>) -> Result<Vec<Capture>> {
        let mut session = Self { recorded: Some(Vec::new()), ..Self::new(&self.model, &self.device, &self.options) };
        session.history.names_vary = self.history.names_vary;
        session.run_model(inputs).map_err(|error| self.model.blame(error))?;
        let data = self.model.paths().next();
        Ok(session.recorded.into_iter().flatten().map(|program| Capture::from(program).with_data(data)).collect())
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        Statistics {
            held: self.cached.iter().filter(|cached| cached.part.instance.is_some()).count(),
            ..self.statistics
        }
    }

    /// Makes each named dimension a variable from the first run on. Otherwise it is one once it has had two sizes.
    pub fn vary_sizes(&mut self) {
        self.history.names_vary = true;
    }

    /// Sets how long the loops of one run may go on before it fails; five minutes at first.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// A node that drew random numbers in the last run.
    pub(crate) fn random_node(&self) -> Option<&str> {
        self.drew_random.as_deref()
    }

    /// The instances that have run, in the order of their last use.
    #[cfg(feature = "cli")]
    pub(crate) fn instances(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.cached.sort_by_key(|cached| cached.used);
        self.cached.iter_mut().filter_map(|cached| cached.part.instance.as_mut())
    }

    fn run_model(&mut self, mut given: BTreeMap<String, Value>) -> Result<Vec<Value>> {
        let (model, mut frame) = (self.model.clone(), Frame::default());
        if let Some(stray) = given.keys().find(|name| !model.inputs().iter().any(|port| port.name() == *name)) {
            let names: Vec<&str> =
                model.inputs().iter().filter(|port| !port.has_default).map(|port| port.name()).take(12).collect();
            bail!(Binding, "the model has no input {stray:?}; it has {names:?}");
        }
        for (port, &slot) in model.inputs().iter().zip(&model.0.graph.inputs) {
            match given.remove(port.name()) {
                None if port.has_default => {}
                value => _ = frame.values.insert(slot, port.admit(value.unwrap_or(Value::Absent))?),
            }
        }
        (self.deadline, self.drew_random) = (Instant::now().checked_add(self.timeout), None);
        self.statistics.launches = 0;
        self.run_graph(&model.0.graph, frame)
    }

    /// Runs a node's graph on these arguments, within the frame around it.
    pub(super) fn call(&mut self, graph: &Graph, arguments: Vec<Value>, outer: &Frame) -> Result<Vec<Value>> {
        let (taken, given) = (graph.inputs.len(), arguments.len());
        ensure!(taken == given, Invalid, "its graph takes {taken} inputs, but gets {given}");
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        ensure!(!is_late, Timeout, "it has not ended after {:?}", self.timeout);
        let captured = graph.captured.iter().filter_map(|slot| Some((*slot, outer.values.get(slot)?.clone())));
        let values = captured.chain(graph.inputs.iter().copied().zip(arguments)).collect();
        self.run_graph(graph, Frame { values, variables: BTreeMap::new() })
    }

    fn run_graph(&mut self, graph: &Graph, mut frame: Frame) -> Result<Vec<Value>> {
        let (mut start, mut before) = (Start::Graph(graph.number), None::<Arc<Plan>>);
        loop {
            let found = match self.find(start, &mut frame) {
                Some(found) => Some(found),
                None => self.add(graph, start, before.as_deref(), &mut frame)?,
            };
            let Some((position, formulas)) = found else { return Ok(Vec::new()) };
            self.clock += 1;
            let Cached { made, used, part, .. } = &mut self.cached[position];
            (*used, start) = (self.clock, Start::After(*made));
            self.statistics.moved += part.run(&self.device, &mut frame, &formulas)?;
            self.statistics.launches += part.instance.as_ref().map_or(0, |instance| instance.compiled().launches());
            let plan = before.insert(part.plan.clone());
            if let Some((_, node)) = &plan.seed {
                self.drew_random.get_or_insert_with(|| node.clone());
            }
            for node in plan.on_host.iter().map(|&position| &graph.nodes[position]) {
                self.run_node(node, &mut frame).map_err(|error| error.context(node))?;
            }
            if plan.is_last {
                return Ok(graph
                    .outputs
                    .iter()
                    .map(|slot| frame.values.get(slot).cloned().unwrap_or(Value::Absent))
                    .collect());
            }
        }
    }

    fn run_node(&mut self, node: &Node, frame: &mut Frame) -> Result<()> {
        let input = |slot: &Option<_>| slot.and_then(|slot| frame.values.get(&slot).cloned()).unwrap_or(Value::Absent);
        let inputs: Vec<Value> = node.inputs.iter().map(input).collect();
        let results = match node.operator.run {
            Run::Control(_, run) => run(self, node, inputs, frame)?,
            Run::Host(run) => run(node, &inputs)?.into_iter().map(Value::from).collect(),
            _ => bail!(Unsupported, "it cannot run on the host"),
        };
        ensure!(
            results.len() >= node.outputs.len(),
            Invalid,
            "it has {} outputs, not {}",
            results.len(),
            node.outputs.len()
        );
        frame.values.extend(node.outputs.iter().zip(results).filter_map(|(&slot, value)| Some((slot?, value))));
        Ok(())
    }

    /// Of the parts that are right for a frame, the first that copies no array, or else the first.
    fn find(&self, start: Start, frame: &mut Frame) -> Option<(usize, Evaluated)> {
        for is_choosy in [true, false] {
            for (position, cached) in self.cached.iter().enumerate().filter(|(_, cached)| cached.start == start) {
                if cached.part.needs_no_copy(frame) == is_choosy
                    && let Some(formulas) = cached.part.plan.fit(frame, matches!(start, Start::Graph(_)))
                {
                    return Some((position, formulas));
                }
            }
        }
        None
    }

    /// Makes a part for a frame; `None` for the last of a run that only records.
    fn add(
        &mut self,
        graph: &Graph,
        start: Start,
        before: Option<&Plan>,
        frame: &mut Frame,
    ) -> Result<Option<(usize, Evaluated)>> {
        let model = self.model.clone();
        let name = model
            .paths()
            .next()
            .and_then(|path| path.file_stem())
            .map_or("model".into(), |stem| stem.to_string_lossy());
        let request = Request { model: &model.0, graph, before, frame, name: &name };
        // What cannot be said of variables, or needs too much memory at their greatest, may still do with constants.
        let part = match self.make(&request, false) {
            Err(error) if self.history.has_variables() => {
                tracing::debug!(%error, "tracing again with constant sizes");
                self.make(&request, true)
            }
            made => made,
        };
        let Some(part) = part? else { return Ok(None) };
        let Some(formulas) = part.plan.fit(frame, before.is_none()) else {
            bail!(Invalid, "its sizes do not fit each other")
        };
        for (most, among) in [(MOST_VARIANTS, Some(start)), (MOST_PROGRAMS, None)] {
            let rivals = || self.cached.iter().filter(|cached| among.is_none_or(|start| cached.start == start));
            if let Some(stalest) = rivals().min_by_key(|cached| cached.used).filter(|_| rivals().count() >= most) {
                self.evict(stalest.made);
            }
        }
        self.clock += 1;
        self.cached.push(Cached { start, made: self.clock, used: self.clock, part });
        Ok(Some((self.cached.len() - 1, formulas)))
    }

    /// Drops a part, and those that follow it.
    fn evict(&mut self, made: u64) {
        let mut gone = vec![made];
        while let Some(made) = gone.pop() {
            self.cached.retain(|cached| cached.made != made);
            gone.extend(
                self.cached.iter().filter(|cached| cached.start == Start::After(made)).map(|cached| cached.made),
            );
        }
    }

    fn make(&mut self, request: &Request<'_>, are_fixed: bool) -> Result<Option<Part>> {
        let started = Instant::now();
        let (plan, program, interface) = request.trace(&mut self.history, are_fixed)?;
        self.statistics.lower_time += started.elapsed();
        let has_work = !program.steps().is_empty();
        if let Some(recorded) = &mut self.recorded {
            recorded.extend(has_work.then(|| program.clone()));
            if plan.is_last && plan.on_host.is_empty() && request.graph.number == request.model.graph.number {
                return Ok(None);
            }
        }
        let instance = has_work
            .then(|| self.link(&plan, &program, &interface))
            .transpose()
            .map_err(|error| error.without_place())?;
        Ok(Some(Part::new(plan, instance)))
    }

    fn link(&mut self, plan: &Plan, program: &Program, interface: &Interface) -> Result<Instance> {
        let compiled = self.device.compile_with(program, &self.options)?;
        let (started, mut instance) = (Instant::now(), compiled.instantiate()?);
        let others: Vec<&Instance> = self.cached.iter().filter_map(|cached| cached.part.instance.as_ref()).collect();
        instance.take_weights_of(&others)?;
        let values = &self.model.0.values;
        for port in interface.buffers().iter().filter(|port| port.decl.role == Role::Weight && port.is_used) {
            let constant = values.slot(&port.decl.name).and_then(|slot| values.constants[slot].as_ref());
            if let Some(constant) = constant.filter(|_| !instance.is_given(&port.decl.name)) {
                instance.bind(&port.decl.name, &constant.to_buffer(&self.device)?)?;
            }
        }
        instance.drop_derived_from();
        if let Some((buffer, _)) = &plan.seed {
            instance.write(buffer, &[RandomState::new().hash_one(0), (self.statistics.compiled as u64) << 32])?;
        }
        let Statistics { compiled: count, lower_time, compile_time, link_time, .. } = &mut self.statistics;
        *count += 1;
        *lower_time += compiled.lower_time();
        *compile_time += compiled.encode_time() + compiled.compile_time();
        *link_time += started.elapsed();
        Ok(instance)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({:?}, {:?})", self.device, self.statistics())
    }
}
