//! A program as a list of calls that passes can edit.

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::kernel_name::KernelName;
use super::loops::renumbered;
use crate::error::Result;
use crate::uop::origins::Origins;
use crate::uop::{Arg, BufferDecl, DType, Graph, Id, IdMap, IdSet, Op, Program, Role, Sources};

/// For each slot of a kernel, a position in some list of buffers.
pub(super) type Slots = SmallVec<[u32; 8]>;

/// A call of a kernel that uses every one of its slots, each with another buffer.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub name: KernelName,
    /// The kernel's statement.
    pub body: Id,
    pub args: Sources,
}

impl Call {
    pub fn new(name: KernelName, body: Id, slots: &Slots, buffers: &[Id]) -> Self {
        Self { name, body, args: slots.iter().map(|&slot| buffers[slot as usize]).collect() }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Call(Call),
    /// A copy, a command, or a call of code, which lowering leaves alone.
    Fixed(Id),
}

/// `body` with the param of slot `s` in slot `to(s)`.
pub(super) fn move_slots(graph: &mut Graph, body: Id, to: impl Fn(u32) -> u32) -> Id {
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| match (graph.op(id), graph.slot(id)) {
            (Op::Param, Some(slot)) => graph.param(graph.dtype(id), to(slot), graph.size(id)),
            _ => graph.with_sources(id, sources),
        },
    )
}

/// `body` with its slots and ranges numbered from 0 without gaps, and the slot that each param had.
pub(super) fn compacted(graph: &mut Graph, body: Id) -> (Id, Slots) {
    let params = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Param);
    let mut slots: Slots = params.filter_map(|param| graph.slot(param)).collect();
    slots.sort_unstable();
    let is_dense = slots.last().is_none_or(|&last| last as usize + 1 == slots.len());
    let body =
        if is_dense { body } else { move_slots(graph, body, |slot| slots.binary_search(&slot).unwrap_or(0) as u32) };
    (renumbered(graph, body), slots)
}

/// For each buffer, its position in `all`, to which it is added if it is new.
pub(super) fn positions(all: &mut Sources, buffers: &[Id]) -> Slots {
    let position = |buffer: &Id| {
        all.iter().position(|known| known == buffer).unwrap_or_else(|| {
            all.push(*buffer);
            all.len() - 1
        }) as u32
    };
    buffers.iter().map(position).collect()
}

pub(super) struct Calls {
    pub graph: Graph,
    pub entries: Vec<Entry>,
    pub origins: Origins,
    /// The bodies that are groups of independent kernels.
    pub side_by_side: IdSet,
    name: String,
    declarations: Vec<Id>,
    names: HashSet<String>,
}

impl Calls {
    pub fn new(program: &Program) -> Self {
        let mut graph = program.graph().clone();
        let mut merged: HashMap<(Id, Slots), (Id, Slots)> = HashMap::new();
        let mut entries = Vec::with_capacity(program.steps().len());
        for &step in program.steps() {
            let (Op::Call, [kernel, args @ ..]) = (graph.op(step), program.graph().sources(step)) else {
                entries.push(Entry::Fixed(step));
                continue;
            };
            let Arg::Name(name) = program.graph().arg(*kernel) else {
                entries.push(Entry::Fixed(step));
                continue;
            };
            let mut buffers = Sources::new();
            let (body, slots) =
                merged.entry((*kernel, positions(&mut buffers, args))).or_insert_with_key(|(_, slots)| {
                    let body = graph.sources(*kernel)[0];
                    let body = if buffers.len() == args.len() {
                        body
                    } else {
                        move_slots(&mut graph, body, |slot| slots[slot as usize])
                    };
                    compacted(&mut graph, body)
                });
            let name = KernelName {
                text: name.clone(),
                origin: program.origins().get(&graph, *kernel),
                parts: [name.clone()].into(),
            };
            entries.push(Entry::Call(Call::new(name, *body, slots, &buffers)));
        }
        let names = program.buffers().filter_map(|buffer| graph.name(buffer)).map(String::from).collect();
        let (origins, declarations) = (program.origins().clone(), program.declarations().to_vec());
        Self {
            graph,
            entries,
            origins,
            side_by_side: IdSet::default(),
            name: program.name().into(),
            declarations,
            names,
        }
    }

