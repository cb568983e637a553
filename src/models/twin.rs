//! A binary's twin: the lowered kernel that it was rendered from, which the evaluator runs in its place.

use std::sync::{Arc, Mutex};

use super::space::Space;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::lock;
use crate::lower::render;
use crate::uop::eval::{self, Evaluator};
use crate::uop::{Access, AxisKind, Graph, Id, Op, verify_kernel};

/// A launch, as it was sent.
#[derive(Clone, Debug)]
pub(super) struct Launch {
    /// The buffers' addresses, and then the variables.
    pub arguments: Vec<u64>,
    pub groups: u64,
    pub items: u64,
    /// The code steps through its groups, so that a smaller grid does for a count past this.
    pub most_groups: Option<u64>,
}

pub(super) struct Twin {
    /// The bytes that a device knows it by. A binary may hold several versions.
    pub codes: Vec<Vec<u8>>,
    name: String,
    graph: Graph,
    params: Vec<(Id, Access)>,
    variables: Vec<Id>,
    groups: Option<Id>,
    items: u64,
    evaluator: Mutex<Evaluator>,
}

impl Twin {
    /// A line with the group's size and the variables in the order of the arguments, and then the kernel.
    pub fn text(kernel: &render::Kernel<'_>) -> String {
        let variables: Vec<_> = kernel.vars.iter().map(|&id| kernel.graph.name(id)).collect();
        let mut graph = Graph::new();
        let body = graph.import(kernel.graph, kernel.body);
        let root = graph.kernel(kernel.name, body);
        format!("{}\n{}", serde_json::json!([kernel.items, variables]), graph.display(root))
    }

    pub fn parse(name: &str, text: &str, codes: Vec<Vec<u8>>) -> Result<Self> {
        let damaged = || Error::new(ErrorKind::Parse, "the kernel's twin is damaged");
        let (first, text) = text.split_once('\n').ok_or_else(damaged)?;
        let (items, names): (u64, Vec<String>) = serde_json::from_str(first).map_err(|_| damaged())?;
        let (graph, kernel) = Graph::parse(name, text)?;
        let order = graph.postorder(kernel);
        let variable =
            |name: &String| order.iter().copied().find(|&id| graph.op(id) == Op::Var && graph.name(id) == Some(name));
        let threads = order.iter().find(|&&id| graph.axis(id).is_some_and(|(_, kind)| kind == AxisKind::Thread));
        Ok(Self {
            codes,
            name: name.into(),
            params: verify_kernel(&graph, kernel)?,
            variables: names.iter().map(variable).collect::<Option<_>>().ok_or_else(damaged)?,
            groups: threads.map(|&range| graph.sources(range)[0]),
            items,
            evaluator: Mutex::new(Evaluator::new(&graph, kernel)?),
            graph,
        })
    }

    fn variable(&self, launch: &Launch, id: Id) -> Option<Vec<u64>> {
        Some(vec![launch.arguments[self.params.len() + self.variables.iter().position(|&known| known == id)?]])
    }

    fn bytes(&self, param: Id) -> u64 {
        self.graph.size(param) * self.graph.dtype(param).bytes() as u64
    }

    fn check(&self, space: &Space, launch: &Launch) -> Result<()> {
        let (given, wanted) = (launch.arguments.len(), self.params.len() + self.variables.len());
        ensure!(given == wanted, Device, "it takes {wanted} arguments, and was sent {given}");
        ensure!(launch.items == self.items, Device, "its groups have {} items, not {}", self.items, launch.items);
        for (&id, &value) in self.variables.iter().zip(&launch.arguments[self.params.len()..]) {
            let (bounds, value) = (self.graph.bounds(id), i128::from(value as i64));
            let name = self.graph.name(id).unwrap_or_default();
            ensure!((bounds.min()..=bounds.max()).contains(&value), Device, "variable {name:?} cannot be {value}");
        }
        let count = self.groups.map(|count| eval::value(&self.graph, count, |id| self.variable(launch, id)));
        let groups = count.transpose()?.map_or(1, |lanes| (lanes[0] as i64).max(0) as u64);
        let groups = groups.min(launch.most_groups.unwrap_or(u64::MAX));
        ensure!(launch.groups == groups, Device, "it needs {groups} groups, and was sent {}", launch.groups);
        for (position, (&(param, access), &address)) in self.params.iter().zip(&launch.arguments).enumerate() {
            let dtype = self.graph.dtype(param);
            if self.bytes(param) > 0 {
                let is_aligned = address.is_multiple_of(dtype.bytes() as u64);
                ensure!(is_aligned, Device, "argument {position} is {address:#x}, where no {dtype} can be");
                let mapped = space.with(address, self.bytes(param), access != Access::Read, drop);
                mapped.map_err(|error| error.context(format!("argument {position}")))?;
            }
        }
        Ok(())
    }

    /// It works on copies, because buffers may overlap and be unmapped at any time.
    fn run(&self, space: &Space, launch: &Launch) -> Result<()> {
        let placed = || self.params.iter().zip(&launch.arguments).filter(|((param, _), _)| self.bytes(*param) > 0);
        let slot = |param: Id| self.graph.slot(param).unwrap_or(0) as usize;
        let mut copies = vec![Vec::new(); self.params.last().map_or(0, |&(param, _)| slot(param) + 1)];
        for (&(param, _), &address) in placed() {
            copies[slot(param)] = space.read(address, self.bytes(param))?;
        }
        let slots: Vec<usize> = (0..copies.len()).collect();
        let mut buffers: Vec<&mut [u8]> = copies.iter_mut().map(Vec::as_mut_slice).collect();
        lock(&self.evaluator).run(&mut buffers, &slots, |id| self.variable(launch, id))?;
        let mut written = placed().filter(|((_, access), _)| *access != Access::Read);
        written.try_for_each(|(&(param, _), &address)| space.write(address, &copies[slot(param)]))
    }
}

/// The kernels that have one code. They compute the same, but may differ in the sizes of their buffers and grids.
#[derive(Clone)]
pub(super) struct HostKernel(pub Vec<Arc<Twin>>);

impl HostKernel {
    fn fitting(&self, space: &Space, launch: &Launch) -> Result<&Twin> {
        let mut refusal = Error::new(ErrorKind::Device, "no kernel has this code");
        for twin in &self.0 {
            match twin.check(space, launch) {
                Ok(()) => return Ok(twin),
                Err(error) => refusal = error.context(format!("kernel {:?}", twin.name)),
            }
        }
        Err(refusal)
    }

    /// Fails unless the launch has the kernel's sizes, and every buffer is mapped whole.
    pub fn check(&self, space: &Space, launch: &Launch) -> Result<()> {
        self.fitting(space, launch).map(drop)
    }

    /// Checks the launch, and runs it.
    pub fn run(&self, space: &Space, launch: &Launch) -> Result<()> {
        self.fitting(space, launch)?.run(space, launch)
    }
}
