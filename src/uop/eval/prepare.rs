//! From a graph to the evaluator's instructions.

use hashbrown::HashMap;

use super::group::Group;
use super::memory::{Memory, Place};
use super::races::Races;
use super::tiles::{Shape, View};
use super::{Action, Evaluator, Instruction, Register};
use crate::error::{Result, bail, ensure};
use crate::uop::updates::{self, Update};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Meaning, Nest, Op, Space, StepKind, limits};

/// The updates of a statement, whichever of its slots turn out to share a buffer.
fn possible_updates(graph: &Graph, body: Id) -> Vec<Update> {
    if !graph.op(body).is_statement() {
        return Vec::new();
    }
    let written: Vec<Id> =
        updates::stores(graph, body).iter().map(|&(store, _)| graph.storage(graph.sources(store)[0])).collect();
    // To read a param again changes nothing, unless the kernel writes it in its own right.
    let is_like = |a: Id, b: Id| [a, b].map(|id| graph.op(id)) == [Op::Param; 2] && graph.size(a) == graph.size(b);
    updates::updates(graph, body, |read, stored| read == stored || (is_like(read, stored) && !written.contains(&read)))
}

fn is_axis(graph: &Graph, id: Id, wanted: AxisKind) -> bool {
    graph.axis(id).is_some_and(|(_, kind)| kind == wanted)
}