    pub fn calls_mut(entries: &mut [Entry]) -> impl Iterator<Item = &mut Call> {
        entries.iter_mut().filter_map(|entry| if let Entry::Call(call) = entry { Some(call) } else { None })
    }

    /// Restores the rule that a call has no buffer twice.
    pub fn merge_equal_args(&mut self, position: usize) {
        let Entry::Call(call) = &mut self.entries[position] else { return };
        let mut buffers = Sources::new();
        let slots = positions(&mut buffers, &call.args);
        if buffers.len() < call.args.len() {
            (call.body, call.args) = (move_slots(&mut self.graph, call.body, |slot| slots[slot as usize]), buffers);
        }
    }

    pub fn role(&self, buffer: Id) -> Role {
        self.graph.buffer_decl(buffer).map_or(Role::Temp, |decl| decl.role)
    }

    /// Whether its contents are known once the weights are bound.
    pub fn is_fixed(&self, buffer: Id) -> bool {
        matches!(self.role(buffer), Role::Weight | Role::Derived)
    }

    /// The device of a call's buffers; `None` is the program's own.
    pub fn device<'g>(graph: &'g Graph, call: &Call) -> Option<&'g str> {
        call.args.iter().find_map(|&buffer| graph.buffer_decl(buffer)?.device.as_deref())
    }

    /// Declares a buffer under a name that is still free.
    pub fn add_buffer(&mut self, stem: &str, dtype: DType, size: u64, role: Role, device: Option<&str>) -> Id {
        let mut name = format!("{stem}{}", self.declarations.len());
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        let mut decl = BufferDecl::new(name, role, &[size]);
        decl.device = device.map(String::from);
        self.declarations.push(self.graph.buffer(dtype, decl));
        self.declarations[self.declarations.len() - 1]
    }

    /// Applies `change` once to each different kernel and device.
    pub fn map_kernels(&mut self, mut change: impl FnMut(&mut Graph, &Call) -> Result<Id>) -> Result<()> {
        let mut done: HashMap<(Id, Option<String>), (Id, Slots)> = HashMap::new();
        for call in Self::calls_mut(&mut self.entries) {
            let key = (call.body, Self::device(&self.graph, call).map(String::from));
            if !done.contains_key(&key) {
                let changed = change(&mut self.graph, call).map_err(|error| call.name.blame(error))?;
                let same = || (changed, (0..call.args.len() as u32).collect());
                done.insert(
                    key.clone(),
                    if changed == call.body { same() } else { compacted(&mut self.graph, changed) },
                );
            }
            let (body, slots) = &done[&key];
            *call = Call::new(call.name.clone(), *body, slots, &call.args);
        }
        Ok(())
    }

    /// The program of these entries, without the buffers that were the compiler's and are no longer used.
    pub fn into_program(mut self) -> Result<Program> {
        let graph = &mut self.graph;
        let mut kernels = IdMap::default();
        let step = |entry: &Entry| match entry {
            Entry::Fixed(step) => *step,
            Entry::Call(call) => {
                let kernel = *kernels.entry(call.body).or_insert_with(|| graph.kernel(&call.name, call.body));
                let step = graph.apply(Op::Call, &[&[kernel], &call.args[..]].concat());
                self.origins.insert_call(graph, step, &call.name.origin);
                step
            }
        };
        let steps: Vec<Id> = self.entries.iter().map(step).collect();
        let all = graph.apply(Op::Seq, &steps);
        let used: IdSet = graph.postorder_where(all, |id| graph.op(id) != Op::Kernel).into_iter().collect();
        self.declarations.retain(|id| {
            used.contains(id)
                || graph.buffer_decl(*id).is_none_or(|decl| !matches!(decl.role, Role::Temp | Role::Derived))
        });
        Program::with_origins(self.graph, &self.name, &self.declarations, &steps, self.origins)
    }
}