impl Evaluator {
    /// Prepares a kernel, a statement or a value.
    pub fn new(graph: &Graph, root: Id) -> Result<Self> {
        let body = if graph.op(root) == Op::Kernel { graph.sources(root)[0] } else { root };
        let found = possible_updates(graph, body);
        if found.iter().all(|update| update.skipped(graph).is_empty()) && !graph.has_generic_ops(body) {
            return Self::prepare(graph, body, &found);
        }
        let mut own = Graph::new();
        let copy = own.import(graph, body);
        let copy = own.without_generic_ops(copy)?;
        let found = possible_updates(&own, copy);
        let copy = updates::tied(&mut own, copy, &found);
        let mut this = Self::prepare(&own, copy, &possible_updates(&own, copy))?;
        let vars = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Var);
        let vars: HashMap<u64, Id> = vars.map(|var| (graph.fingerprint(var), var)).collect();
        for instruction in &mut this.instructions {
            if let Action::Var(var, name) = &mut instruction.action {
                let Some(&outer) = vars.get(&own.fingerprint(*var)) else {
                    bail!(Invalid, "the meaning of an instruction makes up variable {name:?}")
                };
                *var = outer;
            }
        }
        Ok(this)
    }

    fn prepare(graph: &Graph, root: Id, updates: &[Update]) -> Result<Self> {
        let nest = Nest::new(graph, root)?;
        let (races, result) = (Races::new(graph, root, &nest, updates), Register { first: 0, dtype: DType::VOID });
        let (instructions, locals, meanings) = Default::default();
        let mut this = Self { instructions, registers: vec![0], locals, meanings, result, races, group: None };
        let is_watched =
            |id: Id| graph.op(id) == Op::Async || (graph.op(id) == Op::Local && graph.space(id) == Some(Space::Shared));
        this.group = nest.steps().iter().any(|step| is_watched(step.node())).then(Group::default);
        let (mut memories, mut views) = (HashMap::<u32, Memory>::new(), HashMap::<u32, View>::new());
        // The step that opens the outermost item loop.
        let mut phase: Option<usize> = None;
        for (position, step) in nest.steps().iter().enumerate() {
            let (node, inputs) = (step.node(), step.inputs());
            let (op, dtype) = (graph.op(node), graph.dtype(node));
            let output = Register { first: this.registers.len(), dtype };
            // An accumulator keeps its wide value behind its rounded one.
            let copies = if step.kind() == StepKind::Start { 2 } else { 1 };
            this.registers
                .resize(output.first + copies * usize::from(dtype.lanes()), graph.const_bits(node).unwrap_or(0));
            let registers: Vec<Register> =
                inputs.iter().map(|&input| this.instructions[input as usize].output).collect();
            let mut view = |shape: Shape| {
                let indices = registers[1..].iter().map(|index| index.first).collect();
                views.insert(position as u32, View { memory: memories[&inputs[0]], shape, indices });
                Action::Nothing
            };
            let action = match (step.kind(), op, graph.arg(node)) {
                (StepKind::Open, ..) => {
                    phase = phase.or(is_axis(graph, node, AxisKind::Item).then_some(position));
                    Action::Open { close: 0 }
                }
                (StepKind::Close, ..) => {
                    let open = inputs[0] as usize;
                    (phase, this.instructions[open].action) =
                        (phase.filter(|&phase| phase != open), Action::Open { close: position });
                    Action::Close { open, ends_group: is_axis(graph, node, AxisKind::Thread) }
                }
                (StepKind::Start, ..) => Action::Start(graph.fold_op(node).unwrap_or(Op::Add)),
                (StepKind::Fold, ..) => Action::Fold(graph.fold_op(node).unwrap_or(Op::Add)),
                (StepKind::Enter, _, &Arg::Engine(engine)) => Action::OpenBatch(engine),
                (_, Op::Wait, &Arg::Engine(engine)) => Action::Wait(engine),
                (_, Op::Async, _) => Action::CloseBatch,
                (_, Op::Barrier, _) => Action::Barrier,
                (_, _, Arg::Layout(layout)) => view(Shape::Tile(layout.clone())),
                (_, _, Arg::Matrix(matrix)) => view(Shape::Box(**matrix)),
                (_, Op::TileCopy, _) => Action::Copy(Box::new([0, 1].map(|at| views[&inputs[at]].clone()))),
                (_, Op::Mma, _) => Action::Multiply(Box::new([0, 1, 2].map(|at| views[&inputs[at]].clone()))),
                (_, Op::Param | Op::Local, _) => {
                    memories.insert(position as u32, this.declare(graph, &nest, node)?);
                    Action::Nothing
                }
                (_, Op::Load | Op::Store | Op::Atomic | Op::Shuffle, _) => {
                    let item = phase.map(|open| this.instructions[open].output.first);
                    Action::Access { op, fold: graph.fold_op(node), memory: memories[&inputs[0]], item }
                }
                _ => this.pure_action(graph, node)?,
            };
            this.instructions.push(Instruction { action, output, inputs: registers });
        }
        this.result = nest.result().map_or(result, |step| this.instructions[step as usize].output);
        Ok(this)
    }

    fn declare(&mut self, graph: &Graph, nest: &Nest, node: Id) -> Result<Memory> {
        let (kind, size, slot) = (graph.dtype(node).scalar(), graph.size(node), graph.slot(node).unwrap_or(0));
        if graph.op(node) == Op::Param {
            return Ok(Memory { place: Place::Slot(slot as usize), kind, size, parts: 1 });
        }
        let parts = if graph.space(node) == Some(Space::Registers) { nest.items(graph) } else { 1 };
        let limit = limits::TILE_ELEMENTS.max(size);
        ensure!(
            parts.saturating_mul(size) <= limit,
            Limit,
            "the registers of l{slot} are past the limit of {limit} elements"
        );
        self.locals.push(vec![0; (parts * size) as usize * kind.bytes()]);
        self.group.iter_mut().for_each(|group| group.declare(slot, graph.space(node)));
        Ok(Memory { place: Place::Local(self.locals.len() - 1), kind, size, parts })
    }

    fn pure_action(&mut self, graph: &Graph, node: Id) -> Result<Action> {
        Ok(match (graph.op(node), graph.arg(node)) {
            (Op::Const, _) => Action::Nothing,
            (Op::Var, _) => Action::Var(node, graph.name(node).unwrap_or_default().into()),
            (_, Arg::Custom(decl)) => {
                let Some(Meaning { graph, operands, result }) = &decl.meaning else {
                    bail!(Unsupported, "op `{}` is declared without a meaning", decl.name)
                };
                ensure!(
                    graph.dtype(*result) == decl.result,
                    Invalid,
                    "the meaning of `{}` has another dtype",
                    decl.name
                );
                self.meanings.push((Evaluator::new(graph, *result)?, operands.clone()));
                Action::Custom(self.meanings.len() - 1)
            }
            (op @ (Op::Bitcast | Op::Splat | Op::Iota | Op::Concat | Op::Pick | Op::Across | Op::Prefetch), arg) => {
                Action::Rearrange(op, arg.clone())
            }
            (op, _) if op.lanewise_arity().is_some() => Action::Lanewise(op),
            (op, _) => bail!(Unsupported, "{op} has no value"),
        })
    }
}
